import numpy as np
import pytensor.tensor as pt
import pytest
from scipy.linalg import expm
from scipy.stats import gamma

import pymc_falsify as pf

N = 24


def tanks(t, y, p, u):
    """The response of the kth tank is the distribution function of a gamma law."""
    return p.rate * (pt.concatenate([[1], y[:-1]]) - y)


def chain_of(ode, **params):
    return ode([1], **params).owner.op.problem.system.chain


def test_only_a_long_chain_at_rest_has_precursors():
    chain = chain_of(pf.ODE(tanks, ["rate"], [0] * N, lambda t, y, p, u: y[6]), rate=1)
    assert chain == ([0, 1, 2, 3], list(range(4, N)), [4, 5, 6])
    assert not chain_of(pf.ODE(tanks, ["rate"], [0] * 11), rate=1).precursors
    assert not chain_of(pf.ODE(tanks, ["rate"], [0.5] * N), rate=1).precursors


def test_an_output_that_the_disturbance_never_reaches_keeps_its_relative_accuracy():
    ode = pf.ODE(tanks, ["rate"], [0] * N, lambda t, y, p, u: y[-1])
    times, rates = np.linspace(0.5, 1, 4), np.geomspace(0.01, 100, 21)
    exact = gamma.cdf(np.outer(rates, times), N)
    values = ode.simulate(times, rate=rates)
    assert exact[0, -1] < 1e-70
    assert (np.abs(values - exact).max(1) < 1e-5 * exact[:, -1]).all()
    np.testing.assert_array_equal(ode.simulate(times, rate=rates[-1]), values[-1])


def test_a_change_of_units_along_the_chain_loses_nothing():
    units = np.where((np.arange(N) > 5) & (np.arange(N) < 20), 1e-30, 1)
    rates = np.where(np.arange(N) == 12, 300, 3)
    ode = pf.ODE(
        lambda t, y, p, u: units * rates * tanks(t, y / units, p, u),
        ["rate"],
        [0] * N,
        lambda t, y, p, u: y[-1],
    )
    matrix, times = rates[:, None] * (np.eye(N, k=-1) - np.eye(N)), np.arange(1, 13)
    exact = [1 - expm(matrix * time).sum(1)[-1] for time in times]
    np.testing.assert_allclose(ode.simulate(times, rate=1), exact, atol=1e-6)


@pytest.mark.parametrize("watched", [1, N - 1])
def test_a_chain_needs_few_steps_for_its_values_and_derivatives(watched):
    # Without the floor, every method runs out of steps.
    ode = pf.ODE(tanks, ["rate"], [0] * N, lambda t, y, p, u: y[watched], max_steps=1000)
    times = np.linspace(2, 20, 10)
    node = ode(times, rate=2).owner
    shared = (each.data for each in node.inputs[2:])
    values, _, derivatives = node.op.with_derivatives().run(1, np.array([2.0]), *shared)
    np.testing.assert_allclose(values, gamma.cdf(2 * times, watched + 1), atol=1e-6)
    np.testing.assert_allclose(derivatives[0], times * gamma.pdf(2 * times, watched + 1), atol=1e-5)
