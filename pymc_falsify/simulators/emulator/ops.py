"""An emulator in a graph."""

import math
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.tensor.variable import TensorVariable

from pymc_falsify._compat import call_python_from_numba
from pymc_falsify.graph.contracts import Array, ForwardOp, Status
from pymc_falsify.graph.inputs import Shape
from pymc_falsify.graph.ops import Computed
from pymc_falsify.simulators.emulator.surrogate import Surrogate, count_directions
from pymc_falsify.simulators.external.layout import Layout


class EmulatorOp(ForwardOp):
    """Gives the surrogate's mean. One that is not `uncertain` passes that off as exact.

    The `surrogate` may be replaced by one with more runs, and compiled graphs then use that.
    """

    emulated = True
    surrogate: Surrogate
    #: An empty table with the columns and types that the user gave, if any.
    table: pd.DataFrame | None = None

    def __init__(self, layout: Layout, shape: Shape, uncertain: bool = True) -> None:
        self.layout, self.shape, self.uncertain = layout, shape, uncertain
        self._compiled = False

    def fitted(self, surrogate: Surrogate) -> "EmulatorOp":
        self.surrogate = surrogate
        return self

    def certain(self) -> "EmulatorOp":
        return EmulatorOp(self.layout, self.shape, uncertain=False).fitted(self.surrogate)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A compiled function that is sent to another process is linked again, but not rewritten.
        self.__dict__.update(state)
        if self._compiled:
            call_python_from_numba(EmulatorOp)

    def make_node(self, accuracy: Any, parameters: Any) -> Apply:
        inputs = [pt.as_tensor_variable(accuracy), pt.as_tensor_variable(parameters)]
        batch = inputs[1].type.shape[:-1]
        values = pt.tensor(dtype="float64", shape=batch + self.shape)
        return Apply(self, inputs, [values, pt.tensor(dtype="int8", shape=batch)])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        outputs[0][0], outputs[1][0] = self.run(inputs[1])

    def run(self, parameters: Array) -> tuple[Array, Array]:
        """Values and statuses for flat parameter vectors with any leading axes."""
        rows, valid = self.checked(parameters)
        values, chance = self.surrogate.mean(rows), self.surrogate.chance_of_diverging(rows)
        # A doubt about the border must not falsify a model.
        diverged = ~valid | (chance == 1 if self.uncertain else chance > 0.5)
        values[diverged] = np.nan
        status = np.where(diverged, Status.DIVERGED, Status.OK).astype("int8")
        batch = parameters.shape[:-1]
        return values.reshape(batch + self.shape), status.reshape(batch)

    def deviations(self, parameters: TensorVariable) -> TensorVariable:
        shape = (count_directions(math.prod(self.shape)), *self.shape)
        found = Computed(self._deviations, [parameters.type.shape[:-1] + shape])(parameters)
        return pt.moveaxis(found, parameters.ndim - 1, 0)

    def _deviations(self, parameters: Array) -> tuple[Array]:
        found = self.surrogate.deviations(self.checked(parameters)[0])
        return (found.reshape(*parameters.shape[:-1], found.shape[1], *self.shape),)

    def checked(self, parameters: Array) -> tuple[Array, Array]:
        """Rows that the surrogate can take, and which of them were finite."""
        rows, scaling = parameters.reshape(-1, parameters.shape[-1]), self.surrogate.scaling
        valid = np.isfinite(rows).all(axis=1)
        rows = np.where(valid[:, None], rows, scaling.low)
        for column in np.flatnonzero(~scaling.varies):
            if not np.allclose(rows[:, column], value := scaling.low[column], 1e-6, 0):
                raise ValueError(
                    f"Every run behind this emulator has {list(self.layout.columns())[column]} = "
                    f"{value:g}, so it knows nothing of other values. Keep to that one, or make "
                    "runs in which it varies."
                )
        return rows, valid

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        batch = tuple(shapes[1][:-1])
        return [batch + self.shape, batch]

    def explain_unfinished(self) -> str:
        return ""

    def __str__(self) -> str:
        return f"Emulator(shape={self.shape})"


@node_rewriter([EmulatorOp])
def _allow_compiling(graph: FunctionGraph, node: Apply) -> None:
    node.op._compiled = True
    call_python_from_numba(EmulatorOp)


optdb.register(
    "pymc_falsify_emulator", dfs_rewriter(_allow_compiling), "minimum_compile", position=0.005
)
