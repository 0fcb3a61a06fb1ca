"""Changes of variables after which a few ellipsoids fit a population."""

from dataclasses import dataclass
from functools import partial
from statistics import NormalDist
from typing import Protocol, Self

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.inference.tuning import TUNING

#: The normal scores of a marginal's knots. They crowd where a flat-topped marginal ends.
SCORES = np.array([-2.6, -2.2, -1.8, -1.3, -0.7, 0.0, 0.7, 1.3, 1.8, 2.2, 2.6])
LEVELS = np.array([NormalDist().cdf(score) for score in SCORES])


class Transform(Protocol):
    def forward(self, points: Array) -> tuple[Array, Array | float]:
        """The new coordinates, and the log Jacobian."""

    def backward(self, points: Array) -> Array: ...


@dataclass(frozen=True)
class Chain:
    links: tuple[Transform, ...] = ()

    def forward(self, points: Array) -> tuple[Array, Array]:
        total = np.zeros(len(points))
        for link in self.links:
            points, log_jacobian = link.forward(points)
            total += log_jacobian
        return points, total

    def backward(self, points: Array) -> Array:
        for link in reversed(self.links):
            points = link.backward(points)
        return points

    def gain(self, points: Array, weights: Array) -> float:
        """The mean log density that one Gaussian gains by being fitted after the transform."""
        changed, log_jacobian = self.forward(points)
        return log_volume(points, weights) - log_volume(changed, weights) + weights @ log_jacobian


@dataclass(frozen=True)
class Logarithm:
    """Of the distance of some columns from their `origins`.

    From 0, it straightens a ridge of fixed products or ratios. From a bound, it lets proposals
    reach the bound however far the particles have drawn back from it.
    """

    columns: Array
    origins: Array
    signs: Array

    @classmethod
    def fit(
        cls, points: Array, weights: Array, bounds: tuple[Array, Array], thorough: bool
    ) -> Self | None:
        mean, scale, _ = moments(points, weights)
        nearer = np.where(mean - bounds[0] < bounds[1] - mean, *bounds)
        pressing = np.abs(mean - nearer) < TUNING.pressing_distance * scale
        found, best = None, TUNING.least_gain
        for origins, wanted in ((np.where(pressing, nearer, 0), pressing), (0 * mean, True))[
            : 1 + thorough
        ]:
            signs = np.sign(mean - origins)
            columns = np.flatnonzero(((points - origins) * signs > 0).all(axis=0) & wanted)
            if not len(columns):
                continue
            logs = np.log((points[:, columns] - origins[columns]) * signs[columns])
            _, scales, correlation = moments(np.hstack([points, logs]), weights)
            gain = partial(_gain_of_logs, scales, correlation, weights @ logs, columns)
            # A ridge needs several logarithms at once, so all are taken and the harmful dropped.
            taken = np.ones(len(columns), dtype=bool)
            for index in range(len(columns)):
                fewer = taken & (np.arange(len(columns)) != index)
                taken = fewer if gain(fewer) > gain(taken) else taken
            if gain(taken) > best:
                best, columns = gain(taken), columns[taken]
                found = cls(columns, origins[columns], signs[columns])
        return found

    def forward(self, points: Array) -> tuple[Array, Array]:
        changed = points.copy()
        changed[:, self.columns] = np.log(self.signs * (points[:, self.columns] - self.origins))
        return changed, -changed[:, self.columns].sum(axis=1)

    def backward(self, points: Array) -> Array:
        restored = points.copy()
        values = self.origins + self.signs * np.exp(points[:, self.columns])
        # A draw that rounds onto its origin has no density here, so it must not be made.
        restored[:, self.columns] = np.where(values == self.origins, np.nan, values)
        return restored


def _gain_of_logs(
    scales: Array, correlation: Array, mean_logs: Array, columns: Array, taken: Array
) -> float:
    """As `Chain.gain`, from the joint moments of all columns and the logarithms of `columns`."""
    dimension = len(scales) - len(columns)
    plain = np.arange(dimension)
    chosen = plain.copy()
    chosen[columns[taken]] = dimension + np.flatnonzero(taken)
    before, after = (_log_volume(scales[i], correlation[np.ix_(i, i)]) for i in (plain, chosen))
    return before - after - mean_logs[taken].sum()


@dataclass(frozen=True)
class Linear:
    """To the coordinates along the rows of `basis`."""

    centre: Array
    basis: Array
    inverse: Array

    @classmethod
    def principal_axes(cls, points: Array, weights: Array) -> Self:
        centre, scale, correlation = moments(points, weights)
        vectors = np.linalg.eigh(correlation)[1]
        return cls(centre, vectors.T / scale, scale[:, None] * vectors)

    @classmethod
    def across_facets(cls, points: Array, weights: Array, facets: Array) -> Self:
        """Along the residuals, and the columns, that confine the points most.

        Survivors fill a polytope. Across its facets it is nearly a box, which `Marginals` can fit.
        The rows are chosen by Gram-Schmidt with pivoting.
        """
        centre, scale, correlation = moments(points, weights)
        rows = np.vstack([facets * scale, np.diag(np.full(len(scale), TUNING.column_facet))])
        values, vectors = np.linalg.eigh(correlation)
        left, chosen = rows @ (vectors * np.sqrt(np.abs(values) + 1e-15)), []
        for _ in scale:
            chosen.append(np.square(left).sum(axis=1).argmax())
            direction = left[chosen[-1]] / np.linalg.norm(left[chosen[-1]])
            left -= np.outer(left @ direction, direction)
        return cls(centre, rows[chosen] / scale, scale[:, None] * np.linalg.inv(rows[chosen]))

    def forward(self, points: Array) -> tuple[Array, float]:
        return (points - self.centre) @ self.basis.T, np.linalg.slogdet(self.basis)[1]

    def backward(self, points: Array) -> Array:
        return points @ self.inverse.T + self.centre


@dataclass(frozen=True)
class Marginals:
    """Maps `columns` piecewise linearly, so that their quantiles `knots` land on normal scores.

    An ellipsoid wastes a sixth of a nat on every flat-topped marginal. Over tens of dimensions
    that would leave no weight at all.
    """

    columns: Array
    knots: Array

    @classmethod
    def fit(cls, points: Array, weights: Array) -> Self:
        """For the columns that gain more than the knots' own noise."""
        order = np.argsort(points, axis=0).T
        levels = np.cumsum(weights[order], axis=1) - weights[order] / 2
        ordered = np.take_along_axis(points.T, order, axis=1)
        knots = np.array([np.interp(LEVELS, *pair) for pair in zip(levels, ordered, strict=True)])
        # The end pieces rest on few points, and go on for ever. So neither may be the steepest.
        widths = np.diff(knots) / np.diff(SCORES)
        knots[:, 0] = knots[:, 1] - widths[:, :2].max(axis=1) * (SCORES[1] - SCORES[0])
        knots[:, -1] = knots[:, -2] + widths[:, -2:].max(axis=1) * (SCORES[-1] - SCORES[-2])
        columns = np.flatnonzero((np.diff(knots) > 0).all(axis=1))
        scores, slopes = _interpolate(points[:, columns], knots[columns], SCORES)
        before, after = (moments(x, weights)[1] for x in (points[:, columns], scores))
        gains = np.log(before / after) + weights @ np.log(slopes)
        columns = columns[gains > len(SCORES) * (weights @ weights)]
        return cls(columns, knots[columns])

    def forward(self, points: Array) -> tuple[Array, Array]:
        changed = points.copy()
        changed[:, self.columns], slopes = _interpolate(points[:, self.columns], self.knots, SCORES)
        return changed, np.log(slopes).sum(axis=1)

    def backward(self, points: Array) -> Array:
        restored = points.copy()
        restored[:, self.columns] = _interpolate(points[:, self.columns], SCORES, self.knots)[0]
        return restored


def moments(points: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The mean, the standard deviations and the correlations, even of a collapsed population."""
    mean = weights @ points
    scale = np.maximum(np.sqrt(weights @ (points - mean) ** 2), 1e-15 * np.abs(mean) + 1e-150)
    scaled = (points - mean) / scale
    return mean, scale, (scaled.T * weights) @ scaled


def log_volume(points: Array, weights: Array) -> float:
    return _log_volume(*moments(points, weights)[1:])


def _log_volume(scale: Array, correlation: Array) -> float:
    ridge = 1e-13 * np.eye(len(scale))
    return float(np.log(scale).sum() + np.linalg.slogdet(correlation + ridge)[1] / 2)


def _interpolate(values: Array, knots: Array, heights: Array) -> tuple[Array, Array]:
    """Heights and slopes along each column's broken line, whose end pieces go on for ever."""
    knots, heights = np.broadcast_arrays(knots, heights)
    slopes = np.diff(heights) / np.diff(knots)
    pieces = np.zeros(values.shape, dtype=np.int8)
    for inner in knots.T[1:-1]:
        pieces += values > inner
    places = pieces + slopes.shape[1] * np.arange(len(knots))
    slope = slopes.take(places)
    return heights[:, :-1].take(places) + slope * (values - knots[:, :-1].take(places)), slope
