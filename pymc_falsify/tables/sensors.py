"""Questions about a table of runs: what survives, which sensors decide, and what follows."""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr

from pymc_falsify import results
from pymc_falsify.errors.api import combine_errors
from pymc_falsify.graph.batching import BatchFunction
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import check_prob
from pymc_falsify.rules import ErrorBH, ErrorSidak
from pymc_falsify.tables import columns
from pymc_falsify.tables.columns import Runs

#: Each sensor left out is a pass over the table.
MAX_LEFT_OUT = 2000


def survivors(result: xr.DataTree) -> pd.DataFrame:
    """Every survivor of `falsify` once, under its row label, with its parameters.

    The last column, `posterior_weight`, adds up to 1. It is exact, whereas the `posterior` under
    a kernel is a resample.
    """
    runs = table_group(result, "runs")
    kept = runs.isel(run=runs["survives"].values)
    table = pd.DataFrame(index=kept.indexes["run"])
    if "parameters" in kept:
        table = pd.DataFrame(kept["parameters"].values, table.index, list(kept.parameter.values))
    table.insert(table.shape[1], "posterior_weight", kept["weight"].values, allow_duplicates=True)
    return table


def falsified_by(result: xr.DataTree) -> pd.DataFrame:
    """Which sensors falsify what, in a result of `falsify`.

    Returns
    -------
    pandas.DataFrame
        A row per sensor. `too_low` and `too_high` count the falsified runs that predict beyond
        its bounds, `share` is their share of all finished runs, and `alone` counts those that
        miss no other sensor. Diverged runs are not counted. Under the likelihood rules and `NMSE`
        the bounds are a yardstick, and do not decide the verdict.
    """
    sensors = table_group(result, "sensors")
    if "alone" not in sensors:
        raise ValueError("A Likelihood has no bounds to miss. Use a falsifier, such as ErrorSidak.")
    table = sensors[["observed", "too_low", "too_high", "alone"]].to_dataframe()
    n_finished = np.count_nonzero(~table_group(result, "runs")["failed"].values)
    return table.assign(share=(table["too_low"] + table["too_high"]) / n_finished)


def leave_one_out(predictions: Any, observed: Any, falsifier: Any) -> pd.DataFrame:
    """Falsify without each sensor in turn, and see whether the survivors predict it.

    The arguments are those of `falsify`. Runs that failed there are left out here too.

    Returns
    -------
    pandas.DataFrame
        A row per measured sensor: the `n_survivors` without it, the `minimum` and `maximum` of
        their predictions for it, and the range of readings from `lower` to `upper` that these
        allow, given the central φ of its error. It is `validated` if `observed` is in that range.
    """
    runs = Runs.matched(predictions, observed, falsifier)
    measured = runs.observed.to_numpy()
    present = np.flatnonzero(~np.isnan(measured))
    if falsifier.setting_name != "phi":
        raise ValueError(f"leave_one_out needs a rule with a phi, not {falsifier!r}.")
    if not 2 <= len(present) <= MAX_LEFT_OUT:
        raise ValueError(
            f"leave_one_out takes 2 to {MAX_LEFT_OUT:,} measurements, not {len(present):,}."
        )
    falsifier.check(measured)
    candidates = _hopeful(runs, falsifier)
    readings = _reading_limits(falsifier.errors, measured, falsifier.phi)
    rows = []
    for sensor in present:
        others = np.where(np.arange(len(measured)) == sensor, np.nan, measured)
        count, ends = 0, np.full((2, 2), np.nan)
        for _, block in candidates.blocks():
            if len(kept := block[falsifier.keeps(block, others)]):
                count += len(kept)
                lower, upper = (limit[:, sensor] for limit in readings(kept))
                ends[0] = np.fmin(ends[0], [kept[:, sensor].min(), np.fmin.reduce(lower)])
                ends[1] = np.fmax(ends[1], [kept[:, sensor].max(), np.fmax.reduce(upper)])
        rows.append((measured[sensor], count, *ends[:, 0], *ends[:, 1]))
    table = pd.DataFrame(
        rows,
        runs.observed.index[present].rename("sensor"),
        ["observed", "n_survivors", "minimum", "maximum", "lower", "upper"],
    )
    return table.assign(validated=table["observed"].between(table["lower"], table["upper"]))


def prediction_bounds(
    result: xr.DataTree, quantities: Any, model_error: Any = None, prob: float = 0.95
) -> pd.DataFrame:
    """What the survivors of `falsify` say about quantities that were not measured.

    Parameters
    ----------
    result : DataTree
    quantities : DataFrame, dict or array
        A row per run, matched as `falsify` matches `parameters`, and a column per quantity.
    model_error : source or list of sources, optional
        What to add to a prediction to get the truth, as `model` in `combine_errors`.
    prob : float
        The central share of each quantity's model error that its bounds allow for.

    Returns
    -------
    pandas.DataFrame
        A row per quantity: the survivors' weighted `mean`, their `minimum` and `maximum`, and the
        bounds `lower` and `upper`, which add the model error to these.
    """
    check_prob(prob)
    runs = table_group(result, "runs")
    survives = runs["survives"].values
    if not survives.any():
        raise results.ModelFalsified(results.read_record(result).message, result)
    frame = columns.as_table(quantities, "quantities")
    frame = frame.set_axis(columns.storable(frame.index))
    by_label = columns.has_row_labels(quantities)
    frame = columns.rows_like(frame, runs.indexes["run"], "quantities", by_label).iloc[survives]
    names = columns.names(frame.columns, "quantities")
    values = lower = upper = frame.to_numpy(dtype=float)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(
            f"The survivor {frame.index.tolist()[row]!r} has {values[row, column]} for "
            f"{names[column]!r}. Bounds without it could be too narrow."
        )
    if model_error is not None:
        errors = combine_errors(model=model_error)
        if errors.needs_observed:
            raise ValueError("These quantities have no measurement: use of_predicted.")
        order = pd.Index(names).get_indexer(errors.sensor_order(names))
        errors.check_fits((len(names),))
        limits = _reading_limits(errors, np.ones(len(names)), prob)(values[:, order])
        lower, upper = (limit[:, np.argsort(order)] for limit in limits)
    summaries = {
        "mean": runs["weight"].values[survives] @ values,
        "minimum": values.min(axis=0),
        "maximum": values.max(axis=0),
        "lower": lower.min(axis=0),
        "upper": upper.max(axis=0),
    }
    return pd.DataFrame(summaries, frame.columns.rename("quantity"))


def is_table(result: object) -> bool:
    return results.is_result(result) and "runs" in result.children  # type: ignore[attr-defined]


def table_group(result: xr.DataTree, name: str) -> xr.Dataset:
    if not is_table(result):
        raise ValueError("This needs the result of pf.falsify, on a table of runs.")
    return result[name].to_dataset()


def _reading_limits(errors: Any, measured: Array, prob: float) -> BatchFunction:
    """For each run, the interval of prediction − error that holds `prob`."""
    prediction = pt.tensor(dtype="float64", shape=measured.shape)
    law = errors.given(prediction, pt.constant(measured))
    lower, upper = law.interval(pt.constant(1 - prob, dtype="float64"))
    return BatchFunction([prediction], [prediction - upper, prediction - lower])


def _hopeful(runs: Runs, falsifier: Any) -> Runs:
    """The finished runs, less those that no one sensor's absence could save."""
    measured = runs.observed.to_numpy()
    present = ~np.isnan(measured)
    # The error rules reject any p-value below (1 − φ)/N, and still do with one sensor fewer. Under
    # correlated errors, though, one bad sensor lowers the p-values of the others too.
    level = (1 - falsifier.phi) / present.sum()
    widest = ErrorSidak(falsifier.errors, (1 - level) ** present.sum())
    hopeful = np.empty(len(runs), bool)
    for rows, block in runs.blocks():
        hopeful[rows] = ~(np.isnan(block) & present).any(axis=1)
        if type(falsifier) in (ErrorSidak, ErrorBH) and not falsifier.errors.correlated:
            hopeful[rows] &= np.logical_or(*widest.diagnose(block, measured)[2:]).sum(axis=1) <= 1
    return runs if hopeful.all() else Runs(runs.frame.iloc[hopeful], runs.columns, runs.observed)
