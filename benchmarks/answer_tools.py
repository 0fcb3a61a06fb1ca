"""A posterior by each tool. `answers.py` launches this, once per tool, problem and seed.

Each function imports what it needs, sets the problem up, and returns a function of the seed that
gives the log evidence (or None) and the number of simulations.
"""

import json
import logging
import sys
import tempfile
import time

import numpy as np
from families import FAMILIES, FORCE, PHI, STEPS_PER_OUTPUT

#: It finishes the generation in which this time runs out.
PYABC_SECONDS = 90
#: Our default. The peers get at least as many, and evaluate them in one batch where they can.
PARTICLES = 1000
QUIET = {"progressbar": False}


def our_run(model):
    import pymc_falsify as pf

    def run(seed):
        found = pf.evidence(pf.sample(250, model=model, random_seed=seed, **QUIET))
        return found.log_evidence, found.n_simulations

    return run


def ours(problem, falsify=False):
    import pymc as pm

    import pymc_falsify as pf

    def listed(p):
        return [getattr(p, name) for name in problem.priors]

    def rhs(t, y, p, u):
        return problem.rates(y[0], y[1], u, listed(p))

    ode = pf.ODE(
        rhs, list(problem.priors), lambda p: problem.start(listed(p)), lambda t, y, p, u: y[0]
    )
    force = pf.Signal(FORCE, dt=0.01) if problem.force.any() else None
    rule = pf.ErrorSidak(problem.sigma, PHI) if falsify else pf.Likelihood(problem.sigma)
    with pm.Model() as model:
        priors = {name: pm.Uniform(name, *ends) for name, ends in problem.priors.items()}
        pf.Unfalsified("x", ode(problem.times, force, **priors), rule, observed=problem.measured)
    return our_run(model)


def ours_opaque(problem):
    """With only what the peers get: a Python function from the parameters to one number."""
    import pymc as pm

    import pymc_falsify as pf

    solve = problem.numba_solver()
    scalar = pf.External(lambda p: problem.log_likelihood(solve(p)), shape=())
    with pm.Model() as model:
        pm.Potential("fit", scalar(p=pm.Uniform("p", *problem.ends)))
    return our_run(model)


def blackjax(problem):
    import blackjax
    import jax
    import jax.numpy as jnp
    from blackjax.mcmc import random_walk

    jax.config.update("jax_enable_x64", True)
    particles, moves, (low, high) = 2 * PARTICLES, 50, problem.ends
    stages = np.lib.stride_tricks.sliding_window_view(problem.force, 3)[::2]
    stages, step = stages.reshape(len(problem.times), -1, 3), problem.rk4_step(problem.rates)

    def fit(unit):
        parameters = low + unit * (high - low)

        def to_next_output(state, forces):
            for index in range(STEPS_PER_OUTPUT):
                state = step(*state, forces[index], parameters)
            return state, state[0]

        prediction = jax.lax.scan(to_next_output, problem.start(parameters), stages)[1]
        return jnp.nan_to_num(problem.log_likelihood(prediction), nan=-1e12, neginf=-1e12)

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
        state = blackjax.smc.tempered.init(jax.random.uniform(start, (particles, len(low))))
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


def stock_smc(problem):
    import pymc as pm
    import pytensor.tensor as pt
    from pytensor.graph.op import Op
    from pytensor.link.numba.dispatch import numba_funcify

    solve = problem.numba_solver()

    class Solve(Op):
        itypes, otypes = (pt.dvector,), (pt.dvector,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = solve(inputs[0])

    numba_funcify.register(Solve)(lambda op, **kwargs: solve)
    with pm.Model() as model:
        parameters = pt.dvector().type.filter_variable(pm.Uniform("p", *problem.ends))
        pm.Normal("x", Solve()(parameters), problem.sigma, observed=problem.measured)
    return stock_run(model)


def nautilus(problem):
    from nautilus import Sampler

    solve, (low, high) = problem.numba_solver(), problem.ends

    def run(seed):
        sampler = Sampler(
            lambda unit: low + unit * (high - low),
            lambda rows: problem.log_likelihood(np.array([solve(row) for row in rows])),
            n_dim=len(low),
            n_live=PARTICLES,
            vectorized=True,
            pool=(None, 2),
            seed=seed,
        )
        sampler.run(n_eff=1000)
        return float(sampler.log_z), int(sampler.n_like)

    return run


def pyabc(problem):
    import pyabc

    logging.getLogger("ABC").setLevel(logging.ERROR)
    solve, (low, high), names = problem.numba_solver(), problem.ends, list(problem.priors)

    def run(seed):
        np.random.seed(seed)  # noqa: NPY002, since pyABC has no other
        sampler = pyabc.ABCSMC(
            # In their own units the parameters bias its posterior.
            lambda unit: {"x": solve(low + np.array([unit[n] for n in names]) * (high - low))},
            pyabc.Distribution(**{name: pyabc.RV("uniform", 0, 1) for name in names}),
            lambda a, b: np.abs(a["x"] - b["x"]).max() / problem.sigma,
            population_size=PARTICLES,
        )
        with tempfile.TemporaryDirectory() as folder:
            sampler.new(f"sqlite:///{folder}/abc.db", {"x": problem.measured})
            sampler.history.stores_sum_stats = False
            limit = np.timedelta64(PYABC_SECONDS, "s").item()
            history = sampler.run(minimum_epsilon=problem.bound, max_walltime=limit)
            reached = history.get_all_populations()["epsilon"].iloc[-1]
            return None, int(history.total_nr_simulations), {"threshold": reached / problem.bound}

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
    "ours, f_ES": lambda problem: ours(problem, falsify=True),
    "BlackJAX SMC": blackjax,
    "stock sample_smc": stock_smc,
    "nautilus": nautilus,
    "pyABC, f_ES": pyabc,
    "ours, Simulator": lambda problem: our_run(simulator_model()),
    "stock sample_smc, Simulator": lambda problem: stock_run(simulator_model()),
}

if __name__ == "__main__":
    name, family, seed, launched, n_runs = sys.argv[1:]
    logging.getLogger("pymc").setLevel(logging.ERROR)
    run, figures, durations = TOOLS[name](FAMILIES[family](int(seed))), {}, []
    for _ in range(int(n_runs)):
        start = time.time()
        log_evidence, simulations, *notes = run(int(seed))
        durations.append(time.time() - start)
        figures.setdefault("whole process, s", time.time() - float(launched))
    figures |= {"compiled, s": np.median(durations[1:] or durations), **(notes[0] if notes else {})}
    print(json.dumps({**figures, "log_evidence": log_evidence, "simulations": simulations}))
