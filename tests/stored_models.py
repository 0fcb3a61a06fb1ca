"""The models behind the format 1 files in `tests/stored`, and the edits that tests make."""

import numpy as np
import pymc as pm

import pymc_falsify as pf

OPTIONS = {"draws": 25, "particles": 100, "random_seed": 0, "progressbar": False}
X = np.array([1.0, 2.0, 3.0])
TIMES = np.linspace(0.5, 5, 10)


def deflections(k):
    return X / k


def external(fn=deflections):
    with pm.Model() as model:
        fit = pm.Deterministic("fit", pf.External(fn, 3)(k=pm.LogNormal("k", 1, 1)))
        pf.Unfalsified("y", fit, pf.ErrorSidak(0.05), observed=X / 2)
    return model


def falsified():
    with pm.Model() as model:
        pf.Unfalsified("y", X * pm.Uniform("k", 0, 5), pf.ErrorSidak(0.05), observed=[1, 2, 2])
    return model


def decay(gain=1.0, rtol=1e-4):
    ode = pf.ODE(lambda t, y, p, u: -gain * p.rate * y, ["rate"], [1], rtol=rtol)
    with pm.Model() as model:
        predicted = ode(TIMES, rate=pm.Uniform("rate", 0.1, 2))
        pf.Unfalsified("y", predicted, pf.ErrorSidak(2e-4), observed=np.exp(-0.5 * TIMES))
    return model


def mixed(c=1.0):
    """A variable for each kind of coordinate."""
    with pm.Model() as model:
        shares, count = pm.Dirichlet("shares", np.ones(3)), pm.Poisson("count", 3)
        angle, scale = pm.VonMises("angle", 0, 1), pm.HalfNormal("scale")
        bounded = pm.Uniform("bounded", 0, 1 + scale)
        gain = pm.math.switch(pm.math.eq(count, 2), c, 1) * pm.math.switch(bounded > 0.5, c, 1)
        predicted = gain * shares * count + scale * angle + bounded
        pf.Unfalsified("y", predicted, pf.ErrorSidak(0.3), observed=X / 2)
    return model
