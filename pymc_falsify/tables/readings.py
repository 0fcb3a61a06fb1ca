"""What a rule allows of a table's readings, compiled once for any subset of the sensors."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_falsify.errors.laws import Errors
from pymc_falsify.graph.batching import BatchFunction
from pymc_falsify.graph.contracts import Array
from pymc_falsify.rules import Residuals

#: Errors that are a fraction of the reading move its limits by that fraction less at each step.
MAX_ITERATIONS, TOLERANCE = 50, 1e-5


class ReadingLimits:
    """For each run and sensor alone, the two readings whose p-value is `level`."""

    def __init__(self, errors: Errors, n_sensors: int) -> None:
        prediction, reading = (pt.tensor(dtype="float64", shape=(n_sensors,)) for _ in "pr")
        level = pt.dscalar()
        lower, upper = errors.given(prediction, reading).interval(level)
        ends = [prediction - upper, prediction - lower]
        self._function = BatchFunction([prediction, reading], ends, [level])
        self._iterates = errors.needs_observed

    def __call__(self, predictions: Array, level: float) -> list[Array]:
        ends = self._function(predictions, predictions, level)
        for side in range(2 * self._iterates):
            for _ in range(MAX_ITERATIONS):
                last, ends[side] = ends[side], self._function(predictions, ends[side], level)[side]
                with np.errstate(invalid="ignore"):
                    if not (np.abs(ends[side] - last) > TOLERANCE * (ends[1] - ends[0])).any():
                        break
        return ends


def sidak_level(phi: float, count: int) -> float:
    return float(-np.expm1(np.log(phi) / count))


def on_any_subset(falsifier: Any, n_sensors: int) -> tuple[BatchFunction, BatchFunction]:
    """Functions of runs and measurements: the verdicts, and each residual's surprise and shortfall.

    Unlike the rule's own methods, they need no new graph when other measurements are NaN.
    """

    def build() -> tuple[BatchFunction, BatchFunction]:
        prediction, observed = (pt.tensor(dtype="float64", shape=(n_sensors,)) for _ in "po")
        residuals = Residuals(falsifier.errors, prediction, observed)
        verdict = falsifier.log_term(prediction, observed) > -np.inf
        return (
            BatchFunction([prediction], [verdict], [observed]),
            BatchFunction([prediction], [-residuals.log_p, residuals.shortfall], [observed]),
        )

    return falsifier.cached(("any subset", falsifier.setting), np.array(n_sensors), build)
