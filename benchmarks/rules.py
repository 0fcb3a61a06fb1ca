"""What a verdict costs, by rule, error law and number of measurements, on one core.

python benchmarks/rules.py
"""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from timing import seconds

import pymc_falsify as pf
from pymc_falsify.graph.batching import BatchFunction

RULES = [pf.ErrorSidak, pf.ErrorBH, pf.LikelihoodSidak, pf.LikelihoodBH]
LAWS = {
    "Gaussian": lambda: 1.0,
    "Laplace": lambda: pm.Laplace.dist(0, 1),
    "Student t": lambda: pm.StudentT.dist(4),
    "combined": lambda: pf.combine_errors(1.0, pm.Uniform.dist(-1, 2)),
    "combined, relative": lambda: pf.combine_errors(1.0, pf.of_predicted(pm.Uniform.dist(0, 0.1))),
}
SIZES = (100, 1000, 10_000, 100_000)
VALUES_PER_TABLE = 400_000


def as_the_sampler_scores(falsifier, observed):
    prediction = pt.tensor(shape=observed.shape)
    parts = falsifier.parts(prediction, pt.constant(observed))
    outputs = [parts.discrepancy, parts.guide]
    return BatchFunction([prediction], [output for output in outputs if output is not None])


def rule_costs(sizes=SIZES):
    """Microseconds per model, a column per size. The first row is NumPy's sum of squares.

    The models fit the data, which is the slowest case for ErrorBH.
    """
    rng = np.random.default_rng(0)
    terms = {(law, rule.__name__): rule(make()) for law, make in LAWS.items() for rule in RULES}
    terms["none", "NMSE"] = pf.NMSE(1)
    costs = {}
    for size in sizes:
        observed = rng.normal(20, 5, size)
        table = observed + rng.normal(size=(VALUES_PER_TABLE // size, size))
        functions = {("none", "NumPy"): lambda table, d=observed: ((table - d) ** 2).sum(axis=1)}
        functions |= {key: as_the_sampler_scores(term, observed) for key, term in terms.items()}
        with pf.use_cores(1):
            costs[size] = {
                key: 1e6 * seconds(lambda f=function, t=table: f(t))[0] / len(table)
                for key, function in functions.items()
            }
    return pd.DataFrame(costs)


if __name__ == "__main__":
    print("Microseconds per model, by number of measurements")
    print(rule_costs().to_string(float_format="{:.2f}".format))
