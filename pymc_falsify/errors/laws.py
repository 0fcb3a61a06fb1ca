"""Error laws: what a rule may ask of the distribution of prediction − measurement.

Every answer is a graph. An `ErrorLaw` answers for each measurement alone. Correlated errors are
first whitened, by `Errors.whiten`, into ones that an `ErrorLaw` describes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor.variable import TensorVariable

from pymc_falsify._compat import check_parameters
from pymc_falsify.errors.arrays import as_measurements
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import Shape, as_floats, is_data, known_shape
from pymc_falsify.graph.ops import Computed

type Graph = TensorVariable


@dataclass(frozen=True)
class Measured:
    """One model's prediction against the measurements."""

    prediction: Graph
    observed: Graph
    #: Prediction − measurement, unless they were scaled to try wider errors.
    errors: Graph
    #: Which measurements are not missing, or None if all are known to be there.
    present: Graph | None

    def zeroed(self, values: Graph) -> Graph:
        """`values`, with 0 at the missing measurements."""
        return values if self.present is None else pt.switch(self.present, values, 0.0)


@dataclass(frozen=True)
class Whitened:
    """Errors in a form in which `law` tests each alone. They keep the measurements' shape."""

    errors: Graph
    law: "ErrorLaw"
    #: How fast each grows with its own residual, or None if they are the residuals themselves.
    slope: Graph | None = None


class Errors(ABC):
    """What a user gave as `errors`."""

    #: Symbolic parameters, which may hold `pm.Data`.
    inputs: tuple[Graph, ...] = ()
    #: The sensors' names, if the parameters came with any.
    labels: tuple[Any, ...] = ()
    #: Whether some parameters vary between sensors and came without names.
    partly_labelled = False
    #: Whether the errors of different measurements depend on each other.
    correlated = False
    #: Whether the law depends on the measurements.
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
        """Each error's own law, for this prediction of these measurements."""

    def whiten(self, measured: Measured) -> Whitened:
        """The errors that are present, freed of their correlation."""
        return Whitened(measured.errors, self.given(measured.prediction, measured.observed))

    def normal_scores(self, measured: Measured) -> Graph:
        """The errors as values that are independent and standard normal if the law is right."""
        whitened = self.whiten(measured)
        return whitened.law.normal_score(whitened.errors)

    def log_likelihood(self, measured: Measured) -> Graph:
        """Terms that add up to the log density of the errors that are present.

        If there is a term for each measurement, those of the missing ones mean nothing.
        """
        return self.given(measured.prediction, measured.observed).log_density(measured.errors)

    def measure(self, prediction: Graph) -> Graph:
        """A random set of measurements: the prediction minus an error."""
        return prediction - self.draw(prediction.shape)

    def draw(self, shape: Graph) -> Graph:
        """Random errors, of a law that depends on no value."""
        raise NotImplementedError

    def bounds(
        self, probability: float, *, observed: Any = None, prediction: Any = None
    ) -> tuple[Array, Array]:
        """The interval that holds `probability` of prediction − measurement, at each sensor alone.

        Parameters
        ----------
        probability : float
            For `ErrorSidak` with N independent measurements, that is φ^(1/N).
        observed, prediction : array_like, optional
            Needed where a source depends on them. `prediction` defaults to `observed`.
        """
        if not self.smallest_level < 1 - probability < 1:
            raise ValueError(f"probability must be between 0 and 1, not {probability}.")
        if observed is None and prediction is None:
            observed = np.ones(self.shape())  # type: ignore[arg-type]
        measured = as_measurements(prediction if observed is None else observed)
        predicted = measured if prediction is None else as_floats(prediction, "prediction")
        if predicted.shape != measured.shape:
            raise ValueError(f"prediction has shape {predicted.shape}, not {measured.shape}.")
        self.check_fits(measured.shape)
        self.check_values(measured)
        law = self.given(pt.constant(predicted.astype(float)), pt.constant(measured))
        ends = evaluate(*law.interval(pt.constant(1 - probability, dtype="float64")))
        lower, upper = (np.where(np.isnan(measured), np.nan, end)[()] for end in ends)
        return lower, upper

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

    def check(self, as_source: bool = False) -> None:  # noqa: B027
        """Raise if the parameters' present values are not valid. A source may have no width."""

    def check_values(self, observed: Array) -> None:  # noqa: B027
        """Raise if there is no law for measurements of these values."""

    def require_cdf(self) -> None:  # noqa: B027
        """Raise if there are no p-values."""

    def require_density(self) -> None:  # noqa: B027
        """Raise if there is no exact joint density."""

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

    def normal_score(self, error: Graph) -> Graph:
        """The standard normal value that has the error's p-value and side."""
        if self.has_normal_scores:
            return self.standardised(error)
        surprise = self.surprise(self.extremeness(error))
        size = Computed(_size_of_score, [surprise.type.shape])(surprise)
        return pt.sign(self.standardised(error)) * size

    def standard_form(self) -> tuple["ErrorLaw", Graph, Graph]:
        """A law, a shift and a scale, such that the error is shift + scale × a draw of the law."""
        return self, pt.constant(np.float64(0)), pt.constant(np.float64(1))


def _size_of_score(surprise: Array) -> tuple[Array]:
    from scipy.special import ndtri_exp

    return (-ndtri_exp(-surprise.clip(0) - np.log(2)),)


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

    def check(self, as_source: bool = False) -> None:
        if not is_data(*self.inputs):
            return
        sigma, *mean = evaluate(*self.inputs)
        if (bad := sigma[~(np.isfinite(sigma) & ((sigma > 0) | (as_source & (sigma == 0))))]).size:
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
        return self.centre() + self.sigma * pm.Normal.dist(size=shape)

    def standard_form(self) -> tuple[ErrorLaw, Graph, Graph]:
        return standard_normal(), self.centre(), self.sigma


def standard_normal() -> Gaussian:
    return Gaussian(pt.constant(np.float64(1)))


class Scaled(ErrorLaw):
    """shift + scale × a draw of a `standard` law. A negative scale mirrors it."""

    def __init__(self, standard: ErrorLaw, shift: Graph, scale: Graph) -> None:
        self.standard = standard
        self.inputs = (shift, scale, *standard.inputs)
        self.has_normal_scores, self.one_family = standard.has_normal_scores, standard.one_family
        self.smallest_level = standard.smallest_level

    def bind(self, inputs: Sequence[Graph]) -> Self:
        law = super().bind(inputs)
        law.standard = self.standard.bind(inputs[2:])
        return law

    def standard_form(self) -> tuple[ErrorLaw, Graph, Graph]:
        return self.standard, self.inputs[0], self.inputs[1]

    def _inner(self, error: Graph) -> Graph:
        return (error - self.inputs[0]) * (1 / self.inputs[1])

    def _outer(self, inner: Graph) -> Graph:
        return self.inputs[0] + self.inputs[1] * inner

    def shape(self) -> tuple[int | None, ...]:
        return known_shape(self._outer(pt.zeros([n or 1 for n in self.standard.shape()])))

    def check(self, as_source: bool = False) -> None:
        self.standard.check()
        if is_data(*self.inputs[:2]) and not np.isfinite(evaluate(self._outer(1.0))[0]).all():
            raise ValueError("The parameters of errors must be finite.")

    def require_cdf(self) -> None:
        self.standard.require_cdf()

    def centre(self) -> Graph:
        return self._outer(self.standard.centre())

    def standardised(self, error: Graph) -> Graph:
        return self.standard.standardised(self._inner(error)) * pt.sign(self.inputs[1])

    def reach(self, level: Graph) -> Graph:
        return self.standard.reach(level)

    def extremeness(self, error: Graph) -> Graph:
        return self.standard.extremeness(self._inner(error))

    def surprise(self, extremeness: Graph) -> Graph:
        return self.standard.surprise(extremeness)

    def log_density(self, error: Graph) -> Graph:
        return self.standard.log_density(self._inner(error)) - pt.log(pt.abs(self.inputs[1]))

    def shortfall(self, error: Graph) -> Graph:
        return self.standard.shortfall(self._inner(error))

    def interval(self, level: Graph) -> tuple[Graph, Graph]:
        ends = [self._outer(end) for end in self.standard.interval(level)]
        return pt.minimum(*ends), pt.maximum(*ends)

    def edge_shortfall(self, level: Graph) -> Graph:
        return self.standard.edge_shortfall(level)

    def draw(self, shape: Graph) -> Graph:
        return self._outer(self.standard.draw(shape))
