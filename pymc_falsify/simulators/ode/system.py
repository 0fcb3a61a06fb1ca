"""Traced equations, and what their form says about how to solve them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pymc_falsify.simulators.ode import singularities
from pymc_falsify.simulators.ode.algebra import degree, fused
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
    sign,
    total,
    walk,
)
from pymc_falsify.simulators.ode.precursors import Chain, find_chain

_JUMPS = ("lt", "le", "sign", "floor", "rint")
_KINKS = ("abs", "max", "min")
_RAMPS = ("tanh", "sigmoid", "softplus", "erf", "erfc", "atan")
#: Functions that can turn a gentle extreme of their argument into a narrow pulse.
_SHARPENING = ("exp", "expm1", "pow", "cosh", "lt", "le", "sign", *_KINKS, *_RAMPS)
#: The square of one of these is shifted, or a high power, and may make a pulse too.
_COMPOUND = ("add", "sub", "mul")


class TracedEvent(NamedTuple):
    then: Tape
    #: The gap, with the arguments of `rhs`. Without a `direction`, the times, from the parameters.
    trigger: Tape
    direction: int | None


class _Graph(NamedTuple):
    """`rhs` on leaves of its own."""

    arguments: list[Expr]
    states: list[Expr]
    parameters: list[Expr]
    inputs: list[Expr]
    slopes: list[Expr]

    def varying(self, ops: Sequence[str]) -> list[Expr]:
        return [node for node in walk(self.slopes) if node.op in ops and not node.fixed]

    def of_time_alone(self, outputs: Sequence[Expr]) -> list[Expr]:
        """The nodes that vary with time, but with no state or input."""
        others = {*self.states, *self.inputs}
        for node in walk(outputs):
            if not others.isdisjoint(node.args):
                others.add(node)
        return [node for node in walk(outputs) if node not in others and not node.fixed]

    def switching(self, ops: Sequence[str]) -> list[Expr]:
        """The nodes of those kinds that are not breakpoints in time."""
        timed = set(self.of_time_alone(self.slopes))
        return [node for node in self.varying(ops) if node not in timed]

    def sides(self) -> list[Expr]:
        return self.switching(_JUMPS) + [_gap(node) < 0 for node in self.switching(_KINKS)]

    def record(self, outputs: Sequence[Expr]) -> Tape:
        return Tape.record(self.arguments, outputs)


def _gap(node: Expr) -> Expr:
    """What a switch or kink compares with zero."""
    return node.args[0] - node.args[1] if node.op in ("lt", "le", "max", "min") else node.args[0]


@dataclass(frozen=True)
class System:
    """Traced equations. `rhs` and `observe` take the time, states, parameters and inputs, flat."""

    y0: Tape
    rhs: Tape
    observe: Tape
    n_parameters: int
    n_inputs: int
    events: tuple[TracedEvent, ...] = ()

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
        """Whether `rhs` may jump where a state, or an input, passes a level that can move."""
        graph = self._graph()
        return not {*graph.states, *graph.parameters}.isdisjoint(walk(graph.switching(_JUMPS)))

    @property
    def is_interrupted(self) -> bool:
        """Whether steps must end at times that differ from particle to particle."""
        return bool(self.events or self.time_marks.outputs)

    @cached_property
    def switches(self) -> Tape:
        """The parts of `rhs` that change by jumps, at times that are not known beforehand."""
        graph = self._graph()
        return graph.record(graph.switching(_JUMPS))

    @cached_property
    def windows(self) -> Tape:
        """For each value that is compared with several levels, a count of those that it is past."""
        graph, counts = self._graph(), dict[Expr, list[Expr]]()
        for node in graph.switching(("lt", "le")):
            a, b = node.args
            if a.fixed or b.fixed:
                counts.setdefault(b if a.fixed else a, []).append(node if a.fixed else ~node)
        windows = [total(each) for each in counts.values() if len(each) > 1]
        for value, (below, *_) in counts.items():
            if (base := singularities.folded(value)) is not None:
                windows.append(below * sign(base))
        return graph.record(windows)

    def _timed(self, graph: _Graph) -> tuple[list[Expr], list[Expr]]:
        """The jumps in time, then the values whose change of sign marks a bend or a peak."""
        jumps, signs = [], []
        for node in graph.of_time_alone(graph.slopes + self._gaps(graph)):
            if node.op in _JUMPS:
                jumps.append(node)
            elif node.op in (*_KINKS, *_RAMPS):
                signs.append(_gap(node))
            elif (base := singularities.folded(node)) is not None and base.op in _COMPOUND:
                signs += [base, *tangents([base], {graph.arguments[0]: 1})]
            if node.op in (*_SHARPENING, "div"):
                inner = node.args[1] if node.op == "div" else _gap(node)
                signs += tangents([inner], {graph.arguments[0]: 1})
        return jumps, [each for each in signs if not each.fixed]

    def _gaps(self, graph: _Graph) -> list[Expr]:
        crossings = [event for event in self.events if event.direction is not None]
        return [event.trigger(*graph.arguments)[0] for event in crossings]

    @cached_property
    def time_marks(self) -> Tape:
        """Functions of time alone that are constant between breakpoints."""
        graph = self._graph()
        jumps, signs = self._timed(graph)
        return graph.record(jumps + [each < 0 for each in signs])

    @cached_property
    def time_gaps(self) -> Tape:
        """For the first of those, which are jumps, what passes a fixed level there."""
        graph = self._graph()
        return graph.record([_gap(node) for node in self._timed(graph)[0]])

    @cached_property
    def phase_rates(self) -> Tape:
        """How fast the sines behind those marks turn, since a whole turn leaves no trace."""
        graph = self._graph()
        jumps, signs = self._timed(graph)
        nodes = graph.of_time_alone(jumps + signs + self._gaps(graph))
        phases = [node.args[0] for node in nodes if node.op in ("sin", "cos")]
        return graph.record(tangents(phases, {graph.arguments[0]: 1}))

    @cached_property
    def radicands(self) -> Tape:
        graph = self._graph()
        return graph.record([*dict.fromkeys(n.args[0] for n in singularities.roots(graph.slopes))])

    @cached_property
    def nonnegative_states(self) -> list[int]:
        """The states whose own root is taken."""
        graph = self._graph()
        radicands = self.radicands(*graph.arguments)
        factors = {arg for n in radicands if n.op == "mul" for arg in n.args} | set(radicands)
        return [i for i, state in enumerate(graph.states) if state in factors]

    @cached_property
    def fused_rhs(self) -> Tape:
        """`rhs` for equal steps. If its rounding spoils a cancellation, adaptive ones take over."""
        graph = self._graph()
        return graph.record(fused(graph.slopes))

    @cached_property
    def clamped_rhs(self) -> Tape:
        """`rhs`, where a root takes a negative argument for zero."""
        graph = self._graph()
        return graph.record(singularities.continued(graph.slopes))

    @cached_property
    def clamped_softened(self) -> Tape:
        arguments = [*self._graph().arguments, leaf(fixed=True)]
        slopes = self.softened(*arguments)
        return Tape.record(arguments, singularities.continued(slopes))

    @cached_property
    def clamped_observe(self) -> Tape:
        """`observe`, with the roots that it shares with `rhs` clamped as they are there."""
        graph = self._graph()
        radicands = self.radicands(*graph.arguments)
        both = graph.record(radicands + self.observe(*graph.arguments))(*graph.arguments)
        shared, outputs = set(both[: len(radicands)]), both[len(radicands) :]
        roots = [node for node in singularities.roots(outputs) if node.args[0] in shared]
        return graph.record(singularities.clamped(outputs, roots))

    @cached_property
    def denominators(self) -> tuple[Tape, Tape]:
        """Those that are polynomials in the states or have a notch, and the others."""
        graph = self._graph()
        found = singularities.denominators(graph.slopes)
        found, notches = (
            [each for each in group if not set(graph.states).isdisjoint(walk([each]))]
            for group in (found, singularities.notches(graph.slopes))
        )
        degrees = dict.fromkeys(graph.states, 1)
        plain = {each: degree([each], degrees) < math.inf for each in found}
        return (
            graph.record([each for each in found if plain[each]] + notches),
            graph.record([each for each in found if not plain[each]]),
        )

    @cached_property
    def derived_outputs(self) -> Tape:
        """The outputs that are more than a state."""
        graph = self._graph()
        outputs, states = self.clamped_observe(*graph.arguments), set(graph.states)
        return graph.record([each for each in outputs if each not in states])

    @cached_property
    def followed_states(self) -> list[int]:
        """The states that matter however far they decay: observed as they are, or magnified."""
        graph = self._graph()
        degrees = dict.fromkeys(graph.states, 1)
        linear = [each for each in self.observe(*graph.arguments) if degree([each], degrees) <= 1]
        found = set(walk(linear + singularities.magnified(graph.slopes)))
        # A state that its own square root drains forgets its errors as it empties.
        for root in graph.varying(("sqrt",)):
            inside = set(walk([root]))
            pairs = zip(graph.states, graph.slopes, strict=True)
            found.update(y for y, slope in pairs if y in inside and root not in walk([slope]))
        return [i for i, state in enumerate(graph.states) if state in found]

    @cached_property
    def chain(self) -> Chain:
        """The states that a disturbance reaches only through many others."""
        if self.events:
            return Chain()
        graph = self._graph()
        # Any numbers will do, to see which slopes vanish while the states at rest are still zero.
        numbers = [as_expr(math.sqrt(2 + k)) for k in range(self.n_parameters)]
        start = [leaf() if not y.equals(0) else y for y in self.y0(*graph.parameters)]
        slopes = self.rhs(graph.arguments[0], *start, *numbers, *graph.inputs)
        sources = [i for i, y in enumerate(start) if not (y.equals(0) and slopes[i].equals(0))]
        outputs = self.observe(*graph.arguments)
        exempt = singularities.magnified(graph.slopes + outputs) + graph.varying((*_JUMPS, "sqrt"))
        return find_chain(graph.states, graph.slopes, sources, outputs, exempt)

    @cached_property
    def softened(self) -> Tape:
        """`rhs` with a ramp for each switch that can hold a solution, as friction holds a mass.

        A last argument is the time in which the jump carries the state across its ramp. As that
        shrinks, the solution tends to Filippov's, which slides along the switch.
        """
        graph, time = self._graph(), leaf(fixed=True)
        ramps = {}
        for switch in graph.switching(("lt", "le", "sign")):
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
    def kinks(self) -> Tape:
        """What passes zero at each kink that is not a breakpoint."""
        graph = self._graph()
        return graph.record([*dict.fromkeys(map(_gap, graph.switching(_KINKS)))])

    @cached_property
    def alternating_states(self) -> list[int]:
        """Those whose stages can alternate: the states with a kink or a root in their own slope."""
        graph = self._graph()
        sharp = set(graph.switching((*_KINKS, *_JUMPS, "sqrt", "pow")))
        found = [i for i, slope in enumerate(graph.slopes) if not sharp.isdisjoint(walk([slope]))]
        # Without any, only stiffness can do that, and to any state.
        return found or list(range(self.n_states))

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
