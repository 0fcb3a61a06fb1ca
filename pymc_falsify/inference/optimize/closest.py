"""From the least-squares optima to the models that come closest to surviving.

Most rules judge the worst residual. Ever higher norms of the residuals lead there by
Levenberg-Marquardt steps (Pólya's algorithm), and an evolution strategy finishes on the rules' own
measure, whatever that is.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.cost import Fit
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.optimize import levenberg_marquardt, steps
from pymc_falsify.inference.optimize.steps import Optima
from pymc_falsify.inference.tuning import TUNING


def approach(evaluator: Evaluator, optima: Optima, draws: Particles, until_survivor: bool) -> None:
    """Improve `evaluator.closest` as far as it goes, or only until a model survives.

    The smallest worst residual may lie in another basin than the least squares. So besides the
    `optima`, some of the `draws` set out for it directly.
    """
    target, n = evaluator.target, TUNING.n_minimax_starts

    def finished() -> bool:
        return until_survivor and len(evaluator.survivors) > 0

    def follow_norms(points: Array, powers: Sequence[float]) -> None:
        for power in powers if target.terms and not target.is_stochastic else ():
            if finished() or not len(points):
                return
            found = levenberg_marquardt.descend(
                evaluator,
                points,
                with_prior=False,
                objective=partial(_norm, power=power, n_residuals=target.cost.n_residuals),
                iterations=TUNING.norm_iterations,
                first_damping=TUNING.near_damping,
            )
            evaluator.run(found.points)
            points = found.points[np.argsort(found.costs)[: max(2, len(points) // 2)]]

    best = optima.points[np.argsort(optima.costs)[:n]]
    evaluator.run(best)
    if target.space.is_integer.all():
        return
    follow_norms(best, TUNING.norm_powers)
    follow_norms(draws.points[np.argsort(target.shortfall(draws))[:n]], TUNING.norm_powers[1:])
    for _ in range(TUNING.max_restarts):
        if finished():
            return
        start = evaluator.closest[:1]
        linearised = levenberg_marquardt.descend(evaluator, start.points, iterations=1)
        _evolve(evaluator, start.points, linearised.curvatures[0], until_survivor)
        before, after = (target.shortfall(each)[0] for each in (start, evaluator.closest))
        if before - after < TUNING.stall_progress * (abs(before) if target.terms else 1):
            return
        # It has crossed into another basin.
        follow_norms(evaluator.closest.points[:1], TUNING.norm_powers[-2:])


def _norm(fit: Fit, rows: Array, power: float, n_residuals: int) -> Fit:
    """A norm of the residuals, scaled so that the optimiser's tolerances suit it."""
    residuals = fit.features[..., :n_residuals]
    largest = np.abs(residuals).max(axis=-1, keepdims=True) + 1e-300
    shares = np.abs(residuals / largest) ** (power - 1)
    total = (shares * np.abs(residuals / largest)).sum(axis=-1, keepdims=True)
    slopes = np.sign(residuals) * shares * total ** (1 / power - 1)
    norm = (largest * total ** (1 / power))[..., 0]
    cost = np.where(np.isfinite(fit.cost), TUNING.norm_scale * norm, np.inf)
    return Fit(cost, residuals, TUNING.norm_scale * slopes)


def _evolve(evaluator: Evaluator, mean: Array, curvature: Array, until_survivor: bool) -> None:
    """The rank-μ update of Hansen, "The CMA evolution strategy: a tutorial" (2016), on its own."""
    space, size = evaluator.target.space, len(curvature)
    values, vectors = np.linalg.eigh(curvature)
    root = vectors / np.sqrt(np.abs(values) + TUNING.ridge_curvature)
    n = TUNING.offspring_per_dimension * (size + 2)
    for _ in range(TUNING.max_generations):
        noise = evaluator.rng.standard_normal((n, size))
        lower, upper = (TUNING.bound_reaches[0] * end for end in steps.room(space, mean))
        offsets = np.clip(noise @ root.T, lower, upper)
        shortfall = evaluator.target.shortfall(
            evaluator.run(steps.moved(space, mean, offsets[None])[0])
        )
        elite = np.argsort(shortfall)[: n // 4]
        best, worst = shortfall[elite[[0, -1]]]
        scale = abs(best) if evaluator.target.terms else 1
        if (until_survivor and best <= 0) or not worst - best > TUNING.closest_tolerance * scale:
            return
        mean = steps.moved(space, mean, offsets[elite].mean(axis=0)[None, None])[0]
        scatter = noise[elite].T @ noise[elite] / len(elite)
        root = root @ np.linalg.cholesky((scatter + np.eye(size)) / 2)
