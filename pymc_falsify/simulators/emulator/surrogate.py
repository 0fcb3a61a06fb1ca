"""A simulator's outputs, and the error in them, as functions fitted to finished runs.

The error at a point is its *spread* times a random vector, whose covariance between the outputs is
that of the errors on runs left out. So its size comes from real errors, and the Gaussian process
only says how it varies from place to place.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.simulators.emulator.gaussian_process import GaussianProcess, Kernel, learn
from pymc_falsify.simulators.emulator.regions import Region
from pymc_falsify.simulators.emulator.scaling import InputScaling, OutputScaling, far_apart

#: The error is carried through a model along so many directions, and fewer for many outputs.
MAX_DIRECTIONS, MIN_DIRECTIONS, MAX_DIRECTION_ELEMENTS = 16, 5, 8000
#: So far outside the runs' range, in units of it, the error is as large as the outputs' own spread.
UNKNOWN_BEYOND = 0.25
#: An input is on a grid if it has at most so many levels, each with at least so many runs.
MAX_LEVELS, RUNS_PER_LEVEL = 12, 3
#: The remoteness of a run that is twice as far from the centre as a typical one.
WILD = 16.0
#: In the error's size, the weight of the half of the runs that is farther from the focus.
FAR_WEIGHT = 0.25
#: An error of this share of the outputs' typical range may hide a mode, within so many of itself.
LARGE_ERROR, REACHABLE = 0.1, 2.0
#: The rank to which the errors' covariance between points is resolved. The rest is independent.
JOINT_RANK = 120


@dataclass(frozen=True)
class Runs:
    """A row for each. The outputs are flat, and NaN in a run that diverged or `crashed`."""

    inputs: Array
    outputs: Array
    crashed: Array

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: Array) -> Self:
        return type(self)(self.inputs[rows], self.outputs[rows], self.crashed[rows])

    def __add__(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*map(np.concatenate, pairs))

    @property
    def solved(self) -> Array:
        return np.isfinite(self.outputs).all(axis=1)


class Surrogate:
    """Methods take a row of inputs for each point.

    Parameters
    ----------
    reference : array, optional
        Inputs that span the range to be served, by default the runs' own.
    focus : array, optional
        The outputs near which accuracy matters. Runs far from it may be fitted less closely.
    kernel : Kernel, optional
        Where to start learning the kernel, or with `is_learned` the kernel itself.
    """

    def __init__(
        self,
        runs: Runs,
        reference: Array | None = None,
        focus: Array | None = None,
        kernel: Kernel | None = None,
        is_learned: bool = False,
    ) -> None:
        self.runs, self.focus = runs, focus
        self.reference = runs.inputs if reference is None else reference
        self.scaling = InputScaling(self.reference)
        solved, unit = runs.solved, self.scaling(runs.inputs)
        self._diverging = Region(unit[~runs.crashed], ~solved[~runs.crashed])
        self._crashing = Region(unit, runs.crashed)

        inputs, outputs = unit[solved], runs.outputs[solved]
        typical = far_apart(inputs, 3 * inputs.shape[1] + 10)
        centre = np.median(outputs, axis=0) if focus is None else focus
        self._outputs = OutputScaling(outputs, typical, centre)
        scores = self._outputs(outputs)
        self._basis = _basis(scores)
        components, remoteness = scores @ self._basis.T, _remoteness(scores)
        if kernel is None or not is_learned:
            kernel = learn(inputs, components, remoteness, self.scaling.warp_prior, kernel)
        self.kernel = kernel
        self._process = GaussianProcess(kernel, inputs, components, remoteness)
        self._calibrate(runs.inputs[solved], scores, remoteness)
        #: A factor on the spread, for when fresh runs have shown it to be too small.
        self.inflation = 1.0

    def mean(self, rows: Array) -> Array:
        return self._outputs.outputs(self._scores(self._correlations(rows)))

    def deviations(self, rows: Array) -> Array:
        """`(row, direction, output)`: the error is their sum with standard normal weights."""
        scores, spread = self._predict(rows)
        return (spread[:, None] * self._outputs.slopes(scores))[:, None] * self._directions

    def standard_deviation(self, rows: Array) -> Array:
        scores, spread = self._predict(rows)
        return spread[:, None] * self._outputs.slopes(scores) * self._sizes

    def spread(self, rows: Array) -> Array:
        """The size of the error, on one scale for all outputs."""
        return self._predict(rows)[1]

    def could_give(self, rows: Array, outputs: Array) -> Array:
        """Whether so little is known at each row that the simulator might give `outputs` there.

        A random error would hardly hit them all at once, but a simulator's outputs go together.
        """
        scores, spread = self._predict(rows)
        error = spread * np.sqrt(np.square(self._sizes).mean())
        distance = np.sqrt(np.square(scores - self._outputs(outputs)).mean(axis=1))
        return (error > LARGE_ERROR) & (distance < REACHABLE * error)

    def chance_of_diverging(self, rows: Array) -> Array:
        return self._diverging.chance(self.scaling(rows))

    def chance_of_crashing(self, rows: Array) -> Array:
        return self._crashing.chance(self.scaling(rows))

    def joint(self, rows: Array) -> "JointError":
        scores, spread = self._predict(rows)
        smooth = self._process.factor(self.scaling(rows), JOINT_RANK) * self._process_size
        factor = self.inflation * np.column_stack([smooth, *self._unknowns(rows)])
        rough = np.sqrt(np.maximum(spread**2 - np.square(factor).sum(axis=1), 0))
        slopes = self._outputs.slopes(scores)
        return JointError(self._outputs.outputs(scores), slopes, self._directions, factor, rough)

    def _correlations(self, rows: Array) -> Array:
        return self._process.correlations(self.scaling(rows))

    def _scores(self, correlations: Array) -> Array:
        return self._process.mean(correlations) @ self._basis

    def _predict(self, rows: Array) -> tuple[Array, Array]:
        correlations = self._correlations(rows)
        scores = self._scores(correlations)
        variance = self._process.variance(correlations) + self.kernel.noise(_remoteness(scores))
        variance = variance * self._process_size**2 + sum(map(np.square, self._unknowns(rows)))
        return scores, self.inflation * np.sqrt(variance)

    def _unknowns(self, rows: Array) -> list[Array]:
        """The spreads that leaving out one run cannot show: outside the runs and between levels."""
        spreads = [self._outside_size * np.square(self.scaling.excess(rows) / UNKNOWN_BEYOND)]
        for column, levels, size in self._grids:
            place = np.interp(rows[:, column], levels, np.arange(len(levels))) % 1
            spreads.append(size * 4 * place * (1 - place))
        return spreads

    def _calibrate(self, rows: Array, scores: Array, remoteness: Array) -> None:
        """Set the error's covariance between outputs, and the size of each of its sources."""
        errors, variances = self._process.left_out()
        # A new run's noise is judged by its prediction, so the same must hold here. Only a wild
        # run is excused by its own outputs.
        judged = np.where(remoteness > WILD, remoteness, _remoteness(scores - errors @ self._basis))
        noise = self.kernel.noise
        variances = np.maximum(variances - noise(remoteness), 0) + noise(judged)
        near = self.focus is None or remoteness <= np.median(remoteness)
        weights, grids = np.where(near, 1, FAR_WEIGHT) * np.ones(len(rows)), grid_levels(rows)
        if (between := off_grid(rows, grids)).any():
            weights, grids = weights * between, {}
        elif self.focus is not None:
            grids = {}  # Runs that were drawn from a prior have levels only if the prior has.
        # The kernel was fitted to these same runs, and a few errors say little of their own size.
        count = int(self.scaling.varies.sum())
        optimism = 1 + (2 * count + 4) / max(len(rows) - count - 1, 1)
        sources = [errors * np.sqrt(optimism * weights / weights.sum() / variances)[:, None]]
        for column, levels in grids.items():
            groups = [rows[:, column] == level for level in held_out_levels(levels)]
            missed = np.vstack([self._process.group_left_out(group) for group in groups])
            # That gap is double, but a step between two levels is missed by as much.
            sources.append(missed / np.sqrt(len(missed)))
        sources = [source @ self._basis for source in sources]
        pooled = np.vstack([source / (np.linalg.norm(source) or 1) for source in sources])
        self._directions = _directions(pooled, count_directions(scores.shape[1]))
        self._sizes = np.linalg.norm(self._directions, axis=0)
        sizes = [(np.linalg.norm(s, axis=0) / (self._sizes + 1e-300)).max() for s in sources]
        self._process_size = sizes[0]
        self._grids = list(zip(grids, grids.values(), sizes[1:], strict=True))
        self._outside_size = np.linalg.norm(scores.std(axis=0)) / (np.linalg.norm(self._sizes) or 1)


@dataclass(frozen=True)
class JointError:
    """A surrogate's error at many points together."""

    mean: Array
    slopes: Array
    directions: Array
    #: The covariance between points is `factor @ factor.T`, plus the squares of `rough`.
    factor: Array
    rough: Array

    def draw(self, rng: np.random.Generator) -> Array:
        """The outputs' errors at every point, for one simulator that the runs allow."""
        count = len(self.directions)
        weights = self.factor @ rng.standard_normal((self.factor.shape[1], count))
        weights += self.rough[:, None] * rng.standard_normal(weights.shape)
        return weights @ self.directions * self.slopes


def count_directions(n_outputs: int) -> int:
    affordable = max(MIN_DIRECTIONS, MAX_DIRECTION_ELEMENTS // n_outputs)
    return min(n_outputs, MAX_DIRECTIONS, affordable)


def grid_levels(rows: Array) -> dict[int, Array]:
    """For each input that takes only a few values in most runs, those values."""
    found = {}
    for column, inputs in enumerate(rows.T):
        values, counts = np.unique(inputs, return_counts=True)
        repeated = counts >= RUNS_PER_LEVEL
        if 1 < repeated.sum() <= MAX_LEVELS and counts[repeated].sum() > len(rows) / 2:
            found[column] = values if len(values) <= repeated.sum() + 1 else values[repeated]
    return found


def off_grid(rows: Array, grids: dict[int, Array]) -> Array:
    """The runs between the levels, if they are enough to show the error there, or else none."""
    between = np.zeros(len(rows), dtype=bool)
    for column, levels in grids.items():
        between |= ~np.isin(rows[:, column], levels)
    return between & (between.sum() >= 2 * rows.shape[1] + 10)


def held_out_levels(levels: Array) -> Array:
    """Those between two others, if there are any."""
    return levels[1:-1] if len(levels) > 2 else levels


def _remoteness(scores: Array) -> Array:
    """The noise that is allowed in a run grows with the square of its distance from the centre."""
    return np.square(np.einsum("ij,ij->i", scores, scores) / scores.shape[1])


def _basis(scores: Array) -> Array:
    """The principal components, down to rounding error."""
    _, sizes, components = np.linalg.svd(scores, full_matrices=False)
    return components[: max(1, np.count_nonzero(sizes > 1e-8 * sizes[0]))]


def _directions(errors: Array, count: int) -> Array:
    """`count` rows, whose inner products are nearly those of `errors`, with the same norms."""
    sizes = np.linalg.norm(errors, axis=0)
    scaled = errors / np.where(sizes > 0, sizes, 1)
    # New errors need not lie in the span of a few old ones, so each output gets some of its own.
    own = 1 / len(errors)
    if count == len(sizes):
        directions = np.linalg.cholesky(scaled.T @ scaled + own * np.eye(count)).T
    else:
        directions = np.zeros((count, len(sizes)))
        directions[: len(errors)] = _leading(scaled, count)
        left = np.maximum(1 + own - np.square(directions).sum(axis=0), 0)
        filler = np.random.default_rng(0).standard_normal(directions.shape)
        directions += filler * np.sqrt(left) / np.linalg.norm(filler, axis=0)
    return directions * sizes / np.linalg.norm(directions, axis=0)


def _leading(rows: Array, count: int) -> Array:
    """The first principal components, each times its singular value."""
    is_wide = len(rows) < rows.shape[1]
    values, vectors = np.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
    values, vectors = np.maximum(values[::-1][:count], 0), vectors[:, ::-1][:, :count]
    return vectors.T @ rows if is_wide else (vectors * np.sqrt(values)).T
