"""How far the closest models are from surviving, and which measurements they miss."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from pymc_falsify.graph.contracts import Array, Rule

N_REPORTED = 10


def describe_misses(
    terms: Sequence[tuple[str, Rule, Array, Array]], dims: dict[str, Sequence[str | None]]
) -> tuple[Array, xr.Dataset, str]:
    """Rank models by how much wider the errors must be. Terms: name, rule, predictions, data."""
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
        excess = residual - np.clip(residual, *rule.bounds(predicted[order], data))
        misses[f"{name}_residual"] = (["candidate", *axes], residual)
        misses[f"{name}_excess"] = (["candidate", *axes], excess)
        missed = np.nan_to_num(np.abs(excess[0]))
        if missed.any():
            worst = np.unravel_index(missed.argmax(), missed.shape)
            which = (
                f"{np.count_nonzero(missed)} of the {np.count_nonzero(~np.isnan(data))} "
                f"measurements of {name!r}, the worst at index {[int(i) for i in worst]}"
            )
            which = which if data.ndim else repr(name)
            sentence += f" It misses {which} by {missed.max():.3g} beyond its bound."
    return order, misses, f"{sentence} See the result's `closest` and `misses` groups."
