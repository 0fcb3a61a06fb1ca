import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import linalg

import pymc_falsify as pf
from pymc_falsify.graph.batching import BatchFunction

DRIFT = np.eye(4) - np.eye(4, k=-1)
POINT = np.array([3.0, 2, 5, 1, 1, 2, 1.5, 0.7])
LIKE, AT = np.array([[-1, 0.2, 0.5], [2, 3, 5.0]]), [0, 2, 3]


def matrices(x):
    return np.eye(4) * x[4:] + 0.1, DRIFT.T @ (x[:4, None] * DRIFT)


FEATURES = {
    "frequencies": lambda m, k: pf.natural_frequencies(m, k, 3),
    "shapes": lambda m, k: pf.modes(m, k, 3)[1],
    "fixed mass": lambda m, k: pf.modes(np.ones(4), k, 3)[1].ravel(),
    "massless": lambda m, k: pf.modes(m * np.diag([1, 0, 1, 1]), k, 3)[1],
    "paired frequencies": lambda m, k: pf.modes(m, k, like=LIKE, at=AT)[0],
    "paired shapes": lambda m, k: pf.modes(m, k, like=LIKE, at=AT)[1],
    **{
        part: lambda m, k, part=part: pf.frequency_response(m, 0.1 * k, k, [0.1, 0.3], part=part)
        for part in ("real", "imag", "log_magnitude")
    },
}


def test_modes_equal_scipys():
    mass, stiffness = matrices(POINT)
    squares, vectors = linalg.eigh(stiffness, mass)
    frequencies, shapes = pf.modes(mass, stiffness)
    np.testing.assert_allclose(2 * np.pi * frequencies, np.sqrt(squares))
    np.testing.assert_allclose(np.abs(shapes), np.abs(vectors.T))
    assert (shapes.max(axis=1) == np.abs(shapes).max(axis=1)).all()


def test_paired_modes_follow_their_shapes_through_a_swap():
    stiffness = [np.diag([k, 2, 9]) for k in (1, 3, -1)]
    frequencies, shapes = pf.modes(np.ones(3), stiffness, like=[[-2, 0], [0, 5]], at=[0, 1])
    np.testing.assert_allclose((2 * np.pi * frequencies[:2]) ** 2, [[1, 2], [3, 2]])
    np.testing.assert_allclose(shapes[:2], [[[-2, 0], [0, 5]]] * 2, atol=1e-12)
    assert np.isnan(frequencies[2]).all() and np.isnan(shapes[2]).all()


def test_two_measured_shapes_never_share_a_mode():
    frequencies, _ = pf.modes([1, 1], np.diag([1, 4]), like=[[1, 0.5], [1, 0.1]])
    np.testing.assert_allclose(2 * np.pi * frequencies, [2, 1])


def test_the_response_is_the_sum_over_modes():
    mass, stiffness = matrices(POINT)
    squares, vectors = linalg.eigh(stiffness, mass)
    w = 2 * np.pi * np.array([0, 0.1, 0.4])[:, None]
    exact = np.einsum("im,jm,fm->fij", vectors, vectors, 1 / (squares - w**2 + 0.1j * w * squares))
    response = pf.frequency_response(mass, 0.1 * stiffness, stiffness, [0, 0.1, 0.4])
    np.testing.assert_allclose(response, exact)
    free = pf.frequency_response([1], [0], [[0]], [0, 1], part="real").ravel()
    np.testing.assert_allclose(free, [np.nan, -1 / (2 * np.pi) ** 2])


@pytest.mark.parametrize("name", FEATURES)
def test_a_batched_graph_and_its_gradient_match_numpy(name):
    def numeric(x):
        return FEATURES[name](*matrices(x))

    x = pt.tensor(shape=(8,))
    weights = np.random.default_rng(0).normal(size=numeric(POINT).shape)
    graph = FEATURES[name](*matrices(x))
    points = POINT * np.array([[1], [1.1]]) + [[0], [0.2]]
    values, slopes = BatchFunction([x], [graph, pt.grad((graph * weights).sum(), x)])(points)
    np.testing.assert_allclose(values, [numeric(point) for point in points])
    changes = [numeric(POINT + step) - numeric(POINT - step) for step in 1e-6 * np.eye(8)]
    expected = [(change * weights).sum() / 2e-6 for change in changes]
    np.testing.assert_allclose(slopes[0], expected, rtol=1e-5, atol=1e-7)


def test_a_compiled_gradient_runs():
    k = pt.dscalar()
    frequency = pf.modes([1], [[k]])[0][0]
    np.testing.assert_allclose(pytensor.function([k], pt.grad(frequency, k))(4), 1 / (8 * np.pi))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, k: pf.modes(m, k, like=LIKE), "with at="),
        (lambda m, k: pf.modes(m, k, like=LIKE, at=[0, 1, 4]), "degrees of freedom"),
        (lambda m, k: pf.modes(m, k, 1, like=LIKE, at=AT), "1 to choose from"),
        (lambda m, k: pf.modes(m, k, like=LIKE * np.nan, at=AT), "finite"),
        (lambda m, k: pf.frequency_response(m, k, k * pt.dscalar(), [1]), "part must be"),
        (lambda m, k: pf.frequency_response(m, [1, 2], k, [1]), "of one size"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(*matrices(POINT))
