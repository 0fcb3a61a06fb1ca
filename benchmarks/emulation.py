"""Real runs of a slow simulator until there is an answer: ours against PyVBMC, and our accuracy.

python benchmarks/emulation.py FOLDER [--seeds 20] [--peer-seeds 3] [--only NAME ...]

FOLDER holds slow_simulators.py and slow_simulators.json: three cheap stand-ins for slow
simulators, with their exact answers. The three others are in `emulation_problems.py`.
"""

import argparse
import json
import runpy
import time
from pathlib import Path

import numpy as np
import pymc as pm

import pymc_falsify as pf

#: The defaults were tuned on seeds below this one.
FIRST_SEED = 200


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


def report(label, rows):
    runs, errors, ses, shifts, seconds = np.array(rows).T
    print(
        f"{label:<24} runs {np.median(runs):.0f} ({runs.min():.0f} to {runs.max():.0f}), "
        f"largest error {np.abs(errors).max():.3f}, largest se {ses.max():.3f}, "
        f"within two se {(np.abs(errors) <= 2 * ses).sum()} of {len(runs)}, "
        f"worst mean {shifts.max():.3f} sd, "
        f"CPU {np.median(seconds):.1f} s (most {seconds.max():.1f})",
        flush=True,
    )
    return np.median(runs)


if __name__ == "__main__":
    from emulation_problems import held_out_problems

    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--peer-seeds", type=int, default=3)
    parser.add_argument("--only", nargs="*")
    options = parser.parse_args()
    functions = runpy.run_path(options.folder / "slow_simulators.py")
    given = json.loads((options.folder / "slow_simulators.json").read_text())
    problems = {name: (functions[name], problem) for name, problem in given.items()}
    for name, (simulator, problem) in (problems | held_out_problems(options.only)).items():
        if options.only and name not in options.only:
            continue
        seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
        medians = [
            report(f"{name}, {term}", [ours(simulator, problem, term, seed) for seed in seeds])
            for term in ("likelihood", "error_sidak")
        ]
        if name in given and options.peer_seeds:
            rows = [pyvbmc(simulator, problem, seed) for seed in seeds[: options.peer_seeds]]
            shares = np.array(medians) / report(f"{name}, PyVBMC", rows)
            print(
                f"{name}: our runs are {shares[0]:.2f} and {shares[1]:.2f} of PyVBMC's", flush=True
            )
