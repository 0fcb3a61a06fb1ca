"""The demo, the measured systems and the papers' studies."""

import re

import numpy as np
import pymc as pm
import pytest
from locations import shared
from oscillators import SECOND_PAPER
from scripts import run_example

import pymc_falsify as pf
from pymc_falsify import models

slow = pytest.mark.slow


def rows(output, label):
    """The numbers on each line that starts with `label`."""
    lines = re.findall(rf"^{label}\s+(.*)$", output, re.M)
    return [[float(n) for n in re.findall(r"-?\d[\d.]*(?:e[-+]\d+)?", line)] for line in lines]


def test_the_demo_finds_the_true_stiffness(tmp_path):
    ((_, _, lower, upper),) = rows(run_example(tmp_path, "demo.py"), "k3")
    assert 500 < lower < 1000 < upper < 1500


@slow
def test_the_silverbox_is_a_duffing_oscillator(tmp_path):
    output = run_example(tmp_path, "silverbox.py", shared("data/silverbox/SNLS80mV.csv"))
    assert "The linear class is falsified" in output
    assert rows(output, "RMSE on the arrow:")[0][0] <= 0.6


@slow
def test_lynx_and_hare_agree_between_nuts_and_exact_smc(tmp_path):
    output = run_example(tmp_path, "lynx_hare.py", shared("data/lynx_hare"))
    ((_, _, shift, ratio, *_),) = rows(output, "exact SMC +alpha")
    assert abs(shift) < 0.15
    assert 0.9 < ratio < 1.1


@slow
def test_the_toy_study_has_the_bayesian_variance(tmp_path):
    _, mean, variance = rows(run_example(tmp_path, "toy.py"), "normal 0.05 +Bayes")[0]
    assert mean == pytest.approx(0.968903, abs=0.003)
    assert variance == pytest.approx(0.002166, rel=0.1)


@slow
def test_the_cubic_quintic_study_predicts_best_under_the_likelihood(tmp_path):
    output = run_example(tmp_path, "cubic_quintic.py")
    errors = {rule: np.array(rows(output, rule)[-1][-5:-1]) for rule in ("k_L", "ES", "LS")}
    assert (errors["k_L"] < errors["ES"]).all()
    assert (errors["ES"] < errors["LS"]).all()


@slow
@pytest.mark.parametrize("recorded", [False, True])
def test_the_building_study_picks_bouc_wen(tmp_path, recorded):
    records = ["elcentro_3p417_ms2.txt,units=m/s2,dt=0.02", "CITOW2.RAW,channel=90"] * recorded
    paths = [shared("data/ground_motion") / record for record in records]
    found = rows(run_example(tmp_path, "building.py", *paths), "bouc_wen")
    assert [row[2] for row in found] == [1, 1, 1]


@slow
def test_the_duffing_study_picks_the_cubic_class(tmp_path):
    assert rows(run_example(tmp_path, "duffing.py"), "0.10") == [[1, 0], [1, 0]]


@slow
def test_the_bouc_wen_study_picks_the_exponent_two_only_at_the_end(tmp_path):
    output = run_example(tmp_path, "bouc_wen.py")
    assert rows(output, "5.000000e-08") == [[0, 0, 1, 0, 0]]
    assert rows(output, "1.000000e-03")[0][1] > 0.9


@slow
def test_solver_error_does_not_move_the_bouc_wen_posterior():
    data = np.genfromtxt(shared("reference/bouc_wen_data.csv"), delimiter=",", names=True)
    expected = SECOND_PAPER["example_2"]["exact"]["classes"]["n=2"]["mass"]["5e-08"]

    def rhs(t, y, p, u):
        _, v, z = y
        rate = p.A * v - p.alpha * abs(v) * z * abs(z) - p.beta * v * z**2
        return v, (10 * pm.math.sin(3 * t) - p.c * v - z) / p.m, rate

    usual = models.bouc_wen(2, lambda t: 10 * pm.math.sin(3 * t))
    tight = pf.ODE(rhs, usual.ode.params, [0, 0, 0], lambda t, y, p, u: y[0], rtol=1e-6)
    for system in (usual, models.ModelClass(tight, usual.priors, usual.true, forced=False)):
        model = system.model(data["t"], None, pf.NMSE(5e-8), data["exact"])
        idata = pf.sample(model=model, random_seed=0, progressbar=False)
        found, draws = pf.evidence(idata), idata.posterior.dataset.to_dataarray()
        allowed = 4 * np.hypot(found.se, expected["se"])
        assert abs(found.log_evidence - expected["log_mass"]) <= allowed
        shifts = (draws.mean(["chain", "draw"]) - expected["mean"]) / expected["sd"]
        assert np.abs(shifts).max() <= 0.1
        np.testing.assert_allclose(draws.std(["chain", "draw"]), expected["sd"], rtol=0.07)
