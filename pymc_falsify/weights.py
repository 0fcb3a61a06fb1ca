"""Arithmetic on importance weights."""

import numpy as np

from pymc_falsify.graph.contracts import Array


def normalized(log_weights: Array) -> Array:
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def log_sum(log_values: Array, axis: int = 0) -> Array:
    """log Σ exp, without the second that importing SciPy's takes."""
    peak = log_values.max(axis=axis, keepdims=True, initial=np.finfo(float).min)
    with np.errstate(divide="ignore", over="ignore"):
        shares = log_values - peak
        return np.log(np.exp(shares, out=shares).sum(axis=axis)) + peak.squeeze(axis)


def effective_size(log_weights: Array) -> float:
    if not np.isfinite(log_weights).any():
        return 0.0
    return float(1 / np.square(normalized(log_weights)).sum())


def standard_error(effective: float, n_drawn: int) -> float:
    """Of the log of a mean weight: binomial when the weights are 0 or 1.

    It never claims to resolve less than one draw in `n_drawn`, even when all weights are equal.
    """
    return float(np.sqrt(max(1 / effective - 1 / n_drawn, 0) + n_drawn**-2.0))


def resample(log_weights: Array, n: int, rng: np.random.Generator) -> Array:
    """Indices by systematic resampling, in random order."""
    edges = np.cumsum(normalized(log_weights))
    positions = (rng.random() + np.arange(n)) / n * edges[-1]
    return rng.permutation(np.searchsorted(edges, positions))


def first_appearances(points: Array) -> tuple[Array, Array]:
    """The index of each distinct row, and for each row its place among those."""
    rows = np.ascontiguousarray(points).view(f"V{points.itemsize * points.shape[1]}").ravel()
    return np.unique(rows, return_index=True, return_inverse=True)[1:]


def pareto_k(log_weights: Array) -> float:
    """The shape of the weights' upper tail. Above 0.7 their mean cannot be trusted.

    Vehtari et al., "Pareto smoothed importance sampling" (2024), with the estimator of Zhang and
    Stephens (2009). ArviZ has it too, but importing its statistics would double a short run.
    """
    weights = np.sort(normalized(log_weights))
    n = int(min(len(weights) / 5, 3 * np.sqrt(len(weights))))
    excess = weights[len(weights) - n :] - weights[-n - 1]
    if n < 5 or (quartile := excess[int(n / 4 + 0.5) - 1]) <= 1e-9 * weights[-1]:
        return -np.inf  # the largest weights are equal: there is no tail
    grid_size = 30 + int(np.sqrt(n))
    grid = 1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))
    rates = 1 / excess[-1] + grid / (3 * quartile)
    shapes = np.log1p(-rates[:, None] * excess).mean(axis=1)
    rate = normalized(n * (np.log(-rates / shapes) - shapes - 1)) @ rates
    return float((n * np.log1p(-rate * excess).mean() + 5) / (n + 10))
