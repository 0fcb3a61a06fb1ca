"""Levenberg-Marquardt descents from many starts at once, on the curvature of `graph.cost`.

A wrong frequency slips a cycle late in a record, which surrounds the best fit with local optima.
So some descents first fit the start of each record, over a horizon that grows.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_falsify.graph.batching import MIN_SIMULATED_ROWS
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.cost import Cost, Fit
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.optimize import steps
from pymc_falsify.inference.optimize.steps import Optima
from pymc_falsify.inference.tuning import TUNING

#: Numbers in the Jacobians that are held at one time.
BLOCK_ELEMENTS = 2**19

#: Of a fit, and of the starts that its rows belong to.
type Objective = Callable[[Fit, Array], Fit]


class _Goal(NamedTuple):
    """See `descend`."""

    objective: Objective
    with_prior: bool
    shifts: Array
    slack: float


def descend(
    evaluator: Evaluator,
    starts: Array,
    *,
    growing: Array | bool = False,
    with_prior: bool = True,
    objective: Objective = lambda fit, rows: fit,
    iterations: int = TUNING.max_iterations,
    first_damping: float = TUNING.first_damping,
    shifts: Array | None = None,
    slack: float = 0.0,
) -> Optima:
    """Minimise the cost, or an `objective` of it. `growing` marks the starts with a horizon.

    Each start's `shifts` are subtracted from its first slopes, as a change of the data would do.
    A descent also ends on a step whose gain was within `slack` of the expected one.
    """
    cost = evaluator.target.cost
    n, size = len(starts), len(cost.columns)
    optima = Optima.unstarted(starts, size)
    damping, setbacks = np.full(n, first_damping), np.zeros(n)
    horizons = np.geomspace(TUNING.first_horizon, 1, TUNING.n_horizons)
    growing = np.broadcast_to(growing, n)
    goal = _Goal(objective, with_prior, np.zeros((n, 0)) if shifts is None else shifts, slack)
    for iteration in range(iterations):
        active = np.flatnonzero(setbacks < TUNING.max_setbacks)
        if not len(active):
            break
        horizon = np.where(growing, horizons[min(iteration, len(horizons) - 1)], 1)
        for rows in in_blocks(cost, active, size + 1):
            with np.errstate(all="ignore"):
                damping[rows], progress = _iterate(
                    evaluator, optima, rows, damping[rows], horizon[rows], goal
                )
            setbacks[rows] = np.where(progress > 0, 0, setbacks[rows] - progress)
    return optima


def in_blocks(cost: Cost, starts: Array, n_variants: int) -> list[Array]:
    """Parts of `starts` whose features stay in cache, unless so few would leave SIMD lanes idle."""
    per_start = n_variants * max(sum(cost.record_lengths), len(cost.columns))
    per_block = max(BLOCK_ELEMENTS // per_start, math.ceil(MIN_SIMULATED_ROWS / n_variants))
    return np.array_split(starts, math.ceil(len(starts) / per_block))


def linearise(
    evaluator: Evaluator,
    points: Array,
    seed: int,
    objective: Callable[[Fit], Fit] = lambda fit: fit,
) -> tuple[Fit, Array, Array]:
    """The fit at each point, and the derivatives of its features and slopes by each column."""
    target = evaluator.target
    length = TUNING.noisy_probe_length if target.is_stochastic else TUNING.probe_length
    lengths = steps.probe_lengths(target.space, points, length)[..., None]
    offsets = lengths.mT * np.eye(lengths.shape[1] + 1)[:, 1:]
    fits = objective(evaluator.fits(steps.moved(target.space, points, offsets), seed))

    def derivatives(values: Array) -> Array:
        changes = values[:, 1:] - values[:, :1]
        changes *= 1 / lengths
        changes[np.isinf(fits.cost[:, 1:])] = 0  # A column whose probe failed stays where it is.
        return changes

    features = derivatives(fits.features)
    slopes = features if fits.slopes is fits.features else derivatives(fits.slopes)
    return Fit(*(part[:, 0] for part in fits)), features, slopes


def _iterate(
    evaluator: Evaluator,
    optima: Optima,
    rows: Array,
    damping: Array,
    horizon: Array,
    goal: _Goal,
) -> tuple[Array, Array]:
    """One step for these rows of `optima`, in place.

    Returns the new damping, and 1 for good progress, -1 for little, or -inf for a finished descent.
    """
    space, cost = evaluator.target.space, evaluator.target.cost
    objective, with_prior, shifts = goal.objective, goal.with_prior, goal.shifts[rows].astype(float)
    points, seed, whole = optima.points[rows], evaluator.new_seed(), horizon == 1
    here, jacobian, slope_changes = linearise(
        evaluator, points, seed, lambda fit: objective(fit, rows)
    )
    if not whole.all():
        places = np.ones(jacobian.shape[2])
        recorded = np.concatenate([np.arange(length) / length for length in cost.record_lengths])
        places[: len(recorded)] = recorded
        in_view = places <= horizon.min()
        np.copyto(jacobian, 0, where=~(whole[:, None, None] | in_view))
    gradient, curvature = (jacobian @ here.slopes[..., None])[..., 0], jacobian @ slope_changes.mT
    shifted = slice(shifts.shape[1])
    gradient -= (jacobian[..., shifted] @ shifts[..., None])[..., 0]
    # Far from the optimum, the coupling of a fit with its σ makes Newton's step go astray.
    curvature *= cost.is_nuisance == cost.is_nuisance[:, None]
    usable = np.isfinite(here.cost) & np.isfinite(curvature.sum(axis=(1, 2)) + gradient.sum(axis=1))
    gradient[~usable] = curvature[~usable] = 0
    if not cost.is_least_squares:
        curvature = steps.positive(curvature)
    # The last step ended at these points, so only a simulator's noise changes their costs.
    noise = np.nan_to_num(np.abs(here.cost - optima.costs[rows]), posinf=0)
    noise *= TUNING.noisy_gain * evaluator.target.is_stochastic
    optima.costs[rows] = np.where(usable, here.cost, np.inf)
    optima.gradients[rows], optima.curvatures[rows] = gradient, curvature

    own = np.einsum("nii->ni", curvature)
    scale = np.where(
        cost.is_nuisance, own, own.mean(axis=1, keepdims=True, where=~cost.is_nuisance)
    )
    # Where the cost is straight, the gradient alone limits the step.
    scale = np.maximum(scale, np.abs(gradient)) + 1e-100
    dampings = damping[:, None] * (0, *TUNING.damping_trials)
    dampings[:, 0] = 1e-12
    diagonal = dampings[..., None] * scale[:, None]
    if with_prior:
        prior_gradient, prior_curvature = steps.prior_derivatives(space, points)
        gradient = gradient + whole[:, None] * prior_gradient
        diagonal += (whole[:, None] * prior_curvature)[:, None]
    systems = curvature[:, None] + diagonal[..., None] * np.eye(own.shape[1])
    reach = np.where(cost.is_nuisance, TUNING.nuisance_step, np.inf)
    lower, upper = (
        np.clip(np.array(TUNING.bound_reaches)[:, None] * end[:, None], -reach, reach)
        for end in steps.room(space, points)
    )
    moves = steps.bounded_step(systems, gradient[:, None], lower, upper)
    promise = -(moves * gradient[:, None]).sum(axis=2).min(axis=1)
    settled = whole & (promise < TUNING.cost_tolerance)
    optima.converged[rows] = whole & usable & (promise < TUNING.converged_cost)
    progress = np.where(settled | ~usable, -np.inf, 1)
    going = np.isfinite(progress) | (evaluator.target.is_stochastic & usable)
    if not going.any():
        return damping, progress

    # A stochastic simulator must see each start in the row that it had for the probes.
    tried = slice(None) if evaluator.target.is_stochastic or going.all() else going
    trials = steps.moved(space, points[tried], moves[tried])
    fits = objective(evaluator.fits(trials, seed), rows[tried])
    # The undamped step leaves the floor of a curved valley. A second from there returns to it.
    long = slice(1)
    before = Fit(*(part[tried, None] for part in here))
    remaining = gradient[tried, None] + (fits.slopes[:, long] - before.slopes) @ jacobian[tried].mT
    remaining[~np.isfinite(remaining)] = 0
    ends = (end[tried, long] - moves[tried, long] for end in (lower, upper))
    corrected = moves[tried, long] + steps.bounded_step(systems[tried, long], remaining, *ends)
    corrected = steps.moved(space, points[tried], corrected)
    both = fits, objective(evaluator.fits(corrected, seed), rows[tried])
    costs, trials = np.hstack([each.cost for each in both]), np.hstack([trials, corrected])
    gains = before.cost - costs
    if shifts.size:
        sums = [each.features[..., shifted] @ shifts[tried, :, None] for each in (before, *both)]
        gains += (np.hstack(sums[1:]) - sums[0])[..., 0]
    if with_prior and not space.is_flat:
        prior = steps.prior_cost(space, np.hstack([points[tried, None], trials]))
        gains += prior[:, :1] - prior[:, 1:]
    if not whole.all():
        partial = np.hstack([_gains_in_view(before, each, in_view) for each in both])
        gains = np.where(whole[tried, None] | np.isinf(costs), gains, partial)
    gains = np.where(np.isnan(gains), -np.inf, gains)
    best = np.arange(len(gains)), gains.argmax(axis=1)
    gain, rows = gains[best], rows[tried]
    optima.points[rows[gain > 0]] = trials[best][gain > 0]
    optima.costs[rows[gain > 0]] = costs[best][gain > 0]
    dampings, damping = dampings[tried], damping.copy()
    taken = np.hstack([dampings[:, 1:2], dampings[:, 1:], dampings[:, 1:2]])[best]
    damping[tried] = np.where(gain > 0, taken, dampings[:, -1] / TUNING.damping_trials[0])
    height = here.cost[tried] - optima.costs.min() + TUNING.cost_scale
    slow = whole[tried] & (gain < TUNING.least_progress * height + noise[tried])
    progress[tried] = np.minimum(progress[tried], np.where(slow, -1, 1))
    progress[tried] -= np.where(np.abs(gain - promise[tried] / 2) < goal.slack, np.inf, 0)
    return np.clip(damping, 1e-12, 1e6), progress


def _gains_in_view(before: Fit, after: Fit, in_view: Array) -> Array:
    """The fall of the part of the cost that is in view, by the trapezoid rule."""
    seen = np.s_[..., : in_view.nonzero()[0].max(initial=0) + 1]
    changes = (before.features[seen] - after.features[seen]) * in_view[seen]
    return np.einsum("ntm,ntm->nt", changes, before.slopes[seen] + after.slopes[seen]) / 2
