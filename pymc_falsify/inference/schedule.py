"""Choosing the next level from the particles of this one, and noticing when there is none."""

from dataclasses import dataclass

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.weights import effective_size

#: The share of a level's mass that the next one keeps.
SURVIVAL = 0.25


@dataclass
class Stage:
    """One level passed."""

    cuts: Array
    worst: Array  # each term's largest discrepancy in the population
    beta: float
    log_evidence: float
    n_simulations: int


def lower_cuts(scores: Array, goals: Array) -> Array | None:
    """Cuts that a `SURVIVAL` share of the rows meet, or None if all the rows tie.

    Columns are lowered by the same rank, so their units do not matter, and none past its goal.
    """
    ordered = np.sort(scores, axis=0)

    def cuts_at(rank: int) -> Array:
        return np.maximum(ordered[rank], goals)

    def survivors(rank: int) -> int:
        return int((scores <= cuts_at(rank)).all(axis=1).sum())

    if (scores <= goals).all(axis=1).mean() >= 0.6 * SURVIVAL:
        return goals
    low, high = 0, len(scores) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (
            (low, middle) if survivors(middle) >= SURVIVAL * len(scores) else (middle + 1, high)
        )
    if survivors(low) < len(scores):
        return cuts_at(low)
    # The rank fell on a plateau at the top, so step off its edge, however few lie below it.
    return cuts_at(low - 1) if low and survivors(low - 1) else None


def raise_beta(log_weights: Array, beta: float) -> float:
    """The next power of the weights, which leaves a `SURVIVAL` share of the effective size."""
    wanted = SURVIVAL * len(log_weights)
    if effective_size((1 - beta) * log_weights) >= 0.6 * wanted:
        return 1.0
    # Bisect the step's logarithm, since the first may be 1e-20.
    low, high = -300.0, np.log(1 - beta)
    while high - low > 0.02:
        middle = (low + high) / 2
        enough = effective_size(np.exp(middle) * log_weights) >= wanted
        low, high = (middle, high) if enough else (low, middle)
    return beta + float(np.exp(high))


def has_stalled(
    stages: list[Stage], columns: Array, goals: Array, window: float, share: float, slowdown: float
) -> bool:
    """Whether the cuts are closing in on a floor above their goals.

    Near an optimum, each `window` of log mass given up buys less than the last. On a gentle slope
    that leads to a steep one, it buys more. The last half window must have bought under `share`
    of the remaining gap, and under `slowdown` times what the half before it bought.
    """
    depth = -np.array([stage.log_evidence for stage in stages])
    cuts = np.array([stage.cuts[columns] for stage in stages])
    marks = np.searchsorted(depth, depth[-1] - window * np.array([1, 0.5]), side="right") - 1
    if marks[0] < 0 or not np.isfinite(cuts[marks[0]]).all():
        return False
    first, middle, last = cuts[marks[0]], cuts[marks[1]], cuts[-1]
    gap = last - goals[columns]
    slowing = (middle - last <= share * gap) & (middle - last <= slowdown * (first - middle))
    return bool((slowing | (gap <= 0)).all())
