"""What correlated and combined errors cost, on one core.

python benchmarks/errors.py
"""

import time

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from rules import as_the_sampler_scores
from timing import print_figures, seconds

import pymc_falsify as pf
from pymc_falsify.graph.batching import BatchFunction

N_MEASUREMENTS, N_MODELS = 100_000, 32
N_SENSORS, N_VECTORS = 20, 30


def scoring(rule, errors, observed):
    if rule is not pf.Likelihood:
        return as_the_sampler_scores(rule(errors), observed)
    prediction = pt.tensor(shape=observed.shape)
    return BatchFunction([prediction], [rule(errors).logp(prediction, observed).sum()])


def autoregressive_over_independent():
    rng = np.random.default_rng(0)
    complete = rng.normal(size=N_MEASUREMENTS)
    table = complete + rng.normal(size=(N_MODELS, N_MEASUREMENTS))
    gapped = np.where(rng.random(N_MEASUREMENTS) < 0.01, np.nan, complete)
    found = {}
    for rule in (pf.ErrorSidak, pf.Likelihood):
        for name, observed in (("", complete), (", 1% missing", gapped)):
            laws = [1.0, pf.autoregressive(1.0, 0.9), pf.autoregressive(1.0, [0.6, 0.3])]
            functions = [scoring(rule, law, observed) for law in laws]
            times = seconds(*(lambda f=function: f(table) for function in functions), repeats=15)
            for order in (1, 2):
                label = f"AR({order}) over independent, {rule.__name__}{name}"
                found[label] = [times[order] / times[0]]
    return found


def new_vector_milliseconds():
    """One model against each of many data sets, as in a simulation study. The first is left out."""
    rng, uniform = np.random.default_rng(0), pm.Uniform.dist
    prediction = rng.uniform(10, 100, N_SENSORS)
    relative = pf.of_predicted(uniform(-0.05, 0.1))
    laws = {
        "absolute": pf.combine_errors(0.5, uniform(-1, 2)),
        "of both values": pf.combine_errors([0.5, pf.of_measured(uniform(-0.02, 0.02))], relative),
        "shared": pf.combine_errors(0.5, pf.shared(relative)),
    }
    found = {}
    for name, errors in laws.items():
        rule, times = pf.ErrorSidak(errors), []
        for _ in range(1 + N_VECTORS):
            measured = prediction * rng.uniform(0.95, 1.1, N_SENSORS)
            start = time.perf_counter()
            rule.keeps(prediction, measured)
            times.append(1e3 * (time.perf_counter() - start))
        found[f"Combined errors, {name}, ms for a new vector"] = times[1:]
    return found


def figures():
    with pf.use_cores(1):
        return autoregressive_over_independent() | new_vector_milliseconds()


if __name__ == "__main__":
    print_figures(figures())
