"""Equations that fool a plain error estimate, solved with the default settings."""

import math

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from ode_systems import DECAY, first_state, jacobian, status_of
from scipy.special import wrightomega
from small_models import assert_evidence

import pymc_falsify as pf
from pymc_falsify.graph.contracts import Status

GRIDS = [np.array([1.0, 3, 10]), np.linspace(0.1, 10, 100)]
PULSES = {
    "two switches": lambda t, a, w: pm.math.switch((t > a) & (t < a + w), 1 / w, 0),
    "abs": lambda t, a, w: (abs(t - a - w / 2) < w / 2) / w,
    "square": lambda t, a, w: ((t - a - w / 2) ** 2 < w**2 / 4) / w,
    "triangle": lambda t, a, w: pm.math.maximum(0, 1 - abs(2 * (t - a) / w - 1)) * 2 / w,
    "gaussian": lambda t, a, w: pt.exp(-((2 * (t - a) / w - 1) ** 2)) * 2 / w / np.sqrt(np.pi),
    "tanh": lambda t, a, w: (pt.tanh(9 * (t - a) / w) - pt.tanh(9 * (t - a - w) / w)) / 2 / w,
}


@pytest.mark.parametrize("shape", PULSES)
def test_a_short_pulse_is_felt_and_its_time_has_a_gradient(shape):
    ode = pf.ODE(lambda t, y, p, u: PULSES[shape](t, p.a, p.w) - 0.1 * y, ["a", "w"], [0])
    a, w = np.array([3.33, 3.0, 7.123]), np.array([0.01, 1e-3, 1e-5])
    exact = np.exp(-0.1 * (10 - a - w / 2))
    for times in GRIDS:
        np.testing.assert_allclose(ode.simulate(times, a=a, w=w)[:, -1], exact, rtol=1e-4)
    slopes = jacobian(ode, GRIDS[0], a=3.33, w=0.01)[:, -1]
    np.testing.assert_allclose(slopes, [0.1 * exact[0], 0.05 * exact[0]], atol=2e-3)


@pytest.mark.parametrize(
    ("train", "area"),
    [
        (lambda t: pt.sin(np.pi * t) ** 1000, 10 * math.comb(1000, 500) / 2**1000),
        (lambda t: t % 0.1 < 1e-3, 0.1),
        (lambda t: pt.sin(20 * np.pi * t) > np.cos(0.01 * np.pi), 0.1),
        (
            lambda t: pt.exp(-((pt.arcsin(pt.sin(np.pi * t / 2)) * 300) ** 2)),
            10 / 300 / np.sqrt(np.pi),
        ),
    ],
)
def test_every_pulse_of_a_train_counts(train, area):
    ode = pf.ODE(lambda t, y, p, u: 1.0 * train(t), [], [0])
    np.testing.assert_allclose(ode.simulate([10]), area, rtol=1e-4)


@pytest.mark.parametrize(
    "inside", [lambda x: (x > 3.33) & (x < 3.34), lambda x: abs(x - 3) < 0.005]
)
def test_a_narrow_window_of_a_state_is_not_leapt(inside):
    ode = pf.ODE(lambda t, y, p, u: (1, 100.0 * inside(y[0])), [], [0, 0])
    np.testing.assert_allclose(ode.simulate([10]), [[10, 1]], rtol=1e-3)


@pytest.mark.parametrize("times", [np.arange(1.0, 11), GRIDS[1]])
def test_a_logarithm_of_a_decay_is_right_inside_or_outside_the_ode(times):
    rate = np.array([0.1, 5, 20])
    logged = pf.ODE(DECAY.rhs, ["rate"], [1], lambda t, y, p, u: pt.log(y))
    exact = -np.outer(rate, times)
    np.testing.assert_allclose(logged.simulate(times, rate=rate), exact, rtol=2e-4)
    np.testing.assert_allclose(np.log(DECAY.simulate(times, rate=rate)), exact, rtol=2e-4)


@pytest.mark.parametrize("n", [5, 100])
def test_a_gradient_at_an_equilibrium_is_accurate(n):
    ode = pf.ODE(
        lambda t, y, p, u: (y[1], p.f - 100 * y[0] - 0.1 * y[1]), ["f"], [0, 0], first_state
    )
    times, w = np.linspace(0, 10, n + 1)[1:], np.sqrt(100 - 0.05**2)
    exact = (1 - np.exp(-0.05 * times) * (np.cos(w * times) + 0.05 / w * np.sin(w * times))) / 100
    np.testing.assert_allclose(jacobian(ode, times, f=0)[0], exact, atol=4e-6)


@pytest.mark.parametrize("times", GRIDS)
@pytest.mark.parametrize("power", [0.5, 0.3, 0.8])
def test_a_tank_drains_and_stays_empty(times, power):
    ode = pf.ODE(lambda t, y, p, u: -(y**power), [], [1], lambda t, y, p, u: (y, y**power))
    level = np.maximum(1 - (1 - power) * times, 0) ** (1 / (1 - power))
    values = ode.simulate(times)
    np.testing.assert_allclose(values[:, 0], level, atol=1e-5)
    np.testing.assert_allclose(values[:, 1], level**power, atol=1e-3)
    assert (values >= 0).all()


def test_two_tanks_level_out():
    ode = pf.ODE(lambda t, y, p, u: pt.sqrt(y[0] - y[1]) * np.array([-1, 1]), [], [1, 0])
    np.testing.assert_allclose(ode.simulate([0.5, 3]), [[0.625, 0.375], [0.5, 0.5]], atol=1e-5)


@pytest.mark.parametrize("root", [pt.sqrt, lambda x: pt.sqrt(pt.maximum(x, 0))])
def test_the_root_of_a_fast_decay_is_integrated(root):
    ode = pf.ODE(lambda t, y, p, u: (-40 * y[0], root(y[0])), [], [1, 0], lambda t, y, p, u: y[1])
    np.testing.assert_allclose(ode.simulate([1, 2, 4, 8, 12, 24]), 0.05, rtol=1e-4)


def test_a_state_driven_out_of_a_roots_domain_diverges_unless_the_root_is_not_taken():
    driven = pf.ODE(lambda t, y, p, u: -1 - pt.sqrt(y), [], [1])
    assert status_of(driven, [3]) == Status.DIVERGED
    spared = pf.ODE(lambda t, y, p, u: (-1, pt.switch(y[0] > 0, pt.sqrt(y[0]), 0)), [], [1, 0])
    np.testing.assert_allclose(spared.simulate([3]), [[-2, 2 / 3]], rtol=1e-4)


def michaelis_menten(times, v, km):
    return km * wrightomega((1 - v * times) / km - np.log(km))


@pytest.mark.parametrize("times", GRIDS)
@pytest.mark.parametrize("size", [lambda y: y, abs])
def test_saturated_elimination_stops_at_zero(times, size):
    ode = pf.ODE(lambda t, y, p, u: -p.v * y / (p.km + size(y)), ["v", "km"], [1])
    v, km = np.meshgrid([0.7, 0.95, 2], np.geomspace(1e-10, 1, 11))
    exact = michaelis_menten(times, v[..., None], km[..., None])
    np.testing.assert_allclose(ode.simulate(times, v=v, km=km), exact, atol=1e-4)


@pytest.mark.parametrize("times", GRIDS)
@pytest.mark.parametrize(
    "rate",
    [
        lambda x: x**2 / (1 + x**2),
        lambda x: x**4 / (1 + x**4),
        pt.tanh,
        lambda x: pt.clip(x, -1, 1),
    ],
)
def test_other_steep_rates_stop_at_zero(times, rate):
    ode = pf.ODE(lambda t, y, p, u: -0.95 * rate(1e6 * y), [], [1])
    np.testing.assert_allclose(ode.simulate(times), np.maximum(1 - 0.95 * times, 0), atol=1e-4)


def test_a_state_times_its_logarithm_may_underflow():
    ode = pf.ODE(lambda t, y, p, u: y * pt.log(y), [], [0.5])
    np.testing.assert_allclose(ode.simulate(GRIDS[0]), 0.5 ** np.exp(GRIDS[0]), 1e-4, 1e-90)


def test_a_removable_pole_is_crossed():
    ode = pf.ODE(lambda t, y, p, u: (1, y[0] / (1 - pt.exp(-y[0])) - y[0] / 2), [], [-1, 0])
    np.testing.assert_allclose(ode.simulate([2])[0], [1, 2.0550092], rtol=1e-5)


def test_a_fit_keeps_the_models_that_run_out_of_substrate():
    ode = pf.ODE(lambda t, y, p, u: -p.v * y / (p.km + y), ["v", "km"], [1])
    times = np.linspace(0.25, 5, 20)
    data = michaelis_menten(times, 1, 1e-3) + np.random.default_rng(0).normal(0, 0.01, 20)
    with pm.Model():
        left = ode(times, v=pm.Uniform("v", 0.5, 2), km=10 ** pm.Uniform("log_km", -8, 0))
        pf.Unfalsified("y", left, pf.Likelihood(0.01), observed=data)
        idata = pf.sample(random_seed=0, progressbar=False)
    assert_evidence(idata, 61.656)
    assert abs((idata.posterior["log_km"] < -6).mean() - 0.34) < 0.05


def test_a_start_time_is_stated_or_hinted_at():
    years = np.arange(1900.0, 1910)
    exact = np.exp(-0.3 * (years - 1900))
    dated = pf.ODE(DECAY.rhs, ["rate"], [1], t0=1900)
    np.testing.assert_allclose(dated.simulate(years, rate=0.3), exact, rtol=1e-5)
    with pm.Model(), pytest.raises(pf.ModelFalsified, match=r"ODE\(t0=1900\)"):
        level = DECAY(years, rate=pm.Uniform("rate", 0.1, 1))
        pf.Unfalsified("y", level, pf.ErrorSidak(0.01), observed=exact)
        pf.sample(100, random_seed=0, progressbar=False)
