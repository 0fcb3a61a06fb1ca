"""What each call costs, how that grows with ten times the work, and where a run's time goes.

python benchmarks/interfaces.py
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pymc as pm
from answer_tools import QUIET
from families import FORCE, MEASURED, SIGMA, TIMES
from timing import print_figures
from timing import seconds as best_seconds

import pymc_falsify as pf
from pymc_falsify import models
from pymc_falsify.simulators.ode.ops import Solve

TIMED_IMPORT = "import pymc, time; t = time.time(); import pymc_falsify; print(time.time() - t)"


def seconds(function, repeats=3):
    return best_seconds(function, repeats=repeats)[0]


def sample(model, draws=1000, **options):
    return pf.sample(draws, model=model, random_seed=0, **QUIET, **options)


def sample_smc(model, draws=1000):
    """The same number of draws as `sample`, which makes no convergence checks either."""
    options = {"chains": 2, "random_seed": 0, "compute_convergence_checks": False, **QUIET}
    return pm.sample_smc(2 * draws, pf.SMC, model=model, **options)


def building():
    system, quake = models.building(), models.synthetic_ground_motion(1)
    times = 0.05 * np.arange(1, 601)
    clean = system.ode.simulate(times, quake, **system.true)
    measured = clean + np.random.default_rng(1).normal(0, 0.1 * clean.std(), len(times))
    return system.model(times, quake, pf.ErrorSidak(0.12 * clean.std()), measured)


def repeated_runs():
    """Of an `External` behind a `Deterministic`, under `pm.sample_smc`."""
    calls = []
    external = pf.External(lambda k: calls.append(f"{k:.11e}") or k**2, ())
    with pm.Model() as model:
        y = pm.Deterministic("y", external(k=pm.Uniform("k", 0.3, 7)))
        pf.Unfalsified("data", y, pf.ErrorSidak(0.1), observed=2.0)
    pm.sample_smc(500, pf.SMC, model=model, chains=2, cores=1, random_seed=0, **QUIET)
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


def in_fresh_process(code):
    source = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); {code}"
    return float(subprocess.check_output([sys.executable, "-c", source]))


def share_outside_the_solver(model):
    inside, run = [], Solve.run

    def timed_run(*arguments):
        start = time.perf_counter()
        result = run(*arguments)
        inside.append(time.perf_counter() - start)
        return result

    Solve.run = timed_run
    try:
        total = seconds(lambda: sample(model, cores=1), repeats=1)
    finally:
        Solve.run = run
    return 1 - sum(inside) / total


def figures():
    rule = pf.ErrorSidak(SIGMA)
    model, other = oscillator(rule), oscillator(rule, as_potential=True)
    idata = sample(model)
    response = models.oscillator().response(model, TIMES, pf.Signal(-FORCE, dt=0.01))
    laplace = pm.Laplace.dist(0, SIGMA / np.sqrt(2))
    found = {
        "import after PyMC, s": min(in_fresh_process(TIMED_IMPORT) for _ in range(3)),
        "build a model, s": seconds(lambda: oscillator(rule)),
        "sample, ErrorSidak as Unfalsified, s": seconds(lambda: sample(model)),
        "sample, ErrorSidak as Potential, s": seconds(lambda: sample(other)),
        "sample_smc with pf.SMC, s": seconds(lambda: sample_smc(model)),
        "sample_rejection of 100,000, s": seconds(
            lambda: pf.sample_rejection(1e5, model=model, **QUIET)
        ),
        "predict 4,000 draws, s": seconds(lambda: pf.predict(idata, response)),
        "compare six classes, s": seconds(lambda: pf.compare(dict.fromkeys("abcdef", idata))),
        "share of a run outside the solver": share_outside_the_solver(model),
    }
    tall = building()
    one, both, kernel = best_seconds(
        lambda: sample(tall, cores=1), lambda: sample(tall), lambda: sample_smc(tall), repeats=2
    )
    found["sample, the building, s"] = both
    found["sample of the building, all cores over one"] = one / both
    found["sample_smc over sample, the building"] = kernel / both
    found["sample_smc over sample, cubic-quintic"] = (
        found["sample_smc with pf.SMC, s"] / found["sample, ErrorSidak as Unfalsified, s"]
    )
    found["sample_smc, repeated runs of an External"] = repeated_runs()
    for name, each in {
        "ErrorBH": pf.ErrorBH(SIGMA),
        "LikelihoodSidak": pf.LikelihoodSidak(SIGMA),
        "ErrorSidak kernel": rule.kernel(),
        "ErrorSidak, Laplace errors": pf.ErrorSidak(laplace),
    }.items():
        found[f"sample, {name}, s"] = seconds(lambda rule=each: sample(oscillator(rule)), 2)
    for n in (3, 50):
        found[f"sample, {n} parameters, s"] = seconds(lambda n=n: sample(regression(n)), 2)
    sample(decay(10))
    costs = [seconds(lambda n=n: sample(decay(n)), 1) for n in (100, 1000, 10_000, 100_000)]
    found["sample, 100,000 measurements, s"] = costs[-1]
    found["ten times the measurements, worst time ratio"] = np.max(np.divide(costs[1:], costs[:-1]))
    more = seconds(lambda: sample(model, 10_000), 1)
    found["ten times the draws, time ratio"] = more / found["sample, ErrorSidak as Unfalsified, s"]
    found["4,000 draws on 100,000 measurements, peak GB"] = (
        in_fresh_process(
            "import interfaces as i; i.sample(i.decay(100_000)); "
            "print([l for l in open('/proc/self/status') if 'VmHWM' in l][0].split()[1])"
        )
        / 2**20
    )
    found["memory growth over fifty runs, MB"] = in_fresh_process(
        "import interfaces as i; print(i.memory_growth())"
    )
    return {name: [float(value)] for name, value in found.items()}


def memory_growth():
    def resident_after(runs):
        for _ in range(runs):
            sample(decay(100), 250)
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20

    before = resident_after(10)
    return resident_after(50) - before


if __name__ == "__main__":
    print_figures(figures())
