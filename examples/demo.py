"""Falsify a Duffing oscillator against noisy measurements of itself."""

import arviz as az
import numpy as np
import pymc as pm

import pymc_falsify as pf


def rhs(t, y, p, u):
    x, v = y
    return v, (u - p.c * v - p.k * x - p.k3 * x**3) / p.m


ode = pf.ODE(rhs, params=["m", "c", "k", "k3"], y0=[0, 0], observe=lambda t, y, p, u: y[0])

rng = np.random.default_rng(0)
force = pf.Signal(rng.normal(0, 10, 501), dt=0.01)
times = np.linspace(0.04, 5, 125)
measured = ode.simulate(times, force, m=1, c=0.3, k=50, k3=1000) + rng.normal(0, 0.005, 125)

with pm.Model(coords={"time": times}) as model:
    m = pm.Uniform("m", 0.1, 10)
    c = pm.Uniform("c", 0, 3)
    k = pm.Uniform("k", 5, 500)
    k3 = pm.Uniform("k3", 0, 10_000)
    x = ode(times, force, m=m, c=c, k=k, k3=k3)
    pf.Unfalsified("x", x, pf.ErrorSidak(0.005, phi=0.99), observed=measured, dims="time")
    idata = pf.sample(random_seed=0)

print(az.summary(idata, kind="stats"))
found = pf.evidence(idata)
print(
    f"log evidence {found.log_evidence:.2f} ± {found.se:.2f}, {found.n_simulations:,} simulations"
)
pf.plot_fit(idata, model).savefig("demo.png")
print("Saved demo.png")
