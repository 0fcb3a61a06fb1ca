"""Which models survive, and which sensors falsify the others, for tables and sampled results."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_falsify import results
from pymc_falsify.graph.calls import one_call
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import labelled
from pymc_falsify.graph.space import Space
from pymc_falsify.graph.stand_ins import standing_in
from pymc_falsify.graph.target import Target
from pymc_falsify.misses import count_misses, describe_limits
from pymc_falsify.simulators.emulator.stored import stand_ins_of
from pymc_falsify.tables.columns import BLOCK_ELEMENTS
from pymc_falsify.tables.table import is_table
from pymc_falsify.weights import first_appearances

#: Prior draws that stand for a sampled class, with a cheap simulator and with a costly one.
N_PRIOR_DRAWS = 4000, 200
_NO_BOUNDS = "A Likelihood has no bounds to miss. Use a falsifier, such as ErrorSidak."


def survivors(result: xr.DataTree, model: pm.Model | None = None) -> pd.DataFrame:
    """Every survivor once, with its parameters.

    Parameters
    ----------
    result : DataTree
        From `falsify`, whose runs keep their row labels, or from a sampler, whose distinct draws
        are numbered in the order of the chains.
    model : pm.Model, optional
        By default the one in context, if any. With it, a sampled result lists only the free
        variables, and is checked against the limits of their priors.

    Returns
    -------
    pandas.DataFrame
        The last column, `posterior_weight`, adds up to 1. For a table it is exact, whereas the
        `posterior` under a kernel is a resample. `attrs["summary"]` says whether the survivors all
        lie at a limit of the table or the prior.
    """
    if is_table(result):
        runs = result["runs"].to_dataset()
        kept = runs.isel(run=runs["survives"].values)
        table, weights = pd.DataFrame(index=kept.indexes["run"]), kept["weight"].values
        if "parameters" in kept:
            names = list(kept["parameter"].values)
            table = pd.DataFrame(kept["parameters"].values, table.index, names)
        summary = results.read_record(result).message
    else:
        table, weights, summary = _distinct_draws(result, _in_context(model))
    table.insert(table.shape[1], "posterior_weight", weights, allow_duplicates=True)
    table.attrs["summary"] = summary
    return table


def falsified_by(result: xr.DataTree, model: pm.Model | None = None) -> pd.DataFrame:
    """Which sensors falsify what.

    Parameters
    ----------
    result : DataTree
        From `falsify` or a sampler. A sampled class is represented by 4,000 fresh draws of its
        prior, or 200 if it has an `External`, which are simulated here.
    model : pm.Model, optional
        The one that was sampled; by default the one in context.

    Returns
    -------
    pandas.DataFrame
        A row per sensor. `too_low` and `too_high` count the falsified runs that predict beyond
        its bounds, `share` is their share of all finished runs, and `alone` counts those that
        miss no other sensor. Diverged runs are not counted. Under the likelihood rules and `NMSE`
        the bounds are a yardstick, and do not decide the verdict.
    """
    _require_result(result)
    if is_table(result):
        sensors = result["sensors"].to_dataset()
        if "alone" not in sensors:
            raise ValueError(_NO_BOUNDS)
        table = sensors[["observed", "too_low", "too_high", "alone"]].to_dataframe()
        n_finished = int(np.count_nonzero(~result["runs"].to_dataset()["failed"].values))
    else:
        table, n_finished = _misses_of_prior(result, model_of(model))
    return table.assign(share=(table["too_low"] + table["too_high"]) / n_finished)


def parameter_lines(result: xr.DataTree, model: pm.Model | None) -> dict[str, pd.DataFrame]:
    """For `plot_survivors`: the parameters of each kind of model that there is to show."""
    _require_result(result)
    if is_table(result):
        runs = result["runs"].to_dataset()
        if "parameters" not in runs:
            raise ValueError("This result has no parameters. Pass them to falsify as parameters=.")
        table, survives = runs["parameters"].to_pandas(), runs["survives"].values
        lines = {"falsified": table[~survives & ~runs["failed"].values]}
        if survives.any():
            return lines | {"surviving": table[survives]}
        return lines | {"nearest": table[table.index.isin(result["closest"]["run"].values)]}
    model, lines = _in_context(model), {}
    if model is not None:
        space = Space(model)
        draws = space.named(space.draw(N_PRIOR_DRAWS[0], np.random.default_rng(0)))
        lines["prior"] = _flat(labelled(model, draws, ["draw"]), model)
    if "posterior" in result.children:
        return lines | {"surviving": _flat(result["posterior"].to_dataset(), model)}
    if "closest" not in result.children:
        require_survivors(result)
    return lines | {"nearest": _flat(result["closest"].to_dataset(), model)}


def require_survivors(result: xr.DataTree) -> None:
    _require_result(result)
    if "posterior" not in result.children:
        record = results.read_record(result)
        unfinished = record.verdict == "not converged"
        raise (results.NotConverged if unfinished else results.ModelFalsified)(
            record.message, result
        )


def model_of(model: pm.Model | None) -> pm.Model:
    if (found := _in_context(model)) is None:
        raise TypeError("Pass the model that was sampled as model=, or call inside its `with`.")
    return found


def _in_context(model: pm.Model | None) -> pm.Model | None:
    return model or pm.Model.get_context(error_if_none=False)


def _require_result(result: Any) -> None:
    if not isinstance(result, xr.DataTree):
        raise TypeError(
            f"Pass one result of pf.falsify or a sampler, not a {type(result).__name__}."
        )


def _flat(group: xr.Dataset, model: pm.Model | None) -> pd.DataFrame:
    """A row per draw, and a column per scalar under the name that ArviZ gives it."""
    leading = [dim for dim in ("chain", "draw", "candidate") if dim in group.dims]
    names = [rv.name for rv in model.free_RVs] if model else list(group)
    if absent := [name for name in names if name not in group]:
        raise ValueError(f"The result has no draws of {absent}. Pass the model that was sampled.")
    table: dict[str, Array] = {}
    for name in names:
        array = group[name].transpose(*leading, ...)
        values = array.values.reshape(np.prod(array.shape[: len(leading)]), -1)
        table |= dict(zip(entry_names(name, array, len(leading)), values.T, strict=True))
    return pd.DataFrame(table)


def entry_names(name: Any, array: xr.DataArray, n_leading: int) -> list[Any]:
    """Such as "k[roof, x]", for each entry along the axes after the leading ones."""
    if not (axes := [array[dim].values.tolist() for dim in array.dims[n_leading:]]):
        return [name]
    return [f"{name}[{', '.join(map(str, at))}]" for at in pd.MultiIndex.from_product(axes)]


def _distinct_draws(result: xr.DataTree, model: pm.Model | None) -> tuple[pd.DataFrame, Array, str]:
    try:
        require_survivors(result)
    except results.ModelFalsified as verdict:
        closest = result["closest"].to_dataset() if "closest" in result.children else xr.Dataset()
        return _flat(closest, None)[:0], np.zeros(0), str(verdict)
    table = _flat(result["posterior"].to_dataset(), model).rename_axis("draw")
    first, places = first_appearances(table.to_numpy(float))
    order, summary = np.argsort(first), f"{len(first):,} distinct survivors were drawn."
    if model is not None:
        least, most = _prior_limits(model, table.columns)
        summary += describe_limits(table, least, most, "the prior")
    return table.iloc[first[order]].copy(), np.bincount(places)[order] / len(table), summary


def _prior_limits(model: pm.Model, names: pd.Index) -> Array:
    """The ends of the priors that have two, and NaN for the others."""
    space = Space(model)
    if space.dimension != len(names):
        return np.full((2, len(names)), np.nan)
    ends = np.array(space.bounds)
    named = space.named(np.where(np.isfinite(ends), ends, 0))
    values = np.hstack([own.reshape(2, -1) for own in named.values()])
    return np.where(values == ends, values, np.nan)


@one_call()
def _misses_of_prior(result: xr.DataTree, model: pm.Model) -> tuple[pd.DataFrame, int]:
    with standing_in(stand_ins_of(result, [*model.observed_RVs, *model.potentials])):
        target = Target(model)
    if not target.terms:
        raise ValueError(_NO_BOUNDS)
    accuracy = results.read_record(result).solver_accuracy if results.is_result(result) else 1.0
    points = target.space.draw(N_PRIOR_DRAWS[bool(target.costly)], np.random.default_rng(0))
    points = points[np.isfinite(target.space.log_prior(points))]
    observed = np.concatenate([values.ravel() for values in target.observed])
    counts, n_finished = np.zeros((3, len(observed)), int), 0
    size = max(8 * BLOCK_ELEMENTS // len(observed), 1)
    for block in np.split(points, range(size, len(points), size)):
        n_finished += int((~target(block, np.zeros(len(block)), accuracy, 0).unfinished).sum())
        predictions = target.at_points([term.prediction for term in target.terms], block, accuracy)
        terms = zip(target.terms, predictions, target.observed, strict=True)
        found = [term.rule.diagnose(predicted, data) for term, predicted, data in terms]  # type: ignore[attr-defined]
        discrepancy, log_weight, low, high = (
            np.hstack([own.reshape(len(block), -1) for own in part])
            for part in zip(*found, strict=True)
        )
        falsified = np.isinf(log_weight).any(axis=1) & np.isfinite(discrepancy).all(axis=1)
        counts += count_misses(low[falsified], high[falsified])
    arrays = labelled(model, dict(zip(target.term_names, target.observed, strict=True)))
    names = [entry for name in target.term_names for entry in entry_names(name, arrays[name], 0)]
    if len(target.terms) == 1 and (only := arrays[target.term_names[0]]).ndim == 1:
        names = only[only.dims[0]].values.tolist()
    table = pd.DataFrame(counts.T, pd.Index(names, name="sensor"), ["too_low", "too_high", "alone"])
    table.insert(0, "observed", observed)
    return table, n_finished
