"""Two ways to take a block across one interval of the grid, with error control per lane."""

import math
from collections.abc import Callable
from functools import partial, reduce

from pymc_falsify.graph.contracts import Status
from pymc_falsify.simulators.ode.block import EPSILON, Block, get_all, set_all
from pymc_falsify.simulators.ode.breakpoints import Breakpoints
from pymc_falsify.simulators.ode.derivatives import tangents
from pymc_falsify.simulators.ode.expression import (
    Expr,
    any_of,
    apply,
    as_expr,
    copy,
    equal,
    larger,
    select,
    smaller,
    total,
)
from pymc_falsify.simulators.ode.kinks import Kinks
from pymc_falsify.simulators.ode.steppers import Step, Stepper, Vector
from pymc_falsify.simulators.ode.tolerance import Scale, Tolerance
from pymc_falsify.simulators.ode.triggers import Triggers

#: Past this share of `max_steps`, a decayed state is taken for rounding noise.
FOLLOWING_STEPS = 0.05
#: Steps that stability limits, before the stiff method is considered. Kinks can mimic such steps.
SMOOTH_PATIENCE, ROUGH_PATIENCE = 20, 50


class Trial:
    """A step, and what its stages met on their way."""

    def __init__(self, block: Block, stepper: Stepper, elapsed: Expr, h: Expr) -> None:
        self.block, self._stages = block, list[tuple[Expr, Vector]]()
        self.slopes: list[Vector] = []
        self._stepper, self._h = stepper, h
        self._start = elapsed, block.y
        self.step = stepper.step(self._rhs, elapsed, block.y, block.slope, h)
        self.error = block.extended(self.step.error)

    def _rhs(self, elapsed: Expr, y: Vector) -> Vector:
        self._stages.append((elapsed, y))
        self.slopes.append(self.block.rhs(elapsed, y))
        return self.slopes[-1]

    def meets(
        self, values: Callable[[Expr, Vector], Vector], differ: Callable[[Expr, Expr], Expr]
    ) -> Expr:
        """Whether any of the `values` at any stage differs in that way from the start."""
        first = values(*self._start)
        pairs = (pair for at in self._stages for pair in zip(first, values(*at), strict=True))
        return any_of(differ(*pair) for pair in pairs)

    def checked_error(self) -> Vector:
        """The estimate, but at least a share of any reversal between the last two slopes.

        At a steep kink the stages of a fourth-order pair can alternate, so that the step and its
        estimate both cancel.
        """
        error = list(self.error)
        if self.step.probe is not None and self._stepper.order == 4:
            for i in self.block.system.alternating_states:
                change, slope = self.step.probe[1][i], self.step.slope[i]
                reversal = abs(error[i]) + 0.01 * self._h * abs(change)
                error[i] = select(abs(change) > abs(slope), reversal, error[i])
        return error

    def crosses_poles(self) -> Vector:
        """For each kind of denominator, whether one changes sign."""
        return [
            self.meets(partial(self.block.call, tape), lambda old, new: old * new < 0)
            for tape in self.block.system.denominators
        ]


class OnGrid:
    """Equal steps in every lane, so that time and input are shared and nothing is masked.

    The error of the whole solve is estimated as it goes, and a lane that overspends its tolerance
    is left for the next kernel.
    """

    #: Steps between two looks at the error. By the first, a state at rest has shown its size.
    WINDOW = 8
    #: A grid with fewer points is seldom fine enough to step on, and not worth compiling for.
    FEWEST_POINTS = 64

    def __init__(self, block: Block, stepper: Stepper) -> None:
        self.block, self.stepper = block, stepper
        code = block.code
        self.tolerance = Tolerance(block)
        self.drift = [code.variable(0) for _ in block.state]
        self.spent = code.variable(0)
        self.steps = code.variable(0, wide=False)

    def advance(self, length: Expr, last: Expr) -> None:
        block, code = self.block, self.block.code
        substeps = code.numbers["substeps"]
        h = length / substeps
        with code.each(substeps) as index:
            block.fetch()
            trial = Trial(block, self.stepper, index * h, h)
            block.take(trial.step)
            drifts = zip(get_all(self.drift), trial.error, strict=True)
            set_all(self.drift, [drift + error for drift, error in drifts])
            self.spent.set(select(any_of(trial.crosses_poles()), math.inf, self.spent.get()))
            self.steps.set(self.steps.get() + 1)
            with code.when((self.steps.get() >= self.WINDOW) | last):
                self._judge(trial, index * h, h)

    def _judge(self, trial: Trial, elapsed: Expr, h: Expr) -> None:
        block = self.block
        scale = Scale(self.tolerance, elapsed + h, trial.step.state)
        # Errors are summed with their signs, as those due to a rough input cancel. The last one
        # counts again, in case the window spans whole periods.
        drift = get_all(self.drift)
        excess = scale.excess(drift) + scale.excess(trial.checked_error())
        # The estimate is the embedded method's error. The stepper's own is an order higher, so it
        # is smaller by the radians in a step. Both are squared here.
        moved, turned = _stiffness_probe(block, trial.step, scale)
        radians = larger(h * h * (turned / (moved + 1e-300)), 0.02**2)
        budget = 0.25 + 0.75 * (block.t - block.start) / block.span
        # Damping forgets old errors. Half is credited, as a nonlinear system also amplifies. Only
        # lanes that need the credit get it, and the cheapest steppers would not recoup its cost.
        if self.stepper.order > 4:
            before = self.spent.get()
            needy = block.running() & (before > 0.05 * budget)
            with block.code.when(block.code.any(needy)):
                rate = _decay_rate(block.rhs(elapsed, block.y), block.y, drift, scale.weights)
                self.spent.set(select(needy, before / (1 + 0.5 * rate * self.WINDOW * h), before))
        spent = self.spent.get() + (excess * radians) ** 0.5
        effort = smaller(math.inf, spent * (1 / budget))  # A lane that overflowed is the hardest.
        block.effort.set(select(block.running(), effort, block.effort.get()))
        block.stop(~((spent <= budget) & (excess <= 1)), Status.UNFINISHED)
        self.spent.set(spent)
        scale.keep()
        set_all(self.drift, [0] * len(self.drift))
        self.steps.set(0)


class Adaptive:
    """Each lane takes steps of its own, under a mask, until all have crossed the interval."""

    FEWEST_POINTS = 0

    def __init__(self, block: Block, stepper: Stepper) -> None:
        self.block, self.stepper = block, stepper
        code = block.code
        self.breakpoints, self.triggers = Breakpoints(block), Triggers(block)
        self.kinks = Kinks(block)
        block.fetch()
        self.tolerance = Tolerance(block)
        # A system at rest would otherwise stride over whatever wakes it.
        self.longest = block.span / 32
        self.proposal = code.variable(self.longest)
        self.stiff_steps = code.variable(0)
        self.recent_crossings = code.variable(0)

    def advance(self, length: Expr, last: Expr) -> None:
        block, code = self.block, self.block.code
        steps = block.effort
        done = code.variable(select(block.running(), 0, length))
        steps.set(steps.get() - block.running())  # the grid's own steps are free
        with code.loop(lambda: code.any(done.get() < length)):
            block.fetch()
            elapsed, proposal = done.get(), self.proposal.get()
            active, remaining = elapsed < length, length - elapsed
            for rate in block.call(block.system.phase_rates, elapsed, block.y):
                proposal = smaller(proposal, 1 / abs(rate))
            parts = larger(-apply("floor", -remaining / proposal), 1)
            planned = remaining / parts
            h = self.triggers.shorten(elapsed, self.kinks.shorten(elapsed, planned, proposal))
            h, idle = self.breakpoints.shorten(elapsed, h, active)
            cut = h < planned if block.system.is_interrupted or self.kinks.matter else as_expr(0)

            trial, brief = Trial(block, self.stepper, elapsed, h), h <= block.rtol * length
            step = trial.step
            follow = (steps.get() < FOLLOWING_STEPS * block.max_steps) & ~self.triggers.resting()
            scale = Scale(self.tolerance, elapsed + h, step.state, brief, follow)
            excess, crossed = self._excess(trial, scale, elapsed, h, brief)
            undefined, outside = self._domain(step, scale, elapsed + h)
            excess = select(idle, 0, select(outside, math.nan, excess))
            # Held on a switch: an explicit method gives up, the stiff one lands on its ramp.
            chattering = crossed & (self.recent_crossings.get() > 8)
            if block.ramp_time:
                excess = excess + 1e3 * (chattering & (h > block.ramp_time[0]) & ~idle)
                chattering = as_expr(0)
            accurate = active & (excess <= 1)
            accepted = self.triggers.review(step, elapsed, h, length, accurate & ~idle)
            block.take(step, accepted)
            scale.keep(accepted)
            self._count_crossings(crossed, accepted, h)

            growth = _growth(excess, self.stepper.order)
            # A step that was cut short says nothing against a longer one.
            shortened = accurate & ((parts <= 1) | cut)
            wanted = select(shortened, larger(h * growth, proposal), h * growth)
            wanted = select(
                self.kinks.review(crossed, accepted, active & ~accurate), proposal, wanted
            )
            self.proposal.set(select(active, smaller(wanted, self.longest), proposal))
            steps.set(steps.get() + active)
            # Ordinary steps skip the search for trouble.
            crawling = active & (parts > 16)
            stalled = active & (wanted < 2 * EPSILON * elapsed + 1e-100 * length)
            exhausted = active & ((steps.get() > block.max_steps) | chattering)
            with code.when(code.any(crawling | stalled | exhausted)):
                block.stop(exhausted, Status.UNFINISHED)
                self._watch_stiffness(step, scale, h, crawling & accepted)
                self._judge_stall(stalled, h, excess, scale.peaks)

            reached = select(accepted, select((parts > 1) | cut, elapsed + h, length), elapsed)
            self.write_within(step, elapsed, h, reached, accepted)
            self._hold_at_zero(reached, accepted & undefined)
            reached = self.breakpoints.cross(reached, length, accepted | idle)
            self.triggers.finish(reached, h, length, accepted)
            done.set(select(block.running(), reached, length))

    def write_within(self, step: Step, elapsed: Expr, h: Expr, reached: Expr, taken: Expr) -> None:
        """Write the outputs inside a step. There are none where steps end on the grid."""

    def _excess(
        self, trial: Trial, scale: Scale, elapsed: Expr, h: Expr, brief: Expr
    ) -> tuple[Expr, Expr]:
        """The squared error over its tolerance, and whether stages lie across a switch."""
        block, error = self.block, trial.checked_error()
        crossed = trial.meets(block.sides, lambda old, new: ~equal(old, new))
        # Across a jump, the terms of the embedded estimate can cancel by chance.
        for i, first in enumerate(block.slope):
            spread = reduce(larger, (abs(slope[i] - first) for slope in trial.slopes))
            error[i] = select(crossed, abs(error[i]) + 0.1 * h * spread, error[i])
        excess = scale.excess(error)
        if trial.step.rough_error is not None:
            rough = scale.excess(block.extended(trial.step.rough_error))
            excess = excess * (excess / (excess + 0.01 * rough + 1e-300))
        # A pole that is removable must be crossed in the end. Where the denominator is not a
        # polynomial it may be all rounding so near its zero, and a brief step has to do.
        polynomial, other = trial.crosses_poles()
        instant = h <= 64 * EPSILON * (abs(block.t) + elapsed + self.longest)
        windows = partial(block.call, block.system.windows)
        leaps = trial.meets(windows, lambda old, new: abs(new - old) > 1)
        too_long = (polynomial & ~instant) | ((other | leaps) & ~brief)
        return select(too_long, math.nan, excess), crossed

    def _domain(self, step: Step, scale: Scale, elapsed: Expr) -> tuple[Expr, Expr]:
        """Whether the step ends where a root is undefined, and whether by more than its error."""
        block, y = self.block, [copy(value) for value in step.state]
        radicands = block.call(block.system.radicands, elapsed, y)
        if not radicands:
            return as_expr(0), as_expr(0)
        # A root in a branch that is not taken does no harm.
        slopes = block.call(block.system.rhs, elapsed, step.state)
        undefined = any_of(~equal(slope, slope) for slope in slopes)
        changes = [tangents(radicands, {a: b}) for a, b in zip(y, scale.allowed, strict=True)]
        margins = [total(map(abs, each)) for each in zip(*changes, strict=True)]
        beyond = any_of(value < -margin for value, margin in zip(radicands, margins, strict=True))
        return undefined, undefined & beyond

    def _hold_at_zero(self, elapsed: Expr, where: Expr) -> None:
        """Put back to zero a state that overshot it, unless its equation drives it further."""
        block = self.block

        def held(time: Expr, y: Vector) -> Vector:
            overshot = {
                i: (y[i] < 0) & (block.slope[i] >= 0) for i in block.system.nonnegative_states
            }
            return [select(overshot.get(i, 0), 0, value) for i, value in enumerate(y)]

        if block.system.nonnegative_states:
            with block.code.when(block.code.any(where)):
                block.jump(elapsed, where, held)

    def _count_crossings(self, crossed: Expr, accepted: Expr, h: Expr) -> None:
        if not crossed.equals(0):
            before = self.recent_crossings.get()
            fading = larger(1 - h * (1e4 / self.block.span), 0)
            self.recent_crossings.set(select(accepted, before * fading + crossed, before))

    def _watch_stiffness(self, step: Step, scale: Scale, h: Expr, where: Expr) -> None:
        """Give up where stability, not accuracy, keeps the step short for long."""
        if step.probe is None:
            return
        block = self.block
        moved, turned = _stiffness_probe(block, step, scale)
        count = self.stiff_steps.get()
        count = select(where, select(h * h * turned > 4 * moved, count + 1, 0.9 * count), count)
        self.stiff_steps.set(count)
        patience = SMOOTH_PATIENCE if block.system.is_smooth else ROUGH_PATIENCE
        block.stop(where & (count > patience) & (block.end - block.t > 3000 * h), Status.UNFINISHED)

    def _judge_stall(self, stalled: Expr, h: Expr, excess: Expr, peaks: Vector) -> None:
        """The step has shrunk to nothing. Is that a singularity, or the solver's failure?"""
        block = self.block
        with block.code.when(block.code.any(stalled)):
            singular = ~equal(excess, excess)
            for y, slope, peak in zip(block.y, block.slope, peaks, strict=False):
                # At its peak, and doubling within a million of the clock's smallest ticks.
                soaring = (abs(y) >= peak) & (y * slope > 0) & (abs(h * slope) > 1e-6 * peak)
                singular = singular | soaring
            block.stop(stalled, select(singular, Status.DIVERGED, Status.UNFINISHED))


def _stiffness_probe(block: Block, step: Step, scale: Scale) -> Vector:
    """Two numbers whose ratio is about the square of the system's fastest rate."""
    assert step.probe is not None
    return [scale.norm_squared(block.extended(change)) for change in step.probe]


def _decay_rate(slopes: Vector, y: Vector, error: Vector, weights: Vector) -> Expr:
    """How fast the system damps this error, if it lies in one mode or a pair of them, else 0.

    The Jacobian J is projected on the plane of e and Je, where J²e = a Je + b e gives the modes.
    """
    powers = [error[: len(y)]]
    for _ in range(2):
        powers.append(tangents(slopes, dict(zip(y, powers[-1], strict=True))))
    scaled = [[v * w for v, w in zip(power, weights, strict=False)] for power in powers]

    def dot(i: int, j: int) -> Expr:
        return total(u * v for u, v in zip(scaled[i], scaled[j], strict=True))

    area = dot(0, 0) * dot(1, 1) - dot(0, 1) ** 2
    single = area < 1e-10 * dot(0, 0) * dot(1, 1)
    inverse = 1 / select(single, dot(0, 0), area)  # one division serves both cases
    a = (dot(0, 0) * dot(1, 2) - dot(0, 1) * dot(0, 2)) * inverse
    b = (dot(1, 1) * dot(0, 2) - dot(0, 1) * dot(1, 2)) * inverse
    in_plane = a * dot(1, 2) + b * dot(0, 2) > 0.999 * dot(2, 2)
    of_pair = select(in_plane, -a / 2 - larger(a * a / 4 + b, 0) ** 0.5, 0)
    return larger(0, select(single, -dot(0, 1) * inverse, of_pair))


def _growth(excess: Expr, order: int) -> Expr:
    """About 0.85 / error^(1/order), within 1/6 and 6, with a logarithm read off the bits."""
    log2 = apply("exponent", excess) + apply("mantissa", excess) - 1
    power = larger(smaller(log2 * (-0.5 / order) + math.log2(0.85), 2.5), -2.5)
    whole = apply("floor", power)
    return apply("two_to", whole) * (1 + (power - whole) * (0.66 + 0.34 * (power - whole)))
