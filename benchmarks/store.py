"""What the run store costs per run, when it already holds 100,000.

python benchmarks/store.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from timing import print_figures

import pymc_falsify as pf

HELD, TIMED, OUTPUTS = 100_000, 5_000, 20


def simulator(a, b, c):
    return np.full(OUTPUTS, a + b + c)


def milliseconds(function, n=TIMED):
    start = time.perf_counter()
    function()
    return 1e3 * (time.perf_counter() - start) / n


def costs(store):
    """Milliseconds per run, of everything that `simulate` does."""
    rng = np.random.default_rng(0)
    held, new = (dict(zip("abc", rng.random((3, n)), strict=True)) for n in (HELD, TIMED))
    external = pf.External(simulator, OUTPUTS, store=store)
    external.simulate(**held)
    return {
        "a new run": milliseconds(lambda: external.simulate(**new)),
        "a stored run": milliseconds(lambda: external.simulate(**new)),
        "a row of runs()": milliseconds(external.runs, HELD + TIMED),
    }


def figures():
    with tempfile.TemporaryDirectory() as folder:
        stores = {"with store=": Path(folder, "runs.sqlite"), "without": None}
        return {
            f"{what}, {name}, ms": [ms]
            for name, store in stores.items()
            for what, ms in costs(store).items()
        }


if __name__ == "__main__":
    print_figures(figures())
