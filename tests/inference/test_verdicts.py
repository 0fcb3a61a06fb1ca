"""What comes back when there is no posterior, and what every result holds."""

import signal
import subprocess
import sys
import textwrap

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from known_problems import needle, normal_mass, sidak
from locations import ROOT
from scipy import optimize, stats
from small_models import LINE, assert_evidence, polynomial, run

import pymc_falsify as pf
from pymc_falsify import results


def outcome(error, model, **options):
    with pytest.raises(error) as caught:
        run(model, **options)
    assert "posterior" not in caught.value.result.children
    return caught.value


def test_a_falsified_class_reports_its_closest_model():
    rule = pf.ErrorSidak(0.05, 0.95)
    error = outcome(pf.ModelFalsified, polynomial(0, rule))
    half_range, bound = np.ptp(LINE) / 2, 0.05 * sidak(12)
    misses = error.result["misses"].isel(candidate=0)
    assert error.result["closest"]["coefficients"][0] == pytest.approx(
        LINE.min() + half_range, 1e-2
    )
    assert misses["widening"] == pytest.approx(half_range / bound, 1e-2)
    assert abs(misses["y_excess"]).max() == pytest.approx(half_range - bound, 1e-2)
    assert misses["y_excess"].dims == ("time",)
    assert f"{float(misses['widening']):.3g} times as wide" in str(error)
    assert pf.evidence(error.result).log_evidence == -np.inf


@pytest.mark.parametrize(("factor", "survives"), [(1.003, True), (0.997, False)])
def test_the_verdict_turns_where_the_best_fit_meets_the_bound(factor, survives):
    design = np.linspace(0, 1, 12)[:, None] ** [0, 1]
    limits = np.block([[design, -np.ones((12, 1))], [-design, -np.ones((12, 1))]])
    minimax = optimize.linprog([0, 0, 1], limits, np.r_[LINE, -LINE], bounds=(None, None)).fun
    model = polynomial(1, pf.ErrorSidak(factor * minimax / sidak(12), 0.95))
    found = pf.sample_classes({"line": model}, random_seed=0, progressbar=False)["line"]
    assert ("posterior" in found.children) == survives


def test_two_terms_that_contradict_each_other_are_falsified():
    with pm.Model() as model:
        x = pm.Normal("x")
        for name, value in (("a", 0.0), ("b", 1.0)):
            pf.Unfalsified(name, x, pf.ErrorSidak(0.05), observed=value)
    assert set(outcome(pf.ModelFalsified, model).result["misses"]) >= {"a_excess", "b_excess"}


def test_a_prediction_that_ignores_its_parameters_is_falsified():
    with pm.Model() as model:
        pf.Unfalsified("y", 0 * pm.Normal("x"), pf.ErrorSidak(0.1), observed=1.0)
    outcome(pf.ModelFalsified, model, particles=100)


def test_a_stochastic_simulator_far_from_the_data_is_falsified():
    @pf.batched
    def simulator(rng, x, size):
        return x + 0.01 * rng.normal(size=size)

    with pm.Model() as model:
        x = pm.Uniform("x", 0, 1)
        pm.Simulator("y", simulator, x, distance=pf.ErrorSidak(0.1), observed=[5.0, 5.0])
    assert outcome(pf.ModelFalsified, model).result["closest"]["x"][0] > 0.95


def test_a_simulator_too_noisy_for_its_falsifier_is_not_called_falsified():
    @pf.batched
    def simulator(rng, x, size):
        return x + rng.normal(size=size)

    with pm.Model() as model:
        pm.Simulator(
            "y", simulator, pm.Normal("x"), distance=pf.ErrorSidak(0.1), observed=np.zeros(30)
        )
    assert "noise" in str(outcome(pf.NotConverged, model))


def test_a_broad_local_optimum_does_not_hide_a_narrow_surviving_one():
    with pm.Model() as model:
        x = pm.Uniform("x", -10, 10, shape=2)
        decoy = 1 + 0.01 * pt.sqr(x + 5).sum()
        prediction = pt.minimum(decoy, 4 * pt.sqrt(pt.sqr(x - 7).sum()))
        pf.Unfalsified("y", prediction, pf.ErrorSidak(0.01 / sidak(1), 0.95), observed=0.0)
    assert_evidence(run(model), np.log(np.pi * 0.0025**2 / 400))


@pytest.mark.parametrize(
    ("prior", "law", "value"),
    [(pm.Normal, stats.norm(), 15.0), (lambda name: pm.Cauchy(name, 0, 1), stats.cauchy(), 1e7)],
)
def test_survivors_far_out_in_the_priors_tail_are_found(prior, law, value):
    with pm.Model() as model:
        pf.Unfalsified(
            "y", prior("x"), pf.ErrorSidak(0.01 * value / sidak(1), 0.95), observed=value
        )
    assert_evidence(run(model), np.log(law.sf(0.99 * value) - law.sf(1.01 * value)))


def test_a_fit_that_creeps_on_for_ever_in_the_priors_tail_is_falsified():
    with pm.Model() as model:
        creeping = 1 / (10 + pm.Normal("x") ** 2) ** 0.1
        pf.Unfalsified("y", creeping, pf.ErrorSidak(0.01), observed=-1.0)
    outcome(pf.ModelFalsified, model, max_simulations=300_000)


def test_a_budget_that_ends_first_gives_no_answer():
    error = outcome(pf.NotConverged, needle()[0], max_simulations=12_000)
    assert "max_simulations" in str(error)
    assert error.result.sample_stats["n_simulations"].sum() <= 12_000
    with pytest.raises(pf.NotConverged):
        pf.evidence(error.result)


def test_an_unfinished_run_keeps_its_survivors_and_marks_them_as_no_sample():
    error = outcome(pf.NotConverged, needle()[0], max_simulations=6000)
    found = error.result["survivors"]
    assert "survivors" in str(error) and "not converged" in found.attrs["status"]
    assert np.abs(found["x"] - [0.2, 0.7, 0.4, 0.9]).max() <= 0.5 * 1e-10 ** (1 / 4)


def test_an_unfinished_likelihood_keeps_its_best_fits_and_names_their_bounds():
    with pm.Model() as model:
        pm.Normal("y", pm.Uniform("x", 0, 1, shape=3), 0.01, observed=[-0.1, 0.5, 1.1])
    error = outcome(pf.NotConverged, model, max_simulations=6000)
    np.testing.assert_allclose(error.result["closest"]["x"][0], [0, 0.5, 1], atol=0.01)
    assert "lower bound of x[0]." in str(error) and "upper bound of x[2]." in str(error)


def test_a_search_is_repeated_where_descents_fail_and_says_why():
    """A staircase has no slope, so only the population can go down it."""
    with pm.Model() as model:
        steps = pt.round(1000 * pm.Uniform("x", -1, 1, shape=4)) // 10
        pm.Normal("y", steps, 0.2, observed=np.zeros(4))
    idata = run(model)
    assert_evidence(idata, 4 * np.log(0.005 * stats.norm.pdf([-1, 0, 1], 0, 0.2).sum()))
    assert pf.run_history(idata)["search"].max() >= 1
    first = pf.run_history(idata).query("search == 1")["n_simulations"].min()
    error = outcome(pf.NotConverged, model, max_simulations=int(first))
    assert "better fit than the optimiser" in str(error)


def test_a_prior_with_no_finite_draw_gives_no_answer():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Uniform("top", 0, 1), observed=2.0)
    assert "nothing to steer by" in str(outcome(pf.NotConverged, model, particles=100))


def test_evidence_notices_chains_that_disagree():
    idata = run(polynomial(1))
    idata.sample_stats["log_marginal_likelihood"][0] -= 1
    with pytest.raises(pf.NotConverged, match="disagree"):
        pf.evidence(idata)


def test_the_effective_size_counts_copies_once():
    idata = run(polynomial(2))
    for chain, own in idata.sample_stats.dataset.groupby("chain"):
        distinct = len(np.unique(idata.posterior["coefficients"][chain, :, 0]))
        assert 400 < own["effective_size"] <= own["distinct_draws"] == distinct < 1000


def test_evidence_against_phi_comes_from_one_run():
    with pm.Model() as model:
        pf.Unfalsified("y", pm.Normal("x"), pf.ErrorSidak(0.01, 0.1), observed=1.0)
    path = pf.evidence_path(run(model, thresholds=[0.95, 0.5, 0.1]))
    assert list(path.index) == [0.1, 0.5, 0.95]
    truth = np.log(normal_mass(1, 0.01 * np.array([0.12566, 0.67449, 1.95996])))
    assert (np.abs(path["log_evidence"] - truth) <= 4 * path["se"]).all()


RESULTS = {
    "sample": lambda: run(polynomial(1), thresholds="auto"),
    "kernel": lambda: pm.sample_smc(
        200, pf.SMC, model=polynomial(1), chains=2, cores=1, progressbar=False
    ),
    "rejection": lambda: pf.sample_rejection(20_000, model=polynomial(1), random_seed=0),
    "empty rejection": lambda: pf.sample_rejection(100, model=polynomial(0), random_seed=0),
    "falsified": lambda: outcome(pf.ModelFalsified, polynomial(0)).result,
    "not converged": lambda: outcome(pf.NotConverged, polynomial(2), max_simulations=9000).result,
    "never started": lambda: outcome(pf.NotConverged, polynomial(2), max_simulations=1).result,
}


@pytest.mark.parametrize("kind", RESULTS)
def test_every_result_survives_saving(kind, tmp_path):
    idata = RESULTS[kind]()
    idata.to_netcdf(tmp_path / "result.nc")
    with xr.open_datatree(tmp_path / "result.nc") as loaded:
        assert loaded.sample_stats.attrs[results.VERSION_KEY] == results.FORMAT_VERSION
        assert repr(results.read_record(loaded)) == repr(results.read_record(idata))
        for name in idata.children:
            xr.testing.assert_equal(loaded[name].to_dataset(), idata[name].to_dataset())


def test_a_result_from_a_later_format_is_refused():
    idata = run(polynomial(1), draws=10)
    idata.sample_stats.attrs[results.VERSION_KEY] += 1
    with pytest.raises(ValueError, match="Upgrade"):
        pf.evidence(idata)


def script(body):
    source = f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r})\n{textwrap.dedent(body)}"
    return subprocess.Popen([sys.executable, "-u", "-c", source], stdout=subprocess.PIPE, text=True)


def test_draws_do_not_depend_on_cores_in_a_script_without_a_main_guard():
    process = script("""
        from oscillators import cubic_quintic
        from small_models import run
        one, two = (run(cubic_quintic("ES"), cores=cores, draws=100).posterior for cores in (1, 2))
        print(one.equals(two))
    """)
    assert process.communicate(timeout=300)[0].strip() == "True"


def test_ctrl_c_ends_the_run_and_its_threads():
    process = script("""
        import time
        from oscillators import cubic_quintic
        from small_models import run
        model = cubic_quintic("ES")
        try:
            print("started")
            run(model, draws=400_000, particles=50_000)
        except KeyboardInterrupt:
            before = time.process_time()
            time.sleep(1)
            print("busy" if time.process_time() - before > 0.3 else "idle")
    """)
    assert process.stdout.readline().strip() == "started"
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(4)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[0].strip() == "idle"
