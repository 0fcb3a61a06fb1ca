"""An outside simulator in a graph."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import pytensor.tensor as pt
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter

from pymc_falsify._compat import call_python_from_numba
from pymc_falsify.database import Database
from pymc_falsify.graph.contracts import Array, ForwardOp
from pymc_falsify.simulators.external.expected import as_expected, expect
from pymc_falsify.simulators.external.layout import Layout

if TYPE_CHECKING:
    from pymc_falsify.simulators.external.simulator import External


class ExternalOp(ForwardOp):
    """A `strict` one raises on an unfinished run, for callers that do not read the status."""

    __props__ = ("identity", "layout", "strict")
    costly = True

    def __init__(self, external: "External", layout: Layout, strict: bool = False) -> None:
        # PyTensor's rewriters keep every Op they meet for good, and would keep the stored runs
        # too. So the graph's variables hold the simulator, and the Op only points to it.
        self._external: Callable[[], Any] = weakref.ref(external)
        self.identity, self.layout, self.strict = external.identity, layout, strict

    @property
    def external(self) -> "External":
        return self._external()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_external": self.external}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _external=lambda: state["_external"])
        # A compiled function that is sent to another process is linked again, but not rewritten.
        if self.strict:
            call_python_from_numba(ExternalOp)

    def make_node(self, accuracy: Any, parameters: Any) -> Apply:
        inputs = [pt.as_tensor_variable(accuracy), pt.as_tensor_variable(parameters)]
        batch = inputs[1].type.shape[:-1]
        values = pt.tensor(dtype="float64", shape=batch + self.external.shape)
        values.tag.external = self.external
        return Apply(self, inputs, [values, pt.tensor(dtype="int8", shape=batch)])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        parameters = as_expected((self.identity, self.layout), inputs[1])
        outputs[0][0], outputs[1][0] = self.external.run(self.layout, parameters)
        if self.strict:
            self.external.require_finished(outputs[1][0])

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        batch = tuple(shapes[1][:-1])
        return [batch + self.external.shape, batch]

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False

    @property
    def simulator(self) -> "External":
        return self.external

    def label(self) -> tuple[str, str]:
        fields = [field[:2] for field in self.layout.fields]
        return self.external.name, f"{fields} -> {self.external.shape}"

    def recall(self, parameters: Array, values: Array, only_if_missing: bool = False) -> bool:
        return self.external.recall(self.layout, parameters, values, only_if_missing)

    def mark_posterior(self, parameters: Array) -> None:
        self.external.mark_posterior(self.layout, parameters)

    def expect(self, parameters: Array) -> None:
        self.external.run(self.layout, parameters)
        expect((self.identity, self.layout), parameters)

    def keep_runs_in(self, database: Database, index: int) -> AbstractContextManager[None]:
        return self.external.keep_runs_in(database, index)

    def explain_unfinished(self) -> str:
        return self.external.explain_unfinished()

    def __str__(self) -> str:
        return repr(self.external)


@node_rewriter([ExternalOp])
def _make_strict(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """The sampler never compiles a graph. Whatever does would take NaN for a verdict."""
    call_python_from_numba(ExternalOp)
    op = node.op
    return None if op.strict else ExternalOp(op.external, op.layout, strict=True)(*node.inputs)


optdb.register("pymc_falsify_strict", dfs_rewriter(_make_strict), "minimum_compile", position=0.005)
