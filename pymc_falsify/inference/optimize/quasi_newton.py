"""BFGS descents from many starts at once, for a cost that comes as one opaque number.

They descend the logarithm of the cost, which spans many decades between the prior and the optimum.
SciPy's optimisers take one point at a time, which would leave an executor or SIMD lanes idle.
"""

from dataclasses import replace

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.optimize import steps
from pymc_falsify.inference.optimize.steps import Optima
from pymc_falsify.inference.tuning import TUNING


@np.errstate(all="ignore")
def descend(evaluator: Evaluator, starts: Array) -> Optima:
    space, n = evaluator.target.space, len(starts)
    identity = np.eye(size := len(evaluator.target.cost.columns))
    optima = Optima.unstarted(starts, size)

    def costs(points: Array) -> Array:
        return evaluator.fits(points, seed).cost + steps.prior_cost(space, points)

    seed = evaluator.new_seed()
    points, cost = optima.points, costs(starts[:, None])[:, 0]
    hessians, setbacks = np.tile(identity, (n, 1, 1)), np.where(np.isfinite(cost), 0, np.inf)
    last_step, last_gradient, last_cost = np.zeros((n, size)), np.zeros((n, size)), cost.copy()
    for iteration in range(TUNING.max_opaque_iterations + 2 * size):
        if not len(rows := np.flatnonzero(setbacks < TUNING.max_opaque_setbacks)):
            break
        floor = _floor(cost)
        height = cost[rows, None] - floor
        widths = 1 / np.sqrt(np.einsum("nii->ni", hessians[rows]) * height)
        probes = np.clip(TUNING.opaque_probe_share * widths, *TUNING.opaque_probe_lengths)
        probes = steps.probe_lengths(space, points[rows], probes)
        offsets = probes[..., None] * identity
        rises = costs(steps.moved(space, points[rows], offsets)) - cost[rows, None]
        # Near an optimum, the error of a forward difference outweighs the gradient.
        if (near := (setbacks[rows] > 0) & (height[:, 0] < 2 * height.min())).any():
            far = costs(steps.moved(space, points[rows[near]], 2 * offsets[near]))
            rises[near] = 2 * rises[near] - (far - cost[rows[near], None]) / 2
        gradient = np.where(np.isfinite(rises), rises / probes, 0)
        slope = gradient / height
        if iteration:
            change = slope - last_gradient[rows] / (last_cost[rows, None] - floor)
            hessians[rows] = _updated(hessians[rows], last_step[rows], change)
        else:
            first = np.linalg.norm(slope, axis=1) / TUNING.first_opaque_step + 1e-100
            hessians[rows] *= first[:, None, None]
        lower, upper = (TUNING.bound_reaches[0] * end for end in steps.room(space, points[rows]))
        move = steps.bounded_step(hessians[rows], slope, lower, upper)
        promise = -(move * gradient).sum(axis=1)
        last_gradient[rows], last_cost[rows], last_step[rows] = gradient, cost[rows], 0
        # Each trial is at the minimum of the parabola through the slope and the last one. Going
        # further costs one simulation, where another gradient would cost one for each column.
        length, trying, origins = np.ones(len(rows)), np.arange(len(rows)), points[rows]
        for _ in range(TUNING.line_trials):
            step = np.clip(length[trying, None] * move[trying], lower[trying], upper[trying])
            trials, at = steps.moved(space, origins[trying], step[:, None]), rows[trying]
            found = costs(trials)[:, 0]
            better, expected = found < cost[at], length[trying] * promise[trying]
            bend = np.maximum(found - last_cost[at] + expected, 0)
            ratio = np.nan_to_num(expected / (2 * bend))
            shorten = ~better & (cost[at] == last_cost[at])
            lengthen = better & (ratio > TUNING.lengthening[0]) & (length[trying] >= 1)
            shorter = np.clip(ratio, *TUNING.backtrack_factors)
            length[trying] *= np.where(better, np.minimum(ratio, TUNING.lengthening[1]), shorter)
            at = at[better]
            points[at], cost[at], last_step[at] = trials[better, 0], found[better], step[better]
            if not len(trying := trying[shorten | lengthen]):
                break
        gain = last_cost[rows] - cost[rows]
        slow = gain < TUNING.least_opaque_progress * (cost[rows] - cost.min() + TUNING.cost_scale)
        optima.converged[rows] = promise < TUNING.converged_cost
        ended = (setbacks[rows] > 0) & ((gain == 0) | (promise < TUNING.cost_tolerance**2))
        setbacks[rows] = np.where(ended, np.inf, slow * (setbacks[rows] + 1))
    heights = cost - _floor(cost)
    prior = steps.prior_cost(space, points)
    # Rounding can leave a BFGS matrix of a very thin valley indefinite.
    curvatures = steps.positive(hessians) * np.where(np.isfinite(cost), heights, 0)[:, None, None]
    return replace(optima, costs=cost - prior, gradients=last_gradient, curvatures=curvatures)


def _floor(costs: Array) -> float:
    """A value below every cost. It is near 0 while they are large, as a sum of squares would be."""
    return float(costs.min() - abs(costs.min()) - TUNING.cost_scale)


def _updated(hessians: Array, step: Array, change: Array) -> Array:
    """The BFGS update with Powell's damping (Nocedal and Wright, Procedure 18.2)."""
    rise = (step * change).sum(axis=1)
    pushed = (hessians @ step[..., None])[..., 0]
    expected = (step * pushed).sum(axis=1)
    share = np.where(rise >= 0.2 * expected, 1, 0.8 * expected / (expected - rise))[:, None]
    change = share * change + (1 - share) * pushed
    added = change[:, None] * change[..., None] / (step * change).sum(axis=1)[:, None, None]
    updated = hessians + added - pushed[:, None] * pushed[..., None] / expected[:, None, None]
    return np.where(np.isfinite(updated).all(axis=(1, 2), keepdims=True), updated, hessians)


@np.errstate(all="ignore")
def measure_curvature(evaluator: Evaluator, optima: Optima) -> Optima:
    """Replace each BFGS matrix by second differences along its own axes, where they are finite."""
    space, size = evaluator.target.space, optima.gradients.shape[1]
    values, vectors = np.linalg.eigh(optima.curvatures)
    lengths = np.minimum(
        TUNING.curvature_probe / np.sqrt(np.abs(values)), TUNING.noisy_probe_length
    )
    axes = (vectors * lengths[:, None]).mT
    # The probes' centre keeps clear of the bounds.
    lower, upper = steps.room(space, optima.points)
    margin = 2 * np.abs(axes).max(axis=1)
    centre = np.clip(0, lower + margin, upper - margin)[:, None]
    i, j = np.triu_indices(size)
    offsets = np.concatenate([0 * axes[:, :1], axes, axes[:, i] + axes[:, j]], axis=1)
    costs = evaluator.fits(steps.moved(space, optima.points, centre + offsets)).cost
    here, single, double = np.split(costs, [1, 1 + size], axis=1)
    second = np.empty_like(axes)
    second[:, i, j] = second[:, j, i] = double - single[:, i] - single[:, j] + here
    finite, curvatures = np.isfinite(costs).all(axis=1), optima.curvatures.copy()
    back = (vectors / lengths[:, None])[finite]
    second = steps.positive(second[finite])
    curvatures[finite] = back @ second @ back.mT
    # BFGS may take a place on the floor of a valley for its end. Newton's decrement tells.
    slopes = (2 * single - here * 1.5 - double[:, i == j] / 2)[finite, :, None]
    decrement = (slopes * np.linalg.solve(second + 1e-9 * np.eye(size), slopes)).sum(axis=(1, 2))
    converged = optima.converged.copy()
    converged[finite] &= (decrement < 1) | centre[finite].any(axis=(1, 2))
    return replace(optima, curvatures=curvatures, converged=converged)
