"""A two-parameter fit of a chain of 200 states, against the same fit with 20.

python benchmarks/chains.py

Each fit is a fresh process with an empty cache. Its time runs from writing the equations to the end
of `pf.sample`, so it includes compiling, and leaves out the imports that both sizes share.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from timing import SEEDS, print_figures

import pymc_falsify as pf

SIZES = (20, 200)
TRUE = {"k": 40, "c": 0.5}


def springs(n_states):
    """Masses in a row, with the first one shaken and watched, and the last one tied to a wall."""
    n = n_states // 2

    def rhs(t, y, p, u):
        x, v = y[:n], y[n:]
        tension = pt.concatenate([[-u], p.k * (pt.concatenate([x[1:], [0.0]]) - x)])
        return v, tension[1:] - tension[:-1] - p.c * v

    ode = pf.ODE(rhs, list(TRUE), np.zeros(n_states), lambda t, y, p, u: y[0])
    force = pf.Signal(np.random.default_rng(0).normal(0, 10, 201), dt=0.05)
    return ode, np.linspace(0.1, 10, 100), force


def heat(n_states):
    """A row of nodes that lose heat, with one end held hot, and two thermometers near it."""

    def rhs(t, y, p, u):
        padded = pt.concatenate([[1.0], y, [0.0]])
        return p.k * (padded[:-2] - 2 * y + padded[2:]) - p.c * y

    ode = pf.ODE(rhs, list(TRUE), np.zeros(n_states), lambda t, y, p, u: (y[2], y[9]))
    return ode, np.linspace(0.1, 5, 50), None


CHAINS = {"springs": springs, "heat": heat}


def fit(chain, n_states, seed):
    start = time.perf_counter()
    ode, times, force = CHAINS[chain](n_states)
    exact = ode.simulate(times, force, **TRUE)
    sigma = 0.05 * exact.std()
    measured = np.random.default_rng(seed).normal(exact, sigma)
    with pm.Model():
        priors = {name: pm.Uniform(name, value / 4, value * 2) for name, value in TRUE.items()}
        pm.Normal("y", ode(times, force, **priors), sigma, observed=measured)
        posterior = pf.sample(random_seed=seed, progressbar=False).posterior
    elapsed = time.perf_counter() - start
    for name, value in TRUE.items():
        assert abs(posterior[name].mean() - value) < 5 * posterior[name].std()
    return elapsed


def launch(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "PYTENSOR_FLAGS": f"base_compiledir={cache}"}
        command = [sys.executable, __file__, json.dumps(arguments)]
        return float(subprocess.check_output(command, env=environment).splitlines()[-1])


def figures():
    """Each figure of each chain, for two seeds."""
    found = {}
    for chain in CHAINS:
        short, long = (np.array([launch(chain, n, seed) for seed in SEEDS[:2]]) for n in SIZES)
        found |= {
            f"{chain} chain, fit of 20 states, s": list(short),
            f"{chain} chain, fit of 200 states, s": list(long),
            f"{chain} chain, 200 states over 20": list(long / short),
        }
    return found


if __name__ == "__main__":
    if sys.argv[1:]:
        print(fit(*json.loads(sys.argv[1])))
    else:
        print_figures(figures())
