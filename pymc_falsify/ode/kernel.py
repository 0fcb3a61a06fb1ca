"""The stepping loops, written once for every stepper.

A kernel takes a queue of particles in blocks, a SIMD lane each. A block walks one grid, made of
the output times and the input's samples, so no step crosses a kink of the input and no output is
interpolated. Particles that a kernel cannot finish stay in the queue, for the next kernel.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from pymc_falsify.contracts import Status
from pymc_falsify.ode.codegen import Code, Variable
from pymc_falsify.ode.derivatives import tangents
from pymc_falsify.ode.expression import (
    Expr,
    Value,
    apply,
    as_expr,
    equal,
    larger,
    polynomial,
    select,
    smaller,
    total,
)
from pymc_falsify.ode.steppers import Step, Stepper, Vector
from pymc_falsify.ode.tracing import System

ARRAYS = (
    *("settings", "parameters", "times", "pieces"),
    *("values", "derivatives", "status", "queue", "effort"),
)
NUMBERS = ("accuracy", "n_times", "n_queued")
#: The head of the `settings` array. An absolute tolerance per state follows.
SETTINGS = ("start", "dt", "rtol", "max_steps", "keep_peak")

EPSILON = sys.float_info.epsilon
#: Rounding swamps the error estimate below this.
TIGHTEST_RTOL = 1e-14


@dataclass(frozen=True)
class Problem:
    """All that a kernel's code depends on. The rest is data."""

    system: System
    #: Of the input's polynomial pieces.
    degree: int
    #: If so, each particle is queued once per parameter, and that lane also carries the
    #: derivatives along that parameter.
    sensitivities: bool = False


class Block:
    """The particles in the lanes, and where they stand on the grid."""

    def __init__(self, code: Code, problem: Problem, items: Expr) -> None:
        self.code, self.problem, self.system = code, problem, problem.system
        system, accuracy = problem.system, code.numbers["accuracy"]
        numbers = [
            code.read("settings", index, fixed=True)
            for index in range(len(SETTINGS) + system.n_states)
        ]
        self.start, self.dt, rtol, self.max_steps, self.keep_peak, *atol = numbers
        self.rtol = larger(rtol * accuracy, TIGHTEST_RTOL)
        self.atol = [each * accuracy + sys.float_info.min for each in atol]
        self.n_times = code.numbers["n_times"]
        self.end = code.read("times", self.n_times - 1, fixed=True)

        size = system.n_parameters
        row = apply("floor", (items + 0.5) / size) if problem.sensitivities else items
        self.p = [code.read("parameters", row * size + k, fixed=True) for k in range(size)]
        self._seeds = {each: equal(items - row * size, k) for k, each in enumerate(self.p)}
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
        self._state = [code.variable(value) for value in self._extended(self.y)]
        self._slope = [code.variable(0) for _ in self._state]
        self.refresh_slope()

    def locate(self) -> None:
        """Fetch the time, and the piece of the input that starts at or before it."""
        self.t = self.time.get()
        sample, terms = self.sample.get(), self.problem.degree + 1
        channels = self.system.n_inputs
        self._into_piece = self.t - (self.start + sample * self.dt)
        self._pieces = [
            [self.code.read("pieces", (sample * channels + c) * terms + k) for k in range(terms)]
            for c in range(channels)
        ]

    def fetch(self) -> None:
        """Make `y` and `slope` the current ones."""
        n = self.system.n_states
        self._held = [get_all(self._state), get_all(self._slope)]
        self.y, self.slope = (values[:n] for values in self._held)
        for values in self._held:
            self._seeds.update(zip(values[:n], values[n:], strict=False))

    def _arguments(self, elapsed: Expr, y: Vector) -> Vector:
        u = [polynomial(piece, self._into_piece + elapsed) for piece in self._pieces]
        return [self.t + elapsed, *y, *self.p, *u]

    def rhs(self, elapsed: Expr, y: Vector) -> Vector:
        return self.system.rhs(*self._arguments(elapsed, y))

    def _extended(self, values: Vector) -> Vector:
        """Differentiating whole steps gives the exact derivative of the computed solution."""
        return values + tangents(values, self._seeds) if self.problem.sensitivities else values

    def refresh_slope(self) -> None:
        self.fetch()
        set_all(self._slope, self._extended(self.rhs(as_expr(0), self.y)))

    def take(self, step: Step, where: Value = 1) -> None:
        n = self.system.n_states
        both = self._extended(step.state + step.slope)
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
            outputs = self.system.observe(*self._arguments(as_expr(0), self.y))
            index = self.written.get()
            for k, value in enumerate(self._extended(outputs)):
                code.scatter(*self._starts[k // count], index * count + k % count, value)
            check = total((value - value for value in outputs), self.nan_if_not_finite.get())
            self.nan_if_not_finite.set(check)
            self.written.set(index + 1)


def get_all(variables: Sequence[Variable]) -> Vector:
    return [variable.get() for variable in variables]


def set_all(variables: Sequence[Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)


class OnGrid:
    """One step per grid interval. Time and input are then the same in every lane, which is fast.

    The error is judged after each window of steps, by when a state that starts from rest has
    shown its size. A lane that fails is left for the next kernel.
    """

    WINDOW = 16

    def __init__(self, block: Block, stepper: Stepper, allowance: float) -> None:
        self.block, self.stepper, self.allowance = block, stepper, allowance
        code = block.code
        self.peak = [code.variable(abs(state)) for state in block.y]
        self.worst = [code.variable(0) for _ in block.y]
        self.steps = code.variable(0, wide=False)

    def advance(self, length: Expr) -> None:
        block = self.block
        block.fetch()
        step = self.stepper.step(block.rhs, as_expr(0), block.y, block.slope, length)
        block.take(step)
        for variables, values in ((self.peak, step.state), (self.worst, step.error)):
            for variable, value in zip(variables, values, strict=True):
                variable.set(larger(abs(value), variable.get()))
        self.steps.set(self.steps.get() + 1)
        with block.code.when(self.steps.get() >= self.WINDOW):
            self.judge()

    def judge(self) -> None:
        block, peaks = self.block, get_all(self.peak)
        ratios = [
            worst / (block.rtol * peak + atol) + (peak - peak)
            for worst, peak, atol in zip(get_all(self.worst), peaks, block.atol, strict=True)
        ]
        excess = total(ratio * ratio for ratio in ratios)
        block.effort.set(larger(excess, block.effort.get()))
        block.stop(~(excess <= self.allowance**2), Status.UNFINISHED)
        set_all(self.peak, [peak * block.keep_peak for peak in peaks])
        set_all(self.worst, [0] * len(peaks))
        self.steps.set(0)

    finish = judge


class Adaptive:
    """Each lane crosses a grid interval in steps of its own, under a mask."""

    def __init__(self, block: Block, stepper: Stepper, allowance: float) -> None:
        self.block, self.stepper, self.allowance = block, stepper, allowance
        code = block.code
        self.peak = [code.variable(abs(state)) for state in block.y]
        # A system at rest would otherwise stride over whatever wakes it.
        self.longest = (block.end - block.start) / 32
        self.proposal = code.variable(self.longest)
        self.steps = code.variable(0)
        self.stiff_steps = code.variable(0)

    def advance(self, length: Expr) -> None:
        block, code = self.block, self.block.code
        done = code.variable(select(block.running(), 0, length))
        self.steps.set(self.steps.get() - 1)  # the grid's own steps are free
        with code.loop(lambda: code.any(done.get() < length)):
            block.fetch()
            elapsed, proposal = done.get(), self.proposal.get()
            active, remaining = elapsed < length, length - elapsed
            parts = larger(-apply("floor", -remaining / proposal), 1)
            h = remaining / parts
            step = self.stepper.step(block.rhs, elapsed, block.y, block.slope, h)

            peaks = get_all(self.peak)
            sizes = [larger(abs(new), peak) for new, peak in zip(step.state, peaks, strict=True)]
            weights = self._weights(peaks, sizes, h <= block.rtol * length)
            excess = _norm_squared(step.error, weights)
            accepted = active & (excess <= 1)
            block.take(step, accepted)
            for variable, peak, size, new in zip(self.peak, peaks, sizes, step.state, strict=True):
                variable.set(select(accepted, select(block.keep_peak, size, abs(new)), peak))

            growth = _growth(excess, self.stepper.order)
            # A step that the grid cut short says nothing against a longer one.
            wanted = select(growth >= 1, larger(h * growth, proposal), h * growth)
            self.proposal.set(select(active, smaller(wanted, self.longest), proposal))
            done.set(select(accepted, select(parts > 1, elapsed + h, length), elapsed))
            self.steps.set(self.steps.get() + active)
            # Ordinary steps skip the search for trouble.
            crawling = active & (parts > 16)
            with code.when(code.any(crawling | (self.steps.get() > block.max_steps))):
                block.stop(self.steps.get() > block.max_steps, Status.UNFINISHED)
                self._watch_stiffness(step, weights, h, crawling & accepted)
                stalled = crawling & (wanted < 4 * EPSILON * elapsed + 1e-100 * length)
                self._judge_stall(stalled, h, excess, peaks)
                done.set(select(block.running(), done.get(), length))

    def _weights(self, peaks: Vector, sizes: Vector, brief: Expr) -> Vector:
        """One over each state's tolerance.

        A state that leaves zero as a high power of time has the same relative error in any first
        step. It is let through once that step is too brief to matter.
        """
        return [
            select(brief & equal(peak, 0), 0, 1 / self.allowance / (self.block.rtol * size + atol))
            for peak, size, atol in zip(peaks, sizes, self.block.atol, strict=True)
        ]

    def _watch_stiffness(self, step: Step, weights: Vector, h: Expr, where: Expr) -> None:
        """Give up where stability, not accuracy, keeps the step short for long."""
        if step.probe is None:
            return
        block = self.block
        moved, turned = (_norm_squared(vector, weights) for vector in step.probe)
        unstable = h * h * turned > 2.5**2 * moved
        count = self.stiff_steps.get()
        count = select(where, select(unstable, count + 1, 0.9 * count), count)
        self.stiff_steps.set(count)
        block.stop(where & (count > 50) & (block.end - block.t > 3000 * h), Status.UNFINISHED)

    def _judge_stall(self, stalled: Expr, h: Expr, excess: Expr, peaks: Vector) -> None:
        """The step has shrunk to nothing. Is that a singularity, or the solver's failure?"""
        block = self.block
        with block.code.when(block.code.any(stalled)):
            singular = ~equal(excess, excess)
            for y, slope, peak in zip(block.y, block.slope, peaks, strict=True):
                # At its peak, and doubling in a million steps that the clock cannot resolve.
                soaring = (abs(y) >= peak) & (y * slope > 0) & (abs(h * slope) > 1e-6 * peak)
                singular = singular | soaring
            block.stop(stalled, select(singular, Status.DIVERGED, Status.UNFINISHED))

    def finish(self) -> None:
        self.block.effort.set(self.steps.get())


def _norm_squared(vector: Vector, weights: Vector) -> Expr:
    scaled = [value * weight for value, weight in zip(vector, weights, strict=True)]
    return total(value * value for value in scaled)


def _growth(excess: Expr, order: int) -> Expr:
    """About 0.85 / error^(1/order), with the logarithm read off the float's bits."""
    log2 = apply("exponent", excess) + apply("mantissa", excess) - 1
    power = larger(smaller(log2 * (-0.5 / order) + math.log2(0.85), 2.5), -2.5)
    whole = apply("floor", power)
    return apply("two_to", whole) * (1 + (power - whole) * (0.66 + 0.34 * (power - whole)))


@dataclass(frozen=True)
class Method:
    """A stepper in a loop."""

    control: type[OnGrid | Adaptive]
    stepper: Stepper
    #: The factor on the tolerance at which this method's true error matches the others'.
    allowance: float = 1


def write_kernel(problem: Problem, method: Method, lanes: int) -> Code:
    """The kernel, which returns how many particles it left at the head of the queue."""
    code = Code(lanes, ARRAYS, NUMBERS)
    n_queued = code.numbers["n_queued"]
    n_left = code.variable(0, wide=False)
    with code.flushing_denormals(), code.each(n_queued, stride=lanes) as first:
        # Spare lanes repeat the last particle.
        items = code.read("queue", smaller(first + code.lane_numbers(), n_queued - 1))
        block = Block(code, problem, items)
        _walk_grid(block, method.control(block, method.stepper, method.allowance))
        statuses, efforts = block.status.get(), block.effort.get()
        with code.each(smaller(n_queued - first, lanes)) as lane:
            item, status = code.lane(items, lane), code.lane(statuses, lane)
            code.write("status", code.lane(block.rows["values"], lane), status, "i8")
            with code.when(equal(status, Status.UNFINISHED)):
                code.write("queue", n_left.get(), item)
                code.write("effort", n_left.get(), code.lane(efforts, lane))
                n_left.set(n_left.get() + 1)
            if method.control is Adaptive:
                with code.when(~equal(status, Status.OK)), code.each(block.row_length) as index:
                    for array, row in block.rows.items():
                        code.write(array, code.lane(row, lane) * block.row_length + index, math.nan)
    code.finish(n_left.get())
    return code


def _walk_grid(block: Block, control: OnGrid | Adaptive) -> None:
    code, forced = block.code, block.system.n_inputs > 0

    def unfinished() -> Expr:
        block.locate()
        block.write_due_outputs()
        return (block.written.get() < block.n_times) & code.any(block.running())

    with code.loop(unfinished):
        target = block.next_time()
        if forced:
            sample = block.sample.get()
            next_sample = block.start + (sample + 1) * block.dt
            reached = next_sample <= target + block.slack()
            target = select(reached, next_sample, target)
            block.sample.set(sample + reached)
            if block.problem.degree == 0:
                block.refresh_slope()  # the input has jumped
        control.advance(target - block.t)
        block.time.set(target)
    control.finish()
    adaptive = isinstance(control, Adaptive)
    finite = equal(block.nan_if_not_finite.get(), 0)
    block.stop(~finite, Status.DIVERGED if adaptive else Status.UNFINISHED)
