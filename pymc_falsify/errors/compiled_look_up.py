"""A compiled look-up in a `Table` that has at most one factor.

It gives what `tabulated._Laws` gives, to the last bit, so a process may change over at any time.
Searches start from tabulated guesses. Reading the tables and arithmetic are in separate loops,
because the compiler turns only the latter into SIMD code.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pymc_falsify.errors.convolution import LAST_SCORE, SCORES, STEP
from pymc_falsify.graph.contracts import Array

#: Errors that go through each loop together, few enough to stay in the fastest cache.
CHUNK = 256
#: Columns are guessed in bins of half a Gaussian's step, out to this many widths from the median.
N_BINS, GUESSED_WIDTHS = 2048, 8.0
#: Bins for the distance of a share from 0 or ±1, by a float's exponent and 7 bits of its mantissa.
_DROPPED_BITS = 45
_FIRST_BIN, _LAST_BIN = np.array([2.0**-26, 0.5]).view(np.int64) >> _DROPPED_BITS
_N_SHARE_BINS = _LAST_BIN - _FIRST_BIN + 1
_LAST_COLUMN = len(SCORES) - 2


def column_guesses(row: Array) -> Array:
    """The column of a rising row in which each bin's middle lies, short of the two ends."""
    middles = ((np.arange(N_BINS) + 0.5) * (2 / N_BINS) - 1) * GUESSED_WIDTHS
    return np.clip(np.searchsorted(row, middles) - 1, 1, _LAST_COLUMN - 1)


class Grid(NamedTuple):
    """Rising shares with a stop after them, and each bin's lowest step. No bin may hold two."""

    shares: Array
    lowest: Array

    @classmethod
    def of(cls, shares: Array) -> "Grid":
        edges = (np.arange(_FIRST_BIN, _LAST_BIN + 2) << _DROPPED_BITS).view(float)
        near, far = np.r_[0, edges[1:-1]], edges[1:]
        steps = np.searchsorted(shares, np.concatenate([near, 1 - far, -far, near - 1]), "right")
        return cls(np.r_[shares, np.inf], (steps - 1).astype(np.int32))

    @property
    def n_steps(self) -> int:
        return len(self.shares) - 1

    def steps_below(self, values: Array) -> Array:
        """The last step at or below each share, in a third of a bisection's time."""
        size = np.abs(values)
        steps = self.lowest.take(
            _bin(values, np.asarray(np.minimum(size, 1 - size)).view(np.int64))
        )
        return steps.astype(np.intp) + (values >= self.shares[1:].take(steps))


def _bin(share: Array, bits: Array) -> Array:
    """Given the `bits` of the share's distance from 0 or ±1. The kernel compiles this too."""
    quarter = 2 * (share < 0) + (np.abs(share) > 0.5)
    return quarter * _N_SHARE_BINS + np.maximum((bits >> _DROPPED_BITS) - _FIRST_BIN, 0)


def periodic(values: Any, shape: tuple[int, ...], dtype: type = float) -> tuple[Array, int]:
    """A flat array and its period, in which any chunk of the broadcast `values` is a slice."""
    own = np.shape(values)
    while own[:1] == (1,):
        own = own[1:]
    repeated = np.broadcast_to(np.reshape(values, own), shape[len(shape) - len(own) :])
    flat: Array = np.ascontiguousarray(repeated, dtype).ravel()
    period = len(flat)
    if period < np.prod(shape):
        flat = np.concatenate([flat, flat[np.arange(CHUNK) % period]])
    flat.flags.writeable = False  # Every call then has the same types, and needs no new code.
    return flat, period


@cache
def kernel(varies: bool, density: bool, row_length: int) -> Callable[..., bool]:
    """Fills `out` with scores, or with log densities, or with how far those lie `from_peak`.

    It returns False if a shape has yet to be computed.
    """
    import numba

    index = np.uint64  # A signed index would be checked for wrapping round.
    bin_of = numba.njit(inline="always")(_bin)

    @numba.njit(inline="always")
    def blended(row, below, above, weight, column):  # type: ignore[no-untyped-def]
        low = row[index(below + column)]
        return low + weight * (row[index(above + column)] - low) if varies else low

    @numba.njit(inline="always", error_model="numpy")
    def score_between(column, left, right, target):  # type: ignore[no-untyped-def]
        return (column + (target - left) / (right - left)) * STEP - LAST_SCORE

    @numba.njit(nogil=True, error_model="numpy")
    def look_up(operands, kinds, grid, table, from_peak, out):  # type: ignore[no-untyped-def]
        shares, steps = grid
        slots, n_filled, ends, densities, guesses = table
        floats, integers = np.zeros(8 * CHUNK), np.zeros(4 * CHUNK, np.int64)
        targets, weights, scores = floats, floats[CHUNK:], floats[2 * CHUNK :]
        far_left, lefts = floats[3 * CHUNK :], floats[4 * CHUNK :]
        rights, far_right = floats[5 * CHUNK :], floats[6 * CHUNK :]
        belows, aboves = integers, integers[CHUNK:]
        columns, missed = integers[2 * CHUNK :], integers[3 * CHUNK :]
        distances = floats[7 * CHUNK :]
        bits = distances.view(np.int64)
        for start in range(0, len(out), CHUNK):
            n = min(CHUNK, len(out) - start)
            error = operands[0][0][start % operands[0][1] :]
            location = operands[1][0][start % operands[1][1] :]
            scale = operands[2][0][start % operands[2][1] :]
            kind = kinds[0][start % kinds[1] :]

            # Each error in its law's own units, and the one or two shapes around that law.
            if varies:
                factor = operands[3][0][start % operands[3][1] :]
                median = operands[4][0][start % operands[4][1] :]
                unit = operands[5][0][start % operands[5][1] :]
                for i in range(n):
                    width = factor[i] * unit[i]
                    total = scale[i] + abs(width)
                    targets[i] = (error[i] - (location[i] + factor[i] * median[i])) / total
                    share = width / total
                    weights[i] = share = share if share == share else 0.0
                    distances[i] = min(abs(share), 1 - abs(share))
                for i in range(n):
                    columns[i] = bin_of(weights[i], bits[i])
                for i in range(n):
                    step = steps[index(columns[i])]
                    columns[i] = step = step + (weights[i] >= shares[index(step + 1)])
                    lefts[i], rights[i] = shares[index(step)], shares[index(step + 1)]
                for i in range(n):
                    position = columns[i] + (weights[i] - lefts[i]) / (rights[i] - lefts[i])
                    step = np.int64(position)
                    weights[i] = position - step
                    belows[i] = kind[i] * (len(shares) - 1) + step
                    aboves[i] = belows[i] + (position > step)
                for i in range(n):
                    belows[i], aboves[i] = slots[index(belows[i])], slots[index(aboves[i])]
            else:
                for i in range(n):
                    targets[i] = (error[i] - location[i]) / scale[i]
                for i in range(n):
                    belows[i] = aboves[i] = slots[index(kind[i])]
            n_absent = 0
            for i in range(n):
                below, above = belows[i] - 1, aboves[i] - 1
                n_absent += (min(below, above) < 0) | (max(below, above) >= n_filled)
                place = (targets[i] + GUESSED_WIDTHS) * (N_BINS / 2 / GUESSED_WIDTHS)
                place = min(place, N_BINS - 1.0) if place > 0 else 0.0
                columns[i] = below * N_BINS + np.int64(place)
                belows[i], aboves[i] = below * row_length, above * row_length
            if n_absent:
                return False

            # The guess is nearly always the right column, or the next one on either side.
            for i in range(n):
                below, above, weight = belows[i], aboves[i], weights[i]
                columns[i] = column = guesses[index(columns[i])]
                far_left[i] = blended(ends, below, above, weight, column - 1)
                lefts[i] = blended(ends, below, above, weight, column)
                rights[i] = blended(ends, below, above, weight, column + 1)
                far_right[i] = blended(ends, below, above, weight, column + 2)
            n_missed = 0
            for i in range(n):
                target, a, b, c, d = targets[i], far_left[i], lefts[i], rights[i], far_right[i]
                down, up = target < b, target >= c
                column = columns[i] + up - down
                left, right = a if down else c if up else b, b if down else d if up else c
                scores[i] = score_between(column, left, right, target)
                missed[i] = ((target < a) & (column > 0)) | (
                    (target >= d) & (column < _LAST_COLUMN)
                )
                n_missed += missed[i]
            for i in range(n if n_missed else 0):
                if missed[i]:
                    below, above, weight, target = belows[i], aboves[i], weights[i], targets[i]
                    column, jump = 0, row_length // 2
                    while jump:
                        ahead = blended(ends, below, above, weight, column + jump)
                        column, jump = column + jump * (ahead <= target), jump // 2
                    column = min(column, _LAST_COLUMN)
                    left = blended(ends, below, above, weight, column)
                    right = blended(ends, below, above, weight, column + 1)
                    scores[i] = score_between(column, left, right, target)

            found = out[start:]
            if not density:
                for i in range(n):
                    found[i] = scores[i]
                continue
            for i in range(n):
                inside = min(scores[i], LAST_SCORE) if scores[i] > -LAST_SCORE else -LAST_SCORE
                position = (inside + LAST_SCORE) / STEP
                columns[i] = min(np.int64(position), _LAST_COLUMN)
                distances[i] = position - columns[i]
            for i in range(n):
                below, above, weight, column = belows[i], aboves[i], weights[i], columns[i]
                lefts[i] = blended(densities, below, above, weight, column)
                rights[i] = blended(densities, below, above, weight, column + 1)
                far_right[i] = blended(densities, below, above, weight, row_length - 1)
            for i in range(n):
                beyond = scores[i] * scores[i] - LAST_SCORE**2
                beyond = 0.0 if beyond < 0 else beyond
                value = lefts[i] + distances[i] * (rights[i] - lefts[i]) - beyond / 2
                found[i] = far_right[i] - value if from_peak else value
        return True

    return look_up
