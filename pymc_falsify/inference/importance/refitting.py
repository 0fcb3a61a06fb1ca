"""Each proposal, from the seeds and from what the draws of the earlier ones have shown."""

from dataclasses import dataclass, field

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.importance.rounds import Round
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.proposals.fitting import Hints, fit_mixture
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.weights import log_sum, normalized


@dataclass
class Refitter:
    evaluator: Evaluator
    level: Level
    hints: Hints
    #: A rough sample and estimate of the level.
    seeds: Particles
    log_evidence: float
    #: Points along a thin sheet, which need not belong to the level.
    guides: list[Array] = field(default_factory=list)
    thorough: bool = False
    _rounds: list[Round] = field(default_factory=list)
    #: At each of their draws, the log of how often all those rounds together would draw there.
    _log_rates: Array = field(default_factory=lambda: np.zeros(0))

    def first_round(self) -> Round:
        """From the seeds alone."""
        information = self.level.log_factor(self.seeds).mean() - self.log_evidence
        return self._fitted(self.seeds, np.full(len(self.seeds), 1 / len(self.seeds)), information)

    def round_after(self, past: Round, from_seeds_alone: bool = False) -> Round:
        """Having learnt from a round that will draw no more."""
        level, seeds, own = self.level, self.seeds, past.particles
        earlier = [np.log(each.n_drawn) + each.log_density(own) for each in self._rounds]
        self._rounds.append(past)
        particles = Particles.join([seeds, *(each.particles for each in self._rounds)])
        drawn, latest = particles[len(seeds) :], past.log_density(particles)
        known = np.append(self._log_rates, log_sum(np.reshape(earlier, (len(earlier), len(own)))))
        self._log_rates = np.logaddexp(known, np.log(past.n_drawn) + latest[len(seeds) :])
        if from_seeds_alone or not len(drawn):
            return self.first_round()
        # Under the joint mixture of all rounds, a draw that one round made rarely is not
        # overweighted if another makes it often.
        log_weights = level.log_density(drawn) - self._log_rates
        information = normalized(log_weights) @ level.log_factor(drawn) - log_sum(log_weights)
        # Under noise a large weight is luck. It needs no flattening, and shows no thin place.
        noisy = self.evaluator.target.is_stochastic
        pooled = normalized(log_weights) if noisy else _flattened(log_weights)
        worth = len(seeds.distinct() if noisy else seeds) / TUNING.particles_per_draw
        share = 1 / (1 + worth * (pooled @ pooled))
        weights = np.append(np.full(len(seeds), (1 - share) / len(seeds)), share * pooled)
        if not noisy:
            # The variance comes from where the last mixture is thin, so the fit leans that way.
            thinness = level.log_density(particles) - latest
            weights = _flattened(TUNING.thinness_power * thinness, weights)
        return self._fitted(particles, weights, information)

    def _fitted(self, particles: Particles, weights: Array, information: float) -> Round:
        """`information` is the level's divergence from the prior."""
        points = np.vstack([particles.points, *self.guides])
        n_guides = len(points) - len(particles)
        weights = np.append(weights, np.full(n_guides, TUNING.guide_share / max(n_guides, 1)))
        tuning = TUNING.noisy_fit if self.evaluator.target.is_stochastic else TUNING.importance_fit
        mixture = fit_mixture(
            points, weights, self.hints, tuning, self.thorough, self.evaluator.rng
        )
        # A target that fills much of the prior is best drawn from the prior itself.
        filled = float(np.exp(-max(information, 0)))
        prior_share = 1.0 if filled > 0.5 else max(filled / 2, TUNING.least_prior_share)
        return Round(mixture, prior_share, self.seeds.log_prior.min() - TUNING.negligible_log_prior)


def _flattened(log_factors: Array, weights: Array | float = 1.0) -> Array:
    """`weights` times the largest power of the factors that leaves no few points in control."""
    weights = np.broadcast_to(weights, log_factors.shape)
    wanted = TUNING.least_fit_share * weights.sum() ** 2 / (weights @ weights)
    for power in TUNING.flattening ** np.arange(30):
        product = weights * normalized(power * log_factors)
        if product.sum() ** 2 / (product @ product) >= wanted:
            break
    return product / product.sum()
