"""The direct worker, which analyses each message's session itself, without Kubernetes.

With ``--run-once`` it processes messages from a file or the command line, without a broker. That
mode's output and exit status must stay compatible with scripts that use the old worker.
"""

import asyncio
import json
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from uuid import uuid4

from cognition_protocols.analysis.core import AnalysisOptions
from cognition_protocols.analysis.exporter import EXPORTER, register_exporter
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.analysis.store import AnalysisStore
from cognition_protocols.analysis.timeout import run_with_timeout
from cognition_protocols.base.errors import (
    AttemptError,
    Error,
    GraphUnavailable,
    InputError,
    SessionNotFound,
    WaitingForMemory,
)
from cognition_protocols.messaging.broker import Broker
from cognition_protocols.messaging.consumer import Consumer, DependencyOutage, Postponed
from cognition_protocols.messaging.messages import InvalidMessage, Job, QueueMessage, decode_message
from cognition_protocols.messaging.outbox import Outbox
from cognition_protocols.messaging.settings import BrokerSettings, Queues, QueueSettings
from cognition_protocols.runtime import monitoring
from cognition_protocols.runtime.retry import OutageLogger, retry_forever
from cognition_protocols.runtime.shutdown import handle_shutdown_signals
from cognition_protocols.storage.neo4j.deletion import collect_orphans
from cognition_protocols.storage.neo4j.settings import GraphSettings
from cognition_protocols.storage.neo4j.store import GraphStore

logger = logging.getLogger(__name__)


class IncompleteAnalysis(AttemptError):
    """A detector, evaluator or metric failed. The other results were stored."""


async def analyze_and_store(
    pipeline: Pipeline, store: AnalysisStore, session_id: str, seconds: int
) -> None:
    """Analyse the session and store the results, or raise an ``Error``."""
    setting = "COGNITION_PROTOCOLS_TIMEOUT_SECONDS"
    with monitoring.IN_PROGRESS.track_inprogress():
        result = await run_with_timeout(
            pipeline, store, session_id, AnalysisOptions(), seconds=seconds, setting=setting
        )
    if problems := result.problems:
        raise IncompleteAnalysis(
            problems[0].reason,
            "; ".join(f"{problem.protocol}: {problem.message}" for problem in problems),
            permanent=problems[0].permanent,
        )
    logger.info("analysed session %r; activated: %s", session_id, result.protocols_activated)


_GRAPH_RETRY_SECONDS = 2


class Worker:
    def __init__(
        self,
        pipeline: Pipeline,
        store: AnalysisStore,
        outbox: Outbox,
        timeout_seconds: int,
        max_sessions: float,
    ) -> None:
        self._pipeline, self._store, self._outbox = pipeline, store, outbox
        self._timeout_seconds, self._remaining_sessions = timeout_seconds, max_sessions
        self.connected = asyncio.Event()
        self._outage = OutageLogger(logger, "connecting to Neo4j")

    @property
    def readiness_error(self) -> str | None:
        """The readiness probe's error message, or ``None``."""
        return self._outage.cause or (
            None if self.connected.is_set() else "not connected to Neo4j yet"
        )

    async def wait_for_capacity(self) -> float:
        if self._remaining_sessions:
            await retry_forever(
                partial(self._store.check, writable=True),
                is_retryable=self._is_outage,
                outage=self._outage,
                interval_seconds=_GRAPH_RETRY_SECONDS,
            )
            self.connected.set()
        return self._remaining_sessions

    def _is_outage(self, error: BaseException) -> bool:
        return isinstance(error, GraphUnavailable) and (
            self.connected.is_set() or not error.permanent
        )

    async def handle(self, job: Job) -> None:
        try:
            await analyze_and_store(
                self._pipeline, self._store, job.message.session_id, self._timeout_seconds
            )
        except GraphUnavailable as error:
            raise DependencyOutage(error.reason, str(error)) from None
        except WaitingForMemory as error:
            raise Postponed(error.reason, str(error)) from None
        except Exception:
            self._remaining_sessions -= 1
            raise
        await self._outbox.publish_success(job)
        monitoring.ANALYSES.labels("succeeded").inc()
        self._remaining_sessions -= 1


async def run_worker(
    broker_settings: BrokerSettings,
    settings: QueueSettings,
    queues: Queues,
    *,
    concurrency: int,
    max_sessions: float,
    protocol_files: Sequence[Path] = (),
) -> None:
    """Consume until a signal arrives or ``max_sessions`` were analysed, successfully or not."""
    in_process = Pipeline.from_environment(protocol_files)
    async with (
        Broker(broker_settings) as broker,
        GraphStore(GraphSettings.load(), totals=EXPORTER) as store,
        handle_shutdown_signals(settings.drain_seconds) as stop,
    ):
        outbox = Outbox(broker, queues)
        with in_process.isolated(concurrency) as pipeline:
            register_exporter(pipeline.catalog, has_judge=pipeline.has_judge)
            worker = Worker(pipeline, store, outbox, settings.timeout_seconds, max_sessions)
            backoff_limit = settings.backoff_limit
            consumer = Consumer(
                outbox, worker, concurrency=concurrency, backoff_limit=backoff_limit
            )
            async with (
                monitoring.serve_endpoints(
                    readiness_probe=lambda: broker.readiness_error or worker.readiness_error
                ),
                # Otherwise a failure to connect would be reported twice.
                collect_orphans(store, after=worker.connected),
            ):
                await consumer.run(stop)


async def run_without_broker(
    source: str, output: Path, protocol_files: Sequence[Path] = ()
) -> None:
    """Process ``source``, a path or JSON text that holds one message or an array of messages."""
    data = decode_message(_read_input(source))
    timeout_seconds = QueueSettings.load().timeout_seconds
    async with GraphStore(GraphSettings.load(), totals=EXPORTER) as store:
        with Pipeline.from_environment(protocol_files).isolated(1) as pipeline:
            analyze_session = partial(analyze_and_store, pipeline, store, seconds=timeout_seconds)
            if isinstance(data, list):
                await _process_items(data, analyze_session, output)
            else:
                message = QueueMessage.from_json_value(data)
                await analyze_session(message.session_id)
                _write_output(output, _build_receipt(message))


async def _process_items(
    items: list[object], analyze_session: Callable[[str], Awaitable[None]], output: Path
) -> None:
    receipts = []
    try:
        for number, item in enumerate(items, 1):
            try:
                message = QueueMessage.from_json_value(item)
            except InvalidMessage as error:
                raise InputError(f"item {number} of --input: {error}") from None
            try:
                await analyze_session(message.session_id)
            except (SessionNotFound, IncompleteAnalysis) as error:
                logger.error("session %r failed: %s", message.session_id, error)
            except Error as error:
                logger.error("session %r is omitted from the output: %s", message.session_id, error)
                continue
            receipts.append(_build_receipt(message))
    finally:
        _write_output(output, receipts)


def _build_receipt(message: QueueMessage) -> dict[str, str]:
    return {"workflow_id": message.workflow_id or str(uuid4()), "session_id": message.session_id}


def _read_input(source: str) -> bytes:
    try:
        return Path(source).read_bytes()
    except OSError as error:
        if source.lstrip().startswith(("{", "[")):
            return os.fsencode(source)
        raise InputError(f"cannot read --input {source!r}: {error.strerror}") from None


def _write_output(output: Path, content: object) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps(content, indent=2), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write --output {str(output)!r}: {error.strerror}") from None
