"""Independent draws from a fitted mixture, weighted to the exact target.

Tempering finds where the mass is but measures it badly. These weights give the evidence with a
standard error, the right share to each mode, and nearly independent draws. The mixture is refitted
to small pilot samples until it is efficient, and again if a weight dominates. Only draws from the
last mixture count towards the answer.
"""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.estimate import Estimate
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.optimize.modes import Modes
from pymc_falsify.inference.proposals.fitting import Hints, fit_mixture
from pymc_falsify.inference.proposals.mixture import Mixture
from pymc_falsify.inference.smc.sampler import spread_out
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.weights import (
    effective_size,
    log_sum,
    normalized,
    pareto_k,
    resample,
    standard_error,
)


@dataclass(frozen=True)
class ImportanceSample:
    estimate: Estimate
    #: Whether it has the wanted effective size, and an error bar that can be trusted.
    is_sound: bool
    #: Whether moves from its proposal could reach everywhere that the seeds lie.
    is_within_reach: bool
    #: Some of its draws, with or without weight.
    examples: Particles


@dataclass
class _Round:
    """The draws so far of one proposal, which is `mixture` with a share of the prior."""

    mixture: Mixture
    prior_share: float
    #: Draws below this are not simulated. Heavy tails reach values that no solver can take.
    least_log_prior: float
    n_drawn: int = 0
    n_unfinished: int = 0
    batches: list[Particles] = field(default_factory=list)
    places: Array = field(default_factory=lambda: np.zeros(0, dtype=int))
    log_weights: Array = field(default_factory=lambda: np.zeros(0))

    @property
    def effective(self) -> float:
        return effective_size(self.log_weights)

    @property
    def log_evidence(self) -> float:
        return float(log_sum(self.log_weights) - np.log(self.n_drawn))

    def is_trustworthy(self) -> bool:
        """Whether the weights' variance, and so the error bar, rests on more than a few draws."""
        if self.effective < TUNING.least_effective:
            return False
        dominance = normalized(self.log_weights).max() ** 2 * self.effective
        return (
            dominance <= TUNING.max_dominance or pareto_k(self.log_weights) <= TUNING.max_pareto_k
        )

    def covers(self, level: Level, seeds: Particles, wanted: float) -> bool:
        """Whether the seeds, which were found by other means, lie where it will draw often enough.

        No weight shows a region that a proposal hardly ever draws from. A seed there does.
        """
        log_weights = level.log_density(seeds) - self.log_density(seeds) - self.log_evidence
        n_draws = wanted * self.n_drawn / self.effective
        limit = max(n_draws / TUNING.unseen_draws, TUNING.least_unseen_weight)
        return bool(np.mean(log_weights > np.log(limit)) <= TUNING.unseen_share)

    def joined_to(self, seeds: Particles, rng: np.random.Generator) -> Particles:
        """The `seeds`, and half as many of its draws, chosen by the root of their weights."""
        if not len(self.places):
            return seeds
        rows = resample(self.log_weights / 2, len(seeds) // 2, rng)
        return Particles.join([seeds, Particles.join(self.batches)[rows]])

    def log_density(self, particles: Particles) -> Array:
        if self.prior_share == 1:
            return particles.log_prior
        fitted = np.log1p(-self.prior_share) + self.mixture.log_density(particles.points)
        return np.logaddexp(fitted, np.log(self.prior_share) + particles.log_prior)

    def draw(self, evaluator: Evaluator, level: Level, n: int) -> Particles:
        points = self.mixture.draw(n, evaluator.rng)
        from_prior = evaluator.rng.random(n) < self.prior_share
        if from_prior.any():
            points[from_prior] = evaluator.target.space.draw(int(from_prior.sum()), evaluator.rng)
        log_prior = evaluator.target.space.log_prior(points)
        particles = evaluator.run(points, log_prior, log_prior > self.least_log_prior)
        places = np.flatnonzero(level.contains(particles))
        alive = particles[places]
        self.batches.append(alive)
        self.places = np.append(self.places, self.n_drawn + places)
        log_weights = level.log_density(alive) - self.log_density(alive)
        self.log_weights = np.append(self.log_weights, log_weights)
        self.n_drawn += n
        self.n_unfinished += int(particles.unfinished.sum())
        return particles


def reweight(
    evaluator: Evaluator,
    level: Level,
    seeds: Particles,
    modes: Modes,
    wanted: float,
    batch: int,
    log_evidence: float,
    max_rounds: int,
) -> ImportanceSample:
    """Draw until the effective size is `wanted`, or it is clear that no mixture gets there.

    `seeds` and `log_evidence` are a rough sample and estimate of `level`.
    """
    stochastic = evaluator.target.is_stochastic
    hints = modes.hints(evaluator, seeds, level, TUNING.max_modes)
    fit = partial(_fit, evaluator, level, hints, log_evidence)
    pilots, latest, thorough = list[_Round](), fit(seeds, [], False), False
    pilot_size = int(np.clip(TUNING.pilot_share * wanted, batch / 2, 2 * batch))
    while max_rounds > 1 and not stochastic and len(pilots) < TUNING.max_pilots:
        latest.draw(evaluator, level, pilot_size)
        efficient = latest.effective >= TUNING.good_efficiency * pilot_size
        if latest.is_trustworthy() and (efficient or (len(pilots) + 1) * latest.effective > wanted):
            break
        pilots.append(latest)
        uneven = latest.effective < TUNING.uneven_efficiency * len(latest.places)
        thorough |= uneven and len(pilots) > TUNING.rough_pilots
        latest = fit(seeds, pilots, thorough)
    # Replicates cost more in more dimensions, so a lower efficiency is then still the better way.
    dimension = max(evaluator.target.space.dimension, 2 * TUNING.few_dimensions)
    least_efficiency = TUNING.least_efficiency * 2 * TUNING.few_dimensions / dimension
    rounds, refit, n_spread, covered = [latest], False, 0, True
    while True:
        if refit:
            efficiency = rounds[-1].effective / rounds[-1].n_drawn
            thorough |= not stochastic and (efficiency < TUNING.thorough_efficiency or not covered)
            # So few effective draws say little about the shape, whereas moves improve any.
            if (
                spread := thorough
                and efficiency < TUNING.poor_efficiency
                and n_spread < TUNING.max_spreadings
            ):
                n_spread += 1
                seeds = spread_out(
                    evaluator,
                    rounds[-1].joined_to(seeds, evaluator.rng),
                    level,
                    modes,
                    n_spread * batch // 2,
                )
            rounds.append(fit(seeds, [] if spread else pilots + rounds, thorough))
        latest = rounds[-1]
        n = batch * min(len(rounds), TUNING.largest_first_batch)
        if latest.n_drawn:
            missing = 1.05 * wanted / max(latest.effective, 1) - 1
            n = int(np.clip(missing * latest.n_drawn, batch / 4, TUNING.largest_batch * batch))
        examples, trustworthy = latest.draw(evaluator, level, n), latest.is_trustworthy()
        covered = not trustworthy or stochastic or latest.covers(level, seeds, wanted)
        if sound := trustworthy and covered and latest.effective >= wanted:
            evaluator.refuse_unsolved(latest.n_unfinished, len(latest.places))
            break
        hopeless = min(latest.effective, wanted) < least_efficiency * latest.n_drawn
        hopeless = not stochastic and (hopeless or not covered)
        refit = len(rounds) < max_rounds
        if refit := refit and (hopeless or _should_refit(rounds, wanted, stochastic)):
            continue
        if stochastic:
            # The simulator's own noise sets the efficiency, so only more draws can help.
            evaluator.require((wanted / (latest.effective + 3) - 1) * latest.n_drawn / 3)
        elif hopeless:
            break
    se = standard_error(max(latest.effective, 1), latest.n_drawn)
    weighted = Particles.join(latest.batches), latest.log_weights, latest.places, latest.n_drawn
    estimate = Estimate("importance", latest.mixture, hints, *weighted, se)
    log_weights = level.log_density(seeds) - latest.log_density(seeds)
    remote = log_weights > np.median(log_weights) + TUNING.unreachable_log_weight
    within_reach = remote.mean() <= TUNING.unseen_share
    return ImportanceSample(estimate, sound, within_reach, examples)


def _should_refit(rounds: list[_Round], wanted: float, stochastic: bool) -> bool:
    """Dropping every round that meets a large weight would bias the evidence low. So after the
    first few, a round is dropped only when it is hopeless."""
    latest = rounds[-1]
    efficiency = latest.effective / latest.n_drawn
    if stochastic:
        return len(rounds) == 1 and 10 * TUNING.least_effective <= latest.effective < wanted / 8
    if len(rounds) > TUNING.adaptive_rounds or len(latest.batches) > 1:
        return efficiency < TUNING.poor_efficiency
    return not latest.is_trustworthy()


def _fit(
    evaluator: Evaluator,
    level: Level,
    hints: Hints,
    log_evidence: float,
    seeds: Particles,
    rounds: list[_Round],
    thorough: bool,
) -> _Round:
    particles, weights = seeds, np.full(len(seeds), 1 / len(seeds))
    information = level.log_factor(seeds).mean() - log_evidence
    if any(len(past.places) for past in rounds):
        drawn = Particles.join([batch for past in rounds for batch in past.batches])
        # Under the joint mixture of all rounds, a draw that one round made rarely is not
        # overweighted if another makes it often.
        counts = [np.log(past.n_drawn) + past.log_density(drawn) for past in rounds]
        log_weights = level.log_density(drawn) - log_sum(np.array(counts))
        information = normalized(log_weights) @ level.log_factor(drawn) - log_sum(log_weights)
        pooled = _flattened(log_weights)
        share = 1 / (1 + len(seeds) / TUNING.particles_per_draw * (pooled @ pooled))
        particles = Particles.join([particles, drawn])
        weights = np.append((1 - share) * weights, share * pooled)
        # The variance comes from where the last mixture is thin, so the fit leans that way.
        thinness = level.log_density(particles) - rounds[-1].log_density(particles)
        weights = _flattened(TUNING.thinness_power * thinness, weights)
    mixture = fit_mixture(
        particles.points, weights, hints, TUNING.importance_fit, thorough, evaluator.rng
    )
    # A target that fills much of the prior is best drawn from the prior itself.
    filled = float(np.exp(-max(information, 0)))
    prior_share = 1.0 if filled > 0.5 else max(filled, TUNING.least_prior_share)
    return _Round(mixture, prior_share, seeds.log_prior.min() - TUNING.negligible_log_prior)


def _flattened(log_factors: Array, weights: Array | float = 1.0) -> Array:
    """`weights` times the largest power of the factors that leaves no few points in control."""
    weights = np.broadcast_to(weights, log_factors.shape)
    wanted = TUNING.least_fit_share * weights.sum() ** 2 / (weights @ weights)
    for power in TUNING.flattening ** np.arange(30):
        product = weights * normalized(power * log_factors)
        if product.sum() ** 2 / (product @ product) >= wanted:
            break
    return product / product.sum()
