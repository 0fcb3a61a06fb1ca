"""Any PyMC model, and the traps that stock SMC falls into."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from known_problems import normal_mass, sidak
from scipy import integrate, special, stats
from small_models import assert_evidence, polynomial, run

import pymc_falsify as pf

RULE = pf.ErrorSidak(0.05, 0.95)
REACH = 0.05 * sidak(1)


class HalfT:
    def cdf(self, x):
        return 2 * stats.t.cdf(x, 3) - 1


@pytest.mark.parametrize(
    ("prior", "law"),
    [
        (lambda: pm.Beta("x", 0.5, 0.5), stats.beta(0.5, 0.5)),
        (lambda: pm.LogNormal("x", 0, 3), stats.lognorm(3)),
        (lambda: pm.Cauchy("x", 100, 1), stats.cauchy(100)),
        (lambda: pm.TruncatedNormal("x", 0, 1, lower=0.9), stats.truncnorm(0.9, np.inf)),
        (lambda: pm.Truncated("x", pm.Laplace.dist(0, 1), 0, None), stats.expon()),
        (lambda: pm.Truncated("x", pm.StudentT.dist(3), 0, None), HalfT()),
        (lambda: pm.VonMises("x", 0, 1), stats.vonmises(1)),
        (lambda: pm.Normal("x", initval=50.0), stats.norm()),
        (lambda: pm.NormalMixture("x", [0.5, 0.5], [0, 0], [1, 1]), stats.norm()),
    ],
)
def test_evidence_is_the_prior_mass_that_survives(prior, law):
    with pm.Model() as model:
        pf.Unfalsified("y", prior(), RULE, observed=0.95)
    assert_evidence(run(model), np.log(law.cdf(0.95 + REACH) - law.cdf(0.95 - REACH)))


def test_an_ordered_prior_is_normalised():
    with pm.Model() as model:
        x = pm.Normal("x", shape=3, transform=pm.distributions.transforms.ordered)
        pf.Unfalsified("y", x, RULE, observed=[-1, 0, 1])
    truth = np.log(6 * normal_mass(np.array([-1, 0, 1]), 0.05 * sidak(3)).prod())
    assert_evidence(run(model), truth)


def test_counts_keep_their_type_and_law():
    with pm.Model() as model:
        n = pm.Poisson("n", 30)
        pm.Binomial("y", n, 0.5, observed=22)
    idata = run(model)
    assert idata.posterior["n"].dtype.kind == "i"
    assert_evidence(idata, stats.poisson(15).logpmf(22))
    assert abs(idata.posterior["n"].mean() - 37) < 4 * np.sqrt(15 / 2000)


def test_an_index_into_a_prior_never_goes_out_of_range():
    with pm.Model() as model:
        k = pm.DiscreteUniform("k", 0, 2)
        pf.Unfalsified("y", pm.Normal("x", pt.constant([0.0, 1, 2])[k]), RULE, observed=2.0)
    assert_evidence(run(model), np.log(normal_mass(np.arange(3), REACH).mean()))


def test_invalid_parameters_affect_no_other_particle():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.Normal("sigma", 0.3, 1), observed=[0.5, -1.0])
    mass = integrate.quad(
        lambda s: stats.norm.pdf(s, 0.3) * stats.norm.pdf([0.5, 1], 0, s).prod(), 0, 9
    )
    assert_evidence(run(model), np.log(mass[0]))


def test_a_prior_draw_with_an_invalid_parameter_affects_no_other():
    with pm.Model() as model:
        pm.Normal("x", 0, pm.Normal("sigma", 2, 1))
    assert_evidence(run(model, draws=100, particles=200), stats.norm.logcdf(2))


def test_a_likelihood_far_sharper_than_the_prior_is_reached():
    """The first useful β is 1e-18, and the posterior is 1e-9 wide."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x"), 1e-9, observed=0.3)
    idata = run(model)
    assert_evidence(idata, stats.norm.logpdf(0.3))
    assert idata.posterior["x"].std() == pytest.approx(1e-9, rel=0.1)


def test_nothing_depends_on_a_parameters_units():
    def draws(unit):
        with pm.Model() as model:
            x, z = pm.Normal("x", 0, unit), pm.Uniform("z", -1, 1)
            pf.Unfalsified("y", pt.stack([x / unit + z, z**3]), RULE, observed=[1, 0.2])
        return run(model).posterior["x"].values / unit

    np.testing.assert_allclose(draws(2.0**-30), draws(2.0**30), rtol=1e-4)


def test_data_dims_and_deterministics_reach_the_result():
    with pm.Model(coords={"sensor": ["left", "right"]}) as model:
        gain = pm.Data("gain", [1.0, 2.0], dims="sensor")
        reading = pm.Deterministic("reading", gain * pm.HalfNormal("x"), dims="sensor")
        pf.Unfalsified("y", reading, RULE, observed=pm.Data("d", [1.0, 2.0]), dims="sensor")
        first = run(model)
        pm.set_data({"gain": [2.0, 4.0]})
        second = run(model)
    assert first.posterior["reading"].sizes == {"chain": 4, "draw": 1000, "sensor": 2}
    np.testing.assert_allclose(
        first.posterior["reading"].sel(sensor="right"), 2 * first.posterior["x"]
    )
    np.testing.assert_array_equal(first.observed_data["y"].sel(sensor="right"), 2)
    np.testing.assert_array_equal(second.constant_data["gain"], [2, 4])
    assert second.posterior["x"].mean() == pytest.approx(0.5, abs=0.01)


def test_a_multi_index_labels_a_result_that_can_be_saved(tmp_path):
    places = pd.MultiIndex.from_product([["north", "south"], [1, 2]])
    with pm.Model(coords={"place": places}) as model:
        pf.Unfalsified("y", pm.Normal("x", dims="place"), RULE, observed=np.ones(4), dims="place")
    idata = run(model, draws=50, particles=200)
    idata.to_netcdf(tmp_path / "result.nc")
    assert idata.posterior["place"][-1] == "south, 2"


def test_terms_added_in_one_potential_are_tempered_separately():
    tight = pf.ErrorSidak(1e-4, 0.95)
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        pm.Potential("both", tight.logp(x[0], 0.5) + tight.logp(x[1], -1.0) - 2)
    assert_evidence(run(model), np.log(normal_mass(np.array([0.5, 1]), 1e-4 * sidak(1))).sum() - 2)


def test_a_term_that_is_switched_off_does_not_bind():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("y", pt.switch(x > 0, RULE.logp(x, 1.0), 0))
    assert_evidence(run(model), np.log(0.5 + normal_mass(1, REACH)))


@pytest.mark.parametrize("uses_size", [True, False])
def test_a_stochastic_simulator_gives_each_particle_its_own_noise(uses_size):
    noises, shapes = [], set()

    def simulator(rng, x, size):
        shapes.add(np.shape(x))
        noises.append(rng.normal(size=size if uses_size else 20))
        return x + noises[-1]

    data = np.linspace(0, 1, 20)
    with pm.Model() as model:
        pm.Simulator("y", simulator, pm.Normal("x"), distance=RULE, sum_stat="mean", observed=data)
    idata = run(model, draws=250)
    spread = np.sqrt(1 + 1 / 20)
    assert_evidence(idata, np.log(normal_mass(0.5 / spread, REACH / spread)))
    assert len({noise[0] for noise in noises}) == len(noises) == pf.evidence(idata).n_simulations
    assert shapes == {()}


def test_a_simulator_with_a_stock_distance_and_a_python_statistic_works():
    def simulator(rng, x, size):
        return x + 0.1 * rng.normal(size=size)

    def first(values):
        return np.asarray(values, dtype=float)[0]

    with pm.Model() as model:
        pm.Simulator("y", simulator, pm.Normal("x"), sum_stat=first, epsilon=0.2, observed=[1.0, 9])
    truth = stats.norm.logpdf(1, 0, np.sqrt(1.05)) + np.log(0.2 * np.sqrt(2 * np.pi))
    assert_evidence(run(model, draws=250), truth)


def test_an_exact_likelihood_has_its_bayesian_evidence():
    model = polynomial(1, pf.Likelihood(0.05))
    design = np.array(model.coords["time"])[:, None] ** [0, 1]
    law = stats.multivariate_normal(cov=4 * design @ design.T + 0.05**2 * np.eye(12))
    idata = run(model)
    assert_evidence(idata, law.logpdf(idata.observed_data["y"]))


def test_logistic_regression_has_its_bayesian_evidence():
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("x", 0, 30), observed=[1, 1, 0])
    mass = integrate.quad(
        lambda x: stats.norm.pdf(x, 0, 30) * special.expit([x, x, -x]).prod(), -40, 40
    )
    assert_evidence(run(model), np.log(mass[0]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pm.Flat("x"), "improper prior"),
        (lambda: pm.Normal("y", observed=1.0), "no free variables"),
        (lambda: pm.Normal("x", shape=501), "limit is 500"),
        (lambda: pm.Simulator("y", lambda rng, size: np.ones(size)), "unobserved"),
    ],
)
def test_a_model_that_cannot_be_sampled_is_refused_by_name(build, message):
    with pm.Model() as model:
        build()
    with pytest.raises(ValueError, match=message):
        run(model)


@pytest.mark.parametrize(
    "options",
    [
        {"draws": 0},
        {"chains": 1.5},
        {"particles": 3},
        {"cores": 0},
        {"max_simulations": -1},
        {"unsolved": "skip"},
        {"draws": 10**9},
        {"thresholds": [0.5]},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        run(polynomial(1), **options)


def test_a_stray_random_variable_in_a_prediction_is_refused():
    with pm.Model() as model:
        stray = pm.Normal.dist()
        pf.Unfalsified("y", pm.Uniform("x") + stray, pf.ErrorSidak(0.1), observed=0.5)
    with pytest.raises(ValueError, match="Random variables detected"):
        pf.sample(model=model, progressbar=False)
