"""Three simulators on which no default was tuned. Each maps rows of the unit box to outputs.

Their reference answers come from the full sampler, which is given the simulator itself.
"""

import numpy as np
import pymc as pm

import pymc_falsify as pf
from pymc_falsify.graph.ops import Computed


def wall(unit):
    """A three-layer wall under a daily cycle: the log amplitude and the lag at each interface."""
    conductivities, capacities = 0.2 * 8 ** unit[:, :3], 1e6 * (0.5 + 1.5 * unit[:, 3])
    temperature, flux = np.ones(len(unit), complex), 4 + 12 * unit[:, 4] + 0j
    seen = []
    for conductivity in np.repeat(conductivities.T, 2, axis=0):
        decay = np.sqrt(2j * np.pi / 86400 * capacities / conductivity)
        cosh, sinh = np.cosh(0.03 * decay), np.sinh(0.03 * decay)
        admittance = conductivity * decay
        temperature, flux = (
            cosh * temperature + sinh / admittance * flux,
            sinh * admittance * temperature + cosh * flux,
        )
        seen.append(temperature)
    ratios = np.array(seen).T
    return np.hstack([np.log(np.abs(ratios)), np.unwrap(np.angle(ratios))])


def drug(unit):
    """An oral dose in two compartments: the log concentration in plasma at 12 times."""
    absorption, clearance, outward, back, volume = (
        np.array([1.0, 0.1, 0.1, 0.05, 5.0]) * np.array([4, 5, 8, 8, 3]) ** unit
    ).T
    rates = np.zeros((len(unit), 3, 3))
    rates[:, 0, 0], rates[:, 1, 0] = -absorption, absorption
    rates[:, 1, 1], rates[:, 2, 1] = -clearance - outward, outward
    rates[:, 1, 2], rates[:, 2, 2] = back, -back
    values, vectors = np.linalg.eig(rates)
    weights = vectors[:, 1] * np.linalg.inv(vectors)[:, :, 0]
    times = np.geomspace(0.2, 24, 12)
    amounts = np.einsum("nk,nkt->nt", weights, np.exp(values[:, :, None] * times)).real
    return np.log(100 * amounts / volume[:, None])


def aquifer(unit):
    """Steady flow through six zones, with recharge and a well: the heads at 15 piezometers."""
    cells = 30
    resistances = np.repeat(4 ** (1 - 2 * unit[:, :6]), cells // 6, axis=1) / cells
    heads = []
    for pumping in (0.0, 3.0):
        sources = (1 + 3 * unit[:, 6:7]) / cells - pumping * (np.arange(cells) == 12)
        passed = np.cumsum(sources, axis=1)
        inflow = (2 - (passed * resistances).sum(axis=1)) / resistances.sum(axis=1)
        heads.append(2 - np.cumsum((inflow[:, None] + passed) * resistances, axis=1))
    return np.hstack([heads[0][:, 2:-1:4], heads[1][:, 0:-1:4]])


#: The number of parameters, and the standard deviation of the errors.
SETTINGS = {wall: (5, 0.03), drug: (5, 0.08), aquifer: (7, 0.04)}


def held_out_problems(only=None):
    """In the form of slow_simulators.json."""
    problems = {}
    for simulator, (size, sigma) in SETTINGS.items():
        if only and simulator.__name__ not in only:
            continue
        rng = np.random.default_rng(0)
        clean = simulator(rng.uniform(0.25, 0.75, (1, size)))[0]
        observed = clean + rng.normal(0, sigma, len(clean))
        problem = {"parameters": size, "sigma": sigma, "phi": 0.95, "observed": observed}
        rules = {"likelihood": pf.Likelihood(sigma), "error_sidak": pf.ErrorSidak(sigma, 0.95)}
        for term, rule in rules.items():
            problem[term] = _reference(simulator, size, rule, observed)
        problems[simulator.__name__] = simulator, problem
    return problems


def _reference(simulator, size, rule, observed):
    def batch(unit):
        return (simulator(unit.reshape(-1, size)).reshape(*unit.shape[:-1], -1),)

    with pm.Model():
        predicted = Computed(batch, [observed.shape])(pm.Uniform("unit", 0, 1, shape=size))
        pf.Unfalsified("y", predicted, rule, observed)
        idata = pf.sample(15_000, particles=3000, random_seed=0, progressbar=False, cores=1)
    draws = idata.posterior["unit"].values.reshape(-1, size)
    found = pf.evidence(idata)
    return {"log_evidence": found.log_evidence, "mean": draws.mean(0), "sd": draws.std(0)}
