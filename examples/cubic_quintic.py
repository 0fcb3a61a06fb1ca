"""Dasgupta and Johnson's cubic-quintic oscillator, under every rule and kernel (Tables 2-5)."""

import arviz as az
import numpy as np
import pandas as pd

import pymc_falsify as pf
from pymc_falsify import models

system, rng = models.oscillator(), np.random.default_rng(0)
times = 0.04 * np.arange(1, 126)
forces = {
    "random": pf.Signal(rng.normal(0, 10, 501), dt=0.01),
    "harmonic": pf.Signal(10 * np.sin(10 * 0.01 * np.arange(501)), dt=0.01, hold="cubic"),
}
truth = {name: system.ode.simulate(times, force, **system.true) for name, force in forces.items()}


def rms(values):
    return np.sqrt(np.mean(values**2))


measured = truth["random"] + rng.normal(0, 0.01 * rms(truth["random"]), 125)
sigma = 0.05 * rms(measured)
rules = {
    "ES": pf.ErrorSidak(sigma),
    "EB": pf.ErrorBH(sigma),
    "LS": pf.LikelihoodSidak(sigma),
    "LB": pf.LikelihoodBH(sigma),
    "k_ES": pf.ErrorSidak(sigma).kernel(),
    "k_EB": pf.ErrorBH(sigma).kernel(),
    "k_L": pf.Likelihood(sigma),
}

found, rows = {}, {}
for name, rule in rules.items():
    model = system.model(times, forces["random"], rule, measured)
    found[name] = pf.sample(model=model, random_seed=0, progressbar=name)
    posterior = found[name].posterior
    mean = {parameter: float(draws.mean()) for parameter, draws in posterior.items()}
    rows[name] = {}
    for parameter, true in system.true.items():
        error, spread = abs(mean[parameter] / true - 1), posterior[parameter].std()
        rows[name][parameter] = f"{error:.3f} ({spread / mean[parameter]:.3f})"
    for label, force in forces.items():
        averaged = pf.predict(found[name], system.response(model, times, force)).values.mean((0, 1))
        at_mean = system.ode.simulate(times, force, **mean)
        errors = [rms(x - truth[label]) / rms(truth[label]) for x in (averaged, at_mean)]
        rows[name][f"RMSE, {label}"] = "{:.3f} ({:.3f})".format(*errors)
    rows[name]["simulations"] = pf.evidence(found[name]).n_simulations

print("Relative error of each mean (sd / mean), and normalised RMSE of the mean prediction")
print("(of the prediction at the mean parameters)")
print(pd.DataFrame(rows).T.to_string())
hidden = dict.fromkeys(["point_estimate", "point_estimate_text", "credible_interval"], False)
layout = {"layout": "constrained", "figsize": (12, 6)}
figure = az.plot_dist(found, col_wrap=3, visuals=hidden, figure_kwargs=layout)
figure.add_legend("model", title="", loc="outside right upper")
figure.get_target("k5", {}).locator_params(axis="x", nbins=4)
figure.savefig("cubic_quintic.png")
