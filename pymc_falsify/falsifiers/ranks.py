"""What the Benjamini-Hochberg rules need: scores and levels by the rank of a p-value."""

from functools import cache, partial

import numpy as np
import pytensor.tensor as pt

from pymc_falsify.batching import evaluate
from pymc_falsify.contracts import Array
from pymc_falsify.falsifiers.laws import ErrorLaw, Graph
from pymc_falsify.falsifiers.memo import Memo, digest
from pymc_falsify.falsifiers.ops import Computed
from pymc_falsify.falsifiers.residuals import Residuals

#: Sharing levels among laws of different shapes takes a table of this many squared.
MAX_MIXED_MEASUREMENTS = 1000
_DROPPED_BITS = 47  # which leaves the exponent and five bits of the mantissa


def rank_fractions(count: Graph) -> Graph:
    """i/N for i = 1 … N."""
    return pt.arange(1, count + 1) / count


def by_rank(residuals: Residuals, values: Graph) -> Graph:
    """One of `values` for each residual: the first for the smallest p-value, and so on."""

    def deal(scores: Array, values: Array) -> tuple[Array]:
        dealt = np.empty(scores.shape)
        np.put_along_axis(dealt, np.argsort(-scores), values, -1)
        return (dealt,)

    return Computed(deal, [residuals.extremeness.type.shape])(residuals.extremeness, values)


def largest_by_rank(residuals: Residuals) -> Graph:
    """The largest log(i/N) − log p_(i)."""
    law = residuals.law
    offsets = pt.log(rank_fractions(residuals.count))[::-1]

    def graph(extremeness: Graph, offsets: Graph) -> Graph:
        return (law.surprise(pt.sort(extremeness, axis=-1)) + offsets).max(axis=-1)

    shortcut = _largest_of_normal_scores if law.has_normal_scores else _largest_of_surprises
    return Computed(shortcut, [()], graph)(residuals.extremeness, offsets)


def _largest_of_surprises(surprises: Array, offsets: Array) -> tuple[Array]:
    return ((np.sort(surprises) + offsets).max(axis=-1),)


def _largest_of_normal_scores(squares: Array, offsets: Array) -> tuple[Array]:
    """The same, evaluating a tail only at the one or two ranks that can hold the largest value.

    Twice the surprise of a score z is z² + g(z²), and g rises so slowly that a table bounds it
    closely from above.
    """
    count = squares.shape[-1]
    ordered = np.sort(squares.reshape(-1, count))
    upper = _slow_part_ceilings().take(ordered.view(np.int64) >> _DROPPED_BITS, mode="clip")
    upper += ordered
    upper += 2 * offsets

    def exact(index: Array) -> Array:
        square = ordered.take(index)
        return square + _slow_part(square) + 2 * offsets.take(index % count)

    largest = exact(upper.argmax(axis=1) + count * np.arange(len(upper)))
    rivals = np.flatnonzero(upper > largest[:, None])
    np.maximum.at(largest, rivals // count, exact(rivals))
    return (largest.reshape(squares.shape[:-1]) / 2,)


def _slow_part(squares: Array) -> Array:
    from scipy.special import erfcx

    return -2 * np.log(erfcx(np.sqrt(squares / 2)))


@cache
def _slow_part_ceilings() -> Array:
    """Indexed by a float's leading bits: the value at the next float with other leading bits."""
    return _slow_part((np.arange(1, 2 ** (63 - _DROPPED_BITS)) << _DROPPED_BITS).view(float))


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
