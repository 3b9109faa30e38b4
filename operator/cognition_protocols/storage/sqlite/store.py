"""The SQLite implementation of ``storage.interface.Store``."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from sqlite3 import Connection

from cognition_protocols.analysis.counter_deltas import CounterDelta, CounterSink
from cognition_protocols.analysis.memory import Reservation
from cognition_protocols.analysis.store import Detection, Snapshot
from cognition_protocols.base.settings import Limits
from cognition_protocols.evaluation import Verdict
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.filters import Selection
from cognition_protocols.results.model import ProtocolResult, SessionResult
from cognition_protocols.session import Session
from cognition_protocols.storage.model import (
    BuildLease,
    ChunkFilter,
    DeletionResult,
    LinkExtractor,
    VersionUpdate,
)
from cognition_protocols.storage.sqlite import (
    analysis_queue,
    queries,
    results,
    retention,
    sessions,
    spans,
)
from cognition_protocols.storage.sqlite.database import Database, reading, writing

_PAGE_SIZE = 200


class SqliteStore(Database):
    """``totals`` receives what each recorded result adds to the totals over all sessions.

    With ``builds_early``, a session is built at once, and again at growing intervals, before its
    ``Schedule`` makes it due.
    """

    store_chunks = writing(spans.store_chunks)
    get_received_size = reading(spans.get_received_size)
    read_chunks = reading(spans.read_chunks)
    renew_lease = writing(spans.renew_lease)
    release_lease = writing(spans.release_lease)
    finish_build = writing(spans.finish_build)
    read_split_state = reading(spans.read_split_state)
    link_environments = writing(spans.link_environments)
    join_traces = writing(spans.join_traces)
    write_received_session = writing(sessions.write_received_session)
    mark_build_failed = writing(sessions.mark_build_failed)
    withdraw_session = writing(sessions.withdraw_session)
    expire_chunks = writing(retention.expire_chunks)
    lease_pending_exports = writing(results.lease_pending_exports)
    finish_exports = writing(results.finish_exports)

    list_session_ids = reading(sessions.list_session_ids)
    load_session = writing(sessions.load_session)
    annotate_session = writing(results.annotate_session)
    is_outdated = reading(results.is_outdated)
    record_failure = writing(results.record_failure)

    count_results = reading(queries.count_results)
    read_page = reading(queries.read_page)
    scan_summaries = reading(queries.scan_summaries)
    scan_detections = reading(queries.scan_detections)
    read_row_facts = reading(queries.read_row_facts)
    write_row_facts = writing(results.write_row_facts)
    diagnose_filter = reading(queries.diagnose_filter)
    read_definitions = reading(queries.read_definitions)
    replace_definitions = writing(queries.replace_definitions)

    # Not part of the interface: for the one process that builds and analyses this store's sessions.
    reclaim_leases = writing(spans.reclaim_leases)
    needs_file_version = reading(sessions.needs_file_version)
    load_file_version = writing(sessions.load_file_version)
    retry_failed_analyses = writing(analysis_queue.retry_failed_analyses)
    record_configuration = writing(analysis_queue.record_configuration)
    list_due_analyses = reading(analysis_queue.list_due_analyses)
    finish_analysis = writing(analysis_queue.finish_analysis)
    fail_analysis = writing(analysis_queue.fail_analysis)
    count_missing_results = reading(analysis_queue.count_missing_results)

    def __init__(
        self,
        directory: Path,
        limits: Limits | None = None,
        totals: CounterSink | None = None,
        *,
        create: bool = False,
        builds_early: bool = False,
    ) -> None:
        super().__init__(directory, create=create)
        self.totals, self._limits = totals, limits or Limits.load()
        self._versions = queries.VersionPoller()
        self._builds_early, self._has_forgotten = builds_early, False

    async def close(self) -> None:
        try:
            # Once for all forgotten sessions, because it rewrites the whole file.
            if self._has_forgotten:
                self._has_forgotten = False
                await self.erase_deleted_data()
        finally:
            await super().close()

    async def warm_up(self) -> None:
        await self.check(writable=True)

    async def lease_due_sessions(self, count: int) -> list[BuildLease]:
        return await writing(spans.lease_due_sessions)(self, count, builds_early=self._builds_early)

    async def is_platform_session(self, session_id: str) -> bool:
        return False

    async def expire_calls(self, keep_seconds: float) -> bool:
        if not (has_more := await writing(retention.expire_calls)(self, keep_seconds)):
            await self.erase_deleted_data()
        return has_more

    async def forget_session(
        self,
        session_id: str,
        filter_chunks: ChunkFilter,
        extract_links: LinkExtractor,
        *,
        dry_run: bool,
    ) -> DeletionResult:
        deleted = await writing(retention.forget_session)(
            self, session_id, filter_chunks, extract_links, dry_run=dry_run
        )
        self._has_forgotten |= not dry_run
        return deleted

    async def read(self, session_id: str) -> Snapshot:
        decode = await writing(sessions.fetch_snapshot)(self, session_id, self._limits)
        return await asyncio.to_thread(decode)

    async def read_within(self, session_id: str, memory: Reservation) -> Snapshot:
        # A session is one compressed value, so it can be measured only after it is decoded.
        snapshot = await self.read(session_id)
        memory.begin_read()
        for call in snapshot.session.calls:
            memory.reserve_call((call.input, call.output))
        memory.end_read()
        return snapshot

    async def read_conversation(self, session_id: str) -> Session:
        decode = await reading(sessions.fetch_snapshot)(self, session_id, self._limits)
        return (await asyncio.to_thread(decode)).session

    async def record_detection(self, detection: Detection, read_at: int) -> None:
        await self._write_and_count(lambda db: results.record_detection(db, detection, read_at))

    async def record_evaluation(
        self,
        session_id: str,
        result: ProtocolResult,
        verdicts: Sequence[Verdict],
        read_at: int,
        platform_reasoning: Mapping[str, str] | None,
    ) -> None:
        scores = self.totals.list_scores(result) if self.totals else []
        await self._write_and_count(
            lambda db: results.record_evaluation(db, session_id, result, scores, verdicts, read_at)
        )

    async def _write_and_count(self, write: Callable[[Connection], CounterDelta | None]) -> None:
        if (delta := await self.run_write(write)) and self.totals:
            self.totals.add(delta)

    async def iter_results(
        self, selection: Selection, catalog: Catalog
    ) -> AsyncIterator[SessionResult]:
        after = ""
        while page := await self.read_page(selection, after, _PAGE_SIZE, catalog):
            after = page[-1].session_id
            for result in page:
                yield result

    async def poll_versions(self) -> VersionUpdate:
        return await self.run_read(self._versions.poll)
