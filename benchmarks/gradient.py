"""The cubic-quintic log density with its gradient against JAX, and NUTS against its peers.

python benchmarks/gradient.py

JAX gets the fewest RK4 steps that come within 1.25 times our error at the mode, and the fastest of
forward and reverse mode with a plain or an unrolled `scan`. Its samplers use that gradient. Every
NUTS runs one chain per seed from the true parameters, with 1,000 tuning steps, 2,000 draws, a dense
mass matrix (low-rank in nutpie) and a target acceptance of 0.9, since at 0.8 chains diverge and
stick. The times include tuning and leave out compiling. The peers are so slow that they run only
two seeds.
"""

import logging
import time
from functools import partial

import arviz as az
import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import nutpie
import pymc as pm
from numpyro.infer.hmc import hmc
from solver_peers import UNROLLS, fastest, finished, jax_rk4
from solver_systems import (
    BOUNDS,
    CASES,
    EXACT,
    FORCE,
    HIGH,
    LOW,
    MEASURED,
    SETUP,
    START,
    TIMES,
    TRUE,
    cubic_quintic_model,
    gradient_function,
)
from timing import SEEDS, print_figures, seconds

from pymc_falsify import models

TUNE, DRAWS, ACCEPTANCE = 1000, 2000, 0.9


def jax_log_density(solve):
    def log_density(z):
        x = solve(dict(zip(BOUNDS, LOW + (HIGH - LOW) * jax.nn.sigmoid(z), strict=True)))
        prior = jnp.sum(jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z))
        return prior + jax.scipy.stats.norm.logpdf(MEASURED, x, SETUP["sigma"]).sum()

    return log_density


def in_forward_mode(log_density):
    """The same function, which JAX differentiates forwards even where a sampler asks for `grad`."""

    def value_and_gradient(z):
        return jax.jacfwd(lambda z: (log_density(z),) * 2, has_aux=True)(z)[::-1]

    function = jax.custom_vjp(log_density)
    function.defvjp(value_and_gradient, lambda gradient, weight: (weight * gradient,))
    return function


def fastest_log_density():
    ours = np.abs(models.oscillator().ode.simulate(TIMES, FORCE, **TRUE) - EXACT).max()
    case = CASES["cubic-quintic"]
    errors = ((n, np.abs(jax_rk4(case, n)(TRUE) - EXACT).max()) for n in range(1, 20))
    substeps = next(n for n, error in errors if error <= 1.25 * ours)
    densities = [jax_log_density(jax_rk4(case, substeps, unroll)) for unroll in UNROLLS]
    densities += [in_forward_mode(each) for each in densities]
    gradients = {jax.jit(jax.value_and_grad(each)): each for each in densities}
    return gradients[fastest(list(gradients), jnp.asarray(START), repeats=100)]


def gradient_times(model, log_density):
    ours = partial(gradient_function(model), START)
    peer = finished(jax.jit(jax.value_and_grad(log_density)), jnp.asarray(START))
    np.testing.assert_allclose(ours()[0], peer()[0], atol=0.01)
    mine, theirs = np.transpose([seconds(ours, peer, repeats=300) for _ in SEEDS])
    return {
        "gradient, µs": list(1e6 * mine),
        "JAX gradient (faster mode), µs": list(1e6 * theirs),
        "gradient time over JAX's": list(mine / theirs),
    }


def by_blackjax(log_density):
    @jax.jit
    def run(key):
        tuning, sampling = jax.random.split(key)
        adaptation = blackjax.window_adaptation(
            blackjax.nuts,
            log_density,
            is_mass_matrix_diagonal=False,
            target_acceptance_rate=ACCEPTANCE,
        )
        (state, tuned), _ = adaptation.run(tuning, jnp.asarray(START), TUNE)
        kernel = blackjax.nuts(log_density, **tuned)

        def step(state, key):
            state = kernel.step(key, state)[0]
            return state, state.position

        return jax.lax.scan(step, state, jax.random.split(sampling, DRAWS))[1]

    return timed(run)


def by_numpyro(log_density):
    start, kernel = hmc(lambda z: -log_density(z), algo="NUTS")

    @jax.jit
    def run(key):
        def step(state, _):
            state = kernel(state)
            return state, state.z

        state = start(
            jnp.asarray(START), TUNE, dense_mass=True, target_accept_prob=ACCEPTANCE, rng_key=key
        )
        return jax.lax.scan(step, state, length=TUNE + DRAWS)[1][TUNE:]

    return timed(run)


def timed(run):
    compiled = run.lower(jax.random.key(0)).compile()

    def sample(seed):
        start = time.perf_counter()
        draws = np.asarray(compiled(jax.random.key(seed)))
        return draws.T, time.perf_counter() - start

    return sample


def by_pymc(model):
    def sample(seed):
        options = {"progressbar": False, "compute_convergence_checks": False, "random_seed": seed}
        posterior = pm.sample(
            DRAWS,
            tune=TUNE,
            chains=1,
            model=model,
            initvals=TRUE,
            init="adapt_full",
            target_accept=ACCEPTANCE,
            nuts_sampler="pymc",
            **options,
        ).posterior
        return [posterior[name].values[0] for name in TRUE], posterior.attrs["sampling_time"]

    return sample


def by_nutpie(model):
    compiled = nutpie.compile_pymc_model(model, initial_points=TRUE, jitter_rvs=set())

    def sample(seed):
        start = time.perf_counter()
        result = nutpie.sample(
            compiled,
            draws=DRAWS,
            tune=TUNE,
            chains=1,
            seed=seed,
            adaptation="low_rank",
            target_accept=ACCEPTANCE,
            progress_bar=False,
        )
        return [result.posterior[name].values[0] for name in TRUE], time.perf_counter() - start

    return sample


def effective_draws_per_second(sample, seed):
    columns, elapsed = sample(seed)
    return min(float(az.ess(column[None])) for column in columns) / elapsed


def figures():
    """Each figure, for five seeds."""
    logging.getLogger("pymc").setLevel(logging.ERROR)
    model, log_density = cubic_quintic_model(), fastest_log_density()
    result = gradient_times(model, log_density)
    samplers = {
        "PyMC": by_pymc(model),
        "nutpie": by_nutpie(model),
        "NumPyro": by_numpyro(log_density),
        "BlackJAX": by_blackjax(log_density),
    }
    seeds = {"PyMC": SEEDS, "nutpie": SEEDS, "NumPyro": SEEDS[:2], "BlackJAX": SEEDS[:2]}
    rates = {
        name: np.array([effective_draws_per_second(sample, seed) for seed in seeds[name]])
        for name, sample in samplers.items()
    }
    peer = max(np.median(rates["NumPyro"]), np.median(rates["BlackJAX"]))
    result |= {f"{name} NUTS, effective draws/s": list(rate) for name, rate in rates.items()}
    return result | {
        f"{n} NUTS over the faster peer": list(rates[n] / peer) for n in ("PyMC", "nutpie")
    }


if __name__ == "__main__":
    print_figures(figures())
