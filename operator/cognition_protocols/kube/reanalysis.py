"""Applies each new revision of a CognitionProtocol to stored sessions and finished analyses.

The sessions of its window are analysed again. Finished analyses get ``status.staleProtocols``.

The graph shows which sessions are left, and the status has this shard's cursor and counts, so a
restart repeats only the batches that were running. The cursor is a hash range, so that the status
holds no session id, which ``forget`` would have to remove.

Staleness is decided from the revisions in the status. Those of the stored result do not count,
because bulk reanalysis replaces that result and leaves the status with its old values.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import groupby

from pydantic import ValidationError

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.analysis.reanalysis import Outcome, reanalyze_sessions
from cognition_protocols.analysis.store import ReanalysisStore
from cognition_protocols.base.errors import Error
from cognition_protocols.evaluation.outcomes import format_error
from cognition_protocols.kube.client import Body, Client, Expired
from cognition_protocols.kube.conditions import truncate_middle
from cognition_protocols.kube.controller import write_status
from cognition_protocols.kube.definitions import DefinitionController
from cognition_protocols.kube.kinds import ANALYSES
from cognition_protocols.kube.shards import Shard, compute_hash_range
from cognition_protocols.kube.types import MAX_STALE_PROTOCOLS, Analysis, Key, ReanalysisStatus
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.results.filters import Selection
from cognition_protocols.results.revisions import can_protocol_apply
from cognition_protocols.results.summary import SessionSummary
from cognition_protocols.runtime import monitoring
from cognition_protocols.runtime.retry import OutageLogger
from cognition_protocols.storage.interface import ResultStore

logger = logging.getLogger(__name__)

_BATCH_SIZE = 50
# Several batches run at once, so that the graph and the worker processes are both kept busy.
_CONCURRENT_BATCHES = 4
_CONCURRENT_ANALYSES = 8
_POLL_SECONDS = 0.1
_RETRY_SECONDS = 5
# How long a batch waits for live analyses. Without a limit, steady traffic would starve it.
_MAX_YIELD_SECONDS = 5
_MAX_ERROR_BYTES = 300

type _BatchResult = tuple[Sequence[str], Counter[Outcome]]


def _iter_batches(session_ids: Iterable[str]) -> Iterator[list[str]]:
    """Yield batches of whole hash ranges in ascending order, so that a cursor splits no range."""
    batch: list[str] = []
    for _, range_ids in groupby(sorted(session_ids, key=compute_hash_range), compute_hash_range):
        batch += range_ids
        if len(batch) >= _BATCH_SIZE:
            yield batch
            batch = []
    if batch:
        yield batch


class ReanalysisController:
    """``has_live_work`` tells whether ProtocolAnalysis resources are running or queued."""

    def __init__(
        self,
        definitions: DefinitionController,
        pipeline: Pipeline,
        store: ReanalysisStore,
        shard: Shard,
        has_live_work: Callable[[], bool],
    ) -> None:
        self._definitions, self._pipeline, self._store = definitions, pipeline, store
        self._shard, self._has_live_work = shard, has_live_work
        #: Shared by all protocols, which therefore take turns.
        self._batch_slots = asyncio.Semaphore(_CONCURRENT_BATCHES)
        #: Shared by all batches. They then finish in turn, and a write overlaps the next analyses.
        self._analysis_slots = asyncio.Semaphore(pipeline.limit_concurrency(_CONCURRENT_ANALYSES))
        self._yield_lock = asyncio.Lock()

    async def run(self) -> None:
        """Run until cancelled. Only the holder of the Lease may call this."""
        running: dict[str, tuple[ProtocolDefinition, asyncio.Task[None]]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                declared = self._pipeline.catalog.declared
                for name, (definition, task) in list(running.items()):
                    if declared.get(name) is not definition:
                        task.cancel()
                        await asyncio.wait([task])
                        del running[name]
                for name, definition in declared.items():
                    if definition.spec.reanalyze_window and name not in running:
                        running[name] = definition, tasks.create_task(self._reconcile(definition))
                await asyncio.sleep(_POLL_SECONDS)

    async def _reconcile(self, definition: ProtocolDefinition) -> None:
        outage = OutageLogger(logger, f"reanalysing for protocol {definition.name!r}")
        processed_ids: set[str] = set()
        try:
            while True:
                try:
                    await self._reanalyze(definition, processed_ids)
                except Error as error:
                    outage.record_failure(error)
                    message = format_error(error)
                except Exception as error:
                    logger.exception("unexpected error in the reanalysis of %r", definition.name)
                    message = f"{type(error).__name__}; see the operator's log"
                else:
                    outage.record_recovery()
                    return
                with suppress(Error):
                    await self._definitions.update_reanalysis(
                        definition, partial(self._set_error, message)
                    )
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            monitoring.REANALYSIS_PENDING.remove_by_labels({"protocol": definition.name})

    async def _reanalyze(self, definition: ProtocolDefinition, processed_ids: set[str]) -> None:
        """``processed_ids`` is kept across retries, because it is more exact than the cursor."""
        status = await self._definitions.update_reanalysis(definition, lambda _: None)
        progress = status.get_shard(self._shard.index, self._shard.count)
        if progress.done:
            return
        progress.error = None
        pending = monitoring.REANALYSIS_PENDING.labels(definition.name)

        async def save_progress() -> None:
            pending.set(progress.total - progress.processed)
            await self._definitions.update_reanalysis(
                definition, lambda latest: latest.set_shard(progress)
            )

        # List again at the end: an analysis that ran during the edit has stored the old revision.
        while not progress.done:
            await self._yield_to_live_work()
            stale_ids = await self._store.list_stale_ids(
                definition.name, status.revision, status.since
            )
            if not processed_ids:
                processed_ids.update(
                    item for item in stale_ids if compute_hash_range(item) < progress.cursor
                )
            session_ids = [
                item for item in stale_ids if item not in processed_ids and self._shard.owns(item)
            ]
            progress.total, progress.done = progress.processed + len(session_ids), not session_ids
            await save_progress()
            async with aclosing(self._run_batches(definition, session_ids)) as batches:
                async for batch, counts in batches:
                    for outcome, count in counts.items():
                        setattr(progress, outcome, getattr(progress, outcome) + count)
                    progress.cursor = max(progress.cursor, compute_hash_range(batch[-1]) + 1)
                    await save_progress()
                    processed_ids.update(batch)
        logger.info("reanalysed for protocol %r: %s", definition.name, progress.format_counts())

    async def _run_batches(
        self, definition: ProtocolDefinition, session_ids: Sequence[str]
    ) -> AsyncGenerator[_BatchResult]:
        """Yield each batch and its counts, in order, so that the cursor skips none."""

        async def run_batch(batch: Sequence[str]) -> _BatchResult:
            async with self._batch_slots:
                await self._yield_to_live_work()
                reserve_judge = partial(self._reserve_judge, definition)
                return batch, await reanalyze_sessions(
                    self._pipeline,
                    self._store,
                    definition.name,
                    batch,
                    reserve_judge,
                    self._analysis_slots,
                )

        running: deque[asyncio.Task[_BatchResult]] = deque()
        try:
            for batch in _iter_batches(session_ids):
                running.append(asyncio.create_task(run_batch(batch)))
                if len(running) == _CONCURRENT_BATCHES:
                    yield await running.popleft()
            while running:
                yield await running.popleft()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _yield_to_live_work(self) -> None:
        """Wait for live analyses. While there are any, callers proceed one per timeout."""
        async with self._yield_lock:
            deadline = time.monotonic() + _MAX_YIELD_SECONDS
            while self._has_live_work() and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)

    async def _reserve_judge(self, definition: ProtocolDefinition, requested_count: int) -> int:
        """Count sessions against the budget before they ask, so that a crash cannot exceed it."""
        granted_count = 0

        def reserve_sessions(status: ReanalysisStatus) -> None:
            nonlocal granted_count
            available_count = definition.spec.reanalyze_judge_sessions - status.judged
            granted_count = max(0, min(requested_count, available_count))
            status.judged += granted_count

        await self._definitions.update_reanalysis(definition, reserve_sessions)
        return granted_count

    def _set_error(self, message: str, status: ReanalysisStatus) -> None:
        progress = status.get_shard(self._shard.index, self._shard.count)
        progress.error = truncate_middle(message, _MAX_ERROR_BYTES)
        status.set_shard(progress)


_STALENESS_POLL_SECONDS = 0.5
# The delay after each status write, without and with live analyses.
_IDLE_DELAY_SECONDS, _BUSY_DELAY_SECONDS = 0.05, 1
# How long after its `completionTime` a status may be written, and so be missing from a listing.
_MAX_WRITE_DELAY = timedelta(minutes=1)


def list_changed_protocols(analysis: Analysis, revisions: Mapping[str, str]) -> list[str]:
    """List the protocols for which the final result of ``analysis`` lacks ``revisions``."""
    status = analysis.status
    if not analysis.is_finished or status.protocols is None:
        return []
    recorded = {**(status.revisions or {}), **{p.name: p.revision for p in status.protocols}}
    return [
        name
        for name, revision in revisions.items()
        # A truncated status may have dropped the entry.
        if recorded.get(name) != revision and (name in recorded or not status.truncated)
    ]


def list_stale_protocols(
    analysis: Analysis, session: SessionSummary | None, catalog: Catalog
) -> list[str]:
    """Return ``status.staleProtocols``. ``session`` decides for protocols without a finding."""
    status = analysis.status
    detected = {protocol.name for protocol in status.protocols or ()}
    changed = [
        name
        for name in list_changed_protocols(analysis, catalog.revisions)
        if name in detected or (session and can_protocol_apply(name, session, catalog))
    ]
    # Deleting a protocol does not make a result of an earlier revision current.
    deleted = detected.intersection(status.stale_protocols or ()).difference(catalog.revisions)
    return sorted({*changed, *deleted})[:MAX_STALE_PROTOCOLS]


def _iter_valid_analyses(items: Iterable[Body]) -> Iterator[Analysis]:
    """Skip a resource that only another version of the CRD accepts. The watcher logs it."""
    for item in items:
        with suppress(ValidationError):
            yield Analysis.model_validate(item)


class StalenessController:
    """``has_live_work`` tells whether ProtocolAnalysis resources are running or queued."""

    def __init__(
        self,
        client: Client,
        store: ResultStore,
        catalog: Catalog,
        has_live_work: Callable[[], bool],
    ) -> None:
        self._client, self._store, self._catalog = client, store, catalog
        self._has_live_work = has_live_work
        #: When the last listing began. ``None`` for a standby.
        self._listed_at: datetime | None = None
        self._pending: dict[Key, Analysis] = {}

    def handle_event(self, analysis: Analysis) -> None:
        """Queue an analysis that ran during an edit, and so finished after the listing began."""
        completion_time = analysis.status.completion_time
        if (
            self._listed_at
            and completion_time
            and completion_time >= self._listed_at - _MAX_WRITE_DELAY
            and list_changed_protocols(analysis, self._catalog.revisions)
        ):
            self._pending[analysis.key] = analysis

    async def run(self, scope: Sequence[str | None], selector: str | None) -> None:
        """Run until cancelled. Only the holder of the Lease may call this."""
        outage, applied_revisions = OutageLogger(logger, "marking stale analyses"), None
        try:
            while True:
                try:
                    if (revisions := self._catalog.revisions) != applied_revisions:
                        applied_revisions = None
                        await self._reconcile_all(scope, selector)
                        applied_revisions = revisions
                    pending, self._pending = self._pending, {}
                    await self._reconcile(list(pending.values()))
                except Expired:  # The listing outlasted its continue token, and starts again.
                    pass
                except Exception as error:
                    is_expected = isinstance(error, Error)
                    if not (is_expected or outage.is_failing):
                        logger.exception("unexpected error while marking stale analyses")
                    outage.record_failure(error if is_expected else type(error).__name__)
                    applied_revisions = None
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    outage.record_recovery()
                await asyncio.sleep(_STALENESS_POLL_SECONDS)
        finally:
            self._listed_at = None

    async def _reconcile_all(self, scope: Sequence[str | None], selector: str | None) -> None:
        self._listed_at, self._pending = datetime.now(UTC), {}
        for namespace in scope:
            async for page in self._client.list_pages(ANALYSES, namespace, selector):
                await self._reconcile(list(_iter_valid_analyses(page["items"])))

    async def _reconcile(self, analyses: Sequence[Analysis]) -> None:
        sessions = await self._read_sessions(analyses)
        for analysis in analyses:
            session = sessions.get(analysis.spec.session_id)
            names = list_stale_protocols(analysis, session, self._catalog) or None
            if analysis.is_finished and names != analysis.status.stale_protocols:
                status = analysis.status.model_copy(update={"stale_protocols": names})
                await write_status(self._client, analysis, status)
                await asyncio.sleep(
                    _BUSY_DELAY_SECONDS if self._has_live_work() else _IDLE_DELAY_SECONDS
                )

    async def _read_sessions(self, analyses: Sequence[Analysis]) -> dict[str, SessionSummary]:
        """Read the labels and skills of the sessions that have no finding of a changed protocol."""
        session_ids = {
            analysis.spec.session_id
            for analysis in analyses
            for name in list_changed_protocols(analysis, self._catalog.revisions)
            if all(protocol.name != name for protocol in analysis.status.protocols or ())
        }
        sessions: list[SessionSummary] = []
        if session_ids:
            selection = Selection(sessions=sorted(session_ids))
            await self._store.scan_summaries(selection, self._catalog, sessions.append, metrics=[])
        return {session.session_id: session for session in sessions}
