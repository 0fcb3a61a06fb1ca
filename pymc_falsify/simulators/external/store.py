"""The table of one simulator's runs, in a temporary database, a run store or a checkpoint."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pymc_falsify.database import Database, FileKind
from pymc_falsify.graph.contracts import Array
from pymc_falsify.simulators.external.layout import Layout, read_layout

RUN_STORE = FileKind("run store", application_id=0x50465253, version=1)
#: Rows read at a time, so that a large table is never in memory whole.
_PAGE = 1000

_TABLES = (
    """CREATE TABLE IF NOT EXISTS runs (
        simulator INTEGER, shapes TEXT, dtypes TEXT, parameters BLOB, outputs BLOB, error TEXT,
        generation INTEGER, UNIQUE (simulator, shapes, parameters))""",
    """CREATE TABLE IF NOT EXISTS posteriors (
        simulator INTEGER, subject TEXT, shapes TEXT, parameters BLOB)""",
)
_RUN = "runs.shapes, dtypes, runs.parameters, outputs, error, generation"
# A failure never replaces a finished run.
_ADD = """INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (simulator, shapes, parameters)
    DO UPDATE SET outputs = excluded.outputs, error = excluded.error,
    generation = excluded.generation WHERE runs.outputs IS NULL OR (
    excluded.outputs IS NOT NULL AND runs.generation != excluded.generation)"""


class Run(NamedTuple):
    """Flat `outputs`, which are NaN if the model diverged, and None if the run failed."""

    layout: Layout
    parameters: bytes
    outputs: Array | None = None
    error: str | None = None
    #: In a temporary store, the call that made it.
    generation: int = 0

    @property
    def row(self) -> Array:
        return np.frombuffer(self.parameters, "<f8")

    @property
    def is_finite(self) -> bool:
        return self.outputs is not None and bool(np.isfinite(self.outputs).all())


def packed(row: Array) -> bytes:
    return np.asarray(row, "<f8").tobytes()


class RunStore:
    """The runs of the `simulator`th simulator of a database. Nothing is ever evicted."""

    def __init__(self, database: Database, simulator: int = 0) -> None:
        self.database, self._simulator = database, simulator
        #: Runs that a full disk refused, which go with the next ones.
        self._unsaved: list[tuple[Any, ...]] = []

    @property
    def is_temporary(self) -> bool:
        return self.database.path is None

    def prepare(self) -> None:
        """Make the tables if they are missing, as they are if the file was deleted."""
        with self.database.connected() as connection:
            for table in _TABLES:
                connection.execute(table)
        if self._unsaved:
            self.add([])

    def add(self, runs: Iterable[Run], generation: int = 0) -> None:
        """The runs are on disk when this returns."""
        with self.database.connected():
            for run in runs:
                outputs = None if run.outputs is None else packed(run.outputs)
                where = self._simulator, run.layout.shapes, run.layout.dtypes, run.parameters
                self._unsaved.append((*where, outputs, run.error, generation))
            if self._unsaved:
                self.database.write(_ADD, self._unsaved)
                self._unsaved = []

    def find(self, layout: Layout, wanted: Iterable[bytes]) -> dict[bytes, Run]:
        """Those of the `wanted` parameters that have a finished run."""
        query = (
            f"SELECT {_RUN} FROM runs WHERE simulator = ? AND shapes = ? AND parameters = ? "
            "AND outputs IS NOT NULL"
        )
        with self.database.connected() as connection:
            return {
                key: _run(*row)
                for key in wanted
                for row in connection.execute(query, (self._simulator, layout.shapes, key))
            }

    def pages(self) -> Iterator[list[Run]]:
        """Every run, failed ones too, oldest first."""
        # The plus keeps SQLite from using the index, which would sort the table for each page.
        query = f"SELECT rowid, {_RUN} FROM runs WHERE +simulator = ? AND rowid > ? ORDER BY rowid"
        last = 0
        while rows := self.database.read(f"{query} LIMIT {_PAGE}", self._simulator, last):
            last = rows[-1][0]
            yield [_run(*row[1:]) for row in rows]

    def newest(self) -> list[Run]:
        """The latest finished runs, newest first."""
        query = f"SELECT {_RUN} FROM runs WHERE +simulator = ? AND outputs IS NOT NULL"
        rows = self.database.read(f"{query} ORDER BY rowid DESC LIMIT 50", self._simulator)
        return [_run(*row) for row in rows]

    def mark_posterior(self, subject: str, layout: Layout, parameters: Sequence[bytes]) -> None:
        """Note that these runs lie where the posterior of `subject` is."""
        where = self._simulator, subject, layout.shapes
        with self.database.transaction() as connection:
            connection.execute(
                "DELETE FROM posteriors WHERE simulator = ? AND subject = ? AND shapes = ?", where
            )
            rows = [(*where, key) for key in parameters]
            connection.executemany("INSERT INTO posteriors VALUES (?, ?, ?, ?)", rows)

    def in_posterior(self, subject: str) -> list[Run]:
        """The runs marked for `subject`, and then those for any other, newest first."""
        rows = self.database.read(
            f"SELECT {_RUN} FROM posteriors CROSS JOIN runs USING (simulator, shapes, parameters) "
            "WHERE simulator = ? AND outputs IS NOT NULL "
            "ORDER BY subject = ? DESC, posteriors.rowid DESC LIMIT 50",
            self._simulator,
            subject,
        )
        return [_run(*row) for row in rows]

    def forget_before(self, generation: int) -> None:
        self.database.write("DELETE FROM runs WHERE generation < ?", [(generation,)])


def _run(shapes: str, dtypes: str, parameters: bytes, outputs: bytes | None, *rest: Any) -> Run:
    values = None if outputs is None else np.frombuffer(outputs, "<f8")
    return Run(read_layout(shapes, dtypes), parameters, values, *rest)
