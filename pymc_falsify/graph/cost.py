"""Minus the log likelihood of a model, in a form that shows an optimiser its curvature.

The cost is an outer function of *features*: standardised residuals, and whatever a likelihood or
potential takes from a simulator. The outer function is differentiated symbolically, for no
simulations, and gives each feature's *slope*. Finite differences of features and slopes then give
the generalised Gauss-Newton curvature of any likelihood, for one simulation per parameter
(Schraudolph, "Fast curvature matrix-vector products for second-order gradient descent", 2002).
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.graph.batching import BatchFunction
from pymc_falsify.graph.contracts import Array, ForwardOp
from pymc_falsify.graph.ops import Computed
from pymc_falsify.graph.space import Space


class Fit(NamedTuple):
    """The cost at some points. Features and slopes have one more axis.

    For a sum of squares they are one and the same array, which saves differencing it twice.
    """

    cost: Array
    features: Array
    slopes: Array


class Cost:
    """Half the sum of the squared `residuals`, less the sum of the `log_weights`.

    The log weights are cut at `predictions`, and at the outputs of Ops that cannot be
    differentiated cheaply. The parameters that they use directly are features too.
    """

    def __init__(
        self,
        space: Space,
        residuals: list[TensorVariable],
        log_weights: list[TensorVariable],
        predictions: list[TensorVariable],
        compile_graph: Callable[[list[TensorVariable]], BatchFunction],
    ) -> None:
        self._space, self._n_records = space, len(residuals)
        outer = -pt.add(np.float64(0), *log_weights)
        cuts = _cuts(outer, predictions, space.values)
        shaping = space.columns_of(residuals + cuts or space.values)
        #: The continuous columns, and among them those that shape no prediction, such as a free σ.
        self.columns = np.flatnonzero(~space.is_integer)
        self.is_nuisance = ~np.isin(self.columns, shaping) & np.isin(self.columns, shaping).any()
        self.index_columns = shaping[space.is_integer[shaping]]
        #: The length of each vector of features that comes from a prediction, once evaluated.
        self.record_lengths: list[int] = []
        self.is_measured = False
        #: Whether it is known to compare predictions with data, which gives it their curvature.
        self.has_predictions = bool(residuals) or any(cut in predictions for cut in cuts)
        #: Whether the cost is a sum of squares and nothing else.
        self.is_least_squares = not log_weights
        self._function = compile_graph([outer, *residuals]) if not log_weights else None
        self._n_cuts = self._n_slopes = 0
        if log_weights:
            # An Op without a gradient raises whatever its author chose. Then only values are used.
            with suppress(Exception):
                features, slopes = _slopes(outer, cuts, space.values)
                self._function = compile_graph([outer, *residuals, *features, *slopes])
                self._n_cuts, self._n_slopes = len(cuts), len(slopes)
        self._function = self._function or compile_graph([outer, *residuals])

    @property
    def n_residuals(self) -> int:
        return sum(self.record_lengths[: self._n_records])

    def __call__(self, points: Array, *shared: Any) -> Fit:
        n = len(points)
        assert self._function is not None
        outer, *parts = self._function(np.zeros(n), *self._space.split(points), *shared)
        parts = [part.reshape(n, -1) for part in parts]
        self.record_lengths = [part.shape[1] for part in parts[: self._n_records + self._n_cuts]]
        self.is_measured = True
        n_features = self._n_records + self._n_slopes
        features = parts[0] if n_features == 1 else np.hstack([points[:, :0], *parts[:n_features]])
        residuals = features[:, : self.n_residuals]
        slopes = np.hstack([residuals, *parts[n_features:]]) if self._n_slopes else features
        with np.errstate(all="ignore"):
            cost = outer + np.vecdot(residuals, residuals) / 2
        return Fit(np.where(np.isfinite(cost), cost, np.inf), features, slopes)


def _cuts(
    outer: TensorVariable, predictions: list[TensorVariable], values: Sequence[Variable]
) -> list[TensorVariable]:
    """The last predictions and simulated values on each way from the parameters to `outer`."""
    varying, candidates = set(values), []
    for node in toposort([outer]):
        if varying.intersection(node.inputs):
            varying.update(node.outputs)
            opaque = _is_opaque(node)
            candidates += [v for v in node.outputs if opaque or v in predictions]
    reached = set(ancestors([outer], blockers=candidates))
    return [v for v in candidates if v in reached and v.dtype.startswith("float")]


def _is_opaque(node: Apply) -> bool:
    """Whether an Op has no gradient, or one that may cost simulations of its own."""
    kind = type(node.op)
    differentiable = any(
        getattr(kind, method) is not getattr(Op, method) for method in ("pullback", "L_op", "grad")
    )
    foreign = not kind.__module__.startswith(("pytensor.", "pymc.", "pymc_falsify."))
    loops = isinstance(node.op, Scan) or (isinstance(node.op, Computed) and node.op.loops)
    return foreign or not differentiable or loops or isinstance(node.op, ForwardOp)


def _slopes(
    outer: TensorVariable, cuts: list[TensorVariable], values: Sequence[Variable]
) -> tuple[list[TensorVariable], list[TensorVariable]]:
    """The features, and the derivative of `outer` by each, with the others held."""
    held = {cut: cut.type() for cut in cuts}
    outer = graph_replace(outer, held, strict=False)
    used = set(ancestors([outer]))
    direct = [value for value in values if value in used and value.dtype.startswith("float")]
    slopes = pt.grad(outer, [*held.values(), *direct], disconnected_inputs="ignore")
    return cuts + direct, graph_replace(
        slopes, {new: cut for cut, new in held.items()}, strict=False
    )
