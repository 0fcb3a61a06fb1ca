"""Bands around a prediction, or around a new measurement of it."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_falsify.errors.api import as_law
from pymc_falsify.errors.simulation import simulate_measurements
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import by_draw
from pymc_falsify.graph.inputs import check_prob, is_data

#: The key in a prediction's `encoding` for the posterior, which errors with free variables need.
POSTERIOR = "pymc_falsify_posterior"
#: Simulated measurements per band, which put a 5% quantile within 0.01 standard deviations,
#: unless they would be more than `MAX_SIMULATED` numbers.
N_SIMULATED, MAX_SIMULATED = 50_000, 10_000_000


def bands(prediction: xr.DataArray, prob: float = 0.9, errors: Any = None) -> xr.Dataset:
    """Summarise a prediction over its draws, with class weights if it has them.

    Parameters
    ----------
    prediction : xarray.DataArray
        From `predict`.
    prob : float
        The probability within the equal-tailed band.
    errors : error law or rule, optional
        With it, the band is that of a new measurement: the prediction minus an error. The law may
        hold the model's free variables, and a DataArray gives a standard deviation for each draw.

    Returns
    -------
    xarray.Dataset
        `mean`, `median`, and the band from `lower` to `upper`. `minimum` and `maximum` are
        those of the draws, without errors. Survivors reach further than any sample of them: for
        their envelope, use `prediction_bounds`.
    """
    check_prob(prob)
    flat = prediction.transpose("chain", "draw", ...)
    values = spread = flat.values.reshape(-1, *flat.shape[2:])
    if np.isnan(values).any():
        raise ValueError(
            f"{np.isnan(values.reshape(len(values), -1)).any(axis=1).sum()} of {len(values)} draws "
            "predict NaN: they diverge under this input. Bands without them would be too narrow. "
            "Drop them yourself if that is what you want."
        )
    weights = np.tile(flat["weight"].values, flat.shape[0]) if "weight" in flat.coords else None
    if errors is not None:
        repeats = max(min(N_SIMULATED // len(values), MAX_SIMULATED // values.size), 1)
        spread = _measurements(flat, errors, repeats, prediction.encoding.get(POSTERIOR))
        weights = None if weights is None else weights.repeat(repeats)
    levels = [(1 - prob) / 2, 0.5, (1 + prob) / 2]
    lower, median, upper = np.quantile(spread, levels, 0, weights=weights, method="inverted_cdf")
    summaries = {
        "mean": np.average(spread, axis=0, weights=weights),
        "median": median,
        "lower": lower,
        "upper": upper,
        "minimum": values.min(axis=0),
        "maximum": values.max(axis=0),
    }
    like = flat.isel(chain=0, draw=0, drop=True).drop_encoding()
    return xr.Dataset(
        {name: like.copy(data=v) for name, v in summaries.items()}, attrs={"prob": prob}
    )


def _measurements(
    prediction: xr.DataArray, errors: Any, repeats: int, posterior: xr.Dataset | None
) -> Array:
    """`repeats` random measurements of each draw. The seed is fixed, so bands are repeatable."""
    rng, shape = np.random.default_rng(0), prediction.shape[2:]
    values = prediction.values.reshape(-1, *shape).astype(float).repeat(repeats, axis=0)
    if isinstance(errors, xr.DataArray) and "draw" in errors.dims:
        sigma = errors.sel(chain=prediction["chain"], draw=prediction["draw"])
        if unknown := set(sigma.dims) - set(prediction.dims):
            raise ValueError(f"errors has the dimensions {unknown}, which the prediction lacks.")
        sigmas = sigma.broadcast_like(prediction).transpose(*prediction.dims).values
        return rng.normal(values, sigmas.reshape(-1, *shape).repeat(repeats, axis=0))
    law = as_law(getattr(errors, "errors", errors))
    law.check_fits(shape)
    variables = {}
    if not is_data(*law.inputs):
        if posterior is None:
            raise ValueError(
                "These errors depend on free variables, and this array has lost their draws. Pass "
                "the result of pf.predict itself, and do any arithmetic in its expression."
            )
        own = by_draw(posterior.sel(chain=prediction["chain"], draw=prediction["draw"]))
        variables = {name: array.repeat(repeats, axis=0) for name, array in own.items()}
    order: Any = slice(None)
    last = prediction.indexes.get(prediction.dims[-1]) if shape else None
    if last is not None and last.dtype.kind not in "iuf":
        names = [str(label) for label in last]
        order = pd.Index(names).get_indexer(law.sensor_order(names))
    if not shape:
        return simulate_measurements(law, values, rng, variables)
    values[..., order] = simulate_measurements(law, values[..., order], rng, variables)
    return values
