"""What the survivors say about quantities that were not measured."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pymc_falsify import results
from pymc_falsify.analysis.extremes import extreme_values
from pymc_falsify.analysis.prediction import as_expression, predict, recall_runs
from pymc_falsify.analysis.surviving_set import SurvivingSet
from pymc_falsify.analysis.verdicts import entry_names, model_of, require_survivors
from pymc_falsify.errors.api import combine_errors
from pymc_falsify.errors.laws import ErrorLaw, Graph
from pymc_falsify.graph.batching import BatchFunction
from pymc_falsify.graph.calls import one_call
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import by_draw, is_stochastic, model_terms
from pymc_falsify.graph.inputs import as_floats, check_prob
from pymc_falsify.simulators.emulator.stored import emulated_as_in
from pymc_falsify.tables import columns
from pymc_falsify.tables.table import is_table
from pymc_falsify.weights import first_appearances

#: Of a sampled result. Each takes two searches.
MAX_QUANTITIES = 2000


def prediction_bounds(
    result: xr.DataTree,
    quantities: Any,
    model_error: Any = None,
    prob: float = 0.95,
    *,
    model: pm.Model | None = None,
) -> pd.DataFrame:
    """The range of each quantity over all survivors, which holds the truth with probability φ.

    Parameters
    ----------
    result : DataTree
        From `falsify`, or from a sampler.
    quantities : table or expression
        For a table's result: a row per run, matched as `falsify` matches `parameters`, and a column
        per quantity. For a sampled one: an expression as in `predict`, or a dict or list of them.
    model_error : source or list of sources, optional
        What to add to a prediction to get the truth, as `model` in `combine_errors`.
    prob : float
        The central share of each quantity's model error that its bounds allow for.
    model : pm.Model, optional
        The one that was sampled; by default the one in context.

    Returns
    -------
    pandas.DataFrame
        A row per quantity: the survivors' weighted `mean`, their `minimum` and `maximum`, and the
        bounds `lower` and `upper`, which add the model error to these. For a sampled result the
        extremes are those of the whole surviving set, found by optimisation, and may be infinite.
    """
    check_prob(prob)
    _refuse_model(model_error)
    found = _Quantities.of(result, quantities, model)
    law = _ModelError(model_error, found.labels)
    if found.extremes is None:
        raise ValueError(
            "Only falsifiers of a deterministic prediction leave a surviving set with bounds, and "
            "this model has none. For a credible band, use pf.bands(pf.predict(...))."
        )
    extremes = found.extremes()
    values, level = np.vstack([found.values, extremes]), pt.constant(np.float64(1 - prob))
    lower = law.apply(values, lambda law, g: g - law.interval(level)[1], values)
    upper = law.apply(values, lambda law, g: g - law.interval(level)[0], values)
    summaries = {
        "mean": found.weights @ found.values,
        "minimum": extremes[0],
        "maximum": extremes[1],
        "lower": lower.min(axis=0),
        "upper": upper.max(axis=0),
    }
    return pd.DataFrame(summaries, found.labels)


def exceedance(
    result: xr.DataTree,
    quantities: Any,
    limit: Any,
    model_error: Any = None,
    *,
    model: pm.Model | None = None,
    below: bool = False,
) -> pd.DataFrame:
    """The probability that each quantity passes its limit, model error included.

    The other arguments are those of `prediction_bounds`.

    Parameters
    ----------
    limit : float, array, dict or Series
        One for all quantities, or one for each, in order or by name.
    below : bool
        Whether the danger is to fall below the limit, as for a capacity, and not to rise above it.

    Returns
    -------
    pandas.DataFrame
        A row per quantity. `probability` is the mean over the survivors, and so rests on the prior.
        `worst` is that of the least favourable survivor, which does not. It is NaN for a sampled
        model that has no surviving set, such as one with a likelihood alone.
    """
    _refuse_model(model_error)
    found = _Quantities.of(result, quantities, model)
    law, limits = _ModelError(model_error, found.labels), _limits(limit, found.labels)
    values = found.values if found.extremes is None else np.vstack([found.values, found.extremes()])

    def chance(errors: ErrorLaw, prediction: Graph) -> Graph:
        # The truth is the prediction less its error.
        score = errors.normal_score(prediction - limits[law.order])
        return pt.erfc((score if below else -score) / np.sqrt(2)) / 2

    chances = law.apply(values, chance, values < limits if below else values > limits)
    summaries = {
        "probability": np.clip(found.weights @ chances[: len(found.weights)], 0, 1),
        "worst": np.nan if found.extremes is None else chances.max(axis=0),
    }
    return pd.DataFrame(summaries, found.labels)


def _refuse_model(model_error: Any) -> None:
    if isinstance(model_error, pm.Model):
        raise TypeError("That argument is model_error. Pass the PyMC model by name, as model=.")


@dataclass(frozen=True)
class _Quantities:
    labels: pd.Index
    #: A row per survivor or draw.
    values: Array
    weights: Array
    #: Finds the minima and maxima, if there is a set to take them over.
    extremes: Callable[[], Array] | None

    @staticmethod
    def of(result: xr.DataTree, quantities: Any, model: pm.Model | None) -> "_Quantities":
        require_survivors(result)
        if is_table(result):
            return _of_table(result["runs"].to_dataset(), quantities)
        return _of_draws(result, quantities, model_of(model))


def _of_table(runs: xr.Dataset, quantities: Any) -> _Quantities:
    survives = runs["survives"].values
    if isinstance(quantities, str):
        raise TypeError("A table's result needs quantities as a table, with a row per run.")
    frame = columns.as_table(quantities, "quantities")
    frame = frame.set_axis(columns.storable(frame.index))
    by_label = columns.has_row_labels(quantities)
    frame = columns.rows_like(frame, runs.indexes["run"], "quantities", by_label).iloc[survives]
    values = frame.to_numpy(dtype=float)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(
            f"The survivor {frame.index.tolist()[row]!r} has {values[row, column]} for "
            f"{str(frame.columns[column])!r}. Bounds without it could be too narrow."
        )
    extremes = np.array([values.min(axis=0), values.max(axis=0)])
    labels = pd.Index(frame.columns.tolist(), name="quantity", tupleize_cols=False)
    return _Quantities(labels, values, runs["weight"].values[survives], lambda: extremes)


@one_call()
def _of_draws(result: xr.DataTree, quantities: Any, model: pm.Model) -> _Quantities:
    if isinstance(quantities, pd.DataFrame | pd.Series | np.ndarray | xr.DataArray):
        raise TypeError(
            "A sampled result needs quantities as an expression of the model's variables, as in "
            "pf.predict, since its extremes lie beyond the draws."
        )
    if isinstance(quantities, list | tuple):
        quantities = {q if isinstance(q, str) else i: q for i, q in enumerate(quantities)}
    given = quantities if isinstance(quantities, Mapping) else {None: quantities}
    predicted = {name: predict(result, own, model) for name, own in given.items()}
    labels = [label for name, array in predicted.items() for label in _labels(name, array)]
    flat = [array.values.reshape(np.prod(array.shape[:2]), -1) for array in predicted.values()]
    values = np.hstack(flat, dtype=float)
    if not (finite := np.isfinite(values).all(axis=1)).all():
        raise ValueError(
            f"{np.count_nonzero(~finite):,} of {len(values):,} draws give NaN or infinity for a "
            "quantity. An answer without them could be unsafe."
        )

    @one_call()
    def extremes() -> Array:
        if len(labels) > MAX_QUANTITIES:
            raise ValueError(
                f"That is {len(labels):,} quantities, and the limit is {MAX_QUANTITIES:,}. "
                "Take fewer, or their largest with .max()."
            )
        graphs = [as_expression(own, model)[0].astype("float64").ravel() for own in given.values()]
        used = [*graphs, *model.observed_RVs, *model.potentials]
        recall_runs(result, used)
        with emulated_as_in(result, used):
            return _search(result, model, pt.concatenate(graphs))

    terms = [term for term in model_terms(model).values() if not term.rule.exact]
    bounded = terms and not any(is_stochastic(rv) for rv in model.observed_RVs)
    index = pd.Index(labels, name="quantity", tupleize_cols=False)
    weights = np.full(len(values), 1 / len(values))
    return _Quantities(index, values, weights, extremes if bounded else None)


def _search(result: xr.DataTree, model: pm.Model, quantities: Graph) -> Array:
    record = results.read_record(result) if results.is_result(result) else None
    region = SurvivingSet(model, quantities, record.solver_accuracy if record else 1.0)
    if record and (difference := results.identity_difference(record.identity, region.identity)):
        raise ValueError(f"The result was not sampled from this model as it is now: {difference}.")
    points = region.space.points_of(by_draw(result["posterior"].to_dataset()))
    points = points[np.sort(first_appearances(points)[0])]
    # A transform's rounding may move a draw across a bound, but not many.
    if (alive := region.survives(points)).mean() < 0.9:
        raise ValueError(
            f"This model falsifies {np.count_nonzero(~alive):,} of the result's draws. Pass the "
            "model that was sampled, with the same data."
        )
    extremes, reached = extreme_values(region, points[alive])
    if region.beyond_emulators(reached, points[alive]).any():
        raise results.NotConverged(
            "The surviving set reaches far beyond the draws, where the emulator has no runs, so "
            "its extremes are not known. Narrow the priors, or bound them with pm.Truncated, and "
            "sample again. For the range of the draws, use pf.bands(pf.predict(...))."
        )
    return extremes


def _labels(name: Any, predicted: xr.DataArray) -> list[Any]:
    """A lone vector is labelled by its coordinate, and anything else as ArviZ would."""
    if name is None and predicted.ndim == 3:
        return predicted[predicted.dims[2]].values.tolist()
    return entry_names(predicted.name if name is None else name, predicted, 2)


def _limits(limit: Any, labels: pd.Index) -> Array:
    names = columns.names(labels, "quantities")
    if isinstance(limit, Mapping | pd.Series):
        by_name = {str(name): value for name, value in limit.items()}
        if absent := [name for name in names if name not in by_name]:
            raise ValueError(f"limit has no value for the quantities {absent[:10]}.")
        limit = [by_name[name] for name in names]
    limits = as_floats(limit, "limit").astype(float).ravel()
    if limits.size not in (1, len(names)) or np.isnan(limits).any():
        raise ValueError(f"limit must be one number, or one for each of {len(names)} quantities.")
    return np.broadcast_to(limits, len(names))


class _ModelError:
    """The law of prediction − truth, for each quantity alone."""

    def __init__(self, source: Any, labels: pd.Index) -> None:
        self.errors = None if source is None else combine_errors(model=source)
        names = columns.names(labels, "quantities")
        #: The quantities in the order of the errors.
        self.order = np.arange(len(names))
        if self.errors is not None:
            if self.errors.needs_observed:
                raise ValueError("These quantities have no measurement: use of_predicted.")
            self.order = pd.Index(names).get_indexer(self.errors.sensor_order(names))
            self.errors.check_fits((len(names),))

    def apply(self, values: Array, graph: Callable[..., Graph], certain: Array) -> Array:
        """`graph` of the law and each row, or `certain` where there is no error to speak of."""
        if self.errors is None:
            return certain.astype(float)
        prediction = pt.tensor(dtype="float64", shape=values.shape[1:])
        law = self.errors.given(prediction, pt.constant(np.ones(values.shape[1])))
        finite = np.where(np.isfinite(values), values, 1)[:, self.order]
        found = BatchFunction([prediction], [graph(law, prediction)])(finite)[0]
        found = found[:, np.argsort(self.order)]
        return np.where(np.isfinite(values) & ~np.isnan(found), found, certain)
