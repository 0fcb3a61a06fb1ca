"""Traced equations, and what their form says about how to solve them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pymc_falsify.simulators.ode.algebra import degree
from pymc_falsify.simulators.ode.derivatives import tangents
from pymc_falsify.simulators.ode.expression import (
    Expr,
    Tape,
    apply,
    as_expr,
    clip,
    equal,
    leaf,
    select,
    walk,
)

_JUMPS = ("lt", "le", "sign", "floor", "rint")
_KINKS = ("abs", "max", "min")


class _Graph(NamedTuple):
    """`rhs` on leaves of its own."""

    arguments: list[Expr]
    states: list[Expr]
    parameters: list[Expr]
    inputs: list[Expr]
    slopes: list[Expr]

    def varying(self, ops: Sequence[str]) -> list[Expr]:
        return [node for node in walk(self.slopes) if node.op in ops and not node.fixed]

    def sides(self) -> list[Expr]:
        kinks = self.varying(_KINKS)
        return self.varying(_JUMPS) + [
            node.args[0] < (0 if node.op == "abs" else node.args[1]) for node in kinks
        ]


@dataclass(frozen=True)
class System:
    """Traced equations. `rhs` and `observe` take the time, states, parameters and inputs, flat."""

    y0: Tape
    rhs: Tape
    observe: Tape
    n_parameters: int
    n_inputs: int

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def n_states(self) -> int:
        return len(self.y0.outputs)

    @property
    def n_outputs(self) -> int:
        return len(self.observe.outputs)

    @property
    def is_smooth(self) -> bool:
        """Whether `rhs` has neither kinks nor jumps along a solution."""
        return not self._graph().varying((*_KINKS, *_JUMPS))

    @property
    def is_polynomial(self) -> bool:
        """Whether `rhs` is a polynomial in the states, linear in the inputs, and free of time."""
        graph = self._graph()
        degrees = {graph.arguments[0]: math.inf, **dict.fromkeys(graph.inputs, 1)}
        return degree(graph.slopes, degrees) <= 1

    @property
    def has_moving_jumps(self) -> bool:
        """Whether `rhs` may jump at times that differ from particle to particle."""
        graph = self._graph()
        return not {*graph.states, *graph.parameters}.isdisjoint(walk(graph.varying(_JUMPS)))

    @cached_property
    def switches(self) -> Tape:
        """The parts of `rhs` that change by jumps."""
        graph = self._graph()
        return Tape.record(graph.arguments, graph.varying(_JUMPS))

    @cached_property
    def softened(self) -> Tape:
        """`rhs` with a ramp for each switch that can hold a solution, as friction holds a mass.

        A last argument is the time in which the jump carries the state across its ramp. As that
        shrinks, the solution tends to Filippov's, which slides along the switch.
        """
        graph, time = self._graph(), leaf(fixed=True)
        ramps = {}
        for switch in graph.varying(("lt", "le", "sign")):
            a, b = switch.args[0], switch.args[-1]
            gap = {"lt": b - a, "le": a - b, "sign": a}[switch.op]
            on, off = (_replaced(graph.slopes, {switch: as_expr(side)}) for side in (1, 0))
            jump = {y: p - q for y, p, q in zip(graph.states, on, off, strict=True) if p is not q}
            (speed,) = tangents([gap], jump)
            if not speed.equals(0):
                ramp = clip(gap / (time * abs(speed) + 1e-200), -1 if switch.op == "sign" else 0, 1)
                ramps[switch] = 1 - ramp if switch.op == "le" else ramp
        return Tape.record([*graph.arguments, time], _replaced(graph.slopes, ramps))

    @cached_property
    def corners(self) -> Tape:
        """The same, and the side of each kink, where the Jacobian jumps."""
        graph = self._graph()
        return Tape.record(graph.arguments, graph.sides())

    @cached_property
    def softened_corners(self) -> Tape:
        graph, time = self._graph(), leaf(fixed=True)
        graph = graph._replace(slopes=self.softened(*graph.arguments, time))
        return Tape.record([*graph.arguments, time], graph.sides())

    def _graph(self) -> _Graph:
        states, inputs = ([leaf() for _ in range(n)] for n in (self.n_states, self.n_inputs))
        parameters = [leaf(fixed=True) for _ in range(self.n_parameters)]
        arguments = [leaf(), *states, *parameters, *inputs]
        return _Graph(arguments, states, parameters, inputs, self.rhs(*arguments))


def _replaced(outputs: list[Expr], switches: dict[Expr, Expr]) -> list[Expr]:
    """`outputs` with other values for those switches, where a truth may lie between 0 and 1."""
    new, blurred = dict(switches), set(switches)
    for node in walk(outputs, switches):
        if not any(arg in new for arg in node.args):
            continue
        args = [new.get(arg, arg) for arg in node.args]
        a, b = args[0], args[-1]
        if node.op in ("and", "or", "not") and not blurred.isdisjoint(node.args):
            new[node] = {"and": a * b, "or": a + b - a * b, "not": 1 - a}[node.op]
            blurred.add(node)
        elif node.op == "select" and node.args[0] in blurred:
            # The branch not taken may be NaN.
            new[node] = select(equal(a, 0), b, select(equal(a, 1), args[1], b + a * (args[1] - b)))
        else:
            new[node] = apply(node.op, *args)
    return [new.get(node, node) for node in outputs]
