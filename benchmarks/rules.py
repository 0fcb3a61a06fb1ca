"""What a verdict costs, by rule, error law and number of measurements, on one core.

python benchmarks/rules.py
"""

from unittest.mock import patch

import numpy as np
import pytensor.tensor as pt
from interfaces import LAWS
from timing import print_figures, seconds

import pymc_falsify as pf
from pymc_falsify.errors import tabulated
from pymc_falsify.graph.batching import BatchFunction

RULES = [pf.ErrorSidak, pf.ErrorBH, pf.LikelihoodSidak, pf.LikelihoodBH]
SIZES = (1000, 100, 100_000)
VALUES_PER_TABLE = 400_000
BASELINE = "Gaussian, ErrorSidak"
N_ROUNDS = 3


def as_the_sampler_scores(falsifier, observed):
    prediction = pt.tensor(shape=observed.shape)
    parts = falsifier.parts(prediction, pt.constant(observed))
    outputs = [parts.discrepancy, parts.guide]
    return BatchFunction([prediction], [output for output in outputs if output is not None])


def rule_costs(size):
    """Microseconds per model, in several rounds. The first entry is NumPy's sum of squares.

    The models fit the data, which is the slowest case for ErrorBH. The costs are those of a long
    run, which has compiled the look-up of combined errors.
    """
    rng = np.random.default_rng(0)
    observed = rng.normal(20, 5, size)
    table = observed + rng.normal(size=(VALUES_PER_TABLE // size, size))
    terms = {
        f"{law}, {rule.__name__}": rule(make()) for law, make in LAWS.items() for rule in RULES
    }
    terms["NMSE"] = pf.NMSE(1)
    functions = {"NumPy": lambda table: ((table - observed) ** 2).sum(axis=1)}
    functions |= {name: as_the_sampler_scores(term, observed) for name, term in terms.items()}
    calls = [lambda f=function: f(table) for function in functions.values()]
    with patch.object(tabulated, "COMPILE_AFTER", 0):
        rounds = np.array([seconds(*calls) for _ in range(N_ROUNDS)])
    return dict(zip(functions, 1e6 * rounds.T / len(table), strict=True))


def figures():
    """Costs and their ratios to the Gaussian ErrorSidak. At other sizes, only the worst ratio."""
    found = {}
    for size in SIZES:
        with pf.use_cores(1):
            costs = rule_costs(size)
        ratios = {name: cost / costs[BASELINE] for name, cost in costs.items() if name != BASELINE}
        if size == SIZES[0]:
            found |= {f"{name}, µs for {size:,}": cost for name, cost in costs.items()}
            found |= {f"{name}, over the Gaussian rule": ratio for name, ratio in ratios.items()}
        else:
            found[f"{BASELINE}, µs for {size:,}"] = costs[BASELINE]
        found[f"The dearest over the Gaussian rule, {size:,} measurements"] = np.max(
            list(ratios.values()), axis=0
        )
    return {name: values.tolist() for name, values in found.items()}


if __name__ == "__main__":
    print_figures(figures())
