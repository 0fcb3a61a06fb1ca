"""Narrow and symmetric modes, thin ridges, polytopes, opaque likelihoods and extreme priors."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pymc as pm
import pytest
from hard_problems import (
    PROBLEMS,
    corner_angles,
    correlated_oscillator,
    cubic_quintic_potential,
    linear_survivors,
    narrow_heavy_mode,
    noisy_squares,
    product_ridge,
    unordered_mixture,
)
from measured_problems import stat5, tanks
from oscillators import FORCED, cubic_quintic
from small_models import assert_evidence, run

import pymc_falsify as pf
from pymc_falsify.graph.target import Target
from pymc_falsify.inference.estimate import Estimate
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.options import Settings
from pymc_falsify.inference.pipeline import History, infer
from pymc_falsify.inference.smc.replicates import replicate

slow = pytest.mark.slow
COSTLY = {"linear survivors in 50 dimensions", "unordered means and weights", "opaque potential"}


def simulations(model, seeds, **options):
    runs = [run(model, random_seed=seed, **options) for seed in seeds]
    return np.median([pf.evidence(idata).n_simulations for idata in runs])


@pytest.mark.parametrize("name", [pytest.param(n, marks=[slow] * (n in COSTLY)) for n in PROBLEMS])
def test_the_evidence_is_right(name):
    model, truth = PROBLEMS[name]()
    idata = run(model)
    assert_evidence(idata, truth)
    assert pf.evidence(idata).se < 0.05


@slow
@pytest.mark.parametrize("problem", [narrow_heavy_mode, noisy_squares])
def test_no_seed_loses_a_mode(problem):
    model, truth = problem()
    for seed in range(20):
        assert_evidence(run(model, random_seed=seed), truth)


@pytest.mark.parametrize("n_attempts", [1, 2])
def test_replicates_measure_the_evidence_from_a_poor_proposal(n_attempts):
    model, truth = linear_survivors(6)
    evaluator = Evaluator(Target(model), np.random.default_rng(0))
    settings = Settings(draws=500, chains=4, particles=500, thresholds=[])
    start = infer(evaluator, settings, History()).estimate
    narrow = [replace(c, components=c.components.scaled(1, 0.7)) for c in start.proposal.charts]
    start = replace(start, proposal=replace(start.proposal, charts=tuple(narrow)))
    final = Level.final(evaluator.target)
    attempts = [replicate(evaluator, final, start, settings, i) for i in range(n_attempts)]
    found = reduce(Estimate.pooled_with, attempts)
    assert abs(found.log_evidence - truth) <= 4 * found.se < 0.4
    draws, chains = found.chains(4, 500, 0, evaluator.rng)
    assert final.contains(draws).all() and all(0 < c.effective_size <= 500 for c in chains)


def test_a_simulators_noise_is_not_taken_for_many_modes():
    @pf.batched
    def simulator(rng, mean, spread, size):
        return rng.normal(mean, spread, size)

    data = np.random.default_rng(0).normal(1, 2, 200)
    with pm.Model() as model:
        parameters = pm.Normal("mean", 0, 5), pm.HalfNormal("spread", 5)
        pm.Simulator("y", simulator, *parameters, sum_stat="sort", epsilon=1, observed=data)
    idata = run(model, draws=100)
    assert abs(idata.posterior["mean"].mean() - data.mean()) < 4 * 0.16 / np.sqrt(200)
    assert pf.evidence(idata).n_simulations < 100_000


def test_a_narrow_mode_is_found_beyond_twelve_dimensions():
    model, truth = narrow_heavy_mode(16, share=0.5, narrow=0.2)
    idata = run(model, draws=250)
    assert_evidence(idata, truth)
    assert abs((idata.posterior["x"][..., 0] > 0).mean() - 0.5) < 4 * np.sqrt(0.25 / 500)


def test_symmetric_modes_get_equal_shares_and_do_not_multiply_the_cost():
    """Twelve angles have 4,096 modes, and cost about what any twelve parameters do."""
    model, truth = corner_angles(12)
    idata = run(model)
    assert_evidence(idata, truth)
    shares = (idata.posterior["x"] > 0).mean(["chain", "draw"])
    assert np.abs(shares - 0.5).max() < 4 * np.sqrt(0.25 / 2000)
    assert pf.evidence(idata).n_simulations < 200_000


def test_every_order_of_a_mixtures_means_is_drawn():
    means = run(unordered_mixture()[0]).posterior["mu"].values.reshape(-1, 4)
    counts = np.unique(np.argsort(means, axis=1), axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert np.abs(counts - 4000 / 24).max() < 4 * np.sqrt(2 * 4000 / 24)


def test_a_ridge_is_sampled_from_end_to_end():
    idata = run(product_ridge()[0])
    # Along the ridge, log a is uniform between log 0.2 and log 10.
    assert abs(np.log(idata.posterior["a"]).median() - np.log(2) / 2) < 4 * 1.96 / np.sqrt(2000)
    assert pf.evidence(idata).n_simulations < 500_000


def test_survivors_in_twenty_dimensions_take_under_a_million_simulations():
    assert simulations(linear_survivors(20)[0], [1]) < 1_000_000


@pytest.mark.parametrize("written", ["MvNormal", "AR"])
def test_a_likelihood_costs_the_same_however_it_is_written(written):
    whitened, log_jacobian = correlated_oscillator("whitened")
    expected = pf.evidence(run(whitened))
    found = pf.evidence(run(correlated_oscillator(written)[0], random_seed=1))
    error = found.log_evidence - expected.log_evidence - log_jacobian
    assert abs(error) <= 4 * np.hypot(found.se, expected.se)
    assert found.n_simulations <= 1.5 * expected.n_simulations


@slow
def test_a_potential_costs_about_what_a_likelihood_does_and_less_than_nautilus_if_opaque():
    known = simulations(cubic_quintic("Bayes"), range(5), draws=250)
    assert simulations(cubic_quintic_potential(False)[0], range(5), draws=250) <= 1.5 * known
    assert simulations(cubic_quintic_potential(True)[0], range(5), draws=250) < 54_000


def test_a_verdict_of_falsified_costs_at_most_twice_what_survivors_do():
    rng = np.random.default_rng(0)
    force, times = pf.Signal(rng.normal(0, 10, 501), dt=0.01), np.linspace(0.04, 5, 125)
    noise, spent = rng.normal(0, 0.005, 125), {}
    for k3 in (0, 1000):
        measured = FORCED.simulate(times, force, m=1, c=0.3, k=50, k3=k3, k5=0) + noise
        with pm.Model() as linear:
            m, c, k = pm.Uniform("m", 0.1, 10), pm.Uniform("c", 0, 3), pm.Uniform("k", 5, 500)
            x = FORCED(times, force, m=m, c=c, k=k, k3=0.0, k5=0.0)
            pf.Unfalsified("x", x, pf.ErrorSidak(0.005), observed=measured)
        options = {"thresholds": None, "random_seed": 0, "progressbar": False}
        spent[k3] = pf.evidence(pf.sample_classes({"linear": linear}, **options)["linear"])
    assert spent[1000].log_evidence == -np.inf < spent[0].log_evidence
    assert spent[1000].n_simulations <= 2 * spent[0].n_simulations


@pytest.mark.parametrize("rule", [pf.ErrorSidak(0.49), pf.Likelihood(0.49)])
def test_chaos_is_named_soon(rule):
    def lorenz(t, y, p, u):
        return p.s * (y[1] - y[0]), y[0] * (p.r - y[2]) - y[1], y[0] * y[1] - p.b * y[2]

    ode, times = pf.ODE(lorenz, ["s", "r", "b"], y0=[1, 0, 0]), np.arange(1.0, 31)
    with pm.Model() as model:
        s, r, b = pm.Uniform("s", 5, 15), pm.Uniform("r", 20, 35), pm.Uniform("b", 1, 4)
        measured = ode.simulate(times, s=10, r=28, b=2.66)
        pf.Unfalsified("y", ode(times, s=s, r=r, b=b), rule, observed=measured)
    with pytest.raises(pf.NotConverged, match="chaotic") as caught:
        run(model)
    assert caught.value.result.sample_stats["n_simulations"].sum() < 50_000


@slow
def test_the_leaky_tanks_have_survivors():
    rule = pf.ErrorSidak(0.2, phi=0.95)
    model = tanks("leaky", rule)
    idata = run(model)
    assert pf.evidence(idata).n_simulations < 500_000
    assert rule.keeps(pf.predict(idata, "level", model), idata.observed_data["level"]).all()


@slow
def test_an_optimum_on_two_bounds_has_a_posterior():
    idata = run(tanks("full"))
    assert pf.evidence(idata).n_simulations < 500_000
    assert idata.posterior["k1"].median() < 0.01 and idata.posterior["k5"].median() > 1.9


@slow
def test_five_seeds_agree_on_rates_with_ten_decades_of_prior():
    model = stat5()
    found = [pf.evidence(run(model, random_seed=seed)) for seed in range(5)]
    logs, errors = np.array([(each.log_evidence, each.se) for each in found]).T
    assert (np.abs(logs - logs.mean()) <= 4 * errors).all()
    assert pf.best_fit(model, 0).log_likelihood == pytest.approx(-138.222, abs=0.05)
