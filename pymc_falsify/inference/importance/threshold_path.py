"""The evidence at looser thresholds, measured on the way back from the final one.

Tempering's own estimates can be far too low: a mode that matters in the end may be nearly empty of
particles on the way. So each threshold gets an importance sample of its own, which starts from the
best-suited level that the search passed *and* from the draws of the next stricter threshold.
"""

import numpy as np

from pymc_falsify.graph.particles import Particles
from pymc_falsify.graph.target import Target
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.importance.adaptive import reweight
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.optimize.modes import Modes
from pymc_falsify.inference.smc.sampler import Population, spread_out
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.weights import effective_size, resample


def measure_thresholds(
    evaluator: Evaluator,
    settings: list[float],
    levels: list[Population],
    modes: Modes,
    stricter: Particles,
    size: int,
) -> list[tuple[float, float, float]]:
    """Each of the `settings`, strictest first, with its log evidence and standard error."""
    target, rng, rows = evaluator.target, evaluator.rng, list[tuple[float, float, float]]()
    if not settings:
        return rows
    thresholds = target.terms[0].rule.thresholds(np.array(settings), target.observed[0])
    known = -np.inf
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
        found = reweight(evaluator, level, seeds, modes, size / 2, size, known)
        if not found.is_sound:
            # Resampled levels can be mostly copies, so the second try moves them apart first.
            seeds = spread_out(evaluator, seeds, level, modes, 2 * size)
            found = reweight(evaluator, level, seeds, modes, size / 2, size, known)
        if not found.is_sound:
            rows.append((setting, np.nan, np.nan))
            continue
        known, stricter = found.estimate.log_evidence, found.estimate.resampled(size, rng)
        rows.append((setting, known if target.is_weighted else min(known, 0), found.estimate.se))
    return rows


def looser_settings(target: Target, thresholds: object) -> list[float]:
    """The user's `thresholds`, checked, without the falsifier's own."""
    if thresholds is None:
        return []
    automatic = isinstance(thresholds, str)
    if automatic and thresholds != "auto":
        raise ValueError(f'thresholds must be numbers or "auto", not {thresholds!r}.')
    if len(target.terms) != 1:
        if automatic:
            return []
        raise ValueError(
            f"thresholds needs a model with exactly one falsifier, and this has "
            f"{len(target.terms)}. Run each setting separately."
        )
    rule, observed = target.terms[0].rule, target.observed[0]
    settings = rule.ladder() if automatic else np.unique(np.asarray(thresholds, dtype=float))
    for setting in settings:
        rule.at(setting)  # refuses a value that is out of range
    settings = settings[~np.isclose(settings, rule.setting, rtol=1e-12, atol=0)]
    if not len(settings):
        return []
    looser = rule.thresholds(settings, observed) >= target.goals[0]
    if not automatic and not np.all(looser):
        raise ValueError(
            f"thresholds {settings[~looser].tolist()} are stricter than the falsifier's own "
            f"{rule.setting_name} of {rule.setting:g}. Give the falsifier the strictest value."
        )
    return settings[looser].tolist()
