"""Models that hold an `Emulator`, and the choice of its next runs."""

import runpy
import sys

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from emulated_problems import assert_right, exact, measured, model_of, rule_of, smooth, table
from locations import ROOT, shared

import pymc_falsify as pf

OBSERVED = measured(smooth)
QUICK = {"draws": 250, "particles": 300, "random_seed": 0, "progressbar": False}


def sampled(parameters, predictions, term="sidak", observed=OBSERVED, **options):
    model = model_of(pf.Emulator(parameters, predictions), observed, rule_of(term))
    return pf.sample(model=model, **QUICK | options), model


@pytest.mark.parametrize("term", ["likelihood", "sidak"])
def test_good_table_gives_the_exact_answer(term):
    idata, _ = sampled(*table(smooth, 40), term, draws=1000)
    assert_right(idata, smooth, OBSERVED, term)
    assert pf.evidence(idata).emulator_se < 0.03 and pf.evidence(idata).emulator_share < 0.03


@pytest.mark.parametrize("term", ["likelihood", "sidak"])
def test_poor_table_says_that_the_answer_rests_on_it(term):
    found = pf.evidence(sampled(*table(smooth, 4), term)[0])
    assert found.emulator_share > 0.2 and found.se >= found.emulator_se > 0.2
    assert abs(found.log_evidence - exact(smooth, OBSERVED, term)[0]) < 2 * found.se


def test_class_is_not_falsified_where_it_has_no_runs():
    parameters = {name: 0.3 * values for name, values in table(smooth, 30)[0].items()}
    idata, _ = sampled(parameters, smooth(**parameters))
    assert pf.evidence(idata).emulator_se > 0.5
    assert idata.posterior["a"].min() < 0.6 < idata.posterior["a"].max()


def test_good_table_falsifies_a_wrong_class():
    with pytest.raises(pf.ModelFalsified, match="allows for the emulator's error"):
        sampled(*table(smooth, 40), observed=OBSERVED + np.array([0, 0, 0, 0.6]))


def test_compare_does_not_rank_on_a_poor_emulator():
    parameters = {name: 0.3 * values for name, values in table(smooth, 30)[0].items()}
    poor, good = sampled(parameters, smooth(**parameters))[0], sampled(*table(smooth, 40))[0]
    with pytest.raises(pf.NotConverged, match="'poor' rests on its emulator"):
        pf.compare({"poor": poor, "good": good})
    assert pf.compare({"one": good, "same": good})["probability"].tolist() == pytest.approx(
        [0.5, 0.5]
    )


def test_rejection_also_counts_the_emulators_error():
    model = model_of(pf.Emulator(*table(smooth, 4)), OBSERVED, rule_of("sidak"))
    idata = pf.sample_rejection(20_000, model=model, random_seed=0, progressbar=False)
    assert pf.evidence(idata).emulator_se > 0.2


@pytest.mark.slow
def test_pymcs_smc_also_counts_the_emulators_error():
    model = model_of(pf.Emulator(*table(smooth, 4)), OBSERVED, rule_of("sidak"))
    idata = pm.sample_smc(200, kernel=pf.SMC, model=model, chains=2, cores=1, random_seed=0)
    assert pf.evidence(idata).emulator_se > 0.2


def test_next_runs_lead_to_the_exact_answer():
    parameters = pd.DataFrame(table(smooth, 5)[0])[["b", "a"]]
    for _ in range(5):
        idata, model = sampled(parameters, smooth(parameters["a"], parameters["b"]))
        runs = pf.next_runs(idata, 4, model)
        assert list(runs.columns) == ["b", "a"] and len(runs) == 4
        if pf.evidence(idata).emulator_share < 0.002:
            break
        parameters = pd.concat([parameters, runs], ignore_index=True)
    assert not parameters.duplicated().any()
    pd.testing.assert_frame_equal(runs, pf.next_runs(idata, 4, model))
    assert_right(
        sampled(parameters, smooth(**parameters), draws=1000)[0], smooth, OBSERVED, "sidak"
    )
    with pytest.raises(ValueError, match="n must be a whole number"):
        pf.next_runs(idata, 0, model)
    with pytest.raises(TypeError, match="as model="):
        pf.next_runs(idata, 4)


def test_next_runs_take_the_result_of_a_falsified_class():
    model = model_of(pf.Emulator(*table(smooth, 30)), OBSERVED + 5, rule_of("sidak"))
    with pytest.raises(pf.ModelFalsified) as outcome:
        pf.sample(model=model, **QUICK)
    assert pf.next_runs(outcome.value.result, 6, model).shape == (6, 2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_hundred_rows_of_the_bridge_recover_its_five_survivors(seed, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["bridge.py", str(shared("data/bridge"))])
    monkeypatch.chdir(tmp_path)
    bridge = runpy.run_path(str(ROOT / "examples" / "bridge.py"))
    parameters, predictions = (bridge[name].astype(float) for name in ("parameters", "predictions"))
    falsifier, observed = bridge["falsifier"], bridge["measured"].to_numpy(float).ravel()
    rows = {tuple(values): row for row, values in enumerate(parameters.to_numpy())}
    levels = {name: np.unique(column) for name, column in parameters.items()}

    done = list(np.random.default_rng(seed).choice(len(rows), 20, replace=False))
    while True:
        emulator = pf.Emulator(parameters.iloc[done], predictions.iloc[done])
        with pm.Model():
            values = {
                k: pm.math.constant(v)[pm.DiscreteUniform(k, 0, 3)] for k, v in levels.items()
            }
            pf.Unfalsified("y", emulator(**values), falsifier, observed)
            idata = pf.sample(**QUICK)
            if len(done) == 100:
                break
            done += [rows[tuple(run)] for run in pf.next_runs(idata, 10).to_numpy()]

    draws = np.column_stack([v[idata.posterior[k].values.ravel()] for k, v in levels.items()])
    survivors = set(np.flatnonzero(falsifier.keeps(predictions.to_numpy(), observed)))
    assert len(survivors) == 5 and survivors <= set(done)
    assert {rows[tuple(draw)] for draw in draws} == survivors
