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
from pymc.distributions.transforms import Ordered
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.transforms import (
    SimplexTransform,
)
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.basic import DirichletRV, UniformRV
from pytensor.tensor.variable import TensorVariable

from pymc_falsify._compat import FlatRV, HalfFlatRV, SimulatorRV, replace_rvs_by_values
from pymc_falsify.graph.batching import BatchFunction, evaluate
from pymc_falsify.graph.building import quick_building
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import evaluate_draws, separate_logps
from pymc_falsify.graph.inputs import is_data, known_shape
from pymc_falsify.graph.named_axes import has_named_axes, lowered, stand_in
from pymc_falsify.graph.priors import (
    Drawer,
    UniformDrawer,
    dirichlet_in_logs,
    dirichlet_log_density,
    with_even_odds,
)

MAX_DIMENSIONS = 500
_ORDER_PROBE_DRAWS = 400_000
_SURVEY_DRAWS = 1000
#: Beyond these coordinates a value rounds onto its bound. Priors that reach so far are power laws
#: there, so their log densities go on as straight lines.
_RESOLVED = {"log": (-700.0, 700.0), "logodds": (-700.0, 25.0)}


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
        pairs = {self._to_values[rv]: stand_in(self._to_values[rv]) for rv in self.variables}
        self._named_axes = {old: new for old, (_, new) in pairs.items() if has_named_axes(old)}
        self.values = [root if has_named_axes(old) else old for old, (root, _) in pairs.items()]

        self._discrete = [not rv.dtype.startswith("float") for rv in self.variables]
        self._uniform = self._uniform_priors()
        self._drawer = self._uniform or Drawer(self._random_values())
        self.shapes = [value.shape[1:] for value in self._drawer(8, np.random.default_rng(0))]
        self._edges = np.cumsum([0] + [int(np.prod(shape)) for shape in self.shapes])
        self.dimension = int(self._edges[-1])
        if self.dimension > MAX_DIMENSIONS:
            raise ValueError(
                f"The model has {self.dimension} free scalars, and the limit is {MAX_DIMENSIONS}. "
                "Use fewer, or sample a smooth likelihood with pm.sample."
            )
        self.is_integer = np.repeat(self._discrete, np.diff(self._edges))
        ranges = [
            _RESOLVED.get(getattr(t, "name", ""), (-np.inf, np.inf))
            for t in self._transforms.values()
        ]
        self._resolved = np.repeat(ranges, np.diff(self._edges), axis=0).T
        self._ordered_share = 1.0
        if any(_is_ordered(transform) for transform in self._transforms.values()):
            self._ordered_share = self._measure_ordered_share()

    def in_values(self, graphs: list[TensorVariable]) -> list[TensorVariable]:
        """Expressions of the model's variables, rewritten over `self.values`."""
        return self._plain(
            replace_rvs_by_values(
                graphs, rvs_to_values=self._to_values, rvs_to_transforms=self._transforms
            )
        )

    def _plain(self, graphs: list[TensorVariable]) -> list[TensorVariable]:
        if self._named_axes and graphs:
            graphs = graph_replace(graphs, self._named_axes, strict=False)
        return lowered(graphs)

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
        if self._uniform is not None:
            lower, upper = self._uniform.bounds
            inside = ((points >= lower) & (points <= upper)).all(axis=1)
            return np.where(inside, -np.log(upper - lower).sum(), -np.inf)
        resolved = np.clip(points, *self._resolved)
        total = self._resolved_log_prior(resolved)
        rows, columns = np.nonzero(np.abs(points) > np.abs(resolved))
        if len(rows):
            beyond = np.abs(points[rows, columns] - resolved[rows, columns])
            np.subtract.at(total, rows, beyond * self._decay(resolved[rows], columns))
        return np.where(np.isfinite(total), total, -np.inf)

    def _uniform_priors(self) -> UniformDrawer | None:
        """Priors that are all uniform, as is usual, need no graph, which takes long to build."""
        if any(
            not isinstance(rv.owner.op, UniformRV) or transform or not is_data(*rv.owner.inputs[2:])
            for rv, transform in self._transforms.items()
        ):
            return None
        shapes = [known_shape(rv) for rv in self.variables]
        ends = evaluate(*(end for rv in self.variables for end in rv.owner.inputs[2:]))
        drawer = UniformDrawer(ends[::2], ends[1::2], shapes)
        return drawer if np.less(*drawer.bounds).all() else None

    def logps(self, variables: list[TensorVariable]) -> list[TensorVariable]:
        """The log densities of these free or observed variables, over `self.values`."""
        if (separate := separate_logps(variables, self._to_values, self._transforms)) is None:
            return [self._joint_logps[rv] for rv in variables]
        return self._plain(separate)

    @cached_property
    def _joint_logps(self) -> dict[TensorVariable, TensorVariable]:
        variables = self.variables + self.model.observed_RVs
        logps = transformed_conditional_logp(
            variables, rvs_to_values=self._to_values, rvs_to_transforms=self._transforms
        )
        return dict(zip(variables, self._plain(logps), strict=True))

    @cached_property
    @quick_building()
    def _log_priors(self) -> list[BatchFunction]:
        priors = [logp.sum() for logp in self.logps(self.variables)]
        for index, rv in enumerate(self.variables):
            if self._is_dirichlet(rv):
                (shapes,) = self.in_values([rv.owner.inputs[2]])
                priors[index] = dirichlet_log_density(self.values[index], shapes).sum()
        # An index out of range raises for the whole batch, so each discrete variable is tested
        # before anything that may use it.
        pieces = [[p] for p, discrete in zip(priors, self._discrete, strict=True) if discrete]
        pieces.append([p for p, d in zip(priors, self._discrete, strict=True) if not d])
        return [BatchFunction(self.values, [pt.add(*piece)]) for piece in pieces if piece]

    def _decay(self, points: Array, columns: Array) -> Array:
        """How fast the log prior falls outwards, at the edge of each point's resolved range."""
        inner = points.copy()
        inner[np.arange(len(points)), columns] -= np.sign(points[np.arange(len(points)), columns])
        with np.errstate(invalid="ignore"):
            decay = self._resolved_log_prior(inner) - self._resolved_log_prior(points)
        return np.where(decay > 0, decay, np.inf)

    def _resolved_log_prior(self, points: Array) -> Array:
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

    def draw_rare(self, n: int, rng: np.random.Generator) -> Array:
        """Up to `n` draws in which a prior's rarest components are as likely as any."""
        if self._uniform or (even := with_even_odds(self._random_values())) is None:
            return np.zeros((0, self.dimension))
        points = self._draw_unordered(n, rng, Drawer(even))
        return points[np.isfinite(self.log_prior(points))]

    @cached_property
    def spread(self) -> Array:
        """Half the width of the prior's central 68%, for each column."""
        spread = np.subtract(*np.quantile(self._survey, [0.84, 0.16], axis=0)) / 2
        if not spread.all():
            raise ValueError(
                f"The prior of {self.labels()[spread.argmin()]} has no width. "
                "Use a number in its place, or give it a continuous prior."
            )
        return spread

    @cached_property
    def is_flat(self) -> bool:
        return bool(np.ptp(self.log_prior(self._survey)) == 0)

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """The ends of each column's support, by bisection outwards from its extreme draws."""
        survey, columns = self._survey, np.tile(np.arange(self.dimension), 2)
        points = survey[np.append(survey.argmin(axis=0), survey.argmax(axis=0))]
        entries = np.arange(len(points)), columns
        inside = points[entries]
        outside = far = inside + 10 * np.append(-self.spread, self.spread)

        def allowed(values: Array) -> Array:
            points[entries] = values
            return np.isfinite(self.log_prior(points))

        unbounded = allowed(far)
        for _ in range(0 if unbounded.all() else 45):
            middle = (inside + outside) / 2
            kept = allowed(middle)
            inside, outside = np.where(kept, middle, inside), np.where(kept, outside, middle)
        ends = np.where(unbounded, np.repeat([-np.inf, np.inf], self.dimension), inside)
        return ends[: self.dimension], ends[self.dimension :]

    @cached_property
    def embedding(self) -> Array:
        """The identity, and below it a row for the last entry of each simplex."""
        identity, rows = np.eye(self.dimension), []
        for index, transform in enumerate(self._transforms.values()):
            if isinstance(transform, SimplexTransform):
                own = identity[self._edges[index] : self._edges[index + 1]]
                rows.append(-own.reshape(-1, self.shapes[index][-1], self.dimension).sum(axis=1))
        return np.vstack([identity, *rows])

    def labels(self) -> list[str]:
        """Each column's variable, with its index."""
        return [
            rv.name + (str(list(index)) if index else "")
            for rv, shape in zip(self.variables, self.shapes, strict=True)
            for index in np.ndindex(shape)
        ]

    @cached_property
    def _survey(self) -> Array:
        points = self.draw(_SURVEY_DRAWS, np.random.default_rng(0))
        return points[np.isfinite(self.log_prior(points))]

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

    def _draw_unordered(
        self, n: int, rng: np.random.Generator, drawer: Drawer | None = None
    ) -> Array:
        values = (drawer or self._drawer)(n, rng)
        drawn = np.hstack([value.reshape(n, -1).astype(float) for value in values])
        drawn[:, self.is_integer] += rng.uniform(-0.5, 0.5, (n, self.is_integer.sum()))
        points = np.clip(drawn, *self._resolved)
        rows, columns = np.nonzero(np.abs(drawn) > np.abs(points))
        if len(rows):
            beyond = rng.exponential(size=len(rows)) / self._decay(points[rows], columns)
            points[rows, columns] += np.sign(points[rows, columns]) * beyond
        return points

    def _is_dirichlet(self, rv: TensorVariable) -> bool:
        simplex = isinstance(self._transforms[rv], SimplexTransform)
        return simplex and isinstance(rv.owner.op, DirichletRV)

    def _random_values(self) -> list[TensorVariable]:
        """The graphs of a joint draw of `self.values`."""
        values = {rv: _forward(rv, self._transforms[rv]) for rv in self.variables}
        shares = []
        for rv in filter(self._is_dirichlet, self.variables):
            logs = dirichlet_in_logs(rv)
            values[rv] = (logs - logs.mean(axis=-1, keepdims=True))[..., :-1]
            shares.append((rv, pt.special.softmax(logs, axis=-1)))
        if not shares:
            return lowered(list(values.values()))
        outputs = [*values.values(), *(variable for pair in shares for variable in pair)]
        graph = FunctionGraph(outputs=outputs, clone=True, copy_inputs=False)
        for index in range(len(values), len(outputs), 2):
            graph.replace(*graph.outputs[index : index + 2])
        return lowered(graph.outputs[: len(values)])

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


def _working_transform(model: pm.Model, rv: TensorVariable) -> Any:
    transform = model.rvs_to_transforms[rv]
    # By name, which the transforms of `pymc.dims` share with the plain ones.
    return None if getattr(transform, "name", None) in ("interval", "circular") else transform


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
    for rv, drawn in zip(model.free_RVs, lowered(model.free_RVs), strict=True):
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
        if isinstance(drawn.owner.op, FlatRV | HalfFlatRV):
            raise ValueError(
                f"{rv.name!r} has an improper prior, which cannot be drawn from and has no "
                "evidence. Give it a proper one, such as a wide pm.Uniform."
            )
