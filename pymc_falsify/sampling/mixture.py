"""A mixture of Student t laws fitted to particles: the proposal for moves and for reweighting."""

from dataclasses import dataclass
from math import lgamma
from typing import Self

import numpy as np

from pymc_falsify.contracts import Array
from pymc_falsify.sampling.weights import first_appearances, log_sum, resample

MAX_COMPONENTS = 12
#: The last component covers the whole population with very heavy tails.
BROAD_FREEDOM = 3.0
_BLOCK_ELEMENTS = 2**16


@dataclass
class Mixture:
    """Component k is `means[k] + factors[k] @ t`, with `inverses[k]` undoing the factor."""

    weights: Array
    means: Array
    factors: Array
    inverses: Array
    freedom: Array

    @classmethod
    def fit(
        cls,
        points: Array,
        weights: Array,
        rng: np.random.Generator,
        *,
        broad_share: float,
        iterations: int,
        max_points: int,
    ) -> Self:
        """Fit by expectation-maximisation. The result does not depend on the points' units."""
        first, place = first_appearances(points)
        points, weights = points[first], np.bincount(place, weights) / weights.sum()
        if len(points) > max_points:
            with np.errstate(divide="ignore"):
                chosen, counts = np.unique(
                    resample(np.log(weights), max_points, rng), return_counts=True
                )
            points, weights = points[chosen], counts / max_points
        dimension = points.shape[1]
        centre = weights @ points
        factor, inverse = _whitening(points - centre, weights, centre)
        whitened = inverse @ (points - centre).T

        per_component = 20 + 1.25 * dimension * (dimension + 3)
        count = int(np.clip(1 / (weights @ weights) / per_component, 1, MAX_COMPONENTS))
        freedom = max(5.0, dimension)
        shares, means, factors, inverses = _maximise(
            whitened, weights, _seed_clusters(whitened, weights, count, rng), freedom, iterations
        )
        # A small mode gets more than its share, so that its weight is measured well.
        shares = shares**0.8
        return cls(
            np.append((1 - broad_share) * shares / shares.sum(), broad_share),
            np.vstack([centre + means @ factor.T, centre]),
            np.concatenate([factor @ factors, factor[None]]),
            np.concatenate([inverses @ inverse, inverse[None]]),
            np.append(np.full(len(shares), freedom), BROAD_FREEDOM),
        )

    def log_density(self, points: Array) -> Array:
        return log_sum(self._log_components(self._distances(points)))

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        chosen = rng.choice(len(self.weights), n, p=self.weights)
        scale = np.sqrt(self.freedom[chosen] / rng.chisquare(self.freedom[chosen]))
        return self.means[chosen] + self._noise(chosen, scale, rng)

    def perturb(self, points: Array, steps: Array, rng: np.random.Generator) -> Array:
        """Move each point within a component it belongs to, reversibly under the mixture.

        This is the preconditioned Crank-Nicolson step for a t law: `steps` near 0 stay close, and
        1 forgets the direction. It follows a curved sheet, whose pieces the components are.
        """
        distances = self._distances(points)
        log_components = self._log_components(distances)
        edges = np.exp(log_components - log_components.max(axis=0)).cumsum(axis=0)
        chosen = (edges < rng.random(len(points)) * edges[-1]).sum(axis=0)
        freedom, distance = self.freedom[chosen], distances[chosen, np.arange(len(points))]
        scale = np.sqrt((freedom + distance) / rng.chisquare(freedom + points.shape[1]))
        kept = np.sqrt(1 - steps**2)[:, None] * (points - self.means[chosen])
        return self.means[chosen] + kept + self._noise(chosen, steps * scale, rng)

    def _noise(self, chosen: Array, scale: Array, rng: np.random.Generator) -> Array:
        noise = rng.standard_normal((len(chosen), self.means.shape[1])) * scale[:, None]
        for component, factor in enumerate(self.factors):
            rows = chosen == component
            noise[rows] = noise[rows] @ factor.T
        return noise

    def _distances(self, points: Array) -> Array:
        rows = max(256, _BLOCK_ELEMENTS // self.means.size)
        columns = np.ascontiguousarray(points.T)
        return np.hstack(
            [
                _squared_lengths(self.inverses @ (columns[:, i : i + rows] - self.means[..., None]))
                for i in range(0, max(len(points), 1), rows)
            ]
        )

    def _log_components(self, distances: Array) -> Array:
        dimension = self.means.shape[1]
        peaks = np.array([lgamma((v + dimension) / 2) - lgamma(v / 2) for v in self.freedom])
        peaks += np.log(self.weights) - dimension / 2 * np.log(np.pi * self.freedom)
        return _log_kernels(peaks, self.inverses, self.freedom[:, None], distances)


def _log_kernels(
    offsets: Array, inverses: Array, freedom: Array | float, distances: Array
) -> Array:
    log_determinants = np.log(np.diagonal(inverses, axis1=1, axis2=2)).sum(axis=1)
    exponent = (freedom + inverses.shape[1]) / 2
    return (offsets + log_determinants)[:, None] - exponent * np.log(1 + distances / freedom)


def _squared_lengths(vectors: Array) -> Array:
    return np.einsum("kdn,kdn->kn", vectors, vectors)


def _whitening(centred: Array, weights: Array, centre: Array) -> tuple[Array, Array]:
    """The covariance's triangular factor and its inverse, even for a collapsed population."""
    scale = np.maximum(np.sqrt(weights @ centred**2), 1e-15 * np.abs(centre) + 1e-150)
    scaled = centred / scale
    dimension = len(scale)
    ridge = 1e-12 if 1 / (weights @ weights) > dimension + 1 else 0.1
    factor = np.linalg.cholesky((scaled.T * weights) @ scaled + ridge * np.eye(dimension))
    return scale[:, None] * factor, np.tril(np.linalg.inv(factor)) / scale


def _seed_clusters(whitened: Array, weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Memberships by k-means++, which favours small, distant modes."""
    distances = np.empty((count, len(weights)))
    odds = weights
    for cluster in range(count):
        edges = np.cumsum(odds)
        seed = np.searchsorted(edges, rng.random() * edges[-1])
        distances[cluster] = np.square(whitened - whitened[:, seed, None]).sum(axis=0)
        odds = weights * distances[: cluster + 1].min(axis=0)
    return (distances.argmin(axis=0) == np.arange(count)[:, None]).astype(float)


def _maximise(
    whitened: Array, weights: Array, memberships: Array, freedom: float, iterations: int
) -> tuple[Array, Array, Array, Array]:
    dimension = len(whitened)
    pull = np.ones_like(memberships)
    for iteration in range(iterations if len(memberships) > 1 else 2):
        mass = memberships * weights
        shares = mass.sum(axis=1)
        sizes = shares**2 / (np.einsum("kn,kn->k", mass, mass) + 1e-300)
        keep = (sizes >= min(3, sizes.max())) & (shares > 1e-6)
        mass, shares, sizes = (mass * pull)[keep], shares[keep], sizes[keep]
        totals = mass.sum(axis=1)
        means = mass @ whitened.T / totals[:, None]
        centred = whitened - means[..., None]
        scatter = (centred * mass[:, None]) @ centred.transpose(0, 2, 1) / totals[:, None, None]
        factors = np.linalg.cholesky(_regularised(scatter, shares, sizes))
        inverses = np.tril(np.linalg.inv(factors))
        if iteration < iterations - 1:
            distances = _squared_lengths(inverses @ centred)
            log_kernels = _log_kernels(np.log(shares), inverses, freedom, distances)
            memberships = np.exp(log_kernels - log_kernels.max(axis=0))
            memberships /= memberships.sum(axis=0)
            pull = (freedom + dimension) / (freedom + distances)
    return shares, means, factors, inverses


def _regularised(scatter: Array, shares: Array, sizes: Array) -> Array:
    """Thicken components that rest on few points, in the shape that the components share."""
    dimension = scatter.shape[1]
    identity = np.eye(dimension)
    pooled = np.einsum("k,kij->ij", shares / shares.sum(), scatter)
    pooled += 1e-10 * np.diag(np.diag(pooled)) + 1e-30 * identity
    relative = np.einsum("ij,kji->k", np.linalg.inv(pooled), scatter) / dimension
    added = np.maximum(relative, 1e-12) * (((dimension + 1) / sizes) ** 2 + 1e-9)
    return scatter * (1 + 2 / sizes)[:, None, None] + added[:, None, None] * pooled
