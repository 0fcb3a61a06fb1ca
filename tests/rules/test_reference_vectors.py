import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from locations import reference
from pytensor.compile.mode import Mode

import pymc_falsify as pf
from pymc_falsify.graph.batching import evaluate

CASES = reference("falsifier_vectors")["cases"]
RULES = {"ES": pf.ErrorSidak, "EB": pf.ErrorBH, "LS": pf.LikelihoodSidak, "LB": pf.LikelihoodBH}
KERNELS = {"ES": "k_ES", "EB": "k_EB", "LS": "k_L_LS", "LB": "k_L_LB"}
every_case = pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])


def errors_of(case):
    return case["scale"] if case["law"] == "normal" else pm.Laplace.dist(0, case["scale"])


def terms_and_values(case):
    errors = errors_of(case)
    for key, rule in RULES.items():
        falsifier = rule(errors, phi=case["phi"])
        kernel = case["log_kernel"][KERNELS[key]]
        yield falsifier, 0 if case["keeps"][key] else -np.inf
        yield falsifier.kernel(), -np.inf if kernel is None else kernel
    yield pf.Likelihood(errors), case["log_likelihood"]


def prediction_and_data(case):
    observed = np.linspace(1, 2, len(case["residuals"]))
    return observed + case["residuals"], observed


@every_case
def test_numpy_methods_match_the_reference(case):
    prediction, observed = prediction_and_data(case)
    for key, rule in RULES.items():
        falsifier = rule(errors_of(case), phi=case["phi"])
        discrepancy, threshold, _ = falsifier.scores(prediction, observed)
        assert falsifier.keeps(prediction, observed) == case["keeps"][key]
        assert -discrepancy == pytest.approx(case["log_statistic"][key], rel=1e-9, abs=1e-9)
        assert -threshold == pytest.approx(case["log_threshold"][key], rel=1e-9)


@every_case
def test_logp_matches_the_reference(case):
    prediction, observed = prediction_and_data(case)
    terms, expected = zip(*terms_and_values(case), strict=True)
    values = evaluate(*(term.logp(prediction, observed).sum() for term in terms))
    np.testing.assert_allclose(values, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "mode",
    [pytest.param(Mode("py", None), id="Python"), pytest.param("NUMBA", marks=pytest.mark.slow)],
)
@pytest.mark.filterwarnings("ignore:.*RandomVariable", "ignore:.*object mode to run Simulator")
@every_case
def test_unfalsified_and_simulator_match_the_reference(case, mode):
    prediction, observed = prediction_and_data(case)
    terms, expected = zip(*terms_and_values(case), strict=True)
    with pm.Model() as model:
        shift = pm.Flat("shift")
        for index, term in enumerate(terms):
            pf.Unfalsified(f"u{index}", shift + pt.constant(prediction), term, observed=observed)
            pm.Simulator(
                f"s{index}",
                lambda rng, shift, size: prediction + shift,
                shift,
                distance=term,
                observed=observed,
            )
    logps = [logp.sum() for logp in model.logp(model.observed_RVs, sum=False)]
    values = model.compile_fn(logps, mode=mode)({"shift": 0.0})
    np.testing.assert_allclose(values, np.repeat(expected, 2), rtol=1e-9, atol=1e-9)
