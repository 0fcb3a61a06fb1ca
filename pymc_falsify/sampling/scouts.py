"""Least-squares descents from many prior draws, which find basins that annealing would lose.

On an oscillator, the basin of the best fit can hold under a thousandth of the mass halfway through
the annealing, so that a population of any affordable size may drop it and settle elsewhere. Yet
Levenberg-Marquardt steps reach it from about one good prior draw in ten. The optima that they find
become components of every proposal. That changes no target and no weight: it only offers moves.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_falsify.contracts import Array
from pymc_falsify.sampling.lab import Lab
from pymc_falsify.sampling.mixture import Anchor, triangular_factor
from pymc_falsify.sampling.particles import Particles

MAX_ITERATIONS = 40
MAX_ANCHORS = 6
_DIFFERENCE = 1e-4
_DAMPING_TRIALS = np.array([0.03, 0.5, 10.0])
_BLOCK_ELEMENTS = 2**22


@dataclass
class Scouts:
    """Steps and curvatures are in units of `spread`, over the columns that shape a prediction."""

    points: Array
    costs: Array  # sums of squared standardised residuals
    damping: Array
    curvatures: Array
    setbacks: Array  # iterations in a row that gained little
    spread: Array
    lower: Array
    upper: Array
    iteration: int = 0
    typical_cost: float = np.inf  # of the particles that `anchors` last saw

    @classmethod
    def start(cls, prior: Particles, n: int, lab: Lab) -> Self:
        """From the `n` best of the `prior` draws."""
        target, columns = lab.target, lab.target.misfit_columns
        prior = prior[np.isfinite(prior.log_weight)]
        ranks = [-prior.log_weight] * target.is_weighted + list(prior.scores[:, target.leading].T)
        order = np.argsort(np.argsort(np.argsort(ranks), axis=1).sum(axis=0), kind="stable")
        points = np.tile(prior.points[order[0]], (min(n, len(prior)), 1))
        # The rest, such as a free σ, are the same for all, so that the costs compare.
        own = np.union1d(columns, target.index_columns)
        points[:, own] = prior.points[order[:n]][:, own]

        low, high = prior.points[:, columns].min(axis=0), prior.points[:, columns].max(axis=0)
        spread = np.subtract(*np.quantile(prior.points[:, columns], [0.84, 0.16], axis=0)) / 2
        limits = []
        for end, sign in ((low, -1), (high, 1)):
            beyond = np.tile(points[0], (len(columns), 1))
            beyond[np.arange(len(columns)), columns] = end + sign * 0.2 * spread
            limits.append(np.where(np.isfinite(target.space.log_prior(beyond)), sign * np.inf, end))
        n, size = len(points), len(columns)
        costs, damping, curvatures = np.full(n, np.inf), np.full(n, 0.1), np.zeros((n, size, size))
        return cls(points, costs, damping, curvatures, np.zeros(n), spread, limits[0], limits[1])

    @property
    def is_done(self) -> bool:
        return self.iteration >= MAX_ITERATIONS or not len(self._active())

    def step(self, lab: Lab) -> None:
        active = self._active()
        per_scout = (len(self.spread) + 1) * lab.target.n_measurements
        rows = max(1, _BLOCK_ELEMENTS // per_scout)
        for start in range(0, len(active), rows):
            self._descend(active[start : start + rows], lab)
        self.iteration += 1

    def anchors(self, points: Array, lab: Lab) -> list[Anchor]:
        """Around each optimum, the ellipsoid that fits about as well as `points` do."""
        columns, indices = lab.target.misfit_columns, lab.target.index_columns
        sample = points[:: max(1, len(points) // 16)][:16].copy()
        others = np.setdiff1d(np.arange(points.shape[1]), [*columns, *indices])
        sample[:, others] = self.points[0, others]
        typical = self.typical_cost = float(np.median(_costs(sample, lab)))
        anchors: list[Anchor] = []
        # Each value of a model index gets its best optimum before any gets a second.
        order = np.argsort(self.costs)
        firsts = np.unique(np.rint(self.points[order][:, indices]), axis=0, return_index=True)[1]
        for scout in dict.fromkeys([*order[np.sort(firsts)], *order]):
            if not self.costs[scout] < typical < np.inf or len(anchors) == MAX_ANCHORS:
                continue
            mean = points.mean(axis=0)
            mean[columns] = self.points[scout, columns]
            mean[indices] = np.rint(self.points[scout, indices])
            if any(np.square(a.inverse @ (mean - a.mean)).sum() < len(columns) for a in anchors):
                continue
            precision = self.curvatures[scout] * len(columns) / (typical - self.costs[scout])
            values, vectors = np.linalg.eigh(precision)
            root = np.diag(points.std(axis=0) + 1e-150)
            root[indices, indices] = 0.25
            root[np.ix_(columns, columns)] = (
                self.spread[:, None] * vectors / np.sqrt(np.abs(values) + 1)
            )
            anchors.append(Anchor(mean, *triangular_factor(root)))
        return anchors

    def _active(self) -> Array:
        return np.flatnonzero((self.setbacks < 3) & (self.costs > 1e-3))

    def _descend(self, scouts: Array, lab: Lab) -> None:
        columns, size = lab.target.misfit_columns, len(self.spread)
        here = self.points[scouts][:, columns]
        step = np.where(here + _DIFFERENCE * self.spread < self.upper, _DIFFERENCE, -_DIFFERENCE)
        probes = np.repeat(self.points[scouts, None], size + 1, axis=1)
        probes[:, 1 + np.arange(size), columns] += step * self.spread
        misfits = lab.misfits(probes.reshape(-1, probes.shape[2])).reshape(
            len(scouts), size + 1, -1
        )
        with np.errstate(all="ignore"):
            slopes = (misfits[:, 1:] - misfits[:, :1]) / step[..., None]
            curvature = slopes @ slopes.transpose(0, 2, 1)
            gradient = (slopes @ misfits[:, 0, :, None])[..., 0]
            cost = np.square(misfits[:, 0]).sum(axis=1)
        scale = np.einsum("nii->n", curvature) / size
        usable = np.isfinite(scale) & np.isfinite(cost) & (scale > 0)
        self.setbacks[scouts[~usable]] = np.inf
        scouts, here, cost, scale = scouts[usable], here[usable], cost[usable], scale[usable]
        self.costs[scouts], self.curvatures[scouts] = cost, curvature[usable]
        if not len(scouts):
            return

        # A coordinate that presses against its bound is held, or it would block the others.
        room = np.where(gradient[usable] > 0, here - self.lower, self.upper - here) / self.spread
        damping = self.damping[scouts, None] * _DAMPING_TRIALS
        diagonal = (damping[..., None] + 1e6 * (room < 1e-3)[:, None]) * scale[:, None, None]
        systems = curvature[usable, None] + diagonal[..., None] * np.eye(size)
        moves = np.linalg.solve(systems, -gradient[usable, None, :, None])[..., 0] * self.spread
        limits = (0.8 * (bound - here[:, None]) for bound in (self.lower, self.upper))
        trials = np.repeat(self.points[scouts, None], len(_DAMPING_TRIALS), axis=1)
        trials[..., columns] += np.clip(moves, *limits)
        costs = _costs(trials.reshape(-1, trials.shape[2]), lab).reshape(len(scouts), -1)

        best = np.arange(len(scouts)), costs.argmin(axis=1)
        better = costs[best] < cost
        self.points[scouts[better]] = trials[best][better]
        self.costs[scouts[better]] = costs[best][better]
        self.damping[scouts] = np.clip(
            np.where(better, damping[best], 30 * damping[:, -1]), 1e-12, 1e6
        )
        self.setbacks[scouts] = np.where(costs[best] < 0.99 * cost, 0, self.setbacks[scouts] + 1)


def _costs(points: Array, lab: Lab) -> Array:
    with np.errstate(over="ignore"):
        costs = np.square(lab.misfits(points)).sum(axis=1)
    return np.where(np.isnan(costs), np.inf, costs)
