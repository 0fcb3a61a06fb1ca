"""Stationary autoregressive errors along the first axis, at a cost linear in their number."""

from functools import partial
from typing import Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_falsify.errors import kalman
from pymc_falsify.errors.distributions import is_constant
from pymc_falsify.errors.laws import Gaussian, Graph, Measured
from pymc_falsify.errors.whitening import Correlated, Whitener
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import Shape, is_data
from pymc_falsify.graph.ops import Computed

#: The graph grows as the square of the order.
MAX_ORDER = 20


class Autoregressive(Correlated):
    """Inputs: the marginal standard deviation, then each coefficient."""

    def __init__(self, *inputs: Graph) -> None:
        self.inputs = inputs

    def given(self, prediction: Graph, observed: Graph) -> Gaussian:
        return Gaussian(pt.abs(self.inputs[0]))

    def shape(self) -> tuple[int | None, ...]:
        return Gaussian(self.inputs[0]).shape()

    def check_fits(self, shape: Shape) -> None:
        if not shape:
            raise ValueError("Autoregressive errors need a series, and observed is one number.")
        super().check_fits(shape)

    def check(self, as_source: bool = False) -> None:
        Gaussian(self.inputs[0]).check()
        if is_data(*self.inputs[1:]) and not evaluate(self._predictors()[1][-1])[0] > 0:
            rho = [float(value) for value in evaluate(*self.inputs[1:])]
            raise ValueError(
                f"rho = {rho} gives no stationary series. One coefficient must lie between -1 and "
                "1. A list holds the weights of the last errors, newest first, and not their "
                "autocorrelations."
            )

    def times(self, factor: Graph) -> Self:
        return self.bind([self.inputs[0] * factor, *self.inputs[1:]])

    def _predictors(self) -> tuple[list[list[Graph]], list[Graph]]:
        """For k = 0 … p: the best weights on the last k values, and the variance that they leave.

        This is the Levinson-Durbin recursion run backwards. The variance is NaN unless the series
        is stationary.
        """
        weights = [list(self.inputs[1:])]
        while weights[0]:
            *rest, last = weights[0]
            pairs = zip(rest, reversed(rest), strict=True)
            weights.insert(0, [(own + last * mirror) / (1 - last**2) for own, mirror in pairs])
        variances = [pt.constant(np.float64(1))]
        for *_, last in weights[1:]:
            variances.append(variances[-1] * pt.switch(pt.abs(last) < 1, 1 - last**2, np.nan))
        return weights, variances

    def whitener(self, measured: Measured, noise: Graph | None, triangular: bool) -> Whitener:
        length = measured.observed.type.shape[0]
        if noise is None and measured.present is None and (length or 0) >= len(self.inputs):
            return self._differences(measured.observed.ndim, length)
        one_series = measured.observed.ndim == 1 and len(self.inputs) == 2
        if (
            noise is None
            and one_series
            and measured.present is not None
            and is_constant(measured.present)
        ):
            return self._across_gaps(evaluate(measured.present)[0])
        return self._filter(measured, noise)

    def _across_gaps(self, present: Array) -> Whitener:
        """With one coefficient, each prediction needs only the last value that is present."""
        sigma, rho = self.inputs
        steps = np.arange(len(present))
        last = np.maximum.accumulate(np.where(np.roll(present, 1), steps - 1, -1))
        known = present & (last >= 0)
        # Powers are dear, so each length of gap gets only one.
        lengths, which = np.unique(np.where(known, steps - last, 1), return_inverse=True)
        weight = (pt.switch(pt.abs(rho) < 1, rho, np.nan) ** lengths)[which] * known
        scale = pt.abs(sigma) * pt.sqrt(1 - weight**2)
        source = np.where(known, last, steps)
        if sigma.ndim and sigma.type.shape != (1,):
            weight = pt.switch(known, weight * sigma / sigma[source], 0)
        zero = pt.constant(np.float64(0))
        return Whitener(lambda errors: errors - weight * errors[source], scale, zero)

    def _differences(self, ndim: int, length: int) -> Whitener:
        """Without gaps or noise, each prediction needs only the last p values."""
        weights, variances = self._predictors()
        sigma, order = self.inputs[0], len(self.inputs) - 1
        # The first p values have fewer before them, and are scaled to the variance of the rest.
        gains = [pt.sqrt(variances[-1] / variance) for variance in variances[:-1]]

        def innovations(series: Graph) -> Graph:
            def between(start: int, stop: int) -> Graph:
                left = series[start:stop]
                for lag, weight in enumerate(weights[start], 1):
                    left = left - weight * series[start - lag : stop - lag]
                return left

            head = [gain * between(t, t + 1) for t, gain in enumerate(gains)]
            return pt.concatenate([*head, between(order, length)])

        log_slope = pt.concatenate([pt.log(pt.stack(gains)), np.zeros(length - order)])
        log_slope = pt.shape_padright(log_slope, ndim - 1)
        scale = pt.abs(sigma) * pt.sqrt(variances[-1])
        if sigma.ndim < ndim or sigma.type.shape[0] == 1:
            return Whitener(innovations, scale, log_slope)
        return Whitener(lambda errors: innovations(errors / sigma) * sigma, scale, log_slope)

    def _filter(self, measured: Measured, noise: Graph | None) -> Whitener:
        weights, variances = self._predictors()
        correlations = variances[:1]
        for own in weights[1:-1]:
            correlations.append(sum(w * r for w, r in zip(own, correlations[::-1], strict=True)))
        parameters = [*weights[-1], *correlations, variances[-1]]
        zeros, sigma = pt.zeros_like(measured.observed), self.inputs[0]
        # Where a fraction of a value is 0, the series is hidden under the noise.
        sigma = sigma if noise is None else pt.switch(pt.eq(sigma, 0), 1e-9 * pt.sqrt(noise), sigma)
        ratio = zeros if noise is None else noise / sigma**2
        if measured.present is not None:
            sigma = pt.switch(measured.present, sigma, 1)
            ratio = pt.switch(measured.present, ratio, kalman.MISSING)

        def apply(errors: Graph) -> Graph:
            return kalman.innovations(errors / sigma, ratio, parameters) * pt.sign(sigma)

        variance = kalman.variances(pt.second(zeros, ratio), parameters) * sigma**2
        return Whitener(apply, pt.constant(np.float64(1)), -0.5 * pt.log(variance))

    def centred(self, measured: Measured) -> Graph:
        return measured.zeroed(measured.errors)

    def log_likelihood(self, measured: Measured) -> Graph:
        density = self.whitener(measured, None, True).log_density(self.centred(measured))
        return pt.switch(self.inputs[0] > 0, density, -np.inf)

    def draw(self, shape: Graph) -> Graph:
        weights, variances = self._predictors()
        order = len(weights) - 1
        zero = np.float64(0)
        rows = [
            pt.stack([*own, *[zero] * (order - len(own)), pt.sqrt(variance)])
            for own, variance in zip(weights, variances, strict=True)
        ]
        shocks = pm.Normal.dist(size=shape)
        series = Computed(partial(_accumulate, shocks.ndim), [shocks.type.shape])
        return self.inputs[0] * series(shocks, pt.stack(rows))


def _accumulate(ndim: int, shocks: Array, predictors: Array) -> tuple[Array]:
    """Series from their shocks. Row k of `predictors` has the weights and deviation at step k."""
    from scipy.signal import lfilter

    series = np.moveaxis(np.array(shocks), -ndim, 0)
    order = predictors.shape[-1] - 1
    for model in np.ndindex(predictors.shape[:-2]):
        own, rows = series[:, *model], predictors[model]
        for t, row in enumerate(rows[:order][: len(own)]):
            own[t] = row[-1] * own[t] + np.tensordot(row[:t], own[:t][::-1], 1)
        if len(own) > order:
            rho, past = rows[-1, :-1], own[:order][::-1]
            state = [np.tensordot(rho[lag:], past[: order - lag], 1) for lag in range(order)]
            own[order:] = lfilter(rows[-1, -1:], [1, *-rho], own[order:], 0, np.array(state))[0]
    return (np.moveaxis(series, 0, -ndim),)
