"""Local descents from many prior draws, in waves, until another mode is unlikely to exist.

An importance sample cannot see a mode that it never draws from, and tempering loses narrow ones: on
an oscillator, the best fit's basin can hold under a thousandth of the mass halfway down. The modes
become components of every proposal. That changes no target and no weight: it only offers moves.
"""

from dataclasses import replace

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.evaluator import Evaluator, Unfinished
from pymc_falsify.inference.optimize import levenberg_marquardt, quasi_newton
from pymc_falsify.inference.optimize.modes import Modes
from pymc_falsify.inference.optimize.steps import Optima
from pymc_falsify.inference.optimize.symmetries import find_symmetry
from pymc_falsify.inference.proposals.symmetry import Symmetry
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.weights import normalized


def find_modes(evaluator: Evaluator, prior: Particles, n_starts: int, given: Array | None) -> Modes:
    """Descend from `n_starts` of the `prior` draws and from any `given` points, then from more."""
    target, space = evaluator.target, evaluator.target.space
    if space.is_integer.all():
        return Modes.none(space)
    candidates = prior[np.isfinite(prior.log_weight)]
    merit = _merit(evaluator, candidates)
    opaque = is_opaque(evaluator, candidates.points[np.argsort(merit)[: TUNING.least_starts]])
    modes, optima, symmetry = Modes.none(space), Modes.none(space).optima, Symmetry()
    best_cost, centre = np.inf, optima
    for wave in range(TUNING.max_waves):
        n = max(n_starts, len(optima))
        if len(candidates) < TUNING.draws_per_start * n and wave:
            more = evaluator.run_prior(TUNING.draws_per_start * n)
            candidates = Particles.join([candidates, more[np.isfinite(more.log_weight)]])
        chosen = _choose_starts(evaluator, candidates, n, modes)
        starts, candidates = (
            candidates.points[chosen],
            candidates[np.delete(np.arange(len(candidates)), chosen)],
        )
        if not wave:
            rare = space.draw_rare(n_starts, evaluator.rng)
            starts = np.vstack(
                [starts, rare, starts[:0] if given is None else given[:: -(-len(given) // n)]]
            )
        optima += descend(evaluator, starts, opaque)
        if not np.isfinite(optima.costs).any():
            break
        temperature = mode_temperature(evaluator, optima)
        modes = Modes.cluster(space, optima, symmetry, temperature)
        if opaque:
            modes = _with_measured_curvature(evaluator, modes, temperature)
        heavy, isolated = _classify(evaluator, modes, temperature)
        if heavy.sum() > 1 and isolated[0]:
            centre = centre if symmetry.groups else modes.optima[:1]
            others = modes.optima.points[heavy & isolated]
            symmetry = find_symmetry(evaluator, centre, others, symmetry)
            if symmetry is not modes.symmetry:
                modes = Modes.cluster(space, optima, symmetry, temperature)
                heavy, isolated = _classify(evaluator, modes, temperature)
        count, hits = max(int((heavy & isolated).sum()), 1), modes.hits[heavy].sum()
        modes = replace(modes, n_reaching=int(hits))
        # So many descents would not all have missed one of count + 1 modes of like reach.
        enough = hits >= np.log((count + 1) / TUNING.mode_risk) / np.log1p(1 / count)
        # By the Good-Turing estimate, as much is unseen as has been seen only once.
        shares = normalized(modes.log_masses(space, temperature))
        unseen = shares[heavy & isolated & (modes.hits == 1)].sum()
        counting = count > 1 and (not enough or unseen > TUNING.unseen_share)
        improved, best_cost = (
            optima.costs.min() < best_cost - TUNING.heavy_log_mass * temperature,
            optima.costs.min(),
        )
        if count > TUNING.max_modes or (counting and wave == TUNING.max_waves - 1):
            raise Unfinished(
                f"The fit has at least {count} separate modes, and more keep turning up. "
                "Narrow the priors, or order parameters that can change places."
            )
        # A few more waves go for a best fit that is new or seldom reached, whatever it costs.
        few_waves, more_waves = (wave + 1 < most for most in TUNING.patient_waves)
        doubtful = more_waves and (improved or hits < TUNING.least_hits)
        if wave and not (counting or doubtful or (few_waves and not enough)):
            break
    if len(modes.optima) and target.cost.record_lengths and not opaque:
        modes = _with_facets(evaluator, modes)
    return modes


@np.errstate(all="ignore")
def _with_facets(evaluator: Evaluator, modes: Modes) -> Modes:
    space, n = evaluator.target.space, sum(evaluator.target.cost.record_lengths)
    _, jacobian, changes = levenberg_marquardt.linearise(evaluator, modes.optima.points[:1], 0)
    jacobian, changes = jacobian[0].T[:n], changes[0].T[:n]
    precisions = np.abs(jacobian * changes).sum(axis=1) / np.square(jacobian).sum(axis=1)
    precisions = np.where(np.isfinite(precisions), precisions, 0)
    facets = np.zeros((n, space.dimension))
    facets[:, ~space.is_integer] = np.sqrt(precisions)[:, None] * np.nan_to_num(jacobian)
    return replace(modes, facets=facets / space.spread, precisions=precisions)


def descend(evaluator: Evaluator, starts: Array, opaque: bool, with_prior: bool = True) -> Optima:
    if opaque:
        return quasi_newton.descend(evaluator, starts, with_prior)
    cost = evaluator.target.cost
    long = max(cost.record_lengths, default=0) >= TUNING.long_record * len(cost.columns)
    # The start of a record can also mislead, so some descents fit the whole from the outset.
    growing = long & with_prior & (np.arange(len(starts)) % TUNING.whole_record_every != 0)
    return levenberg_marquardt.descend(evaluator, starts, growing=growing, with_prior=with_prior)


@np.errstate(all="ignore")
def is_opaque(evaluator: Evaluator, points: Array) -> bool:
    """Whether the cost's features are too few, or enter it too plainly, to show its curvature."""
    cost = evaluator.target.cost
    _, jacobian, slope_changes = levenberg_marquardt.linearise(evaluator, points, 0)
    if cost.is_least_squares or cost.n_residuals:
        return False
    curvatures = (jacobian * slope_changes).sum(axis=2)[:, ~cost.is_nuisance]
    straight = np.mean(np.nan_to_num(curvatures) == 0) > 0.5
    return bool(straight or 0 < sum(cost.record_lengths) < np.count_nonzero(~cost.is_nuisance))


def mode_temperature(evaluator: Evaluator, optima: Optima) -> float:
    """The rise in cost, per nat of mass, by which optima are told apart and weighed."""
    target = evaluator.target
    if not target.terms:
        return 1.0
    # A falsified class is judged on the scale of its own misfit.
    return TUNING.falsifier_temperature * max(1, 2 * optima.costs.min() / target.cost.n_residuals)


def _classify(evaluator: Evaluator, modes: Modes, temperature: float) -> tuple[Array, Array]:
    """Which modes matter, and which are single points rather than places on a ridge."""
    space, cost = evaluator.target.space, evaluator.target.cost
    log_masses = modes.log_masses(space, temperature)
    isolated = modes.isolated(space) & (len(cost.index_columns) == 0)
    if not evaluator.target.is_stochastic:
        isolated &= modes.optima.converged
    return log_masses > log_masses[0] - TUNING.heavy_log_mass, isolated


def _with_measured_curvature(evaluator: Evaluator, modes: Modes, temperature: float) -> Modes:
    n = int(_classify(evaluator, modes, temperature)[0].sum())
    n = min(n, max(2, TUNING.curvature_budget // modes.optima.gradients.shape[1] ** 2))
    return replace(
        modes, optima=quasi_newton.measure_curvature(evaluator, modes.optima[:n]) + modes.optima[n:]
    )


def _merit(evaluator: Evaluator, particles: Particles) -> Array:
    """The sum of each particle's ranks on the terms, lowest for the best."""
    target = evaluator.target
    columns = [-particles.log_weight] * target.is_weighted + [
        *particles.scores[:, target.leading].T
    ]
    return np.argsort(np.argsort(columns), axis=1).sum(axis=0)


@np.errstate(all="ignore")
def _choose_starts(evaluator: Evaluator, candidates: Particles, n: int, modes: Modes) -> Array:
    """By turns: the best draws, those far from any better one, and the least expected.

    The best crowd into the widest basin. Distance from a better draw marks the head of another
    (Preuss, "Niching the CMA-ES via nearest-better clustering", 2010). So does a draw that is far
    likelier than the known modes predict, however poor it is.
    """
    space = evaluator.target.space
    order = np.argsort(_merit(evaluator, candidates), kind="stable")
    best = order[: min(TUNING.draws_per_start * n, TUNING.max_clustered)]
    scaled = modes.symmetry.fold(candidates.points[best])[0] / space.spread
    scaled -= scaled[:1]
    squares = np.square(scaled).sum(axis=1)
    distances = squares[:, None] + squares - 2 * scaled @ scaled.T
    distances[np.triu_indices(len(best))] = np.inf
    rankings = [order, best[np.argsort(-distances.min(axis=1, initial=np.inf))]]
    if len(modes.optima):
        known = modes.optima[: TUNING.move_modes]
        folded, cells = (
            modes.symmetry.fold(candidates.points)[0],
            modes.symmetry.cells(known.points),
        )
        beside = np.array(
            [modes.symmetry.unfold(folded, np.tile(cell, (len(folded), 1))) for cell in cells]
        )
        offsets = ((beside - known.points[:, None]) / space.spread)[..., ~space.is_integer]
        rises = (offsets @ known.curvatures * offsets).sum(axis=2) / 2
        expected = (rises + (known.costs - known.costs.min())[:, None]).min(axis=0)
        both = Particles.join([evaluator.run(known.points[[known.costs.argmin()]]), candidates])
        found = both.scores[:, evaluator.target.leading].sum(axis=1) / 2 - both.log_weight
        rankings.insert(0, np.argsort((found[1:] - found[0] + 1) / (expected + 1)))
    turns = np.column_stack([ranking[: min(n, len(best))] for ranking in rankings]).ravel()
    return turns[np.sort(np.unique(turns, return_index=True)[1])[:n]]
