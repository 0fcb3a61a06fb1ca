from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ode_systems import (
    CUBIC_QUINTIC,
    DATA,
    DECAY,
    FORCE,
    ROBERTSON,
    TIMES,
    TRUE,
    by_scipy,
    cubic_quintic_rhs,
    first_state,
    prior_draws,
    relative_error,
    robertson,
    status_of,
)
from scipy.interpolate import CubicSpline

import pymc_falsify as pf
from pymc_falsify.graph.contracts import Status

SPRING = pf.ODE(lambda t, y, p, u: (y[1], -(p.w**2) * y[0]), ["w"], [1, 0], first_state)
FRICTION = pf.ODE(
    lambda t, y, p, u: (y[1], u - p.k * y[0] - p.f * pt.sign(y[1])),
    ["k", "f", "x0"],
    lambda p: [p.x0, 0],
    first_state,
)


@pytest.fixture(scope="module")
def prior():
    draws = prior_draws(2000)
    p = SimpleNamespace(**draws)

    def rhs(t, y):
        force = np.interp(t, FORCE.times, FORCE.values)
        return np.concatenate(cubic_quintic_rhs(t, y.reshape(2, -1), p, force))

    return draws, by_scipy(rhs, np.zeros(4000), FORCE.times, rtol=1e-12)[4::4, :2000].T


@pytest.mark.parametrize("unit", [1, 1e9, 1e-9])
def test_prior_draws_are_within_a_thousandth_of_dop853_in_any_units(prior, unit):
    draws, exact = prior
    draws = {**draws, "k3": draws["k3"] / unit**2, "k5": draws["k5"] / unit**4}
    values = CUBIC_QUINTIC.simulate(TIMES, pf.Signal(FORCE.values * unit, 0.01), **draws)
    assert np.mean(relative_error(values / unit, exact) < 1e-3) >= 0.995


@pytest.mark.parametrize("rtol", [1e-4, 1e-6, 1e-8])
def test_error_follows_rtol(rtol):
    ode = pf.ODE(cubic_quintic_rhs, list(TRUE), [0, 0], first_state, rtol=rtol)
    assert relative_error(ode.simulate(TIMES, FORCE, **TRUE), DATA["true"]) < 3 * rtol


@pytest.mark.parametrize("n", [10, 100, 1000, 10_000])
def test_no_sampling_rate_fools_the_error_estimate(n):
    per_step = np.concatenate([np.geomspace(0.01, 10, 200), 2 * np.pi / np.arange(1, 33)])
    per_step = per_step[per_step * n < 5000]
    times = np.arange(1, n + 1)
    assert (
        np.abs(SPRING.simulate(times, w=per_step) - np.cos(np.outer(per_step, times))).max() < 5e-4
    )


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(0, 199), min_size=1, max_size=70), st.sampled_from([1, 2]))
def test_a_result_does_not_depend_on_its_batch(rows, cores):
    draws = prior_draws(200)
    draws["m"][:20] = np.geomspace(1e-9, 0.1, 20)  # down to stiff
    draws["c"][:20] = 5
    draws["k5"][20:24] = -1e9  # blows up
    draws["k"][24] = np.nan
    whole = CUBIC_QUINTIC.simulate(TIMES[:10], FORCE, **draws)
    with pf.use_cores(cores):
        part = CUBIC_QUINTIC.simulate(TIMES[:10], FORCE, **{k: v[rows] for k, v in draws.items()})
    np.testing.assert_array_equal(part, whole[rows])


@pytest.mark.parametrize("hold", ["zero", "linear", "cubic"])
def test_several_inputs_and_outputs_at_irregular_and_repeated_times(hold):
    rng = np.random.default_rng(1)
    signal = pf.Signal(rng.normal(size=(21, 2)), dt=0.25, t0=-1, hold=hold)
    times = np.sort([-1, -1, 0.5, 0.5, 0.75, 4, *rng.uniform(-1, 4, 20)])

    def held(t):
        if hold == "cubic":
            return CubicSpline(signal.times, signal.values)(t)
        if hold == "zero":
            return signal.values[np.searchsorted(signal.times, t, "right") - 1]
        return np.array([np.interp(t, signal.times, column) for column in signal.values.T])

    ode = pf.ODE(
        lambda t, y, p, u: (y[1] + u[0], -p.k * pm.math.sin(y[0]) + t * u[1]),
        ["k", "x0"],
        lambda p: (p.x0, 2 * p.x0),
        lambda t, y, p, u: (y[0], y[1] * p.k, u[1] + t),
    )
    grid = np.union1d(times, signal.times)
    states = by_scipy(
        lambda t, y: (y[1] + held(t)[0], -3 * np.sin(y[0]) + t * held(t)[1]), [0.2, 0.4], grid
    )[np.searchsorted(grid, times)]
    exact = np.column_stack([states * [1, 3], [held(t)[1] + t for t in times]])
    np.testing.assert_allclose(ode.simulate(times, signal, k=3, x0=0.2), exact, atol=1e-4)


def test_forcing_that_is_a_function_of_time_is_resolved_between_outputs():
    ode = pf.ODE(lambda t, y, p, u: p.w * pm.math.cos(p.w * t), ["w"], [0])
    times, w = np.linspace(0, 10, 101), np.array([1, 30, 100, 400])
    np.testing.assert_allclose(ode.simulate(times, w=w), np.sin(np.outer(w, times)), atol=1e-4)


def test_a_state_that_is_switched_on_late_is_accurate():
    ode = pf.ODE(lambda t, y, p, u: pm.math.switch(t > p.onset, 1, 0), ["onset"], [0])
    onset = np.array([0, 0.3, 1, 2.7])
    np.testing.assert_allclose(
        ode.simulate([1, 3], onset=onset), np.maximum([1, 3] - onset[:, None], 0), atol=1e-5
    )


def test_a_long_chain_starts_from_rest():
    from scipy.stats import gamma

    ode = pf.ODE(lambda t, y, p, u: pm.math.concatenate([[1], y[:-1]]) - y, [], [0] * 20)
    times = np.array([1, 10, 30])
    exact = gamma.cdf(times[:, None], np.arange(1, 21))
    np.testing.assert_allclose(ode.simulate(times), exact, atol=1e-6)


def test_atol_keeps_a_decayed_state_accurate():
    ode = pf.ODE(DECAY.rhs, ["rate"], [1], atol=0)
    for times in (np.array([1, 100]), np.linspace(0, 100, 200)):
        np.testing.assert_allclose(ode.simulate(times, rate=1), np.exp(-times), rtol=1e-3)


def test_coulomb_friction_loses_equal_amplitudes_and_then_sticks():
    times = np.pi * np.arange(11)
    amplitude = 1 - 0.22 * np.minimum(np.arange(11), 5)
    exact = amplitude * (-1.0) ** np.minimum(np.arange(11), 5)
    at_rest = pf.Signal([0, 0], dt=40)
    values = FRICTION.simulate(times, at_rest, k=1, f=0.11, x0=1)
    np.testing.assert_allclose(values, exact, atol=1e-5)


def test_stick_and_slip_match_a_time_stepping_scheme():
    friction = np.array([0.5, 3, 8, 50])
    x, v, h, exact = np.zeros(4), np.zeros(4), 1e-5, []
    for step, force in enumerate(np.interp(h * np.arange(0.5, 1e5), FORCE.times, FORCE.values), 1):
        free = v + h * (force - 50 * x)
        v = free - np.minimum(np.maximum(free, -h * friction), h * friction)
        x = x + h * v
        if step % 4000 == 0:
            exact.append(x)
    values = FRICTION.simulate(TIMES[:25], FORCE, k=50, f=friction, x0=0)
    np.testing.assert_allclose(values, np.transpose(exact), atol=1e-5)
    assert np.ptp(values[2]) > 1e-3


@pytest.mark.parametrize("times", [np.geomspace(1e-5, 1e5, 30), np.linspace(1, 1e5, 200)])
def test_robertson_matches_radau(times):
    exact = by_scipy(
        lambda t, y: robertson(y, 0.04, 3e7, 1e4), [1, 0, 0], [0, *times], "Radau", 1e-8
    )
    values = ROBERTSON.simulate(times, a=0.04, b=3e7, c=1e4)
    np.testing.assert_allclose(values, exact[1:], rtol=1e-4, atol=1e-13)


def test_van_der_pol_matches_radau_whether_stiff_or_not():
    def slopes(y, mu):
        return y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]

    ode = pf.ODE(lambda t, y, p, u: slopes(y, p.mu), ["mu"], [2, 0], first_state)
    for mu, times in ((1000, np.linspace(0, 3000, 31)), (1, np.linspace(0, 30, 31))):
        exact = by_scipy(lambda t, y, mu=mu: slopes(y, mu), [2, 0], times, "Radau", 1e-7, 1e-9)
        np.testing.assert_allclose(ode.simulate(times, mu=mu), exact[:, 0], atol=2e-4)


@pytest.mark.parametrize(
    "slope",
    [lambda y: y**2, lambda y: y**5, lambda y: 1000 * y, lambda y: pm.math.log(y - 2)],
    ids=["pole", "slow pole", "overflow", "undefined"],
)
def test_a_blow_up_is_diverged(slope):
    ode = pf.ODE(lambda t, y, p, u: slope(y), [], [1])
    assert status_of(ode, [0.1, 5]) == Status.DIVERGED
    assert np.isnan(ode.simulate([0.1, 5])).all()


def test_an_output_that_is_not_finite_is_diverged():
    ode = pf.ODE(DECAY.rhs, ["rate"], [1], lambda t, y, p, u: pm.math.log(y[0] - 0.5))
    times = np.linspace(0, 1, 100)
    assert status_of(ode, times, rate=[0.1, 2]).tolist() == [Status.OK, Status.DIVERGED]


def test_running_out_of_steps_is_unfinished():
    assert status_of(SPRING, [1], w=[1, 1e9]).tolist() == [Status.OK, Status.UNFINISHED]
    assert np.isnan(SPRING.simulate([1], w=1e9)).all()


def test_overflow_of_an_explicit_step_is_not_divergence():
    times = np.linspace(0, 1, 100)
    np.testing.assert_allclose(DECAY.simulate(times, rate=1e12), times == 0, atol=1e-9)
