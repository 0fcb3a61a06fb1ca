"""Tabulated laws of F + Σ v V, for fixed errors F and V and any factors v.

A factor is, for example, the measured or predicted value of which V is a fraction. Rescaled, the
sum has one shape parameter for each V: its signed share of the width so far. Shapes are computed
on a grid of shares, each when it is first needed, and interpolated in between. So a result never
depends on what was asked before, and new measurements find most of their shapes ready.
"""

from collections import Counter
from collections.abc import Sequence
from threading import Lock

import numpy as np

from pymc_falsify.errors import compiled_look_up, convolution
from pymc_falsify.errors.compiled_look_up import Grid
from pymc_falsify.errors.convolution import LAST_SCORE, MEDIAN, SCORES, STEP
from pymc_falsify.graph.contracts import Array

#: Rows are padded to a power of two, so that bisection needs no bounds check.
ROW = 1024
#: NumPy looks up this many errors in the two seconds that compiling a faster look-up takes. With a
#: factor, each costs as much as `VARYING_COST` without one.
COMPILE_AFTER, VARYING_COST = 6 * 10**7, 4
#: That work so far in this process, for each kind of look-up.
_work: Counter[tuple[bool, bool]] = Counter()


def _grid(steps: int, crowding: int) -> Grid:
    """Densest where one part is tiny: it then still decides the tail of a bounded other part."""
    even = np.linspace(-1, 1, 2 * steps + 1)
    size = np.abs(even) ** crowding
    return Grid.of(np.sign(even) * size / (size + (1 - np.abs(even)) ** crowding))


#: The grid for one factor, and the coarser one along each of several.
FINE_GRID, COARSE_GRID = _grid(256, 3), _grid(80, 2)


class Table:
    """`parts` holds the quantiles of F and of each V, with the sensors' shape before the last."""

    def __init__(self, parts: Sequence[Array], shortest: bool) -> None:
        stacked = np.stack(np.broadcast_arrays(*parts))
        self._medians = stacked[..., MEDIAN]
        self._widths = np.apply_along_axis(convolution.width, -1, stacked)
        units = np.where(self._widths > 0, self._widths, 1)[..., None]
        standard = (stacked - self._medians[..., None]) / units
        standard = standard.reshape(len(parts), -1, len(SCORES)).swapaxes(0, 1)
        # Sensors whose parts differ only in location and scale share their rows.
        outlines = np.arcsinh(standard[..., np.abs(SCORES) < 5]).round(7) + 0.0
        kinds: dict[bytes, int] = {}
        alike = [kinds.setdefault(outline.tobytes(), len(kinds)) for outline in outlines]
        self._kind = np.reshape(alike, stacked.shape[1:-1])
        self._parts = standard[np.unique(alike, return_index=True)[1]]
        self._shortest = shortest
        # On the coarse grid, widths add as squares, which leaves little to interpolate.
        self._grid, self._norm = (FINE_GRID, 1) if len(parts) <= 2 else (COARSE_GRID, 2)
        #: Each shape's row, counted from 1.
        self._slots = np.zeros((len(kinds), *[self._grid.n_steps] * (len(parts) - 1)), np.int32)
        # For each shape: the errors at each score's p-value, the quantiles, and their log density.
        self._rows = np.empty((3, 0, ROW))
        self._guesses = np.empty((2, 0, compiled_look_up.N_BINS), np.int16)
        self._filled = 0
        self._sums: dict[tuple[int, ...], tuple[Array, float]] = {}
        self._lock = Lock()

    def score(self, error: Array, shift: Array, factors: Sequence[Array]) -> Array:
        """The normal score that has the error's p-value."""
        found = self._compiled(error, shift, factors, density=False)
        return _Laws(self, shift, factors).score(error, 0) if found is None else found

    def error(self, score: Array, shift: Array, factors: Sequence[Array]) -> Array:
        """The inverse of `score`."""
        laws = _Laws(self, shift, factors)
        return laws.location + laws.scale * laws.read(0, score)

    def shortfall(self, error: Array, shift: Array, factors: Sequence[Array]) -> Array:
        """How far the log density is below its peak."""
        found = self._compiled(error, shift, factors, density=True, from_peak=True)
        if found is not None:
            return found
        laws = _Laws(self, shift, factors)
        return laws.blend(2, ROW - 1) - laws.log_density(error)

    def log_density(self, error: Array, shift: Array, factors: Sequence[Array]) -> Array:
        if (found := self._compiled(error, shift, factors, density=True)) is not None:
            widths = (np.abs(f * unit) for f, unit in zip(factors, self._widths[1:], strict=True))
            return found - np.log(sum(widths, self._widths[0]))
        laws = _Laws(self, shift, factors)
        return laws.log_density(error) - np.log(laws.scale)

    def _compiled(
        self,
        error: Array,
        shift: Array,
        factors: Sequence[Array],
        density: bool,
        from_peak: bool = False,
    ) -> Array | None:
        """What `_Laws` would give, or None if that must give it."""
        if len(factors) > 1 or np.size(error) < compiled_look_up.CHUNK:
            return None
        kind = bool(factors), density
        _work[kind] += np.size(error) * VARYING_COST ** len(factors)
        if _work[kind] < COMPILE_AFTER:
            return None
        operands = [error, self._medians[0] + shift, self._widths[0]]
        operands += [*factors, *self._medians[1:], *self._widths[1:]]
        out = np.empty(np.broadcast_shapes(*map(np.shape, operands)))
        with self._lock:
            rows, guesses = self._rows.reshape(3, -1), self._guesses.reshape(2, -1)
            searched = int(density)
            table = self._slots.ravel(), self._filled, rows[searched], rows[2], guesses[searched]
        complete = compiled_look_up.kernel(*kind, ROW)(
            tuple(compiled_look_up.periodic(operand, out.shape) for operand in operands),
            compiled_look_up.periodic(self._kind, out.shape, np.int64),
            self._grid,
            table,
            from_peak,
            out.reshape(-1),
        )
        return out if complete else None

    def _starts(self, index: Array) -> Array:
        """Where the row begins for each flat index into the slots."""
        with self._lock:
            while not (slots := self._slots.take(index)).all():
                for absent in np.unique(index[slots == 0]):
                    self._compute(np.unravel_index(absent, self._slots.shape))
            return (slots - 1).astype(np.intp) * ROW

    def _sum(self, kind: int, *steps: int) -> tuple[Array, float]:
        """The quantiles of the first parts at these shares, and the norm of their widths."""
        if not steps:
            return self._parts[kind, 0], 1.0
        if (before := (kind, *steps[:-1])) not in self._sums:
            self._sums[before] = self._sum(*before)
        (earlier, norm), share = self._sums[before], self._grid.shares[steps[-1]]
        part = convolution.scaled(self._parts[kind, len(steps)], share)
        total = convolution.add((1 - abs(share)) * earlier, part)
        return total, float(np.linalg.norm([(1 - abs(share)) * norm, share], self._norm))

    def _compute(self, slot: tuple[np.intp, ...]) -> None:
        total = np.divide(*self._sum(*map(int, slot)))
        quantiles = ends = convolution.strictly_increasing(total)
        if self._shortest:
            ends = convolution.strictly_increasing(convolution.shortest_intervals(total))
        density = convolution.log_density(quantiles)
        if self._filled == self._rows.shape[1]:
            room = (0, 0), (0, self._filled + 4), (0, 0)
            self._rows, self._guesses = np.pad(self._rows, room), np.pad(self._guesses, room)
        self._guesses[:, self._filled] = list(
            map(compiled_look_up.column_guesses, (ends, quantiles))
        )
        row = self._rows[:, self._filled]
        row[:, : len(SCORES)] = ends, quantiles, density
        row[:, len(SCORES) :] = [[1e300], [1e300], [density[np.abs(SCORES) < 6].max()]]
        self._filled += 1
        self._slots[slot] = self._filled


class _Laws:
    """A table's laws at given factors."""

    def __init__(self, table: Table, shift: Array, factors: Sequence[Array]) -> None:
        self.location, total = table._medians[0] + shift, table._widths[0]
        self.scale, grid = total, table._grid
        # The grid's shapes around each law, and the weights between them along each axis.
        corners, self.weights = [table._kind], []
        for factor, median, unit in zip(
            factors, table._medians[1:], table._widths[1:], strict=True
        ):
            self.location, width = self.location + factor * median, factor * unit
            total = total + np.abs(width)
            self.scale = total if table._norm == 1 else np.hypot(self.scale, width)
            share = np.nan_to_num(width / total)
            step = grid.steps_below(share)
            left, right = grid.shares.take(step), grid.shares[1:].take(step)
            position = step + (share - left) / (right - left)
            step = position.astype(np.intp)
            corners = [corner * grid.n_steps + step for corner in corners]
            if (between := position > step).any():
                corners += [corner + between for corner in corners]
                self.weights.append(position - step)
        self.below, *others = (table._starts(np.asarray(corner)) for corner in corners)
        self.offsets = [start - self.below for start in others]
        self.rows = table._rows.reshape(3, -1)

    def blend(self, kind: int, column: Array | int) -> Array:
        return self._at(self.rows[kind], self.below + column)

    def _at(self, rows: Array, index: Array) -> Array:
        # Every index is in range, and "clip" is the mode that does not pause to check.
        values = [rows.take(i, mode="clip") for i in (index, *(index + o for o in self.offsets))]
        for weight in self.weights:
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [below + weight * (above - below) for below, above in pairs]
        return values[0]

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
