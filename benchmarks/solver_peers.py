"""Solves per second over the prior, against JAX and diffrax at equal 99.5th-percentile error.

python benchmarks/solver_peers.py [problem ...]

All get the same batches. We run on one core, and the peers on as many as they like. JAX gets the
fewest RK4 steps, and diffrax the loosest tolerance, that come within 1.25 times our error. JAX also
gets the faster of a plain and an unrolled `scan`. Draws so chaotic that two very tight solves
disagree have no error to measure: they are timed, but not scored. diffrax is so slow that its
tolerance is chosen on the first 100 draws, and that it is timed once, on the first seed's batch.
"""

import sys
from types import SimpleNamespace

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from solver_systems import CASES
from timing import SEEDS, print_figures, seconds

jax.config.update("jax_enable_x64", True)

#: The steps in one pass of `scan`'s loop. JAX gets the fastest.
UNROLLS = (1, 2, 4)


def input_at(case, t):
    pieces, dt = jnp.asarray(case.signal.pieces()[:, 0, ::-1]), case.signal.dt
    index = jnp.clip((t / dt).astype(int), 0, len(pieces) - 2)
    return jnp.polyval(pieces[index].T, t - index * dt)


def jax_rk4(case, substeps, unroll=1):
    """One particle's solve, with the input at every stage looked up beforehand."""
    h, steps = case.tick / substeps, case.ticks * substeps
    stages = h * (np.arange(len(case.times) * steps)[:, None] + [0, 0.5, 1])
    inputs = input_at(case, jnp.asarray(stages.ravel())).reshape(-1, steps, 3)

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
            y = jax.lax.scan(step, y, u, unroll=unroll)[0]
            return y, case.observe(y, p, u[-1, 2], jnp)

        return jax.lax.scan(to_next_output, [0.0] * case.n_states, inputs)[1]

    return solve


def diffrax_tsit5(case, scale):
    def solve(params, rtol):
        p = SimpleNamespace(**params)
        control = diffrax.PIDController(rtol, rtol * scale)
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: jnp.stack(case.slopes(y, p, input_at(case, t), jnp))),
            diffrax.Tsit5(),
            0,
            case.times[-1],
            case.tick,
            jnp.zeros(case.n_states),
            saveat=diffrax.SaveAt(
                ts=case.times, fn=lambda t, y, _: case.observe(y, p, input_at(case, t), jnp)
            ),
            stepsize_controller=diffrax.ClipStepSizeController(control, case.signal.times),
            adjoint=diffrax.ForwardMode(),
            max_steps=100_000,
        ).ys

    return jax.jit(jax.vmap(solve, (0, None)))


def error(values, exact):
    errors = np.abs(np.asarray(values) - exact).max(-1) / np.sqrt(np.mean(exact**2, -1))
    return np.percentile(np.nan_to_num(errors, nan=1e9, posinf=1e9)[~np.isnan(exact[:, 0])], 99.5)


def finished(function, *arguments):
    """A call that waits for JAX's result."""
    return lambda: jax.block_until_ready(function(*arguments))


def fastest(functions, *arguments, repeats=2):
    """Of functions that JAX compiles in their first call."""
    times = seconds(*(finished(each, *arguments) for each in functions), repeats=repeats)
    return functions[times.argmin()]


def compare(case):
    draws = case.draw(0)
    exact, check = (
        case.ode(rtol=r).simulate(case.times, case.signal, **draws) for r in (1e-9, 1e-8)
    )
    exact[np.abs(exact - check).max(-1) > 1e-6 * exact.std(-1)] = np.nan
    ours = error(case.solver(0)[0](), exact)

    substeps = 1
    while True:
        rk4 = jax.jit(jax.vmap(jax_rk4(case, substeps)))
        if (excess := error(rk4(draws), exact) / (1.25 * ours)) <= 1:
            break
        # Fifth order is the most that can be hoped for, so this does not overshoot.
        substeps = max(substeps + 1, int(substeps * min(excess**0.2, 2)))
    unrolled = [jax.jit(jax.vmap(jax_rk4(case, substeps, unroll))) for unroll in UNROLLS[1:]]
    rk4 = fastest([rk4, *unrolled], draws)
    tsit5, rtol = diffrax_tsit5(case, np.nanmedian(exact.std(-1))), 1e-4
    few = {name: values[:100] for name, values in draws.items()}
    while (excess := error(tsit5(few, rtol), exact[:100]) / (1.25 * ours)) > 1:
        rtol /= np.clip(excess, 3, 100)
    tsit5 = tsit5.lower(draws, rtol).compile()

    runs = ((case.solver(seed)[0], finished(rk4, case.draw(seed))) for seed in SEEDS)
    mine, by_jax = np.transpose([len(exact) / seconds(*pair, repeats=3) for pair in runs])
    by_diffrax = len(exact) / seconds(finished(tsit5, draws, rtol), repeats=1)
    return {
        "99.5% error": [ours],
        "share of draws not scored": [np.isnan(exact[:, 0]).mean()],
        "JAX substeps": [substeps],
        "solves/s": list(mine),
        "JAX solves/s": list(by_jax),
        "diffrax solves/s": list(by_diffrax),
        "over the faster peer": list(mine / np.maximum(by_jax, by_diffrax)),
    }


def figures(names=tuple(CASES)):
    """Each figure of each named problem, for five seeds."""
    return {f"{name}, {key}": row for name in names for key, row in compare(CASES[name]).items()}


if __name__ == "__main__":
    print_figures(figures(sys.argv[1:] or tuple(CASES)))
