"""The papers' oscillators on the reference data, written out as a user would."""

import numpy as np
import pymc as pm
from locations import REFERENCE, reference

import pymc_falsify as pf

CUBIC_QUINTIC, SECOND_PAPER = reference("cubic_quintic"), reference("abc_smc")
NAMES = ["m", "c", "k", "k3", "k5"]


def table(name):
    return np.genfromtxt(REFERENCE / f"{name}.csv", delimiter=",", names=True)


def forced(t, y, p, u):
    x, v = y
    return v, (u - p.c * v - p.k * x - p.k3 * x**3 - p.k5 * x**5) / p.m


def harmonic(t, y, p, u):
    return forced(t, y, p, 20 * pm.math.cos(10 * t))


FORCED, HARMONIC = (
    pf.ODE(rhs, params=NAMES, y0=[0, 0], observe=lambda t, y, p, u: y[0])
    for rhs in (forced, harmonic)
)


def rule_named(name, errors, phi):
    """The term that the reference files call `name`."""
    rules = {
        "ES": pf.ErrorSidak,
        "EB": pf.ErrorBH,
        "LS": pf.LikelihoodSidak,
        "LB": pf.LikelihoodBH,
    }
    if name == "Bayes":
        return pf.Likelihood(errors)
    rule = rules[name[-2:]](errors, phi)
    return rule.kernel() if name.startswith("k_") else rule


def cubic_quintic(term):
    data, force = table("cubic_quintic_data"), table("cubic_quintic_force")["force"]
    rule = rule_named(term, CUBIC_QUINTIC["sigma"], CUBIC_QUINTIC["phi"])
    with pm.Model() as model:
        priors = {n: pm.Uniform(n, *ends) for n, ends in CUBIC_QUINTIC["uniform_priors"].items()}
        x = FORCED(data["t"], pf.Signal(force, dt=0.01), **priors)
        pf.Unfalsified("x", x, rule, observed=data["measured"])
    return model


def duffing(rule, quintic=False, column="exact"):
    """The second paper's first example."""
    data, ends = table("duffing_data"), SECOND_PAPER["example_1"]["uniform_priors"]
    with pm.Model() as model:
        priors = {name: pm.Uniform(name, *ends[name]) for name in NAMES[: 4 + quintic]}
        x = HARMONIC(data["t"], **{"k5": 0.0, **priors})
        pf.Unfalsified("x", x, rule, observed=data[column])
    return model
