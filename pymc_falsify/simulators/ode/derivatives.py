"""Forward differentiation of expression graphs."""

import math
from collections.abc import Callable, Mapping, Sequence

from pymc_falsify.simulators.ode.expression import (
    Expr,
    Value,
    apply,
    as_expr,
    equal,
    select,
    sign,
    walk,
)

# The slope of each function of one argument, from its argument x and its value y.
_SLOPES: dict[str, Callable[[Expr, Expr], Value]] = {
    "abs": lambda x, y: sign(x),
    "sqrt": lambda x, y: 0.5 / y,
    "exp": lambda x, y: y,
    "expm1": lambda x, y: y + 1,
    "log": lambda x, y: 1 / x,
    "log1p": lambda x, y: 1 / (1 + x),
    "sin": lambda x, y: apply("cos", x),
    "cos": lambda x, y: -apply("sin", x),
    "asin": lambda x, y: (1 - x * x) ** -0.5,
    "acos": lambda x, y: -((1 - x * x) ** -0.5),
    "atan": lambda x, y: 1 / (1 + x * x),
    "sinh": lambda x, y: apply("cosh", x),
    "cosh": lambda x, y: apply("sinh", x),
    "tanh": lambda x, y: 1 - y * y,
    "sigmoid": lambda x, y: y * (1 - y),
    "softplus": lambda x, y: apply("sigmoid", x),
    "asinh": lambda x, y: (x * x + 1) ** -0.5,
    "acosh": lambda x, y: (x * x - 1) ** -0.5,
    "atanh": lambda x, y: 1 / (1 - x * x),
    "erf": lambda x, y: 2 / math.sqrt(math.pi) * apply("exp", -x * x),
    "erfc": lambda x, y: -2 / math.sqrt(math.pi) * apply("exp", -x * x),
}
_PIECEWISE_CONSTANT = {"lt", "le", "eq", "and", "or", "not", "floor", "rint", "sign", "outweighs"}
_ZERO = as_expr(0)


def tangents(
    outputs: Sequence[Expr], seeds: Mapping[Expr, Value], fuse: bool = False
) -> list[Expr]:
    """How `outputs` change when each key of `seeds` changes by its value.

    With `fuse`, a sum of two products takes two operations. It then no longer cancels exactly.
    """
    change = {node: as_expr(seed) for node, seed in seeds.items()}
    for node in walk(outputs, seeds):
        changes = [change[arg] for arg in node.args]
        still = node.op in _PIECEWISE_CONSTANT or all(each.equals(0) for each in changes)
        result = _ZERO if still else _chain_rule(node, changes)
        if fuse and result.op == "add" and result.args[0].op == result.args[1].op == "mul":
            result = apply("fma", *result.args[1].args, result.args[0])
        change[node] = result
    return [change[node] for node in outputs]


def _chain_rule(node: Expr, changes: list[Expr]) -> Expr:
    a, b, da, db = node.args[0], node.args[-1], changes[0], changes[-1]
    match node.op:
        case "add" | "sub" | "neg":
            return apply(node.op, *changes)
        case "copy":
            return da
        case "mul":
            return (a + a) * da if a is b else da * b + a * db
        case "fma":
            return da * node.args[1] + a * changes[1] + db
        case "div":
            return (da - node * db) / b
        case "select":
            return select(a, changes[1], db)
        case "max":
            return select(a < b, db, da)
        case "min":
            return select(b < a, db, da)
        case "pow":
            along_base = _unless_zero(da, _unless_zero(b, a ** (b - 1)))
            return along_base + _unless_zero(db, _unless_zero(node, apply("log", a)))
        case "atan2":
            return _unless_zero(da * b - a * db, 1 / (a * a + b * b))
        case "sqrt" | "log":
            return _unless_zero(da, _SLOPES[node.op](a, node))
    return da * _SLOPES[node.op](a, node)


def _unless_zero(factor: Expr, slope: Value) -> Expr:
    """Their product. A system at rest often sits where a slope is infinite, yet does not move."""
    return select(equal(factor, 0), 0, factor * slope)
