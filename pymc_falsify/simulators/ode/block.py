"""A block of particles, a SIMD lane each, as a kernel sees it."""

import sys
from collections.abc import Callable, Sequence

from pymc_falsify.graph.contracts import Status
from pymc_falsify.simulators.ode.codegen import Code, Variable
from pymc_falsify.simulators.ode.derivatives import tangents
from pymc_falsify.simulators.ode.expression import (
    Expr,
    Tape,
    Value,
    apply,
    as_expr,
    copy,
    equal,
    larger,
    polynomial,
    select,
    smaller,
    total,
)
from pymc_falsify.simulators.ode.problem import SETTINGS, TIGHTEST_RTOL, Problem
from pymc_falsify.simulators.ode.steppers import Step, Vector

EPSILON = sys.float_info.epsilon


class Block:
    """The particles in the lanes, and where they stand on the grid."""

    def __init__(
        self, code: Code, problem: Problem, items: Expr, soften: bool, clamp: bool, floor: Value
    ) -> None:
        self.code, self.problem, self.system = code, problem, problem.system
        #: Whether a root takes a negative argument for zero. The control must then watch it.
        self.clamp = clamp
        #: Each adds to the slope the force that holds a body at rest.
        self.supports: list[Callable[[Expr, Vector, Vector], Vector]] = []
        system, accuracy = problem.system, code.numbers["accuracy"]
        numbers = [
            code.read("settings", index, fixed=True)
            for index in range(len(SETTINGS) + system.n_states)
        ]
        self.start, self.dt, rtol, max_steps, self.keep_peak, *atol = numbers
        #: The share of their feeders' peak below which the states of a chain are precursors.
        self.floor = select(self.keep_peak, floor, 0)
        self.max_steps = max_steps * smaller(larger(accuracy**-0.5, 1), 10)
        accuracy = accuracy * code.numbers["allowance"]
        self.rtol = larger(rtol * accuracy, TIGHTEST_RTOL)
        self.atol = [each * accuracy + sys.float_info.min for each in atol]
        self.n_times = code.numbers["n_times"]
        self.end = code.read("times", self.n_times - 1, fixed=True)
        self.span = self.end - self.start
        self.ramp_time = [larger(0.01 * self.rtol, 1e-12) * self.span] if soften else []

        size = system.n_parameters
        row = apply("floor", (items + 0.5) / size) if problem.sensitivities else items
        self.p = [code.read("parameters", row * size + k, fixed=True) for k in range(size)]
        self._seeds = {each: equal(items - row * size, k) for k, each in enumerate(self.p)}
        self.varied_parameter = total(select(self._seeds[each], each, 0) for each in self.p)
        self.row_length = self.n_times * system.n_outputs
        self.rows = {"values": row} | ({"derivatives": items} if problem.sensitivities else {})
        self._starts = [(array, row * self.row_length) for array, row in self.rows.items()]

        self.time = code.variable(self.start, wide=False)
        self.sample = code.variable(0, wide=False)
        self.written = code.variable(0, wide=False)
        self.status = code.variable(Status.OK)
        self.effort = code.variable(0)
        self.nan_if_not_finite = code.variable(0)
        self.locate()
        self.y: Vector = system.y0(*self.p)
        self.slope: Vector = []
        self._state = [code.variable(value) for value in self.extended(self.y)]
        self._slope = [code.variable(0) for _ in self._state]
        self.refresh_slope()

    def locate(self) -> None:
        """Fetch the time, and the piece of the input that starts at or before it."""
        self.t = self.time.get()
        sample, terms = self.sample.get(), self.problem.degree + 1
        channels = self.system.n_inputs
        self._into_piece = self.t - self.sample_time(sample)
        self._pieces = [
            [self.code.read("pieces", (sample * channels + c) * terms + k) for k in range(terms)]
            for c in range(channels)
        ]

    def sample_time(self, sample: Expr) -> Expr:
        if self.problem.uneven:
            return self.code.read("settings", len(SETTINGS) + self.system.n_states + sample)
        return self.start + sample * self.dt

    def fetch(self) -> None:
        """Make `y` and `slope` the current ones. `state` is `y` followed by its sensitivities."""
        n = self.system.n_states
        self._held = [get_all(self._state), get_all(self._slope)]
        self.state = self._held[0]
        self.y, self.slope = (values[:n] for values in self._held)
        for values in self._held:
            self._seeds.update(zip(values[:n], values[n:], strict=False))

    def arguments(self, elapsed: Expr, y: Vector) -> Vector:
        u = [polynomial(piece, self._into_piece + elapsed) for piece in self._pieces]
        return [self.t + elapsed, *y, *self.p, *u]

    def call(self, tape: Tape, elapsed: Expr, y: Vector) -> Vector:
        return tape(*self.arguments(elapsed, y))

    def along(self, tape: Tape, elapsed: Expr, y: Vector, slope: Vector) -> tuple[Vector, Vector]:
        """A tape's values, and their rates of change along a solution with that slope."""
        time, state = copy(elapsed), [copy(value) for value in y]
        values = self.call(tape, time, state)
        return values, tangents(values, {time: 1, **dict(zip(state, slope, strict=True))})

    def free_rhs(self, elapsed: Expr, y: Vector) -> Vector:
        tape = self.system.softened if self.ramp_time else self.system.fused_rhs
        if self.clamp:
            tape = self.system.clamped_softened if self.ramp_time else self.system.clamped_rhs
        return tape(*self.arguments(elapsed, y), *self.ramp_time)

    def rhs(self, elapsed: Expr, y: Vector) -> Vector:
        slope = self.free_rhs(elapsed, y)
        for support in self.supports:
            slope = support(elapsed, y, slope)
        return slope

    def sides(self, elapsed: Expr, y: Vector) -> Vector:
        """Values that change where a step must be short: where `rhs` or a Jacobian in use jumps."""
        tape = self.system.corners if self.problem.sensitivities else self.system.switches
        if self.ramp_time:
            tape = self.system.softened_corners
        return tape(*self.arguments(elapsed, y), *self.ramp_time)

    def sensitivity(self, values: Vector) -> Vector:
        """Differentiating whole steps gives the exact derivative of the computed solution."""
        return tangents(values, self._seeds, fuse=True) if self.problem.sensitivities else []

    def extended(self, values: Vector) -> Vector:
        return values + self.sensitivity(values)

    def refresh_slope(self, elapsed: Value = 0, where: Value = 1) -> None:
        self.fetch()
        pairs = zip(self.extended(self.rhs(as_expr(elapsed), self.y)), self._held[1], strict=True)
        set_all(self._slope, [select(where, new, old) for new, old in pairs])

    def jump(
        self,
        elapsed: Expr,
        where: Expr,
        then: Callable[[Expr, Vector], Vector] = lambda elapsed, y: y,
        delay: Value = 0,
    ) -> None:
        """Go on from the state `then(elapsed, y)`, with the slope that holds there.

        `delay` is the sensitivity of the jump's time. For that long, the old slope acts in place
        of the new.
        """
        self.fetch()
        time, y = copy(elapsed), [copy(value) for value in self.y]
        state = then(time, y)
        if self.problem.sensitivities:
            before = zip(y, self.state[len(y) :], self.slope, strict=True)
            seeds = {time: delay, **{node: own + slope * delay for node, own, slope in before}}
            after = zip(tangents(state, self._seeds | seeds), self.rhs(time, state), strict=True)
            state = state + [own - slope * delay for own, slope in after]
        set_all(self._state, [select(where, a, b) for a, b in zip(state, self.state, strict=True)])
        self.refresh_slope(elapsed, where)

    def take(self, step: Step, where: Value = 1) -> None:
        n = self.system.n_states
        both = self.extended(step.state + step.slope)
        new = both[:n] + both[2 * n : 3 * n], both[n : 2 * n] + both[3 * n :]
        for variables, values, old in zip((self._state, self._slope), new, self._held, strict=True):
            set_all(variables, [select(where, a, b) for a, b in zip(values, old, strict=True)])

    def running(self) -> Expr:
        return equal(self.status.get(), Status.OK)

    def stop(self, where: Expr, status: Value) -> None:
        self.status.set(select(where & self.running(), status, self.status.get()))

    def next_time(self) -> Expr:
        return self.code.read("times", smaller(self.written.get(), self.n_times - 1))

    def slack(self) -> Expr:
        """An output time that is a sample's, but for rounding, needs no step of its own."""
        return 8 * EPSILON * (abs(self.start) + abs(self.end)) * (self.system.n_inputs > 0)

    def write_due_outputs(self) -> None:
        code, count = self.code, self.system.n_outputs
        with code.loop(
            lambda: (
                (self.written.get() < self.n_times) & (self.next_time() <= self.t + self.slack())
            )
        ):
            self.fetch()
            outputs = self.call(self.system.clamped_observe, as_expr(0), self.y)
            index = self.written.get()
            for k, value in enumerate(self.extended(outputs)):
                code.scatter(*self._starts[k // count], index * count + k % count, value)
            check = total((value - value for value in outputs), self.nan_if_not_finite.get())
            self.nan_if_not_finite.set(check)
            self.written.set(index + 1)


def get_all(variables: Sequence[Variable]) -> Vector:
    return [variable.get() for variable in variables]


def set_all(variables: Sequence[Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)
