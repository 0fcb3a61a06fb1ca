"""`pymc.dims` variables, whose axes have names, as plain tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor import shared
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.tensor.type import TensorType


def has_named_axes(value: Any) -> bool:
    return isinstance(value, Variable) and hasattr(value.type, "dims")


def plain(value: Any) -> Any:
    """A variable's tensor, with its axes in their present order. Anything else is left alone."""
    return value.values if has_named_axes(value) else value


def stand_in(variable: Variable) -> tuple[Variable, Variable]:
    """A new plain input, and the same with any axis names, to put in place of `variable`."""
    if not has_named_axes(variable):
        return (new := variable.type(variable.name)), new
    from pytensor.xtensor import as_xtensor  # It is slow to import, and most models never need it.

    new = TensorType(variable.type.dtype, variable.type.shape)(variable.name)
    return new, as_xtensor(new, dims=variable.type.dims)


def lowered(outputs: Sequence[Variable]) -> list[Variable]:
    """The same values by operations on plain tensors, over the same inputs."""
    if not any(map(has_named_axes, ancestors(outputs))):
        return list(outputs)
    graph = FunctionGraph(outputs=[plain(each) for each in outputs], clone=True, copy_inputs=False)
    for node in graph.toposort():
        if isinstance(node.op, ViewOp) and has_named_axes(node.inputs[0]):
            graph.replace(node.outputs[0], node.inputs[0])
    rewrite_graph(graph, include=("lower_xtensor",))
    for node in graph.toposort():
        # Their random streams are of a type of their own, which nothing else would seed.
        if isinstance(node.outputs[0].type, RandomGeneratorType) and len(node.inputs) == 1:
            graph.replace(node.outputs[0], shared(np.random.default_rng(0)), import_missing=True)
    return graph.outputs
