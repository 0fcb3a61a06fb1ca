import numpy as np
import pymc as pm
import pytest
from ode_systems import by_scipy

import pymc_falsify as pf
from pymc_falsify.simulators.ode.control import Adaptive, OnGrid
from pymc_falsify.simulators.ode.expression import apply, as_expr, leaf, walk
from pymc_falsify.simulators.ode.kernel import Method
from pymc_falsify.simulators.ode.problem import Problem
from pymc_falsify.simulators.ode.solver import Rung, Solver
from pymc_falsify.simulators.ode.steppers import (
    CLASSICAL4,
    DORMAND_PRINCE8,
    KUTTA4,
    RODAS4,
    TSITOURAS5,
)

STEPPERS = {"classical": CLASSICAL4, "kutta": KUTTA4, "tsitouras": TSITOURAS5, "rodas": RODAS4}


def rhs(t, y):
    return [y[1] + t * y[0] ** 2, -y[0] - y[0] ** 3 + y[1] / (2 + t)]


def one_step(stepper, h):
    t, y = leaf(), [leaf(), leaf()]
    step = stepper.step(rhs, t, y, rhs(t, y), as_expr(h))
    values = {t: as_expr(0.5), y[0]: as_expr(0.7), y[1]: as_expr(-0.4)}
    for node in walk(step.state + step.error, values):
        values[node] = apply(node.op, *(values[arg] for arg in node.args)) if node.args else node
    return np.reshape([values[node].payload for node in step.state + step.error], (2, 2))


@pytest.mark.parametrize("name", STEPPERS)
def test_a_step_and_its_estimate_converge_at_their_orders(name):
    stepper, errors = STEPPERS[name], []
    for h in (0.02, 0.01):
        state, estimate = one_step(stepper, h)
        exact = by_scipy(rhs, [0.7, -0.4], [0.5, 0.5 + h], rtol=1e-13)[1]
        errors.append([np.linalg.norm(state - exact), np.linalg.norm(estimate)])
    np.testing.assert_allclose(
        np.log2(np.divide(*errors)), [stepper.order + 1, stepper.order], atol=0.3
    )


def test_the_high_order_step_converges_at_order_eight():
    exact = [by_scipy(rhs, [0.7, -0.4], [0.5, 0.5 + h], rtol=3e-14)[1] for h in (0.4, 0.2)]
    found = [one_step(DORMAND_PRINCE8, h)[0] for h in (0.4, 0.2)]
    assert np.log2(np.divide(*np.linalg.norm(np.subtract(found, exact), axis=1))) > 8.5


METHODS = {
    **{
        f"grid {name}": Method(OnGrid, STEPPERS[name])
        for name in ("classical", "kutta", "tsitouras")
    },
    **{f"adaptive {n}": Method(Adaptive, STEPPERS[n]) for n in ("kutta", "tsitouras", "rodas")},
    "adaptive dormand-prince": Method(Adaptive, DORMAND_PRINCE8),
}
PENDULUM = pf.ODE(
    lambda t, y, p, u: (y[1], p.gain * u - p.k * pm.math.sin(y[0]) - 0.1 * t * y[1]),
    ["k", "gain", "x0"],
    lambda p: (p.x0**2, 0),
    lambda t, y, p, u: (y[0], p.k * y[1] + u),
)


@pytest.mark.parametrize("hold", ["zero", "linear", "cubic"])
@pytest.mark.parametrize("name", METHODS)
def test_derivatives_match_finite_differences_for_every_method_and_hold(name, hold):
    signal = pf.Signal(np.cos(np.arange(101) / 7), dt=0.02, hold=hold)
    times, point = np.linspace(0.03, 2, 9), np.array([3, 1.5, 0.8])
    node = PENDULUM(times, signal, k=3, gain=1.5, x0=0.8).owner
    shared, problem = [each.data for each in node.inputs[2:]], node.op.problem
    method = METHODS[name]
    ladder = (Rung(method, 1e-3 if method.control is Adaptive else 1),)
    solver = Solver(Problem(problem.system, problem.degree, sensitivities=True), ladder)
    _, status, derivatives = solver.solve(1, point[None], *shared)
    up, down = (node.op.run(1e-6, point + shift * np.eye(3), *shared)[0] for shift in (1e-4, -1e-4))
    assert status == 0
    np.testing.assert_allclose(derivatives, (up - down).ravel() / 2e-4, atol=2e-5)
