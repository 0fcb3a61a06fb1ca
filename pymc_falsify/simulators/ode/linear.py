"""Linear systems in the user's equations, as scalar expressions."""

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.simulators.ode.expression import apply, as_expr, select


def solve(matrix: Array, loads: Array) -> Array:
    """`matrix⁻¹ loads`. A matrix that is fixed during a solve is inverted once, before it."""
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or len(loads) != len(matrix):
        raise ValueError(f"Cannot solve a matrix of shape {matrix.shape} for one of {loads.shape}.")
    if all(each.fixed for each in matrix.flat) and not all(each.fixed for each in loads.flat):
        return inverse(matrix) @ loads
    return _eliminate(matrix, loads.reshape(len(loads), -1)).reshape(loads.shape)


def inverse(matrix: Array) -> Array:
    return _eliminate(matrix, np.vectorize(as_expr, [object])(np.eye(len(matrix))))


def _eliminate(matrix: Array, loads: Array) -> Array:
    """Gaussian elimination, in which each lane pivots for itself and zeros cost nothing."""
    n = len(matrix)
    rows = [[*left, *right] for left, right in zip(matrix, loads, strict=True)]
    for k in range(n):
        below = [i for i in range(k + 1, n) if not rows[i][k].equals(0)]
        for i in below:
            swap = apply("outweighs", rows[i][k], rows[k][k])
            pairs = list(zip(rows[k], rows[i], strict=True))
            rows[k] = [select(swap, b, a) for a, b in pairs]
            rows[i] = [select(swap, a, b) for a, b in pairs]
        for i in below:
            factor = rows[i][k] / rows[k][k]
            rows[i] = [a - factor * b for a, b in zip(rows[i], rows[k], strict=True)]
    for k in reversed(range(n)):
        for j in range(k + 1, n):
            rows[k][n:] = [
                a - rows[k][j] * b for a, b in zip(rows[k][n:], rows[j][n:], strict=True)
            ]
        rows[k][n:] = [a / rows[k][k] for a in rows[k][n:]]
    return np.array([row[n:] for row in rows], dtype=object)
