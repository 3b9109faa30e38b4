"""Publishes outputs, feedback, retries and dead letters. Each call waits for the confirm."""

import asyncio
import logging
import re
from datetime import UTC, datetime
from typing import Literal, NamedTuple, Self
from uuid import uuid4

from cognition_protocols.base.errors import Error
from cognition_protocols.base.formatting import escape_unprintable
from cognition_protocols.messaging.broker import NO_DELIVERY_LIMIT, Broker, Table
from cognition_protocols.messaging.messages import Job
from cognition_protocols.messaging.settings import Queues
from cognition_protocols.runtime import monitoring

logger = logging.getLogger(__name__)

REASON_HEADER = "cognition-reason"
DETAIL_HEADER = "cognition-detail"
TIME_HEADER = "cognition-time"
_RUN_HEADER = "cognition-run"
_FAILURES_HEADER = "cognition-failures"

# All headers must fit in one frame, or the broker closes the connection.
_MAX_DETAIL_LENGTH = 2000
_DELAY_SECONDS = (2, 4, 8, 16, 32, 64, 128, 256, 300)


class RetryState(NamedTuple):
    """The state that a message carries in its headers through the delay queues."""

    run_id: str
    failure_count: int = 0
    has_started: bool = False

    @classmethod
    def from_headers(cls, headers: Table) -> Self:
        run_id, failure_count = headers.get(_RUN_HEADER), headers.get(_FAILURES_HEADER)
        has_valid_run_id = isinstance(run_id, str) and re.fullmatch("[0-9a-f-]{36}", run_id)
        if has_valid_run_id and isinstance(failure_count, int) and failure_count >= 0:
            return cls(str(run_id), failure_count, has_started=True)
        return cls(str(uuid4()))


class Outbox:
    def __init__(self, broker: Broker, queues: Queues) -> None:
        self.broker, self.queues = broker, queues

    async def publish_start(self, job: Job) -> None:
        await self._publish_feedback(job, "start")

    async def publish_success(self, job: Job) -> None:
        output = job.message.to_json().encode()
        await asyncio.gather(*(self.broker.send(queue, output) for queue in self.queues.outputs))
        await self._publish_feedback(job, "complete")

    async def publish_failure(self, job: Job, error: Error) -> None:
        await self.publish_dead_letter(job.body, error)
        await self._publish_feedback(job, "error")

    async def publish_dead_letter(self, body: bytes, error: Error) -> None:
        """Publish ``body`` to the dead queue without retry state, so a replay starts afresh."""
        detail = escape_unprintable(str(error)[:_MAX_DETAIL_LENGTH])
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        headers = {REASON_HEADER: error.reason, DETAIL_HEADER: detail, TIME_HEADER: now}
        await self.broker.send(self.queues.dead, body, headers, NO_DELIVERY_LIMIT)
        monitoring.DEAD_LETTERS.labels(error.reason).inc()
        logger.error("sent a message to %s: %s: %s", self.queues.dead, error.reason, detail)

    async def schedule_retry(self, job: Job, failure_count: int, error: Error) -> None:
        """Send ``job`` back to the input queue, after a delay that grows with ``failure_count``."""
        seconds = _DELAY_SECONDS[min(max(failure_count, 1), len(_DELAY_SECONDS)) - 1]
        headers = {_RUN_HEADER: job.run_id, _FAILURES_HEADER: failure_count}
        await self._publish_delayed(job.body, headers, seconds)
        monitoring.RETRIES.labels(error.reason).inc()
        logger.warning(
            "retrying in %d s: %s: %s", seconds, error.reason, escape_unprintable(str(error))
        )

    async def republish(self, body: bytes, retry_state: RetryState) -> None:
        """Send a copy of ``body`` back to the input queue, which resets its delivery count."""
        headers = {_RUN_HEADER: retry_state.run_id, _FAILURES_HEADER: retry_state.failure_count}
        await self._publish_delayed(
            body, headers if retry_state.has_started else {}, _DELAY_SECONDS[0]
        )
        monitoring.RETRIES.labels("Redelivered").inc()

    async def _publish_delayed(self, body: bytes, headers: Table, seconds: int) -> None:
        # Messages only expire at the head of a queue, so each delay has its own queue. It is a
        # quorum queue, because a classic queue forwards without confirms and can lose messages.
        arguments = {
            "x-queue-type": "quorum",
            "x-message-ttl": seconds * 1000,
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": self.queues.input,
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
        }
        await self.broker.send(self.queues.get_delay_queue(seconds), body, headers, arguments)

    async def _publish_feedback(
        self, job: Job, event: Literal["start", "complete", "error"]
    ) -> None:
        if self.queues.feedback:
            body = job.message.build_feedback(event, job.run_id, self.queues.input)
            await self.broker.send(self.queues.feedback, body)
