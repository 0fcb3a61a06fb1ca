"""The sensors' names in a distribution's parameters.

PyMC turns a pandas or xarray parameter into a bare constant, which would apply to the sensors by
position. So PyTensor's conversion of those types is wrapped, to note their labels on the constant.
"""

from collections.abc import Callable
from typing import Any

import pandas as pd
import pymc  # noqa: F401  Its own conversions are registered first.
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.variable import TensorConstant

from pymc_falsify._compat import wrap_tensor_conversion
from pymc_falsify.errors.arrays import is_reordering, labels_of


def labels_in(distribution: Variable) -> tuple[tuple[Any, ...], bool]:
    """The names that its parameters came with, and whether some vary by sensor without any."""
    found = [
        getattr(leaf.tag, "sensor_labels", ())
        for leaf in graph_inputs([distribution])
        if isinstance(leaf, TensorConstant) and leaf.data.shape[-1:] > (1,)
    ]
    labels = max(found, key=len, default=())
    if any(is_reordering(own, labels) for own in found):
        raise ValueError("The parameters of the errors list their sensors in different orders.")
    return labels, bool(labels) and not all(found)


def _noting_labels(convert: Callable[..., Variable]) -> Callable[..., Variable]:
    def converted(values: Any, *args: Any, **kwargs: Any) -> Variable:
        tensor = convert(values, *args, **kwargs)
        tensor.tag.sensor_labels = labels_of(values)
        return tensor

    return converted


for _kind in (pd.Series, pd.DataFrame, xr.DataArray):
    wrap_tensor_conversion(_kind, _noting_labels)
