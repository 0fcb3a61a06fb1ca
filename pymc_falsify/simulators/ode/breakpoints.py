"""End steps where the equations switch, bend or peak as a function of time alone."""

from collections.abc import Callable

from pymc_falsify.simulators.ode.block import EPSILON, Block, get_all, set_all
from pymc_falsify.simulators.ode.codegen import Code
from pymc_falsify.simulators.ode.expression import Expr, any_of, as_expr, larger, select, smaller
from pymc_falsify.simulators.ode.steppers import Vector


def bisect(
    code: Code, passed: Callable[[Expr], Expr], ends: Vector, width: Expr, where: Expr
) -> Vector:
    """Two points at most `width` apart, between which `passed` turns true."""
    bracket = [code.variable(end) for end in ends]

    def unsettled() -> Expr:
        return where & (bracket[1].get() - bracket[0].get() > width)

    with code.loop(lambda: code.any(unsettled())):
        (low, high), moving = get_all(bracket), unsettled()
        middle = 0.5 * (low + high)
        beyond = passed(middle)
        narrowed = select(moving & ~beyond, middle, low), select(moving & beyond, middle, high)
        set_all(bracket, narrowed)
    return get_all(bracket)


class Breakpoints:
    """Each lane steps to just before its next breakpoint, and starts again just after it."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.marks = [block.code.variable(mark) for mark in self._marks(as_expr(0))]

    def _marks(self, elapsed: Expr) -> Vector:
        return self.block.system.time_marks(*self.block.arguments(elapsed, self.block.y))

    def _changes(self, elapsed: Expr) -> Vector:
        pairs = zip(get_all(self.marks), self._marks(elapsed), strict=True)
        return [(old < new) | (new < old) for old, new in pairs]

    def shorten(self, elapsed: Expr, h: Expr, active: Expr) -> tuple[Expr, Expr]:
        """The step, and whether a breakpoint is so near that there is none to take."""
        if not self.marks:
            return h, as_expr(0)
        block, end = self.block, elapsed + h
        tick = 2 * EPSILON * (abs(block.t) + end)
        self._found = active & any_of(self._changes(end))
        low, high = bisect(
            block.code, lambda time: any_of(self._changes(time)), [elapsed, end], tick, self._found
        )
        room, self._beyond = low - tick - elapsed, high + tick
        return select(self._found, larger(room, tick), h), self._found & (room <= tick)

    def cross(self, reached: Expr, length: Expr, arrived: Expr) -> Expr:
        """Take the lanes that have `arrived` across their breakpoints. Returns where all stand."""
        if not self.marks:
            return reached
        block, where = self.block, self._found & arrived
        reached = select(where, smaller(self._beyond, length), reached)
        with block.code.when(block.code.any(where)):
            block.fetch()
            delay = as_expr(0)
            if block.problem.sensitivities:
                gaps, rates = block.along(block.system.time_gaps, reached, block.y, block.slope)
                moves = zip(self._changes(reached), block.sensitivity(gaps), rates, strict=False)
                for changed, shift, rate in moves:
                    delay = select(changed & (abs(rate) > 0), -shift / rate, delay)
            block.jump(reached, where, delay=delay)
            pairs = zip(self._marks(reached), get_all(self.marks), strict=True)
            set_all(self.marks, [select(where, new, old) for new, old in pairs])
        return reached
