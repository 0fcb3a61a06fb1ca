"""The progress bar of an emulated run, and the notice that a plain run should have been one."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from pymc_falsify.inference.emulation.loop import Loop
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.simulators.external.simulator import reporting_runs

LONG_SECONDS = 3600
#: A plain run needs at least about so many simulations for each of its particles.
RUNS_PER_PARTICLE = 15
#: Each worker's first run may wait for it to start, so it counts only if it takes longer than this.
STARTUP_SECONDS = 120.0
LEAST_TIMED_SECONDS = 0.5


@contextmanager
def emulation_bar(loop: Loop, shown: bool | str) -> Iterator[None]:
    """A text in place of `shown` is the bar's label."""
    if not shown:
        yield
        return
    # The label may be a user's class name, which must not be read as markup.
    label, state = (
        TextColumn(f"{{task.{x}}}", markup=False) for x in ("description", "fields[state]")
    )
    with Progress(label, BarColumn(bar_width=20), state, TimeElapsedColumn()) as progress:
        name = f"{shown}: " if isinstance(shown, str) else ""
        task = progress.add_task(f"{name}emulating", total=1.0, state="first runs")

        def redraw(done: bool = False) -> None:
            runs, seconds = (0.0, 0.0) if done else loop.remaining()
            error = loop.rounds[-1].errors.se if loop.rounds else np.inf
            parts = [
                f"{loop.n_runs:,} runs",
                f"error {error:.2g}" if np.isfinite(error) else "error unknown",
                f"{_duration(seconds)} left" if np.isfinite(seconds) else "time left unknown",
            ]
            share = loop.n_runs / max(loop.n_runs + runs, 1)
            progress.update(task, completed=share, state=", ".join(parts))

        loop.on_change = redraw
        yield
        redraw(done=True)


@contextmanager
def notice_of_slowness(evaluator: Evaluator, particles: int) -> Iterator[None]:
    """Warn as soon as the pace of the costly runs shows that sampling will take over an hour."""
    expected = min(RUNS_PER_PARTICLE * particles, evaluator.budget)
    costly = evaluator.target.costly
    workers = max((node.op.simulator.count_workers() for node in costly), default=1)
    started, count, is_said = time.perf_counter(), 0, False

    def on_run() -> None:
        nonlocal started, count, is_said
        elapsed, count = time.perf_counter() - started, count + 1
        if count > workers:
            timed = count - workers
            is_timed = timed >= max(workers, 2) and elapsed > LEAST_TIMED_SECONDS
        else:
            timed, is_timed = workers, elapsed > STARTUP_SECONDS
            started = time.perf_counter() if count == workers else started
        seconds = elapsed / timed * expected * len(costly)
        if is_timed and seconds > LONG_SECONDS and not is_said:
            is_said = True
            warnings.warn(
                f"At this pace, the {expected:,.0f} or more runs that sampling needs will take "
                f"{_duration(seconds)}. With pf.sample(emulate=True) it needs about a hundred, and "
                "uses the runs that are made by then.",
                stacklevel=2,
            )

    with reporting_runs(on_run):
        yield


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"
