"""Tables of runs as users have them, matched to the measurements by sensor and by row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_falsify.graph.contracts import Array

#: Numbers in one block of rows. Only a block is ever copied or converted.
BLOCK_ELEMENTS = 2**20
MAX_RUNS = 10**8


@dataclass(frozen=True)
class Runs:
    """Predictions with a row per run, and the measurement that belongs to each column."""

    frame: pd.DataFrame
    #: The frame's column for each measurement.
    columns: Array
    observed: pd.Series
    #: The measurements' labels as they were given, whereas those of `observed` are text.
    sensors: pd.Index

    @classmethod
    def matched(cls, predictions: Any, observed: Any, falsifier: Any) -> Self:
        if not hasattr(falsifier, "scores") or isinstance(falsifier, type):
            raise TypeError(
                f"falsifier must be a rule with its errors, such as pf.ErrorSidak(0.1), not a "
                f"{type(falsifier).__name__}. The order is (predictions, observed, falsifier)."
            )
        frame, measured = as_table(predictions, "predictions"), _as_measurements(observed)
        ours, theirs = names(frame.columns, "predictions"), names(measured.index, "observed")
        named = not is_default(frame.columns), not is_default(measured.index)
        if all(named):
            _require_same_sensors(ours, theirs)
        elif len(ours) != len(theirs):
            raise ValueError(
                f"predictions has {len(ours)} columns but observed has {len(theirs)} values. "
                "Give a row per run and a column per sensor."
            )
        elif set(ours) != set(theirs):
            ours = theirs = ours if named[0] else theirs
        order = falsifier.errors.sensor_order(theirs) if any(named) else theirs
        places = pd.Index(ours).get_indexer(order)
        labels = {str(label): label for label in (*measured.index, *frame.columns)}
        given = pd.Index([labels[name] for name in order], tupleize_cols=False)
        measured = measured.set_axis(theirs)[order]
        falsifier.tabled(np.empty((0, len(order))), measured.to_numpy())
        return cls(frame, places, measured, given)

    def __len__(self) -> int:
        return len(self.frame)

    def take(self, rows: slice | Array) -> Array:
        """These rows as floats, in the order of `observed`."""
        block = self.frame.iloc[rows].to_numpy(dtype=float)
        in_order = (np.diff(self.columns) == 1).all()
        return block if in_order else block[:, self.columns]

    def blocks(self) -> Iterator[tuple[slice, Array]]:
        size = max(1, BLOCK_ELEMENTS // len(self.columns))
        for start in range(0, len(self), size):
            rows = slice(start, start + size)
            yield rows, self.take(rows)


def as_table(values: Any, what: str) -> pd.DataFrame:
    """A frame of real numbers, with NaN for empty cells, that shares the memory of `values`."""
    if isinstance(values, xr.Dataset):
        values = {name: array.to_pandas() for name, array in values.items()}
    elif hasattr(values, "to_pandas") and len(values.shape) in (1, 2):  # xarray, Polars, Arrow
        values = values.to_pandas()
    elif isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    try:
        frame = pd.DataFrame(values, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{what} must be a table with a row per run and a column per quantity: {error}"
        ) from None
    if frame.empty:
        raise ValueError(f"{what} is empty: it has shape {frame.shape}.")
    if len(frame) > MAX_RUNS:
        raise ValueError(f"{what} has {len(frame):,} rows, and the limit is {MAX_RUNS:,}.")
    frame = frame.copy(deep=False)
    for place, dtype in enumerate(frame.dtypes):
        if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf":
            column = f"Column {str(frame.columns[place])!r} of {what}"
            frame.isetitem(place, _numbers(frame.iloc[:, place], column, "in row"))
    return frame


def rows_like(frame: pd.DataFrame, runs: pd.Index, what: str, by_label: bool) -> pd.DataFrame:
    """The row of `frame` for each of the `runs`: by label where both have labels, else in order."""
    if by_label and not frame.index.equals(runs):
        unlabelled = is_default(frame.index) or is_default(runs)
        if frame.index.is_unique and not (is_default(runs) and len(frame) != len(runs)):
            places = frame.index.get_indexer(runs)
            if (places >= 0).all():
                return frame.iloc[places]
            if not unlabelled:
                raise ValueError(f"{what} has no row for the runs {_listed(runs[places < 0])}.")
        elif not unlabelled:
            raise ValueError(
                f"{what} repeats the row labels {_listed(frame.index[frame.index.duplicated()])}, "
                "so its rows cannot be matched to those of predictions."
            )
    if len(frame) != len(runs):
        raise ValueError(f"{what} has {len(frame):,} rows but there are {len(runs):,} runs.")
    return frame


def has_row_labels(values: Any) -> bool:
    first = next(iter(values.values()), None) if isinstance(values, Mapping) else values
    return isinstance(first, pd.DataFrame | pd.Series | xr.DataArray)


def is_default(labels: pd.Index) -> bool:
    """Whether the labels only count from 0."""
    return labels.dtype.kind in "iu" and labels.equals(pd.RangeIndex(len(labels)))


def names(labels: pd.Index, what: str) -> list[str]:
    """As text, since a file gives the sensor 3 as a number in one place and as text in another."""
    texts = pd.Index([str(label) for label in labels])
    if not texts.is_unique:
        raise ValueError(
            f"{what} has the names {_listed(texts[texts.duplicated()].unique())} more than once. "
            "Give each its own name."
        )
    return list(texts)


def storable(labels: pd.Index) -> pd.Index:
    """Row labels that netCDF can hold: numbers and dates as they are, anything else as text."""
    if isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "iufM":
        return labels
    if labels.inferred_type == "integer" and not labels.hasnans:
        return labels.astype("int64")
    return pd.Index([str(label) for label in labels], dtype=object)


def _as_measurements(observed: Any) -> pd.Series:
    if isinstance(observed, xr.Dataset):
        observed = observed.to_dataarray()
    if isinstance(observed, Mapping):
        observed = pd.Series(observed, dtype=object)
    elif isinstance(observed, xr.DataArray) and observed.ndim in (1, 2):
        observed = observed.to_pandas()
    elif isinstance(observed, np.ma.MaskedArray):
        observed = np.ma.filled(observed.astype(float), np.nan)
    if not isinstance(observed, pd.Series):
        shape = np.shape(observed)
        if len(shape) > 2 or (len(shape) == 2 and 1 not in shape):
            raise ValueError(
                f"observed has shape {shape}, but needs one value per column of predictions. "
                "Give each load case or repeat its own column there."
            )
        if isinstance(observed, pd.DataFrame):
            observed = observed.iloc[0] if len(observed) == 1 else observed.iloc[:, 0]
        else:
            observed = pd.Series(np.ravel(observed))
    return pd.Series(_numbers(observed, "observed", "at"), observed.index)


def _numbers(values: pd.Series, what: str, at: str) -> Array:
    if values.dtype.kind in "cmM":
        raise ValueError(f"{what} holds {values.dtype}, not real numbers.")
    if values.dtype.kind in "biuf":
        return values.to_numpy(dtype=float, na_value=np.nan)
    cells = values.astype(object)
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    for label, cell in cells[np.isnan(numbers) & cells.notna().to_numpy()].items():
        if str(cell).strip().lower() not in ("", "nan"):
            raise ValueError(
                f"{what} has {cell!r} {at} {str(label)!r}, which is not a number. "
                "Correct it, or leave it empty if there is no value."
            )
    return numbers


def _require_same_sensors(predicted: list[str], measured: list[str]) -> None:
    problems = []
    if only := list(pd.Index(measured).difference(predicted, sort=False)):
        problems.append(f"observed has {_listed(only)}, which predictions lacks.")
    if only := list(pd.Index(predicted).difference(measured, sort=False)):
        problems.append(
            f"predictions has {_listed(only)}, which observed lacks. Leave such a column out, "
            "or give NaN as its measurement, as observed.reindex(predictions.columns) does."
        )
    if problems:
        raise ValueError(f"Sensors are matched by name, and {' Also, '.join(problems)}")


def _listed(labels: Sequence[Any] | pd.Index) -> str:
    more = f" and {len(labels) - 10:,} more" if len(labels) > 10 else ""
    return f"{pd.Index(labels[:10]).tolist()}{more}"
