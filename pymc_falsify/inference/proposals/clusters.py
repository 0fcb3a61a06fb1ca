"""A mixture of Student t laws for weighted points, by expectation maximisation."""

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.inference.proposals.ellipsoids import Ellipsoids, freedom
from pymc_falsify.inference.tuning import FitTuning

#: Of a variance that is a difference of second moments, relative to those.
ROUNDING = 1e-13


def fit_components(
    whitened: Array, weights: Array, count: int, tuning: FitTuning, rng: np.random.Generator
) -> Ellipsoids:
    """Moments and distances are both linear in the products of the coordinates and a 1.

    So each half of an iteration is one product of matrices.
    """
    columns = np.vstack([whitened.T, np.ones(len(whitened))])
    dimension, (i, j) = whitened.shape[1], np.triu_indices(len(columns))
    products, degrees = columns[i] * columns[j], freedom(dimension)
    mass = pulled = _seed_clusters(columns[:-1], weights, count, rng) * weights
    for iteration in range(tuning.iterations):
        shares = mass.sum(axis=1)
        sizes = shares**2 / (np.einsum("kn,kn->k", mass, mass) + 1e-300)
        keep = (sizes >= min(3, sizes.max())) & (shares > 1e-6)
        sums, shares = (pulled @ products.T)[keep], shares[keep]
        moments = np.empty((len(sums), dimension + 1, dimension + 1))
        moments[:, i, j] = moments[:, j, i] = sums / sums[:, -1:]
        means, squares = moments[:, -1, :-1], moments[:, :-1, :-1]
        floor = ROUNDING * np.einsum("kii->k", squares)[:, None, None] * np.eye(dimension)
        scatter = squares - means[:, None] * means[..., None] + floor
        factors = np.linalg.cholesky(_regularised(scatter, shares, sizes[keep]))
        inverses = np.tril(np.linalg.inv(factors))
        fitted = Ellipsoids(shares, means, factors, inverses, np.full(len(shares), degrees))
        if iteration < tuning.iterations - 1:
            maps = fitted.whitening(0.0)
            distances = ((maps.mT @ maps)[:, i, j] * (2 - (i == j))) @ products
            mass = fitted.log_densities(distances)
            mass -= mass.max(axis=0)
            np.exp(mass, out=mass)
            mass *= weights / mass.sum(axis=0)
            # A t law's mean and scatter give less weight to distant points.
            distances += degrees
            pulled = np.divide(mass, distances, out=distances)
    return fitted


def _seed_clusters(columns: Array, weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Memberships by k-means++, which favours small, distant modes."""
    distances, nearest = np.empty((count, len(weights))), np.full(len(weights), np.inf)
    odds = weights
    for cluster in range(count):
        edges = np.cumsum(odds)
        seed = np.searchsorted(edges, rng.random() * edges[-1])
        distances[cluster] = np.square(columns - columns[:, seed, None]).sum(axis=0)
        nearest = np.minimum(nearest, distances[cluster])
        odds = weights * nearest
    return (distances.argmin(axis=0) == np.arange(count)[:, None]).astype(float)


def _regularised(scatter: Array, shares: Array, sizes: Array) -> Array:
    """Thicken components that rest on few points, in the shape that the components share."""
    dimension = scatter.shape[1]
    pooled = np.einsum("k,kij->ij", shares / shares.sum(), scatter)
    pooled += 1e-10 * np.diag(np.diag(pooled)) + 1e-30 * np.eye(dimension)
    relative = np.einsum("ij,kji->k", np.linalg.inv(pooled), scatter) / dimension
    added = np.maximum(relative, 1e-12) * (((dimension + 1) / sizes) ** 2 + 1e-9)
    return scatter * (1 + 2 / sizes)[:, None, None] + added[:, None, None] * pooled
