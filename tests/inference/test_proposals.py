"""The evidence is right only if each proposal's density is that of its draws."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import stats

from pymc_falsify.inference.proposals.fitting import Hints, fit_mixture
from pymc_falsify.inference.proposals.shear import Shear
from pymc_falsify.inference.proposals.transforms import Logarithm, Marginals
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.weights import pareto_k


def banana(rng):
    a = rng.normal(size=3000)
    return np.column_stack([a, a**2 + 0.05 * rng.normal(size=3000)])


def cube(rng):
    return rng.random((3000, 8))


def product(rng):
    a = rng.normal(size=3000)
    return np.exp(np.column_stack([a, 0.01 * rng.normal(size=3000) - a]))


def fitted(shape, rng):
    points = shape(rng)
    hints = Hints((np.full(points.shape[1], -np.inf), np.full(points.shape[1], np.inf)))
    return fit_mixture(points, np.ones(3000), hints, TUNING.importance_fit, shape is product, rng)


@pytest.mark.parametrize(
    ("shape", "bent_by", "density"),
    [
        (
            banana,
            Shear,
            lambda x: stats.norm.pdf(x[:, 0]) * stats.norm.pdf(x[:, 1], x[:, 0] ** 2, 0.05),
        ),
        (
            product,
            Logarithm,
            lambda x: (
                stats.lognorm.pdf(x[:, 0], 1)
                * stats.lognorm.pdf(x[:, 1], 0.01, scale=1 / np.abs(x[:, 0]))
            ),
        ),
        (cube, Marginals, lambda x: ((x > 0) & (x < 1)).all(axis=1)),
    ],
)
def test_importance_weights_average_to_one(shape, bent_by, density):
    rng = np.random.default_rng(0)
    mixture = fitted(shape, rng)
    points = mixture.draw(50_000, rng)
    weights = density(points) / np.exp(mixture.log_density(points))
    assert any(isinstance(link, bent_by) for link in mixture.charts[0].transform.links)
    assert abs(weights.mean() - 1) <= 4 * stats.sem(weights) < 0.05


@pytest.mark.parametrize("shape", [banana, product, cube])
def test_local_steps_leave_the_mixture_as_it_is(shape):
    rng = np.random.default_rng(0)
    mixture = fitted(shape, rng)
    points = mixture.draw(5000, rng)
    for _ in range(10):
        points = mixture.perturb(points, np.full(5000, 0.5), rng)
    fresh = mixture.draw(5000, rng)
    assert stats.ks_2samp(mixture.log_density(points), mixture.log_density(fresh)).pvalue > 1e-3


@pytest.mark.parametrize("tail", [1.2, 2, 5])
def test_pareto_k_agrees_with_arviz(tail):
    log_weights = np.log(np.random.default_rng(0).pareto(tail, 5000))
    assert pareto_k(log_weights) == pytest.approx(array_stats.psislw(-log_weights)[1], abs=0.02)
