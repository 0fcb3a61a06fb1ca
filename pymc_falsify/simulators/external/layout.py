"""A simulator's named parameters as one flat vector."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import Shape, known_shape
from pymc_falsify.graph.named_axes import plain


@dataclass(frozen=True)
class Layout:
    """The name, shape and dtype of each parameter in a flat vector."""

    fields: tuple[tuple[str, tuple[int, ...], str], ...]

    @cached_property
    def shapes(self) -> str:
        """The names and shapes as text. Equal parameters are the same run, whatever the dtypes."""
        return json.dumps([field[:2] for field in self.fields])

    @cached_property
    def dtypes(self) -> str:
        return " ".join(field[2] for field in self.fields)

    def unpack(self, row: Array) -> dict[str, Any]:
        """Python numbers and fresh arrays. Discrete parameters are integers again."""
        params, start = {}, 0
        for name, shape, dtype in self.fields:
            stop = start + math.prod(shape)
            value = row[start:stop].reshape(shape).astype(float if "float" in dtype else int)
            params[name], start = value if shape else value.item(), stop
        return params

    def columns(self) -> dict[str, type]:
        """A label and a type for each entry of the vector."""
        return {
            label: float if "float" in dtype else int
            for name, shape, dtype in self.fields
            for label in labels(name, shape)
        }

    def describe(self, row: Array) -> str:
        return ", ".join(f"{name}={value!s:.60}" for name, value in self.unpack(row).items())


@cache
def read_layout(shapes: str, dtypes: str) -> Layout:
    pairs = zip(json.loads(shapes), dtypes.split(), strict=True)
    return Layout(tuple((name, tuple(shape), dtype) for (name, shape), dtype in pairs))


def labels(name: str, shape: tuple[int, ...]) -> list[str]:
    """`k` for a number, and `k[0]`, `k[1]` or `k[0, 0]` for the entries of an array."""
    return [f"{name}{list(index) or ''}" for index in np.ndindex(shape)]


def flat_tensors(params: Mapping[str, Any]) -> tuple[Layout, TensorVariable]:
    """Symbolic parameters as one vector."""
    tensors = {name: _as_tensor(params[name]) for name in sorted(params)}
    shapes = {name: _shape_of(name, tensor) for name, tensor in tensors.items()}
    layout = Layout(tuple((name, shapes[name], t.dtype) for name, t in tensors.items()))
    flat = [t.astype("float64").reshape((math.prod(shapes[n]),)) for n, t in tensors.items()]
    return layout, pt.concatenate(flat)


def flat_arrays(
    params: Mapping[str, Any], known_shapes: Mapping[str, Shape], simulator: str
) -> tuple[Layout, Array]:
    """Numerical parameters as vectors, whose leading axes are those of the runs."""
    arrays = {name: np.asarray(params[name]) for name in sorted(params)}
    shapes = {name: known_shapes.get(name, ()) for name in arrays}
    leading = {}
    for name, array in arrays.items():
        split = array.ndim - len(shapes[name])
        if array.dtype.kind not in "biuf" or split < 0 or array.shape[split:] != shapes[name]:
            raise ValueError(
                f"{name} must be numbers whose shape ends in {shapes[name]}, "
                f"not {array.dtype} of shape {array.shape}."
            )
        leading[name] = array.shape[:split]
    try:
        batch = np.broadcast_shapes(*leading.values())
    except ValueError:
        raise ValueError(
            f"The parameters' shapes {leading} do not broadcast. If one is an array that "
            f"{simulator} takes whole, give its shape in param_shapes."
        ) from None
    columns = [
        np.broadcast_to(array, batch + shapes[name]).reshape(*batch, math.prod(shapes[name]))
        for name, array in arrays.items()
    ]
    layout = Layout(tuple((name, shapes[name], a.dtype.name) for name, a in arrays.items()))
    return layout, np.concatenate(columns, axis=-1, dtype=float)


def _as_tensor(value: Any) -> TensorVariable:
    # By way of NumPy, or PyTensor would store 0.5 in single precision.
    return pt.as_tensor_variable(np.asarray(value) if np.isscalar(value) else plain(value))


def _shape_of(name: str, tensor: TensorVariable) -> Shape:
    if None in (shape := known_shape(tensor)):
        raise ValueError(f"The shape of {name} is unknown. Use pt.specify_shape on it.")
    return shape  # type: ignore[return-value]
