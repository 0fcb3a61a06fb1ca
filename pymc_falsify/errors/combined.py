"""Errors from several sources: U_measurement − ΣU_model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Literal, Self

import numpy as np
import pytensor.tensor as pt

from pymc_falsify.errors import convolution
from pymc_falsify.errors.arrays import as_measurements, is_reordering
from pymc_falsify.errors.distributions import as_law
from pymc_falsify.errors.laws import ErrorLaw, Errors, Gaussian, Graph, NormalScores
from pymc_falsify.errors.tabulated import Table
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import as_floats, is_data
from pymc_falsify.graph.memo import Memo, digest
from pymc_falsify.graph.ops import Computed

#: Each different law is a numerical convolution of a few milliseconds.
MAX_LAWS = 2000

type Basis = Literal["absolute", "measured", "predicted"]


@dataclass(frozen=True)
class Source:
    """One source of error: `sign` times a draw of `law` times the value that `basis` names."""

    law: ErrorLaw
    basis: Basis = "absolute"
    sign: int = 1

    def factor(self, prediction: Graph, observed: Graph) -> Graph | int:
        if self.basis == "measured":
            return self.sign * pt.switch(pt.isnan(observed), 1, observed)
        return self.sign * prediction if self.basis == "predicted" else self.sign


def combine_errors(
    measurement: Any = None, model: Any = None, *, interval: str = "equal-tailed"
) -> "CombinedErrors":
    """The errors of several independent sources, for any falsifier or `Likelihood`.

    The truth is measurement + U_measurement, and also prediction + ΣU_model. So the law of
    prediction − measurement is that of U_measurement − ΣU_model. It is found by quadrature.

    Parameters
    ----------
    measurement, model : source or list of sources
        A source is a Gaussian standard deviation, an unnamed PyMC distribution, or either inside
        `of_measured` or `of_predicted`. A list holds several sources, whereas a NumPy array, or a
        distribution with array parameters, is one source with a value per sensor.
    interval : {"equal-tailed", "shortest"}
        Which interval of a given probability bounds a residual. They differ for skewed laws.

    Examples
    --------
    >>> errors = pf.combine_errors(
    ...     measurement=0.5,
    ...     model=[pm.Uniform.dist(-1, 3), pf.of_predicted(pm.Uniform.dist(-0.05, 0.1))],
    ... )
    >>> lower, upper = errors.bounds(0.95, observed=[20, 80])
    """
    if interval not in ("equal-tailed", "shortest"):
        raise ValueError(f"interval must be 'equal-tailed' or 'shortest', not {interval!r}.")
    sources = [*_sources(measurement, 1), *_sources(model, -1)]
    if not sources:
        raise ValueError("combine_errors needs at least one source, in measurement= or model=.")
    return CombinedErrors(sources, interval == "shortest")


def of_measured(errors: Any) -> "CombinedErrors":
    """An error that is a fraction of the measured value: `of_measured(0.02)` is 2%, Gaussian.

    `errors` is the law of the fraction, which multiplies the value with its sign. The result is a
    source for `combine_errors`, and can also stand alone as a falsifier's `errors`.
    """
    return _relative(errors, "measured")


def of_predicted(errors: Any) -> "CombinedErrors":
    """An error that is a fraction of each model's own predicted value. See `of_measured`."""
    return _relative(errors, "predicted")


def _relative(errors: Any, basis: Basis) -> "CombinedErrors":
    law = as_law(errors)
    if not isinstance(law, ErrorLaw):
        raise TypeError(f"of_{basis} takes one standard deviation or one distribution.")
    return CombinedErrors([Source(law, basis)], shortest=False)


def _sources(given: Any, sign: int) -> list[Source]:
    if given is None:
        return []
    laws = map(as_law, given if isinstance(given, list | tuple) else [given])
    return [
        replace(source, sign=sign * source.sign)
        for law in laws
        for source in (law.sources if isinstance(law, CombinedErrors) else [Source(law)])  # type: ignore[arg-type]
    ]


class CombinedErrors(Errors):
    """The result of `combine_errors`."""

    def __init__(self, sources: Sequence[Source], shortest: bool) -> None:
        self.sources = tuple(sources)
        self.shortest = shortest
        self.inputs = tuple(value for source in sources for value in source.law.inputs)
        self.bases = {source.basis for source in sources}
        self.needs_observed = "measured" in self.bases
        self._gaussian = all(isinstance(source.law, Gaussian) for source in sources)
        self._tables = Memo(4)
        self.shape()
        self.labels = max((source.law.labels for source in sources), key=len)
        self.partly_labelled = any(
            not source.law.labels and set(source.law.shape()) - {1} for source in sources
        )
        if any(is_reordering(source.law.labels, self.labels) for source in sources):
            raise ValueError("The sources of error list their sensors in different orders.")
        if not self._gaussian:
            self.smallest_level = 1e-11
            for source in sources:
                source.law.require_cdf()
            if not is_data(*self.inputs):
                raise ValueError(
                    "Sources of error can depend on a free variable only if all are Gaussian."
                )

    def bounds(
        self, probability: float, *, observed: Any = None, prediction: Any = None
    ) -> tuple[Array, Array]:
        """The interval that holds `probability` of prediction − measurement, at each sensor.

        Parameters
        ----------
        probability : float
            For `ErrorSidak` with N measurements, that is φ^(1/N).
        observed, prediction : array_like, optional
            Needed where a source is a fraction of them. `prediction` defaults to `observed`.
        """
        if not self.smallest_level < 1 - probability < 1:
            raise ValueError(f"probability must be between 0 and 1, not {probability}.")
        if observed is None and (self.needs_observed or prediction is None):
            if self.bases != {"absolute"}:
                raise ValueError("Some errors are a fraction of the values: pass observed=.")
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

    def bind(self, inputs: Sequence[Graph]) -> Self:
        errors = super().bind(inputs)
        rest = iter(inputs)
        errors.sources = tuple(
            replace(source, law=source.law.bind([next(rest) for _ in source.law.inputs]))
            for source in self.sources
        )
        return errors

    def given(self, prediction: Graph, observed: Graph) -> ErrorLaw:
        if not self._gaussian:
            return Tabulated(self, prediction, observed)
        terms = [(source.factor(prediction, observed), source.law) for source in self.sources]
        variance = sum(pt.sqr(factor * law.inputs[0]) for factor, law in terms)
        means = [factor * law.centre() for factor, law in terms if len(law.inputs) > 1]
        return Gaussian(pt.sqrt(variance), pt.add(*means) if means else None)

    def shape(self) -> tuple[int | None, ...]:
        shapes = [tuple(n or 1 for n in source.law.shape()) for source in self.sources]
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            raise ValueError(f"The sources of error have shapes {shapes}, which differ.") from None

    def check(self) -> None:
        for source in self.sources:
            source.law.check()

    def check_values(self, observed: Array) -> None:
        if "absolute" not in self.bases and (observed == 0).any():
            raise ValueError(
                f"observed{np.argwhere(observed == 0)[0].tolist()} is 0, where an error that is "
                "only a fraction of the value has no width. Add an absolute source."
            )
        per_measurement = self.bases >= {"measured", "predicted"}
        count = observed.size if per_measurement else np.prod(self.shape())  # type: ignore[arg-type]
        if count > MAX_LAWS and not self._gaussian:
            raise ValueError(
                f"These sources make {count:,} different laws, and the limit is {MAX_LAWS:,}. "
                "Give parameters per sensor, and use only one of of_measured and of_predicted."
            )

    def table(self, observed: Array, values: Sequence[Array]) -> Table:
        """The laws, at these values of the inputs."""
        both = self.bases >= {"measured", "predicted"}

        def build() -> Table:
            sources = self.bind([pt.constant(value) for value in values]).sources
            zero = np.zeros_like(convolution.SCORES)
            absolute, measured, predicted = (
                reduce(_add, [_quantiles(s, observed.ndim) for s in sources if s.basis == b], zero)
                for b in ("absolute", "measured", "predicted")
            )
            if both:
                absolute = _add(absolute, _scaled(measured, np.nan_to_num(observed, nan=1)))
            varying = predicted if "predicted" in self.bases else measured
            return Table(absolute, varying, self.shortest)

        return self._tables.get(digest(observed if both else observed.ndim, *values), build)

    def __repr__(self) -> str:
        interval = "shortest" if self.shortest else "equal-tailed"
        return f"CombinedErrors({len(self.sources)} sources, {interval})"


def _add(first: Array, second: Array) -> Array:
    return np.vectorize(convolution.add, signature="(n),(n)->(n)")(first, second)


def _scaled(quantiles: Array, factor: Array | int) -> Array:
    return np.vectorize(convolution.scaled, signature="(n),()->(n)")(quantiles, factor)


def _quantiles(source: Source, ndim: int) -> Array:
    """A source's quantiles, along a last axis."""
    scores = convolution.COARSE_SCORES
    outer = np.reshape(-scores[scores <= 0], (-1,) + (1,) * ndim)
    lower, upper = evaluate(*source.law.interval(pt.erfc(outer / np.sqrt(2))))
    coarse = np.maximum.accumulate(np.concatenate([lower, upper[-2::-1]]))
    fine = np.apply_along_axis(partial(convolution.refined, scores), -1, np.moveaxis(coarse, 0, -1))
    return _scaled(fine, source.sign)


class Tabulated(NormalScores):
    """Combined errors that have no closed form, for one prediction of given measurements."""

    slack = 1e-3

    def __init__(self, errors: CombinedErrors, prediction: Graph, observed: Graph) -> None:
        self._errors = errors
        if errors.bases == {"absolute"} and None not in observed.type.shape:
            observed = pt.constant(np.zeros(observed.type.shape))  # so that thresholds fold
        value = prediction if "predicted" in errors.bases else observed
        self.inputs = (value, observed, *errors.inputs)

    def _look_up(self, method: Callable[..., Array], argument: Graph) -> Graph:
        # A copy without graphs, so that the Op holds no part of the model.
        errors = self._errors.bind([value.type() for value in self._errors.inputs])

        def look_up(argument: Array, value: Array, observed: Array, *values: Array) -> list[Array]:
            result = method(errors.table(observed, values), argument, value)
            return [np.broadcast_to(result, np.broadcast_shapes(result.shape, value.shape))]

        return Computed(look_up, [(argument + self.inputs[1]).type.shape])(argument, *self.inputs)

    def shape(self) -> tuple[int | None, ...]:
        return self._errors.shape()

    def centre(self) -> Graph:
        return self._look_up(Table.error, pt.constant(0.0, dtype="float64"))

    def standardised(self, error: Graph) -> Graph:
        return self._look_up(Table.score, error)

    def log_density(self, error: Graph) -> Graph:
        return self._look_up(Table.log_density, error)

    def shortfall(self, error: Graph) -> Graph:
        return self._look_up(Table.shortfall, error)

    def interval(self, level: Graph) -> tuple[Graph, Graph]:
        reach = self.reach(level)
        return self._look_up(Table.error, -reach), self._look_up(Table.error, reach)

    def draw(self, shape: Graph) -> Graph:
        value, observed, *inputs = self.inputs
        sources = self._errors.bind(inputs).sources
        return sum(source.factor(value, observed) * source.law.draw(shape) for source in sources)
