"""Independent populations, tempered from a fitted proposal to the target.

They measure the evidence where importance weights alone are too uneven. Their scatter is the
standard error. They share levels but no ancestors, and each half is moved by proposals that were
fitted to the other, so that none is biased.
"""

from dataclasses import replace

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.estimate import Estimate
from pymc_falsify.inference.evaluator import Evaluator, Unfinished
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.options import Settings
from pymc_falsify.inference.proposals.fitting import Hints
from pymc_falsify.inference.smc.moves import Mover, Proposer
from pymc_falsify.inference.smc.schedule import next_beta
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.weights import log_sum, normalized, resample


def replicate(
    evaluator: Evaluator, final: Level, start: Estimate, settings: Settings, attempt: int
) -> Estimate:
    """From the proposal of `start`. A later `attempt` mixes more thoroughly."""
    step = int(np.lcm(settings.chains, 2))
    count = -(-TUNING.n_replicates // step) * step
    size = (
        -(-max(settings.wanted, TUNING.replicate_particles * settings.particles) // count) * count
    )
    level = replace(final, beta=0.0, reference=start.proposal)
    memory_goal = TUNING.replicate_memory / np.sqrt(1 + attempt)
    particles, logs = _temper(evaluator, level, start.hints, count, size, memory_goal)
    # So few replicates need a wider error bar, as in Student's t.
    se = float(normalized(logs).std(ddof=1) * np.sqrt(count) * (1 + 1.3 / (count - 1)))
    means = particles.points.reshape(size // count, count, -1).mean(axis=0)
    independent = np.median(particles.points.var(axis=0) / means.var(axis=0, ddof=1)) * count / size
    weighted = particles, logs[np.arange(size) % count], np.arange(size), size
    return Estimate("replicates", start.proposal, start.hints, *weighted, se, min(independent, 1))


def _temper(
    evaluator: Evaluator, level: Level, hints: Hints, count: int, size: int, memory_goal: float
) -> tuple[Particles, Array]:
    """The particles and each replicate's log evidence. Particle i is of replicate `i % count`."""
    rng, reference, mover = evaluator.rng, level.reference, Mover()
    assert reference is not None
    batches: list[Particles] = []
    owners = np.zeros(0, dtype=int)
    while len(owners) < size / 2 and len(batches) < TUNING.max_first_batches:
        batch = evaluator.run(reference.draw(size, rng))
        inside = np.flatnonzero(level.contains(batch))
        batches.append(batch[inside])
        owners = np.append(owners, inside % count)
    if not len(owners):
        raise Unfinished("No draw from a proposal fitted to the survivors survives.")
    visited, n_visited = Particles.join(batches), len(batches) * size // count
    log_evidences = np.zeros(count)
    while level.beta < 1:
        log_ratios = visited.log_prior + visited.log_weight - reference.log_density(visited.points)
        beta = next_beta(log_ratios, level.beta, *[TUNING.replicate_step_share] * 2)
        log_weights, level = (beta - level.beta) * log_ratios, replace(level, beta=beta)
        chosen = np.empty(size, dtype=int)
        for index in range(count):
            rows = np.flatnonzero(owners == index)
            log_evidences[index] += log_sum(log_weights[rows]) - np.log(n_visited)
            # An extinct replicate counts as zero evidence, and goes on with borrowed particles.
            rows = rows if len(rows) else np.arange(len(owners))
            chosen[index::count] = rows[resample(log_weights[rows], size // count, rng)]
        points = visited.points[chosen]
        proposers = [Proposer.fit(half, hints, True, rng) for half in (points[1::2], points[::2])]
        sweeps = TUNING.replicate_sweeps * points.shape[1] ** 0.5 / memory_goal
        visits = mover.mix(evaluator, visited[chosen], level, proposers, memory_goal, sweeps)[0]
        visited, n_visited = Particles.join(visits), len(visits) * size // count
        owners = np.arange(len(visited)) % count
    return visits[-1], log_evidences
