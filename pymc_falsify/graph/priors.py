"""Drawing from a model's priors, a population at a time."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import applys_between, graph_inputs
from pytensor.scan.op import Scan
from pytensor.tensor.random.basic import BernoulliRV, CategoricalRV
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.tensor.variable import TensorVariable

from pymc_falsify._compat import MixtureRV, reseed_rngs, resolve_shapes
from pymc_falsify.graph.batching import BatchFunction
from pymc_falsify.graph.contracts import Array


class Drawer:
    """Forward draws of random expressions, whatever their `initval`s."""

    def __init__(self, expressions: list[TensorVariable]) -> None:
        self._rngs = [
            variable
            for variable in graph_inputs(expressions)
            if isinstance(variable.type, RandomGeneratorType)
        ]
        self._batched = self._looped = None
        if _has_loop(expressions):
            self._looped = pm.compile([], expressions)
        else:
            self._batched = BatchFunction([pt.dscalar()], expressions, shared=self._rngs)

    def __call__(self, n: int, rng: np.random.Generator) -> list[Array]:
        if self._looped is not None:
            reseed_rngs(self._rngs, rng.integers(2**63))
            return [np.array(v) for v in zip(*(self._looped() for _ in range(n)), strict=True)]
        try:
            return self._draw_batch(n, rng)
        except ValueError:
            # NumPy refuses the whole batch for one negative scale.
            return self._draw_singly(n, rng)

    def _draw_batch(self, n: int, rng: np.random.Generator) -> list[Array]:
        assert self._batched is not None
        streams = [np.random.default_rng(rng.integers(2**63)) for _ in self._rngs]
        return self._batched(np.zeros(n), *streams)

    def _draw_singly(self, n: int, rng: np.random.Generator) -> list[Array]:
        rows: dict[int, list[Array]] = {}
        attempts = 0
        while attempts < n or not rows:
            try:
                rows[attempts] = self._draw_batch(1, rng)
            except ValueError:
                if not rows and attempts > 1000:
                    raise
            attempts += 1
        invalid = [np.full(value.shape, np.nan) for value in next(iter(rows.values()))]
        drawn = [rows.get(index, invalid) for index in range(n)]
        return [np.concatenate(column) for column in zip(*drawn, strict=True)]


class UniformDrawer:
    """The same as a `Drawer` of independent uniform variables, with their `bounds` in a row."""

    def __init__(self, lower: list[Array], upper: list[Array], shapes: list[Any]) -> None:
        self._variables = list(zip(lower, upper, shapes, strict=True))
        self.bounds = [
            np.concatenate(
                [np.broadcast_to(v[side], v[2]).ravel() for v in self._variables], dtype=float
            )
            for side in (0, 1)
        ]

    def __call__(self, n: int, rng: np.random.Generator) -> list[Array]:
        streams = [np.random.default_rng(rng.integers(2**63)) for _ in self._variables]
        pairs = zip(streams, self._variables, strict=True)
        return [stream.uniform(low, high, (n, *shape)) for stream, (low, high, shape) in pairs]


def _has_loop(outputs: list[TensorVariable]) -> bool:
    """Whether a Scan draws random numbers here (as in rejection sampling): it cannot batch."""
    return any(
        isinstance(node.op, Scan)
        or (isinstance(node.op, HasInnerGraph) and _has_loop(list(node.op.inner_outputs)))
        for node in applys_between([], outputs)
    )


def with_even_odds(expressions: list[TensorVariable]) -> list[Variable] | None:
    """A copy in which every mixture's components, and every index's values, are equally likely.

    None if there are no such choices.
    """
    graph = FunctionGraph(outputs=expressions, clone=True, copy_inputs=False)
    choices = [
        n for n in graph.toposort() if isinstance(n.op, MixtureRV | CategoricalRV | BernoulliRV)
    ]
    for node in choices:
        index = 1 if isinstance(node.op, MixtureRV) else 2
        odds = node.inputs[index]
        count = 2 if isinstance(node.op, BernoulliRV) else odds.shape[-1]
        even = (pt.ones_like(odds) / count).astype(odds.dtype)
        graph.change_node_input(node, index, odds.type.filter_variable(even), import_missing=True)
    return graph.outputs if choices else None


def dirichlet_in_logs(rv: TensorVariable) -> TensorVariable:
    """The logarithms of a Dirichlet draw, up to a constant. Small shares would round to 0."""
    shapes = pt.broadcast_to(rv.owner.inputs[2], resolve_shapes(list(rv.shape)))
    uniform = pm.Uniform.dist(pt.zeros_like(shapes), 1)
    return pt.log(pm.Gamma.dist(shapes + 1, 1)) + pt.log(uniform) / shapes


def dirichlet_log_density(value: TensorVariable, shapes: TensorVariable) -> TensorVariable:
    """Of PyMC's simplex coordinates, without leaving logarithms."""
    logs = pt.concatenate([value, -value.sum(axis=-1, keepdims=True)], axis=-1)
    logs -= logs.max(axis=-1, keepdims=True)
    logs -= pt.log(pt.exp(logs).sum(axis=-1, keepdims=True))
    normaliser = pt.gammaln(shapes.sum(axis=-1)) - pt.gammaln(shapes).sum(axis=-1)
    density = (shapes * logs).sum(axis=-1) + normaliser + pt.log(logs.shape[-1].astype(float))
    return pt.switch((shapes > 0).all(axis=-1), density, -np.inf)
