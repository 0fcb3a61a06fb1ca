"""The solver as PyTensor Ops."""

import math
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.mode import optdb
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter

from pymc_falsify.graph.contracts import Array, ForwardOp, Status
from pymc_falsify.simulators.ode.problem import SETTINGS, Problem
from pymc_falsify.simulators.ode.signals import checked_samples, checked_times, polynomial_pieces

if TYPE_CHECKING:
    from pymc_falsify.simulators.ode.solver import Solver

#: Relative to each parameter, for the derivatives of a system with jumps.
DIFFERENCE_STEP = 1e-4

UNFINISHED = (
    "The ODE solver ran out of steps, even with its stiff method. Narrow the priors to leave out "
    "extreme rates, give ODE(atol=...) if a state is zero but for rounding, or "
    "raise ODE(max_steps=...)."
)


class _NativeOp(Op):
    """An Op with a numba implementation, which is registered late as numba is slow to import."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__props__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A compiled function is unpickled without being rewritten again.
        import_module("pymc_falsify.simulators.ode.native")
        self.__dict__.update(state)


class Solve(_NativeOp, ForwardOp):
    """Inputs: accuracy, parameters, times, the input's pieces, settings.

    Outputs: values and status, then, for a problem with sensitivities, the values' derivatives,
    with an axis of parameters before that of time.
    """

    __props__ = ("problem",)
    approximate = True

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def __str__(self) -> str:
        return "SolveWithDerivatives" if self.problem.sensitivities else "Solve"

    @cached_property
    def solver(self) -> "Solver":
        # Imported late, so that only a program that solves pays for the code generator.
        from pymc_falsify.simulators.ode.solver import solver_for

        return solver_for(self.problem)

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor_variable(value).astype("float64") for value in inputs]
        shapes = self._shapes(tensors[1].type.shape, tensors[2].type.shape)
        dtypes = ("float64", "int8", "float64")
        outputs = [pt.tensor(shape=s, dtype=d) for s, d in zip(shapes, dtypes, strict=False)]
        return Apply(self, tensors, outputs)

    def _shapes(self, parameters: tuple, times: tuple) -> list[tuple]:
        n_outputs = self.problem.system.n_outputs
        core = (*times, n_outputs) if n_outputs > 1 else tuple(times)
        shapes = [(*parameters[:-1], *core), tuple(parameters[:-1]), (*parameters, *core)]
        return shapes[: 2 + self.problem.sensitivities]

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        return self._shapes(shapes[1], shapes[2])

    def run(self, accuracy: Any, parameters: Array, times: Array, *shared: Array) -> list[Array]:
        shapes = self._shapes(parameters.shape, times.shape)
        rows = parameters.reshape(math.prod(shapes[1]), self.problem.system.n_parameters)
        results = self.solver.solve(float(accuracy), rows, times, *shared)
        return [flat.reshape(shape) for flat, shape in zip(results, shapes, strict=False)]

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        for cell, result in zip(outputs, self.run(*inputs), strict=True):
            cell[0] = result

    def debug_perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        """`perform` for compiled functions, whose callers would take a NaN for a rejection.

        A gradient sampler is spared: it strays to absurd parameters while tuning, and afterwards
        reports each NaN as a divergence.
        """
        self.perform(node, inputs, outputs)
        if not self.problem.sensitivities and (outputs[1][0] == Status.UNFINISHED).any():
            raise RuntimeError(UNFINISHED)

    def make_thunk(
        self, node: Apply, storage_map: Any, compute_map: Any, no_recycling: Any, impl: Any = None
    ) -> Any:
        return self.make_py_thunk(node, storage_map, compute_map, no_recycling, debug=True)

    def input_at_outputs(self, *shared: Array) -> Array | None:
        times, pieces, settings = shared
        system, (start, dt) = self.problem.system, settings[:2]
        if not system.n_inputs:
            return None
        position = (times - start) / dt
        if self.problem.uneven:
            sampled = settings[len(SETTINGS) + system.n_states : -1]
            position = np.interp(times, sampled, np.arange(len(sampled)))
        return pieces[np.rint(position).astype(int).clip(0, len(pieces) - 1), :, 0]

    def hint_if_falsified(self, *shared: Array) -> str:
        times, _, (start, *_) = shared
        if self.problem.system.n_inputs or start != 0 or not 0 < 2 * np.ptp(times) < times[0]:
            return ""
        return (
            f"The ODE starts at time 0, long before its first output at {times[0]:g}. If y0 is the "
            f"state at that output, pass ODE(t0={times[0]:.10g})."
        )

    def explain_unfinished(self) -> str:
        return UNFINISHED

    def with_derivatives(self) -> "Solve":
        return Solve(replace(self.problem, sensitivities=True))

    def _derivatives(self, accuracy: Any, parameters: Any, *shared: Any) -> Any:
        if not self.problem.system.has_moving_jumps:
            return self.with_derivatives()(accuracy, parameters, *shared)[2]
        # Differentiating the steps would miss that the jumps move, so difference tighter solves.
        steps = DIFFERENCE_STEP * pt.where(pt.eq(parameters, 0), 1, abs(parameters))
        shifts = steps[..., None] * np.eye(self.problem.system.n_parameters)
        shifted = pt.stack([parameters[..., None, :] + sign * shifts for sign in (1, -1)])
        values = self(accuracy * DIFFERENCE_STEP, shifted, *shared)[0]
        return (values[0] - values[1]) / pt.shape_padright(
            2 * steps, values.ndim - shifted.ndim + 1
        )

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [
            [index in (1, 2, 3) and output != 1 for output in range(len(node.outputs))]
            for index in range(len(node.inputs))
        ]

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        results = [grad_not_implemented(self, index, each) for index, each in enumerate(inputs)]
        results[0] = results[4] = DisconnectedType()()
        if not self.problem.sensitivities:
            derivatives = self._derivatives(*inputs)
            axis = inputs[1].ndim - 1
            weighted = derivatives * pt.expand_dims(cotangents[0], axis)
            results[1] = weighted.sum(range(axis + 1, weighted.ndim))
        return results


class Prepare(_NativeOp):
    """Checked times and polynomial pieces, from times or samples that `pm.set_data` can change."""

    __props__ = ("start", "dt", "degree", "channels")

    def __init__(self, start: float, dt: float, degree: int, channels: int) -> None:
        self.start, self.dt, self.degree, self.channels = start, dt, degree, channels

    def make_node(self, times: Any, samples: Any, uneven_steps: Any) -> Apply:
        given = times, samples, uneven_steps
        inputs = [pt.as_tensor_variable(each).astype("float64") for each in given]
        return Apply(self, inputs, [inputs[0].type(), pt.dtensor3()])

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        return [shapes[0], (*shapes[1], self.degree + 1)]

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        samples = checked_samples(inputs[1])
        if samples.shape[1] != self.channels:
            raise ValueError(
                f"The input now has {samples.shape[1]} channels, but the model was built with "
                f"{self.channels}."
            )
        outputs[0][0] = checked_times(inputs[0], self.start, self.dt, len(samples))
        outputs[1][0] = polynomial_pieces(samples, self.dt, inputs[2], self.degree)


@node_rewriter([Solve])
def _solve_once(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Where a graph holds the derivatives, take the values from the same solve."""
    if node.op.problem.sensitivities:
        return None
    twin = node.op.with_derivatives()
    for other, _ in graph.clients[node.inputs[1]]:
        if other.op == twin and other.inputs == node.inputs:
            return other.outputs[:2]
    return None


@node_rewriter([Solve, Prepare])
def _register_native(graph: FunctionGraph, node: Apply) -> None:
    import_module("pymc_falsify.simulators.ode.native")


optdb.register(
    "pymc_falsify_solve_once",
    dfs_rewriter(_solve_once),
    "fast_run",
    "fast_compile",
    position=49.05,
    overwrite_existing=True,
)
optdb.register(
    "pymc_falsify_native_ode",
    dfs_rewriter(_register_native),
    "numba",
    position=49.06,
    overwrite_existing=True,
)
