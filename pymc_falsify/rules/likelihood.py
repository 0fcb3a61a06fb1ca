"""Exact Bayes, written like a falsifier so that the two can be swapped."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.replace import graph_replace

from pymc_falsify.errors.distributions import is_constant
from pymc_falsify.errors.laws import Graph, Measured
from pymc_falsify.graph.batching import BatchFunction, evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import is_data
from pymc_falsify.graph.uncertainty import EmulatorError
from pymc_falsify.rules.residuals import Residuals
from pymc_falsify.rules.term import Scorer

#: A missing measurement keeps its place among the pointwise terms, so that they keep their labels.
#: `az.loo` refuses a term that is the same in every draw, so this one varies, by less than this.
FILLER = 1e-10


class Likelihood(Scorer):
    """The normalised density of the errors, whose posterior and evidence are the Bayesian ones.

    This is the kernel k_L of Dasgupta and Johnson, Eq. 14, with its normaliser. It has a gradient,
    and a term for each independent measurement, so NUTS and `az.loo` work.
    Missing measurements add nothing to it.

    Parameters
    ----------
    errors : float, array_like, tensor, distribution, combined errors or callable
        The law of prediction − measurement, as for `Falsifier`. It may depend on free variables.
    """

    exact = True
    setting_name = "none"
    setting = float("nan")

    def __init__(self, errors: Any) -> None:
        super().__init__(errors)
        self.errors.require_density()

    def log_term(self, prediction: Graph, observed: Graph) -> Graph:
        if not (error := EmulatorError(prediction)):
            return self._log_density(prediction, observed)
        exact = prediction.type()
        graphs = [self._log_density(exact, observed), self.misfit(exact, observed)]
        return error.integrate(*graph_replace(graphs, {exact: prediction}))

    def _log_density(self, prediction: Graph, observed: Graph) -> Graph:
        error, present = prediction - observed, None
        if not is_constant(observed) or np.isnan(evaluate(observed)[0]).any():
            # A NaN would reach the gradient even through a switch that discards it.
            present = ~pt.isnan(observed)
            error, observed = (pt.switch(present, values, 1) for values in (error, observed))
        density = self.errors.log_likelihood(Measured(prediction, observed, error, present))
        possible = density > -np.inf
        if not self.errors.correlated:
            # Some densities are constant at an error that is not finite.
            possible &= pt.abs(error) < np.inf
        density = pt.switch(possible, density, -np.inf)
        if present is None or density.ndim < observed.ndim:
            return density
        total = disconnected_grad(pt.switch(present, density, 0).sum())
        filler = pt.switch(pt.isinf(total), 0, 1000 * total % 1 - 0.5) * FILLER
        return pt.switch(present, density, filler / present.size**0.5)

    def misfit(self, prediction: Graph, observed: Graph) -> Graph:
        """The whitened residuals, which are standardised if the law has fixed quantiles."""
        residuals = Residuals(self.errors, prediction, observed)
        standard, shift, scale = residuals.law.standard_form()
        try:
            standard.require_cdf()
        except TypeError:
            return residuals.select((residuals.spread(residuals.whitened) - shift) / scale)
        return residuals.standardised

    def identity(self, observed: Array) -> dict[str, str]:
        """Exact likelihoods of the same data are all comparable."""
        return {"rule": "Likelihood"}

    def scores(self, prediction: Any, observed: Any) -> tuple[Array, float, Array]:
        """Minus each model's log likelihood, the largest float, and the log likelihood.

        These stand in for the discrepancy, threshold and log weight of `Falsifier.scores`.
        """
        if not is_data(*self.inputs):
            raise ValueError("These errors depend on a free variable, so only a model can score.")
        table, measured, models = self.tabled(prediction, observed)

        def build() -> BatchFunction:
            self.check(measured)
            model = pt.tensor(dtype="float64", shape=measured.shape)
            return BatchFunction([model], [self.log_term(model, pt.constant(measured)).sum()])

        function = self.cached("scores", measured, build)
        log_likelihood = function(table)[0].reshape(models)[()]
        return -log_likelihood, float(np.finfo(float).max), log_likelihood

    def keeps(self, prediction: Any, observed: Any) -> Array:
        """Whether each model's likelihood is above 0."""
        return self.scores(prediction, observed)[2] > -np.inf

    def __repr__(self) -> str:
        return "Likelihood()"
