"""Random measurements under any error law, as NumPy arrays."""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from pytensor import shared
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.tensor.random.op import RandomVariable

from pymc_falsify._compat import find_rng_nodes
from pymc_falsify.errors.laws import Errors, Graph
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import evaluate_draws
from pymc_falsify.graph.inputs import known_shape

_PREDICTION = "prediction to be measured"


def simulate_measurements(
    errors: Errors,
    predictions: Array,
    rng: np.random.Generator,
    variables: Mapping[str, Array] | None = None,
    order: Array | None = None,
) -> Array:
    """One set of measurements for each row of `predictions`. The errors are the difference.

    `variables` has a row for each prediction of any free variable that the errors depend on.
    Random numbers go to the columns in `order`, so that rearranging a table need not change them.
    """
    prediction = pt.tensor(_PREDICTION, dtype="float64", shape=predictions.shape[1:])
    # Slots, so that the free variables' own random streams stay out of the graph.
    slots = [value.type() for value in errors.inputs]
    measured = errors.bind(slots).measure(prediction)
    if order is not None:
        measured = _drawn_in_order(measured, order)
    streams = find_rng_nodes([measured])
    fresh = {old: shared(new) for old, new in zip(streams, rng.spawn(len(streams)), strict=True)}
    measured = graph_replace(
        measured, fresh | dict(zip(slots, errors.inputs, strict=True)), strict=False
    )
    return evaluate_draws([measured], {_PREDICTION: predictions, **(variables or {})})[0]


def _drawn_in_order(measured: Graph, order: Array) -> Graph:
    graph = FunctionGraph(outputs=[measured], clone=True, copy_inputs=False)
    for node in graph.toposort():
        independent = isinstance(node.op, RandomVariable) and not node.op.ndim_supp
        if independent and known_shape(node.outputs[1]) == order.shape:
            rng, size, *parameters = node.inputs
            parameters = [p[order] if known_shape(p) == order.shape else p for p in parameters]
            drawn = node.op.make_node(rng, size, *parameters).outputs[1]
            graph.replace(node.outputs[1], drawn[np.argsort(order)], import_missing=True)
    return graph.outputs[0]
