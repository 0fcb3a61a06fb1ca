"""The progress bar."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.pipeline import History

#: The share of a typical run that is done as each stage begins.
STARTS = {"modes": 0.0, "tempering": 0.25, "reweighting": 0.7, "thresholds": 0.95}


@contextmanager
def progress_bar(evaluator: Evaluator, history: History, shown: bool | str) -> Iterator[None]:
    """Follows the evaluator's batches. A text in place of `shown` is the bar's label."""
    if not shown:
        yield
        return
    label = f"{shown}: " if isinstance(shown, str) else ""
    # The label may be a user's class name, which must not be read as markup.
    text = TextColumn("{task.description}", markup=False)
    count = TextColumn("{task.fields[spent]:,} simulations")
    with Progress(text, BarColumn(), count, TimeElapsedColumn()) as progress:
        task = progress.add_task(label, total=1.0, spent=0)

        def redraw() -> None:
            share = STARTS.get(history.stage, 1.0)
            if history.stage == "tempering":
                share += (STARTS["reweighting"] - share) * _tempered_share(evaluator, history)
            described = f"{label}{history.stage:<12}"
            progress.update(
                task, description=described, completed=share, spent=evaluator.n_simulations
            )

        evaluator.on_batch = redraw
        yield
        redraw()


def _tempered_share(evaluator: Evaluator, history: History) -> float:
    if not (levels := history.searches[-1]):
        return 0.0
    first, now = (
        np.log1p(max(np.median(evaluator.target.shortfall(each.particles)), 0))
        if evaluator.target.terms
        else -np.log(each.level.beta)
        for each in (levels[0], levels[-1])
    )
    return float(np.clip(1 - now / first, 0, 1)) if first > 0 else 1.0
