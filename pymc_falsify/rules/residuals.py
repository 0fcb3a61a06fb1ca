"""One model's residuals, in the forms that rules are written in."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from pymc_falsify.errors.distributions import is_constant
from pymc_falsify.errors.laws import ErrorLaw, Errors, Graph, Measured
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.uncertainty import EmulatorError
from pymc_falsify.rules.emulated import allow_for, drawn_in


class Residuals:
    """Prediction − measurement for one model, as PyTensor graphs.

    Each vector has one entry per measurement that is not missing. Under correlated errors, all but
    `observed` and `values` describe the whitened residuals. Those of an emulator's prediction are
    drawn towards the errors' centre, as far as its own error could explain them.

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
        self.shaped_observed = observed
        self.errors = prediction - observed
        if widening is not None:
            centre = law.given(prediction, observed).centre()
            self.errors = centre + (self.errors - centre) / widening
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
        self._stated = law
        present = None if self._index is None else self.present
        self.measured = Measured(prediction, observed, self.errors, present)
        self._whitened = law.whiten(self.measured)
        #: The law of each whitened residual.
        self.law = self._whitened.law
        self._emulator_error = error = EmulatorError(prediction)
        if error:
            allowed = allow_for(error, self._whitened.errors, self.law)
            self._whitened = replace(self._whitened, errors=allowed)

    @cached_property
    def reference_law(self) -> ErrorLaw:
        """The law that thresholds use, since they must not depend on the model."""
        observed = self.shaped_observed
        return self._stated.whiten(replace(self.measured, prediction=observed)).law

    def interval(self, level: Graph) -> tuple[Graph, Graph]:
        """Where each residual's p-value would be `level`, with the others as they are."""
        lower, upper = self.law.interval(level)
        whitened = self._whitened
        if whitened.slope is None:
            return lower, upper
        lower, upper = ((end - whitened.errors) / whitened.slope for end in (lower, upper))
        return self.errors + lower, self.errors + upper

    def select(self, values: Graph) -> Graph:
        """The vector of those `values`, shaped like the measurements, that were measured."""
        flat = values if values.ndim == 1 else values.ravel()
        return flat if self._index is None else flat[self._index]

    def spread(self, values: Graph) -> Graph:
        """The reverse of `select`, with zeros where a measurement is missing."""
        if self._index is not None:
            # Gathered, because PyTensor would scatter one model at a time.
            present = self.present.ravel()
            values = pt.switch(
                present, values[pt.maximum(present.astype("int64").cumsum() - 1, 0)], 0.0
            )
        return values if self.present.ndim == 1 else values.reshape(self.present.shape)

    def total(self, values: Graph) -> Graph:
        """The sum over the measurements of `values`, which broadcast to their shape."""
        return self.select(pt.broadcast_to(values, self.present.shape)).sum()

    @cached_property
    def observed(self) -> Graph:
        return self.select(self.shaped_observed)

    @cached_property
    def values(self) -> Graph:
        if not self._emulator_error:
            return self.select(self.errors)
        centre = self._stated.given(self.measured.prediction, self.shaped_observed).centre()
        return self.select(drawn_in(self._emulator_error, self.errors, centre))

    @cached_property
    def whitened(self) -> Graph:
        return self.select(self._whitened.errors)

    @cached_property
    def standardised(self) -> Graph:
        return self.select(self.law.standardised(self._whitened.errors))

    @cached_property
    def extremeness(self) -> Graph:
        if self.law.has_normal_scores:
            return pt.sqr(self.standardised)
        return self.select(self.law.extremeness(self._whitened.errors))

    @cached_property
    def log_p(self) -> Graph:
        return -self.law.surprise(self.extremeness)

    @cached_property
    def smallest_log_p(self) -> Graph:
        """`log_p.min()`, without evaluating every tail."""
        extremes = self.law.extremes(self.whitened)
        scores = self.extremeness if extremes is None else self.law.extremeness(extremes)
        return -self.law.surprise(scores.max())

    @cached_property
    def shortfall(self) -> Graph:
        return self.select(self.law.shortfall(self._whitened.errors))

    @cached_property
    def log_density_ratio(self) -> Graph:
        return -self.shortfall
