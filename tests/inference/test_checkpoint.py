"""Checkpoints, and outside simulators whose runs are too dear to repeat."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import stored_models
import xarray as xr
from locations import ROOT
from small_models import LINE, TIMES, assert_evidence, polynomial, run

import pymc_falsify as pf
from pymc_falsify.graph.structure import model_digest
from pymc_falsify.graph.target import Target
from pymc_falsify.inference import checkpoint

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
    path, spent = tmp_path / "run.npz", pf.evidence(run(outside(), **SMALL)).n_simulations
    with pytest.raises(pf.NotConverged):
        run(outside(fn), checkpoint=path, max_simulations=spent // 2, **SMALL)
    idata = run(outside(fn), checkpoint=path, **SMALL)
    assert len(fn.calls) - 2 == len(set(fn.calls)) <= spent == pf.evidence(idata).n_simulations
    fn.calls.clear()
    xr.testing.assert_identical(run(outside(fn), checkpoint=path, **SMALL), idata)
    assert len(fn.calls) == 2
    idata.to_netcdf(tmp_path / "result.nc")
    with xr.open_datatree(tmp_path / "result.nc") as loaded:
        np.testing.assert_array_equal(
            pf.predict(loaded, "curve", outside(fn)), idata.posterior["curve"]
        )
    assert len(fn.calls) == 4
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


def switched(c, below=2.5):
    with pm.Model() as model:
        k = pm.Uniform("k", 1, 40)
        predicted = np.array([1, 2, 3]) / k * pm.math.switch(k < below, c, 1)
        pf.Unfalsified("y", predicted, pf.ErrorSidak(0.05), observed=[0.5, 1, 1.5])
    return model


def opaque(c):
    @pytensor.wrap_py([pt.dscalar], [pt.dvector])
    def deflections(k):
        return c * np.array([1, 2, 3]) / k

    with pm.Model() as model:
        predicted = deflections(pm.Uniform("k", 1, 40))
        pm.Normal("y", predicted, 0.05, observed=[0.5, 1, 1.5])
    return model


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda: switched(1.0), lambda: switched(0.7)),
        (lambda: switched(0.9, below=1.000001), lambda: switched(0.7, below=1.000001)),
        (stored_models.decay, lambda: stored_models.decay(gain=1.003)),
        (lambda: opaque(1), lambda: opaque(1.003)),
    ],
)
def test_any_edit_of_a_graph_is_noticed(before, after, tmp_path):
    path = tmp_path / "run"
    idata = run(before(), checkpoint=path, **SMALL)
    stored = path.read_bytes()
    with pytest.raises(ValueError, match="predicts differently"):
        run(after(), checkpoint=path, **SMALL)
    assert path.read_bytes() == stored
    xr.testing.assert_identical(run(before(), checkpoint=path, **SMALL), idata)


def test_an_ode_is_traced_again_for_a_new_model():
    gain = [1.0]
    ode = pf.ODE(lambda t, y, p, u: -gain[0] * p.rate * y, ["rate"], [1])
    first = ode([1.0], rate=1.0).owner.op
    gain[0] = 1.003
    assert ode([1.0], rate=1.0).owner.op != first


DIGESTS = """
import pymc as pm, stored_models as m, pymc_falsify as pf
from pymc_falsify.graph.structure import model_digest
with pm.Model() as noisy:
    pm.Simulator("s", lambda rng, a, size: rng.normal(a, 1, size), pm.Normal("a"), observed=m.X,
                 distance=pf.ErrorSidak(1))
    errors = pf.combine_errors(measurement=0.1, model=pm.Uniform.dist(-1, 1))
    pf.Unfalsified("y", pm.TruncatedNormal("b", lower=0) * m.X, pf.ErrorBH(errors), observed=m.X)
digests = [model_digest(model) for model in (noisy, m.external(), m.decay(), m.mixed())]
"""


def test_a_graphs_digest_is_the_same_in_another_process():
    exec(DIGESTS, here := {})
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    printed = subprocess.check_output(
        [sys.executable, "-c", f"{DIGESTS}print(digests)"], env=environment
    )
    assert printed.decode().strip() == str(here["digests"])


def test_a_graphs_digest_follows_its_data():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("k") * pm.Data("x", [1.0, 2.0]), observed=[1, 2])
        before = model_digest(model)
        pm.set_data({"x": [1.0, 2.0 + 1e-12]})
    assert model_digest(model) != before


def test_a_finished_checkpoint_gives_the_deterministics_of_the_model_as_it_is(tmp_path):
    for factor in (2, 3):
        with switched(1.0) as model:
            pm.Deterministic("scaled", factor * model["k"])
        posterior = run(model, checkpoint=tmp_path / "run", **SMALL).posterior
        np.testing.assert_array_equal(posterior["scaled"], factor * posterior["k"])


def test_a_checkpoint_keeps_the_runs_of_every_simulator(tmp_path):
    calls = []

    def chained():
        with pm.Model() as model:
            k = pm.Uniform("k", 1, 9)
            inner = pf.External(lambda k: calls.append(k) or TIMES / k, 12)(k=k)
            outer = pf.External(lambda y: calls.append(y) or y**2, 12)(y=inner)
            pf.Unfalsified("y", outer, pf.ErrorSidak(0.01), observed=(TIMES / 2) ** 2)
            pm.Deterministic("other", pf.External(lambda k: calls.append(k) or -k, ())(k=k))
        return model

    first = run(chained(), checkpoint=tmp_path / "run", **SMALL)
    calls.clear()
    xr.testing.assert_identical(run(chained(), checkpoint=tmp_path / "run", **SMALL), first)
    assert len(calls) == 3 * 2


def test_a_run_with_no_seed_resumes_with_the_one_that_it_drew(tmp_path):
    fn, options = Logged(), {"checkpoint": tmp_path / "run", "random_seed": None, **SMALL}
    for _ in range(2):
        with pytest.raises(pf.NotConverged):
            run(outside(fn), max_simulations=500, **options)
        spent, fn.calls = len(fn.calls), []
    assert spent == 2


def test_a_second_run_on_one_path_is_refused_at_once(tmp_path):
    path = tmp_path / "run"
    with checkpoint.Checkpoint(path, Target(switched(1.0)), {}, 0):
        with pytest.raises(ValueError, match="in use by another run"):
            run(switched(1.0), checkpoint=path)
        code = "import sqlite3, sys; file = sqlite3.connect(sys.argv[1], timeout=0)"
        code += "; file.execute('PRAGMA user_version')"
        other = subprocess.run([sys.executable, "-c", code, path], capture_output=True)
        assert b"locked" in other.stderr
    assert "posterior" in run(switched(1.0), checkpoint=path, **SMALL).children


def test_a_slow_batch_is_replayed_and_a_quick_large_one_is_not_stored(tmp_path):
    calls = []

    def compute(size, seconds):
        calls.append(size)
        time.sleep(seconds)
        return [np.ones(size)]

    for _ in range(2):
        with checkpoint.Checkpoint(tmp_path / "run", Target(switched(1.0)), {}, 0) as file:
            file.save_particles(np.array([[2.0]]))
            assert file.recorded([1], lambda: compute(10, 0.01))[0].tolist() == [1] * 10
            file.recorded([2], lambda: compute(10**7, 0))
    assert calls == [10, 10**7, 10**7]


def test_another_versions_particles_become_fixed_starts(tmp_path, monkeypatch):
    def opened():
        return checkpoint.Checkpoint(tmp_path / "run", Target(switched(1.0)), {}, 0)

    with opened() as file:
        assert file.starts is None
        file.save_particles(np.array([[2.0], [3.0]]))
    later = checkpoint._versions() | {"pymc-falsify": "99"}
    monkeypatch.setattr(checkpoint, "_versions", lambda: later)
    with pytest.raises(ValueError, match="predicts differently"):
        run(switched(0.7), checkpoint=tmp_path / "run")
    for _ in range(2):
        with opened() as file:
            assert file.starts.tolist() == [[2], [3]]
            file.save_particles(np.array([[5.0]]))


def test_a_checkpoint_of_a_later_format_is_refused(tmp_path):
    run(switched(1.0), checkpoint=tmp_path / "run", **SMALL)
    with closing(sqlite3.connect(tmp_path / "run")) as connection:
        connection.execute("PRAGMA user_version=99")
    with pytest.raises(ValueError, match="newer pymc-falsify"):
        run(switched(1.0), checkpoint=tmp_path / "run", **SMALL)


def test_failed_runs_are_tried_again_once_their_cause_is_fixed(tmp_path):
    with pytest.raises(pf.NotConverged, match="mesh is singular"):
        run(outside(crashes_above(1.0)), checkpoint=tmp_path / "run", **SMALL)
    resumed = run(outside(), checkpoint=tmp_path / "run", **SMALL)
    xr.testing.assert_equal(resumed["posterior"], run(outside(), **SMALL)["posterior"])


def test_ctrl_c_loses_no_finished_run(tmp_path):
    unbroken, fn = run(outside(), **SMALL), Logged()

    def interrupted(a, b):
        if len(fn.calls) == pf.evidence(unbroken).n_simulations * 9 // 10:
            raise KeyboardInterrupt
        return fn(a, b)

    with pytest.raises(KeyboardInterrupt):
        run(outside(interrupted), checkpoint=tmp_path / "run", **SMALL)
    resumed = run(outside(fn), checkpoint=tmp_path / "run", **SMALL)
    xr.testing.assert_equal(resumed, unbroken)
    assert len(fn.calls) == len(set(fn.calls)) + 2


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


WORKERS, KILLS = 3, 20
#: Each line of input starts the job in a fork, which spares every attempt the imports.
KILLED = """
import os, sys, time
from concurrent import futures
sys.path[:0] = [{root!r}, {root!r} + "/tests", {root!r} + "/tests/inference"]
from test_checkpoint import SMALL, line, outside, run
def fn(a, b):
    with open("calls", "a") as log:
        log.write(f"{{a!r}} {{b!r}}\\n")
    time.sleep(0.005)
    return line(a, b)
run(outside(), **SMALL)
while sys.stdin.readline():
    if (job := os.fork()) == 0:
        os.setsid()
        print(os.getpid(), flush=True)
        with futures.{pool}({workers}) as pool:
            run(outside(fn, executor=pool), checkpoint="run", **SMALL).to_netcdf("result.nc")
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]), flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["ThreadPoolExecutor", "ProcessPoolExecutor"])
def test_a_killed_run_repeats_only_the_runs_in_flight_and_gives_the_same_draws(pool, tmp_path):
    fn, log = Logged(), tmp_path / "calls"
    unbroken = run(outside(fn), **SMALL)
    (tmp_path / "job.py").write_text(KILLED.format(root=str(ROOT), pool=pool, workers=WORKERS))
    log.touch()
    moments = np.sort(np.random.default_rng(0).integers(0, 0.97 * len(fn.calls), KILLS))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    jobs, repeats = [], [0]
    with subprocess.Popen([sys.executable, "job.py"], cwd=tmp_path, **pipes) as parent:
        try:
            for moment in [*moments, None]:
                print(file=parent.stdin, flush=True)
                jobs.append(int(parent.stdout.readline()))
                deadline = time.monotonic() + 60
                if moment is not None:
                    while len(set(log.read_text().splitlines())) <= moment:
                        assert time.monotonic() < deadline
                        time.sleep(0.003)
                    os.kill(jobs[-1], signal.SIGKILL)  # A pool's processes live on.
                assert int(parent.stdout.readline()) == (0 if moment is None else -9)
                calls = log.read_text().splitlines()
                repeats.append(len(calls) - len(set(calls)))
        finally:
            for job in jobs:
                with suppress(ProcessLookupError):
                    os.killpg(job, signal.SIGKILL)
    with xr.open_datatree(tmp_path / "result.nc") as resumed:
        xr.testing.assert_equal(resumed["posterior"], unbroken["posterior"])
        assert pf.evidence(resumed) == pf.evidence(unbroken)
    assert len(set(calls)) == len(fn.calls)
    # Each attempt also checks two stored runs.
    assert np.diff(repeats).max() <= WORKERS + 2
