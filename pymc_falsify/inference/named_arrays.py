"""Groups of named arrays in a database, each in NumPy's `.npy` format, with no pickle."""

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from pymc_falsify.database import Database
from pymc_falsify.graph.contracts import Array

# Groups whose names start with a prefix, in a form that uses the index.
_UNDER = "grp >= ? AND grp < ? || char(1114111)"


class NamedArrays:
    def __init__(self, database: Database) -> None:
        self._database = database

    def prepare(self) -> None:
        self._database.read(
            "CREATE TABLE IF NOT EXISTS arrays (grp TEXT, name TEXT, npy BLOB, UNIQUE (grp, name))"
        )

    def holds(self, prefix: str) -> bool:
        query = f"SELECT 1 FROM arrays WHERE {_UNDER} LIMIT 1"
        return bool(self._database.read(query, prefix, prefix))

    def delete(self, prefix: str) -> None:
        self._database.write(f"DELETE FROM arrays WHERE {_UNDER}", [(prefix, prefix)])

    def read(self, group: str) -> dict[str, Array]:
        """In the order in which they were written. A missing group is empty."""
        query = "SELECT name, npy FROM arrays WHERE grp = ? ORDER BY rowid"
        rows = self._database.read(query, group)
        return {name: np.load(io.BytesIO(npy), allow_pickle=False) for name, npy in rows}

    def write(self, group: str, arrays: Mapping[str, Array]) -> None:
        """Replace the group, all at once."""
        rows = [(group, name, _npy(array)) for name, array in arrays.items()]
        with self._database.transaction() as connection:
            connection.execute("DELETE FROM arrays WHERE grp = ?", (group,))
            connection.executemany("INSERT INTO arrays VALUES (?, ?, ?)", rows)

    def read_json(self, group: str) -> Any:
        stored = self.read(group)
        return json.loads(stored["json"].tobytes()) if stored else None

    def write_json(self, group: str, value: Any) -> None:
        text = json.dumps(value, default=lambda array: array.tolist())
        self.write(group, {"json": np.frombuffer(text.encode(), np.uint8)})

    def write_tree(self, group: str, tree: xr.DataTree) -> None:
        """A group for each node's arrays, and one JSON text for their dimensions and attributes."""
        schema = {}
        for path, dataset in tree.to_dict().items():
            schema[path] = dataset.to_dict(data=False)
            arrays = {str(name): variable.values for name, variable in dataset.variables.items()}
            self.write(f"{group}{path}", arrays)
        self.write_json(group, schema)

    def read_tree(self, group: str) -> xr.DataTree | None:
        if (schema := self.read_json(group)) is None:
            return None
        for path, dataset in schema.items():
            arrays = self.read(f"{group}{path}")
            for name, variable in (dataset["coords"] | dataset["data_vars"]).items():
                variable["data"] = arrays[name]
        return xr.DataTree.from_dict({path: xr.Dataset.from_dict(d) for path, d in schema.items()})


def _npy(array: Array) -> bytes:
    file = io.BytesIO()
    np.save(file, array.astype(str) if array.dtype == object else array, allow_pickle=False)
    return file.getvalue()
