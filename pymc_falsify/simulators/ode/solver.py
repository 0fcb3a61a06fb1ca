"""Solve a batch: each particle goes down a ladder of methods until one finishes it."""

import ctypes
import math
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.simulators.ode import jit
from pymc_falsify.simulators.ode.block import SETTINGS, Problem
from pymc_falsify.simulators.ode.control import Adaptive, OnGrid
from pymc_falsify.simulators.ode.dense import Dense
from pymc_falsify.simulators.ode.elementary import EXPANSIONS
from pymc_falsify.simulators.ode.kernel import ARRAYS, NUMBERS, Method, write_kernel
from pymc_falsify.simulators.ode.steppers import (
    CLASSICAL4,
    DORMAND_PRINCE8,
    KUTTA4,
    RODAS4,
    TSITOURAS5,
)
from pymc_falsify.simulators.ode.system import System
from pymc_falsify.threads import available_cores, thread_map


class Rung(NamedTuple):
    method: Method
    #: The factor on the tolerance. `OnGrid` spends it over the solve, `Adaptive` in each step.
    #: Particles that fall further have more cycles in which errors grow, so they get less.
    allowance: float
    #: Steps per grid interval, under `OnGrid`.
    substeps: float = 1
    #: It is tried for an `rtol` from the first up to the second.
    suits: tuple[float, float] = (0, math.inf)


#: Below this `rtol`, a step of high order costs less than several of low order.
TIGHT = 5e-6
# Cheapest first. The last must be adaptive, as only such a method blanks what it cannot finish.
_STIFF = Rung(Method(Adaptive, RODAS4), 1e-2)
SMOOTH = (
    Rung(Method(OnGrid, TSITOURAS5), 0.2),
    Rung(Method(OnGrid, TSITOURAS5), 0.15, 2),
    *(Rung(Method(OnGrid, TSITOURAS5), 0.15, n, (TIGHT, math.inf)) for n in (4, 8, 16)),
    Rung(Method(Adaptive, TSITOURAS5), 1e-3, suits=(TIGHT, math.inf)),
    Rung(Method(Adaptive, DORMAND_PRINCE8), 1e-2, suits=(0, TIGHT)),
    _STIFF,
)
POLYNOMIAL = (Rung(Method(OnGrid, CLASSICAL4), 3), *SMOOTH)
JUMPING = (Rung(Method(Adaptive, KUTTA4), 1e-2), _STIFF)
KINKED = (*(Rung(Method(OnGrid, KUTTA4), 1, substeps) for substeps in (1, 2, 3)), *JUMPING)
DENSE = (
    Rung(Method(Dense, TSITOURAS5), 1e-3, suits=(TIGHT, math.inf)),
    Rung(Method(Dense, DORMAND_PRINCE8), 1e-2, suits=(0, TIGHT)),
)
#: In arithmetic operations: an elementary function, and the slope per state whose step costs as
#: much as interpolating.
FUNCTION_COST, INTERPOLATION_COST = 20, 10
#: Particles times grid points in one call of a kernel, which Ctrl-C cannot interrupt.
MAX_SHARE = 2**21

Kernel = ctypes.CFUNCTYPE(
    ctypes.c_double, *[ctypes.c_void_p] * len(ARRAYS), *[ctypes.c_double] * len(NUMBERS)
)

_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


class Solver:
    """The kernels of one problem, each compiled when a particle first needs it."""

    def __init__(self, problem: Problem, ladder: tuple[Rung, ...]) -> None:
        self.problem, self.ladder = problem, ladder
        self._descend = descent(ladder, problem.sensitivities, self._call)
        self._kernels: list[Callable[..., float] | None] = [None] * len(ladder)

    def source(self, rung: int) -> str:
        """The LLVM IR of one rung."""
        method = self.ladder[rung].method
        return str(write_kernel(self.problem, method, _lanes(self.problem, method)))

    def kernel(self, rung: int) -> Callable[..., float]:
        while (kernel := self._kernels[rung]) is None:
            with _compiling:
                if self._kernels[rung] is None:
                    kernel = Kernel(jit.load(self.source(rung)))
                    for index, other in enumerate(self.ladder):
                        if other.method == self.ladder[rung].method:
                            self._kernels[index] = kernel
        return kernel

    def _call(self, rung: int, arrays: tuple[Array, ...], numbers: tuple[float, ...]) -> float:
        return self.kernel(rung)(*(each.ctypes.data for each in arrays), *numbers)

    def solve(
        self, accuracy: float, parameters: Array, times: Array, pieces: Array, settings: Array
    ) -> tuple[Array, Array, Array]:
        """Values, statuses and derivatives, flat, for a row of `parameters` per particle."""
        parameters, times, pieces, settings = (
            np.ascontiguousarray(each, dtype=float)
            for each in (parameters, times, pieces, settings)
        )
        directions = parameters.shape[1] * self.problem.sensitivities
        status = np.empty(len(parameters), np.int8)
        values = np.empty(len(parameters) * len(times) * self.problem.system.n_outputs)
        derivatives = np.empty(directions * values.size)
        arrays = settings, parameters, times, pieces, values, derivatives, status
        points, repeats = max(len(times), len(pieces)), max(1, directions)

        def run(share: range) -> None:
            queue = np.arange(share.start * repeats, share.stop * repeats, dtype=float)
            self._descend(float(accuracy), (*arrays, queue, np.empty_like(queue)))

        thread_map(run, _shares(len(parameters), points))
        return values, status, derivatives


def descent(ladder: tuple[Rung, ...], sensitivities: bool, call: Any) -> Callable[..., int]:
    """The choice of method, as a function that Python runs and that numba compiles.

    It takes a kernel's arrays, passes the queue down the ladder by `call(rung, arrays, numbers)`,
    and returns how many particles no method finished.
    """
    rtol = SETTINGS.index("rtol")
    rungs = tuple(
        tuple(map(float, (method.control.FEWEST_POINTS, allowance, substeps, *suits)))
        for method, allowance, substeps, suits in ladder
    )

    def descend(accuracy: float, arrays: tuple[Array, ...]) -> int:
        settings, _, times, pieces, _, _, _, queue, effort = arrays
        left, points = len(queue), max(len(times), len(pieces))
        # A sampler's brief check at a tighter accuracy would not recoup another compilation.
        tolerance = settings[rtol] * accuracy**0.5
        for rung in range(len(rungs)):
            fewest_points, allowance, substeps, tightest, loosest = rungs[rung]
            if left and points >= fewest_points and tightest <= tolerance < loosest:
                numbers = accuracy, allowance, substeps, float(len(times)), float(left)
                left = int(call(rung, arrays, numbers))
                # A block takes as long as its hardest lane, so like goes with like. A particle's
                # sensitivities all write its values, so they keep their order.
                if not sensitivities and left > 1:
                    queue[:left] = queue[np.argsort(-effort[:left])]
        return left

    return descend


def _shares(size: int, points: int) -> list[range]:
    """Equal shares in whole blocks. Few and large ones fill the lanes of the later rungs best."""
    threads = available_cores()
    count = threads * math.ceil(max(1, size * points / MAX_SHARE / threads))
    length = 16 * math.ceil(max(1, size / count / 16))
    return [range(size)[start : start + length] for start in range(0, size, length)]


def _lanes(problem: Problem, method: Method) -> int:
    """Small systems need many lanes to hide each instruction's latency."""
    if problem.sensitivities:
        return 8 if problem.system.n_parameters > 4 and problem.system.n_states <= 4 else 4
    if problem.system.n_states > 12:
        return 4
    return 16 if method.control is OnGrid and problem.system.n_states <= 4 else 8


def _suits_dense_output(system: System) -> bool:
    """Whether an interpolant would be accurate, and cheaper than a step to each output."""
    cost = sum(FUNCTION_COST if op in EXPANSIONS else 1 for op, *_ in system.rhs.steps)
    free = system.is_smooth and not (system.n_inputs or system.radicands.outputs)
    return free and cost >= INTERPOLATION_COST * system.n_states


@cache
def solver_for(problem: Problem) -> Solver:
    system = problem.system
    if system.is_smooth:
        # A lone particle's step is bound by latency, so the cheapest stepper saves it little.
        ladder = POLYNOMIAL if system.is_polynomial and not problem.sensitivities else SMOOTH
    elif not system.corners.outputs:
        ladder = SMOOTH  # between its breakpoints
    else:
        # What is a kink for the states is a jump for their derivatives.
        ladder = JUMPING if problem.sensitivities or system.switches.outputs else KINKED
    if system.is_interrupted:
        ladder = tuple(rung for rung in ladder if rung.method.control is Adaptive)
    elif not problem.sensitivities and _suits_dense_output(system):
        ladder = DENSE + ladder
    return Solver(problem, ladder)
