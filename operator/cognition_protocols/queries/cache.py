"""The on-disk cache of what was computed from files.

A result can quote its conversation, so each value is encrypted with its key. Keys are hashes of the
input and are never stored: a value can be read only by somebody who has that input. Any entry may
be missing at any time, so an unusable cache costs time and never causes an error.
"""

import hashlib
import logging
import os
import sqlite3
import sys
import time
from collections.abc import Collection, Iterator
from compression import zstd
from contextlib import contextmanager, suppress
from importlib.metadata import EntryPoint
from importlib.util import find_spec
from threading import Lock

from pydantic import Field, PositiveInt
lazy import platformdirs
lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from cognition_protocols.base.settings import MIB, Settings

logger = logging.getLogger(__name__)

_SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS entry (id BLOB UNIQUE, last_used_day INTEGER, body BLOB);
CREATE INDEX IF NOT EXISTS entry_last_used ON entry (last_used_day);
"""
_USED_BYTES = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_EVICT = """
DELETE FROM entry WHERE rowid IN (
  SELECT rowid FROM entry ORDER BY last_used_day, rowid LIMIT (SELECT count(*) / 8 + 1 FROM entry)
)
"""
_LOCK_TIMEOUT_SECONDS = 2
# Writes are batched, so that the lock is held briefly and seldom.
_BATCH_BYTES, _BATCH_ROWS = MIB, 1000
_NONCE_BYTES = 12
_DAY_SECONDS = 24 * 3600


class CacheSettings(Settings):
    """The cache of results from files."""

    cache_max_bytes: PositiveInt = Field(
        256 * MIB, description="Above this size, the least recently used entries are deleted."
    )


class Cache:
    """Maps 32-byte keys to bytes. This base class stores nothing."""

    is_enabled = False

    def get(self, key: bytes) -> bytes | None:
        return None

    def put(self, key: bytes, value: bytes) -> None:
        pass

    def close(self) -> None:
        pass


class DiskCache(Cache):
    """Several processes may share it, and several threads an instance."""

    is_enabled = True

    def __init__(self, *, is_shared: bool = True) -> None:
        """Unless ``is_shared``, use a temporary file that is removed however the process ends."""
        self._path = None
        with suppress(RuntimeError):  # A container's user may have no home directory.
            directory = platformdirs.user_cache_path("cognition-protocols") / "results"
            self._path = directory / "cache-1.db" if is_shared else None
        self._max_bytes = CacheSettings.load().cache_max_bytes
        self._today = int(time.time() // _DAY_SECONDS)
        self._pending_bodies: dict[bytes, bytes] = {}
        self._pending_bytes = 0
        self._used_ids: list[bytes] = []
        self._lock = Lock()
        self._db: sqlite3.Connection | None = None
        with self._handle_errors():
            self._connect()

    def get(self, key: bytes) -> bytes | None:
        entry_id = _compute_entry_id(key)
        with self._lock:
            body = self._pending_bodies.get(entry_id) or self._select_body(entry_id)
        if not isinstance(body, bytes):
            return None
        try:
            compressed = AESGCM(key).decrypt(body[:_NONCE_BYTES], body[_NONCE_BYTES:], None)
        except InvalidTag, ValueError:
            return None
        return zstd.decompress(compressed)

    def put(self, key: bytes, value: bytes) -> None:
        nonce = os.urandom(_NONCE_BYTES)
        body = nonce + AESGCM(key).encrypt(nonce, zstd.compress(value, 1), None)
        with self._lock:
            self._pending_bodies[_compute_entry_id(key)] = body
            self._pending_bytes += len(body)
            if self._pending_bytes > _BATCH_BYTES or len(self._pending_bodies) > _BATCH_ROWS:
                self._flush()

    def close(self) -> None:
        with self._lock:
            self._flush()
            self._disconnect()

    def _select_body(self, entry_id: bytes) -> object:
        if len(self._used_ids) > _BATCH_ROWS:
            self._flush()
        with self._handle_errors():
            query = "SELECT last_used_day, body FROM entry WHERE id = ?"
            for day, body in self._db.execute(query, (entry_id,)).fetchall() if self._db else ():
                if day != self._today:
                    self._used_ids.append(entry_id)
                return body
        return None

    def _flush(self) -> None:
        bodies, used_ids = self._pending_bodies, self._used_ids
        self._pending_bodies, self._pending_bytes, self._used_ids = {}, 0, []
        if not (self._db and (bodies or used_ids)):
            return
        with self._handle_errors(), self._db as db:
            db.executemany(
                "UPDATE entry SET last_used_day = ? WHERE id = ?",
                ((self._today, entry_id) for entry_id in used_ids),
            )
            db.executemany(
                "REPLACE INTO entry VALUES (?, ?, ?)",
                ((entry_id, self._today, body) for entry_id, body in bodies.items()),
            )
            while db.execute(_USED_BYTES).fetchone()[0] > self._max_bytes:
                if not db.execute(_EVICT).rowcount:
                    break

    def _connect(self) -> None:
        if self._path:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._path.parent.stat().st_uid != os.getuid():
                raise PermissionError(f"{self._path.parent} belongs to another user")
            self._path.parent.chmod(0o700)
            # Closing a descriptor would release the locks of this process's other connections.
            with suppress(FileExistsError):
                self._path.touch(mode=0o600, exist_ok=False)
        self._db = sqlite3.connect(
            self._path or "", timeout=_LOCK_TIMEOUT_SECONDS, check_same_thread=False
        )
        # A new file returns the space of deleted entries to the file system.
        if not self._db.execute("PRAGMA page_count").fetchone()[0]:
            self._db.execute("PRAGMA auto_vacuum = FULL")
        self._db.executescript(_SCHEMA)

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
        self._db = None

    @contextmanager
    def _handle_errors(self) -> Iterator[None]:
        """Replace a damaged file. After any other error, continue without the cache."""
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            logger.debug("cannot use the cache %s: %r", self._path, error)
            self._disconnect()
            name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
            is_damaged = name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR"))
            if self._path and is_damaged and not isinstance(error, OSError):
                try:
                    self._path.unlink(missing_ok=True)
                    self._connect()
                except sqlite3.Error, OSError:
                    self._disconnect()


def _compute_entry_id(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()[:16]


def compute_key(*parts: object) -> bytes:
    """Return a cache key for ``parts``, whose ``repr`` must identify their values."""
    return hashlib.sha256(ascii(parts).encode()).digest()


def compute_installation_key(plugins: Collection[EntryPoint]) -> bytes:
    """Return a key for the interpreter, the installed releases, and our and the plugins' files.

    A version number is not enough, because the code of an editable install changes without it.
    """
    targets = sorted((plugin.group, plugin.name, plugin.value) for plugin in plugins)
    packages = {"cognition_protocols", *(plugin.module.partition(".")[0] for plugin in plugins)}
    releases: list[str] = []
    for directory in filter(None, sys.path):
        with suppress(OSError):
            releases += (name for name in os.listdir(directory) if name.endswith("-info"))  # noqa: PTH208
    files = sorted(file for package in packages for file in _iter_package_files(package))
    return compute_key(sys.version, sorted(releases), targets, files)


def _iter_package_files(package: str) -> Iterator[tuple[str, int, int]]:
    """Yield the path, size and modification time of each file of ``package``."""
    with suppress(ImportError, ValueError):
        if not (spec := find_spec(package)):
            return
        paths = [spec.origin] if spec.origin else []
        for root in spec.submodule_search_locations or ():
            for directory, subdirectories, names in os.walk(root):
                subdirectories[:] = (name for name in subdirectories if name != "__pycache__")
                paths += (f"{directory}/{name}" for name in names)
        for path in paths:
            with suppress(OSError):
                status = os.stat(path)  # noqa: PTH116
                yield path, status.st_size, status.st_mtime_ns
