"""Tracks which files have changed, and which files must be read together.

A fork, a subagent or a split trace makes a session depend on several files. Each file has *links*:
hashes of the ids that it mentions. Files that share a link, directly or not, form a *group*, and
the sessions of a group depend on no other file.
"""

import hashlib
import os
import sqlite3
import stat
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import finalize

from cognition_protocols.traces.files import STDIN

_SAMPLE_BYTES = 8192
# A second write within the resolution of timestamps may leave them unchanged.
_FINE_RESOLUTION_SECONDS, _COARSE_RESOLUTION_SECONDS = 0.02, 2


class FileVersion(NamedTuple):
    #: A hash of the file's path, status and first and last bytes.
    key: bytes
    #: False if the content may change while ``key`` does not, as for a pipe.
    is_cacheable: bool
    #: The Unix time of its last write, or 0 if that is unknown.
    modified_time: float = 0


class FileIndex:
    """Any thread may use it, but not concurrently.

    A session is *live* until it has not changed for ``quiet_seconds``.
    """

    def __init__(self, quiet_seconds: float = 0) -> None:
        self._quiet_seconds = quiet_seconds
        #: By session id: a hash of its content, and the time at which it becomes quiet.
        self._session_states: dict[str, tuple[bytes, float]] = {}
        #: By file, the earliest time at which one of its live sessions becomes quiet.
        self._due_times: dict[str, float] = {}
        self.versions: dict[str, FileVersion] = {}
        #: The index of each file in the reading order.
        self.positions: dict[str, int] = {}
        #: The changed files whose links are not known yet.
        self.unlinked: set[str] = set()
        #: The files that were removed since ``mark_clean``.
        self.removed: set[str] = set()
        # A union-find structure, with a node for each version of a file. The links of earlier
        # versions are kept: a group that is too large costs only time.
        self._parents: list[int] = []
        self._nodes: dict[str, int] = {}
        self._members: dict[int, set[str]] = {}
        self._dirty_nodes: set[int] = set()
        self._db = sqlite3.connect("", check_same_thread=False)
        # Otherwise each insert writes its statement journal to a file.
        self._db.execute("PRAGMA journal_mode = MEMORY")
        self._db.execute("CREATE TABLE link (hash INTEGER PRIMARY KEY, node INTEGER)")
        finalize(self, self._db.close)

    @property
    def has_changes(self) -> bool:
        return bool(self.unlinked or self.removed or self._dirty_nodes)

    def list_due_files(self) -> list[str]:
        """Return the files to read again, because one of their live sessions has become quiet."""
        return [path for path, due_time in self._due_times.items() if due_time <= time.time()]

    def compute_quiet_time(self, files: Iterable[str]) -> float:
        """Return the Unix time from which no session in ``files`` is live."""
        if not self._quiet_seconds:
            return 0
        return max(self.versions[path].modified_time for path in files) + self._quiet_seconds

    def track_session(self, session_id: str, version: bytes, path: str, quiet_time: float) -> bool:
        """Return whether a session is live. ``quiet_time`` applies only if ``version`` is new."""
        if not self._quiet_seconds:
            return False
        state = self._session_states.get(session_id)
        if not state or state[0] != version:
            state = self._session_states[session_id] = version, quiet_time
        if is_live := time.time() < state[1]:
            self._due_times[path] = min(state[1], self._due_times.get(path, state[1]))
        return is_live

    def set_files(self, files: Sequence[str]) -> None:
        """Replace the list of files, which is in reading order, and check each for changes."""
        self.positions = {path: index for index, path in enumerate(files)}
        for path in self.versions.keys() - self.positions.keys():
            self._detach(path)
            del self.versions[path]
            self.unlinked.discard(path)
            self.removed.add(path)
        self.check_files(files)

    def check_files(self, files: Iterable[str]) -> None:
        for path in self.list_due_files():
            del self._due_times[path]
            if path in self._nodes:
                self._dirty_nodes.add(self._nodes[path])
        for path in files:
            version = _read_version(path)
            if path not in self.versions or version.key != self.versions[path].key:
                self.versions[path] = version
                self.unlinked.add(path)

    def set_links(self, path: str, links: str) -> None:
        """Add ``path`` to the groups that share any of ``links``, a JSON array of integers."""
        self._detach(path)
        self.unlinked.discard(path)
        node = self._nodes[path] = len(self._parents)
        self._parents.append(node)
        self._members[node] = {path}
        self._dirty_nodes.add(node)
        insert = "INSERT OR IGNORE INTO link SELECT value, ? FROM json_each(?)"
        if self._db.execute(insert, (node, links)).rowcount <= links.count(","):
            query = "SELECT DISTINCT node FROM json_each(?) JOIN link ON hash = value"
            for (other_node,) in self._db.execute(query, (links,)):
                self._merge_groups(node, other_node)

    def list_dirty_groups(self) -> list[tuple[str, ...]]:
        """Return the files, in reading order, of each group that changed since ``mark_clean``."""
        groups = (self._members.get(root) for root in set(map(self._find_root, self._dirty_nodes)))
        return [tuple(sorted(group, key=self.positions.__getitem__)) for group in groups if group]

    def mark_clean(self) -> None:
        self._dirty_nodes, self.removed = set(), set()

    def _detach(self, path: str) -> None:
        if (node := self._nodes.pop(path, None)) is not None:
            root = self._find_root(node)
            self._members[root].remove(path)
            if not self._members[root]:
                del self._members[root]
            self._dirty_nodes.add(root)

    def _find_root(self, node: int) -> int:
        while (parent := self._parents[node]) != node:
            self._parents[node], node = self._parents[parent], parent
        return node

    def _merge_groups(self, node: int, other_node: int) -> None:
        roots = {self._find_root(node), self._find_root(other_node)}
        if len(roots) == 2:
            smaller, larger = sorted(roots, key=lambda root: len(self._members.get(root, ())))
            self._parents[smaller] = larger
            self._members[larger] |= self._members.pop(smaller, set())


def _read_version(path: str) -> FileVersion:
    digest = hashlib.sha256(os.fsencode(path))
    if path == STDIN or path.startswith(("/dev/", "/proc/")):
        return FileVersion(digest.digest(), is_cacheable=False)
    try:
        sample, modified_time = _read_sample(path)
    except OSError:
        sample, modified_time = b"", 0
    digest.update(sample)
    if sample.startswith(b"SQLite format 3"):
        # SQLite writes to its write-ahead log first.
        with suppress(OSError):
            log_sample, log_time = _read_sample(f"{os.path.realpath(path)}-wal")
            digest.update(log_sample)
            modified_time = max(modified_time, log_time)
    # The messages of such an opencode session are in other files.
    is_self_contained = not path.rpartition("/")[2].startswith("ses_")
    return FileVersion(digest.digest(), bool(sample) and is_self_contained, modified_time)


def _read_sample(path: str) -> tuple[bytes, float]:
    """Return the first and last bytes and the status of a regular file, and its modification time.

    Other files have no bytes.
    """
    status = os.stat(path)  # noqa: PTH116
    if not stat.S_ISREG(status.st_mode):
        return b"", 0
    is_coarse = status.st_ctime_ns % 10**9 == 0
    resolution = _COARSE_RESOLUTION_SECONDS if is_coarse else _FINE_RESOLUTION_SECONDS
    if 0 <= (age := time.time() - status.st_ctime) < resolution:
        time.sleep(resolution - age)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        offsets = 0, max(status.st_size - _SAMPLE_BYTES, 0)
        content = b"".join(os.pread(descriptor, _SAMPLE_BYTES, offset) for offset in offsets)
    finally:
        os.close(descriptor)
    fields = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return content + repr(fields).encode(), min(status.st_mtime, time.time())
