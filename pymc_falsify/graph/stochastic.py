"""Stochastic `pm.Simulator`s over a population."""

from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.tensor.type_other import NoneTypeT
from pytensor.tensor.variable import TensorVariable

from pymc_falsify._compat import SimulatorRV, register_vectorize
from pymc_falsify.graph.contracts import Array


def batched[F: Callable[..., Any]](simulator: F) -> F:
    """Declare that a `pm.Simulator` function can simulate a whole population in one call.

    It is then called as `fn(rng, *params, size)` with a leading axis of particles on `size` and
    on each parameter, which broadcasts against it, and must give each particle its own noise.
    Without this mark a simulator is called once per particle, since one that ignored `size` would
    silently give every particle the same noise.
    """
    simulator.is_batched = True  # type: ignore[attr-defined]
    return simulator


class Simulate(Op):
    """A `SimulatorRV`'s draw. Inputs: a scalar per particle, the stream, size, parameters."""

    def __init__(self, simulator: SimulatorRV, draw: TensorVariable) -> None:
        self.simulator = simulator
        self.core_type = draw.type

    def make_node(self, particle: TensorVariable, *inputs: Variable) -> Apply:
        shape = (*particle.type.shape, *self.core_type.shape)
        return Apply(self, [particle, *inputs], [pt.tensor(dtype="float64", shape=shape)])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        particles, rng, size, *parameters = inputs
        size = None if size is None else tuple(int(length) for length in size)
        n = len(particles)
        parameters = [np.broadcast_to(p, (n, *p.shape[1:])) for p in parameters]
        fn = type(self.simulator).fn
        if getattr(fn, "is_batched", False):
            draws = np.asarray(fn(rng, *parameters, (n, *(size or ()))), dtype=float)
        else:
            columns = [
                _without_padding(parameter, core)
                for parameter, core in zip(parameters, self.simulator.ndims_params, strict=True)
            ]
            draws = np.array(list(map(fn, repeat(rng, n), *columns, repeat(size))), dtype=float)
        expected = (n, *(size or ()))
        if size is not None and self.simulator.ndim_supp == 0 and draws.size == np.prod(expected):
            draws = draws.reshape(expected)
        if draws.shape[: len(expected)] != expected or draws.ndim != node.outputs[0].ndim:
            raise ValueError(
                f"{self.simulator.name} returned shape {draws.shape[1:]} for a particle, but the "
                f"observed data have shape {size}. Return one value for each measurement."
            )
        outputs[0][0] = draws


def _without_padding(parameter: Array, core_ndim: int) -> Array:
    """PyMC pads a scalar to shape (1,), to broadcast against the data. Simulators want scalars."""
    while parameter.ndim > 1 + core_ndim and parameter.shape[1] == 1:
        parameter = parameter[:, 0]
    return parameter


@register_vectorize(Simulate)
def _vectorize(op: Simulate, node: Apply, *inputs: Variable) -> Apply:
    parameters = [
        new if new.ndim > old.ndim else new[None]
        for old, new in zip(node.inputs[3:], inputs[3:], strict=True)
    ]
    return op.make_node(*inputs[:3], *parameters)


def simulate(draw: TensorVariable, particle: TensorVariable, rng: Variable) -> TensorVariable:
    """A stand-in for a `SimulatorRV`'s `draw` that gives each particle its own noise."""
    _, size, *parameters = draw.owner.inputs
    if not isinstance(size.type, NoneTypeT):
        size = pt.as_tensor_variable(size)
    return Simulate(draw.owner.op, draw)(particle, rng, size, *parameters)
