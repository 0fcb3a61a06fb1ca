"""How every benchmark times and prints."""

import time

import numpy as np

SEEDS = range(5)


def seconds(*functions, repeats=5):
    """The best time of each. They take turns, so that they meet the same noise."""
    best = np.full(len(functions), np.inf)
    for _ in range(repeats):
        for index, function in enumerate(functions):
            start = time.perf_counter()
            function()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def summary(name, values):
    return f"{name}: {np.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def print_figures(figures):
    for name, values in figures.items():
        print(summary(name, values), flush=True)
