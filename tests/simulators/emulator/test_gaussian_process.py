import numpy as np
from scipy.special import gamma, kv

from pymc_falsify.simulators.emulator.gaussian_process import (
    GaussianProcess,
    Kernel,
    correlation,
    misfit,
)

RNG = np.random.default_rng(0)
INPUTS, OTHERS = RNG.random((25, 3)) - 0.5, RNG.random((30, 3)) - 0.5
OUTPUTS, REMOTENESS = np.sin(3 * INPUTS @ RNG.normal(size=(3, 4))), RNG.random(25)
KERNEL = Kernel(np.array([-0.5, 0.2, 0.0]), np.array([0.0, 1.5, -0.7]), np.array([-8.0, -6.0]))


def test_correlation_is_materns_of_order_seven_halves():
    distances = np.sqrt(7) * np.linalg.norm(INPUTS[:, None] - OTHERS, axis=2)
    expected = 2**-2.5 / gamma(3.5) * distances**3.5 * kv(3.5, distances)
    np.testing.assert_allclose(correlation(INPUTS, OTHERS), expected, rtol=1e-9)


def test_gradient_of_the_misfit_matches_finite_differences():
    def value(vector):
        return misfit(Kernel.from_vector(vector), INPUTS, OUTPUTS, REMOTENESS)[0]

    steps = 1e-5 * np.eye(len(KERNEL.vector))
    expected = [(value(KERNEL.vector + h) - value(KERNEL.vector - h)) / 2e-5 for h in steps]
    found = misfit(KERNEL, INPUTS, OUTPUTS, REMOTENESS)[1]
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


def test_errors_on_runs_left_out_are_those_of_a_fit_without_them():
    process = GaussianProcess(KERNEL, INPUTS, OUTPUTS, REMOTENESS)
    for rows, errors in (
        ([0], process.left_out()[0][:1]),
        ([3, 4], process.group_left_out([3, 4])),
    ):
        others = GaussianProcess(
            KERNEL, *(np.delete(a, rows, 0) for a in (INPUTS, OUTPUTS, REMOTENESS))
        )
        expected = OUTPUTS[rows] - others.mean(others.correlations(INPUTS[rows]))
        np.testing.assert_allclose(errors, expected, atol=1e-8)


def test_factor_gives_the_posterior_covariance():
    known, new = KERNEL.coordinates(INPUTS), KERNEL.coordinates(OTHERS)
    matrix = correlation(known, known) + np.diag(KERNEL.noise(REMOTENESS))
    cross = correlation(new, known)
    expected = correlation(new, new) - cross @ np.linalg.solve(matrix, cross.T)
    process = GaussianProcess(KERNEL, INPUTS, OUTPUTS, REMOTENESS)
    factor = process.factor(OTHERS, 30)
    np.testing.assert_allclose(factor @ factor.T, expected, atol=1e-9)
    np.testing.assert_allclose(process.variance(cross), np.diag(expected), atol=1e-9)
