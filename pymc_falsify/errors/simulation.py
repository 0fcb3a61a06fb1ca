"""Random measurements under any error law, as NumPy arrays."""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import find_rng_nodes
from pytensor import shared
from pytensor.graph.replace import graph_replace

from pymc_falsify.errors.laws import Errors
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import evaluate_draws

_PREDICTION = "prediction to be measured"


def simulate_measurements(
    errors: Errors,
    predictions: Array,
    rng: np.random.Generator,
    variables: Mapping[str, Array] | None = None,
) -> Array:
    """One set of measurements for each row of `predictions`. The errors are the difference.

    `variables` has a row for each prediction of any free variable that the errors depend on.
    """
    prediction = pt.tensor(_PREDICTION, dtype="float64", shape=predictions.shape[1:])
    # Slots, so that the free variables' own random streams stay out of the graph.
    slots = [value.type() for value in errors.inputs]
    measured = errors.bind(slots).measure(prediction)
    streams = find_rng_nodes([measured])
    fresh = {old: shared(new) for old, new in zip(streams, rng.spawn(len(streams)), strict=True)}
    measured = graph_replace(
        measured, fresh | dict(zip(slots, errors.inputs, strict=True)), strict=False
    )
    return evaluate_draws([measured], {_PREDICTION: predictions, **(variables or {})})[0]
