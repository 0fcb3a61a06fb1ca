"""Dense output: steps as long as the error allows, with the outputs interpolated within them."""

import math
from functools import cache

import numpy as np

from pymc_falsify.graph.contracts import Array, Status
from pymc_falsify.simulators.ode.block import Block
from pymc_falsify.simulators.ode.control import Adaptive
from pymc_falsify.simulators.ode.derivatives import tangents
from pymc_falsify.simulators.ode.expression import (
    Expr,
    as_expr,
    copy,
    polynomial,
    select,
    smaller,
    total,
)
from pymc_falsify.simulators.ode.steppers import Step, Stepper, Vector


class Dense(Adaptive):
    """Adaptive steps over the whole solve, for a smooth system without input or sensitivities.

    The interpolant is Hermite's, through the state and its derivatives at both ends of a step.
    Those come from the graph, so any stepper has one of its own order.
    """

    FEWEST_POINTS = 1000
    #: With fewer outputs than this to a step, equal steps on the grid are cheaper.
    OUTPUTS_PER_STEP = 4

    def __init__(self, block: Block, stepper: Stepper) -> None:
        super().__init__(block, stepper)
        block.write_due_outputs()
        self.written = block.code.variable(block.written.get())
        self.latest = [block.code.variable(0) for _ in range(block.system.n_outputs)]

    def _taylor(self, elapsed: Expr, y: Vector, slope: Vector, h: Expr) -> list[Vector]:
        """The first Taylor coefficients of the solution, in shares of the step."""
        time, state = copy(elapsed), [copy(value) for value in y]
        derivative = self.block.rhs(time, state)
        flow = {time: as_expr(1), **dict(zip(state, derivative, strict=True))}
        terms = [y, [h * value for value in slope]]
        for order in range(2, (self.stepper.order + 1) // 2):
            derivative = tangents(derivative, flow)
            terms.append([h**order / math.factorial(order) * value for value in derivative])
        return terms

    def write_within(self, step: Step, elapsed: Expr, h: Expr, reached: Expr, taken: Expr) -> None:
        block, code = self.block, self.block.code
        first = self._taylor(elapsed, block.y, block.slope, h)
        last = self._taylor(elapsed + h, step.state, step.slope, h)
        weights = _hermite(len(first)).tolist()
        curves = []
        for own in zip(*first, *last, strict=True):
            # Without the start itself, whose rounding the weights would magnify.
            changes = [*own[1 : len(first)], own[len(first)] - own[0], *own[len(first) + 1 :]]
            terms = (zip(row[1:], changes, strict=True) for row in weights[1:])
            curves.append([own[0], *(total(w * change for w, change in each) for each in terms)])
        code.compute([coefficient for curve in curves for coefficient in curve])

        def upcoming() -> tuple[Expr, Expr]:
            index = self.written.get()
            time = code.read("times", smaller(index, block.n_times - 1)) - block.start
            return time, taken & (index < block.n_times) & (time <= reached)

        with code.loop(lambda: code.any(upcoming()[1])):
            (time, due), before = upcoming(), self.written.get()
            state = [polynomial(curve, (time - elapsed) * (1 / h)) for curve in curves]
            outputs = block.call(block.system.observe, time, state)
            # Stores have no mask, so a lane with nothing due writes its latest output again.
            self.written.set(before + due)
            started = before + due > block.written.get()
            slot = select(started, before + due - 1, smaller(before, block.n_times - 1))
            start = block.rows["values"] * block.row_length + slot * len(outputs)
            for k, (latest, output) in enumerate(zip(self.latest, outputs, strict=True)):
                latest.set(select(due, output, latest.get()))
                code.scatter("values", start, k, latest.get())
            check = total((value - value for value in outputs), block.nan_if_not_finite.get())
            block.nan_if_not_finite.set(select(due, check, block.nan_if_not_finite.get()))
        allowed = 32 + self.written.get() / self.OUTPUTS_PER_STEP
        block.stop((block.effort.get() > allowed) & (reached < block.span), Status.UNFINISHED)


@cache
def _hermite(n: int) -> Array:
    """From `n` Taylor coefficients at 0 and then at 1, to the coefficients of the polynomial."""
    at_one = [[math.comb(power, order) for power in range(2 * n)] for order in range(n)]
    return np.rint(np.linalg.inv(np.vstack([np.eye(n, 2 * n), at_one])))
