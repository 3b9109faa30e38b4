"""Requests analyses for the intake through the input queue, when there is no Kubernetes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from cognition_protocols.messaging.broker import Broker, BrokerUnavailable
from cognition_protocols.messaging.messages import QueueMessage
from cognition_protocols.messaging.settings import BrokerSettings, QueueSettings


class QueuedAnalyses:
    liveness_error = None

    def __init__(self, broker: Broker, queue: str) -> None:
        self._broker, self._queue = broker, queue

    async def wait_for_capacity(self) -> int:
        """Return an effectively unlimited capacity: RabbitMQ holds the backlog."""
        return 1 << 30

    async def request(self, session_id: str) -> None:
        await self._broker.send_once(self._queue, QueueMessage(session_id).to_json().encode())

    async def withdraw(self, session_id: str) -> None:
        """Do nothing: a handled message leaves no resource to delete."""


@asynccontextmanager
async def open_queued_analyses() -> AsyncIterator[QueuedAnalyses]:
    queue = QueueSettings.load().resolve_queues(None, None, None).input
    async with Broker(BrokerSettings.load()) as broker:
        try:
            await broker.describe()
        except BrokerUnavailable as error:
            if error.permanent:
                raise
        yield QueuedAnalyses(broker, queue)
