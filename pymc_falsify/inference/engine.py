"""The sampler as a state machine: each `step` spends one batch of simulations.

A search anneals a population to the final level, a census looks for modes that it lost, and the
importance stage measures what both found. The search is repeated with more particles while it
stalls, or while there are signs that it missed something. Where no mixture fits the target,
independent islands measure it instead.

All that changes is in `State`, which holds plain data and can be stored between any two steps.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Level, Particles
from pymc_falsify.graph.target import Target
from pymc_falsify.inference.census import Census
from pymc_falsify.inference.importance import Importance, Round
from pymc_falsify.inference.lab import Lab, Tally, Unfinished
from pymc_falsify.inference.mixture import Anchor
from pymc_falsify.inference.moves import Proposer
from pymc_falsify.inference.path import EvidencePath
from pymc_falsify.inference.schedule import Stage
from pymc_falsify.inference.search import Search
from pymc_falsify.weights import normalized

MAX_SEARCHES = 6
MIN_ISLANDS = 16


@dataclass
class Settings:
    draws: int
    chains: int
    particles: int
    thresholds: list[float]


@dataclass
class State:
    settings: Settings
    random_state: dict[str, Any]
    search: Search
    phase: Literal["search", "census", "importance", "islands", "path", "done"] = "search"
    falsified: bool = False
    tally: Tally = field(default_factory=Tally)
    #: The levels of each finished search.
    searches: list[list[Stage]] = field(default_factory=list)
    #: How far above the goals each stalled search stopped.
    shortfalls: list[float] = field(default_factory=list)
    closest: Particles | None = None
    trail: list[Particles] = field(default_factory=list)
    census: Census | None = None
    importance: Importance | None = None
    #: The log evidence and standard error before the latest search.
    earlier: list[float] | None = None
    #: What a failed importance stage showed the log evidence to be at least.
    log_floor: float = -np.inf
    path: EvidencePath | None = None


class Engine:
    def __init__(
        self, target: Target, state: State, budget: float, unsolved_is_falsified: bool
    ) -> None:
        self.target, self.state = target, state
        rng = np.random.default_rng()
        rng.bit_generator.state = state.random_state
        self.lab = Lab(target, state.tally, rng, budget, unsolved_is_falsified)

    @property
    def done(self) -> bool:
        return self.state.phase == "done"

    def step(self) -> None:
        """Raises `Unfinished` if the run cannot go on. The state is then no longer usable."""
        getattr(self, f"_step_{self.state.phase}")()
        self.state.random_state = dict(self.lab.rng.bit_generator.state)

    def measure_again(self, draws: int) -> None:
        """Forget a finished run's draws, and start on an independent set by the same means."""
        state = self.state
        state.settings = Settings(draws, 1, state.settings.particles, [])
        state.tally.n_simulations = 0
        if state.importance is None:
            self._start_islands(state.search.size, state.search.memory_goal)
            return
        last = state.importance.answer
        state.importance.rounds[-1] = Round(last.mixture, last.prior_share)
        state.importance.wanted = max(draws, state.settings.particles)
        state.importance.outcome, state.phase = None, "importance"
        state.earlier, state.searches = [np.nan, np.inf], []

    def _step_search(self) -> None:
        state, search = self.state, self.state.search
        search.step(self.lab)
        if search.population is not None and (search.sweeps == 0 or search.outcome):
            state.closest = self.target.closest([search.population, search.optima, state.closest])
        if search.outcome is None:
            return
        state.searches.append(search.stages)
        state.trail += search.trail
        if search.scouts is None:
            self._after_search([])
            return
        assert search.population is not None
        points, reached = search.population.points, search.outcome == "reached"
        mixture = Proposer.fit(points, [], self.lab.rng).mixture if reached else None
        state.census = Census(points, mixture, float(search.scouts.costs.min()))
        state.phase = "census"

    def _step_census(self) -> None:
        state, census, scouts = self.state, self.state.census, self.state.search.scouts
        assert census is not None and scouts is not None
        census.step(scouts, self.lab)
        if not census.is_done:
            return
        state.census, search, optima = None, state.search, scouts.optima(self.lab)
        state.closest = self.target.closest([optima, state.closest])
        # A better fit far out in the prior's tails changes no verdict, unless it survives.
        credible = optima.log_prior[0] >= search.prior_floor
        matters = credible or self.target.final_level.contains(optima).any()
        if census.was_overtaken(scouts) and matters:
            self._search_again("Each new search finds a better fit, so they cannot be reconciled.")
            state.search.scouts, state.search.optima = scouts, optima
        else:
            self._after_search(census.modes)

    def _after_search(self, modes: list[Anchor]) -> None:
        state, search = self.state, self.state.search
        if search.outcome == "reached":
            self._start_importance(Particles.join(search.visits), modes)
        elif state.importance is not None:
            self._start_path()  # the earlier search found more, and its answer stands
        elif search.outcome == "barren":
            self._give_up_barren()
        else:
            self._after_stall()

    def _start_importance(self, found: Particles, modes: list[Anchor]) -> None:
        state, settings = self.state, self.state.settings
        level = self.target.final_level
        found = found[level.contains(found)]
        seeds = found[self.lab.rng.permutation(len(found))[: 2 * state.search.size]]
        if state.importance is not None:
            seeds = Particles.join([seeds, state.importance.resampled(len(seeds), self.lab.rng)])
        information = level.log_factor(found).mean() - state.search.log_evidence
        state.importance = Importance(
            level,
            seeds,
            wanted=max(settings.draws * settings.chains, settings.particles),
            batch=2 * settings.particles,
            prior_fraction=float(np.exp(-max(information, 0))),
            anchors=state.search.anchors(seeds.points, self.lab),
            modes=modes,
        )
        state.phase = "importance"

    def _step_importance(self) -> None:
        state, importance = self.state, self.state.importance
        assert importance is not None
        importance.step(self.lab)
        if importance.outcome == "failed":
            state.importance, state.log_floor = None, importance.log_floor
            per_island = max(state.settings.particles // 4, 16)
            self._start_islands(per_island * self._n_islands(), memory_goal=0.3)
        elif importance.outcome == "done" and self._is_confirmed(importance.answer):
            self._start_path()
        elif importance.outcome == "done":
            state.earlier = [importance.answer.log_evidence, importance.answer.se]
            self._search_again(
                "Each new search changed the evidence, so they cannot be reconciled."
            )

    def _is_confirmed(self, answer: Round) -> bool:
        """Whether another search is unlikely to find mass that this answer lacks."""
        state, search = self.state, self.state.search
        if state.earlier is not None:
            log_evidence, se = state.earlier
            return not abs(answer.log_evidence - log_evidence) > 4 * np.hypot(se, answer.se) + 0.05
        if self.target.is_stochastic:
            return True
        # The annealing scatters, and in many dimensions its proposals overfit their particles.
        strain = len(search.stages) * self.target.space.dimension / search.size
        allowed = 1 + 8 * np.sqrt(strain) + strain * self.target.space.dimension
        surplus = answer.log_evidence - search.log_evidence
        if surplus < -allowed:
            return False  # the annealing saw mass that the mixture does not cover
        # Without scouts, a search that struggled or lost mass on the way may have lost a mode.
        struggled = surplus > allowed or search.was_rugged or bool(state.shortfalls)
        return search.scouts is not None or not struggled

    def _after_stall(self) -> None:
        """A class is falsified once the searches stall where the best model ever seen lies."""
        state, search = self.state, self.state.search
        assert search.population is not None and state.closest is not None
        state.shortfalls.append(float(self.target.shortfall(search.population).min()))
        best = float(self.target.shortfall(state.closest).min())
        if self.target.is_stochastic:
            self._require_more_than_bad_luck(best)
        # A better fit far out in the prior's tails is no sign of a missed basin.
        floor = self.target.shortfall(self._credible()).min(initial=np.inf)
        agreeing = sum(shortfall <= 1.15 * floor for shortfall in state.shortfalls)
        confirmed = agreeing >= 2 and len(state.shortfalls) >= (2 if search.scouts else 3)
        # On a rugged fit no two may agree. Then it is enough that the largest found nothing new.
        exhausted = len(state.shortfalls) == MAX_SEARCHES and min(
            state.shortfalls[:-2]
        ) <= 1.15 * min(state.shortfalls)
        if best <= 0 or not (confirmed or exhausted):
            self._search_again("The searches stall in different places, and cannot be reconciled.")
            return
        self.lab.refuse_unsolved(state.tally.n_unfinished, among=0)
        state.falsified = True
        self._start_path()

    def _require_more_than_bad_luck(self, shortfall: float) -> None:
        """A noisy simulator stalls a search too, when only its luckiest runs would survive."""
        assert self.state.closest is not None
        best = self.state.closest[np.zeros(100, dtype=int)]
        again = self.target.shortfall(self.lab.run(best.points, best.log_prior))
        if not shortfall > 3 * np.std(again[np.isfinite(again)]):
            raise Unfinished(
                "The simulator's own noise almost never passes the falsifier, so survivors may "
                "exist but are too rare to find. Leave measurement noise out of the simulator and "
                "state it in the falsifier's errors, or compare summary statistics (sum_stat)."
            )

    def _give_up_barren(self) -> None:
        tally = self.state.tally
        self.lab.refuse_unsolved(tally.n_unfinished, among=0)
        raise Unfinished(
            f"None of {tally.n_simulations:,} prior draws has a finite prediction and log "
            "density, so there is nothing to steer by. Check the model at one prior draw, narrow "
            "the priors, or write a bounded error law as a falsifier, which can be approached."
        )

    def _search_again(self, otherwise: str) -> None:
        state = self.state
        if len(state.searches) >= MAX_SEARCHES:
            raise Unfinished(f"{otherwise} Narrow the priors, or pass more particles.")
        # A first stall is confirmed at the same size if fresh scouts back it up.
        confirming = len(state.shortfalls) == len(state.searches) == 1 and state.search.scouts
        state.search = new_search(self.target, state.search.size * (1 if confirming else 2))
        state.search.is_repeat, state.phase = True, "search"

    def _n_islands(self) -> int:
        """The same number for each chain, and even, so that they split into two halves."""
        step = int(np.lcm(self.state.settings.chains, 2))
        return -(-MIN_ISLANDS // step) * step

    def _start_islands(self, size: int, memory_goal: float) -> None:
        settings, islands = self.state.settings, self._n_islands()
        size = -(-max(size, settings.draws * settings.chains) // islands) * islands
        search = new_search(self.target, size, islands)
        search.scouts = self.state.search.scouts
        search.memory_goal, search.max_sweeps = memory_goal, 50 * self.target.space.dimension
        self.state.search, self.state.phase = search, "islands"

    def _step_islands(self) -> None:
        search = self.state.search
        search.step(self.lab)
        if search.outcome is None:
            return
        self.state.searches.append(search.stages)
        wanted = 0.1 * max(1, self.target.space.dimension / 20)
        complete = search.outcome == "reached" and search.log_evidence >= self.state.log_floor
        if complete and island_se(search.log_evidences) <= wanted:
            self._start_path()
        elif search.memory_goal < 0.02:
            raise Unfinished(
                "Independent populations give evidences that cannot be reconciled. Narrow the "
                "priors, use fewer parameters, or pass more particles."
            )
        else:
            self._start_islands(2 * search.size, search.memory_goal / 3)

    def _start_path(self) -> None:
        state = self.state
        state.phase = "done"
        if not state.settings.thresholds:
            return
        doubtful_from = np.inf
        if state.importance is not None:
            found = state.importance.resampled(500, self.lab.rng)
        elif (found := self._credible()) and not state.search.is_in_tail:
            # The search stopped a little short of the best fit.
            best = found.scores[:, 0].min()
            doubtful_from = best - 0.1 * (best - self.target.goals[0])
        state.path = EvidencePath.start(
            self.target, state.settings.thresholds, found, doubtful_from
        )
        state.phase = "path"

    def _credible(self) -> Particles:
        """The closest models, without the scouts' optima far out in the prior's tails."""
        closest = self.state.closest
        assert closest is not None
        return closest[closest.log_prior >= self.state.search.prior_floor]

    def _step_path(self) -> None:
        state = self.state
        assert state.path is not None
        state.path.step(self.lab, state.trail, state.settings.particles, state.search.scouts)
        if state.path.is_complete:
            state.phase = "done"


def new_search(target: Target, size: int, islands: int = 1) -> Search:
    level = Level(np.full(len(target.goals), np.inf), 0.0)
    max_sweeps = 3 + target.space.dimension
    return Search(size, level, np.zeros(islands), memory_goal=0.45, max_sweeps=max_sweeps)


def new_state(target: Target, settings: Settings, rng: np.random.Generator) -> State:
    random_state = np.random.default_rng(rng.integers(2**63)).bit_generator.state
    return State(settings, dict(random_state), new_search(target, settings.particles))


def island_se(log_evidences: Array) -> float:
    """Of the log of their mean, widened as Student's t would be for so few."""
    n = len(log_evidences)
    return float(normalized(log_evidences).std(ddof=1) * np.sqrt(n) * (1 + 1.3 / (n - 1)))
