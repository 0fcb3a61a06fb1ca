"""Linear against Duffing on the Silverbox, a measured electronic circuit.

    python examples/silverbox.py SNLS80mV.csv

The data are from Wigren and Schoukens, "Three free data sets for development and benchmarking in
nonlinear system identification", European Control Conference, 2013. PATH is that file or its
folder.
"""

import sys
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import pymc_falsify as pf

DT = 2**14 / 1e7
TRAIN, ARROW = slice(49278, 52350), slice(1000, 40500)

if len(sys.argv) != 2:
    sys.exit(__doc__)
path = Path(sys.argv[1])
record = pd.read_csv(path / "SNLS80mV.csv" if path.is_dir() else path, usecols=["V1", "V2"])
if len(record) < TRAIN.stop:
    sys.exit(f"{path} has {len(record)} samples, but the Silverbox record has 131,072.")
u, y = record["V1"].to_numpy(), record["V2"].to_numpy()


def rhs(t, state, p, u):
    y, rate = state
    spring = y + p.a2 * y**2 + p.a3 * y**3
    return rate, p.omega**2 * (p.gain * (u - p.offset) - spring) - 2 * p.zeta * p.omega * rate


ode = pf.ODE(
    rhs,
    params=["omega", "zeta", "gain", "offset", "a2", "a3", "y0", "rate0"],
    y0=lambda p: [p.y0, p.rate0],
    observe=lambda t, state, p, u: state[0],
)


def circuit(duffing):
    times = DT * np.arange(TRAIN.stop - TRAIN.start)
    with pm.Model(coords={"time": times}) as model:
        voltage = ode(
            times,
            pf.Signal(u[TRAIN], dt=DT, hold="cubic"),
            omega=pm.Uniform("omega", 200, 800),
            zeta=pm.Uniform("zeta", 0.01, 0.2),
            gain=pm.Uniform("gain", 0.5, 2),
            offset=pm.Uniform("offset", -0.02, 0.02),
            a2=pm.Uniform("a2", -1, 1) if duffing else 0,
            a3=pm.Uniform("a3", 0, 10) if duffing else 0,
            y0=pm.Uniform("y0", -0.3, 0.3),
            rate0=pm.Uniform("rate0", -130, 130),
        )
        pf.Unfalsified("y", voltage, pf.ErrorSidak(1e-3, phi=0.99), observed=y[TRAIN], dims="time")
    return model


try:
    pf.sample(model=circuit(duffing=False), particles=500, random_seed=0, progressbar="linear")
    print("The linear class survives.")
except pf.ModelFalsified as verdict:
    print(f"The linear class is falsified. {verdict}")

model = circuit(duffing=True)
idata = pf.sample(model=model, random_seed=0, progressbar="Duffing")
print(az.summary(idata, kind="stats", round_to=5))
print(pf.evidence(idata))
pf.plot_residuals(idata, model).savefig("silverbox.png")

# The arrow is a part of the record that the fit never saw, and it reaches larger amplitudes.
mean = {name: float(draws.mean()) for name, draws in idata.posterior.items()}
arrow = pf.Signal(u[: ARROW.stop], dt=DT, hold="cubic")
predicted = ode.simulate(DT * np.arange(ARROW.stop), arrow, **mean | {"y0": 0, "rate0": 0})
print(f"RMSE on the arrow: {1e3 * np.sqrt(np.mean((predicted[ARROW] - y[ARROW]) ** 2)):.3f} mV")
