"""The ways to state errors, and the law that each one means."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_falsify.errors import families
from pymc_falsify.errors.arrays import labels_of
from pymc_falsify.errors.autoregressive import MAX_ORDER, Autoregressive
from pymc_falsify.errors.combined import CombinedErrors
from pymc_falsify.errors.dependent import PredictionDependent
from pymc_falsify.errors.distributions import (
    Distribution,
    holds_own_randomness,
    is_constant,
    narrowed,
)
from pymc_falsify.errors.labels import labels_in
from pymc_falsify.errors.laws import ErrorLaw, Errors, Gaussian, Graph, Scaled, standard_normal
from pymc_falsify.errors.multivariate import MultivariateNormal, MultivariateStudentT
from pymc_falsify.errors.sources import Basis, Source
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.inputs import as_floats, is_data, known_shape


def combine_errors(
    measurement: Any = None, model: Any = None, *, interval: str = "equal-tailed"
) -> Errors:
    """The errors of several independent sources, for any falsifier or `Likelihood`.

    The truth is measurement + U_measurement, and also prediction + ΣU_model. So the law of
    prediction − measurement is that of U_measurement − ΣU_model. It is found by quadrature.

    Parameters
    ----------
    measurement, model : source or list of sources
        A source is a Gaussian standard deviation, an unnamed PyMC distribution, `autoregressive`
        errors, or a function from the prediction to one of those. `of_measured`, `of_predicted`
        and `shared` each take a source and give one. A list holds several sources, whereas a NumPy
        array, or a distribution with array parameters, is one source with a value per sensor.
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
    own, models = (
        [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
        for given in (measurement, model)
    )
    if not own and not models:
        raise ValueError("combine_errors needs at least one source, in measurement= or model=.")

    def combined(*each: list[Source]) -> Errors:
        # A source that an inner call has already made a model error stays one.
        sources = [
            replace(source, sign=source.sign if index < len(own) else -1)
            for index, group in enumerate(each)
            for source in group
        ]
        if len(sources) == 1 and isinstance(law := sources[0].law, MultivariateStudentT):
            return law.times(np.float64(sources[0].sign))
        return CombinedErrors(sources, interval == "shortest")

    return _from_sources(combined, *own, *models)


def of_measured(errors: Any) -> Errors:
    """An error that is a fraction of the measured value: `of_measured(0.02)` is 2%, Gaussian.

    `errors` is the law of the fraction, which multiplies the value with its sign. The result is a
    source for `combine_errors`, and can also stand alone as a falsifier's `errors`.
    """
    return _relative(errors, "measured")


def of_predicted(errors: Any) -> Errors:
    """An error that is a fraction of each model's own predicted value. See `of_measured`."""
    return _relative(errors, "predicted")


def shared(source: Any) -> Errors:
    """A source for `combine_errors` that is drawn once for all the measurements of a term.

    With parameters per sensor, all sensors take the same quantile of their laws.

    Examples
    --------
    >>> bias = pf.shared(pf.of_predicted(pm.Uniform.dist(-0.05, 0.2)))
    >>> errors = pf.combine_errors(measurement=0.1, model=bias)
    """

    def drawn_once(sources: list[Source]) -> Errors:
        if any(own.law.correlated for own in sources):
            raise TypeError("shared takes a law of one value, not errors that are correlated.")
        return CombinedErrors([replace(own, shared=True) for own in sources])

    return _from_sources(drawn_once, source)


def autoregressive(sigma: Any, rho: Any) -> Errors:
    """Stationary Gaussian errors that are correlated along the first axis, at even steps.

    Each error is rho[0] times the last, plus rho[1] times the one before and so on, plus a fresh
    shock. Columns are independent series. Write NaN for a step that was not measured.

    Parameters
    ----------
    sigma : float, array_like or tensor
        The standard deviation of the errors themselves, not of the shocks.
    rho : float, tensor, or a list of them
        A single coefficient is the correlation between neighbours. Under `Likelihood`, `sigma` and
        `rho` may be free variables.

    Examples
    --------
    >>> falsifier = pf.ErrorSidak(pf.autoregressive(0.1, 0.9), phi=0.95)
    """
    scale = _sigma(sigma)
    if not isinstance(rho, list | tuple):
        rho = pt.atleast_1d(rho if isinstance(rho, Variable) else as_floats(rho, "rho"))
        rho = [rho[index] for index in range(min(known_shape(rho)[0] or 0, MAX_ORDER + 1))]
    coefficients = [
        pt.cast(c, "float64")
        if isinstance(c, Variable)
        else pt.constant(np.float64(as_floats(c, "rho")))
        for c in rho
    ]
    if not 0 < len(coefficients) <= MAX_ORDER or any(c.ndim for c in coefficients):
        raise ValueError(f"rho must be one number, or a list of 1 to {MAX_ORDER} numbers.")
    law = Autoregressive(scale.sigma, *coefficients)
    if any(map(holds_own_randomness, law.inputs)):
        raise TypeError(
            "sigma and rho must be numbers or named variables, not a .dist(). The series is "
            "Gaussian: to allow for outliers, add a heavy-tailed source with combine_errors."
        )
    law.labels = scale.labels
    law.check()
    return law


def as_law(errors: Any) -> Errors:
    """The law that a user means by `errors`."""
    if isinstance(errors, Errors):
        return errors
    if _is_function(errors):
        return PredictionDependent(lambda prediction: _of_function(errors(prediction)))
    if _is_distribution(errors) and families.is_one_draw(errors):
        return CombinedErrors(_sources(errors))
    law = _law(errors)
    law.check()
    return law


def located(variable: Graph, observed: Graph) -> tuple[Errors, Graph, Graph] | None:
    """An ordinary likelihood as errors, a prediction and measurements, if it has a location."""
    op = variable.owner.op
    if isinstance(op, pm.LogNormal):
        mean, sigma = op.dist_params(variable.owner)
        return Gaussian(narrowed(sigma)), mean, pt.log(observed)
    if isinstance(op, pm.MvNormal | pm.MvStudentT):
        law = _multivariate(variable)
        mean, *rest = law.inputs
        return law.bind([pt.constant(np.zeros(1)), *rest]), mean, observed
    if (form := families.of_family(variable)) is None or is_data(form[1]):
        return None
    standard = standard_normal() if isinstance(op, pm.Normal) else Distribution(form[0])
    return Scaled(standard, families.ZERO, -form[2]), form[1], observed


def _of_function(errors: Any) -> Errors:
    """A function's result, in a form whose quantiles need not be found again for each model."""
    if isinstance(errors, Errors):
        return errors
    [source] = _sources(errors)
    return CombinedErrors([source]) if source.shared else source.law


def _is_function(errors: Any) -> bool:
    return callable(errors) and not hasattr(errors, "dist")


def _is_distribution(errors: Any) -> bool:
    return isinstance(errors, Variable) and holds_own_randomness(errors)


def _sigma(errors: Any) -> Gaussian:
    if isinstance(errors, Variable):
        return Gaussian(errors.astype("float64"))
    if hasattr(errors, "dist"):
        raise TypeError(
            "errors must be a standard deviation or an unnamed PyMC distribution, such as "
            f"pm.Laplace.dist(0, 0.1), not {errors!r}."
        )
    sigma = as_floats(errors, "errors").astype(float)
    law = Gaussian(pt.constant(sigma.reshape(()) if sigma.shape == (1,) else sigma))
    law.labels = labels_of(errors)
    return law


def _law(errors: Any) -> Errors:
    """Of a standard deviation or a distribution, unchecked."""
    if not _is_distribution(errors):
        return _sigma(errors)
    op = errors.owner.op
    law: Errors
    if isinstance(op, pm.Normal):
        mean, sigma = map(narrowed, op.dist_params(errors.owner))
        unbiased = is_constant(mean) and not mean.ndim and not evaluate(mean)[0]
        law = Gaussian(sigma, None if unbiased else mean)
    elif isinstance(op, pm.MvNormal | pm.MvStudentT):
        law = _multivariate(errors)
    else:
        law = Distribution(errors)
    law.labels, law.partly_labelled = labels_in(errors)
    return law


def _multivariate(variable: Graph) -> MultivariateNormal:
    *nu, mean, matrix = variable.owner.op.dist_params(variable.owner)
    family = MultivariateStudentT if nu else MultivariateNormal
    return family(narrowed(mean, 1), narrowed(matrix, 2), *map(narrowed, nu))


def _sources(errors: Any) -> list[Source]:
    if isinstance(errors, CombinedErrors):
        return list(errors.sources)
    is_shared = False
    if isinstance(errors, Errors):
        law = errors
    elif _is_distribution(errors) and not isinstance(errors.owner.op, pm.MvNormal | pm.MvStudentT):
        law, is_shared = _standard_form(errors), families.is_one_draw(errors)
    else:
        law = _law(errors)
    law.check(as_source=True)
    return [Source(law, shared=is_shared, varies=not is_data(*law.inputs))]


def _standard_form(distribution: Graph) -> ErrorLaw:
    inner, shift, scale = families.without_arithmetic(distribution)
    standard: ErrorLaw
    if (form := families.of_family(inner)) is None:
        standard = Distribution(inner)
    else:
        draw, own_shift, own_scale = form
        if is_data(own_scale) and (evaluate(own_scale)[0] < 0).any():
            raise ValueError(
                "The parameters of errors are not valid. A scale must not be negative, and a "
                "lower bound must be below the upper one."
            )
        standard = (
            standard_normal() if isinstance(inner.owner.op, pm.Normal) else Distribution(draw)
        )
        shift, scale = shift + scale * own_shift, scale * own_scale
    law = Scaled(standard, *(pt.cast(value, "float64") for value in (shift, scale)))
    law.labels, law.partly_labelled = labels_in(distribution)
    return law


def _from_sources(build: Callable[..., Errors], *given: Any) -> Errors:
    """`build` of each argument's sources, or a function that builds them for each prediction."""
    found = [as_law(errors) if _is_function(errors) else errors for errors in given]
    known = [own if isinstance(own, PredictionDependent) else _sources(own) for own in found]
    if all(isinstance(own, list) for own in known):
        return build(*known)
    return PredictionDependent(
        lambda prediction: build(
            *(own if isinstance(own, list) else _sources(own.at(prediction)) for own in known)
        )
    )


def _relative(errors: Any, basis: Basis) -> Errors:
    def scaled(sources: list[Source]) -> Errors:
        if any(source.basis != "absolute" for source in sources):
            raise TypeError(f"of_{basis} takes one standard deviation or one distribution.")
        return CombinedErrors([replace(source, basis=basis) for source in sources])

    return _from_sources(scaled, errors)
