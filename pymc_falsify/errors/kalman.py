"""The Kalman filter of an autoregressive series that has gaps, or noise added to it.

The state is the last p values of the series, whose variance is 1. Populations go through a
compiled loop. PyTensor's compilers and gradients get the same recursion as a `scan`.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

from pymc_falsify.errors.laws import Graph
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.ops import Computed

#: The noise variance that marks a missing value.
MISSING = -1.0


def innovations(series: Graph, noise: Graph, parameters: list[Graph]) -> tuple[Graph, Graph]:
    """Each value less its prediction from earlier ones, in standard deviations, and its variance.

    Time is the first axis. The `parameters` are p coefficients, the autocorrelations at lags 0 to
    p − 1, and the variance that enters at each step.
    """
    series, noise = (pt.moveaxis(pt.atleast_Nd(a, n=series.ndim), 0, -1) for a in (series, noise))
    packed = pt.atleast_Nd(pt.stack(parameters), n=series.ndim)
    shape = (*series.type.shape[:-1], 2, series.type.shape[-1])
    scan = partial(_scan, len(parameters) // 2)
    both = Computed(_filter_all, [shape], scan, loops=True)(series, noise, packed)
    return pt.moveaxis(both[..., 0, :], -1, 0), pt.moveaxis(both[..., 1, :], -1, 0)


def _filter_all(series: Array, noise: Array, parameters: Array) -> tuple[Array]:
    rows = np.broadcast_shapes(series.shape[:-1], noise.shape[:-1], parameters.shape[:-1])
    n = series.shape[-1]
    arrays = (
        np.array(np.broadcast_to(array, (*rows, length)), order="C").reshape(-1, length)
        for array, length in ((series, n), (noise, n), (parameters, parameters.shape[-1]))
    )
    both = np.empty((*rows, 2, n))
    _compiled_filter()(*arrays, both.reshape(-1, 2, n))
    return (both,)


@cache
def _compiled_filter() -> Callable[..., None]:
    import numba

    return numba.njit(_filter, nogil=True, error_model="numpy")


def _filter(series: Array, noise: Array, parameters: Array, both: Array) -> None:
    p = parameters.shape[1] // 2
    mean, gain, covariance = np.empty(p), np.empty(p), np.empty((p, p))
    for row in range(len(series)):
        rho = parameters[row]
        for i in range(p):
            mean[i] = 0.0
            for j in range(p):
                covariance[i, j] = rho[p + abs(i - j)]
        for t in range(series.shape[1]):
            surprise, variance = 0.0, 1.0
            if noise[row, t] != MISSING:
                surprise, variance = series[row, t] - mean[0], covariance[0, 0] + noise[row, t]
                for i in range(p):
                    gain[i] = covariance[i, 0] / variance
                for i in range(p):
                    mean[i] += gain[i] * surprise
                    for j in range(p):
                        covariance[i, j] -= gain[i] * gain[j] * variance
            both[row, 0, t], both[row, 1, t] = surprise / np.sqrt(variance), variance
            # The next value, and its covariance with the present state, which `gain` now holds.
            ahead, spread = 0.0, rho[2 * p]
            for i in range(p):
                gain[i] = 0.0
                for j in range(p):
                    gain[i] += rho[j] * covariance[i, j]
                ahead += rho[i] * mean[i]
                spread += rho[i] * gain[i]
            for i in range(p - 1, 0, -1):
                mean[i] = mean[i - 1]
                for j in range(p - 1, 0, -1):
                    covariance[i, j] = covariance[i - 1, j - 1]
            for i in range(1, p):
                covariance[0, i] = covariance[i, 0] = gain[i - 1]
            mean[0], covariance[0, 0] = ahead, spread


def _scan(p: int, series: Graph, noise: Graph, parameters: Graph) -> Graph:
    def advanced(transition: Graph, matrix: Graph) -> Graph:
        # This is transition @ matrix.mT, for which a compiler would look for a BLAS.
        return (transition[..., :, None, :] * matrix[..., None, :, :]).sum(axis=-1)

    def step(value: Graph, noise: Graph, mean: Graph, covariance: Graph, *fixed: Graph) -> Any:
        transition, entering = fixed
        present = pt.neq(noise, MISSING)
        surprise = pt.switch(present, value - mean[..., 0], 0)
        variance = pt.switch(present, covariance[..., 0, 0] + noise, 1)
        gain = covariance[..., 0] * (present / variance)[..., None]
        known = covariance - gain[..., None] * covariance[..., :1, :]
        next_mean = (transition * (mean + gain * surprise[..., None])[..., None, :]).sum(axis=-1)
        next_covariance = advanced(transition, advanced(transition, known)) + entering
        return next_mean, next_covariance, pt.stack([surprise / pt.sqrt(variance), variance], -1)

    first = np.eye(p)[:, :1]
    transition = np.eye(p, k=-1) + first * parameters[..., None, :p]
    entering = first * first.T * parameters[..., -1, None, None]
    series, noise, _ = pt.broadcast_arrays(series, noise, parameters[..., :1])
    zeros = pt.zeros_like(series[..., 0])[..., None] + np.zeros(p)
    lags = np.abs(np.subtract.outer(np.arange(p), np.arange(p)))
    *_, both = pytensor.scan(
        step,
        [pt.moveaxis(series, -1, 0), pt.moveaxis(noise, -1, 0)],
        [zeros, zeros[..., None] + parameters[..., p + lags], None],
        [transition, entering],
        return_updates=False,
    )
    return pt.moveaxis(both, 0, -1)
