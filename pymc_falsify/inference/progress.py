"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from pymc_falsify.inference.engine import Engine


@contextmanager
def progress_bar(engine: Engine, shown: bool, label: str) -> Iterator[Callable[[], None]]:
    """Yields the function that redraws it."""
    if not shown:
        yield lambda: None
        return
    # The label may be a user's class name, which must not be read as markup.
    text = TextColumn("{task.description}", markup=False)
    count = TextColumn("{task.fields[spent]:,} simulations")
    with Progress(text, BarColumn(), count, TimeElapsedColumn()) as progress:
        task = progress.add_task(label, total=1.0, spent=0)

        def redraw() -> None:
            doing, share = _position(engine)
            spent = engine.state.tally.n_simulations
            progress.update(task, description=f"{label}{doing:<12}", completed=share, spent=spent)

        yield redraw


def _position(engine: Engine) -> tuple[str, float]:
    """What the run is doing, and a guess at the share of it that is done."""
    state = engine.state
    if state.phase == "done":
        return ("falsified" if state.falsified else "done"), 1.0
    if state.phase == "path":
        return "thresholds", 0.95
    if state.phase == "census":
        return "modes", 0.7
    if state.phase == "importance":
        assert state.importance is not None
        found = state.importance.answer.effective if state.importance.rounds else 0
        return "reweighting", 0.7 + 0.25 * min(found / state.importance.wanted, 1)
    stages, share = state.search.stages, 0.0
    if stages:
        goals = engine.target.goals[: len(stages[0].worst)]
        first, now = (
            np.log1p(np.maximum(stage.worst - goals, 0) / (np.abs(goals) + 1e-300)).sum()
            - np.log(stage.beta or 1)
            for stage in (stages[0], stages[-1])
        )
        share = float(np.clip(1 - now / first, 0, 1)) if first > 0 else 1.0
    return f"search {len(state.searches) + 1}", 0.7 * share
