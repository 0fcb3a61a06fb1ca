import numpy as np
import pymc as pm
import pytest
import xarray as xr
from known_problems import sidak
from small_models import LINE, TIMES, polynomial, run

import pymc_falsify as pf


def within(width):
    """A class whose evidence is inversely proportional to `width`."""
    with pm.Model() as model:
        x = pm.Uniform("x", -width, width)
        pf.Unfalsified("y", x, pf.ErrorSidak(0.01, 0.95), observed=0.5)
    return model


@pytest.fixture(scope="module")
def classes():
    models = {"short": within(0.4), "wide": within(20), "narrow": within(1)}
    return pf.sample_classes(models, random_seed=0, progressbar=False)


def test_classes_are_ranked_and_a_falsified_one_keeps_its_row(classes):
    table = pf.compare(classes)
    assert list(table.index) == ["narrow", "wide", "short"]
    assert list(table["verdict"]) == ["survives", "survives", "falsified"]
    assert table.loc["short", "probability"] == 0
    wide = table.loc["wide"]
    assert abs(wide["log_evidence"] - np.log(0.01 * sidak(1) / 20)) <= 4 * wide["se"]
    assert abs(wide["log_bayes_factor"] + np.log(20)) <= 4 * np.hypot(*table["se"][:2])
    assert abs(wide["probability"] - 1 / 21) <= 4 * wide["probability_se"]


def test_class_priors_move_probabilities_but_not_bayes_factors(classes):
    table = pf.compare(classes, prior={"narrow": 1, "wide": 60, "short": 1})
    assert table.index[0] == "wide"
    assert table.loc["wide", "probability"] == pytest.approx(0.75, abs=0.02)
    assert table.loc["narrow", "log_bayes_factor"] == 0


@pytest.mark.parametrize("prior", [{"wide": 1}, [1, 1], [1, -1, 1], [0, 0, 0]])
def test_a_bad_class_prior_is_refused(classes, prior):
    with pytest.raises(ValueError, match="prior"):
        pf.compare(classes, prior)


def test_no_probability_is_invented_when_all_are_falsified(classes):
    table = pf.compare({"a": classes["short"], "b": classes["short"]})
    assert table[["probability", "log_bayes_factor"]].isna().all(axis=None)
    assert set(table["verdict"]) == {"falsified"}


def test_probabilities_are_tabulated_against_phi(classes):
    path = pf.compare_path(classes)
    assert path.index.name == "phi"
    assert path.index[0] == 0.95 < path.index[-1]
    np.testing.assert_allclose(path["narrow"], 20 / 21, atol=0.015)


@pytest.mark.parametrize(
    ("rule", "data", "difference"),
    [
        (pf.ErrorSidak(0.05, 0.9), LINE + 0.001, "data"),
        (pf.ErrorBH(0.05, 0.9), LINE, "rule"),
        (pf.ErrorSidak(0.05, 0.9).kernel(), LINE, "rule"),
        (pf.Likelihood(0.05), LINE, "rule|data"),
        (pf.ErrorSidak(0.05, 0.95), LINE, "phi"),
        (pf.ErrorSidak(0.06, 0.9), LINE, "error law"),
    ],
)
def test_evidences_that_mean_different_things_are_refused(rule, data, difference, tmp_path):
    run(polynomial(1, rule, data), draws=50, particles=200).to_netcdf(tmp_path / "other.nc")
    usual = run(polynomial(1), draws=50, particles=200)
    with (
        xr.open_datatree(tmp_path / "other.nc") as other,
        pytest.raises(ValueError, match=f"differ in ({difference})"),
    ):
        pf.compare({"usual": usual, "other": other})


def test_an_ordinary_model_compares_with_the_same_likelihood_written_our_way():
    with pm.Model() as ordinary:
        a, b = pm.Normal("a", 0, 2), pm.Normal("b", 0, 2)
        pm.Normal("late", a + b * TIMES[5:], 0.05, observed=LINE[5:])
        pm.Normal("early", a + b * TIMES[:5], 0.05, observed=LINE[:5])
    table = pf.compare({"ordinary": run(ordinary), "ours": run(polynomial(1, pf.Likelihood(0.05)))})
    assert abs(table["log_bayes_factor"].min()) <= 4 * np.hypot(*table["se"])


def test_one_unconverged_class_gives_no_table_and_loses_no_work():
    models = {"hard": polynomial(6), "easy": polynomial(1)}
    with pytest.raises(pf.NotConverged, match="hard") as caught:
        pf.sample_classes(models, draws=50, max_simulations=10_000, thresholds=None, random_seed=0)
    assert "posterior" in caught.value.results["easy"].children
    with pytest.raises(pf.NotConverged, match="hard"):
        pf.compare(caught.value.results)


def test_too_few_rejection_draws_do_not_rule_a_class_out(classes):
    unlucky = pf.sample_rejection(20, model=within(10), random_seed=0)
    with pytest.raises(pf.NotConverged, match="too few"):
        pf.compare({"unlucky": unlucky, "wide": classes["wide"]})
    empty = pf.sample_rejection(10_000, model=within(0.4), random_seed=0)
    table = pf.compare({"empty": empty, "narrow": classes["narrow"]})
    assert table.loc["empty", "probability"] == 0 < table.loc["empty", "probability_se"] < 0.01


def test_a_result_from_another_sampler_is_refused():
    with pytest.raises(ValueError, match="not a pymc-falsify result"):
        pf.compare({"nuts": xr.DataTree()})
