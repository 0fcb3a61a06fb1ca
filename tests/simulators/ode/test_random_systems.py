"""Random small systems under the default settings, against closed forms and tight SciPy solves."""

from collections import namedtuple
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytensor.tensor as pt
import pytest
from ode_systems import jacobian
from scipy import linalg, special
from scipy.integrate import solve_ivp

import pymc_falsify as pf

#: Each has the parameters a, b and c, which are drawn log-uniformly from `ranges`.
Family = namedtuple("Family", "rhs y0 ranges exact observe", defaults=[None, None])


def tight(rhs, y0, times, breaks=(), method="DOP853"):
    values, edges = [], [0, *(b for b in sorted(breaks) if 0 < b < times[-1]), times[-1]]
    for start, end in pairwise(edges):
        inside = times[(times > start) & (times <= end)]
        solution = solve_ivp(
            lambda t, y, middle=(start + end) / 2: rhs(t, y, middle),
            *((start, end), y0, method, np.union1d(inside, end)),
            rtol=1e-11,
            atol=1e-14,
        )
        values.append(solution.y.T[: len(inside)])
        y0 = solution.y[:, -1]
    return np.concatenate(values)


def after(t, start):
    return np.maximum(t - start, 0)


def relay(t, a, b, c):
    reached = -np.log(1 - b / 2) / a
    return np.where(t < reached, 2 - 2 * np.exp(-a * t), b + c * (t - reached))


def gaussian_pulse(t, a, b, c):
    ends = [special.erf((end - a) / b - c * b / 2) for end in (t, 0)]
    return np.sqrt(np.pi) / 2 * np.exp(c * (a - t) + (c * b / 2) ** 2) * (ends[0] - ends[1])


def duffing(t, y, p, xp):
    return y[1], xp.cos(p.c * t) - p.a * y[0] - p.b * y[1] - y[0] ** 3


def predation(t, y, p, xp):
    eaten = y[0] * y[1] / (p.b + y[0])
    return p.a * y[0] * (1 - y[0]) - eaten, eaten - p.c * y[1]


def drag(t, y, p, xp):
    return y[1], -p.a * y[0] - p.b * y[1] * abs(y[1]) - p.c * xp.maximum(y[0], 0)


def by_scipy(rhs, y0, ranges):
    def exact(t, a, b, c):
        return tight(lambda t, y, _: rhs(t, y, SimpleNamespace(a=a, b=b, c=c), np), y0, t)

    return Family(lambda t, y, p, u: rhs(t, y, p, pt), y0, ranges, exact)


FAMILIES = {
    "draining": Family(
        lambda t, y, p, u: -p.a * y**p.b,
        lambda p: [p.c],
        [(0.05, 2), (0.4, 0.9), (1, 10)],
        lambda t, a, b, c: after(c ** (1 - b), a * (1 - b) * t) ** (1 / (1 - b)),
    ),
    "root of a decay": Family(
        lambda t, y, p, u: (-p.a * y[0], p.b * pt.sqrt(y[0])),
        lambda p: [p.c, 0],
        [(0.1, 300), (0.1, 10), (1e-3, 1e3)],
        lambda t, a, b, c: -2 * b * np.sqrt(c) / a * np.expm1(-a * t / 2),
        lambda t, y, p, u: y[1],
    ),
    "saturation": Family(
        lambda t, y, p, u: -p.a * y / (p.b + y),
        lambda p: [p.c],
        [(0.02, 0.3), (1e-8, 1), (1, 2)],
        lambda t, a, b, c: b * special.wrightomega((c - a * t) / b + np.log(c / b)),
    ),
    "logarithm": Family(
        lambda t, y, p, u: -p.a * y - p.b * y**2,
        lambda p: [p.c],
        [(0.1, 40), (0.01, 10), (0.1, 100)],
        lambda t, a, b, c: np.log(c) - a * t - np.log1p(-b * c / a * np.expm1(-a * t)),
        lambda t, y, p, u: pt.log(y),
    ),
    "gompertz": Family(
        lambda t, y, p, u: p.a * y * pt.log(p.b / y),
        lambda p: [p.c],
        [(0.1, 30), (0.1, 10), (1e-9, 10)],
        lambda t, a, b, c: b * np.exp(np.log(c / b) * np.exp(-a * t)),
    ),
    "regrowth": Family(
        lambda t, y, p, u: p.a * (t - p.b) * y,
        lambda p: [p.c],
        [(0.1, 4), (4, 5), (0.1, 10)],
        lambda t, a, b, c: c * np.exp(a * t * (t / 2 - b)),
    ),
    "square pulse": Family(
        lambda t, y, p, u: pt.switch((t > p.a) & (t < p.a + p.b), 1 / p.b, 0) - p.c * y,
        [0],
        [(0.5, 8), (1e-4, 1), (0.01, 1)],
        lambda t, a, b, c: (np.exp(-c * after(t, a + b)) - np.exp(-c * after(t, a))) / (b * c),
    ),
    "smooth pulse": Family(
        lambda t, y, p, u: pt.exp(-(((t - p.a) / p.b) ** 2)) / p.b - p.c * y,
        [0],
        [(0.5, 8), (1e-3, 1), (0.01, 1)],
        gaussian_pulse,
    ),
    "relay": Family(
        lambda t, y, p, u: pt.switch(y < p.b, p.a * (2 - y), p.c),
        [0],
        [(0.2, 5), (0.2, 1.8), (0.01, 1)],
        relay,
    ),
    "stiff chain": Family(
        lambda t, y, p, u: (p.c * y[1] - p.a * y[0], p.a * y[0] - (p.b + p.c) * y[1]),
        [1, 0],
        [(1, 1e5), (0.01, 1), (0.1, 1e3)],
        lambda t, a, b, c: linalg.expm(np.multiply.outer(t, [[-a, c], [a, -b - c]]))[:, 1, 0],
        lambda t, y, p, u: y[1],
    ),
    "kicked spring": Family(
        lambda t, y, p, u: (y[1], (t > p.a) - p.b * y[0] - p.c * y[1]),
        [0, 0],
        [(0.1, 5), (1, 100), (0.01, 1)],
        lambda t, a, b, c: tight(
            lambda t, y, middle: (y[1], (middle > a) - b * y[0] - c * y[1]), [0, 0], t, [a]
        ),
    ),
    "duffing": by_scipy(duffing, [0, 0], [(1, 30), (0.1, 2), (0.5, 6)]),
    "predation": by_scipy(predation, [0.5, 0.3], [(0.5, 3), (0.05, 1), (0.1, 0.8)]),
    "drag": by_scipy(drag, [1, 0], [(0.5, 10), (0.05, 2), (0.1, 10)]),
}
ODES = {name: pf.ODE(f.rhs, ["a", "b", "c"], f.y0, f.observe) for name, f in FAMILIES.items()}


def errors(name, rng):
    """Of values and of derivatives along log parameters, over each output's largest one."""
    family, n = FAMILIES[name], round(3 * 100 ** rng.random())
    times = np.linspace(0, 10, n + 1)[1:] if rng.random() < 0.5 else np.sort(rng.uniform(0, 10, n))
    times[-1] = 10
    point = np.exp(rng.uniform(*np.log(family.ranges).T))
    params = dict(zip("abc", point, strict=True))
    exact = family.exact(times, *point)
    shifts = 1e-6 * np.eye(3) * point
    slopes = np.array(
        [family.exact(times, *point + d) - family.exact(times, *point - d) for d in shifts]
    )
    slopes, size = slopes / 2e-6, np.abs(exact).max(axis=0)
    if name == "draining":
        size = np.maximum(size, point[2])  # it may be empty at every output
    found = (jacobian(ODES[name], times, **params).T * point).T
    return (
        np.max(np.abs(ODES[name].simulate(times, **params) - exact) / size),
        np.max(np.abs(found - slopes) / np.maximum(np.abs(slopes).max(axis=(0, 1)), size)),
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in (1, 2))])
def test_no_default_solve_is_silently_off_by_twenty_tolerances(seed):
    rng, names = np.random.default_rng(seed), [*FAMILIES] * 22
    found = np.array([errors(name, rng) for name in names]) / 1e-4
    print(f"Of {len(names)}: {np.isnan(found).sum(0)} failed, worst {np.nanmax(found, 0)} rtol")
    assert not [(name, row) for name, row in zip(names, found, strict=True) if (row > 20).any()]
    assert np.isfinite(found).all(axis=1).mean() >= 0.99
