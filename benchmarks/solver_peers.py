"""Solves per second over the prior, against JAX and diffrax at equal 99.5th-percentile error.

python benchmarks/solver_peers.py [problem ...]

We run on one core, and the peers on as many as they like. JAX gets the fewest RK4 steps, and
diffrax the loosest tolerance, that come within 1.25 times our error. Draws so chaotic that two
very tight solves disagree have no error to measure: they are timed, but not scored. diffrax is slow
enough to be given only the first 100 draws.
"""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from solver import FORCE, on_one_core, prior_draws
from timing import SEEDS, print_figures, seconds

import pymc_falsify as pf
from pymc_falsify import models

jax.config.update("jax_enable_x64", True)


@dataclass
class Case:
    """`slopes(y, p, u, xp)` is written once, for `xp` either PyTensor or JAX."""

    slopes: object
    n_states: int
    draw: object
    signal: pf.Signal
    #: Outputs are `ticks` steps of `tick` apart, and a tick divides the input's step.
    tick: float
    ticks: int
    observe: object = lambda y, p, u, xp: y[0]

    @property
    def times(self):
        step = self.tick * self.ticks
        return step * np.arange(1, round(self.signal.times[-1] / step) + 1)

    def ode(self, **options):
        return pf.ODE(
            lambda t, y, p, u: self.slopes(list(y), p, u, pt),
            list(self.draw(0)),
            [0] * self.n_states,
            lambda t, y, p, u: self.observe(list(y), p, u, pt),
            **options,
        )

    def input_at(self, t):
        pieces, dt = jnp.asarray(self.signal.pieces()[:, 0, ::-1]), self.signal.dt
        index = jnp.clip((t / dt).astype(int), 0, len(pieces) - 2)
        return jnp.polyval(pieces[index].T, t - index * dt)


def uniform(n, /, **bounds):
    def draw(seed):
        rng = np.random.default_rng(seed)
        return {name: rng.uniform(*ends, n) for name, ends in bounds.items()}

    return draw


def cubic_quintic(y, p, u, xp):
    x, v = y
    return [v, (u - p.c * v - p.k * x - p.k3 * x**3 - p.k5 * x**5) / p.m]


def building(y, p, u, xp):
    x, v, z = y[:4], y[4:8], y[8]
    shear = [40_000 * (x[i + 1] - x[i] + 0.0030709731 * (v[i + 1] - v[i])) for i in range(3)] + [0]
    floors = [(shear[i + 1] - shear[i]) - 68.170461 * (v[i + 1] - v[0]) for i in range(3)]
    q = 137.34 * p.Q_y
    isolator = p.c_b * v[0] + 1000 * p.k_post * x[0] + q * (1 - p.r_k) * z
    hysteresis = 1000 * p.k_post / p.r_k / q * (v[0] - (v[0] * abs(z) + z * abs(v[0])) / 2)
    return [*v, -(sum(floors) + isolator) / 500 - u, *(f / 300 - u for f in floors), hysteresis]


def silverbox(y, p, u, xp):
    x, v = y
    return [v, p.w**2 * (p.g * u - x - p.a3 * x**3) - 2 * p.zeta * p.w * v]


def multisine():
    """Like the Silverbox input: 22 mV RMS, flat to 200 Hz."""
    dt, rng = 2**14 / 1e7, np.random.default_rng(0)
    spectrum = np.exp(2j * np.pi * rng.random(1537)) * (np.fft.rfftfreq(3072, dt) < 200)
    values = np.fft.irfft(spectrum)
    return pf.Signal(0.022 * values / values.std(), dt, hold="cubic")


def elementary(y, p, u, xp):
    x, v = y
    return [v, u - p.k * xp.sin(x) - p.c * v * xp.exp(-x * x) - p.k * x * (0.01 + x * x) ** p.n]


def pendulums(y, p, u, xp):
    x, v = [0, *y[:20], 0], y[20:]
    coupling = [p.n * 100 * (x[i] - 2 * x[i + 1] + x[i + 2]) for i in range(20)]
    return [*v, *(u + coupling[i] - p.k * xp.sin(x[i + 1]) - p.c * v[i] for i in range(20))]


SPRINGS = {"k": (5, 500), "c": (0.1, 2), "n": (0.3, 1.5)}
CASES = {
    "cubic-quintic": Case(
        cubic_quintic, 2, lambda s: prior_draws(models.oscillator(), 2000, s), FORCE, 0.01, 4
    ),
    "building": Case(
        building,
        9,
        lambda seed: prior_draws(models.building(), 400, seed),
        models.synthetic_ground_motion(),
        0.01,
        5,
        lambda y, p, u, xp: building(y, p, u, xp)[4],
    ),
    "silverbox": Case(
        silverbox,
        2,
        uniform(400, w=(200, 800), zeta=(0.01, 0.2), g=(0.5, 2), a3=(0, 10)),
        multisine(),
        2**14 / 1e7,
        1,
    ),
    "sin, exp and power": Case(elementary, 2, uniform(1000, **SPRINGS), FORCE, 0.01, 4),
    "40 states": Case(pendulums, 40, uniform(200, **SPRINGS), FORCE, 0.01, 4),
}


def jax_rk4(case, substeps):
    """One particle's solve, with the input at every stage looked up beforehand."""
    h, steps = case.tick / substeps, case.ticks * substeps
    stages = h * (np.arange(len(case.times) * steps)[:, None] + [0, 0.5, 1])
    inputs = case.input_at(jnp.asarray(stages.ravel())).reshape(-1, steps, 3)

    def solve(params):
        p = SimpleNamespace(**params)

        def step(y, u):
            def slopes(length, k, input):
                return case.slopes(
                    [a + length * b for a, b in zip(y, k, strict=True)], p, input, jnp
                )

            k1 = case.slopes(y, p, u[0], jnp)
            k2 = slopes(h / 2, k1, u[1])
            k3 = slopes(h / 2, k2, u[1])
            k4 = slopes(h, k3, u[2])
            terms = zip(y, k1, k2, k3, k4, strict=True)
            return [s + h / 6 * (a + 2 * b + 2 * c + d) for s, a, b, c, d in terms], None

        def to_next_output(y, u):
            y = jax.lax.scan(step, y, u)[0]
            return y, case.observe(y, p, u[-1, 2], jnp)

        return jax.lax.scan(to_next_output, [0.0] * case.n_states, inputs)[1]

    return solve


def diffrax_tsit5(case, scale):
    def solve(params, rtol):
        p = SimpleNamespace(**params)
        control = diffrax.PIDController(rtol, rtol * scale)
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: jnp.stack(case.slopes(y, p, case.input_at(t), jnp))),
            diffrax.Tsit5(),
            0,
            case.times[-1],
            case.tick,
            jnp.zeros(case.n_states),
            saveat=diffrax.SaveAt(
                ts=case.times, fn=lambda t, y, _: case.observe(y, p, case.input_at(t), jnp)
            ),
            stepsize_controller=diffrax.ClipStepSizeController(control, case.signal.times),
            adjoint=diffrax.ForwardMode(),
            max_steps=100_000,
        ).ys

    return jax.jit(jax.vmap(solve, (0, None)))


def error(values, exact):
    errors = np.abs(np.asarray(values) - exact).max(-1) / np.sqrt(np.mean(exact**2, -1))
    return np.percentile(np.nan_to_num(errors, nan=1e9, posinf=1e9)[~np.isnan(exact[:, 0])], 99.5)


def first_hundred(draws):
    return {name: values[:100] for name, values in draws.items()}


def compare(case):
    ode, draws = case.ode(), case.draw(0)
    exact, check = (
        case.ode(rtol=r).simulate(case.times, case.signal, **draws) for r in (1e-9, 1e-8)
    )
    exact[np.abs(exact - check).max(-1) > 1e-6 * exact.std(-1)] = np.nan
    ours = error(ode.simulate(case.times, case.signal, **draws), exact)

    substeps = 1
    while True:
        rk4 = jax.jit(jax.vmap(jax_rk4(case, substeps)))
        if (excess := error(rk4(draws), exact) / (1.25 * ours)) <= 1:
            break
        # Fifth order is the most that can be hoped for, so this does not overshoot.
        substeps = max(substeps + 1, int(substeps * min(excess**0.2, 2)))
    tsit5, rtol = diffrax_tsit5(case, np.nanmedian(exact.std(-1))), 1e-4
    while (excess := error(tsit5(first_hundred(draws), rtol), exact[:100]) / (1.25 * ours)) > 1:
        rtol /= np.clip(excess, 3, 100)

    n, rows = len(exact), []
    for draws in map(case.draw, SEEDS):
        runs = [
            on_one_core(lambda d=draws: ode.simulate(case.times, case.signal, **d)),
            lambda d=draws: rk4(d).block_until_ready(),
        ]
        slow = seconds(lambda d=draws: tsit5(first_hundred(d), rtol).block_until_ready(), repeats=1)
        rows.append(np.concatenate([n / seconds(*runs, repeats=2), 100 / slow]))
    rates = np.transpose(rows)
    return {
        "99.5% error": [ours],
        "share of draws not scored": [np.isnan(exact[:, 0]).mean()],
        "JAX substeps": [substeps],
        **dict(zip(("solves/s", "JAX solves/s", "diffrax solves/s"), rates.tolist(), strict=True)),
        "over the faster peer": list(rates[0] / rates[1:].max(0)),
    }


def figures(names=tuple(CASES)):
    """Each figure of each named problem, for five seeds."""
    return {f"{name}, {key}": row for name in names for key, row in compare(CASES[name]).items()}


if __name__ == "__main__":
    print_figures(figures(sys.argv[1:] or tuple(CASES)))
