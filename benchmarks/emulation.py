"""Real runs of a slow simulator until there is an answer: ours against PyVBMC, and our accuracy.

python benchmarks/emulation.py [NAME ...]

Three cheap stand-ins for slow simulators, with their exact answers, are read from the shared
references if those are at hand. Three others are in `emulation_problems.py`. Each core takes one
run at a time, and times are CPU times.
"""

import json
import runpy
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import numpy as np
import pymc as pm
from emulation_problems import held_out_problems
from threadpoolctl import threadpool_limits
from timing import print_figures
from versions import ROOT

import pymc_falsify as pf

#: The defaults were tuned on seeds below this one.
FIRST_SEED = 200
N_SEEDS, N_PEER_SEEDS = 20, 3
REFERENCE = ROOT.parent / "shared" / "reference"


@cache
def given_problems():
    if not REFERENCE.is_dir():
        return {}
    functions = runpy.run_path(REFERENCE / "slow_simulators.py")
    given = json.loads((REFERENCE / "slow_simulators.json").read_text())
    return {name: (functions[name], problem) for name, problem in given.items()}


def model_of(simulator, problem, term):
    observed, size = problem["observed"], problem["parameters"]
    external = pf.External(lambda unit: simulator(unit[None])[0], shape=len(observed))
    rule = pf.Likelihood(problem["sigma"])
    if term == "error_sidak":
        rule = pf.ErrorSidak(problem["sigma"], phi=problem["phi"])
    with pm.Model() as model:
        pf.Unfalsified("y", external(unit=pm.Uniform("unit", 0, 1, shape=size)), rule, observed)
    return model


def ours(simulator, problem, term, seed):
    """The runs, the error in the log evidence, its `se`, the worst mean's error, and seconds."""
    model, exact, start = model_of(simulator, problem, term), problem[term], time.process_time()
    idata = pf.sample(model=model, emulate=True, random_seed=seed, progressbar=False, cores=1)
    found, means = pf.evidence(idata), idata.posterior["unit"].mean(["chain", "draw"]).values
    shift = np.abs((means - exact["mean"]) / exact["sd"]).max()
    error = found.log_evidence - exact["log_evidence"]
    return found.n_simulations, error, found.se, shift, time.process_time() - start


def pyvbmc(simulator, problem, seed):
    """The same figures. It gets the same likelihood and prior, and starts at the prior's centre."""
    from pyvbmc import VBMC

    size, sigma, exact = problem["parameters"], problem["sigma"], problem["likelihood"]

    def log_joint(unit):
        residuals = (simulator(np.atleast_2d(unit))[0] - problem["observed"]) / sigma
        return -residuals @ residuals / 2 - len(residuals) * np.log(sigma * np.sqrt(2 * np.pi))

    np.random.seed(seed)  # noqa: NPY002
    start, ones = time.process_time(), np.ones((1, size))
    search = VBMC(log_joint, ones / 2, 0 * ones, ones, 0.1 * ones, 0.9 * ones, {"display": "off"})
    posterior, found = search.optimize()
    shift = np.abs((posterior.moments().ravel() - exact["mean"]) / exact["sd"]).max()
    error = found["elbo"] - exact["log_evidence"]
    return found["func_count"], error, found["elbo_sd"], shift, time.process_time() - start


def one_run(name, held_out, tool, seed):
    simulator, problem = held_out or given_problems()[name]
    with threadpool_limits(1):
        if tool == "PyVBMC":
            return pyvbmc(simulator, problem, seed)
        return ours(simulator, problem, tool, seed)


def with_many_runs(size=20, n_runs=1000):
    """Our own work, and further runs, for 20 parameters of which 1,000 runs are stored."""
    rng = np.random.default_rng(0)
    linear, curved = rng.normal(size=(2, 2 * size, size)) / np.sqrt(size)
    external = pf.External(
        lambda unit: 3 * linear @ unit + np.sin(curved @ unit),
        2 * size,
        param_shapes={"unit": size},
    )
    clean = external.simulate(unit=rng.random((n_runs, size)))[0]
    with pm.Model(), threadpool_limits(1):
        predicted = external(unit=pm.Uniform("unit", 0, 1, shape=size))
        pf.Unfalsified("y", predicted, pf.Likelihood(0.1), clean + rng.normal(0, 0.1, 2 * size))
        start = time.process_time()
        idata = pf.sample(emulate=True, random_seed=0, progressbar=False, cores=1)
    return {
        "1,000 stored runs of 20 parameters: own work, s": [time.process_time() - start],
        "1,000 stored runs of 20 parameters: real runs": [pf.evidence(idata).n_simulations],
    }


def figures(only=None):
    given = {name: None for name in given_problems() if not only or name in only}
    seeds, found = range(FIRST_SEED, FIRST_SEED + N_SEEDS), {}
    with ProcessPoolExecutor() as pool:
        large = None if only else pool.submit(with_many_runs)
        futures = {
            f"{name}, {tool}": [pool.submit(one_run, name, held_out, tool, seed) for seed in own]
            for name, held_out in (given | held_out_problems(only)).items()
            for tool, own in (
                ("PyVBMC", seeds[: 0 if held_out else N_PEER_SEEDS]),
                ("likelihood", seeds),
                ("error_sidak", seeds),
            )
            if own
        }
        for label, each in futures.items():
            runs, errors, ses, shifts, seconds = np.array([future.result() for future in each]).T
            found |= {
                f"{label}: real runs": runs.tolist(),
                f"{label}: error in log evidence": np.abs(errors).tolist(),
                f"{label}: se": ses.tolist(),
                f"{label}: share within two se": [np.mean(np.abs(errors) <= 2 * ses)],
                f"{label}: worst mean's error, sd": shifts.tolist(),
                f"{label}: own work, s": seconds.tolist(),
            }
    return found | (large.result() if large else {})


if __name__ == "__main__":
    print_figures(figures(sys.argv[1:]))
