"""Choosing sensors against joint entropy, and the times of planning and diagnosis.

python benchmarks/placement.py [FOLDER]

FOLDER holds the workbooks of examples/excavation.py, by default in ../shared/data/excavation.
"""

import contextlib
import io
import resource
import runpy
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.special import ndtri
from timing import SEEDS, print_figures

import pymc_falsify as pf

ROOT = Path(__file__).resolve().parent.parent
N_CHOSEN, PHI, N_REPEATS = 5, 0.95, 4


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def excavation(folder):
    """The example's variables."""
    sys.argv = ["excavation.py", str(folder.resolve())]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # noqa: SIM117
        with contextlib.redirect_stdout(io.StringIO()):
            return runpy.run_path(str(ROOT / "examples" / "excavation.py"))


def joint_entropy(centres, sigma, n):
    """Papadopoulou et al. (2014): greedily, over bins that are as wide as a sensor's bounds."""
    width = 2 * ndtri((1 + PHI) / 2) * sigma.mean(axis=0)
    bins = ((centres - centres.min(axis=0)) // width).astype(int)
    chosen, cells = [], np.zeros(len(bins), int)
    for _ in range(n):
        entropies = []
        for column in bins.T:
            shares = np.unique(cells * (bins.max() + 1) + column, return_counts=True)[1] / len(bins)
            entropies.append(-shares @ np.log(shares))
        chosen.append(next(c for c in np.argsort(entropies)[::-1] if c not in chosen))
        cells = np.unique(cells * (bins.max() + 1) + bins[:, chosen[-1]], return_inverse=True)[1]
    return chosen


def expected_survivors(centres, sigma, layout):
    """In NumPy alone, with every run as the truth several times over."""
    centres, sigma = centres[:, layout], sigma[:, layout]
    reach = ndtri((1 + PHI ** (1 / len(layout))) / 2) * sigma
    noise = np.random.default_rng(0).normal(size=(N_REPEATS, *centres.shape))
    readings = (centres + sigma * noise).reshape(-1, len(layout))
    return np.mean([(np.abs(centres - own) <= reach).all(axis=1).sum() for own in readings])


def on_the_excavation(folder):
    example = excavation(folder)
    predictions, falsifier = example["predictions"], example["falsifier"]
    # Both methods get the errors' bias and width for each run.
    excess = example["slope"] * predictions + example["intercept"]
    centres, sigma = predictions - excess, np.hypot(0.13 * excess, 0.1 * example["height"])
    runs = [timed(pf.place_sensors, predictions, falsifier, N_CHOSEN, random_seed=s) for s in SEEDS]
    peer = joint_entropy(centres, sigma, N_CHOSEN)
    slipped = example["slipped"]
    return {
        "Excavation, survivors, ours": [
            expected_survivors(centres, sigma, layout.index) for layout, _ in runs
        ],
        "Excavation, survivors, joint entropy": [expected_survivors(centres, sigma, peer)],
        "Excavation, 5 of 200, s": [seconds for _, seconds in runs],
        "Excavation, 4 faulty sensors, s": [
            timed(pf.faulty_sensors, predictions, slipped, falsifier)[1] for _ in SEEDS
        ],
    }


def on_a_large_table():
    rng = np.random.default_rng(0)
    parameters = rng.uniform(-1, 1, (100_000, 6))
    table = parameters @ rng.normal(size=(6, 1000))
    found = {}
    for name, target in (("", None), (" for a target", parameters[:, 0])):
        _, seconds = timed(pf.place_sensors, table, pf.ErrorSidak(0.3), 10, target=target)
        found[f"10 of 1,000 on 100,000 runs{name}, s"] = [seconds]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return found | {"The process's peak, with that table of 0.8, GB": [peak]}


def figures(folder=ROOT.parent / "shared/data/excavation"):
    with pf.use_cores(1):
        if not folder.is_dir():
            print(f"The excavation is left out, since there is no {folder}.")
            return on_a_large_table()
        return on_the_excavation(folder) | on_a_large_table()


if __name__ == "__main__":
    print_figures(figures(*map(Path, sys.argv[1:])))
