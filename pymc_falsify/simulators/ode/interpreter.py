"""Evaluate a PyTensor graph on NumPy arrays of scalar expressions."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector, Split
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)

from pymc_falsify._compat import unflatten_index_variables
from pymc_falsify.graph.contracts import Array
from pymc_falsify.simulators.ode import linear
from pymc_falsify.simulators.ode.expression import (
    Expr,
    apply,
    as_expr,
    clip,
    equal,
    select,
    sign,
)


def elementwise(function: Callable[..., Expr], *arrays: Any) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype=object)


def _symbolic(array: Array) -> Array:
    return elementwise(as_expr, array)


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def interpret(what: str, values: dict[Variable, Any], outputs: Sequence[Variable]) -> list[Array]:
    """Evaluate a graph on arrays of expressions."""

    def value(variable: Variable) -> Any:
        if variable in values:
            return values[variable]
        if isinstance(variable, Constant):
            return variable.data
        raise ValueError(
            f"{what} uses a model variable or pm.Data from outside ({variable}). "
            "Name it in params, and pass it when you call the ODE."
        )

    for node in toposort(outputs, blockers=list(values)):
        results = _evaluate(what, node, [value(variable) for variable in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
    return [_symbolic(value(variable)) for variable in outputs]


def _evaluate(what: str, node: Apply, inputs: list[Any]) -> list[Any]:
    op = node.op
    kind = type(getattr(op, "scalar_op", getattr(op, "core_op", op)))
    function = _FUNCTIONS.get(kind)
    # Constants count as symbolic here, since PyTensor takes sqrt(2) in single precision.
    real = isinstance(op, Elemwise) and node.outputs[0].dtype.startswith("float")
    if not any(map(_is_symbolic, inputs)) and not (real and function):
        return _perform(node, inputs)
    if kind is ps.Cast and not real:
        function = _truncate if node.outputs[0].dtype != "bool" else _nonzero
    if isinstance(op, Elemwise) and function:
        return [elementwise(function, *map(_symbolic, inputs))]
    if isinstance(op, CAReduce) and function:
        axes = tuple(range(inputs[0].ndim)) if op.axis is None else op.axis
        moved = np.moveaxis(inputs[0], axes, range(len(axes)))
        rows = moved.reshape(-1, *moved.shape[len(axes) :])
        return [_symbolic(reduce(partial(elementwise, function), rows))]
    if isinstance(op, OpFromGraph):
        return interpret(what, dict(zip(op.inner_inputs, inputs, strict=True)), op.inner_outputs)
    if isinstance(getattr(op, "core_op", op), Solve):
        return [linear.solve(*map(_symbolic, inputs))]
    if isinstance(getattr(op, "core_op", op), MatrixInverse) and inputs[0].ndim == 2:
        return [linear.inverse(inputs[0])]
    if kind is Dot:
        return [_symbolic(np.matmul(*map(_symbolic, inputs)))]
    if kind in (Shape, Shape_i):
        return _perform(node, [np.empty(inputs[0].shape)])
    if kind is CumOp:
        return [(np.cumsum if op.mode == "add" else np.cumprod)(inputs[0], axis=op.axis)]
    if kind in _REARRANGEMENTS:
        data = range(len(inputs))[_REARRANGEMENTS[kind]]
        if not any(_is_symbolic(each) for i, each in enumerate(inputs) if i not in data):
            return _rearrange(node, inputs, data)
    raise ValueError(
        f"{what} uses {op}, which the solver cannot compile. Write it with arithmetic, "
        "comparisons, constant indices and the elementary functions of pm.math."
    )


def _perform(node: Apply, inputs: list[Any]) -> list[Any]:
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.prepare_node(node, None, None, "py")
    node.op.perform(node, inputs, storage)
    return [cell[0] for cell in storage]


def _rearrange(node: Apply, inputs: list[Any], data: range) -> list[Array]:
    """Let the Op move serial numbers about, to see where each element goes."""
    if not getattr(node.op, "set_instead_of_inc", True):
        target = _symbolic(inputs[0]).copy()
        indices = tuple(unflatten_index_variables(inputs[2:], node.op.idx_list))
        np.add.at(target, indices, _symbolic(inputs[1]))
        return [target]
    elements: list[Expr] = []
    numbered = list(inputs)
    for i in data:
        array = _symbolic(inputs[i])
        numbered[i] = len(elements) + np.arange(array.size, dtype=float).reshape(array.shape)
        elements.extend(array.ravel())
    return [elementwise(lambda i: elements[int(i)], out) for out in _perform(node, numbered)]


def _truncate(x: Expr) -> Expr:
    return sign(x) * apply("floor", abs(x))


def _nonzero(x: Expr) -> Expr:
    return ~equal(x, 0)


# Which inputs are data, for Ops that only move elements about.
_REARRANGEMENTS: dict[type, slice] = {
    **dict.fromkeys((MakeVector, Join), slice(None)),
    **dict.fromkeys((IncSubtensor, AdvancedIncSubtensor), slice(2)),
    **dict.fromkeys((Subtensor, AdvancedSubtensor, DimShuffle, Reshape), slice(1)),
    **dict.fromkeys((Alloc, SpecifyShape, Split, ExtractDiag), slice(1)),
}

#: Scalar Ops that are one operation of an expression.
_OPERATIONS = {
    ps.Abs: "abs",
    ps.Neg: "neg",
    ps.Sqrt: "sqrt",
    ps.Floor: "floor",
    ps.Pow: "pow",
    ps.Exp: "exp",
    ps.Expm1: "expm1",
    ps.Log: "log",
    ps.Log1p: "log1p",
    ps.Sin: "sin",
    ps.Cos: "cos",
    ps.Sinh: "sinh",
    ps.Cosh: "cosh",
    ps.Tanh: "tanh",
    ps.Erf: "erf",
    ps.Erfc: "erfc",
    ps.AND: "and",
    ps.OR: "or",
    ps.ArcSin: "asin",
    ps.ArcCos: "acos",
    ps.ArcTan: "atan",
    ps.ArcTan2: "atan2",
    ps.ArcSinh: "asinh",
    ps.ArcCosh: "acosh",
    ps.ArcTanh: "atanh",
}
_FUNCTIONS: dict[type, Callable[..., Expr]] = {
    **{kind: partial(apply, name) for kind, name in _OPERATIONS.items()},
    ps.LT: operator.lt,
    ps.LE: operator.le,
    ps.GT: operator.gt,
    ps.GE: operator.ge,
    ps.Sub: operator.sub,
    ps.Add: lambda *terms: reduce(operator.add, terms),
    ps.Mul: lambda *factors: reduce(operator.mul, factors),
    ps.TrueDiv: operator.truediv,
    ps.IntDiv: lambda a, b: apply("floor", Expr("div", (a, b))),
    ps.Mod: lambda a, b: a - b * apply("floor", Expr("div", (a, b))),
    ps.Reciprocal: lambda x: 1 / x,
    ps.Sqr: lambda x: x * x,
    ps.EQ: equal,
    ps.NEQ: lambda a, b: ~equal(a, b),
    ps.Invert: operator.invert,
    ps.XOR: lambda a, b: ~equal(a, b),
    ps.IsNan: lambda x: ~equal(x, x),
    ps.IsInf: lambda x: equal(abs(x), math.inf),
    ps.Switch: select,
    ps.Sign: sign,
    ps.Maximum: lambda *terms: reduce(partial(apply, "max"), terms),
    ps.Minimum: lambda *terms: reduce(partial(apply, "min"), terms),
    ps.Clip: clip,
    ps.Ceil: lambda x: -apply("floor", -x),
    ps.Trunc: _truncate,
    ps.RoundHalfToEven: partial(apply, "rint"),
    ps.RoundHalfAwayFromZero: lambda x: _truncate(x + 0.5 * sign(x)),
    ps.Cast: lambda x: x,
    ps.Identity: lambda x: x,
    ps.Second: lambda like, x: x,
    ps.Tan: lambda x: apply("sin", x) / apply("cos", x),
    ps.Exp2: lambda x: apply("exp", x * math.log(2)),
    ps.Log2: lambda x: apply("log", x) / math.log(2),
    ps.Log10: lambda x: apply("log", x) / math.log(10),
    ps.Sigmoid: partial(apply, "sigmoid"),
    ps.Softplus: partial(apply, "softplus"),
}
