"""The distributions on the way from the prior to the answer."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.graph.target import Target
from pymc_falsify.inference.proposals.mixture import Mixture


@dataclass(frozen=True)
class Level:
    """The prior, times exp(-Σ penalty × a score's excess over its goal), times weights^beta.

    Infinite penalties give the falsifiers' indicators. With a `reference`, `beta` also leads from
    that density to the prior.
    """

    goals: Array
    penalties: Array
    beta: float
    reference: Mixture | None = None

    @classmethod
    def final(cls, target: Target, threshold: float | None = None) -> Self:
        """The model's own posterior, or that with its one falsifier at a looser `threshold`."""
        goals = target.goals.copy()
        if threshold is not None:
            goals[0], goals[1:] = threshold, np.inf
        return cls(goals, np.where(np.arange(len(goals)) < len(target.terms), np.inf, 0), 1.0)

    def at_prior(self) -> Self:
        return replace(self, penalties=np.zeros(len(self.goals)), beta=0.0)

    def excess(self, particles: Particles) -> Array:
        with np.errstate(invalid="ignore"):
            return np.where(particles.scores > self.goals, particles.scores - self.goals, 0)

    def contains(self, particles: Particles) -> Array:
        return self.log_factor(particles) > -np.inf

    def log_factor(self, particles: Particles) -> Array:
        """The part of the log density that needs a simulation."""
        excess = self.excess(particles)
        with np.errstate(invalid="ignore", over="ignore"):
            penalty = np.where(excess > 0, excess * self.penalties, 0).sum(axis=1)
            factor = self.beta * particles.log_weight - penalty
        return np.where(particles.log_weight > -np.inf, factor, -np.inf)

    def log_base(self, points: Array, log_prior: Array) -> Array:
        """The rest of the log density."""
        if self.reference is None or self.beta == 1:
            return log_prior
        inside, base = np.isfinite(log_prior), log_prior.copy()
        log_reference = self.reference.log_density(points[inside])
        base[inside] += (1 - self.beta) * (log_reference - log_prior[inside])
        return base

    def log_density(self, particles: Particles) -> Array:
        return self.log_base(particles.points, particles.log_prior) + self.log_factor(particles)

    def log_ratio(self, earlier: Self, particles: Particles) -> Array:
        """The weights that take a sample of an `earlier` level to this one."""
        with np.errstate(invalid="ignore"):
            ratio = self.log_factor(particles) - earlier.log_factor(particles)
        return np.where(np.isnan(ratio), -np.inf, ratio)
