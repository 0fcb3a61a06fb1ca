"""`pm.MvNormal` and `pm.MvStudentT` as errors, correlated along the last axis."""

from typing import Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_falsify.errors.distributions import Distribution
from pymc_falsify.errors.laws import ErrorLaw, Gaussian, Graph, Measured, Scaled, Whitened
from pymc_falsify.errors.whitening import (
    Correlated,
    Whitener,
    covariance_whitener,
    diagonal,
    product,
    symmetric_power,
)
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import Shape, is_data, known_shape
from pymc_falsify.graph.ops import Computed

#: Below this eigenvalue of the correlation matrix, whitening only magnifies rounding errors.
LEAST_EIGENVALUE = 1e-12


class MultivariateNormal(Correlated):
    """Inputs: the mean and the covariance."""

    def __init__(self, *inputs: Graph) -> None:
        self.inputs = inputs

    def given(self, prediction: Graph, observed: Graph) -> ErrorLaw:
        return Gaussian(pt.sqrt(diagonal(self.inputs[1])), self.inputs[0])

    def shape(self) -> tuple[int | None, ...]:
        return known_shape(self.inputs[0] + self.inputs[1][..., 0])

    def check_fits(self, shape: Shape) -> None:
        if (size := self.shape()[-1]) is not None and shape[-1:] != (size,):
            raise ValueError(
                f"The errors' covariance is {size} by {size}, but observed has shape {shape}. "
                "It needs a row for each measurement along the last axis."
            )
        super().check_fits(shape)

    def check(self, as_source: bool = False) -> None:
        if not is_data(*self.inputs[:2]):
            return
        mean, covariance = evaluate(*self.inputs[:2])
        variance = np.diagonal(covariance, axis1=-2, axis2=-1)
        deviation = np.sqrt(np.where(variance > 0, variance, 1))
        correlation = covariance / (deviation[..., None] * deviation[..., None, :])
        if not (np.isfinite(mean).all() and np.allclose(correlation, correlation.mT, atol=1e-6)):
            raise ValueError("The errors' mean must be finite, and their covariance symmetric.")
        if np.linalg.eigvalsh(correlation).min() < (-1e-8 if as_source else LEAST_EIGENVALUE):
            raise ValueError(
                "The errors' covariance is not positive definite. Check the correlations, and add "
                "the sensors' own noise to its diagonal."
            )

    def times(self, factor: Graph) -> Self:
        mean, covariance, *rest = self.inputs
        factor = pt.atleast_1d(factor)
        scaled = covariance * factor[..., None] * factor[..., None, :]
        return self.bind([mean * factor, scaled, *rest])

    def whitener(self, measured: Measured, noise: Graph | None, triangular: bool) -> Whitener:
        covariance = self.inputs[1]
        if noise is not None:
            identity = pt.eye(covariance.type.shape[-1] or covariance.shape[-1])
            covariance = covariance + pt.atleast_1d(noise)[..., None] * identity
        return covariance_whitener(covariance, measured, triangular)

    def log_likelihood(self, measured: Measured) -> Graph:
        density = self.whitener(measured, None, True).log_density(self.centred(measured))
        return measured.zeroed(density).sum(axis=-1)

    def _deviations(self, shape: Graph) -> Graph:
        covariance = self.inputs[1]
        deviation = pt.sqrt(diagonal(covariance))
        unit = pt.switch(deviation > 0, deviation, 1)
        root = symmetric_power(covariance / (unit[..., None] * unit[..., None, :]), 0.5)
        return deviation * product(root, pm.Normal.dist(size=shape))

    def draw(self, shape: Graph) -> Graph:
        return self.inputs[0] + self._deviations(shape)


class MultivariateStudentT(MultivariateNormal):
    """Inputs: the location, the scale matrix and ν.

    Whitened, each error is Student's t, and those of a row share only their scale. That raises
    the chance that all pass their tests together, so φ still holds.
    """

    def _standard(self) -> Distribution:
        return Distribution(pm.StudentT.dist(self.inputs[2]))

    def given(self, prediction: Graph, observed: Graph) -> ErrorLaw:
        return Scaled(self._standard(), self.inputs[0], pt.sqrt(diagonal(self.inputs[1])))

    def check(self, as_source: bool = False) -> None:
        super().check(as_source)
        nu = self.inputs[2]
        if nu.ndim or (is_data(nu) and not 0 < evaluate(nu)[0] < np.inf):
            raise ValueError("The nu of MvStudentT errors must be one positive number.")

    def centred(self, measured: Measured) -> Graph:
        return measured.zeroed(measured.errors - self.inputs[0])

    def whiten(self, measured: Measured) -> Whitened:
        whitened = super().whiten(measured)
        return Whitened(whitened.errors, self._standard(), whitened.slope)

    def log_likelihood(self, measured: Measured) -> Graph:
        whitener, nu = self.whitener(measured, None, True), self.inputs[2]
        distance = pt.sqr(whitener.apply(self.centred(measured))).sum(axis=-1)
        count = measured.zeroed(pt.ones_like(measured.observed)).sum(axis=-1)
        constant = pt.gammaln((nu + count) / 2) - pt.gammaln(nu / 2)
        log_determinant = whitener.log_slope.sum(axis=-1) - count / 2 * pt.log(nu * np.pi)
        return constant + log_determinant - (nu + count) / 2 * pt.log1p(distance / nu)

    def normal_scores(self, measured: Measured) -> Graph:
        """Each row is stretched to the length that Gaussian errors have with its probability."""

        def stretch(distance: Array, count: Array, nu: Array) -> tuple[Array]:
            from scipy.special import chdtri, fdtrc

            tail = fdtrc(count, nu, distance / count).clip(1e-300)
            return (np.nan_to_num(np.sqrt(chdtri(count, tail) / distance)),)

        errors = self.whiten(measured).errors
        distance = pt.sqr(errors).sum(axis=-1, keepdims=True)
        count = measured.zeroed(pt.ones_like(measured.observed)).sum(axis=-1, keepdims=True)
        return errors * Computed(stretch, [distance.type.shape])(distance, count, self.inputs[2])

    def draw(self, shape: Graph) -> Graph:
        nu = self.inputs[2]
        precision = pm.Gamma.dist(nu / 2, nu / 2, size=tuple(shape)[:-1])
        return self.inputs[0] + self._deviations(shape) / pt.sqrt(precision)[..., None]
