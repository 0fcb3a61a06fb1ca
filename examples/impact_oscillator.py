"""Fit the gap and the restitution of a driven mass that strikes a stop.

python examples/impact_oscillator.py
"""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_falsify as pf


def rhs(t, y, p, u):
    x, v = y
    return v, 10 * pm.math.sin(5 * t) - p.c * v - p.k * x


impact = pf.Event(
    lambda t, y, p, u: (y[0], -p.restitution * y[1]),
    when=lambda t, y, p, u: y[0] - p.gap,
    direction=1,
)
TRUE = {"k": 40, "c": 0.8, "gap": 0.3, "restitution": 0.7}
ode = pf.ODE(rhs, list(TRUE), [0, 0], observe=lambda t, y, p, u: y[0], events=[impact])

times = np.linspace(0.05, 6, 120)
measured = ode.simulate(times, **TRUE) + np.random.default_rng(0).normal(0, 0.01, len(times))

with pm.Model():
    x = ode(
        times,
        k=pm.Uniform("k", 20, 60),
        c=pm.Uniform("c", 0.1, 2),
        gap=pm.Uniform("gap", 0.05, 1),
        restitution=pm.Uniform("restitution", 0, 1),
    )
    pf.Unfalsified("x", x, pf.ErrorSidak(0.01), observed=measured)
    idata = pf.sample(random_seed=0)

print("True values:", TRUE)
print(az.summary(idata, var_names=list(TRUE), kind="stats", round_to=4).to_string())

fine = np.linspace(0, 6, 1200)
survivors = {name: idata.posterior[name].values[0, :50] for name in TRUE}
plt.plot(fine, ode.simulate(fine, **survivors).T, color="C0", alpha=0.1)
plt.plot(times, measured, "k.")
plt.gca().set(xlabel="time", ylabel="displacement", title="Measurements, and 50 survivors")
plt.savefig("impact_oscillator.png")
