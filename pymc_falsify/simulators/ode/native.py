"""The Ops in PyTensor's numba backend, which calls the kernels without Python or the GIL.

Compiled code finds its kernels through a named table, so that numba can cache it on disk.
"""

import ctypes
import traceback
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from pytensor.graph.basic import Apply

from pymc_falsify._compat import numba_njit, register_funcify_and_cache_key
from pymc_falsify.simulators.ode.jit import key_of
from pymc_falsify.simulators.ode.ops import UNFINISHED, Prepare, Solve
from pymc_falsify.simulators.ode.signals import polynomial_pieces, time_limits
from pymc_falsify.simulators.ode.solver import Kernel, Solver, descent


class _Table:
    """A solver's kernels by address. Each entry starts as a stub that compiles the real one."""

    def __init__(self, solver: Solver) -> None:
        self.solver, self.name = solver, f"pymc_falsify_{key_of(solver.problem)}"
        self._stubs = [Kernel(partial(self._compile, rung)) for rung in range(len(solver.ladder))]
        self._entries: Any = (Kernel * len(self._stubs))(*self._stubs)
        llvm.add_symbol(self.name, ctypes.addressof(self._entries))

    def _compile(self, rung: int, *arguments: Any) -> float:
        try:
            self._entries[rung] = kernel = self.solver.kernel(rung)
        except BaseException:
            # ctypes would drop the error, and the outputs would be read without being written.
            traceback.print_exc()
            return -1
        return kernel(*arguments)


@cache
def _caller(solver: Solver) -> Callable[..., float]:
    table = _Table(solver)

    @intrinsic
    def call(_: Any, rung: Any, arrays: Any, numbers: Any) -> Any:
        def write(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = [
                context.make_array(kind)(
                    context, builder, builder.extract_value(arguments[1], i)
                ).data
                for i, kind in enumerate(arrays)
            ]
            values += [builder.extract_value(arguments[2], i) for i in range(len(numbers))]
            pointer = ir.FunctionType(ir.DoubleType(), [each.type for each in values]).as_pointer()
            entries = builder.module.globals.get(table.name)
            entries = entries or ir.GlobalVariable(builder.module, pointer, table.name)
            return builder.call(builder.load(builder.gep(entries, [arguments[0]])), values)

        return types.float64(types.intp, arrays, numbers), write

    return call


@register_funcify_and_cache_key(Solve)
def _funcify_solve(op: Solve, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str]:
    descend = numba_njit(descent(op.problem, op.solver.ladder, _caller(op.solver)))
    n_rungs = len(op.solver.ladder)
    n_outputs, n_parameters = op.problem.system.n_outputs, op.problem.system.n_parameters
    last_axis = (n_outputs,) if n_outputs > 1 else ()
    directions = n_parameters * op.problem.sensitivities

    @numba_njit
    def solve(accuracy, parameters, times, pieces, settings):  # type: ignore[no-untyped-def]
        batch, core = parameters.shape[:-1], times.shape + last_axis
        values = np.empty(batch + core)
        derivatives = np.empty((*batch, directions, *core))
        status = np.empty(batch, np.int8)
        left = status.size * max(1, directions)
        queue, effort = np.empty(left), np.empty(left)
        for item in range(left):
            queue[item] = item
        arrays = (
            *(np.ascontiguousarray(settings), np.ascontiguousarray(parameters)),
            *(np.ascontiguousarray(times), np.ascontiguousarray(pieces)),
            *(values, derivatives, status, queue, effort),
        )
        if descend(accuracy.item(), arrays, arrays, 0, n_rungs) > 0 and directions == 0:
            raise RuntimeError(UNFINISHED)
        return values, status, derivatives

    @numba_njit
    def values_only(accuracy, parameters, times, pieces, settings):  # type: ignore[no-untyped-def]
        return solve(accuracy, parameters, times, pieces, settings)[:2]

    return solve if op.problem.sensitivities else values_only, key_of("solve", op.problem)


@register_funcify_and_cache_key(Prepare)
def _funcify_prepare(op: Prepare, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str]:
    start, dt, degree, channels = op.start, op.dt, op.degree, op.channels
    limits, pieces = numba_njit(time_limits), numba_njit(polynomial_pieces)

    @numba_njit
    def prepare(times, samples, uneven_steps):  # type: ignore[no-untyped-def]
        if len(samples) < 2 or samples.shape[1] != channels:
            raise ValueError("The input needs two samples, and the channels it was built with.")
        for value in samples.flat:
            if not np.isfinite(value):
                raise ValueError("The input holds NaN or inf. Fill the gap.")
        polynomials = pieces(samples, dt, uneven_steps, degree)
        earliest, last = limits(start, dt, len(samples))
        if len(times) == 0:
            raise ValueError("times must hold at least one time.")
        for time in times:
            if not (time >= earliest and np.isfinite(time)):
                raise ValueError("times must be finite, sorted, and not before the start.")
            earliest = time
        if earliest > last:
            raise ValueError("times go past the end of the input. Shorten them or extend it.")
        return times.copy(), polynomials

    return prepare, key_of("prepare", start, dt, degree, channels)
