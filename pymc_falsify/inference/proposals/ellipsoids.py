"""Weighted multivariate Student t laws."""

from dataclasses import dataclass, fields, replace
from math import lgamma
from typing import Any, Self

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.inference.tuning import TUNING

#: Numbers in the temporary arrays of a density, which then stay in cache.
BLOCK_ELEMENTS = 2**16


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
        distances, columns = np.empty((len(self), len(points))), np.ascontiguousarray(points.T)
        rows = max(256, BLOCK_ELEMENTS // max(self.means.size, 1))
        for start in range(0, len(points), rows):
            whitened = self.inverses @ (columns[:, start : start + rows] - self.means[..., None])
            distances[:, start : start + rows] = np.einsum("kdn,kdn->kn", whitened, whitened)
        return distances

    def log_densities(self, distances: Array) -> Array:
        """Each component's weighted density, given its `distances`."""
        dimension, degrees = self.means.shape[1], self.freedom
        peaks = np.array([lgamma((v + dimension) / 2) - lgamma(v / 2) for v in degrees])
        peaks += np.log(self.weights) - dimension / 2 * np.log(np.pi * degrees)
        peaks += np.log(np.einsum("kii->ki", self.inverses)).sum(axis=1)
        tails = (degrees[:, None] + dimension) / 2 * np.log(1 + distances / degrees[:, None])
        return peaks[:, None] - tails

    def noise(self, chosen: Array, scale: Array, rng: np.random.Generator) -> Array:
        """A Gaussian draw in the shape of each `chosen` component, times `scale`."""
        noise = rng.standard_normal((len(chosen), self.means.shape[1])) * scale[:, None]
        for component in np.unique(chosen):
            rows = chosen == component
            noise[rows] = noise[rows] @ self.factors[component].T
        return noise


def freedom(dimension: int) -> float:
    """Heavy tails waste more draws in more dimensions, so they lighten as those grow."""
    return max(TUNING.least_freedom, TUNING.freedom_per_dimension * dimension)
