"""A table of runs before any measurement: its candidate sensors, classes and target."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from pymc_falsify.graph.contracts import Array
from pymc_falsify.tables import columns

#: Rows that tell one column from another, in `Candidates.canonical_order`.
N_IDENTIFYING_ROWS = 1000


@dataclass(frozen=True)
class Candidates:
    #: The runs of all classes, and the table's column for each entry of the errors.
    table: Array
    order: Array
    #: The rows that hold no NaN, and among them those that can stand for the truth.
    finished: Array
    finite: Array
    #: Each sensor's name, and its columns in the order of the errors.
    sensors: list[Hashable]
    members: list[Array]
    #: The columns in an order that neither their units nor their places in the table decide.
    canonical_order: Array
    #: A value for each row.
    classes: Array
    target: Array | None

    @classmethod
    def of(cls, predictions: Any, errors: Any, target: Any, groups: Any) -> Self:
        by_class = isinstance(predictions, Mapping) and any(map(_is_table, predictions.values()))
        given = dict(predictions) if by_class else {None: predictions}
        frames = [columns.as_table(table, "predictions") for table in given.values()]
        labels = frames[0].columns
        tables = [_like(frame, labels, name) for name, frame in zip(given, frames, strict=True)]
        table = tables[0] if len(tables) == 1 else np.concatenate(tables)
        order = np.arange(len(labels))
        if not columns.is_default(labels) and len(errors.labels) > 1:
            names = [str(label) for label in labels]
            if (own := errors.sensor_order(names)) != names:
                order = pd.Index(names).get_indexer(own)
        errors.check_fits((len(labels),))

        size = max(1, columns.BLOCK_ELEMENTS // len(labels))
        blocks = [table[start : start + size] for start in range(0, len(table), size)]
        finished = np.flatnonzero(np.concatenate([~np.isnan(b).any(axis=1) for b in blocks]))
        finite = np.flatnonzero(np.concatenate([np.isfinite(b).all(axis=1) for b in blocks]))
        classes = np.repeat(np.arange(len(tables)), list(map(len, tables)))
        if len(np.unique(classes[finite])) < len(tables):
            raise ValueError(
                "Every run of a table has NaN or infinity somewhere, so none can stand for the "
                "truth. Leave out the columns that were not computed."
            )
        values = None if target is None else _target(target, given, frames)
        if values is not None and not np.isfinite(values[finite]).all():
            raise ValueError("target is NaN or infinite for a finished run. Give each a value.")

        sample = table[finite[:N_IDENTIFYING_ROWS]][:, order].astype(float)
        canonical = _canonical_order(sample, labels[order])
        owners = _owners(labels[order], groups)
        members: dict[Hashable, list[int]] = {}
        for column in canonical:
            members.setdefault(owners[column], []).append(column)
        own_columns = [np.array(own) for own in members.values()]
        return cls(
            table, order, finished, finite, list(members), own_columns, canonical, classes, values
        )

    @property
    def n_classes(self) -> int:
        return int(self.classes[-1]) + 1

    def take(self, rows: Array) -> Array:
        block = self.table[rows].astype(float, copy=False)
        return block if (np.diff(self.order) == 1).all() else block[:, self.order]

    def columns_of(self, layout: tuple[int, ...]) -> Array:
        return np.concatenate([np.zeros(0, int), *(self.members[sensor] for sensor in layout)])

    def places(self, names: Any, what: str) -> list[int]:
        """The numbers of these sensors."""
        known = {str(name): place for place, name in enumerate(self.sensors)}
        if unknown := [name for name in names if str(name) not in known]:
            raise ValueError(f"{what} names {unknown[:10]}, which predictions has no sensor for.")
        return [known[str(name)] for name in names]

    def per_sensor(self, values: Any, what: str) -> Array:
        """From one number, numbers by name, or numbers in the table's order. NaN where absent."""
        found = np.full(len(self.sensors), np.nan)
        if isinstance(values, Mapping | pd.Series):
            found[self.places(list(values.keys()), what)] = [value for _, value in values.items()]
        elif np.shape(values) in ((), found.shape):
            found[np.argsort([self.order[own].min() for own in self.members])] = values
        else:
            raise ValueError(f"{what} has {np.size(values)} values for {len(found)} sensors.")
        return found


def _is_table(values: Any) -> bool:
    return isinstance(values, Mapping) or np.ndim(values) == 2


def _like(frame: pd.DataFrame, labels: pd.Index, name: Any) -> Array:
    """A class's table, with its columns in the order of the first class's."""
    if not frame.columns.equals(labels):
        if not frame.columns.is_unique or len(frame.columns.symmetric_difference(labels)):
            raise ValueError(
                f"Class {name!r} has other columns than the first class. Give all the same sensors."
            )
        frame = frame[labels]
    return frame.to_numpy(dtype=np.float32 if (frame.dtypes == np.float32).all() else float)


def _target(target: Any, given: dict[Any, Any], frames: list[pd.DataFrame]) -> Array:
    if None in given:
        target = {None: target}
    elif not isinstance(target, Mapping) or set(target) != set(given):
        raise ValueError(f"target must be a dict with values for each of {list(given)}.")
    found = []
    for (name, table), frame in zip(given.items(), frames, strict=True):
        if (
            np.isscalar(target[name])
            or (own := columns.as_table(target[name], "target")).shape[1] > 1
        ):
            raise ValueError("target must hold one number per run, such as its peak stress.")
        by_label = columns.has_row_labels(table) and columns.has_row_labels(target[name])
        found.append(columns.rows_like(own, frame.index, "target", by_label).to_numpy(float)[:, 0])
    return np.concatenate(found)


def _owners(labels: pd.Index, groups: Any) -> list[Hashable]:
    """The sensor that each column belongs to."""
    if groups is not None:
        owner = {column: sensor for sensor, own in groups.items() for column in own}
        if len(owner) < sum(map(len, groups.values())) or set(owner) - set(labels):
            raise ValueError("groups must map each sensor to columns of predictions, each once.")
        return [owner.get(label, label) for label in labels]
    if isinstance(labels, pd.MultiIndex):
        return labels.get_level_values("sensor" if "sensor" in labels.names else 0).tolist()
    return labels.tolist()


def _canonical_order(sample: Array, labels: pd.Index) -> Array:
    """By each column's correlation with fixed random numbers, and then by name."""
    centred = sample - sample.mean(axis=0)
    length = np.where(np.ptp(sample, axis=0) > 0, np.linalg.norm(centred, axis=0), np.inf)
    key = np.random.default_rng(0).normal(size=len(sample)) @ centred / length
    return np.lexsort([np.array([str(label) for label in labels]), np.abs(key).round(6)])
