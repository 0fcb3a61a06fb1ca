"""What a graph's form allows: fewer operations, or a cheaper method."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from pymc_falsify.simulators.ode.expression import Expr, apply, as_expr, copy, total, walk

#: A coefficient that is fixed during a solve, and the power of each factor that is not.
type Term = tuple[Expr, Counter[Expr]]


def degree(outputs: Sequence[Expr], degrees: Mapping[Expr, float]) -> float:
    """The highest degree of `outputs` as polynomials, given their leaves'; inf if they are none."""
    known = dict(degrees)
    for node in walk(outputs, degrees):
        parts = [known[arg] for arg in node.args]
        if node.fixed or not parts:
            known[node] = 0
        elif node.op in ("add", "sub", "neg"):
            known[node] = max(parts)
        else:
            known[node] = sum(parts) if node.op == "mul" else math.inf
    return max(known[node] for node in outputs)


def magnitudes(outputs: Sequence[Expr]) -> list[Expr]:
    """The size that each would have if none of its terms cancelled."""
    size: dict[Expr, Expr] = {}
    for node in walk(outputs):
        parts = [size[arg] for arg in node.args]
        if node.op in ("add", "sub", "neg"):
            size[node] = total(parts)
        else:
            size[node] = parts[0] * parts[1] if node.op == "mul" else abs(node)
    return [size[node] for node in outputs]


def factored(outputs: Sequence[Expr]) -> list[Expr]:
    """The same values, with sums of powers in Horner's form and fixed factors gathered.

    Products are never multiplied out, so a difference that the user wrote keeps its precision.
    """
    nodes = list(walk(outputs))
    uses = Counter([*outputs, *(arg for node in nodes for arg in node.args)])
    sums: dict[Expr, list[Term]] = {}
    built: dict[Expr, Expr] = {}

    def single(node: Expr) -> Term:
        terms = sums[node]
        cheap = len(terms) == 1 and (uses[node] == 1 or len(terms[0][1]) <= 1)
        return terms[0] if cheap else _atom(built[node])

    def addends(node: Expr, sign: int) -> list[Term]:
        terms = sums[node] if uses[node] == 1 else [single(node)]
        return [(sign * coefficient, powers) for coefficient, powers in terms]

    def build(node: Expr) -> None:
        if node not in built:
            built[node] = _horner(sums[node])

    for node in nodes:
        adding = node.op in ("add", "sub", "neg") and not node.fixed
        for arg in node.args:
            if not (adding and uses[arg] == 1):
                build(arg)
        if adding:
            signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[node.op]
            sums[node] = [t for pair in zip(node.args, signs, strict=True) for t in addends(*pair)]
        elif node.op == "mul" and not node.fixed:
            (a, a_powers), (b, b_powers) = map(single, node.args)
            sums[node] = [(a * b, a_powers + b_powers)]
        else:
            built[node] = apply(node.op, *(built[arg] for arg in node.args)) if node.args else node
            sums[node] = [_atom(built[node])]
    for node in outputs:
        build(node)
    return [built[node] for node in outputs]


def fused(outputs: Sequence[Expr]) -> list[Expr]:
    """The same values, where the second of two unlike products fuses with their addition.

    `codegen` leaves two products apart so that equal ones cancel exactly, and does not see a
    product through a `copy`.
    """
    new: dict[Expr, Expr] = {}
    height: dict[Expr, int] = {}
    for node in walk(outputs):
        args, heights = [new[arg] for arg in node.args], [height[arg] for arg in node.args]
        height[node] = 0 if node.fixed or not args else 1 + max(heights)
        products = node.op == "add" and args[0].op == args[1].op == "mul"
        if products and abs(heights[0] - heights[1]) > 1:
            args[0] = copy(args[0])
        new[node] = apply(node.op, *args) if args else node
    return [new[node] for node in outputs]


def _atom(node: Expr) -> Term:
    return (node, Counter()) if node.fixed else (as_expr(1), Counter([node]))


def _horner(terms: list[Term]) -> Expr:
    """Take out the commonest factor, again and again."""
    groups = []
    while shared := Counter(factor for _, powers in terms for factor in powers).most_common(1):
        factor, count = shared[0]
        if count == 1:
            break
        inside = [term for term in terms if factor in term[1]]
        terms = [term for term in terms if factor not in term[1]]
        lowest = min(powers[factor] for _, powers in inside)
        rest = _horner([(c, powers - Counter({factor: lowest})) for c, powers in inside])
        groups.append(factor**lowest * rest)
    # Bare terms first, so that each product can fuse with its addition.
    terms = sorted(terms, key=lambda term: (bool(term[1]), not term[0].equals(1)))
    products = [
        math.prod((factor**power for factor, power in powers.items()), start=coefficient)
        for coefficient, powers in terms
    ]
    signed = [not powers or c.equals(1) or c.equals(-1) for c, powers in terms]
    plain, scaled = (
        [p for p, s in zip(products, signed, strict=True) if s == own] for own in (1, 0)
    )
    if min(len(plain), len(scaled)) > 1:
        # In one long sum, each product would wait for the terms before it.
        return total(plain) + total([*scaled, *groups])
    return total([*products, *groups])
