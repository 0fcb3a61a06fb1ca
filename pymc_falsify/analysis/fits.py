"""The numbers behind the fit and residual plots, for every kind of result.

Each term gives a dataset shaped like its measurements. It has `observed`, and where they exist:
the draws' `median`, their band from `band_lower` to `band_upper` and range from `minimum` to
`maximum`, a new measurement's band from `new_lower` to `new_upper`, one model's prediction `best`,
and the `lower` and `upper` bounds on its residuals.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_falsify import results
from pymc_falsify.analysis.bands import bands
from pymc_falsify.analysis.prediction import posterior_of, predict
from pymc_falsify.errors.api import located
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.calls import one_call
from pymc_falsify.graph.contracts import Array, Term
from pymc_falsify.graph.draws import labelled, model_terms
from pymc_falsify.rules import NMSE
from pymc_falsify.tables.table import TERM, is_table

#: Draws are thinned so that a term's predictions are about this many numbers.
MAX_ELEMENTS = 10_000_000
LEAST_DRAWS = 100


@one_call()
def fits(
    idata: xr.DataTree,
    model: pm.Model | None,
    var_names: str | Sequence[str] | None,
    expression: Any = None,
    prob: float = 0.9,
    errors: Any = None,
) -> dict[str, xr.Dataset]:
    if not isinstance(idata, xr.DataTree):
        raise TypeError(f"Pass one result, not a {type(idata).__name__}.")
    if expression is not None and (is_table(idata) or "posterior" not in idata.children):
        raise ValueError("expression= needs a model's result with a posterior.")
    if is_table(idata):
        return {name: _of_table(idata, prob, errors) for name in chosen([TERM], var_names)}
    model = model or pm.Model.get_context(error_if_none=False)
    if "posterior" not in idata.children:
        return _of_closest(idata, model, var_names)
    if model is None:
        raise TypeError("Pass the model that was sampled as model=, or plot inside its `with`.")

    if extra := [name for name in idata["posterior"].data_vars if name not in model.named_vars]:
        warnings.warn(
            f"The result has draws of {extra[:10]}, which this model lacks, so the plot may not "
            "show its fit. Pass the model that was sampled.",
            stacklevel=4,
        )
    terms = model_terms(model)
    names = chosen([*terms, *(rv.name for rv in model.observed_RVs)], var_names, model)
    if expression is not None and len(names) > 1:
        raise ValueError(f"Say which of {names} the expression predicts, with var_names=.")
    found = {}
    for name in names:
        term = terms.get(name)
        [observed] = evaluate(term.observed if term else model.rvs_to_values[model[name]])
        own = expression
        if own is None:
            own = model[name] if name in model.named_vars else terms[name].prediction
        few = _thinned(idata, observed.size)
        labelled_draws = predict(few, own, model)
        predicted = labelled_draws.values
        if predicted.ndim > 2 and predicted[0, 0].size != observed.size:
            raise ValueError(
                f"The prediction has shape {predicted.shape[2:]}, but {name!r} has "
                f"{observed.shape}. For other inputs, use pf.predict and pf.bands."
            )
        draws = predicted.reshape(predicted.shape[0] * predicted.shape[1], -1)
        draws = np.broadcast_to(draws, (len(draws), observed.size)).reshape(-1, *observed.shape)
        values = _spread(draws, prob)
        if errors is not None and errors is not False:
            shaped = draws.reshape(*predicted.shape[:2], *observed.shape)
            array = labelled(model, {name: shaped}, ["chain", "draw"])[name]
            array = array.assign_coords(chain=labelled_draws["chain"], draw=labelled_draws["draw"])
            array.encoding = labelled_draws.encoding
            law = _own_errors(model, name, term) if errors is True else errors
            values |= _new_measurements(array, prob, law)
        if term and not term.rule.exact:
            values["best"] = draws[np.argmin(term.rule.scores(draws, observed)[0])]  # type: ignore[attr-defined]
            values["lower"], values["upper"] = term.rule.bounds(values["best"], observed)
        found[name] = _like(labelled(model, {name: observed})[name], values)
        found[name].attrs["range"] = f"range of {len(draws):,} draws"
    return found


def chosen(
    names: list[str], var_names: str | Sequence[str] | None, model: pm.Model | None = None
) -> list[str]:
    names = list(dict.fromkeys(names))
    if not names:
        raise ValueError("The model has no measurements to plot.")
    wanted = [var_names] if isinstance(var_names, str) else list(var_names or names)
    wanted = [model.name_for(name) if model and name not in names else name for name in wanted]
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(f"There are no measurements named {unknown}, only {names}.")
    return wanted


def _thinned(idata: xr.DataTree, size: int) -> xr.DataTree:
    posterior = posterior_of(idata)
    step = (
        posterior.sizes["chain"] * posterior.sizes["draw"] // max(MAX_ELEMENTS // size, LEAST_DRAWS)
    )
    if step <= 1:
        return idata
    few = idata.copy()
    few["posterior"] = xr.DataTree(posterior.isel(draw=slice(None, None, step)))
    return few


def _spread(draws: Array, prob: float) -> dict[str, Array]:
    """A sensor that was not measured may have no prediction in some draws. It gets no band."""
    flat = draws.reshape(len(draws), -1)
    known = np.isfinite(flat).all(axis=0)
    usable = flat if known.all() else np.where(known, flat, 0)
    summary = bands(xr.DataArray(usable[None], dims=["chain", "draw", "at"]), prob)
    summary = summary.rename(lower="band_lower", upper="band_upper")
    return {
        str(name): np.where(known, array, np.nan).reshape(draws.shape[1:])
        for name, array in summary.items()
    }


def _own_errors(model: pm.Model, name: str, term: Term | None) -> Any:
    if term is not None and not isinstance(term.rule, NMSE):
        return term.rule
    variable = model.named_vars.get(name)
    additive = term is None and not isinstance(variable.owner.op, pm.LogNormal)
    if additive and (found := located(variable, model.rvs_to_values[variable])):
        return found[0]
    raise ValueError(f"{name!r} has no errors that add to its prediction. Give a law as errors=.")


def _new_measurements(predicted: xr.DataArray, prob: float, errors: Any) -> dict[str, Array]:
    known = np.isfinite(predicted.values).all(axis=(0, 1))
    summary = bands(predicted.copy(data=np.where(known, predicted.values, 1)), prob, errors)
    return {f"new_{end}": np.where(known, summary[end], np.nan) for end in ("lower", "upper")}


def _like(observed: xr.DataArray, values: dict[str, Array]) -> xr.Dataset:
    arrays = {name: (observed.dims, value) for name, value in values.items()}
    return xr.Dataset({"observed": observed, **arrays})


def _of_table(result: xr.DataTree, prob: float, errors: Any) -> xr.Dataset:
    sensors = result["sensors"].to_dataset()
    if "posterior" not in result.children:
        return sensors.drop_vars(["minimum", "maximum"])
    predicted = result["predictions"].to_dataset()[TERM]
    values = _spread(predicted.values[0], prob)
    if errors is True:
        raise ValueError("A table's result does not keep its errors. Give them as errors=.")
    if errors is not None and errors is not False:
        values |= _new_measurements(predicted, prob, errors)
    spread = _like(sensors["observed"], values)
    return spread.assign(sensors.data_vars).assign_attrs(range="envelope of all survivors")


def _of_closest(
    idata: xr.DataTree, model: pm.Model | None, var_names: str | Sequence[str] | None
) -> dict[str, xr.Dataset]:
    """From the stored residuals, so that no simulator runs again."""
    if "misses" not in idata.children:
        raise ValueError(f"This result holds no model. {results.read_record(idata).message}")
    closest = idata["misses"].to_dataset().isel(candidate=0, drop=True)
    stored = [str(key).removesuffix("_excess") for key in closest if str(key).endswith("_excess")]
    terms = model_terms(model) if model else {}
    found = {}
    for name in chosen(stored, var_names, model):
        residual, excess = (closest[f"{name}_{part}"].values for part in ("residual", "excess"))
        if name in terms:
            observed = labelled(model, {name: evaluate(terms[name].observed)[0]})[name]
            lower, upper = terms[name].rule.bounds(observed.values + residual, observed.values)
        elif name in idata.children.get("observed_data", ()):
            # The result alone knows just the bounds that were missed.
            observed = idata["observed_data"].to_dataset()[name]
            lower, upper = (
                np.where(s, residual - excess, np.nan) for s in (excess < 0, excess > 0)
            )
        else:
            raise TypeError(f"The result does not hold the measurements of {name!r}: pass model=.")
        best = observed.values + residual
        found[name] = _like(observed, {"best": best, "lower": lower, "upper": upper})
    return found
