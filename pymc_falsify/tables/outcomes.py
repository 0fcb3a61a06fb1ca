"""What a simulated test leaves open, in the measures that a layout of sensors is judged by."""

from collections.abc import Callable

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.tables.trials import Pairs, Trials

#: From the pairs, and a column per layout that says which of them survive, to a row per test.
type Outcome = Callable[[Trials, Pairs, Array], Array]


def survivors(trials: Trials, pairs: Pairs, passes: Array) -> Array:
    """The share of runs that survive."""
    return _by_test(np.add, pairs, passes, 0) / pairs.n_runs


def target_width(trials: Trials, pairs: Pairs, passes: Array) -> Array:
    """The range of the survivors' targets, which is 0 without any."""
    assert trials.table.target is not None
    values = np.where(passes, trials.table.target[trials.rows[pairs.runs], None], np.nan)
    most, least = (_by_test(end, pairs, values, np.nan) for end in (np.fmax, np.fmin))
    return np.nan_to_num(most - least)


def confusion(trials: Trials, pairs: Pairs, passes: Array) -> Array:
    """The probability that `compare` would give to the wrong classes."""
    table = trials.table
    classes = table.classes[trials.rows[: pairs.n_runs]]
    own, true = classes[pairs.runs], table.classes[trials.truths[pairs.tests]]
    weights = passes / np.bincount(classes)[own, None]
    wrong, total = (
        _by_test(np.add, pairs, w, 0) for w in (weights * (own != true)[:, None], weights)
    )
    undecided = np.full(total.shape, 1 - 1 / table.n_classes)
    return np.divide(wrong, total, out=undecided, where=total > 0)


def _by_test(reduction: np.ufunc, pairs: Pairs, values: Array, empty: float) -> Array:
    found = np.full((pairs.n_tests, values.shape[1]), empty, dtype=float)
    if len(starts := np.flatnonzero(np.diff(pairs.tests, prepend=-1))):
        dtype = np.int32 if values.dtype == bool else None
        found[pairs.tests[starts]] = reduction.reduceat(values, starts, axis=0, dtype=dtype)
    return found
