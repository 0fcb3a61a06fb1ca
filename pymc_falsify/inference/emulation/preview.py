"""A quick sampling of an emulated model, from which to judge it and to choose runs."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.target import Target
from pymc_falsify.inference.emulation.survey import UNKNOWN, Emulated, Errors, Survey
from pymc_falsify.inference.emulation.tuning import EMULATION
from pymc_falsify.inference.evaluator import Evaluator, Unfinished
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.options import Settings
from pymc_falsify.inference.pipeline import History, infer, search_modes
from pymc_falsify.inference.smc.sampler import Population, is_final, temper
from pymc_falsify.weights import resample


@dataclass(frozen=True)
class Preview:
    """Points of the plain and the cautious posterior or, if there is none, of the nearest fits."""

    plain: Array
    cautious: Array
    errors: Errors
    #: Whether no model survives even the cautious target.
    is_falsified: bool
    #: It holds the best fits.
    evaluator: Evaluator


def usual_particles(target: Target) -> int:
    return max(EMULATION.particles, EMULATION.particles_per_dimension * target.space.dimension)


def preview(
    emulated: Emulated, particles: int, rng: np.random.Generator, size: int = EMULATION.candidates
) -> Preview:
    """With about `size` points in each sample.

    A poor emulator may be too hard to sample. Its errors are then unknown, and runs will mend it.
    """
    dimension = max(emulated.plain.space.dimension, EMULATION.few_dimensions)
    budget = EMULATION.simulations_per_coordinate * particles * dimension
    wide, narrow = (Evaluator(t, rng, budget) for t in (emulated.cautious, emulated.plain))
    levels: list[Population] = []
    is_falsified, history, estimate = False, History(), None
    with suppress(Unfinished):
        prior, modes = search_modes(wide, particles, True)
        temper(wide, prior, modes, Level.final(wide.target), particles, levels.append)
        is_falsified = not len(wide.survivors)
    cautious = _nearest(wide, levels, size)
    if is_falsified:
        return Preview(cautious, wide.target.space.draw(size, rng), UNKNOWN, True, wide)
    with suppress(Unfinished):
        # The cautious fits show the optimiser modes that its few starts might miss.
        history.starts = wide.closest.points[:1] if len(wide.closest) else None
        estimate = infer(narrow, Settings(1, 1, particles, []), history).estimate
    plain = _nearest(narrow, history.searches[-1] if history.searches else [], size)
    if estimate is None or not (levels and is_final(levels[-1].level)):
        plain = plain if estimate is None else estimate.resampled(size, rng).points
        return Preview(plain, cautious, UNKNOWN, False, narrow)

    survey = Survey.of_estimate(emulated, estimate, narrow)
    doubtful = Survey.of_draws(emulated, levels[-1].particles, wide.accuracy, rng)
    excess = doubtful.unforeseen()
    odds = np.exp(min(levels[-1].log_evidence - estimate.log_evidence, 100))
    unexplored = float(odds * np.mean(excess * survey.is_far(doubtful.points)))
    blind, blindness = survey.blind_spots()
    errors = replace(survey.errors, unexplored=max(unexplored / (1 + unexplored), blindness))
    cautious = doubtful.points[resample(np.log(excess + EMULATION.least_doubt), size, rng)]
    cautious = np.vstack([cautious, blind[:size]])
    return Preview(estimate.resampled(size, rng).points, cautious, errors, False, narrow)


def _nearest(evaluator: Evaluator, levels: list[Population], size: int) -> Array:
    """The last population. One that stalled has shrunk to a point, so an earlier one is added."""
    if levels and is_final(levels[-1].level):
        return levels[-1].particles.points[:size]
    if not levels:
        return np.vstack(
            [evaluator.closest.points, evaluator.target.space.draw(size, evaluator.rng)]
        )
    return np.vstack([evaluator.closest.points, levels[len(levels) // 2].particles.points[:size]])
