import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_falsify as pf

MEASURED = pd.Series({"a": 10.0, "b": 20.0, "c": np.nan, "d": 30.0})
NOISE = np.random.default_rng(0).normal(0.5, 2, (500, 4))
RUNS = pd.DataFrame(MEASURED.fillna(5).to_numpy() + NOISE, range(1, 501), MEASURED.index)
RUNS.iloc[:5, 0] = np.nan
RESULT = pf.falsify(RUNS, MEASURED, pf.ErrorSidak(1, 0.9))


def test_each_sensor_s_misses_are_counted():
    residuals = (RUNS - MEASURED)[5:]
    reach = stats.norm.isf((1 - 0.9 ** (1 / 3)) / 2)
    missed, table = residuals.abs() > reach, pf.falsified_by(RESULT)
    assert table["too_low"].tolist() == (residuals < -reach).sum().tolist()
    assert table["too_high"].tolist() == (residuals > reach).sum().tolist()
    assert table["alone"].tolist() == missed[missed.sum(axis=1) == 1].sum().tolist()
    np.testing.assert_allclose(table["share"], missed.mean())


@pytest.mark.parametrize("rule", [pf.ErrorSidak, pf.ErrorBH, pf.LikelihoodSidak])
def test_leaving_a_sensor_out_equals_falsifying_without_it(rule):
    table = pf.leave_one_out(RUNS, MEASURED, rule(1, 0.9))
    assert table.index.tolist() == ["a", "b", "d"]
    for sensor, row in table.iterrows():
        result = pf.falsify(RUNS[5:].drop(columns=sensor), MEASURED.drop(sensor), rule(1, 0.9))
        predicted = RUNS.loc[pf.survivors(result).index, sensor]
        assert row["n_survivors"] == len(predicted)
        assert (row["minimum"], row["maximum"]) == (predicted.min(), predicted.max())
        assert row["lower"] == pytest.approx(
            predicted.min() - stats.norm.isf((1 - 0.9 ** (1 / 3)) / 2)
        )


def test_leaving_one_out_exposes_a_faulty_sensor():
    runs = np.linspace(0, 2, 201)[:, None] * np.ones(4)
    table = pf.leave_one_out(runs, [1, 1, 1.8, 1], pf.ErrorSidak(0.05))
    assert (table["n_survivors"] > 0).tolist() == [False, False, True, False]
    assert not table["validated"].any()
    assert pf.leave_one_out(runs, [1, 1, 1.02, 1], pf.ErrorSidak(0.05))["validated"].all()


def test_bounds_on_unmeasured_quantities_add_the_model_error_with_its_sign():
    quantities = pd.DataFrame({"stress": RUNS["c"] + 100, "sag": -RUNS["b"], "none": 0.0})
    own = quantities.loc[pf.survivors(RESULT).index]
    for given in (quantities[::-1], quantities.reset_index(drop=True), quantities.to_numpy()):
        plain = pf.prediction_bounds(RESULT, given)
        np.testing.assert_allclose(
            plain[["lower", "mean", "upper"]].T, own.agg(["min", "mean", "max"])
        )
    biased = pf.prediction_bounds(RESULT, quantities, pm.Uniform.dist(0, 10), prob=0.9)
    np.testing.assert_allclose(biased["lower"], own.min() + 0.5, atol=0.01)
    np.testing.assert_allclose(biased["upper"], own.max() + 9.5, atol=0.01)
    relative = pf.prediction_bounds(RESULT, quantities, pf.of_predicted(pm.Uniform.dist(0, 1)), 0.9)
    np.testing.assert_allclose(relative["upper"], own.max() * [1.95, 1.05, 1], 1e-3, 1e-9)
    sigma = pd.Series({"sag": 1.0, "none": 2.0, "stress": 5.0})
    named = pf.prediction_bounds(RESULT, quantities, sigma, prob=0.9)
    np.testing.assert_allclose(
        named["upper"], own.max() + stats.norm.isf(0.05) * sigma[own.columns]
    )


def test_no_bounds_are_given_without_every_survivor():
    label = pf.survivors(RESULT).index[3]
    with pytest.raises(ValueError, match=f"survivor {label} has nan"):
        pf.prediction_bounds(RESULT, RUNS["b"].mask(RUNS.index == label))
    with pytest.raises(pf.ModelFalsified):
        pf.prediction_bounds(pf.falsify(RUNS + 50, MEASURED, pf.ErrorSidak(1)), RUNS["b"])


@pytest.mark.parametrize("rule", [pf.ErrorSidak, pf.ErrorBH, pf.LikelihoodBH])
@pytest.mark.parametrize(
    "errors",
    [
        lambda: np.array([1, 0.5, 1, 1.5]),
        lambda: pm.Gumbel.dist(0, 0.5),
        lambda: pf.combine_errors(0.5, pf.of_predicted(pm.Uniform.dist(0, 0.1))),
    ],
)
def test_counted_misses_are_those_of_the_rule_s_bounds(rule, errors):
    falsifier, runs = rule(errors(), 0.9), RUNS[5:].to_numpy()
    falsified = runs[~falsifier.keeps(runs, MEASURED)]
    lower, upper = falsifier.bounds(falsified, MEASURED)
    table = pf.falsified_by(pf.falsify(RUNS, MEASURED, falsifier))
    residuals = falsified - MEASURED.to_numpy()
    assert table["too_low"].tolist() == (residuals < lower).sum(axis=0).tolist()
    assert table["too_high"].tolist() == (residuals > upper).sum(axis=0).tolist()
    assert table["share"].sum() > 0
