"""Choose sensors before a test: greedily, and then by exchanges."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from pymc_falsify.graph.contracts import Array
from pymc_falsify.rules import NMSE, Falsifier
from pymc_falsify.tables import outcomes
from pymc_falsify.tables.candidates import Candidates
from pymc_falsify.tables.outcomes import Outcome
from pymc_falsify.tables.trials import LEAST_SURVIVORS, RULED_ELEMENTS, Layout, Pairs, Trials

MAX_CHOSEN, MAX_COLUMNS = 200, 20_000
#: Rounds of exchanges. The first gains most, and later ones chase Monte Carlo error.
MAX_ROUNDS = 3
#: Searches from different first sensors, and the most candidates for which they are made.
N_STARTS, FEW_CANDIDATES = 6, 30
#: Candidates that the rule itself judges for each place, among few candidates and among many.
SHORTLISTS = 6, 2
#: Surviving pairs behind each reported row.
REPORTED_PAIRS = 10**6
QUANTILES = {"q05": 0.05, "q50": 0.5, "q95": 0.95}


def place_sensors(
    predictions: Any,
    falsifier: Falsifier,
    n: int,
    *,
    target: Any = None,
    installed: Iterable[Hashable] = (),
    cost: Any = None,
    budget: float | None = None,
    groups: Mapping[Hashable, Sequence[Hashable]] | None = None,
    random_seed: int | np.random.Generator | None = None,
) -> pd.DataFrame:
    """The best `n` sensors to add, before any is measured.

    Each run in turn is taken as the truth, and measured under the falsifier's errors. The rule's
    bounds are those of each layout, so a sensor that tells little shows as a loss.

    Parameters
    ----------
    predictions : DataFrame, dict or array, or a dict of them by class
        A row per run and a column per candidate. Columns that share a name, or the first level of
        a MultiIndex (or the level "sensor"), are one sensor's load cases. Runs with NaN are left
        out. With classes, the layout minimises the probability given to the wrong ones.
    falsifier : Falsifier
        With errors for all the columns.
    n : int
        How many sensors to choose, besides the `installed` ones.
    target : Series or array, or a dict of them by class, optional
        A value per run. The layout then minimises the range of the survivors' values.
    installed : sequence of sensors
        Those that will be measured in any case.
    cost : dict, Series or array, optional
        Of each sensor. Sensors are then chosen by their gain per cost.
    budget : float, optional
        The most that the chosen sensors may cost together, which may leave fewer than `n`.
    groups : dict, optional
        The columns of each sensor that stands for several.
    random_seed : int or Generator, optional

    Returns
    -------
    pandas.DataFrame
        A row per chosen sensor, most useful first. `survivors` is the expected share of runs left
        by that sensor, those above it and the installed ones. `target_width` and `confusion` are
        there with a target and with classes. Each has a Monte Carlo error (`_se`) and quantiles
        over the tests (`_q05`, `_q50`, `_q95`), from tests that had no part in the choice.

    Examples
    --------
    >>> runs = np.linspace(0, 1, 200)[:, None] * [1, 5, 2]
    >>> pf.place_sensors(runs, pf.ErrorSidak(0.1), 1, random_seed=0).index.tolist()
    [1]
    """
    if not isinstance(falsifier, Falsifier) or isinstance(falsifier, NMSE):
        raise TypeError(
            "place_sensors needs a falsifier with errors to simulate, such as pf.ErrorSidak(0.1), "
            f"not {falsifier!r:.60}. The order is (predictions, falsifier, n)."
        )
    table = Candidates.of(predictions, falsifier.errors, target, groups)
    if len(table.order) > MAX_COLUMNS:
        raise ValueError(f"predictions has more than {MAX_COLUMNS:,} columns, which is the limit.")
    names = [installed] if isinstance(installed, str | Integral) else list(installed)
    fixed = tuple(sorted(set(table.places(names, "installed"))))
    most = min(len(table.sensors) - len(fixed), MAX_CHOSEN)
    if not isinstance(n, Integral) or not 1 <= n <= most:
        raise ValueError(f"n must be a whole number from 1 to {most}, not {n!r}.")
    costs = table.per_sensor(1.0 if cost is None else cost, "cost")
    free = np.delete(costs, fixed)
    if not (np.isfinite(free) & (free >= 0)).all():
        raise ValueError("cost needs a number, 0 or more, for each sensor that is not installed.")
    if budget is not None and not budget >= free.min():
        raise ValueError(f"A budget of {budget} buys no sensor: the cheapest costs {free.min():g}.")

    reported: list[Outcome] = [outcomes.survivors]
    reported += [outcomes.confusion] * (table.n_classes > 1)
    reported += [outcomes.target_width] * (target is not None)
    rng = np.random.default_rng(random_seed)
    with np.errstate(invalid="ignore", divide="ignore"):  # a diverged run passes no comparison
        trials = Trials(table, falsifier, rng)
        chosen = _Search(trials, reported[-1], fixed, costs, budget).best(int(n))
        trials.draw(rng)
        rows = [_report(trials, fixed + chosen[: i + 1], reported) for i in range(len(chosen))]
    index = pd.Index([table.sensors[s] for s in chosen], name="sensor", tupleize_cols=False)
    layout = pd.DataFrame(rows, index)
    return layout if cost is None else layout.assign(total_cost=costs[list(chosen)].cumsum())


class _Search:
    """Its layouts leave out the installed sensors."""

    def __init__(
        self, trials: Trials, outcome: Outcome, fixed: Layout, costs: Array, budget: float | None
    ) -> None:
        self.trials, self.outcome, self.fixed = trials, outcome, fixed
        self.costs, self.budget = costs, budget
        self.sizes = np.array([len(own) for own in trials.table.members])
        self.few = len(costs) <= FEW_CANDIDATES
        self._screened: dict[Layout, Array] = {}
        self._judged: dict[Layout, float] = {}
        self._extent: tuple[int, int] | None = None

    def best(self, n: int) -> Layout:
        found = [self._exchanged(self._greedy((), n), self._screen)]
        if self.few and n > 1:
            losses = self._screen((), self._room((), found[0]))
            for first in np.argsort(losses, kind="stable")[1:N_STARTS]:
                if np.isfinite(losses[first]):
                    found.append(self._exchanged(self._greedy((int(first),), n), self._screen))
        room = self._room((), found[0])
        distinct = dict.fromkeys(tuple(sorted(f)) for f in found if self._cost(f) <= room)
        layout = min(distinct, key=self._judge) if len(distinct) > 1 else found[0]
        if not self.trials.limits_decide:
            layout = self._exchanged(layout, self._shortlisted)
        return self._greedy((), len(layout), among=layout)

    def _greedy(self, layout: Layout, n: int, among: Layout | None = None) -> Layout:
        while len(layout) < n:
            losses = self._screen(layout, self._room(layout) if among is None else np.inf)
            if among is not None:
                losses = np.where(np.isin(np.arange(len(losses)), among), losses, np.inf)
            if not (possible := np.flatnonzero(np.isfinite(losses))).size:
                break
            costs, merit = self.costs[possible], -losses[possible]
            if np.ptp(costs) > 0:
                gains = np.nan_to_num(np.log(self._present_loss(layout) / losses[possible]))
                merit = np.where(gains > 0, gains / costs, gains * costs)
            layout += (int(possible[np.lexsort([losses[possible], costs, -merit])[0]]),)
        return layout

    def _exchanged(self, layout: Layout, losses_with: Callable[..., Array]) -> Layout:
        """Replace one sensor at a time by a better one, for as long as there is any."""
        for _ in range(MAX_ROUNDS):
            before = layout
            for sensor in before:
                others = tuple(other for other in layout if other != sensor)
                losses = losses_with(others, self._room(others, layout), sensor)
                if losses.min() < losses[sensor]:
                    layout = (*others, int(losses.argmin()))
            if layout == before:
                break
        return layout

    def _cost(self, layout: Layout) -> float:
        return float(self.costs[list(layout)].sum())

    def _room(self, layout: Layout, replaced: Layout | None = None) -> float:
        """What may still be spent. Without a budget, no more than on the layout it replaces."""
        limit = self.budget
        if limit is None:
            limit = np.inf if replaced is None else self._cost(replaced)
        return limit * (1 + 1e-12) - self._cost(layout)

    def _screen(self, layout: Layout, room: float, present: int | None = None) -> Array:
        """The loss with each sensor added, which is infinite for those that cannot be."""
        base = tuple(sorted(self.fixed + layout))
        if base not in self._screened:
            losses = np.full(len(self.sizes), np.inf)
            free = np.delete(np.arange(len(losses)), base)
            for size in np.unique(self.sizes[free]):
                sensors = free[self.sizes[free] == size]
                losses[sensors] = self._mean(*self.trials.screen(base, sensors))
            self._screened[base] = losses
        return np.where(self.costs <= room, self._screened[base], np.inf)

    def _shortlisted(self, layout: Layout, room: float, present: int) -> Array:
        """The rule's own loss, for the `present` sensor and the best of the screen."""
        screened = self._screen(layout, room)
        best = np.argsort(screened, kind="stable")[: SHORTLISTS[not self.few]]
        losses = np.full(len(screened), np.inf)
        for sensor in (present, *best[np.isfinite(screened[best])].tolist()):
            losses[sensor] = self._judge((*layout, sensor))
        return losses

    def _judge(self, layout: Layout) -> float:
        """The rule's own loss, over the same tests and runs for every layout."""
        layout, trials = tuple(sorted(self.fixed + layout)), self.trials
        if layout not in self._judged:
            self._extent = self._extent or _extent(trials, layout, trials.block, LEAST_SURVIVORS)
            self._judged[layout] = float(self._mean(trials.survivors(layout, *self._extent))[0])
        return self._judged[layout]

    def _present_loss(self, layout: Layout) -> float:
        """As the screen finds it."""
        if whole := self.fixed + layout:
            pairs, passes = self.trials.screen(whole[:-1], np.array(whole[-1:]))
            return float(self._mean(pairs, passes)[0])
        n_tests, n_runs = self.trials.table.n_classes, self.trials.block
        every = np.divmod(np.arange(n_tests * n_runs), n_runs)
        return float(self._mean(Pairs(*every, n_tests, n_runs))[0])

    def _mean(self, pairs: Pairs, passes: Array | None = None) -> Array:
        passes = np.ones((len(pairs.tests), 1), bool) if passes is None else passes
        return self.outcome(self.trials, pairs, passes).mean(axis=0)


def _extent(trials: Trials, layout: Layout, n_runs: int, least: float) -> tuple[int, int]:
    columns = trials.table.columns_of(layout)
    n_pairs = REPORTED_PAIRS if trials.limits_decide else RULED_ELEMENTS / trials.width
    return trials.extent(trials.share(columns, len(columns)), n_pairs, n_runs, least)


def _report(trials: Trials, layout: Layout, reported: list[Outcome]) -> dict[str, float]:
    # A sample of the runs gives a fair share, but too narrow a range.
    n_runs = trials.block if len(reported) == 1 else len(trials.rows)
    least = n_runs if outcomes.target_width in reported else 10 * LEAST_SURVIVORS
    pairs = trials.survivors(layout, *_extent(trials, layout, n_runs, least))
    row: dict[str, float] = {}
    for outcome in reported:
        values, name = outcome(trials, pairs, np.ones((len(pairs.runs), 1), bool)), outcome.__name__
        variance = values.var(ddof=1) / pairs.n_tests
        if outcome is outcomes.survivors:
            by_run = np.bincount(pairs.runs, minlength=pairs.n_runs) / pairs.n_tests
            variance += by_run.var() * (1 / pairs.n_runs - 1 / len(trials.rows))
        row |= {name: values.mean(), f"{name}_se": np.sqrt(variance)}
        row |= {f"{name}_{key}": np.quantile(values, level) for key, level in QUANTILES.items()}
    return row
