"""Where equations stop being defined: the arguments of roots and logarithms, and denominators."""

import sys
from collections.abc import Sequence

from pymc_falsify.simulators.ode.expression import Expr, apply, as_expr, equal, select, walk

#: A denominator that falls by this factor within a step may hide a pulse between its stages.
NOTCH_DEPTH = 100

_NEVER_NEGATIVE = ("sqrt", "exp", "cosh", "sigmoid", "softplus")
_KEEPS_SIGN = ("add", "mul", "div", "min")


def roots(outputs: Sequence[Expr]) -> list[Expr]:
    """The square roots and real powers whose argument may turn negative during a solve."""
    safe = _never_negative(outputs)
    return [
        node
        for node in walk(outputs)
        if node.op in ("sqrt", "pow") and not node.args[0].fixed and node.args[0] not in safe
    ]


def denominators(outputs: Sequence[Expr]) -> list[Expr]:
    """Those that may change sign during a solve."""
    safe = _never_negative(outputs)
    nodes = list(walk(outputs))
    # A pivot changes sign when its row is swapped.
    safe |= {node for node in nodes if node.op == "select" and node.args[0].op == "outweighs"}
    found = (node.args[1] for node in nodes if node.op == "div")
    return [each for each in dict.fromkeys(found) if not each.fixed and each not in safe]


def folded(node: Expr) -> Expr | None:
    """The x of |x| or x², which hide its passing through zero."""
    is_square = node.op == "mul" and node.args[0] is node.args[1]
    return node.args[0] if node.op == "abs" or is_square else None


def notches(outputs: Sequence[Expr]) -> list[Expr]:
    """For each denominator like K² + x², x while that is far from its minimum, else 0."""
    found = []
    for denominator in dict.fromkeys(node.args[1] for node in walk(outputs) if node.op == "div"):
        nodes = list(walk([denominator]))
        for fold in nodes:
            if not fold.fixed and (base := folded(fold)) is not None:
                new = {fold: as_expr(0)}
                for node in nodes:
                    if node is not fold and any(arg in new for arg in node.args):
                        new[node] = apply(node.op, *(new.get(arg, arg) for arg in node.args))
                least = abs(new[denominator])
                far = (least > 0) & (abs(denominator) > NOTCH_DEPTH * least)
                found.append(select(far, base, 0))
    return found


def magnified(outputs: Sequence[Expr]) -> list[Expr]:
    """The values that still matter when they are tiny, by a power, logarithm or quotient."""
    position = {"pow": 0, "log": 0, "div": 1}
    return [node.args[position[node.op]] for node in walk(outputs) if node.op in position]


def clamped(outputs: Sequence[Expr], chosen: Sequence[Expr]) -> list[Expr]:
    """`outputs`, where the `chosen` roots take a negative argument for zero.

    A `chosen` logarithm takes zero for the smallest number, so that x log x vanishes with x.
    """
    new: dict[Expr, Expr] = {}
    clamps = set(chosen)
    for node in walk(outputs):
        args = [new[arg] for arg in node.args]
        if node in clamps and node.op == "log":
            args[0] = select(equal(args[0], 0), sys.float_info.min, args[0])
        elif node in clamps:
            undefined = args[0] <= 0
            if node.op == "pow":
                undefined = undefined & ~equal(args[1], apply("rint", args[1]))
            args[0] = select(undefined, 0, args[0])
        new[node] = apply(node.op, *args) if args else node
    return [new[node] for node in outputs]


def continued(slopes: Sequence[Expr]) -> list[Expr]:
    """`slopes`, with all their roots and logarithms clamped."""
    logarithms = [node for node in walk(slopes) if node.op == "log" and not node.fixed]
    return clamped(slopes, roots(slopes) + logarithms)


def _never_negative(outputs: Sequence[Expr]) -> set[Expr]:
    safe: set[Expr] = set()
    for node in walk(outputs):
        known = [arg in safe for arg in node.args]
        if (
            node.op in _NEVER_NEGATIVE
            or (node.op == "constant" and node.payload >= 0)
            or folded(node) is not None
            or (node.op in _KEEPS_SIGN and all(known))
            or (node.op == "max" and any(known))
            or (node.op == "pow" and known[0])
        ):
            safe.add(node)
    return safe
