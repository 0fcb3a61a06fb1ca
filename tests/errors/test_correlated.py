"""Correlated, shared and prediction-dependent errors, against NumPy draws and SciPy densities."""

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, linalg, stats
from small_models import assert_evidence

import pymc_falsify as pf
from pymc_falsify.errors import kalman
from pymc_falsify.errors.api import as_law
from pymc_falsify.errors.simulation import simulate_measurements
from pymc_falsify.graph.batching import BatchFunction

RULES = [pf.ErrorSidak, pf.ErrorBH, pf.LikelihoodSidak, pf.LikelihoodBH]
PYTHON = "FAST_COMPILE"
N = 8
G = np.array([10.0, 14, -9, 22, 30, 12, 18, -25])
WIDTHS = np.linspace(0.5, 2, N)
GAPS = np.array([0, np.nan, 0, 0, np.nan, np.nan, 0, 0])
U = pm.Uniform.dist


def ar_covariance(sigma, rho, n=N):
    """From the impulse response, and so independent of the Levinson recursion and the filter."""
    from scipy.signal import lfilter

    response = lfilter([1], [1, *-np.atleast_1d(rho)], np.eye(1, 4000)[0])
    lags = np.array([response[k:] @ response[: 4000 - k] for k in range(n)])
    return np.outer(sigma * np.ones(n), sigma * np.ones(n)) * linalg.toeplitz(lags / lags[0])


COV = ar_covariance(WIDTHS, [0.6, 0.3])[np.ix_(*[[3, 0, 6, 1, 7, 2, 5, 4]] * 2)]
#: Each Gaussian law, with the mean and covariance that it states for the prediction G.
GAUSSIAN = {
    "AR(1)": (lambda: pf.autoregressive(0.5, 0.9), 0, ar_covariance(0.5, 0.9)),
    "AR(3)": (
        lambda: pf.autoregressive(WIDTHS, [1.2, -0.7, 0.2]),
        0,
        ar_covariance(WIDTHS, [1.2, -0.7, 0.2]),
    ),
    "AR(2) and noise": (
        lambda: pf.combine_errors(0.2, pf.autoregressive(1, [0.5, 0.4])),
        0,
        ar_covariance(1, [0.5, 0.4]) + 0.04 * np.eye(N),
    ),
    "relative AR(1)": (
        lambda: pf.of_predicted(pf.autoregressive(0.1, 0.7)),
        0,
        ar_covariance(0.1 * G, 0.7),
    ),
    "MvNormal": (lambda: pm.MvNormal.dist(WIDTHS, COV), WIDTHS, COV),
    "MvNormal, noise and shared": (
        lambda: pf.combine_errors(0.3, [pm.MvNormal.dist(1, COV), pf.shared(2.0)]),
        -1,
        COV + 0.09 * np.eye(N) + 4,
    ),
    "two shared": (
        lambda: pf.combine_errors(WIDTHS, [pf.shared(3.0), pf.shared(pf.of_predicted(0.2))]),
        0,
        np.diag(WIDTHS**2) + 9 + 0.04 * np.outer(G, G),
    ),
    "function": (
        lambda: pf.combine_errors(0.5, lambda g: pm.Normal.dist(0.1 * g + 1, 0.05 * abs(g))),
        -(0.1 * G + 1),
        np.diag(0.25 + (0.05 * G) ** 2),
    ),
    "correlated function": (
        lambda: lambda g: pf.autoregressive(0.1 * abs(g), 0.8),
        0,
        ar_covariance(0.1 * np.abs(G), 0.8),
    ),
}
#: Other laws, each with NumPy draws of prediction − measurement for the prediction G.
OTHERS = {
    "MvStudentT": (
        lambda: pm.MvStudentT.dist(4, mu=WIDTHS, scale=COV),
        lambda rng, n: stats.multivariate_t(WIDTHS, COV, 4).rvs(n, rng),
    ),
    "shared uniform": (
        lambda: pf.combine_errors(0.05, pf.shared(U(-WIDTHS, 3 * WIDTHS))),
        lambda rng, n: rng.normal(0, 0.05, (n, N)) - rng.uniform(-1, 3, (n, 1)) * WIDTHS,
    ),
    "one draw, scaled": (
        lambda: pf.combine_errors(0.1, U(-0.05, 0.2) * G),
        lambda rng, n: rng.normal(0, 0.1, (n, N)) - rng.uniform(-0.05, 0.2, (n, 1)) * G,
    ),
    "shared skewed and heavy": (
        lambda: pf.combine_errors(
            pm.StudentT.dist(3, sigma=0.3),
            [pf.shared(pm.Exponential.dist(1)), pf.shared(pf.of_predicted(U(-0.1, 0.2)))],
        ),
        lambda rng, n: (
            0.3 * rng.standard_t(3, (n, N))
            - rng.exponential(1, (n, 1))
            - rng.uniform(-0.1, 0.2, (n, 1)) * G
        ),
    ),
    "all uniform": (
        lambda: pf.combine_errors(U(-0.1, 0.1), [pf.shared(U(0, 2)), pf.shared(U(0, WIDTHS))]),
        lambda rng, n: (
            rng.uniform(-0.1, 0.1, (n, N))
            - rng.uniform(0, 2, (n, 1))
            - rng.uniform(0, 1, (n, 1)) * WIDTHS
        ),
    ),
    "AR(1) and uniform": (
        lambda: pf.combine_errors(pf.autoregressive(0.5, 0.9), U(-1, 2)),
        lambda rng, n: (
            rng.multivariate_normal(np.zeros(N), ar_covariance(0.5, 0.9), n)
            - rng.uniform(-1, 2, (n, N))
        ),
    ),
    "uniform function": (
        lambda: pf.combine_errors(0.2, lambda g: U(0.1 * g - 1, 0.1 * g + 0.1 * abs(g))),
        lambda rng, n: (
            rng.normal(0, 0.2, (n, N)) - rng.uniform(0.1 * G - 1, 0.1 * G + 0.1 * abs(G), (n, N))
        ),
    ),
    "Laplace function": (
        lambda: lambda g: pm.Laplace.dist(0.1 * g, 0.05 * abs(g)),
        lambda rng, n: rng.laplace(0.1 * G, 0.05 * abs(G), (n, N)),
    ),
}


def law_and_draws(name, n):
    rng = np.random.default_rng(0)
    if name in OTHERS:
        return OTHERS[name][0](), OTHERS[name][1](rng, n)
    make, mean, covariance = GAUSSIAN[name]
    return make(), rng.multivariate_normal(mean + np.zeros(N), covariance, n)


def survival(rule, errors, gaps):
    """The share of these data sets in which the true model survives."""
    measured = pt.tensor(shape=(N,))
    residuals = pf.Residuals(rule.errors, pt.constant(G), measured, np.isnan(gaps))
    [threshold] = rule.thresholds([rule.phi], G - errors[0] + gaps)
    kept = rule.discrepancy(residuals) <= threshold
    return BatchFunction([measured], [kept])(G - errors + gaps)[0].mean()


@pytest.mark.parametrize("name", [*GAUSSIAN, *OTHERS])
def test_true_model_survives_with_probability_phi(name):
    n, phi = 20_000, 0.9
    law, errors = law_and_draws(name, n)
    law, margin = as_law(law), 4 * np.sqrt(phi * (1 - phi) / n)
    for rule, gaps in [*zip(RULES, [GAPS, 0 * G] * 2, strict=True), (pf.ErrorSidak, 0 * G)]:
        kept = survival(rule(law, phi), errors, gaps)
        assert kept > phi - margin, rule
        if rule in RULES[:2]:
            assert kept < (phi + margin if name in GAUSSIAN else phi + (1 - phi) * 0.75), rule


@pytest.mark.parametrize("gaps", [0, GAPS], ids=["complete", "gaps"])
@pytest.mark.parametrize("name", [*GAUSSIAN, "MvStudentT"])
def test_likelihood_is_the_joint_density(name, gaps):
    law, (errors, _) = law_and_draws(name, 2)
    measured = G - errors + gaps
    at = np.flatnonzero(~np.isnan(measured))
    _, mean, covariance = GAUSSIAN.get(name, (None, WIDTHS, COV))
    moments = (mean + np.zeros(N))[at], covariance[np.ix_(at, at)]
    exact = (
        stats.multivariate_normal(*moments)
        if name in GAUSSIAN
        else stats.multivariate_t(*moments, 4)
    )
    found = pf.Likelihood(law).scores([G, G * np.nan], measured)[2]
    np.testing.assert_allclose(found, [exact.logpdf(errors[at]), -np.inf])


def test_likelihood_of_a_shared_uniform_matches_quadrature():
    measured = G + np.random.default_rng(0).normal(0, 0.3, N) + GAPS
    rule = pf.Likelihood(pf.combine_errors(0.3, pf.shared(pf.of_predicted(U(-0.05, 0.2)))))
    for prediction in (G * 0.83, G * 0.9, G * 1.06):
        fractions = np.linspace(-0.05, 0.2, 4001)
        truths = prediction * (1 + fractions[:, None])
        density = np.exp(np.nansum(stats.norm(truths, 0.3).logpdf(measured), axis=1))
        exact = np.log(integrate.simpson(density, x=fractions) / 0.25)
        assert rule.scores(prediction, measured)[2] == pytest.approx(exact, abs=0.005)


@pytest.mark.parametrize("name", [*GAUSSIAN, *OTHERS])
def test_draws_have_the_stated_law(name):
    n = 4000
    law, expected = law_and_draws(name, n)
    drawn = G - simulate_measurements(as_law(law), np.tile(G, (n, 1)), np.random.default_rng(1))
    for weights in ([1] + [0] * 7, [0, 0, 1, -1, 0, 0, 0, 0], [0] * 5 + [1, -1, 1], [1] * 8):
        assert stats.ks_2samp(drawn @ weights, expected @ weights).pvalue > 1e-4


@pytest.mark.parametrize(
    "name", [pytest.param("AR(3)", marks=pytest.mark.slow), "MvStudentT", "all uniform", "function"]
)
def test_a_term_in_each_form_agrees_with_the_numpy_methods_and_draws(name):
    law, errors = law_and_draws(name, 2)
    rule, measured = pf.ErrorBH(law, 0.999).kernel(), G - errors[0] + GAPS
    with pm.Model() as model:
        k = pm.Normal("k", 1, 0.1)
        y = pf.Unfalsified("y", k * G, rule, observed=measured)
        pm.Potential("p", rule.logp(k * G, measured))
        simulate = lambda rng, k, size: np.broadcast_to(k * G, size)  # noqa: E731
        pm.Simulator("s", simulate, k, distance=rule, observed=pt.constant(measured))
    model = cloudpickle.loads(cloudpickle.dumps(model))
    logp = model.compile_fn(model.datalogp, inputs=model.value_vars, mode=PYTHON)
    expected = rule.scores(G, measured)[2]
    assert np.isfinite(expected) and logp({"k": 1.0}) == pytest.approx(3 * expected)
    assert np.isfinite(pm.draw(y, random_seed=0, mode=PYTHON)).all()


@pytest.mark.parametrize(
    "name", ["AR(3)", "AR(2) and noise", "MvStudentT", "two shared", "all uniform"]
)
def test_bounds_and_widening_give_the_verdict(name):
    law, errors = law_and_draws(name, 200)
    rule, measured = pf.ErrorSidak(law, 0.6), G + GAPS
    table = G + errors
    kept = rule.keeps(table, measured)
    lower, upper = rule.bounds(table, measured)
    inside = ~((errors < lower) | (errors > upper)).any(axis=1)
    assert 0 < kept.sum() < 200 and (inside == kept).all()
    assert ((rule.widening(table[:20], measured) <= 1) == kept[:20]).all()
    assert pf.survivors(pf.falsify(table, measured, rule)).index.tolist() == [*np.flatnonzero(kept)]


@pytest.mark.parametrize(
    "make",
    [
        lambda order, units: pm.MvNormal.dist(
            0, (COV * np.outer(units, units))[np.ix_(order, order)]
        ),
        lambda order, units: pf.combine_errors(
            (WIDTHS * units)[order],
            [pf.shared(U(0, units[order])), pf.shared(pf.of_predicted(0.1))],
        ),
    ],
)
def test_the_order_and_units_of_sensors_change_nothing(make):
    rng = np.random.default_rng(0)
    table, measured = G + rng.normal(size=(50, N)), G + GAPS
    order, units = rng.permutation(N), 10 ** rng.uniform(-6, 6, N)
    plain, moved = (pf.ErrorBH(make(o, u)) for o, u in [(np.arange(N), np.ones(N)), (order, units)])
    found = moved.scores((table * units)[:, order], (measured * units)[order])[0]
    np.testing.assert_allclose(found, plain.scores(table, measured)[0], rtol=1e-6)
    reordered = pf.ErrorBH(make(order, np.ones(N)))
    assert reordered.identity(measured[order]) == plain.identity(measured)


def test_evidences_under_different_correlations_do_not_compare():
    laws = [0.5, *(pf.autoregressive(0.5, rho) for rho in (0.5, 0.6))]
    assert len({pf.ErrorSidak(law).identity(G)["errors"] for law in laws}) == 3


def test_columns_are_separate_series_and_rows_separate_vectors():
    rng = np.random.default_rng(0)
    errors, gaps = rng.normal(size=(N, N)), np.where(rng.random((N, N)) < 0.2, np.nan, 0)

    def density(values, covariance):
        at = np.flatnonzero(~np.isnan(values))
        return stats.multivariate_normal(cov=covariance[np.ix_(at, at)]).logpdf(values[at])

    for observed in (0 * errors, gaps):
        series = pf.Likelihood(pf.autoregressive(WIDTHS, [0.5, 0.2])).scores(errors, observed)[2]
        columns = zip((errors + observed).T, WIDTHS, strict=True)
        assert series == pytest.approx(
            sum(density(e, ar_covariance(s, [0.5, 0.2])) for e, s in columns)
        )
        rows = pf.Likelihood(pm.MvNormal.dist(0, COV)).scores(errors, observed)[2]
        assert rows == pytest.approx(sum(density(e, COV) for e in errors + observed))


@pytest.mark.parametrize("name", ["AR(1)", "AR(2)", "MvNormal"])
def test_the_evidence_of_a_linear_model_with_gaps_matches_the_closed_form(name):
    n, rng = 40, np.random.default_rng(1)
    rho = 0.8 if name == "AR(1)" else [1.1, -0.4]
    covariance, design = ar_covariance(0.2, rho, n), np.vander(np.linspace(-1, 1, n), 2)
    law = pm.MvNormal.dist(0, covariance) if name == "MvNormal" else pf.autoregressive(0.2, rho)
    measured = design @ [1, -0.5] + rng.multivariate_normal(np.zeros(n), covariance)
    measured[[0, 5, 6, 8, 20, 39]] = np.nan
    with pm.Model():
        pf.Unfalsified("y", design @ pm.Normal("c", shape=2), pf.Likelihood(law), observed=measured)
        result = pf.sample(random_seed=0, progressbar=False)
    at = np.flatnonzero(~np.isnan(measured))
    marginal = (covariance + design @ design.T)[np.ix_(at, at)]
    assert_evidence(result, stats.multivariate_normal(cov=marginal).logpdf(measured[at]))


def test_sampling_a_filtered_series_never_runs_the_uncompiled_scan(monkeypatch):
    scans = []
    monkeypatch.setattr(kalman, "_scan", lambda *arguments: scans.append(arguments))
    measured = 1 + np.random.default_rng(0).normal(0, 0.2, (30, 2))
    measured[5:8] = np.nan
    with pm.Model():
        law = pf.autoregressive(pm.HalfNormal("sigma"), pm.Uniform("rho", -1, 1))
        pf.Unfalsified("y", pm.Normal("c") * np.ones((30, 2)), pf.Likelihood(law), measured)
        result = pf.sample(200, random_seed=0, progressbar=False)
    assert not scans and abs(result.posterior["c"].mean() - np.nanmean(measured)) < 0.03


FREE = {
    "AR": (lambda s, r: pf.autoregressive(s, [r, 0.2]), lambda s, r: ar_covariance(s, [r, 0.2])),
    "MvNormal": (lambda s, r: pm.MvNormal.dist(0, s * COV + r), lambda s, r: s * COV + r),
    "shared": (
        lambda s, r: pf.combine_errors(s, pf.shared(r)),
        lambda s, r: s**2 * np.eye(N) + r**2,
    ),
    "function": (lambda s, r: lambda g: s + r * abs(g), None),
}


@pytest.mark.parametrize("mode", [PYTHON, pytest.param("NUMBA", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "gaps", [0, pytest.param(GAPS, marks=pytest.mark.slow)], ids=["complete", "gaps"]
)
@pytest.mark.parametrize("name", FREE)
def test_likelihood_has_a_gradient_with_free_errors(name, gaps, mode):
    (make, covariance), measured = FREE[name], G + np.sin(G) + gaps
    at = np.flatnonzero(~np.isnan(measured))

    def exact(k, s, r):
        matrix = covariance(s, r) if covariance else np.diag((s + r * abs(k * G)) ** 2)
        return stats.multivariate_normal(k * G[at], matrix[np.ix_(at, at)]).logpdf(measured[at])

    with pm.Model() as model:
        k, s, r = map(pm.Flat, "ksr")
        pf.Unfalsified("y", k * G, pf.Likelihood(make(s, r)), observed=measured)
    point = np.array([1.02, 0.7, 0.4])
    function = model.compile_fn([model.logp(), model.dlogp()], mode=mode)
    value, gradient = function(dict(zip("ksr", point, strict=True)))
    slopes = [(exact(*point + h) - exact(*point - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    np.testing.assert_allclose([value, *gradient], [exact(*point), *slopes], rtol=1e-5)
    if name == "AR":
        assert function({"k": 1.0, "s": 0.7, "r": 0.9})[0] == -np.inf


def test_a_function_follows_set_data_and_not_later_changes_to_its_variables():
    slope = 0.1
    with pm.Model():
        floor = pm.Data("floor", 1.0)
        errors = pf.combine_errors(model=lambda g: pm.Normal.dist(0, floor + slope * g))
        slope = 5
        pm.set_data({"floor": 2.0})
    upper = errors.bounds(2 * stats.norm.cdf(1) - 1, prediction=[10, 20])[1]
    np.testing.assert_allclose(upper, [3, 4])


def test_a_shared_bias_falsifies_what_an_independent_one_cannot():
    table = G + np.array([[1.0] * N, [1, -1] * 4, [3.0] * N])
    for source, expected in [(U(-2, 2), [1, 1, 0]), (pf.shared(U(-2, 2)), [1, 0, 0])]:
        assert pf.ErrorSidak(pf.combine_errors(0.1, source)).keeps(table, G).tolist() == expected


def test_errors_made_from_labelled_parameters_follow_the_labels():
    w = pd.Series({"a": 0.1, "b": 5.0})
    covariance = pd.DataFrame(np.diag(w**2), w.index, w.index)
    table, measured = {"a": [1.0, 1.0], "b": [10.0, 14.0]}, {"b": 10.0, "a": 1.0}
    for errors in (U(-w, w), pf.combine_errors(0.01, U(-w, w)), pm.MvNormal.dist(0, covariance)):
        assert len(pf.survivors(pf.falsify(table, measured, pf.ErrorSidak(errors)))) == 2
        with pytest.raises(ValueError, match="different orders"):
            pf.ErrorSidak(errors).keeps([10, 1], pd.Series(measured))


@pytest.mark.parametrize(
    "source",
    [
        lambda: U([-1, 0], [1, 0]),
        lambda: np.array([1.0, 0]),
        lambda: pm.Triangular.dist([-1, 0], [1, 0], 0),
    ],
)
def test_a_source_of_no_width_at_a_sensor_is_absent_there(source):
    lower, upper = pf.combine_errors(1.0, source()).bounds(0.95)
    assert upper[0] > 2.05
    np.testing.assert_allclose([-lower[1], upper[1]], stats.norm.isf(0.025), rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.autoregressive(1, 1.0), "no stationary series"),
        (lambda: pf.autoregressive(1, [0.9, 0.81]), "not their autocorrelations"),
        (lambda: pf.autoregressive(1, []), "one number, or a list"),
        (lambda: pf.autoregressive(-1, 0.5), "must be positive"),
        (lambda: pf.ErrorBH(pf.autoregressive(1, 0.5)).keeps(1.0, 1.0), "need a series"),
        (lambda: pf.ErrorBH(pm.MvNormal.dist(0, np.ones((2, 2)))), "not positive definite"),
        (lambda: pf.ErrorBH(pm.MvNormal.dist(0, COV)).keeps([1, 2], [1, 2]), "is 8 by 8"),
        (lambda: pf.shared(pf.autoregressive(1, 0.5)), "law of one value"),
        (lambda: pf.Likelihood(pf.shared(1.0)), "no density"),
        (lambda: pf.ErrorBH(lambda g: np.linalg.norm([1, 2])[3]), "function in errors failed"),
        (lambda: pf.ErrorBH(lambda g: pm.Gamma.dist(abs(g), 1)), "location and scale"),
        (lambda: pf.ErrorBH(U([-1, 0], [1, 0])), "not valid"),
        (lambda: pf.combine_errors(U([-1, 0], [1, 0])).bounds(0.9), r"no width .* observed\[1\]"),
    ],
)
def test_bad_laws_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
