"""What the Benjamini-Hochberg rules need: scores and levels by the rank of a p-value."""

from functools import partial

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


def rank_fractions(count: Graph) -> Graph:
    """i/N for i = 1 … N."""
    return pt.arange(1, count + 1) / count


def ranks(residuals: Residuals) -> Graph:
    """The rank of each p-value, from 1 for the smallest."""

    def rank(scores: Array) -> tuple[Array]:
        return (np.argsort(-scores, kind="stable").argsort() + 1,)

    return Computed(rank, [residuals.extremeness.type.shape])(residuals.extremeness)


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
    """Evaluates a tail only at the ranks that can hold the largest value.

    The surprise of a score z is z²/2 + g(z), where g rises from 0, and slowly. So with g known
    at a few ranks, each other rank is bounded by the g of the nearest one above it.
    """
    from scipy.special import erfcx

    def slow_part(halves: Array) -> Array:
        return -np.log(erfcx(np.sqrt(halves)))

    count = squares.shape[-1]
    halves = squares.reshape(-1, count) * 0.5
    halves.sort()
    values = halves + offsets
    ends = (
        count - np.unique(np.geomspace(1, count, int(1.5 * np.log2(count)) + 1).astype(int))[::-1]
    )
    starts = np.concatenate([[0], ends[:-1] + 1])
    known = slow_part(halves[:, ends])
    largest = (values[:, ends] + known).max(axis=1)
    needed = np.repeat(largest[:, None] - known, ends - starts + 1, axis=1)
    open_ranks = np.flatnonzero(values > needed)
    exact = values.ravel()[open_ranks] + slow_part(halves.ravel()[open_ranks])
    np.maximum.at(largest, open_ranks // count, exact)
    return (largest.reshape(squares.shape[:-1]),)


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
