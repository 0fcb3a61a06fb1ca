import numpy as np
import pandas as pd
import pymc as pm
import pytest
from locations import shared
from scipy import integrate, optimize, stats

import pymc_falsify as pf

RULES = [pf.ErrorSidak, pf.ErrorBH, pf.LikelihoodSidak, pf.LikelihoodBH]
TAILS = [0.2, 0.025, 1e-4, 1e-8]


def cdf_of_sum(x, first, second):
    """Quadrature over the second law's probabilities, on a log scale towards both ends."""

    def integrand(t):
        u = np.exp(t)
        return u * (first.cdf(x - second.ppf(u)) + first.cdf(x - second.isf(u)))

    t = np.linspace(-45, np.log(0.5), 40001)
    return integrate.simpson(integrand(t), x=t)


def irwin_hall(n):
    return stats.irwinhall(n), [pm.Uniform.dist(0, 1) for _ in range(n)]


@pytest.mark.parametrize(
    ("exact", "sources"),
    [
        irwin_hall(2),
        irwin_hall(5),
        (stats.cauchy(1, 3.5), [pm.Cauchy.dist(0, 0.5), pm.Cauchy.dist(1, 3)]),
        (stats.gamma(4.5, scale=1e-9), [pm.Gamma.dist(1.5, 1e9), pm.Gamma.dist(3, 1e9)]),
        (stats.exponnorm(3e3, scale=1e-3), [1e-3, pm.Exponential.dist(scale=3)]),
        (stats.exponnorm(0.5, scale=2e9), [2e9, pm.Exponential.dist(scale=1e9)]),
        (stats.norm(1, 5), [3, pm.Normal.dist(1, 4)]),
    ],
    ids=["2 uniform", "5 uniform", "Cauchy", "gamma", "narrow normal", "wide normal", "Gaussian"],
)
def test_tails_match_closed_forms(exact, sources):
    errors = pf.combine_errors(measurement=sources)
    for tail in TAILS:
        lower, upper = errors.bounds(1 - 2 * tail)
        np.testing.assert_allclose([exact.cdf(lower), exact.sf(upper)], tail, rtol=2e-3)


def test_model_errors_are_subtracted_and_match_quadrature():
    errors = pf.combine_errors(pm.StudentT.dist(4, sigma=0.3), pm.Uniform.dist(-1, 5))
    for tail in TAILS:
        lower, upper = errors.bounds(1 - 2 * tail)
        below = cdf_of_sum(lower, stats.t(4, scale=0.3), stats.uniform(-5, 6))
        above = cdf_of_sum(-upper, stats.t(4, scale=0.3), stats.uniform(-1, 6))
        np.testing.assert_allclose([below, above], tail, rtol=2e-3)


@pytest.mark.parametrize("fraction_of", [pf.of_measured, pf.of_predicted])
def test_a_fraction_scales_with_the_signed_value(fraction_of):
    values = np.array([-300, -7, 0.3, 11, 4000])
    errors = pf.combine_errors(1, fraction_of(pm.Uniform.dist(-0.05, 0.2)))
    others = np.ones(5)
    observed, prediction = (values, others) if fraction_of is pf.of_measured else (others, values)
    lower, _ = errors.bounds(1 - 2e-3, observed=observed, prediction=prediction)
    for value, end in zip(values, lower, strict=True):
        start, stop = sorted([0.05 * value, -0.2 * value])
        uniform = stats.uniform(start, stop - start)
        assert cdf_of_sum(end, stats.norm(), uniform) == pytest.approx(1e-3, rel=3e-3)


def test_fractions_of_both_values_match_the_gaussian_closed_form():
    observed, prediction = np.array([10, np.nan, -50]), np.array([13, 1, -41])
    nearly_normal = pm.TruncatedNormal.dist(0, 0.1, lower=-1, upper=1)
    sigma = np.sqrt(0.5**2 + (0.03 * observed) ** 2 + (0.1 * prediction) ** 2)
    for law in (0.1, nearly_normal):
        errors = pf.combine_errors([0.5, pf.of_measured(0.03)], pf.of_predicted(law))
        _, upper = errors.bounds(0.999, observed=observed, prediction=prediction)
        np.testing.assert_allclose(upper, stats.norm.isf(5e-4) * sigma, rtol=3e-4)


def test_uniform_fractions_of_both_values_match_quadrature():
    observed, prediction = np.array([3.0, 40, -170, 900]), np.array([20.0, 33, -60, 1100])
    own = [1.0, pf.of_measured(pm.Uniform.dist(-0.02, 0.02))]
    errors = pf.combine_errors(own, pf.of_predicted(pm.Uniform.dist(-0.05, 0.05)))
    nodes, weights = np.polynomial.legendre.leggauss(400)
    for tail in TAILS:
        lower, _ = errors.bounds(1 - 2 * tail, observed=observed, prediction=prediction)
        for end, m, g in zip(lower, observed, prediction, strict=True):
            below = stats.norm.cdf(end - 0.02 * m * nodes[:, None] - 0.05 * g * nodes)
            assert weights @ below @ weights / 4 == pytest.approx(tail, rel=0.01)


@pytest.mark.parametrize("probability", [0.5, 0.95, 0.9999])
def test_shortest_interval_matches_direct_minimisation(probability):
    exact = stats.exponnorm(3)
    errors = pf.combine_errors([1, pm.Exponential.dist(scale=3)], interval="shortest")
    lower, upper = errors.bounds(probability)
    best = optimize.minimize_scalar(
        lambda u: exact.ppf(u + probability) - exact.ppf(u),
        bounds=(0, 1 - probability),
        options={"xatol": 1e-12},
    )
    assert exact.cdf(lower) + exact.sf(upper) == pytest.approx(1 - probability, rel=2e-3)
    assert (lower, upper - lower) == pytest.approx((exact.ppf(best.x), best.fun), abs=5e-3)


def test_shortest_interval_of_a_flat_top_is_centred():
    errors = pf.combine_errors(1e-3, pm.Uniform.dist(1, 3), interval="shortest")
    np.testing.assert_allclose(errors.bounds(0.9), [-2.9, -1.1], atol=2e-3)


def test_likelihood_is_the_density_of_the_sum():
    errors = pf.combine_errors([1, pm.Exponential.dist(scale=2)])
    residuals = np.linspace(-4, 25, 30)
    _, _, log_density = pf.Likelihood(errors).scores(residuals, 0)
    np.testing.assert_allclose(log_density, stats.exponnorm(2).logpdf(residuals), atol=2e-3)


def test_likelihood_with_a_fraction_of_the_prediction_is_normalised_over_measurements():
    likelihood = pf.Likelihood(pf.combine_errors(0.2, pf.of_predicted(pm.Uniform.dist(0, 0.3))))
    measured = np.linspace(5, 12, 500)
    log_density = likelihood.logp(np.full(500, 7.0), measured).eval(mode="FAST_COMPILE")
    assert np.trapezoid(np.exp(log_density), measured) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("interval", ["equal-tailed", "shortest"])
@pytest.mark.parametrize("rule", [pf.ErrorSidak, pf.ErrorBH])
def test_true_model_survives_with_probability_phi_under_biased_model_error(rule, interval):
    rng = np.random.default_rng(0)
    prediction, sigma, phi, n = np.array([10, -20, 35, 5, 80]), 0.4, 0.9, 2000
    truth = prediction * (1 + rng.uniform(-0.02, 0.1, (n, 5))) + rng.uniform(0.5, 2, (n, 5))
    measured = truth - rng.normal(0, sigma, (n, 5))
    model = [pm.Uniform.dist(0.5, 2), pf.of_predicted(pm.Uniform.dist(-0.02, 0.1))]
    falsifier = rule(pf.combine_errors(sigma, model, interval=interval), phi)
    survived = np.mean([falsifier.keeps(prediction, observed) for observed in measured])
    assert abs(survived - phi) < 4 * np.sqrt(phi * (1 - phi) / n)


@pytest.mark.parametrize("interval", ["equal-tailed", "shortest"])
def test_bridge_has_the_five_published_survivors(interval):
    folder = shared("data/bridge")
    runs = pd.read_excel(folder / "InitialModelSet(Structural).xlsx").iloc[:, 5:12]
    measured = pd.read_excel(folder / "Measurements(Structural).xlsx", header=None).iloc[0]
    sheets = pd.read_excel(folder / "Uncertainties(Structural).xlsx", sheet_name=None)
    ends = {name: sheet.iloc[:, 2:4].to_numpy(float) for name, sheet in sheets.items()}
    errors = pf.combine_errors(
        measurement=pm.Normal.dist(*ends.pop("Measurement").T),
        model=[pm.Uniform.dist(*np.sort(pair).T) for pair in ends.values()],
        interval=interval,
    )
    kept = pf.ErrorSidak(errors, phi=0.95).keeps(runs, measured)
    assert np.flatnonzero(kept).tolist() == [321, 322, 323, 577, 833]


def test_likelihood_rules_keep_all_that_error_rules_keep():
    errors = pf.combine_errors(np.array([0.05, 1, 3]), pm.Uniform.dist(-1, 4))
    table = np.random.default_rng(1).normal(-1.5, [2, 3, 5], (20000, 3))
    es, eb, ls, lb = (rule(errors, 0.9).keeps(table, np.zeros(3)) for rule in RULES)
    assert 0.1 < es.mean() < ls.mean() < 0.9
    assert ls[es].all() and lb[eb].all()


@pytest.mark.parametrize("rule", RULES)
def test_a_term_agrees_with_the_numpy_methods(rule):
    errors = pf.combine_errors(pf.of_measured(0.02), [pm.Uniform.dist(-1, 2), pf.of_predicted(0.1)])
    falsifier, observed, slopes = rule(errors).kernel(), [10, np.nan, 31], np.array([1, 2, 3])
    with pm.Model() as model:
        pf.Unfalsified("y", pm.Flat("k") * slopes, falsifier, observed=observed)
    logp = model.compile_logp(mode="FAST_COMPILE")
    expected = falsifier.scores(np.outer([10, 11, 30], slopes), observed)[2]
    assert np.isfinite(expected).tolist() == [True, True, False]
    np.testing.assert_allclose([logp({"k": k}) for k in (10.0, 11.0, 30.0)], expected)


def test_predictive_draws_add_the_model_error():
    errors = pf.combine_errors(pf.of_measured(0.01), pf.of_predicted(pm.Uniform.dist(0.1, 0.2)))
    with pm.Model():
        y = pf.Unfalsified("y", [100, -200], pf.ErrorSidak(errors), observed=[115, np.nan])
    draws = pm.draw(y, 1000, random_seed=0, mode="FAST_COMPILE")
    spread = np.array([3.11, 6.21])
    assert (np.abs(draws.mean(axis=0) - [115, -230]) < 4 * spread / np.sqrt(1000)).all()
    np.testing.assert_allclose(draws.std(axis=0), spread, rtol=0.08)


def test_combined_errors_follow_set_data():
    with pm.Model():
        top = pm.Data("top", 1.0)
        errors = pf.combine_errors(model=[pm.Uniform.dist(0, top), pm.Uniform.dist(0, top)])
        before = errors.bounds(0.9)
        pm.set_data({"top": 3.0})
    np.testing.assert_allclose(errors.bounds(0.9), 3 * np.array(before), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.combine_errors(), "at least one source"),
        (lambda: pf.combine_errors(1, interval="hdi"), "'equal-tailed' or 'shortest'"),
        (lambda: pf.combine_errors(np.ones(2), np.ones(3)), r"\(2,\), \(3,\)"),
        (lambda: pf.combine_errors(1, pm.Uniform.dist(2, 1)), "lower bound must be below"),
        (lambda: pf.of_measured(0.1).bounds(0.9), "pass observed="),
        (lambda: pf.ErrorSidak(pf.of_measured(0.1)).keeps([1, 1], [1, 0]), r"observed\[1\] is 0"),
        (lambda: pf.combine_errors(np.ones(3000), pm.Laplace.dist(0, 1)).bounds(0.9), "limit is"),
    ],
)
def test_bad_sources_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
