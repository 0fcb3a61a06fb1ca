"""An emulator's errors on runs that it was not fitted to."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from pymc_falsify.graph.contracts import Array
from pymc_falsify.simulators.emulator.surrogate import (
    Surrogate,
    grid_levels,
    held_out_levels,
    off_grid,
)

N_FOLDS = 5
#: Of a standard normal law, for intervals that hold 95%.
INTERVAL = 1.96


class HeldOut(NamedTuple):
    """A row for each time that a run was held out, and a column for each output."""

    real: Array
    predicted: Array
    stated_sd: Array


def held_out(surrogate: Surrogate) -> HeldOut:
    """Each fold gets a new fit, kernel and stated error included, that has not seen it."""
    runs = surrogate.runs[surrogate.runs.solved]
    grids = grid_levels(runs.inputs)
    folds = [
        runs.inputs[:, column] == level
        for column, levels in grids.items()
        if len(levels) > 2 and not off_grid(runs.inputs, grids).any()
        for level in held_out_levels(levels)
    ]
    if not folds:
        labels = np.full(len(runs), -1)
        inner = _inner_runs(runs.inputs)
        labels[inner] = np.random.default_rng(0).permutation(len(inner)) % N_FOLDS
        folds = [labels == label for label in np.unique(labels[inner])]
    parts = []
    for fold in folds:
        fit, rows = Surrogate(runs[~fold], surrogate.reference, surrogate.focus), runs.inputs[fold]
        parts.append((runs.outputs[fold], fit.mean(rows), fit.standard_deviation(rows)))
    return HeldOut(*map(np.vstack, zip(*parts, strict=True)))


def _inner_runs(rows: Array) -> Array:
    """All but those that span the inputs' range, unless that leaves under half.

    Without one of those a fit must extrapolate, which says little of the emulator that has it.
    """
    inner = np.setdiff1d(np.arange(len(rows)), [rows.argmin(axis=0), rows.argmax(axis=0)])
    return inner if 2 * len(inner) >= len(rows) else np.arange(len(rows))


def summary(found: HeldOut) -> pd.DataFrame:
    errors, spreads = np.abs(found.predicted - found.real), found.real.std(axis=0)
    rmse = np.sqrt(np.square(errors).mean(axis=0))
    return pd.DataFrame(
        {
            "median_error": np.median(errors, axis=0),
            "rmse": rmse,
            "max_error": errors.max(axis=0),
            "relative_rmse": rmse / np.where(spreads > 0, spreads, 1),
            "stated_sd": np.sqrt(np.square(found.stated_sd).mean(axis=0)),
            "coverage": (errors <= INTERVAL * found.stated_sd).mean(axis=0),
        }
    )
