"""Simulations and seconds on problems far from a smooth, single peak, with default settings.

python benchmarks/hard.py
"""

import runpy
import sys
import time
from collections import defaultdict
from pathlib import Path

from timing import SEEDS, print_figures

import pymc_falsify as pf

TESTS = Path(__file__).parent.parent / "tests"


def problems():
    sys.path.append(str(TESTS))
    hard, measured = (runpy.run_path(TESTS / f"{n}_problems.py") for n in ("hard", "measured"))
    names = "narrow heavy mode", "product ridge", "unordered means", "seven corner angles"
    for name in (*names, "linear survivors in 20 dimensions", "linear survivors in 50 dimensions"):
        yield name, hard["PROBLEMS"][name]()[0]
    for written in ("whitened", "MvNormal", "AR"):
        yield f"oscillator with AR(1) errors, {written}", hard["correlated_oscillator"](written)[0]
    if (TESTS.parent.parent / "shared" / "data").exists():
        yield "leaky tanks, ErrorSidak", measured["tanks"]("leaky", pf.ErrorSidak(0.2, phi=0.95))
        yield "full tanks, Likelihood", measured["tanks"]("full")
        yield "STAT5", measured["stat5"]()


def figures():
    found = defaultdict(list)
    for name, model in problems():
        for seed in SEEDS[:1]:
            start = time.perf_counter()
            idata = pf.sample(model=model, random_seed=seed, progressbar=False)
            found[f"{name}, s"].append(time.perf_counter() - start)
            found[f"{name}, simulations"].append(pf.evidence(idata).n_simulations)
    return found


if __name__ == "__main__":
    print_figures(figures())
