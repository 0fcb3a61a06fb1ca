"""Building private graphs quickly. That is a fifth of a short run."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from pytensor import config


@contextmanager
def quick_building() -> Iterator[None]:
    """Without the garbage collector, and without recording where each variable was made.

    Graphs are cycles that die young. Collecting while they are built would promote them, and soon
    start a collection of everything that PyMC has imported, which takes as long as a short run.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        with config.change_flags(traceback__limit=0):
            yield
    finally:
        gc.enable()
