"""A repository over files, which follows their changes.

Only the groups of files that changed are read again. Conversations are read from the files.
"""

import asyncio
import logging
import os
import pickle
import sqlite3
import sys
import time
from bisect import bisect_left, bisect_right
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from compression import zstd
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice
from operator import attrgetter
from pathlib import Path
from threading import Event, Lock
from typing import Any, Self, cast
from weakref import finalize

import watchfiles

from cognition_protocols.base.errors import Error, InputError, SessionNotFound
from cognition_protocols.base.formatting import pluralize
from cognition_protocols.base.settings import Limits
from cognition_protocols.queries.cache import DiskCache
from cognition_protocols.queries.file_index import FileIndex
from cognition_protocols.queries.files import Files, Paths, expand_paths, list_errors
from cognition_protocols.queries.incremental import ReadItem
from cognition_protocols.queries.repository import DEFAULT_PAGE_SIZE, ResultRepository
from cognition_protocols.queries.source import Callbacks
from cognition_protocols.results.filters import ALL_SESSIONS, FilterDiagnostics, Selection
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.skills import SkillsCounter
from cognition_protocols.results.summary import OnSummary, SessionSummary
from cognition_protocols.runtime.threads import run_in_thread
from cognition_protocols.session import Session
from cognition_protocols.traces.files import STDIN, find_files
from cognition_protocols.traces.reading import SessionReader, build_no_calls_error
from cognition_protocols.traces.spill import build_disk_error

logger = logging.getLogger(__name__)
# It logs every change.
logging.getLogger("watchfiles").setLevel(logging.WARNING)

# The time between two scans of all files, as a multiple of a scan's duration. Scans find what file
# system events miss, as on a network drive. They are more frequent after an event for a new file.
_IDLE_SCAN_FACTOR, _URGENT_SCAN_FACTOR = 100, 5
_EVENT_BATCH_MILLISECONDS = 200

_get_session_id = attrgetter("session_id")


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class _Entry:
    """The fields that a selection reads, and where the result and the conversation are."""

    row_id: int
    #: It changes with the result.
    version: tuple[bytes, bool]
    file: str
    group: tuple[str, ...]
    recorded_id: str
    session_id: str
    start_time: datetime | None
    agents: tuple[str, ...]
    labels: dict[str, str]
    mixed_labels: dict[str, list[str]]
    protocols_enabled: tuple[str, ...]
    has_failures: bool


class _ResultTable:
    """The results being served, in a temporary file, since the cache may evict any of them.

    A row is kept for as long as its entry is referenced. It is thread-safe.
    """

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False, isolation_level=None)
        self._db.executescript("PRAGMA journal_mode = OFF; CREATE TABLE served (summary, result)")
        finalize(self, self._db.close)
        self._lock = Lock()
        self._unreferenced_ids: list[int] = []

    def add(self, item: ReadItem, result: SessionResult) -> _Entry:
        assert item.record
        while self._unreferenced_ids:
            self._execute("DELETE FROM served WHERE rowid = ?", self._unreferenced_ids.pop())
        summary = pickle.dumps(SessionSummary.from_result(result))
        body = zstd.compress(pickle.dumps(result), 1)
        row_id = self._execute("INSERT INTO served VALUES (?, ?) RETURNING rowid", summary, body)
        entry = _Entry(
            row_id,
            (item.record.result_key, bool(result.problems)),
            item.file,
            item.group,
            item.record.recorded_id,
            result.session_id,
            result.start_time,
            tuple(map(sys.intern, result.agents)),
            {sys.intern(key): sys.intern(value) for key, value in result.labels.items()},
            result.mixed_labels,
            tuple(map(sys.intern, result.protocols_enabled)),
            has_failures=bool(result.problems),
        )
        finalize(entry, self._unreferenced_ids.append, row_id)
        return entry

    def get_result(self, entry: _Entry) -> SessionResult:
        body = self._execute("SELECT result FROM served WHERE rowid = ?", entry.row_id)
        return cast(SessionResult, pickle.loads(zstd.decompress(body)))

    def get_summary(self, entry: _Entry) -> SessionSummary:
        body = self._execute("SELECT summary FROM served WHERE rowid = ?", entry.row_id)
        return cast(SessionSummary, pickle.loads(body))

    def _execute(self, statement: str, *values: object) -> Any:
        """Return the first value of the statement's result, if any."""
        try:
            with self._lock:
                rows = self._db.execute(statement, values).fetchall()
        except sqlite3.OperationalError as error:
            raise build_disk_error(error) from None
        return rows[0][0] if rows else None


@dataclass(frozen=True)
class _Snapshot:
    """The sessions of some paths at one time."""

    #: Sorted by session id.
    entries: list[_Entry]
    problems: list[str]

    def select(self, selection: Selection, after: str = "") -> Iterator[_Entry]:
        entries = self.entries
        indices: Iterable[int] = range(
            bisect_right(entries, after, key=_get_session_id), len(entries)
        )
        if selection.sessions:
            candidates = {
                bisect_left(entries, session_id, key=_get_session_id)
                for session_id in selection.sessions
            }
            indices = sorted(index for index in candidates if index in indices)
        return (entries[index] for index in indices if selection.matches(entries[index]))


class _View:
    """Keeps a snapshot of ``paths`` up to date."""

    def __init__(self, repository: WatchedFiles, paths: Sequence[str]) -> None:
        self.index = FileIndex(repository.quiet_seconds)
        #: How long the last scan of all files took.
        self.scan_seconds = 0.0
        self._repository, self._paths = repository, paths
        self._snapshot: _Snapshot | None = None
        self._scan_errors: list[Error] = []
        self._errors_by_file: dict[str, list[Error]] = {}
        self._unanalysed_files: list[str] = []
        self._logged_messages: set[str] = set()

    def refresh(self, files: Collection[str] | None = None) -> _Snapshot:
        """Check ``files`` for changes, or by default scan the paths."""
        with self._repository.refresh_lock:
            previous_messages = list(map(str, self._scan_errors))
            if files is None:
                start_time, self._scan_errors = time.thread_time(), []
                self.index.set_files(find_files(self._paths, self._scan_errors.append))
                self.scan_seconds = time.thread_time() - start_time
            else:
                self.index.check_files(files)
            has_new_errors = previous_messages != list(map(str, self._scan_errors))
            if not self._snapshot or self.index.has_changes or has_new_errors:
                self._snapshot = self._apply_changes()
            return self._snapshot

    def _apply_changes(self) -> _Snapshot:
        entries, unanalysed_files = [], []
        errors_by_file: dict[str, list[Error]] = {}
        for item in self._repository.iter_changes(self.index):
            if errors := list_errors(item):
                errors_by_file.setdefault(item.file, []).extend(errors)
            if isinstance(item.value, SessionResult):
                entries.append(self._repository.results.add(item, item.value))
            elif item.record:
                unanalysed_files.append(item.file)
        outdated = self.index.removed.union(*self.index.list_dirty_groups())
        self.index.mark_clean()
        logger.info("read %s", pluralize(len(entries), "session"))
        previous_entries = self._snapshot.entries if self._snapshot else []
        entries += [entry for entry in previous_entries if entry.file not in outdated]
        entries.sort(key=_get_session_id)
        for path in outdated:
            self._errors_by_file.pop(path, None)
        self._errors_by_file |= errors_by_file
        unanalysed_files += [path for path in self._unanalysed_files if path not in outdated]
        self._unanalysed_files = unanalysed_files
        return _Snapshot(entries, self._report_problems(entries))

    def _report_problems(self, entries: list[_Entry]) -> list[str]:
        """Log the new errors, and return the problems that a client may see."""
        positions, errors = self.index.positions, list(self._scan_errors)
        for path in sorted(self._errors_by_file, key=positions.__getitem__):
            errors += self._errors_by_file[path]
        if positions and not (entries or self._errors_by_file):
            errors.append(build_no_calls_error(self._paths, list(positions)))
        for message in map(str, errors):
            if message not in self._logged_messages:
                logger.warning("%s", message)
        self._logged_messages = set(map(str, errors))
        problems = [str(error) for error in errors if isinstance(error, InputError)]
        if problems and not self._repository.has_content:
            problems = [f"reading the files gave {pluralize(len(problems), 'error')}; see the log"]
        if self._unanalysed_files:
            count = pluralize(len(self._unanalysed_files), "session")
            problems.append(f"{count} could not be analysed; see the log")
        if failure_count := sum(entry.has_failures for entry in entries):
            problems.append(f"a detector or metric failed in {pluralize(failure_count, 'session')}")
        return problems


class _ConversationReader:
    """Keeps the last group open, because one large file may have many sessions."""

    def __init__(self) -> None:
        self._lock, self._stack = Lock(), ExitStack()
        self._group: tuple[str, ...] | None = None

    def read_session(self, entry: _Entry) -> Session:
        with self._lock:
            # A group that is read again is a new tuple, even if it has the same files.
            if entry.group is not self._group:
                self._stack.close()
                self._group = None
                self._reader = self._stack.enter_context(closing(SessionReader(Limits.load())))
                list(self._reader.split_files(entry.group))
                self._reader.load_files(entry.group)
                self._group = entry.group
            for session in self._reader.read_sessions(entry.recorded_id):
                if session.id == entry.session_id:
                    return session
        raise SessionNotFound(f"the files no longer contain session {entry.session_id!r}")

    def close(self) -> None:
        with self._lock:
            self._stack.close()
            self._group = None


class WatchedFiles(ResultRepository):
    """``options`` are those of ``Files``. Queries wait for the first read of the files.

    For rules, a session is live until it has not changed for ``quiet_seconds``. With
    ``marks_live``, it is so even if no rule of the protocols depends on that.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        content: bool = True,
        poll_seconds: float = 1,
        quiet_seconds: float = 30,
        marks_live: bool = False,
        **options: Any,
    ) -> None:
        unique_paths = list(dict.fromkeys(expand_paths(paths)))
        for path in unique_paths:
            _check_rereadable(path)
        self._files = Files(unique_paths, **options)
        super().__init__(self._files.catalog, content=content, paths=unique_paths)
        self.prices = self._files.prices
        # A live session is analysed twice, so track them only if a result can depend on it.
        rules = (rule for item in self._files.catalog.declared.values() for rule in item.spec.rules)
        marks_live = marks_live or any(rule.awaits_events for rule in rules)
        self.quiet_seconds = quiet_seconds if marks_live else 0
        self.results, self.refresh_lock = _ResultTable(), Lock()
        # Even without the shared cache, an unchanged session must not be analysed again.
        self._private_cache = None if self._files.uses_shared_cache else DiskCache(is_shared=False)
        self._conversations = _ConversationReader()
        self._poll_seconds, self._stopped = poll_seconds, Event()
        self._view = _View(self, unique_paths)
        self._view_by_path = {path: _View(self, [path]) for path in unique_paths}
        self._snapshot: _Snapshot | None = None
        self._last_polled: _Snapshot | None = None
        self._error: Error | None = None
        self._first_read_done = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._stopped.clear()
        self._has_events = asyncio.Event()
        self._modified_files: set[str] = set()
        self._needs_scan = False
        self._tasks = [asyncio.create_task(self._watch()), asyncio.create_task(self._listen())]
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._stopped.set()
        # The listener's thread ends by itself. It must not be running when the interpreter exits.
        self._tasks[0].cancel()
        await asyncio.wait(self._tasks)
        await run_in_thread(self._conversations.close)

    async def check(self) -> None:
        if not self._first_read_done.is_set():
            raise Error("the files are still being read")
        await self._get_snapshot()

    def iter_changes(self, index: FileIndex) -> Iterator[ReadItem]:
        def raise_if_stopped(done: int, total: int) -> None:
            if self._stopped.is_set():
                raise Error("the server is stopping")

        private_cache = self._private_cache
        with nullcontext(private_cache) if private_cache else closing(DiskCache()) as cache:
            yield from self._files.iter_changes(index, cache, ALL_SESSIONS, raise_if_stopped)

    async def _listen(self) -> None:
        """Receive file system events for the directories. A file that is named is only polled."""
        loop = asyncio.get_running_loop()
        roots = {Path(path).resolve(): path for path in self.paths if Path(path).is_dir()}  # noqa: ASYNC240

        def forward_events() -> None:
            for events in watchfiles.watch(
                *roots,
                watch_filter=None,
                debounce=_EVENT_BATCH_MILLISECONDS,
                stop_event=self._stopped,
                force_polling=False,
                ignore_permission_denied=True,
            ):
                files = {
                    (change, str(Path(path, Path(changed).relative_to(root))))
                    for change, changed in events
                    for root, path in roots.items()
                    if Path(changed).is_relative_to(root)
                }
                loop.call_soon_threadsafe(self._record_events, files)

        try:
            if roots:
                await run_in_thread(forward_events)
        except (OSError, RuntimeError) as error:
            logger.warning("cannot watch the directories, so changes appear later: %s", error)

    def _record_events(self, events: Iterable[tuple[watchfiles.Change, str]]) -> None:
        for change, path in events:
            if change is watchfiles.Change.modified and path in self._view.index.positions:
                self._modified_files.add(path)
            else:
                self._needs_scan = True
        self._has_events.set()

    async def _watch(self) -> None:
        last_scan_time = 0.0
        while True:
            start_time, is_first = time.monotonic(), not self._first_read_done.is_set()
            is_urgent = self._needs_scan or self._tasks[1].done()
            factor = _URGENT_SCAN_FACTOR if is_urgent else _IDLE_SCAN_FACTOR
            interval = max(self._poll_seconds, factor * self._view.scan_seconds)
            files, self._modified_files = self._modified_files, set()
            if is_first or self._error or start_time >= last_scan_time + interval:
                self._needs_scan = False
                await self._refresh(None)
                last_scan_time = time.monotonic()
            elif files or self._view.index.list_due_files():
                await self._refresh(files & self._view.index.positions.keys())
            # Limit the share of CPU time that constantly changing files take.
            await asyncio.sleep(0 if is_first else min(time.monotonic() - start_time, 60))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_events.wait(), self._poll_seconds)
            self._has_events.clear()

    async def _refresh(self, files: Collection[str] | None) -> None:
        try:
            self._snapshot = await run_in_thread(lambda: self._view.refresh(files))
            self._error = None
            if not self._first_read_done.is_set():
                session_ids = {entry.session_id for entry in self._snapshot.entries}
                self._files.report_unused_scores(session_ids, partial(logger.warning, "%s"))
        except Exception as error:
            if not self._error:
                logger.error(
                    "cannot read the files: %s", error, exc_info=not isinstance(error, Error)
                )
            self._error = Error("the files could not be read; see the log")
        self._first_read_done.set()

    async def _get_snapshot(self) -> _Snapshot:
        await self._first_read_done.wait()
        if self._error or not self._snapshot:
            raise Error(str(self._error))
        return self._snapshot

    async def poll_versions(self) -> tuple[dict[str, object], bool]:
        previous, snapshot = self._last_polled, await self._get_snapshot()
        self._last_polled = snapshot
        if snapshot is previous:
            return {}, False
        by_time = sorted(
            snapshot.entries, key=lambda e: e.start_time.timestamp() if e.start_time else 0
        )
        return {entry.session_id: entry.version for entry in by_time}, True

    async def _read_page(self, selection: Selection, after: str, limit: int) -> list[SessionResult]:
        entries = (await self._get_snapshot()).select(selection, after)
        return await self._read_results(entries, limit)

    async def _read_batches(self, selection: Selection) -> AsyncIterator[list[SessionResult]]:
        entries = (await self._get_snapshot()).select(selection)
        while batch := await self._read_results(entries, DEFAULT_PAGE_SIZE):
            yield batch

    async def _read_results(self, entries: Iterator[_Entry], limit: int) -> list[SessionResult]:
        return await run_in_thread(
            lambda: [self.results.get_result(e) for e in islice(entries, limit)]
        )

    async def _read_session(self, session_id: str) -> Session:
        entry = next((await self._get_snapshot()).select(Selection(sessions=[session_id])), None)
        if not entry:
            raise SessionNotFound(f"the files contain no session {session_id!r}")

        def read() -> Session:
            self._files.prepare_session(session := self._conversations.read_session(entry))
            return session

        return await run_in_thread(read)

    async def _scan_summaries(
        self, selection: Selection, path: str | None, add: OnSummary, callbacks: Callbacks
    ) -> None:
        latest = await self._get_snapshot()

        def scan() -> None:
            snapshot = self._view_by_path[path].refresh() if path else latest
            for entry in snapshot.select(selection):
                add(self.results.get_summary(entry))

        await run_in_thread(scan)

    async def _count_results(self, selection: Selection) -> int:
        entries = (await self._get_snapshot()).select(selection)
        return await run_in_thread(lambda: sum(1 for _ in entries))

    async def _count_skills(self, selection: Selection, counter: SkillsCounter) -> None:
        entries = (await self._get_snapshot()).select(selection)
        await run_in_thread(lambda: counter.add(map(self.results.get_result, entries)))

    async def _diagnose_filter(self, diagnostics: FilterDiagnostics) -> None:
        snapshot = await self._get_snapshot()

        def scan() -> None:
            for entry in snapshot.entries:
                diagnostics.add(entry)

        if diagnostics.selection.where or diagnostics.selection.has_time_range:
            await run_in_thread(scan)

    async def _list_read_errors(self) -> list[str]:
        return (await self._get_snapshot()).problems


def _check_rereadable(path: str) -> None:
    if path != STDIN and not os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{path}: no such file or directory")
    if path == STDIN or not (Path(path).is_file() or Path(path).is_dir()):
        raise InputError(f"{path} can be read only once; save it to a file, and serve that")
