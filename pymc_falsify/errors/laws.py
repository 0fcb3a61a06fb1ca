"""Error laws: what a rule may ask of the distribution of prediction − measurement.

Every answer is a graph, elementwise over the measurements.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import Shape, is_data, known_shape

type Graph = TensorVariable


class Errors(ABC):
    """What a user gave as `errors`. Errors of different measurements are independent."""

    #: Symbolic parameters, which may hold `pm.Data`.
    inputs: tuple[Graph, ...] = ()
    #: The sensors' names, if the parameters came with any.
    labels: tuple[Any, ...] = ()
    #: Whether some parameters vary between sensors and came without names.
    partly_labelled = False
    #: Whether a draw needs the measurements.
    needs_observed = False
    #: The smallest two-sided tail probability that is resolved.
    smallest_level = 0.0

    def bind(self, inputs: Sequence[Graph]) -> Self:
        """The same errors over other `inputs`."""
        errors = copy(self)
        errors.inputs = tuple(inputs)
        return errors

    @abstractmethod
    def given(self, prediction: Graph, observed: Graph) -> "ErrorLaw":
        """The law for this prediction of these measurements, on which relative errors depend."""

    @abstractmethod
    def shape(self) -> tuple[int | None, ...]:
        """The shape of the parameters, which must broadcast to that of the measurements."""

    def sensor_order(self, names: list[str]) -> list[str]:
        """These sensors' names, in the order in which the errors apply to them."""
        own = [str(label) for label in self.labels]
        if len(own) < 2 or own == names:
            return names
        if sorted(own) != sorted(names):
            raise ValueError(
                f"The errors name other sensors than the table: {sorted({*own} ^ {*names})[:10]} "
                "are on one side only, or a name repeats. Give errors for exactly its sensors."
            )
        if self.partly_labelled:
            raise ValueError(
                "Some sources of error name their sensors in another order than the table, and "
                "others name none. Reorder the named ones, as in errors[observed.index]."
            )
        return own

    def check(self) -> None:  # noqa: B027
        """Raise if the present values of the parameters are not valid."""

    def check_values(self, observed: Array) -> None:  # noqa: B027
        """Raise if there is no law for measurements of these values."""

    def require_cdf(self) -> None:  # noqa: B027
        """Raise if there are no p-values."""

    def check_fits(self, shape: Shape) -> None:
        """Raise unless the law is valid, with one distribution for each of these measurements."""
        own = self.shape()
        pairs = zip(reversed(own), reversed(shape), strict=False)
        if len(own) > len(shape) or any(a not in (1, None, b) for a, b in pairs):
            if own == (1,):
                raise ValueError("errors is an array but observed is a number. Give two numbers.")
            raise ValueError(
                f"errors has shape {own}, which does not broadcast to the shape of observed, "
                f"{shape}. Give one value, one per column, or one per measurement."
            )
        self.check()


class ErrorLaw(Errors):
    """The distribution of each measurement's error."""

    #: Whether `extremeness` is a squared standard normal score.
    has_normal_scores = False
    #: Whether all measurements' laws are known to differ only in location and scale.
    one_family = False
    #: Rounding in `shortfall`. Without room for it, a flat density could fail its own threshold.
    slack = 1e-12

    def given(self, prediction: Graph, observed: Graph) -> Self:
        return self

    @abstractmethod
    def centre(self) -> Graph:
        """The error whose p-value is 1."""

    @abstractmethod
    def standardised(self, error: Graph) -> Graph:
        """The error's distance from the centre, in units like a standard deviation."""

    @abstractmethod
    def reach(self, level: Graph) -> Graph:
        """The largest `standardised` error whose p-value is `level` or more."""

    @abstractmethod
    def extremeness(self, error: Graph) -> Graph:
        """A cheap score that orders errors as their p-values do, across measurements."""

    @abstractmethod
    def surprise(self, extremeness: Graph) -> Graph:
        """Minus the log p-value. Finite and growing even outside the support."""

    def extremes(self, errors: Graph) -> Graph | None:
        """Two of these errors, of which one is the most extreme, if that saves work."""
        return None

    @abstractmethod
    def log_density(self, error: Graph) -> Graph:
        """The normalised log density."""

    @abstractmethod
    def shortfall(self, error: Graph) -> Graph:
        """How far the log density is below its peak. Finite even outside the support."""

    @abstractmethod
    def interval(self, level: Graph) -> tuple[Graph, Graph]:
        """The two errors whose p-value is `level`."""

    def edge_shortfall(self, level: Graph) -> Graph:
        """The larger `shortfall` of the two ends of the `interval`."""
        lower, upper = self.interval(level)
        return pt.maximum(self.shortfall(lower), self.shortfall(upper)) + self.slack

    @abstractmethod
    def draw(self, shape: Graph) -> Graph:
        """Random errors."""


class NormalScores(ErrorLaw):
    """A law whose `standardised` errors are standard normal."""

    has_normal_scores = True

    def reach(self, level: Graph) -> Graph:
        return np.sqrt(2) * pt.erfcinv(level)

    def extremeness(self, error: Graph) -> Graph:
        return pt.sqr(self.standardised(error))

    def surprise(self, extremeness: Graph) -> Graph:
        half = extremeness / 2
        return half - pt.log(pt.erfcx(pt.sqrt(half)))


class Gaussian(NormalScores):
    """Normal errors, in closed form."""

    one_family = True

    def __init__(self, sigma: Graph, mean: Graph | None = None) -> None:
        self.inputs = (sigma,) if mean is None else (sigma, mean)

    @property
    def sigma(self) -> Graph:
        return self.inputs[0]

    def shape(self) -> tuple[int | None, ...]:
        return known_shape(self.sigma if len(self.inputs) == 1 else self.sigma + self.centre())

    def check(self) -> None:
        if not is_data(*self.inputs):
            return
        sigma, *mean = evaluate(*self.inputs)
        if (bad := sigma[~(np.isfinite(sigma) & (sigma > 0))]).size:
            raise ValueError(
                f"The errors' standard deviation (sigma) must be positive and finite, not {bad[0]}."
            )
        if not np.isfinite(mean).all():
            raise ValueError("The errors' mean must be finite.")

    def centre(self) -> Graph:
        return self.inputs[1] if len(self.inputs) > 1 else pt.constant(0.0, dtype="float64")

    def standardised(self, error: Graph) -> Graph:
        return (error if len(self.inputs) == 1 else error - self.centre()) * (1 / self.sigma)

    def log_density(self, error: Graph) -> Graph:
        density = -self.shortfall(error) - (pt.log(self.sigma) + np.log(2 * np.pi) / 2)
        return check_parameters(density, self.sigma > 0, msg="sigma > 0")

    def shortfall(self, error: Graph) -> Graph:
        return self.extremeness(error) * 0.5

    def interval(self, level: Graph) -> tuple[Graph, Graph]:
        half_width = self.reach(level) * self.sigma
        return self.centre() - half_width, self.centre() + half_width

    def edge_shortfall(self, level: Graph) -> Graph:
        return pt.sqr(pt.erfcinv(level))

    def draw(self, shape: Graph) -> Graph:
        return pm.Normal.dist(self.centre(), self.sigma, size=shape)
