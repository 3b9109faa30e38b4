"""Analyses the sessions of an embedded store in this process, in place of an operator."""

import asyncio
import fcntl
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from cognition_protocols.analysis.core import AnalysisOptions
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.analysis.timeout import run_with_timeout
from cognition_protocols.base.errors import (
    AttemptError,
    DependencyError,
    Error,
    InputError,
    SessionNotFound,
)
from cognition_protocols.runtime.logs import log_context
from cognition_protocols.runtime.retry import OutageLogger
from cognition_protocols.storage.model import hash_key
from cognition_protocols.storage.sqlite.analysis_queue import DueAnalysis
from cognition_protocols.storage.sqlite.store import SqliteStore

logger = logging.getLogger(__name__)

CONCURRENCY = min(os.process_cpu_count() or 1, 4)
_TIMEOUT_SECONDS = 600
_MAX_RETRIES = 8
#: How soon the work of another process, or a retry, is noticed.
_POLL_SECONDS = 1


class AnalyzerLocked(InputError):
    """Another process analyses the store."""


@contextmanager
def lock_analyzer(directory: Path) -> Iterator[None]:
    """Be the only process that analyses the store in ``directory``, or raise ``AnalyzerLocked``."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AnalyzerLocked(
                f"another `serve --data` or `load --data` is running on {directory}"
            ) from None
        yield
    finally:
        os.close(descriptor)


def hash_configuration(pipeline: Pipeline) -> str:
    """Hash what changes a result, apart from the session, the declared protocols and the judge."""
    catalog = pipeline.catalog
    installed_protocols = sorted(set(catalog.detectors.names()) - catalog.declared.keys())
    release = metadata.version("cognition-protocols")
    return hash_key(
        repr((release, installed_protocols, pipeline.prices.private, pipeline.declarations))
    )


class LocalAnalyses:
    """An ``AnalysisRequester`` that consumes the store's queue. Run it under ``lock_analyzer``."""

    liveness_error = None

    def __init__(
        self,
        store: SqliteStore,
        pipeline: Pipeline,
        on_error: Callable[[Error], None] = lambda error: logger.warning("%s", error),
    ) -> None:
        self._store, self._pipeline, self._on_error = store, pipeline, on_error
        self._running_ids: set[str] = set()
        self._changed = asyncio.Event()
        self._outage = OutageLogger(logger, "analysing sessions")

    async def wait_for_capacity(self) -> int:
        return CONCURRENCY

    async def request(self, session_id: str) -> None:
        """The write has enqueued the session, so only wake the consumer."""
        self._changed.set()

    async def withdraw(self, session_id: str) -> None:
        """Do nothing: deleting the session has dequeued it."""

    async def run(self, *, until_idle: bool = False) -> None:
        """Analyse the sessions that are due. With ``until_idle``, return when none is."""
        concurrency = self._pipeline.limit_concurrency(CONCURRENCY)
        async with asyncio.TaskGroup() as group:
            while True:
                self._changed.clear()
                was_idle = not self._running_ids
                for analysis in await self._list_due(concurrency - len(self._running_ids)):
                    self._running_ids.add(analysis.session_id)
                    group.create_task(self._process_analysis(analysis))
                if until_idle and was_idle and not self._running_ids:
                    return
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS)

    async def _list_due(self, count: int) -> list[DueAnalysis]:
        try:
            return await self._store.list_due_analyses(count, tuple(self._running_ids))
        except DependencyError as error:
            self._outage.record_failure(error)
            return []

    async def _process_analysis(self, analysis: DueAnalysis) -> None:
        try:
            with log_context(session=analysis.session_id):
                if error := await self._analyze_session(analysis):
                    self._on_error(Error(f"session {analysis.session_id!r}: {error}"))
                    is_final = error.permanent or analysis.failure_count >= _MAX_RETRIES
                    retry_seconds = None if is_final else min(2 << analysis.failure_count, 300)
                    await self._store.fail_analysis(analysis, retry_seconds)
                else:
                    await self._store.finish_analysis(analysis)
            self._outage.record_recovery()
        except DependencyError as error:
            self._outage.record_failure(error)
            await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._running_ids.discard(analysis.session_id)
            self._changed.set()

    async def _analyze_session(self, analysis: DueAnalysis) -> Error | None:
        # An edit of a protocol must not send every stored session to the judge.
        options = AnalysisOptions(judge_policy="Never" if analysis.is_reanalysis else "IfNeeded")
        try:
            result = await run_with_timeout(
                self._pipeline,
                self._store,
                analysis.session_id,
                options,
                seconds=_TIMEOUT_SECONDS,
                setting=None,
            )
        except SessionNotFound:
            return None
        except Error as error:
            return error
        except Exception:
            logger.exception("cannot analyse session %r", analysis.session_id)
            return Error("the analysis failed; see the log")
        for problem in result.problems:
            message = f"{problem.protocol}: {problem.message}"
            return AttemptError(problem.reason, message, permanent=problem.permanent)
        return None
