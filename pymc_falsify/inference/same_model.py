"""Whether a model still makes of stored particles what it did when they were stored."""

from collections.abc import Mapping

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.space import Space
from pymc_falsify.graph.target import Target

OTHER_PRIORS = "it is of another model, with other priors"
OTHER_PREDICTIONS = "it is of another model, which predicts differently"
#: The share by which another machine or library may change a score that involves no solver.
ROUNDING = 1e-7
#: How far another version of the solver may move scores on average, in units of their spread among
#: the particles. Sampling tightens the solver until it moves the final particles by under 0.005
#: and those on the way by under 0.1, and either version may err by that much.
FINAL_SHIFT, PASSING_SHIFT = 0.02, 0.25


def points_now(space: Space, points: Array, named: Mapping[str, Array]) -> Array:
    """Stored `points`, whose variables had the values `named`, in the present coordinates.

    They are kept if they still mean the same, since transforming there and back could change a
    last digit, and so miss a stored run.
    """
    if points.shape[1] == space.dimension:
        again = space.named(points)
        if all(np.array_equal(again[name], values) for name, values in named.items()):
            return points
    return space.points_of(named)


def evaluated(target: Target, points: Array, accuracy: float) -> dict[str, Array]:
    found = target(points, target.space.log_prior(points), accuracy, seed=0)
    return {"log_prior": found.log_prior, "scores": found.scores, "log_weight": found.log_weight}


def has_same_prior(target: Target, points: Array, log_prior: Array) -> bool:
    return np.allclose(target.space.log_prior(points), log_prior, 1e-6, 1e-6)


def has_same_scores(
    target: Target, old: Mapping[str, Array], new: Mapping[str, Array], solver_shift: float
) -> bool:
    """`solver_shift` is allowed only to a model that has a solver."""
    before, after = (np.column_stack([p["scores"], p["log_weight"]]) for p in (old, new))
    if before.shape != after.shape:
        return False
    if np.allclose(after, before, ROUNDING, ROUNDING):
        return True
    usable = before[np.isfinite(before).all(axis=1)]
    if not (target.is_approximate and solver_shift and len(usable)):
        return False
    # Far above its goal, a score need only be good enough to tell that it is.
    least = np.append(0.1 * np.abs(np.median(usable[:, :-1], axis=0) - target.goals), 1.0)
    spread = np.maximum(np.subtract(*np.quantile(usable, [0.9, 0.1], axis=0)), least + 1e-300)
    with np.errstate(invalid="ignore", over="ignore"):
        shifts = np.where(after == before, 0, np.abs(after - before) / spread).max(axis=1)
    return bool(np.fmin(shifts, 1).mean() <= solver_shift)
