"""Predictions and measurements as users have them, made into arrays of matching shape."""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import Shape, as_floats, is_data, known_shape

MAX_MEASUREMENTS = 10_000_000


def as_measurements(observed: Any) -> Array:
    """Checked measurements, with NaN for the missing ones."""
    values = as_floats(observed, "observed")
    if values.size > MAX_MEASUREMENTS:
        raise ValueError(
            f"observed has {values.size:,} values, and a term takes at most "
            f"{MAX_MEASUREMENTS:,}. Thin the record, or falsify on features of it."
        )
    if np.isinf(values).any():
        raise ValueError(
            f"observed{np.argwhere(np.isinf(values))[0].tolist()} is infinite. "
            "Write NaN for a missing measurement."
        )
    if np.isnan(values).all():
        raise ValueError(
            "observed is empty, or every measurement in it is missing (NaN): "
            "there is nothing to test a model against."
        )
    return values.astype(float)


def match_table(prediction: Any, observed: Any) -> tuple[Array, Array, Shape]:
    """Predictions with one leading axis of models, the measurements, and the models' own shape."""
    table = as_floats(_in_order_of(prediction, observed), "prediction")
    measured = as_measurements(observed)

    def ends_with(array: Array, shape: Shape) -> bool:
        return array.ndim >= len(shape) and array.shape[array.ndim - len(shape) :] == shape

    if not ends_with(table, measured.shape):
        if measured.shape[-1] == 1 and measured.ndim > 1 and ends_with(table, measured.shape[:-1]):
            measured = measured[..., 0]
        elif ends_with(table, (*measured.shape, 1)):
            table = table[..., 0]
        elif table.ndim == 0 and measured.size == 1:
            measured = measured.reshape(())
        else:
            raise ValueError(
                f"prediction has shape {table.shape}, which does not end in the shape of "
                f"observed, {measured.shape}. Put models first and measurements last."
            )
    models = table.shape[: table.ndim - measured.ndim]
    return table.reshape(-1, *measured.shape), measured, models


def labels_of(values: Any) -> tuple[Any, ...]:
    """The sensors' names along the last axis of a pandas or xarray object, or nothing."""
    if hasattr(values, "iloc"):
        return () if isinstance(values.axes[-1], pd.RangeIndex) else tuple(values.axes[-1])
    dims = getattr(values, "dims", ())
    return tuple(getattr(values, "indexes", {}).get(dims[-1], ())) if dims else ()


def is_reordering(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    """Whether both name the same sensors, in another order."""
    distinct = len(set(first)) == len(first) == len(second)
    return distinct and first != second and set(first) == set(second)


def _in_order_of(prediction: Any, observed: Any) -> Any:
    """A labelled table with its axes and sensors in the order of `observed`."""
    dims = [dim for dim in getattr(observed, "dims", ()) if not str(dim).startswith("dim_")]
    if dims and set(dims) <= set(getattr(prediction, "dims", ())):
        prediction = prediction.transpose(..., *dims)
    if not (ours := labels_of(prediction)) or not is_reordering(ours, labels_of(observed)):
        return prediction
    position = {label: index for index, label in enumerate(ours)}
    order = [position[label] for label in labels_of(observed)]
    return as_floats(prediction, "prediction")[..., order]


def match_graphs(prediction: Any, observed: Any) -> tuple[TensorVariable, TensorVariable]:
    """One model's prediction and the measurements, as float64 graphs of one shape."""
    if not isinstance(observed, Variable):
        # A constant, because PyMC would impute the NaNs of an array.
        observed = pt.constant(as_measurements(observed))
    elif is_data(observed):
        as_measurements(observed)
    if hasattr(prediction, "__array__") and not isinstance(prediction, Variable):
        prediction = as_floats(prediction, "prediction")
    prediction = pt.as_tensor_variable(prediction).astype("float64")
    observed = observed.astype("float64")
    ours, theirs = known_shape(prediction), known_shape(observed)
    mismatch = (
        f"The prediction has shape {ours} but observed has shape {theirs}. "
        "Predict one value for each measurement."
    )
    if prediction.ndim == 0 and observed.ndim:
        return pt.broadcast_to(prediction, observed.shape), observed
    if prediction.ndim == observed.ndim + 1 and ours[-1] == 1:
        prediction, ours = prediction[..., 0], ours[:-1]
    elif observed.ndim == prediction.ndim + 1 and theirs[-1] == 1:
        theirs = theirs[:-1]
        column = observed
        observed = pt.constant(column.data[..., 0]) if hasattr(column, "data") else column[..., 0]
    if len(ours) != len(theirs) or any(
        a != b for a, b in zip(ours, theirs, strict=True) if None not in (a, b)
    ):
        raise ValueError(mismatch)
    return prediction, observed


def with_shape_of(prediction: TensorVariable, observed: TensorVariable) -> TensorVariable:
    """`prediction`, checked at run time where `pm.set_data` can change either shape."""
    if prediction.type.shape == observed.type.shape and None not in observed.type.shape:
        return prediction
    check = CheckAndRaise(
        ValueError, "The prediction and observed differ in shape. Give both the new size."
    )
    return check(prediction, pt.eq(prediction.shape, observed.shape).all())
