"""What scouts descend: a cost, and its slope and curvature by finite differences.

Points come with a leading axis of scouts. Gradients and curvatures are those of half the cost.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.inference.lab import Lab

#: The share of each record that a scout fits in its first iterations.
_HORIZONS = np.geomspace(0.05, 1, 9)
#: The start of a record can also mislead, so one scout in so many fits the whole from the outset.
_WHOLE_RECORD_EVERY = 3


class Survey(NamedTuple):
    cost: Array  # of what is in view
    whole_cost: Array
    gradient: Array
    curvature: Array


@dataclass
class Squares:
    """The sum of squared standardised residuals, over the measurements that each scout sees."""

    lab: Lab
    in_view: Array

    @property
    def sees_all(self) -> Array:
        return np.asarray(self.in_view.all(axis=1))

    def n_probes(self, size: int) -> int:
        return size + 1

    def costs(self, points: Array, rows: Array | slice = slice(None)) -> tuple[Array, Array]:
        """In view and in all, at several points for each of the scouts in `rows`."""
        misfits = self._misfits(points)
        return _squared(misfits * self.in_view[rows, None]), _squared(misfits)

    def survey(self, points: Array, shifts: Array) -> Survey:
        """Derivatives are per shift. Each scout has a shift for each column that it descends."""
        misfits = self._misfits(np.concatenate([points[:, None], points[:, None] + shifts], axis=1))
        whole_cost = _squared(misfits[:, 0])
        misfits *= self.in_view[:, None]
        slopes = misfits[:, 1:] - misfits[:, :1]
        gradient = (slopes @ misfits[:, 0, :, None])[..., 0]
        return Survey(_squared(misfits[:, 0]), whole_cost, gradient, slopes @ slopes.mT)

    def _misfits(self, points: Array) -> Array:
        flat = self.lab.misfits(points.reshape(-1, points.shape[2]))
        return flat.reshape(*points.shape[:2], -1)


@dataclass
class Density:
    """Minus twice the log posterior density, for a model that shows no residuals."""

    lab: Lab
    sees_all: Array

    def n_probes(self, size: int) -> int:
        return (size + 1) * (size + 2) // 2

    def costs(self, points: Array, rows: Array | slice = slice(None)) -> tuple[Array, Array]:
        flat = points.reshape(-1, points.shape[2])
        particles = self.lab.run(flat, self.lab.target.space.log_prior(flat))
        costs = -2 * (particles.log_prior + particles.log_weight).reshape(points.shape[:2])
        return costs, costs

    def survey(self, points: Array, shifts: Array) -> Survey:
        size = shifts.shape[1]
        i, j = np.triu_indices(size)
        offsets = np.concatenate([0 * shifts[:, :1], shifts, shifts[:, i] + shifts[:, j]], axis=1)
        half = self.costs(points[:, None] + offsets)[0] / 2
        here, single, double = np.split(half, [1, 1 + size], axis=1)
        second = np.empty((len(points), size, size))
        second[:, i, j] = second[:, j, i] = double - single[:, i] - single[:, j] + here
        gradient = single - here - np.einsum("nii->ni", second) / 2
        # Where the cost is concave, going downhill is as good as where it is convex.
        finite = np.isfinite(second).all(axis=(1, 2))
        values, vectors = np.linalg.eigh(second[finite])
        second[finite] = vectors * np.abs(values[:, None]) @ vectors.mT
        return Survey(2 * here[:, 0], 2 * here[:, 0], gradient, second)


def terrain(lab: Lab, scouts: Array, iteration: int = len(_HORIZONS)) -> Squares | Density:
    """As the scouts with these numbers see it in that iteration."""
    target = lab.target
    if not target.n_measurements:
        return Density(lab, np.ones(len(scouts), dtype=bool))
    horizon, least = _HORIZONS[min(iteration, len(_HORIZONS) - 1)], 2 * len(target.scouted_columns)
    early = [np.arange(n) < max(horizon * n, least) for n in target.record_lengths]
    return Squares(lab, np.concatenate(early) | (scouts % _WHOLE_RECORD_EVERY == 1)[:, None])


def _squared(misfits: Array) -> Array:
    costs = np.einsum("...n,...n->...", misfits, misfits)
    return np.where(np.isnan(costs), np.inf, costs)
