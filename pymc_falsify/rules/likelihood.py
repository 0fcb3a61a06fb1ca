"""Exact Bayes, written like a falsifier so that the two can be swapped."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_falsify.errors.distributions import Distribution, is_constant
from pymc_falsify.errors.laws import Graph
from pymc_falsify.graph.batching import BatchFunction, evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import is_data
from pymc_falsify.rules.residuals import Residuals
from pymc_falsify.rules.term import Scorer


class Likelihood(Scorer):
    """The normalised density of the errors, whose posterior and evidence are the Bayesian ones.

    This is the kernel k_L of Dasgupta and Johnson, Eq. 14, with its normaliser. It is elementwise
    and has a gradient, so NUTS and `az.loo` work. Missing measurements are left out of it.

    Parameters
    ----------
    errors : float, array_like, tensor, distribution or combined errors
        The law of prediction − measurement, as for `Falsifier`. It may depend on free variables.
    """

    exact = True
    setting_name = "none"
    setting = float("nan")

    def log_term(self, prediction: Graph, observed: Graph) -> Graph:
        law = self.errors.given(prediction, observed)
        error = prediction - observed
        missing = pt.isnan(observed)
        complete = is_constant(observed) and not evaluate(missing)[0].any()
        if not complete:
            # A NaN would reach the gradient even through a switch that discards it.
            law = self.errors.given(prediction, pt.switch(missing, 1, observed))
            error = pt.switch(missing, 1, error)
        density = law.log_density(error)
        # Some densities are constant, or NaN, at an error that is not finite.
        density = pt.switch((pt.abs(error) < np.inf) & (density > -np.inf), density, -np.inf)
        if is_constant(observed):
            # Left out, as az.loo refuses a point whose log likelihood is the same in every draw.
            return density if complete else Residuals(law, prediction, observed).select(density)
        return pt.switch(missing, 0, density)

    def misfit(self, prediction: Graph, observed: Graph) -> Graph:
        """The vector of standardised residuals, or of plain ones for a law without quantiles."""
        residuals = Residuals(self.errors, prediction, observed)
        if isinstance(self.errors, Distribution) and not self.errors.has_quantiles():
            return residuals.values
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
