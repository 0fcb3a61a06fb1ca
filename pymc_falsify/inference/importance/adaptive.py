"""Independent draws from a fitted mixture, weighted to the exact target.

Tempering finds where the mass is but measures it badly. These weights give the evidence with a
standard error, the right share to each mode, and nearly independent draws. The mixture is refitted
to small pilot samples until it is efficient, and again if a weight dominates. Only draws from the
last mixture count towards the answer.
"""

from dataclasses import dataclass

import numpy as np

from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.estimate import Estimate
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.importance.refitting import Refitter
from pymc_falsify.inference.importance.rounds import Round
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.optimize.modes import Modes
from pymc_falsify.inference.optimize.profiles import profile_fits
from pymc_falsify.inference.smc.sampler import spread_out
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.weights import standard_error


@dataclass(frozen=True)
class ImportanceSample:
    estimate: Estimate
    #: Whether it has the wanted effective size, and an error bar that can be trusted.
    is_sound: bool
    #: Whether moves from its proposal could reach everywhere that the seeds lie.
    is_within_reach: bool
    #: Some of its draws, with or without weight.
    examples: Particles


def reweight(
    evaluator: Evaluator,
    level: Level,
    seeds: Particles,
    modes: Modes,
    wanted: float,
    batch: int,
    log_evidence: float,
    adapt: bool,
) -> ImportanceSample:
    """Draw until the effective size is `wanted`, or it is clear that no mixture gets there.

    `seeds` and `log_evidence` are a rough sample and estimate of `level`. Unless told to `adapt`,
    it tries only the mixture that fits them.
    """
    stochastic = evaluator.target.is_stochastic
    hints = modes.hints(evaluator, seeds, level, TUNING.max_modes)
    refitter = Refitter(evaluator, level, hints, seeds, log_evidence)
    piloted = adapt and not stochastic
    latest = _after_pilots(refitter, modes, wanted, batch) if piloted else refitter.first_round()
    # Replicates cost more in more dimensions, so a lower efficiency is then still the better way.
    dimension = max(evaluator.target.space.dimension, 2 * TUNING.few_dimensions)
    least_efficiency = TUNING.least_efficiency * 2 * TUNING.few_dimensions / dimension
    n_rounds, n_spread = 1, 0
    while True:
        n = batch * min(n_rounds, TUNING.largest_first_batch)
        if latest.n_drawn:
            missing = TUNING.overshoot * wanted / max(latest.effective, 1) - 1
            n = int(np.clip(missing * latest.n_drawn, *np.multiply(TUNING.batches, batch)))
        examples = latest.draw(evaluator, level, n)
        trustworthy = (latest.effective >= wanted or not stochastic) and latest.is_trustworthy()
        covered = not trustworthy or stochastic or latest.covers(level, refitter.seeds, wanted)
        if sound := trustworthy and covered and latest.effective >= wanted:
            evaluator.refuse_unsolved(latest.n_unfinished, len(latest.places))
            break
        if stochastic:
            # The simulator's own noise limits the efficiency, so one refit is all that can help.
            evaluator.require((wanted / (latest.effective + 3) - 1) * latest.n_drawn / 3)
            if n_rounds == 1 and _is_noisy_pilot(latest, wanted):
                latest, n_rounds = refitter.round_after(latest), 2
            continue
        hopeless = not covered or min(latest.effective, wanted) < least_efficiency * latest.n_drawn
        if adapt and n_rounds < TUNING.max_rounds and (hopeless or _should_refit(latest, n_rounds)):
            refitter.thorough |= latest.efficiency < TUNING.thorough_efficiency or not covered
            # So few effective draws say little about the shape, whereas moves improve any.
            spread = latest.efficiency < TUNING.poor_efficiency and n_spread < TUNING.max_spreadings
            if spread:
                n_spread += 1
                drawn = latest.spread_draws(len(refitter.seeds) // 2, evaluator.rng)
                starts = Particles.join([refitter.seeds, drawn])
                refitter.seeds = spread_out(evaluator, starts, level, modes, n_spread * batch // 2)
            latest, n_rounds = refitter.round_after(latest, from_seeds_alone=spread), n_rounds + 1
        elif hopeless:
            break
    se = standard_error(max(latest.effective, 1), latest.n_drawn)
    weighted = latest.particles, latest.log_weights, latest.places, latest.n_drawn
    estimate = Estimate("importance", latest.mixture, hints, *weighted, se)
    log_weights = level.log_density(refitter.seeds) - latest.log_density(refitter.seeds)
    remote = log_weights > np.median(log_weights) + TUNING.unreachable_log_weight
    within_reach = remote.mean() <= TUNING.unseen_share
    return ImportanceSample(estimate, sound, within_reach, examples)


def _after_pilots(refitter: Refitter, modes: Modes, wanted: float, batch: int) -> Round:
    """The first round that is efficient, or that small samples could not improve in time."""
    evaluator, latest = refitter.evaluator, refitter.first_round()
    size = int(np.clip(TUNING.pilot_share * wanted, batch / 2, 2 * batch))
    for n_pilots in range(1, TUNING.max_pilots + 1):
        latest.draw(evaluator, refitter.level, size)
        efficient = latest.efficiency >= TUNING.good_efficiency
        if latest.is_trustworthy() and (efficient or n_pilots * latest.effective > wanted):
            break
        if modes.precisions is not None:
            sample = latest.spread_draws(TUNING.n_profiled, evaluator.rng)
            refitter.guides.append(profile_fits(evaluator, latest.mixture, sample))
        uneven = latest.effective < TUNING.uneven_efficiency * len(latest.places)
        refitter.thorough |= uneven and n_pilots > TUNING.rough_pilots
        latest = refitter.round_after(latest)
    return latest


def _is_noisy_pilot(latest: Round, wanted: float) -> bool:
    """Whether its effective draws are enough to teach a better mixture, and few enough to drop."""
    least, most = np.multiply(TUNING.noisy_pilot_shares, wanted)
    teaches = max(least, TUNING.teaching_size) <= latest.effective < most
    return teaches and latest.efficiency < TUNING.good_efficiency


def _should_refit(latest: Round, n_rounds: int) -> bool:
    """Dropping every round that meets a large weight would bias the evidence low. So after the
    first few, a round is dropped only when it is hopeless."""
    if n_rounds > TUNING.adaptive_rounds or len(latest.batches) > 1:
        return latest.efficiency < TUNING.poor_efficiency
    return not latest.is_trustworthy()
