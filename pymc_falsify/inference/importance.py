"""The last stage: independent draws from a fitted mixture, weighted to the exact target.

Annealing finds where the mass is but measures it badly. These weights give the evidence with a
standard error, the right share to each mode, and nearly independent draws. The mixture is refitted
to its own weighted draws until it is efficient and no weight dominates; only draws from the last
mixture count towards the answer.
"""

from dataclasses import dataclass, field
from itertools import compress
from typing import Literal

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Level, Particles
from pymc_falsify.inference.lab import Lab
from pymc_falsify.inference.mixture import Anchor, Mixture
from pymc_falsify.weights import (
    effective_size,
    log_sum,
    normalized,
    pareto_k,
    resample,
    standard_error,
)

ADAPTIVE_ROUNDS, MAX_ROUNDS = 4, 8
#: Effective draws per draw, above which refitting cannot pay and below which the stage gives up.
GOOD_EFFICIENCY, POOR_EFFICIENCY, LEAST_EFFICIENCY = 0.3, 0.015, 0.003
_MAX_BATCH = 16_000


@dataclass
class Round:
    """The draws of one proposal that have any weight, and their places among all its draws."""

    mixture: Mixture
    prior_share: float
    n_drawn: int = 0
    n_unfinished: int = 0
    batches: list[Particles] = field(default_factory=list)
    places: Array = field(default_factory=lambda: np.zeros(0, dtype=int))
    log_weights: Array = field(default_factory=lambda: np.zeros(0))

    def log_density(self, particles: Particles) -> Array:
        if self.prior_share == 1:
            return particles.log_prior
        fitted = np.log1p(-self.prior_share) + self.mixture.log_density(particles.points)
        return np.logaddexp(fitted, np.log(self.prior_share) + particles.log_prior)

    @property
    def effective(self) -> float:
        return effective_size(self.log_weights)

    @property
    def log_evidence(self) -> float:
        return float(log_sum(self.log_weights) - np.log(self.n_drawn))

    @property
    def se(self) -> float:
        return standard_error(self.effective, self.n_drawn)

    def is_trustworthy(self) -> bool:
        """Whether the weights' variance, and so the error bar, rests on more than a few draws."""
        if self.effective < 10:
            return False
        dominance = normalized(self.log_weights).max() ** 2 * self.effective
        return dominance <= 0.02 or pareto_k(self.log_weights) <= 0.7


@dataclass
class Importance:
    level: Level
    seeds: Particles
    wanted: float  # effective draws
    batch: int
    #: The annealing's estimate of the share of the prior that the target fills.
    prior_fraction: float
    anchors: list[Anchor] = field(default_factory=list)
    #: Each gets a component of its own wherever the fitted ones leave it out.
    modes: list[Anchor] = field(default_factory=list)
    most_modes_lacked: int = 0
    rounds: list[Round] = field(default_factory=list)
    needs_fit: bool = True
    outcome: Literal["done", "failed"] | None = None

    @property
    def answer(self) -> Round:
        return self.rounds[-1]

    @property
    def log_floor(self) -> float:
        """An answer below this has lost mass that some round saw.

        Each round is unbiased, so by Markov's inequality one in a thousand is so far too high.
        """
        seen = [past.log_evidence for past in self.rounds if len(past.places)]
        return max(seen, default=-np.inf) - np.log(1000)

    def resampled(self, n: int, rng: np.random.Generator) -> Particles:
        return Particles.join(self.answer.batches)[resample(self.answer.log_weights, n, rng)]

    def step(self, lab: Lab) -> None:
        if self.needs_fit:
            self._refit(lab.rng)
        self._draw(lab)
        latest = self.answer
        efficiency = latest.effective / latest.n_drawn
        trustworthy = latest.is_trustworthy()
        if trustworthy and latest.effective >= self.wanted:
            lab.refuse_unsolved(latest.n_unfinished, len(latest.places))
            self.outcome = "done" if latest.log_evidence >= self.log_floor else "failed"
            return
        if len(self.rounds) < MAX_ROUNDS and self._should_refit(efficiency, lab):
            self.needs_fit = True
        elif lab.target.is_stochastic:
            # The simulator's own noise sets the efficiency, so only more draws can help.
            lab.require((self.wanted / (latest.effective + 3) - 1) * latest.n_drawn / 3)
        elif efficiency < LEAST_EFFICIENCY or latest.n_drawn > self.wanted / LEAST_EFFICIENCY:
            self.outcome = "failed"

    def _should_refit(self, efficiency: float, lab: Lab) -> bool:
        """Dropping every round that meets a large weight would bias the evidence low. So after
        the first few, a round is dropped only when it is hopeless."""
        latest = self.answer
        if lab.target.is_stochastic:
            return len(self.rounds) == 1 and 100 <= latest.effective < self.wanted / 8
        if len(self.rounds) > ADAPTIVE_ROUNDS or len(latest.batches) > 1:
            return efficiency < POOR_EFFICIENCY
        return efficiency < GOOD_EFFICIENCY or not latest.is_trustworthy()

    def _draw(self, lab: Lab) -> None:
        latest, space = self.answer, lab.target.space
        n = self.batch
        if latest.n_drawn:
            missing = 1.05 * self.wanted / max(latest.effective, 1) - 1
            n = int(np.clip(missing * latest.n_drawn, n / 4, min(4 * n, max(n, _MAX_BATCH))))
        else:
            n *= min(len(self.rounds), 3)
        points = latest.mixture.draw(n, lab.rng)
        from_prior = lab.rng.random(n) < latest.prior_share
        if from_prior.any():
            points[from_prior] = space.draw(int(from_prior.sum()), lab.rng)
        particles = lab.run(points, space.log_prior(points))
        places = np.flatnonzero(self.level.contains(particles))
        alive = particles[places]
        log_weights = self._log_target(alive) - latest.log_density(alive)
        latest.batches.append(alive)
        latest.places = np.append(latest.places, latest.n_drawn + places)
        latest.log_weights = np.append(latest.log_weights, log_weights)
        latest.n_drawn += n
        latest.n_unfinished += int(particles.unfinished.sum())

    def _log_target(self, particles: Particles) -> Array:
        return particles.log_prior + self.level.log_factor(particles)

    def _refit(self, rng: np.random.Generator) -> None:
        particles, weights = self.seeds, np.full(len(self.seeds), 1 / len(self.seeds))
        if any(len(past.places) for past in self.rounds):
            drawn = Particles.join([batch for past in self.rounds for batch in past.batches])
            # Under the joint mixture of all rounds, a draw that one round made rarely is not
            # overweighted if another makes it often.
            counts = [np.log(past.n_drawn) + past.log_density(drawn) for past in self.rounds]
            log_weights = self._log_target(drawn) - log_sum(np.array(counts))
            mean_factor = normalized(log_weights) @ self.level.log_factor(drawn)
            self.prior_fraction = float(np.exp(min(log_sum(log_weights) - mean_factor, 0)))
            pooled = _clipped(normalized(log_weights))
            share = 1 / (1 + 0.3 * len(self.seeds) * (pooled @ pooled))
            particles = Particles.join([particles, drawn])
            weights = np.append(max(1 - share, 0.05) * weights, share * pooled)
            # The variance comes from where the last mixture is thin, so the fit leans that way.
            thinness = self._log_target(particles) - self.answer.log_density(particles)
            weights = _clipped(weights * normalized(0.7 * thinness))
        dimension = particles.points.shape[1]
        mixture = Mixture.fit(
            particles.points,
            weights,
            rng,
            broad_share=0.3 if dimension <= 10 else 0.15,
            iterations=12,
            max_points=max(3000, 400 * dimension),
            anchors=self.anchors,
            more_components=self.most_modes_lacked,
        ).with_halos(0.3, 1.9 ** min(1, 5 / dimension))
        lacked = list(compress(self.modes, mixture.lacks(self.modes)))
        shares = np.array([mode.share for mode in lacked])
        self.most_modes_lacked = max(self.most_modes_lacked, int((shares > 1e-3).sum()))
        mixture = mixture.with_anchors(lacked, (shares + 0.002) / max(1 - shares.sum(), 0.2))
        # A target that fills much of the prior is best drawn from the prior itself.
        prior_share = 1.0 if self.prior_fraction > 0.5 else max(self.prior_fraction, 0.02)
        self.rounds.append(Round(mixture, prior_share))
        self.needs_fit = False


def _clipped(weights: Array) -> Array:
    """With the largest few lowered to the next, so that no one point takes over a fit."""
    weights = np.minimum(weights, np.sort(weights)[-int(0.15 * np.sqrt(len(weights)) + 1)])
    return weights / weights.sum()
