"""Our results beside exact Bayes, and inside ArviZ."""

import json
import runpy
import zipfile

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from locations import ROOT, shared
from oscillators import CUBIC_QUINTIC, NAMES, cubic_quintic
from scipy import stats
from small_models import LINE, polynomial, run

import pymc_falsify as pf


def normal_draws(mean, sd, seed):
    values = np.random.default_rng(seed).normal(mean, sd, (4, 5000))
    return xr.DataTree.from_dict({"posterior": xr.Dataset({"x": (("chain", "draw"), values)})})


def test_shift_ratio_and_overlap_match_their_closed_forms():
    found = {
        "base": normal_draws(0, 2, 0),
        "moved": normal_draws(2, 2, 1),
        "far": normal_draws(50, 1, 2),
    }
    table = pf.compare_posteriors(found, "base").droplevel("parameter")
    np.testing.assert_allclose(table["shift"][:2], [0, 1], atol=0.04)
    np.testing.assert_allclose(table["sd_ratio"], [1, 1, 0.5], atol=0.03)
    np.testing.assert_allclose(table["overlap"], [1, 2 * stats.norm.sf(0.5), 0], atol=0.02)


def test_vectors_get_a_row_per_label_and_simulations_are_counted():
    ours = run(polynomial(1))
    table = pf.compare_posteriors({"ours": ours}, run(polynomial(1, pf.Likelihood(0.05))))
    assert list(table.loc["ours"].index) == ["coefficients[0]", "coefficients[1]"]
    assert set(table["n_simulations"]) == {pf.evidence(ours).n_simulations}


def test_arviz_summarises_plots_and_checks_a_result():
    model = polynomial(1)
    idata = run(model, draws=200)
    with model:
        idata.update(pm.sample_prior_predictive(50, random_seed=0))
        pm.sample_posterior_predictive(
            idata, extend_inferencedata=True, progressbar=False, random_seed=0
        )
    assert az.summary(idata)["r_hat"].astype(float).max() < 1.02
    np.testing.assert_allclose(
        idata.posterior_predictive["y"].mean(["chain", "draw"]), LINE, atol=0.1
    )
    for plot in (az.plot_dist, az.plot_forest, az.plot_pair, az.plot_ppc_dist):
        assert plot(idata).viz["figure"].item().axes
    assert (
        az.plot_ppc_dist(idata, group="prior_predictive", num_samples=10).viz["figure"].item().axes
    )
    plt.close("all")


def test_loo_of_an_exact_result_matches_the_closed_form():
    model = polynomial(1, pf.Likelihood(0.05))
    idata = pm.compute_log_likelihood(run(model), model=model, progressbar=False)
    design = np.array(model.coords["time"])[:, None] ** [0, 1]
    precision = np.linalg.inv(4 * design @ design.T + 0.05**2 * np.eye(12))
    variance = 1 / np.diag(precision)
    expected = stats.norm.logpdf(precision @ LINE * variance, 0, np.sqrt(variance)).sum()
    assert az.loo(idata).elpd == pytest.approx(expected, abs=0.15)


def test_chains_start_at_distinct_draws():
    model = polynomial(1, pf.Likelihood(0.05))
    idata = run(model)
    starts = [start["coefficients"] for start in pf.start_from(idata, 6, model=model)["initvals"]]
    assert len(np.unique(starts, axis=0)) == 6
    assert np.isin(starts, idata.posterior["coefficients"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_nuts_started_from_a_result_matches_exact_bayes(seed):
    expected = CUBIC_QUINTIC["results"]["Bayes"]
    with cubic_quintic("Bayes") as model:
        start = pf.start_from(run(model, random_seed=seed))
        idata = pm.sample(2000, **start, random_seed=seed, progressbar=False)
    assert az.rhat(idata).dataset.to_dataarray().max() <= 1.01
    for name in NAMES:
        draws, sd = idata.posterior[name], expected["sd"][name]
        assert abs(draws.mean() - expected["mean"][name]) <= 0.15 * sd
        assert abs(draws.std() / sd - 1) <= 0.15


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["pf.sample", "pymc", "nutpie"])
def test_lynx_and_hare_match_the_published_stan_posterior(sampler):
    folder = shared("data/lynx_hare")
    archive = zipfile.ZipFile(folder / "hudson_lynx_hare-lotka_volterra.json.zip")
    chains = json.loads(archive.read(archive.namelist()[0]))
    stan = np.array([np.concatenate([chain[name] for chain in chains]) for name in chains[0]])
    example = runpy.run_path(ROOT / "examples" / "lynx_hare.py")
    with example["lotka_volterra"](example["read_pelts"](folder)) as model:
        idata = run(model)
        if sampler != "pf.sample":
            start = pf.start_from(idata, nuts_sampler=sampler)
            idata = pm.sample(3500, **start, random_seed=0, progressbar=False)
    names = ["alpha", "beta", "gamma", "delta", "start", "sigma"]
    ours = np.vstack([idata.posterior[name].stack(s=["chain", "draw"]) for name in names])
    assert az.summary(idata, var_names=names)["ess_bulk"].astype(float).min() >= 2000
    if sampler == "pf.sample":
        assert idata.sample_stats["effective_size"].sum() >= 2000
    assert (np.abs(ours.mean(1) - stan.mean(1)) <= 0.1 * stan.std(1)).all()
    np.testing.assert_allclose(ours.std(1), stan.std(1), rtol=0.1)


@pytest.mark.slow
def test_robertsons_rates_are_recovered_from_noisy_data():
    from scipy.integrate import solve_ivp

    def kinetics(t, y, p, u=None):
        slow, back, fast = p.k1 * y[0], p.k3 * y[1] * y[2], p.k2 * y[1] ** 2
        return back - slow, slow - back - fast, fast

    true, times = {"k1": 0.04, "k2": 3e7, "k3": 1e4}, np.logspace(-4, 5, 30)
    rates = type("Rates", (), true)
    exact = solve_ivp(
        kinetics, (0, 1e5), [1, 0, 0], "Radau", times, args=[rates], rtol=1e-9, atol=1e-16
    ).y.T
    sigma = 0.02 * exact.max(axis=0)
    measured = exact + sigma * np.random.default_rng(0).normal(size=exact.shape)
    ode = pf.ODE(kinetics, params=list(true), y0=[1, 0, 0])
    with pm.Model() as model:
        priors = {name: pm.LogNormal(name, np.log(value) + 1, 1.5) for name, value in true.items()}
        pf.Unfalsified("y", ode(times, **priors), pf.Likelihood(sigma), observed=measured)
    posterior = run(model, draws=250).posterior
    for name, value in true.items():
        assert abs(posterior[name].mean() - value) <= 4 * posterior[name].std() <= 0.4 * value
