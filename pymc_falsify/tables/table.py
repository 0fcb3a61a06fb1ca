"""Falsify a finished table of runs."""

from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr

from pymc_falsify import results
from pymc_falsify.accumulator import WeightSums
from pymc_falsify.checks.fitted import Fit, n_models
from pymc_falsify.checks.statistics import check_all
from pymc_falsify.graph.batching import BatchFunction
from pymc_falsify.graph.contracts import Array
from pymc_falsify.misses import N_REPORTED, count_misses, describe_limits, describe_misses
from pymc_falsify.tables import columns
from pymc_falsify.tables.columns import Runs
from pymc_falsify.threads import thread_map
from pymc_falsify.weights import normalized, resample

#: The name of the term, in `observed_data`, `predictions` and `misses`.
TERM = "response"
#: The fewest equally weighted draws that stand for unequal weights.
LEAST_DRAWS = 4000
#: The draws' predictions are kept up to this many numbers, and then those of a random subset.
KEPT_ELEMENTS = 2_000_000
#: Finding a run's widening takes 46 passes, so only this many of the best are ranked by it.
SHORTLIST = 256


@dataclass
class _Scan:
    discrepancy: Array
    log_weight: Array
    failed: Array
    n_diverged: int
    #: By name, a value per sensor.
    sensors: dict[str, Array]


def falsify(
    predictions: Any,
    observed: Any,
    falsifier: Any,
    parameters: Any = None,
    *,
    random_seed: int | np.random.Generator | None = 0,
) -> xr.DataTree:
    """Keep the runs of a finished table that the measurements cannot reject.

    Parameters
    ----------
    predictions : DataFrame, dict or array
        A row per run and a column per sensor. A run with NaN at a measured sensor has failed: it
        gets no verdict and does not count in the evidence. An infinite prediction is falsified.
    observed : Series, dict or array
        A measurement per sensor, NaN if it is missing. Sensors are matched by name when both
        sides have names, and otherwise by position.
    falsifier : Falsifier or Likelihood
        Errors given per sensor without names are in the order of `observed`.
    parameters : DataFrame, dict or array, optional
        A row per run, matched by row label when both tables have labels.
    random_seed : int or Generator, default 0
        Turns a kernel's weights into equally weighted draws. No verdict or evidence uses it.

    Returns
    -------
    xarray.DataTree
        The survivors' parameters are its `posterior`, and `survivors` lists them with their
        labels and exact weights. When no run survives there is no `posterior`, and the groups
        `closest` and `misses` hold the nearest runs. `attrs["summary"]` says what was found.

    Examples
    --------
    >>> result = pf.falsify({"mid": [4.0, 5.1, 7.0]}, {"mid": 5.0}, pf.ErrorSidak(0.2))
    >>> pf.survivors(result).index.tolist()
    [1]
    """
    runs = Runs.matched(predictions, observed, falsifier)
    labels, values = _parameters(parameters, runs, columns.has_row_labels(predictions))
    measured = runs.observed.to_numpy()
    scan = _scan(runs, falsifier)
    finished = ~scan.failed
    if not finished.any():
        empty = runs.observed.index[np.isnan(runs.take(slice(1))[0]) & ~np.isnan(measured)]
        raise ValueError(
            f"Every run has a NaN in predictions, the first at the sensors {empty[:10].tolist()}, "
            "so none can be judged. To leave a sensor out, give NaN as its measurement."
        )

    if falsifier.exact:
        sums, identity = WeightSums(), results.make_identity([], [measured])
    else:
        sums = WeightSums.for_rule(falsifier, measured)
        identity = results.make_identity([results.describe_term(falsifier, measured)], [])
    weighted = falsifier.exact or falsifier.weighted
    sums.add(scan.log_weight[finished], None if weighted else scan.discrepancy[finished])
    record = results.Record("survives", "table", identity, n_diverged=scan.n_diverged)
    record.n_unfinished = record.n_shared_simulations = int(scan.failed.sum())

    survives = scan.log_weight > -np.inf
    weight = normalized(scan.log_weight) if survives.any() else np.zeros(len(runs))
    if survives.any():
        rng, draws = np.random.default_rng(random_seed), np.flatnonzero(survives)
        record.message = f"{len(draws):,} of {sums.n_drawn:,} runs survive."
        if weighted:
            draws = draws[resample(scan.log_weight[draws], max(len(draws), LEAST_DRAWS), rng)]
            record.message += f" Their weight rests on about {sums.effective:,.0f} of them."
        least, most = np.fmin.reduce(values.to_numpy(float)), np.fmax.reduce(values.to_numpy(float))
        held = values.iloc[np.flatnonzero(np.bincount(draws))]
        record.message += describe_limits(held, least, most, "the table")
        best = np.argmin(np.where(survives, scan.discrepancy, np.inf), keepdims=True)
        groups = {
            "posterior": _labelled(values, labels, draws, "draw").expand_dims(chain=[0]),
            "predictions": _predictions(runs, draws, rng),
        }
    else:
        best, misses, record.message = _nearest(runs, falsifier, scan)
        groups = {"closest": _labelled(values, labels, best, "candidate"), "misses": misses}
    if record.n_unfinished:
        record.message += (
            f" {record.n_unfinished:,} more failed (NaN), with no verdict, the first in row "
            f"{labels[scan.failed][:1].tolist()[0]!r}."
        )
    stats = sums.conclude(record, sums.n_survivors)
    stats.effective_size = sums.effective

    verdicts = {"survives": survives, "failed": scan.failed, "weight": weight}
    groups["runs"] = _runs({**verdicts, "discrepancy": scan.discrepancy}, values, labels)
    groups["sensors"] = _sensors(runs, falsifier, scan, best[:1])
    if fit := _fit(runs, falsifier, scan, values.shape[1]):
        record.residual_checks = check_all({TERM: fit}, bool(survives.any()))
        groups["sensors"]["score"] = "sensor", fit.residuals
    groups["observed_data"] = groups["sensors"][["observed"]].rename(observed=TERM)
    result = results.build(record, [stats], groups)
    result.attrs["summary"] = record.message
    return result


def is_table(result: object) -> bool:
    return results.is_result(result) and "runs" in result.children  # type: ignore[attr-defined]


def _parameters(parameters: Any, runs: Runs, labelled: bool) -> tuple[pd.Index, pd.DataFrame]:
    """The runs' labels, and their parameters under names that are text."""
    labels = runs.frame.index
    if parameters is None:
        return columns.storable(labels), pd.DataFrame(index=labels)
    by_label = labelled and columns.has_row_labels(parameters)
    frame = columns.as_table(parameters, "parameters")
    frame = columns.rows_like(frame, labels, "parameters", by_label)
    names = columns.names(frame.columns, "parameters")
    if columns.is_default(frame.columns):
        names = [f"parameter_{name}" for name in names]
    labels = frame.index if columns.is_default(labels) else labels
    return columns.storable(labels), frame.set_axis(names, axis=1)


def _scan(runs: Runs, falsifier: Any) -> _Scan:
    """One pass over the table: each run's verdict, and what each sensor had to do with it."""
    measured = runs.observed.to_numpy()
    present, n = ~np.isnan(measured), len(runs)
    sensors = {name: np.full(len(measured), np.nan) for name in ("minimum", "maximum")}
    if not falsifier.exact:
        sensors |= {name: np.zeros(len(measured), int) for name in ("too_low", "too_high", "alone")}
    scan = _Scan(np.empty(n), np.empty(n), np.zeros(n, bool), 0, sensors)
    for rows, block in runs.blocks():
        if falsifier.exact:
            discrepancy, _, log_weight = falsifier.scores(block, measured)
        else:
            discrepancy, log_weight, low, high = falsifier.diagnose(block, measured)
        scan.discrepancy[rows], scan.log_weight[rows] = discrepancy, log_weight
        suspects = np.flatnonzero(~np.isfinite(discrepancy))
        cells = block[suspects][:, present]
        failed = np.isnan(cells).any(axis=1)
        scan.failed[rows][suspects] = failed
        scan.n_diverged += int(np.isinf(cells[~failed]).any(axis=1).sum())

        survives = log_weight > -np.inf
        if survives.any():
            kept = block if survives.all() else block[survives]
            least, most = thread_map(methodcaller("reduce", kept), [np.fmin, np.fmax])
            np.fmin(sensors["minimum"], least, out=sensors["minimum"])
            np.fmax(sensors["maximum"], most, out=sensors["maximum"])
        if not falsifier.exact:
            # A diverged run may have no bounds, and says nothing about the sensors.
            falsified = ~survives & np.isfinite(discrepancy)
            counts = count_misses(low[falsified], high[falsified])
            for name, count in zip(("too_low", "too_high", "alone"), counts, strict=True):
                sensors[name] += count
    scan.discrepancy[scan.failed] = np.nan
    return scan


def _fit(runs: Runs, falsifier: Any, scan: _Scan, n_parameters: int) -> Fit | None:
    """The residuals to check, from the runs that fit best."""
    measured = runs.observed.to_numpy()
    count = min(n_models(len(measured), n_parameters), len(runs))
    rows = np.sort(np.argpartition(scan.discrepancy, count - 1)[:count])
    return Fit.of(falsifier, runs.take(rows), measured, n_parameters)


def _nearest(runs: Runs, falsifier: Any, scan: _Scan) -> tuple[Array, xr.Dataset, str]:
    """The rows of the runs that come closest to surviving, their misses, and a sentence."""
    measured, distance = runs.observed.to_numpy(), scan.discrepancy
    if falsifier.exact:  # whose likelihoods are all zero, and say nothing about distance
        model = pt.tensor(dtype="float64", shape=measured.shape)
        worst = BatchFunction([model], [abs(falsifier.misfit(model, pt.constant(measured))).max()])
        distance = np.concatenate([worst(block)[0] for _, block in runs.blocks()])
    finished = np.flatnonzero(~scan.failed)
    size = int(np.clip(columns.BLOCK_ELEMENTS // len(measured), N_REPORTED, SHORTLIST))
    rows = finished[np.argsort(distance[finished], kind="stable")[:size]]
    sensors = {"sensor": runs.observed.index.to_numpy(object)}
    if falsifier.exact:
        rows = rows[:N_REPORTED]
        residuals = {f"{TERM}_residual": (["candidate", "sensor"], runs.take(rows) - measured)}
        return rows, xr.Dataset(residuals, sensors), "See the result's `closest` group."
    terms = [(TERM, falsifier, runs.take(rows), measured)]
    with np.errstate(invalid="ignore"):  # a diverged run may be among them
        order, misses, sentence = describe_misses(terms, {TERM: ["sensor"]}, sensors["sensor"])
    return rows[order], misses.assign_coords(sensors), sentence


def _labelled(parameters: pd.DataFrame, labels: pd.Index, rows: Array, dim: str) -> xr.Dataset:
    """The parameters of these rows. Without any, a run's only parameter is its row number."""
    variables: dict[str, Any] = {}
    for name, column in parameters.items():
        # netCDF reads a slash as a path, and the other names are taken by coordinates.
        key = str(name).replace("/", "_").strip()
        while key in ("", ".", "chain", "draw", "candidate", "run", *variables):
            key += "_"
        variables[key] = (dim, column.to_numpy()[rows], {"long_name": name})
    coords = {dim: np.arange(len(rows)), "run": (dim, labels.to_numpy()[rows])}
    return xr.Dataset(variables or {"row": (dim, rows)}, coords)


def _predictions(runs: Runs, draws: Array, rng: np.random.Generator) -> xr.Dataset:
    most = max(KEPT_ELEMENTS // len(runs.observed), 100)
    kept = np.arange(len(draws))
    if len(draws) > most:
        kept = np.sort(rng.choice(len(draws), most, replace=False))
    coords = {"chain": [0], "draw": kept, "sensor": runs.observed.index.to_numpy(object)}
    return xr.Dataset({TERM: (list(coords), runs.take(draws[kept])[None])}, coords)


def _runs(verdicts: dict[str, Array], parameters: pd.DataFrame, labels: pd.Index) -> xr.Dataset:
    group = xr.Dataset(
        {name: ("run", values) for name, values in verdicts.items()}, {"run": labels.to_numpy()}
    )
    if parameters.shape[1]:
        group["parameters"] = (["run", "parameter"], parameters.to_numpy(dtype=float, copy=True))
        group.coords["parameter"] = parameters.columns.to_numpy(object)
    return group


def _sensors(runs: Runs, falsifier: Any, scan: _Scan, best: Array) -> xr.Dataset:
    measured, prediction = runs.observed.to_numpy(copy=True), runs.take(best)[0]
    values = {"observed": measured, "best": prediction, **scan.sensors}
    if not falsifier.exact:
        values["lower"], values["upper"] = map(np.array, falsifier.bounds(prediction, measured))
    return xr.Dataset(
        {name: ("sensor", value) for name, value in values.items()},
        {"sensor": runs.observed.index.to_numpy(object)},
    )
