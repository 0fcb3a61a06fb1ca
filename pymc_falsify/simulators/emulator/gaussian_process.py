"""Gaussian-process regression of many outputs under one kernel.

The kernel is Matérn's of order 7/2, with a length and a warp for each input. One factorisation
serves every output, and the mean is one matrix product. See Rasmussen and Williams, "Gaussian
Processes for Machine Learning" (2006), Algorithm 2.1 and Eqs. 4.16, 5.9 and 5.12.

scikit-learn's regressor has no warps, no fitted noise per run and no held-out errors, and its
gradient takes memory for runs × runs × inputs. The other libraries need PyTorch or TensorFlow.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_falsify.graph.contracts import Array

#: The most runs from which the kernel is learned. Each step costs their cube.
MAX_LEARNED_RUNS = 350
#: Related outputs say about as much of the kernel as this many independent ones.
INDEPENDENT_OUTPUTS = 3.0
#: The prior mean and standard deviation of a log length, in units of an input's range.
LOG_LENGTH_PRIOR = (1.0, 1.5)
LOG_LENGTH_RANGE = (-4.5, 6.0)
#: Of a variance, relative to the kernel's. The lower end keeps the factorisation accurate.
LOG_NOISE_RANGE = (-27.0, 3.0)
MAX_STEPS = 60


@dataclass(frozen=True)
class Kernel:
    """Each input u in ±1/2 is warped to exp(warp × u), scaled to a range of 1, and divided."""

    log_lengths: Array
    warps: Array
    #: The log variances of the noise in every run, and of that per unit of `remoteness`.
    log_noises: Array

    @classmethod
    def initial(cls, warps: Array, log_length: float = LOG_LENGTH_PRIOR[0]) -> Self:
        return cls(np.full(len(warps), log_length), warps, np.array([-14.0, -10.0]))

    @classmethod
    def from_vector(cls, vector: Array) -> Self:
        return cls(*np.split(vector[:-2], 2), vector[-2:])  # type: ignore[call-arg]

    @property
    def vector(self) -> Array:
        return np.concatenate([self.log_lengths, self.warps, self.log_noises])

    def coordinates(self, inputs: Array) -> Array:
        warps = np.where(np.abs(self.warps) < 1e-6, 1e-6, self.warps)
        return np.expm1(warps * inputs) / (2 * np.sinh(warps / 2) * np.exp(self.log_lengths))

    def noise(self, remoteness: Array) -> Array:
        return np.exp(self.log_noises[0]) + np.exp(self.log_noises[1]) * remoteness


def _distances(first: Array, second: Array) -> Array:
    squares = first @ (-14 * second.T)
    squares += 7 * np.square(first).sum(axis=1)[:, None]
    squares += 7 * np.square(second).sum(axis=1)
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


def correlation(first: Array, second: Array) -> Array:
    """Between two sets of coordinates."""
    distances = _distances(first, second)
    values = distances / 15
    for coefficient in (0.4, 1.0):
        values += coefficient
        values *= distances
    values += 1
    values *= np.exp(np.negative(distances, out=distances), out=distances)
    return values


def _inverse_root(matrix: Array) -> Array:
    """The inverse of the Cholesky factor, with as much added to the diagonal as that needs."""
    from scipy.linalg.lapack import dpotrf, dtrtri

    for jitter in (0, *np.logspace(-12, 0, 13)):
        factor, failed = dpotrf(matrix + jitter * np.eye(len(matrix)), lower=True)
        if not failed:
            break
    return dtrtri(factor, lower=True)[0]


class GaussianProcess:
    """The posterior given some runs. Its variances are in units of the kernel's own."""

    def __init__(self, kernel: Kernel, inputs: Array, outputs: Array, remoteness: Array) -> None:
        self.kernel, self._known = kernel, kernel.coordinates(inputs)
        matrix = correlation(self._known, self._known) + np.diag(kernel.noise(remoteness))
        self._root = _inverse_root(matrix)
        self._weights = self._root.T @ (self._root @ outputs)

    def correlations(self, inputs: Array) -> Array:
        """With the runs, as `mean` and `variance` take them."""
        return correlation(self.kernel.coordinates(inputs), self._known)

    def mean(self, correlations: Array) -> Array:
        return correlations @ self._weights

    def variance(self, correlations: Array) -> Array:
        explained = correlations @ self._root.T
        return np.maximum(1 - np.einsum("ij,ij->i", explained, explained), 0)

    def factor(self, inputs: Array, rank: int) -> Array:
        """A row per input, whose inner products are nearly the posterior covariances.

        It is the Cholesky factor, pivoted on the largest variance left and cut at `rank`.
        """
        coordinates, correlations = self.kernel.coordinates(inputs), self.correlations(inputs)
        n_runs, rank = len(self._known), min(rank, len(inputs))
        rows = np.zeros((n_runs + rank, len(inputs)))
        rows[:n_runs] = self._root @ correlations.T
        left = 1 - np.square(rows).sum(axis=0)
        for index in range(n_runs, n_runs + rank):
            if left[pivot := left.argmax()] < np.exp(LOG_NOISE_RANGE[0]):
                break
            column = correlation(coordinates[[pivot]], coordinates)[0]
            rows[index] = (column - rows[:index, pivot] @ rows[:index]) / np.sqrt(left[pivot])
            left -= np.square(rows[index])
        return rows[n_runs:].T

    def left_out(self) -> tuple[Array, Array]:
        """Each run's errors when it is predicted from the others, and their stated variance."""
        precisions = np.square(self._root).sum(axis=0)
        return self._weights / precisions[:, None], 1 / precisions

    def group_left_out(self, rows: Array) -> Array:
        """The errors of these runs when they are predicted from all the others."""
        columns = self._root[:, rows]
        return np.linalg.lstsq(columns.T @ columns, self._weights[rows])[0]


def learn(
    inputs: Array, outputs: Array, remoteness: Array, warp_prior: Array, start: Kernel | None = None
) -> Kernel:
    """The most probable kernel. `warp_prior` has a row of means and one of standard deviations."""
    from scipy.optimize import minimize

    count = inputs.shape[1]
    starts = [Kernel.initial(warp_prior[0]), start or Kernel.initial(warp_prior[0], -1.0)]
    if not outputs.any() or not count:
        return starts[0]
    if len(inputs) > MAX_LEARNED_RUNS:
        rows = np.random.default_rng(0).choice(len(inputs), MAX_LEARNED_RUNS, replace=False)
        inputs, outputs, remoteness = inputs[rows], outputs[rows], remoteness[rows]
    weight = min(INDEPENDENT_OUTPUTS, outputs.shape[1])
    if outputs.shape[1] > len(outputs):
        outputs = np.linalg.qr(outputs.T, mode="r").T  # Only their inner products matter.
    means = np.concatenate([np.full(count, LOG_LENGTH_PRIOR[0]), warp_prior[0], [0, 0]])
    widths = np.concatenate([np.full(count, LOG_LENGTH_PRIOR[1]), warp_prior[1], [30, 30]])

    def cost(vector: Array) -> tuple[float, Array]:
        value, gradient = misfit(Kernel.from_vector(vector), inputs, outputs, remoteness)
        scores = (vector - means) / widths
        return weight * value + scores @ scores / 2, weight * gradient + scores / widths

    warp_ranges = zip(*(warp_prior[0] + side * warp_prior[1] for side in (-4, 4)), strict=True)
    bounds = [LOG_LENGTH_RANGE] * count + list(warp_ranges) + [LOG_NOISE_RANGE] * 2
    options = {"maxfun": MAX_STEPS, "ftol": 1e-5}
    found = [
        minimize(cost, kernel.vector, jac=True, bounds=bounds, options=options) for kernel in starts
    ]
    return Kernel.from_vector(min(found, key=lambda result: result.fun).x)


def misfit(kernel: Kernel, inputs: Array, outputs: Array, remoteness: Array) -> tuple[float, Array]:
    """Minus the log marginal likelihood per output at the best overall scale, and its gradient."""
    coordinates, n = kernel.coordinates(inputs), len(inputs)
    root = _inverse_root(correlation(coordinates, coordinates) + np.diag(kernel.noise(remoteness)))
    whitened = root @ outputs
    weights, total = root.T @ whitened, np.square(whitened).sum() + 1e-300
    value = n / 2 * np.log(total) - np.log(np.diag(root)).sum()

    by_entry = (root.T @ root - n / total * weights @ weights.T) / 2
    distances = _distances(coordinates, coordinates)
    pulls = by_entry * (-14 / 15) * (3 + distances * (3 + distances)) * np.exp(-distances)
    by_coordinate = pulls.sum(axis=1)[:, None] * coordinates - pulls @ coordinates
    step = 1e-4
    ahead, behind = (
        Kernel(kernel.log_lengths, kernel.warps + side, kernel.log_noises).coordinates(inputs)
        for side in (step, -step)
    )
    diagonal = np.diag(by_entry)
    gradients = [
        -(by_coordinate * coordinates).sum(axis=0),
        (by_coordinate * (ahead - behind)).sum(axis=0) / (2 * step),
        np.exp(kernel.log_noises) * [diagonal.sum(), diagonal @ remoteness],
    ]
    return float(value), np.concatenate(gradients)
