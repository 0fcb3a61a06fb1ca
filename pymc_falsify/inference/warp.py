"""A change of variables that makes each marginal nearly Gaussian.

An ellipsoid wastes a sixth of a nat on every flat-topped marginal, such as a uniform prior that
the data say little about. Over tens of dimensions that would leave no weight at all.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from pymc_falsify.graph.contracts import Array

#: Below this many dimensions the loss is small, and several components fit better.
MIN_DIMENSIONS = 7
_SCORES = np.array([-2.3, -1.8, -1.3, -0.7, 0.0, 0.7, 1.3, 1.8, 2.3])
_LEVELS = np.array([NormalDist().cdf(score) for score in _SCORES])


@dataclass
class Warp:
    """Maps `column` piecewise linearly, so that its quantiles `knots` land on normal scores."""

    column: int
    knots: Array

    def forward(self, values: Array) -> tuple[Array, Array]:
        """The scores, and the log of the map's slope."""
        scores, slopes = _interpolate(values, self.knots, _SCORES)
        return scores, np.log(slopes)

    def backward(self, scores: Array) -> Array:
        return _interpolate(scores, _SCORES, self.knots)[0]


def fit_warps(points: Array, weights: Array) -> list[Warp]:
    """Warps for the marginals that gain from one, unless they spoil the correlations."""
    size = 1 / (weights @ weights)
    if points.shape[1] < MIN_DIMENSIONS or size < 200:
        return []
    warps = []
    for column, values in enumerate(points.T):
        order = np.argsort(values)
        knots = np.interp(_LEVELS, np.cumsum(weights[order]), values[order])
        if (np.diff(knots) > 0).all():
            candidate = [Warp(0, knots)]
            if _gain(values[:, None], weights, candidate) > 0.01 + len(knots) / size:
                warps.append(Warp(column, knots))
    return warps if warps and _gain(points, weights, warps) > 0.2 else []


def warp(points: Array, warps: list[Warp]) -> tuple[Array, Array]:
    """The warped points, and the log Jacobian at each."""
    warped, log_jacobian = points.copy(), np.zeros(len(points))
    for each in warps:
        warped[:, each.column], log_slope = each.forward(points[:, each.column])
        log_jacobian += log_slope
    return warped, log_jacobian


def unwarp(warped: Array, warps: list[Warp]) -> Array:
    points = warped.copy()
    for each in warps:
        points[:, each.column] = each.backward(warped[:, each.column])
    return points


def _gain(points: Array, weights: Array, warps: list[Warp]) -> float:
    """The mean log density that one Gaussian gains by being fitted after `warps`."""
    warped, log_jacobian = warp(points, warps)
    before, after = (
        np.linalg.slogdet(np.atleast_2d(np.cov(x.T, aweights=weights)))[1] for x in (points, warped)
    )
    return float((before - after) / 2 + weights @ log_jacobian)


def _interpolate(values: Array, knots: Array, heights: Array) -> tuple[Array, Array]:
    """Heights and slopes along the broken line, whose end pieces go on for ever."""
    piece = np.searchsorted(knots[1:-1], values)
    slopes = (np.diff(heights) / np.diff(knots))[piece]
    return heights[piece] + slopes * (values - knots[piece]), slopes
