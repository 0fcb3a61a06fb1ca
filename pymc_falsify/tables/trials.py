"""Simulated tests: which runs would survive a layout of sensors, if another run were the truth.

Under `ErrorSidak` with uncorrelated errors, a run survives if each reading lies between two limits.
That is cheap enough to try every candidate sensor at once. Under other rules and errors the same
limits, applied to each reading given the others, only shortlist candidates for the rule itself.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from pymc_falsify.errors.simulation import simulate_measurements
from pymc_falsify.graph.batching import BatchFunction
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.memo import Memo
from pymc_falsify.rules import ErrorSidak, Falsifier, Residuals
from pymc_falsify.tables.candidates import Candidates
from pymc_falsify.tables.readings import ReadingLimits, sidak_level

type Layout = tuple[int, ...]

#: Simulated tests. With 4,000, the ratio of two layouts' means is known to about 1%.
N_TESTS, LEAST_TESTS = 4000, 200
#: Numbers in the block of runs that a search uses, and the most pairs of a test and a run in it.
BLOCK_ELEMENTS, MAX_PAIRS = 5 * 10**6, 10**7
#: Numbers that are compared to screen all candidates once, and that a rule sees for one layout.
SCREENED_ELEMENTS, RULED_ELEMENTS = 10**7, 4 * 10**6
#: Runs are thinned no further than to this many survivors in a test.
LEAST_SURVIVORS = 40
#: Numbers in an array that stays in cache.
CHUNK = 2**16
#: Keeps a correlation matrix that was estimated invertible.
RIDGE = 1e-8


@dataclass(frozen=True)
class Pairs:
    """Each survivor of each test, in the order of the tests, among the first tests and runs."""

    tests: Array
    runs: Array
    n_tests: int
    n_runs: int

    @property
    def share(self) -> float:
        return max(len(self.tests), 1) / (self.n_tests * self.n_runs)


class Trials:
    """Tests and runs are both in random order, so that the first few are a fair sample."""

    def __init__(self, table: Candidates, rule: Falsifier, rng: np.random.Generator) -> None:
        self.table, self.rule, self.width = table, rule, len(table.order)
        self.rows = rng.permutation(table.finished)
        self.block = min(len(self.rows), max(BLOCK_ELEMENTS // self.width, 1000), 50_000)
        #: Whether the limits alone give the rule's verdict.
        self.limits_decide = type(rule) is ErrorSidak and not rule.errors.correlated
        self._limits, self._recent = ReadingLimits(rule.errors, self.width), Memo(2)
        self.draw(rng)

    def draw(self, rng: np.random.Generator) -> None:
        """New tests. The classes take turns to hold the truth, and so do the runs of each."""
        table = self.table
        n = int(np.clip(BLOCK_ELEMENTS // self.width, LEAST_TESTS, N_TESTS))
        self.truths = np.empty(n, int)
        for index in range(table.n_classes):
            own, turns = table.finite[table.classes[table.finite] == index], table.n_classes
            self.truths[index::turns] = np.resize(rng.permutation(own), len(range(index, n, turns)))
        true = table.take(self.truths)
        self.readings = simulate_measurements(
            self.rule.errors, true, rng, order=table.canonical_order
        )
        self.rule.check_values(self.readings[0])

    def extent(self, share: float, n_pairs: float, n_runs: int, least: float) -> tuple[int, int]:
        """The tests and runs that leave about `n_pairs` survivors, and `least` in each test."""
        n_runs = min(n_runs, int(max(n_pairs / len(self.truths), least) / share) + 1)
        n_tests = min(n_pairs / share, 10 * MAX_PAIRS) / n_runs
        return int(np.clip(n_tests, LEAST_TESTS, len(self.truths))), n_runs

    def share(self, columns: Array, count: int) -> float:
        """A rough share of survivors."""
        return self._inside(columns, count, LEAST_TESTS, min(self.block, 2000)).share

    def survivors(self, layout: Layout, n_tests: int, n_runs: int) -> Pairs:
        """Under the rule itself."""
        columns = self.table.columns_of(layout)
        if self.limits_decide:
            return self._inside(columns, len(columns), n_tests, n_runs)
        missing = ~np.isin(np.arange(self.width), columns)
        prediction, observed = (pt.tensor(dtype="float64", shape=missing.shape) for _ in "po")
        residuals = Residuals(self.rule.errors, prediction, observed, missing)
        verdict = self.rule.discrepancy(residuals) <= self.rule.threshold(residuals)
        keeps = BatchFunction([prediction, observed], [verdict])
        whitening, found = self._whitening(columns), []
        for start in range(0, n_runs, self.block):
            centre, radius = (a[: n_runs - start, columns] for a in self._at(len(columns), start))
            step = max(1, 32 * CHUNK // centre.size)
            for first in range(0, n_tests, step):
                readings = self.readings[first : min(first + step, n_tests), None, columns]
                scores = ((readings - centre) / radius).reshape(-1, len(columns)) @ whitening
                nearest = _nearest_first(np.einsum("pc,pc->p", scores, scores))
                # Outwards from the best fits, until a whole shell of pairs holds no survivor.
                done, size = 0, 8 * CHUNK // self.width + 1
                while done < len(nearest):
                    shell = nearest[done : done + min(size, max(done // 3, 256))]
                    tests, runs = np.divmod(shell, len(centre))
                    tests, runs, done = tests + first, runs + start, done + len(shell)
                    [kept] = keeps(self.table.take(self.rows[runs]), self.readings[tests])
                    found.append((tests[kept], runs[kept]))
                    if not kept.any():
                        break
        return _joined(found, n_tests, n_runs)

    def screen(self, layout: Layout, sensors: Array) -> tuple[Pairs, Array]:
        """Pairs that pass `layout`, and which still do with each of these equally large sensors."""
        base, added = self.table.columns_of(layout), self.table.columns_of(tuple(sensors))
        count, budget = len(base) + len(added) // len(sensors), SCREENED_ELEMENTS / self.width
        n_tests, n_runs = self.extent(self.share(base, count), budget, self.block, LEAST_SURVIVORS)
        pairs = self._inside(base, count, min(n_tests, MAX_PAIRS // n_runs), n_runs)
        centre, radius = self._at(count, 0)
        conditioned = self.rule.errors.correlated and len(base) > 0
        if conditioned:
            across = self._scores[:, base].T @ self._scores
            slopes = np.linalg.solve(across[:, base] + RIDGE * np.eye(len(base)), across)
            deviation = np.sqrt(np.maximum(1 - (slopes * across).sum(axis=0), RIDGE))
        passes = np.empty((len(pairs.tests), len(sensors)), bool)
        for start in range(0, len(passes), step := CHUNK // self.width + 1):
            tests, runs = pairs.tests[start : start + step], pairs.runs[start : start + step]
            scores = (self.readings[tests] - centre[runs]) / radius[runs]
            if conditioned:
                scores = (scores - scores[:, base] @ slopes) / deviation
            inside = (np.abs(scores) <= 1)[:, added]
            passes[start : start + step] = inside.reshape(len(runs), len(sensors), -1).all(axis=2)
        return pairs, passes

    def _inside(self, columns: Array, count: int, n_tests: int, n_runs: int) -> Pairs:
        """The pairs within the limits that `count` measurements have, at these columns."""
        whitening = self._whitening(columns) if self.rule.errors.correlated else None
        found = []
        for start in range(0, n_runs, self.block):
            centre, radius = (a[: n_runs - start, columns].T.copy() for a in self._at(count, start))
            step = CHUNK // centre.shape[1] + 1
            for first in range(0, n_tests, step):
                readings = self.readings[first : min(first + step, n_tests), columns].T[..., None]
                inside = np.ones((readings.shape[1], centre.shape[1]), bool)
                if whitening is None:
                    for own in zip(readings, centre - radius, centre + radius, strict=True):
                        inside &= (own[0] >= own[1]) & (own[0] <= own[2])
                else:
                    scores = (readings - centre[:, None]) / radius[:, None]
                    inside &= (np.abs(np.tensordot(whitening, scores, 1)) <= 1).all(axis=0)
                tests, runs = np.divmod(np.flatnonzero(inside), inside.shape[1])
                found.append((tests + first, runs + start))
        return _joined(found, n_tests, n_runs)

    def _at(self, count: int, start: int) -> tuple[Array, Array]:
        """The centre and half-width of the readings that a block of runs allows."""

        def compute() -> tuple[Array, Array]:
            return self._interval(self.rows[start : start + self.block], count)

        return compute() if start else self._recent.get(count, compute)

    def _interval(self, rows: Array, count: int) -> tuple[Array, Array]:
        lower, upper = self._limits(self.table.take(rows), sidak_level(self.rule.phi, count))
        upper -= lower
        upper /= 2
        lower += upper
        return lower, upper

    @cached_property
    def _scores(self) -> Array:
        """The simulated errors, scaled so that products of columns are correlations."""
        centre, radius = self._interval(self.truths, 1)
        scores = np.nan_to_num((self.readings - centre) / radius)
        scores -= scores.mean(axis=0)
        return scores / np.linalg.norm(scores, axis=0)

    def _whitening(self, columns: Array) -> Array:
        if not self.rule.errors.correlated:
            return np.eye(len(columns))
        values, vectors = np.linalg.eigh(self._scores[:, columns].T @ self._scores[:, columns])
        return vectors / np.sqrt(values + RIDGE) @ vectors.T


def _nearest_first(distances: Array) -> Array:
    """An argsort, but for near ties. A sort with the indices in the last bits is far faster."""
    last_bits = np.uint64(2 ** len(distances).bit_length() - 1)
    keys = distances.view(np.uint64) & ~last_bits | np.arange(len(distances), dtype=np.uint64)
    keys.sort()
    return (keys & last_bits).view(np.int64)


def _joined(found: list[tuple[Array, Array]], n_tests: int, n_runs: int) -> Pairs:
    tests, runs = (np.concatenate(parts) for parts in zip(*found, strict=True))
    order = np.argsort(tests, kind="stable")
    return Pairs(tests[order], runs[order], n_tests, n_runs)
