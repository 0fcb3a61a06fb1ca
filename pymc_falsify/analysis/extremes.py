"""The least and greatest value of each quantity over a whole surviving set.

Extremes lie in the set's corners, which draws all but never reach in many dimensions. Sequential
quadratic programming climbs to them from the best draws of regions far apart, so that a set with
separate parts is searched in each. Where the set is not smooth, or the climb fails, a population
of survivors is also squeezed towards the extreme, as in nested sampling, with no derivatives.
Only points that the model's own terms keep are ever recorded.
"""

import numpy as np

from pymc_falsify.analysis.surviving_set import SurvivingSet
from pymc_falsify.graph.contracts import Array

#: Cells that the draws are split into. The best draw of each is a possible start.
N_CELLS = 128
#: Climbs in all, and the fewest and most for one extreme.
N_CLIMBS, CLIMBS_EACH = 400, (3, 12)
MAX_ITERATIONS = 100
#: The finite-difference step, in local standard deviations. It is well above a solver's noise.
STEP = 1e-4
#: How far inside the constraints a climb aims, so that rounding leaves its end a survivor.
MARGIN = 1e-6
#: A gain below this share of a quantity's range counts as none.
TOLERANCE = 1e-3
#: Where the prior has no bound, the search stops this many spreads beyond the draws. A quantity
#: that grows from the first limit to the second is taken to be unbounded.
REACHES = (10.0, 300.0)
#: A population's size for each dimension, its least size, and the share of moves to accept.
POPULATION_PER_DIMENSION, LEAST_POPULATION, ACCEPTANCE = 8, 64, 0.3
#: With fewer moves at each level, a population collapses on a long edge before it finds the corner.
MOVES_PER_DIMENSION = 3
#: Scores that are held at once.
MAX_SCORES = 2**22


def extreme_values(region: SurvivingSet, draws: Array) -> tuple[Array, Array]:
    """Two rows, the minima and the maxima, and the points that reach them, in that order.

    The `draws` must survive. An unbounded extreme is ±inf.
    """
    search = _Search(region, draws)
    goals = np.arange(len(search.best))
    search.confine(REACHES[0])
    failed = [goal for goal in goals.tolist() if not search.climb_from_draws(goal)]
    if len(rough := np.array(failed, int) if region.is_smooth else goals):
        search.squeeze(rough)
    # One extreme's search may have found a better start for another.
    for goal in goals[search.best > search.climbed + TOLERANCE * search.ranges]:
        search.climb(goal, search.points[goal])
    growing = goals[search.confined(goals)]
    before, tolerance = search.best.copy(), TOLERANCE * search.ranges
    search.confine(REACHES[1])
    stalled = np.array([not search.climb(goal, search.points[goal])[1] for goal in growing], bool)
    growing = growing[
        (search.best > before + tolerance)[growing] & (search.confined(growing) | stalled)
    ]
    search.best[growing] = np.inf
    return search.best.reshape(2, -1) * [[-1], [1]], search.points


class _Search:
    """A *goal* is a quantity to maximise: first each one's negative, and then each as it is."""

    def __init__(self, region: SurvivingSet, draws: Array) -> None:
        self.region, self.draws, self.rng = region, draws, np.random.default_rng(0)
        self.free = np.flatnonzero(~region.space.is_integer)
        self.at_draws = self._scores(draws)
        self.best, self.points = self.at_draws.max(axis=0), draws[self.at_draws.argmax(axis=0)]
        #: The best that each goal's own climbs have reached.
        self.climbed = np.full(len(self.best), -np.inf)
        spread = draws.std(axis=0)
        self.spread = np.where(spread > 0, spread, STEP * region.space.spread)
        self.whitened = np.linalg.solve(_root(draws, self.spread), draws.T).T
        self.cells = _cells(self.whitened)

    @property
    def ranges(self) -> Array:
        return self.best + np.roll(self.best, len(self.best) // 2)

    def confine(self, reach: float) -> None:
        lower, upper = self.region.space.bounds
        beyond = reach * np.maximum(self.spread, self.region.space.spread)
        self.lower = np.where(np.isfinite(lower), lower, self.draws.min(axis=0) - beyond)
        self.upper = np.where(np.isfinite(upper), upper, self.draws.max(axis=0) + beyond)

    def confined(self, goals: Array) -> Array:
        """Whether each goal's best point lies at a limit of the search that is not the prior's."""
        lower, upper = self.region.space.bounds
        place = (self.points[goals] - self.lower) / (self.upper - self.lower)
        return ((place < 0.01) & np.isinf(lower) | (place > 0.99) & np.isinf(upper)).any(axis=1)

    def record(self, points: Array) -> Array:
        """Each point's score for every goal, which is -inf unless it survives."""
        scores = np.full((len(points), len(self.best)), -np.inf)
        alive = ((points >= self.lower) & (points <= self.upper)).all(axis=1)
        alive[alive] = self.region.survives(points[alive])
        if alive.any():
            scores[alive] = self._scores(points[alive])
            better = scores.max(axis=0) > self.best
            self.points[better] = points[scores.argmax(axis=0)[better]]
            self.best = np.maximum(self.best, scores.max(axis=0))
        return scores

    def _scores(self, survivors: Array) -> Array:
        values = self.region.values(survivors)
        if np.isnan(values).any():
            point = survivors[np.isnan(values).any(axis=1)][:1]
            named = {name: v[0].tolist() for name, v in self.region.space.named(point).items()}
            raise ValueError(
                f"A quantity is NaN for the survivor {named}, so its bounds are not known."
            )
        return np.hstack([-values, values])

    def climb_from_draws(self, goal: int) -> bool:
        """Start where the nearest better draw is furthest (Preuss's nearest-better clustering).

        Says whether every climb that could matter converged.
        """
        ranked = np.argsort(-self.at_draws[:, goal])
        leaders = ranked[np.sort(np.unique(self.cells[ranked], return_index=True)[1])]
        distances = np.square(self.whitened[leaders, None] - self.whitened[leaders]).sum(axis=2)
        distances[np.triu_indices(len(leaders))] = np.inf
        count = np.clip(0 if self.region.costly else N_CLIMBS // len(self.best), *CLIMBS_EACH)
        starts = self.draws[leaders[np.argsort(-distances.min(axis=1))[:count]]]
        ends = [self.climb(goal, start) for start in starts]
        reached = max((score for score, converged in ends if converged), default=-np.inf)
        enough = reached >= self.best[goal] - TOLERANCE * self.ranges[goal]
        return enough and 2 * sum(converged for _, converged in ends) > len(ends)

    def climb(self, goal: int, start: Array) -> tuple[float, bool]:
        """The score that it reaches, and whether that is a local maximum."""
        if not len(self.free) or np.isinf(self.best[goal]):
            return self.best[goal], bool(len(self.free))
        distance = np.square((self.draws - start) / self.spread).sum(axis=1)
        near = self.draws[np.argsort(distance)[: max(20 * len(self.free), len(distance) // 20)]]
        root = _root(near[:, self.free], self.spread[self.free])
        end, converged = _Climb(self, goal, start.copy(), root).run()
        score = self.record(end[None])[0, goal]
        if score == -np.inf:
            for short in np.geomspace(MARGIN, 1, 13):
                if (score := self.record((end + short * (start - end))[None])[0, goal]) > -np.inf:
                    break
            converged &= bool(short < TOLERANCE)
        self.climbed[goal] = max(self.climbed[goal], score)
        return score, converged

    def squeeze(self, goals: Array) -> None:
        """Drop each population's worse half, refill it by differential evolution, and repeat."""
        rng, dimension = self.rng, self.draws.shape[1]
        size = max(POPULATION_PER_DIMENSION * dimension, LEAST_POPULATION)
        chosen = rng.choice(len(self.draws), size, replace=len(self.draws) < size)
        points = np.tile(self.draws[chosen], (len(goals), 1, 1))
        scores, scale = self.at_draws[chosen][:, goals].T, np.ones(len(goals)) / dimension**0.5
        # Each level halves the volume, and so the distance to a corner halves in `dimension`.
        for _ in range(int(2 * dimension * -np.log2(TOLERANCE)) + 20):
            rows = np.arange(len(goals))[:, None]
            better = np.tile(np.argsort(-scores)[:, : size // 2], 2)
            points, scores = points[rows, better], scores[rows, better]
            floor = scores.min(axis=1, keepdims=True)
            for _ in range(MOVES_PER_DIMENSION * dimension):
                one, other = (points[:, rng.permutation(size)] for _ in "12")
                steps = scale[:, None, None] * rng.normal(size=(1, size, 1)) * (one - other)
                proposed = points + steps
                found = self._own_scores(proposed, goals)
                moved = found >= floor
                points[moved], scores[moved] = proposed[moved], found[moved]
                scale *= np.exp(moved.mean(axis=1) - ACCEPTANCE)
            spread = np.ptp(scores, axis=1) * dimension
            if not (going := spread > TOLERANCE * self.ranges[goals]).any():
                return
            goals, points, scores, scale = (a[going] for a in (goals, points, scores, scale))

    def _own_scores(self, populations: Array, goals: Array) -> Array:
        """Each population's scores for its own goal."""
        size, dimension = populations.shape[1:]
        points, own = populations.reshape(-1, dimension), goals.repeat(size)
        step = max(MAX_SCORES // len(self.best), 1)
        found = [
            np.take_along_axis(self.record(points[at : at + step]), own[at : at + step, None], 1)
            for at in range(0, len(points), step)
        ]
        return np.concatenate(found).reshape(-1, size)


class _Climb:
    """One run of SLSQP, in coordinates in which the draws near its start are round."""

    def __init__(self, search: _Search, goal: int, start: Array, root: Array) -> None:
        self.region, self.free, self.start, self.root = search.region, search.free, start, root
        self.lower, self.upper = search.lower[self.free], search.upper[self.free]
        self.deviation = np.linalg.norm(root, axis=1)
        sign, self.column = divmod(goal, len(search.best) // 2)
        # SLSQP minimises, and does best with slopes of order 1.
        self.factor = (1 - 2 * sign) / (search.at_draws[:, goal].std() or 1.0)
        self._last: tuple[bytes, Array] = b"", np.zeros(0)
        self._last_slopes = self._last

    def run(self) -> tuple[Array, bool]:
        from scipy.optimize import minimize

        with np.errstate(all="ignore"):
            found = minimize(
                lambda u: self._outputs(u)[0],
                np.zeros(len(self.free)),
                jac=lambda u: self._slopes(u)[0].copy(),
                method="SLSQP",
                constraints={
                    "type": "ineq",
                    "fun": lambda u: self._outputs(u)[1:],
                    "jac": lambda u: self._slopes(u)[1:],
                },
                options={"maxiter": MAX_ITERATIONS, "ftol": MARGIN},
            )
        if not np.isfinite(found.x).all():
            return self.start, False
        return self._point(found.x), bool(found.success)

    def _point(self, u: Array) -> Array:
        point = self.start.copy()
        point[self.free] = np.clip(point[self.free] + self.root @ u, self.lower, self.upper)
        return point

    def _simulated(self, points: Array) -> Array:
        """The objective, and then the margins. A point that diverges is far outside."""
        values, margins = self.region.constrained(points)
        outputs = np.column_stack([self.factor * values[:, self.column], margins - MARGIN])
        broken = ~np.isfinite(outputs).all(axis=1)
        outputs[broken], outputs[broken, 0] = -1 / MARGIN, 1 / MARGIN
        return outputs

    def _outputs(self, u: Array) -> Array:
        if self._last[0] != u.tobytes():
            free = self.start[self.free] + self.root @ u
            room = np.array([free - self.lower, self.upper - free]) / self.deviation
            self._last = u.tobytes(), np.append(self._simulated(self._point(u)[None]), room)
        return self._last[1]

    def _slopes(self, u: Array) -> Array:
        if self._last_slopes[0] != u.tobytes():
            point, size = self._point(u), len(u)
            steps = STEP * self.deviation
            steps = np.where(point[self.free] + steps > self.upper, -steps, steps)
            stepped = np.tile(point, (size, 1))
            stepped[np.arange(size), self.free] += steps
            change = self._simulated(stepped) - self._outputs(u)[: -2 * size]
            room = self.root / self.deviation[:, None]
            self._last_slopes = u.tobytes(), np.vstack([change.T / steps @ self.root, room, -room])
        return self._last_slopes[1]


def _root(points: Array, spread: Array) -> Array:
    """A root of the points' covariance, which keeps some width in every direction."""
    centred = (points - points.mean(axis=0)) / spread
    ridge = 1e-12 if len(points) > 2 * len(spread) else 1.0
    covariance = centred.T @ centred / len(points) + ridge * np.eye(len(spread))
    return spread[:, None] * np.linalg.cholesky(covariance)


def _cells(points: Array) -> Array:
    """Each point's nearest centre, where each centre is the point furthest from those before."""
    cells, nearest = np.zeros(len(points), int), np.full(len(points), np.inf)
    for index in range(N_CELLS):
        distance = np.square(points - points[nearest.argmax()]).sum(axis=1)
        cells[distance < nearest] = index
        nearest = np.minimum(nearest, distance)
    return cells
