"""One model's residuals, in the forms that rules are written in."""

from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from pymc_falsify.errors.distributions import is_constant
from pymc_falsify.errors.laws import Errors, Graph
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array


class Residuals:
    """Prediction − measurement for one model, as PyTensor graphs.

    Each vector has one entry per measurement that is not missing.

    Attributes
    ----------
    count
        N, the number of measurements.
    observed
        The measurements.
    values
        The residuals ε.
    standardised
        ε less the errors' centre, in standard deviations or the law's equivalent.
    log_p
        The log of each two-sided p-value.
    log_density_ratio
        log π(ε) less the peak of log π.
    """

    def __init__(
        self,
        law: Errors,
        prediction: Graph,
        observed: Graph,
        missing: Array | None = None,
        widening: Graph | None = None,
    ) -> None:
        self.law = law.given(prediction, observed)
        #: The law that thresholds use, since they must not depend on the model.
        self.reference_law = law.given(observed, observed)
        self.shaped_observed = observed
        self.errors = prediction - observed
        if widening is not None:
            self.errors = self.law.centre() + (self.errors - self.law.centre()) / widening
        if missing is None and is_constant(observed):
            missing = np.isnan(evaluate(observed)[0])
        if missing is None:
            self.present = ~pt.isnan(observed)
            self._index = self.present.ravel().nonzero()[0]
            self.count = self._index.size
        else:
            self.present = pt.constant(~missing)
            self._index = np.flatnonzero(~missing) if missing.any() else None
            self.count = pt.constant(np.count_nonzero(~missing), dtype="int64")

    def select(self, values: Graph) -> Graph:
        """The vector of those `values`, shaped like the measurements, that were measured."""
        flat = values if values.ndim == 1 else values.ravel()
        return flat if self._index is None else flat[self._index]

    def spread(self, values: Graph) -> Graph:
        """The reverse of `select`, with zeros where a measurement is missing."""
        if self._index is not None:
            # Gathered, because PyTensor would scatter one model at a time.
            present = self.present.ravel()
            values = pt.switch(present, values[pt.maximum(present.cumsum() - 1, 0)], 0.0)
        return values if self.present.ndim == 1 else values.reshape(self.present.shape)

    def total(self, values: Graph) -> Graph:
        """The sum over the measurements of `values`, which broadcast to their shape."""
        return self.select(pt.broadcast_to(values, self.present.shape)).sum()

    @cached_property
    def observed(self) -> Graph:
        return self.select(self.shaped_observed)

    @cached_property
    def values(self) -> Graph:
        return self.select(self.errors)

    @cached_property
    def standardised(self) -> Graph:
        return self.select(self.law.standardised(self.errors))

    @cached_property
    def extremeness(self) -> Graph:
        if self.law.has_normal_scores:
            return pt.sqr(self.standardised)
        return self.select(self.law.extremeness(self.errors))

    @cached_property
    def log_p(self) -> Graph:
        return -self.law.surprise(self.extremeness)

    @cached_property
    def smallest_log_p(self) -> Graph:
        """`log_p.min()`, without evaluating every tail."""
        extremes = self.law.extremes(self.values)
        scores = self.extremeness if extremes is None else self.law.extremeness(extremes)
        return -self.law.surprise(scores.max())

    @cached_property
    def shortfall(self) -> Graph:
        return self.select(self.law.shortfall(self.errors))

    @cached_property
    def log_density_ratio(self) -> Graph:
        return -self.shortfall
