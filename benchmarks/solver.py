"""The solver against a plain scalar numba RK4, against the core's peak, and as systems grow.

python benchmarks/solver.py
"""

import ctypes
from functools import partial
from importlib import import_module
from operator import call

import numba
import numpy as np
from solver_systems import (
    CASES,
    FORCE,
    SAMPLES,
    START,
    TIMES,
    cubic_quintic_model,
    gradient_function,
    on_one_core,
    prior_draws,
)
from timing import SEEDS, print_figures, seconds
from versions import by_turns

import pymc_falsify as pf
from pymc_falsify import models
from pymc_falsify.threads import thread_map

# The solver's package has moved since version 0.1.0.
jit, codegen = (import_module(f"..{name}", pf.ODE.__module__) for name in ("jit", "codegen"))


@numba.njit
def scalar_rk4(rows, force):
    out, h = np.empty((len(rows), 125)), 0.01
    for row, (m, c, k, k3, k5) in enumerate(rows):
        x = v = 0.0
        for i in range(500):
            middle = 0.5 * (force[i] + force[i + 1])
            a1 = (force[i] - c * v - k * x - k3 * x**3 - k5 * x**5) / m
            x2, v2 = x + h / 2 * v, v + h / 2 * a1
            a2 = (middle - c * v2 - k * x2 - k3 * x2**3 - k5 * x2**5) / m
            x3, v3 = x + h / 2 * v2, v + h / 2 * a2
            a3 = (middle - c * v3 - k * x3 - k3 * x3**3 - k5 * x3**5) / m
            x4, v4 = x + h * v3, v + h * a3
            a4 = (force[i + 1] - c * v4 - k * x4 - k3 * x4**3 - k5 * x4**5) / m
            x, v = x + h / 6 * (v + 2 * v2 + 2 * v3 + v4), v + h / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
            if i % 4 == 3:
                out[row, i // 4] = x
    return out


def peak_loop(rounds=100_000, lanes=48):
    """Independent fused multiply-adds that stay in registers, and their number of flops."""
    code = codegen.Code(lanes, [], ["factor"])
    factor, value = code.numbers["factor"], code.variable(code.lane_numbers())
    with code.each(rounds):
        x = value.get()
        for _ in range(16):
            x = x * factor + factor
        value.set(x)
    code.finish(code.variable(code.any(value.get() < 0), wide=False).get())
    kernel = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(jit.load(str(code)))
    return lambda: kernel(0.5), rounds * 16 * lanes * 2


def against_scalar(seed):
    system = models.oscillator()
    draws = prior_draws(system, 2000, seed)
    rows = np.column_stack(list(draws.values()))

    def ours():
        return system.ode.simulate(TIMES, FORCE, **draws)

    scalar, one, two = seconds(
        lambda: scalar_rk4(rows, SAMPLES), on_one_core(ours), ours, repeats=15
    )
    return {
        "scalar RK4, solves/s": 2000 / scalar,
        "one core, solves/s": 2000 / one,
        "one core over scalar RK4": scalar / one,
        "all cores over one": one / two,
    }


def other_batches(seed):
    """The gain from all cores, on large batches and on those that a sampler's moves make."""
    quake, found = models.synthetic_ground_motion(), {}
    for name, system, times, signal, size in (
        ("cubic-quintic", models.oscillator(), TIMES, FORCE, 500),
        ("cubic-quintic", models.oscillator(), TIMES, FORCE, 20_000),
        ("building", models.building(), quake.times[5::5], quake, 2000),
        ("building", models.building(), quake.times[5::5], quake, 50),
    ):
        run = partial(system.ode.simulate, times, signal, **prior_draws(system, size, seed))
        one, every = seconds(on_one_core(run), run, repeats=7)
        found[f"all cores over one, {size:,} of the {name}"] = one / every
    return found


def share_of_peak(seed):
    """On draws that one RK4 step per sample solves, where the flops can be counted."""
    system = models.oscillator()
    draws = {**prior_draws(system, 2000, seed), "m": 10, "k": 5}
    # Per step: four slopes of 10 flops, and for each of 2 states 7 stage terms and 2 error terms.
    flops = 2000 * 500 * (4 * 10 + 2 * 9 * 2)
    loop, peak_flops = peak_loop()
    solve = on_one_core(lambda: system.ode.simulate(TIMES, FORCE, **draws))
    ours, peak, pair = seconds(solve, loop, lambda: thread_map(call, [loop] * 2), repeats=15)
    return {
        "all cores over one, arithmetic in registers": 2 * peak / pair,
        "peak GFLOP/s": peak_flops / peak / 1e9,
        "share of peak": (flops / ours) / (peak_flops / peak),
    }


def growth(seed):
    quake, runs = models.synthetic_ground_motion(seed), []
    for storeys in (3, 30):
        system = models.building(storeys=storeys)
        draws = prior_draws(system, 128, seed)
        runs.append(lambda s=system, d=draws: s.ode.simulate(quake.times, quake, **d))
    low, tall = seconds(*map(on_one_core, runs), repeats=3)
    return tall / low


def measures():
    """Our own speeds on one core, which version 0.1.0 is also asked for."""

    def rate(name, seed):
        run, size = CASES[name].solver(seed)
        return size / seconds(run, repeats=10)[0]

    gradient = partial(gradient_function(cubic_quintic_model()), START)
    found = {f"{n}, own solves/s": partial(rate, n) for n in CASES}
    found["own gradient, µs"] = lambda seed: 1e6 * seconds(gradient, repeats=1000)[0]
    found["30 storeys over 3, time"] = growth
    return {name: (measure, 2 * len(SEEDS)) for name, measure in found.items()}


def figures():
    parts = against_scalar, other_batches, share_of_peak
    rows = [{name: x for part in parts for name, x in part(seed).items()} for seed in SEEDS]
    return {name: [row[name] for row in rows] for name in rows[0]} | by_turns("solver")


if __name__ == "__main__":
    print_figures(figures())
