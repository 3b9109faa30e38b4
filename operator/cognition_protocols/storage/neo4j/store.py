"""The Neo4j implementation of ``storage.interface.Store``."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import replace
from typing import NoReturn

from neo4j import AsyncTransaction

from cognition_protocols.analysis.counter_deltas import CounterDelta, CounterSink
from cognition_protocols.analysis.memory import Reservation
from cognition_protocols.analysis.store import (
    Detection,
    EvaluationRecord,
    Reanalysis,
    Snapshot,
    SnapshotBuilder,
)
from cognition_protocols.base.codes import has_code
from cognition_protocols.base.errors import SessionTooLarge, WaitingForMemory
from cognition_protocols.base.settings import Limits
from cognition_protocols.evaluation import Verdict
from cognition_protocols.results.model import Failure, ProtocolResult
from cognition_protocols.runtime.threads import run_in_thread
from cognition_protocols.session import Session
from cognition_protocols.storage.model import VersionUpdate
from cognition_protocols.storage.neo4j import (
    annotations,
    build_queue,
    definitions,
    filters,
    reanalysis,
    result_queries,
    result_writer,
    retention,
    row_facts,
    session_writer,
    span_store,
    versions,
)
from cognition_protocols.storage.neo4j import filters as pagination
from cognition_protocols.storage.neo4j.connection import Connection
from cognition_protocols.storage.neo4j.result_writer import (
    write_detection,
    write_evaluation,
    write_failure,
)
from cognition_protocols.storage.neo4j.session_reader import fetch_session, read_session
from cognition_protocols.storage.neo4j.session_writer import read_stored_result
from cognition_protocols.storage.neo4j.settings import GraphSettings


class GraphStore(Connection):
    """``totals`` receives what each recorded result adds to the totals over all sessions."""

    # These functions take the connection as their first argument, so they bind as methods.
    warm_up = span_store.warm_up
    store_chunks = span_store.store_chunks
    get_received_size = span_store.get_received_size
    read_chunks = span_store.read_chunks
    lease_due_sessions = build_queue.lease_due_sessions
    renew_lease = build_queue.renew_lease
    release_lease = build_queue.release_lease
    finish_build = build_queue.finish_build
    is_platform_session = build_queue.is_platform_session
    write_received_session = build_queue.write_received_session
    mark_build_failed = build_queue.mark_build_failed
    withdraw_session = build_queue.withdraw_session
    read_split_state = span_store.read_split_state
    link_environments = span_store.link_environments
    join_traces = span_store.join_traces
    expire_chunks = retention.expire_chunks
    expire_calls = retention.expire_calls
    lease_pending_exports = result_writer.lease_pending_exports
    finish_exports = result_writer.finish_exports

    list_session_ids = pagination.list_session_ids
    load_session = session_writer.load_session
    annotate_session = annotations.annotate_session
    is_outdated = versions.is_outdated
    forget_session = retention.forget_session

    count_results = result_queries.count_results
    iter_results = result_queries.iter_results
    read_page = result_queries.read_page
    scan_detections = result_queries.scan_detections
    scan_summaries = result_queries.scan_summaries
    read_row_facts = row_facts.read_row_facts
    write_row_facts = row_facts.write_row_facts
    diagnose_filter = filters.diagnose_filter
    read_definitions = definitions.read_definitions
    replace_definitions = definitions.replace_definitions

    list_stale_ids = reanalysis.list_stale_ids

    def __init__(
        self,
        settings: GraphSettings,
        limits: Limits | None = None,
        totals: CounterSink | None = None,
    ) -> None:
        self.totals = totals
        self._limits = limits or Limits.load()
        self._changes = versions.VersionPoller(self)
        super().__init__(settings)

    async def poll_versions(self) -> VersionUpdate:
        return await self._changes.poll()

    async def read_conversation(self, session_id: str) -> Session:
        async def fetch_session_rows(tx: AsyncTransaction) -> Callable[[], Snapshot]:
            try:
                return await fetch_session(tx, session_id, self._limits)
            except SessionTooLarge:
                tx.cancel()  # A rollback would first receive the rest of the rows.
                raise

        return (await run_in_thread(await self.transact(fetch_session_rows))).session

    async def read(self, session_id: str) -> Snapshot:
        return await self.transact(lambda tx: self._read_snapshot(tx, session_id))

    async def read_within(self, session_id: str, memory: Reservation) -> Snapshot:
        async def read_snapshot(tx: AsyncTransaction) -> Snapshot:
            try:
                return await self._read_snapshot(tx, session_id, memory)
            except SessionTooLarge, WaitingForMemory:
                tx.cancel()  # A rollback would first receive the rest of the rows.
                raise

        return await self.transact(read_snapshot)

    async def record_detection(self, detection: Detection, read_at: int) -> None:
        await self._write_and_count(lambda tx: write_detection(tx, detection, read_at))

    async def record_evaluation(
        self,
        session_id: str,
        result: ProtocolResult,
        verdicts: Sequence[Verdict],
        read_at: int,
        platform_reasoning: Mapping[str, str] | None,
    ) -> None:
        scores = self.totals.list_scores(result) if self.totals else []
        evaluation = EvaluationRecord(result, verdicts, platform_reasoning)
        await self._write_and_count(
            lambda tx: write_evaluation(tx, session_id, evaluation, scores, read_at)
        )

    async def record_failure(
        self, session_id: str, failure: Failure, verdicts: Sequence[Verdict], read_at: int
    ) -> None:
        await self.transact(lambda tx: write_failure(tx, session_id, failure, verdicts, read_at))

    async def read_snapshots(
        self, session_ids: Sequence[str]
    ) -> tuple[dict[str, SnapshotBuilder], list[str]]:
        return await self.transact(
            lambda tx: reanalysis.fetch_snapshots(tx, session_ids, self._limits)
        )

    async def record_reanalyses(self, reanalyses: Sequence[Reanalysis]) -> set[str]:
        written_ids, deltas = await self.transact(
            lambda tx: reanalysis.write_reanalyses(tx, reanalyses, self.totals)
        )
        if self.totals:
            for delta in deltas:
                self.totals.add(delta)
        return written_ids

    async def _read_snapshot(
        self, tx: AsyncTransaction, session_id: str, memory: Reservation | None = None
    ) -> Snapshot:
        snapshot = await read_session(tx, session_id, self._limits, memory)
        if not has_code(snapshot.session.warnings, "ContentExpired"):
            return snapshot
        return replace(snapshot, previous_result=await read_stored_result(tx, session_id))

    async def _write_and_count(
        self, write: Callable[[AsyncTransaction], Awaitable[CounterDelta | None]]
    ) -> None:
        """Run ``write``, and add to the totals after the commit, so that a retry counts once."""
        if (delta := await self.transact(write)) and self.totals:
            self.totals.add(delta)


_HEALTH_CHECK_INTERVAL_SECONDS = 5


class MonitoredGraphStore(GraphStore):
    """A store for interactive queries: a transaction fails when the server stops responding.

    There is no timeout while the server answers health checks.
    """

    async def transact[T](self, work: Callable[[AsyncTransaction], Awaitable[T]]) -> T:
        transaction = asyncio.create_task(super().transact(work))
        monitor = asyncio.create_task(self._monitor_server())
        try:
            await asyncio.wait((transaction, monitor), return_when=asyncio.FIRST_COMPLETED)
            return transaction.result() if transaction.done() else monitor.result()
        finally:
            transaction.cancel()
            monitor.cancel()

    async def _monitor_server(self) -> NoReturn:
        while True:
            await asyncio.sleep(_HEALTH_CHECK_INTERVAL_SECONDS)
            await self.check()
