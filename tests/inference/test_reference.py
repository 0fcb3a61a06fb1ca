"""The papers' problems, against values computed independently."""

import numpy as np
import pymc as pm
import pytest
from locations import reference
from oscillators import CUBIC_QUINTIC, NAMES, SECOND_PAPER, cubic_quintic, duffing, rule_named

import pymc_falsify as pf

TOY = reference("toy")
slow = pytest.mark.slow


def with_sample(model, seed):
    return pf.sample(model=model, random_seed=seed, progressbar=False)


def with_kernel(model, seed):
    return pm.sample_smc(
        kernel=pf.SMC, model=model, random_seed=seed, progressbar=False, chains=2, cores=1
    )


def toy(case):
    def simulator(rng, theta, size):
        return (0.9 + 0.2 * rng.beta(2, 2, size)) * theta

    errors = case["sd"]
    if case["law"] == "laplace":
        errors = pm.Laplace.dist(0, errors / np.sqrt(2))
    rule = rule_named(case["rule"], errors, case["phi"])
    with pm.Model() as model:
        observed = TOY["setup"]["observed"]
        pm.Simulator("y", simulator, pm.Normal("theta"), distance=rule, observed=observed)
    return model


def toy_cases(quick):
    for case in TOY["results"]:
        usual = case["law"] == "normal" and case["sd"] == 0.05 and case["phi"] in (None, 0.9)
        name = "-".join(str(case[key]) for key in ("rule", "law", "sd", "phi"))
        if usual or quick is None:
            yield pytest.param(case, id=name, marks=[] if usual and quick is not False else slow)


def check_toy(idata, case):
    found, theta = pf.evidence(idata), idata.posterior["theta"]
    size = float(idata.sample_stats["effective_size"].sum()) / 2  # weights, then resampling
    assert abs(found.log_evidence - case["log_evidence"]) <= 4 * found.se
    assert abs(theta.mean() - case["mean"]) <= 4 * np.sqrt(case["variance"] / size)
    assert abs(theta.var() / case["variance"] - 1) <= 4 * np.sqrt(3 / size)


@pytest.mark.parametrize("case", list(toy_cases(None)))
def test_toy_problem_matches_quadrature(case):
    check_toy(with_sample(toy(case), 0), case)


@pytest.mark.parametrize("case", list(toy_cases(False)))
def test_toy_problem_matches_quadrature_through_sample_smc(case):
    check_toy(with_kernel(toy(case), 0), case)


@pytest.mark.parametrize(
    "case", [c for c in toy_cases(False) if c.id.startswith(("ES", "k_EB", "Bayes"))]
)
def test_stock_smc_accepts_the_same_model(case):
    idata = pm.sample_smc(model=toy(case), random_seed=0, progressbar=False, chains=2, cores=1)
    assert abs(idata.posterior["theta"].mean() - case["mean"]) <= 0.5 * np.sqrt(case["variance"])


@pytest.mark.parametrize(
    ("term", "sampler", "seed"),
    [
        pytest.param(term, sampler, seed, marks=[] if quick else slow)
        for term in CUBIC_QUINTIC["results"]
        for sampler, seeds in ((with_sample, range(5)), (with_kernel, [0]))
        for seed in seeds
        for quick in [seed == 0 and (term == "ES" or (term == "Bayes" and sampler is with_sample))]
    ],
)
def test_cubic_quintic_matches_the_reference(term, sampler, seed):
    expected, idata = CUBIC_QUINTIC["results"][term], sampler(cubic_quintic(term), seed)
    found = pf.evidence(idata)
    assert found.se <= 0.03
    assert found.n_simulations <= 300_000
    assert abs(found.log_evidence - expected["log_evidence"]) <= 4 * np.hypot(
        found.se, expected["se"]
    )
    for name in NAMES:
        draws, sd = idata.posterior[name], expected["sd"][name]
        assert abs(draws.mean() - expected["mean"][name]) <= 0.15 * sd
        assert abs(draws.std() / sd - 1) <= 0.15


@slow
@pytest.mark.parametrize("seed", range(20))
def test_duffing_is_never_falsified_by_its_own_data(seed):
    expected = SECOND_PAPER["example_1"]["exact"]["classes"]["cubic"]["mass"]["0.03"]
    found = pf.evidence(with_sample(duffing(pf.NMSE(0.03)), seed))
    assert abs(found.log_evidence - expected["log_mass"]) <= 4 * np.hypot(found.se, expected["se"])


@slow
@pytest.mark.parametrize("seed", range(10))
def test_duffing_likelihood_does_not_settle_in_a_local_optimum(seed):
    """A likelihood survives anywhere, so only the optimiser keeps it from a wrong answer."""
    posterior = with_sample(duffing(pf.Likelihood(0.002), column="noisy_1pct"), seed).posterior
    assert abs(posterior["m"].mean() - 1) <= 4 * posterior["m"].std()


@pytest.mark.parametrize("column", [pytest.param("exact"), pytest.param("noisy_1pct", marks=slow)])
def test_one_run_gives_both_duffing_classes_evidence_at_every_tolerance(column):
    classes = SECOND_PAPER["example_1"][column]["classes"]
    tolerances = [float(t) for t in classes["cubic"]["mass"] if t != "10"]  # 10 is only rough
    models = {name: duffing(pf.NMSE(0.03), name != "cubic", column) for name in classes}
    found = pf.sample_classes(models, thresholds=tolerances, random_seed=0, progressbar=False)
    for name, idata in found.items():
        for tolerance, row in pf.evidence_path(idata).iterrows():
            expected = classes[name]["mass"][f"{tolerance:g}"]
            if expected is None:
                assert row["log_evidence"] == -np.inf
            else:
                allowed = 4 * np.hypot(row["se"], expected["se"])
                assert abs(row["log_evidence"] - expected["log_mass"]) <= allowed
    assert pf.compare(found)["probability"].to_dict() == {"cubic": 1, "cubic_quintic": 0}
    assert pf.compare_path(found).loc[100, "cubic"] == pytest.approx(0.47, abs=0.04)


@slow
@pytest.mark.parametrize("quintic", [False, True])
@pytest.mark.parametrize("tolerance", ["1", "0.3", "0.1"])
def test_duffing_evidence_matches_the_reference(quintic, tolerance):
    classes = SECOND_PAPER["example_1"]["exact"]["classes"]
    expected = classes["cubic_quintic" if quintic else "cubic"]["mass"][tolerance]
    found = pf.evidence(with_sample(duffing(pf.NMSE(float(tolerance)), quintic), 1))
    assert abs(found.log_evidence - expected["log_mass"]) <= 4 * np.hypot(found.se, expected["se"])
