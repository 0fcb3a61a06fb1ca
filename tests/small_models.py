"""Models that sample in a fraction of a second."""

import numpy as np
import pymc as pm

import pymc_falsify as pf

TIMES = np.linspace(0, 1, 12)
LINE = 0.5 + 2 * TIMES + 0.05 * np.sin(40 * TIMES)


def polynomial(degree, rule=None, data=LINE):
    with pm.Model(coords={"time": TIMES, "power": range(degree + 1)}) as model:
        coefficients = pm.Normal("coefficients", 0, 2, dims="power")
        curve = TIMES[:, None] ** np.arange(degree + 1) @ coefficients
        pf.Unfalsified("y", curve, rule or pf.ErrorSidak(0.05, 0.9), observed=data, dims="time")
    return model


def run(model, **options):
    return pf.sample(**{"model": model, "random_seed": 0, "progressbar": False, **options})


def assert_evidence(idata, truth):
    found = pf.evidence(idata)
    assert abs(found.log_evidence - truth) <= 4 * found.se
