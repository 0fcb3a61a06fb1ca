"""Equally weighted draws and an estimate for each chain, from a finished engine."""

from dataclasses import dataclass

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.engine import Engine, island_se
from pymc_falsify.results import ChainStats, pool
from pymc_falsify.weights import (
    effective_size,
    log_sum,
    normalized,
    pareto_k,
    resample,
)


@dataclass
class Answer:
    method: str
    draws: Particles  # chain after chain
    chains: list[ChainStats]
    estimate: tuple[float, float]  # the log evidence and its standard error


def read_answer(engine: Engine) -> Answer:
    """Chains are independent parts of the final sample, so R-hat compares what it should."""
    state, rng = engine.state, engine.lab.rng
    n_chains, n_draws = state.settings.chains, state.settings.draws
    if state.importance is not None:
        method, last = "importance", state.importance.answer
        particles, log_weights = Particles.join(last.batches), last.log_weights
        owner = last.places % n_chains
        sizes = np.bincount(np.arange(last.n_drawn) % n_chains)
        se, shape, deflation = last.se, pareto_k(log_weights), 1.0
    else:
        method, search = "islands", state.search
        assert search.population is not None
        particles, island = search.population, np.arange(search.size) % search.islands
        log_weights, owner = search.log_evidences[island], island % n_chains
        sizes = np.bincount(owner)
        se, shape = island_se(search.log_evidences), np.nan
        deflation = _independent_share(particles.points, search.islands)

    members = [np.flatnonzero(owner == chain) for chain in range(n_chains)]
    logs = np.array([log_sum(log_weights[rows]) for rows in members]) - np.log(sizes)
    # Each chain gets the pooled error that, combined over chains, gives `se` again.
    chain_se = se / np.sqrt(np.square(normalized(logs)).sum())
    spent = np.diff(np.linspace(0, state.tally.n_simulations, n_chains + 1).astype(int))
    chains, picks = [], []
    for chain, rows in enumerate(members):
        picks.append(rows[resample(log_weights[rows], n_draws, rng)])
        chains.append(
            ChainStats(
                float(logs[chain]),
                float(chain_se),
                int(spent[chain]),
                # Resampling adds the noise of `n_draws` to that of the weights.
                min(effective_size(log_weights[rows]) * deflation, _resampled_size(picks[-1])),
                len(particles[picks[-1]].distinct()),
                max(shape, -1.0),
                float(normalized(log_weights).max()),
            )
        )
    estimate = pool(logs, np.full(n_chains, chain_se))
    return Answer(method, particles[np.concatenate(picks)], chains, estimate)


def _resampled_size(picks: Array) -> float:
    """The effective size of draws among which some are copies."""
    return float(len(picks) ** 2 / np.square(np.bincount(picks)).sum())


def _independent_share(points: Array, islands: int) -> float:
    """Effective particles per particle, from how much the islands' means differ."""
    by_island = points.reshape(-1, islands, points.shape[1])
    ratio = points.var(axis=0) / by_island.mean(axis=0).var(axis=0, ddof=1)
    return float(min(np.median(ratio) / len(by_island), 1.0))
