"""Problems far from a smooth, single peak. Each gives a model and its log evidence."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from known_problems import normal_mass
from oscillators import CUBIC_QUINTIC, FORCED, table
from scipy import integrate, special, stats

import pymc_falsify as pf


def reach(n, phi=0.99):
    """The half-width, in standard deviations, that `ErrorSidak` allows each of n measurements."""
    return stats.norm.isf((1 - phi ** (1 / n)) / 2)


def narrow_heavy_mode(dimension=4, share=0.9, narrow=0.1):
    with pm.Model() as model:
        x = pm.Uniform("x", -5, 5, shape=dimension)
        heavy = np.log(share) + pm.logp(pm.Normal.dist(2, narrow), x).sum()
        light = np.log1p(-share) + pm.logp(pm.Normal.dist(-2, 0.3), x).sum()
        pm.Potential("y", pt.logaddexp(heavy, light))
    return model, -dimension * np.log(10)


def noisy_squares(dimension=4):
    @pf.batched
    def simulator(rng, a, size):
        return a**2 + rng.normal(0, 0.01, size)

    with pm.Model() as model:
        a = pm.Uniform("a", -5, 5, shape=dimension)
        pm.Simulator(
            "y", simulator, a, distance=pf.ErrorSidak(0.01), observed=np.full(dimension, 4.0)
        )
    mass = integrate.quad(lambda a: normal_mass((4 - a**2) / 0.01, reach(dimension)), 1.9, 2.1)[0]
    return model, dimension * np.log(2 * mass / 10)


def product_ridge():
    x = np.linspace(0.1, 1, 50)
    y = 2 * x + np.random.default_rng(0).normal(0, 0.01, 50)
    with pm.Model() as model:
        a, b = pm.Uniform("a", 0.1, 10), pm.Uniform("b", 0.1, 10)
        pm.Normal("y", a * b * x, pm.HalfNormal("s", 1), observed=y)
    slope, s = np.linspace(1.97, 2.03, 601), np.linspace(0.004, 0.025, 601)
    squares = np.square(slope[:, None] * x - y).sum(axis=1)[:, None]
    logs = -squares / (2 * s**2) - 50 * np.log(s * np.sqrt(2 * np.pi)) + stats.halfnorm.logpdf(s)
    logs += np.log(np.log(100 / slope) / 9.9**2)[:, None]
    return model, special.logsumexp(logs) + np.log((slope[1] - slope[0]) * (s[1] - s[0]))


def u_shaped_beta(shape=0.01):
    with pm.Model() as model:
        pm.Binomial("y", 10, pm.Beta("p", shape, shape), observed=10)
    return model, stats.betabinom.logpmf(10, 10, shape, shape)


def vague_gamma():
    with pm.Model() as model:
        pf.Unfalsified("y", pm.Gamma("x", 0.001, 0.001), pf.ErrorSidak(0.1), observed=0.0)
    return model, stats.gamma.logcdf(0.1 * reach(1), 0.001, scale=1000)


def vague_precision():
    """The posterior is far out in the other tail of the same prior."""
    y = np.random.default_rng(0).normal(0, 0.001, 100)
    with pm.Model() as model:
        pm.Normal("y", 0, tau=pm.Gamma("tau", 0.001, 0.001), observed=y)
    shape, rate = 0.001 + 50, 0.001 + y @ y / 2
    truth = special.gammaln(shape) - special.gammaln(0.001) - shape * np.log(rate)
    return model, truth + 0.001 * np.log(0.001) - 50 * np.log(2 * np.pi)


def sparse_dirichlet():
    counts, prior = np.array([7, 0, 0]), np.full(3, 0.001)
    with pm.Model() as model:
        pm.Multinomial("y", 7, pm.Dirichlet("p", prior), observed=counts)
    return model, stats.dirichlet_multinomial.logpmf(counts, prior, 7)


def linear_survivors(dimension):
    matrix = np.random.default_rng(0).normal(size=(dimension, dimension)) + 12 * np.eye(dimension)
    with pm.Model() as model:
        x = pm.Uniform("x", -3, 3, shape=dimension)
        pf.Unfalsified("y", matrix @ x, pf.ErrorSidak(0.1), observed=np.zeros(dimension))
    return model, dimension * np.log(0.2 * reach(dimension) / 6) - np.linalg.slogdet(matrix)[1]


def correlated_oscillator(written):
    """The same likelihood, with AR(1) errors, written in several ways."""
    rng, rho, sigma = np.random.default_rng(0), 0.9, 0.005
    force, times = pf.Signal(rng.normal(0, 10, 501), dt=0.01), np.linspace(0.02, 5, 250)
    covariance = sigma**2 * rho ** np.abs(np.subtract.outer(*[np.arange(250)] * 2))
    root = np.linalg.cholesky(covariance)
    measured = FORCED.simulate(times, force, m=1, c=0.3, k=50, k3=1000, k5=0)
    measured += root @ rng.normal(size=250)
    with pm.Model() as model:
        m, c = pm.Uniform("m", 0.1, 10), pm.Uniform("c", 0, 3)
        k, k3 = pm.Uniform("k", 5, 500), pm.Uniform("k3", 0, 10_000)
        x = FORCED(times, force, m=m, c=c, k=k, k3=k3, k5=0.0)
        if written == "MvNormal":
            pm.MvNormal("y", x, covariance, observed=measured)
        elif written == "AR":
            first, step = pm.Normal.dist(0, sigma), sigma * np.sqrt(1 - rho**2)
            law = pm.AR.dist([rho], step, init_dist=first, shape=250)
            pm.Potential("y", pm.logp(law, x - measured))
        else:
            whiten = np.linalg.inv(root)
            pf.Unfalsified("y", whiten @ x, pf.Likelihood(1.0), observed=whiten @ measured)
            return model, -np.log(np.diag(root)).sum()
    return model, 0.0


def cubic_quintic_potential(opaque):
    """An `opaque` one hides the prediction, as the peers' scalar likelihoods do."""
    data, sigma = table("cubic_quintic_data"), CUBIC_QUINTIC["sigma"]
    force = pf.Signal(table("cubic_quintic_force")["force"], dt=0.01)

    def log_likelihood(x):
        squares = (((x - data["measured"]) / sigma) ** 2).sum(axis=-1)
        return CUBIC_QUINTIC["log_peak_density"] - squares / 2

    class Opaque(pt.Op):
        gufunc_signature = "(n)->()"
        itypes, otypes = (pt.dvector,), (pt.dscalar,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = np.asarray(log_likelihood(inputs[0]))

    with pm.Model() as model:
        priors = {n: pm.Uniform(n, *ends) for n, ends in CUBIC_QUINTIC["uniform_priors"].items()}
        x = FORCED(data["t"], force, **priors)
        pm.Potential("y", Opaque()(x) if opaque else log_likelihood(x))
    return model, CUBIC_QUINTIC["results"]["Bayes"]["log_evidence"]


def unordered_mixture(count=4, free_weights=False):
    """The groups are so far apart that each labelling of them is one conjugate problem."""
    rng, sizes = np.random.default_rng(0), 20 + 5 * np.arange(count)
    groups = [rng.normal(6 * index - 9, 0.5, size) for index, size in enumerate(sizes)]
    with pm.Model() as model:
        weights = pm.Dirichlet("w", np.ones(count)) if free_weights else np.ones(count) / count
        means = pm.Normal("mu", 0, 10, shape=count)
        pm.NormalMixture("y", weights, means, 0.5, observed=np.concatenate(groups))
    truth = special.gammaln(count + 1) + sum(
        stats.multivariate_normal(cov=100 + 0.25 * np.eye(len(y))).logpdf(y) for y in groups
    )
    if not free_weights:
        return model, truth - sizes.sum() * np.log(count)
    labels = special.gammaln(sizes + 1).sum() - special.gammaln(sizes.sum() + count)
    return model, truth + labels + special.gammaln(count)


def rare_prior_component(share=1e-4):
    weights, means, widths = np.array([1 - share, share]), np.array([0, 50]), np.array([1, 0.1])
    with pm.Model() as model:
        pm.Normal("y", pm.NormalMixture("x", weights, means, widths), 5, observed=40)
    return model, np.log(weights @ stats.norm.pdf(40, means, np.hypot(widths, 5)))


def corner_angles(count=4):
    with pm.Model() as model:
        x = pm.Uniform("x", -np.pi, np.pi, shape=count)
        pm.Potential("y", (50 * (pt.cos(x - np.pi) - 1)).sum())
    return model, count * np.log(special.i0e(50))


def spike_on_a_slab(dimension=10):
    with pm.Model() as model:
        x = pm.Uniform("x", -5, 5, shape=dimension)
        parts = [pm.logp(pm.Normal.dist(0, width), x).sum() for width in (0.01, 0.3)]
        pm.Potential("y", pt.logaddexp(*parts))
    return model, np.log(2) - dimension * np.log(10)


def ring():
    with pm.Model() as model:
        x = pm.Uniform("x", -2, 2, shape=2)
        pm.Normal("y", pt.sqrt(pt.sqr(x).sum()), 1e-3, observed=1.0)
    return model, np.log(2 * np.pi / 16)


def tilted_banana(dimension=8):
    """A bare density, bent in a direction that is no parameter's own."""
    with pm.Model() as model:
        x = stats.ortho_group.rvs(dimension, random_state=0) @ pm.Uniform(
            "x", -20, 20, shape=dimension
        )
        straightened = pt.concatenate([x[:-1], x[-1:] - 0.1 * x[0] ** 2])
        widths = np.geomspace(1, 0.01, dimension)
        pm.Potential("y", pm.logp(pm.Normal.dist(0, widths), straightened))
    return model, -dimension * np.log(40)


def saturating_rates():
    """Two rates matter only where they are slow, and are flat over most of ten decades."""
    times = np.linspace(0.1, 3, 10)

    def response(first, second):
        return 1 - (np.exp(-(10**first) * times) + np.exp(-(10**second) * times)) / 2

    data = response(0.0, 4.0)
    with pm.Model() as model:
        pm.Normal(
            "y", response(pm.Uniform("a", -5, 5), pm.Uniform("b", -5, 5)), 0.005, observed=data
        )
    slow, fast = np.linspace(-0.1, 0.1, 401), np.linspace(1, 5, 2001)
    logs = stats.norm.logpdf(response(slow[:, None, None], fast[:, None]), data, 0.005).sum(axis=2)
    mass = integrate.trapezoid(integrate.trapezoid(np.exp(logs), fast), slow)
    return model, np.log(2 * mass / 100)


def eight_schools():
    """Centred, so that the effects and their spread form a funnel."""
    y, sigma = np.array([28, 8, -3, 7, -1, 1, 18, 12.0]), np.array([15, 10, 16, 11, 9, 11, 10, 18])
    with pm.Model() as model:
        effects = pm.Normal("effects", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 5), shape=8)
        pm.Normal("y", effects, sigma, observed=y)

    def density(tau):
        law = stats.multivariate_normal(cov=25 + np.diag(tau**2 + sigma**2))
        return stats.halfnorm.pdf(tau, scale=5) * law.pdf(y)

    return model, np.log(integrate.quad(density, 0, 50, epsabs=0)[0])


PROBLEMS = {
    "narrow heavy mode": narrow_heavy_mode,
    "noisy squares": noisy_squares,
    "product ridge": product_ridge,
    "U-shaped beta": u_shaped_beta,
    "vague gamma": vague_gamma,
    "vague precision": vague_precision,
    "sparse Dirichlet": sparse_dirichlet,
    "linear survivors in 20 dimensions": lambda: linear_survivors(20),
    "linear survivors in 50 dimensions": lambda: linear_survivors(50),
    "hand-written potential": lambda: cubic_quintic_potential(opaque=False),
    "opaque potential": lambda: cubic_quintic_potential(opaque=True),
    "unordered means": unordered_mixture,
    "unordered means and weights": lambda: unordered_mixture(5, free_weights=True),
    "rare prior component": rare_prior_component,
    "four corner angles": corner_angles,
    "seven corner angles": lambda: corner_angles(7),
    "spike on a slab": spike_on_a_slab,
    "ring": ring,
    "tilted banana": tilted_banana,
    "saturating rates": saturating_rates,
    "eight schools": eight_schools,
}
