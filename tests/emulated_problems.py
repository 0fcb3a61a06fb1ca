"""Simulators of two parameters in the unit square, whose answers a fine grid gives."""

import numpy as np
import pymc as pm
from scipy import stats

import pymc_falsify as pf

SIGMA, PHI = 0.05, 0.95
TRUTH = {"a": 0.6, "b": 0.4}


def smooth(a, b):
    return np.stack([np.exp(a) + b, a * b + b, np.sin(2 * a - b), 1 / (1 + a + b)], axis=-1)


def two_modes(a, b):
    """The second mode is near a = 0.1, and is the narrower."""
    bowl = 12 * (a - 0.35) ** 2 * (1.3 - a)
    return np.stack([bowl + b, bowl - b, 2 * b, np.exp(b) * bowl], axis=-1)


def jump(a, b):
    return smooth(a, b) + 0.4 * (a + 0.3 * b > 0.74)[..., None]


def oscillator(a, b):
    times = np.linspace(1, 12, 12)
    return np.exp(-0.1 * b[..., None] * times) * np.cos((1 + 20 * a[..., None]) * times)


def diverging(a, b):
    return np.where((a > 0.62)[..., None], np.nan, smooth(a, b))


def diverging_far_away(a, b):
    return np.where((a + b > 1.5)[..., None], np.nan, smooth(a, b))


def measured(simulator):
    clean = simulator(*map(np.asarray, TRUTH.values()))
    return clean + np.random.default_rng(0).normal(0, SIGMA, clean.shape)


def rule_of(term):
    return pf.Likelihood(SIGMA) if term == "likelihood" else pf.ErrorSidak(SIGMA, phi=PHI)


def model_of(forward, observed, rule):
    with pm.Model() as model:
        pf.Unfalsified(
            "y", forward(a=pm.Uniform("a", 0, 1), b=pm.Uniform("b", 0, 1)), rule, observed
        )
    return model


def grid(*counts):
    return (axis.ravel() for axis in np.meshgrid(*[(np.arange(n) + 0.5) / n for n in counts]))


def exact(simulator, observed, term):
    """The log evidence, and the means and standard deviations of a and b."""
    a, b = grid(15_000, 150) if simulator is oscillator else grid(700, 700)
    residuals = np.nan_to_num(simulator(a, b) - observed, nan=1e3)
    if term == "likelihood":
        weights = np.exp(stats.norm.logpdf(residuals, 0, SIGMA).sum(axis=1))
    else:
        bound = stats.norm.isf((1 - PHI ** (1 / len(observed))) / 2, 0, SIGMA)
        weights = 1.0 * (np.abs(residuals) <= bound).all(axis=1)
    means = np.average([a, b], axis=1, weights=weights)
    return np.log(weights.mean()), means, np.sqrt(np.diag(np.cov([a, b], aweights=weights)))


def assert_right(idata, simulator, observed, term):
    log_evidence, means, sds = exact(simulator, observed, term)
    found = pf.evidence(idata)
    assert found.se <= 0.1
    assert abs(found.log_evidence - log_evidence) < 3.5 * found.se
    assert (np.abs([idata.posterior[name].mean() for name in "ab"] - means) < 0.15 * sds).all()


class Counted:
    """A simulator as an `External` takes it, which counts its runs."""

    def __init__(self, simulator):
        self.simulator, self.count = simulator, 0

    def __call__(self, a, b):
        self.count += 1
        return self.simulator(np.asarray(a), np.asarray(b))


def table(simulator, n, seed=0):
    """Parameters and predictions on a Latin hypercube."""
    a, b = stats.qmc.LatinHypercube(2, rng=seed).random(n).T
    return {"a": a, "b": b}, simulator(a, b)
