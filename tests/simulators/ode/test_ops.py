import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from ode_systems import (
    CUBIC_QUINTIC,
    DATA,
    DECAY,
    FORCE,
    ROBERTSON,
    TIMES,
    TRUE,
    first_state,
    prior_draws,
    relative_error,
)
from pymc_falsify.models import bouc_wen
from pytensor.graph.replace import graph_replace

import pymc_falsify as pf
from pymc_falsify.graph.batching import BatchFunction
from pymc_falsify.simulators.ode import jit
from pymc_falsify.simulators.ode.ops import Solve
from pymc_falsify.simulators.ode.solver import Solver

pytestmark = pytest.mark.filterwarnings("error")


def test_the_batched_graph_equals_simulate_and_tightens_at_run_time():
    scalars = {name: pt.dscalar(name) for name in TRUE}
    x, accuracy = CUBIC_QUINTIC(TIMES, FORCE, **scalars), pt.dscalar()
    assert x.type.shape == (125,)
    x = graph_replace(x, {x.owner.inputs[0]: accuracy})
    function, draws = BatchFunction(list(scalars.values()), [x], [accuracy]), prior_draws(600)
    expected = CUBIC_QUINTIC.simulate(TIMES, FORCE, **draws)
    np.testing.assert_array_equal(function(*draws.values(), 1.0)[0], expected)
    (tight,) = function(*np.array([*TRUE.values()])[:, None], 1e-7)
    assert relative_error(tight[0], DATA["true"]) < 1e-8


@pytest.mark.parametrize("mode", ["NUMBA", "FAST_COMPILE"])
def test_times_and_samples_follow_set_data(mode):
    with pm.Model():
        times, samples = pm.Data("times", TIMES), pm.Data("samples", FORCE.values)
        x = CUBIC_QUINTIC(times, pf.Signal(samples, 0.01, hold="cubic"), **TRUE)
        function = pytensor.function([], x, mode=mode)
        pm.set_data({"times": TIMES[:20], "samples": FORCE.values[100:200]})
        signal = pf.Signal(FORCE.values[100:200], 0.01, hold="cubic")
        expected = CUBIC_QUINTIC.simulate(TIMES[:20], signal, **TRUE)
        np.testing.assert_allclose(function(), expected, rtol=1e-9)
        for bad, message in ((TIMES, "past the end"), ([0.2, 0.1], "sorted")):
            pm.set_data({"times": bad})
            with pytest.raises(ValueError, match=message):
                function()


@pytest.mark.parametrize("mode", ["NUMBA", "FAST_COMPILE"])
def test_a_compiled_function_raises_rather_than_pass_off_an_unfinished_solve(mode):
    rate = pt.dscalar()
    ode = pf.ODE(DECAY.rhs, ["rate"], [1], max_steps=3)
    with pytest.raises(RuntimeError, match="ran out of steps"):
        pytensor.function([rate], ode([1], rate=rate), mode=mode)(1.0)


def test_the_native_gradient_takes_one_solve_and_matches_finite_differences():
    logs = pt.dvector()
    rates = dict(zip("abc", pt.exp(pt.specify_shape(logs, 3)), strict=True))
    cost = (ROBERTSON([0.1, 10, 1e4], **rates) * [1, 1e4, -1]).sum()
    function = pytensor.function([logs], [cost, pt.grad(cost, logs)], mode="NUMBA")
    assert sum(isinstance(node.op, Solve) for node in function.maker.fgraph.apply_nodes) == 1
    point = np.log([0.04, 3e7, 1e4])
    expected = [(function(point + d)[0] - function(point - d)[0]) / 2e-3 for d in 1e-3 * np.eye(3)]
    np.testing.assert_allclose(function(point)[1], expected, rtol=1e-3)
    restored = cloudpickle.loads(cloudpickle.dumps(function))
    np.testing.assert_array_equal(restored(point)[1], function(point)[1])


def gradient_and_differences(ode, times, signal, point):
    """Both along the logarithm of each parameter, for a weighted sum of the outputs."""
    scalars = {name: pt.dscalar() for name in point}
    weights = np.random.default_rng(0).normal(size=len(times))
    gradient = pt.grad(ode(times, signal, **scalars) @ weights, list(scalars.values()))
    values = np.array([*point.values()], dtype=float)
    ours = np.ravel(BatchFunction(list(scalars.values()), gradient)(*values[:, None])) * values
    tight = pf.ODE(ode.rhs, ode.params, ode.y0, ode.observe, rtol=1e-10)
    up, down = (
        tight.simulate(times, signal, **dict(zip(point, shifted.T, strict=True))) @ weights
        for shifted in values * (1 + np.multiply.outer([3e-4, -3e-4], np.eye(len(values))))
    )
    return ours, (up - down) / 6e-4


@pytest.mark.parametrize("n", [1, 1.5, 2])
def test_the_bouc_wen_gradient_matches_finite_differences(n):
    system = bouc_wen(n)
    ours, expected = gradient_and_differences(system.ode, TIMES, FORCE, system.true)
    np.testing.assert_allclose(ours, expected, atol=2e-3 * np.abs(expected).max())


def test_a_free_exponent_has_a_gradient_from_rest():
    ode = pf.ODE(
        lambda t, y, p, u: (y[1], u - p.k * y[0] * abs(y[0]) ** p.n - y[1]),
        ["k", "n"],
        [0, 0],
        first_state,
    )
    ours, expected = gradient_and_differences(ode, TIMES, FORCE, {"k": 50, "n": 0.6})
    np.testing.assert_allclose(ours, expected, rtol=2e-3)


def test_the_gradient_sees_that_a_jump_moves():
    ode = pf.ODE(
        lambda t, y, p, u: pm.math.switch(y[0] < p.level, p.rate, 0.25),
        ["rate", "level"],
        [0],
    )
    rate, level = pt.dscalars(2)
    gradient = pt.grad(ode([3], rate=rate, level=level)[0], [rate, level])
    # y(3) = level + (3 - level / rate) / 4
    values = BatchFunction([rate, level], gradient)([2.0], [1.0])
    np.testing.assert_allclose(np.ravel(values), [1 / 16, 7 / 8], rtol=1e-4)


def test_an_ode_and_its_graph_survive_pickling():
    x = CUBIC_QUINTIC(TIMES, FORCE, **TRUE)
    expected = CUBIC_QUINTIC.simulate(TIMES, FORCE, **TRUE)
    ode, signal, graph = cloudpickle.loads(cloudpickle.dumps((CUBIC_QUINTIC, FORCE, x)))
    np.testing.assert_array_equal(ode.simulate(TIMES, signal, **TRUE), expected)
    assert graph.owner.op == x.owner.op


def test_threads_may_compile_and_solve_at_once():
    ode = pf.ODE(lambda t, y, p, u: -p.rate * y**3, ["rate"], [1])
    with ThreadPoolExecutor(8) as pool:
        values = list(pool.map(lambda rate: ode.simulate([1], rate=rate)[0], range(16)))
    np.testing.assert_allclose(values, (1 + 2 * np.arange(16)) ** -0.5, rtol=1e-5)


def test_new_data_and_tolerances_within_one_method_compile_nothing(monkeypatch):
    DECAY.simulate([1], rate=1)
    monkeypatch.setattr(jit, "load_named", None)
    ode = pf.ODE(DECAY.rhs, ["rate"], [1], rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(ode.simulate([2, 3], rate=2), np.exp([-4, -6]), rtol=1e-6)


def test_the_disk_cache_is_reused_repaired_and_optional(tmp_path, monkeypatch):
    source, compiled, compile_ = "define double @kernel() { ret double 1.0 }", [], jit._compile
    monkeypatch.setattr(jit, "_compile", lambda text: compiled.append(text) or compile_(text))

    def compilations_at_launch(folder):
        monkeypatch.setattr(jit, "_engines", {})
        monkeypatch.setattr(jit, "cache_folder", lambda: folder)
        compiled.clear()
        assert jit.load(source)
        return len(compiled)

    assert [compilations_at_launch(tmp_path) for _ in range(2)] == [1, 0]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-10])
    assert [compilations_at_launch(tmp_path) for _ in range(2)] == [1, 0]
    assert compilations_at_launch(entry / "cannot be made") == 1


@pytest.mark.slow
def test_concurrent_processes_share_one_cache(tmp_path):
    script = (
        "import pymc_falsify as pf, sys;"
        "decay = pf.ODE(lambda t, y, p, u: -y, [], [1]);"
        "print(decay.simulate([1]).round(5), 'numba' in sys.modules)"
    )
    environment = {**os.environ, "PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    launches = [
        subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE)
        for _ in range(4)
    ]
    assert {launch.communicate()[0].strip() for launch in launches} == {b"[0.36788] False"}
    assert len(list((tmp_path / "pymc_falsify").iterdir())) == 1


@pytest.mark.slow
def test_a_kernel_that_fails_to_compile_inside_numba_raises(monkeypatch, capsys):
    def interrupted(solver, rung):
        raise KeyboardInterrupt

    rate, ode = pt.scalar(), pf.ODE(lambda t, y, p, u: [-p.k * y[0] ** 3], ["k"], [1.0])
    solve = pytensor.function([rate], ode([1.0], k=rate), mode="NUMBA")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="was stopped"):
        patch.setattr(Solver, "kernel", interrupted)
        solve(1.5)
    assert "KeyboardInterrupt" in capsys.readouterr().err
    np.testing.assert_allclose(solve(1.5), 0.5, rtol=1e-3)
