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

_POINTS_PER_TERM = 5
_MAX_TERMS = 250
_MAX_SHEARS = 3
#: The thinning, in nats, that a shear must bring to points it was not fitted to.
_LEAST_GAIN = 0.2


@dataclass
class Shear:
    """Subtracts from `column` a polynomial in the standardised `inputs` columns."""

    column: int
    inputs: Array
    centre: Array
    scale: Array
    degree: int
    coefficients: Array

    def offset(self, points: Array) -> Array:
        standard = (points[:, self.inputs] - self.centre) / self.scale
        # Far outside the fitted range, a polynomial would only overflow.
        return self.coefficients @ _monomials(np.clip(standard, -10, 10), self.degree)

    @classmethod
    def fit(cls, points: Array, weights: Array, columns: Array) -> Self | None:
        """The shear among `columns` that thins the points most, if any is worth having."""
        room = min(1 / (weights @ weights) / _POINTS_PER_TERM, _MAX_TERMS)
        degree = next((k for k in (4, 3, 2) if comb(len(columns) - 1 + k, k) <= room), 0)
        centre = weights @ points[:, columns]
        scale = np.sqrt(weights @ (points[:, columns] - centre) ** 2)
        if len(columns) < 2 or not degree or not scale.all():
            return None
        standard = (points[:, columns] - centre) / scale
        terms, powers = (
            _monomials(np.clip(standard, -10, 10), degree),
            _powers(len(columns), degree),
        )
        gram = (terms * weights) @ terms.T + 1e-11 * np.eye(len(terms))
        is_linear = (powers > 0).sum(axis=1) <= 1

        def regress(index: int, linear: bool) -> tuple[Array, Array, float]:
            used = np.flatnonzero((powers != index + 1).all(axis=1) & (is_linear | (not linear)))
            # Term `index + 1` is the column itself.
            coefficients = np.linalg.solve(gram[np.ix_(used, used)], gram[used, index + 1])
            left = gram[index + 1, index + 1] - coefficients @ gram[used, index + 1]
            return used, coefficients, max(left, 1e-11)

        ratios = [regress(i, False)[2] / regress(i, True)[2] for i in range(len(columns))]
        best = int(np.argmin(ratios))
        widths = []
        for linear in (True, False):
            used, coefficients, _ = regress(best, linear)
            basis = terms[used]
            leverage = weights * (np.linalg.solve(gram[np.ix_(used, used)], basis) * basis).sum(0)
            left_out = (standard[:, best] - coefficients @ basis) / np.maximum(1 - leverage, 1e-6)
            widths.append(weights @ np.log(np.abs(left_out) + 1e-14))
        if widths[0] - widths[1] < _LEAST_GAIN:
            return None
        rest = np.arange(len(columns)) != best
        return cls(
            int(columns[best]),
            columns[rest],
            centre[rest],
            scale[rest],
            degree,
            coefficients * scale[best],
        )


def fit_shears(points: Array, weights: Array) -> list[Shear]:
    """Each takes as inputs only columns that no earlier one changed."""
    shears: list[Shear] = []
    columns = np.arange(points.shape[1])
    while len(shears) < _MAX_SHEARS and (shear := Shear.fit(points, weights, columns)):
        shears.append(shear)
        columns = shear.inputs
    return shears


def flatten(points: Array, shears: list[Shear]) -> Array:
    flat = points.copy()
    for shear in shears:
        flat[:, shear.column] -= shear.offset(points)
    return flat


def unflatten(flat: Array, shears: list[Shear]) -> Array:
    points = flat.copy()
    for shear in reversed(shears):
        points[:, shear.column] += shear.offset(points)
    return points


@cache
def _powers(n_columns: int, degree: int) -> Array:
    """Each monomial as the factors it multiplies: 0 stands for 1, and i for column i - 1."""
    return np.array(list(combinations_with_replacement(range(n_columns + 1), degree)))


def _monomials(standard: Array, degree: int) -> Array:
    factors = np.vstack([np.ones(len(standard)), standard.T])
    first, *others = _powers(standard.shape[1], degree).T
    terms = factors[first]
    for other in others:
        terms *= factors[other]
    return terms
