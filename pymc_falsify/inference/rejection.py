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
from pymc_falsify.graph.particles import Particles
from pymc_falsify.graph.target import Target
from pymc_falsify.inference import options, report
from pymc_falsify.inference.accuracy import moves_the_fit, rejects_wrongly
from pymc_falsify.inference.emulation.survey import Emulated, Survey
from pymc_falsify.inference.evaluator import Evaluator, Unfinished
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.threads import use_cores

BLOCK = 8192
MAX_SIMULATIONS = 10**10
#: Below this effective size, unequal weights give neither an error bar nor a posterior.
LEAST_EFFECTIVE_SIZE = 20


@dataclass
class _Harvest:
    sums: WeightSums
    accepted: Particles


def sample_rejection(
    n_simulations: int,
    *,
    model: pm.Model | None = None,
    random_seed: int | np.random.Generator | None = None,
    cores: int | None = None,
    progressbar: bool = True,
    unsolved: options.Unsolved = "stop",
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
    options.require_count("n_simulations", n_simulations, 1, MAX_SIMULATIONS)
    n_simulations = int(n_simulations)
    target = Target(pm.modelcontext(model))
    with use_cores(cores), one_call(target.identity):
        evaluator = options.make_evaluator(target, random_seed, 10**15, unsolved)
        try:
            while (harvest := _harvest(evaluator, n_simulations, progressbar)) is None:
                evaluator.tighten()
                evaluator = Evaluator(
                    target,
                    evaluator.rng,
                    np.inf,
                    evaluator.unsolved_is_falsified,
                    accuracy=evaluator.accuracy,
                )
            _check(harvest, evaluator)
        except Unfinished as problem:
            record = report.new_record(evaluator, "not converged", "rejection")
            record.message = str(problem)
            stats = results.ChainStats(np.nan, np.nan, evaluator.n_simulations)
            raise results.NotConverged(record.message, results.build(record, [stats], {})) from None

        record = report.new_record(evaluator, "survives", "rejection")
        if len(harvest.accepted):
            groups = report.posterior_groups(target, harvest.accepted.points, 1, evaluator.accuracy)
            if target.is_emulated:
                survey = Survey.of_draws(
                    Emulated.of_tables(target), harvest.accepted, evaluator.accuracy, evaluator.rng
                )
                record.emulator_se = survey.cautious_error()
                record.emulator_share = survey.resting_share()
        else:
            groups, record.message = report.closest_groups(
                target, evaluator.closest.points, evaluator.accuracy
            )
        stats = harvest.sums.conclude(record, len(harvest.accepted))
        models = harvest.accepted if len(harvest.accepted) else evaluator.closest
        report.check_residuals(record, target, models.points, record.solver_accuracy)
    return results.build(record, [stats], groups)


def _harvest(evaluator: Evaluator, n_simulations: int, shown: bool) -> _Harvest | None:
    """One pass over the draws, or None if the solver proved too coarse."""
    target, level = evaluator.target, Level.final(evaluator.target)
    single = len(target.terms) == 1
    sums = WeightSums.for_rule(target.terms[0].rule, target.observed[0]) if single else WeightSums()
    kept: list[tuple[Particles, Array]] = []
    peak = -np.inf
    for start in track(range(0, n_simulations, BLOCK), "Simulating", disable=not shown):
        particles = evaluator.run_prior(min(BLOCK, n_simulations - start))
        log_weights = level.log_factor(particles)
        sums.add(log_weights, particles.scores[:, 0] if single and not target.is_weighted else None)
        inside = particles[np.isfinite(log_weights)]
        deciding = inside if len(inside) >= TUNING.n_checked else evaluator.closest
        if moves_the_fit(evaluator, deciding, TUNING.final_shift) or rejects_wrongly(
            evaluator, level, inside, particles
        ):
            return None
        # A draw is kept if its weight beats a uniform fraction of the largest. That only grows.
        peak = max(peak, log_weights.max())
        tickets = log_weights + evaluator.rng.exponential(size=len(particles))
        kept.append((particles[tickets > peak], tickets[tickets > peak]))
    accepted = Particles.join([particles[tickets > peak] for particles, tickets in kept])
    return _Harvest(sums, accepted)


def _check(harvest: _Harvest, evaluator: Evaluator) -> None:
    evaluator.refuse_unsolved(evaluator.n_unfinished, among=harvest.sums.n_survivors)
    unequal = evaluator.target.is_weighted and harvest.sums.n_survivors > 0
    if unequal and harvest.sums.effective < LEAST_EFFECTIVE_SIZE:
        raise Unfinished(
            f"The weight of {harvest.sums.n_drawn:,} prior draws rests on about "
            f"{harvest.sums.effective:.0f} of them. Use more simulations, or pf.sample."
        )
