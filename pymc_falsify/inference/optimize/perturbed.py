"""Fits to randomly perturbed data, which land all along a thin, curved ridge.

Moves spread along such a ridge only slowly, and a proposal that was fitted to its middle never
finds its ends. See Bardsley et al., "Randomize-then-optimize" (2014). These points only seed a
proposal, so they need no weights.
"""

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.optimize.levenberg_marquardt import descend
from pymc_falsify.inference.optimize.modes import Modes
from pymc_falsify.inference.tuning import TUNING


def perturbed_fits(evaluator: Evaluator, modes: Modes, level: Level, seeds: Particles) -> Particles:
    """Such fits and the modes themselves, unless far less likely under `level` than any seed."""
    least = level.log_density(seeds).min() - TUNING.perturbed_slack
    found = [evaluator.run(modes.optima.points[: TUNING.n_perturbed])]
    if modes.precisions is not None:
        temperature = modes.temperature(evaluator, seeds, level)
        for _ in range(TUNING.max_perturbations):
            found.append(evaluator.run(_fits(evaluator, modes, seeds, temperature)))
            # If nearly all survive, the seeds were too narrow to tell how far survivors reach.
            surviving = level.contains(found[-1]).mean()
            if not evaluator.target.terms or surviving < TUNING.reaching_survival:
                break
            temperature *= 1 + TUNING.temperature_growth / seeds.points.shape[1]
    fits = Particles.join(found)
    return fits[level.log_density(fits) > least]


def _fits(evaluator: Evaluator, modes: Modes, seeds: Particles, temperature: float) -> Array:
    assert modes.precisions is not None
    rng, size = evaluator.rng, len(modes.precisions)
    # Uniform noise of unit variance fills a box, and a sum of many is Gaussian.
    noise = rng.random((TUNING.n_perturbed, size), dtype=np.float32)
    noise -= 0.5
    # Under a likelihood the ends lie in the tails, where few draws of the usual size would land.
    noise *= 1 if evaluator.target.terms else rng.uniform(1, TUNING.widest_noise, (len(noise), 1))
    noise *= np.sqrt(12 * temperature * modes.precisions)
    starts = seeds.points[rng.integers(len(seeds), size=len(noise))]
    optima = descend(
        evaluator,
        starts,
        with_prior=False,
        shifts=noise,
        slack=TUNING.perturbed_tolerance * temperature,
        iterations=TUNING.perturbed_iterations,
        first_damping=TUNING.near_damping,
    )
    return optima.points
