"""The fewest sensors that must be wrong for some run to be right.

Under uncorrelated errors, a run that can be saved by dropping k sensors is saved by dropping its k
worst. So each run proposes one set of each size, and the rule judges the most promising. Under
correlated errors a fault spreads over the whitened residuals, and a beam search proposes sets too.
"""

from collections.abc import Iterator
from itertools import combinations, pairwise
from math import comb
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from pymc_falsify import results
from pymc_falsify.graph.contracts import Array
from pymc_falsify.tables.columns import Runs
from pymc_falsify.tables.readings import on_any_subset

type Dropped = frozenset[int]

#: Residuals of each run that are ranked, beyond those that may be dropped.
SPARE_RANKS = 16
#: Runs in a row that their worst sensors do not save, after which a ranking is left.
PATIENCE = 8
#: The beam's sets, the runs that each is judged on, and the sensors that each run proposes.
BEAM_WIDTH, BEAM_RUNS, BEAM_BRANCHES = 8, 200, 4
#: Under correlated errors, all sets of a size are tried if they and their residuals are this few.
FEW_SETS, FEW_RESIDUALS = 250, 10**7
MAX_SETS = 2000


def faulty_sensors(
    predictions: Any, observed: Any, falsifier: Any, *, max_faults: int = 50
) -> pd.DataFrame:
    """The smallest sets of sensors without which some run survives.

    The first three arguments are those of `falsify`. If all sensors are sound and the table holds
    the true model, the answer is the empty set with probability at least φ.

    Parameters
    ----------
    max_faults : int
        The largest set to look for.

    Returns
    -------
    pandas.DataFrame
        A row per set: its `sensors` as a tuple, and the `n_survivors` without them, most first.
        If runs survive as it is, the one row has the empty tuple.

    Raises
    ------
    ModelFalsified
        If no run survives without any `max_faults` sensors.

    Examples
    --------
    >>> runs = np.linspace(0, 2, 201)[:, None] * np.ones(4)
    >>> pf.faulty_sensors(runs, [1, 1, 1.8, 1], pf.ErrorSidak(0.05))["sensors"].tolist()
    [(2,)]
    """
    runs = Runs.matched(predictions, observed, falsifier)
    if falsifier.exact:
        raise ValueError("A Likelihood rejects no run. Use a falsifier, such as ErrorSidak.")
    if not isinstance(max_faults, Integral) or max_faults < 0:
        raise ValueError(f"max_faults must be a whole number, 0 or more, not {max_faults!r}.")
    search = _Search(runs, falsifier, int(max_faults))
    for size in range(search.most + 1):
        if found := search.sets(size):
            break
    else:
        raise results.ModelFalsified(
            f"No run survives without any {search.most} of the {len(search.present)} sensors. "
            "Suspect the model, the units or the stated errors, or raise max_faults."
        )
    labels = runs.sensors.tolist()
    ranked = sorted(found, key=lambda own: (-found[own], sorted(runs.columns[list(own)])))
    sets = [tuple(labels[s] for s in sorted(own, key=runs.columns.__getitem__)) for own in ranked]
    return pd.DataFrame({"sensors": sets, "n_survivors": [found[own] for own in ranked]})


class _Search:
    def __init__(self, runs: Runs, falsifier: Any, max_faults: int) -> None:
        self.runs, self.measured = runs, runs.observed.to_numpy()
        falsifier.check(self.measured)
        self.present = np.flatnonzero(~np.isnan(self.measured))
        self.most = min(max_faults, len(self.present) - 1)
        self.correlated = falsifier.errors.correlated
        self._keeps, self._sizes = on_any_subset(falsifier, len(self.measured))
        self._rank_residuals(min(self.most + SPARE_RANKS, len(self.present)))
        self._beam: list[Dropped] = [frozenset()]

    def _rank_residuals(self, depth: int) -> None:
        """Each run's worst sensors, their surprises, and its shortfall without the first 0, 1…"""
        parts = []
        for rows, block in self.runs.blocks():
            finished = np.flatnonzero(~np.isnan(block[:, self.present]).any(axis=1))
            surprise, shortfall = (
                np.where(np.isnan(size[finished]), np.inf, size[finished])
                for size in self._sizes(block, self.measured)
            )
            order = np.argsort(-surprise)
            rest = np.take_along_axis(shortfall, order[:, ::-1], 1).cumsum(axis=1)[:, ::-1]
            worst = order[:, :depth]
            surprise = np.take_along_axis(surprise, worst, 1)
            parts.append((finished + rows.start, self.present[worst], surprise, +rest[:, :depth]))
        self.rows, self.worst, self.surprise, self.rest = map(
            np.concatenate, zip(*parts, strict=True)
        )
        if not len(self.rows):
            raise ValueError("Every run has a NaN in predictions, so none can be judged.")

    def sets(self, size: int) -> dict[Dropped, int]:
        """Those of this size that save a run, with their numbers of survivors."""
        saved: dict[Dropped, Array] = {}
        waiting: list[Dropped] = []

        def judge(dropped: Dropped) -> None:
            if dropped not in saved:
                saved[dropped] = self._survivors(dropped)
                waiting.append(dropped)
                if len(saved) > MAX_SETS:
                    raise ValueError(
                        f"More than {MAX_SETS:,} sets of {size} sensors would each save a run, so "
                        "the data point to none. Suspect the model or the stated errors."
                    )

        for dropped in self._proposals(size):
            judge(dropped)
        while waiting:
            dropped = waiting.pop()
            for other, savable in self._neighbours(dropped, saved[dropped]).items():
                if other not in saved and self._saves(other, savable):
                    judge(other)
        return {dropped: len(own) for dropped, own in saved.items() if len(own)}

    def _proposals(self, size: int) -> Iterator[Dropped]:
        if not size:
            yield frozenset()
            return
        # These order the runs as the Šidák, Benjamini-Hochberg and likelihood rules would.
        left = self.surprise[:, size:]
        by_rank = (left + np.log(np.arange(1, left.shape[1] + 1))).max(axis=1)
        rankings = [np.argsort(score) for score in (left[:, 0], by_rank, self.rest[:, size])]
        seen: set[Dropped] = set()
        for ranking in rankings:
            failures = 0
            for run in ranking:
                if (dropped := frozenset(self.worst[run, :size].tolist())) in seen:
                    continue
                if self._saves(dropped, [run]):
                    failures = 0
                    seen.add(dropped)
                    yield dropped
                elif (failures := failures + 1) == PATIENCE:
                    break
        if self.correlated:
            hopeful = np.unique([ranking[: BEAM_RUNS // 2] for ranking in rankings[::2]])
            yield from self._extend_beam(size, hopeful)

    def _extend_beam(self, size: int, hopeful: Array) -> Iterator[Dropped]:
        block = self.runs.take(self.rows[hopeful])
        n_sets = comb(len(self.present), size)
        few = n_sets <= FEW_SETS and n_sets * len(self.rows) * len(self.present) <= FEW_RESIDUALS
        sets = set(map(frozenset, combinations(self.present.tolist(), size))) if few else set()
        for dropped in [] if few else self._beam:
            surprise, shortfall = self._sizes(block, self._without(dropped))
            left = np.setdiff1d(self.present, list(dropped))
            for run in np.argsort(shortfall.sum(axis=1))[:2]:
                worst = left[np.argsort(-surprise[run])[:BEAM_BRANCHES]]
                sets.update(dropped | {sensor} for sensor in worst.tolist())
        misfit = {
            dropped: np.fmin.reduce(self._sizes(block, self._without(dropped))[1].sum(axis=1))
            for dropped in sets
        }
        self._beam = sorted(sets, key=misfit.__getitem__)[:BEAM_WIDTH]
        yield from (dropped for dropped in sets if few or self._saves(dropped, hopeful))

    def _neighbours(self, dropped: Dropped, saved: Array) -> dict[Dropped, list[int]]:
        """For the runs that a set saves, the sets with one sensor swapped for their next worst."""
        found: dict[Dropped, list[int]] = {}
        for run, worst in zip(saved.tolist(), self.worst[saved].tolist(), strict=True):
            for sensor, following in pairwise(worst):
                if sensor in dropped and following not in dropped:
                    found.setdefault(dropped - {sensor} | {following}, []).append(run)
        return found

    def _without(self, dropped: Dropped) -> Array:
        measured = self.measured.copy()
        measured[list(dropped)] = np.nan
        return measured

    def _saves(self, dropped: Dropped, runs: Any) -> bool:
        return bool(self._keeps(self.runs.take(self.rows[runs]), self._without(dropped))[0].any())

    def _survivors(self, dropped: Dropped) -> Array:
        measured = self._without(dropped)
        kept = np.concatenate([self._keeps(block, measured)[0] for _, block in self.runs.blocks()])
        return np.flatnonzero(kept[self.rows])
