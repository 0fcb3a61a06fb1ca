"""Which prior draws to descend from."""

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.optimize.modes import Modes
from pymc_falsify.inference.tuning import TUNING


def choose_starts(evaluator: Evaluator, candidates: Particles, n: int, modes: Modes) -> Array:
    """By turns: the best draws, the least expected, and in each list those far from any earlier.

    The best alone would crowd into the widest basin.
    """
    order = best_first(evaluator, candidates)
    best = order[: min(TUNING.draws_per_start * n, TUNING.max_clustered)]
    folded = modes.symmetry.fold(candidates.points)[0]
    scaled = folded / evaluator.target.space.spread
    rankings = [order, best[_most_remote(scaled[best])]]
    if len(modes.optima):
        unexpected = _least_expected(evaluator, candidates, folded, modes)[: len(best)]
        rankings += [unexpected, unexpected[_most_remote(scaled[unexpected])]]
    turns = np.column_stack([ranking[: min(n, len(best))] for ranking in rankings]).ravel()
    return turns[np.sort(np.unique(turns, return_index=True)[1])[:n]]


def best_first(evaluator: Evaluator, particles: Particles) -> Array:
    """By the sum of their ranks on the terms, whose units then do not matter."""
    target = evaluator.target
    columns = [
        *particles.scores[:, target.leading].T,
        *[-particles.log_weight] * target.is_weighted,
    ]
    ranks = np.argsort(np.argsort(np.reshape(columns, (-1, len(particles)))), axis=1)
    return np.argsort(ranks.sum(axis=0), kind="stable")


def _most_remote(ordered: Array) -> Array:
    """By distance from the nearest earlier point, which marks the head of another basin.

    See Preuss, "Niching the CMA-ES via nearest-better clustering" (2010).
    """
    centred = ordered - ordered[:1]
    squares = np.square(centred).sum(axis=1)
    distances = squares[:, None] + squares - 2 * centred @ centred.T
    distances[np.triu_indices(len(ordered))] = np.inf
    return np.argsort(-distances.min(axis=1, initial=np.inf))


@np.errstate(all="ignore")
def _least_expected(
    evaluator: Evaluator, candidates: Particles, folded: Array, modes: Modes
) -> Array:
    """By cost over what the known modes predict. A low ratio marks another basin, however poor."""
    space, known, symmetry = (
        evaluator.target.space,
        modes.optima[: TUNING.move_modes],
        modes.symmetry,
    )
    expected = np.full(len(folded), np.inf)
    for index, cell in enumerate(symmetry.cells(known.points)):
        beside = symmetry.unfold(folded, np.tile(cell, (len(folded), 1)))
        offsets = ((beside - known.points[index]) / space.spread)[:, ~space.is_integer]
        rises = (offsets @ known.curvatures[index] * offsets).sum(axis=1) / 2
        expected = np.minimum(expected, rises + known.costs[index] - known.costs.min())
    both = Particles.join([evaluator.run(known.points[[known.costs.argmin()]]), candidates])
    costs = both.scores[:, evaluator.target.leading].sum(axis=1) / 2 - both.log_weight
    return np.argsort((costs[1:] - costs[0] + 1) / (expected + 1))
