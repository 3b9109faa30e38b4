"""Reads the groups of files that have changed, and takes the others' results from the cache.

The cache has three kinds of entry:

- By a file's version: its links.
- By the versions of a group's files: a ``SessionRecord`` for each of its sessions.
- By a session's content: its result. So a file with many sessions is read again when one of them
  changes, but only that one is analysed.

If there are many sessions to read, workers take each from the spool to its result. They key the
only session of a group by that group, which saves hashing its content.
"""

import hashlib
import math
import pickle
import sqlite3
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from functools import cached_property, partial
from itertools import count
from threading import Lock
from types import SimpleNamespace
from typing import NamedTuple, cast

from msgspec import Struct, field

from cognition_protocols.analysis.labels import LabelSettings, compute_labels
from cognition_protocols.analysis.memory import estimate_recorded_bytes
from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.base.errors import Error, InputError
from cognition_protocols.base.settings import MIB, Limits
from cognition_protocols.queries.cache import Cache, compute_key
from cognition_protocols.queries.file_index import FileIndex
from cognition_protocols.results.filters import Selection
from cognition_protocols.results.model import SessionResult, to_datetime
from cognition_protocols.session import Session
from cognition_protocols.session.model import EARLIEST_DATE, is_in_future
from cognition_protocols.traces.spill import (
    SpillFile,
    SpillLocation,
    build_disk_error,
    read_spilled_value,
)
lazy from cognition_protocols.traces.reading import SessionLoader, SessionReader
lazy from cognition_protocols.traces.spool import SpooledSession, encode_links
lazy from cognition_protocols.traces.workers import Task, WorkerContext

_RECORDS_PER_ENTRY = 256
_DAY_SECONDS = 24 * 3600
# Starting a worker takes as long as analysing sessions of this estimated size.
_MIN_BYTES_PER_WORKER = 32 * MIB
# A larger session is left to the caller, whose processes have a memory limit.
_MAX_WORKER_SESSION_BYTES = 64 * MIB
_ANALYZED_BYTES_PER_SECOND, _SESSION_OVERHEAD_SECONDS = 64 * MIB, 0.001
_LIVE_WARNING = CodedWarning(
    "SessionLive", "the session has just changed, and is analysed again once it is quiet"
)


class SessionRecord(NamedTuple):
    """The fields that a selection reads before the analysis, and the key of the result."""

    session_id: str
    start_time: datetime | None
    agents: list[str]
    labels: dict[str, str]
    mixed_labels: dict[str, list[str]]
    #: The id in the files, which has no suffix for the environment.
    recorded_id: str
    result_key: bytes
    #: The Unix time from which the same session may have a different result.
    expiry: float
    protocols_enabled: tuple[str, ...] = ()


class ReadItem(Struct):
    """A session or an error, in the order of the files."""

    #: The file in which it first appears, and that file's group.
    file: str
    group: tuple[str, ...]
    record: SessionRecord | None
    #: A session that needs analysis, a result, an error, or None if it is not selected.
    value: Session | SessionResult | Error | None
    #: The session was too large for a worker, or failed in one.
    needs_isolation: bool = False


class _FreshGroup(Struct):
    """A group that is being read, and its records that are not in the cache yet."""

    files: tuple[str, ...]
    #: None if the group must not be cached.
    key: bytes | None
    #: The Unix time from which none of its sessions is live.
    quiet_time: float
    records: list[tuple[str, SessionRecord]] = field(default_factory=list)
    entry_count: int = 0
    #: Counted only if workers read it.
    session_count: int = 0


class _Decision(Enum):
    SKIP = auto()
    ANALYZE = auto()
    ANALYZE_AS_LIVE = auto()


# A dataclass would evaluate its annotations, and so import the readers even if no file has changed.
class _SessionSource:
    def __init__(self, spooled: SpooledSession, version: bytes | None) -> None:
        """``version`` identifies the content of ``spooled``. If it is None, that is hashed."""
        self.spooled, self.version = spooled, version


class _SessionBuilder:
    """Turns spooled sessions into the input of an analysis, in this process or in a worker."""

    def __init__(
        self,
        loader: SessionLoader,
        prepare_session: Callable[[Session], None],
        configuration_key: bytes,
    ) -> None:
        self._loader, self._prepare_session = loader, prepare_session
        self._configuration_key = configuration_key
        self._attributes = LabelSettings.load().attributes

    def build_sessions(self, source: _SessionSource) -> dict[Session, SessionRecord]:
        sessions = self._loader.load_sessions(source.spooled)
        for session in sessions:
            self._prepare_session(session)
        return {session: self._build_record(session, source) for session in sessions}

    def _build_record(self, session: Session, source: _SessionSource) -> SessionRecord:
        labelling, expiry = compute_labels(session, self._attributes), _compute_expiry(session)
        version = _hash_session(session) if source.version is None else source.version
        return SessionRecord(
            session.id,
            to_datetime(session.start),
            session.agents,
            labelling.labels,
            labelling.mixed_labels,
            source.spooled.id,
            compute_key("result", self._configuration_key, session.id, version, expiry),
            expiry,
        )


def _apply_decision(session: Session, decision: _Decision) -> Session | None:
    """Return ``session`` if it is to be analysed."""
    if decision is _Decision.ANALYZE_AS_LIVE:
        session.warnings.append(_LIVE_WARNING)
    return None if decision is _Decision.SKIP else session


def _analyze_in_worker(
    builder: _SessionBuilder,
    analyze: Callable[[Session], SessionResult],
    sources: list[_SessionSource],
    context: WorkerContext,
) -> list[list[bytes | None] | None]:
    """Return the pickled results of each source, or None after a failure, which the parent logs."""

    def analyze_source(
        sessions: Iterable[Session], decisions: list[_Decision]
    ) -> list[bytes | None] | None:
        results = [s and analyze(s) for s in map(_apply_decision, sessions, decisions, strict=True)]
        if any(result and result.problems for result in results):
            return None
        return [pickle.dumps(result) if result else None for result in results]

    built = list(map(builder.build_sessions, sources))
    decisions = context.request([list(records.values()) for records in built])
    return list(map(analyze_source, built, decisions, strict=True))


class _FreshSession:
    """A recorded session id that is being read."""

    def __init__(self, file: str, group: _FreshGroup, source: _SessionSource) -> None:
        self.file, self.group, self.source = file, group, source
        #: One for each of its sessions that has been looked up in the cache.
        self.items: list[ReadItem] = []
        #: The pickled result for each of ``items``, if a worker has analysed them.
        self.results: list[bytes | None] | None = None
        self.needs_isolation = False


@dataclass
class IncrementalReader:
    """One pass over the changes in ``index``."""

    index: FileIndex
    cache: Cache
    #: Identifies all that affects a result, except the files.
    configuration_key: bytes
    selection: Selection
    #: Adds the user's labels, scores and definitions to a session.
    prepare_session: Callable[[Session], None]
    on_progress: Callable[[int, int], None]
    #: Analyses a session in a worker. If it is set, it and ``prepare_session`` must be picklable.
    analyze_in_worker: Callable[[Session], SessionResult] | None = None

    def __post_init__(self) -> None:
        self._limits, self._index_lock = Limits.load(), Lock()
        self._reader: SessionReader | None = None
        self._errors_by_split_file: dict[str, list[str]] = {}
        #: For each group that was looked up: by file, the spill locations of its cached sessions.
        self._cached_groups: dict[tuple[str, ...], dict[str, list[SpillLocation]] | None] = {}

    def iter_items(self) -> Generator[ReadItem]:
        try:
            with closing(SpillFile()) as self._spill_file:
                yield from self._iter_group_items(self._resolve_groups())
        except sqlite3.OperationalError as error:
            raise build_disk_error(error) from None
        finally:
            if self._reader:
                self._reader.close()

    def _resolve_groups(self) -> list[tuple[str, ...]]:
        """Return the changed groups. Each is either cached, or all its files are split."""
        index = self.index
        for path in list(index.unlinked):
            if (key := self._compute_files_key("links", path)) and (links := self.cache.get(key)):
                index.set_links(path, links.decode())
        unread = index.unlinked.copy()
        while True:
            # A file that changes just now can link to further groups, so repeat until none is left.
            self._split_files(sorted(unread, key=index.positions.__getitem__))
            groups = index.list_dirty_groups()
            for group in groups:
                if group not in self._cached_groups:
                    self._cached_groups[group] = self._load_group(group)
            unread = {
                path
                for group in groups
                if self._cached_groups[group] is None
                for path in group
                if path not in self._errors_by_split_file
            }
            if not unread:
                return groups

    def _split_files(self, files: list[str]) -> None:
        if not files:
            return
        self._reader = self._reader or SessionReader(self._limits)
        previous_count, total = len(self._errors_by_split_file), 2 * len(self.index.positions)
        splits = self._reader.split_files(
            files, lambda done: self.on_progress(previous_count + done, total)
        )
        for path, split in zip(files, splits, strict=True):
            self._errors_by_split_file[path] = split.errors
            self.index.set_links(path, links := encode_links(split.row_locations))
            if key := self._compute_files_key("links", path):
                self.cache.put(key, links.encode())

    def _compute_files_key(self, kind: str, *files: str) -> bytes | None:
        """Return None if ``files`` are not cacheable. An error may be transient, so it is not."""
        versions = [self.index.versions[path] for path in files]
        if any(map(self._errors_by_split_file.get, files)):
            return None
        if not (self.cache.is_enabled and all(version.is_cacheable for version in versions)):
            return None
        # The cached records of a group describe sessions that are complete.
        if kind == "group" and time.time() < self.index.compute_quiet_time(files):
            return None
        return compute_key(kind, self.configuration_key, [version.key for version in versions])

    def _load_group(self, group: tuple[str, ...]) -> dict[str, list[SpillLocation]] | None:
        """Copy the group's results, since another process may evict them. None if any is absent."""
        if not (key := self._compute_files_key("group", *group)):
            return None
        locations: dict[str, list[SpillLocation]] = {}
        for number in count():
            if not (entry := self.cache.get(compute_key(key, number))):
                return None
            records, is_last = pickle.loads(entry)
            for path, record in records:
                is_selected = self.selection.may_match(record)
                result = self.cache.get(record.result_key) if is_selected else None
                if record.expiry <= time.time() or (is_selected and not result):
                    return None
                locations.setdefault(path, []).append(self._spill_file.put((record, result)))
            if is_last:
                break
        return locations

    def _iter_group_items(self, groups: list[tuple[str, ...]]) -> Iterator[ReadItem]:
        group_by_file = {path: group for group in groups for path in group}
        files = sorted(group_by_file, key=self.index.positions.__getitem__)
        fresh_files = [path for path in files if self._cached_groups[group_by_file[path]] is None]
        for path in fresh_files:
            for message in self._errors_by_split_file[path]:
                yield ReadItem(path, group_by_file[path], None, InputError(message))
        fresh_count = self._reader.load_files(fresh_files) if self._reader else 0
        fresh_groups = {
            group[0]: _FreshGroup(
                group,
                self._compute_files_key("group", *group),
                self.index.compute_quiet_time(group),
            )
            for group in groups
            if self._cached_groups[group] is None
        }
        fresh_sessions = self._iter_fresh_sessions(
            lambda path: fresh_groups[group_by_file[path][0]]
        )
        next_fresh = next(fresh_sessions, None)
        done = len(self.index.positions)
        total = done + fresh_count + len(files) - len(fresh_files)
        for path in files:
            group = group_by_file[path]
            if (locations := self._cached_groups[group]) is not None:
                for record, result in map(read_spilled_value, locations.get(path, ())):
                    self._track_session(record, path, 0)
                    yield ReadItem(path, group, record, result and _decode_result(result))
                self.on_progress(done := done + 1, total)
                continue
            while next_fresh and next_fresh.file == path:
                yield from self._finish_session(next_fresh)
                self.on_progress(done := done + 1, total)
                next_fresh = next(fresh_sessions, None)
            if path == group[-1]:
                self._store_records(fresh_groups.pop(group[0]), is_last=True)

    @cached_property
    def _builder(self) -> _SessionBuilder:
        assert self._reader
        return _SessionBuilder(self._reader.loader, self.prepare_session, self.configuration_key)

    def _iter_fresh_sessions(
        self, get_group: Callable[[str], _FreshGroup]
    ) -> Iterator[_FreshSession]:
        """Yield the sessions in order, with their results if workers are worth starting."""
        if not (reader := self._reader):
            return
        sessions = (
            self._create_session(path, get_group(path), reader.locate_session(session_id))
            for path, session_id in reader.iter_session_ids()
        )
        worker_count = estimate_recorded_bytes(*reader.measure_sessions()) // _MIN_BYTES_PER_WORKER
        if worker_count < 2 or not self.analyze_in_worker:
            yield from sessions
            return
        for path, _ in reader.iter_session_ids():
            get_group(path).session_count += 1
        handler = partial(_analyze_in_worker, self._builder, self.analyze_in_worker)
        for session, results in reader.workers.run_tasks(
            handler, sessions, self._build_task, worker_count
        ):
            session.results, session.needs_isolation = results, True
            yield session

    def _create_session(
        self, path: str, group: _FreshGroup, spooled: SpooledSession
    ) -> _FreshSession:
        # Only a hash of the content tells which sessions of a group have changed, or are live.
        version = group.key if group.session_count == 1 and not group.quiet_time else None
        source = _SessionSource(spooled, version if self.cache.is_enabled else b"")
        return _FreshSession(path, group, source)

    def _build_task(self, session: _FreshSession) -> Task[_SessionSource] | None:
        size = estimate_recorded_bytes(session.source.spooled.calls, session.source.spooled.size)
        if size > _MAX_WORKER_SESSION_BYTES:
            return None
        seconds = _SESSION_OVERHEAD_SECONDS + size / _ANALYZED_BYTES_PER_SECOND
        return Task(session.source, seconds, partial(self._look_up_results, session))

    def _look_up_results(
        self, session: _FreshSession, records: Iterable[SessionRecord]
    ) -> list[_Decision]:
        """Set the items of ``session``, one for each of ``records``. Any thread may call it."""
        session.items = []
        return [self._look_up_result(session, record) for record in records]

    def _look_up_result(self, session: _FreshSession, record: SessionRecord) -> _Decision:
        if is_live := self._track_session(record, session.file, session.group.quiet_time):
            record = record._replace(result_key=compute_key(record.result_key, "live"))
        session.items.append(item := ReadItem(session.file, session.group.files, record, None))
        if not self.selection.may_match(record):
            return _Decision.SKIP
        if result := self.cache.get(record.result_key):
            item.value = _decode_result(result)
            return _Decision.SKIP
        return _Decision.ANALYZE_AS_LIVE if is_live else _Decision.ANALYZE

    def _track_session(self, record: SessionRecord, path: str, quiet_time: float) -> bool:
        with self._index_lock:
            return self.index.track_session(record.session_id, record.result_key, path, quiet_time)

    def _finish_session(self, session: _FreshSession) -> list[ReadItem]:
        """Return the items of ``session``, which is read now unless a worker has analysed it."""
        group = session.group
        values: Sequence[Session | bytes | None] | None = session.results
        if values is None:
            try:
                records = self._builder.build_sessions(session.source)
            except InputError as error:
                group.key = None
                return [ReadItem(session.file, group.files, None, error)]
            decisions = self._look_up_results(session, records.values())
            values = list(map(_apply_decision, records, decisions, strict=True))
        for item, value in zip(session.items, values, strict=True):
            assert item.record
            if isinstance(value, bytes):
                self.cache.put(item.record.result_key, value)
                item.value = _decode_result(value)
            elif value:
                item.value, item.needs_isolation = value, session.needs_isolation
            group.records.append((session.file, item.record))
            if len(group.records) == _RECORDS_PER_ENTRY:
                self._store_records(group, is_last=False)
        return session.items

    def _store_records(self, group: _FreshGroup, *, is_last: bool) -> None:
        if group.key:
            entry = pickle.dumps((group.records, is_last))
            self.cache.put(compute_key(group.key, group.entry_count), entry)
        group.records, group.entry_count = [], group.entry_count + 1


def store_result(cache: Cache, record: SessionRecord, result: SessionResult) -> None:
    """Cache ``result``, unless it has a failure, which may not recur."""
    if cache.is_enabled and not result.problems:
        cache.put(record.result_key, pickle.dumps(result))


def _decode_result(value: bytes) -> SessionResult:
    # The cache authenticates its values, so only what this module wrote is unpickled.
    return cast(SessionResult, pickle.loads(value))


def _compute_expiry(session: Session) -> float:
    now = time.time()
    # A timestamp in the future is invalid, but only until that time comes.
    if is_in_future(max((call.end for call in session.calls), default=0)):
        return now
    # A call without a date gets today's price.
    if any(call.model and call.start <= EARLIEST_DATE for call in session.llm_calls):
        return (now // _DAY_SECONDS + 1) * _DAY_SECONDS
    return math.inf


def _hash_session(session: Session) -> bytes:
    digest = hashlib.sha256()
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update))
    # Without the memo, which depends on what objects are shared, equal sessions give equal bytes.
    pickler.fast = True
    pickler.dump(session.__getstate__() | {"trace_ids": sorted(session.trace_ids)})
    return digest.digest()
