"""What a step's error is measured against: the states, the outputs and the sensitivities."""

import math
from functools import reduce

from pymc_falsify.simulators.ode.algebra import magnitudes
from pymc_falsify.simulators.ode.block import Block, get_all
from pymc_falsify.simulators.ode.codegen import Variable
from pymc_falsify.simulators.ode.derivatives import tangents
from pymc_falsify.simulators.ode.expression import (
    Expr,
    Value,
    any_of,
    as_expr,
    copy,
    equal,
    larger,
    select,
    smaller,
    total,
)
from pymc_falsify.simulators.ode.steppers import Vector

#: A state that decays on one side of zero is measured against this many times its present size,
#: down to `DEEPEST_DECAY` of its peak, so that its logarithm, root or regrowth is right too.
DECAY_HEADROOM = 100
DEEPEST_DECAY = 1e-100
#: Outputs and sensitivities usually follow the states' accuracy. These factors on their tolerance
#: let them decide the step only where they do not.
OUTPUT_SLACK, SENSITIVITY_SLACK = 4, 16
#: What is left of a cancellation is measured against at least this share of what cancelled.
CANCELLATION = 1e-4


class Tolerance:
    """The sizes that a solve has reached so far."""

    def __init__(self, block: Block) -> None:
        self.block, code = block, block.code
        self.peaks = [code.variable(abs(value)) for value in block.state]
        self.output_peaks = [code.variable(0) for _ in block.system.derived_outputs.outputs]
        self.ranges = {
            i: (code.variable(larger(block.y[i], 0)), code.variable(larger(-block.y[i], 0)))
            for i in block.system.followed_states
        }

    def floor(self, peaks: Vector) -> Expr:
        """The least size that a precursor is measured against."""
        feeders = (peaks[i] for i in self.block.system.chain.feeders)
        return self.block.floor * reduce(larger, feeders, as_expr(0))

    def needed_precursors(self) -> Expr:
        """Where the outputs depend on a state that never rose above the floor."""
        peaks = get_all(self.peaks)
        floor = self.floor(peaks)
        return any_of(peaks[i] < floor for i in self.block.system.chain.needed)


class Scale:
    """One over the tolerance of each quantity, for a step that ends at `y` after `elapsed`.

    A `brief` step is too short to matter to anything but the states, measured against their peaks.
    A state that leaves zero as a high power of time has the same relative error in any first step,
    so a brief one lets it through.
    """

    def __init__(
        self, tolerance: Tolerance, elapsed: Expr, y: Vector, brief: Value = 0, follow: Value = 1
    ) -> None:
        block = self._block = tolerance.block
        self._updates: list[tuple[Variable, Expr]] = []
        n, state, brief = len(y), block.extended(y), as_expr(brief)
        self.peaks = get_all(tolerance.peaks)
        sizes = [larger(abs(new), peak) for new, peak in zip(state, self.peaks, strict=True)]
        kept = [
            select(block.keep_peak, size, abs(new)) for size, new in zip(sizes, y, strict=False)
        ]
        self._updates += zip(tolerance.peaks, kept + sizes[n:], strict=True)
        floor, negligible = tolerance.floor(sizes), dict[int, Expr]()
        for i in block.system.chain.precursors:
            negligible[i], sizes[i] = sizes[i] < floor, larger(sizes[i], floor)
        #: The error that each state may have, going by its peak.
        self.allowed = [block.rtol * s + atol for s, atol in zip(sizes, block.atol, strict=False)]

        allowed, following = list(self.allowed), block.keep_peak & ~brief & follow
        for i, sides in tolerance.ranges.items():
            above, below = larger(sides[0].get(), y[i]), larger(sides[1].get(), -y[i])
            self._updates += zip(sides, (above, below), strict=True)
            present = larger(larger(abs(y[i]), abs(block.y[i])), smaller(above, below))
            size = smaller(sizes[i], DECAY_HEADROOM * present + DEEPEST_DECAY * sizes[i])
            size = select(following, select(negligible.get(i, 0), floor, size), sizes[i])
            allowed[i] = block.rtol * size + block.atol[i]
            if block.problem.sensitivities:
                own = DECAY_HEADROOM * abs(state[n + i]) + sizes[n + i] * size / sizes[i]
                sizes[n + i] = smaller(sizes[n + i], own)
        self.weights = [
            select(brief & equal(peak, 0), 0, 1 / each)
            for peak, each in zip(self.peaks, allowed, strict=False)
        ]
        per_unit = CANCELLATION / larger(abs(block.varied_parameter), 1)
        for size, own in zip(sizes[n:], allowed, strict=False):
            each = SENSITIVITY_SLACK * (block.rtol * size + per_unit * own) + 1e-300
            self.weights.append(select(brief, 0, 1 / each))

        self._y = [copy(value) for value in y]
        self._outputs = block.system.derived_outputs(*block.arguments(elapsed, self._y))
        self._output_weights = []
        terms = magnitudes(self._outputs)
        for variable, output, term in zip(
            tolerance.output_peaks, self._outputs, terms, strict=True
        ):
            size = larger(variable.get(), select(equal(output - output, 0), abs(output), 0))
            self._updates.append((variable, size))
            each = OUTPUT_SLACK * block.rtol * (size + CANCELLATION * term) + 1e-300
            self._output_weights.append(select(block.keep_peak & ~brief, 1 / each, 0))

    def _output_changes(self, changes: Vector) -> Vector:
        return tangents(self._outputs, dict(zip(self._y, changes, strict=False)))

    def norm_squared(self, vector: Vector) -> Expr:
        """Of a change in the states, followed by that in their sensitivities."""
        return _norm_squared(vector, self.weights)

    def excess(self, error: Vector) -> Expr:
        """The square of an error over its tolerance. An output that is undefined has no say."""
        n = len(self._y)
        result = _norm_squared(error[:n], self.weights[:n])
        if self._block.problem.sensitivities:
            result = larger(result, _norm_squared(error[n:], self.weights[n:]))
        for change, weight in zip(self._output_changes(error), self._output_weights, strict=True):
            result = larger(result, (change * weight) ** 2)
        return result

    def keep(self, where: Value = 1) -> None:
        """Count the step's sizes among those reached."""
        for variable, value in self._updates:
            variable.set(select(where, value, variable.get()))


def _norm_squared(vector: Vector, weights: Vector) -> Expr:
    scaled = [value * weight for value, weight in zip(vector, weights, strict=True)]
    # A few short sums are done sooner than one long one.
    sums = math.isqrt(len(scaled))
    return total(total(value * value for value in scaled[first::sums]) for first in range(sums))
