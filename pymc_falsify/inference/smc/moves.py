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
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.proposals.fitting import Hints, fit_mixture
from pymc_falsify.inference.proposals.mixture import Mixture
from pymc_falsify.inference.tuning import TUNING

FRESH, DIFFERENCE, FEW_COORDINATES, FIRST_LOCAL = range(4)
N_KINDS = FIRST_LOCAL + len(TUNING.local_steps)


@dataclass(frozen=True)
class Proposer:
    """What a group of particles builds its proposals from."""

    mixture: Mixture
    archive: Array  # the particles as the level began, in the mixture's coordinates

    @classmethod
    def fit(cls, points: Array, hints: Hints, thorough: bool, rng: np.random.Generator) -> Self:
        mixture = fit_mixture(points, np.ones(len(points)), hints, TUNING.move_fit, thorough, rng)
        with np.errstate(all="ignore"):
            return cls(
                mixture, mixture.charts[0].transform.forward(hints.symmetry.fold(points)[0])[0]
            )


@dataclass
class Mover:
    """Recent distance moved and simulations spent, for each kind of move."""

    moved: Array = field(default_factory=lambda: 1.0 + (np.arange(N_KINDS) == FRESH))
    spent: Array = field(default_factory=lambda: np.full(N_KINDS, 4.0))

    def mix(
        self,
        evaluator: Evaluator,
        population: Particles,
        level: Level,
        proposers: list[Proposer],
        memory_goal: float,
        max_sweeps: float,
    ) -> tuple[list[Particles], float]:
        """Sweep until the particles keep only `memory_goal` of correlation with their starts.

        Particle i uses proposer `i % len(proposers)`. Returns a few evenly spaced states of the
        population, its last among them, and the correlation that is left.
        """
        population, memory, visits, stride = population.copy(), np.ones(len(population)), [], 1
        base = level.log_base(population.points, population.log_prior)
        for sweep in range(1, int(max_sweeps) + 1):
            memory *= 1 - self._sweep(evaluator, population, base, level, proposers)
            if memory.mean() <= memory_goal or sweep == int(max_sweeps):
                break
            if sweep % stride == 0:
                visits.append(population.copy())
            if len(visits) >= TUNING.max_visits:
                visits, stride = visits[1::2], 2 * stride
        return [*visits, population], float(memory.mean())

    def _sweep(
        self,
        evaluator: Evaluator,
        particles: Particles,
        base: Array,
        level: Level,
        proposers: list[Proposer],
    ) -> Array:
        """Offer each particle one move, in place. Returns how much of its start each forgot."""
        n, rng = len(particles), evaluator.rng
        merit = (self.moved / self.spent + 1e-9) ** TUNING.move_greed
        odds = (
            TUNING.least_move_share + (1 - N_KINDS * TUNING.least_move_share) * merit / merit.sum()
        )
        kinds = rng.choice(N_KINDS, n, p=odds)
        proposed, log_ratio, forgotten = np.empty_like(particles.points), np.empty(n), np.empty(n)
        with np.errstate(all="ignore"):
            for index, proposer in enumerate(proposers):
                rows = slice(index, None, len(proposers))
                proposed[rows], log_ratio[rows], forgotten[rows] = _propose(
                    particles.points[rows], kinds[rows], proposer, rng
                )
            log_prior = evaluator.target.space.log_prior(proposed)
            new_base = level.log_base(proposed, log_prior)
            # The level's factor at a proposal must exceed this for it to be accepted.
            needed = level.log_factor(particles) - rng.exponential(size=n)
            needed -= new_base - base + log_ratio
        # Without weights that factor is at most 1, so many proposals fail without a simulation.
        hopeful = needed < (np.inf if level.beta and evaluator.target.is_weighted else 0)
        hopeful &= (proposed != particles.points).any(axis=1)
        candidates = evaluator.run(proposed, log_prior, hopeful)
        accepted = level.log_factor(candidates) > needed
        particles[accepted], base[accepted] = candidates[accepted], new_base[accepted]

        forgotten = np.where(accepted, forgotten, 0)
        moved = np.bincount(kinds, forgotten**TUNING.short_move_power, N_KINDS)
        spent = np.bincount(kinds, hopeful + TUNING.proposal_cost, N_KINDS)
        self.moved = TUNING.move_memory * self.moved + moved
        self.spent = TUNING.move_memory * self.spent + spent
        return forgotten


def _propose(
    points: Array, kinds: Array, proposer: Proposer, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Proposals, log of the backward over the forward density, and 1 - their correlation."""
    (n, dimension), mixture = points.shape, proposer.mixture
    proposed, log_ratio, forgotten = points.copy(), np.zeros(n), np.ones(n)

    fresh, local = kinds == FRESH, kinds >= FIRST_LOCAL
    steps = np.take(TUNING.local_steps, kinds[local] - FIRST_LOCAL)
    proposed[fresh] = mixture.draw(fresh.sum(), rng)
    proposed[local] = mixture.perturb(points[local], steps, rng)
    forgotten[local] = 1 - np.sqrt(1 - steps**2)
    fitted = fresh | local
    densities = mixture.log_density(np.vstack([points[fitted], proposed[fitted]]))
    log_ratio[fitted] = np.subtract(*densities.reshape(2, -1))

    rest = np.flatnonzero(~fitted)
    pairs = proposer.archive[rng.integers(len(proposer.archive), size=(2, len(rest)))]
    few = kinds[rest] == FEW_COORDINATES
    changed = ~few[:, None] | (rng.random((len(rest), dimension)) < 1 / dimension)
    changed[np.arange(len(rest)), rng.integers(dimension, size=len(rest))] = True
    scale = np.where(few, *TUNING.shortest_differences) ** rng.random(len(rest))
    steps = scale[:, None] * changed * (pairs[0] - pairs[1])
    folded, cells = mixture.symmetry.fold(points[rest])
    flat, log_jacobian = mixture.charts[0].transform.forward(folded)
    folded = mixture.charts[0].transform.backward(flat + steps)
    log_ratio[rest] = log_jacobian - mixture.charts[0].transform.forward(folded)[1]
    moved = mixture.symmetry.place(folded, cells)
    proposed[rest] = np.where(steps.any(axis=1, keepdims=True), moved, points[rest])
    forgotten[rest] = np.minimum(scale**2 * changed.mean(axis=1), 0.5)
    return proposed, log_ratio, forgotten
