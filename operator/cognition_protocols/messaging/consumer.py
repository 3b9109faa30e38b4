"""The consumer that the bridge and the direct worker share.

A message is acknowledged only after the handler, a delay queue or the dead queue has accepted it.
No message is held while waiting for capacity, Neo4j or Kubernetes, so the broker's consumer
timeout never applies. A quorum queue drops a message at its delivery limit, so a redelivered
message is first replaced with a new copy.

Messages are consumed in rounds. Each round takes up to the handler's capacity, and an outage ends
it early. Any error but ``Postponed`` counts as an attempt. A permanent error, or a failure of the
last attempt, sends the message to the dead queue.
"""

import asyncio
import logging
from contextlib import suppress
from typing import Protocol

from prometheus_client import Gauge

from cognition_protocols.base.errors import AttemptError, Error
from cognition_protocols.base.settings import Limits
from cognition_protocols.kube.conditions import BACKOFF_LIMIT_EXCEEDED, format_backoff_limit_detail
from cognition_protocols.messaging.broker import NO_DELIVERY_LIMIT, RETRY_SECONDS, BrokerUnavailable
from cognition_protocols.messaging.messages import InvalidMessage, Job, QueueMessage
from cognition_protocols.messaging.outbox import Outbox, RetryState
from cognition_protocols.messaging.subscription import Delivery, Subscription, subscribe
from cognition_protocols.runtime import monitoring
from cognition_protocols.runtime.logs import log_context
from cognition_protocols.runtime.shutdown import run_background_tasks, run_until_stopped


class Postponed(AttemptError):
    """A failure that the message did not cause, so it does not count as an attempt."""


class DependencyOutage(Postponed):
    """A dependency is down, so subsequent messages would fail too."""


logger = logging.getLogger(__name__)

WAITING = Gauge(
    "cognition_protocols_broker_messages", "Messages waiting in a RabbitMQ queue.", ["queue"]
)
BLOCKED = Gauge(
    "cognition_protocols_broker_blocked", "1 while a RabbitMQ resource alarm blocks publishing."
)
_DEPTH_POLL_SECONDS = 5


class Handler(Protocol):
    async def wait_for_capacity(self) -> float:
        """Wait until messages can be handled, and return how many. 0 stops the consumer."""

    async def handle(self, job: Job) -> None:
        """Return when the message may be acknowledged, or raise an ``Error``."""


class Consumer:
    def __init__(
        self, outbox: Outbox, handler: Handler, *, concurrency: int, backoff_limit: int
    ) -> None:
        self._outbox, self._broker, self._queues = outbox, outbox.broker, outbox.queues
        self._handler, self._concurrency, self._backoff_limit = handler, concurrency, backoff_limit
        self._max_bytes = Limits.load().max_message_bytes
        self._had_outage = False
        BLOCKED.set_function(lambda: self._broker.is_blocked)

    async def run(self, stop: asyncio.Event) -> None:
        """Consume until the handler's capacity is 0, or ``stop`` is set and work has drained."""
        await run_until_stopped(stop, self._broker.wait_for_login())
        async with run_background_tasks(self._poll_queue_depths()):
            capacity = await run_until_stopped(stop, self._handler.wait_for_capacity())
            if capacity:
                logger.info("consuming %s at %s", self._queues.input, self._broker.address)
            while capacity:
                try:
                    await self._consume_round(capacity, stop)
                except* BrokerUnavailable as errors:
                    await self._broker.back_off(errors.exceptions[0])
                if self._had_outage:
                    self._had_outage = False
                    await asyncio.sleep(RETRY_SECONDS)
                # An alarm blocks republishing, so each round would raise the delivery counts.
                await run_until_stopped(stop, self._broker.wait_until_unblocked())
                capacity = await run_until_stopped(stop, self._handler.wait_for_capacity())

    async def _consume_round(self, capacity: float, stop: asyncio.Event) -> None:
        subscription_context = subscribe(
            self._broker, self._queues.input, concurrency=self._concurrency, max_messages=capacity
        )
        # If the subscription is lost, the group cancels the work, and the broker redelivers it.
        async with subscription_context as subscription, asyncio.TaskGroup() as tasks:

            async def end_on_stop() -> None:
                await stop.wait()
                await subscription.end()

            stop_task = tasks.create_task(end_on_stop())
            async for delivery in subscription:
                tasks.create_task(self._process_delivery(delivery, subscription))
            stop_task.cancel()

    async def _process_delivery(self, delivery: Delivery, subscription: Subscription) -> None:
        retry_state = RetryState.from_headers(delivery.headers)
        if delivery.is_redelivered:
            await self._outbox.republish(delivery.body, retry_state)
        else:
            await self._parse_and_handle(delivery.body, retry_state)
        if self._had_outage:
            await subscription.end()
        await subscription.acknowledge(delivery)

    async def _parse_and_handle(self, body: bytes, retry_state: RetryState) -> None:
        try:
            message = QueueMessage.parse(body, self._max_bytes)
        except InvalidMessage as error:
            await self._outbox.publish_dead_letter(body, error)
        else:
            with log_context(session=message.session_id):
                await self._attempt_job(Job(message, body, retry_state.run_id), retry_state)

    async def _attempt_job(self, job: Job, retry_state: RetryState) -> None:
        if not retry_state.has_started:
            await self._outbox.publish_start(job)
        try:
            await self._handler.handle(job)
        except Postponed as error:
            self._had_outage |= isinstance(error, DependencyOutage)
            await self._outbox.schedule_retry(job, retry_state.failure_count, error)
        except Error as error:
            await self._handle_failure(job, retry_state.failure_count + 1, error)
        except Exception as error:
            logger.exception("unexpected error while handling session %r", job.message.session_id)
            unexpected_error = Error(
                f"unexpected {type(error).__name__}; the log has its traceback"
            )
            await self._handle_failure(job, retry_state.failure_count + 1, unexpected_error)

    async def _handle_failure(self, job: Job, failure_count: int, error: Error) -> None:
        if not error.permanent:
            if failure_count <= self._backoff_limit:
                await self._outbox.schedule_retry(job, failure_count, error)
                return
            summary = format_backoff_limit_detail(failure_count, error.reason, str(error))
            error = AttemptError(BACKOFF_LIMIT_EXCEEDED, summary)
        await self._outbox.publish_failure(job, error)
        monitoring.ANALYSES.labels("failed").inc()

    async def _poll_queue_depths(self) -> None:
        """Poll the queue depths. This also keeps the queues and the idle connection in place."""
        while True:
            with suppress(BrokerUnavailable):
                WAITING.labels("input").set(await self._broker.ensure_queue(self._queues.input))
                dead_count = await self._broker.ensure_queue(self._queues.dead, NO_DELIVERY_LIMIT)
                WAITING.labels("dead").set(dead_count)
            await asyncio.sleep(_DEPTH_POLL_SECONDS)
