"""What the Benjamini-Hochberg rules need: scores and levels by the rank of a p-value."""

from collections.abc import Callable
from functools import cache, partial
from math import isqrt

import numpy as np
import pytensor.tensor as pt
from numpy.lib.stride_tricks import sliding_window_view

from pymc_falsify.errors.distributions import Distribution
from pymc_falsify.errors.laws import ErrorLaw, Graph
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.memo import Memo, digest
from pymc_falsify.graph.ops import Computed
from pymc_falsify.rules.residuals import Residuals

#: Sharing levels among laws of different shapes takes a table of this many squared.
MAX_MIXED_MEASUREMENTS = 1000
_DROPPED_BITS = 45  # which leaves the exponent and seven bits of the mantissa
#: Outside this range of sizes nothing is ruled out, which costs only time.
_BOUNDED_SIZES = (2.0**-100, 2.0**100)
_ROUNDING = 1e-12


def rank_fractions(count: Graph) -> Graph:
    """i/N for i = 1 … N."""
    return pt.arange(1, count + 1) / count


def by_rank(residuals: Residuals, values: Graph) -> Graph:
    """One of `values` for each residual: the first for the smallest p-value, and so on."""

    def deal(scores: Array, values: Array) -> tuple[Array]:
        rows = scores.reshape(-1, count := scores.shape[-1])
        places = _rising_order(rows)
        places += count * np.arange(len(rows))[:, None]
        dealt = np.empty(rows.size)
        dealt[places.reshape(scores.shape)] = values[..., ::-1]
        return (dealt.reshape(scores.shape),)

    return Computed(deal, [residuals.extremeness.type.shape])(residuals.extremeness, values)


def _rising_order(sizes: Array) -> Array:
    """As `argsort`, at a fraction of its cost: each size is sorted with its index as its last bits.

    Sizes that agree in all their other bits keep their order. That is to about twelve digits among
    a thousand sizes, and nine among a million.
    """
    count = sizes.shape[-1]
    last_bits = 2 ** count.bit_length() - 1
    keys = np.fmax(sizes, 0, dtype=float).view(np.int64)
    keys &= ~last_bits
    keys |= np.arange(count)
    keys.sort()
    keys &= last_bits
    return keys


def largest_by_rank(residuals: Residuals) -> Graph:
    """The largest log(i/N) − log p_(i)."""
    law = residuals.law
    offsets = pt.log(rank_fractions(residuals.count))[::-1]

    def largest(extremeness: Graph, offsets: Graph) -> Graph:
        return (law.surprise(pt.sort(extremeness, axis=-1)) + offsets).max(axis=-1)

    if law.has_normal_scores:
        return Computed(_largest_of_normal_scores, [()], largest)(residuals.extremeness, offsets)
    if not isinstance(law, Distribution) or not law.is_scalar:
        return Computed(_largest_of_surprises, [()], largest)(residuals.extremeness, offsets)

    def graph(errors: Graph, offsets: Graph, *inputs: Graph) -> Graph:
        return largest(law.bind(inputs).extremeness(errors), offsets)

    shortcut = partial(_largest_of_errors, law, Memo(4))
    return Computed(shortcut, [()], graph)(residuals.whitened, offsets, *law.inputs)


def _largest_of_surprises(surprises: Array, offsets: Array) -> tuple[Array]:
    return ((np.sort(surprises) + offsets).max(axis=-1),)


def _largest_of_normal_scores(squares: Array, offsets: Array) -> tuple[Array]:
    return (_largest_sparingly(squares.copy(), offsets, _normal_surprise, _normal_bounds()),)


def _largest_of_errors(
    law: Distribution, memo: Memo, errors: Array, offsets: Array, *values: Array
) -> tuple[Array]:
    """Under a symmetric law, distances from the centre rank the errors without their tails."""
    surprise, key = law.surprises(values), digest(*values)
    centre = memo.get(("centre", key), lambda: law.centre_of_symmetry(values))
    if centre is None:
        return _largest_of_surprises(surprise(errors), offsets)

    def at(distances: Array) -> Array:
        return surprise(centre - distances)

    distances = errors - centre
    np.abs(distances, out=distances)
    return (_largest_sparingly(distances, offsets, at, memo.get(key, lambda: _Bounds(at))),)


class _Bounds:
    """Bounds on a rising function, from its values at the floats whose dropped bits are 0."""

    def __init__(self, rising: Callable[[Array], Array]) -> None:
        first, last = self._bins(np.array(_BOUNDED_SIZES))
        with np.errstate(all="ignore"):
            values = rising((np.arange(first + 1, last + 1) << _DROPPED_BITS).view(float))
        # Rounding makes the values rise unevenly, and no bound may rule out the true largest.
        room = _ROUNDING * (1 + np.abs(values))
        self._first = first
        self._below = np.r_[-np.inf, np.fmin.accumulate((values - room)[::-1])[::-1]]
        self._above = np.r_[np.fmax.accumulate(values + room), np.inf]

    @staticmethod
    def _bins(sizes: Array) -> Array:
        return sizes.view(np.int64) >> _DROPPED_BITS

    def below(self, sizes: Array) -> Array:
        return self._below.take(self._bins(sizes) - self._first, mode="clip")

    def above(self, sizes: Array) -> Array:
        return self._above.take(self._bins(sizes) - self._first, mode="clip")


def _largest_sparingly(
    scratch: Array, offsets: Array, rising: Callable[[Array], Array], bounds: _Bounds
) -> Array:
    """The largest `rising` of a sorted size plus its falling offset, evaluated where it can be.

    The sizes in `scratch` are sorted in place. In a run of neighbours, none exceeds the last one's
    value with the first one's offset. So most runs are ruled out whole, and most of what is left is
    ruled out by the tabulated bounds.
    """
    count, sizes = scratch.shape[-1], np.ascontiguousarray(scratch.reshape(-1, scratch.shape[-1]))
    # Sizes have the order of their bits, which sort faster. Any NaN still comes last.
    sizes.view(np.uint64).sort()
    # Runs of this length balance the work of bounding them against that of looking into them.
    offsets, length = offsets.ravel()[:count], max(isqrt(count) // 2, 1)
    firsts = np.minimum(np.arange(0, count, length), count - length)
    lasts = firsts + (length - 1)
    # The largest is often among the last few. A column per model makes the reductions fast.
    probes = np.r_[lasts, count - length : count - 1]
    probed = np.ascontiguousarray(sizes.take(probes, axis=1).T)
    least = (bounds.below(probed) + offsets[probes, None]).max(axis=0)
    possible = bounds.above(probed[: len(lasts)]) + offsets[firsts, None] >= least
    runs, rows = np.divmod(np.flatnonzero(possible), len(sizes))
    rivals = sliding_window_view(sizes, length, axis=1)[rows, firsts[runs]]
    own = sliding_window_view(offsets, length)[firsts[runs]]
    left = np.flatnonzero(bounds.above(rivals) + own >= least[rows, None])
    rows, rivals, own = rows[left // length], rivals.take(left), own.take(left)
    np.maximum.at(least, rows, bounds.below(rivals) + own)
    left = bounds.above(rivals) + own >= least[rows]
    largest = np.full(len(sizes), -np.inf)
    np.maximum.at(largest, rows[left], rising(rivals[left]) + own[left])
    return np.where(np.isnan(sizes[:, -1]), np.nan, largest).reshape(scratch.shape[:-1])


def _normal_surprise(squares: Array) -> Array:
    from scipy.special import erfcx

    return squares / 2 - np.log(erfcx(np.sqrt(squares / 2)))


@cache
def _normal_bounds() -> _Bounds:
    return _Bounds(_normal_surprise)


def shared_shortfall(residuals: Residuals, levels: Graph) -> Graph:
    """The total shortfall of the errors at their bounds, when they share out `levels`."""
    law = residuals.reference_law
    if law.one_family:
        return law.edge_shortfall(levels).sum()
    share = partial(_most_lenient_share, law, Memo(2))
    return Computed(share, [()])(levels, residuals.present, *law.inputs)


def _most_lenient_share(law: ErrorLaw, memo: Memo, *inputs: Array) -> tuple[float]:
    """Which error gets which level matters only between laws of different shapes.

    The largest total does not depend on the order of the measurements, and keeps every model
    that `ErrorBH` keeps.
    """
    levels, present, *values = inputs

    def shortfalls(rows: Array) -> Array:
        bound = law.bind([pt.constant(value) for value in values])
        [table] = evaluate(bound.edge_shortfall(pt.constant(rows)))
        return np.broadcast_to(table, (len(rows), *present.shape))[:, present]

    def total() -> float:
        from scipy.optimize import linear_sum_assignment

        axes = (-1,) + (1,) * present.ndim
        probes = shortfalls(np.geomspace(levels[0], levels[-1], 4).reshape(axes))
        if np.allclose(probes, probes[:, :1], rtol=1e-6, atol=1e-9):
            in_order = np.ones(present.shape)
            in_order[present] = levels
            return shortfalls(in_order[None]).sum()
        if len(levels) > MAX_MIXED_MEASUREMENTS:
            raise ValueError(
                f"LikelihoodBH takes at most {MAX_MIXED_MEASUREMENTS} measurements whose errors "
                "differ in shape. Write a term for each sensor, or use LikelihoodSidak."
            )
        table = shortfalls(levels.reshape(axes))
        return table[linear_sum_assignment(table, maximize=True)].sum()

    return (memo.get(digest(*inputs), total),)
