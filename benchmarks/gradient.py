"""The cubic-quintic log density with its gradient against JAX, and NUTS against its peers.

python benchmarks/gradient.py

JAX gets the fewest RK4 steps that come within 1.25 times our error at the mode. Every NUTS runs
one chain from the true parameters, with 400 tuning steps, 400 draws and a dense mass matrix (low-
rank in nutpie). The times include tuning and leave out compiling. The peers are so slow that they
run only two seeds.
"""

import json
import logging
import time

import arviz as az
import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import nutpie
import pymc as pm
from numpyro.infer.hmc import hmc
from solver import FORCE, REFERENCE, TIMES
from solver_peers import CASES, jax_rk4
from timing import SEEDS, print_figures, seconds

from pymc_falsify import models

SETUP = json.loads((REFERENCE / "cubic_quintic.json").read_text())
_, MEASURED, EXACT = np.loadtxt(REFERENCE / "cubic_quintic_data.csv", delimiter=",", skiprows=1).T
TRUE, BOUNDS = SETUP["true"], SETUP["uniform_priors"]
LOW, HIGH = np.transpose(list(BOUNDS.values()))
START = np.log((list(TRUE.values()) - LOW) / (HIGH - list(TRUE.values())))
DRAWS = 400


def pymc_model():
    with pm.Model() as model:
        priors = {name: pm.Uniform(name, *ends) for name, ends in BOUNDS.items()}
        x = models.oscillator().ode(TIMES, FORCE, **priors)
        pm.Normal("x", x, SETUP["sigma"], observed=MEASURED)
    return model


def jax_log_density():
    ours = np.abs(models.oscillator().ode.simulate(TIMES, FORCE, **TRUE) - EXACT).max()
    solvers = (jax_rk4(CASES["cubic-quintic"], substeps) for substeps in range(1, 20))
    solve = next(each for each in solvers if np.abs(each(TRUE) - EXACT).max() <= 1.25 * ours)

    def log_density(z):
        x = solve(dict(zip(BOUNDS, LOW + (HIGH - LOW) * jax.nn.sigmoid(z), strict=True)))
        prior = jnp.sum(jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z))
        return prior + jax.scipy.stats.norm.logpdf(MEASURED, x, SETUP["sigma"]).sum()

    return log_density


def gradient_times(model, log_density):
    ours = model.logp_dlogp_function(ravel_inputs=True)
    ours.set_extra_values({})
    reverse = jax.jit(jax.value_and_grad(log_density))
    forward = jax.jit(jax.jacfwd(lambda z: (log_density(z),) * 2, has_aux=True))
    start = jnp.asarray(START)
    np.testing.assert_allclose(ours(START)[0], reverse(start)[0], atol=0.01)
    calls = [lambda: ours(START)]
    calls += [lambda peer=peer: jax.block_until_ready(peer(start)) for peer in (reverse, forward)]
    times = np.array([seconds(*calls, repeats=300) for _ in SEEDS])
    mine, theirs = times[:, 0], times[:, 1:].min(1)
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
            blackjax.nuts, log_density, is_mass_matrix_diagonal=False
        )
        (state, tuned), _ = adaptation.run(tuning, jnp.asarray(START), DRAWS)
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

        state = start(jnp.asarray(START), DRAWS, dense_mass=True, rng_key=key)
        return jax.lax.scan(step, state, length=2 * DRAWS)[1][DRAWS:]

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
            tune=DRAWS,
            chains=1,
            model=model,
            initvals=TRUE,
            init="adapt_full",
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
            compiled, tune=DRAWS, chains=1, seed=seed, adaptation="low_rank", progress_bar=False
        )
        return [result.posterior[name].values[0] for name in TRUE], time.perf_counter() - start

    return sample


def effective_draws_per_second(sample, seed):
    columns, elapsed = sample(seed)
    return min(float(az.ess(column[None])) for column in columns) / elapsed


def figures():
    """Each figure, for five seeds."""
    logging.getLogger("pymc").setLevel(logging.ERROR)
    model, log_density = pymc_model(), jax_log_density()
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
