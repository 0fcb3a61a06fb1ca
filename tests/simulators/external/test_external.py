import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from locations import ROOT

import pymc_falsify as pf
from pymc_falsify.graph.batching import BatchFunction
from pymc_falsify.graph.calls import one_call
from pymc_falsify.graph.contracts import Status

# Python warns of any fork once NumPy has started its threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
X = np.array([1.0, 2.0, 3.0])


def counting(calls):
    def line(k):
        calls.append(k)
        return k * X

    return line


def run(external, values):
    """Values and statuses, as the sampler gets them."""
    k = pt.dscalar()
    node = external(k=k).owner
    return (*BatchFunction([k], node.outputs)(np.array(values, dtype=float)), node)


@pytest.fixture
def client(tmp_path):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            worker_dashboard_address="127.0.0.1:0",
            local_directory=tmp_path,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_parameters_arrive_by_name_as_numbers_and_arrays():
    seen = []

    def fn(k, index, loads, gain=2):
        seen.append((type(k), type(index), loads.shape))
        return gain * k * loads[index]

    external = pf.External(fn, shape=3)
    with pm.Model(coords={"case": [0, 1], "node": X}):
        inputs = [pm.Normal("k"), pm.Bernoulli("i", 0.5), pm.Normal("p", dims=("case", "node"))]
    output = external(k=inputs[0], loads=inputs[2], index=inputs[1])
    loads = np.arange(12.0).reshape(2, 2, 3)
    [values] = BatchFunction(inputs, [output])(np.array([1.0, 10.0]), np.array([1, 0]), loads)
    np.testing.assert_array_equal(values, [[6, 8, 10], [120, 140, 160]])
    assert output.type.shape == (3,) and seen == [(float, int, (2, 3))] * 2
    assert external.simulate(k=np.ones((4, 1)), index=[0, 1], loads=loads[0]).shape == (4, 2, 3)


def test_simulate_needs_the_shape_of_an_array_parameter():
    external = pf.External(lambda a, b: a.sum() + b, (), param_shapes={"a": 3})
    np.testing.assert_array_equal(external.simulate(a=X, b=[1, 2]), [7, 8])
    with pytest.raises(ValueError, match="param_shapes"):
        pf.External(external.fn, ()).simulate(a=X, b=[1, 2])


def test_no_run_is_paid_for_twice():
    calls = []
    external = pf.External(counting(calls), 3)
    with one_call():
        np.testing.assert_array_equal(run(external, [1, 2, 1, 1])[0], np.outer([1, 2, 1, 1], X))
        np.testing.assert_array_equal(external.simulate(k=[2, 3]), np.outer([2, 3], X))
    assert calls == [1, 2, 3]


@pytest.mark.parametrize("pool", [None, ThreadPoolExecutor, ProcessPoolExecutor])
def test_divergence_and_failure_are_told_apart(pool):
    def fn(k):
        if k < 0:
            raise OSError("licence server is down")
        return X * [1, 1, k]

    executor = pool and pool(2)
    external = pf.External(fn, 3, executor)
    values, status, node = run(external, [1, np.inf, -1, np.nan])
    assert status.tolist() == [Status.OK, Status.DIVERGED, Status.UNFINISHED, Status.DIVERGED]
    np.testing.assert_array_equal(values, [X, *[X * np.nan] * 3])
    assert "fn(k=-1.0) failed with OSError: licence server is down" in node.op.explain_unfinished()
    with pytest.raises(RuntimeError, match=r"1 of 2 runs did not finish.*licence"):
        external.simulate(k=[1, -1])
    if executor:
        executor.shutdown()


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize(("retries", "expected"), [(1, Status.UNFINISHED), (2, Status.OK)])
def test_a_failed_run_is_tried_again(threads, retries, expected):
    calls = []

    def flaky(k):
        calls.append(k)
        return X if calls.count(k) > 2 else sys.exit(1)

    with ThreadPoolExecutor(2) as executor:
        _, status, _ = run(pf.External(flaky, 3, executor if threads else None, retries=retries), X)
    assert (status == expected).all() and len(calls) == 3 * (retries + 1)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("mode", ["FAST_COMPILE", "NUMBA"])
def test_a_compiled_function_raises_on_an_unfinished_run(mode):
    k = pt.dscalar()
    function = pytensor.function([k], pf.External(lambda k: 1 / k, ())(k=k), mode=mode)
    assert function(4) == 0.25
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        function(0)


@pytest.mark.parametrize(("output", "message"), [(X[:2], r"shape \(2,\)"), (None, "None")])
def test_a_wrong_output_is_an_error_at_once(output, message):
    calls = []
    with pytest.raises(ValueError, match=f"returned {message}"):
        pf.External(lambda k: calls.append(k) or output, 3).simulate(k=range(100))
    assert len(calls) == 1


def test_bad_arguments_are_named():
    external = pf.External(counting([]), 3)
    for call, message in [
        (lambda: external(kk=1), "unexpected keyword argument 'kk'"),
        (lambda: pf.External(lambda a, b: 0, ())(a=1), "missing a required argument: 'b'"),
        (lambda: external.simulate(k="one"), "k must be numbers"),
        (lambda: pf.External(len, 0), "shape must be"),
        (lambda: pf.External(len, 1, executor=4), "executor must be"),
        (lambda: pf.External(len, 1, timeout=0), "timeout must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_ctrl_c_cancels_pending_runs_and_keeps_finished_ones():
    calls, release = [], threading.Event()

    def fn(k):
        calls.append(k)
        if k == 3 and not release.is_set():
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            release.wait(30)
        return k

    with ThreadPoolExecutor(1) as executor:
        external = pf.External(fn, (), executor)
        with pytest.raises(KeyboardInterrupt):
            external.simulate(k=range(100))
        release.set()
    assert calls == [0, 1, 2, 3] and external.runs()[0]["k"].tolist() == [0, 1, 2]


def test_ctrl_c_in_a_worker_keeps_the_runs_that_had_ended():
    class AtOnce(ThreadPoolExecutor):
        def submit(self, *call):
            wait([future := super().submit(*call)])
            return future

    def fn(k):
        if k == 1:
            raise KeyboardInterrupt
        return k

    with AtOnce(4) as executor, pytest.raises(KeyboardInterrupt):
        (external := pf.External(fn, (), executor)).simulate(k=range(9))
    assert external.runs()[0]["k"].tolist() == [0, 2, 3]


def test_a_timeout_kills_the_run_and_its_programs(tmp_path):
    def fn(k):
        if k:
            subprocess.run(["sh", "-c", 'sleep 1; touch "$0"', tmp_path / "survived"])
        print("a solver's chatter")
        return k

    _, status, node = run(pf.External(fn, (), timeout=0.5, retries=0), [0, 1])
    assert status.tolist() == [Status.OK, Status.UNFINISHED]
    assert "timeout=0.5 s" in node.op.explain_unfinished()
    time.sleep(1)
    assert not (tmp_path / "survived").exists()


def test_a_run_that_crashes_a_process_pool_takes_no_other_with_it():
    def fn(k):
        time.sleep(0.01)
        return os.kill(os.getpid(), signal.SIGKILL) if k == 3 else k

    with ProcessPoolExecutor(3) as executor:
        external = pf.External(fn, (), executor, retries=0)
        values, status, _ = run(external, range(20))
        np.testing.assert_array_equal(external.simulate(k=[30, 31]), [30, 31])
    assert np.flatnonzero(status == Status.UNFINISHED).tolist() == [3]
    np.testing.assert_array_equal(np.delete(values, 3), np.delete(range(20), 3))


def test_killing_a_dask_worker_changes_nothing(client, tmp_path):
    def fn(key):
        if key == 7 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return [key, 1 / key]

    external = pf.External(fn, 2, client)
    keys = np.arange(1, 30)
    np.testing.assert_array_equal(external.simulate(key=keys), np.c_[keys, 1 / keys])
    assert (tmp_path / "killed").exists()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        external.simulate(key=0)


def test_dasks_executor_really_tries_again(client, tmp_path):
    def flaky(k):
        with open(tmp_path / "tries", "a") as log:
            log.write("x")
        return k / ((tmp_path / "tries").stat().st_size > 2)

    assert pf.External(flaky, (), client.get_executor()).simulate(k=4.0) == 4


@pytest.mark.slow
@pytest.mark.parametrize("closed", ["client", "cluster"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_cluster_that_closes_gives_a_clear_error_and_the_runs_are_kept(client, closed, wrapped):
    def close_after_two_runs():
        while len(external.runs()[0]) < 2:
            time.sleep(0.02)
        (client if closed == "client" else client.cluster).close()

    executor = client.get_executor() if wrapped else client
    external = pf.External(lambda k: time.sleep(0.1) or k, (), executor)
    (closer := threading.Thread(target=close_after_two_runs)).start()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"executor is closed.*runs are kept"):
            external.simulate(k=range(200))
    closer.join()
    external.executor = None
    kept = external.runs()[0]["k"]
    assert len(kept) >= 2
    np.testing.assert_array_equal(external.simulate(k=kept), kept)


def test_a_pool_that_was_shut_down_gives_a_clear_error():
    with ThreadPoolExecutor(1) as pool:
        external = pf.External(counting([]), 3, pool)
        external.simulate(k=1)
    with pytest.raises(RuntimeError, match=r"executor is closed.*runs are kept"):
        external.simulate(k=[1, 2])
    assert len(external.runs()[0]) == 1


def test_a_run_that_crashes_a_loky_pool_takes_no_other_with_it():
    loky = pytest.importorskip("joblib.externals.loky")
    with loky.ProcessPoolExecutor(2) as pool:
        external = pf.External(lambda k: os._exit(1) if k == 3 else k, (), pool, retries=0)
        assert run(external, range(6))[1].tolist() == [0, 0, 0, Status.UNFINISHED, 0, 0]


SCRIPT = """
import multiprocessing, os, threading
from concurrent.futures import ProcessPoolExecutor
import helper

SCALE, SOLVER, LOCK, SEEN = 1, None, threading.Lock(), []

def start():
    global SOLVER
    SOLVER = 100

def fn(k):
    with LOCK:
        return SOLVER + SCALE * helper.GAIN * k

def total(k):
    SEEN.append(k)
    return os._exit(1) if k == 0 else sum(SEEN)

if __name__ == "__main__":
    import pymc_falsify as pf
    for method in ("fork", "spawn"):
        SCALE = helper.GAIN = 1
        with ProcessPoolExecutor(1, multiprocessing.get_context(method), start) as pool:
            print(pf.External(fn, (), pool).simulate(k=1))
            SCALE, helper.GAIN = 2, 3
            print(pf.External(fn, (), pool).simulate(k=1))
    with ProcessPoolExecutor(1, initializer=start) as pool:
        pf.External(fn, (), pool).simulate(k=1)
        def fn(k):
            return -k
        print(pf.External(fn, (), pool).simulate(k=1))
    with ProcessPoolExecutor(1, initializer=helper.start) as pool:
        print(pf.External(lambda k: helper.SOLVER, (), pool).simulate(k=1))
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        external = pf.External(total, (), pool, retries=0)
        try:
            external.simulate(k=0)
        except RuntimeError:
            print(*external.simulate(k=[4, 5, 6]))
"""


def test_a_pool_runs_the_function_as_it_is_now_and_keeps_its_settings(tmp_path):
    (tmp_path / "helper.py").write_text(
        "GAIN, SOLVER = 1, None\ndef start(): global SOLVER; SOLVER = 7"
    )
    (tmp_path / "job.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output([sys.executable, tmp_path / "job.py"], env=environment)
    assert list(map(float, printed.split())) == [101, 106, 101, 106, -1, 7, 4, 5, 6]


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_same_draws(client, tmp_path):
    def draws(executor):
        def fn(k):
            if executor_given and 0.9 < k < 1.1 and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return [k, k**2]

        executor_given = executor is not None
        with pm.Model():
            predicted = pf.External(fn, 2, executor)(k=pm.Uniform("k", 0, 10))
            pf.Unfalsified("y", predicted, pf.ErrorSidak(0.05), observed=[1, 1])
            return pf.sample(25, particles=100, random_seed=0, progressbar=False).posterior

    assert draws(client).equals(draws(None))
    assert (tmp_path / "killed").exists()


def test_a_pickled_model_keeps_its_executor():
    def fn(k):
        return threading.current_thread() is not threading.main_thread()

    with ThreadPoolExecutor(1) as executor:
        assert cloudpickle.loads(cloudpickle.dumps(pf.External(fn, (), executor))).simulate(k=1)


@pytest.mark.slow
def test_chains_in_other_processes_use_the_same_cluster(client):
    def fn(k):
        from distributed import get_worker

        return k if get_worker() else np.nan

    with pm.Model():
        y = pf.External(fn, (), client)(k=pm.Uniform("k", 0, 1))
        pf.Unfalsified("y", y, pf.ErrorSidak(0.1, 0.95), observed=0.5)
        result = pm.sample_smc(30, chains=2, cores=2, random_seed=0, progressbar=False)
    assert abs(result.posterior["k"] - 0.5).max() < 0.196


def test_stored_runs_live_as_long_as_the_model_and_no_longer():
    with pm.Model() as model:
        y = pf.External(counting([]), 3)(k=pm.Normal("k"))
        pf.Unfalsified("y", y, pf.ErrorSidak(1), observed=X)
    held = weakref.ref(y.owner.op.external)
    logp = cloudpickle.loads(cloudpickle.dumps(model)).compile_logp(mode="FAST_COMPILE")
    clone = model.copy()
    del model, y
    gc.collect()
    assert clone.compile_logp(mode="FAST_COMPILE")({"k": 1.0}) == logp({"k": 1.0}) > -np.inf
    del clone
    gc.collect()
    assert held() is None


def test_sampling_gives_the_same_draws_on_any_executor_and_repeats_no_run():
    def sample(fn, executor=None):
        with pm.Model():
            y = pm.Deterministic("fit", pf.External(fn, 3, executor)(k=pm.Uniform("k", 0, 5)))
            pf.Unfalsified("y", y, pf.ErrorSidak(0.3), observed=2 * X)
            return pf.sample(100, random_seed=0, progressbar=False).posterior["fit"].values

    calls = []
    with ThreadPoolExecutor(3) as executor:
        np.testing.assert_array_equal(sample(counting(calls), executor), sample(counting([])))
    assert len(calls) == len(set(calls))
    with pytest.raises((pf.NotConverged, RuntimeError), match="ZeroDivisionError"):
        sample(lambda k: k * X * (1 / (k < 2)))
