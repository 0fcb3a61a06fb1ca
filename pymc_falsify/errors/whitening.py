"""Correlated errors, and the maps that make them independent."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pytensor.tensor as pt

from pymc_falsify.errors.laws import Errors, Gaussian, Graph, Measured, Whitened
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.ops import Computed


@dataclass(frozen=True)
class Whitener:
    """A linear map that makes Gaussian errors of mean 0 independent, with deviation `scale`."""

    apply: Callable[[Graph], Graph]
    scale: Graph
    #: The log of the map's diagonal. For a triangular map, it adds up to the log determinant.
    log_slope: Graph

    def standardised(self, errors: Graph) -> Graph:
        return self.apply(errors) * (1 / self.scale)

    def log_density(self, errors: Graph) -> Graph:
        """Of each error given those before it, if the map is triangular."""
        return Gaussian(self.scale).log_density(self.apply(errors)) + self.log_slope


class Correlated(Errors):
    """Errors that a linear map decorrelates."""

    correlated = True

    @abstractmethod
    def whitener(self, measured: Measured, noise: Graph | None, triangular: bool) -> Whitener:
        """For these errors plus independent ones whose variance is `noise`."""

    @abstractmethod
    def times(self, factor: Graph) -> Self:
        """The law of `factor` times the errors."""

    def centred(self, measured: Measured) -> Graph:
        law = self.given(measured.prediction, measured.observed)
        return measured.zeroed(measured.errors - law.centre())

    def whiten(self, measured: Measured) -> Whitened:
        whitener = self.whitener(measured, None, triangular=False)
        errors = whitener.apply(self.centred(measured))
        return Whitened(errors, Gaussian(whitener.scale), pt.exp(whitener.log_slope))


def covariance_whitener(covariance: Graph, measured: Measured, triangular: bool) -> Whitener:
    """Along the last axis. The symmetric root of the correlation ignores order and units."""
    identity = pt.eye(covariance.type.shape[-1] or covariance.shape[-1])
    if (present := measured.present) is not None:
        covariance = pt.switch(present[..., None] & present[..., None, :], covariance, identity)
    deviation = pt.sqrt(diagonal(covariance))
    correlation = covariance / (deviation[..., None] * deviation[..., None, :])
    if triangular:
        root = pt.linalg.solve_triangular(pt.linalg.cholesky(correlation), identity, lower=True)
    else:
        root = symmetric_power(correlation, -0.5)
    matrix = root / deviation[..., None, :]
    return Whitener(
        lambda errors: product(matrix, errors), pt.constant(np.float64(1)), pt.log(diagonal(matrix))
    )


def diagonal(matrix: Graph) -> Graph:
    return pt.diagonal(matrix, axis1=-2, axis2=-1)


def product(matrix: Graph, vectors: Graph) -> Graph:
    """`matrix` times each vector along the last axis."""
    return vectors @ matrix.mT if matrix.ndim == 2 else pt.matvec(matrix, vectors)


def symmetric_power(matrix: Graph, exponent: float) -> Graph:
    """Of each symmetric matrix. One that is not finite gives NaN."""

    def power(matrices: Array) -> tuple[Array]:
        finite = np.isfinite(matrices).all(axis=(-2, -1), keepdims=True)
        values, vectors = np.linalg.eigh(np.where(finite, matrices, 0))
        powers = (vectors * values.clip(0)[..., None, :] ** exponent) @ vectors.mT
        return (np.where(finite, powers, np.nan),)

    return Computed(power, [matrix.type.shape])(matrix)
