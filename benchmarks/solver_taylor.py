"""Solves per second against heyoka's Taylor method, at equal 99.5th-percentile error.

python benchmarks/solver_taylor.py

Both get the same 2,048 draws and one core, and are timed by CPU time. Each gets the loosest
tolerance, in half decades, that meets the error. heyoka is called from Python, with `fast_math` and
the fastest of several SIMD batch sizes. Its own solve at full precision is the reference.
"""

import time
from functools import partial
from types import SimpleNamespace

import heyoka
import numpy as np
import pytensor.tensor as pt
from timing import SEEDS, print_figures

import pymc_falsify as pf

N_DRAWS = 2048
#: The draws that heyoka solves at once. It gets the fastest.
BATCHES = (8, 16, 32, 64)
ERRORS = (1e-6, 1e-8, 1e-11)
TOLERANCES = 10 ** -np.arange(3, 14.1, 0.5)


def cube(x):
    """A Taylor method cannot expand a power at zero."""
    return x * x * x


#: The slopes for `xp` either PyTensor or heyoka, y0, the output times, and the priors' ends.
SYSTEMS = {
    "Lotka-Volterra": (
        lambda t, y, p, xp: [(p.a - p.b * y[1]) * y[0], (p.b * y[0] - p.c) * y[1]],
        [30.0, 4.0],
        np.arange(21.0),
        {"a": (0.4, 1), "b": (0.02, 0.04), "c": (0.5, 1.2)},
    ),
    "forced Duffing": (
        lambda t, y, p, xp: [y[1], xp.cos(2 * t) - p.c * y[1] - p.k * y[0] - p.k3 * cube(y[0])],
        [0.0, 0.0],
        np.linspace(0, 10, 101),
        {"c": (0.1, 1), "k": (1, 10), "k3": (0, 5)},
    ),
    "pendulum": (
        lambda t, y, p, xp: [y[1], -p.k * xp.sin(y[0]) - p.c * y[1]],
        [2.0, 0.0],
        np.linspace(0, 10, 51),
        {"k": (1, 10), "c": (0.05, 0.5)},
    ),
}


def ours(slopes, y0, times, ends, tolerance):
    ode = pf.ODE(lambda t, y, p, u: slopes(t, y, p, pt), list(ends), y0, rtol=tolerance)
    return lambda rows: ode.simulate(times, **dict(zip(ends, rows.T, strict=True)))


def taylor(slopes, y0, times, ends, tolerance, batch=BATCHES[0], fast_math=True):
    y = heyoka.make_vars("x", "v")
    p = SimpleNamespace(**{name: heyoka.par[i] for i, name in enumerate(ends)})
    start, grid = (np.repeat(np.array(each)[:, None], batch, 1) for each in (y0, times))
    system = list(zip(y, slopes(heyoka.time, y, p, heyoka), strict=True))
    integrator = heyoka.taylor_adaptive_batch(system, start, tol=tolerance, fast_math=fast_math)

    def solve(rows):
        values = np.empty((len(rows), len(times), len(y0)))
        for first in range(0, len(rows), batch):
            integrator.set_time(0.0)
            integrator.state[:], integrator.pars[:] = start, rows[first : first + batch].T
            values[first : first + batch] = integrator.propagate_grid(grid)[-1].transpose(2, 0, 1)
        return values

    return solve


def draws(ends, seed):
    return np.random.default_rng(seed).uniform(
        *np.transpose([*ends.values()]), (N_DRAWS, len(ends))
    )


def error(values, exact):
    relative = np.abs(values - exact).max(1) / np.sqrt(np.mean(exact**2, 1))
    return np.percentile(relative.max(1), 99.5)


def rate(solve, rows):
    def seconds():
        start = time.thread_time()
        solve(rows)
        return time.thread_time() - start

    return len(rows) / min(seconds() for _ in range(5))


def compare(system):
    rows, found = draws(system[-1], 0), {}
    exact = taylor(*system, np.finfo(float).eps, fast_math=False)(rows)
    for target in ERRORS:
        # A tolerance over a thousand times the error never meets it, and costs a compilation.
        tolerances = TOLERANCES[1e3 * target >= TOLERANCES]
        mine, theirs = (
            next(each for each in tolerances if error(peer(*system, each)(rows), exact) <= target)
            for peer in (ours, taylor)
        )
        batches = (taylor(*system, theirs, batch) for batch in BATCHES)
        solvers = ours(*system, mine), max(batches, key=partial(rate, rows=rows))
        rates = np.array([[rate(s, draws(system[-1], seed)) for s in solvers] for seed in SEEDS]).T
        found |= {
            f"error {target:g}, solves/s": list(rates[0]),
            f"error {target:g}, heyoka solves/s": list(rates[1]),
            f"error {target:g}, over heyoka": list(rates[0] / rates[1]),
        }
    return found


def figures():
    """Each figure of each system, for five seeds."""
    with pf.use_cores(1):
        found = {name: compare(system) for name, system in SYSTEMS.items()}
    return {f"{name}, {key}": row for name, own in found.items() for key, row in own.items()}


if __name__ == "__main__":
    print_figures(figures())
