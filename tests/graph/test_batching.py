import gc

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor import config
from scipy import stats

from pymc_falsify.graph.batching import BatchFunction, evaluate
from pymc_falsify.threads import thread_map, use_cores


def test_invalid_parameters_affect_no_other_model():
    sigma = pt.dscalar()
    function = BatchFunction([sigma], [pm.logp(pm.Normal.dist(0, sigma), 1.0)])
    (logp,) = function(np.array([1.0, -1.0, 2.0]))
    assert logp[1] == -np.inf
    np.testing.assert_allclose(logp[[0, 2]], stats.norm.logpdf(1, 0, [1, 2]))


@pytest.mark.parametrize("size", [None, (3, 2)])
def test_half_normal_draws_are_scipys_own(size):
    location, rng = pt.dscalar(), pt.random.type.random_generator_type()
    draw = pt.random.basic.halfnormal.make_node(rng, size, location, [0.5, 2.0]).outputs[1]
    locations = np.arange(4.0).reshape(4, *[1] * draw.ndim)
    (found,) = BatchFunction([location], [draw], [rng])(locations.ravel(), np.random.default_rng(0))
    law = stats.halfnorm(locations, [0.5, 2])
    expected = law.rvs((4, *(size or [2])), np.random.default_rng(0))
    np.testing.assert_allclose(found, expected)


def test_a_stable_sort_keeps_the_order_of_ties():
    x, values = pt.tensor(shape=(100,)), np.random.default_rng(0).integers(3, size=(5, 100))
    (order,) = BatchFunction([x], [pt.argsort(x, kind="stable")])(values)
    np.testing.assert_array_equal(order, np.argsort(values, kind="stable"))


def test_blocks_and_threads_do_not_change_results():
    x = pt.tensor(shape=(500,))
    function = BatchFunction([x], [pt.exp(x).sum(), pt.constant([1.0, 2.0])])
    values = np.random.default_rng(0).normal(size=(3000, 500))
    total, constant = function(values)
    with use_cores(1):
        np.testing.assert_array_equal(function(values)[0], total)
    np.testing.assert_allclose(total, np.exp(values).sum(1))
    assert constant.shape == (3000, 2)


def test_log_sigmoid_keeps_its_precision():
    logit = pt.dscalar()
    function = BatchFunction([logit], [pm.logp(pm.Bernoulli.dist(logit_p=logit), 0)])
    np.testing.assert_allclose(function(np.array([60.0]))[0], -60)


def test_indexing_and_linear_algebra_batch():
    index, mean = pt.lscalar(), pt.tensor(shape=(2,))
    cov = np.array([[2.0, 0.5], [0.5, 1.0]])
    logp = pm.logp(pm.MvNormal.dist(mean, cov), np.ones(2))
    means = np.arange(6.0).reshape(3, 2)
    picked, density = BatchFunction([index, mean], [mean[index], logp])([0, 1, 1], means)
    np.testing.assert_array_equal(picked, [0, 3, 5])
    np.testing.assert_allclose(density, stats.multivariate_normal(np.ones(2), cov).logpdf(means))


def test_evaluate_reads_data():
    with pm.Model():
        data = pm.Data("data", [1.0, 2.0])
    np.testing.assert_array_equal(evaluate(data * 2)[0], [2, 4])


def test_an_error_in_any_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        thread_map(lambda value: 1 / value, [3, 2, 1, 0, 5])


@pytest.mark.parametrize(
    "product",
    [
        lambda x, a: a @ x[0],
        lambda x, a: x[:, 0] @ a.T[:2],
        lambda x, a: a @ x.T,
        lambda x, a: x @ a.T,
        lambda x, a: x @ x.T,
        lambda x, a: x[0] @ x[1],
        lambda x, a: x[:, :0] @ a.T[:0],
    ],
)
def test_products_of_matrices_match_numpy(product):
    rng, x = np.random.default_rng(0), pt.tensor(shape=(2, 3))
    fixed, models = rng.normal(size=(4, 3)), rng.normal(size=(5, 2, 3))
    (found,) = BatchFunction([x], [product(x, pt.constant(fixed))])(models)
    np.testing.assert_allclose(found, [product(each, fixed) for each in models])


def test_broadcasts_keep_their_shape_and_type():
    x = pt.lscalar()
    outputs = [pt.full((2, 3), x + 1), pt.broadcast_to(x / 2, (4,)).sum()]
    filled, total = BatchFunction([x], outputs)(np.array([1, 2]))
    np.testing.assert_array_equal(filled, [np.full((2, 3), 2), np.full((2, 3), 3)], strict=True)
    np.testing.assert_array_equal(total, [2.0, 4.0])


@pytest.mark.parametrize("collecting", [True, False])
def test_a_failed_build_leaves_the_collector_and_pytensor_as_they_were(collecting):
    limit = config.traceback__limit
    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(ValueError, match="no values"):
            BatchFunction([pt.dscalar()], [pt.dscalar("other") + 1])
        assert (gc.isenabled(), config.traceback__limit) == (collecting, limit)
    finally:
        gc.enable()
