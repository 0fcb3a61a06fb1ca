"""A model that is too stiff: a Gaussian likelihood misses the truth, and falsification holds it.

python examples/biased_errors.py

A simply supported beam is loaded at midspan. The model leaves out shear and the give of the
supports, so the beam deflects more than predicted: by up to 15%, the engineer reckons.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm

import pymc_falsify as pf

SPAN, LOAD, INERTIA = 10.0, 100e3, 2e-3  # m, N, m⁴
TRUE_MODULUS, NOISE = 200.0, 0.02  # GPa, mm
positions = np.linspace(0.5, 9.5, 19)


def deflection(modulus):
    """In mm, at each sensor."""
    x = np.minimum(positions, SPAN - positions)
    return 1e3 * LOAD * x * (3 * SPAN**2 - 4 * x**2) / (48e9 * INERTIA) / modulus


rng = np.random.default_rng(1)
left_out = rng.uniform(0, 0.15, positions.size)
measured = deflection(TRUE_MODULUS) * (1 + left_out) + rng.normal(0, NOISE, positions.size)

with pm.Model():
    modulus = pm.Uniform("modulus", 150, 250)
    pm.Normal("deflection", deflection(modulus), pm.HalfNormal("sigma", 1), observed=measured)
    gaussian = pf.sample(random_seed=1, progressbar=False)

errors = pf.combine_errors(measurement=NOISE, model=pf.of_predicted(pm.Uniform.dist(0, 0.15)))
with pm.Model():
    modulus = pm.Uniform("modulus", 150, 250)
    pf.Unfalsified("deflection", deflection(modulus), pf.ErrorSidak(errors, 0.99), measured)
    falsification = pf.sample(random_seed=1, progressbar=False)

draws = {
    "Gaussian likelihood": gaussian.posterior["modulus"].values.ravel(),
    "falsification": falsification.posterior["modulus"].values.ravel(),
}
ranges = pd.DataFrame(
    [
        np.quantile(draws["Gaussian likelihood"], [0.005, 0.995]),
        np.quantile(draws["falsification"], [0, 1]),
    ],
    index=["Gaussian likelihood, 99% interval", "falsification, survivors at φ = 0.99"],
    columns=["lower", "upper"],
)
ranges["holds the truth"] = ranges.eval("lower <= @TRUE_MODULUS <= upper")
print(f"Young's modulus is {TRUE_MODULUS:g} GPa.", ranges.round(1), sep="\n")

figure, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
for label, values in draws.items():
    ax.hist(values, bins=30, density=True, alpha=0.6, label=label)
ax.axvline(TRUE_MODULUS, color="black", linestyle="--", label="truth")
ax.set(xlabel="Young's modulus (GPa)", ylabel="posterior density")
figure.legend(loc="outside upper center", ncols=3, frameon=False)
figure.savefig("biased_errors.png")
