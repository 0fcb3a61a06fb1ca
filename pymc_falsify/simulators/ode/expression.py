"""Scalar expression graphs: what equations are traced to and kernels are written in.

Every value is a float, and a truth value is 0 or 1. PyTensor's own graphs are not used here, as
one implicit step has thousands of nodes, which it takes seconds to build and differentiate.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np

type Value = Expr | float

_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "rint": np.rint,
    "pow": np.power,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "outweighs": lambda a, b: abs(a) > abs(b),
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    **{op: getattr(np, op) for op in ("exp", "expm1", "log1p", "sin", "cos", "sinh", "tanh")},
}


def _operator(op: str, swap: bool = False) -> Callable[..., "Expr"]:
    return (lambda a, b: apply(op, b, a)) if swap else (lambda *args: apply(op, *args))


class Expr:
    """An operation on other expressions, a `constant`, or a `leaf` that stands for an input."""

    __slots__ = ("args", "fixed", "op", "payload")

    def __init__(
        self, op: str, args: tuple["Expr", ...] = (), payload: Any = None, fixed: bool = False
    ) -> None:
        self.op, self.args, self.payload = op, args, payload
        if args:  # There are at most three.
            fixed = args[0].fixed and args[-1].fixed and args[len(args) // 2].fixed
        #: Whether it keeps one value throughout a solve.
        self.fixed: bool = fixed

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __and__, __or__, __invert__ = _operator("and"), _operator("or"), _operator("not")
    __neg__, __abs__, __pow__ = _operator("neg"), _operator("abs"), _operator("pow")

    def __bool__(self) -> bool:
        raise TypeError("An expression has no value until its kernel runs.")

    def equals(self, number: float) -> bool:
        """Whether this is that constant."""
        return self.op == "constant" and self.payload == number


def leaf(payload: Any = None, fixed: bool = False) -> Expr:
    return Expr("leaf", payload=payload, fixed=fixed)


def as_expr(value: Value) -> Expr:
    return value if isinstance(value, Expr) else Expr("constant", (), float(value), fixed=True)


def apply(op: str, *values: Value) -> Expr:
    """The operation `op`, with constants folded and zeros and ones simplified away."""
    args = tuple(map(as_expr, values))
    a, b = args[0], args[-1]
    if a.op != "constant" and b.op != "constant" and op not in ("neg", "div"):
        return Expr(op, args)
    if a.op == b.op == "constant" and op in _FOLDS:
        with np.errstate(all="ignore"):
            return as_expr(_FOLDS[op](*(arg.payload for arg in args)))
    match op:
        case "add" | "sub" | "or" if b.equals(0):
            return a
        case "add" if a.equals(0):
            return b
        case "sub" if a.equals(0):
            return -b
        case "mul" | "div" if a.equals(0) or b.equals(1):
            return a
        case "and" if a.equals(0) or b.equals(0):
            return as_expr(0)
        case "mul" if b.equals(0) or a.equals(1):
            return b
        case "mul" if a.equals(-1) or b.equals(-1):
            return -(b if a.equals(-1) else a)
        case "neg" if a.op == "neg":
            return a.args[0]
        case "div" if b.fixed and not a.fixed:
            return a * (1 / b)  # the reciprocal leaves the stepping loop
        case "select" if a.op == "constant":
            return args[1] if a.payload else b
        case "select" if args[1].equals(0) and b.equals(0):
            return b
        case "pow" if b.op == "constant" and 2 * b.payload % 1 == 0 and abs(b.payload) <= 1024:
            return _small_power(a, b.payload)
    return Expr(op, args)


def _small_power(base: Expr, exponent: float) -> Expr:
    if exponent < 0:
        return 1 / _small_power(base, -exponent)
    if exponent % 1:
        return _small_power(base, exponent - 0.5) * apply("sqrt", base)
    if exponent <= 1:
        return base if exponent else as_expr(1)
    result = base if exponent % 2 else as_expr(1)
    return result * _small_power(base * base, exponent // 2)


def select(condition: Value, if_true: Value, if_false: Value) -> Expr:
    return apply("select", condition, if_true, if_false)


def equal(a: Value, b: Value) -> Expr:
    return apply("eq", a, b)


def larger(a: Value, b: Value) -> Expr:
    """The maximum, which is `a` if either is NaN."""
    return select(apply("lt", a, b), b, a)


def smaller(a: Value, b: Value) -> Expr:
    """The minimum, which is `a` if either is NaN."""
    return select(apply("lt", b, a), b, a)


def copy(x: Expr) -> Expr:
    """The same value as a node of its own, along which a graph can be differentiated."""
    return Expr("copy", (x,))


def any_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(lambda found, condition: condition | found, conditions, as_expr(0))


def sign(x: Expr) -> Expr:
    return apply("sign", x)


def clip(x: Expr, low: Value, high: Value) -> Expr:
    return apply("min", apply("max", x, low), high)


def total(terms: Iterable[Value], start: Value = 0) -> Expr:
    return as_expr(sum(terms, as_expr(start)))


def polynomial(coefficients: Sequence[Value], x: Expr) -> Expr:
    """Horner's rule, with the constant coefficient first."""
    result = as_expr(0)
    for coefficient in reversed(coefficients):
        result = result * x + coefficient
    return result


def walk(outputs: Sequence[Expr], known: Any = ()) -> Iterator[Expr]:
    """Each node once, after its arguments, without going into those that are in `known`."""
    seen: set[Expr] = set()
    stack: list[tuple[Any, Iterator[Expr]]] = [(None, iter(outputs))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen and node not in known:
                seen.add(node)
                stack.append((node, iter(node.args)))
                break
        else:
            node = stack.pop()[0]
            if stack:
                yield node


@dataclass(frozen=True)
class Tape:
    """A function from expressions to expressions, in a flat form that pickles and compares."""

    steps: tuple[tuple[str, tuple[int, ...], float | None], ...]
    outputs: tuple[int, ...]

    @classmethod
    def record(cls, inputs: Sequence[Expr], outputs: Sequence[Expr]) -> Self:
        position = {node: index for index, node in enumerate(inputs)}
        steps: dict[tuple[str, tuple[int, ...], float | None], int] = {}
        for node in walk(outputs, position):
            step = (node.op, tuple(position[arg] for arg in node.args), node.payload)
            position[node] = steps.setdefault(step, len(inputs) + len(steps))
        return cls(tuple(steps), tuple(position[node] for node in outputs))

    def __call__(self, *inputs: Expr) -> list[Expr]:
        nodes = list(inputs)
        for op, args, constant in self.steps:
            if constant is None:
                nodes.append(apply(op, *[nodes[index] for index in args]))
            else:
                nodes.append(as_expr(constant))
        return [nodes[index] for index in self.outputs]
