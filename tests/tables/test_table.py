import tracemalloc

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from locations import shared
from scipy import stats

import pymc_falsify as pf
from pymc_falsify.results import read_record

SIGMA = pd.Series({"west": 0.3, "mid": 0.1, "east": 0.6})
MEASURED = pd.Series({"west": 1.0, "mid": 2.1, "east": 2.9})
PARAMETERS = pd.DataFrame({"k": np.linspace(0, 2, 401)}, index=[f"r{i}" for i in range(401)])
RUNS = pd.DataFrame(PARAMETERS.to_numpy() * [1, 2, 3], PARAMETERS.index, MEASURED.index)
RULE = pf.ErrorSidak(SIGMA.to_numpy(), 0.95)


def by_hand(runs=RUNS, measured=MEASURED):
    measured = measured.dropna()
    reach = stats.norm.isf((1 - 0.95 ** (1 / len(measured))) / 2)
    scores = ((runs - measured) / SIGMA)[measured.index]
    return runs.index[(scores.abs() <= reach).all(axis=1)].tolist()


def kept(*arguments):
    return pf.survivors(pf.falsify(*arguments)).index.tolist()


def test_survivors_are_the_posterior_and_their_share_is_the_evidence():
    result = pf.falsify(RUNS, MEASURED, RULE, PARAMETERS)
    assert result.posterior["run"].values.tolist() == by_hand()
    np.testing.assert_array_equal(result.posterior["k"][0], PARAMETERS["k"][by_hand()])
    found = pf.evidence(result)
    assert found.log_evidence == pytest.approx(np.log(len(by_hand()) / 401))
    assert found.n_simulations == 401
    assert pf.evidence_path(result)["log_evidence"].is_monotonic_increasing


@pytest.mark.parametrize(
    ("predictions", "observed"),
    [
        (RUNS[["east", "west", "mid"]], MEASURED),
        (RUNS[["east", "west", "mid"]], MEASURED.to_dict()),
        (RUNS[["east", "west", "mid"]], MEASURED.to_frame()),
        (RUNS[["east", "west", "mid"]], MEASURED.to_frame().T),
        (xr.DataArray(RUNS[["east", "west", "mid"]]), xr.DataArray(MEASURED)),
        (RUNS.to_xarray(), MEASURED),
        (RUNS.to_dict("list"), MEASURED.tolist()),
        (RUNS.to_numpy(), MEASURED),
        (RUNS.to_numpy().tolist(), MEASURED.to_numpy()[:, None]),
        (RUNS.astype("float32"), MEASURED),
        (RUNS.astype("Float64"), MEASURED.astype("Float64")),
        (RUNS.astype(str), MEASURED.astype(str)),
        (RUNS.set_axis([0, 1, 2], axis=1)[[2, 0, 1]], MEASURED.to_numpy()),
        (RUNS.set_axis([7, 8, 9], axis=1)[[9, 7, 8]], MEASURED.set_axis(["7", "8", "9"])),
    ],
)
def test_every_form_of_a_table_gives_the_same_survivors(predictions, observed):
    assert kept(predictions, observed, RULE, PARAMETERS) == by_hand()


def test_named_errors_follow_their_sensors():
    rule = pf.ErrorSidak(SIGMA[["mid", "east", "west"]], 0.95)
    assert kept(RUNS[["east", "west", "mid"]], MEASURED, rule) == by_hand()
    assert kept(RUNS, MEASURED.to_numpy(), rule) == by_hand()
    mixed = pf.combine_errors([SIGMA[["mid", "east", "west"]], SIGMA.to_numpy()])
    with pytest.raises(ValueError, match="another order"):
        pf.falsify(RUNS, MEASURED, pf.ErrorSidak(mixed))
    with pytest.raises(ValueError, match="centre"):
        pf.falsify(RUNS, MEASURED, pf.ErrorSidak(SIGMA.rename({"mid": "centre"})))


def test_parameters_are_matched_by_row_label():
    result = pf.falsify(RUNS[100:], MEASURED, RULE, PARAMETERS[::-1])
    np.testing.assert_array_equal(pf.survivors(result)["k"], PARAMETERS["k"][by_hand()])


def test_rows_numbered_from_one_meet_unlabelled_parameters_in_order():
    runs = RUNS.set_axis(range(1, 402))
    table = pf.survivors(pf.falsify(runs, MEASURED, RULE, PARAMETERS.reset_index(drop=True)))
    np.testing.assert_array_equal(table["k"], runs["west"][by_hand(runs)])


TEXT = RUNS.astype(object)
TEXT.loc["r7", "mid"] = "#DIV/0!"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((RUNS.rename(columns={"mid": "Mid"}), MEASURED, RULE), "'mid'.*'Mid'"),
        ((RUNS.assign(roof=1), MEASURED, RULE), "predictions has .'roof'"),
        ((RUNS.set_axis(["a", "a", "b"], axis=1), MEASURED, RULE), "'a'.* more than once"),
        ((TEXT, MEASURED, RULE), "'mid' of predictions has '#DIV/0!' in row 'r7'"),
        ((RUNS, {**MEASURED, "east": "2,9"}, RULE), "'2,9' at 'east'"),
        ((RUNS, MEASURED, RULE, PARAMETERS.assign(end="pin")), "'end' of parameters"),
        ((RUNS, MEASURED, RULE, PARAMETERS[1:]), "no row for the runs .'r0'"),
        ((RUNS, MEASURED, RULE, np.ones(5)), "5 rows but there are 401"),
        ((RUNS.to_numpy().T, MEASURED, RULE), "401 columns but observed has 3"),
        ((RUNS, np.ones((2, 3)), RULE), "one value per column"),
        ((RUNS[:0], MEASURED, RULE), "empty"),
        ((RUNS, MEASURED * np.nan, RULE), "missing"),
        ((RUNS.assign(mid=np.nan), MEASURED, RULE), "Every run has a NaN.*'mid'"),
        ((RUNS, MEASURED, 0.1), "must be a rule"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pf.falsify(*arguments)


def test_a_missing_measurement_neither_counts_nor_fails_a_run():
    measured = MEASURED.mask(MEASURED.index == "mid")
    assert kept(RUNS.assign(mid=np.nan), measured, RULE) == by_hand(measured=measured)


@pytest.mark.parametrize("rule", [RULE, pf.ErrorBH(0.3), pf.NMSE(5), pf.Likelihood(0.3)])
def test_a_failed_run_has_no_verdict_and_a_diverged_one_is_falsified(rule):
    runs = RUNS.copy()
    runs.iloc[205:215, 0], runs.iloc[215, 2] = np.nan, np.inf
    result = pf.falsify(runs, MEASURED, rule)
    record, clean = read_record(result), pf.falsify(runs.dropna(), MEASURED, rule)
    assert (record.n_unfinished, record.n_diverged) == (10, 1)
    assert "10 more failed" in result.attrs["summary"]
    assert np.flatnonzero(result["runs"]["failed"]).tolist() == list(range(205, 215))
    assert not result["runs"]["survives"][205:216].any()
    assert pf.evidence(result).log_evidence == pytest.approx(pf.evidence(clean).log_evidence)
    assert pf.evidence(result).n_simulations == 401


def test_arviz_sees_a_kernel_s_weights():
    smallest_p = 2 * stats.norm.sf(((RUNS - MEASURED) / SIGMA).abs().max(axis=1)[by_hand()])
    weights, k = smallest_p / smallest_p.sum(), PARAMETERS["k"][by_hand()]
    result = pf.falsify(RUNS, MEASURED, RULE.kernel(), PARAMETERS)
    np.testing.assert_allclose(pf.survivors(result)["posterior_weight"], weights)
    assert pf.evidence(result).log_evidence == pytest.approx(np.log(smallest_p.sum() / 401))
    summary = az.summary(result, kind="stats", round_to=8).loc["k"]
    assert summary["mean"] == pytest.approx(weights @ k, abs=1e-3)
    assert summary["sd"] == pytest.approx(np.sqrt(weights @ (k - weights @ k) ** 2), rel=0.01)


def test_a_likelihood_gives_the_bayesian_evidence():
    densities = stats.norm.pdf(RUNS - MEASURED, 0, SIGMA).prod(axis=1)
    result = pf.falsify(RUNS, MEASURED, pf.Likelihood(SIGMA))
    assert pf.evidence(result).log_evidence == pytest.approx(np.log(densities.mean()))


@pytest.mark.parametrize("rule", [RULE, pf.Likelihood(pm.Uniform.dist(-0.1, 0.1))])
def test_no_survivor_is_an_answer_with_the_nearest_runs(rule):
    runs = RUNS[:150].copy()
    runs.iloc[0] = np.inf
    result = pf.falsify(runs, MEASURED, rule, PARAMETERS)
    assert "posterior" not in result.children
    assert result["closest"]["run"].values[:2].tolist() == ["r149", "r148"]
    assert pf.survivors(result).empty
    assert pf.evidence(result).log_evidence == -np.inf
    assert pf.evidence(result).log_upper_bound == pytest.approx(np.log(1 - 0.05 ** (1 / 150)))


def test_the_verdict_names_the_worst_sensor():
    assert "sensor 'mid'" in pf.falsify(RUNS[:150], MEASURED, RULE).attrs["summary"]


@pytest.mark.parametrize("rule", [RULE, pf.Likelihood(SIGMA.to_numpy())])
def test_a_table_compares_with_a_model_of_the_same_class(rule):
    with pm.Model():
        pf.Unfalsified("y", pm.Uniform("k", 0, 2) * np.arange(1, 4), rule, observed=MEASURED)
        sampled = pf.sample_rejection(20_000, random_seed=0)
    k = np.linspace(0, 2, 20_001)[:, None]
    table = pf.falsify(pd.DataFrame(k * [3, 1, 2], columns=["east", "west", "mid"]), MEASURED, rule)
    ranking = pf.compare({"model": sampled, "table": table})
    assert ranking["log_bayes_factor"].abs().max() < 4 * ranking["se"]["model"]


@pytest.mark.parametrize("rows", [slice(None), slice(150)])
@pytest.mark.parametrize("index", [RUNS.index, pd.MultiIndex.from_product([[0], range(401)])])
def test_awkward_names_survive_a_file(tmp_path, rows, index):
    names = ["E (N/mm²)", "E (N_mm²)", 3, "draw", "run", "weight"]
    parameters = pd.DataFrame(np.arange(401 * 6).reshape(401, 6), index, names)
    runs = RUNS.set_axis(index).set_axis(["a/b", 2, ("c", 1)], axis=1)
    result = pf.falsify(runs[rows], MEASURED.to_numpy(), RULE, parameters[rows])
    result.to_netcdf(tmp_path / "result.nc")
    with xr.open_datatree(tmp_path / "result.nc") as loaded:
        assert pf.evidence(loaded) == pf.evidence(result)
        assert pf.survivors(loaded).to_dict() == pf.survivors(result).to_dict()
        assert pf.falsified_by(loaded).to_dict() == pf.falsified_by(result).to_dict()
        assert list(pf.survivors(loaded))[:-1] == [str(name) for name in names]
        assert len(loaded.children.get("posterior", loaded.children.get("closest")).data_vars) == 6


def test_a_result_shares_no_memory_with_the_table():
    runs, parameters = RUNS.to_numpy(copy=True), PARAMETERS.to_numpy(copy=True)
    result = pf.falsify(runs, MEASURED, RULE, parameters)
    before = result.copy(deep=True)
    runs[:], parameters[:] = 0, 0
    assert result.identical(before)


def test_the_true_model_survives_biased_errors_with_probability_phi():
    rng, truth, n = np.random.default_rng(0), np.array([10.0, -20, 30, 40]), 2000
    rule = pf.ErrorSidak(pf.combine_errors(0.5, pm.Uniform.dist(-1, 4)), 0.9)
    measured = truth + rng.uniform(-1, 4, (n, 4)) - rng.normal(0, 0.5, (n, 4))
    # Absolute errors see only residuals, so each experiment can be a row against zeros.
    share = len(kept(truth - measured, np.zeros(4), rule)) / n
    assert abs(share - 0.9) < 4 * np.sqrt(0.9 * 0.1 / n)


def test_many_blocks_give_the_same_verdicts_without_copying_the_table():
    table = np.random.default_rng(0).normal(size=(100_000, 100))
    tracemalloc.start()
    result = pf.falsify(table, np.zeros(100), pf.ErrorSidak(1, 0.9))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    survives = np.abs(table).max(axis=1) <= stats.norm.isf((1 - 0.9**0.01) / 2)
    np.testing.assert_array_equal(result["runs"]["survives"], survives)
    np.testing.assert_array_equal(result["sensors"]["maximum"], table[survives].max(axis=0))
    assert peak < table.nbytes


@pytest.mark.parametrize("interval", ["equal-tailed", "shortest"])
def test_the_bridge_gives_its_five_published_survivors_in_any_column_order(interval):
    folder = shared("data/bridge")
    sheets = pd.read_excel(folder / "Uncertainties(Structural).xlsx", None, index_col=0)
    noise = sheets.pop("Measurement")["dist_param_2"]
    ends = [np.sort(sheet.iloc[:, 1:].to_numpy()).T for sheet in sheets.values()]
    errors = pf.combine_errors(noise, [pm.Uniform.dist(*end) for end in ends], interval=interval)
    measured = pd.read_excel(folder / "Measurements(Structural).xlsx", header=None)
    runs = pd.read_excel(folder / "InitialModelSet(Structural).xlsx").iloc[:, 5:]
    measured.columns = runs.columns = noise.index
    for table in (runs, runs.sample(frac=1, axis=1, random_state=0)):
        assert kept(table, measured, pf.ErrorSidak(errors, 0.95)) == [321, 322, 323, 577, 833]
