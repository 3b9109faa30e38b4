"""Read all files into the spool, and then yield their sessions one at a time."""

import os
import sqlite3
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial, reduce
from pathlib import Path

from cognition_protocols.base.errors import Error, InputError
from cognition_protocols.base.masking import MaskingSettings
from cognition_protocols.base.settings import MIB, Limits
from cognition_protocols.session import Session
from cognition_protocols.session.masking import mask_session
from cognition_protocols.session.merging import merge_sessions
from cognition_protocols.traces.environments import (
    format_split_warning,
    list_environments,
    qualify_session_id,
)
from cognition_protocols.traces.files import STDIN, find_files
from cognition_protocols.traces.history import HISTORIES
from cognition_protocols.traces.session_files import SessionFile
from cognition_protocols.traces.spans import SpanFormat
from cognition_protocols.traces.spill import build_disk_error
from cognition_protocols.traces.splitting import FORMATS, SplitResult, format_file_name, split_file
from cognition_protocols.traces.spool import Bodies, Spool, SpooledSession
lazy from cognition_protocols.traces.history.source_selection import select_source
lazy from cognition_protocols.traces.workers import Task, WorkerContext, Workers

# Starting a worker takes as long as reading this many bytes.
_MIN_BYTES_PER_WORKER = 6 * MIB
# Larger files are split sequentially, so that their memory use does not add up.
_MAX_PARALLEL_FILE_BYTES = 64 * MIB
_BYTES_PER_SECOND = 20 * MIB
# Opening a file takes as long as reading this many bytes.
_FILE_OVERHEAD_BYTES = 8192


def read_sessions(
    paths: Sequence[str],
    limits: Limits,
    on_error: Callable[[Error], None],
    on_progress: Callable[[int, int], None] | None = None,
) -> Iterator[Session]:
    """Yield the sessions in ``paths`` (files, directories or ``-``), in order of first appearance.

    An invalid file or an oversized session is passed to ``on_error``, and reading continues.
    ``on_progress`` receives the completed and total steps. Each file is one step, and so is each
    session that the caller has consumed.
    """
    files, has_result = find_files(paths, on_error), False
    report_progress = on_progress or (lambda done, total: None)
    try:
        with closing(SessionReader(limits)) as reader:
            # Until all files are read, estimate one session per file.
            for split in reader.split_files(files, lambda n: report_progress(n, 2 * len(files))):
                for message in split.errors:
                    has_result = True
                    on_error(InputError(message))
            total = len(files) + reader.load_files(files)
            for done, (_, session_id) in enumerate(reader.iter_session_ids(), len(files) + 1):
                try:
                    sessions = reader.read_sessions(session_id)
                except InputError as error:
                    has_result = True
                    on_error(error)
                else:
                    has_result |= bool(sessions)
                    yield from sessions
                    del sessions  # Free them before the next ones are read.
                report_progress(done, total)
    except sqlite3.OperationalError as error:
        raise build_disk_error(error) from None
    if files and not has_result:
        on_error(build_no_calls_error(paths, files))


def build_no_calls_error(paths: Sequence[str], files: Sequence[str]) -> InputError:
    """Return the error for ``paths`` whose ``files`` give neither a session nor an error."""
    names = ", ".join(map(format_file_name, files if len(files) == 1 else paths))
    return InputError(f"{names}: no agent, model or tool call is recorded in a supported format")


class SessionReader:
    """Call ``split_files`` any number of times, then ``load_files`` once, then read sessions."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self.loader = limits, SessionLoader(limits)
        self._stack = ExitStack()
        self._spool = self._stack.enter_context(closing(Spool()))
        self._splits: dict[str, SplitResult] = {}
        self._files: Sequence[str] = ()
        self._warnings: dict[int, str] = {}

    def close(self) -> None:
        self._stack.close()

    @cached_property
    def workers(self) -> Workers:
        """Processes that can load this reader's sessions."""
        return self._stack.enter_context(closing(Workers(self._spool.spill_file)))

    def split_files(
        self, files: Sequence[str], on_progress: Callable[[int], None] = lambda done: None
    ) -> Iterator[SplitResult]:
        """Yield the result of each of ``files``, in order."""
        for done, (path, split) in enumerate(
            zip(files, self._split_in_workers(files), strict=True), 1
        ):
            self._splits[path] = split or split_file(path, self._limits, self._spool.spill_file)
            yield self._splits[path]
            on_progress(done)

    def _split_in_workers(self, files: Sequence[str]) -> Iterable[SplitResult | None]:
        """Yield None for each of ``files`` that this process must split."""
        sizes = {path: _get_parallel_size(path) for path in files}
        useful_count = min(sum(sizes.values()) // _MIN_BYTES_PER_WORKER, len(files))
        worker_count = min(useful_count, os.process_cpu_count() or 1)
        if worker_count < 2:
            return [None] * len(files)

        def build_task(path: str) -> Task[str] | None:
            return Task(path, sizes[path] / _BYTES_PER_SECOND) if sizes[path] else None

        handler = partial(_split_files, self._limits)
        return (
            split for _, split in self.workers.run_tasks(handler, files, build_task, worker_count)
        )

    def load_files(self, files: Sequence[str]) -> int:
        """Combine the split ``files``, in this order, and return the number of session ids."""
        self._files = files
        with self._spool.transaction():
            for index, split in enumerate(map(self._splits.pop, files)):
                self._spool.insert_rows(split.row_locations, index)
                if split.warning:
                    self._warnings[index] = split.warning
        return self._spool.assign_sessions()

    def iter_session_ids(self) -> Iterator[tuple[str, str]]:
        """Yield the first file and the id of each session, in order of first appearance."""
        return ((self._files[file], name) for file, name in self._spool.iter_session_ids())

    def measure_sessions(self) -> tuple[int, int]:
        """Return the recorded call count and text length of all sessions."""
        return self._spool.measure_sessions()

    def locate_session(self, session_id: str) -> SpooledSession:
        spooled = self._spool.locate_session(session_id)
        if self._warnings:
            files = self._spool.list_files(session_id)
            spooled.warnings = [self._warnings[file] for file in files if file in self._warnings]
        return spooled

    def read_sessions(self, session_id: str) -> list[Session]:
        return self.loader.load_sessions(self.locate_session(session_id))


def _get_parallel_size(path: str) -> int:
    """Return the cost of a file in bytes, or 0 if no worker may read it (stdin, ``/dev/fd/3``)."""
    with suppress(OSError):
        if path != STDIN and not path.startswith(("/dev/", "/proc/")):
            status = Path(path).stat()
            if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_PARALLEL_FILE_BYTES:
                return status.st_size + _FILE_OVERHEAD_BYTES
    return 0


def _split_files(limits: Limits, paths: list[str], context: WorkerContext) -> list[SplitResult]:
    return [split_file(path, limits, context.spill_file) for path in paths]


class SessionLoader:
    """Assembles and masks spooled sessions. It can be sent to a worker process."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._masking_settings = limits, MaskingSettings.load()

    def load_sessions(self, spooled: SpooledSession) -> list[Session]:
        """Return the session ``spooled``, or one per environment if several use its id."""
        try:
            return self._assemble_environments(spooled)
        except MemoryError:
            raise InputError(f"session {spooled.id!r} does not fit in memory") from None

    def _assemble_environments(self, spooled: SpooledSession) -> list[Session]:
        spooled.check_limits(self._limits)
        if not spooled.calls and FORMATS.index(SessionFile) not in spooled.locations:
            # No agent activity, as in a health check's trace that a collector also exported.
            return []
        bodies = spooled.load_bodies()
        by_environment = _group_by_environment(bodies)
        if len(by_environment.keys() - {""}) < 2:
            return [self._assemble_session(spooled, spooled.id, bodies)]
        sessions = []
        for environment, subset in sorted(by_environment.items()):
            qualified_id = qualify_session_id(spooled.id, environment)
            session = self._assemble_session(spooled, qualified_id, subset)
            if environment:
                session.warnings.append(format_split_warning(spooled.id))
            if environment or session.calls:
                sessions.append(session)
        return sessions

    def _assemble_session(
        self, spooled: SpooledSession, qualified_id: str, bodies: Bodies
    ) -> Session:
        by_format = {FORMATS[i]: FORMATS[i].assemble(spooled.id, bodies[i]) for i in sorted(bodies)}
        for history in HISTORIES:
            if history in by_format and SpanFormat in by_format:
                by_format[history].anchor = by_format[SpanFormat].anchor
                by_format[history].trace_ids = by_format[SpanFormat].trace_ids
                by_format[history].scores = by_format[SpanFormat].scores
                by_format[history] = select_source(by_format[history], by_format.pop(SpanFormat))
        session = reduce(merge_sessions, by_format.values())
        session.id = qualified_id
        self._limits.check_session(spooled.id, calls=len(session.calls), size=session.size)
        session.warnings += spooled.warnings
        return mask_session(session, self._masking_settings)


def _group_by_environment(bodies: Bodies) -> dict[str, Bodies]:
    groups: dict[str, Bodies] = defaultdict(dict)
    for index, items in bodies.items():
        if FORMATS[index] not in (SpanFormat, SessionFile):
            groups[""][index] = items
            continue
        for item, environment in zip(items, list_environments(items), strict=True):
            groups[environment].setdefault(index, []).append(item)
    return groups
