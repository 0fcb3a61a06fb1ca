"""Solve a batch: each particle goes down a ladder of methods until one finishes it."""

import ctypes
import math
import os
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.simulators.ode import jit
from pymc_falsify.simulators.ode.control import Adaptive, OnGrid
from pymc_falsify.simulators.ode.dense import Dense
from pymc_falsify.simulators.ode.elementary import EXPANSIONS
from pymc_falsify.simulators.ode.kernel import ARRAYS, NUMBERS, Method, write_kernel
from pymc_falsify.simulators.ode.problem import SETTINGS, Problem
from pymc_falsify.simulators.ode.sharing import share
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
#: The least work that repays a thread. Waking it, and passing the GIL to and fro, costs a virtual
#: machine from 0.3 to 1 ms in each batch.
THREAD_SECONDS = 1e-3
#: The work in one piece of a shared batch. Python's part of it is then about a hundredth.
PIECE_SECONDS = 1e-3
#: More pieces for each thread would hardly balance them better.
MAX_PIECES = 8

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
        self._descend = descent(problem, ladder, self._call)
        self._kernels: list[Callable[..., float] | None] = [None] * len(ladder)
        self._block = 1 if problem.sensitivities else _lanes(problem, ladder[0].method)
        #: Seconds per block and grid point in the latest call. It decides how the next is shared.
        self._pace = 1.0

    def source(self, rung: int) -> str:
        """The LLVM IR of one rung."""
        method = self.ladder[rung].method
        return str(write_kernel(self.problem, method, _lanes(self.problem, method)))

    def kernel(self, rung: int) -> Callable[..., float]:
        while (kernel := self._kernels[rung]) is None:
            with _compiling:
                if self._kernels[rung] is None:
                    name = self.problem, self.ladder[rung].method
                    kernel = Kernel(jit.load_named(name, partial(self.source, rung)))
                    for index, other in enumerate(self.ladder):
                        if other.method == self.ladder[rung].method:
                            self._kernels[index] = kernel
        return kernel

    def _call(self, rung: int, addresses: list[int], numbers: tuple[float, ...]) -> float:
        return self.kernel(rung)(*addresses, *numbers)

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
        shared, repeats = [each.ctypes.data for each in arrays], max(1, directions)

        def descend(
            rows: Array, skip: int = 0, tries: int = len(self.ladder)
        ) -> tuple[Array, Array]:
            """The items that those methods leave unfinished, and their efforts."""
            queue = np.arange(rows[0] * repeats, (rows[-1] + 1) * repeats) if directions else rows
            effort = np.empty(len(queue))
            addresses = [*shared, queue.ctypes.data, effort.ctypes.data]
            left = self._descend(accuracy, (*arrays, queue, effort), addresses, skip, tries)
            return queue[:left], effort[:left]

        if len(parameters):
            self._spread(descend, len(parameters), max(len(times), len(pieces)))
        return values, status, derivatives

    def _spread(self, descend: Callable[..., tuple[Array, Array]], size: int, points: int) -> None:
        """Solve that many rows, on as many threads as they can keep busy."""
        rows, block, durations = np.arange(size, dtype=float), self._block, list[float]()

        def timed(*arguments: Any, **options: Any) -> tuple[Array, Array]:
            # A thread's idle time is left out, or else sharing would seem to call for more of it.
            start = time.perf_counter()
            left = descend(*arguments, **options)
            durations.append(time.perf_counter() - start)
            return left

        blocks = math.ceil(size / block)
        seconds = blocks * points * self._pace
        threads = min(blocks, int(seconds / THREAD_SECONDS))
        threads = min(threads, available_cores()) if threads > 1 else 1
        pieces = math.ceil(size * points / MAX_SHARE / threads)
        if threads > 1:
            pieces = max(pieces, min(math.ceil(seconds / threads / PIECE_SECONDS), MAX_PIECES))
        if threads > 1 and not self.problem.sensitivities:
            attempt = partial(timed, tries=1)
            share(rows, attempt, len(self.ladder), threads, pieces * threads, block)
        elif threads * pieces > 1:
            # A particle's sensitivities all write its values, so they stay on one thread.
            length = block * math.ceil(size / threads / pieces / block)
            thread_map(timed, [rows[first : first + length] for first in range(0, size, length)])
        else:
            timed(rows)
        self._pace = sum(durations) / (blocks * points)


def descent(problem: Problem, ladder: tuple[Rung, ...], call: Any) -> Callable[..., int]:
    """The choice of method, as a function that Python runs and that numba compiles.

    It passes the queue among a kernel's `arrays` down the ladder, by `call(rung, arguments,
    numbers)`. Of the methods that suit, it skips the first `skip` and then tries at most `tries`.
    It returns how many particles they left at the head of the queue.
    """
    rtol, keep_peak = SETTINGS.index("rtol"), SETTINGS.index("keep_peak")
    sensitivities, is_chain = problem.sensitivities, bool(problem.system.chain.precursors)
    rungs = tuple(
        tuple(map(float, (method.control.FEWEST_POINTS, allowance, substeps, *suits)))
        for method, allowance, substeps, suits in ladder
    )

    def descend(
        accuracy: float, arrays: tuple[Array, ...], arguments: Any, skip: int, tries: int
    ) -> int:
        settings, _, times, pieces, _, _, _, queue, effort = arrays
        left, points = len(queue), max(len(times), len(pieces))
        if is_chain and settings[keep_peak]:
            points = 0  # No grid is fine enough for the start of a chain at rest.
        # A sampler's brief check at a tighter accuracy would not recoup another compilation.
        tolerance = settings[rtol] * accuracy**0.5
        for rung in range(len(rungs)):
            fewest_points, allowance, substeps, tightest, loosest = rungs[rung]
            if not (left and tries and points >= fewest_points and tightest <= tolerance < loosest):
                continue
            if skip:
                skip -= 1
                continue
            numbers = accuracy, allowance, substeps, float(len(times)), float(left)
            left, tries = int(call(rung, arguments, numbers)), tries - 1
            if left < 0:
                raise RuntimeError("Compiling the ODE's kernel failed or was stopped: see above.")
            # A block takes as long as its hardest lane, so like goes with like. A particle's
            # sensitivities all write its values, so they keep their order.
            if not sensitivities and left > 1 and tries:
                queue[:left] = queue[(-effort[:left]).argsort()]
        return left

    return descend


def _lanes(problem: Problem, method: Method) -> int:
    """Small systems need two registers per value to hide each instruction's latency."""
    system = problem.system
    if problem.sensitivities:
        return 8 if system.n_parameters > 4 and system.n_states <= 4 else 4
    if system.n_states > 12:
        return jit.register_lanes()
    if system.n_states > 4:
        return 8
    if method.control is OnGrid:
        return 16
    # Where steps are shortened at kinks and events, lanes wait for each other, so fewer do better.
    even = system.is_smooth and not system.is_interrupted and method.stepper is not RODAS4
    return 2 * jit.register_lanes() if even else 8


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
