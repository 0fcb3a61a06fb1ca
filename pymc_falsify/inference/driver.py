"""Run the engine to its end, and turn the end into a result or an exception."""

from collections.abc import Callable
from functools import cache
from numbers import Real
from typing import Any, Literal

import numpy as np
import xarray as xr
from threadpoolctl import ThreadpoolController

from pymc_falsify import results
from pymc_falsify.graph.target import Target
from pymc_falsify.inference import report
from pymc_falsify.inference.answer import Answer
from pymc_falsify.inference.engine import Engine, Settings
from pymc_falsify.inference.lab import Unfinished
from pymc_falsify.inference.path import looser_settings

DEFAULT_BUDGET = 20_000_000
MAX_DRAWS = 2_000_000
MAX_PARTICLES = 200_000

type Unsolved = Literal["stop", "falsify"]


def make_settings(
    target: Target, draws: int, chains: int, particles: int | None, thresholds: Any
) -> Settings:
    dimension = target.space.dimension
    particles = max(1000, 60 * dimension) if particles is None else particles
    require_count("draws", draws, 1, MAX_DRAWS)
    require_count("chains", chains, 1, min(64, MAX_DRAWS // draws))
    require_count("particles", particles, max(50, 4 * dimension, 10 * chains), MAX_PARTICLES)
    return Settings(int(draws), int(chains), int(particles), looser_settings(target, thresholds))


def require_count(name: str, value: Any, least: int, most: float) -> None:
    if not isinstance(value, Real) or not least <= float(value) <= most or float(value) % 1:
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")


def check_budget(max_simulations: int | None) -> float:
    if max_simulations is None:
        return DEFAULT_BUDGET
    require_count("max_simulations", max_simulations, 1, 10**15)
    return max_simulations


def counts_as_falsified(unsolved: Unsolved) -> bool:
    if unsolved not in ("stop", "falsify"):
        raise ValueError(f'unsolved must be "stop" or "falsify", not {unsolved!r}.')
    return unsolved == "falsify"


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def drive(engine: Engine, after_step: Callable[[], None] = lambda: None) -> None:
    """Step until there is an answer.

    Raises
    ------
    ModelFalsified, NotConverged
    """
    try:
        # Threaded BLAS would fight our own threads, and round differently on each core count.
        with _libraries().limit(limits=1, user_api="blas"):
            while not engine.done:
                engine.step()
                after_step()
    except Unfinished as problem:
        result = _without_posterior(engine, "not converged", str(problem))
        raise results.NotConverged(str(problem), result) from None
    if engine.state.falsified:
        searches = f"{len(engine.state.searches)} independent searches"
        result = _without_posterior(engine, "falsified", f"No model survives, by {searches}.")
        raise results.ModelFalsified(results.read_record(result).message, result)


def answer_record(engine: Engine, answer: Answer) -> results.Record:
    record = _record(engine, "survives", answer.method, answer.estimate)
    report.check_residuals(record, engine.target, answer.draws.points, record.solver_accuracy)
    return record


def _without_posterior(engine: Engine, verdict: results.Verdict, message: str) -> xr.DataTree:
    state = engine.state
    falsified = verdict == "falsified"
    points = None if state.closest is None else state.closest.points
    groups, closest = report.closest_groups(engine.target, points, state.tally.accuracy)
    estimate = (-np.inf, 0.0) if falsified else (np.nan, np.nan)
    record = _record(engine, verdict, "search", estimate if falsified else None)
    record.message = f"{message} {closest}" if falsified else message
    if falsified and state.closest is not None:
        report.check_residuals(record, engine.target, state.closest.points, record.solver_accuracy)
    return results.build(record, [results.ChainStats(*estimate, state.tally.n_simulations)], groups)


def _record(
    engine: Engine, verdict: results.Verdict, method: str, estimate: tuple[float, float] | None
) -> results.Record:
    state, target = engine.state, engine.target
    record = report.new_record(target, state.tally, verdict, method)
    if estimate is not None and len(target.terms) == 1:
        rule, path = target.terms[0].rule, state.path
        settings, logs, errors = [rule.setting], [estimate[0]], [estimate[1]]
        if path is not None:
            settings += list(path.settings)
            logs += path.log_evidences
            errors += path.errors
        record.path = results.path_table(rule, settings, logs, errors)

    running = [] if state.search.outcome else [state.search.stages]
    stages = [(i, stage) for i, search in enumerate(state.searches + running) for stage in search]
    record.history = {
        "search": [index for index, _ in stages],
        "n_simulations": [stage.n_simulations for _, stage in stages],
        "log_evidence": [stage.log_evidence for _, stage in stages],
        "beta": [float(stage.beta) for _, stage in stages],
    }
    for column, name in enumerate(target.term_names):
        record.history[f"threshold_{name}"] = [float(stage.worst[column]) for _, stage in stages]
        record.history[f"goal_{name}"] = [float(target.goals[column])] * len(stages)
    return record
