"""The evidence at looser thresholds, measured on the way back from the final one.

Tempering's own estimates can be far too low: a mode that matters in the end may be nearly empty of
particles on the way. So each threshold gets an importance sample of its own, which starts from the
best-suited level that the search passed *and* from the draws of the next stricter threshold.
"""

import numpy as np

from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.measurement import measure
from pymc_falsify.inference.optimize.modes import Modes
from pymc_falsify.inference.options import Settings
from pymc_falsify.inference.smc.sampler import Population, spread_out
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.weights import effective_size, resample


def measure_thresholds(
    evaluator: Evaluator,
    settings: list[float],
    levels: list[Population],
    modes: Modes,
    stricter: Particles,
    prior: Particles,
    size: int,
) -> list[tuple[float, float, float]]:
    """Each of the `settings`, strictest first, with its log evidence and standard error."""
    target, rng, rows = evaluator.target, evaluator.rng, list[tuple[float, float, float]]()
    if not settings:
        return rows
    thresholds = target.terms[0].rule.thresholds(np.array(settings), target.observed[0])
    known, rough = -np.inf, Settings(draws=1, chains=1, particles=size // 2, thresholds=[])
    for threshold, setting in sorted(zip(thresholds, settings, strict=True)):
        level = Level.final(target, threshold)
        seeds = stricter[level.contains(stricter)][: size // 4]
        options = [(past.particles, level.log_ratio(past.level, past.particles)) for past in levels]
        particles, log_weights = max(options, key=lambda option: effective_size(option[1]))
        if effective_size(log_weights) >= TUNING.points_per_term * (target.space.dimension + 2):
            seeds = Particles.join([seeds, particles[resample(log_weights, size, rng)]])
        elif len(seeds):
            seeds = spread_out(evaluator, seeds, level, modes, size)
        else:
            rows.append((setting, -np.inf, 0.0))
            continue
        found = measure(evaluator, level, seeds, prior, modes, rough, known)[0]
        if found is None:
            rows.append((setting, np.nan, np.nan))
            continue
        known, stricter = found.log_evidence, found.resampled(size, rng)
        rows.append((setting, known if target.is_weighted else min(known, 0), found.se))
    return rows
