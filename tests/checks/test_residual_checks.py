import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy.signal import lfilter

import pymc_falsify as pf
from pymc_falsify.checks.fitted import Fit
from pymc_falsify.checks.statistics import check_all

N = 200
X = np.linspace(-1, 1, N)
QUIET = {"draws": 100, "progressbar": False}
ERRORS = {
    "right": lambda rng: rng.normal(size=N),
    "autocorrelation": lambda rng: lfilter([0.75**0.5], [1, -0.5], rng.normal(size=N + 50))[50:],
    "outlier": lambda rng: rng.normal(size=N) + 6 * np.eye(N)[rng.integers(N)],
    "scale": lambda rng: rng.normal(0, 2, N),
}


def failed(result, model=None):
    checks = pf.check_residuals(result, model)
    return set(checks["test"][~checks["passed"]])


def line(measured, term):
    with pm.Model() as model:
        mean = pm.Normal("slope", 0, 5) * X + pm.Normal("offset", 0, 5)
        if term is None:
            pm.Normal("y", mean, pm.HalfNormal("sigma", 3), observed=measured)
        else:
            pf.Unfalsified("y", mean, term(), observed=measured)
    return model


def rate(kind, flagged, n=200):
    rng = np.random.default_rng(list(ERRORS).index(kind))
    found = [flagged(1 + 2 * X + ERRORS[kind](rng), seed) for seed in range(n)]
    return np.mean([bool(tests) if kind == "right" else kind in tests for tests in found])


def assert_rate(kind, flagged):
    share = rate(kind, flagged)
    print(f"{kind}: {share:.1%} flagged")
    assert share <= 0.05 if kind == "right" else share >= 0.95


@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize("rule", [pf.Likelihood(1.0), pf.ErrorSidak(1.0)], ids=repr)
def test_right_models_pass_and_wrong_ones_fail_the_right_test(rule, kind):
    design = np.linalg.qr(np.vander(X, 5))[0]

    def flagged(measured, seed):
        # An exact posterior, or models as far off the best fit as survivors may be.
        spread = np.random.default_rng(seed).normal(0 if rule.exact else 3, 1, (200, 5))
        fit = Fit.of(rule, (measured @ design + spread) @ design.T, measured, 5)
        return {row["test"] for row in check_all({"y": fit}) if not row["passed"]}

    assert_rate(kind, flagged)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize("rule", [pf.Likelihood, pf.ErrorSidak])
def test_the_same_holds_for_sampled_results(rule, kind):
    def flagged(measured, seed):
        model = line(measured, lambda: rule(1.0))
        return failed(
            pf.sample_classes({"line": model}, thresholds=None, random_seed=seed, **QUIET)["line"]
        )

    assert_rate(kind, flagged)


def test_many_parameters_and_terms_raise_no_false_alarms():
    rng, rule, alarms = np.random.default_rng(0), pf.Likelihood(1.0), 0
    design = np.linalg.qr(np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, 40), 14))[0]
    for _ in range(200):
        fits = {}
        for term in "abc":
            measured = rng.normal(size=40)
            draws = (measured @ design + rng.normal(size=(60, 15))) @ design.T
            fits[term] = Fit.of(rule, draws, measured, 15)
        alarms += not all(row["passed"] for row in check_all(fits))
    assert alarms <= 10


def test_compare_shows_the_failed_tests_also_after_saving(tmp_path):
    measured = 2 * X + ERRORS["autocorrelation"](np.random.default_rng(0))
    models = {
        "independent": line(measured, None),
        "correlated": line(
            measured,
            lambda: pf.Likelihood(pf.autoregressive(pm.HalfNormal("sigma", 3), pm.Uniform("rho"))),
        ),
    }
    found = pf.sample_classes(models, random_seed=0, **QUIET)
    found["independent"].to_netcdf(tmp_path / "result.nc")
    found["independent"] = xr.load_datatree(tmp_path / "result.nc")
    table = pf.compare(found)
    assert table["residuals"].to_dict() == {"correlated": "ok", "independent": "autocorrelation"}
    checks = pf.check_residuals(found["independent"]).set_index("test")
    assert "autoregressive" in checks.loc["autocorrelation", "suggestion"]
    figure = pf.plot_residual_checks(found["independent"], models["independent"])
    assert figure.axes[0].get_title("left") == "y fails: autocorrelation"
    plt.close(figure)
    foreign = xr.DataTree.from_dict({"posterior": found["independent"]["posterior"].to_dataset()})
    assert failed(foreign, models["independent"]) == {"autocorrelation"}


def test_small_residuals_fail_a_likelihood_but_no_falsifier():
    measured = 2 * X + 0.05 * np.sin(9 * X)
    assert not failed(
        pf.sample(model=line(measured, lambda: pf.ErrorSidak(1.0)), random_seed=0, **QUIET)
    )
    exact = pf.sample(model=line(measured, lambda: pf.Likelihood(1.0)), random_seed=0, **QUIET)
    assert "smaller" in pf.check_residuals(exact).set_index("test").loc["scale", "suggestion"]


def test_a_table_is_checked_and_a_missing_offset_is_a_bias():
    measured = 2 * X + np.random.default_rng(0).normal(size=N)
    measured[3] = np.nan
    table = np.outer(np.linspace(0, 4, 50), X)
    assert not failed(pf.falsify(table, measured, pf.ErrorSidak(1.0)))
    assert "bias" in failed(pf.falsify(table + 0.5, measured, pf.ErrorSidak(1.0)))
    assert "bias" in failed(pf.falsify(table + 50, measured, pf.ErrorSidak(1.0)))


def test_student_t_rows_are_not_mistaken_for_a_wrong_scale():
    rule, rng = pf.Likelihood(pm.MvStudentT.dist(3, scale=np.eye(30))), np.random.default_rng(0)
    errors = rng.normal(size=(200, 30)) / np.sqrt(rng.chisquare(3, (200, 1)) / 3)
    rows = (check_all({"y": Fit.of(rule, e[None], np.zeros(30), 0)}) for e in errors)
    assert sum(not all(row["passed"] for row in own) for own in rows) <= 10


@pytest.mark.parametrize("feedthrough", [0, 0.04])
def test_residuals_are_tested_against_the_input(feedthrough):
    rng = np.random.default_rng(0)
    ode = pf.ODE(lambda t, y, p, u: [u - p.k * y[0]], params=["k"], y0=[0])
    signal = pf.Signal(rng.normal(size=N + 1), dt=0.1)
    times = signal.times[1:]
    measured = ode.simulate(times, signal, k=2) + feedthrough * signal.values[1:]
    with pm.Model():
        response = ode(times, signal, k=pm.Uniform("k", 1, 4))
        pm.Normal("y", response, 0.1, observed=measured + rng.normal(0, 0.1, N))
        result = pf.sample(random_seed=0, **QUIET)
    assert "input" in set(pf.check_residuals(result)["test"])
    assert "input" in failed(result) if feedthrough else not failed(result)
