"""The bridge: creates resources from messages, and publishes replies for finished resources."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from prometheus_client import Gauge

from cognition_protocols.base.errors import AttemptError
from cognition_protocols.kube.client import (
    ApiError,
    Body,
    Conflict,
    Invalid,
    NotFound,
    connect,
    is_retryable,
)
from cognition_protocols.kube.kinds import ANALYSES
from cognition_protocols.kube.managed.resources import (
    MESSAGE_ANNOTATION,
    QUEUE_LABEL,
    SOURCE_LABEL,
    UNANSWERED_ANNOTATION,
    VERBS,
    TrackedResource,
    build_resource_name,
    compute_digest,
)
from cognition_protocols.kube.managed.tracker import ResourceTracker
from cognition_protocols.kube.permissions import RequiredPermission, check_permissions
from cognition_protocols.kube.settings import ResourceSettings
from cognition_protocols.kube.types import Key
from cognition_protocols.messaging.broker import Broker
from cognition_protocols.messaging.consumer import Consumer, DependencyOutage, Postponed
from cognition_protocols.messaging.messages import InvalidMessage, Job, QueueMessage, decode_message
from cognition_protocols.messaging.outbox import Outbox
from cognition_protocols.messaging.settings import (
    BrokerSettings,
    Queues,
    QueueSettings,
)
from cognition_protocols.runtime import monitoring
from cognition_protocols.runtime.logs import log_context
from cognition_protocols.runtime.retry import OutageLogger, retry_forever
from cognition_protocols.runtime.shutdown import (
    handle_shutdown_signals,
    run_background_tasks,
    run_until_stopped,
)

logger = logging.getLogger(__name__)

# Annotations are limited to 256 KiB in total, and every status write stores them again.
_MAX_ORIGINAL_BYTES = 64 * 1024
# Each duplicate restarts the analysis, so without a limit the analysis might never finish.
_MAX_PENDING_REPLIES = 100


def build_bridge_labels(input_queue: str) -> dict[str, str]:
    return {SOURCE_LABEL: "bridge", QUEUE_LABEL: compute_digest(input_queue)}


class Submitter:
    def __init__(
        self, tracker: ResourceTracker, namespace: str, queue: str, settings: QueueSettings
    ) -> None:
        self._tracker, self._namespace = tracker, namespace
        self._queue, self._settings = queue, settings

    async def wait_for_capacity(self) -> float:
        return await self._tracker.wait_for_capacity()

    async def handle(self, job: Job) -> None:
        message = job.message
        identity = (message.job_id, message.workflow_id, message.local_file, self._queue)
        key = Key(self._namespace, build_resource_name(message.session_id, *identity))
        try:
            while not (
                await self._create_resource(key, job) or await self._restart_resource(key, job)
            ):
                logger.debug("%s was modified concurrently, retrying", key)
        except Invalid as error:
            raise AttemptError("InvalidSpec", str(error), permanent=True) from None
        except ApiError as error:
            raise DependencyOutage("KubernetesUnavailable", str(error)) from None
        logger.info("session %r is %s", message.session_id, key, extra={"resource": str(key)})

    async def _create_resource(self, key: Key, job: Job) -> bool:
        spec = {
            "sessionId": job.message.session_id,
            "requestId": job.run_id,
            "backoffLimit": self._settings.backoff_limit,
            "timeoutSeconds": self._settings.timeout_seconds,
        }
        return await self._tracker.create(key, spec, _build_annotations(job, ()))

    async def _restart_resource(self, key: Key, job: Job) -> bool:
        """Restart an earlier message's resource. Return ``False`` if it changed or was deleted."""
        entry = await self._tracker.read(key)
        if not entry:
            return False
        if job.run_id in (entry.request_id, *entry.pending_run_ids):
            # An earlier write succeeded, but its response was lost.
            return True
        if entry.is_deleting:
            raise Postponed("ResourceBusy", f"{key} is being deleted")
        if len(entry.pending_run_ids) >= _MAX_PENDING_REPLIES:
            raise Postponed(
                "ResourceBusy", f"{_MAX_PENDING_REPLIES} messages are already waiting for {key}"
            )
        return await self._tracker.restart(
            entry, job.run_id, _build_annotations(job, entry.pending_run_ids)
        )


def _build_annotations(job: Job, pending_run_ids: tuple[str, ...]) -> Body:
    is_within_limit = len(job.body) <= _MAX_ORIGINAL_BYTES
    return {
        MESSAGE_ANNOTATION: job.body.decode() if is_within_limit else job.message.to_json(),
        UNANSWERED_ANNOTATION: " ".join((*pending_run_ids, job.run_id)),
    }


_PARTITION_COUNT = 16


class ReplyPublisher:
    """Publishes the output, feedback and dead letters of finished resources.

    A resource lists the run ids that await a reply. Each reply is published before its run id is
    removed, so a crash in between duplicates a reply but never loses one.
    """

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        # A key always maps to the same partition, so its replies are never published concurrently.
        self._partitions = [
            asyncio.Queue[tuple[TrackedResource, bool]]() for _ in range(_PARTITION_COUNT)
        ]

    def handle_event(self, entry: TrackedResource, is_deleted: bool) -> None:
        if entry.pending_run_ids and (entry.is_finished or is_deleted):
            self._partitions[hash(entry.key) % _PARTITION_COUNT].put_nowait((entry, is_deleted))

    async def run(self, tracker: ResourceTracker, stop: asyncio.Event) -> None:
        """Publish until ``stop``. Started replies complete; others stay pending in the cluster."""

        async def process_partition(partition: asyncio.Queue[tuple[TrackedResource, bool]]) -> None:
            while event := await run_until_stopped(stop, partition.get()):
                entry, is_deleted = event
                with log_context(resource=str(entry.key)):
                    await (
                        self._publish_replies(entry)
                        if is_deleted
                        else self._reply_and_mark_answered(tracker, entry.key, stop)
                    )

        await asyncio.gather(*map(process_partition, self._partitions))

    async def _reply_and_mark_answered(
        self, tracker: ResourceTracker, key: Key, stop: asyncio.Event
    ) -> None:
        outage = OutageLogger(logger, f"replying for {key}")
        retry_request = partial(retry_forever, is_retryable=is_retryable, outage=outage)
        read_entry = partial(tracker.read, key)
        try:
            # The watch event may predate our last patch. A deletion has an event of its own.
            entry = await run_until_stopped(stop, retry_request(read_entry))
            if not (entry and entry.is_finished and entry.pending_run_ids):
                return None
            await self._publish_replies(entry)
            run_ids = entry.pending_run_ids
            # After a conflict, read again to keep the run ids of messages that arrived since.
            while entry:
                with suppress(Conflict):
                    return await retry_request(partial(tracker.mark_answered, entry, run_ids))
                entry = await retry_request(read_entry)
        except NotFound:
            pass
        except Invalid as error:
            logger.error("cannot read %s: %s", key, error)

    async def _publish_replies(self, entry: TrackedResource) -> None:
        body = entry.message.encode()
        try:
            message = QueueMessage.from_json_value(decode_message(body))
        except InvalidMessage as error:
            edit_error = InvalidMessage(f"the message in {entry.key} was edited: {error}")
            await self._outbox.publish_dead_letter(body, edit_error)
            return
        deletion_failure = ("ResourceDeleted", f"{entry.key} was deleted before it finished")
        failure = entry.failure if entry.is_finished else deletion_failure
        with log_context(session=message.session_id):
            for run_id in entry.pending_run_ids:
                job = Job(message, body, run_id)
                if failure:
                    await self._outbox.publish_failure(job, AttemptError(*failure))
                else:
                    await self._outbox.publish_success(job)


UNFINISHED = Gauge(
    "cognition_protocols_bridge_unfinished",
    "Analyses for which the bridge has not published a reply yet.",
)
_CONCURRENCY = 16


async def run_bridge(
    settings: QueueSettings, queues: Queues, namespaces: Sequence[str], *, all_namespaces: bool
) -> None:
    """Create resources in the first of ``namespaces``, and publish replies for all of them."""
    limits = ResourceSettings.load()
    async with Broker(BrokerSettings.load()) as broker, connect() as client:
        scope = client.resolve_namespaces(namespaces, all_namespaces=all_namespaces)
        await check_permissions(
            client, [RequiredPermission(ANALYSES, namespace, VERBS) for namespace in scope]
        )

        outbox = Outbox(broker, queues)
        reply_publisher = ReplyPublisher(outbox)
        tracker = ResourceTracker(
            client, scope, build_bridge_labels(queues.input), limits, reply_publisher.handle_event
        )
        submitter = Submitter(tracker, scope[0] or client.namespace, queues.input, settings)
        consumer = Consumer(
            outbox, submitter, concurrency=_CONCURRENCY, backoff_limit=settings.backoff_limit
        )
        UNFINISHED.set_function(lambda: tracker.unfinished_count)
        async with (
            monitoring.serve_endpoints(
                liveness_probe=lambda: tracker.liveness_error,
                readiness_probe=lambda: broker.readiness_error or tracker.readiness_error,
            ),
            handle_shutdown_signals(settings.drain_seconds) as stop,
        ):
            await run_until_stopped(stop, broker.wait_for_login())
            async with run_background_tasks(tracker.run()):
                await asyncio.gather(consumer.run(stop), reply_publisher.run(tracker, stop))
