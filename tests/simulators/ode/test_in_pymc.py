"""Stock PyMC samplers over the Op, at default tolerances."""

import json
import zipfile

import arviz as az
import numpy as np
import pymc as pm
import pytest
from locations import reference, shared
from ode_systems import BOUNDS, CUBIC_QUINTIC, DATA, DECAY, FORCE, ROBERTSON, TIMES, TRUE

import pymc_falsify as pf

pytestmark = pytest.mark.filterwarnings("error:.*(object mode|Cannot cache)")
QUIET = {"progressbar": False, "random_seed": 1}


def decay_model():
    """A model, and its posterior mean and standard deviation by quadrature."""
    times = np.arange(1, 6)
    observed = np.exp(-0.5 * times) + np.random.default_rng(0).normal(0, 0.02, 5)
    with pm.Model() as model:
        pm.Normal("y", DECAY(times, rate=pm.Uniform("rate", 0, 2)), 0.02, observed=observed)
    grid = np.linspace(0, 2, 20001)
    weights = np.exp(-0.5 * np.sum(((np.exp(-np.outer(grid, times)) - observed) / 0.02) ** 2, 1))
    mean = np.average(grid, weights=weights)
    return model, mean, np.sqrt(np.average((grid - mean) ** 2, weights=weights))


SAMPLERS = {
    "fork": lambda: pm.sample(chains=2, cores=2, nuts_sampler="pymc", mp_ctx="fork", **QUIET),
    "spawn": lambda: pm.sample(chains=2, cores=2, nuts_sampler="pymc", mp_ctx="spawn", **QUIET),
    "nutpie": lambda: pm.sample(chains=2, nuts_sampler="nutpie", **QUIET),
    "smc": lambda: pm.sample_smc(1000, chains=2, cores=2, **QUIET),
}


@pytest.mark.parametrize(
    "name", ["fork", *(pytest.param(n, marks=pytest.mark.slow) for n in ("spawn", "nutpie", "smc"))]
)
def test_stock_samplers_match_quadrature(name):
    model, mean, sd = decay_model()
    with model:
        draws = SAMPLERS[name]().posterior["rate"]
    # Four standard errors at 500 effective draws.
    assert abs(draws.mean() - mean) < 0.18 * sd
    assert abs(draws.std() / sd - 1) < 0.13


@pytest.mark.slow
def test_find_map_recovers_robertsons_rates_from_noisy_data():
    times, true = np.geomspace(1e-4, 1e5, 40), {"a": 0.04, "b": 3e7, "c": 1e4}
    noise = np.random.default_rng(0).normal(0, 0.01, (40, 3))
    with pm.Model():
        rates = {name: pm.LogNormal(name, np.log(3 * value), 2) for name, value in true.items()}
        observed = np.log(ROBERTSON.simulate(times, **true)) + noise
        pm.Normal("y", pm.math.log(ROBERTSON(times, **rates)), 0.01, observed=observed)
        best = pm.find_MAP(progressbar=False)
    np.testing.assert_allclose([best[name] for name in true], [*true.values()], rtol=0.02)


def assert_matches(idata, means, sds, ess, within=0.1):
    summary = az.summary(idata, var_names=list(means), round_to="none")
    assert (summary["ess_bulk"] >= ess).all()
    assert (summary["r_hat"] <= 1.01).all()
    for name in means:
        assert abs(summary["mean"][name] - means[name]) < within * sds[name]
        assert abs(summary["sd"][name] / sds[name] - 1) < within


@pytest.mark.slow
def test_nuts_matches_the_cubic_quintic_posterior():
    setup = reference("cubic_quintic")
    with pm.Model():
        x = CUBIC_QUINTIC(TIMES, FORCE, **{n: pm.Uniform(n, *ends) for n, ends in BOUNDS.items()})
        pm.Normal("x", x, setup["sigma"], observed=DATA["measured"])
        idata = pm.sample(
            2500,
            chains=2,
            initvals=TRUE,
            target_accept=0.95,
            init="adapt_full",
            nuts_sampler="pymc",
            **QUIET,
        )
    exact = setup["results"]["Bayes"]
    assert_matches(idata, exact["mean"], exact["sd"], ess=500, within=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_nuts_matches_stan_on_lynx_and_hare(sampler):
    def read(name):
        with zipfile.ZipFile(shared(f"data/lynx_hare/{name}.zip")) as archive:
            return json.loads(archive.read(name))

    data, stan = read("hudson_lynx_hare.json"), read("hudson_lynx_hare-lotka_volterra.json")
    names = ["alpha", "beta", "gamma", "delta", "u0", "v0", "sigma_u", "sigma_v"]
    draws = {
        name: np.concatenate([chain[key] for chain in stan])
        for name, key in zip(names, stan[0], strict=True)
    }
    ode = pf.ODE(
        lambda t, y, p, u: ((p.alpha - p.beta * y[1]) * y[0], (p.delta * y[0] - p.gamma) * y[1]),
        names[:6],
        lambda p: (p.u0, p.v0),
    )
    means = {name: values.mean() for name, values in draws.items()}
    with pm.Model() as model:
        for name, mu, sigma in zip(names, [1, 0.05] * 2, [0.5, 0.05] * 2, strict=False):
            pm.TruncatedNormal(name, mu, sigma, lower=0)
        for name in names[4:6]:
            pm.LogNormal(name, np.log(10), 1)
        sigma = pm.math.stack([pm.LogNormal(name, -1, 1) for name in names[6:]])
        z = ode([0, *data["ts"]], **{name: model[name] for name in names[:6]})
        pm.LogNormal("y", pm.math.log(z), sigma, observed=[data["y_init"], *data["y"]])
        # From a jittered start, a chain may linger at a wrong period.
        unjittered = {"compile_kwargs": {"jitter_rvs": set()}}
        options = {"init": "adapt_diag"} if sampler == "pymc" else unjittered
        idata = pm.sample(4000, chains=4, initvals=means, nuts_sampler=sampler, **options, **QUIET)
    assert_matches(idata, means, {name: values.std() for name, values in draws.items()}, ess=2000)
