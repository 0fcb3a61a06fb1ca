"""Sums of independent errors, by quadrature on their quantile functions.

A law is held as its quantiles at evenly spaced normal scores. That grid needs no range and no
units, and is as fine in a tail of 1e-10 as in the middle, whether the tail is bounded or heavy.
"""

import numpy as np

from pymc_falsify.graph.contracts import Array

LAST_SCORE = 7.5
#: Where quantiles are stored. Linear interpolation between them is accurate enough.
SCORES = np.linspace(-LAST_SCORE, LAST_SCORE, 961)
STEP = SCORES[1] - SCORES[0]
#: Where they are computed. A spline fills in the rest.
COARSE_SCORES = SCORES[::4]
MEDIAN = len(SCORES) // 2

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(40)


def width(quantiles: Array) -> float:
    """Half the distance between the quantiles at scores of ±1."""
    lower, upper = np.interp([-1, 1], SCORES, quantiles)
    return (upper - lower) / 2


def moments(quantiles: Array) -> tuple[Array, Array]:
    """The mean and standard deviation, along the last axis, of the law cut off at ±4.5 scores.

    The cut changes little, except that a heavy-tailed law has them too.
    """
    weights = np.exp(-(SCORES**2) / 2) * (np.abs(SCORES) < 4.5)
    weights /= weights.sum()
    mean = quantiles @ weights
    return mean, np.sqrt((quantiles - mean[..., None]) ** 2 @ weights)


def refined(scores: Array, values: Array) -> Array:
    """Quantiles at `SCORES`, from those at other increasing scores."""
    from scipy.interpolate import CubicSpline

    lower, middle, upper = np.interp([-1, 0, 1], scores, values)
    spline = CubicSpline(scores, np.arcsinh((values - middle) / (upper - lower)))
    smooth = middle + (upper - lower) * np.sinh(spline(SCORES.clip(scores[0], scores[-1])))
    return np.maximum.accumulate(smooth.clip(values[0], values[-1]))


def strictly_increasing(quantiles: Array) -> Array:
    """Near the end of a bounded support, neighbouring quantiles can round to one float."""
    return quantiles + 1e-13 * width(quantiles) * SCORES


def scaled(quantiles: Array, factor: float) -> Array:
    """The quantiles of `factor` times the error."""
    return factor * (quantiles if factor >= 0 else quantiles[::-1])


def add(first: Array, second: Array) -> Array:
    """The quantiles of the sum of two independent errors."""
    from scipy.special import ndtri

    if min(width(first), width(second)) <= 1e-12 * max(width(first), width(second)):
        return first + second
    lower = ndtri(_lower_tail(first, second))
    upper = -ndtri(_lower_tail(-first[::-1], -second[::-1]))
    scores = np.concatenate([lower[:-1], [(lower[-1] + upper[-1]) / 2], upper[-2::-1]])
    values = (first + second)[::4]
    # Where rounding has flattened the values, scores stall too, and would upset the spline.
    usable = np.diff(np.maximum.accumulate(scores), prepend=-np.inf) > 1e-3
    return refined(scores[usable], values[usable])


def _lower_tail(first: Array, second: Array) -> Array:
    """P(A + B ≤ a + b), for the quantiles a and b at each coarse score up to 0.

    Either both errors are below their quantile, or one is above and the other makes up for it.
    The terms are all positive, and each integrand stays within one tail, where it is smooth.
    """
    from scipy.special import ndtr

    start = SCORES[: MEDIAN + 1 : 4]
    total = (first + second)[: MEDIAN + 1 : 4]
    probability = ndtr(start) ** 2
    for above, below in ((first, second), (second, first)):
        span = np.maximum(np.interp(total - below[0], above, SCORES) - start, 0)
        # Squared, to put more nodes at the start, where a narrow error's tail falls fastest.
        position = (_NODES + 1) / 2
        scores = start[:, None] + span[:, None] * position**2
        rest = total[:, None] - np.interp(scores, SCORES, above)
        integrand = ndtr(np.interp(rest, below, SCORES)) * np.exp(-(scores**2) / 2)
        probability += span * (integrand * position * _WEIGHTS).sum(axis=1) / np.sqrt(2 * np.pi)
    return probability


def log_density(quantiles: Array) -> Array:
    """The log density at each quantile."""
    from scipy.special import ndtr

    mass = np.gradient(ndtr(SCORES))[: MEDIAN + 1]
    return np.log(np.concatenate([mass, mass[-2::-1]]) / np.gradient(quantiles))


def shortest_intervals(quantiles: Array) -> Array:
    """At the scores −z and z, the ends of the shortest interval that holds 2Φ(z) − 1."""
    from scipy.interpolate import CubicSpline, PchipInterpolator
    from scipy.special import expit, ndtr, ndtri

    quantile = CubicSpline(SCORES, quantiles)
    outer = SCORES[:MEDIAN:4]
    outside = 2 * ndtr(outer)[:, None]
    best = np.zeros_like(outside)  # the logit of the lower tail's share of what is outside
    for reach in 32.0 / 5.0 ** np.arange(7):
        logits = best + np.linspace(-reach, reach, 11)
        lower = quantile(ndtri(outside * expit(logits)).clip(-LAST_SCORE))
        upper = quantile(-ndtri(outside * expit(-logits)).clip(-LAST_SCORE))
        # On a flat top all positions tie, so lean very slightly towards equal tails.
        lean = 1 + 1e-3 * outside * (expit(logits) - 0.5) ** 2
        choice = np.arange(len(outer)), ((upper - lower) * lean).argmin(axis=1)
        best = logits[choice][:, None]
    # A p-value needs nested intervals, which a law with several modes may not give.
    lowers = np.minimum.accumulate(lower[choice][::-1])[::-1]
    uppers = np.maximum.accumulate(upper[choice][::-1])
    ends = np.concatenate([lowers, [(lowers[-1] + uppers[0]) / 2], uppers])
    return np.maximum.accumulate(PchipInterpolator(COARSE_SCORES, ends)(SCORES))
