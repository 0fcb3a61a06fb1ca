"""A kernel: one stepper under one control, run over a queue of particles.

It takes the queue in blocks. A block walks one grid, made of the output times and the input's
samples, so no step crosses a kink of the input. Only `Dense` leaves the grid. Particles that a
kernel cannot finish stay in the queue, for the next one.
"""

import math
from dataclasses import dataclass
from functools import partial

from pymc_falsify.graph.contracts import Status
from pymc_falsify.simulators.ode.block import EPSILON, Block
from pymc_falsify.simulators.ode.codegen import Code, Variable
from pymc_falsify.simulators.ode.control import Adaptive, OnGrid
from pymc_falsify.simulators.ode.dense import Dense
from pymc_falsify.simulators.ode.expression import Expr, as_expr, equal, select, smaller
from pymc_falsify.simulators.ode.precursors import FLOOR
from pymc_falsify.simulators.ode.problem import Problem
from pymc_falsify.simulators.ode.steppers import Rosenbrock, Stepper

ARRAYS = (
    *("settings", "parameters", "times", "pieces"),
    *("values", "derivatives", "status", "queue", "effort"),
)
NUMBERS = ("accuracy", "allowance", "substeps", "n_times", "n_queued")


@dataclass(frozen=True)
class Method:
    control: type[OnGrid | Adaptive]
    stepper: Stepper


def write_kernel(problem: Problem, method: Method, lanes: int) -> Code:
    """The kernel, which returns how many particles it left at the head of the queue."""
    code = Code(lanes, ARRAYS, NUMBERS)
    n_queued = code.numbers["n_queued"]
    adaptive = issubclass(method.control, Adaptive)
    n_left = code.variable(0, wide=False)
    first, floor = code.variable(0, wide=False), code.variable(FLOOR)
    with code.flushing_denormals(), code.loop(lambda: first.get() < n_queued):
        # Spare lanes repeat the last particle.
        items = code.read("queue", smaller(first.get() + code.lane_numbers(), n_queued - 1))
        stiff = isinstance(method.stepper, Rosenbrock)
        block = Block(code, problem, items, stiff, adaptive, floor.get() if adaptive else 0)
        control = method.control(block, method.stepper)
        if isinstance(control, Dense):
            control.advance(block.span, as_expr(1))
        elif isinstance(control, OnGrid):
            _walk_grid_in_runs(block, control)
        else:
            _walk_grid(block, control)
        finite = equal(block.nan_if_not_finite.get(), 0)
        block.stop(~finite, Status.DIVERGED if adaptive else Status.UNFINISHED)
        # A lane that needed its precursors loses its floor, and the block is solved again.
        again = block.running() & control.tolerance.needed_precursors()
        floor.set(select(again, 0, floor.get()))
        with code.when(~code.any(again)):
            _report(block, items, smaller(n_queued - first.get(), lanes), n_left, adaptive)
            first.set(first.get() + lanes)
            floor.set(FLOOR)
    code.finish(n_left.get())
    return code


def _report(block: Block, items: Expr, count: Expr, n_left: Variable, blank: bool) -> None:
    """Write the first lanes' statuses, queue the unfinished again, and perhaps blank failures."""
    code, statuses, efforts = block.code, block.status.get(), block.effort.get()
    with code.each(count) as lane:
        item, status = code.lane(items, lane), code.lane(statuses, lane)
        code.write("status", code.lane(block.rows["values"], lane), status, "i8")
        with code.when(equal(status, Status.UNFINISHED)):
            code.write("queue", n_left.get(), item)
            code.write("effort", n_left.get(), code.lane(efforts, lane))
            n_left.set(n_left.get() + 1)
        if blank:
            with code.when(~equal(status, Status.OK)), code.each(block.row_length) as index:
                for array, row in block.rows.items():
                    code.write(array, code.lane(row, lane) * block.row_length + index, math.nan)


def _walk_grid(block: Block, control: Adaptive) -> None:
    code = block.code
    with code.loop(partial(_has_more, block)):
        target, reached = _next_point(block)
        _cross(block, control, target - block.t, target, reached)


def _walk_grid_in_runs(block: Block, control: OnGrid) -> None:
    """The same walk, in runs of equal intervals, whose multiples of the step are worked out once.

    An interval that is the usual one but for rounding counts as equal. The difference is carried
    over to the next, so that it cannot add up.
    """
    code = block.code
    usual = block.dt
    if not block.system.n_inputs:
        usual = (block.end - code.read("times", 0)) / (block.n_times - 1)
    rounding = 2 * EPSILON * (abs(block.start) + abs(block.end))
    more, upcoming, carried = (code.variable(first, wide=False) for first in (1, usual, 0))
    found: list[Expr] = []

    def is_equal() -> Expr:
        going = _has_more(block)
        target, reached = _next_point(block)
        exact = target - block.t + carried.get()
        wanted = select(abs(exact - usual) <= rounding, usual, exact)
        found[:] = target, reached, exact
        more.set(going)
        upcoming.set(wanted)
        return going & equal(wanted, length)

    with code.loop(more.get):
        length = upcoming.get()
        with code.loop(is_equal):
            target, reached, exact = found
            carried.set(exact - length)
            _cross(block, control, length, target, reached)


def _has_more(block: Block) -> Expr:
    """Write the outputs that are due, and say whether any lane has further to go."""
    block.locate()
    block.write_due_outputs()
    return (block.written.get() < block.n_times) & block.code.any(block.running())


def _next_point(block: Block) -> tuple[Expr, Expr]:
    """The grid's next time, and whether it is one of the input's samples."""
    target = block.next_time()
    if not block.system.n_inputs:
        return target, as_expr(0)
    next_sample = block.sample_time(block.sample.get() + 1)
    reached = next_sample <= target + block.slack()
    return select(reached, next_sample, target), reached


def _cross(
    block: Block, control: OnGrid | Adaptive, length: Expr, target: Expr, reached: Expr
) -> None:
    block.sample.set(block.sample.get() + reached)
    if block.system.n_inputs and block.problem.degree == 0:
        block.refresh_slope()  # the input has jumped
    control.advance(length, target + block.slack() >= block.end)
    block.time.set(target)
