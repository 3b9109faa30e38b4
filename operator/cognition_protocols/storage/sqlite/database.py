"""The embedded store's tables and format version, and its transactions, which run in threads.

Times are Unix milliseconds, except ``changed_at`` and the read times, which are nanoseconds. Large
values have tables of their own, because SQLite rewrites a whole row to update one column.

The other modules have plain functions of a connection, which ``reading`` and ``writing`` turn into
async methods. Writes are serialised, by one thread in this process and by SQLite's lock between
processes, so they need no further locking. Reads see a snapshot, and never wait for a write.
"""

import asyncio
import json
import sqlite3
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection
from typing import Any, Concatenate, Self

from cognition_protocols.base.errors import DependencyError, GraphUnavailable, InputError
from cognition_protocols.traces.files import STORE_FILE_NAME

#: Stored as ``PRAGMA user_version``. A release that changes a table increments it and migrates.
FORMAT_VERSION = 1
#: Stored as ``PRAGMA application_id``, to recognise another program's database.
APPLICATION_ID = int.from_bytes(b"CgPr")

SCHEMA = """
-- A group's id is a hash, so that its tombstone does not reveal the trace or session.
CREATE TABLE groups (id TEXT PRIMARY KEY, rank INTEGER NOT NULL) STRICT, WITHOUT ROWID;
CREATE TABLE tombstones (
  group_id TEXT PRIMARY KEY, forgotten_at INTEGER NOT NULL,
  erased_hashes TEXT NOT NULL, retained_hashes TEXT NOT NULL
) STRICT;
CREATE TABLE chunks (
  group_id TEXT NOT NULL REFERENCES groups ON DELETE CASCADE, digest TEXT NOT NULL,
  size INTEGER NOT NULL, received_at INTEGER NOT NULL, data BLOB NOT NULL,
  UNIQUE (group_id, digest)
) STRICT;
CREATE INDEX chunks_by_age ON chunks (received_at);
CREATE TABLE feeds (
  group_id TEXT REFERENCES groups ON DELETE CASCADE, session_id TEXT,
  PRIMARY KEY (group_id, session_id)
) STRICT, WITHOUT ROWID;
CREATE INDEX feeds_by_session ON feeds (session_id);
CREATE TABLE answers (
  group_id TEXT REFERENCES groups ON DELETE CASCADE, key TEXT, leads INTEGER,
  session_id TEXT NOT NULL, rank INTEGER NOT NULL,
  PRIMARY KEY (group_id, key, leads)
) STRICT, WITHOUT ROWID;
CREATE INDEX answers_by_key ON answers (key, leads);

CREATE TABLE builds (
  session_id TEXT PRIMARY KEY, revision INTEGER NOT NULL DEFAULT 1,
  quiet_at INTEGER, pending_since INTEGER, due_at INTEGER,
  holder TEXT, leased_until INTEGER, lost_lease_count INTEGER, fingerprint TEXT,
  built_revision INTEGER NOT NULL DEFAULT 0, build_count INTEGER NOT NULL DEFAULT 0,
  early_due_at INTEGER NOT NULL DEFAULT 0,
  has_expired INTEGER NOT NULL DEFAULT FALSE, is_withdrawn INTEGER NOT NULL DEFAULT FALSE
) STRICT, WITHOUT ROWID;
CREATE INDEX builds_by_due_time ON builds (due_at) WHERE due_at IS NOT NULL;
CREATE TABLE splits (
  session_id TEXT REFERENCES builds ON DELETE CASCADE, qualified_id TEXT,
  PRIMARY KEY (session_id, qualified_id)
) STRICT, WITHOUT ROWID;

CREATE TABLE sessions (
  session_id TEXT PRIMARY KEY, changed_at INTEGER NOT NULL DEFAULT 0, fingerprint TEXT,
  call_count INTEGER NOT NULL DEFAULT 0, size INTEGER NOT NULL DEFAULT 0,
  received_at INTEGER, refusal TEXT, anchor TEXT, has_expired INTEGER NOT NULL DEFAULT FALSE,
  environment TEXT, split_from TEXT, file_version TEXT
) STRICT, WITHOUT ROWID;
CREATE INDEX sessions_by_age ON sessions (received_at) WHERE received_at IS NOT NULL;
CREATE INDEX sessions_by_split ON sessions (split_from) WHERE split_from IS NOT NULL;
-- `serve --data` does not load these from its paths, whose files may still have them.
CREATE TABLE forgotten_sessions (id_hash TEXT PRIMARY KEY) STRICT, WITHOUT ROWID;
-- `kind` is loaded, received or expired.
CREATE TABLE sources (
  session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, kind TEXT NOT NULL,
  data BLOB NOT NULL, UNIQUE (session_id, kind)
) STRICT;
-- Outlasts the chunks, so that `forget` can give each group a tombstone.
CREATE TABLE session_groups (
  session_id TEXT REFERENCES sessions ON DELETE CASCADE, group_id TEXT,
  PRIMARY KEY (session_id, group_id)
) STRICT, WITHOUT ROWID;

CREATE TABLE analyses (
  session_id TEXT PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
  revision INTEGER NOT NULL DEFAULT 0, due_at INTEGER, is_reanalysis INTEGER NOT NULL,
  failure_count INTEGER NOT NULL DEFAULT 0
) STRICT, WITHOUT ROWID;
CREATE INDEX analyses_by_due_time ON analyses (is_reanalysis, due_at);

-- One row: a hash of the release, prices and harnesses behind all results, or '' if they differ.
CREATE TABLE configuration (id INTEGER PRIMARY KEY CHECK (id = 1), hash TEXT NOT NULL) STRICT;

CREATE TABLE annotations (
  session_id TEXT PRIMARY KEY REFERENCES sessions ON DELETE CASCADE, annotations TEXT NOT NULL
) STRICT;

CREATE TABLE detections (
  session_id TEXT PRIMARY KEY REFERENCES sessions ON DELETE CASCADE, read_at INTEGER NOT NULL,
  protocol_read_times TEXT NOT NULL, without_evaluator TEXT NOT NULL, counted TEXT NOT NULL,
  result TEXT NOT NULL
) STRICT;
-- `earlier_metrics` has the last scored value of each metric that failed in `result`.
CREATE TABLE evaluations (
  session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, protocol TEXT NOT NULL,
  read_at INTEGER, send_at INTEGER, failure TEXT, counted TEXT,
  earlier_metrics TEXT NOT NULL DEFAULT '[]', result TEXT, verdicts TEXT NOT NULL,
  UNIQUE (session_id, protocol)
) STRICT;
CREATE INDEX evaluations_by_send_time ON evaluations (send_at) WHERE send_at IS NOT NULL;

-- These are derived from detections, evaluations and annotations, for filters and scans.
CREATE TABLE results (
  session_id TEXT PRIMARY KEY REFERENCES sessions ON DELETE CASCADE, start_time REAL,
  oldest_read_at INTEGER NOT NULL, version INTEGER NOT NULL, is_stale INTEGER NOT NULL,
  summary TEXT NOT NULL
) STRICT;
CREATE INDEX results_by_time ON results (start_time);
CREATE INDEX results_by_version ON results (version);
CREATE TABLE row_facts (
  session_id TEXT PRIMARY KEY REFERENCES results ON DELETE CASCADE, data BLOB NOT NULL
) STRICT;
-- `kind` is label, agent or protocol. Only a label has a `key`.
CREATE TABLE facets (
  session_id TEXT REFERENCES sessions ON DELETE CASCADE, kind TEXT, key TEXT, value TEXT,
  PRIMARY KEY (session_id, kind, key, value)
) STRICT, WITHOUT ROWID;
CREATE INDEX facets_by_value ON facets (kind, key, value);

CREATE TABLE definitions (
  name TEXT PRIMARY KEY, definition TEXT NOT NULL, is_deleted INTEGER NOT NULL
) STRICT;
-- One row for each deletion whose bytes may remain in the file until the next VACUUM.
-- Ids are never reused, so that one process cannot dequeue a later deletion by another.
CREATE TABLE pending_vacuums (id INTEGER PRIMARY KEY AUTOINCREMENT, due_at INTEGER NOT NULL) STRICT;
"""


_LOCK_TIMEOUT_SECONDS = 30
_READER_COUNT = 4
# FULL syncs each commit to disk. `secure_delete` overwrites deleted rows with zeros.
_PRAGMAS = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;
PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = 67108864;
"""
#: Tests membership in a parameter that ``to_json_array`` encoded.
IN_ARRAY = "IN (SELECT value FROM json_each(?))"


def to_json_array(values: Iterable[object]) -> str:
    return json.dumps(list(values))


def get_time_ms() -> int:
    return time.time_ns() // 1_000_000


def fetch_column(db: Connection, statement: str, *parameters: object) -> list[Any]:
    return [row[0] for row in db.execute(statement, parameters)]


def fetch_value(db: Connection, statement: str, *parameters: object) -> Any:
    """Return the first column of the first row, or None if there is no row."""
    return next(iter(fetch_column(db, statement, *parameters)), None)


class Database:
    """``create`` allows creating the database. Otherwise a missing one raises ``InputError``."""

    def __init__(self, directory: Path, *, create: bool) -> None:
        self.path, self._may_create = directory / STORE_FILE_NAME, create
        self._writer = ThreadPoolExecutor(1, "sqlite-writer")
        self._readers = ThreadPoolExecutor(_READER_COUNT, "sqlite-reader")
        self._connections: dict[threading.Thread, Connection] = {}
        self._open_lock = threading.Lock()

    async def __aenter__(self) -> Self:
        try:
            await self.check()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        def close_connections() -> None:
            self._writer.shutdown()
            for connection in list(self._connections.values()):
                # Ends a scan whose caller was cancelled. It also skips the closing checkpoint.
                if connection.in_transaction:
                    connection.interrupt()
            self._readers.shutdown(cancel_futures=True)
            while self._connections:
                self._connections.popitem()[1].close()

        await asyncio.to_thread(close_connections)

    async def check(self, *, writable: bool = False) -> str:
        await (self.run_write if writable else self.run_read)(self._check_format)
        return f"{self.path} (format {FORMAT_VERSION}, SQLite {sqlite3.sqlite_version})"

    async def run_read[T](self, work: Callable[[Connection], T]) -> T:
        return await asyncio.wrap_future(self._readers.submit(self._run, work, "BEGIN"))

    async def run_write[T](self, work: Callable[[Connection], T]) -> T:
        return await asyncio.wrap_future(self._writer.submit(self._run, work, "BEGIN IMMEDIATE"))

    async def erase_deleted_data(self) -> None:
        """Remove deleted rows from the write-ahead log and, if one is due, run a VACUUM.

        ``secure_delete`` misses the copies that moving a row between pages leaves behind.
        """

        def erase(db: Connection) -> None:
            last_id, due_at = db.execute(
                "SELECT max(id), min(due_at) FROM pending_vacuums"
            ).fetchone()
            if not last_id:
                return
            if is_due := due_at <= get_time_ms():
                db.execute("VACUUM")
            if fetch_value(db, "PRAGMA wal_checkpoint(TRUNCATE)"):
                raise GraphUnavailable(
                    f"deleted data remains in {self.path}-wal, because another process has been "
                    f"reading for over {_LOCK_TIMEOUT_SECONDS} s; try again"
                )
            if is_due:
                db.execute("DELETE FROM pending_vacuums WHERE id <= ?", [last_id])

        await asyncio.wrap_future(self._writer.submit(self._run, erase, None))

    def _run[T](self, work: Callable[[Connection], T], begin_statement: str | None) -> T:
        with self._translate_errors():
            if (thread := threading.current_thread()) not in self._connections:
                with self._open_lock:
                    self._connections[thread] = self._open_connection()
            with self._connections[thread] as db:
                if begin_statement:
                    db.execute(begin_statement)
                return work(db)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.IntegrityError, sqlite3.ProgrammingError:
            raise
        except sqlite3.OperationalError as error:
            raise GraphUnavailable(f"cannot use the store {self.path}: {error}") from error
        except sqlite3.DatabaseError as error:
            raise DependencyError(f"cannot use the store {self.path}: {error}") from error

    def _open_connection(self) -> Connection:
        self._prepare_file()
        db = sqlite3.connect(
            self.path, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            db.row_factory = sqlite3.Row
            is_empty = self._check_format(db)
            db.executescript(_PRAGMAS)
            if is_empty:
                self._create_schema(db)
        except BaseException:
            db.close()
            raise
        return db

    def _prepare_file(self) -> None:
        """Make the file private. SQLite gives its log files the same permissions."""
        try:
            if self._may_create:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                # Opening and closing an existing file would release this process's locks on it.
                with suppress(FileExistsError):
                    self.path.touch(0o600, exist_ok=False)
            if self.path.stat().st_mode & 0o077:
                self.path.chmod(0o600)
        except FileNotFoundError:
            raise InputError(
                f"{self.path.parent} contains no store; `serve --data` or `load --data` creates one"
            ) from None
        except OSError as error:
            raise InputError(f"cannot open the store {self.path}: {error.strerror}") from None

    def _check_format(self, db: Connection) -> bool:
        """Raise ``InputError`` if this release cannot use the file. Return whether it is empty."""
        application_id, version, table_count = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_schema) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if table_count and application_id != APPLICATION_ID:
            raise InputError(f"{self.path} is another program's database; choose another directory")
        if version > FORMAT_VERSION:
            raise InputError(
                f"the store {self.path} has format {version}, and this release reads formats up "
                f"to {FORMAT_VERSION}; upgrade cognition-protocols"
            )
        return not table_count

    def _create_schema(self, db: Connection) -> None:
        with db:
            db.execute("BEGIN IMMEDIATE")
            # Another process may have created it since the first check.
            if self._check_format(db):
                for statement in SCHEMA.split(";\n"):
                    db.execute(statement)
                db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


type _Function[**P, T] = Callable[Concatenate[Connection, P], T]
type _Method[**P, T] = Callable[Concatenate[Database, P], Coroutine[Any, Any, T]]


def reading[**P, T](function: _Function[P, T]) -> _Method[P, T]:
    async def read(database: Database, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await database.run_read(lambda db: function(db, *args, **kwargs))

    return read


def writing[**P, T](function: _Function[P, T]) -> _Method[P, T]:
    async def write(database: Database, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await database.run_write(lambda db: function(db, *args, **kwargs))

    return write
