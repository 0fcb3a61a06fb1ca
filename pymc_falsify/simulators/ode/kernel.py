"""A kernel: one stepper under one control, run over a queue of particles.

It takes the queue in blocks. A block walks one grid, made of the output times and the input's
samples, so no step crosses a kink of the input. Only `Dense` leaves the grid. Particles that a
kernel cannot finish stay in the queue, for the next one.
"""

import math
from dataclasses import dataclass

from pymc_falsify.graph.contracts import Status
from pymc_falsify.simulators.ode.block import Block, Problem
from pymc_falsify.simulators.ode.codegen import Code
from pymc_falsify.simulators.ode.control import Adaptive, OnGrid
from pymc_falsify.simulators.ode.dense import Dense
from pymc_falsify.simulators.ode.expression import Expr, as_expr, equal, select, smaller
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
    with code.flushing_denormals(), code.each(n_queued, stride=lanes) as first:
        # Spare lanes repeat the last particle.
        items = code.read("queue", smaller(first + code.lane_numbers(), n_queued - 1))
        stiff = isinstance(method.stepper, Rosenbrock)
        block = Block(code, problem, items, soften=stiff, clamp=adaptive)
        control = method.control(block, method.stepper)
        if isinstance(control, Dense):
            control.advance(block.span, as_expr(1))
        else:
            _walk_grid(block, control)
        finite = equal(block.nan_if_not_finite.get(), 0)
        block.stop(~finite, Status.DIVERGED if adaptive else Status.UNFINISHED)
        statuses, efforts = block.status.get(), block.effort.get()
        with code.each(smaller(n_queued - first, lanes)) as lane:
            item, status = code.lane(items, lane), code.lane(statuses, lane)
            code.write("status", code.lane(block.rows["values"], lane), status, "i8")
            with code.when(equal(status, Status.UNFINISHED)):
                code.write("queue", n_left.get(), item)
                code.write("effort", n_left.get(), code.lane(efforts, lane))
                n_left.set(n_left.get() + 1)
            if adaptive:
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
            next_sample = block.sample_time(sample + 1)
            reached = next_sample <= target + block.slack()
            target = select(reached, next_sample, target)
            block.sample.set(sample + reached)
            if block.problem.degree == 0:
                block.refresh_slope()  # the input has jumped
        control.advance(target - block.t, target + block.slack() >= block.end)
        block.time.set(target)
