"""Two measured tanks that no class describes exactly, from a first fit to bands on a test record.

python examples/tanks.py FOLDER

FOLDER holds dataBenchmark.csv of the cascaded tanks benchmark, by Schoukens, Mattsson, Wigren and
Noël (doi:10.4121/12960104). The best published grey-box model has a test RMSE of 0.18 V.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm

import pymc_falsify as pf

if len(sys.argv) != 2:
    sys.exit(__doc__)
if not (path := Path(sys.argv[1], "dataBenchmark.csv")).is_file():
    sys.exit(f"There is no {path}.")
data = pd.read_csv(path)
times = 4.0 * np.arange(len(data))
pump, test_pump = (pf.Signal(data[name], dt=4, hold="zero") for name in ("uEst", "uVal"))

FULL = 10
COEFFICIENTS = ["k1", "k2", "k3", "k4", "k5", "l1", "l2", "l3"]
START = {"upper": (0, 10), "lower": (3, 7), "offset": (-2, 2)}
PLAIN = dict.fromkeys(["k1", "k2", "k3", "k4"], (0, 0.2))
LEAKY = {"l1": (0, 0.03), "k2": (-0.1, 0.2), "k3": (0, 0.3), "k4": (0, 0.1), "k5": (0, 6)}
LEAKY |= {"l2": (-0.03, 0.05), "l3": (-0.05, 0.03)}
PRIORS = {"plain": PLAIN, "overflow": PLAIN | {"k5": (0, 2)}, "leaky": LEAKY}


def tanks(fills):
    def rhs(t, y, p, u):
        upper, lower = y
        root_upper, root_lower = pm.math.sqrt(pm.math.maximum(y, 0))
        rise = p.k4 * u - p.k1 * root_upper - p.l1 * upper
        net = p.k2 * root_upper + p.l2 * upper - p.k3 * root_lower - p.l3 * lower
        if not fills:
            return rise, net
        spills = (upper >= FULL) & (rise > 0)
        net += pm.math.switch(spills, p.k5 * rise, 0)
        return pm.math.switch(spills, 0, rise), pm.math.switch((lower >= FULL) & (net > 0), 0, net)

    return pf.ODE(
        rhs,
        params=[*COEFFICIENTS, *START],
        y0=lambda p: [p.upper, p.lower],
        observe=lambda t, y, p, u: pm.math.minimum(y[1] + p.offset, FULL),
    )


odes = {"plain": tanks(fills=False)} | dict.fromkeys(["overflow", "leaky"], tanks(fills=True))


def level(name, model, signal):
    values = {key: model.named_vars.get(key, 0) for key in [*COEFFICIENTS, *START]}
    return odes[name](times, signal, **values)


def build(name, errors):
    with pm.Model(coords={"time": times}) as model:
        for key, bounds in (PRIORS[name] | START).items():
            pm.Uniform(key, *bounds)
        rule = errors()
        pf.Unfalsified("level", level(name, model, pump), rule, observed=data["yEst"], dims="time")
    return model, rule


def on_test_record(name, result, model, rule):
    band = pf.bands(pf.predict(result, level(name, model, test_pump), model), 0.9, errors=rule)
    rmse = np.sqrt(np.mean((band["mean"].values - data["yVal"]) ** 2))
    covered = data["yVal"].between(band["lower"].values, band["upper"].values).mean()
    print(f"{name}: test RMSE {rmse:.3f} V (published 0.18); 90% bands cover {covered:.1%}")
    return band


print("How wide must the errors be for each class to survive at phi = 0.95?")
for name in PRIORS:
    fit = pf.best_fit(build(name, lambda: pf.ErrorSidak(0.1, phi=0.95))[0], random_seed=0)
    print(f"{name}: sigma = {0.1 * fit.widening:.2f} V, after {fit.n_simulations:,} simulations")

print("\nUnder independent errors, every class fails the check:")
built = {name: build(name, lambda: pf.Likelihood(pm.HalfNormal("sigma"))) for name in PRIORS}
options = {"draws": 250, "random_seed": 0, "progressbar": False}
found = pf.sample_classes({name: model for name, (model, _) in built.items()}, **options)
print(pf.compare(found)[["log_evidence", "se", "residuals"]].to_string())
print(pf.check_residuals(found["leaky"]).to_string())
on_test_record("leaky", found["leaky"], *built["leaky"])
pf.plot_residual_checks(found["leaky"], built["leaky"][0]).savefig("tanks_checks.png")


def correlated():
    return pf.Likelihood(pf.autoregressive(pm.HalfNormal("sigma"), pm.Uniform("rho", 0, 1)))


print("\nThe best class under autoregressive errors:")
model, rule = build("leaky", correlated)
result = pf.sample(model=model, **options)
table = pf.compare({"independent": found["leaky"], "autoregressive": result})
print(table[["log_evidence", "se", "residuals"]].to_string())
band = on_test_record("leaky", result, model, rule)

figure, ax = plt.subplots(figsize=(9, 4), layout="constrained")
ax.fill_between(times, band["lower"], band["upper"], alpha=0.4, label="90% of new measurements")
ax.plot(times, data["yVal"], color="0.15", linewidth=1, label="test record")
ax.set(xlabel="time (s)", ylabel="level (V)")
ax.legend()
figure.savefig("tanks_bands.png")
