"""Two ways to take a block across one interval of the grid, with error control per lane."""

import math

from pymc_falsify.graph.contracts import Status
from pymc_falsify.simulators.ode.block import EPSILON, Block, get_all, set_all
from pymc_falsify.simulators.ode.derivatives import tangents
from pymc_falsify.simulators.ode.expression import (
    Expr,
    apply,
    as_expr,
    equal,
    larger,
    select,
    smaller,
    total,
)
from pymc_falsify.simulators.ode.steppers import Step, Stepper, Vector


class OnGrid:
    """Equal steps in every lane, so that time and input are shared and nothing is masked.

    The error of the whole solve is estimated as it goes, and a lane that overspends its tolerance
    is left for the next kernel.
    """

    #: Steps between two looks at the error. By the first, a state at rest has shown its size.
    WINDOW = 8

    def __init__(self, block: Block, stepper: Stepper) -> None:
        self.block, self.stepper = block, stepper
        code = block.code
        self.peak = [code.variable(abs(state)) for state in block.y]
        self.drift = [code.variable(0) for _ in block.y]
        self.spent = code.variable(0)
        self.steps = code.variable(0, wide=False)

    def advance(self, length: Expr, last: Expr) -> None:
        block, code = self.block, self.block.code
        substeps = code.numbers["substeps"]
        h = length / substeps
        with code.each(substeps) as index:
            block.fetch()
            step = self.stepper.step(block.rhs, index * h, block.y, block.slope, h)
            block.take(step)
            drifts = zip(get_all(self.drift), step.error, strict=True)
            set_all(self.drift, [drift + error for drift, error in drifts])
            self.steps.set(self.steps.get() + 1)
            with code.when((self.steps.get() >= self.WINDOW) | last):
                self._judge(step, index * h, h)

    def _judge(self, step: Step, elapsed: Expr, h: Expr) -> None:
        block = self.block
        peaks = [larger(abs(y), p) for y, p in zip(step.state, get_all(self.peak), strict=True)]
        weights = [1 / (block.rtol * p + atol) for p, atol in zip(peaks, block.atol, strict=True)]
        # Errors are summed with their signs, as those due to a rough input cancel. The last one
        # counts again, in case the window spans whole periods.
        estimate = _norm_squared(get_all(self.drift) + step.error, weights * 2) ** 0.5
        # The estimate is the embedded method's error. The stepper's own is an order higher.
        moved, turned = _stiffness_probe(step, weights)
        radians_per_step = larger(h * (turned / (moved + 1e-300)) ** 0.5, 0.02)
        # Damping forgets old errors. Half is credited, as a nonlinear system also amplifies.
        # The cheapest steppers would spend more on finding it than it saves.
        damping = as_expr(0)
        if self.stepper.order > 4:
            damping = _slowest_decay(block.rhs(elapsed, block.y), block.y)
        spent = (
            self.spent.get() / (1 + 0.5 * damping * self.WINDOW * h) + estimate * radians_per_step
        )
        budget = 0.25 + 0.75 * (block.t - block.start) / block.span
        block.effort.set(select(block.running(), spent / budget, block.effort.get()))
        block.stop(~((spent <= budget) & (estimate <= 1)), Status.UNFINISHED)
        self.spent.set(spent)
        set_all(self.peak, [peak * block.keep_peak for peak in peaks])
        set_all(self.drift, [0] * len(peaks))
        self.steps.set(0)


class Adaptive:
    """Each lane takes steps of its own, under a mask, until all have crossed the interval."""

    def __init__(self, block: Block, stepper: Stepper) -> None:
        self.block, self.stepper = block, stepper
        code = block.code
        self.peak = [code.variable(abs(state)) for state in block.y]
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
            parts = larger(-apply("floor", -remaining / proposal), 1)
            h = remaining / parts
            step, crossed = self._attempt(elapsed, h)

            peaks = get_all(self.peak)
            sizes = [larger(abs(new), peak) for new, peak in zip(step.state, peaks, strict=True)]
            weights = self._weights(peaks, sizes, h <= block.rtol * length)
            excess = _norm_squared(step.error, weights)
            # Held on a switch: an explicit method gives up, the stiff one lands on its ramp.
            chattering = crossed & (self.recent_crossings.get() > 8)
            if block.ramp_time:
                excess = excess + 1e3 * (chattering & (h > block.ramp_time[0]))
                chattering = as_expr(0)
            accepted = active & (excess <= 1)
            block.take(step, accepted)
            for variable, peak, size, new in zip(self.peak, peaks, sizes, step.state, strict=True):
                variable.set(select(accepted, select(block.keep_peak, size, abs(new)), peak))
            self._count_crossings(crossed, accepted, h)

            growth = _growth(excess, self.stepper.order)
            # A step that the grid cut short says nothing against a longer one.
            wanted = select(accepted & (parts <= 1), larger(h * growth, proposal), h * growth)
            self.proposal.set(select(active, smaller(wanted, self.longest), proposal))
            done.set(select(accepted, select(parts > 1, elapsed + h, length), elapsed))
            steps.set(steps.get() + active)
            # Ordinary steps skip the search for trouble.
            crawling = active & (parts > 16)
            stalled = active & (wanted < 2 * EPSILON * elapsed + 1e-100 * length)
            exhausted = (steps.get() > block.max_steps) | chattering
            with code.when(code.any(crawling | stalled | (active & exhausted))):
                block.stop(exhausted, Status.UNFINISHED)
                self._watch_stiffness(step, weights, h, crawling & accepted)
                self._judge_stall(stalled, h, excess, peaks)
                done.set(select(block.running(), done.get(), length))

    def _attempt(self, elapsed: Expr, h: Expr) -> tuple[Step, Expr]:
        """A step, and whether its stages lie on both sides of a switch."""
        block, crossed = self.block, as_expr(0)
        first, spread = block.sides(elapsed, block.y), [as_expr(0)] * len(block.y)

        def rhs(time: Expr, y: Vector) -> Vector:
            nonlocal crossed, spread
            for before, now in zip(first, block.sides(time, y), strict=True):
                crossed = ~equal(before, now) | crossed
            slope = block.rhs(time, y)
            changes = zip(slope, block.slope, spread, strict=True)
            spread = [larger(abs(new - old), most) for new, old, most in changes]
            return slope

        step = self.stepper.step(rhs, elapsed, block.y, block.slope, h)
        # Across a jump, the terms of the embedded estimate can cancel by chance.
        errors = zip(step.error, spread, strict=True)
        error = [select(crossed, abs(own) + 0.1 * h * jump, own) for own, jump in errors]
        return step._replace(error=error), crossed

    def _count_crossings(self, crossed: Expr, accepted: Expr, h: Expr) -> None:
        if not crossed.equals(0):
            before = self.recent_crossings.get()
            fading = larger(1 - h * (1e4 / self.block.span), 0)
            self.recent_crossings.set(select(accepted, before * fading + crossed, before))

    def _weights(self, peaks: Vector, sizes: Vector, brief: Expr) -> Vector:
        """One over each state's tolerance.

        A state that leaves zero as a high power of time has the same relative error in any first
        step. It is let through once that step is too brief to matter.
        """
        return [
            select(brief & equal(peak, 0), 0, 1 / (self.block.rtol * size + atol))
            for peak, size, atol in zip(peaks, sizes, self.block.atol, strict=True)
        ]

    def _watch_stiffness(self, step: Step, weights: Vector, h: Expr, where: Expr) -> None:
        """Give up where stability, not accuracy, keeps the step short for long."""
        if step.probe is None:
            return
        block = self.block
        moved, turned = _stiffness_probe(step, weights)
        count = self.stiff_steps.get()
        count = select(where, select(h * h * turned > 4 * moved, count + 1, 0.9 * count), count)
        self.stiff_steps.set(count)
        block.stop(where & (count > 50) & (block.end - block.t > 3000 * h), Status.UNFINISHED)

    def _judge_stall(self, stalled: Expr, h: Expr, excess: Expr, peaks: Vector) -> None:
        """The step has shrunk to nothing. Is that a singularity, or the solver's failure?"""
        block = self.block
        with block.code.when(block.code.any(stalled)):
            singular = ~equal(excess, excess)
            for y, slope, peak in zip(block.y, block.slope, peaks, strict=True):
                # At its peak, and doubling within a million of the clock's smallest ticks.
                soaring = (abs(y) >= peak) & (y * slope > 0) & (abs(h * slope) > 1e-6 * peak)
                singular = singular | soaring
            block.stop(stalled, select(singular, Status.DIVERGED, Status.UNFINISHED))


def _norm_squared(vector: Vector, weights: Vector) -> Expr:
    scaled = [value * weight for value, weight in zip(vector, weights, strict=True)]
    return total(value * value for value in scaled)


def _stiffness_probe(step: Step, weights: Vector) -> tuple[Expr, Expr]:
    """Two numbers whose ratio is about the square of the system's fastest rate."""
    assert step.probe is not None
    moved, turned = step.probe
    return _norm_squared(moved, weights), _norm_squared(turned, weights)


def _slowest_decay(slopes: Vector, y: Vector) -> Expr:
    """The least damping among the Jacobian's modes. Only two states give it cheaply."""
    if len(y) != 2:
        return as_expr(0)
    (a, c), (b, d) = (tangents(slopes, {state: 1}) for state in y)
    spread = larger(((a - d) / 2) ** 2 + b * c, 0) ** 0.5
    return larger(0, -(a + d) / 2 - spread)


def _growth(excess: Expr, order: int) -> Expr:
    """About 0.85 / error^(1/order), within 1/6 and 6, with a logarithm read off the bits."""
    log2 = apply("exponent", excess) + apply("mantissa", excess) - 1
    power = larger(smaller(log2 * (-0.5 / order) + math.log2(0.85), 2.5), -2.5)
    whole = apply("floor", power)
    return apply("two_to", whole) * (1 + (power - whole) * (0.66 + 0.34 * (power - whole)))
