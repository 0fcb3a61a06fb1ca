"""Solve a batch: each particle goes down a ladder of methods until one finishes it."""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from pymc_falsify.contracts import Array
from pymc_falsify.ode import jit
from pymc_falsify.ode.block import Problem
from pymc_falsify.ode.control import Adaptive, OnGrid
from pymc_falsify.ode.kernel import ARRAYS, NUMBERS, Method, write_kernel
from pymc_falsify.ode.steppers import CLASSICAL4, KUTTA4, RODAS4, TSITOURAS5
from pymc_falsify.threads import available_cores, thread_map


class Rung(NamedTuple):
    method: Method
    #: The factor on the tolerance. `OnGrid` spends it over the solve, `Adaptive` in each step.
    #: Particles that fall further have more cycles in which errors grow, so they get less.
    allowance: float
    #: Steps per grid interval, under `OnGrid`.
    substeps: float = 1


# Cheapest first. The last must be adaptive, as only such a method blanks what it cannot finish.
_STIFF = Rung(Method(Adaptive, RODAS4), 1e-2)
SMOOTH = (
    Rung(Method(OnGrid, TSITOURAS5), 0.3),
    Rung(Method(OnGrid, TSITOURAS5), 0.2, substeps=2),
    Rung(Method(OnGrid, TSITOURAS5), 0.15, substeps=4),
    Rung(Method(Adaptive, TSITOURAS5), 1e-3),
    _STIFF,
)
POLYNOMIAL = (Rung(Method(OnGrid, CLASSICAL4), 3), *SMOOTH)
JUMPING = (Rung(Method(Adaptive, KUTTA4), 1e-2), _STIFF)
KINKED = (*(Rung(Method(OnGrid, KUTTA4), 1, substeps) for substeps in (1, 2, 3)), *JUMPING)
#: A grid with fewer points is seldom fine enough to step on, and not worth compiling for.
FINE_GRID = 64
#: Particles that a thread takes at once: enough to fill the lanes of the later methods too.
CHUNK = 4096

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
        self.first_adaptive = sum(rung.method.control is OnGrid for rung in ladder)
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

    def solve(
        self, accuracy: float, parameters: Array, times: Array, pieces: Array, settings: Array
    ) -> tuple[Array, Array, Array]:
        """Values, statuses and derivatives, flat, for a row of `parameters` per particle."""
        parameters, times, pieces, settings = (
            np.ascontiguousarray(each, dtype=float)
            for each in (parameters, times, pieces, settings)
        )
        directions = parameters.shape[1] * self.problem.sensitivities
        repeats = max(1, directions)
        status = np.empty(len(parameters), np.int8)
        values = np.empty(len(parameters) * len(times) * self.problem.system.n_outputs)
        derivatives = np.empty(directions * values.size)
        arrays = settings, parameters, times, pieces, values, derivatives, status
        shared = [each.ctypes.data for each in arrays]
        first = 0 if max(len(times), len(pieces)) >= FINE_GRID else self.first_adaptive

        def run(start: int) -> None:
            queue = np.arange(
                start * repeats, min(start + chunk, len(status)) * repeats, dtype=float
            )
            effort = np.empty_like(queue)
            addresses = (*shared, queue.ctypes.data, effort.ctypes.data)
            left = len(queue)
            for rung in range(first, len(self.ladder)):
                numbers = accuracy, *self.ladder[rung][1:], len(times), left
                left = int(self.kernel(rung)(*addresses, *numbers))
                if not left:
                    break
                # A block takes as long as its hardest lane, so like goes with like.
                queue[:left] = queue[effort[:left].argsort()]

        chunk = _chunk(status.size)
        thread_map(run, range(0, status.size, chunk))
        return values, status, derivatives


def _chunk(size: int) -> int:
    """Equal shares in whole blocks, as many as a multiple of the threads."""
    threads = available_cores()
    shares = threads * max(1, -(-size // (threads * CHUNK)))
    return 16 * max(1, -(-size // (16 * shares)))


def _lanes(problem: Problem, method: Method) -> int:
    """Small systems need many lanes to hide each instruction's latency."""
    if problem.sensitivities:
        return 8 if problem.system.n_parameters > 4 and problem.system.n_states <= 4 else 4
    if problem.system.n_states > 12:
        return 4
    return 16 if method.control is OnGrid and problem.system.n_states <= 4 else 8


@cache
def solver_for(problem: Problem) -> Solver:
    system = problem.system
    if system.is_smooth:
        return Solver(problem, POLYNOMIAL if system.is_polynomial else SMOOTH)
    # What is a kink for the states is a jump for their derivatives.
    return Solver(problem, JUMPING if problem.sensitivities or system.switches.outputs else KINKED)
