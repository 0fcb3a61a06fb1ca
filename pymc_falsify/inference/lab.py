"""Where simulations are spent: the budget, the tally of failures, and the solver's accuracy."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Level, Particles
from pymc_falsify.graph.target import Target

#: The share of a batch that may be left unsolved before it could change the answer.
UNSOLVED_SHARE = 0.01
FINEST_ACCURACY = 1e-7
_CHECKED_PARTICLES = 24


class Unfinished(Exception):
    """The run cannot reach an answer. The driver turns this into `NotConverged`."""


@dataclass
class Tally:
    n_simulations: int = 0
    n_diverged: int = 0
    n_unfinished: int = 0
    accuracy: float = 1.0


@dataclass
class Lab:
    target: Target
    tally: Tally
    rng: np.random.Generator
    budget: float
    unsolved_is_falsified: bool = False
    #: A checkpoint's journal, through which every batch passes.
    recorded: Callable[[Sequence[Any], Callable[[], Sequence[Array]]], Sequence[Array]] = (
        lambda inputs, compute: compute()
    )
    #: Points from an older checkpoint, from which the optimiser starts too.
    starts: Array | None = None
    #: Called when the run stops for want of simulations that a later call should try again.
    on_unsolved: Callable[[], None] = lambda: None

    def run(self, points: Array, log_prior: Array, wanted: Array | None = None) -> Particles:
        """Evaluate `points`, simulating only those that are `wanted` and that the prior allows."""
        chosen = np.isfinite(log_prior) if wanted is None else np.isfinite(log_prior) & wanted
        n = len(points)
        if chosen.any():
            simulated = self._simulate(points[chosen], log_prior[chosen], self.tally.accuracy)
            if len(simulated) == n:
                return simulated
        particles = Particles(
            points,
            log_prior,
            np.full((n, len(self.target.goals)), np.inf),
            np.full(n, -np.inf),
            np.zeros(n, dtype=bool),
        )
        if chosen.any():
            particles[chosen] = simulated
        return particles

    def run_prior(self, n: int) -> Particles:
        points = self.target.space.draw(n, self.rng)
        return self.run(points, self.target.space.log_prior(points))

    def misfits(self, points: Array) -> Array:
        """Standardised residuals, a row per point: NaN outside the prior, or if a run fails."""
        allowed = np.isfinite(self.target.space.log_prior(points))
        misfits = np.full((len(points), self.target.n_measurements), np.nan)
        if n := int(allowed.sum()):
            self.require(n)
            inputs = points[allowed], self.tally.accuracy
            (misfits[allowed],) = self.recorded(inputs, lambda: [self.target.misfits(*inputs)])
            self.tally.n_simulations += n
        return misfits

    def credit_repeats(self, n: int) -> None:
        """So many of the next points were run before, which a costly simulator remembers."""
        if self.target.costly:
            self.tally.n_simulations -= n

    def require(self, n_simulations: float) -> None:
        if self.tally.n_simulations + n_simulations > self.budget:
            raise Unfinished(
                f"The budget of {self.budget:,.0f} simulations is too small: "
                f"{self.tally.n_simulations:,} are spent and the run is not finished. Raise "
                "max_simulations; with checkpoint=, the run goes on from where it stopped."
            )

    def refuse_unsolved(self, n_unfinished: int, among: float) -> None:
        """Stop if the unsolved models are enough to matter `among` so many solved ones."""
        if n_unfinished > UNSOLVED_SHARE * among and not self.unsolved_is_falsified:
            self.on_unsolved()
            raise Unfinished(
                f"{n_unfinished:,} simulations could not be finished. They say nothing about "
                f"their models, and could change the answer. {self.target.explain_unfinished()} "
                'To count such models as falsified, pass unsolved="falsify".'
            )

    def tighten(self, particles: Particles, level: Level, tolerance: float) -> bool:
        """Solve more accurately from now on, if solver error moves `particles`. Says if it did.

        `particles` are a sample of `level`, and `tolerance` is roughly in units of log evidence:
        half of a level's mass lies between its median score and its cut.
        """
        if not self.target.is_approximate:
            return False
        inside = particles[level.contains(particles)]
        if not len(inside):
            return False
        checked = inside[:: max(1, len(inside) // _CHECKED_PARTICLES)][:_CHECKED_PARTICLES]
        seed, accuracy = int(self.rng.integers(2**63)), self.tally.accuracy
        if self.target.is_stochastic:
            checked = self._simulate(checked.points, checked.log_prior, accuracy, seed)
        finer = self._simulate(checked.points, checked.log_prior, accuracy / 100, seed, check=True)
        active = np.isfinite(level.cuts)
        cuts = level.cuts[active]
        # Far above its goal, a score need only be good enough to tell that it is.
        margin = np.maximum(cuts - np.median(inside.scores[:, active], axis=0), 1e-300)
        margin = np.maximum(margin, 0.1 * (cuts - self.target.goals[active]))
        with np.errstate(invalid="ignore"):
            shift = (np.abs(finer.scores - checked.scores)[:, active] / margin).sum(axis=1)
            shift += level.beta * np.abs(finer.log_weight - checked.log_weight)
        shift = np.nan_to_num(shift[~finer.unfinished], nan=np.inf, posinf=np.inf)
        if len(shift) and np.quantile(shift, 0.7, method="lower") <= tolerance:
            return False
        if accuracy <= FINEST_ACCURACY * 1.01 or not len(shift):
            raise Unfinished(
                "Solver error still moves the fit at the tightest tolerances that can be solved. "
                "The response may be chaotic, or the errors too small for double precision. "
                "Shorten the record, or falsify on features of the response."
            )
        self.tally.accuracy /= 10
        return True

    def _simulate(
        self,
        points: Array,
        log_prior: Array,
        accuracy: float,
        seed: int | None = None,
        check: bool = False,
    ) -> Particles:
        self.require(len(points))
        seed = int(self.rng.integers(2**63)) if seed is None else seed
        inputs = points, log_prior, accuracy, seed
        outcome = self.recorded(inputs, lambda: astuple(self.target(*inputs))[2:])
        particles = Particles(points, log_prior, *outcome)
        self.tally.n_simulations += len(points)
        if not check:
            n_unfinished = int(particles.unfinished.sum())
            self.tally.n_unfinished += n_unfinished
            self.tally.n_diverged += int(np.isinf(particles.log_weight).sum()) - n_unfinished
            self.refuse_unsolved(n_unfinished, max(len(points), 100))
        return particles
