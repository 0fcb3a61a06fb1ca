import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_falsify as pf

LAWS = {
    "Gaussian": (lambda: 2.0, stats.norm(0, 2)),
    "Laplace": (lambda: pm.Laplace.dist(1, 3), stats.laplace(1, 3)),
    "Student t": (lambda: pm.StudentT.dist(4), stats.t(4)),
    "tiny uniform": (lambda: pm.Uniform.dist(-1e-40, 1e-40), stats.uniform(-1e-40, 2e-40)),
}


@pytest.mark.parametrize("count", [1, 2, 5, 17, 1000])
@pytest.mark.parametrize("name", LAWS)
def test_benjamini_hochberg_is_the_largest_over_every_rank(name, count):
    (make, exact), rng = LAWS[name], np.random.default_rng(count)
    # Errors that are too small, right and too large each put the largest at other ranks.
    p = (rng.random((120, count)) ** rng.choice([0.3, 1, 1, 1.5], (120, 1))).clip(1e-6)
    p[0], p[1], p[2] = 1, 0.5, np.arange(1, count + 1) / count
    table = exact.ppf(np.where(rng.random(p.shape) < 0.5, p / 2, 1 - p / 2))
    expected = np.log(np.arange(1, count + 1) / count / np.sort(p)).max(axis=1)
    discrepancy, threshold, _ = pf.ErrorBH(make(), 0.7).scores(table, np.zeros(count))
    np.testing.assert_allclose(discrepancy, expected, atol=1e-8)
    assert ((discrepancy <= threshold) == (expected <= -np.log(0.3))).all()


@pytest.mark.parametrize("rule", [pf.ErrorBH, pf.LikelihoodSidak])
@pytest.mark.parametrize("name", LAWS)
def test_a_prediction_that_is_not_finite_falsifies_its_model_alone(name, rule):
    make, exact = LAWS[name]
    table = np.full((6, 40), exact.median())
    table[1:, 7] = np.nan, -np.nan, np.inf, -np.inf, 1e300
    assert rule(make()).keeps(table, np.zeros(40)).tolist() == [True] + 5 * [False]


@pytest.mark.parametrize("count", [1, 2, 64, 1000])
def test_each_residual_gets_the_interval_of_its_rank(count):
    """Among them are a perfect fit, an infinite miss, and two that agree to ten digits."""
    residuals = np.random.default_rng(count).normal(size=(3, 4, count))
    residuals[0, 0, 0], residuals[0, 1, 0] = 0, np.inf
    residuals[1, :, 0] = residuals[1, :, -1] * (1 + 1e-10)
    upper = pf.ErrorBH(1.0, 0.9).bounds(residuals, np.zeros(count))[1]
    ranks = stats.rankdata(-np.abs(residuals), axis=-1)
    np.testing.assert_allclose(upper, stats.norm.isf(0.1 * ranks / count / 2))
