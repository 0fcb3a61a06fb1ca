"""Every mode gets its share of the evidence, however the model is written."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from known_problems import PHI, interchangeable_sinusoids, many_modes
from scipy import stats

import pymc_falsify as pf
from pymc_falsify.inference import measurement

PROBLEMS = {
    "32 modes under a likelihood": lambda: many_modes(pf.Likelihood(0.01)),
    "32 modes under a falsifier": lambda: many_modes(pf.ErrorSidak(0.01, PHI)),
    "6 orders of three sinusoids": lambda: interchangeable_sinusoids(3),
}


def errors_in_standard_errors(model, truth, seeds):
    runs = [pf.sample(250, model=model, random_seed=seed, progressbar=False) for seed in seeds]
    return np.array([(found.log_evidence - truth) / found.se for found in map(pf.evidence, runs)])


@pytest.mark.parametrize("name", PROBLEMS)
def test_evidence_counts_every_mode(name):
    assert np.abs(errors_in_standard_errors(*PROBLEMS[name](), range(2))).max() <= 4


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_error_bars_hold_with_many_modes(name):
    errors = np.abs(errors_in_standard_errors(*PROBLEMS[name](), range(40)))
    print(f"{name:30} within 2 se: {(errors <= 2).mean():.0%}, worst: {errors.max():.1f} se")
    assert (errors <= 2).mean() >= 0.75
    assert errors.max() <= 5


def test_modes_are_found_in_a_density_that_shows_no_residuals():
    model, truth = many_modes(pf.Likelihood(0.01), as_potential=True)
    assert np.abs(errors_in_standard_errors(model, truth, range(2))).max() <= 4


def test_an_outside_simulator_has_its_modes_counted_too():
    simulator = pf.External(lambda x: np.sin(x), shape=1, param_shapes={"x": 1})
    with pm.Model() as model:
        x = pm.Uniform("x", 0, 8 * np.pi, shape=1)
        pf.Unfalsified("y", simulator(x=x), pf.Likelihood(1e-3), observed=[0.5])
    idata = pf.sample(100, model=model, particles=100, random_seed=0, progressbar=False)
    modes = np.rint(idata.posterior["x"].values.ravel() / np.pi).astype(int)
    assert stats.chisquare(np.bincount(modes, minlength=8)).pvalue > 1e-4
    found = pf.evidence(idata)
    assert abs(found.log_evidence + np.log(np.pi * np.sqrt(0.75))) <= 4 * found.se


@pytest.mark.parametrize("n_unsound", [0, 1])
def test_looser_thresholds_count_every_mode_even_after_an_unsound_sample(monkeypatch, n_unsound):
    reweight, samples = measurement.reweight, []

    def first_threshold_unsound(*arguments):
        samples.append(found := reweight(*arguments))
        return replace(found, is_sound=False) if 1 < len(samples) <= 1 + n_unsound else found

    monkeypatch.setattr(measurement, "reweight", first_threshold_unsound)
    model, _ = many_modes(pf.ErrorSidak(0.01, 0.5))
    idata = pf.sample(250, model=model, thresholds=[PHI], random_seed=0, progressbar=False)
    found = pf.evidence_path(idata).loc[PHI]
    assert abs(found["log_evidence"] - many_modes(pf.ErrorSidak(0.01, PHI))[1]) <= 4 * found["se"]


def test_thousands_of_copies_of_a_mode_cost_no_more_than_a_few():
    with pm.Model() as model:
        sines = pm.math.sin(pm.Uniform("x", 0, 20 * np.pi, shape=3))
        pf.Unfalsified("y", sines, pf.Likelihood(0.01), observed=[0.3, -0.5, 0.7])
    found = pf.evidence(pf.sample(250, model=model, random_seed=0, progressbar=False))
    assert abs(found.log_evidence - many_modes(pf.Likelihood(0.01))[1]) <= 4 * found.se
    assert found.n_simulations < 50_000


def test_more_unlike_modes_than_can_be_counted_give_no_answer():
    with pm.Model() as model:
        x = pm.Uniform("x", 3, 9, shape=3)
        chirps = pm.math.sin(x**2 + x[[1, 2, 0]])
        pf.Unfalsified("y", chirps, pf.Likelihood(0.01), observed=[0.3, -0.5, 0.7])
    with pytest.raises(pf.NotConverged, match="separate modes"):
        pf.sample(250, model=model, random_seed=0, progressbar=False)


def test_a_mode_far_from_the_best_fit_needs_no_more_starts():
    """The prior holds the posterior ten of its deviations short of the best fit."""
    with pm.Model() as model:
        pf.Unfalsified("y", pm.Normal("x", shape=2), pf.Likelihood(1.0), observed=[20, 0])
    found = pf.evidence(pf.sample(250, model=model, random_seed=0, progressbar=False))
    assert abs(found.log_evidence - stats.norm.logpdf([20, 0], 0, 2**0.5).sum()) <= 4 * found.se
    assert found.n_simulations < 100_000
