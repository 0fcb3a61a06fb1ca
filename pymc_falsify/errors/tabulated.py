"""Tabulated laws of F + v V, for fixed errors F and V and any value v.

v is the measured or predicted value of which V is a fraction. Rescaled, the sum has one shape
parameter, V's signed share of the width. Shapes are computed on a grid of shares, each when it is
first needed, and interpolated in between. So a result never depends on what was asked before.
"""

from threading import Lock

import numpy as np

from pymc_falsify.errors import convolution
from pymc_falsify.errors.convolution import LAST_SCORE, MEDIAN, SCORES
from pymc_falsify.graph.contracts import Array

#: Grid steps between a share of 0 and of ±1.
N_SHARES = 256
_EVEN = np.linspace(-1, 1, 2 * N_SHARES + 1)
#: Densest where one part is tiny: it then still decides the tail of a bounded other part.
SHARES = _EVEN**3 / (np.abs(_EVEN) ** 3 + (1 - np.abs(_EVEN)) ** 3)
STEP = SCORES[1] - SCORES[0]
#: Rows are padded to a power of two, so that bisection needs no bounds check.
ROW = 1024


class Table:
    """`fixed` and `varying` hold quantiles, with the sensors' shape before the last axis."""

    def __init__(self, fixed: Array, varying: Array, shortest: bool) -> None:
        parts = np.stack(np.broadcast_arrays(fixed, varying))
        self._medians = parts[..., MEDIAN]
        self._widths = np.apply_along_axis(convolution.width, -1, parts)
        self._varies = bool(self._widths[1].any())
        units = np.where(self._widths > 0, self._widths, 1)[..., None]
        self._parts = ((parts - self._medians[..., None]) / units).reshape(2, -1, len(SCORES))
        # Sensors whose parts differ only in location and scale share their rows.
        outlines = np.arcsinh(self._parts[..., np.abs(SCORES) < 5]).round(7) + 0.0
        first: dict[bytes, int] = {}
        alike = [first.setdefault(o.tobytes(), i) for i, o in enumerate(outlines.swapaxes(0, 1))]
        self._sensor = np.reshape(alike, parts.shape[1:-1])
        self._shortest = shortest
        self._slots = np.full((len(alike), len(SHARES)), -1)
        # For each shape: the errors at each score's p-value, the quantiles, and their log density.
        self._rows = np.empty((3, 0, ROW))
        self._filled = 0
        self._lock = Lock()

    def score(self, error: Array, value: Array) -> Array:
        """The normal score that has the error's p-value."""
        return _Laws(self, value).score(error, 0)

    def error(self, score: Array, value: Array) -> Array:
        """The inverse of `score`."""
        laws = _Laws(self, value)
        return laws.location + laws.scale * laws.read(0, score)

    def shortfall(self, error: Array, value: Array) -> Array:
        """How far the log density is below its peak."""
        laws = _Laws(self, value)
        return laws.blend(2, ROW - 1) - laws.log_density(error)

    def log_density(self, error: Array, value: Array) -> Array:
        laws = _Laws(self, value)
        return laws.log_density(error) - np.log(laws.scale)

    def _starts(self, step: Array) -> Array:
        """Where the row begins for each sensor at this step of `SHARES`."""
        index = self._sensor * len(SHARES) + step
        with self._lock:
            for absent in np.unique(index[self._slots.take(index) < 0]):
                self._compute(*divmod(absent, len(SHARES)))
            return self._slots.take(index) * ROW

    def _compute(self, sensor: int, step: int) -> None:
        share = SHARES[step]
        fixed, varying = self._parts[:, sensor]
        total = convolution.add((1 - abs(share)) * fixed, convolution.scaled(varying, share))
        quantiles = ends = convolution.strictly_increasing(total)
        if self._shortest:
            ends = convolution.strictly_increasing(convolution.shortest_intervals(total))
        density = convolution.log_density(quantiles)
        if self._filled == self._rows.shape[1]:
            self._rows = np.concatenate([self._rows, np.empty((3, self._filled + 4, ROW))], axis=1)
        row = self._rows[:, self._filled]
        row[:, : len(SCORES)] = ends, quantiles, density
        row[:, len(SCORES) :] = [[1e300], [1e300], [density[np.abs(SCORES) < 6].max()]]
        self._slots[sensor, step] = self._filled
        self._filled += 1


class _Laws:
    """A table's laws at given values."""

    def __init__(self, table: Table, value: Array) -> None:
        value = value if table._varies else np.zeros(())
        self.location = table._medians[0] + value * table._medians[1]
        self.scale = table._widths[0] + np.abs(value) * table._widths[1]
        share = np.nan_to_num(value * table._widths[1] / self.scale)
        position = np.interp(share, SHARES, np.arange(len(SHARES)))
        step = position.astype(np.intp)
        self.weight = position - step
        self.below = table._starts(step)
        between = self.weight > 0
        self.to_above = table._starts(step + between) - self.below if between.any() else None
        self.rows = table._rows.reshape(3, -1)

    def blend(self, kind: int, column: Array | int) -> Array:
        return self._at(self.rows[kind], self.below + column)

    def _at(self, rows: Array, index: Array) -> Array:
        # Every index is in range, and "clip" is the mode that does not pause to check.
        below = rows.take(index, mode="clip")
        if self.to_above is None:
            return below
        return below + self.weight * (rows.take(index + self.to_above, mode="clip") - below)

    def read(self, kind: int, score: Array) -> Array:
        position = (np.clip(score, -LAST_SCORE, LAST_SCORE) + LAST_SCORE) / STEP
        column = np.minimum(np.nan_to_num(position).astype(np.intp), len(SCORES) - 2)
        left = self.blend(kind, column)
        return left + (position - column) * (self.blend(kind, column + 1) - left)

    def score(self, error: Array, kind: int) -> Array:
        """Past either end the last segment goes on, and after a bounded support that is a wall."""
        target = (error - self.location) / self.scale
        index = self.below + np.zeros(target.shape, np.intp)
        for power in reversed(range(ROW.bit_length() - 1)):
            index += (self._at(self.rows[kind, 2**power :], index) <= target) * 2**power
        column = np.minimum(index - self.below, len(SCORES) - 2)
        left = self.blend(kind, column)
        position = column + (target - left) / (self.blend(kind, column + 1) - left)
        return position * STEP - LAST_SCORE

    def log_density(self, error: Array) -> Array:
        score = self.score(error, 1)
        return self.read(2, score) - np.maximum(score**2 - LAST_SCORE**2, 0) / 2
