"""What each call costs, and how that grows with ten times the work, against version 0.1.0.

python benchmarks/interfaces.py [PART OF A NAME]
"""

import gc
import logging
import subprocess
import sys
import time
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from answer_tools import QUIET
from families import FORCE, MEASURED, SIGMA, TIMES
from timing import print_figures, seconds
from versions import BASELINE, by_turns

import pymc_falsify as pf
from pymc_falsify import models

# The solver's package has moved since version 0.1.0.
Solve = import_module("..ops", pf.ODE.__module__).Solve

TIMED_IMPORT = "import pymc, time; t = time.time(); import pymc_falsify; print(time.time() - t)"
PEAK_MEMORY = (
    "import interfaces as i; i.sample(i.decay(100_000), 0); "
    "print(int([l for l in open('/proc/self/status') if 'VmHWM' in l][0].split()[1]) / 2**20)"
)
#: For calls of under a second, whose single timings vary by a third, and for slower ones.
MANY_SEEDS, FEW_SEEDS = 11, 3
LAWS = {
    "Gaussian": lambda: 1.0,
    "Laplace": lambda: pm.Laplace.dist(0, 1),
    "Student t": lambda: pm.StudentT.dist(4),
    "combined": lambda: pf.combine_errors(1.0, pm.Uniform.dist(-1, 2)),
    "combined, relative": lambda: pf.combine_errors(1.0, pf.of_predicted(pm.Uniform.dist(0, 0.1))),
}


def sample(model, seed, draws=1000, **options):
    return pf.sample(draws, model=model, random_seed=seed, **QUIET, **options)


def sample_smc(model, seed, draws=1000):
    """The same number of draws as `sample`, which makes no convergence checks either."""
    options = {"chains": 2, "random_seed": seed, "compute_convergence_checks": False, **QUIET}
    return pm.sample_smc(2 * draws, pf.SMC, model=model, **options)


def building():
    system, quake = models.building(), models.synthetic_ground_motion(1)
    times = 0.05 * np.arange(1, 601)
    clean = system.ode.simulate(times, quake, **system.true)
    measured = clean + np.random.default_rng(1).normal(0, 0.1 * clean.std(), len(times))
    return system.model(times, quake, pf.ErrorSidak(0.12 * clean.std()), measured)


def repeated_runs(seed):
    """Of an `External` behind a `Deterministic`, under `pm.sample_smc`."""
    calls = []
    external = pf.External(lambda k: calls.append(f"{k:.11e}") or k**2, ())
    with pm.Model() as model:
        y = pm.Deterministic("y", external(k=pm.Uniform("k", 0.3, 7)))
        pf.Unfalsified("data", y, pf.ErrorSidak(0.1), observed=2.0)
    pm.sample_smc(500, pf.SMC, model=model, chains=2, cores=1, random_seed=seed, **QUIET)
    return len(calls) - len(set(calls))


def decay(n_measurements):
    """One system and one posterior, sampled more or less densely."""
    ode = pf.ODE(
        lambda t, y, p, u: [p.feed - p.rate * y[0]], ["feed", "rate", "x0"], lambda p: [p.x0]
    )
    times = np.linspace(0, 4, n_measurements)
    noise = np.random.default_rng(0).normal(0, 0.01, n_measurements)
    with pm.Model() as model:
        x = ode(times, **{name: pm.Uniform(name, 0, 3) for name in ode.params})
        pf.Unfalsified("x", x, pf.ErrorSidak(0.05), observed=1 + np.exp(-times) + noise)
    return model


def regression(n_parameters):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(100, n_parameters))
    data = design @ rng.normal(size=n_parameters) + rng.normal(size=100)
    with pm.Model() as model:
        pm.Normal("y", design @ pm.Normal("x", shape=n_parameters), 1, observed=data)
    return model


def oscillator(rule, as_potential=False):
    with pm.Model() as model:
        system = models.oscillator()
        priors = {
            name: pm.Uniform(name, *map(float, prior_ends(law)))
            for name, law in system.priors.items()
        }
        x = system.ode(TIMES, pf.Signal(FORCE, dt=0.01), **priors)
        if as_potential:
            pm.Potential("x", rule.logp(x, MEASURED))
        else:
            pf.Unfalsified("x", x, rule, observed=MEASURED)
    return model


def prior_ends(law):
    return (end.data for end in law.owner.inputs[2:])


def in_fresh_process(code, seed):
    source = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); {code}"
    return float(subprocess.check_output([sys.executable, "-c", source]))


def share_outside_the_solver(seed):
    model, inside, run = oscillator(pf.ErrorSidak(SIGMA)), [], Solve.run

    def timed_run(*arguments):
        start = time.perf_counter()
        result = run(*arguments)
        inside.append(time.perf_counter() - start)
        return result

    Solve.run = timed_run
    try:
        (total,) = seconds(lambda: sample(model, seed, cores=1), repeats=1)
    finally:
        Solve.run = run
    return 1 - sum(inside) / total


def memory_growth():
    def resident_after(runs):
        for _ in range(runs):
            sample(decay(100), 0, 250)
            gc.collect()  # Garbage that is only waiting for Python's collector is no growth.
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20

    before = resident_after(10)
    return resident_after(50) - before


def timed(make, call=sample, n_seeds=MANY_SEEDS):
    """A measure of `call(make(), seed)`. The quick ones first get a call that is not timed."""
    made = cache(make)

    def measure(seed):
        if seed == 0 and n_seeds > FEW_SEEDS:
            call(made(), seed)
        return seconds(partial(call, made(), seed), repeats=1)[0]

    return measure, n_seeds


@cache
def table(n_runs, n_sensors):
    rng = np.random.default_rng(0)
    observed = pd.Series(rng.normal(20, 2, n_sensors))
    return pd.DataFrame(rng.normal(observed, 1.0, (n_runs, n_sensors))), observed


def measures():
    logging.getLogger("pymc").setLevel(logging.ERROR)
    rule = pf.ErrorSidak(SIGMA)
    model, rules = oscillator(rule), {"ErrorSidak": rule, "ErrorSidak kernel": rule.kernel()}
    rules |= {name: getattr(pf, name)(SIGMA) for name in ("ErrorBH", "LikelihoodSidak")}
    rules["ErrorSidak, Laplace errors"] = pf.ErrorSidak(pm.Laplace.dist(0, SIGMA / np.sqrt(2)))
    response = models.oscillator().response(model, TIMES, pf.Signal(-FORCE, dt=0.01))
    result = partial(sample, model, 0)
    return {
        "import after PyMC, s": (partial(in_fresh_process, TIMED_IMPORT), FEW_SEEDS),
        "build a model, s": timed(lambda: rule, lambda rule, seed: oscillator(rule)),
        **{f"sample, {name}, s": timed(partial(oscillator, r)) for name, r in rules.items()},
        "sample, ErrorSidak as a Potential, s": timed(lambda: oscillator(rule, as_potential=True)),
        "sample, ten times the draws, s": timed(lambda: model, partial(sample, draws=10_000), 7),
        "sample_smc with pf.SMC, s": timed(lambda: model, sample_smc),
        "sample_rejection of 100,000, s": timed(
            lambda: model, lambda model, seed: pf.sample_rejection(1e5, model=model, **QUIET)
        ),
        "predict 4,000 draws, s": timed(result, lambda idata, seed: pf.predict(idata, response)),
        "compare six classes, s": timed(
            result, lambda idata, seed: pf.compare(dict.fromkeys("abcdef", idata))
        ),
        "share of an f_ES run outside the solver": (share_outside_the_solver, FEW_SEEDS),
        "the building, sample, s": timed(building, n_seeds=7),
        "the building, sample on one core, s": timed(building, partial(sample, cores=1), 7),
        "the building, sample_smc, s": timed(building, sample_smc, 7),
        "sample_smc, repeated runs of an External": (repeated_runs, 1),
        "sample, 3 parameters, s": timed(partial(regression, 3)),
        "sample, 50 parameters, s": timed(partial(regression, 50), n_seeds=5),
        **{
            f"sample, {n:,} measurements, s": timed(partial(decay, n), n_seeds=n_seeds)
            for n, n_seeds in ((100, 11), (1000, 11), (10_000, 11), (100_000, FEW_SEEDS))
        },
        "sample, 100,000 measurements, peak GB": (partial(in_fresh_process, PEAK_MEMORY), 1),
        "memory growth over fifty runs, MB": (
            partial(in_fresh_process, "import interfaces as i; print(i.memory_growth())"),
            1,
        ),
        **{
            f"keeps, 400 models of 1,000 measurements, {name}, {law}, s": timed(
                lambda name=name, law=law: getattr(pf, name)(LAWS[law]()),
                lambda rule, seed: rule.keeps(*table(400, 1000)),
            )
            for name in ("ErrorSidak", "ErrorBH", "LikelihoodSidak")
            for law in LAWS
        },
        **{
            f"falsify a million runs, {name}, {law}, s": timed(
                lambda name=name, law=law: (*table(10**6, 100), getattr(pf, name)(LAWS[law]())),
                lambda arguments, seed: pf.falsify(*arguments),
                5,
            )
            for name, law in (
                ("ErrorSidak", "Gaussian"),
                ("ErrorBH", "Gaussian"),
                ("ErrorSidak", "combined"),
            )
        },
    }


#: Figures that are one measure over another.
RATIOS = {
    "the building, all cores over one": (
        "the building, sample on one core",
        "the building, sample",
    ),
    "the building, sample_smc over sample": ("the building, sample_smc", "the building, sample"),
    "ErrorSidak, sample_smc over sample": ("sample_smc with pf.SMC", "sample, ErrorSidak"),
    "ten times the draws, time ratio": ("sample, ten times the draws", "sample, ErrorSidak"),
    **{
        f"{10 * n:,} measurements over {n:,}, time ratio": tuple(
            f"sample, {size:,} measurements" for size in (10 * n, n)
        )
        for n in (100, 1000, 10_000)
    },
}


def figures():
    found = by_turns("interfaces")
    for version in ("", f"{BASELINE}, "):
        for name, pair in RATIOS.items():
            above, below = (np.median(found[f"{version}{each}, s"]) for each in pair)
            found[version + name] = [above / below]
    return found


if __name__ == "__main__":
    print_figures(by_turns("interfaces", sys.argv[1]) if sys.argv[1:] else figures())
