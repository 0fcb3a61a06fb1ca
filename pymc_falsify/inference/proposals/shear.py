"""A change of variables that flattens a thin, curved sheet.

Nonlinear fits tie one parameter tightly to a curved function of the others. Subtracting that
function keeps every volume, and leaves a shape that a few ellipsoids can cover.
"""

from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from math import comb
from typing import Self

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.inference.proposals.transforms import moments
from pymc_falsify.inference.tuning import TUNING


@dataclass(frozen=True)
class Shear:
    """Subtracts from `column` a polynomial in the `curved` columns, and a plane in the `straight`.

    Both take standardised values. With `knots`, each curved column also gets a spline.
    """

    column: int
    curved: Array
    straight: Array
    centre: Array
    scale: Array
    degree: int
    knots: Array
    coefficients: Array

    def forward(self, points: Array) -> tuple[Array, float]:
        return self._shifted(points, -1), 0.0

    def backward(self, points: Array) -> Array:
        return self._shifted(points, 1)

    def _shifted(self, points: Array, sign: int) -> Array:
        standard, shifted = (points - self.centre) / self.scale, points.copy()
        terms = _terms(standard, self.curved, self.straight, self.degree, self.knots)
        shifted[:, self.column] += sign * self.coefficients @ terms
        return shifted

    @classmethod
    def fit(
        cls, points: Array, weights: Array, curved: Array, straight: Array
    ) -> tuple[Self | None, float]:
        """The best shear of one `curved` column on the others, and the nats by which it thins
        points that it was not fitted to."""
        room = min(1 / (weights @ weights) / TUNING.points_per_term, TUNING.max_terms)
        n_knots = TUNING.spline_knots * (len(curved) <= TUNING.max_spline_columns)
        room -= len(straight) + n_knots * (len(curved) - 1)
        degrees = range(TUNING.max_degree, 1, -1)
        if not (degree := next((k for k in degrees if comb(len(curved) - 1 + k, k) <= room), 0)):
            return None, 0.0
        centre, scale, _ = moments(points, weights)
        standard = (points - centre) / scale
        knots = np.zeros((len(curved), 0))
        if n_knots:
            low, high = np.quantile(standard[:, curved], [0.002, 0.998], axis=0)
            knots = np.linspace(low, high + 1e-9, n_knots).T
        terms = _terms(standard, curved, straight, degree, knots)
        # Each term's factors, where a spline counts as a power of its column.
        splined = np.repeat(1 + np.arange(len(curved)), max(n_knots - 2, 0))
        others = np.append(splined, np.zeros(len(straight), dtype=int))
        powers = np.vstack([_powers(len(curved), degree), np.tile(others, (degree, 1)).T])
        terms *= (roots := np.sqrt(weights))
        gram = terms @ terms.T
        gram += 1e-12 * np.diag(np.diag(gram)) + 1e-14 * np.eye(len(gram))
        is_linear = (powers > 0).sum(axis=1) <= 1
        # Row i has the terms without column i, whose own term is i + 1.
        own = 1 + np.arange(len(curved))
        without = (powers != own[:, None, None]).all(axis=2)

        def regress(usable: Array) -> tuple[Array, Array, Array]:
            used = usable.nonzero()[1].reshape(len(own), -1)
            sums = gram[used, own[:, None]]
            solved = np.linalg.solve(gram[used[..., None], used[:, None]], sums[..., None])[..., 0]
            return used, solved, np.maximum(gram[own, own] - (solved * sums).sum(axis=1), 1e-11)

        plane, surface = regress(without & is_linear), regress(without)
        best = int(np.argmin(surface[2] / plane[2] ** TUNING.linear_power))
        widths = []
        for used, solved, _ in (plane, surface):
            basis, coefficients = terms[used[best]], solved[best]
            inverse = np.linalg.inv(gram[np.ix_(used[best], used[best])])
            leverage = np.einsum("tn,tn->n", inverse @ basis, basis)
            errors = standard[:, curved[best]] - coefficients @ basis / roots
            widths.append(weights @ np.log(np.abs(errors) / np.maximum(1 - leverage, 1e-6) + 1e-14))
        column, inputs = int(curved[best]), np.delete(curved, best)
        curve = degree, np.delete(knots, best, axis=0), coefficients * scale[column]
        shear = cls(column, inputs, straight, centre, scale, *curve)
        return shear, widths[0] - widths[1]


def fit_shears(points: Array, weights: Array, thorough: bool) -> list[Shear]:
    """Each takes as inputs only columns that no earlier one changed.

    A polynomial in all columns is tried while they are few. Among many, or to be `thorough`, so is
    one with splines, in the columns whose products best predict another.
    """
    shears, columns = [], np.arange(points.shape[1])
    few = len(columns) <= TUNING.max_dense_columns
    blocks = _curved_blocks(points, weights) if thorough or not few else []
    while len(columns) > 1:
        blocks = [block for block in blocks if np.isin(block, columns).all()]
        tried = [columns] * few + blocks[:1]
        fits = [Shear.fit(points, weights, each, np.setdiff1d(columns, each)) for each in tried]
        shear, gain = max(fits, key=lambda fit: fit[1], default=(None, 0.0))
        if shear is not None and gain >= TUNING.least_gain:
            shears.append(shear)
            columns = columns[columns != shear.column]
        elif blocks:
            few, blocks = False, blocks[1:]
        else:
            break
    return shears


def _curved_blocks(points: Array, weights: Array) -> list[Array]:
    """For each column whose linear residual follows products of others: it and those others."""
    mean, scale, correlation = moments(points, weights)
    dimension, standard = len(mean), (points - mean) / scale
    residuals = standard @ np.linalg.inv(correlation + 1e-12 * np.eye(dimension))
    residuals /= np.sqrt(weights @ residuals**2) + 1e-300
    pairs = (
        np.triu_indices(dimension)
        if dimension <= TUNING.max_paired_columns
        else np.diag_indices(dimension)
    )
    products = standard.T[pairs[0]] * standard.T[pairs[1]]
    cubes = standard.T**2 * standard.T
    products = np.vstack([products, cubes - (cubes * standard.T @ weights)[:, None] * standard.T])
    pairs = np.append(pairs[0], range(dimension)), np.append(pairs[1], range(dimension))
    spread = np.sqrt(products**2 @ weights - (products @ weights) ** 2 + 1e-12)
    shares = np.square(products @ (weights[:, None] * residuals) / spread[:, None]).T
    own = np.arange(dimension)[:, None]
    shares[(pairs[0] == own) | (pairs[1] == own)] = 0
    blocks = []
    for column in np.argsort(-shares.max(axis=1)):
        top = np.argsort(-shares[column])[: TUNING.products_per_block]
        top = top[shares[column, top] > max(TUNING.least_curved_share, shares[column].max() / 4)]
        if len(top):
            blocks.append(np.unique([column, *pairs[0][top], *pairs[1][top]]))
    return blocks


@cache
def _powers(n_columns: int, degree: int) -> Array:
    """Each monomial as the factors it multiplies: 0 stands for 1, and i for column i - 1."""
    return np.array(list(combinations_with_replacement(range(n_columns + 1), degree)))


def _terms(standard: Array, curved: Array, straight: Array, degree: int, knots: Array) -> Array:
    """A row for each of the `_powers`, which are in order of degree, then splines and planes."""
    # Far outside the fitted range, a polynomial would only overflow.
    factors, n = np.clip(standard.T[curved], -10, 10), len(curved)
    terms = np.empty((comb(n + degree, degree), len(standard)))
    terms[0], end = 1, 1
    for lower in range(degree):
        last = end
        for index, factor in enumerate(factors):
            # The monomials of the degree below that have no earlier factor come last in it.
            count = comb(n - index - 1 + lower, lower)
            np.multiply(factor, terms[last - count : last], out=terms[end : end + count])
            end += count
    if not knots.size and not len(straight):
        return terms
    splines = [_natural_spline(*pair) for pair in zip(factors, knots, strict=True) if knots.size]
    return np.vstack([terms, *splines, standard.T[straight]])


def _natural_spline(values: Array, knots: Array) -> Array:
    """The basis of Hastie, Tibshirani and Friedman, "The elements of statistical learning", 5.5."""
    beyond = np.maximum(values - knots[:, None], 0)
    cubes = beyond * beyond * beyond
    pieces = (cubes[:-1] - cubes[-1]) / (knots[-1] - knots[:-1, None])
    return pieces[:-1] - pieces[-1]
