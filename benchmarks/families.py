"""The two families of problems on which samplers are compared, in a form that every tool can take.

The defaults were tuned on the cubic-quintic oscillator, among other problems. Nothing was tuned on
the FitzHugh-Nagumo neuron, whose true parameters and noise are new for each seed.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import NormalDist

import numpy as np

REFERENCE = Path(__file__).parent.parent / "tests" / "reference"
CUBIC_QUINTIC = json.loads((REFERENCE / "cubic_quintic.json").read_text())
TIMES, MEASURED, _ = np.loadtxt(REFERENCE / "cubic_quintic_data.csv", delimiter=",", skiprows=1).T
FORCE = np.loadtxt(REFERENCE / "cubic_quintic_force.csv", delimiter=",", skiprows=1)[:, 1]
SIGMA, PHI = CUBIC_QUINTIC["sigma"], 0.99
#: On the oscillator, half as many RK4 steps are wrong by 0.12 σ at the true values, and these by
#: 0.005 σ.
STEPS_PER_OUTPUT = 8


@dataclass(frozen=True)
class Problem:
    """Two states, of which the first is measured at equal intervals. Priors are uniform."""

    #: Of the states, the force, and the vector of parameters.
    rates: Callable
    start: Callable
    priors: dict
    times: np.ndarray
    #: At every half step of RK4.
    force: np.ndarray
    sigma: float
    measured: np.ndarray
    true: np.ndarray | None = None

    @property
    def ends(self):
        return np.array(list(self.priors.values()), dtype=float).T

    @property
    def bound(self):
        """Of `ErrorSidak`, in standard deviations."""
        return NormalDist().inv_cdf((1 + PHI ** (1 / len(self.times))) / 2)

    def log_likelihood(self, prediction):
        peak = -len(self.times) * np.log(self.sigma * np.sqrt(2 * np.pi))
        return peak - (((prediction - self.measured) / self.sigma) ** 2).sum(axis=-1) / 2

    def rk4_step(self, rates):
        h = self.times[0] / STEPS_PER_OUTPUT

        def step(x, v, forces, p):
            x1, v1 = rates(x, v, forces[0], p)
            x2, v2 = rates(x + h / 2 * x1, v + h / 2 * v1, forces[1], p)
            x3, v3 = rates(x + h / 2 * x2, v + h / 2 * v2, forces[1], p)
            x4, v4 = rates(x + h * x3, v + h * v3, forces[2], p)
            return x + h / 6 * (x1 + 2 * (x2 + x3) + x4), v + h / 6 * (v1 + 2 * (v2 + v3) + v4)

        return step

    def numba_solver(self):
        import numba

        compiled = numba.njit(error_model="numpy", fastmath={"contract", "arcp"}, nogil=True)
        step, start = compiled(self.rk4_step(compiled(self.rates))), compiled(self.start)
        force, n_outputs = self.force, len(self.times)

        @compiled
        def solve(p):
            out, (x, v) = np.empty(n_outputs), start(p)
            for i in range(n_outputs * STEPS_PER_OUTPUT):
                x, v = step(x, v, (force[2 * i], force[2 * i + 1], force[2 * i + 2]), p)
                out[i // STEPS_PER_OUTPUT] = x if abs(x) < 1e3 else 1e3
            return out

        solve(self.ends.mean(axis=0))
        return solve


def cubic_quintic(seed):
    def rates(x, v, force, p):
        return v, (force - p[1] * v - x * (p[2] + x * x * (p[3] + p[4] * x * x))) / p[0]

    force = np.interp(np.arange(2001) / 4, np.arange(501), FORCE)
    priors = CUBIC_QUINTIC["uniform_priors"]
    return Problem(rates, lambda p: (0.0, 0.0), priors, TIMES, force, SIGMA, MEASURED)


def neuron(seed):
    def rates(x, v, force, p):
        return p[2] * (x - x * x * x / 3 + v), (p[0] - x - p[1] * v) / p[2]

    rng, times = np.random.default_rng(seed), 0.2 * np.arange(1, 101)
    priors = {"a": (-1, 1), "b": (-1, 1), "c": (0.5, 8), "x0": (-2, 2), "v0": (-2, 2)}
    true = rng.uniform([0.1, 0.1, 2, -1.5, 0.5], [0.3, 0.4, 4, -0.5, 1.5])
    silent = np.zeros(2 * STEPS_PER_OUTPUT * len(times) + 1)
    problem = Problem(rates, lambda p: (p[3], p[4]), priors, times, silent, 0.1, times, true)
    step, state, clean = problem.rk4_step(rates), true[3:], []
    for _ in range(STEPS_PER_OUTPUT * len(times)):
        clean.append((state := step(*state, silent, true))[0])
    noise = rng.normal(0, problem.sigma, len(times))
    return replace(problem, measured=clean[STEPS_PER_OUTPUT - 1 :: STEPS_PER_OUTPUT] + noise)


FAMILIES = {"cubic-quintic": cubic_quintic, "neuron": neuron}


def log_evidences(problem):
    """Under the likelihood and, if it is known, under `ErrorSidak`, without any of the samplers.

    The neuron's comes from plain importance sampling around its true parameters.
    """
    if problem.true is None:
        return [CUBIC_QUINTIC["results"][term]["log_evidence"] for term in ("Bayes", "ES")]
    from scipy import optimize, special, stats

    solve, (low, high), rng = problem.numba_solver(), problem.ends, np.random.default_rng(0)
    fit = optimize.least_squares(
        lambda p: (solve(p) - problem.measured) / problem.sigma, problem.true
    )
    mean, covariance = fit.x, 2 * np.linalg.inv(fit.jac.T @ fit.jac)
    for n in (20_000, 20_000, 200_000):
        proposal = stats.multivariate_t(mean, covariance, df=3)
        points = proposal.rvs(n, random_state=rng)
        points = points[((low < points) & (points < high)).all(axis=1)]
        predictions = np.array([solve(p) for p in points])
        logs = problem.log_likelihood(predictions) - proposal.logpdf(points)
        weights = special.softmax(logs)
        mean, covariance = weights @ points, np.cov(points.T, aweights=weights)
    return special.logsumexp(logs) - np.log(n * np.prod(high - low)), None
