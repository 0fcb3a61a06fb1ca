"""Draws come back from PyMC's transforms with rounding errors, and must still find their runs."""

from collections.abc import Hashable

import numpy as np

from pymc_falsify.graph.calls import Call, current_call
from pymc_falsify.graph.contracts import Array

#: In standard deviations of the draws: far above rounding, and far below anything that shows.
SAME_DRAW = 1e-6


def expect(simulator: Hashable, parameters: Array) -> None:
    """Remember these parameters for the rest of the present `one_call`."""
    from scipy.spatial import KDTree

    call, rows = current_call(), parameters.reshape(-1, parameters.shape[-1])
    assert isinstance(call, Call)
    if len(rows := rows[np.isfinite(rows).all(axis=1)]):
        scale = rows.std(axis=0) + SAME_DRAW * np.abs(rows).max(axis=0) + 1e-300
        call.expected.setdefault(simulator, []).append((rows, scale, KDTree(rows / scale)))


def as_expected(simulator: Hashable, parameters: Array) -> Array:
    """The `parameters`, with each row that was expected exactly as it was then."""
    call, rows = current_call(), parameters.reshape(-1, parameters.shape[-1])
    for known, scale, tree in call.expected.get(simulator, []) if isinstance(call, Call) else []:
        with np.errstate(over="ignore"):
            scaled = np.nan_to_num(rows / scale)
        distances, nearest = tree.query(scaled, p=np.inf, distance_upper_bound=SAME_DRAW)
        same = np.isfinite(distances) & np.isfinite(rows).all(axis=1)
        rows = np.where(same[:, None], known[np.where(same, nearest, 0)], rows)
    return rows.reshape(parameters.shape)
