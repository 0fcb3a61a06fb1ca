"""Descents from many prior draws, which find basins that annealing would lose.

On an oscillator, the basin of the best fit can hold under a thousandth of the mass halfway through
the annealing, so that a population of any affordable size may drop it and settle elsewhere. Yet
Levenberg-Marquardt steps reach it from one good prior draw in twenty, and from most of them if
they first fit the start of the record, before a wrong frequency has slipped a cycle. The optima
become components of every proposal. That changes no target and no weight: it only offers moves.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Self

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.lab import Lab
from pymc_falsify.inference.mixture import Anchor, triangular_factor
from pymc_falsify.inference.terrain import Density, Squares, Survey, terrain

MAX_ITERATIONS = 40
MAX_ANCHORS = 6
_DIFFERENCE = 1e-4
_DAMPING_TRIALS = np.array([0.03, 0.5, 10.0])
#: How far each trial may go towards a bound.
_REACHES = np.array([[0.85], [0.7], [0.55]])
_BLOCK_ELEMENTS = 2**22


@dataclass
class Scouts:
    """Steps and curvatures are in units of `spread`, over the columns that shape a prediction."""

    points: Array
    costs: Array
    damping: Array
    curvatures: Array
    setbacks: Array  # iterations in a row that gained little
    spread: Array
    lower: Array
    upper: Array
    iteration: int = 0
    n_simulations: int = 0
    typical_cost: float = np.inf  # of the particles that `anchors` last saw

    @classmethod
    def start(cls, prior: Particles, n: int, lab: Lab) -> Self:
        """From the `n` best of the `prior` draws."""
        target, columns = lab.target, lab.target.scouted_columns
        prior = _best_first(prior, lab)
        low, high = prior.points[:, columns].min(axis=0), prior.points[:, columns].max(axis=0)
        spread = np.subtract(*np.quantile(prior.points[:, columns], [0.84, 0.16], axis=0)) / 2
        limits = []
        for end, sign in ((low, -1), (high, 1)):
            beyond = np.tile(prior.points[0], (len(columns), 1))
            beyond[np.arange(len(columns)), columns] = end + sign * 0.2 * spread
            limits.append(np.where(np.isfinite(target.space.log_prior(beyond)), sign * np.inf, end))
        none, curvatures = np.zeros(0), np.zeros((0, len(columns), len(columns)))
        scouts = cls(prior.points[:0], none, none, curvatures, none, spread, limits[0], limits[1])
        scouts.reinforce(prior, n, lab)
        return scouts

    def reinforce(self, prior: Particles, n: int, lab: Lab) -> None:
        """Retire the present scouts where they stand, and start `n` more."""
        starts = _best_first(prior, lab).points[:n]
        if lab.starts is not None and not len(self.points):
            starts = np.concatenate([lab.starts[: n // 2], starts])[:n]
        points = np.concatenate([self.points, starts])
        # Other columns, such as a free σ, are the same for all, so that the costs compare.
        others = _other_columns(lab)
        points[:, others] = points[0, others]
        n, size = len(starts), len(self.spread)
        self.points, self.iteration = points, 0
        self.costs = np.append(self.costs, np.full(n, np.inf))
        self.damping = np.append(self.damping, np.full(n, 0.1))
        self.curvatures = np.concatenate([self.curvatures, np.zeros((n, size, size))])
        self.setbacks = np.append(self.setbacks + np.inf, np.zeros(n))

    @property
    def is_done(self) -> bool:
        return self.iteration >= MAX_ITERATIONS or not len(self._active())

    def fit_within_errors(self, lab: Lab) -> bool:
        """Whether the best fit is as good as the errors allow, so that none can be far better."""
        n = lab.target.n_measurements
        # Another column may be a free σ, under which costs have no scale.
        scaled = n > 0 and not len(_other_columns(lab))
        return bool(scaled and self.costs.min() <= n + 4 * np.sqrt(2 * n))

    def step(self, lab: Lab) -> None:
        active, before = self._active(), lab.tally.n_simulations
        # A step that the budget cut short would be paid for again on resuming.
        n_probes = terrain(lab, active[:1]).n_probes(len(self.spread))
        lab.require(len(active) * (n_probes + len(_DAMPING_TRIALS)))
        per_scout = (len(self.spread) + 1) * max(lab.target.n_measurements, len(self.spread))
        rows = max(1, _BLOCK_ELEMENTS // per_scout)
        for start in range(0, len(active), rows):
            self._descend(active[start : start + rows], lab)
        self.iteration += 1
        self.n_simulations += lab.tally.n_simulations - before

    def optima(self, lab: Lab) -> Particles:
        """The best few, best first."""
        best = self.points[np.argsort(self.costs)[:16]]
        lab.credit_repeats(len(best))
        return lab.run(best, lab.target.space.log_prior(best))

    def anchors(self, points: Array, lab: Lab) -> list[Anchor]:
        """Around the best optima, the ellipsoids that fit about as well as `points` do."""
        self.measure_typical_cost(points, lab)
        # Each value of a model index gets its best optimum before any gets a second.
        order = np.argsort(self.costs)
        indices = np.rint(self.points[order][:, lab.target.index_columns])
        firsts = np.sort(np.unique(indices, axis=0, return_index=True)[1])
        order = np.append(order[firsts], np.delete(order, firsts))
        rooms = self.typical_cost - self.costs if self.typical_cost < np.inf else 0 * self.damping
        found = islice(self.basins(order[rooms[order] > 0], rooms, points, lab), MAX_ANCHORS)
        return [anchor for anchor, _ in found]

    def measure_typical_cost(self, points: Array, lab: Lab) -> None:
        sample = points[:: max(1, len(points) // 16)][:16].copy()
        others = _other_columns(lab)
        sample[:, others] = self.points[0, others]
        lab.credit_repeats(len(sample))
        with np.errstate(all="ignore"):
            self.typical_cost = float(np.median(terrain(lab, np.arange(1)).costs(sample[None])[1]))

    def basins(
        self, order: Array, rooms: Array, points: Array, lab: Lab
    ) -> Iterator[tuple[Anchor, Array]]:
        """An ellipsoid for each scout in `order` that no earlier one holds, and those it holds.

        Across a scout's ellipsoid the cost rises by its entry in `rooms`. Columns that shape no
        prediction are spread as in `points`.
        """
        columns, indices = lab.target.scouted_columns, lab.target.index_columns
        means = np.tile(points.mean(axis=0), (len(order), 1))
        means[:, columns] = self.points[order][:, columns]
        means[:, indices] = np.rint(self.points[order][:, indices])
        root = np.diag(points.std(axis=0) + 1e-150)
        root[indices, indices] = 0.25
        while len(order):
            precision = self.curvatures[order[0]] * len(columns) / rooms[order[0]]
            values, vectors = np.linalg.eigh(precision)
            widths = 1 / np.sqrt(np.abs(values) + 1)
            root[np.ix_(columns, columns)] = self.spread[:, None] * vectors * widths
            anchor = Anchor(means[0], *triangular_factor(root))
            outside = np.square((means - anchor.mean) @ anchor.inverse.T).sum(1) >= len(columns)
            outside |= (means[:, indices] != anchor.mean[indices]).any(axis=1)
            yield anchor, order[~outside]
            order, means = order[outside], means[outside]

    def _active(self) -> Array:
        return np.flatnonzero(self.setbacks < 3)

    @np.errstate(all="ignore")
    def _descend(self, scouts: Array, lab: Lab) -> None:
        columns, ground = lab.target.scouted_columns, terrain(lab, scouts, self.iteration)
        here, sees_all = self.points[scouts][:, columns], ground.sees_all
        # No probe or trial is repeated, even where a scout stands still or follows another.
        shrink = 1 - 0.005 * self.iteration - 1e-6 * scouts[:, None]
        cost, whole_cost, gradient, curvature = self._survey(scouts, ground, shrink * _DIFFERENCE)
        scale = np.einsum("nii->n", curvature) / len(columns)
        usable = np.isfinite(curvature).all(axis=(1, 2)) & np.isfinite(whole_cost) & (scale > 0)
        self.costs[scouts[usable]] = whole_cost[usable]
        self.curvatures[scouts[usable]] = curvature[usable]

        # A coordinate that presses against its bound is held, or it would block the others.
        room = np.where(gradient > 0, here - self.lower, self.upper - here) / self.spread
        damping = np.insert(self.damping[scouts, None] * _DAMPING_TRIALS, 0, 1e-12, axis=1)
        diagonal = (damping[..., None] + 1e6 * (room < 1e-3)[:, None]) * scale[:, None, None]
        systems = curvature[:, None] + diagonal[..., None] * np.eye(len(columns))
        moves = np.zeros(diagonal.shape)
        moves[usable] = np.linalg.solve(systems[usable], -gradient[usable, None, :, None])[..., 0]
        # A sum of squares can fall to 0, whereas a density has no known floor.
        height = cost if lab.target.n_measurements else cost - self.costs.min() + 10
        moving = usable & (-(moves[:, 0] * gradient).sum(axis=1) > 1e-6 * height + 1e-3)
        # The start of a record may be fitted already, or not depend on the parameters at all.
        self.setbacks[scouts[~moving & (sees_all | ~np.isfinite(whole_cost))]] = np.inf
        if not moving.any():
            return

        limits = (_REACHES * (shrink * (end - here))[:, None] for end in (self.lower, self.upper))
        trials = np.repeat(self.points[scouts, None], len(_DAMPING_TRIALS), axis=1)
        trials[..., columns] += np.clip(moves[:, 1:] * self.spread, *limits)
        scouts, trials, damping = scouts[moving], trials[moving], damping[moving, 1:]
        costs, whole_costs = ground.costs(trials, moving)
        best = np.arange(len(scouts)), costs.argmin(axis=1)
        gain = cost[moving] - costs[best]
        self.points[scouts[gain > 0]] = trials[best][gain > 0]
        self.costs[scouts[gain > 0]] = whole_costs[best][gain > 0]
        damping = np.where(gain > 0, damping[best], 30 * damping[:, -1])
        self.damping[scouts] = np.clip(damping, 1e-12, 1e6)
        getting_on = (gain > 0.01 * height[moving]) | ~sees_all[moving]
        self.setbacks[scouts] = np.where(getting_on, 0, self.setbacks[scouts] + 1)

    def _survey(self, scouts: Array, ground: Squares | Density, length: Array) -> Survey:
        columns, points = ground.lab.target.scouted_columns, self.points[scouts]
        step = np.where(points[:, columns] + 2 * length * self.spread < self.upper, length, -length)
        shifts = np.zeros((len(scouts), len(columns), points.shape[1]))
        shifts[:, np.arange(len(columns)), columns] = step * self.spread
        ground.lab.credit_repeats(len(scouts))
        found = ground.survey(points, shifts)
        squares = step[:, None] * step[..., None]
        return found._replace(gradient=found.gradient / step, curvature=found.curvature / squares)


def _best_first(prior: Particles, lab: Lab) -> Particles:
    """The draws that could be simulated, by the sum of their ranks on each term."""
    target, prior = lab.target, prior[np.isfinite(prior.log_weight)]
    ranks = [-prior.log_weight] * target.is_weighted + list(prior.scores[:, target.leading].T)
    return prior[np.argsort(np.argsort(np.argsort(ranks), axis=1).sum(axis=0), kind="stable")]


def _other_columns(lab: Lab) -> Array:
    target = lab.target
    own = [*target.scouted_columns, *target.index_columns]
    return np.setdiff1d(np.arange(target.space.dimension), own)
