"""A model's free variables as points of one real vector space, with the prior over it.

Variables keep PyMC's transforms, except those that only hide a bound: a posterior that presses
against a uniform prior's edge is easier to fit where it lies than stretched to infinity. A
discrete value k occupies the interval k ± 1/2, so that one kind of proposal moves everything.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.simulator import SimulatorRV
from pymc.distributions.transforms import Ordered
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.transforms import CircularTransform, IntervalTransform
from pymc.logprob.utils import replace_rvs_by_values
from pymc.pytensorf import reseed_rngs
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import applys_between, graph_inputs
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.graph.batching import BatchFunction
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import evaluate_draws

MAX_DIMENSIONS = 500
_ORDER_PROBE_DRAWS = 400_000


class Space:
    """Points are rows of a matrix, with a column for each scalar of each free variable."""

    def __init__(self, model: pm.Model) -> None:
        _check_priors(model)
        self.model = model
        self.variables = list(model.free_RVs)
        self._transforms = {rv: _working_transform(model, rv) for rv in self.variables}
        self._to_values = dict(model.rvs_to_values)
        for rv, transform in self._transforms.items():
            if transform is None:
                self._to_values[rv] = rv.type(rv.name)
        self.values = [self._to_values[rv] for rv in self.variables]

        logps = transformed_conditional_logp(
            self.variables + model.observed_RVs,
            rvs_to_values=self._to_values,
            rvs_to_transforms=self._transforms,
        )
        priors = [logp.sum() for logp in logps[: len(self.variables)]]
        self.observed_logps = logps[len(self.variables) :]
        # An index out of range raises for the whole batch, so each discrete variable is tested
        # before anything that may use it.
        self._discrete = [not rv.dtype.startswith("float") for rv in self.variables]
        pieces = [[p] for p, discrete in zip(priors, self._discrete, strict=True) if discrete]
        pieces.append([p for p, d in zip(priors, self._discrete, strict=True) if not d])
        self._log_priors = [BatchFunction(self.values, [pt.add(*p)]) for p in pieces if p]

        self._drawer = _Drawer([_forward(rv, self._transforms[rv]) for rv in self.variables])
        self.shapes = [value.shape[1:] for value in self._drawer(8, np.random.default_rng(0))]
        self._edges = np.cumsum([0] + [int(np.prod(shape)) for shape in self.shapes])
        self.dimension = int(self._edges[-1])
        if self.dimension > MAX_DIMENSIONS:
            raise ValueError(
                f"The model has {self.dimension} free scalars, and the limit is {MAX_DIMENSIONS}. "
                "Use fewer, or sample a smooth likelihood with pm.sample."
            )
        self.is_integer = np.repeat(self._discrete, np.diff(self._edges))
        self._ordered_share = 1.0
        if any(_is_ordered(transform) for transform in self._transforms.values()):
            self._ordered_share = self._measure_ordered_share()

    def in_values(self, graphs: list[TensorVariable]) -> list[TensorVariable]:
        """Expressions of the model's variables, rewritten over `self.values`."""
        return replace_rvs_by_values(
            graphs, rvs_to_values=self._to_values, rvs_to_transforms=self._transforms
        )

    def columns_of(self, graphs: list[TensorVariable]) -> Array:
        """The columns of the variables on which `graphs` depend."""
        used = set(graph_inputs(graphs))
        marked = np.repeat([value in used for value in self.values], np.diff(self._edges))
        return np.flatnonzero(marked)

    def split(self, points: Array) -> list[Array]:
        """An array for each of `self.values`."""
        arrays = []
        for index, (shape, discrete) in enumerate(zip(self.shapes, self._discrete, strict=True)):
            columns = points[:, self._edges[index] : self._edges[index + 1]]
            if discrete:
                columns = np.rint(np.clip(columns, -(2.0**62), 2.0**62))
            arrays.append(columns.reshape(len(points), *shape))
        return arrays

    def log_prior(self, points: Array) -> Array:
        total = np.where(np.isfinite(points).all(axis=1), -np.log(self._ordered_share), -np.inf)
        for function in self._log_priors:
            valid = np.flatnonzero(np.isfinite(total))
            if len(valid):
                total[valid] += function(*self.split(points[valid]))[0]
        return np.where(np.isfinite(total), total, -np.inf)

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        """Independent prior draws. One whose own parameters were invalid is NaN."""
        if self._ordered_share == 1:
            return self._draw_unordered(n, rng)
        found: list[Array] = []
        while sum(map(len, found)) < n:
            points = self._draw_unordered(min(int(n / self._ordered_share) + 10, 100_000), rng)
            found.append(points[np.isfinite(points).all(axis=1)])
        return np.concatenate(found)[:n]

    def named(self, points: Array) -> dict[str, Array]:
        """Each free variable's untransformed values."""
        values = self._untransform(*self.split(points))
        return {rv.name: value for rv, value in zip(self.variables, values, strict=True)}

    def points_of(self, named: Mapping[str, Array]) -> Array:
        """The points at which the free variables have these untransformed values."""
        forward = [_forward(rv, self._transforms[rv]) for rv in self.variables]
        values = evaluate_draws(forward, named, self.model)
        return np.hstack([value.reshape(len(value), -1) for value in values], dtype=float)

    @cached_property
    def _untransform(self) -> BatchFunction:
        return BatchFunction(self.values, self.in_values(self.variables))

    def _draw_unordered(self, n: int, rng: np.random.Generator) -> Array:
        points = np.hstack([v.reshape(n, -1).astype(float) for v in self._drawer(n, rng)])
        points[:, self.is_integer] += rng.uniform(-0.5, 0.5, (n, self.is_integer.sum()))
        return points

    def _measure_ordered_share(self) -> float:
        """PyMC does not renormalise an ordered prior, which would leave k! in the evidence."""
        rng = np.random.default_rng(0)
        blocks = (self._draw_unordered(_ORDER_PROBE_DRAWS // 20, rng) for _ in range(20))
        share = float(np.mean([np.isfinite(block).all(axis=1).mean() for block in blocks]))
        if share < 0.005:
            raise ValueError(
                "Too few prior draws satisfy the `ordered` transform. Write the ordered vector "
                "as a first value plus the cumulative sum of positive steps."
            )
        return share


class _Drawer:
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


def _has_loop(outputs: list[TensorVariable]) -> bool:
    """Whether a Scan draws random numbers here (as in rejection sampling): it cannot batch."""
    return any(
        type(node.op).__name__ == "Scan"
        or (isinstance(node.op, HasInnerGraph) and _has_loop(list(node.op.inner_outputs)))
        for node in applys_between([], outputs)
    )


def _working_transform(model: pm.Model, rv: TensorVariable) -> Any:
    transform = model.rvs_to_transforms[rv]
    return None if isinstance(transform, IntervalTransform | CircularTransform) else transform


def _forward(rv: TensorVariable, transform: Any) -> TensorVariable:
    return rv if transform is None else transform.forward(rv, *rv.owner.inputs)


def _is_ordered(transform: Any) -> bool:
    return any(isinstance(t, Ordered) for t in getattr(transform, "transform_list", [transform]))


def _check_priors(model: pm.Model) -> None:
    if not model.free_RVs:
        raise ValueError(
            "The model has no free variables. Give its parameters priors, or test one fixed "
            "prediction with falsifier.keeps(prediction, observed)."
        )
    for rv in model.free_RVs:
        if isinstance(rv.owner.op, SimulatorRV) or any(
            isinstance(v.owner.op, SimulatorRV)
            for v in rv.owner.inputs
            if v.owner and v not in model.basic_RVs
        ):
            raise ValueError(
                f"The Simulator {rv.name!r} is unobserved, or its data have missing values, "
                "which PyMC splits off before it applies the distance twice. Drop those "
                "measurements from the data and the simulator, or pass observed=pt.constant(data)."
            )
        if type(rv.owner.op).__name__ in ("FlatRV", "HalfFlatRV"):
            raise ValueError(
                f"{rv.name!r} has an improper prior, which cannot be drawn from and has no "
                "evidence. Give it a proper one, such as a wide pm.Uniform."
            )
