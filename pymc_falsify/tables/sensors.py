"""Does each sensor agree with what the others predict for it?"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pymc_falsify.rules import ErrorBH, ErrorSidak
from pymc_falsify.tables.columns import Runs
from pymc_falsify.tables.readings import ReadingLimits, on_any_subset, sidak_level

#: Each sensor left out is a pass over the table.
MAX_LEFT_OUT = 2000


def leave_one_out(predictions: Any, observed: Any, falsifier: Any) -> pd.DataFrame:
    """Falsify without each sensor in turn, and see whether the survivors predict it.

    The arguments are those of `falsify`. Runs that failed there are left out here too.

    Returns
    -------
    pandas.DataFrame
        A row per measured sensor: the `n_survivors` without it, the `minimum` and `maximum` of
        their predictions for it, and the range of readings from `lower` to `upper` that these
        allow, given the central φ^(1/N) of its error. It is `validated` if `observed` is in that
        range, or if `ErrorSidak` or `ErrorBH` keeps a run with all sensors. So N sound sensors
        are all validated with probability φ.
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
    readings = ReadingLimits(falsifier.errors, len(measured))
    keeps, _ = on_any_subset(falsifier, len(measured))
    level = sidak_level(falsifier.phi, len(present))
    # These two rules test every sensor, so a run that they keep vouches for all.
    all_agree = type(falsifier) in (ErrorSidak, ErrorBH) and any(
        keeps(block, measured)[0].any() for _, block in candidates.blocks()
    )
    rows = []
    for sensor in present:
        others = np.where(np.arange(len(measured)) == sensor, np.nan, measured)
        count, ends = 0, np.full((2, 2), np.nan)
        for _, block in candidates.blocks():
            if len(kept := block[keeps(block, others)[0]]):
                count += len(kept)
                lower, upper = (limit[:, sensor] for limit in readings(kept, level))
                ends[0] = np.fmin(ends[0], [kept[:, sensor].min(), np.fmin.reduce(lower)])
                ends[1] = np.fmax(ends[1], [kept[:, sensor].max(), np.fmax.reduce(upper)])
        rows.append((measured[sensor], count, *ends[:, 0], *ends[:, 1]))
    table = pd.DataFrame(
        rows,
        runs.observed.index[present].rename("sensor"),
        ["observed", "n_survivors", "minimum", "maximum", "lower", "upper"],
    )
    allowed = table["observed"].between(table["lower"], table["upper"])
    return table.assign(validated=allowed | all_agree)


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
    return runs if hopeful.all() else replace(runs, frame=runs.frame.iloc[hopeful])
