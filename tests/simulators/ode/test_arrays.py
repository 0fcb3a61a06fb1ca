"""Vector and matrix parameters, linear solves and uneven inputs."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from ode_systems import DECAY, by_scipy, jacobian
from scipy import interpolate, linalg

import pymc_falsify as pf
from pymc_falsify.graph.batching import BatchFunction

DRIFT = np.eye(3) - np.eye(3, k=-1)
TIMES, Y0 = np.array([0.5, 2]), [1, 0, 0, 0, 0, 0]
# The zero in its corner needs a pivot.
MASS, K = np.array([[0, 1, 0.2], [1, 2, 0], [0.3, 0, 1]]), np.array([3.0, 2, 1])


def frame(t, y, p, u):
    return y[3:], pt.linalg.solve(p.M, -DRIFT.T @ (p.k * (DRIFT @ y[:3])) - p.c * y[3:])


FRAME = pf.ODE(frame, {"k": 3, "M": (3, 3), "c": ()}, Y0)


def exact(k, mass, c):
    forces = np.linalg.solve(mass, np.hstack([DRIFT.T @ np.diag(k) @ DRIFT, c * np.eye(3)]))
    return np.array([linalg.expm(np.vstack([np.eye(3, 6, 3), -forces]) * t) @ Y0 for t in TIMES])


def test_axes_before_a_parameters_shape_are_separate_solves():
    k, c = np.array([K, 2 * K])[:, None], np.array([0.1, 0.2, 0.3])
    values = FRAME.simulate(TIMES, k=k, M=MASS, c=c)
    np.testing.assert_allclose(values, [[exact(a, MASS, b) for b in c] for a in k[:, 0]], 1e-4)
    graph = FRAME(TIMES, k=k, M=MASS, c=c)
    assert graph.type.shape == (2, 3, 2, 6)
    np.testing.assert_array_equal(graph.eval(mode="FAST_COMPILE"), values)


def test_a_matrix_has_a_batched_gradient():
    mass = pt.dmatrix()
    gradient = pt.grad(FRAME(TIMES, k=K, M=mass, c=0.1)[0, 0], mass)
    steps = 1e-6 * np.eye(9).reshape(9, 3, 3)
    expected = [(exact(K, MASS + d, 0.1) - exact(K, MASS - d, 0.1))[0, 0] / 2e-6 for d in steps]
    (found,) = BatchFunction([mass], [gradient])(np.array([MASS, MASS]))
    np.testing.assert_allclose(found[1].ravel(), expected, atol=1e-4)


def test_a_matrix_may_depend_on_the_state():
    def matrix(y, xp):
        return xp.stack(
            [xp.stack([xp.cos(y[0]), -xp.sin(y[0])]), xp.stack([xp.sin(y[0]), xp.cos(y[0])])]
        )

    ode = pf.ODE(lambda t, y, p, u: 3 + pt.linalg.solve(matrix(y, pt), p.b), {"b": 2}, [0, 0])

    def solved(b):
        return by_scipy(lambda t, y: 3 + np.linalg.solve(matrix(y, np), b), [0, 0], [0, 2])[1:]

    np.testing.assert_allclose(ode.simulate([2], b=[1, 0.5]), solved([1, 0.5]), rtol=1e-4)
    b = np.array([1, 0.5])
    expected = [(solved(b + d) - solved(b - d)) / 2e-5 for d in 1e-5 * np.eye(2)]
    np.testing.assert_allclose(jacobian(ode, [2], b=[1, 0.5]), expected, atol=1e-4)


@pytest.mark.parametrize("n", [2, 3, 4, 5, 90])
@pytest.mark.parametrize(("hold", "degree"), [("zero", 0), ("linear", 1), ("cubic", 3)])
def test_an_uneven_input_is_integrated_exactly(n, hold, degree):
    rng = np.random.default_rng(n)
    sampled, values = 5 + np.cumsum(rng.uniform(0.01, 1, n)), rng.normal(size=n)
    if degree == 3:
        spline = interpolate.CubicSpline(sampled, values)
    else:
        chords = np.diff(values) / np.diff(sampled)
        spline = interpolate.PPoly([degree * chords, values[:-1]], sampled)
    times, area = np.linspace(sampled[0], sampled[-1], 7), spline.antiderivative()
    ode, signal = pf.ODE(lambda t, y, p, u: u, [], [0]), pf.Signal(values, times=sampled, hold=hold)
    np.testing.assert_allclose(ode.simulate(times, signal), area(times) - area(times[0]), atol=1e-9)


def test_uneven_samples_follow_set_data():
    with pm.Model():
        signal = pf.Signal(pm.Data("u", [0.0, 1, 1]), times=[0, 1, 4])
        function = pytensor.function([], pf.ODE(lambda t, y, p, u: u, [], [0])([4], signal))
        pm.set_data({"u": [2.0, 2, 0]})
        np.testing.assert_allclose(function(), 5)
        pm.set_data({"u": [2.0, 2]})
        with pytest.raises(ValueError, match="one sample for each"):
            function()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FRAME.simulate([1], k=[1, 2], M=MASS, c=1), r"k has shape \(2,\)"),
        (lambda: FRAME([1], k=K, M=pt.dvector(), c=1), "M has shape"),
        (lambda: pf.ODE(DECAY.rhs, {"rate": 0.5}, [1]), "Values are passed"),
        (lambda: pf.ODE(DECAY.rhs, {"rate": (30, 30)}, [1]), "500 parameters"),
        (lambda: pf.Signal([1, 2], 1, times=[0, 1]), "not both"),
        (lambda: pf.Signal([1, 2], times=[1, 1]), "must increase"),
        (lambda: pf.Signal([1, 2], times=[1, 2, 3]), "as many times"),
        (lambda: DECAY([5], pf.Signal([1, 2], times=[1, 3]), rate=1), "past the end"),
        (lambda: pf.ODE(DECAY.rhs, ["rate"], [1], t0=1)([1], pf.Signal([1, 2], 1), rate=1), "t0"),
    ],
)
def test_bad_shapes_and_sample_times_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
