"""The NumPy function for each node of a vectorised graph."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.sort import ArgSortOp, SortOp

from pymc_falsify.graph.contracts import Array

type Step = Callable[..., Sequence[Any]]

# PyTensor evaluates these one element at a time in Python.
_NUMPY_EQUIVALENTS: dict[type, Callable[..., Any]] = {
    ps.Clip: np.clip,
    ps.Identity: lambda x: x,
    ps.Second: lambda like, x: (
        x if like.shape == x.shape else np.broadcast_to(x, np.broadcast(like, x).shape)
    ),
    ps.Softplus: lambda x: np.logaddexp(0, x),
    ps.Log1mexp: lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    ps.Add: lambda *terms: reduce(np.add, terms),
    ps.Mul: lambda *factors: reduce(np.multiply, factors),
}
# PyTensor sorts a batch of vectors one row at a time.
_SORTS: dict[type, Callable[..., Array]] = {SortOp: np.sort, ArgSortOp: np.argsort}


def step_of(node: Apply) -> Step:
    op = node.op
    if isinstance(op, Elemwise) and (function := _elementwise(node)):
        dtype = node.outputs[0].dtype
        return lambda *inputs: (np.asarray(function(*inputs), dtype=dtype),)
    if (sort := _SORTS.get(type(getattr(op, "core_op", None)))) and len(op.inputs_sig[0]) == 1:
        return lambda values: (sort(values, kind=op.core_op.kind),)
    if isinstance(op, Sum) and op.axis == (1,) and node.inputs[0].type.dtype == "float64":
        return lambda values: (np.einsum("nm...->n...", values),)  # twice as fast as `sum`
    if is_product(node):
        return lambda left, right: (_product(left, right),)
    op.prepare_node(node, None, None, "py")

    def perform(*inputs: Any) -> list[Any]:
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, inputs, storage)
        return [cell[0] for cell in storage]

    return perform


def is_product(node: Apply) -> bool:
    return isinstance(getattr(node.op, "core_op", None), Dot)


def _product(left: Array, right: Array) -> Array:
    """Where one matrix meets a stack, by one call of BLAS, and not by one for each model."""
    if set(right.shape[:-2]) == {1}:
        rows = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        return (rows @ right.reshape(right.shape[-2:])).reshape(*left.shape[:-1], right.shape[-1])
    return _product(right.mT, left.mT).mT if set(left.shape[:-2]) == {1} else left @ right


def _elementwise(node: Apply) -> Callable[..., Any] | None:
    """The NumPy function behind an Elemwise, where calling it directly is safe."""
    op = node.op
    if node.outputs[0].dtype.startswith("float") and not any(
        variable.dtype == node.outputs[0].dtype for variable in node.inputs
    ):
        return None  # NumPy would compute small integers in half precision
    if type(op.scalar_op) in _NUMPY_EQUIVALENTS:
        return _NUMPY_EQUIVALENTS[type(op.scalar_op)]
    op.prepare_node(node, None, None, "py")
    return op.nfunc if op.nfunc and op.nfunc_spec[1:] == (len(node.inputs), 1) else None
