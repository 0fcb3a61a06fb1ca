import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats
from small_models import LINE, TIMES, polynomial

import pymc_falsify as pf


def smallest_worst_residual(degree):
    design, ones = TIMES[:, None] ** np.arange(degree + 1), np.ones((12, 1))
    limits = np.block([[design, -ones], [-design, -ones]])
    costs = np.eye(degree + 2)[-1]
    return optimize.linprog(costs, limits, np.r_[LINE, -LINE], bounds=(None, None))


@pytest.mark.parametrize(("degree", "sigma"), [(0, 0.3), (1, 0.05), (1, 0.012), (3, 0.02)])
def test_the_widening_and_phi_are_those_of_the_linear_programme(degree, sigma):
    fit = pf.best_fit(polynomial(degree, pf.ErrorSidak(sigma, 0.9)), random_seed=0)
    worst = smallest_worst_residual(degree).fun / sigma
    assert fit.widening == pytest.approx(worst / stats.norm.isf((1 - 0.9 ** (1 / 12)) / 2), 2e-3)
    assert fit.phi == pytest.approx((1 - 2 * stats.norm.sf(worst)) ** 12, rel=0.03)
    assert fit.parameters["coefficients"].shape == (degree + 1,)
    assert fit.n_simulations < 10_000


@pytest.mark.parametrize("rule", [pf.ErrorBH, pf.LikelihoodSidak])
def test_the_class_survives_just_above_that_phi_and_not_below(rule):
    fit = pf.best_fit(polynomial(1, rule(0.015, 0.5)), random_seed=0)
    prediction = TIMES[:, None] ** [0, 1] @ fit.parameters["coefficients"]
    odds = fit.phi / (1 - fit.phi) * np.array([0.99, 1.01])
    assert [rule(0.015, phi).keeps(prediction, LINE) for phi in odds / (1 + odds)] == [False, True]


def test_under_a_likelihood_it_is_least_squares_whatever_the_prior_prefers():
    with pm.Model() as model:
        line = pm.Normal("a", 0, 0.1) + pm.Normal("b", 0, 0.5) * TIMES
        pm.Normal("y", line, pm.HalfNormal("sigma", 1), observed=LINE)
    fit, (b, a) = pf.best_fit(model, random_seed=0), np.polyfit(TIMES, LINE, 1)
    sigma = np.std(a + b * TIMES - LINE)
    assert fit.parameters == pytest.approx({"a": a, "b": b, "sigma": sigma}, rel=0.02)
    assert fit.log_likelihood == pytest.approx(
        stats.norm.logpdf(a + b * TIMES, LINE, sigma).sum(), abs=0.01
    )
    assert fit.widening is None and fit.phi is None


def test_a_rule_without_phi_still_has_a_widening():
    fit = pf.best_fit(polynomial(1, pf.NMSE(0.1)), random_seed=0)
    lowest = 100 * np.polyfit(TIMES, LINE, 1, full=True)[1][0] / 12 / LINE.var()
    assert fit.widening == pytest.approx(np.sqrt(lowest / 0.1), 1e-3)
    assert fit.phi is None


def test_a_budget_that_ends_first_gives_no_fit():
    with pytest.raises(pf.NotConverged, match="max_simulations"):
        pf.best_fit(polynomial(1), max_simulations=2100)
