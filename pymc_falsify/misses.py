"""What the closest models miss and by how much, and whether survivors press against a limit."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from pymc_falsify.graph.contracts import Array, Rule

N_REPORTED = 10
#: Survivors within this share of a parameter's range from one of its ends lie at that end.
EDGE = 0.05


def describe_misses(
    terms: Sequence[tuple[str, Rule, Array, Array]],
    dims: dict[str, Sequence[str | None]],
    sensors: Array | None = None,
) -> tuple[Array, xr.Dataset, str]:
    """Rank models by how much wider the errors must be. Terms: name, rule, predictions, data.

    `sensors` names the measurements of a table, which has one term.
    """
    widening = np.max(
        [rule.widening(predicted, data) for _, rule, predicted, data in terms], axis=0
    )
    order = np.argsort(widening)[:N_REPORTED]
    misses = xr.Dataset({"widening": ("candidate", widening[order])})
    sentence = (
        f"The closest would survive if the errors were {widening[order[0]]:.3g} times as wide."
    )
    for name, rule, predicted, data in terms:
        given = dims.get(name) or ()
        axes = (
            list(given)
            if len(given) == data.ndim and all(given)
            else [f"{name}_dim_{axis}" for axis in range(data.ndim)]
        )
        residual = predicted[order] - data
        lower, upper = rule.bounds(predicted[order], data)
        excess = residual - np.clip(residual, lower, upper)
        misses[f"{name}_residual"] = (["candidate", *axes], residual)
        misses[f"{name}_excess"] = (["candidate", *axes], excess)
        missed = np.nan_to_num(np.abs(excess[0]))
        if missed.any():
            # Sensors differ in units, so each miss is measured against its own bounds.
            with np.errstate(divide="ignore", invalid="ignore"):
                relative = np.nan_to_num(missed / (upper[0] - lower[0]))
            worst = np.unravel_index(relative.argmax(), missed.shape)
            place = f" of {name!r}, the worst at index {[int(i) for i in worst]}"
            if sensors is not None:
                place = f", the worst at sensor {sensors[worst]!r}"
            counts = f"{np.count_nonzero(missed)} of the {np.count_nonzero(~np.isnan(data))}"
            which = f"{counts} measurements{place}" if data.ndim else repr(name)
            sentence += f" It misses {which} by {missed[worst]:.3g} beyond its bound."
    return order, misses, f"{sentence} See the result's `closest` and `misses` groups."


def count_misses(low: Array, high: Array) -> list[Array]:
    """For each sensor: the runs below its bounds, those above, and those that miss it alone."""
    missed = low | high
    alone = missed[missed.sum(axis=1, dtype=np.int32) == 1]
    return [flags.sum(axis=0, dtype=np.int32) for flags in (low, high, alone)]


def describe_limits(survivors: pd.DataFrame, least: Array, most: Array, what: str) -> str:
    """A sentence on the parameters whose survivors all lie at one end of the range, if any do."""
    values, reach = survivors.to_numpy(float), EDGE * (most - least)
    varies = np.isfinite(reach) & (reach > 0)
    with np.errstate(invalid="ignore"):
        ends = {"lower": values <= least + reach, "upper": values >= most - reach}
    found = [
        f"the {end} limit of {' and '.join(repr(str(name)) for name in names)}"
        for end, near in ends.items()
        if len(names := survivors.columns[varies & near.all(axis=0)])
    ]
    if not found:
        return ""
    return f" All lie at {', and at '.join(found)}, so models beyond {what} may survive too."
