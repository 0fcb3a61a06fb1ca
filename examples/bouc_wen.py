"""Ben Abdessalem, Dervilis, Wagg and Worden's second example: which Bouc-Wen exponent?

It reproduces their Fig. 8 and Tables 5 to 7.
"""

import arviz as az
import numpy as np
import pymc as pm

import pymc_falsify as pf
from pymc_falsify import models

systems = {
    n if n == "linear" else f"n={n}": models.bouc_wen(n, lambda t: 10 * pm.math.sin(3 * t))
    for n in ("linear", 1, 2, 3, 4)
}
actual, times = systems["n=2"], 0.001 * np.arange(1, 10_001)
exact = actual.ode.simulate(times, **actual.true)

classes = {name: s.model(times, None, pf.NMSE(5e-8), exact) for name, s in systems.items()}
found = pf.sample_classes(classes, draws=500, particles=500, random_seed=0)
print(pf.compare_path(found).round(4).to_string())
print(az.summary(found["n=2"], kind="stats", round_to=4))
pf.plot_class_probabilities(found).savefig("bouc_wen.png")

# White noise of these sizes cannot reach the paper's tolerances. A constant offset can, and it
# gives the paper's estimates.
rms, white = np.sqrt(np.mean(exact**2)), np.random.default_rng(0).standard_normal(10_000)
for label, noise, tolerance in (
    ("0.1% offset", 0.001, 5e-6),
    ("1% offset", 0.01, 6e-4),
    ("0.1% white noise", 0.001 * white, 1.1e-4),
    ("1% white noise", 0.01 * white, 1.1e-2),
):
    model = actual.model(times, None, pf.NMSE(tolerance), exact + rms * noise)
    idata = pf.sample(500, particles=500, model=model, random_seed=0, progressbar=label)
    print(az.summary(idata, kind="stats", round_to=4))
