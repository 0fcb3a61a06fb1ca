"""Ben Abdessalem, Dervilis, Wagg and Worden's first example: cubic against cubic-quintic.

It reproduces their Fig. 2 and Tables 2 and 3.
"""

import arviz as az
import numpy as np
import pymc as pm

import pymc_falsify as pf
from pymc_falsify import models

systems = {
    spring: models.oscillator(spring, "ben_abdessalem", lambda t: 20 * pm.math.cos(10 * t))
    for spring in ("cubic", "cubic_quintic")
}
times = 0.01 * np.arange(1, 1001)
exact = systems["cubic"].ode.simulate(times, **systems["cubic"].true)
noisy = exact + np.random.default_rng(0).normal(0, 0.01 * np.sqrt(np.mean(exact**2)), 1000)

for label, data, tolerance in (("exact", exact, 0.03), ("noisy", noisy, 0.05)):
    classes = {name: s.model(times, None, pf.NMSE(tolerance), data) for name, s in systems.items()}
    found = pf.sample_classes(classes, thresholds=[100, 10, 1, 0.3, 0.1], random_seed=0)
    print(f"\nClass probabilities on {label} data")
    print(pf.compare_path(found).round(4).to_string())
    print(az.summary(found["cubic"], kind="stats", round_to=4))
    pf.plot_class_probabilities(found).savefig(f"duffing_{label}.png")
