"""An emulator's error, carried through whatever graph lies between it and a term.

The error is a sum of a few `deviations`, each with an unknown standard normal weight. Finite
differences along them give its effect on any expression, with no gradient.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.traversal import applys_between
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.graph.contracts import Array, ForwardOp
from pymc_falsify.graph.ops import Computed

#: A density allows for this many times the stated error, since real errors have heavy tails.
CAUTION = 2.5
#: A short step stays inside the domain of a logarithm or a root.
STEP = 1e-3


def uncertain_nodes(graphs: Sequence[TensorVariable]) -> list[Apply]:
    nodes = applys_between([], graphs)
    return [node for node in nodes if isinstance(node.op, ForwardOp) and node.op.uncertain]


class EmulatorError:
    """The error of the emulators that `graph` depends on. It is false if there are none."""

    def __init__(self, graph: TensorVariable) -> None:
        nodes = uncertain_nodes([graph])
        own = [node.op.deviations(node.inputs[1]) for node in nodes]
        self._edges = np.cumsum([0] + [deviations.type.shape[0] for deviations in own])
        self._deviations = {n.outputs[0]: d for n, d in zip(nodes, own, strict=True)}

    def __bool__(self) -> bool:
        return bool(self._deviations)

    def slopes(self, graph: TensorVariable) -> TensorVariable:
        """How `graph` changes along each direction of the error, times `CAUTION`, on a new axis."""
        changes = []
        for values, deviations in self._deviations.items():
            moved = vectorize_graph(graph, {values: values + CAUTION * STEP * deviations})
            if moved.ndim == graph.ndim:
                moved = pt.broadcast_to(moved, (deviations.type.shape[0], *graph.shape))
            changes.append((moved - graph) * (1 / STEP))
        return pt.concatenate(changes)

    def size(self, graph: TensorVariable) -> TensorVariable:
        """The standard deviation that the stated error gives each entry of `graph`."""
        size = pt.sqrt(pt.sqr(self.slopes(graph)).sum(axis=0)) / CAUTION
        return pt.switch(pt.isnan(size), 0.0, size)

    def integrate(
        self, log_density: TensorVariable, residuals: TensorVariable | None = None
    ) -> TensorVariable:
        """Terms of a log density, averaged over the error by Laplace's method.

        That is exact for a Gaussian density. The curvature is Gauss-Newton's if there are
        standardised `residuals`, and otherwise comes from the gradient. A density that has none is
        returned as it is.
        """
        if residuals is not None:
            left = right = self.slopes(residuals)
            pull = -residuals
        else:
            values, pull = list(self._deviations), None
            # An Op without a gradient raises whatever its author chose.
            with suppress(Exception):
                pull = pt.join(0, *(g.ravel() for g in pt.grad(log_density.sum(), values)))
            if pull is None:
                return log_density
            left, right = self.slopes(pt.join(0, *(v.ravel() for v in values))), -self.slopes(pull)
        shapes = [(int(self._edges[-1]),), ()]
        weights, log_volume = Computed(_laplace, shapes)(left, right, pull)
        moves = {
            values: values + (pt.shape_padright(CAUTION * weights[a:b], values.ndim) * own).sum(0)
            for (values, own), a, b in zip(
                self._deviations.items(), self._edges, self._edges[1:], strict=False
            )
        }
        share = 1 / log_density.size.astype("float64")
        best = graph_replace(log_density, moves) - pt.sqr(weights).sum() / 2 * share
        # Far from Gaussian, Newton's step may do harm.
        return pt.switch(best.sum() > log_density.sum(), best, log_density) + log_volume * share


def _laplace(left: Array, right: Array, pull: Array) -> tuple[Array, Array]:
    """The likeliest weights, and the log of the share of their prior's volume that remains."""
    curvature = np.nan_to_num(left @ np.swapaxes(right, -1, -2), nan=0, posinf=0, neginf=0)
    gradient = np.nan_to_num(left @ pull[..., None], nan=0, posinf=0, neginf=0)
    # The small term keeps the matrix regular however large the curvature.
    diagonal = np.einsum("...ii->...i", curvature)
    diagonal += 1 + 1e-12 * np.abs(diagonal)
    log_determinant = np.maximum(np.linalg.slogdet(curvature)[1], 0)
    return np.linalg.solve(curvature, gradient)[..., 0], -log_determinant / 2
