"""NumPy inside a graph, and what becomes of this package's Ops when PyTensor compiles one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.mode import optdb
from pytensor.gradient import grad
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.tensor.variable import TensorVariable

from pymc_falsify._compat import call_python_from_numba, register_vectorize
from pymc_falsify.graph.contracts import Array, TermMarker


class Computed(Op):
    """A NumPy function that returns float arrays, and carries its inputs' leading axes through.

    `graph`, if given, builds the same single output from PyTensor's own Ops. Compilers and
    gradients get that. If it `loops`, its gradient is too slow to evaluate without compiling.
    """

    #: How many leading axes each input has gained by vectorising.
    leading: list[int] | None = None

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        shapes: Sequence[tuple[int | None, ...]],
        graph: Callable[..., TensorVariable] | None = None,
        loops: bool = False,
    ) -> None:
        self.function = function
        self.shapes = shapes
        self.graph = graph
        self.loops = loops
        self.compiled = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A compiled function that is sent to another process is linked again, but not rewritten.
        self.__dict__.update(state)
        if self.compiled:
            call_python_from_numba(Computed)

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor_variable(value) for value in inputs]
        return Apply(self, tensors, [pt.tensor(dtype="float64", shape=s) for s in self.shapes])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        with np.errstate(all="ignore"):
            results = self.function(*inputs)
        for cell, value in zip(outputs, results, strict=True):
            # Copied, because the function may remember it and compiled code works in place.
            cell[0] = np.array(value, dtype=float, order="C")

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        if self.graph is None:
            return super().pullback(inputs, outputs, cotangents)
        slots = [value.type() for value in inputs]
        known = {self.graph(*slots): cotangents[0]}
        gradients = grad(None, slots, known_grads=known, disconnected_inputs="ignore")
        return graph_replace(gradients, dict(zip(slots, inputs, strict=True)), strict=False)


@register_vectorize(Computed)
def _vectorize_computed(op: Computed, node: Apply, *inputs: TensorVariable) -> Apply:
    gains = [new.ndim - old.ndim for old, new in zip(node.inputs, inputs, strict=True)]
    earlier = op.leading or [0] * len(inputs)
    shapes = [(None,) * max(gains) + shape for shape in op.shapes]
    new = Computed(op.function, shapes, op.graph, op.loops)
    new.leading, aligned = [], []
    for value, gain, own in zip(inputs, gains, earlier, strict=True):
        # Axes that other inputs gained earlier must broadcast against length 1, not the new ones.
        missing = max(earlier) - own if gain else 0
        aligned.append(pt.expand_dims(value, tuple(range(gain, gain + missing))))
        new.leading.append(own + missing + gain)
    return new.make_node(*aligned)


@node_rewriter([TermMarker, Computed])
def _lower(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    if isinstance(node.op, TermMarker):
        return node.inputs[:1]
    if node.op.graph is not None:
        return [node.op.graph(*node.inputs)]
    node.op.compiled = True
    call_python_from_numba(Computed)
    return None


# Only a linker asks for "minimum_compile", so markers outlive the rewrites that PyMC runs before
# it differentiates, and no backend has to be imported in order to learn of them.
optdb.register(
    "pymc_falsify_lower",
    dfs_rewriter(_lower),
    "minimum_compile",
    position=0.005,
)
