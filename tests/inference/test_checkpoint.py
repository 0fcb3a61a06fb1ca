"""Checkpoints, and outside simulators whose runs are too dear to repeat."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from locations import ROOT
from small_models import LINE, TIMES, assert_evidence, polynomial, run

import pymc_falsify as pf

SMALL = {"draws": 50, "particles": 100}


def line(a, b):
    return a + b * TIMES


def outside(fn=line, prior_sd=2.0, data=LINE, executor=None):
    with pm.Model() as model:
        a, b = pm.Normal("a", 0, prior_sd), pm.Normal("b", 0, 2)
        simulator = pf.External(fn, shape=TIMES.shape, executor=executor)
        curve = pm.Deterministic("curve", simulator(a=a, b=b))
        pf.Unfalsified("y", curve, pf.ErrorSidak(0.05, 0.9), observed=data)
    return model


class Logged:
    """`line`, with its calls written down."""

    def __init__(self):
        self.calls = []

    def __call__(self, a, b):
        self.calls.append((float(a), float(b)))
        return line(a, b)


def resumed_in_pieces(model, path, piece, **options):
    for budget in range(piece, 100 * piece, piece):
        try:
            return run(model(), checkpoint=path, max_simulations=budget, **options)
        except pf.NotConverged:
            continue


@pytest.mark.parametrize("degree", [2, 8])
def test_a_larger_budget_resumes_to_the_same_draws(degree, tmp_path):
    options = {"draws": 100, "particles": 400, "thresholds": [0.99]}
    unbroken = run(polynomial(degree), **options)
    piece = pf.evidence(unbroken).n_simulations // 6
    resumed = resumed_in_pieces(lambda: polynomial(degree), tmp_path / "run.npz", piece, **options)
    xr.testing.assert_identical(resumed, unbroken)


def test_a_finished_checkpoint_returns_the_same_verdict(tmp_path):
    messages = set()
    for _ in range(2):
        with pytest.raises(pf.ModelFalsified) as caught:
            run(polynomial(0), checkpoint=tmp_path / "run", **SMALL)
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_no_run_is_paid_for_twice(tmp_path):
    fn = Logged()
    idata = resumed_in_pieces(lambda: outside(fn), tmp_path / "run.npz", 400, **SMALL)
    assert len(fn.calls) == len(set(fn.calls)) == pf.evidence(idata).n_simulations
    idata.to_netcdf(tmp_path / "result.nc")
    with xr.open_datatree(tmp_path / "result.nc") as loaded:
        np.testing.assert_array_equal(
            pf.predict(loaded, "curve", outside(fn)), idata.posterior["curve"]
        )
    assert len(fn.calls) == pf.evidence(idata).n_simulations
    posterior = idata.posterior
    np.testing.assert_allclose(posterior["curve"][..., -1], posterior["a"] + posterior["b"])


def test_an_executor_does_not_change_the_draws():
    with ThreadPoolExecutor(3) as executor:
        spread = run(outside(executor=executor), **SMALL)
    xr.testing.assert_equal(spread["posterior"], run(outside(), **SMALL)["posterior"])


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (lambda: outside(data=LINE + 0.01), {}, "differ in data"),
        (lambda: outside(prior_sd=3.0), {}, "other priors"),
        (lambda: outside(lambda a, b: a + b * TIMES**2), {}, "predicts differently"),
        (lambda: polynomial(1), {}, "with variables"),
        (outside, {"random_seed": 1}, "random_seed=0"),
        (outside, {"draws": 60}, "draws=50"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_left_alone(model, options, reason, tmp_path):
    path = tmp_path / "run.npz"
    with pytest.raises(pf.NotConverged):
        run(outside(), checkpoint=path, max_simulations=600, **SMALL)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=reason):
        run(model(), checkpoint=path, **SMALL | options)
    assert path.read_bytes() == before


@pytest.mark.parametrize("content", [b"", b"my thesis", b"PK\x03\x04 torn"])
def test_a_file_that_is_no_checkpoint_is_refused_and_left_alone(content, tmp_path):
    (path := tmp_path / "run.npz").write_bytes(content)
    with pytest.raises(ValueError, match="not a checkpoint"):
        run(polynomial(1), checkpoint=path)
    assert path.read_bytes() == content


def crashes_above(limit):
    def fn(a, b):
        if b > limit:
            raise RuntimeError("the mesh is singular")
        return line(a, b)

    return fn


@pytest.mark.parametrize("limit", [1.0, 2.0])
def test_crashes_that_could_change_the_answer_stop_the_run(limit):
    with pytest.raises(pf.NotConverged, match="mesh is singular"):
        run(outside(crashes_above(limit)), **SMALL)


def test_crashes_count_as_falsified_only_on_request():
    with pytest.raises(pf.ModelFalsified):
        run(outside(crashes_above(1.0)), unsolved="falsify", **SMALL)


def test_a_rare_crash_far_from_the_survivors_changes_nothing():
    idata = run(outside(crashes_above(6.5)), draws=250, particles=500)
    assert_evidence(idata, pf.evidence(run(polynomial(1), draws=20_000)).log_evidence)


KILLED = """
import os, sys, time
sys.path[:0] = [{tests!r}, {tests!r} + "/inference"]
from test_checkpoint import SMALL, line, outside, run
log = os.open("calls", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
def fn(a, b):
    os.write(log, f"{{float(a)!r}} {{float(b)!r}}\\n".encode())
    time.sleep(0.001)
    return line(a, b)
run(outside(fn), checkpoint="run.npz", **SMALL).to_netcdf("result.nc")
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_draws(tmp_path):
    unbroken = run(outside(), **SMALL)
    total, log = pf.evidence(unbroken).n_simulations, tmp_path / "calls"
    (tmp_path / "job.py").write_text(KILLED.format(tests=str(ROOT / "tests")))
    log.touch()
    for moment in np.sort(np.random.default_rng(0).integers(0, 0.9 * total, 5)):
        process = subprocess.Popen([sys.executable, "job.py"], cwd=tmp_path)
        while process.poll() is None and len(set(log.read_text().splitlines())) <= moment:
            time.sleep(0.01)
        process.kill()
        assert process.wait() == -9
    subprocess.run([sys.executable, "job.py"], cwd=tmp_path, check=True)
    with xr.open_datatree(tmp_path / "result.nc") as resumed:
        xr.testing.assert_equal(resumed["posterior"], unbroken["posterior"])
    assert total <= len(log.read_text().splitlines()) <= total + 5 * SMALL["particles"]
