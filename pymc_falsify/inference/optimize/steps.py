"""What the local optimisers share: their result, the prior's part, and steps within bounds.

Steps, gradients and curvatures are in units of each column's prior spread, over the continuous
columns. Every array has a leading axis of starts.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.space import Space
from pymc_falsify.inference.tuning import TUNING


@dataclass(frozen=True)
class Optima:
    """Where local descents ended. Costs, gradients and curvatures leave out the prior."""

    points: Array
    costs: Array
    gradients: Array
    curvatures: Array
    converged: Array

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: Self) -> Self:
        names = [field.name for field in fields(self)]
        return type(self)(*(np.concatenate([getattr(self, n), getattr(other, n)]) for n in names))

    @classmethod
    def unstarted(cls, points: Array, size: int) -> Self:
        n = len(points)
        zeros = np.zeros((n, size)), np.zeros((n, size, size)), np.zeros(n, dtype=bool)
        return cls(points.copy(), np.full(n, np.inf), *zeros)


def moved(space: Space, points: Array, steps: Array) -> Array:
    """Each point after each of its `(start, variant, column)` steps."""
    variants = np.repeat(points[:, None], steps.shape[1], axis=1)
    variants[..., ~space.is_integer] += steps * space.spread[~space.is_integer]
    return variants


def room(space: Space, points: Array) -> tuple[Array, Array]:
    """The steps to the lower and upper bounds of the prior."""
    lower, upper = (((end - points) / space.spread)[:, ~space.is_integer] for end in space.bounds)
    return np.minimum(lower, 0), np.maximum(upper, 0)


def probe_lengths(space: Space, points: Array, lengths: Array | float) -> Array:
    """Signed steps for finite differences, which turn back at an upper bound."""
    return np.where(room(space, points)[1] > 2 * lengths, lengths, -lengths)


def prior_cost(space: Space, points: Array) -> Array:
    return -space.log_prior(points.reshape(-1, points.shape[-1])).reshape(points.shape[:-1])


def prior_derivatives(space: Space, points: Array) -> tuple[Array, Array]:
    """The gradient of minus the log prior, and the positive part of its curvature's diagonal."""
    if space.is_flat:
        return (np.zeros((len(points), np.count_nonzero(~space.is_integer))),) * 2
    lengths = probe_lengths(space, points, TUNING.probe_length)
    steps = lengths[..., None] * np.eye(lengths.shape[1])
    costs = prior_cost(space, moved(space, points, np.hstack([0 * steps[:, :1], steps, 2 * steps])))
    once, twice = np.hsplit(costs[:, 1:] - costs[:, :1], 2)
    derivatives = (2 * once - twice / 2) / lengths, (twice - 2 * once) / lengths**2
    gradient, curvature = (np.where(np.isfinite(d), d, 0) for d in derivatives)
    return gradient, np.maximum(curvature, 0)


def positive(curvatures: Array) -> Array:
    """With each eigenvalue's sign dropped: going downhill is as good on a concave slope."""
    scale = np.sqrt(np.abs(np.einsum("nii->ni", curvatures)) + 1e-300)
    scale = np.maximum(scale, 1e-6 * scale.max(axis=1, keepdims=True))
    outer = scale[:, None] * scale[..., None]
    values, vectors = np.linalg.eigh((curvatures + curvatures.mT) / (2 * outer))
    return vectors * np.abs(values[:, None]) @ vectors.mT * outer


def bounded_step(curvatures: Array, gradients: Array, lower: Array, upper: Array) -> Array:
    """Nearly the minimum of each quadratic within its box, by a few rounds of an active set.

    Clipping alone would not do: it throws the other coordinates off the floor of a thin valley.
    """
    identity = np.eye(gradients.shape[-1])
    curvatures = curvatures * (1 + 1e-13 * identity) + 1e-200 * identity
    steps = np.zeros(curvatures.shape[:-1])
    best, lowest = steps, np.zeros(steps.shape[:-1])
    held = (np.where(gradients > 0, -lower, upper) < TUNING.on_bound) & (steps == 0)
    for index in range(TUNING.active_set_rounds):
        systems = np.where(held[..., None], identity, curvatures)
        free = np.linalg.solve(systems, np.where(held, steps, -gradients)[..., None])[..., 0]
        clipped = np.minimum(np.maximum(free, lower), upper)
        crossed = (clipped != free) & ~held
        if not (index or crossed.any()):
            return clipped
        with np.errstate(all="ignore"):
            shares = np.where(crossed, (clipped - steps) / (free - steps), 1)
        first = shares.min(axis=-1, keepdims=True)
        # Going as far as the first bound always descends. Clipping all at once may do better.
        both = np.array([clipped, steps + first * (free - steps)])
        values = np.vecdot(np.matvec(curvatures, both) / 2 + gradients, both)
        clips = (values[0] <= values[1])[..., None]
        steps, value = np.where(clips, *both), np.minimum(*values)
        best, lowest = np.where((value < lowest)[..., None], steps, best), np.fmin(value, lowest)
        if not crossed.any():
            break
        held |= crossed & (clips | (shares == first))
    return best
