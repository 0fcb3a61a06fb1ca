"""Nadaraya-Watson kernel regression: Eqs. 32 to 34 of Dasgupta and Johnson."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pymc_falsify import results
from pymc_falsify.analysis.comparison import ClassPrior
from pymc_falsify.analysis.prediction import class_probabilities, for_class, posterior_of, predict
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import by_draw, model_terms
from pymc_falsify.weights import first_appearances

LEAST_EFFECTIVE_SIZE = 10


def kernel_regression(
    idata: xr.DataTree | Mapping[str, xr.DataTree],
    expression: Any,
    model: pm.Model | Mapping[str, pm.Model] | None = None,
    *,
    prior: ClassPrior = None,
) -> xr.Dataset:
    """The mean of an expression, with each survivor weighted by its falsifier's kernel.

    The kernel is that of the rule the result was sampled under: k_ES for `ErrorSidak`, k_EB for
    `ErrorBH`, and k_L for the likelihood rules. Draws from a kernel's own posterior carry those
    weights already, and are not weighted again. The arguments are those of `predict`: given one
    result per class, the regression runs across the classes.

    Returns
    -------
    xarray.Dataset
        The weighted `mean` and `sd`, and the Monte Carlo standard error `se` of that mean.

    Raises
    ------
    NotConverged
        If the kernel's weight rests on a few draws.
    """
    if isinstance(idata, xr.DataTree):
        classes = [(1.0, idata, expression, model)]
    else:
        classes = [
            (probability, idata[name], for_class(expression, name), for_class(model, name))
            for name, probability in class_probabilities(idata, prior).items()
        ]
    values, log_weights, class_errors = [], [], []
    for probability, result, own_expression, own_model in classes:
        first, copies = _distinct_draws(result)
        predicted = predict(result, own_expression, own_model)
        values.append(predicted.values.reshape(-1, *predicted.shape[2:])[first])
        log_kernel = _log_kernel(result, pm.modelcontext(own_model))[first]
        log_weights.append(np.log(probability * copies / copies.sum()) + log_kernel)
        class_errors.append(results.evidence(result).se)

    log_total = np.logaddexp.reduce(np.concatenate(log_weights))
    weights = [np.exp(own - log_total) for own in log_weights]
    effective = 1 / sum(own @ own for own in weights)
    if not effective >= LEAST_EFFECTIVE_SIZE:
        raise results.NotConverged(
            f"The kernel's weight rests on about {effective:.0f} draws. Take more draws, or sample "
            "with falsifier.kernel(), whose draws need no weights."
        )
    mean = sum(np.tensordot(w, v, 1) for w, v in zip(weights, values, strict=True))
    variance, squared_error = 0.0, 0.0
    for own, own_values, class_error in zip(weights, values, class_errors, strict=True):
        deviations = own_values - mean
        variance += np.tensordot(own, deviations**2, 1)
        squared_error += np.tensordot(own**2, deviations**2, 1)
        # An error in a class's evidence scales all of its weights together.
        squared_error += (class_error * np.tensordot(own, deviations, 1)) ** 2
    like = predicted.isel(chain=0, draw=0, drop=True)
    summaries = {"mean": mean, "sd": np.sqrt(variance), "se": np.sqrt(squared_error)}
    return xr.Dataset(
        {name: like.copy(data=summary) for name, summary in summaries.items()},
        attrs={"effective_size": float(effective)},
    )


def _distinct_draws(idata: xr.DataTree) -> tuple[Array, Array]:
    """Where each distinct draw first appears, and how often. Copies are not independent."""
    columns = [a.reshape(len(a), -1)[:, :8] for a in by_draw(posterior_of(idata)).values()]
    n = len(columns[0])
    if not any(column.dtype.kind == "f" for column in columns):
        return np.arange(n), np.ones(n)  # equal discrete draws need not be copies
    first, place = first_appearances(np.hstack(columns, dtype=float))
    return first, np.bincount(place)


def _log_kernel(idata: xr.DataTree, model: pm.Model) -> Array:
    identity = results.read_record(idata).identity
    kernels = [pt.constant(0.0)]
    for name, term in model_terms(model).items():
        if term.rule.exact:
            continue
        if results.describe_term(term.rule, evaluate(term.observed)[0]) not in identity:
            raise ValueError(
                f"The result was not sampled with this model's falsifier and data for {name!r}."
            )
        if term.rule.parts(term.prediction, term.observed).log_weight is None:
            kernels.append(term.rule.kernel().parts(term.prediction, term.observed).log_weight)
    return predict(idata, pt.add(*kernels), model).values.ravel()
