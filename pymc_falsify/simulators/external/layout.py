"""A simulator's named parameters as one flat vector."""

import json
import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from pymc_falsify.graph.contracts import Array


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
