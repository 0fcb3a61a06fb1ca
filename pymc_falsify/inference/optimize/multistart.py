"""Local descents from many prior draws, in waves, until another mode is unlikely to exist.

An importance sample cannot see a mode that it never draws from, and tempering loses narrow ones: on
an oscillator, the best fit's basin can hold under a thousandth of the mass halfway down. The modes
become components of every proposal. That changes no target and no weight: it only offers moves.
"""

from dataclasses import replace

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.graph.target import Target
from pymc_falsify.inference.evaluator import Evaluator, Unfinished
from pymc_falsify.inference.optimize import levenberg_marquardt, quasi_newton
from pymc_falsify.inference.optimize.modes import Modes
from pymc_falsify.inference.optimize.starts import best_first, choose_starts
from pymc_falsify.inference.optimize.steps import Optima
from pymc_falsify.inference.optimize.symmetries import find_symmetry
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.weights import normalized


def find_modes(evaluator: Evaluator, prior: Particles, n_starts: int, given: Array | None) -> Modes:
    """Descend from `n_starts` of the `prior` draws and from any `given` points, then from more."""
    target, space = evaluator.target, evaluator.target.space
    if space.is_integer.all():
        return Modes.none(space)
    candidates = prior[np.isfinite(prior.log_weight)]
    best = candidates.points[best_first(evaluator, candidates)[: TUNING.least_starts]]
    (opaque, linear), modes = _kind_of_cost(evaluator, best), Modes.none(space)
    optima, centre, n_peaks = modes.optima, modes.optima, 0
    extra = space.draw_rare(n_starts, evaluator.rng)
    if given is not None:
        extra = np.vstack([extra, given[:: -(-len(given) // n_starts)]])
    for wave in range(TUNING.max_waves):
        n, earlier_best = max(n_starts, len(optima)), optima.costs.min(initial=np.inf)
        if wave and len(candidates) < TUNING.draws_per_start * n:
            more = evaluator.run_prior(TUNING.draws_per_start * n)
            candidates = Particles.join([candidates, more[np.isfinite(more.log_weight)]])
        if not len(candidates):
            break
        chosen = choose_starts(evaluator, candidates, n, modes)
        starts = np.vstack([candidates.points[chosen], extra])
        # Horizons avoid local optima. There are none to avoid if all descents end together.
        optima += descend(evaluator, starts, opaque, not linear and len(modes.optima) != 1)
        candidates, extra = candidates[np.delete(np.arange(len(candidates)), chosen)], extra[:0]
        if not np.isfinite(optima.costs).any():
            break
        noise = _noise(evaluator, optima)
        temperature = _mode_temperature(evaluator.target, optima, noise)
        modes = Modes.cluster(space, optima, modes.symmetry, temperature)
        if opaque:
            modes = _with_measured_curvature(evaluator, modes, temperature)
        heavy, peaks = _classify(evaluator, modes, temperature)
        # Copies need no confirming, since each map is tested.
        copies = heavy & modes.isolated(target.cost) if target.is_stochastic else peaks
        if copies[0] and copies.sum() > 1:
            centre = centre if modes.symmetry.groups else modes.optima[:1]
            symmetry = find_symmetry(
                evaluator, centre, modes.optima.points[copies], modes.symmetry, temperature
            )
            if symmetry is not modes.symmetry:
                modes = Modes.cluster(space, optima, symmetry, temperature)
                heavy, peaks = _classify(evaluator, modes, temperature)
        modes = replace(modes, n_reaching=int(modes.hits[heavy].sum()), noise=noise)
        # By the Good-Turing estimate, as much is unseen as has been seen only once.
        unseen = normalized(modes.log_masses(space, temperature))[peaks & (modes.hits == 1)].sum()
        improved = optima.costs.min() < earlier_best - TUNING.heavy_log_mass * temperature
        n_earlier, n_peaks = n_peaks, int(peaks.sum())
        if wave and _suffices(
            wave + 1, n_peaks, n_peaks > n_earlier, modes.n_reaching, unseen, improved
        ):
            break
    if len(modes.optima) and target.cost.record_lengths and not opaque:
        modes = _with_facets(evaluator, modes)
    return modes


def _suffices(
    n_waves: int, n_peaks: int, grew: bool, hits: int, unseen: float, improved: bool
) -> bool:
    # So many descents would not all have missed one of n + 1 modes of like reach.
    enough = hits >= np.log((max(n_peaks, 1) + 1) / TUNING.mode_risk) / np.log1p(
        1 / max(n_peaks, 1)
    )
    counting = n_peaks > 1 and (grew or not enough or unseen > TUNING.unseen_share)
    if n_peaks > TUNING.max_modes or (counting and n_waves == TUNING.max_waves):
        raise Unfinished(
            f"The fit has at least {n_peaks} separate modes, and more keep turning up. "
            "Narrow the priors, or order parameters that can change places."
        )
    # A single best fit that is new or seldom reached gets only a few more waves.
    few, more = (n_waves < most for most in TUNING.patient_waves)
    return not (
        counting or (few and not enough) or (more and (improved or hits < TUNING.least_hits))
    )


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


def descend(evaluator: Evaluator, starts: Array, opaque: bool, horizons: bool) -> Optima:
    if opaque:
        return quasi_newton.descend(evaluator, starts)
    if evaluator.target.is_stochastic:
        return levenberg_marquardt.descend(evaluator, starts, iterations=TUNING.noisy_iterations)
    cost = evaluator.target.cost
    long = max(cost.record_lengths, default=0) >= TUNING.long_record * len(cost.columns)
    # The start of a record can also mislead, so some descents fit the whole from the outset.
    growing = horizons & long & (np.arange(len(starts)) % TUNING.whole_record_every != 0)
    return levenberg_marquardt.descend(evaluator, starts, growing=growing)


@np.errstate(all="ignore")
def _kind_of_cost(evaluator: Evaluator, points: Array) -> tuple[bool, bool]:
    """Whether it is opaque, and whether its features are linear in the parameters.

    An opaque cost's features are too few, or enter it too plainly, to show its curvature.
    """
    cost = evaluator.target.cost
    _, jacobian, slope_changes = levenberg_marquardt.linearise(evaluator, points, 0)
    change, size = (np.abs(each).max(initial=0) for each in (jacobian - jacobian[0], jacobian))
    linear = bool(change < TUNING.linear_change * size)
    if cost.is_least_squares or cost.n_residuals:
        return False, linear
    curvatures = (jacobian * slope_changes).sum(axis=2)[:, ~cost.is_nuisance]
    straight = np.mean(np.nan_to_num(curvatures) == 0) > 0.5
    few = 0 < sum(cost.record_lengths) < np.count_nonzero(~cost.is_nuisance)
    return bool(straight or (few and not cost.has_predictions)), linear


def _noise(evaluator: Evaluator, optima: Optima) -> float:
    if not evaluator.target.is_stochastic:
        return 0.0
    costs = evaluator.fits(optima.points[[[optima.costs.argmin()]] * TUNING.n_checked]).cost
    return float(np.std(np.where(np.isfinite(costs), costs, optima.costs.min())))


def _mode_temperature(target: Target, optima: Optima, noise: float) -> float:
    """The rise in cost, per nat of mass, by which optima are told apart and weighed."""
    # Each descent ends at the optimum of its own noise, so they scatter that much more.
    scatter = TUNING.noise_temperature * noise
    if not target.terms:
        return 1 + scatter
    # A falsified class is judged on the scale of its own misfit.
    misfit = max(1, 2 * optima.costs.min() / target.cost.n_residuals)
    return float(TUNING.falsifier_temperature * misfit + scatter)


def _classify(evaluator: Evaluator, modes: Modes, temperature: float) -> tuple[Array, Array]:
    """Which modes matter, and which of those are single points rather than places on a ridge."""
    space, cost = evaluator.target.space, evaluator.target.cost
    log_masses = modes.log_masses(space, temperature)
    isolated = modes.isolated(cost) & (len(cost.index_columns) == 0)
    # Under noise no descent settles, and only a second one at the same place confirms it.
    isolated &= modes.hits > 1 if evaluator.target.is_stochastic else modes.optima.converged
    heavy = log_masses > log_masses[0] - TUNING.heavy_log_mass
    return heavy, heavy & isolated


def _with_measured_curvature(evaluator: Evaluator, modes: Modes, temperature: float) -> Modes:
    n = int(_classify(evaluator, modes, temperature)[0].sum())
    n = min(n, max(2, TUNING.curvature_budget // modes.optima.gradients.shape[1] ** 2))
    return replace(
        modes, optima=quasi_newton.measure_curvature(evaluator, modes.optima[:n]) + modes.optima[n:]
    )
