"""Numbers and shapes as users give them."""

from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.variable import TensorVariable

from pymc_falsify._compat import resolve_shapes
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array

type Shape = tuple[int, ...]


def as_floats(values: Any, name: str) -> Array:
    """A float array with NaN where `values` is masked. A float array is not copied."""
    try:
        if isinstance(values, Variable):
            values = values.data if isinstance(values, Constant) else evaluate(values)[0]
        elif isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(float), np.nan)
        elif hasattr(values, "iloc") and np.asarray(values[:1]).dtype == object:
            values = values.to_numpy(dtype=object, na_value=np.nan)
        array = np.asarray(values)
        if array.dtype.kind in "mM":
            raise TypeError("it holds dates or durations. Convert them to seconds, say")
        if array.dtype.kind == "c":
            raise TypeError("it is complex")
        return array if array.dtype.kind == "f" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be real numbers: {error}.") from None


def is_data(*variables: Variable) -> bool:
    """Whether graphs are built from constants and `pm.Data` alone."""
    return all(
        isinstance(leaf, Constant)
        or (isinstance(leaf, SharedVariable) and hasattr(leaf.type, "shape"))
        for leaf in graph_inputs(variables)
    )


def known_shape(variable: TensorVariable) -> tuple[int | None, ...]:
    """The shape under the present `pm.Data`, with None where only a run could tell."""
    if None not in variable.type.shape:
        return variable.type.shape
    lengths = resolve_shapes(list(variable.shape))
    return tuple(int(evaluate(length)[0]) if is_data(length) else None for length in lengths)


def check_prob(prob: float) -> None:
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, not {prob}.")
