"""NumPy inside a graph, and what becomes of this package's Ops when PyTensor compiles one."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.contracts import Array, TermMarker


class Computed(Op):
    """A NumPy function that returns float arrays, and carries its inputs' leading axes through.

    `graph`, if given, builds the same single output from PyTensor's own Ops. Compilers get that.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        shapes: Sequence[tuple[int | None, ...]],
        graph: Callable[..., TensorVariable] | None = None,
    ) -> None:
        self.function = function
        self.shapes = shapes
        self.graph = graph

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor_variable(value) for value in inputs]
        return Apply(self, tensors, [pt.tensor(dtype="float64", shape=s) for s in self.shapes])

    def compute(self, *inputs: Array) -> list[Array]:
        with np.errstate(all="ignore"):
            # Copied, because the function may remember them and compiled code works in place.
            return [np.array(value, dtype=float, order="C") for value in self.function(*inputs)]

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        for cell, value in zip(outputs, self.compute(*inputs), strict=True):
            cell[0] = value


@_vectorize_node.register(Computed)
def _vectorize_computed(op: Computed, node: Apply, *inputs: TensorVariable) -> Apply:
    added = max(new.ndim - old.ndim for old, new in zip(node.inputs, inputs, strict=True))
    shapes = [(None,) * added + shape for shape in op.shapes]
    return Computed(op.function, shapes, op.graph).make_node(*inputs)


@node_rewriter([TermMarker, Computed])
def _lower(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    if isinstance(node.op, TermMarker):
        return node.inputs[:1]
    if node.op.graph is not None:
        return [node.op.graph(*node.inputs)]
    _register_with_numba()
    return None


# Only a linker asks for "minimum_compile", so markers outlive the rewrites that PyMC runs before
# it differentiates, and no backend has to be imported in order to learn of them.
optdb.register(
    "pymc_falsify_lower",
    dfs_rewriter(_lower),
    "minimum_compile",
    position=0.005,
    use_db_name_as_tag=False,
)


@cache
def _register_with_numba() -> None:
    import numba
    from pytensor.link.numba.dispatch import basic

    @basic.numba_funcify.register(Computed)
    def call_python(op: Computed, node: Apply, **kwargs: Any) -> Callable[..., Any]:
        kinds = [basic.get_numba_type(output.type) for output in node.outputs]
        single = len(kinds) == 1
        kind = kinds[0] if single else numba.types.Tuple(kinds)

        def compute(inputs: tuple[Array, ...]) -> Any:
            results = op.compute(*inputs)
            return results[0] if single else tuple(results)

        @basic.numba_njit
        def computed(*inputs: Array) -> Any:
            with numba.objmode(result=kind):
                result = compute(inputs)
            return result

        return computed
