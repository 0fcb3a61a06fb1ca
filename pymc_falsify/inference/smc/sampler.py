"""One population's way from the prior to the target. It finds the mass, and does not measure it.

Each level is chosen from all the states that the particles visited at the last one, not only from
where they ended (Dau and Chopin, "Waste-free sequential Monte Carlo", 2022).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.optimize.modes import Modes
from pymc_falsify.inference.optimize.perturbed import perturbed_fits
from pymc_falsify.inference.proposals.transforms import log_volume
from pymc_falsify.inference.smc.moves import Mover, Proposer
from pymc_falsify.inference.smc.schedule import next_level, penalised_columns
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.weights import effective_size, first_appearances, log_sum, resample


@dataclass(frozen=True)
class Population:
    """Equally weighted particles of a level, and a rough log evidence of it."""

    level: Level
    particles: Particles
    log_evidence: float
    #: Spent by the run when the level was passed.
    n_simulations: int


def temper(
    evaluator: Evaluator,
    prior: Particles,
    modes: Modes,
    final: Level,
    size: int,
    passed: Callable[[Population], None] = lambda population: None,
) -> list[Population]:
    """A population for each level from the prior on. The last is of `final`, or it has stalled."""
    target, rng = evaluator.target, evaluator.rng
    level, visited, mover, thorough = final.at_prior(), prior, Mover(), False
    levels = [Population(level, prior, 0.0, evaluator.n_simulations)]
    # The more descents have reached the best fit, the fewer particles need look for another. Under
    # noise few of them are distinct, and the last proposal is fitted to those alone.
    halvings = 0 if target.is_stochastic else modes.n_reaching / TUNING.hits_per_halving
    dimension = max(target.space.dimension, TUNING.few_dimensions)
    fewest = min(TUNING.least_particles_per_dimension * dimension, size // 2)
    n = max(int(size * 0.5**halvings), fewest)
    while not is_final(level) and not _has_stalled(evaluator, levels):
        new = next_level(target, level, final, visited) or level
        log_weights = new.log_ratio(level, visited)
        log_evidence = levels[-1].log_evidence + log_sum(log_weights) - np.log(len(visited))
        level, particles = new, visited[resample(log_weights, n, rng)]
        if is_final(level) and effective_size(log_weights) >= size / 2:
            particles = visited[resample(log_weights, max(size, len(visited) // 2), rng)]
        else:
            visits, memory = _rejuvenate(evaluator, particles, level, modes, mover, thorough)
            visited = Particles.join(visits)
            particles = visited[-size:] if is_final(level) else visits[-1]
            thorough = memory > TUNING.thorough_memory and modes.n_reaching < TUNING.sure_hits
        levels.append(Population(level, particles, float(log_evidence), evaluator.n_simulations))
        passed(levels[-1])
    return levels


def spread_out(
    evaluator: Evaluator,
    seeds: Particles,
    level: Level,
    modes: Modes,
    size: int,
) -> Particles:
    """At least `size` particles of `level`, grown from `seeds` that may be few or crowded."""
    if len(fits := perturbed_fits(evaluator, modes, level, seeds)):
        share = len(seeds) / (2 * TUNING.n_perturbed)
        seeds = Particles.join([seeds, *[fits] * max(round(share), 1)])
    particles = seeds[resample(np.zeros(len(seeds)), size, evaluator.rng)]
    for _ in range(2):
        visits = _rejuvenate(evaluator, particles, level, modes, Mover(), thorough=True)[0]
        particles = visits[-1]
    # Moves take the fits back out of the tails, where a proposal is most in need of them.
    return Particles.join([*visits[::-2], *[fits] * TUNING.copies_per_fit])


def _rejuvenate(
    evaluator: Evaluator,
    particles: Particles,
    level: Level,
    modes: Modes,
    mover: Mover,
    thorough: bool,
) -> tuple[list[Particles], float]:
    """Fit a proposal to the particles and move them with it, again for as long as they drift.

    A population that lags behind its level proposes too narrowly, and so falls further behind.
    """
    space, rng, n = evaluator.target.space, evaluator.rng, len(particles)
    sweeps = TUNING.least_sweeps + TUNING.sweeps_per_dimension * space.dimension
    hints = modes.hints(evaluator, particles, level, TUNING.move_modes)
    # On the way, lag compounds only in many dimensions.
    rounds = min(1 + space.dimension // TUNING.dimensions_per_refit, TUNING.max_refits)
    for _ in range(TUNING.max_refits if is_final(level) else rounds):
        points = particles.points
        if len(first_appearances(points)[0]) <= space.dimension + 1:
            # So few give no shape. They are blurred at every scale, and moves find the right one.
            scales = TUNING.finest_blur ** rng.random((n, 1))
            points = points + scales * space.spread * rng.standard_normal(points.shape)
        proposer = Proposer.fit(points, hints, thorough, rng)
        visits, memory = mover.mix(
            evaluator, particles, level, [proposer], TUNING.memory_goal, sweeps
        )
        before, particles = particles, visits[-1]
        rises = level.log_density(particles) - level.log_density(before)
        volumes = [
            log_volume(modes.symmetry.fold(each.points)[0], np.full(n, 1 / n))
            for each in (before, particles)
        ]
        growth = volumes[1] - volumes[0]
        rising = rises.mean() > TUNING.drift_errors * rises.std() / np.sqrt(n)
        if not rising and growth < TUNING.settled_growth + space.dimension**2 / n:
            break
    return visits, memory


def is_final(level: Level) -> bool:
    return level.beta == 1


def _has_stalled(evaluator: Evaluator, levels: list[Population]) -> bool:
    """Whether the last few levels have brought the population hardly any nearer to surviving,
    or it has come down to the best fit that anything has found."""
    last = levels[-1]
    if len(levels) > TUNING.max_levels:
        return True
    known = len(evaluator.survivors) > 0
    window = TUNING.stall_levels * (TUNING.known_survivor_patience if known else 1)
    if last.level.penalties.max(initial=0) == 0:
        window = TUNING.plateau_levels
    if len(levels) <= window + 1 or last.level.beta > 0:
        return False
    shortfall = evaluator.target.shortfall
    if (
        not known
        and np.median(shortfall(last.particles))
        < (1 + TUNING.floor_margin) * shortfall(evaluator.closest)[0]
    ):
        return True
    now, then = (last.level.excess(each.particles) for each in (last, levels[-1 - window]))
    columns = penalised_columns(evaluator.target, now)
    weights = np.nan_to_num(last.level.penalties[columns], posinf=0) + 1e-300

    def typical(excess: Array) -> float:
        return float(np.median(excess[:, columns] @ weights))

    return typical(now) > (1 - TUNING.stall_progress) * typical(then)
