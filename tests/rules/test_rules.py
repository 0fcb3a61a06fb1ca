import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from locations import reference
from scipy import stats

import pymc_falsify as pf
from pymc_falsify.graph.batching import BatchFunction

RULES = [pf.ErrorSidak, pf.ErrorBH, pf.LikelihoodSidak, pf.LikelihoodBH]
every_rule = pytest.mark.parametrize("rule", RULES)
quick = settings(derandomize=True, deadline=None, max_examples=25, database=None)
phis = st.floats(0.01, 0.9999)


@st.composite
def experiments(draw):
    """Predictions, measurements and sigmas, with verdicts of both kinds."""
    rng, n = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.integers(1, 30))
    sigma, observed = rng.lognormal(0, 2, n), rng.normal(size=n)
    spread = np.geomspace(0.01, 10, 60)[:, None]
    return observed + sigma * spread * rng.normal(size=(60, n)), observed, sigma


class Bonferroni(pf.Falsifier):
    def discrepancy(self, residuals):
        return -residuals.log_p.min()

    def threshold(self, residuals):
        return -pm.math.log((1 - self.phi) / residuals.count)


class FewMisses(pf.Falsifier):
    def discrepancy(self, residuals):
        return (abs(residuals.standardised) > 2).sum()

    def threshold(self, residuals):
        return 1


@quick
@given(st.sampled_from(RULES), experiments(), phis, st.floats(-100, 100), st.randoms())
def test_order_and_units_do_not_matter(rule, experiment, phi, exponent, random):
    table, observed, sigma = experiment
    order, unit = random.sample(range(len(sigma)), len(sigma)), 10.0**exponent
    plain = rule(sigma, phi).kernel().scores(table, observed)
    other = rule(sigma[order] * unit, phi).kernel()
    for a, b in zip(
        plain, other.scores(table[:, order] * unit, observed[order] * unit), strict=True
    ):
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-8)


@quick
@given(st.sampled_from(RULES), experiments(), phis, phis)
def test_a_larger_phi_keeps_more(rule, experiment, first, second):
    table, observed, sigma = experiment
    strict, lenient = (rule(sigma, phi).keeps(table, observed) for phi in sorted([first, second]))
    assert lenient[strict].all()


@quick
@given(st.sampled_from(RULES[:2]), experiments(), phis)
def test_bounds_decide_the_verdict_of_the_error_rules(rule, experiment, phi):
    table, observed, sigma = experiment
    falsifier = rule(sigma, phi)
    lower, upper = falsifier.bounds(table, observed)
    inside = ((lower <= table - observed) & (table - observed <= upper)).all(axis=1)
    np.testing.assert_array_equal(inside, falsifier.keeps(table, observed))


@pytest.mark.parametrize("n", [1, 2, 7, 125, 3000])
def test_bh_shortcut_equals_the_definition(n):
    rng = np.random.default_rng(n)
    table = rng.normal(size=(300, n)) * np.geomspace(0.1, 3, 300)[:, None]
    log_p = np.sort(np.log(2) + stats.norm.logsf(np.abs(table)))
    expected = (np.log(np.arange(1, n + 1) / n) - log_p).max(axis=1)
    np.testing.assert_allclose(pf.ErrorBH(1).scores(table, np.zeros(n))[0], expected, atol=1e-12)


@pytest.mark.parametrize("row", reference("falsifier_vectors")["coverage"], ids=lambda r: r["n"])
def test_true_model_survives_as_often_as_the_theory_says(row):
    table = np.random.default_rng(0).normal(size=(20000, row["n"]))
    rates = [row["phi"], row["phi"], row["LS_exact"], row["LB_exact"]]
    for rule, rate in zip(RULES, rates, strict=True):
        survived = rule(1, row["phi"]).keeps(table, np.zeros(row["n"])).mean()
        assert abs(survived - rate) <= 4 * np.sqrt(rate * (1 - rate) / len(table)) + 1 / len(table)


@pytest.mark.parametrize("rule", RULES[:2])
@pytest.mark.parametrize(
    "make",
    [lambda: 1, lambda: pm.Gumbel.dist(0, 1), lambda: pf.of_predicted(pm.Laplace.dist(0, 1))],
)
def test_the_guide_keeps_all_that_the_rule_keeps(rule, make):
    prediction, observed = pt.dvector(), np.array([1, np.nan, 1])
    parts = rule(make(), 0.9).parts(prediction, pt.constant(observed))
    outputs = [parts.discrepancy <= parts.threshold, parts.guide <= parts.guide_threshold]
    table = np.random.default_rng(0).uniform(-6, 6, (20000, 3))
    kept, guided = BatchFunction([prediction], outputs)(table)
    assert kept.any() and guided[kept].all() and not guided.all()


def test_one_measurement_and_sum_rules_need_no_guide():
    assert pf.ErrorBH(1).parts(pt.dvector(), pt.constant([1.0])).guide is None
    assert pf.LikelihoodBH(1).parts(pt.dvector(), pt.constant([1.0, 2.0])).guide is None


@pytest.mark.parametrize("falsifier", [*(rule(2, 0.93) for rule in RULES), pf.NMSE(3e-5)], ids=repr)
def test_thresholds_follow_the_ladder(falsifier):
    observed, ladder = np.array([1, np.nan, 2, 5]), falsifier.ladder()
    thresholds = falsifier.thresholds(ladder, observed)
    assert (np.diff(thresholds) > 0).all()
    assert thresholds[ladder == falsifier.setting] == falsifier.scores(observed, observed)[1]


def test_nmse_is_the_papers_metric():
    table, observed = np.random.default_rng(0).normal(size=(9, 5)), np.arange(5.0)
    expected = 100 * ((table - observed) ** 2).mean(axis=1) / observed.var()
    np.testing.assert_allclose(pf.NMSE(300).scores(table, observed)[0], expected)
    np.testing.assert_allclose(pf.NMSE(300).widening(table, observed), np.sqrt(expected / 300))
    np.testing.assert_allclose(pf.NMSE(2).bounds(table, observed)[1], 0.2)


@every_rule
def test_errors_widened_by_the_reported_factor_just_keep_the_model(rule):
    prediction, observed = [4.0, -9.0, 0.5], np.zeros(3)
    factor = rule(pm.Normal.dist(1, 0.5)).widening(prediction, observed)
    assert rule(pm.Normal.dist(1, 0.5 * factor * 1.000001)).keeps(prediction, observed)
    assert not rule(pm.Normal.dist(1, 0.5 * factor * 0.999999)).keeps(prediction, observed)
    assert rule(1).widening([[np.nan, 0, 0], [0, 0, 0]], observed).tolist() == [np.inf, 0]


@pytest.mark.parametrize("term", [*(r(1).kernel() for r in RULES), pf.NMSE(90), pf.Likelihood(1)])
def test_missing_measurements_do_not_count(term):
    table = np.random.default_rng(0).normal(2, 2, (40, 4))
    table[0, 1] = np.nan
    expected = term.scores(table[:, [0, 2, 3]], [1, 3, 4])
    for observed in (
        [1, np.nan, 3, 4],
        [1, None, 3, 4],
        np.ma.array([1, 99, 3, 4], mask=[0, 1, 0, 0]),
        pd.Series([1, pd.NA, 3, 4], dtype="Int64"),
    ):
        for ours, theirs in zip(term.scores(table, observed), expected, strict=True):
            np.testing.assert_allclose(ours, theirs)


def test_inputs_as_users_have_them_give_the_same_scores():
    table, observed, falsifier = (
        np.array([[1, 2, 7], [0, 2, 3]]),
        np.array([1, 2, 3]),
        pf.ErrorBH(1),
    )
    expected = falsifier.scores(table.astype(float), observed.astype(float))[0]
    for prediction, measured in [
        (table.tolist(), observed.tolist()),
        (table.astype("float32"), observed.astype("uint8")),
        (xr.DataArray(table), xr.DataArray(observed)),
        (
            xr.DataArray(table.T[::-1], {"sensor": [*"cba"]}, ("sensor", "run")),
            xr.DataArray(observed, {"sensor": [*"abc"]}),
        ),
        (table, observed[:, None]),
        (table[..., None], observed),
        (pd.DataFrame(table[:, ::-1], columns=[*"cba"]), pd.Series(observed, index=[*"abc"])),
    ]:
        np.testing.assert_array_equal(falsifier.scores(prediction, measured)[0], expected)
    assert falsifier.keeps(observed[:, None], observed).shape == ()
    assert falsifier.keeps(np.zeros((4, 5, 3)), observed).shape == (4, 5)
    assert falsifier.keeps(np.zeros((0, 3)), observed).shape == (0,)
    assert falsifier.keeps([0, 9], 1).tolist() == [True, False]


def test_a_rule_in_one_small_class_gets_every_method():
    table, observed = np.random.default_rng(0).normal(0, 2, (50, 4)), np.zeros(4)
    p = 2 * stats.norm.sf(np.abs(table)).min(axis=1)
    falsifier = Bonferroni(1, phi=0.9)
    np.testing.assert_array_equal(falsifier.keeps(table, observed), p >= 0.025)
    weights = np.exp(falsifier.kernel().scores(table, observed)[2])
    np.testing.assert_allclose(weights, np.where(p >= 0.025, p, 0))
    assert falsifier.identity(observed)["rule"] == "Bonferroni"


def test_a_users_rule_cannot_overlook_a_failed_prediction():
    kept = FewMisses(1).keeps([[0, 0, 5], [0, 5, 5], [0, 0, np.nan]], np.zeros(3))
    assert kept.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *[(lambda phi=phi: pf.ErrorBH(1, phi), "phi must be") for phi in (0, 1, 95, np.nan, "a")],
        (
            lambda: pf.ErrorBH(pd.Series({"a": 1, "b": 2})).logp(0, pd.Series({"b": 0, "a": 0})),
            "different orders",
        ),
        (lambda: pf.NMSE(0), "tolerance must be"),
        (lambda: pf.NMSE(1).keeps([1, 2], [3, 3]), "variance of observed"),
        (lambda: pf.NMSE(1).kernel(), "no weighted form"),
        (lambda: pf.ErrorBH(1).keeps(np.ones((5, 2)), np.ones(3)), r"\(5, 2\).*\(3,\)"),
        (lambda: pf.ErrorBH([1, 2]).keeps(np.ones(3), np.ones(3)), r"errors has shape \(2,\)"),
        (lambda: pf.ErrorBH(np.ones((3, 1))).keeps(np.ones(3), np.ones(3)), "errors has shape"),
        (lambda: pf.ErrorBH(1).keeps([1, 2], [np.nan, np.nan]), "is missing"),
        (lambda: pf.ErrorBH(1).keeps([1, 2], [1, np.inf]), r"observed\[1\] is infinite"),
        (lambda: pf.ErrorBH(1).keeps([1, "x"], [1, 2]), "prediction must be real numbers"),
        (lambda: pf.ErrorBH(1).keeps([1j], [1]), "complex"),
        (lambda: pf.ErrorBH(1).logp(0, np.broadcast_to(1.0, 10**8)), "at most 10,000,000"),
        (lambda: pf.ErrorBH(pm.Uniform.dist(), 1 - 1e-13).keeps(0, 0), "Lower phi"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
