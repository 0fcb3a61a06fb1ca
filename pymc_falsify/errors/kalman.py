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
#: A relative change in the covariance that is only rounding.
SETTLED = 1e-15


def innovations(series: Graph, noise: Graph, parameters: list[Graph]) -> Graph:
    """Each value less its prediction from earlier ones, in standard deviations.

    Time is the first axis. The `parameters` are p coefficients, the autocorrelations at lags 0 to
    p − 1, and the variance that enters at each step.
    """
    return _filtered(series, noise, parameters, variance=False)


def variances(noise: Graph, parameters: list[Graph]) -> Graph:
    """The variance of each value given the earlier ones, which the values do not change."""
    return _filtered(pt.zeros_like(noise), noise, parameters, variance=True)


def _filtered(series: Graph, noise: Graph, parameters: list[Graph], variance: bool) -> Graph:
    series, noise = (pt.moveaxis(pt.atleast_Nd(a, n=series.ndim), 0, -1) for a in (series, noise))
    packed = pt.atleast_Nd(pt.stack(parameters), n=series.ndim)
    scan = partial(_scan, len(parameters) // 2, variance)
    op = Computed(partial(_filter_all, variance), [series.type.shape], scan, loops=True)
    return pt.moveaxis(op(series, noise, packed), -1, 0)


def _filter_all(variance: bool, series: Array, noise: Array, parameters: Array) -> tuple[Array]:
    rows = np.broadcast_shapes(series.shape[:-1], noise.shape[:-1], parameters.shape[:-1])
    n = series.shape[-1]

    def flat(array: Array, length: int) -> Array:
        whole = np.ascontiguousarray(np.broadcast_to(array, (*rows, length))).reshape(-1, length)
        whole.flags.writeable = False  # Every call then has the same types, and needs no new code.
        return whole

    out, length = np.empty((*rows, n)), parameters.shape[-1]
    arrays = flat(series, n), flat(noise, n), flat(parameters, length)
    _compiled_filter(length // 2)(*arrays, variance, out.reshape(-1, n))
    return (out,)


@cache
def _compiled_filter(p: int) -> Callable[..., None]:
    """The order is a constant of the code, so that the loops over it unroll."""
    import numba

    @numba.njit(nogil=True, error_model="numpy")
    def run(series: Array, noise: Array, parameters: Array, variances: bool, out: Array) -> None:
        mean, gain, ahead = np.empty(p), np.empty(p), np.empty(p)
        covariance, known = np.empty((p, p)), np.empty((p, p))
        for row in range(len(series)):
            rho = parameters[row]
            for i in range(p):
                mean[i] = 0.0
                for j in range(p):
                    covariance[i, j] = rho[p + abs(i - j)]
            # Once the covariance has settled, it stays as it is for as long as the noise does.
            settled_at, variance, weight = np.nan, 1.0, 1.0
            for t in range(series.shape[1]):
                present = noise[row, t] != MISSING
                if noise[row, t] != settled_at:
                    variance = covariance[0, 0] + noise[row, t] if present else 1.0
                    weight = 1 / np.sqrt(variance)
                    for i in range(p):
                        gain[i] = covariance[i, 0] / variance if present else 0.0
                    # The present state's covariance, then with the next value, then that value's.
                    spread = rho[2 * p]
                    for i in range(p):
                        ahead[i] = 0.0
                        for j in range(p):
                            known[i, j] = covariance[i, j] - gain[i] * gain[j] * variance
                            ahead[i] += rho[j] * known[i, j]
                        spread += rho[i] * ahead[i]
                    change = 0.0
                    for i in range(p):
                        for j in range(p):
                            if i and j:
                                new = known[i - 1, j - 1]
                            else:
                                new = ahead[i + j - 1] if i or j else spread
                            change += abs(new - covariance[i, j])
                            covariance[i, j] = new
                    settled_at = noise[row, t] if change < SETTLED * spread else np.nan
                surprise = series[row, t] - mean[0] if present else 0.0
                out[row, t] = variance if variances else surprise * weight
                predicted = 0.0
                for i in range(p - 1, -1, -1):
                    updated = mean[i] + gain[i] * surprise
                    predicted += rho[i] * updated
                    if i + 1 < p:
                        mean[i + 1] = updated
                mean[0] = predicted

    return run


def _scan(p: int, variances: bool, series: Graph, noise: Graph, parameters: Graph) -> Graph:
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
        return next_mean, next_covariance, variance if variances else surprise / pt.sqrt(variance)

    first = np.eye(p)[:, :1]
    transition = np.eye(p, k=-1) + first * parameters[..., None, :p]
    entering = first * first.T * parameters[..., -1, None, None]
    series, noise, _ = pt.broadcast_arrays(series, noise, parameters[..., :1])
    zeros = pt.zeros_like(series[..., 0])[..., None] + np.zeros(p)
    lags = np.abs(np.subtract.outer(np.arange(p), np.arange(p)))
    *_, found = pytensor.scan(
        step,
        [pt.moveaxis(series, -1, 0), pt.moveaxis(noise, -1, 0)],
        [zeros, zeros[..., None] + parameters[..., p + lags], None],
        [transition, entering],
        return_updates=False,
    )
    return pt.moveaxis(found, 0, -1)
