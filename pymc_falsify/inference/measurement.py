"""The evidence of a level from rough seeds: by importance sampling, or else by replicates."""

from dataclasses import replace

from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.estimate import Estimate
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.importance.adaptive import reweight
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.optimize.modes import Modes
from pymc_falsify.inference.options import Settings
from pymc_falsify.inference.smc.replicates import replicate
from pymc_falsify.inference.smc.sampler import spread_out
from pymc_falsify.inference.tuning import TUNING


def measure(
    evaluator: Evaluator,
    level: Level,
    seeds: Particles,
    prior: Particles,
    modes: Modes,
    settings: Settings,
    log_evidence: float,
) -> tuple[Estimate | None, Particles]:
    """An estimate, unless none can be trusted, and some of its proposal's draws.

    The `prior` draws must have been solved at the present accuracy.
    """
    # The prior's survivors are independent draws of the answer, which need not be paid for twice.
    survives = level.contains(prior) & (not evaluator.target.is_weighted)
    rest = replace(settings, draws=max(settings.draws - int(survives.sum()) // settings.chains, 1))
    estimate, examples = _from_proposals(evaluator, level, seeds, modes, rest, log_evidence)
    if estimate is not None and survives.any():
        estimate = estimate.with_prior_draws(prior, survives)
    return estimate, examples


def _from_proposals(
    evaluator: Evaluator,
    level: Level,
    seeds: Particles,
    modes: Modes,
    settings: Settings,
    log_evidence: float,
) -> tuple[Estimate | None, Particles]:
    size, replicated = 2 * settings.particles, None
    for attempt in range(TUNING.replicate_attempts):
        # Replicates are well mixed already, so adapting further to them gains little.
        adapt = replicated is None
        sample = reweight(
            evaluator, level, seeds, modes, settings.wanted, size, log_evidence, adapt
        )
        if sample.is_sound:
            return sample.estimate, sample.examples
        if not sample.is_within_reach:
            seeds = Particles.join([seeds, sample.estimate.particles])
            seeds, replicated = spread_out(evaluator, seeds, level, modes, size), None
            continue
        # Replicates that all start from one proposal can all miss the same mass. Then they spread
        # beyond it, and the next proposal, which is fitted to them, gives a larger evidence.
        estimate = replicate(evaluator, level, sample.estimate, settings, attempt)
        wanted = TUNING.replicate_se * max(1, evaluator.target.space.dimension / 20)
        other = replicated or sample.estimate
        if other.se <= 2 * wanted and estimate.agrees_with(other, TUNING.replicate_agreement):
            answer = estimate.pooled_with(replicated) if replicated else estimate
            if answer.se <= wanted:
                return answer, sample.examples
        seeds, log_evidence, replicated = estimate.particles, estimate.log_evidence, estimate
    return None, sample.examples
