"""A mixture of Student t laws fitted to particles: the proposal for moves and for reweighting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import lgamma
from typing import Self

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.inference.shear import Shear, fit_shears, flatten, unflatten
from pymc_falsify.inference.warp import Warp, fit_warps, unwarp, warp
from pymc_falsify.weights import first_appearances, log_sum, resample

MAX_COMPONENTS = 12
#: Of the components that cover the whole population with very heavy tails.
BROAD_FREEDOM = 3.0
ANCHOR_SHARE = 0.08
_MANY_DIMENSIONS = 12
_BLOCK_ELEMENTS = 2**16


@dataclass
class Anchor:
    """An ellipsoid to propose from, whether or not any particle is there."""

    mean: Array
    factor: Array
    inverse: Array
    #: For a mode, a guess at its share of the mass.
    share: float = 1.0

    @property
    def log_volume(self) -> float:
        return float(np.log(np.diag(self.factor)).sum())


@dataclass
class Mixture:
    """Component k is `means[k] + factors[k] @ t`, with `inverses[k]` undoing the factor.

    The first `n_flat` components live in the coordinates that `shears` and then `warps` give.
    """

    weights: Array
    means: Array
    factors: Array
    inverses: Array
    freedom: Array
    shears: list[Shear]
    warps: list[Warp]
    n_flat: int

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
        anchors: Sequence[Anchor] = (),
        more_components: int = 0,
    ) -> Self:
        """Fit by expectation-maximisation. The result does not depend on the points' units."""
        points, weights = _thinned(points, weights, max_points, rng)
        # Even a point of little weight shows where a sheet lies, and how many pieces it has.
        evened = np.sqrt(weights) / np.sqrt(weights).sum()
        shears = fit_shears(points, evened)
        flat = flatten(points, shears)
        warps = fit_warps(flat, weights)
        flat = warp(flat, warps)[0]
        whole = _ellipsoid(flat, weights)
        whitened = whole.inverse @ (flat - whole.mean).T

        dimension = points.shape[1]
        per_component = 20 + (0.75 + dimension / 10) * dimension * (dimension + 3)
        size = 1 / (evened @ evened)
        count = int(np.clip(size / per_component, 1, MAX_COMPONENTS))
        count += min(more_components, int(size / (4 * dimension)))
        freedom = _freedom(dimension)
        shares, *fitted = _maximise(
            whitened, weights, _seed_clusters(whitened, weights, count, rng), freedom, iterations
        )
        # A small mode gets more than its share, so that its weight is measured well.
        shares = shares**0.8 / (shares**0.8).sum() * (1 - broad_share)
        components = [
            (
                share,
                freedom,
                Anchor(
                    whole.mean + whole.factor @ mean, whole.factor @ factor, inverse @ whole.inverse
                ),
            )
            for share, mean, factor, inverse in zip(shares, *fitted, strict=True)
        ]
        # Where the particles thin out, a shear's polynomial strays from the sheet.
        stretch = np.full(dimension, 1.25 if shears else 1.0)
        stretch[[shear.column for shear in shears]] = 3.0
        broad = Anchor(whole.mean, stretch[:, None] * whole.factor, whole.inverse / stretch)
        components.append((broad_share * (0.9 if shears or warps else 1), BROAD_FREEDOM, broad))
        n_flat = len(components)
        if shears or warps:
            components.append((broad_share * 0.1, BROAD_FREEDOM, _ellipsoid(points, weights)))
        shares, freedoms, shapes = zip(*components, strict=True)
        mixture = cls(
            np.array(shares) / sum(shares),
            np.array([shape.mean for shape in shapes]),
            np.array([shape.factor for shape in shapes]),
            np.array([shape.inverse for shape in shapes]),
            np.array(freedoms),
            shears,
            warps,
            n_flat,
        )
        # The best optimum comes first and gets the most.
        ranks = 1 / np.arange(1, len(anchors) + 1)
        return mixture.with_anchors(anchors, ANCHOR_SHARE * ranks / ranks.sum())

    def with_anchors(self, anchors: Sequence[Anchor], weights: Array) -> Self:
        """The mixture with these components too. Its own weigh 1 against their `weights`."""
        if not anchors:
            return self
        return replace(
            self,
            weights=np.append(self.weights, weights) / (1 + weights.sum()),
            means=np.concatenate([self.means, [anchor.mean for anchor in anchors]]),
            factors=np.concatenate([self.factors, [anchor.factor for anchor in anchors]]),
            inverses=np.concatenate([self.inverses, [anchor.inverse for anchor in anchors]]),
            freedom=np.append(self.freedom, np.full(len(anchors), _freedom(self.means.shape[1]))),
        )

    def lacks(self, modes: Sequence[Anchor]) -> Array:
        """Whether the density at each mode is far below what its share of the mass calls for."""
        if not modes:
            return np.zeros(0, dtype=bool)
        log_peak = -self.means.shape[1] / 2 * np.log(2 * np.pi)
        due = np.array([np.log(mode.share) + log_peak - mode.log_volume for mode in modes])
        return self.log_density(np.array([mode.mean for mode in modes])) < due - 2

    def with_halos(self, share: float, width: float) -> Self:
        """The mixture with a wider copy of each fitted component, to cover what the fit missed."""
        fitted = np.arange(self.n_flat - 1)
        rows = np.concatenate([fitted, np.arange(len(self.weights))])
        weights, widths = self.weights[rows], np.ones(len(rows))
        weights[: len(fitted)] *= share
        weights[len(fitted) : 2 * len(fitted)] *= 1 - share
        widths[: len(fitted)] = width
        return type(self)(
            weights,
            self.means[rows],
            self.factors[rows] * widths[:, None, None],
            self.inverses[rows] / widths[:, None, None],
            self.freedom[rows],
            self.shears,
            self.warps,
            self.n_flat + len(fitted),
        )

    def log_density(self, points: Array) -> Array:
        flat, log_jacobian = warp(flatten(points, self.shears), self.warps)
        return log_sum(self._log_components(self._distances(points, flat), log_jacobian))

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        chosen = rng.choice(len(self.weights), n, p=self.weights)
        scale = np.sqrt(self.freedom[chosen] / rng.chisquare(self.freedom[chosen]))
        return self._placed(chosen, self._noise(chosen, scale, rng))

    def perturb(self, points: Array, steps: Array, rng: np.random.Generator) -> Array:
        """Move each point within a component it belongs to, reversibly under the mixture.

        This is the preconditioned Crank-Nicolson step for a t law: `steps` near 0 stay close, and
        1 forgets the direction.
        """
        flat, log_jacobian = warp(flatten(points, self.shears), self.warps)
        distances = self._distances(points, flat)
        log_components = self._log_components(distances, log_jacobian)
        edges = np.exp(log_components - log_components.max(axis=0)).cumsum(axis=0)
        chosen = (edges < rng.random(len(points)) * edges[-1]).sum(axis=0)
        freedom, distance = self.freedom[chosen], distances[chosen, np.arange(len(points))]
        scale = np.sqrt((freedom + distance) / rng.chisquare(freedom + points.shape[1]))
        offsets = np.where(chosen[:, None] < self.n_flat, flat, points) - self.means[chosen]
        kept = np.sqrt(1 - steps**2)[:, None] * offsets
        return self._placed(chosen, kept + self._noise(chosen, steps * scale, rng))

    def _placed(self, chosen: Array, offsets: Array) -> Array:
        points = self.means[chosen] + offsets
        restored = unflatten(unwarp(points, self.warps), self.shears)
        return np.where(chosen[:, None] < self.n_flat, restored, points)

    def _noise(self, chosen: Array, scale: Array, rng: np.random.Generator) -> Array:
        noise = rng.standard_normal((len(chosen), self.means.shape[1])) * scale[:, None]
        for component, factor in enumerate(self.factors):
            rows = chosen == component
            noise[rows] = noise[rows] @ factor.T
        return noise

    def _distances(self, points: Array, flat: Array) -> Array:
        distances = np.empty((len(self.weights), len(points)))
        rows = max(256, _BLOCK_ELEMENTS // self.means.size)
        for group, own in ((slice(self.n_flat), flat), (slice(self.n_flat, None), points)):
            columns = np.ascontiguousarray(own.T)
            for start in range(0, len(points), rows):
                block = slice(start, start + rows)
                centred = columns[:, block] - self.means[group, :, None]
                distances[group, block] = _squared_lengths(self.inverses[group] @ centred)
        return distances

    def _log_components(self, distances: Array, log_jacobian: Array) -> Array:
        dimension = self.means.shape[1]
        peaks = np.array([lgamma((v + dimension) / 2) - lgamma(v / 2) for v in self.freedom])
        peaks += np.log(self.weights) - dimension / 2 * np.log(np.pi * self.freedom)
        logs = _log_kernels(peaks, self.inverses, self.freedom[:, None], distances)
        logs[: self.n_flat] += log_jacobian
        return logs


def _freedom(dimension: int) -> float:
    return max(5.0, dimension)


def _log_kernels(
    offsets: Array, inverses: Array, freedom: Array | float, distances: Array
) -> Array:
    log_determinants = np.log(np.diagonal(inverses, axis1=1, axis2=2)).sum(axis=1)
    exponent = (freedom + inverses.shape[1]) / 2
    return (offsets + log_determinants)[:, None] - exponent * np.log(1 + distances / freedom)


def _squared_lengths(vectors: Array) -> Array:
    return np.einsum("kdn,kdn->kn", vectors, vectors)


def triangular_factor(root: Array) -> tuple[Array, Array]:
    """The lower triangular L with L Lᵀ = root rootᵀ, and its inverse, however thin that is."""
    scale = np.linalg.norm(root, axis=1)
    factor = np.linalg.qr((root / scale[:, None]).T).R.T
    factor = factor * np.where(np.diag(factor) < 0, -1, 1) + 1e-14 * np.eye(len(scale))
    return scale[:, None] * factor, np.tril(np.linalg.inv(factor)) / scale


def _thinned(
    points: Array, weights: Array, max_points: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """At most `max_points` distinct points, with weights that add up to 1."""
    first, place = first_appearances(points)
    points, weights = points[first], np.bincount(place, weights) / weights.sum()
    if len(points) <= max_points:
        return points, weights
    # Light points are kept more often than their weight, since they mark the outskirts.
    odds = np.sqrt(weights) / np.sqrt(weights).sum()
    with np.errstate(divide="ignore"):
        chosen, counts = np.unique(resample(np.log(odds), max_points, rng), return_counts=True)
    weights = counts * odds[chosen]
    return points[chosen], weights / weights.sum()


def _ellipsoid(points: Array, weights: Array) -> Anchor:
    """The mean and covariance, kept invertible even for a collapsed population."""
    mean = weights @ points
    scale = np.maximum(np.sqrt(weights @ (points - mean) ** 2), 1e-15 * np.abs(mean) + 1e-150)
    scaled = (points - mean) / scale
    size = 1 / (weights @ weights)
    correlation = (scaled.T * weights) @ scaled
    if len(mean) >= _MANY_DIMENSIONS:
        # Eigenvalues inside the Marchenko-Pastur band differ by noise alone. Particles are not
        # independent, so the band is that of a third as many.
        values, vectors = np.linalg.eigh(correlation)
        noise = np.abs(np.sqrt(np.abs(values)) - 1) < min(np.sqrt(3 * len(mean) / size), 0.6)
        if noise.mean() > 0.7:
            correlation = vectors * np.where(noise, values[noise].mean(), values) @ vectors.T
    ridge = 1e-13 if size > len(mean) + 1 else 0.1
    factor = np.linalg.cholesky(correlation + ridge * np.eye(len(mean)))
    return Anchor(mean, *triangular_factor(scale[:, None] * factor))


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
    if len(memberships) == 1 and dimension >= _MANY_DIMENSIONS:
        identity = np.eye(dimension)[None]
        return np.ones(1), np.zeros((1, dimension)), identity, identity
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
