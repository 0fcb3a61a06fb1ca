"""Plain rejection sampling: Algorithms 1 and 2 of Dasgupta and Johnson."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import xarray as xr
from rich.progress import track

from pymc_falsify import results
from pymc_falsify.accumulator import WeightSums
from pymc_falsify.graph.calls import one_call
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Level, Particles
from pymc_falsify.graph.target import Target
from pymc_falsify.inference import driver, report
from pymc_falsify.inference.lab import Lab, Tally, Unfinished
from pymc_falsify.threads import use_cores

BLOCK = 8192
MAX_SIMULATIONS = 10**10
#: Below this effective size, unequal weights give neither an error bar nor a posterior.
LEAST_EFFECTIVE_SIZE = 20


@dataclass
class _Harvest:
    sums: WeightSums
    accepted: Particles
    closest: Particles


def sample_rejection(
    n_simulations: int,
    *,
    model: pm.Model | None = None,
    random_seed: int | np.random.Generator | None = None,
    cores: int | None = None,
    progressbar: bool = False,
    unsolved: driver.Unsolved = "stop",
) -> xr.DataTree:
    """Test `n_simulations` independent prior draws, and keep the survivors.

    It is simple and exact, but needs about 1 / evidence simulations per survivor. With a kernel
    or a likelihood, a draw is kept with probability proportional to its weight. Memory grows with
    the survivors alone.

    Returns
    -------
    xarray.DataTree
        One chain of survivors, whose evidence has a binomial error. When nothing survives there
        is no `posterior`, and `evidence(result).log_upper_bound` bounds the evidence. That does
        not falsify the class: `sample` can find survivors that are far rarer.

    Raises
    ------
    NotConverged
        If a few draws hold nearly all of a kernel's or likelihood's weight.
    """
    driver.require_count("n_simulations", n_simulations, 1, MAX_SIMULATIONS)
    n_simulations = int(n_simulations)
    target = Target(pm.modelcontext(model))
    with use_cores(cores), one_call(target.identity):
        rng = np.random.default_rng(random_seed)
        lab = Lab(target, Tally(), rng, np.inf, driver.counts_as_falsified(unsolved))
        try:
            while (harvest := _harvest(lab, n_simulations, progressbar)) is None:
                lab.tally = Tally(accuracy=lab.tally.accuracy)
            _check(harvest, lab)
        except Unfinished as problem:
            record = report.new_record(target, lab.tally, "not converged", "rejection")
            record.message = str(problem)
            stats = results.ChainStats(np.nan, np.nan, lab.tally.n_simulations)
            raise results.NotConverged(record.message, results.build(record, [stats], {})) from None

        record = report.new_record(target, lab.tally, "survives", "rejection")
        if len(harvest.accepted):
            groups = report.posterior_groups(target, harvest.accepted.points, 1, lab.tally.accuracy)
        else:
            groups, record.message = report.closest_groups(
                target, harvest.closest.points, lab.tally.accuracy
            )
        stats = harvest.sums.conclude(record, len(harvest.accepted))
        models = harvest.accepted if len(harvest.accepted) else harvest.closest
        report.check_residuals(record, target, models.points, record.solver_accuracy)
    return results.build(record, [stats], groups)


def _harvest(lab: Lab, n_simulations: int, shown: bool) -> _Harvest | None:
    """One pass over the draws, or None if the solver proved too coarse and was tightened."""
    target, level = lab.target, lab.target.final_level
    single = len(target.terms) == 1
    sums = WeightSums.for_rule(target.terms[0].rule, target.observed[0]) if single else WeightSums()
    kept: list[tuple[Particles, Array]] = []
    closest: list[Particles] = []
    peak = -np.inf
    for start in track(range(0, n_simulations, BLOCK), "Simulating", disable=not shown):
        particles = lab.run_prior(min(BLOCK, n_simulations - start))
        log_weights = level.log_factor(particles)
        sums.add(log_weights, particles.scores[:, 0] if single and not target.is_weighted else None)
        closest = [target.closest([particles, *closest])]
        if lab.tighten(*_deciding(particles, closest[0], level), tolerance=0.005):
            return None
        # A draw is kept if its weight beats a uniform fraction of the largest. That only grows.
        peak = max(peak, log_weights.max())
        tickets = log_weights + lab.rng.exponential(size=len(particles))
        kept.append((particles[tickets > peak], tickets[tickets > peak]))
    accepted = Particles.join([particles[tickets > peak] for particles, tickets in kept])
    return _Harvest(sums, accepted, closest[0])


def _deciding(particles: Particles, closest: Particles, level: Level) -> tuple[Particles, Level]:
    """The particles whose solver error could change the answer, and a level that holds them."""
    if level.contains(particles).sum() >= 20 or not len(closest):
        return particles, level
    cuts = np.maximum(level.cuts, closest.scores.max(axis=0))
    return closest, Level(cuts, 0.0)


def _check(harvest: _Harvest, lab: Lab) -> None:
    lab.refuse_unsolved(lab.tally.n_unfinished, among=harvest.sums.n_survivors)
    unequal = lab.target.is_weighted and harvest.sums.n_survivors > 0
    if unequal and harvest.sums.effective < LEAST_EFFECTIVE_SIZE:
        raise Unfinished(
            f"The weight of {harvest.sums.n_drawn:,} prior draws rests on about "
            f"{harvest.sums.effective:.0f} of them. Use more simulations, or pf.sample."
        )
