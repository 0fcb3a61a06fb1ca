"""The emulators' share of the error in an outcome."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from pymc_falsify.graph.target import Target
from pymc_falsify.inference.emulation.survey import Emulated, Survey
from pymc_falsify.inference.evaluator import Evaluator, Unfinished
from pymc_falsify.inference.options import DEFAULT_BUDGET, Settings
from pymc_falsify.inference.pipeline import History, Outcome, infer
from pymc_falsify.results import MAX_EMULATOR_SE


def with_tables_share(outcome: Outcome, evaluator: Evaluator, settings: Settings) -> Outcome:
    """For the outcome of a model that holds `Emulator`s, whose terms allow for their error."""
    emulated, rng = Emulated.of_tables(evaluator.target), evaluator.rng
    if outcome.estimate is not None:
        survey = Survey.of_estimate(emulated, outcome.estimate, evaluator)
        outcome = replace(
            outcome, emulator_se=survey.cautious_error(), emulator_share=survey.resting_share()
        )
    return with_path_share(outcome, emulated.plain, settings, rng)


def with_path_share(
    outcome: Outcome, other: Target, settings: Settings, rng: np.random.Generator
) -> Outcome:
    """Runs were not chosen for the looser thresholds, so the `other` target measures each too.

    Where the plain and the cautious target differ much, the evidence is unknown.
    """
    if not outcome.path:
        return outcome
    others: dict[float, float] = {}
    with suppress(Unfinished):
        found = infer(Evaluator(other, rng, DEFAULT_BUDGET), settings, History())
        others = {setting: log_evidence for setting, log_evidence, _ in found.path}
    path = []
    for setting, log_evidence, se in outcome.path:
        again = others.get(setting, np.nan)
        gap = 0.0 if again == log_evidence else abs(again - log_evidence)
        error = np.hypot(se, max(gap, outcome.emulator_se or 0)) if log_evidence > -np.inf else se
        known = (log_evidence, float(error)) if gap <= MAX_EMULATOR_SE else (np.nan, np.nan)
        path.append((setting, *known))
    return replace(outcome, path=path)
