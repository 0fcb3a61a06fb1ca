"""A digest of a model's graph, which changes with any Op, constant or datum in it.

It is the same in every process that has the same libraries. It cannot see inside Python functions,
such as an `External`'s, which are checked by running them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from hashlib import sha256
from numbers import Number
from typing import Any

import numpy as np
import pymc as pm
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort

from pymc_falsify.graph.memo import digest


def model_digest(model: pm.Model) -> str:
    """Of the priors and the terms. `Deterministic`s decide nothing, and are left out."""
    return _graph_digest(model.logp(sum=False), {v: str(v.name) for v in model.value_vars})


def _graph_digest(outputs: Sequence[Variable], inputs: Mapping[Variable, str]) -> str:
    """Each variable's digest is made of its Op's and its inputs', so the nodes' order is moot."""
    known = dict(inputs)

    def of(variable: Variable) -> str:
        if variable not in known:
            held = variable.get_value(borrow=True) if isinstance(variable, SharedVariable) else None
            known[variable] = _describe(variable.data if isinstance(variable, Constant) else held)
        return known[variable]

    for node in toposort(outputs):
        whole = _hashed(_describe(node.op), *map(of, node.inputs))
        known.update({output: f"{whole}.{index}" for index, output in enumerate(node.outputs)})
    return _hashed(*map(of, outputs))


def _describe(value: Any) -> str:
    """Never the `repr` of an unknown object, which may hold its address."""
    parts: Sequence[Any] = ()
    if isinstance(value, Number | str | bytes | slice | np.dtype | None):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return digest(value)
    if isinstance(value, HasInnerGraph):
        names = {variable: str(index) for index, variable in enumerate(value.inner_inputs)}
        parts = [_graph_digest(value.inner_outputs, names)]
    elif isinstance(value, tuple | list):
        parts = value
    elif isinstance(value, Mapping):
        parts = sorted(map(_describe, value.items()))
    elif isinstance(value, set | frozenset):
        parts = sorted(map(_describe, value))
    elif hasattr(value, "tocoo"):
        sparse = value.tocoo()
        parts = [sparse.shape, sparse.row, sparse.col, sparse.data]
    elif is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name) for field in fields(value) if field.compare]
    elif not isinstance(value, type):
        parts = [getattr(value, name, None) for name in getattr(value, "__props__", ())]
    return _hashed(type(value).__qualname__, *map(_describe, parts))


def _hashed(*texts: str) -> str:
    return sha256("\0".join(texts).encode()).hexdigest()
