"""The controller: runs attempts of analyses, and writes their statuses and Events.

Every change to a resource, including our own writes, arrives through ``Controller.handle_event``.
A worker therefore performs one step and never plans the next, and idle resources use no memory.
"""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from cognition_protocols.analysis.core import AnalysisOptions
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.analysis.store import AnalysisStore
from cognition_protocols.analysis.timeout import run_with_timeout
from cognition_protocols.base.errors import AttemptError, Error, InputError
from cognition_protocols.base.records import Record
from cognition_protocols.evaluation.outcomes import format_error
from cognition_protocols.kube import status
from cognition_protocols.kube.client import ApiError, Body, Client, Conflict, NotFound, is_retryable
from cognition_protocols.kube.conditions import READY
from cognition_protocols.kube.decisions import (
    Event,
    ReconcileAction,
    build_events,
    decide_next_step,
)
from cognition_protocols.kube.kinds import ANALYSES, EVENTS, ResourceKind
from cognition_protocols.kube.types import Analysis, AnalysisSpec, AnalysisStatus, Key, Metadata
from cognition_protocols.kube.workqueue import WorkQueue
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.model import SessionResult
from cognition_protocols.runtime import monitoring
from cognition_protocols.runtime.logs import log_context
from cognition_protocols.runtime.retry import OutageLogger, retry_forever

logger = logging.getLogger(__name__)


async def attempt_analysis(
    pipeline: Pipeline, store: AnalysisStore, spec: AnalysisSpec
) -> SessionResult | AttemptError:
    """Analyse the session in ``spec``. Return any failure as an ``AttemptError``."""
    try:
        try:
            validate_spec_names(spec, pipeline.catalog)
        except InputError:
            # A CognitionProtocol applied together with this resource may not be loaded yet.
            await asyncio.sleep(1)
            validate_spec_names(spec, pipeline.catalog)
        result = await run_with_timeout(
            pipeline,
            store,
            spec.session_id,
            AnalysisOptions(evaluate=spec.evaluate, judge_policy=spec.judge_policy),
            seconds=spec.timeout_seconds,
            setting="spec.timeoutSeconds",
        )
        result.warnings[:0] = pipeline.catalog.list_threshold_warnings(
            threshold.to_threshold() for threshold in spec.thresholds
        )
        return result
    except Error as error:
        return AttemptError(error.reason, format_error(error), permanent=error.permanent)
    except Exception as error:
        logger.exception("unexpected error in the analysis of session %r", spec.session_id)
        return AttemptError(Error.reason, f"{type(error).__name__}; see the operator's log")


def validate_spec_names(spec: AnalysisSpec, catalog: Catalog) -> None:
    """Raise ``InputError`` for unknown protocols or metrics, which the CRD schema cannot check."""
    for name in spec.evaluate or ():
        if not (catalog.detectors.get(name) or catalog.evaluators.get(name)):
            known_names = ", ".join(sorted(catalog.detectors.names()))
            raise InputError(
                f"spec.evaluate: unknown protocol {name!r}; the known ones are {known_names}"
            )
    for name in spec.require:
        try:
            catalog.check_protocol(name)
        except InputError as error:
            raise InputError(f"spec.require: {error}") from None
    for threshold in spec.thresholds:
        try:
            catalog.check_threshold(threshold.to_threshold())
        except InputError as error:
            raise InputError(f"spec.thresholds: {error}") from None


def to_body(status: Record) -> Body:
    return status.model_dump(mode="json", exclude_none=True)


async def read_analysis(client: Client, key: Key) -> Analysis:
    return Analysis.model_validate(await client.get(ANALYSES, *key))


async def write_status(
    client: Client, analysis: Analysis, status: AnalysisStatus
) -> Analysis | None:
    """Replace the status of ``analysis``. Return ``None`` if it was changed or deleted meanwhile.

    Retries during an outage, because a dropped result would cost an attempt.
    """
    versions = [analysis.metadata.resource_version]

    async def try_replace_status() -> Analysis | None:
        # Only the first request can use the cached resource version.
        if versions:
            version = versions.pop()
        else:
            latest = await read_analysis(client, analysis.key)
            if not _has_same_spec(latest, analysis):
                return None
            if latest.status == status:  # The write succeeded, but its response was lost.
                return latest
            if latest.status != analysis.status:
                return None
            version = latest.metadata.resource_version
        stored = await client.replace_status(
            ANALYSES, *analysis.key, to_body(status), resource_version=version
        )
        return Analysis.model_validate(stored)

    outage = OutageLogger(logger, f"writing the status of {analysis.key}")
    try:
        while True:
            with suppress(Conflict):
                return await retry_forever(
                    try_replace_status, is_retryable=is_retryable, outage=outage
                )
    except NotFound:
        return None


async def post_event(client: Client, kind: ResourceKind, metadata: Metadata, event: Event) -> None:
    """Post ``event`` without retrying: an Event only repeats what the status says."""
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    body = {
        "metadata": {"name": f"{metadata.uid}.{time.time_ns():x}"},
        "involvedObject": {
            "apiVersion": kind.api_version,
            "kind": kind.name,
            "namespace": metadata.namespace,
            "name": metadata.name,
            "uid": metadata.uid,
        },
        "source": {"component": "cognition-protocols"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
        **event._asdict(),
    }
    try:
        await client.create(EVENTS, metadata.namespace, body)
    except ApiError as error:
        logger.warning(
            "cannot post an Event for %s/%s: %s", metadata.namespace, metadata.name, error
        )


def _has_same_spec(first: Analysis, second: Analysis) -> bool:
    is_same_generation = first.metadata.generation == second.metadata.generation
    return is_same_generation and first.metadata.uid == second.metadata.uid


Attempt = Callable[[AnalysisSpec], Awaitable[SessionResult | AttemptError]]

_ERROR_RETRY_SECONDS = 5
_RELEASE_TIMEOUT_SECONDS = 2


class _RunningAttempt(NamedTuple):
    generation: int
    task: asyncio.Task[None]


class Controller:
    def __init__(self, client: Client, attempt: Attempt, *, concurrency: int) -> None:
        self._client = client
        self._attempt = attempt
        self._concurrency = concurrency
        self._queue: WorkQueue[Key, Analysis] = WorkQueue()
        self._active_since: datetime | None = None
        # Keyed by uid, because a name can be reused after a deletion.
        self._running: dict[str, _RunningAttempt] = {}
        self._interrupted_attempts: list[tuple[Analysis, AnalysisStatus]] = []
        monitoring.QUEUE_DEPTH.set_function(lambda: len(self._queue) if self._active_since else 0)
        monitoring.IN_PROGRESS.set_function(lambda: len(self._running))

    def has_work(self) -> bool:
        return bool(self._running or len(self._queue))

    def handle_event(self, analysis: Analysis, *, is_deleted: bool) -> None:
        """Queue ``analysis`` if it needs a step. A standby queues too, for a fast takeover."""
        running = self._running.get(analysis.metadata.uid)
        if running and (is_deleted or analysis.metadata.generation > running.generation):
            running.task.cancel()
        step = (
            ReconcileAction.NONE
            if is_deleted
            else decide_next_step(analysis, _get_utc_now(), self._active_since)
        )
        if step is ReconcileAction.NONE:
            self._queue.discard(analysis.key)
        elif isinstance(step, datetime):
            self._queue.add_after(analysis.key, (step - _get_utc_now()).total_seconds())
        else:
            # A user is waiting for the effect of an edit, so it has priority over the backlog.
            is_edited = analysis.metadata.generation > 1 and not analysis.is_observed
            self._queue.add(
                analysis.key, analysis, first=is_edited or step is not ReconcileAction.ATTEMPT
            )

    async def run(self) -> None:
        """Run the workers until cancelled. Only the holder of the Lease may call this."""
        self._active_since = _get_utc_now()
        self._interrupted_attempts.clear()
        async with asyncio.TaskGroup() as workers:
            for _ in range(self._concurrency):
                workers.create_task(self._run_worker())
            try:
                await asyncio.Future()
            finally:
                # Before the workers are cancelled. Otherwise a late event of an interrupted attempt
                # would postpone it until its timeout.
                self._active_since = None

    async def release_attempts(self) -> None:
        """Refund the attempts that shutdown interrupted.

        Call this after ``run`` has ended and before the Lease is released.
        """

        async def release_attempt(analysis: Analysis, running_status: AnalysisStatus) -> None:
            running = analysis.model_copy(update={"status": running_status})
            await write_status(
                self._client, running, status.build_released_status(running, _get_utc_now())
            )

        try:
            async with asyncio.timeout(_RELEASE_TIMEOUT_SECONDS):
                await asyncio.gather(
                    *(release_attempt(*interrupted) for interrupted in self._interrupted_attempts)
                )
        except TimeoutError, ApiError:
            logger.warning(
                "cannot release some interrupted attempts; they count toward backoffLimit"
            )

    async def _run_worker(self) -> None:
        while True:
            key, cached_analysis = await self._queue.take()
            try:
                with log_context(resource=str(key)):
                    await self._reconcile(cached_analysis or await read_analysis(self._client, key))
            except NotFound, Conflict:
                pass  # The watch delivers the newer state.
            except asyncio.CancelledError:
                self._queue.add(key, first=True)
                raise
            except Exception as error:
                is_unexpected = not isinstance(error, ApiError)
                logger.error("cannot reconcile %s: %s", key, error, exc_info=is_unexpected)
                self._queue.postpone(key, _ERROR_RETRY_SECONDS)
            finally:
                self._queue.release(key)

    async def _reconcile(self, analysis: Analysis) -> None:
        now, metadata = _get_utc_now(), analysis.metadata
        with log_context(session=analysis.spec.session_id):
            match decide_next_step(analysis, now, self._active_since):
                case ReconcileAction.ATTEMPT:
                    await self._supervise_attempt(
                        analysis, status.build_running_status(analysis, now)
                    )
                case ReconcileAction.SUSPEND:
                    await write_status(
                        self._client, analysis, status.build_suspended_status(analysis, now)
                    )
                case ReconcileAction.GIVE_UP:
                    await self._record_outcome(
                        analysis, analysis.status, status.build_interrupted_status(analysis, now)
                    )
                case ReconcileAction.DELETE:
                    uid, version = metadata.uid, metadata.resource_version
                    await self._client.delete(
                        ANALYSES, *analysis.key, uid=uid, resource_version=version
                    )
                    logger.info("deleted %s: ttlSecondsAfterFinished expired", analysis.key)
                case datetime() as due_time:
                    self._queue.postpone(analysis.key, (due_time - now).total_seconds())

    async def _supervise_attempt(self, analysis: Analysis, running_status: AnalysisStatus) -> None:
        """Run an attempt in a separate task, which ``handle_event`` can cancel on its own."""
        task = asyncio.create_task(self._run_attempt(analysis, running_status))
        self._running[analysis.metadata.uid] = _RunningAttempt(analysis.metadata.generation, task)
        try:
            await task
        except asyncio.CancelledError:
            if (worker := asyncio.current_task()) and worker.cancelling():
                self._interrupted_attempts.append((analysis, running_status))
                raise
            logger.info(
                "cancelled the attempt of %s: the resource changed or was deleted", analysis.key
            )
        finally:
            del self._running[analysis.metadata.uid]

    async def _run_attempt(self, analysis: Analysis, running_status: AnalysisStatus) -> None:
        if running := await write_status(self._client, analysis, running_status):
            outcome = await self._attempt(running.spec)
            outcome_status = status.build_outcome_status(
                running, outcome, _get_utc_now(), random.random()
            )
            await self._record_outcome(running, analysis.status, outcome_status)

    async def _record_outcome(
        self, analysis: Analysis, before: AnalysisStatus, after: AnalysisStatus
    ) -> None:
        if not await write_status(self._client, analysis, after):
            return
        ready = after.get_condition(READY)
        assert ready
        if after.phase == "Retrying":
            monitoring.RETRIES.labels(ready.reason).inc()
        else:
            monitoring.ANALYSES.labels(after.phase.lower()).inc()
        level = logging.INFO if after.phase == "Succeeded" else logging.WARNING
        fields = {"phase": after.phase, "reason": ready.reason, "attempts": after.attempts}
        logger.log(level, "%s is %s: %r", analysis.key, after.phase, ready.message, extra=fields)
        for event in build_events(before, after):
            await post_event(self._client, ANALYSES, analysis.metadata, event)


def _get_utc_now() -> datetime:
    return datetime.now(UTC)
