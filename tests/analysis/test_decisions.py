from itertools import permutations

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.optimize import linprog

import pymc_falsify as pf

SIGMA, PHI = 0.1, 0.9


def reach(count):
    return SIGMA * stats.norm.isf((1 - PHI ** (1 / count)) / 2)


def sampled(model, seed=0):
    return pf.sample(model=model, random_seed=seed, progressbar=False)


def linear(size, count, falsifier, seed=0):
    rng = np.random.default_rng(seed)
    matrix, weights = rng.normal(size=(count, size)), rng.normal(size=(3, size))
    measured = matrix @ rng.uniform(-1, 1, size) + rng.normal(0, SIGMA / 2, count)
    with pm.Model() as model:
        x = pm.Uniform("x", -1, 1, shape=size)
        pf.Unfalsified("y", matrix @ x, falsifier, observed=measured)
    return model, matrix, measured, weights


def programme(weights, matrix, measured, half_widths):
    limits = np.append(measured + half_widths, half_widths - measured)
    found = [
        [linprog(s * w, np.vstack([matrix, -matrix]), limits, bounds=(-1, 1)).fun for s in (1, -1)]
        for w in weights
    ]
    return np.array(found, dtype=float) * [1, -1]


def assert_within_one_percent(bounds, expected):
    found, expected = bounds[["minimum", "maximum"]].values, np.array(expected, ndmin=2)
    beyond = (found - expected) * [-1, 1] / np.ptp(expected, axis=1, keepdims=True)
    assert (np.abs(beyond) < 0.01).all(), beyond


class Largest(pf.Falsifier):
    def discrepancy(self, residuals):
        return abs(residuals.values).max()

    def threshold(self, residuals):
        return 0.25


@pytest.mark.parametrize(
    "size", [2, 6, *(pytest.param(n, marks=pytest.mark.slow) for n in (10, 20))]
)
def test_bounds_match_a_linear_programme(size):
    model, matrix, measured, weights = linear(size, 2 * size, pf.ErrorSidak(SIGMA, PHI))
    bounds = pf.prediction_bounds(sampled(model), weights @ model["x"], model=model)
    assert_within_one_percent(bounds, programme(weights, matrix, measured, reach(2 * size)))


@pytest.mark.parametrize("size", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_a_user_s_rule_with_corners_matches_a_linear_programme(size):
    model, matrix, measured, weights = linear(size, 2 * size, Largest(SIGMA))
    bounds = pf.prediction_bounds(sampled(model), weights @ model["x"], model=model)
    assert_within_one_percent(bounds, programme(weights, matrix, measured, 0.25))


def test_benjamini_hochberg_matches_the_best_of_all_its_polytopes():
    model, matrix, measured, weights = linear(3, 4, pf.ErrorBH(SIGMA, PHI))
    widths = SIGMA * stats.norm.isf((1 - PHI) * np.arange(1, 5) / 8)
    each = np.array(
        [programme(weights, matrix, measured, np.array(w)) for w in permutations(widths)]
    )
    bounds = pf.prediction_bounds(sampled(model), weights @ model["x"], model=model)
    assert_within_one_percent(bounds, np.c_[each[..., 0].min(axis=0), each[..., 1].max(axis=0)])


@pytest.mark.parametrize(
    "rule",
    [
        lambda: pf.ErrorSidak(SIGMA, PHI),
        pytest.param(lambda: pf.ErrorBH(SIGMA, PHI).kernel(), marks=pytest.mark.slow),
        pytest.param(
            lambda: pf.LikelihoodSidak(pm.Laplace.dist(0, 0.05), PHI), marks=pytest.mark.slow
        ),
        lambda: pf.NMSE(30),
        pytest.param(lambda: pf.ErrorSidak(pm.Gumbel.dist(0, SIGMA), PHI), marks=pytest.mark.slow),
        lambda: pf.ErrorSidak(pf.autoregressive(SIGMA, 0.8), PHI),
        pytest.param(
            lambda: pf.ErrorSidak(
                pf.combine_errors(0.05, pf.of_predicted(pm.Uniform.dist(0, 0.2)))
            ),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_curved_set_with_two_parts_matches_a_dense_grid(rule):
    def response(a, b):
        return [a**2 + b**2, a * b + 0.1 * a]

    def quantities(a, b):
        return {"sum": a + 2 * b, "wave": np.sin(3 * a) * b, "square": a**2}

    measured, other = np.array([1.0, 0.45]), pf.ErrorSidak(0.25, PHI)
    with pm.Model() as model:
        a, b = pm.Uniform("a", -2, 2), pm.Normal("b")
        pf.Unfalsified("y", pm.math.stack(response(a, b)), rule(), observed=measured)
        pf.Unfalsified("z", a - b, other, observed=0.1)
        bounds = pf.prediction_bounds(sampled(model), quantities(a, b))
    a, b = (axis.ravel() for axis in np.meshgrid(*[np.linspace(-1.3, 1.3, 1500)] * 2))
    a, b = (axis[other.keeps(a - b, 0.1)] for axis in (a, b))
    kept = rule().keeps(np.transpose(response(a, b)), measured)
    assert (a[kept] > 0).any() and (a[kept] < 0).any()
    values = pd.DataFrame(quantities(a[kept], b[kept]))
    assert_within_one_percent(bounds, values.agg(["min", "max"]).T)


def test_discrete_variables_and_potentials_limit_the_set_too():
    with pm.Model() as model:
        k, x = pm.DiscreteUniform("k", 1, 3), pm.Uniform("x", 0, 5)
        pm.Potential("order", pm.math.switch(x > 0.95, 0, -np.inf))
        pf.Unfalsified("y", k * x, pf.ErrorSidak(SIGMA, PHI), observed=3.0)
        bounds = pf.prediction_bounds(sampled(model), ["x", "k"])
    assert_within_one_percent(bounds, [[0.95, 3 + reach(1)], [1, 3]])


def test_a_quantity_that_nothing_limits_is_unbounded():
    with pm.Model() as model:
        a, b, c = pm.Normal("a"), pm.Normal("b"), pm.HalfNormal("c")
        pf.Unfalsified("y", a + b, pf.ErrorSidak(SIGMA, PHI), observed=1.0)
        bounds = pf.prediction_bounds(sampled(model), {"a": a, "sum": a + b, "c": c}, 0.1)
    expected = [[-np.inf, np.inf], [1 - reach(1), 1 + reach(1)], [0, np.inf]]
    np.testing.assert_allclose(bounds[["minimum", "maximum"]], expected, atol=5e-3)
    assert bounds["upper"]["a"] == np.inf


@pytest.mark.slow
def test_bounds_hold_the_true_value_at_least_phi_of_the_time():
    rng = np.random.default_rng(0)
    matrix, weights, held = rng.normal(size=(5, 3)), rng.normal(size=3), 0
    for seed in range(200):
        truth = rng.uniform(-1, 1, 3)
        with pm.Model() as model:
            x = pm.Uniform("x", -1, 1, shape=3)
            measured = matrix @ truth + rng.normal(0, SIGMA, 5)
            pf.Unfalsified("y", matrix @ x, pf.ErrorSidak(SIGMA, PHI), observed=measured)
        try:
            [row] = pf.prediction_bounds(sampled(model, seed), weights @ x, model=model).values
        except pf.ModelFalsified:
            continue
        held += row[1] <= weights @ truth <= row[2]
    assert held >= 200 * PHI


@pytest.fixture(scope="module")
def interval():
    """The survivors are x in 1 ± reach(2), against which the prior is even."""
    with pm.Model(coords={"gauge": ["sharp", "dull"]}) as model:
        x = pm.Uniform("x", 0, 2)
        response = pm.math.stack([x, x / 5])
        pf.Unfalsified("y", response, pf.ErrorSidak(SIGMA, PHI), observed=[1, 0.2], dims="gauge")
    return model, sampled(model)


def test_exceedance_averages_over_survivors_and_finds_the_worst(interval):
    model, result = interval
    x = np.linspace(1 - reach(2), 1 + reach(2), 2001)
    table = pf.falsify(np.c_[x, x / 5], [1, 0.2], pf.ErrorSidak(SIGMA, PHI + 1e-9))
    error, chances = pm.Normal.dist(0.05, 0.1), stats.norm.sf(1.3, x + 0.05, 0.1)
    for found in (
        pf.exceedance(result, "x", 1.3, error, model=model),
        pf.exceedance(table, {"x": x}, {"x": 1.3}, pf.combine_errors(model=error)),
    ):
        assert found["probability"]["x"] == pytest.approx(chances.mean(), abs=0.005)
        assert found["worst"]["x"] == pytest.approx(chances.max(), abs=1e-4)
    plain = pf.exceedance(table, np.c_[x, x], [1, 2])
    np.testing.assert_allclose(plain, [[0.5, 1], [0, 0]], atol=1e-3)
    share = pf.of_predicted(pm.Uniform.dist(0, 1))
    low = pf.exceedance(table, np.c_[x, 0 * x], 1.5, share, below=True)
    np.testing.assert_allclose(low.T, [[(1.5 / x - 1).mean(), 1], [1.5 / x[0] - 1, 1]], atol=2e-3)


@pytest.mark.parametrize("wrap", [lambda law: law, lambda law: pf.combine_errors(model=law)])
def test_a_model_error_keeps_its_sign_however_it_is_written(wrap):
    result = pf.falsify([[1.0]], [1.0], pf.ErrorSidak(1.0))
    bounds = pf.prediction_bounds(result, [100.0], wrap(pm.Uniform.dist(10, 20)))
    np.testing.assert_allclose(bounds[["lower", "upper"]], [[110.25, 119.75]], atol=0.01)


def test_a_sampled_result_answers_what_a_table_s_does(interval):
    model, result = interval
    kept = pf.survivors(result)
    assert list(kept) == ["x", "posterior_weight"] and kept["x"].is_unique
    assert kept["x"] @ kept["posterior_weight"] == pytest.approx(result["posterior"]["x"].mean())
    blamed = pf.falsified_by(result, model)
    assert blamed.index.tolist() == ["sharp", "dull"] and blamed["alone"]["dull"] == 0
    np.testing.assert_allclose(blamed["share"], 1 - reach(2) * np.array([1, 5]), atol=0.025)
    for given, kinds in ((model, ["prior", "surviving"]), (None, ["surviving"])):
        legend = pf.plot_survivors(result, model=given).legends[0]
        assert [entry.get_text().split()[0] for entry in legend.get_texts()] == kinds
    assert len(pf.plot_survivors(result, model).legends[0].get_texts()) == 2
    legend = pf.plot_fit(result, model).legends[0]
    assert not any("envelope" in entry.get_text() for entry in legend.get_texts())


def test_survivors_at_a_limit_are_pointed_out():
    a, b = (axis.ravel() for axis in np.meshgrid(range(4), range(4)))
    result = pf.falsify({"s": a}, {"s": 0.1}, pf.ErrorSidak(0.1), {"a": a, "b": b, "c": 0 * a})
    assert "All lie at the lower limit of 'a', so" in result.attrs["summary"]
    with pm.Model() as model:
        x, _ = pm.Uniform("x", 0, 10), pm.HalfNormal("other")
        pf.Unfalsified("y", x, pf.ErrorSidak(0.1), observed=10.0)
        assert "upper limit of 'x', so" in pf.survivors(sampled(model)).attrs["summary"]


def test_bounds_are_refused_where_they_would_mean_nothing(interval):
    model, result = interval
    with pytest.raises(TypeError, match="model="):
        pf.prediction_bounds(result, "x")
    with pytest.raises(TypeError, match="by name"):
        pf.prediction_bounds(result, "x", model)
    with pytest.raises(TypeError, match="expression"):
        pf.prediction_bounds(result, np.ones(5), model=model)
    with pm.Model():
        x = pm.Uniform("x", 0, 2)
        pf.Unfalsified("y", x, pf.ErrorSidak(SIGMA), observed=0.5)
        with pytest.raises(ValueError, match="not sampled from this model"):
            pf.prediction_bounds(result, x)
    with pm.Model():
        pm.Normal("y", pm.Uniform("x", 0, 2), observed=1.0)
        with pytest.raises(ValueError, match="credible band"):
            pf.prediction_bounds(result, "x")
        assert np.isnan(pf.exceedance(result, "x", 1)["worst"]["x"])


def test_the_summary_blames_the_sensor_that_is_missed_by_most_of_its_own_errors():
    falsifier = pf.ErrorSidak(np.array([1, 1e-6]))
    result = pf.falsify({"mm": [4.0], "strain": [1e-4]}, {"mm": 0, "strain": 0}, falsifier)
    assert "the worst at sensor 'strain'" in result.attrs["summary"]


def test_tables_whose_weight_rests_on_one_run_are_not_compared():
    tables = np.random.default_rng(0).uniform(size=(2, 2000, 2))

    def compared(sigma):
        found = [pf.falsify(runs, [0.5, 0.5], pf.Likelihood(sigma)) for runs in tables]
        return pf.compare(dict(zip("ab", found, strict=True)))

    with pytest.raises(pf.NotConverged, match="too coarse"):
        compared(3e-4)
    assert compared(0.1)["log_bayes_factor"].min() > -0.3


def test_sensors_of_different_units_are_each_drawn_on_their_own_scale():
    units = pd.Series({"mm": 1, "other": 2, "strain": 1e-6})
    runs = pd.DataFrame(np.linspace(5, 15, 500)[:, None] * units.values, columns=units.index)
    result = pf.falsify(runs, 10 * units, pf.ErrorSidak(units))
    [ax] = pf.plot_residuals(result).axes
    heights = [bar.get_height() for bar in ax.patches]
    assert heights == pytest.approx([2] * 3, abs=0.1)
    assert [len(ax.get_xticks()) for ax in pf.plot_fit(result).axes] == [2, 1]


def test_a_term_s_name_stands_for_its_prediction_through_any_simulator():
    times = np.array([1.0, 2.0])
    decay = pf.ODE(lambda t, y, p, u: [-p.k * y[0]], y0=[1.0], params=["k"])
    outside = pf.External(lambda k: np.exp(-k * times), shape=2)
    for simulate in (lambda k: decay(times, k=k), lambda k: outside(k=k)):
        with pm.Model() as model:
            response = simulate(pm.LogNormal("k", 0, 0.5))
            pf.Unfalsified("y", response, pf.ErrorSidak(SIGMA, PHI), observed=[0.4, np.nan])
            bounds = pf.prediction_bounds(sampled(model), "y")
        first = 0.4 + reach(1) * np.array([-1, 1])
        assert_within_one_percent(bounds, [first, first**2])


@pytest.mark.slow
def test_an_emulated_result_is_bounded_without_real_runs():
    calls = []
    outside = pf.External(lambda k: calls.append(k) or np.exp([-k, -k / 9]), shape=2)
    with pm.Model():
        k = pm.Uniform("k", 0, 3)
        pf.Unfalsified("y", outside(k=k), pf.ErrorSidak(SIGMA, PHI), observed=[0.4, 0.9])
        result = pf.sample(emulate=True, random_seed=0, progressbar=False)
        calls.clear()
        bounds = pf.prediction_bounds(result, k)
        pf.falsified_by(result)
    assert_within_one_percent(bounds, -np.log(0.4 + reach(2) * np.array([1, -1])))
    assert len(calls) <= 4


def on_a_ridge(prior):
    """The data give only the ratio of the two parameters."""
    outside = pf.External(lambda a, b: np.exp([-a / b, -a / b / 9]), shape=2)
    with pm.Model() as model:
        predicted = outside(a=prior("a"), b=pm.Uniform("b", 0.2, 5))
        pf.Unfalsified("y", predicted, pf.ErrorSidak(SIGMA, PHI), observed=[0.4, 0.9])
        return model, pf.sample(emulate=True, random_seed=0, progressbar=False)


@pytest.mark.slow
def test_extremes_that_lie_beyond_an_emulator_s_runs_are_refused():
    model, result = on_a_ridge(lambda name: pm.Normal(name, 1, 0.03))
    with pytest.raises(pf.NotConverged, match="emulator has no runs"):
        pf.prediction_bounds(result, "b", model=model)
    model, result = on_a_ridge(lambda name: pm.Uniform(name, 0.9, 1.1))
    exact = np.array([0.9, 1.1]) / -np.log(0.4 + reach(2) * np.array([-1, 1]))
    assert_within_one_percent(pf.prediction_bounds(result, "b", model=model), exact)


def test_a_plot_warns_of_a_model_that_lacks_the_result_s_variables(interval):
    with pm.Model():
        pf.Unfalsified("y", np.float64(1), pf.ErrorSidak(SIGMA), observed=1.0)
        with pytest.warns(UserWarning, match=r"draws of \['x'\]"):
            pf.plot_fit(interval[1])
