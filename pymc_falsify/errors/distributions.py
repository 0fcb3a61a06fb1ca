"""Any continuous PyMC distribution as an error law.

PyMC supplies the log density and the log CDF. Quantiles and the mode are found numerically, so a
law needs nothing else and may be biased or skewed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.errors.laws import ErrorLaw, Graph
from pymc_falsify.graph.batching import BatchFunction, evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import is_data, known_shape
from pymc_falsify.graph.memo import Memo, digest
from pymc_falsify.graph.ops import Computed

#: Beyond this two-sided tail probability, PyMC's 1 − CDF is rounding noise.
LAST_LEVEL = 1e-13
#: The slope that stands in for a log density of -inf, per width outside the support.
WALL = 1e15
#: The shortfall at which that wall starts.
WALL_FOOT = 100
ONE_SIGMA_LEVEL = 0.3173105078629141
_SYMMETRY_LEVELS = np.concatenate([np.linspace(0.05, 0.95, 19), np.geomspace(1e-2, 1e-12, 21)])


def is_constant(variable: Variable) -> bool:
    """Whether a graph has a value that `pm.set_data` cannot change."""
    return all(hasattr(leaf, "data") for leaf in graph_inputs([variable]))


def narrowed(parameter: Graph, core_ndim: int = 0) -> Graph:
    """Without the leading axes of length 1 that a random variable adds to its parameters."""
    while parameter.ndim > core_ndim and parameter.type.shape[0] == 1:
        parameter = parameter.squeeze(0)
    return parameter.astype("float64")


def _is_unnamed_distribution(variable: Variable) -> bool:
    op = variable.owner.op if variable.owner else None
    is_random = isinstance(op, RandomVariable | SymbolicRandomVariable)
    return is_random and isinstance(variable, TensorVariable) and variable.name is None


def holds_own_randomness(variable: Variable) -> bool:
    """Whether a graph is a distribution, as opposed to a function of a model's variables."""
    named = [v for v in ancestors([variable]) if v.name is not None]
    return any(map(_is_unnamed_distribution, ancestors([variable], blockers=named)))


def random_parts(variable: Variable) -> list[Graph]:
    """The outermost random variables in an expression of unnamed distributions."""
    if _is_unnamed_distribution(variable):
        return [variable]
    parents = filter(holds_own_randomness, variable.owner.inputs)
    return [part for parent in parents for part in random_parts(parent)]


def _parameters(variable: Variable) -> list[Graph]:
    """The largest parts of a distribution's graph that hold `pm.Data` or model variables."""
    if holds_own_randomness(variable):
        found = (p for parent in variable.owner.inputs for p in _parameters(parent))
        return list(dict.fromkeys(found))
    return [variable] if isinstance(variable, TensorVariable) and not is_constant(variable) else []


class Distribution(ErrorLaw):
    """A PyMC distribution, kept as a template over placeholders for its `inputs`."""

    smallest_level = 10 * LAST_LEVEL

    def __init__(self, distribution: Graph) -> None:
        joint = getattr(distribution.owner.op, "ndim_supp", 0)
        if joint or not distribution.dtype.startswith("float"):
            raise TypeError(
                "errors must be a continuous distribution of one value, MvNormal or MvStudentT "
                "(for a series, see pf.autoregressive), "
                f"and {distribution.owner.op} is {'multivariate' if joint else 'discrete'}."
            )
        self.inputs = tuple(_parameters(distribution))
        self._slots = [parameter.type() for parameter in self.inputs]
        slots = dict(zip(self.inputs, self._slots, strict=True))
        self._template = graph_replace(distribution, slots) if slots else distribution
        self._ndim, self.is_scalar = distribution.ndim, distribution.ndim == 0
        self.one_family = all(length == 1 for length in distribution.type.shape)
        self._memo = Memo(64)

    def _apply(self, function: Callable[..., Graph], error: Graph) -> Graph:
        value = error.type()
        replacements = {value: error, **dict(zip(self._slots, self.inputs, strict=True))}
        try:
            template = function(self._template, value, warn_rvs=False)
        except NotImplementedError as reason:
            raise TypeError(
                f"PyMC has no {function.__name__} for these errors ({reason}) "
                "Falsifiers need a log CDF; pf.Likelihood needs only a log density."
            ) from None
        return graph_replace(template, replacements, strict=False)

    def _distribution(self) -> Graph:
        slots = dict(zip(self._slots, self.inputs, strict=True))
        return graph_replace(self._template, slots) if slots else self._template

    def shape(self) -> tuple[int | None, ...]:
        return known_shape(self._distribution())

    def check(self, as_source: bool = False) -> None:
        if is_data(*self.inputs):
            try:
                [density] = evaluate(self.log_density(support_point(self._distribution())))
            except (NotImplementedError, ValueError):
                return  # no support point to test; finding quantiles checks the law as well
            if not np.isfinite(density).all():
                self._landmarks(*evaluate(*self.inputs))

    def require_cdf(self) -> None:
        self._apply(pm.logcdf, self._template.type())
        if not is_data(*self.inputs):
            raise TypeError(
                "Only the location and scale of these errors may vary between models, and only "
                "in common families such as Normal, Uniform, StudentT and Laplace. Write another "
                "as shift + scale * dist, giving dist the shape of the measurements."
            )

    def centre(self) -> Graph:
        return self._marks()[0]

    def standardised(self, error: Graph) -> Graph:
        centre, width, _, _ = self._marks()
        return (error - centre) * (1 / width)

    def reach(self, level: Graph) -> Graph:
        lower, upper = self.interval(level)
        return pt.maximum(-self.standardised(lower), self.standardised(upper))

    def extremeness(self, error: Graph) -> Graph:
        inside, overshoot = self._clipped(error)
        tail = pt.minimum(self._apply(pm.logcdf, inside), self._apply(pm.logccdf, inside))
        return overshoot - np.log(2) - tail

    def surprise(self, extremeness: Graph) -> Graph:
        return extremeness

    def extremes(self, errors: Graph) -> Graph | None:
        return pt.stack([errors.min(), errors.max()]) if self.is_scalar else None

    def log_density(self, error: Graph) -> Graph:
        return self._apply(pm.logp, error)

    def shortfall(self, error: Graph) -> Graph:
        peak = Computed(self._peak, [self._template.type.shape])(*self.inputs)
        exact, (_, width, first, last) = peak - self.log_density(error), self._marks()
        walled = Computed(_walled_sparingly, [exact.type.shape], partial(_walled, pt))
        return walled(*(pt.atleast_Nd(a, n=exact.ndim) for a in (exact, error, width, first, last)))

    def interval(self, level: Graph) -> tuple[Graph, Graph]:
        shape = (level + self._template).type.shape
        lower, upper = Computed(self._interval, [shape, shape])(level, *self.inputs)
        return lower, upper

    def draw(self, shape: Graph) -> Graph:
        distribution = self._distribution()
        resized = {part: change_dist_size(part, shape) for part in random_parts(distribution)}
        return vectorize_graph(distribution, resized)

    def _marks(self) -> list[Graph]:
        return Computed(self._landmarks, [self._template.type.shape] * 4)(*self.inputs)

    def _clipped(self, error: Graph) -> tuple[Graph, Graph]:
        """The error held to where the tails are resolved, and the rest of it in widths."""
        _, width, first, last = self._marks()
        inside = pt.minimum(pt.maximum(error, first), last)
        return inside, pt.abs(error - inside) * (1 / width)

    # What follows is NumPy, on the values of the inputs.

    def surprises(self, values: tuple[Array, ...]) -> Callable[[Array], Array]:
        """`extremeness` under a scalar law, of errors in any shape."""

        def build() -> BatchFunction:
            law, error = self.bind([pt.constant(value) for value in values]), pt.dscalar()
            return BatchFunction([error], [law.extremeness(error)])

        function = self._memo.get(("surprises", digest(*values)), build)
        return lambda errors: function(errors.ravel())[0].reshape(errors.shape)

    def centre_of_symmetry(self, values: tuple[Array, ...]) -> float | None:
        """Of a scalar law, or None if it is skewed."""
        lower, upper = self._interval(_SYMMETRY_LEVELS, *values)
        middles, widths = (lower + upper) / 2, upper - lower
        # Far out, the upper quantiles are only as good as 1 − CDF.
        room = widths * (1e-12 + 1e-14 / _SYMMETRY_LEVELS)
        return float(middles[0]) if (np.abs(middles - middles[0]) <= room).all() else None

    def _function(self, values: tuple[Array, ...], *functions: Any) -> Callable[..., list[Array]]:
        """PyMC's `functions` of an array of errors, with any leading axes."""

        def build() -> tuple[BatchFunction, Any]:
            law = self.bind([pt.constant(value) for value in values])
            shape = law.shape()
            error = pt.tensor(dtype="float64", shape=shape)
            return BatchFunction([error], [law._apply(f, error) for f in functions]), shape

        function, shape = self._memo.get((functions, digest(*values)), build)

        def call(errors: Array) -> list[Array]:
            full = np.broadcast_shapes(np.shape(errors), shape)
            # Axes along which the law is constant count as more models.
            padded = (1,) * (len(full) - len(shape)) + shape
            order = np.argsort(np.array(padded, dtype=int) != 1, kind="stable")
            moved = np.broadcast_to(errors, full).transpose(order)
            results = function(moved.reshape(-1, *shape))
            return [result.reshape(moved.shape).transpose(np.argsort(order)) for result in results]

        return call

    def _interval(self, level: Array, *values: Array) -> tuple[Array, Array]:
        def solve() -> tuple[Array, Array]:
            log_cdf, log_ccdf = (self._function(values, f) for f in (pm.logcdf, pm.logccdf))
            target = np.log(level / 2)
            lower = _first_float(lambda x: log_cdf(x)[0] - target)
            return lower, -_first_float(lambda x: log_ccdf(0.0 - x)[0] - target)

        distinct, which = np.unique(level, return_inverse=True)
        if level.ndim > self._ndim and 2 * distinct.size <= level.size:
            # Many models' ranks share a few levels.
            lower, upper = self._interval(distinct.reshape(-1, *[1] * self._ndim), *values)
            law = np.arange(lower[0].size).reshape(lower.shape[1:])
            return lower.take(which * law.size + law), upper.take(which * law.size + law)
        if level.size > 2**16:
            return solve()
        return self._memo.get(("interval", digest(level, *values)), solve)

    def _landmarks(self, *values: Array) -> tuple[Array, Array, Array, Array]:
        """The median, a width, and the first and last errors at which the tails are resolved."""
        levels = np.reshape([1, ONE_SIGMA_LEVEL, LAST_LEVEL], (3,) + (1,) * self._ndim)
        with np.errstate(all="ignore"):
            lower, upper = self._interval(levels, *values)
            width = (upper[1] - lower[1]) / 2
        if not np.all(np.isfinite(width) & (width > 0) & (np.abs(lower[0]) < 1e300)):
            raise ValueError(
                "The parameters of errors are not valid. A scale must be positive and finite, "
                "and a lower bound must be below the upper one."
            )
        return lower[0], width, lower[2], upper[2]

    def _peak(self, *values: Array) -> tuple[Array]:
        """The largest log density, by zooming in from a grid of quantiles."""

        def search() -> tuple[Array]:
            log_density = self._function(values, pm.logp)
            axes = (-1,) + (1,) * self._ndim
            levels = np.array([LAST_LEVEL, 1e-3, *np.linspace(0, 1, 9)[1:]])
            lower, upper = self._interval(levels.reshape(axes), *values)
            grid = np.concatenate([lower, upper[-2::-1]])
            peak = np.full(grid.shape[1:], -np.inf)
            for _ in range(22):
                heights = np.nan_to_num(log_density(grid)[0], nan=-np.inf, posinf=-np.inf)
                peak = np.maximum(peak, heights.max(axis=0))
                around = heights.argmax(axis=0) + np.reshape([-1, 1], axes)
                left, right = np.take_along_axis(grid, around.clip(0, len(grid) - 1), 0)
                grid = np.linspace(left, right, 9)
            return (peak,)

        return self._memo.get(("peak", digest(*values)), search)


def _walled(backend: Any, exact: Any, error: Any, width: Any, first: Any, last: Any) -> Any:
    """The shortfall, held to a steep wall beyond the `first` and `last` error."""
    overshoot = abs(error - backend.minimum(backend.maximum(error, first), last)) * (1 / width)
    wall = overshoot * WALL + WALL_FOOT
    return backend.where((overshoot <= 0) | (exact < wall), exact, wall)


def _walled_sparingly(exact: Array, error: Array, *rest: Array) -> tuple[Array]:
    """Most shortfalls are below the wall's foot, and need no second look."""
    if exact.max(initial=0) < WALL_FOOT and not np.isnan(error.max(initial=0)):
        return (exact,)
    return (_walled(np, exact, error, *rest),)


def _first_float(rising: Callable[[Array], Array]) -> Array:
    """The smallest x at which `rising(x) >= 0`, by bisection on the bits of a float.

    That takes 64 steps whatever the units, and needs no bracket.
    """

    def as_float(index: Array) -> Array:
        return np.copysign(np.abs(index).view(float), index)

    high = np.array(np.finfo(float).max).view(np.int64)
    low = -high
    for _ in range(64):
        middle = np.asarray((low >> 1) + (high >> 1) + (low & high & 1))
        x = as_float(middle)
        value = rising(x)
        # A CDF that overflows to NaN does so far out, on the side of x's sign.
        passed = np.where(np.isnan(value), x > 0, value >= 0)
        low, high = np.where(passed, low, middle), np.where(passed, middle, high)
    return as_float(high)
