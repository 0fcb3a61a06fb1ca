"""One population's way from the prior to the final level, a batch of simulations at a time.

The cuts on the guides come down first, then those on the rules' own discrepancies, and then the
weights are tempered in. Each level is chosen from all the states that the particles visited at
the last one, not only from where they ended (Dau and Chopin, "Waste-free sequential Monte Carlo",
2022).
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Level, Particles
from pymc_falsify.inference.lab import Lab
from pymc_falsify.inference.mixture import Anchor
from pymc_falsify.inference.moves import Mover, Proposer
from pymc_falsify.inference.schedule import Stage, has_stalled, lower_cuts, raise_beta
from pymc_falsify.inference.scouts import Scouts
from pymc_falsify.weights import effective_size, first_appearances, log_sum, resample

PRIOR_BATCHES = 2
PARTICLES_PER_SCOUT = 30
#: Batches to spend on finding anything finite in the prior, or anything below a plateau.
PATIENCE = 60
_MAX_VISITS = 8
#: How far solver error may move the log evidence, on the way and at the end.
_PASSING_SHIFT, _FINAL_SHIFT = 0.1, 0.005


@dataclass
class Search:
    """Particle i belongs to island `i % islands`. Islands share levels but no ancestors."""

    size: int
    level: Level
    log_evidences: Array  # of the level, by each island
    #: A level ends once particles keep no more than this correlation with their ancestors.
    memory_goal: float
    max_sweeps: int
    outcome: Literal["reached", "stalled", "barren"] | None = None
    stages: list[Stage] = field(default_factory=list)
    visits: list[Particles] = field(default_factory=list)
    #: A sample of each level passed, from which looser thresholds are revisited.
    trail: list[Particles] = field(default_factory=list)
    scouts: Scouts | None = None
    optima: Particles | None = None  # the scouts' best
    #: Below this log prior density, a model is far out in the prior's tails.
    prior_floor: float = -np.inf
    population: Particles | None = None
    proposers: list[Proposer] = field(default_factory=list)
    mover: Mover = field(default_factory=Mover)
    memory: Array = field(default_factory=lambda: np.zeros(1))
    sweeps: int = 0
    stride: int = 1
    few_ancestors: bool = False
    guides_failed: bool = False
    #: The most sweeps that any level needed.
    hardest: int = 0
    #: Without residuals scouts are dear, and only a repeated search sends them.
    is_repeat: bool = False

    @property
    def islands(self) -> int:
        return len(self.log_evidences)

    @property
    def log_evidence(self) -> float:
        return float(log_sum(self.log_evidences) - np.log(self.islands))

    @property
    def was_rugged(self) -> bool:
        return self.hardest >= self.max_sweeps

    @property
    def is_in_tail(self) -> bool:
        assert self.population is not None
        return bool(np.median(self.population.log_prior) < self.prior_floor)

    def step(self, lab: Lab) -> None:
        if self.population is None and self.scouts is not None and not self.scouts.is_done:
            self.scouts.step(lab)
            if self.scouts.is_done:
                self.optima = self.scouts.optima(lab)
                self._advance(lab)
            return
        if self.population is None:
            self.visits.append(lab.run_prior(self.size))
            alive = sum(self.level.contains(batch).sum() for batch in self.visits)
            enough = len(self.visits) >= PRIOR_BATCHES and alive >= self.size / 2
            if alive and (enough or len(self.visits) >= PATIENCE):
                self._leave_prior(lab)
            elif len(self.visits) >= PATIENCE:
                self.outcome = "barren"
            return
        forgotten = self.mover.sweep(self.population, self.level, self.proposers, lab)
        self.memory, self.sweeps = self.memory * (1 - forgotten), self.sweeps + 1
        if self.sweeps % self.stride == 0:
            self.visits.append(self.population.copy())
        if len(self.visits) > _MAX_VISITS:
            self.visits, self.stride = self.visits[::-2][::-1], 2 * self.stride
        if self._has_mixed(lab):
            self._advance(lab)

    def anchors(self, points: Array, lab: Lab) -> list[Anchor]:
        return self.scouts.anchors(points, lab) if self.scouts else []

    def _has_mixed(self, lab: Lab) -> bool:
        goal, most = self.memory_goal, float(self.max_sweeps)
        # While tempering, the scouts' anchors lead the way and even mixing buys little. Under cuts
        # it is needed: survivors can trail off far from any optimum.
        if self.scouts and self.islands == 1 and 0 < self.level.beta < 1:
            sure = self.scouts.fit_within_errors(lab)
            goal = 0.6 if sure else goal
            if self.level.beta < 0.03:
                most /= 4 if sure else 2
        return bool(self.memory.mean() <= goal or self.sweeps >= most)

    def _leave_prior(self, lab: Lab) -> None:
        prior = Particles.join(self.visits)
        self.prior_floor = np.quantile(prior.log_prior[np.isfinite(prior.log_prior)], 0.001) - 5
        rare = effective_size(lab.target.final_level.log_factor(prior)) < 0.05 * len(prior)
        # Where many draws survive, a missed mode is small. Under weights it may still dominate.
        wanted = (rare or lab.target.is_weighted) and (lab.target.n_measurements or self.is_repeat)
        if wanted and len(lab.target.scouted_columns) and self.scouts is None:
            self.scouts = Scouts.start(prior, max(6, self.size // PARTICLES_PER_SCOUT), lab)
        else:
            self._advance(lab)

    def _advance(self, lab: Lab) -> None:
        """End the level, unless the solver was too coarse or a plateau needs more sweeps."""
        final = self._is_final(self.level, lab)
        if self.population is not None:
            if self._tightened(lab, _FINAL_SHIFT if final else _PASSING_SHIFT):
                return
            self.visits[-1] = self.population.copy()
            if final and not self.few_ancestors:
                self.outcome = "reached"
                return
        visited = Particles.join(self.visits)
        level = self.level if self.few_ancestors else self._next_level(visited, lab)
        if level is None and self.population is not None:
            if self.sweeps >= PATIENCE:
                self._stall(lab)
            return
        self.hardest = max(self.hardest, self.sweeps)
        self._enter(level or self.level, visited, lab)
        if self._has_stalled(lab):
            self._stall(lab)

    def _has_stalled(self, lab: Lab) -> bool:
        target, columns = lab.target, self._columns(lab)
        window, share, slowdown = 8 + 1.4 * target.space.dimension, 0.01, 0.8
        survivor_known = self.optima and target.final_level.contains(self.optima).any()
        if self.is_in_tail and not survivor_known:
            # In an unbounded prior's tail the fit creeps on for ever. At this pace, survivors
            # would hold under exp(-100) of the prior.
            window, share, slowdown = window / 2, 0.04, 1.1
        elif self.scouts and self.scouts.costs.min() > 0.8 * self.scouts.typical_cost:
            window, share = window / 2, 0.04  # the scouts found nothing much better either
        return bool(len(columns)) and has_stalled(
            self.stages, columns, target.goals, window, share, slowdown
        )

    def _tightened(self, lab: Lab, tolerance: float) -> bool:
        """Start the level again with better scores, if solver error matters. Says if it did."""
        assert self.population is not None
        if not lab.tighten(self.population, self.level, tolerance):
            return False
        self.population = lab.run(self.population.points, self.population.log_prior)
        if self.level.contains(self.population).mean() < 0.25:
            # The level was an artefact of solver error, so back up to where the particles are.
            scores = np.quantile(self.population.scores, 0.9, axis=0, method="lower")
            self.level = Level(np.maximum(self.level.cuts, scores), 0.0)
        self._restart_sweeps()
        return True

    def _restart_sweeps(self) -> None:
        self.visits, self.memory, self.sweeps, self.stride = [], np.ones(self.size), 0, 1

    def _is_final(self, level: Level, lab: Lab) -> bool:
        n_terms = len(lab.target.terms)
        met = (level.cuts[:n_terms] <= lab.target.goals[:n_terms]).all()
        return bool(met and (level.beta == 1 or not lab.target.is_weighted))

    def _columns(self, lab: Lab) -> Array:
        """The columns of scores that are being lowered."""
        goals, leading = lab.target.goals, lab.target.leading
        if not self.guides_failed and (self.level.cuts[leading] > goals[leading]).any():
            return leading
        own = np.arange(len(leading))
        return own if (self.level.cuts[own] > goals[own]).any() else own[:0]

    def _next_level(self, visited: Particles, lab: Lab) -> Level | None:
        inside = visited[self.level.contains(visited)]
        columns, goals = self._columns(lab), lab.target.goals
        if not len(columns):
            return Level(self.level.cuts, raise_beta(inside.log_weight, self.level.beta))
        own = np.arange(len(lab.target.terms))
        if (inside.scores[:, own] <= goals[own]).all(axis=1).mean() >= 0.15:
            columns = own  # the rules themselves are within reach, so skip the guides
        lowered = lower_cuts(inside.scores[:, columns], goals[columns])
        if lowered is None:
            return None
        cuts = self.level.cuts.copy()
        cuts[columns] = lowered
        if (cuts[own] <= goals[own]).all():
            cuts = np.minimum(cuts, goals)
        return Level(cuts, 0.0)

    def _enter(self, level: Level, visited: Particles, lab: Lab) -> None:
        """Reweight the visited states to `level`, resample them, and fit new proposals."""
        log_weights = Level(level.cuts, level.beta - self.level.beta).log_factor(visited)
        chosen, gains = _resample_islands(log_weights, self.islands, self.size, lab.rng)
        self.level, self.log_evidences = level, self.log_evidences + gains
        self.population = visited[chosen]
        self.trail.append(self.population[: self.size // 4].distinct())
        worst = self.population.scores[:, : len(lab.target.terms)].max(axis=0)
        spent = lab.tally.n_simulations
        self.stages.append(Stage(level.cuts, worst, level.beta, self.log_evidence, spent))

        points, dimension = self.population.points, lab.target.space.dimension
        ancestors = len(first_appearances(points)[0])
        diverse = self.islands == 1 and ancestors > self.size / 2
        if diverse and self._is_final(level, lab) and not self._tightened(lab, _FINAL_SHIFT):
            self.visits, self.outcome = [self.population], "reached"
            return
        anchors = self.anchors(points, lab)
        few = ancestors < min(10 + 3 * dimension, self.size / 5)
        # So few give no shape. Borrow the last level's, and fit again after a round of sweeps.
        self.few_ancestors = few and not self.few_ancestors
        if few:
            last = visited.points[np.isfinite(visited.log_weight)]
            pairs = last[lab.rng.integers(len(last), size=(2, self.size))]
            points = points + 0.5 * np.exp(gains.max() / dimension) * (pairs[0] - pairs[1])
        # With islands, each half is moved by proposals from the other, so that none is biased.
        halves = [points] if self.islands == 1 else [points[1::2], points[::2]]
        self.proposers = [Proposer.fit(half, anchors, lab.rng) for half in halves]
        self._restart_sweeps()

    def _stall(self, lab: Lab) -> None:
        assert self.population is not None
        n_terms = len(lab.target.terms)
        if self.guides_failed or (self._columns(lab) < n_terms).all():
            self.outcome = "stalled"
            return
        # Nothing here survives, but the closest model is closest by the rule's own measure.
        self.guides_failed, self.sweeps = True, 0
        worst = self.population.scores[:, :n_terms].max(axis=0)
        self.level = Level(lab.target.level_at(worst).cuts, 0.0)


def _resample_islands(
    log_weights: Array, islands: int, size: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Indices that keep each island to its own states, and each island's log mean weight."""
    by_island = log_weights.reshape(-1, islands)
    gains = log_sum(by_island) - np.log(len(by_island))
    chosen = np.empty(size, dtype=int)
    for island in range(islands):
        # An extinct island counts as zero evidence, and goes on with borrowed particles.
        source = island if np.isfinite(gains[island]) else int(gains.argmax())
        rows = resample(by_island[:, source], size // islands, rng)
        chosen[island::islands] = rows * islands + source
    return chosen, gains
