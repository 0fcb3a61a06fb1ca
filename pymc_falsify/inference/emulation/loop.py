"""Fit emulators, sample them, make the runs that matter most, and stop once fresh runs agree."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import applys_between

from pymc_falsify import results
from pymc_falsify.graph.contracts import Array, ForwardOp
from pymc_falsify.graph.stand_ins import standing_in
from pymc_falsify.graph.target import Target
from pymc_falsify.inference import driver
from pymc_falsify.inference.emulation.learner import Learner
from pymc_falsify.inference.emulation.preview import Preview, preview, usual_particles
from pymc_falsify.inference.emulation.share import with_path_share
from pymc_falsify.inference.emulation.survey import UNKNOWN, Emulated, Errors, Survey
from pymc_falsify.inference.emulation.tuning import EMULATION
from pymc_falsify.inference.evaluator import Evaluator, Unfinished
from pymc_falsify.inference.options import DEFAULT_BUDGET, Settings
from pymc_falsify.inference.pipeline import History, Outcome, infer
from pymc_falsify.simulators.emulator import stored
from pymc_falsify.simulators.emulator.ops import EmulatorOp


@dataclass(frozen=True)
class Round:
    """The state after a fit."""

    n_runs: int
    errors: Errors
    #: The emulators' mean error among the survivors, as a share of the outputs' first spread.
    size: float


class Loop:
    """One emulated run. `evaluator` gives its target, seed, budget of real runs and `unsolved`."""

    def __init__(self, evaluator: Evaluator, settings: Settings) -> None:
        self._real, self._settings, self._rng = evaluator, settings, evaluator.rng
        ops = _costly_ops(evaluator.target)
        emulators = {op: EmulatorOp(op.layout, op.external.shape) for op in ops}  # type: ignore[attr-defined]
        self._emulated = Emulated(evaluator.target.space.model, emulators)
        self._learners: dict[ForwardOp, Learner] = {}
        self._particles = usual_particles(evaluator.target)
        self._latest, self._history = evaluator, History("emulating")
        self._started = time.perf_counter()
        self.rounds: list[Round] = []
        #: The fresh runs in a row that bore the emulators out, once those were nearly good enough.
        self._n_passed = 0
        #: Called after each batch and each fit.
        self.on_change: Callable[[], None] = lambda: None

    @property
    def n_runs(self) -> int:
        """The real runs made so far."""
        return sum(learner.n_made for learner in self._learners.values())

    def remaining(self) -> tuple[float, float]:
        """Roughly, the runs and seconds still needed. Both are infinite if there is no telling."""
        if not self.rounds or not self.n_runs:
            return np.inf, np.inf
        last = self.rounds[-1]
        growth = max(last.errors.ratio, 1) ** (1 / EMULATION.convergence_power)
        runs = max(last.n_runs * (growth - 1), EMULATION.tests - self._n_passed, 0)
        runs = min(runs, self._real.budget - self.n_runs) if np.isfinite(runs) else runs
        return runs, runs * (time.perf_counter() - self._started) / self.n_runs

    def run(self, finish: Callable[[Evaluator, History, Outcome], xr.DataTree]) -> xr.DataTree:
        """The result that `finish` makes of the final sampling.

        Raises
        ------
        ModelFalsified, NotConverged
        """
        try:
            with standing_in(self._emulated.certain):
                with self._reporting():
                    outcome = self._converge()
                self._count_real_runs()
                driver.require_survivors(self._latest, self._history, outcome)
                return self._with_emulators(finish(self._latest, self._history, outcome))
        except (results.ModelFalsified, results.NotConverged) as end:
            self._with_emulators(end.result)
            raise

    def _converge(self) -> Outcome:
        self._start()
        while True:
            seen = preview(self._emulated, self._particles, self._rng)
            self._latest, rows = seen.evaluator, self._emulated.rows(seen.plain)
            self._note(seen.errors, rows)
            is_near = seen.is_falsified or seen.errors.ratio < EMULATION.testing_ratio
            self._n_passed *= is_near
            batches = self._choose(seen, rows, is_near)
            # Discrete parameters may leave no run to make.
            is_tested = self._n_passed >= EMULATION.tests or not _has_runs(batches)
            if is_tested and (seen.is_falsified or seen.errors.ratio <= 1):
                if (outcome := self._conclude(seen.is_falsified)) is not None:
                    return outcome
                self._particles = min(
                    2 * self._particles, max(self._particles, self._settings.particles)
                )
            self._require_progress(_has_runs(batches))
            passed = self._make(batches)
            counts = [len(batch) for batch in batches.values() if len(batch)]
            self._n_passed = self._n_passed + min(counts) if passed and is_near else 0
            self._fit(rows)

    def _start(self) -> None:
        draws = self._real.target.space.draw(EMULATION.prior_draws, self._rng)
        for op, rows in self._emulated.rows(draws).items():
            self._learners[op] = Learner(op, rows, self._real.unsolved_is_falsified)  # type: ignore[arg-type]
        while _has_runs(batches := {op: e.first_rows() for op, e in self._learners.items()}):
            self._make(batches)
        self._fit({})

    def _choose(
        self, seen: Preview, plain: dict[ForwardOp, Array], is_near: bool
    ) -> dict[ForwardOp, Array]:
        cautious = self._emulated.rows(seen.cautious)
        # Once the errors are small, most runs are plain survivors, which test without prejudice.
        n_tests = 0 if not is_near else 3 if seen.errors.ratio <= 1 else 1
        return {
            op: learner.next_rows(plain[op], cautious[op], n_tests, self._rng)
            for op, learner in self._learners.items()
        }

    def _make(self, batches: dict[ForwardOp, Array]) -> bool:
        """Make as many of the runs as the budget allows, and say whether all went as predicted."""
        if (room := self._real.budget - self.n_runs) < 1:
            raise Unfinished(
                f"The budget of {self._real.budget:,.0f} runs is spent. {self._state()} Raise "
                "max_simulations: the runs are kept, and the next call starts from them."
            )
        share, passed = min(1, room / sum(map(len, batches.values()))), True
        for op, rows in batches.items():
            count = int(min(np.ceil(share * len(rows) - 1e-9), self._real.budget - self.n_runs))
            batches[op] = rows[:count]
            if count:
                passed &= self._learners[op].run(rows[:count])
                self.on_change()
        return passed

    def _fit(self, plain: dict[ForwardOp, Array]) -> None:
        for op, learner in self._learners.items():
            learner.fit(plain.get(op))
            self._emulated.use(op, learner.surrogate)

    def _note(self, errors: Errors, plain: dict[ForwardOp, Array]) -> None:
        sizes = []
        for op, learner in self._learners.items():
            first = learner.runs.outputs[learner.runs.solved][: 3 * learner.n_inputs + 2]
            stated = learner.surrogate.standard_deviation(plain[op]).mean(axis=0)
            sizes.append(
                np.mean(stated / np.where(first.std(axis=0) > 0, first.std(axis=0), np.inf))
            )
        n_runs = sum(len(learner.runs) for learner in self._learners.values())
        self.rounds.append(Round(n_runs, errors, max(sizes)))
        self.on_change()

    def _conclude(self, is_falsified: bool) -> Outcome | None:
        """Sample in full. That may find a mode that the previews missed, and then gives None."""
        emulated = self._emulated
        self._latest = Evaluator(emulated.cautious if is_falsified else emulated.plain, self._rng)
        self._latest.budget, self._history = DEFAULT_BUDGET, History()
        self._latest.unsolved_is_falsified = self._real.unsolved_is_falsified
        outcome = infer(self._latest, self._settings, self._history)
        if is_falsified != (outcome.estimate is None):
            return None
        if outcome.estimate is None:
            return with_path_share(outcome, emulated.plain, self._settings, self._rng)
        survey = Survey.of_estimate(emulated, outcome.estimate, self._latest)
        # Only the preview has looked beyond the plain posterior.
        errors = replace(survey.errors, unexplored=self.rounds[-1].errors.unexplored)
        if errors.ratio > EMULATION.final_slack:
            return None
        self.rounds[-1] = replace(self.rounds[-1], errors=errors)
        se = EMULATION.understatement * errors.se
        outcome = replace(outcome, emulator_se=se, emulator_share=errors.distance)
        return with_path_share(outcome, emulated.cautious, self._settings, self._rng)

    def _require_progress(self, has_runs_left: bool) -> None:
        last, learners = self.rounds[-1], self._learners.values()
        without_crashes = replace(last.errors, may_crash=0.0)
        if last.errors.would_crash > EMULATION.hopeless_crash_share and (
            without_crashes.ratio < EMULATION.testing_ratio
        ):
            raise Unfinished(
                f"At least {last.errors.would_crash:.0%} of the survivors cannot be run."
            )
        patience = sum(
            EMULATION.patience + EMULATION.patience_per_input * e.n_inputs for e in learners
        )
        earlier = [each for each in self.rounds if each.n_runs <= last.n_runs / 2]
        is_stalled = False
        if earlier and self.n_runs >= patience:
            later = self.rounds[len(earlier) :]
            # Medians, since the error jumps whenever a run finds something new.
            before, now = (
                np.median([(each.errors.ratio, each.size) for each in part[-3:]], axis=0)
                for part in (earlier, later)
            )
            is_stalled = not (now < EMULATION.least_progress * before).any()
        if is_stalled or not has_runs_left:
            raise Unfinished(
                f"More runs no longer improve the emulator. {self._state()} The simulator may "
                "jump, oscillate over the priors or be noisy. Narrow the priors, have it return "
                "smoother features such as peaks or frequencies, or sample without emulate=True. "
                "The runs are kept."
            )

    def _state(self) -> str:
        errors = self.rounds[-1].errors if self.rounds else UNKNOWN
        if errors.ratio <= 1:
            return "The emulator seems good enough, but too few fresh runs have tested it."
        if np.isinf(errors.ratio):
            return "The emulator cannot yet say which models survive."
        return (
            f"The emulator's error is {errors.ratio:.2g} times what is allowed, and leaves the log "
            f"evidence open by {errors.se:.2g}."
        )

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Gives `NotConverged` the real runs, and the best fits of the latest sampling."""
        try:
            with driver.one_blas_thread():
                yield
        except Unfinished as problem:
            self._count_real_runs()
            message = str(problem)
            crashing = [e.op for e in self._learners.values() if e.runs.crashed.any()]
            if crashing:
                message += (
                    f" {self._latest.n_unfinished:,} runs could not be finished. "
                    f"{crashing[0].explain_unfinished()} To count such models as falsified, pass "
                    'unsolved="falsify".'
                )
            with driver.running(self._latest, History("emulating")):
                raise Unfinished(message) from None

    def _count_real_runs(self) -> None:
        evaluator, learners = self._latest, self._learners.values()
        evaluator.n_simulations = self.n_runs
        evaluator.n_unfinished = sum(learner.n_crashed for learner in learners)
        evaluator.n_diverged = sum(e.n_diverged for e in learners)

    def _with_emulators(self, result: xr.DataTree) -> xr.DataTree:
        fitted = {e.op: e.surrogate for e in self._learners.values() if e.is_fitted}
        if fitted:
            result[stored.GROUP] = stored.as_group(fitted)
        for learner in self._learners.values():
            # The last runs lie among the survivors, which is where a later call should check.
            if len(solved := learner.runs.inputs[learner.runs.solved]):
                learner.op.mark_posterior(solved[: -EMULATION.least_batch - 1 : -1])
        return result


def _has_runs(batches: dict[ForwardOp, Array]) -> bool:
    return any(map(len, batches.values()))


def has_costly_simulator(model: pm.Model) -> bool:
    nodes = applys_between([], model.observed_RVs + model.potentials)
    return any(isinstance(node.op, ForwardOp) and node.op.costly for node in nodes)


def _costly_ops(target: Target) -> list[ForwardOp]:
    if not target.costly:
        raise ValueError(
            "emulate=True needs a pf.External in the model's terms, and there is none. An ODE or "
            "an Emulator is sampled as it is: leave emulate out."
        )
    if any(node.op.emulated for node in target.forward):
        raise ValueError(
            "emulate=True cannot add runs to a pf.Emulator. Give its simulator to the model as a "
            "pf.External, or leave emulate out."
        )
    for node in target.costly:
        if any(other in target.costly for other in applys_between([], [node.inputs[1]])):
            raise ValueError(
                f"{node.op} takes another External's output, and the error of one emulator cannot "
                "pass through another. Wrap both simulators in one function."
            )
    return list(dict.fromkeys(node.op for node in target.costly))
