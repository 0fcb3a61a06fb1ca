"""A weighted sample of the target, and from it equally weighted draws for each chain."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.proposals.fitting import Hints
from pymc_falsify.inference.proposals.mixture import Mixture
from pymc_falsify.results import ChainStats, pool
from pymc_falsify.weights import (
    effective_size,
    log_sum,
    normalized,
    pareto_k,
    resample,
    standard_error,
)


@dataclass(frozen=True)
class Estimate:
    """The mean weight of `n_drawn` draws is the evidence. Those without weight are left out."""

    method: Literal["importance", "replicates"]
    proposal: Mixture
    hints: Hints
    particles: Particles
    log_weights: Array
    #: Of the particles, among all the draws.
    places: Array
    n_drawn: int
    se: float
    #: Independent draws per particle, apart from the weights.
    independence: float = 1.0

    @property
    def log_evidence(self) -> float:
        return float(log_sum(self.log_weights) - np.log(self.n_drawn))

    def agrees_with(self, other: "Estimate", errors: float) -> bool:
        return abs(self.log_evidence - other.log_evidence) <= errors * np.hypot(self.se, other.se)

    def pooled_with(self, other: "Estimate") -> "Estimate":
        """One sample of both, which must be independent and of one size."""
        logs, errors = np.array([(each.log_evidence, each.se) for each in (self, other)]).T
        return replace(
            self,
            particles=Particles.join([self.particles, other.particles]),
            log_weights=np.append(self.log_weights, other.log_weights),
            places=np.append(self.places, self.n_drawn + other.places),
            n_drawn=self.n_drawn + other.n_drawn,
            se=pool(logs, errors)[1],
        )

    def with_prior_draws(self, draws: Particles, survives: Array) -> "Estimate":
        """One sample of this and of some prior `draws`, for a target without weights.

        Each survivor counts as much as one effective draw, so their effective sizes add up.
        """
        log_unit = log_sum(self.log_weights) - np.log(effective_size(self.log_weights))
        n_drawn, worth = self.n_drawn + len(draws), len(draws) * np.exp(log_unit)
        share, places = worth / (self.n_drawn + worth), np.flatnonzero(survives)
        log_weights = np.append(self.log_weights, np.full(len(places), log_unit))
        return replace(
            self,
            particles=Particles.join([self.particles, draws[places]]),
            log_weights=log_weights + np.log(n_drawn / (self.n_drawn + worth)),
            places=np.append(self.places, self.n_drawn + places),
            n_drawn=n_drawn,
            se=np.hypot((1 - share) * self.se, share * standard_error(len(places), len(draws))),
        )

    def resampled(self, n: int, rng: np.random.Generator) -> Particles:
        return self.particles[resample(self.log_weights, n, rng)]

    def chains(
        self, n_chains: int, n_draws: int, n_simulations: int, rng: np.random.Generator
    ) -> tuple[Particles, list[ChainStats]]:
        """Chains are independent parts of the sample, so that R-hat compares what it should."""
        members = [np.flatnonzero(self.places % n_chains == chain) for chain in range(n_chains)]
        sizes = np.bincount(np.arange(self.n_drawn) % n_chains)
        logs = np.array([log_sum(self.log_weights[rows]) for rows in members]) - np.log(sizes)
        # Each chain gets the pooled error that, combined over chains, gives `se` again.
        chain_se = float(self.se / np.sqrt(np.square(normalized(logs)).sum()))
        spent = np.diff(np.linspace(0, n_simulations, n_chains + 1).astype(int))
        shape = max(pareto_k(self.log_weights), -1.0) if self.method == "importance" else np.nan
        stats, picks = [], []
        for chain, rows in enumerate(members):
            picks.append(rows[resample(self.log_weights[rows], n_draws, rng)])
            # Resampling makes copies, which adds its noise to that of the weights.
            size = min(
                effective_size(self.log_weights[rows]) * self.independence,
                n_draws**2 / np.square(np.bincount(picks[-1])).sum(),
            )
            distinct = len(self.particles[picks[-1]].distinct())
            largest = float(normalized(self.log_weights).max())
            stats.append(
                ChainStats(logs[chain], chain_se, int(spent[chain]), size, distinct, shape, largest)
            )
        return self.particles[np.concatenate(picks)], stats
