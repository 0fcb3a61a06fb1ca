"""The cubic-quintic posterior by each tool. `answers.py` launches this, once per tool and seed.

Each function imports what it needs, sets the problem up, and returns a function of the seed that
gives the log evidence (or None) and the number of simulations.
"""

import json
import logging
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

REFERENCE = Path(__file__).parent.parent / "tests" / "reference"
PROBLEM = json.loads((REFERENCE / "cubic_quintic.json").read_text())
TIMES, MEASURED, _ = np.loadtxt(REFERENCE / "cubic_quintic_data.csv", delimiter=",", skiprows=1).T
FORCE = np.loadtxt(REFERENCE / "cubic_quintic_force.csv", delimiter=",", skiprows=1)[:, 1]
SIGMA, PRIORS = PROBLEM["sigma"], PROBLEM["uniform_priors"]
LOW, HIGH = np.array(list(PRIORS.values())).T
#: One RK4 step per sample is wrong by 0.12 σ at the true values, and two by 0.005 σ.
STEP, STEPS_PER_OUTPUT = 0.005, 8
HALF_STEP_FORCE = np.interp(np.arange(2001) * STEP / 2, np.arange(501) * 0.01, FORCE)
#: It finishes the generation in which this time runs out.
PYABC_SECONDS = 150
QUIET = {"progressbar": False}


def rk4_step(x, v, forces, m, c, k, k3, k5):
    def acceleration(x, v, force):
        return (force - c * v - x * (k + x * x * (k3 + k5 * x * x))) / m

    h = STEP
    a1 = acceleration(x, v, forces[0])
    a2 = acceleration(x + h / 2 * v, v + h / 2 * a1, forces[1])
    a3 = acceleration(x + h / 2 * (v + h / 2 * a1), v + h / 2 * a2, forces[1])
    a4 = acceleration(x + h * (v + h / 2 * a2), v + h * a3, forces[2])
    return x + h * v + h * h / 6 * (a1 + a2 + a3), v + h / 6 * (a1 + 2 * (a2 + a3) + a4)


def numba_solver():
    import numba

    step = numba.njit(rk4_step, inline="always")

    @numba.njit(error_model="numpy", fastmath={"contract", "arcp"})
    def solve(p):
        out, x, v = np.empty(125), 0.0, 0.0
        for i in range(125 * STEPS_PER_OUTPUT):
            forces = HALF_STEP_FORCE[2 * i], HALF_STEP_FORCE[2 * i + 1], HALF_STEP_FORCE[2 * i + 2]
            x, v = step(x, v, forces, p[0], p[1], p[2], p[3], p[4])
            out[i // STEPS_PER_OUTPUT] = x if abs(x) < 1e3 else 1e3
        return out

    solve(LOW.copy())
    return solve


def log_likelihood(prediction):
    return PROBLEM["log_peak_density"] - 0.5 * (((prediction - MEASURED) / SIGMA) ** 2).sum()


def our_run(model):
    import pymc_falsify as pf

    def run(seed):
        found = pf.evidence(pf.sample(250, model=model, random_seed=seed, **QUIET))
        return found.log_evidence, found.n_simulations

    return run


def ours(rule="Likelihood"):
    import pymc_falsify as pf
    from pymc_falsify import models

    force, falsifier = pf.Signal(FORCE, dt=0.01), getattr(pf, rule)(SIGMA)
    return our_run(models.oscillator().model(TIMES, force, falsifier, MEASURED))


def ours_opaque():
    """With only what the peers get: a Python function from the parameters to one number."""
    import pymc as pm

    import pymc_falsify as pf

    solve = numba_solver()
    scalar = pf.External(lambda p: log_likelihood(solve(p)), shape=())
    with pm.Model() as model:
        pm.Potential("fit", scalar(p=pm.Uniform("p", LOW, HIGH)))
    return our_run(model)


def blackjax():
    import blackjax
    import jax
    import jax.numpy as jnp
    from blackjax.mcmc import random_walk

    jax.config.update("jax_enable_x64", True)
    particles, moves = 2000, 50
    stages = np.lib.stride_tricks.sliding_window_view(HALF_STEP_FORCE, 3)[::2]

    def fit(unit):
        parameters = LOW + unit * (HIGH - LOW)

        def to_next_output(state, forces):
            for index in range(STEPS_PER_OUTPUT):
                state = rk4_step(*state, forces[index], *parameters)
            return state, state[0]

        prediction = jax.lax.scan(to_next_output, (0.0, 0.0), stages.reshape(125, -1, 3))[1]
        return jnp.nan_to_num(log_likelihood(prediction), nan=-1e12, neginf=-1e12)

    def prior(unit):
        return jnp.where(((unit > 0) & (unit < 1)).all(), 0.0, -jnp.inf)

    def move(key, state, density, factor):
        return random_walk.build_additive_step()(key, state, density, random_walk.normal(factor))

    @jax.jit
    def stage(key, state):
        factor = jnp.linalg.cholesky(jnp.cov(state.particles.T, aweights=state.weights)) / 2
        sampler = blackjax.adaptive_tempered_smc(
            prior,
            fit,
            move,
            random_walk.init,
            {"factor": factor[None]},
            blackjax.smc.resampling.systematic,
            target_ess=0.5,
            num_mcmc_steps=moves,
        )
        state, info = sampler.step(key, state)
        return state, info.log_likelihood_increment

    def run(seed):
        key, start = jax.random.split(jax.random.key(seed))
        state = blackjax.smc.tempered.init(jax.random.uniform(start, (particles, 5)))
        increments = []
        while state.tempering_param < 1:
            key, own = jax.random.split(key)
            state, increment = stage(own, state)
            increments.append(float(increment))
        return sum(increments), len(increments) * particles * (moves + 1)

    return run


def stock_run(model):
    import pymc as pm

    def run(seed):
        options = {"compute_convergence_checks": False, "random_seed": seed, **QUIET}
        stats = pm.sample_smc(model=model, chains=2, cores=2, **options).sample_stats
        chains = [np.ravel(list(chain)) for chain in stats["log_marginal_likelihood"].values]
        return float(np.mean([np.nanmax(chain.astype(float)) for chain in chains])), None

    return run


def stock_smc():
    import pymc as pm
    import pytensor.tensor as pt
    from pytensor.graph.op import Op
    from pytensor.link.numba.dispatch import numba_funcify

    solve = numba_solver()

    class Solve(Op):
        itypes, otypes = (pt.dvector,), (pt.dvector,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = solve(inputs[0])

    numba_funcify.register(Solve)(lambda op, **kwargs: solve)
    with pm.Model() as model:
        parameters = pt.specify_shape(pm.Uniform("p", LOW, HIGH), 5)
        pm.Normal(
            "x", Solve()(pt.dvector().type.filter_variable(parameters)), SIGMA, observed=MEASURED
        )
    return stock_run(model)


def nautilus():
    from nautilus import Sampler

    solve = numba_solver()

    def run(seed):
        sampler = Sampler(
            lambda unit: LOW + unit * (HIGH - LOW),
            lambda p: log_likelihood(solve(p)),
            n_dim=5,
            n_live=1000,
            pool=(None, 2),
            seed=seed,
        )
        sampler.run(n_eff=1000)
        return float(sampler.log_z), int(sampler.n_like)

    return run


def pyabc():
    import pyabc

    logging.getLogger("ABC").setLevel(logging.ERROR)
    solve, bound = numba_solver(), PROBLEM["thresholds"]["ES_largest_abs_z"]

    def run(seed):
        np.random.seed(seed)  # noqa: NPY002, since pyABC has no other
        sampler = pyabc.ABCSMC(
            # In their own units the parameters bias its posterior.
            lambda unit: {"x": solve(LOW + np.array([unit[n] for n in PRIORS]) * (HIGH - LOW))},
            pyabc.Distribution(**{name: pyabc.RV("uniform", 0, 1) for name in PRIORS}),
            lambda a, b: np.abs(a["x"] - b["x"]).max() / SIGMA,
            population_size=1000,
        )
        with tempfile.TemporaryDirectory() as folder:
            sampler.new(f"sqlite:///{folder}/abc.db", {"x": MEASURED})
            sampler.history.stores_sum_stats = False
            limit = np.timedelta64(PYABC_SECONDS, "s").item()
            history = sampler.run(minimum_epsilon=bound, max_walltime=limit)
            reached = history.get_all_populations()["epsilon"].iloc[-1]
            return None, int(history.total_nr_simulations), {"threshold": reached / bound}

    return run


def simulator_model():
    import pymc as pm

    def simulate(rng, mean, spread, size):
        return rng.normal(mean, spread, size)

    data = np.random.default_rng(0).normal(1, 2, 500)
    with pm.Model() as model:
        parameters = pm.Normal("mean", 0, 5), pm.HalfNormal("spread", 5)
        pm.Simulator("y", simulate, *parameters, sum_stat="sort", epsilon=1, observed=data)
    return model


TOOLS = {
    "ours": ours,
    "ours, opaque": ours_opaque,
    "BlackJAX SMC": blackjax,
    "stock sample_smc": stock_smc,
    "nautilus": nautilus,
    "ours, f_ES": lambda: ours("ErrorSidak"),
    "pyABC, f_ES": pyabc,
    "ours, Simulator": lambda: our_run(simulator_model()),
    "stock sample_smc, Simulator": lambda: stock_run(simulator_model()),
}
#: These compile inside their first run, so a second is timed as well.
COMPILES_LATE = [name for name in TOOLS if name not in ("nautilus", "pyABC, f_ES", "ours, opaque")]

if __name__ == "__main__":
    name, seed, launched = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
    logging.getLogger("pymc").setLevel(logging.ERROR)
    run, figures = TOOLS[name](), {}
    for _ in range(int(sys.argv[4])):
        start = time.time()
        log_evidence, simulations, *notes = run(seed)
        figures.setdefault("process", time.time() - launched)
        figures |= {"compiled": time.time() - start, **(notes[0] if notes else {})}
    print(json.dumps({**figures, "log_evidence": log_evidence, "simulations": simulations}))
