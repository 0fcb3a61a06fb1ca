"""Dasgupta and Johnson's toy problem: every rule against φ and σ (Figs. 6-9, S2 and S3)."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm

import pymc_falsify as pf
from pymc_falsify import models

RULES = {
    "ES": pf.ErrorSidak,
    "EB": pf.ErrorBH,
    "LS": pf.LikelihoodSidak,
    "LB": pf.LikelihoodBH,
}
# The noise is Gaussian with σ = 0.05, so the last three laws are wrong.
LAWS = {
    "normal 0.05": 0.05,
    "normal 0.025": 0.025,
    "normal 0.1": 0.1,
    "Laplace 0.05": pm.Laplace.dist(0, 0.05 / np.sqrt(2)),
}
PHIS = [0.3, 0.5, 0.7, 0.9, 0.99]


def theta(falsifier):
    idata = pf.sample(2000, model=models.toy(falsifier), random_seed=0, progressbar=False)
    return idata.posterior["theta"].values.ravel()


draws = {}
for law, errors in LAWS.items():
    draws[law, "Bayes", 1.0] = theta(pf.Likelihood(errors))
    for name, rule in RULES.items():
        draws |= {(law, name, phi): theta(rule(errors, phi)) for phi in PHIS}
    for name in ("ES", "EB"):
        draws[law, f"k_{name}", 0.99] = theta(RULES[name](errors, 0.99).kernel())

table = pd.DataFrame({key: {"mean": d.mean(), "variance": d.var()} for key, d in draws.items()}).T
table.index.names = ["errors", "rule", "phi"]
print(table.query("phi >= 0.99").round(5).to_string())

figure, axes = plt.subplots(3, len(LAWS), figsize=(13, 8), sharey="row", layout="constrained")
for (law, own), (density, mean, variance) in zip(
    table.groupby("errors", sort=False), axes.T, strict=True
):
    shown = [("ES", 0.3), ("ES", 0.99), ("k_ES", 0.99), ("Bayes", 1.0)]
    for (rule, phi), colour in zip(shown, ["C4", "C5", "C6", "black"], strict=True):
        label = rule if rule == "Bayes" else f"{rule}, φ = {phi}"
        style = {"histtype": "step", "density": True, "color": colour, "label": label}
        density.hist(draws[law, rule, phi], np.linspace(0.65, 1.3, 50), **style)
    density.set(title=f"Assumed errors: {law}", xlabel="θ")
    for panel, column in ((mean, "mean"), (variance, "variance")):
        for name in RULES:
            panel.plot(own[column].xs(name, level="rule").values, marker="o", label=name)
        panel.axhline(table.loc[("normal 0.05", "Bayes", 1.0), column], color="black", ls=":")
        panel.set(xlabel="φ", xticks=range(len(PHIS)), xticklabels=PHIS)
for panel, label in zip(axes[:, 0], ["density", "mean of θ", "variance of θ"], strict=True):
    panel.set_ylabel(label)
axes[0, 0].legend(fontsize="small")
axes[2, 0].legend(title="dotted: exact Bayes")
figure.savefig("toy.png")
