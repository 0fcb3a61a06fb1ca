import math

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special

import pymc_falsify as pf
from pymc_falsify.graph.batching import BatchFunction

FUNCTIONS = {
    **{
        name: (getattr(pt, name), getattr(np, name))
        for name in (
            *("exp", "expm1", "exp2", "log", "log1p", "log2", "log10", "sqrt", "abs", "sign"),
            *("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc"),
            *("arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"),
        )
    },
    "erf": (pt.erf, special.erf),
    "erfc": (pt.erfc, special.erfc),
    "sigmoid": (pm.math.sigmoid, special.expit),
    "softplus": (pt.softplus, lambda x: np.logaddexp(0, x)),
    "maximum": (lambda x: pm.math.maximum(0.5, x), lambda x: np.maximum(0.5, x)),
    "minimum": (lambda x: pm.math.minimum(x, 0.5), lambda x: np.minimum(x, 0.5)),
    "clip": (lambda x: pm.math.clip(x, -1, 2), lambda x: np.clip(x, -1, 2)),
    "arctan2": (lambda x: pt.arctan2(x, -2.0), lambda x: np.arctan2(x, -2)),
    "switch": (
        lambda x: pm.math.switch((x > 0) & ~(x >= 2), x, -1),
        lambda x: np.where((x > 0) & (x < 2), x, -1),
    ),
    "equality": (lambda x: pm.math.switch(x == 0, 7, x), lambda x: np.where(x == 0, 7, x)),
    "real power": (lambda x: x**1.3,) * 2,
    "half power": (lambda x: abs(x) ** -2.5,) * 2,
    "whole power": (lambda x: x**7,) * 2,
    "power of itself": (lambda x: x**x,) * 2,
    "polynomial": (lambda x: 3 * x**5 + x * (2 * x**2 + 1) + x**3 / 4,) * 2,
}
EVERY_FUNCTION = pf.ODE(
    lambda t, y, p, u: 0,
    ["x"],
    lambda p: [p.x],
    lambda t, y, p, u: [ours(y[0]) for ours, _ in FUNCTIONS.values()],
)


def test_functions_match_numpy_to_rounding():
    rng = np.random.default_rng(0)
    spread = rng.choice([-1, 1], 3000) * 10 ** rng.uniform(-20, 6, 3000)
    x = np.concatenate([spread, rng.uniform(-5, 5, 2000), np.arange(-4, 5), [709.7, 711, -800]])
    for name, (ours, exact) in FUNCTIONS.items():
        ode = pf.ODE(
            EVERY_FUNCTION.rhs, ["x"], EVERY_FUNCTION.y0, lambda t, y, p, u, f=ours: f(y[0])
        )
        with np.errstate(all="ignore"):
            expected = exact(x)
        expected = np.where(np.isfinite(expected), expected, np.nan)
        rtol = 2e-13 if "power" in name or name in ("exp2", "erfc") else 2e-15
        np.testing.assert_allclose(
            ode.simulate([0], x=x)[:, 0], expected, rtol, 1e-300, err_msg=name
        )


def test_slopes_match_finite_differences():
    names = [name for name in FUNCTIONS if name != "arccosh"]
    ode = pf.ODE(
        EVERY_FUNCTION.rhs,
        ["x"],
        EVERY_FUNCTION.y0,
        lambda t, y, p, u: [*(FUNCTIONS[name][0](y[0]) for name in names), pt.arccosh(1 + y[0])],
    )
    x, weights = pt.dscalar(), pt.dvector()
    slope = BatchFunction([x, weights], [pt.grad(ode([0], x=x)[0] @ weights, x)])
    for point in (0.3, 0.8):
        up, down = ode.simulate([0], x=[point + 1e-6, point - 1e-6])[:, 0]
        (ours,) = slope(np.full(len(up), point), np.eye(len(up)))
        np.testing.assert_allclose(ours, (up - down) / 2e-6, rtol=1e-7, atol=1e-8)


def test_vectors_matrices_and_indexing_work():
    matrix = np.arange(9.0).reshape(3, 3)

    def observe(t, y, p, u):
        return (
            matrix @ y,
            pm.math.dot(y, matrix),
            y[::-1].cumsum(),
            y[[2, 0]],
            pt.outer(y, y).sum(0),
            pt.inc_subtensor(y[1:], p.a),
            pt.set_subtensor(pt.zeros(3)[0], y.max()),
            y.mean() * pm.math.sqrt(2),
            pt.diff(y) * y.prod(),
        )

    y = np.array([1.0, 5, 2])
    expected = [matrix @ y, y @ matrix, [2, 7, 8], [2, 1], 8 * y, [1, 8, 5], [5, 0, 0]]
    expected += [[8 / 3 * math.sqrt(2)], [40, -30]]
    values = pf.ODE(lambda t, y, p, u: pt.zeros_like(y), ["a"], y, observe).simulate([0], a=3)
    np.testing.assert_allclose(values[0], np.concatenate(expected), rtol=1e-14)


def test_rhs_may_use_numpy_on_its_arguments():
    ode = pf.ODE(lambda t, y, p, u: np.array([np.cos(t), -y[1]]), [], np.array([0, 1]))
    np.testing.assert_allclose(ode.simulate([1]), [[math.sin(1), math.exp(-1)]], rtol=1e-6)


@pytest.mark.parametrize(
    ("rhs", "message"),
    [
        (lambda t, y, p, u: 1 if y[0] > 0 else -1, "Python `if`.*pm.math.switch"),
        (lambda t, y, p, u: 1 if y[0] == 0 else -1, "Python `if`"),
        (lambda t, y, p, u: [1 if x != 0 else -1 for x in y], "Python `if`"),
        (lambda t, y, p, u: max(y[0], 0), "pm.math.maximum"),
        (lambda t, y, p, u: math.sin(y[0]), "Use pm.math"),
        (lambda t, y, p, u: p.kk, r"p.kk is not a parameter.*\['k'\]"),
        (lambda t, y, p, u: (y[0], 1), "2 derivatives, but y0 has 1"),
        (lambda t, y, p, u: u - y[0], "uses the input u, but there is none"),
        (lambda t, y, p, u: u[0], "uses the input u, but there is none"),
        (lambda t, y, p, u: None, "needs a return statement"),
        (lambda t, y, p, u: pt.gammaln(y), "cannot compile"),
        (lambda t, y, p, u: y * pytensor.shared(1.0, "gain"), r"from outside \(gain\)"),
        (lambda t, y, p, u: y * pm.Normal.dist(), "from outside"),
        (lambda t, y, p, u: pt.sin(y * np.arange(6000)).sum(), "limit is 10,000"),
    ],
)
def test_a_faulty_rhs_gets_an_error_that_names_the_cause(rhs, message):
    with pytest.raises((TypeError, ValueError, AttributeError, NotImplementedError), match=message):
        pf.ODE(rhs, ["k"], [1])([1], k=1)
