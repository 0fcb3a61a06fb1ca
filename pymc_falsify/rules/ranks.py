"""What the Benjamini-Hochberg rules need: scores and levels by the rank of a p-value."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pytensor.tensor as pt

from pymc_falsify.errors.distributions import Distribution
from pymc_falsify.errors.laws import ErrorLaw, Graph
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.memo import Memo, digest
from pymc_falsify.graph.ops import Computed
from pymc_falsify.rules.residuals import Residuals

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

    def largest(extremeness: Graph, offsets: Graph) -> Graph:
        return (law.surprise(pt.sort(extremeness, axis=-1)) + offsets).max(axis=-1)

    if law.has_normal_scores:
        return Computed(_largest_of_normal_scores, [()], largest)(residuals.extremeness, offsets)
    if not isinstance(law, Distribution) or not law.is_scalar:
        return Computed(_largest_of_surprises, [()], largest)(residuals.extremeness, offsets)

    def graph(errors: Graph, offsets: Graph, *inputs: Graph) -> Graph:
        return largest(law.bind(inputs).extremeness(errors), offsets)

    shortcut = partial(_largest_of_errors, law, Memo(2))
    return Computed(shortcut, [()], graph)(residuals.whitened, offsets, *law.inputs)


def _largest_of_surprises(surprises: Array, offsets: Array) -> tuple[Array]:
    return ((np.sort(surprises) + offsets).max(axis=-1),)


def _largest_of_normal_scores(squares: Array, offsets: Array) -> tuple[Array]:
    """The surprise of a score z is z²/2 plus a part that rises slowly, and so is bounded well."""
    return (_largest_sparingly(squares / 2, offsets, _slow_part, _slow_part_ceilings(), True),)


def _largest_of_errors(
    law: Distribution, memo: Memo, errors: Array, offsets: Array, *values: Array
) -> tuple[Array]:
    """Under a symmetric law, distances from the centre rank the errors without their tails."""
    surprise, centre = law.surprises(values), law.centre_of_symmetry(values)
    if centre is None:
        return _largest_of_surprises(surprise(errors), offsets)

    def at(distances: Array) -> Array:
        return surprise(centre - distances)

    ceilings = memo.get(digest(*values), lambda: _ceilings(at))
    return (_largest_sparingly(np.abs(errors - centre), offsets, at, ceilings, False),)


def _largest_sparingly(
    sizes: Array, offsets: Array, rising: Callable[[Array], Array], ceilings: Array, add_size: bool
) -> Array:
    """The largest `rising` of a sorted size plus its offset, evaluated only where it can be."""
    count = sizes.shape[-1]
    ordered = np.sort(sizes.reshape(-1, count))
    upper = ceilings.take(ordered.view(np.int64) >> _DROPPED_BITS, mode="clip")
    if add_size:
        upper += ordered
    upper += offsets

    def exact(index: Array) -> Array:
        size = ordered.take(index)
        return rising(size) + offsets.take(index % count) + (size if add_size else 0)

    largest = exact(upper.argmax(axis=1) + count * np.arange(len(upper)))
    if len(rivals := np.flatnonzero(upper > largest[:, None])):
        np.maximum.at(largest, rivals // count, exact(rivals))
    return np.where(np.isnan(ordered[:, -1]), np.nan, largest).reshape(sizes.shape[:-1])


def _ceilings(rising: Callable[[Array], Array]) -> Array:
    """Indexed by a float's leading bits: the value at the next float with other leading bits."""
    return rising((np.arange(1, 2 ** (63 - _DROPPED_BITS)) << _DROPPED_BITS).view(float))


def _slow_part(half_squares: Array) -> Array:
    from scipy.special import erfcx

    return -np.log(erfcx(np.sqrt(half_squares)))


@cache
def _slow_part_ceilings() -> Array:
    return _ceilings(_slow_part)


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
