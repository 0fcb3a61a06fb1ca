"""Choosing the next level from the particles of this one.

Each term's guide is penalised first, since the worst residual is a rugged thing to follow, and then
its own discrepancy, until the penalty can become the rule's indicator. Weights are tempered in
last. In d dimensions a level of this kind gains about √d nats, where lowering a hard threshold
would gain a fixed amount.
"""

from dataclasses import replace

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.graph.target import Target
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.weights import effective_size


def next_level(target: Target, level: Level, final: Level, visited: Particles) -> Level | None:
    """The furthest that keeps enough effective size, or None if all the particles tie."""
    visited, last_share = visited[level.contains(visited)], TUNING.last_step * TUNING.step_share
    if np.isinf(level.penalties[: len(target.terms)]).all():
        return replace(
            level, beta=next_beta(visited.log_weight, level.beta, TUNING.step_share, last_share)
        )
    indicators = replace(final, beta=0.0 if target.is_weighted else 1.0)
    if indicators.contains(visited).mean() >= last_share:
        return indicators
    excess = level.excess(visited)
    columns = penalised_columns(target, excess)
    # Each column is penalised in units of its own spread, so that its units do not matter.
    above = excess[:, columns] - excess[:, columns].min(axis=0)
    spread = np.array([np.median(each[each > 0]) if each.any() else np.inf for each in above.T])
    if np.isinf(spread).all():
        return None
    penalties = level.penalties.copy()
    penalties[columns] += _largest_step(-(above / spread).sum(axis=1), TUNING.largest_step) / spread
    return replace(level, penalties=penalties)


def penalised_columns(target: Target, excess: Array) -> Array:
    """For each term, its guide's column until most particles meet that, and then its own."""
    guided = (excess[:, target.leading] > 0).mean(axis=0) > TUNING.guided_share
    return np.where(guided, target.leading, np.arange(len(target.terms)))


def next_beta(log_weights: Array, beta: float, share: float, last_share: float) -> float:
    """The next power of the weights, which leaves that `share` of the effective size."""
    if effective_size((1 - beta) * log_weights) >= last_share * len(log_weights):
        return 1.0
    return beta + _largest_step(log_weights, 1 - beta, share)


def _largest_step(log_weights: Array, most: float, share: float = TUNING.step_share) -> float:
    """The power of the weights that leaves the wanted share of their effective size."""
    wanted = share * len(log_weights)
    # The step's logarithm is bisected, since the first may be 1e-20.
    low, high = -300.0, np.log(most)
    while high - low > 0.02:
        middle = (low + high) / 2
        enough = effective_size(np.exp(middle) * log_weights) >= wanted
        low, high = (middle, high) if enough else (low, middle)
    return float(np.exp(high))
