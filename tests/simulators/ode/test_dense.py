import numpy as np
import pytensor.tensor as pt
import pytest
from scipy.special import ellipj, ellipk

import pymc_falsify as pf
from pymc_falsify.simulators.ode.solver import DENSE, Solver

TIMES = np.sort([0, 0, 10, 10, *np.random.default_rng(0).uniform(0, 10, 2000)])


def pendulum(rtol):
    return pf.ODE(
        lambda t, y, p, u: (y[1], -(p.w**2) * pt.sin(y[0])),
        ["w"],
        [2, 0],
        lambda t, y, p, u: (y[0], t),
        rtol=rtol,
    )


def angle(w):
    m = np.sin(1) ** 2
    return 2 * np.arcsin(np.sin(1) * ellipj(ellipk(m) - np.outer(w, TIMES), m)[0])


@pytest.mark.parametrize("rtol", [1e-4, 1e-7, 1e-10])
def test_interpolated_outputs_meet_the_tolerance(rtol):
    w, node = np.linspace(0.2, 2, 11), pendulum(rtol)(TIMES, w=1).owner
    assert node.op.solver.ladder[:2] == DENSE
    shared = [each.data for each in node.inputs[2:]]
    values, status, _ = Solver(node.op.problem, DENSE).solve(1, w[:, None], *shared)
    angles, times = values.reshape(11, -1, 2).transpose(2, 0, 1)
    assert not status.any() and np.abs(times - TIMES).max() < 1e-14
    assert np.abs(angles - angle(w)).max() < 2 * 2 * rtol


def test_fast_swings_leave_for_the_grid_and_no_lane_affects_another():
    w, ode = np.geomspace(0.1, 60, 9), pendulum(1e-4)
    values = ode.simulate(TIMES, w=w)
    np.testing.assert_allclose(values[..., 0], angle(w), atol=2e-3)
    np.testing.assert_array_equal(values, [ode.simulate(TIMES, w=each) for each in w])
