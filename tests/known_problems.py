"""Problems whose evidence is known in closed form or by quadrature.

Each function returns a model and its true log evidence.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import integrate, special, stats

import pymc_falsify as pf

PHI = 0.95


def sidak(n):
    """The half-width, in standard deviations, that f_ES allows each of n measurements."""
    return stats.norm.isf((1 - PHI ** (1 / n)) / 2)


def normal_mass(centre, half_width):
    return stats.norm.cdf(centre + half_width) - stats.norm.cdf(centre - half_width)


def needle():
    half_width = 0.5 * 1e-10 ** (1 / 4)
    with pm.Model() as model:
        x = pm.Uniform("x", 0, 1, shape=4)
        rule = pf.ErrorSidak(half_width / sidak(4), PHI)
        pf.Unfalsified("y", x, rule, observed=[0.2, 0.7, 0.4, 0.9])
    return model, np.log(1e-10)


def needle_with_uniform_errors():
    width = 1e-10 ** (1 / 4) / PHI ** (1 / 4)
    with pm.Model() as model:
        x = pm.Uniform("x", 0, 1, shape=4)
        rule = pf.ErrorSidak(pm.Uniform.dist(-0.2 * width, 0.8 * width), PHI)
        pf.Unfalsified("y", x, rule, observed=[0.2, 0.7, 0.4, 0.9])
    return model, np.log(1e-10)


def two_terms_in_different_units():
    with pm.Model() as model:
        a, b = pm.Normal("a"), pm.Normal("b", shape=2)
        pf.Unfalsified("pascal", 1e8 * a, pf.ErrorSidak(1e4, PHI), observed=1.5e8)
        pm.Potential("metre", pf.ErrorSidak(1e-8, PHI).logp(1e-6 * b, np.array([5e-7, -1e-6])))
    masses = [normal_mass(1.5, 1e-4 * sidak(1)), *normal_mass(np.array([0.5, -1]), 0.01 * sidak(2))]
    return model, np.log(masses).sum()


def two_modes():
    """Nine tenths of the mass lie at x > 0."""
    with pm.Model() as model:
        x, z = pm.Uniform("x", -10, 10), pm.Normal("z", shape=2)
        folded = pt.switch(x > 0, x - 5, 9 * (x + 5))
        rule = pf.ErrorSidak(0.01, PHI)
        pf.Unfalsified("y", pt.concatenate([folded[None], z]), rule, observed=np.zeros(3))
    half_width = 0.01 * sidak(3)
    return model, np.log(2 * half_width * (1 + 1 / 9) / 20 * normal_mass(0, half_width) ** 2)


def curved_ridge():
    with pm.Model() as model:
        a, b = pm.Normal("a"), pm.Normal("b")
        pf.Unfalsified("y", b - a**2, pf.ErrorSidak(1e-3, PHI), observed=-1.0)
    mass = integrate.quad(
        lambda a: stats.norm.pdf(a) * normal_mass(a**2 - 1, 1e-3 * sidak(1)), -6, 6
    )
    return model, np.log(mass[0])


def plateau():
    """The prediction saturates over 99% of the prior."""
    with pm.Model() as model:
        x = pm.Uniform("x", -1, 1, shape=2)
        radius = pt.minimum(pt.abs(x - 0.3).max(), 0.1)
        pf.Unfalsified("y", radius, pf.ErrorSidak(1e-3 / sidak(1), PHI), observed=0.0)
    return model, np.log(1e-6)


def against_a_bound():
    with pm.Model() as model:
        x = pm.Uniform("x", 0, 1, shape=3)
        pm.Normal("y", x, 0.01, observed=[-0.03, 1.02, 0.5])
    return model, np.log(stats.norm.sf(3) * stats.norm.sf(2))


def ball(dimension):
    data = np.linspace(-1, 1, dimension)
    with pm.Model() as model:
        x = pm.Normal("x", shape=dimension)
        pf.Unfalsified("y", x, pf.LikelihoodSidak(0.1, PHI), observed=data)
    radius = 0.1 * sidak(dimension) * np.sqrt(dimension)
    return model, stats.ncx2.logcdf(radius**2, dimension, data @ data)


def box(dimension, tilted=False):
    """No mixture fits a tilted box, so it is measured by independent populations."""
    data = np.linspace(-1, 1, dimension)
    rotation = stats.ortho_group.rvs(dimension, random_state=0) if tilted else np.eye(dimension)
    with pm.Model() as model:
        x = pm.Normal("x", shape=dimension)
        pf.Unfalsified("y", rotation @ x, pf.ErrorSidak(0.2, PHI), observed=data)
    return model, np.log(normal_mass(data, 0.2 * sidak(dimension))).sum()


def regression(dimension):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(80, dimension))
    data = design @ rng.normal(size=dimension) + rng.normal(size=80)
    with pm.Model() as model:
        pm.Normal("y", design @ pm.Normal("x", shape=dimension), 1, observed=data)
    return model, stats.multivariate_normal(cov=design @ design.T + np.eye(80)).logpdf(data)


INDEX_PRIOR, INDEX_MEANS = np.array([0.5, 0.3, 0.2]), np.array([-2.0, 0.0, 1.5])


def discrete_index():
    with pm.Model() as model:
        k, mu = pm.Categorical("k", INDEX_PRIOR), pm.Normal("mu", INDEX_MEANS, 1)
        pf.Unfalsified("y", mu[k], pf.ErrorSidak(0.01, PHI), observed=1.0)
    return model, np.log(INDEX_PRIOR @ normal_mass(1 - INDEX_MEANS, 0.01 * sidak(1)))


def tiny_and_huge():
    with pm.Model() as model:
        small, large = pm.Normal("small", 0, 1e-9), pm.Normal("large", 0, 1e9)
        prediction = pt.stack([1e9 * small + 1e-9 * large, 1e9 * small - 1e-9 * large]) / np.sqrt(2)
        pf.Unfalsified("y", prediction, pf.ErrorSidak(0.01, PHI), observed=[1.0, 0.5])
    return model, np.log(normal_mass(np.array([1, 0.5]), 0.01 * sidak(2))).sum()


def partly_nan():
    """30% of the prior predicts NaN, right up to the survivors."""
    with pm.Model() as model:
        x = pm.Uniform("x", -0.3, 0.7)
        pf.Unfalsified("y", pt.sqrt(x), pf.ErrorSidak(0.01, PHI), observed=0.01)
    return model, 2 * np.log(0.01 + 0.01 * sidak(1))


def stochastic_simulator():
    @pf.batched
    def noisy(rng, mean, size):
        return mean + 0.3 * rng.standard_normal(size)

    data = np.array([0.9, 1.2])
    with pm.Model() as model:
        pm.Simulator("y", noisy, pm.Normal("x"), distance=pf.ErrorSidak(0.1, PHI), observed=data)

    def density(x):
        return stats.norm.pdf(x) * normal_mass((data - x) / 0.3, 0.1 * sidak(2) / 0.3).prod()

    return model, np.log(integrate.quad(density, -3, 5)[0])


def simplex_and_hierarchy():
    counts, prior = np.array([12, 3, 25]), np.array([1.0, 2.0, 0.7])
    with pm.Model() as model:
        pm.Multinomial("counts", 40, pm.Dirichlet("p", prior), observed=counts)
        spread = pm.HalfNormal("spread", 1)
        pm.Normal("y", pm.Normal("effect", 0, spread, shape=3), 0.3, observed=[1.0, -1.5, 0.4])

    def density(s):
        marginal = stats.norm.pdf([1, -1.5, 0.4], 0, np.hypot(s, 0.3)).prod()
        return stats.halfnorm.pdf(s) * marginal

    truth = stats.dirichlet_multinomial.logpmf(counts, prior, 40)
    return model, truth + np.log(integrate.quad(density, 0, 10)[0])


def kernel_beside_a_likelihood():
    with pm.Model() as model:
        x = pm.Normal("x")
        pf.Unfalsified("a", x, pf.ErrorSidak(0.05, PHI).kernel(), observed=1.0)
        pm.Normal("b", x, 0.02, observed=1.08)

    def density(x):
        kernel = special.erfc(abs(x - 1) / 0.05 / np.sqrt(2))
        return stats.norm.pdf(x) * kernel * stats.norm.pdf(1.08, x, 0.02)

    reach = 0.05 * sidak(1)
    return model, np.log(integrate.quad(density, 1 - reach, 1 + reach, points=[1])[0])


def many_modes(rule, as_potential=False):
    """Three sines, each of which meets its measurement at several angles: 32 modes in all."""
    ends, data = np.pi * np.array([4, 4, 2]), np.array([0.3, -0.5, 0.7])
    with pm.Model() as model:
        sines = pt.sin(pm.Uniform("x", 0, ends))
        if as_potential:
            pm.Potential("y", pm.logp(pm.Normal.dist(sines, 0.01), data).sum())
        else:
            pf.Unfalsified("y", sines, rule, observed=data)
    if not rule.exact:
        widths = np.arcsin(data + 0.01 * sidak(3)) - np.arcsin(data - 0.01 * sidak(3))
        return model, np.log(widths / np.pi).sum()
    angles = np.linspace(-np.pi / 2, np.pi / 2, 20_001)
    densities = stats.norm.pdf(np.sin(angles), data[:, None], 0.01)
    return model, np.log(integrate.trapezoid(densities, angles) / np.pi).sum()


def interchangeable_sinusoids(count):
    """Any of `count` frequencies can play any part, among many wrong local optima."""
    times, true = np.arange(60), np.array([0.5, 1.4, 2.3])[:count]
    data = np.sin(times[:, None] * true).sum(axis=1) + np.random.default_rng(0).normal(0, 0.1, 60)
    with pm.Model() as model:
        frequencies = pm.Uniform("w", 0, np.pi, shape=count)
        prediction = pt.sin(times[:, None] * frequencies).sum(axis=1)
        pf.Unfalsified("y", prediction, pf.Likelihood(0.1), observed=data)
    offsets = np.linspace(-0.004, 0.004, 25)
    grid = true + np.stack(np.meshgrid(*[offsets] * count), axis=-1).reshape(-1, count)
    logs = stats.norm.logpdf(np.sin(times[:, None] * grid[:, None]).sum(axis=2), data, 0.1)
    cell = count * np.log((offsets[1] - offsets[0]) / np.pi)
    return model, special.logsumexp(logs.sum(axis=1)) + cell + special.gammaln(count + 1)


PROBLEMS = {
    "needle": needle,
    "needle with uniform errors": needle_with_uniform_errors,
    "two terms": two_terms_in_different_units,
    "two modes": two_modes,
    "curved ridge": curved_ridge,
    "plateau": plateau,
    "against a bound": against_a_bound,
    "ball in 20 dimensions": lambda: ball(20),
    "box in 20 dimensions": lambda: box(20),
    "tilted box in 20 dimensions": lambda: box(20, tilted=True),
    "regression in 50 dimensions": lambda: regression(50),
    "box in 50 dimensions": lambda: box(50),
    "discrete index": discrete_index,
    "tiny and huge": tiny_and_huge,
    "partly NaN": partly_nan,
    "stochastic simulator": stochastic_simulator,
    "simplex and hierarchy": simplex_and_hierarchy,
    "kernel beside a likelihood": kernel_beside_a_likelihood,
}
