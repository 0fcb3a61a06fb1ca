"""Evaluate a graph written for one model on many models at once.

Compiling a graph with numba takes seconds, longer than most whole runs. A population is large
enough to hide the interpreter, so the vectorised graph is run node by node with NumPy instead,
in blocks that stay in cache and are spread over threads.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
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
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.tensor.sort import SortOp
from pytensor.tensor.special import LogSoftmax, Softmax
from pytensor.tensor.variable import TensorVariable

from pymc_falsify._compat import inline_ofg_node, local_check_parameter_to_ninf_switch
from pymc_falsify.graph.building import quick_building
from pymc_falsify.graph.contracts import Array, ForwardOp, TermMarker
from pymc_falsify.graph.named_axes import lowered, plain, stand_in
from pymc_falsify.threads import thread_map

#: Elements in a block's largest array. Fixed, so that results do not depend on the machine.
BLOCK_ELEMENTS = 2**17
#: The fewest models in a block that holds a simulator, which needs them to fill its SIMD lanes.
MIN_SIMULATED_ROWS = 16
#: The most, so that one population still spreads over the cores.
MAX_SIMULATED_ROWS = 512

# Until one large array has been freed, glibc returns each block's temporaries to the system, and
# faulting them in again doubles the cost of a cheap graph.
np.empty(24 * 2**20, dtype=np.uint8)

type Step = Callable[..., Sequence[Any]]

# PyTensor evaluates these one element at a time in Python.
_NUMPY_EQUIVALENTS: dict[type, Callable[..., Any]] = {
    ps.Clip: np.clip,
    ps.Identity: lambda x: x,
    ps.Second: lambda like, x: np.broadcast_to(x, np.broadcast_shapes(like.shape, x.shape)),
    ps.Softplus: lambda x: np.logaddexp(0, x),
    ps.Log1mexp: lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    ps.Add: lambda *terms: reduce(np.add, terms),
    ps.Mul: lambda *factors: reduce(np.multiply, factors),
}


class BatchFunction:
    """`outputs` as a NumPy function of `inputs`, each with a leading axis of models.

    The `shared` inputs follow the others in a call, with no leading axis. `pm.Data` is read once,
    here. A model with invalid parameters gets a log density of -inf and affects no other. Random
    variables are drawn afresh for each model.
    """

    @quick_building()
    def __init__(
        self,
        inputs: Sequence[TensorVariable],
        outputs: Sequence[TensorVariable],
        shared: Sequence[TensorVariable] = (),
    ) -> None:
        graph = _vectorized(inputs, outputs, shared)
        self._inputs = graph.inputs[: len(inputs) + len(shared)]
        self._outputs = graph.outputs
        self._core_ndims = [output.ndim for output in outputs]
        self._n_batched = len(inputs)
        self._known: dict[Variable, Any] = {
            variable: variable.data if isinstance(variable, Constant) else variable.get_value()
            for variable in graph_inputs(graph.outputs)
            if variable not in self._inputs
        }
        nodes = []
        for node in graph.toposort():
            if all(variable in self._known for variable in node.inputs):
                with np.errstate(all="ignore"):
                    results = _step(node)(*(self._known[variable] for variable in node.inputs))
                self._known.update(zip(node.outputs, results, strict=True))
            else:
                nodes.append(node)
        last_use = {variable: node for node in nodes for variable in node.inputs}
        self._program = [
            (
                _step(node),
                node.inputs,
                node.outputs,
                {v for v in node.inputs if last_use[v] is node and v not in graph.outputs},
            )
            for node in nodes
        ]
        forward = [node.op for node in nodes if isinstance(node.op, ForwardOp)]
        # A random variable copies its generator, so each block would repeat the same draws.
        random = any(isinstance(node.op, RandomVariable) for node in nodes)
        self._whole = random or any(op.costly for op in forward)
        streams = any(isinstance(variable.type, RandomGeneratorType) for variable in last_use)
        self._threaded = not streams and all(_is_thread_safe(node) for node in nodes)
        self._simulates = bool(forward)
        self._width = max(
            [1]
            + [_static_width(variable) for node in nodes for variable in node.outputs]
            + [
                np.size(value) if isinstance(node.op, Elemwise) else max(np.shape(value), default=1)
                for variable, node in last_use.items()
                if (value := self._known.get(variable)) is not None
            ]
        )

    def __call__(self, *arrays: Any) -> list[Array]:
        batched, shared = arrays[: self._n_batched], arrays[self._n_batched :]
        n_models = len(batched[0])
        width = max(self._width, *(math.prod(np.shape(array)[1:]) for array in batched))
        rows = max(1, BLOCK_ELEMENTS // width)
        if self._simulates:
            rows = int(
                np.clip(rows - rows % MIN_SIMULATED_ROWS, MIN_SIMULATED_ROWS, MAX_SIMULATED_ROWS)
            )
        if self._whole or n_models <= rows:
            return [np.array(output) for output in self._run(batched, shared)]
        if self._simulates:
            # An even number of like blocks keeps a pair of cores busy to the end.
            pairs = -(-n_models // (2 * rows))
            rows = MIN_SIMULATED_ROWS * -(-n_models // (2 * pairs * MIN_SIMULATED_ROWS))
        # An empty block of each output would cost a run, so the first to finish sizes them.
        results: dict[int, Array] = {}

        def run_block(start: int) -> None:
            block = slice(start, start + rows)
            for index, output in enumerate(self._run([array[block] for array in batched], shared)):
                if index not in results:
                    results.setdefault(index, np.empty((n_models, *output.shape[1:]), output.dtype))
                results[index][block] = output

        starts = range(0, n_models, rows)
        if self._threaded:
            thread_map(run_block, starts)
        else:
            for start in starts:
                run_block(start)
        return [results[index] for index in range(len(self._outputs))]

    def _run(self, batched: Sequence[Array], shared: Sequence[Any]) -> list[Array]:
        values = dict(self._known)
        for variable, array in zip(self._inputs, (*batched, *shared), strict=True):
            is_tensor = isinstance(variable, TensorVariable)
            values[variable] = np.asarray(array, dtype=variable.dtype) if is_tensor else array
        with np.errstate(all="ignore"):
            for step, inputs, outputs, finished in self._program:
                values.update(zip(outputs, step(*[values[v] for v in inputs]), strict=True))
                for variable in finished:
                    del values[variable]
        results = []
        for variable, ndim in zip(self._outputs, self._core_ndims, strict=True):
            value = np.asarray(values[variable])
            shape = (len(batched[0]), *value.shape[value.ndim - ndim :])
            results.append(value if value.shape == shape else np.broadcast_to(value, shape))
        return results


def evaluate(*outputs: TensorVariable) -> list[Array]:
    """The values of graphs that have no free inputs, without compiling them."""
    function = BatchFunction([pt.dscalar()], [pt.as_tensor_variable(plain(out)) for out in outputs])
    return [value[0] for value in function(np.zeros(1))]


@node_rewriter([OpFromGraph, TermMarker])
def _unwrap(graph: FunctionGraph, node: Apply) -> list[Variable]:
    return node.inputs[:1] if isinstance(node.op, TermMarker) else inline_ofg_node(node)


@node_rewriter([Elemwise])
def _drop_scalar_broadcast(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Broadcasting n scalars together takes n² nodes that do nothing."""
    idle = isinstance(node.op.scalar_op, ps.Second) and node.outputs[0].ndim == 0
    return node.inputs[1:] if idle else None


@node_rewriter([Alloc])
def _broadcast_without_copy(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Where the shape is known. Vectorising an `Alloc` also takes as long as fifty other nodes."""
    shape = node.outputs[0].type.shape
    if None in shape or node.inputs[0].owner is None or math.prod(shape) > BLOCK_ELEMENTS:
        return None
    return [pt.second(np.zeros(shape, dtype=bool), node.inputs[0])]


def _vectorized(
    inputs: Sequence[TensorVariable],
    outputs: Sequence[TensorVariable],
    shared: Sequence[TensorVariable],
) -> FunctionGraph:
    graph = _private_copy([*inputs, *shared], outputs)
    dfs_rewriter(_unwrap, ignore_newtrees=False).rewrite(graph)
    # Before vectorising: afterwards the check would reduce over the whole batch.
    simplifications = _drop_scalar_broadcast, _broadcast_without_copy
    dfs_rewriter(local_check_parameter_to_ninf_switch, *simplifications).rewrite(graph)
    if any(_may_lose_precision(node) for node in graph.apply_nodes):
        rewrite_graph(graph, include=("canonicalize", "stabilize"))
    try:
        graph = _with_batch_axis(graph, len(inputs), len(shared))
    except ValueError:
        # A shape taken from a batched value cannot size anything. Most reduce to constants.
        rewrite_graph(graph, include=("ShapeOpt", "canonicalize"))
        graph = _with_batch_axis(graph, len(inputs), len(shared))
    if any(isinstance(n.op, Blockwise) and not _is_product(n) for n in graph.apply_nodes):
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


def _is_thread_safe(node: Apply) -> bool:
    """Users' own Ops, and PyTensor's compiled inner functions, may keep state between calls."""
    op = node.op
    if isinstance(op, Blockwise):
        return bool(op.gufunc_spec or getattr(op.core_op, "gufunc_spec", None))
    module = type(op).__module__
    return module.startswith(("pytensor.tensor", "pytensor.raise_op", "pymc_falsify")) or bool(
        getattr(op, "view_map", None)
    )


def _static_width(variable: Variable) -> int:
    return math.prod(length or 1 for length in getattr(variable.type, "shape", ()))


def _step(node: Apply) -> Step:
    op = node.op
    if isinstance(op, Elemwise) and (function := _elementwise(node)):
        dtype = node.outputs[0].dtype
        return lambda *inputs: (np.asarray(function(*inputs), dtype=dtype),)
    if isinstance(getattr(op, "core_op", None), SortOp) and len(op.inputs_sig[0]) == 1:
        return lambda values: (np.sort(values),)  # of a vector, which PyTensor does row by row
    if _is_product(node):
        return lambda left, right: (_product(left, right),)
    op.prepare_node(node, None, None, "py")

    def perform(*inputs: Any) -> list[Any]:
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, inputs, storage)
        return [cell[0] for cell in storage]

    return perform


def _is_product(node: Apply) -> bool:
    return isinstance(getattr(node.op, "core_op", None), Dot)


def _product(left: Array, right: Array) -> Array:
    """Where one matrix meets a stack, by one call of BLAS, and not by one for each model."""
    if set(right.shape[:-2]) == {1}:
        rows = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        return (rows @ right.reshape(right.shape[-2:])).reshape(*left.shape[:-1], right.shape[-1])
    return _product(right.mT, left.mT).mT if set(left.shape[:-2]) == {1} else left @ right


def _elementwise(node: Apply) -> Callable[..., Any] | None:
    """The NumPy function behind an Elemwise, where calling it directly is safe."""
    op = node.op
    if node.outputs[0].dtype.startswith("float") and not any(
        variable.dtype == node.outputs[0].dtype for variable in node.inputs
    ):
        return None  # NumPy would compute small integers in half precision
    if type(op.scalar_op) in _NUMPY_EQUIVALENTS:
        return _NUMPY_EQUIVALENTS[type(op.scalar_op)]
    op.prepare_node(node, None, None, "py")
    return op.nfunc if op.nfunc and op.nfunc_spec[1:] == (len(node.inputs), 1) else None
