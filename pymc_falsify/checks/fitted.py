"""The residuals of a term's best fit, and the part of the errors that fitting has removed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, applys_between

from pymc_falsify.errors.api import located
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.building import quick_building
from pymc_falsify.graph.contracts import Array, ForwardOp
from pymc_falsify.graph.draws import evaluate_draws, is_stochastic, model_terms
from pymc_falsify.graph.inputs import is_data
from pymc_falsify.rules import NMSE, Likelihood

#: Models that are looked at, unless their predictions would be more than `MAX_ELEMENTS` numbers.
N_MODELS, MAX_ELEMENTS = 200, 4_000_000
#: Models beyond the number of parameters, so that their differences span every direction.
SPARE_MODELS = 20
#: Along a direction in which the models spread this many standard deviations of the errors, the
#: data decide the fit. With less, a posterior is held there by its prior.
LEAST_SPREAD = 0.5


@dataclass(frozen=True)
class Fit:
    """Residuals as normal scores, which are independent under the stated errors before fitting."""

    #: Of the best model, shaped like the measurements, with NaN for the missing ones.
    scores: Array
    #: Orthonormal rows of that shape: the directions in which the parameters move the scores.
    directions: Array
    #: Whether the errors are bounds, as a falsifier's are.
    bounded: bool
    #: Whether the errors' size was stated, and not fitted or left open.
    size_is_stated: bool
    has_size: bool = True
    #: The simulator's input at each row of measurements, with a column per channel.
    signal: Array | None = None

    @classmethod
    def of(cls, rule: Any, predictions: Array, observed: Array, n_parameters: int) -> Self | None:
        """From the predictions of several good models, or None if there are no scores."""
        try:
            rule.errors.require_cdf()
        except TypeError:
            return None
        present = ~np.isnan(observed)
        scores = rule.normal_scores(predictions, observed).reshape(len(predictions), -1)
        scores = scores if present.all() else scores[:, present.ravel()]
        squares = np.einsum("nm,nm->n", scores, scores)
        order = np.argsort(squares, kind="stable")[: np.isfinite(squares).sum()]
        if not len(order):
            return None
        scores = scores[order if rule.exact else order[: 2 * (n_parameters + SPARE_MODELS)]]
        best = np.full(observed.shape, np.nan)
        best[present] = scores[0]
        scores -= scores.mean(axis=0)
        basis = _directions(scores, n_parameters, rule.exact)
        directions = np.zeros((len(basis), *observed.shape))
        directions[:, present] = basis
        has_size = not isinstance(rule, NMSE)
        return cls(best, directions, has_size and not rule.exact, has_size, has_size)

    @property
    def residuals(self) -> Array:
        """The scores at the least-squares fit, as far as the model is linear near it."""
        known = np.nan_to_num(self.scores)
        along = np.tensordot(self.directions, known, known.ndim)
        return self.scores - np.tensordot(along, self.directions, 1)


def _directions(scores: Array, n_parameters: int, exact: bool) -> Array:
    """The principal components of the centred `scores` that fitting takes out of the errors."""
    # A long record's own decomposition would need several copies of it.
    squares, mixes = np.linalg.eigh(scores @ scores.T)
    sizes = np.sqrt(squares[::-1].clip(0))
    # More components than parameters follow the model's curvature, but must leave some errors.
    most = max(n_parameters, min(scores.shape[1] // 2, 3 * n_parameters or SPARE_MODELS))
    count = min(np.count_nonzero(sizes > LEAST_SPREAD * np.sqrt(len(scores))), most)
    if not exact:
        # Survivors may crowd in a corner far from the least-squares fit, so spread says nothing.
        moving = np.count_nonzero(sizes > max(1e-6 * sizes[0], 1e-9))
        count = max(count, min(moving, n_parameters))
    return np.linalg.qr(scores.T @ mixes[:, ::-1][:, :count]).Q.T


def n_models(n_measurements: int, n_parameters: int) -> int:
    """How many models `Fit.of` should be given."""
    return max(min(N_MODELS, MAX_ELEMENTS // n_measurements), n_parameters + SPARE_MODELS)


@quick_building()
def _terms(model: pm.Model) -> dict[str, Any]:
    terms: dict[str, Any] = {
        name: (t.rule, t.prediction, t.observed) for name, t in model_terms(model).items()
    }
    for variable in model.observed_RVs:
        if found := located(variable, model.rvs_to_values[variable]):
            terms[variable.name] = (Likelihood(found[0]), *found[1:])
    return terms


def model_fits(model: pm.Model, values: Mapping[str, Array], accuracy: float) -> dict[str, Fit]:
    """For each term, or likelihood with a location, from these draws of the free variables."""
    fits = {}
    for name, (rule, prediction, observed) in _terms(model).items():
        if is_stochastic(prediction) or not is_data(observed):
            continue
        if fit := _fit(model, rule, prediction, evaluate(observed)[0], values, accuracy):
            fits[name] = fit
    return fits


def _fit(
    model: pm.Model,
    rule: Any,
    prediction: pt.TensorVariable,
    observed: Array,
    values: Mapping[str, Array],
    accuracy: float,
) -> Fit | None:
    used = {variable.name for variable in ancestors([prediction])}
    n_parameters = sum(values[rv.name][0].size for rv in model.free_RVs if rv.name in used)
    n_draws = len(next(iter(values.values())))
    rows = np.unique(np.linspace(0, n_draws - 1, n_models(observed.size, n_parameters)).astype(int))
    free = not is_data(*rule.inputs)
    shaped = prediction.type.shape == observed.shape
    graphs = [prediction if shaped else pt.broadcast_to(prediction, observed.shape)]
    if free:
        graphs += [rule.log_term(graphs[0], pt.constant(observed)).sum(), *rule.inputs]
    few = {name: array[rows] for name, array in values.items()}
    predictions, *rest = evaluate_draws(graphs, few, model, accuracy)
    if free:
        # One law for all draws, or a change of sigma would pass for a change of the prediction.
        likeliest = np.argmax(rest[0])
        rule = rule.bind([pt.constant(value[likeliest]) for value in rest[1:]])
    if (fit := Fit.of(rule, predictions, observed, n_parameters)) is None:
        return None
    signal = _signal(prediction, len(observed)) if observed.ndim else None
    return replace(fit, size_is_stated=fit.size_is_stated and not free, signal=signal)


def _signal(prediction: pt.TensorVariable, n_times: int) -> Array | None:
    for node in applys_between([], [prediction]):
        if isinstance(node.op, ForwardOp) and is_data(*node.inputs[2:]):
            signal = node.op.input_at_outputs(*evaluate(*node.inputs[2:]))
            if signal is not None and len(signal) == n_times:
                return signal
    return None
