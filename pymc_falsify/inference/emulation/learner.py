"""One costly simulator, its runs so far, and the emulator that is fitted to them."""

import numpy as np

from pymc_falsify.graph.contracts import Array, Status
from pymc_falsify.inference.emulation.tuning import EMULATION
from pymc_falsify.inference.evaluator import Unfinished
from pymc_falsify.simulators.emulator.design import best_runs, first_runs, is_new
from pymc_falsify.simulators.emulator.emulator import MAX_PARAMETERS
from pymc_falsify.simulators.emulator.scaling import InputScaling, far_apart
from pymc_falsify.simulators.emulator.surrogate import Runs, Surrogate
from pymc_falsify.simulators.external.ops import ExternalOp


class Learner:
    """`prior_rows` are the simulator's inputs at draws from the priors."""

    surrogate: Surrogate

    def __init__(self, op: ExternalOp, prior_rows: Array, crash_falsifies: bool) -> None:
        self.op, self._prior_rows, self._crash_falsifies = op, prior_rows, crash_falsifies
        shares = [EMULATION.trimmed_share, 1 - EMULATION.trimmed_share]
        low, high = np.quantile(prior_rows, shares, axis=0, method="nearest")
        self._reference = np.where(low < high, np.clip(prior_rows, low, high), prior_rows)
        self._scaling = scaling = InputScaling(self._reference)
        self.n_inputs = int(scaling.varies.sum())
        if self.n_inputs > MAX_PARAMETERS:
            raise ValueError(
                f"{op.external.name} has {self.n_inputs} inputs that vary, and an emulator's limit "
                f"is {MAX_PARAMETERS}. Pass it the free variables, and derive the rest inside it."
            )
        inputs, outputs = op.external.finished(op.layout)
        stored = Runs(inputs, outputs, np.zeros(len(inputs), dtype=bool))
        same_case = (inputs == scaling.low)[:, ~scaling.varies].all(axis=1)
        self.runs = stored[same_case & (scaling.excess(inputs) < 1)]
        self.is_fitted = False
        self.n_made = self.n_crashed = self.n_diverged = 0
        #: For each fresh run, its error over the stated one, before any inflation.
        self._scores: list[float] = []

    @property
    def n_unsolved(self) -> int:
        return int((~self.runs.solved).sum())

    def first_rows(self) -> Array:
        """The runs that the first fit still needs."""
        wanted = max(EMULATION.first_runs_per_input * self.n_inputs + 2, EMULATION.least_first_runs)
        wanted = wanted if self.n_inputs else 1
        n_solved = len(self.runs) - self.n_unsolved
        if len(self.runs) >= wanted and n_solved >= min(wanted, self.n_inputs + 4):
            return self._prior_rows[:0]
        if self.n_made >= EMULATION.first_attempts * wanted:
            raise Unfinished(
                f"Only {n_solved} of {len(self.runs)} runs of {self.op.external.name} across the "
                "priors gave a finite prediction, which is too few to emulate. Narrow the priors."
            )
        count = self._filling(wanted - len(self.runs) if len(self.runs) < wanted else wanted // 2)
        return first_runs(self._scaling, self.runs.inputs, self._prior_rows, count)

    def next_rows(
        self, plain: Array, cautious: Array, n_tests: int, rng: np.random.Generator
    ) -> Array:
        """A batch from the inputs at two samples. `n_tests` in four are taken at random."""
        count = self._filling(max(EMULATION.least_batch, EMULATION.batch_share * self.n_made))
        fresh = plain[is_new(plain, self.runs.inputs)]
        tests = fresh[rng.permutation(len(fresh))[: count * n_tests // 4]]
        best = best_runs(self.surrogate, [plain, cautious], count, count // 4)
        return np.vstack([tests, best[is_new(best, tests)]])[:count]

    def run(self, rows: Array) -> bool:
        """Make the runs, and say whether they bore out what the emulator had predicted."""
        values, status = self.op.external.run(self.op.layout, rows)
        crashed = status == Status.UNFINISHED
        new = Runs(rows, values.reshape(len(rows), -1), crashed & (not self._crash_falsifies))
        self.runs += new
        self.n_made += len(rows)
        self.n_crashed += int(crashed.sum())
        self.n_diverged += int((status == Status.DIVERGED).sum())
        return self.is_fitted and self._is_borne_out(new)

    def fit(self, plain: Array | None = None) -> None:
        """Closest where the inputs `plain` are."""
        runs, focus, kernel = self.runs, None, None
        if self.is_fitted and plain is not None:
            focus, kernel = np.median(self.surrogate.mean(plain), axis=0), self.surrogate.kernel
        if len(runs) > EMULATION.max_fitted:
            half = EMULATION.max_fitted // 2
            apart = far_apart(self._scaling(runs.inputs[:-half]), half)
            runs = runs[np.append(np.sort(apart), np.arange(len(runs))[-half:])]
        reference = np.vstack([self._reference, runs.inputs])
        self.surrogate, self.is_fitted = Surrogate(runs, reference, focus, kernel), True
        if scores := self._scores[-EMULATION.scored_runs :]:
            self.surrogate.inflation = max(1.0, float(np.sqrt(np.square(scores).mean())))

    def _is_borne_out(self, new: Runs) -> bool:
        surrogate, solved = self.surrogate, new[new.solved]
        diverged = ~new.solved & ~new.crashed
        surprised = np.abs(surrogate.chance_of_diverging(new.inputs) - diverged)[~new.crashed] == 1
        if not len(solved):
            return not surprised.any()
        stated = surrogate.standard_deviation(solved.inputs)
        errors = np.abs(surrogate.mean(solved.inputs) - solved.outputs)
        # An output that had never changed has no stated error.
        ratios = np.minimum(errors / (stated + 1e-9 * np.abs(solved.outputs) + 1e-300), 1e3)
        scores = np.sqrt(np.square(ratios).mean(axis=1))
        # The next fit knows of a gross miss, so that one need not inflate it in full.
        self._scores += list(np.minimum(scores, 2 * EMULATION.failed_score) * surrogate.inflation)
        return not surprised.any() and np.sqrt(np.square(scores).mean()) < EMULATION.failed_score

    def _filling(self, count: float) -> int:
        """The least number of runs, from `count` up, that leaves no worker idle."""
        workers = self.op.external.count_workers()
        return int(np.ceil(int(count) / workers)) * workers
