"""The SQLite files that hold finished work: run stores and checkpoints.

Each commit goes to a write-ahead log, so it survives a killed process without waiting for the
disk. The log is folded into the file, and flushed, about once a second.
"""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

#: A power cut loses no more work than this. Flushing after every quick run would dominate its cost.
FLUSH_SECONDS = 1.0
#: How long to wait while another process writes to a shared file.
BUSY_SECONDS = 60.0
#: Memory for one database, beyond which a temporary one spills to disk. More would be slower, as
#: each commit walks the pages that are held.
CACHE_KIB = 2048


@dataclass(frozen=True)
class FileKind:
    """What a file is for. An `exclusive` one stays locked for as long as it is open."""

    name: str
    application_id: int
    version: int
    exclusive: bool = False


class ForeignFile(ValueError):
    """The file is not of the kind that was asked for."""


class Database:
    """A file that opens when it is needed, in whichever process. With no path it is temporary."""

    def __init__(self, path: str | os.PathLike[str] | None, kind: FileKind) -> None:
        self.path, self.kind = None if path is None else Path(path).expanduser().absolute(), kind
        # A forked child must neither use nor close its parent's connection, so each has its own.
        self._connections: dict[int, sqlite3.Connection] = {}
        weakref.finalize(self, _close_own, self._connections)
        self._locks: dict[int, threading.RLock] = {}
        self._flushed = time.monotonic()
        if self.path is not None and (self.path.is_dir() or not self.path.parent.is_dir()):
            raise ValueError(
                f"The {kind.name} {str(self.path)!r} must be a file in a folder that exists. "
                "Create the folder, or choose another path."
            )

    def read(self, query: str, *values: Any) -> list[Any]:
        with self.connected() as connection:
            return connection.execute(query, values).fetchall()

    def write(self, statement: str, rows: Iterable[Sequence[Any]] = ((),)) -> None:
        """Run `statement` for all of `rows`, or for none."""
        with self.transaction() as connection:
            connection.executemany(statement, rows)

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self.connected() as connection:
            if connection.in_transaction:
                yield connection
                return
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                yield connection
            if self.path is not None and time.monotonic() - self._flushed > FLUSH_SECONDS:
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
                self._flushed = time.monotonic()

    @contextmanager
    def connected(self) -> Iterator[sqlite3.Connection]:
        """The connection, for this thread alone. SQLite's errors leave it as ones that help."""
        with self._lock():
            try:
                if os.getpid() not in self._connections:
                    self._connections[os.getpid()] = self._open()
                yield self._connections[os.getpid()]
            except sqlite3.DatabaseError as error:
                raise self._explained(error) from error

    def close(self) -> None:
        with self._lock():
            _close_own(self._connections)

    def refusal[E: ValueError](self, reason: str, kind: type[E] = ValueError) -> E:  # type: ignore[assignment]
        return kind(
            f"Cannot use the {self.kind.name} {str(self.path)!r}: {reason}. The file was left as "
            "it is. Choose another path, or delete it to start again."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Database, (self.path, self.kind)

    def _lock(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _open(self) -> sqlite3.Connection:
        if self.path is not None and self.path.exists():
            # SQLite would overwrite a file of one byte or none. An empty one is ours only if it
            # is being made, as a shared one may be at any time.
            is_being_made = not self.kind.exclusive or os.path.exists(f"{self.path}-journal")
            if (size := self.path.stat().st_size) == 1 or (size == 0 and not is_being_made):
                raise self.refusal(f"it is not a {self.kind.name}", ForeignFile)
        wait = 0 if self.kind.exclusive else BUSY_SECONDS
        connection = sqlite3.connect(
            self.path or "", timeout=wait, isolation_level=None, check_same_thread=False
        )
        try:
            if self.kind.exclusive:
                connection.execute("PRAGMA locking_mode=EXCLUSIVE")
            connection.execute(f"PRAGMA cache_size=-{CACHE_KIB}")
            self._claim(connection)
            _start_log(connection, wait)
        except BaseException:
            connection.close()
            raise
        return connection

    def _claim(self, connection: sqlite3.Connection) -> None:
        """Label a new file as ours, and refuse any other without writing to it."""
        kind = self.kind
        with connection:
            connection.execute("BEGIN EXCLUSIVE" if kind.exclusive else "BEGIN")
            owner, version, n_tables = connection.execute(
                "SELECT *, (SELECT count(*) FROM sqlite_master) "
                "FROM pragma_application_id, pragma_user_version"
            ).fetchone()
            if not kind.exclusive or owner or n_tables:
                connection.rollback()
            if owner == 0 and not n_tables:
                connection.execute(f"PRAGMA user_version={kind.version}")
                connection.execute(f"PRAGMA application_id={kind.application_id}")
            elif owner != kind.application_id:
                raise self.refusal(f"it is not a {kind.name}", ForeignFile)
            elif version > kind.version:
                raise self.refusal("a newer pymc-falsify wrote it")

    def _explained(self, error: sqlite3.DatabaseError) -> Exception:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            return self.refusal(f"it is not a {self.kind.name}, or it is damaged", ForeignFile)
        if code == sqlite3.SQLITE_BUSY:
            return ValueError(
                f"The {self.kind.name} {str(self.path)!r} is in use by another run. Wait for that "
                "one to end, or choose another path."
            )
        where = f"the {self.kind.name} {str(self.path)!r}" if self.path else "a temporary file"
        return OSError(
            f"Cannot write to {where}: {error}. What it held is kept. Make sure that the disk has "
            "room and that the folder can be written to, then call again."
        )


def _close_own(connections: dict[int, sqlite3.Connection]) -> None:
    if connection := connections.pop(os.getpid(), None):
        connection.close()


def _start_log(connection: sqlite3.Connection, wait: float) -> None:
    """SQLite does not wait for other processes when it changes the journal's mode, so we do."""
    deadline = time.monotonic() + wait
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL").fetchall()
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    connection.execute("PRAGMA synchronous=NORMAL")
