"""A private copy of a graph for one model, with a leading axis of models."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable, clone_get_equiv
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.basic import MergeOptimizer, dfs_rewriter, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.basic import Alloc, ScalarFromTensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.random.basic import HalfNormalRV, normal
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.special import LogSoftmax, Softmax
from pytensor.tensor.variable import TensorVariable

from pymc_falsify._compat import inline_ofg_node, local_check_parameter_to_ninf_switch
from pymc_falsify.graph.contracts import TermMarker
from pymc_falsify.graph.named_axes import lowered, stand_in
from pymc_falsify.graph.steps import is_product

#: A larger constant would take longer to compare with others than an `Alloc` to vectorise.
LARGEST_CONSTANT = 2**17


@node_rewriter([OpFromGraph, TermMarker])
def _unwrap(graph: FunctionGraph, node: Apply) -> list[Variable]:
    return node.inputs[:1] if isinstance(node.op, TermMarker) else inline_ofg_node(node)


@node_rewriter([Elemwise, Sum])
def _drop_idle(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A broadcast to the same shape, or a sum over no axis. Those of n scalars take n² nodes."""
    if not (isinstance(node.op, Sum) or isinstance(node.op.scalar_op, ps.Second)):
        return None
    same = node.inputs[-1].type == node.outputs[0].type
    return node.inputs[-1:] if same and None not in node.outputs[0].type.shape else None


@node_rewriter([Alloc])
def _broadcast_without_copy(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Where the shape is known. Vectorising an `Alloc` also takes as long as fifty other nodes."""
    shape = node.outputs[0].type.shape
    if None in shape or node.inputs[0].owner is None or math.prod(shape) > LARGEST_CONSTANT:
        return None
    return [pt.second(np.zeros(shape, dtype=bool), node.inputs[0])]


@node_rewriter([HalfNormalRV])
def _fold_normal(graph: FunctionGraph, node: Apply) -> list[Variable]:
    """The same draws as SciPy's, whose statistics take longer to import than a short run takes."""
    rng, size, location, scale = node.inputs
    advanced, draw = normal.make_node(rng, size, pt.zeros_like(location), scale).outputs
    return [advanced, (location + abs(draw)).astype(node.outputs[1].dtype)]


def vectorized(
    inputs: Sequence[TensorVariable],
    outputs: Sequence[TensorVariable],
    shared: Sequence[TensorVariable],
) -> FunctionGraph:
    graph = _private_copy([*inputs, *shared], outputs)
    dfs_rewriter(_unwrap, ignore_newtrees=False).rewrite(graph)
    # Before vectorising: afterwards the check would reduce over the whole batch.
    simplifications = _drop_idle, _broadcast_without_copy, _fold_normal
    dfs_rewriter(local_check_parameter_to_ninf_switch, *simplifications).rewrite(graph)
    if any(_may_lose_precision(node) for node in graph.apply_nodes):
        rewrite_graph(graph, include=("canonicalize", "stabilize"))
    try:
        graph = _with_batch_axis(graph, len(inputs), len(shared))
    except ValueError:
        # A shape taken from a batched value cannot size anything. Most reduce to constants.
        rewrite_graph(graph, include=("ShapeOpt", "canonicalize"))
        graph = _with_batch_axis(graph, len(inputs), len(shared))
    if any(isinstance(n.op, Blockwise) and not is_product(n) for n in graph.apply_nodes):
        # Turns loops over the batch into single calls where PyTensor knows how. The
        # excluded rewrites look for a C BLAS, and warn if there is none.
        rewrite_graph(
            graph,
            include=("ShapeOpt", "canonicalize", "specialize"),
            exclude=("BlasOpt", "cxx_only"),
        )
    dfs_rewriter(_unwrap, ignore_newtrees=False).rewrite(graph)
    MergeOptimizer().rewrite(graph)
    return graph


def _with_batch_axis(graph: FunctionGraph, n_batched: int, n_shared: int) -> FunctionGraph:
    _draw_per_model(graph)
    for node in graph.toposort():
        # PyTensor vectorises this Op wrongly when its input is one of several outputs.
        if isinstance(node.op, ScalarFromTensor) and node.inputs[0].owner:
            graph.change_node_input(node, 0, node.inputs[0].copy())
    batch = {
        variable: pt.tensor(dtype=variable.dtype, shape=(None, *variable.type.shape))
        for variable in graph.inputs[:n_batched]
    }
    shared = graph.inputs[n_batched : n_batched + n_shared]
    return _function_graph([*batch.values(), *shared], vectorize_graph(graph.outputs, batch))


def _draw_per_model(graph: FunctionGraph) -> None:
    """Tie each random variable to the first input, or all models would share one draw."""
    for node in graph.toposort():
        if isinstance(node.op, RandomVariable) and len(node.inputs) > 2:
            first = node.inputs[2]
            tied = pt.second(pt.second(graph.inputs[0], 0).sum(), first)
            graph.change_node_input(node, 2, tied, import_missing=True)


def _private_copy(inputs: list[Variable], outputs: Sequence[Variable]) -> FunctionGraph:
    """Of the graph between `inputs` and `outputs`."""
    pairs = [stand_in(variable) for variable in inputs]
    memo: Any = {variable: new for variable, (_, new) in zip(inputs, pairs, strict=True)}
    copies = clone_get_equiv(inputs, outputs, copy_inputs=False, copy_orphans=False, memo=memo)
    return _function_graph([root for root, _ in pairs], lowered([copies[v] for v in outputs]))


def _function_graph(inputs: list[Variable], outputs: Sequence[Variable]) -> FunctionGraph:
    """With any `pm.Data` as further inputs. It takes over the nodes."""
    data = [v for v in graph_inputs(outputs) if v not in inputs and not isinstance(v, Constant)]
    if missing := [variable for variable in data if not hasattr(variable, "get_value")]:
        raise ValueError(f"The expression depends on {missing}, for which there are no values.")
    return FunctionGraph([*inputs, *data], outputs, clone=False)


def _may_lose_precision(node: Apply) -> bool:
    """Whether log(sigmoid(x)) and its kin may be near, which PyMC leaves to graph rewrites."""
    scalar_op = getattr(node.op, "scalar_op", None)
    return isinstance(scalar_op, ps.Sigmoid | ps.Erf) or isinstance(node.op, Softmax | LogSoftmax)
