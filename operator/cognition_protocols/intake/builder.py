"""Builds each session that is due, stores it, and requests its analysis.

Every step is idempotent, and a session stays due until the last step is done. So a replica may die
at any point: another takes over when the lease expires.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Protocol

from prometheus_client import Counter

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.base.errors import (
    AttemptError,
    DependencyError,
    GraphUnavailable,
    SessionTooLarge,
)
from cognition_protocols.base.settings import MIB, Limits
from cognition_protocols.intake.sessions import build_session
from cognition_protocols.runtime.logs import log_context
from cognition_protocols.runtime.retry import OutageLogger
from cognition_protocols.runtime.shutdown import run_background_tasks
from cognition_protocols.storage.interface import SpanStore
from cognition_protocols.storage.model import LEASE_SECONDS, BuildLease, LeaseLost, Schedule
from cognition_protocols.storage.sources import compute_fingerprint

logger = logging.getLogger(__name__)

SESSIONS = Counter(
    "cognition_protocols_intake_sessions", "Session builds, by outcome.", ["outcome"]
)

_MAX_CONCURRENT_BUILDS = 4
#: Sessions larger than this are built one at a time.
_LARGE_SESSION_BYTES = 8 * MIB
#: Stored bytes allowed per byte of session text: records hold more, and may have been sent twice.
_STORAGE_OVERHEAD_FACTOR = 4
_BUILD_FAILED_ERROR = AttemptError(
    "SessionNotBuilt",
    "the intake could not store the session's newest spans; it will retry, and its log has the "
    "cause",
)
_LIVE_WARNING = CodedWarning(
    "SessionLive", "the session is still receiving spans, and is analysed again once it is quiet"
)


class AnalysisRequester(Protocol):
    """Requests analyses, through Kubernetes resources or a queue."""

    @property
    def liveness_error(self) -> str | None:
        """Why the liveness probe should fail, or None."""

    async def wait_for_capacity(self) -> int:
        """Wait until more analyses may be requested, and return how many."""

    async def request(self, session_id: str) -> None: ...

    async def withdraw(self, session_id: str) -> None:
        """Cancel the analyses of a session that is no longer stored."""


class SessionBuilder:
    def __init__(
        self,
        store: SpanStore,
        analyses: AnalysisRequester,
        limits: Limits,
        schedule: Schedule,
        *,
        sends_results: bool,
    ) -> None:
        self._store, self._analyses = store, analyses
        self._limits, self._schedule = limits, schedule
        self._sends_results = sends_results
        self._large_session_lock = asyncio.Lock()
        self._outage = OutageLogger(logger, "building sessions")

    async def run(self) -> None:
        poll_seconds = min(max(self._schedule.quiet_seconds / 10, 0.1), 1)
        tasks: set[asyncio.Task[None]] = set()
        async with asyncio.TaskGroup() as group:
            while True:
                if len(tasks) == _MAX_CONCURRENT_BUILDS:
                    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                capacity = await self._analyses.wait_for_capacity()
                tasks = {task for task in tasks if not task.done()}
                leases = await self._acquire_leases(
                    min(capacity, _MAX_CONCURRENT_BUILDS - len(tasks))
                )
                tasks.update(group.create_task(self._process_lease(lease)) for lease in leases)
                if self._outage.is_failing or not leases:
                    await asyncio.sleep(1 if self._outage.is_failing else poll_seconds)

    async def _acquire_leases(self, count: int) -> list[BuildLease]:
        try:
            leases = await self._store.lease_due_sessions(count)
        except DependencyError as error:
            self._outage.record_failure(error)
            return []
        if not leases:
            self._outage.record_recovery()
        return leases

    async def _process_lease(self, lease: BuildLease) -> None:
        outcome = "postponed"
        with log_context(session=lease.session_id):
            try:
                async with run_background_tasks(self._renew_periodically(lease)):
                    outcome, fingerprint = await self._refresh_session(lease)
                async with _postpone_on(GraphUnavailable):
                    await self._store.finish_build(lease, fingerprint, self._schedule)
                self._outage.record_recovery()
            except LeaseLost:
                pass
            except _BuildPostponed as error:
                outcome = "postponed"
                self._outage.record_failure(error)
                # The delay keeps this session from being leased again immediately.
                await asyncio.sleep(1)
                with suppress(DependencyError):
                    await self._store.release_lease(lease)
            except Exception:
                # The lease is left to expire, which takes longer after each failure.
                outcome = "failed"
                logger.exception("cannot build session %r, retrying", lease.session_id)
                await self._mark_failed(lease)
        SESSIONS.labels(outcome).inc()

    async def _mark_failed(self, lease: BuildLease) -> None:
        """Make the session's analyses fail, which would otherwise pass on the outdated calls."""
        try:
            if await self._store.mark_build_failed(lease, _BUILD_FAILED_ERROR):
                await self._analyses.request(lease.session_id)
        except LeaseLost:
            pass
        except Exception:
            logger.exception("cannot mark the analyses of session %r as failed", lease.session_id)

    async def _renew_periodically(self, lease: BuildLease) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 3)
            with suppress(DependencyError):
                await self._store.renew_lease(lease)

    async def _refresh_session(self, lease: BuildLease) -> tuple[str, str | None]:
        """Build the session and request its analysis. Return the outcome and the fingerprint."""
        session_id = lease.session_id
        async with _postpone_on(GraphUnavailable):
            if await self._store.is_platform_session(session_id):
                logger.info(
                    "session %r was written by the platform, and is not modified", session_id
                )
                return "platform", None
            size = await self._store.get_received_size(session_id)
            async with self._large_session_lock if size > _LARGE_SESSION_BYTES else nullcontext():
                try:
                    fingerprint = await self._build_and_store(lease, size)
                except _TracesChanged:
                    return "postponed", lease.fingerprint
            if not fingerprint and lease.is_partial:
                return "unchanged", lease.fingerprint
            if not fingerprint and not await self._store.withdraw_session(lease):
                return "empty", None
        if fingerprint and fingerprint == lease.fingerprint:
            return "unchanged", fingerprint
        async with _postpone_on(DependencyError):
            await (self._analyses.request if fingerprint else self._analyses.withdraw)(session_id)
        return "built" if fingerprint else "empty", fingerprint

    async def _build_and_store(self, lease: BuildLease, size: int) -> str | None:
        """Build and store the session. Return its fingerprint, or None if it has no calls."""
        try:
            self._limits.check_session(
                lease.session_id, calls=0, size=size // _STORAGE_OVERHEAD_FACTOR
            )
            chunks, received_at = await self._store.read_chunks(lease.session_id)
            split_state = await self._store.read_split_state(lease.session_id)
            built, answers, groups_by_session = await asyncio.to_thread(
                build_session, lease.session_id, chunks, self._limits, split_state
            )
        except SessionTooLarge as error:
            if lease.fingerprint != str(error):
                await self._store.write_received_session(lease, error, str(error), lease.taken_at)
            return str(error)
        del chunks
        if await self._store.join_traces(lease.session_id, answers, self._schedule):
            raise _TracesChanged
        if groups_by_session:
            await self._store.link_environments(lease.session_id, groups_by_session)
        if not built:
            return None
        session, fingerprint = built
        if lease.is_live:
            session.warnings.append(_LIVE_WARNING)
            fingerprint = await asyncio.to_thread(compute_fingerprint, session)
        if fingerprint != lease.fingerprint:
            anchor = session.anchor if self._sends_results else None
            await self._store.write_received_session(
                lease, session, fingerprint, received_at, anchor
            )
        return fingerprint


class _TracesChanged(Exception):
    """The session gained or lost a trace during the build, so the built session is outdated."""


class _BuildPostponed(Exception):
    """A dependency is unavailable, so the build is retried without counting as a failure."""


@asynccontextmanager
async def _postpone_on(error_type: type[Exception]) -> AsyncIterator[None]:
    try:
        yield
    except error_type as error:
        raise _BuildPostponed(error) from None
