"""`sample(emulate=True)`."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from emulated_problems import (
    SIGMA,
    Counted,
    assert_right,
    diverging,
    diverging_far_away,
    jump,
    measured,
    model_of,
    oscillator,
    rule_of,
    smooth,
    two_modes,
)

import pymc_falsify as pf

OBSERVED = measured(smooth)
QUICK = {"emulate": True, "draws": 500, "particles": 300, "random_seed": 0, "progressbar": False}
TERMS = ["likelihood", "sidak"]
slow = pytest.mark.slow


def emulated(simulator, term="sidak", observed=OBSERVED, external=None, **options):
    function = Counted(simulator)
    model = model_of(
        pf.External(function, len(observed), **external or {}), observed, rule_of(term)
    )
    return pf.sample(model=model, **QUICK | options), model, function


def crashing(simulator):
    def run(a, b):
        if np.isnan(outputs := simulator(a, b)).any():
            raise RuntimeError("The mesh is inverted.")
        return outputs

    return run


def assert_agree(idata, full):
    ours, theirs = pf.evidence(idata), pf.evidence(full)
    assert abs(ours.log_evidence - theirs.log_evidence) < 3.5 * np.hypot(ours.se, theirs.se)
    for name, draws in full.posterior.items():
        mean, sd = draws.mean(["chain", "draw"]), draws.std(["chain", "draw"])
        assert (abs(idata.posterior[name].mean(["chain", "draw"]) - mean) <= 0.15 * sd).all()


@pytest.mark.parametrize("term", TERMS)
def test_smooth_simulator_needs_a_few_dozen_runs(term):
    idata, _, function = emulated(smooth, term)
    assert_right(idata, smooth, OBSERVED, term)
    assert pf.evidence(idata).n_simulations == function.count < 50


@pytest.mark.parametrize("term", ["likelihood", pytest.param("sidak", marks=slow)])
@pytest.mark.parametrize("simulator", [two_modes, pytest.param(diverging, marks=slow)])
def test_second_mode_and_region_without_a_solution_are_found(simulator, term):
    observed = measured(simulator)
    assert_right(emulated(simulator, term, observed)[0], simulator, observed, term)


@slow
@pytest.mark.parametrize("seed", range(10, 13))
@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("simulator", [jump, oscillator])
def test_jump_and_oscillator_are_right_or_given_up(simulator, term, seed):
    observed = measured(simulator)
    try:
        idata = emulated(simulator, term, observed, random_seed=seed)[0]
    except pf.NotConverged as stopped:
        assert "no longer improve" in str(stopped)
    else:
        assert_right(idata, simulator, observed, term)


def test_noisy_simulator_is_given_up_with_its_runs_kept():
    rng = np.random.default_rng(0)
    external = pf.External(lambda a, b: smooth(a, b) + rng.normal(0, 2 * SIGMA, 4), 4)
    with pytest.raises(pf.NotConverged, match="no longer improve") as stopped:
        pf.sample(model=model_of(external, OBSERVED, rule_of("sidak")), **QUICK)
    assert len(external.runs()[0]) == stopped.value.result["sample_stats"]["n_simulations"].sum()


def test_crashes_far_from_the_survivors_do_no_harm():
    assert_right(emulated(crashing(diverging_far_away))[0], smooth, OBSERVED, "sidak")


def test_crashes_among_the_survivors_give_no_verdict():
    with pytest.raises(pf.NotConverged, match="The mesh is inverted"):
        emulated(crashing(diverging))


@slow
def test_crashes_can_be_counted_as_falsified():
    idata = emulated(crashing(diverging), unsolved="falsify")[0]
    assert_right(idata, diverging, OBSERVED, "sidak")


def test_simulator_that_never_runs_is_given_up_early():
    with pytest.raises(pf.NotConverged, match=r"Only 0 of 32 runs.*The mesh is inverted"):
        emulated(crashing(lambda a, b: np.nan))


@slow
def test_wrong_class_is_falsified_and_the_others_are_ranked():
    def class_of(offset):
        external = pf.External(lambda a, b: smooth(a, b) + np.array([0, 0, 0, offset]), 4)
        return model_of(external, OBSERVED, rule_of("sidak"))

    formula = model_of(lambda a, b: OBSERVED + a + b, OBSERVED, rule_of("sidak"))
    classes = {"right": class_of(0), "wrong": class_of(0.6), "formula": formula}
    found = pf.sample_classes(classes, **QUICK, max_simulations=100)
    verdicts = {"right": "survives", "formula": "survives", "wrong": "falsified"}
    assert pf.compare(found)["verdict"].to_dict() == verdicts
    assert pf.evidence_path(found["right"])["log_evidence"].is_monotonic_increasing


def test_budget_is_kept_and_the_next_call_starts_from_the_stored_runs(tmp_path):
    store = {"store": tmp_path / "runs.sqlite"}
    with pytest.raises(pf.NotConverged, match="budget of 14 runs"):
        emulated(smooth, external=store, max_simulations=14)
    external = pf.External(smooth, 4, **store)
    assert len(external.runs()[0]) == 14
    idata, _, function = emulated(smooth, external=store)
    assert_right(idata, smooth, OBSERVED, "sidak")
    assert idata["emulators"].sizes["run_0"] == 14 + pf.evidence(idata).n_simulations
    assert function.count <= pf.evidence(idata).n_simulations + 2


@slow
def test_thousands_of_stored_runs_leave_only_the_tests_to_make():
    function = Counted(smooth)
    model = model_of(pf.External(function, 4), OBSERVED, rule_of("sidak"))
    with pytest.raises(pf.NotConverged):
        pf.sample(model=model, max_simulations=3000, random_seed=0, progressbar=False)
    before, idata = function.count, pf.sample(model=model, **QUICK)
    assert_right(idata, smooth, OBSERVED, "sidak")
    assert before > 1500 and function.count - before < 35


@slow
def test_interrupted_run_resumes_from_its_checkpoint(tmp_path):
    def interrupted(a, b):
        if len(made) == 18:
            raise KeyboardInterrupt
        made.append(float(a))
        return smooth(a, b)

    made, path = [], tmp_path / "run.db"
    with pytest.raises(KeyboardInterrupt):
        emulated(interrupted, checkpoint=path)
    idata = emulated(smooth, checkpoint=path)[0]
    assert set(made) <= set(idata["emulators"]["parameters_0"].values[:, 0])
    again, _, function = emulated(smooth, checkpoint=path)
    assert function.count <= 2 and again.posterior.equals(idata.posterior)


def test_batches_fill_the_executor():
    # Each run waits for five others, so a batch that leaves a worker idle would fail.
    barrier = threading.Barrier(6, timeout=20)

    def together(a, b):
        barrier.wait()
        return smooth(a, b)

    with ThreadPoolExecutor(6) as pool:
        idata = emulated(together, external={"executor": pool, "retries": 0})[0]
    assert_right(idata, smooth, OBSERVED, "sidak")


def test_result_predicts_plots_and_saves_with_no_further_runs(tmp_path, capsys):
    function = Counted(smooth)
    external = pf.External(function, 4)
    with pm.Model():
        predicted = external(a=pm.Uniform("a", 0, 1), b=pm.Uniform("b", 0, 1))
        pm.Deterministic("total", predicted.sum())
        pf.Unfalsified("y", predicted, rule_of("sidak"), OBSERVED)
        pf.sample(**QUICK | {"progressbar": True}).to_netcdf(tmp_path / "result.nc")
        idata, count = xr.load_datatree(tmp_path / "result.nc"), function.count
        expected = smooth(idata.posterior["a"].values, idata.posterior["b"].values)
        np.testing.assert_allclose(pf.predict(idata, predicted), expected, atol=1e-3)
        np.testing.assert_allclose(idata.posterior["total"], expected.sum(axis=-1), atol=1e-3)
        for plot in (pf.plot_fit, pf.plot_residuals, pf.plot_residual_checks, pf.plot_emulator):
            plt.close(plot(idata))
        assert pf.next_runs(idata, 3).shape == (3, 2)
    assert function.count == count == pf.evidence(idata).n_simulations
    assert f"{count} runs, error" in capsys.readouterr().out


def test_predict_does_not_take_another_simulator_for_the_emulated_one():
    idata, model, _ = emulated(smooth, draws=10)
    same, arguments = Counted(smooth), {"a": model["a"], "b": model["b"]}
    pf.predict(idata, pf.External(same, 4)(**arguments), model)
    assert same.count <= 2
    other = pf.predict(idata, pf.External(lambda a, b: np.full(4, a), 4)(**arguments), model)
    np.testing.assert_array_equal(other[..., 0], idata.posterior["a"])
    with pytest.raises(ValueError, match="no longer gives the runs"):
        pf.predict(
            idata, pf.External(Counted(lambda a, b: smooth(a, b) + 0.4), 4)(**arguments), model
        )


def rich_model():
    """Two simulators, one of them under two loads, with a vector, an integer and a free σ."""

    def deflection(k, load):
        return load * np.array([1 / k[0], 1 / k[0] + 1 / k[1], np.sqrt(1 / k.sum())])

    beam = pf.External(deflection, 3)
    modes = pf.External(lambda k, bolts: np.sqrt(k * (1 + 0.05 * bolts)), 2)
    with pm.Model() as model:
        k, bolts = pm.LogNormal("k", 0, 0.4, shape=2), pm.DiscreteUniform("bolts", 0, 3)
        pf.Unfalsified("light", beam(k=k, load=1.0), pf.ErrorBH(0.05), [0.85, 1.95, 0.66])
        pm.Normal("heavy", beam(k=k, load=2.0), pm.HalfNormal("s", 0.1), observed=[1.6, 3.9, 1.4])
        law = pf.Likelihood(pf.autoregressive(0.03, 0.5))
        pf.Unfalsified("modes", pm.math.log(modes(k=k, bolts=bolts)), law, [0.12, 0.0])
    return model


@slow
def test_model_of_many_parts_agrees_with_the_full_sampler():
    idata = pf.sample(model=rich_model(), **QUICK)
    assert_agree(idata, pf.sample(model=rich_model(), random_seed=0, progressbar=False))
    assert pf.evidence(idata).n_simulations < 150


@slow
@pytest.mark.parametrize(
    "rule",
    [
        lambda: pf.ErrorSidak(pf.autoregressive(SIGMA, 0.7)),
        lambda: pf.ErrorBH(pf.combine_errors(measurement=SIGMA, model=pf.shared(SIGMA))),
        lambda: pf.LikelihoodSidak(pm.Laplace.dist(0, SIGMA)).kernel(),
        lambda: pf.ErrorSidak(lambda g: pm.Normal.dist(0.01 * g, 0.05 * abs(g) + 0.01)),
        lambda: pf.NMSE(2.0),
        lambda: pf.Likelihood(pm.HalfNormal("s", 0.1)),
        lambda: pf.Likelihood(pm.MvStudentT.dist(4, scale=SIGMA**2 * (np.eye(4) + 0.5))),
    ],
)
def test_every_rule_and_law_agrees_with_the_full_sampler(rule):
    with pm.Model():
        predicted = pf.External(smooth, 4)(a=pm.Beta("a", 2, 2), b=pm.Uniform("b", 0, 1))
        pf.Unfalsified("y", predicted, rule(), OBSERVED)
        idata = pf.sample(**QUICK)
        assert_agree(idata, pf.sample(random_seed=0, progressbar=False))
    assert pf.evidence(idata).n_simulations < 70


def test_discrete_parameters_are_run_once_each():
    function = Counted(lambda a, b: smooth(a / 5, b))
    with pm.Model():
        predicted = pf.External(function, 4)(a=pm.DiscreteUniform("a", 0, 5), b=0.4)
        pf.Unfalsified("y", predicted, rule_of("sidak"), OBSERVED)
        idata = pf.sample(**QUICK)
    assert function.count == 6 and (idata.posterior["a"] == 3).all()
    assert pf.evidence(idata).log_evidence == pytest.approx(-np.log(6), abs=0.1)


def test_models_that_cannot_be_emulated_are_refused_before_any_run():
    function = Counted(smooth)
    external = pf.External(function, 4)
    with pytest.raises(ValueError, match=r"needs a pf\.External"):
        pf.sample(model=model_of(lambda a, b: a + b, 1.0, rule_of("sidak")), emulate=True)
    chained = model_of(
        lambda a, b: external(a=external(a=a, b=b)[0], b=b), OBSERVED, rule_of("sidak")
    )
    with pytest.raises(ValueError, match="another External's output"):
        pf.sample(model=chained, emulate=True)
    assert function.count == 0


@pytest.mark.filterwarnings("error:At this pace")
def test_plain_run_that_would_take_over_an_hour_says_so_at_once():
    function = Counted(lambda a, b: time.sleep(0.4) or smooth(a, b))
    model = model_of(pf.External(function, 4), OBSERVED, rule_of("sidak"))
    with pytest.raises(UserWarning, match=r"emulate=True"):
        pf.sample(model=model, progressbar=False)
    assert function.count <= 3


@pytest.mark.filterwarnings("error:At this pace")
def test_slow_start_is_not_taken_for_a_slow_simulator():
    function = Counted(lambda a, b: time.sleep(function.count == 1) or smooth(a, b))
    model = model_of(pf.External(function, 4), OBSERVED, rule_of("sidak"))
    with pytest.raises(pf.NotConverged, match="budget"):
        pf.sample(model=model, progressbar=False, max_simulations=4000, draws=100_000)
    assert function.count >= 1000
