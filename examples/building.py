"""Dasgupta and Johnson's base-isolated building: six isolator classes (Tables 7-12, Figs. 17-19).

    python examples/building.py [MEASURED_QUAKE [NEW_QUAKE]]

Without records the earthquakes are synthetic. The paper's are El Centro 1940 (north-south) and
Ridgecrest 2019 (Tower 2, 90°). A file that needs them takes options after its name, as in
`elcentro.txt,units=m/s2,dt=0.02` or `CITOW2.RAW,channel=90`.
"""

import sys

import numpy as np
import pandas as pd
import pymc as pm

import pymc_falsify as pf
from pymc_falsify import models


def earthquake(number):
    """30 seconds that begin shortly before the peak."""
    if len(sys.argv) <= number:
        return models.synthetic_ground_motion(number)
    path, *words = sys.argv[number].split(",")
    options = dict(word.split("=") for word in words)
    options |= {"dt": float(options["dt"])} if "dt" in options else {}
    record = pf.read_ground_motion(path, **options)
    start = max(np.abs(record.values).argmax() - round(10 / record.dt), 0)
    return pf.Signal(record.values[start:][: round(30 / record.dt) + 1], record.dt)


def rms(values):
    return np.sqrt(np.mean(values**2))


quakes = {"measured": earthquake(1), "new": earthquake(2)}
systems = {name: models.building(name) for name in models.ISOLATORS}
actual, times = systems["bouc_wen"], 0.05 * np.arange(1, 601)
truth = {name: actual.ode.simulate(times, quake, **actual.true) for name, quake in quakes.items()}
noise = np.random.default_rng(1).standard_normal(600)
measured = truth["measured"] + 0.1 * rms(truth["measured"]) * noise
sigma = 0.15 * rms(measured)


def classes(rule):
    return {name: s.model(times, quakes["measured"], rule, measured) for name, s in systems.items()}


def quantities(model):
    """The parameters and the two responses as one vector, so that each draw is simulated once."""
    responses = [actual.response(model, times, quake) for quake in quakes.values()]
    return pm.math.concatenate([pm.math.stack([model[name] for name in actual.true]), *responses])


def errors(means):
    """Relative errors of the mean `quantities`."""
    parameters, *responses = np.split(means, len(actual.true) + np.array([0, len(times)]))
    row = abs(parameters / pd.Series(actual.true) - 1)
    for name, response in zip(quakes, responses, strict=True):
        row[f"RMSE, {name}"] = rms(response - truth[name]) / rms(truth[name])
        row[f"peak, {name}"] = abs(np.abs(response).max() / np.abs(truth[name]).max() - 1)
    return row


def posterior_errors(idata, model):
    return errors(pf.predict(idata, quantities, model).values.mean((0, 1)))


def regression_errors(rule):
    model = actual.model(times, quakes["measured"], rule, measured)
    idata = pf.sample(2000, model=model, random_seed=0, progressbar=False)
    return errors(pf.kernel_regression(idata, quantities, model)["mean"].values)


rules = {"ES": pf.ErrorSidak, "EB": pf.ErrorBH, "LS": pf.LikelihoodSidak, "LB": pf.LikelihoodBH}
rows = {}
for name, rule in rules.items():
    candidates = classes(rule(sigma, 0.9))
    found = {
        key: pf.sample_rejection(5000, model=m, random_seed=0, progressbar=False)
        for key, m in candidates.items()
    }
    print(f"\nClass probabilities under {name}")
    print(pf.compare_path(found).loc[[0.9, 0.95, 0.99]].round(3).to_string())
    pf.plot_class_probabilities(found).savefig(f"building_{name}.png")
    rows[name] = posterior_errors(found["bouc_wen"], candidates["bouc_wen"])

kernels = {
    "k_ES": pf.ErrorSidak(sigma).kernel(),
    "k_EB": pf.ErrorBH(sigma).kernel(),
    "k_L": pf.Likelihood(sigma),
}
for name, kernel in kernels.items():
    candidates = classes(kernel)
    options = {"draws": 125, "particles": 200, "thresholds": None, "progressbar": False}
    found = pf.sample_classes(candidates, random_seed=0, **options)
    print(f"\nClasses under {name}")
    print(pf.compare(found)[["log_evidence", "se", "probability", "verdict"]].round(3).to_string())
    rows[name] = posterior_errors(found["bouc_wen"], candidates["bouc_wen"])

rows["regression, k_ES"] = regression_errors(pf.ErrorSidak(sigma))
rows["regression, k_EB"] = regression_errors(pf.ErrorBH(sigma))
# k_L is so narrow that a handful of the survivors would carry it, so it is sampled directly.
rows["regression, k_L"] = regression_errors(pf.LikelihoodBH(sigma).kernel())
print("\nRelative errors of the Bouc-Wen class's means")
print(pd.DataFrame(rows).T.astype(float).round(3).to_string())
