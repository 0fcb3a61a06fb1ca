"""Evaluate a PyTensor graph on NumPy arrays of scalar expressions."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve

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
    name = type(getattr(op, "scalar_op", getattr(op, "core_op", op))).__name__
    # Constants count as symbolic here, since PyTensor takes sqrt(2) in single precision.
    real = isinstance(op, Elemwise) and node.outputs[0].dtype.startswith("float")
    if not any(map(_is_symbolic, inputs)) and not (real and name in _FUNCTIONS):
        return _perform(node, inputs)
    if name == "Cast" and not real:
        name = "Trunc" if node.outputs[0].dtype != "bool" else "Truth"
    if isinstance(op, Elemwise) and name in _FUNCTIONS:
        return [elementwise(_FUNCTIONS[name], *map(_symbolic, inputs))]
    if isinstance(op, CAReduce) and name in _FUNCTIONS:
        axes = tuple(range(inputs[0].ndim)) if op.axis is None else op.axis
        moved = np.moveaxis(inputs[0], axes, range(len(axes)))
        rows = moved.reshape(-1, *moved.shape[len(axes) :])
        return [_symbolic(reduce(partial(elementwise, _FUNCTIONS[name]), rows))]
    if isinstance(op, OpFromGraph):
        return interpret(what, dict(zip(op.inner_inputs, inputs, strict=True)), op.inner_outputs)
    if isinstance(getattr(op, "core_op", op), Solve):
        return [linear.solve(*map(_symbolic, inputs))]
    if isinstance(getattr(op, "core_op", op), MatrixInverse) and inputs[0].ndim == 2:
        return [linear.inverse(inputs[0])]
    if name == "Dot":
        return [_symbolic(np.matmul(*map(_symbolic, inputs)))]
    if name in ("Shape", "Shape_i"):
        return _perform(node, [np.empty(inputs[0].shape)])
    if name == "CumOp":
        return [(np.cumsum if op.mode == "add" else np.cumprod)(inputs[0], axis=op.axis)]
    if name in _REARRANGEMENTS:
        data = range(len(inputs))[_REARRANGEMENTS[name]]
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


# Which inputs are data, for Ops that only move elements about.
_REARRANGEMENTS = {
    **dict.fromkeys(("MakeVector", "Join"), slice(None)),
    **dict.fromkeys(("IncSubtensor", "AdvancedIncSubtensor"), slice(2)),
    **dict.fromkeys(("Subtensor", "AdvancedSubtensor", "DimShuffle", "Reshape"), slice(1)),
    **dict.fromkeys(("Alloc", "SpecifyShape", "Split", "ExtractDiag"), slice(1)),
}

_SAME_NAME = "Abs Neg Sqrt Floor Pow Exp Expm1 Log Log1p Sin Cos Sinh Cosh Tanh Erf Erfc AND OR"
_INVERSES = "Sin Cos Tan Tan2 Sinh Cosh Tanh"
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, name.lower()) for name in _SAME_NAME.split()},
    **{f"Arc{name}": partial(apply, f"a{name.lower()}") for name in _INVERSES.split()},
    **{name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "Sub")},
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *factors: reduce(operator.mul, factors),
    "TrueDiv": operator.truediv,
    "IntDiv": lambda a, b: apply("floor", Expr("div", (a, b))),
    "Mod": lambda a, b: a - b * apply("floor", Expr("div", (a, b))),
    "Reciprocal": lambda x: 1 / x,
    "Sqr": lambda x: x * x,
    "EQ": equal,
    "NEQ": lambda a, b: ~equal(a, b),
    "Truth": lambda x: ~equal(x, 0),
    "Invert": operator.invert,
    "XOR": lambda a, b: ~equal(a, b),
    "IsNan": lambda x: ~equal(x, x),
    "IsInf": lambda x: equal(abs(x), math.inf),
    "Switch": select,
    "Sign": sign,
    "Maximum": lambda *terms: reduce(partial(apply, "max"), terms),
    "Minimum": lambda *terms: reduce(partial(apply, "min"), terms),
    "Clip": clip,
    "Ceil": lambda x: -apply("floor", -x),
    "Trunc": _truncate,
    "RoundHalfToEven": partial(apply, "rint"),
    "RoundHalfAwayFromZero": lambda x: _truncate(x + 0.5 * sign(x)),
    "Cast": lambda x: x,
    "Identity": lambda x: x,
    "Second": lambda like, x: x,
    "Tan": lambda x: apply("sin", x) / apply("cos", x),
    "Exp2": lambda x: apply("exp", x * math.log(2)),
    "Log2": lambda x: apply("log", x) / math.log(2),
    "Log10": lambda x: apply("log", x) / math.log(10),
    "Sigmoid": partial(apply, "sigmoid"),
    "Softplus": partial(apply, "softplus"),
}
