"""The samplers' options, checked."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np

from pymc_falsify.graph.target import Target
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.tuning import TUNING

DEFAULT_BUDGET = 20_000_000
MAX_DRAWS = 2_000_000
MAX_PARTICLES = 200_000

type Unsolved = Literal["stop", "falsify"]


@dataclass(frozen=True)
class Settings:
    draws: int
    chains: int
    particles: int
    thresholds: list[float]

    @property
    def wanted(self) -> int:
        """The effective size of the final sample."""
        return max(self.draws * self.chains, self.particles)


def make_settings(
    target: Target, draws: int, chains: int, particles: int | None, thresholds: Any
) -> Settings:
    dimension = target.space.dimension
    particles = (
        particles
        if particles is not None
        else max(TUNING.particles, TUNING.particles_per_dimension * dimension)
    )
    require_count("draws", draws, 1, MAX_DRAWS)
    require_count("chains", chains, 1, min(64, MAX_DRAWS // draws))
    require_count("particles", particles, max(50, 4 * dimension, 10 * chains), MAX_PARTICLES)
    return Settings(int(draws), int(chains), int(particles), _looser_settings(target, thresholds))


def require_count(name: str, value: Any, least: int, most: float) -> None:
    if not isinstance(value, Real) or not least <= float(value) <= most or float(value) % 1:
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")


def make_evaluator(
    target: Target, random_seed: Any, max_simulations: int | None, unsolved: Unsolved
) -> Evaluator:
    budget = DEFAULT_BUDGET if max_simulations is None else max_simulations
    require_count("max_simulations", budget, 1, 10**15)
    if unsolved not in ("stop", "falsify"):
        raise ValueError(f'unsolved must be "stop" or "falsify", not {unsolved!r}.')
    return Evaluator(target, np.random.default_rng(random_seed), budget, unsolved == "falsify")


def _looser_settings(target: Target, thresholds: object) -> list[float]:
    """The user's `thresholds`, checked, without the falsifier's own."""
    if thresholds is None:
        return []
    automatic = isinstance(thresholds, str)
    if automatic and thresholds != "auto":
        raise ValueError(f'thresholds must be numbers or "auto", not {thresholds!r}.')
    if len(target.terms) != 1:
        if automatic:
            return []
        raise ValueError(
            f"thresholds needs a model with exactly one falsifier, and this has "
            f"{len(target.terms)}. Run each setting separately."
        )
    rule, observed = target.terms[0].rule, target.observed[0]
    settings = rule.ladder() if automatic else np.unique(np.asarray(thresholds, dtype=float))
    for setting in settings:
        rule.at(setting)  # refuses a value that is out of range
    settings = settings[~np.isclose(settings, rule.setting, rtol=1e-12, atol=0)]
    if not len(settings):
        return []
    looser = rule.thresholds(settings, observed) >= target.goals[0]
    if not automatic and not np.all(looser):
        raise ValueError(
            f"thresholds {settings[~looser].tolist()} are stricter than the falsifier's own "
            f"{rule.setting_name} of {rule.setting:g}. Give the falsifier the strictest value."
        )
    return settings[looser].tolist()
