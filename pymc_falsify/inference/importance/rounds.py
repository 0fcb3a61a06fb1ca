"""The draws of one proposal, with their importance weights."""

from dataclasses import dataclass, field

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.proposals.mixture import Mixture
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.weights import effective_size, log_sum, normalized, pareto_k, resample


@dataclass
class Round:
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
    effective: float = 0.0

    @property
    def particles(self) -> Particles:
        """Those with any weight."""
        return Particles.join(self.batches)

    @property
    def efficiency(self) -> float:
        return self.effective / self.n_drawn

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

    def spread_draws(self, n: int, rng: np.random.Generator) -> Particles:
        """`n` of its draws, chosen by the root of their weights, if any has a weight."""
        rows = resample(self.log_weights / 2, n, rng) if len(self.places) else self.places
        return self.particles[rows]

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
        self.effective = effective_size(self.log_weights)
        self.n_drawn += n
        self.n_unfinished += int(particles.unfinished.sum())
        return particles
