"""The one place where simulations are spent: the budget, failed runs and the solver's accuracy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.cost import Fit
from pymc_falsify.graph.particles import Particles
from pymc_falsify.graph.target import Target
from pymc_falsify.inference.tuning import TUNING

type Journal = Callable[[Sequence[Any], Callable[[], Sequence[Array]]], Sequence[Array]]

N_CLOSEST = 100


class Unfinished(Exception):
    """The run cannot reach an answer. The public functions turn this into `NotConverged`."""


@dataclass
class Evaluator:
    target: Target
    rng: np.random.Generator
    budget: float = np.inf
    unsolved_is_falsified: bool = False
    #: Returns the stored outputs for these inputs, or computes them.
    journal: Journal = lambda inputs, compute: compute()
    #: Called on stopping for failed runs, which a later call should try again.
    on_unsolved: Callable[[], None] = lambda: None
    #: Called after each batch.
    on_batch: Callable[[], None] = lambda: None
    #: The factor on the solvers' tolerances.
    accuracy: float = 1.0
    n_simulations: int = 0
    n_diverged: int = 0
    n_unfinished: int = 0
    #: The best fits so far, best first.
    closest: Particles = field(init=False)
    _counted: set[bytes] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.closest = self._unsimulated(np.zeros((0, self.target.space.dimension)), np.zeros(0))

    @property
    def survivors(self) -> Particles:
        """Those of the best fits that no falsifier rejects."""
        if not self.target.terms:
            return self.closest
        return self.closest[self.target.shortfall(self.closest) <= 0]

    def run(
        self, points: Array, log_prior: Array | None = None, wanted: Array | bool = True
    ) -> Particles:
        """Evaluate `points`, simulating only those that are `wanted` and that the prior allows."""
        log_prior = self.target.space.log_prior(points) if log_prior is None else log_prior
        particles, chosen = self._unsimulated(points, log_prior), np.isfinite(log_prior) & wanted
        if chosen.any():
            new = self.simulate(points[chosen], log_prior[chosen], self.accuracy, self.new_seed())
            n_unfinished = int(new.unfinished.sum())
            self.n_unfinished += n_unfinished
            self.n_diverged += int(np.isinf(new.log_weight).sum()) - n_unfinished
            self.refuse_unsolved(n_unfinished, max(len(new), 1 / TUNING.unsolved_share))
            self._keep_closest(new)
            particles[chosen] = new
        return particles

    def run_prior(self, n: int) -> Particles:
        return self.run(self.target.space.draw(n, self.rng))

    def simulate(self, points: Array, log_prior: Array, accuracy: float, seed: int) -> Particles:
        """One batch, which counts against the budget and towards nothing else."""

        def compute() -> list[Array]:
            found = self.target(points, log_prior, accuracy, seed)
            return [found.scores, found.log_weight, found.unfinished]

        return Particles(points, log_prior, *self._spend(points, (accuracy, seed), compute))

    def fits(self, points: Array, seed: int | None = None) -> Fit:
        """The optimiser's cost at an array of `(start, variant)` points. It is inf off the prior.

        A stochastic simulator gets the same noise in all variants of a start, for the same `seed`.
        """
        target, seed = self.target, self.new_seed() if seed is None else seed
        allowed = np.isfinite(target.space.log_prior(points.reshape(-1, points.shape[2])))
        allowed = allowed.reshape(points.shape[:2])

        def evaluate(batch: Array) -> Sequence[Array]:
            def compute() -> Sequence[Array]:
                # The slopes of a sum of squares are its features.
                fit = target.cost(batch, self.accuracy, target.stream(seed))
                return fit[:2] if target.cost.is_least_squares else fit

            # The first evaluation also tells the cost the lengths of its records.
            settings = (self.accuracy, seed, "cost") if target.cost.is_measured else None
            return self._spend(batch, settings, compute)

        # A point that the prior forbids is replaced, so that no other point changes its row.
        spare = points[allowed][0] if allowed.any() else self.closest.points[0]
        points = np.where(allowed[..., None], points, spare)
        if target.is_stochastic:
            variants = [evaluate(points[:, index]) for index in range(points.shape[1])]
            cost, *others = (np.stack(parts, axis=1) for parts in zip(*variants, strict=True))
        else:
            flat = evaluate(points.reshape(-1, points.shape[2]))
            cost, *others = (part.reshape(allowed.shape + part.shape[1:]) for part in flat)
        return Fit(np.where(allowed, cost, np.inf), others[0], others[-1])

    def new_seed(self) -> int:
        return int(self.rng.integers(2**63))

    def require(self, n_simulations: float) -> None:
        if self.n_simulations + n_simulations > self.budget:
            raise Unfinished(
                f"The budget of {self.budget:,.0f} simulations is too small: "
                f"{self.n_simulations:,} are spent, and the next step needs about "
                f"{n_simulations:,.0f} more. Raise max_simulations; with checkpoint=, the run goes "
                "on from where it stopped."
            )

    def refuse_unsolved(self, n_unfinished: int, among: float) -> None:
        """Stop if the unsolved models are enough to matter `among` so many solved ones."""
        if n_unfinished > TUNING.unsolved_share * among and not self.unsolved_is_falsified:
            self.on_unsolved()
            raise Unfinished(
                f"{n_unfinished:,} simulations could not be finished. They say nothing about "
                f"their models, and could change the answer. {self.target.explain_unfinished()} "
                'To count such models as falsified, pass unsolved="falsify".'
            )

    def tighten(self) -> None:
        """Solve ten times more accurately from now on."""
        if self.accuracy < 2 * TUNING.finest_accuracy:
            raise Unfinished(
                "Solver error still moves the fit at the tightest tolerances that can be solved. "
                "The response is chaotic, or the errors are too small for double precision. "
                "Shorten the record, or falsify on features of the response."
            )
        self.accuracy /= 10
        stale, self.closest = self.closest, self.closest[:0]
        self.run(stale.points, stale.log_prior)

    def _spend(
        self,
        points: Array,
        settings: tuple[Any, ...] | None,
        compute: Callable[[], Sequence[Array]],
    ) -> Sequence[Array]:
        n, keys = len(points), set()
        if self.target.costly and not self.target.is_stochastic:
            # A costly simulator never repeats a run, and does not see a free σ.
            inputs = [node.inputs[1] for node in self.target.costly]
            keys = {row.tobytes() for row in points[:, self.target.space.columns_of(inputs)]}
            n = len(keys - self._counted)
        self.require(n)
        outputs = compute() if settings is None else self.journal([points, *settings], compute)
        self._counted |= keys
        self.n_simulations += n
        self.on_batch()
        return outputs

    def _keep_closest(self, new: Particles) -> None:
        shortfall = self.target.shortfall
        full = len(self.closest) == N_CLOSEST
        better = shortfall(new) < (shortfall(self.closest)[-1] if full else np.inf)
        if better.any():
            pooled = Particles.join([self.closest, new[better]])
            self.closest = pooled[np.argsort(shortfall(pooled))[:N_CLOSEST]].distinct()

    def _unsimulated(self, points: Array, log_prior: Array) -> Particles:
        n = len(points)
        scores = np.full((n, len(self.target.goals)), np.inf)
        return Particles(points, log_prior, scores, np.full(n, -np.inf), np.zeros(n, dtype=bool))
