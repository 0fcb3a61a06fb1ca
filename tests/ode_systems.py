"""Systems and reference solutions that the solver's tests share."""

from itertools import pairwise

import numpy as np
from locations import REFERENCE, reference
from scipy.integrate import solve_ivp

import pymc_falsify as pf
from pymc_falsify.graph.batching import BatchFunction, evaluate

TRUE, BOUNDS = (reference("cubic_quintic")[key] for key in ("true", "uniform_priors"))
DATA, _FORCE = (
    np.genfromtxt(REFERENCE / f"cubic_quintic_{name}.csv", delimiter=",", names=True)
    for name in ("data", "force")
)
TIMES, FORCE = DATA["t"], pf.Signal(_FORCE["force"], dt=0.01)


def cubic_quintic_rhs(t, y, p, u):
    x, v = y
    return v, (u - p.c * v - p.k * x - p.k3 * x**3 - p.k5 * x**5) / p.m


def first_state(t, y, p, u):
    return y[0]


CUBIC_QUINTIC = pf.ODE(cubic_quintic_rhs, list(TRUE), [0, 0], first_state)
DECAY = pf.ODE(lambda t, y, p, u: -p.rate * y, ["rate"], [1])


def robertson(y, a, b, c):
    return -a * y[0] + c * y[1] * y[2], a * y[0] - c * y[1] * y[2] - b * y[1] ** 2, b * y[1] ** 2


ROBERTSON = pf.ODE(lambda t, y, p, u: robertson(y, p.a, p.b, p.c), ["a", "b", "c"], [1, 0, 0])


def prior_draws(n, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.uniform(*ends, n) for name, ends in BOUNDS.items()}


def by_scipy(rhs, y0, grid, method="DOP853", rtol=1e-11, atol=1e-14):
    """The states at each point of `grid`, where SciPy starts afresh."""
    states = [np.asarray(y0, dtype=float)]
    for span in pairwise(grid):
        states.append(solve_ivp(rhs, span, states[-1], method, rtol=rtol, atol=atol).y[:, -1])
    return np.array(states)


def relative_error(values, exact):
    """The largest error along the last axis, over the RMS."""
    return np.abs(values - exact).max(-1) / np.sqrt(np.mean(np.square(exact), -1))


def status_of(ode, times, input=None, **params):
    """As a sampler reads it."""
    node = ode(times, input, **params).owner
    return BatchFunction([node.inputs[0].type()], [node.outputs[1]])(np.zeros(1))[0][0]


def jacobian(ode, times, input=None, **params):
    """The derivatives that a gradient uses, with an axis of scalar parameters before time."""
    node = ode(times, input, **params).owner
    return evaluate(node.op._derivatives(*node.inputs))[0]
