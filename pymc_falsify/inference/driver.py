"""Run the stages, and turn their end into a result or an exception."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import numpy as np
import xarray as xr
from threadpoolctl import ThreadpoolController

from pymc_falsify import results
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import labelled
from pymc_falsify.inference import report
from pymc_falsify.inference.emulation.share import with_tables_share
from pymc_falsify.inference.evaluator import Evaluator, Unfinished
from pymc_falsify.inference.options import Settings
from pymc_falsify.inference.pipeline import History, Outcome, infer

#: A best fit this near a bound, in units of the prior's spread, is reported as lying on it.
NEAR_BOUND = 0.01


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def one_blas_thread() -> AbstractContextManager[Any]:
    """Threaded BLAS would fight our own threads, and round differently on each core count."""
    return _libraries().limit(limits=1, user_api="blas")


@contextmanager
def running(evaluator: Evaluator, history: History) -> Iterator[None]:
    """The setting for any stage. It turns `Unfinished` into `NotConverged`."""
    try:
        with one_blas_thread():
            yield
    except Unfinished as problem:
        reasons = [f"Search {i + 2} was made since {why}." for i, why in enumerate(history.repeats)]
        message = " ".join(filter(None, [str(problem), *reasons, *_progress(evaluator, history)]))
        result = _without_posterior(evaluator, history, "not converged", message, None)
        raise results.NotConverged(message, result) from None


def drive(evaluator: Evaluator, settings: Settings, history: History) -> Outcome:
    """An outcome that has an estimate.

    Raises
    ------
    ModelFalsified, NotConverged
    """
    with running(evaluator, history):
        outcome = infer(evaluator, settings, history)
        if evaluator.target.is_emulated:
            outcome = with_tables_share(outcome, evaluator, settings)
    require_survivors(evaluator, history, outcome)
    return outcome


def conclude(
    settings: Settings, evaluator: Evaluator, history: History, outcome: Outcome
) -> tuple[Array, list[results.ChainStats], results.Record]:
    """The points of the draws, chain after chain, with the chains' figures and the run's record."""
    assert outcome.estimate is not None
    sizes = settings.chains, settings.draws, evaluator.n_simulations
    draws, stats = outcome.estimate.chains(*sizes, evaluator.rng)
    history.on_level(draws.points)
    found = record(evaluator, history, "survives", outcome)
    report.check_residuals(found, evaluator.target, draws.points, evaluator.accuracy)
    return draws.points, stats, found


def require_survivors(evaluator: Evaluator, history: History, outcome: Outcome) -> None:
    """Raise `ModelFalsified` if there is no estimate."""
    if outcome.estimate is None:
        message = "No model survives, by independent searches with an optimiser and a population."
        if evaluator.target.is_emulated:
            message += " That allows for the emulator's error."
        if evaluator.n_diverged:
            message += (
                f" {evaluator.n_diverged:,} of {evaluator.n_simulations:,} simulations diverged or "
                "were NaN, which falsifies those models."
            )
        for node in evaluator.target.forward:
            message = f"{message} {node.op.hint_if_falsified(*evaluate(*node.inputs[2:]))}".strip()
        result = _without_posterior(evaluator, history, "falsified", message, outcome)
        raise results.ModelFalsified(results.read_record(result).message, result)


def record(
    evaluator: Evaluator, history: History, verdict: results.Verdict, outcome: Outcome | None
) -> results.Record:
    target, estimate = evaluator.target, outcome.estimate if outcome else None
    found = report.new_record(evaluator, verdict, estimate.method if estimate else "search")
    if outcome is not None:
        found.emulator_se, found.emulator_share = outcome.emulator_se, outcome.emulator_share
    if outcome is not None and len(target.terms) == 1:
        rule = target.terms[0].rule
        se = np.hypot(estimate.se, outcome.emulator_se or 0) if estimate else 0.0
        own = (estimate.log_evidence if estimate else -np.inf, se)
        found.path = results.path_table(
            rule, *zip((rule.setting, *own), *outcome.path, strict=True)
        )
    levels = [(i, level) for i, search in enumerate(history.searches) for level in search]
    found.history = {
        "search": [index for index, _ in levels],
        "n_simulations": [passed.n_simulations for _, passed in levels],
        "log_evidence": [passed.log_evidence for _, passed in levels],
        "beta": [float(passed.level.beta) for _, passed in levels],
    }
    for column, name in enumerate(target.term_names):
        worst = [float(passed.particles.scores[:, column].max()) for _, passed in levels]
        found.history[f"threshold_{name}"] = worst
        found.history[f"goal_{name}"] = [float(target.goals[column])] * len(levels)
    return found


def _without_posterior(
    evaluator: Evaluator,
    history: History,
    verdict: results.Verdict,
    message: str,
    outcome: Outcome | None,
) -> xr.DataTree:
    target, space = evaluator.target, evaluator.target.space
    groups, closest = report.closest_groups(target, evaluator.closest.points, evaluator.accuracy)
    found = record(evaluator, history, verdict, outcome)
    found.message = " ".join([message, closest, *_on_bounds(evaluator)]) if outcome else message
    if target.terms and len(survivors := evaluator.survivors):
        groups["survivors"] = labelled(space.model, space.named(survivors.points), ["survivor"])
    for name in groups.keys() & {"closest", "survivors"} if outcome is None else ():
        groups[name].attrs["status"] = "not converged: found by a search, and not a sample"
    estimate = (-np.inf, 0.0) if outcome else (np.nan, np.nan)
    if outcome is not None:
        report.check_residuals(found, target, evaluator.closest.points, evaluator.accuracy)
    return results.build(found, [results.ChainStats(*estimate, evaluator.n_simulations)], groups)


def _progress(evaluator: Evaluator, history: History) -> list[str]:
    if not len(evaluator.closest):
        return []
    found = (
        "Some models survive: see `survivors`, and"
        if evaluator.target.terms and len(evaluator.survivors)
        else "See"
    )
    return [
        f"It stopped at the stage {history.stage!r}. {found} `closest` in the result for the best "
        "fits so far.",
        *_on_bounds(evaluator),
    ]


def _on_bounds(evaluator: Evaluator) -> list[str]:
    space = evaluator.target.space
    sentences = []
    for side, ends in zip(("lower", "upper"), space.bounds, strict=True):
        near = np.abs(evaluator.closest.points[0] - ends) < NEAR_BOUND * space.spread
        if names := [
            name for name, on in zip(space.labels(), near & ~space.is_integer, strict=True) if on
        ]:
            sentences.append(
                f"The best fit lies on the prior's {side} bound of {', '.join(names)}."
            )
    return sentences
