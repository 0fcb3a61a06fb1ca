"""Long chains that start at rest.

The kth state from the source first grows as the kth power of time, so keeping its relative accuracy
takes thousands of steps, while it is still far too small to matter. Such a *precursor* is measured
against a floor instead. Where it matters after all, the particle is solved again without one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pymc_falsify.simulators.ode.expression import Expr, walk

#: As a share of the largest peak among the states that feed the precursors.
FLOOR = 1e-12
#: Those are at most this many couplings from the source. Any method follows so low a power of time.
FEEDER_DEPTH = 3
#: A chain of no more couplings than this is cheap enough without a floor.
SHORT_CHAIN = 10


class Chain(NamedTuple):
    """States by their number. All three lists are empty for a system that is no such chain."""

    feeders: Sequence[int] = ()
    precursors: Sequence[int] = ()
    #: The precursors that an output reads, and those between them and the source.
    needed: Sequence[int] = ()


def find_chain(
    states: Sequence[Expr],
    slopes: Sequence[Expr],
    sources: Sequence[int],
    outputs: Sequence[Expr],
    exempt: Sequence[Expr],
) -> Chain:
    """The `sources` move from the start. No state that `exempt` reads is taken for a precursor."""
    reads = {state: 1 << i for i, state in enumerate(states)}  # sets of states, as bits
    for node in walk([*slopes, *outputs, *exempt], set(states)):
        reads[node] = 0
        for arg in node.args:
            reads[node] |= reads[arg]
    depths = dict.fromkeys(sources, 0)
    for depth in range(1, len(slopes)):
        reached = sum(1 << i for i in depths)
        depths = {i: depth for i, slope in enumerate(slopes) if reads[slope] & reached} | depths
    if max(depths.values(), default=0) <= SHORT_CHAIN:
        return Chain()

    def is_read(i: int, values: Sequence[Expr]) -> bool:
        return any(reads[value] >> i & 1 for value in values)

    deepest_read = max((depth for i, depth in depths.items() if is_read(i, outputs)), default=0)
    precursors = [i for i in sorted(depths) if depths[i] > FEEDER_DEPTH and not is_read(i, exempt)]
    feeders = [i for i, depth in depths.items() if depth == FEEDER_DEPTH]
    for depth in reversed(range(FEEDER_DEPTH)):
        fed = [slopes[i] for i in feeders]
        feeders += [i for i in depths if depths[i] == depth and is_read(i, fed)]
    return Chain(sorted(feeders), precursors, [i for i in precursors if depths[i] <= deepest_read])
