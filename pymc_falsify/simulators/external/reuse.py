"""Stored runs are reused only after the function has given one or two of them again.

A file is checked before a call reads from it or adds to it, so it never mixes two functions. The
temporary store is checked only when a call samples or asks for runs that it holds, so that a loop
over new parameters pays nothing. Its runs are therefore labelled with the call that made them,
their *generation*, and each generation is checked before it is used.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pymc_falsify.database import Database
from pymc_falsify.graph.calls import Call, current_call
from pymc_falsify.graph.contracts import Array
from pymc_falsify.simulators.external.layout import Layout
from pymc_falsify.simulators.external.store import RUN_STORE, Run, RunStore

#: Outputs that differ by less than this share are the same: single precision, or seven digits.
ROUNDING = 2e-6
#: A difference above this share of the largest output is an edit, however the program varies.
MOST_SCATTER = 1e-3
#: In between, the program is run twice more, and may differ by so many times its own scatter.
#: Three runs underestimate a Gaussian scatter by this much less than once in 10,000 times.
SCATTER_FACTOR = 100


class CheckFailed(RuntimeError):
    """A stored run could not be made again."""


class CheckedRuns:
    """A simulator's runs. `rerun` makes a stored run again, and returns it with its new outputs."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.store = RunStore(Database(path, RUN_STORE))
        self._checkpoints: list[RunStore] = []
        self._call: Any = None
        self._process = os.getpid()
        self._generation = 0
        #: For a generation that passed a check, the later one that checked it.
        self._merged: dict[int, int] = {}
        self._reruns: dict[tuple[str, bytes], Array] = {}
        self._file_is_checked = False

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckedRuns, (self.store.database.path,)

    def find(
        self, layout: Layout, wanted: Sequence[bytes], rerun: Callable[[Run], Run]
    ) -> dict[bytes, Run]:
        """The finished runs among `wanted` that can be trusted. Call it before `add`."""
        self._enter_call()
        found = self.store.find(layout, wanted)
        if not self.store.is_temporary:
            self._check_own_file(list(found.values()), rerun)
        elif not self._generations_agree(list(found.values()), rerun):
            self.store.forget_before(self._generation)
            found = self.store.find(layout, wanted)
        for checkpoint in self._checkpoints:
            checkpoint.add(found.values())
        return found

    def add(self, runs: Sequence[Run]) -> None:
        try:
            self.store.add(runs, self._generation)
        finally:
            for checkpoint in self._checkpoints:
                checkpoint.add(runs)

    def recall(self, runs: Sequence[Run], rerun: Callable[[Run], Run]) -> bool:
        """Take in runs from elsewhere, likeliest first, if the function still gives them."""
        self._enter_call()
        if not self._agree(_one_or_two(runs, runs), rerun):
            return False
        self._check_own_file([], rerun)
        self.add(runs)
        return True

    def holds(self, layout: Layout, wanted: Sequence[bytes]) -> bool:
        self._enter_call()
        return len(self.store.find(layout, wanted)) == len(set(wanted))

    def recorded(self) -> list[Run]:
        """Every run, with no check. Another thread may ask while a call is under way."""
        with self.store.database.connected():
            self.store.prepare()
            runs = [run for page in self.store.pages() for run in page]
        if not self.store.is_temporary:
            self.store.database.close()
        return runs

    def mark_posterior(self, layout: Layout, parameters: Sequence[bytes]) -> None:
        self._enter_call()
        for store in (self.store, *self._checkpoints):
            store.mark_posterior(self._subject, layout, parameters)

    @contextmanager
    def also_in(self, checkpoint: RunStore, rerun: Callable[[Run], Run]) -> Iterator[None]:
        """Take in a checkpoint's runs, and write to it every run that is used from now on."""
        self._enter_call()
        checkpoint.prepare()
        self._check_file(checkpoint, [], rerun)
        self._check_own_file([], rerun)
        for page in checkpoint.pages():
            self.store.add(page, self._generation)
        self._checkpoints.append(checkpoint)
        try:
            yield
        finally:
            self._checkpoints.remove(checkpoint)

    @property
    def _subject(self) -> str:
        return self._call.subject if isinstance(self._call, Call) else ""

    def _enter_call(self) -> None:
        call = current_call()
        if call is self._call and self._process == os.getpid():
            return
        if self._process != os.getpid():
            self._process, self._checkpoints = os.getpid(), []
        if self.store.is_temporary:
            self._generation += 1
        else:
            # An open file would outlive its deletion, and keep a log beside it.
            self.store.database.close()
            if isinstance(call, Call):
                call.cleanup.callback(self.store.database.close)
        self.store.prepare()
        self._call, self._reruns, self._file_is_checked = call, {}, False

    def _check_own_file(self, wanted: Sequence[Run], rerun: Callable[[Run], Run]) -> None:
        if not self.store.is_temporary and not self._file_is_checked:
            self._check_file(self.store, wanted, rerun)
            self._file_is_checked = True

    def _check_file(
        self, store: RunStore, wanted: Sequence[Run], rerun: Callable[[Run], Run]
    ) -> None:
        likeliest = [] if wanted and not self._subject else store.in_posterior(self._subject)
        chosen = _one_or_two(likeliest or wanted or store.newest(), wanted)
        if not self._agree(chosen if wanted or self._subject else chosen[:1], rerun):
            raise store.database.refusal(
                "its runs are of another function, or of this one before an edit: the simulator "
                "now predicts differently at stored parameters"
            )

    def _generations_agree(self, wanted: Sequence[Run], rerun: Callable[[Run], Run]) -> bool:
        unchecked: dict[int, list[Run]] = {}
        # A sampler checks earlier posteriors in any case, so that its runs join no stale ones.
        marked = self.store.in_posterior(self._subject) if self._subject else []
        for run in (*wanted, *marked[:2]):
            if (generation := self._latest(run.generation)) != self._generation:
                unchecked.setdefault(generation, []).append(run)
        for generation, runs in unchecked.items():
            likeliest = [run for run in marked if self._latest(run.generation) == generation]
            chosen = _one_or_two(likeliest or runs, runs)
            if not self._agree(chosen if len(unchecked) == 1 else chosen[:1], rerun):
                return False
            self._merged[generation] = self._generation
        return True

    def _latest(self, generation: int) -> int:
        latest = generation
        while latest in self._merged:
            latest = self._merged[generation] = self._merged[latest]
        return latest

    def _agree(self, runs: Sequence[Run], rerun: Callable[[Run], Run]) -> bool:
        return all(self._agrees(run, rerun) for run in runs)

    def _agrees(self, run: Run, rerun: Callable[[Run], Run]) -> bool:
        def again() -> Array:
            new = rerun(run)
            if new.outputs is None:
                raise CheckFailed(
                    "The stored runs cannot be checked against the function as it is now: "
                    f"{str(new.error).rstrip('.')}. They are kept. Fix the cause and call again. "
                    "If the function has changed, make a new External, with a new store or "
                    "checkpoint."
                )
            return new.outputs

        if (key := (run.layout.shapes, run.parameters)) not in self._reruns:
            self._reruns[key] = again()
        assert run.outputs is not None
        return is_same(run.outputs, self._reruns[key], again)


def _one_or_two(likeliest: Sequence[Run], wanted: Sequence[Run]) -> list[Run]:
    """A run with a solution, and one that diverged if any is wanted, as an edit may mend that."""
    finite = [run for run in likeliest if run.is_finite] or list(likeliest)
    diverged = [run for run in wanted if not run.is_finite]
    return [*finite[:1], *(diverged or finite[1:])[:1]]


def is_same(stored: Array, new: Array, again: Callable[[], Array]) -> bool:
    """Whether two outputs differ by no more than rounding, or than the program does from itself."""
    if stored.shape != new.shape or not (np.isfinite(stored).all() and np.isfinite(new).all()):
        return stored.shape == new.shape and np.isfinite(stored).all() == np.isfinite(new).all()
    difference, size = np.abs(new - stored), np.abs(stored)
    allowed = ROUNDING * size + 4 * np.finfo(float).eps * size.max()
    if (difference > allowed).any() and difference.max() <= MOST_SCATTER * size.max():
        scatter = np.ptp([new, again(), again()], axis=0)
        # A last digit that held still in one output may have flipped in another.
        shares = scatter / np.maximum(size, np.finfo(float).tiny)
        share = shares[shares < MOST_SCATTER].max(initial=0)
        allowed += SCATTER_FACTOR * np.maximum(scatter, share * size)
    return bool((difference <= allowed).all())
