"""Weighted multivariate Student t laws."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import lgamma
from typing import Any, Self

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.inference.tuning import TUNING

#: Numbers in the temporary arrays of a density, which then stay in cache.
BLOCK_ELEMENTS = 2**16
#: Copying a matrix of up to so many entries for each draw is faster than a loop over components.
SMALL_MATRIX = 100


@dataclass(frozen=True)
class Ellipsoids:
    """Component k is `means[k] + factors[k] @ t`, with lower triangular factors."""

    weights: Array
    means: Array
    factors: Array
    inverses: Array
    freedom: Array

    @classmethod
    def of_roots(cls, weights: Array, means: Array, roots: Array) -> Self:
        """With the covariances `root @ root.T`, however thin those are."""
        dimension, scale = means.shape[1], np.linalg.norm(roots, axis=2, keepdims=True)
        factors = np.linalg.qr((roots / scale).mT).R.mT
        signs = np.where(np.einsum("kii->ki", factors) < 0, -1, 1)
        factors = factors * signs[:, None] + 1e-14 * np.eye(dimension)
        inverses = np.tril(np.linalg.inv(factors)) / scale.mT
        return cls(
            weights, means, scale * factors, inverses, np.full(len(means), freedom(dimension))
        )

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: Self) -> Self:
        names = [field.name for field in fields(self)]
        return type(self)(*(np.concatenate([getattr(self, n), getattr(other, n)]) for n in names))

    def scaled(self, weight: Array | float, width: float = 1.0) -> Self:
        factors, inverses = self.factors * width, self.inverses / width
        return replace(self, weights=self.weights * weight, factors=factors, inverses=inverses)

    def distances(self, points: Array) -> Array:
        """Squared Mahalanobis distances, a row for each component."""
        centre, maps = self.means[0], self._stacked_whitening
        distances, columns = np.empty((len(self), len(points))), np.ones((len(maps.T), len(points)))
        np.subtract(points.T, centre[:, None], out=columns[:-1])
        rows = max(256, BLOCK_ELEMENTS // max(self.means.size, 1))
        for start in range(0, len(points), rows):
            block = slice(start, start + rows)
            whitened = (maps @ columns[:, block]).reshape(*self.means.shape, -1)
            np.einsum("kdn,kdn->kn", whitened, whitened, out=distances[:, block])
        return distances

    def whitening(self, centre: Array | float) -> Array:
        """Each component's matrix, which acts on a point's offsets from `centre` and on a 1."""
        shifts = self.inverses @ (centre - self.means)[..., None]
        return np.concatenate([self.inverses, shifts], axis=2)

    @cached_property
    def _stacked_whitening(self) -> Array:
        return self.whitening(self.means[0]).reshape(self.means.size, -1)

    def log_densities(self, distances: Array) -> Array:
        """Each component's weighted density, given its `distances`."""
        degrees = self.freedom[:, None]
        logs = distances + degrees
        np.log(logs, out=logs)
        logs *= -(degrees + self.means.shape[1]) / 2
        logs += self._log_factors[:, None]
        return logs

    @cached_property
    def _log_factors(self) -> Array:
        dimension, degrees = self.means.shape[1], self.freedom
        logs = np.array([lgamma((v + dimension) / 2) - lgamma(v / 2) for v in degrees])
        logs += np.log(self.weights) + degrees / 2 * np.log(degrees) - dimension / 2 * np.log(np.pi)
        return logs + np.log(np.einsum("kii->ki", self.inverses)).sum(axis=1)

    def noise(self, chosen: Array, scale: Array, rng: np.random.Generator) -> Array:
        """A Gaussian draw in the shape of each `chosen` component, times `scale`."""
        noise = rng.standard_normal((len(chosen), self.means.shape[1])) * scale[:, None]
        if self.factors[0].size <= SMALL_MATRIX:
            return np.einsum("nij,nj->ni", self.factors.take(chosen, axis=0), noise)
        for component in np.unique(chosen):
            rows = chosen == component
            noise[rows] = noise[rows] @ self.factors[component].T
        return noise


def freedom(dimension: int) -> float:
    """Heavy tails waste more draws in more dimensions, so they lighten as those grow."""
    return max(TUNING.least_freedom, TUNING.freedom_per_dimension * dimension)
