"""Metropolis-Hastings moves of a whole population, with proposals built from the population.

No one proposal suits every level. A fresh draw from the fitted mixture is best where the mixture
fits; short steps within its components follow thin, curved sheets; differences between particles
need no fit at all; and changing a few coordinates at a time works against many hard bounds. Each
sweep spends most on the kinds that have lately moved particles furthest per simulation.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Level, Particles
from pymc_falsify.inference.lab import Lab
from pymc_falsify.inference.mixture import Anchor, Mixture
from pymc_falsify.inference.shear import flatten, unflatten

FRESH, DIFFERENCE, FEW_COORDINATES = 0, 1, 2
LOCAL_STEPS = np.array([0.8, 0.4, 0.15])
N_KINDS = 3 + len(LOCAL_STEPS)
_LEAST_SHARE = 0.03


@dataclass
class Proposer:
    """What a group of particles builds its proposals from."""

    mixture: Mixture
    archive: Array  # the particles as the level began, flattened by the mixture's shears

    @classmethod
    def fit(cls, points: Array, anchors: list[Anchor], rng: np.random.Generator) -> Self:
        mixture = Mixture.fit(
            points,
            np.ones(len(points)),
            rng,
            broad_share=0.05,
            iterations=8,
            max_points=max(2000, 100 * points.shape[1]),
            anchors=anchors,
        )
        return cls(mixture, flatten(points, mixture.shears))


@dataclass
class Mover:
    """Recent distance moved and simulations spent, for each kind of move."""

    moved: Array = field(default_factory=lambda: np.array([2.0] + [1.0] * (N_KINDS - 1)))
    spent: Array = field(default_factory=lambda: np.full(N_KINDS, 4.0))

    def sweep(
        self, particles: Particles, level: Level, proposers: list[Proposer], lab: Lab
    ) -> Array:
        """Offer each particle one move, in place. Returns how much of its start each forgot."""
        n, rng = len(particles), lab.rng
        merit = (self.moved / self.spent + 1e-9) ** 3
        kinds = rng.choice(
            N_KINDS, n, p=_LEAST_SHARE + (1 - N_KINDS * _LEAST_SHARE) * merit / merit.sum()
        )
        proposed, log_ratio, forgotten = np.empty_like(particles.points), np.empty(n), np.empty(n)
        for index, proposer in enumerate(proposers):
            rows = slice(index, None, len(proposers))
            proposed[rows], log_ratio[rows], forgotten[rows] = _propose(
                particles.points[rows], kinds[rows], proposer, rng
            )
        log_prior = lab.target.space.log_prior(proposed)
        # The level's factor at a proposal must exceed this for it to be accepted.
        with np.errstate(invalid="ignore"):
            needed = level.log_factor(particles) - rng.exponential(size=n)
            needed -= log_prior - particles.log_prior + log_ratio
        # Without weights that factor is at most 1, so many proposals fail without a simulation.
        hopeful = needed < (0 if level.beta == 0 else np.inf)
        hopeful &= (proposed != particles.points).any(axis=1)
        candidates = lab.run(proposed, log_prior, hopeful)
        accepted = level.log_factor(candidates) > needed
        particles[accepted] = candidates[accepted]

        forgotten = np.where(accepted, forgotten, 0)
        # Short moves count for more than their share: they are what keeps particles distinct.
        self.moved = 0.7 * self.moved + np.bincount(kinds, forgotten**0.7, N_KINDS)
        self.spent = 0.7 * self.spent + np.bincount(kinds, hopeful + 0.2, N_KINDS)
        return forgotten


def _propose(
    points: Array, kinds: Array, proposer: Proposer, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Proposals, log of the backward over the forward density, and 1 - their correlation."""
    n, dimension = points.shape
    proposed, log_ratio, forgotten = points.copy(), np.zeros(n), np.ones(n)

    fresh, local = kinds == FRESH, kinds > FEW_COORDINATES
    steps = LOCAL_STEPS[kinds[local] - FEW_COORDINATES - 1]
    proposed[fresh] = proposer.mixture.draw(fresh.sum(), rng)
    proposed[local] = proposer.mixture.perturb(points[local], steps, rng)
    forgotten[local] = 1 - np.sqrt(1 - steps**2)
    fitted = fresh | local
    densities = proposer.mixture.log_density(np.vstack([points[fitted], proposed[fitted]]))
    log_ratio[fitted] = np.subtract(*densities.reshape(2, -1))

    rest = np.flatnonzero(~fitted)
    pairs = proposer.archive[rng.integers(len(proposer.archive), size=(2, len(rest)))]
    few = kinds[rest] == FEW_COORDINATES
    changed = ~few[:, None] | (rng.random((len(rest), dimension)) < 1 / dimension)
    changed[np.arange(len(rest)), rng.integers(dimension, size=len(rest))] = True
    scale = np.where(few, 0.4, 0.01) ** rng.random(len(rest))
    shears = proposer.mixture.shears
    steps = scale[:, None] * changed * (pairs[0] - pairs[1])
    moved = unflatten(flatten(points[rest], shears) + steps, shears)
    proposed[rest] = np.where(steps.any(axis=1, keepdims=True), moved, points[rest])
    forgotten[rest] = np.minimum(scale**2 * changed.mean(axis=1), 0.5)
    return proposed, log_ratio, forgotten
