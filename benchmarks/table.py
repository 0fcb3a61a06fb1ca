"""`falsify` on a million runs of 100 sensors, against the NumPy line that gives only the verdicts.

python benchmarks/table.py [RUNS]
"""

import sys
import tracemalloc

import numpy as np
import pandas as pd
import pymc as pm
from timing import print_figures, seconds

import pymc_falsify as pf

SENSORS = 100
RULES = {
    "ErrorSidak": lambda: pf.ErrorSidak(1.0),
    "ErrorSidak, all survive": lambda: pf.ErrorSidak(10.0),
    "ErrorSidak, none survives": lambda: pf.ErrorSidak(0.1),
    "ErrorSidak.kernel()": lambda: pf.ErrorSidak(1.0).kernel(),
    "ErrorSidak, combined": lambda: pf.ErrorSidak(pf.combine_errors(1.0, pm.Uniform.dist(-1, 2))),
    "ErrorSidak, combined relative": lambda: pf.ErrorSidak(
        pf.combine_errors(1.0, pf.of_predicted(pm.Uniform.dist(-0.05, 0.1)))
    ),
    "ErrorBH": lambda: pf.ErrorBH(1.0),
    "LikelihoodSidak": lambda: pf.LikelihoodSidak(1.0),
    "Likelihood": lambda: pf.Likelihood(1.0),
}
#: Tracing memory takes a second call, so it is done only for the jobs that keep or make the most.
TRACED = ("ErrorSidak", "ErrorSidak, all survive", "ErrorBH", "leave_one_out")


def peak_bytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def figures(n_runs=1_000_000):
    rng = np.random.default_rng(0)
    observed = pd.Series(rng.normal(20, 2, SENSORS), [f"s{i}" for i in range(SENSORS)])
    values = rng.normal(size=(n_runs, SENSORS))
    values *= rng.uniform(1, 4, (n_runs, 1))
    values += observed.to_numpy()
    shuffled = pd.DataFrame(values[:, ::-1], columns=observed.index[::-1])
    parameters = pd.DataFrame(rng.random((n_runs, 5)), columns=list("abcde"))
    jobs = {
        "NumPy, verdicts only": lambda: (np.abs(values - observed.values) <= 3.89).all(axis=1),
        "ErrorSidak, array": lambda: pf.falsify(values, observed, pf.ErrorSidak(1.0), parameters),
        **{
            name: lambda rule=rule: pf.falsify(shuffled, observed, rule(), parameters)
            for name, rule in RULES.items()
        },
        "leave_one_out": lambda: pf.leave_one_out(shuffled, observed, pf.ErrorSidak(0.5)),
    }
    found = {}
    for name, job in jobs.items():
        found[f"{name}, s"] = seconds(job, repeats=1).tolist()
        if name in TRACED:
            found[f"{name}, memory added over the table's"] = [peak_bytes(job) / values.nbytes]
    return found


if __name__ == "__main__":
    print_figures(figures(*map(int, sys.argv[1:])))
