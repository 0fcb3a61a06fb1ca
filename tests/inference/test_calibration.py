"""The reported standard errors are tested against evidences that are known exactly."""

import numpy as np
import pymc as pm
import pytest
from generated_problems import FIRST_UNSEEN, generated
from known_problems import INDEX_MEANS, INDEX_PRIOR, PHI, PROBLEMS, normal_mass, sidak
from scipy import stats

import pymc_falsify as pf

COSTLY = [name for name in PROBLEMS if "50" in name or "tilted" in name]
INDEX_MASS = INDEX_PRIOR * normal_mass(1 - INDEX_MEANS, 0.01 * sidak(1))
MODE_WEIGHTS = {
    "two modes": (lambda posterior: (posterior["x"] > 0).mean(), 0.9),
    "discrete index": (
        lambda posterior: (posterior["k"] == 2).mean(),
        INDEX_MASS[2] / INDEX_MASS.sum(),
    ),
}


def errors_in_standard_errors(name, seeds):
    """`NotConverged` is not caught, so it fails the test rather than counting as one miss."""
    model, truth = PROBLEMS[name]()
    scores = []
    for seed in seeds:
        idata = pf.sample(model=model, random_seed=seed, progressbar=False)
        found = pf.evidence(idata)
        assert found.se <= (0.3 if "50" in name else 0.1), name
        if name in MODE_WEIGHTS:
            weight, expected = MODE_WEIGHTS[name]
            assert abs(weight(idata.posterior) - expected) <= 0.05
        scores.append((found.log_evidence - truth) / found.se)
    return np.abs(scores)


@pytest.mark.parametrize("name", [name for name in PROBLEMS if name not in COSTLY])
def test_evidence_is_within_five_standard_errors(name):
    assert errors_in_standard_errors(name, range(2)).max() <= 5


@pytest.mark.parametrize("sigma", [0.1, 0.25, 1.0])
def test_the_priors_survivors_count_towards_the_answer_without_biasing_it(sigma):
    """These leave 2%, 12% and 88% of the prior."""
    centre, n_runs = np.array([0.3, -0.6]), 30
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        pf.Unfalsified("y", x, pf.ErrorSidak(sigma, PHI), observed=centre)
    truth = np.log(normal_mass(centre, sigma * sidak(2))).sum()
    law = stats.truncnorm(*(centre[1] + side * sigma * sidak(2) for side in (-1, 1)))
    runs = [pf.sample(model=model, random_seed=seed, progressbar=False) for seed in range(n_runs)]
    found = [pf.evidence(idata) for idata in runs]
    scores = np.array([(each.log_evidence - truth) / each.se for each in found])
    assert abs(scores.mean()) < 4 / np.sqrt(n_runs)
    assert abs(scores.std() - 1) < 4 / np.sqrt(2 * n_runs)
    means = [float(idata.posterior["x"][..., 1].mean()) for idata in runs]
    assert abs(np.mean(means) - law.mean()) < 4 * stats.sem(means)
    if sigma == 1:
        assert max(each.n_simulations for each in found) < 1.15 * 4000 / np.exp(truth)


@pytest.mark.slow
def test_error_bars_cover_the_truth_as_often_as_they_claim():
    scores = {name: errors_in_standard_errors(name, range(40)) for name in PROBLEMS}
    for name, own in scores.items():
        print(f"{name:30} within 2 se: {(own <= 2).mean():.0%}, worst: {own.max():.1f} se")
    pooled = np.concatenate(list(scores.values()))
    print(f"all {len(pooled)} runs: {(pooled <= 2).mean():.1%}")
    assert 0.88 <= (pooled <= 2).mean() <= 0.99
    assert min((own <= 2).mean() for own in scores.values()) >= 0.75
    assert pooled.max() <= 5


def generated_error(seed):
    """In standard errors, or NaN if the run does not finish."""
    name, model, truth = generated(seed)
    try:
        found = pf.evidence(pf.sample(model=model, random_seed=seed, progressbar=False))
    except pf.NotConverged:
        return name, np.nan
    return name, abs(found.log_evidence - truth) / found.se


@pytest.mark.parametrize("seed", [2, 3, 8, 12, 18, 19, 20])
def test_small_generated_problems_are_within_five_standard_errors(seed):
    assert generated_error(seed)[1] <= 5


@pytest.mark.slow
def test_error_bars_hold_on_generated_problems_that_nothing_was_tuned_on():
    names, errors = zip(*map(generated_error, FIRST_UNSEEN + np.arange(500)), strict=True)
    finished = np.array(errors)[~np.isnan(errors)]
    print(f"finished: {len(finished)}, within 2 se: {(finished <= 2).mean():.1%}")
    print(f"worst: {finished.max():.1f} se, {names[np.nanargmax(errors)]}")
    assert len(finished) >= 0.98 * 500
    assert (finished <= 2).sum() >= 0.93 * 500
    assert finished.max() <= 5
