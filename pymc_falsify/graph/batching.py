"""Evaluate a graph written for one model on many models at once.

Compiling a graph with numba takes seconds, longer than most whole runs. A population is large
enough to hide the interpreter, so the vectorised graph is run node by node with NumPy instead,
in blocks that stay in cache and are spread over threads.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.graph.building import quick_building
from pymc_falsify.graph.contracts import Array, ForwardOp
from pymc_falsify.graph.named_axes import plain
from pymc_falsify.graph.steps import step_of
from pymc_falsify.graph.vectorizing import vectorized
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
        graph = vectorized(inputs, outputs, shared)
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
                    results = step_of(node)(*(self._known[variable] for variable in node.inputs))
                self._known.update(zip(node.outputs, results, strict=True))
            else:
                nodes.append(node)
        last_use = {variable: node for node in nodes for variable in node.inputs}
        self._program = []
        for node in nodes:
            spent = {v for v in node.inputs if last_use[v] is node and v not in graph.outputs}
            self._program.append((step_of(node), node.inputs, node.outputs, spent))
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
            rows = min(
                max(rows - rows % MIN_SIMULATED_ROWS, MIN_SIMULATED_ROWS), MAX_SIMULATED_ROWS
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
    graphs = [pt.as_tensor_variable(plain(output)) for output in outputs]
    if all(isinstance(graph, Constant) for graph in graphs):
        return [np.array(graph.data)[()] for graph in graphs]
    return [value[0] for value in BatchFunction([pt.dscalar()], graphs)(np.zeros(1))]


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
