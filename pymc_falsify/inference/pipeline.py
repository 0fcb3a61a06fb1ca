"""The stages in order: find the modes, temper a population, and measure what those found.

Each stage is a function of the evaluator and of earlier results. A run is a function of its seed
alone, so a checkpoint resumes by replaying it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.accuracy import chaotic_share, moves_the_fit, rejects_wrongly
from pymc_falsify.inference.estimate import Estimate
from pymc_falsify.inference.evaluator import Evaluator, Unfinished
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.measurement import measure
from pymc_falsify.inference.optimize.closest import approach
from pymc_falsify.inference.optimize.modes import Modes
from pymc_falsify.inference.optimize.multistart import find_modes
from pymc_falsify.inference.optimize.perturbed import perturbed_fits
from pymc_falsify.inference.options import Settings
from pymc_falsify.inference.smc.sampler import Population, is_final, spread_out, temper
from pymc_falsify.inference.threshold_path import measure_thresholds
from pymc_falsify.inference.tuning import TUNING


@dataclass
class History:
    """What a run has done so far, for its progress bar and for a report on any kind of end."""

    stage: str = "modes"
    searches: list[list[Population]] = field(default_factory=list)
    #: Why each search after the first was made.
    repeats: list[str] = field(default_factory=list)
    #: Points that an earlier version's checkpoint had reached, to start the optimiser from too.
    starts: Array | None = None
    #: Called with the points of each level passed.
    on_level: Callable[[Array], None] = lambda points: None

    def passed(self, population: Population) -> None:
        self.searches[-1].append(population)
        self.on_level(population.particles.points)


@dataclass(frozen=True)
class Outcome:
    """Without an `estimate`, the class is falsified."""

    estimate: Estimate | None
    #: Rows of φ or tolerance, log evidence and standard error, for the looser thresholds.
    path: list[tuple[float, float, float]]
    #: See `Evidence`.
    emulator_se: float | None = None
    emulator_share: float | None = None


def infer(evaluator: Evaluator, settings: Settings, history: History) -> Outcome:
    """Search, again with more particles while there is a reason to, and measure the result.

    Raises
    ------
    Unfinished
    """
    final, starts = Level.final(evaluator.target), history.starts
    size, levels = settings.particles, list[Population]()
    estimate: Estimate | None = None
    while True:
        history.stage, accuracy = "modes", evaluator.accuracy
        prior, modes = search_modes(evaluator, size, True, starts)
        optimised = evaluator.closest[:1]
        history.stage = "tempering"
        history.searches.append([])
        passed = temper(evaluator, prior, modes, final, size, history.passed)
        last, levels, earlier = passed[-1], levels + passed, estimate
        doubt = _beats_the_optimiser(evaluator, last.particles, optimised, modes)
        if is_final(last.level) or len(evaluator.survivors):
            history.stage = "reweighting"
            estimate, examples = _measure(evaluator, passed, modes, earlier, settings, accuracy)
            if earlier is not None:
                changed = not estimate.agrees_with(earlier, TUNING.agreement)
                doubt = "another search changed the evidence" if changed else None
            if rejects_wrongly(evaluator, final, estimate.particles, examples):
                evaluator.tighten()
                doubt, estimate = "solver error had rejected models that fit", None
        else:
            approach(evaluator, modes.optima[:0], prior[:0], until_survivor=True)
            if len(evaluator.survivors):
                doubt = "the population stalled, yet a model survives"
            elif len(history.searches) > 1 and _gain(evaluator, optimised) < TUNING.stall_progress:
                doubt = None
        if doubt is None:
            break
        history.repeats.append(doubt)
        if len(history.searches) >= TUNING.max_searches:
            raise Unfinished(
                "The searches cannot be reconciled. Narrow the priors, or pass more particles."
            )
        starts = evaluator.closest.points[: TUNING.n_minimax_starts]
        size *= 2 if evaluator.accuracy == accuracy else 1
    if estimate is None:
        _confirm_falsified(evaluator)
    history.stage = "thresholds"
    stricter = estimate.resampled(size, evaluator.rng) if estimate else evaluator.closest
    prior = prior if evaluator.accuracy == accuracy else prior[:0]
    path = measure_thresholds(evaluator, settings.thresholds, levels, modes, stricter, prior, size)
    history.stage = "done" if estimate else "falsified"
    return Outcome(estimate, path)


def search_modes(
    evaluator: Evaluator, size: int, until_survivor: bool, starts: Array | None = None
) -> tuple[Particles, Modes]:
    """Prior draws and the modes, at a solver accuracy that does not move the best fits."""
    target = evaluator.target
    while True:
        prior, accuracy = _draw_prior(evaluator, size), evaluator.accuracy
        common = Level.final(target).contains(prior).mean() >= TUNING.common_survival
        if common and until_survivor and not target.is_weighted:
            # Where many draws survive, a mode that none of them hits is small.
            return prior, Modes.none(target.space)
        n_starts = max(TUNING.least_starts, size // TUNING.particles_per_start)
        modes = find_modes(evaluator, prior, n_starts, starts)
        approach(evaluator, modes.optima, prior, until_survivor)
        _refuse_chaos(evaluator, prior, modes)
        while moves_the_fit(
            evaluator, evaluator.closest[: TUNING.n_minimax_starts], TUNING.passing_shift
        ):
            evaluator.tighten()
        if evaluator.accuracy > accuracy / TUNING.check_refinement:
            return prior, modes


def _refuse_chaos(evaluator: Evaluator, prior: Particles, modes: Modes) -> None:
    target = evaluator.target
    if target.is_stochastic or not len(modes.optima):
        return
    fitted = len(evaluator.survivors) if target.terms else modes.n_reaching >= TUNING.sure_hits
    if not fitted:
        share = chaotic_share(evaluator, prior.points[np.isfinite(prior.log_weight)])
        where, outcome = f"for about {share:.0%} of the prior", "find a fit or rule one out"
    elif modes.narrowest_width(target.space) < TUNING.chaos_probes[0]:
        # A lucky descent can end in a chaotic fit, of which a sample then covers only a part.
        share = chaotic_share(evaluator, modes.optima.points[[0] * TUNING.n_checked])
        where, outcome = "at the best fit", "measure the models that fit"
    else:
        return
    if share >= TUNING.chaotic_share:
        raise Unfinished(
            f"The response is chaotic {where}: the least change of the parameters scrambles it, "
            f"so no search can {outcome}. Shorten the record, or falsify on features of the "
            "response."
        )


def _draw_prior(evaluator: Evaluator, size: int) -> Particles:
    batches: list[Particles] = []
    alive = 0
    while len(batches) < 2 or (alive < size / 2 and len(batches) < TUNING.max_first_batches):
        batches.append(evaluator.run_prior(size))
        alive += np.isfinite(batches[-1].log_weight).sum()
    if not alive:
        evaluator.refuse_unsolved(evaluator.n_unfinished, among=0)
        raise Unfinished(
            f"None of {evaluator.n_simulations:,} prior draws has a finite prediction and log "
            "density, so there is nothing to steer by. Check the model at one prior draw, narrow "
            "the priors, or write a bounded error law as a falsifier, which can be approached."
        )
    return Particles.join(batches)


def _measure(
    evaluator: Evaluator,
    passed: list[Population],
    modes: Modes,
    earlier: Estimate | None,
    settings: Settings,
    accuracy: float,
) -> tuple[Estimate, Particles]:
    """From the levels that a search has `passed`, having begun at that `accuracy`."""
    prior, last = passed[0].particles, passed[-1]
    final, seeds, size = Level.final(evaluator.target), last.particles, settings.particles
    if not is_final(last.level):
        if evaluator.target.is_stochastic:
            _require_more_than_bad_luck(evaluator)
        seeds = spread_out(evaluator, evaluator.survivors, final, modes, size)
    while moves_the_fit(evaluator, seeds, TUNING.final_shift):
        evaluator.tighten()
        again = evaluator.run(seeds.points, seeds.log_prior)
        seeds = kept if len(kept := again[final.contains(again)]) else seeds
    if earlier is not None:
        seeds = Particles.join([seeds, earlier.resampled(len(seeds), evaluator.rng)])
    seeds = Particles.join([seeds, perturbed_fits(evaluator, modes, final, seeds)])
    prior = prior if evaluator.accuracy == accuracy else prior[:0]
    estimate, examples = measure(evaluator, final, seeds, prior, modes, settings, last.log_evidence)
    if estimate is None:
        raise Unfinished(
            "No proposal fits the posterior, and independent populations give evidences that "
            "cannot be reconciled. Narrow the priors, use fewer parameters, or pass more particles."
        )
    return estimate, examples


def _beats_the_optimiser(
    evaluator: Evaluator, particles: Particles, optimised: Particles, modes: Modes
) -> str | None:
    """Where descents fail, the modes rest on tempering alone, which may have lost one."""
    target = evaluator.target
    if target.is_stochastic or target.space.is_integer.all() or not len(modes.optima):
        return None
    if target.terms and not len(evaluator.survivors):
        beaten = _gain(evaluator, optimised) > TUNING.stall_progress
    else:
        costs = evaluator.fits(particles.points[: TUNING.n_checked, None]).cost
        beaten = np.median(costs) < modes.optima.costs.min() - TUNING.heavy_log_mass
        prior = np.median(particles.log_prior) + TUNING.heavy_log_mass
        beaten &= prior > target.space.log_prior(modes.optima.points[:1])[0]
    return "tempering found a better fit than the optimiser" if beaten else None


def _gain(evaluator: Evaluator, earlier: Particles) -> float:
    """The share of an earlier best fit's distance from surviving that has been closed since."""
    shortfall = evaluator.target.shortfall
    return float(1 - shortfall(evaluator.closest)[0] / shortfall(earlier)[0])


def _confirm_falsified(evaluator: Evaluator) -> None:
    evaluator.refuse_unsolved(evaluator.n_unfinished, among=0)
    if evaluator.target.is_stochastic:
        _require_more_than_bad_luck(evaluator)


def _require_more_than_bad_luck(evaluator: Evaluator) -> None:
    """A noisy simulator stalls a search too, when only its luckiest runs would survive."""
    best, shortfall = evaluator.closest[[0] * TUNING.luck_reruns], evaluator.target.shortfall
    again = shortfall(evaluator.run(best.points, best.log_prior))
    reach = TUNING.luck_deviations * np.std(again[np.isfinite(again)])
    if (again > 0).all() and not shortfall(best)[0] > reach:
        raise Unfinished(
            "The simulator's own noise almost never passes the falsifier, so survivors may "
            "exist but are too rare to find. Leave measurement noise out of the simulator and "
            "state it in the falsifier's errors, or compare summary statistics (sum_stat)."
        )
