import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_falsify.graph.batching import BatchFunction, evaluate
from pymc_falsify.threads import thread_map, use_cores


def test_invalid_parameters_affect_no_other_model():
    sigma = pt.dscalar()
    function = BatchFunction([sigma], [pm.logp(pm.Normal.dist(0, sigma), 1.0)])
    (logp,) = function(np.array([1.0, -1.0, 2.0]))
    assert logp[1] == -np.inf
    np.testing.assert_allclose(logp[[0, 2]], stats.norm.logpdf(1, 0, [1, 2]))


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
