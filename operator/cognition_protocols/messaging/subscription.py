"""Consumes a strictly bounded number of messages from a queue."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple, Self

from aiormq.abc import AbstractChannel, DeliveredMessage

from cognition_protocols.messaging.broker import Broker, BrokerUnavailable, Table

_CONSUMER_TAG = "cognition-protocols"


class Delivery(NamedTuple):
    body: bytes
    headers: Table
    tag: int

    @classmethod
    def from_message(cls, message: DeliveredMessage) -> Self:
        return cls(message.body, message.header.properties.headers or {}, message.delivery_tag or 0)

    @property
    def is_redelivered(self) -> bool:
        """Whether a quorum queue has requeued this message. It drops it at the delivery limit."""
        return bool(self.headers.get("x-delivery-count"))


class Subscription:
    """Yields deliveries until ``end``. Raises ``BrokerUnavailable`` if the consumer is lost."""

    def __init__(self, broker: Broker, channel: AbstractChannel, max_refills: float) -> None:
        self._broker, self._channel = broker, channel
        self._remaining_refills = max_refills
        self._deliveries: asyncio.Queue[Delivery | BrokerUnavailable | None] = asyncio.Queue()
        self._end_lock = asyncio.Lock()
        self._has_ended = False

    async def start(self, queue: str, prefetch: int) -> None:
        # The broker closes the channel at its consumer timeout, and cancels the consumer when
        # the queue is deleted.
        self._channel.closing.add_done_callback(self._handle_consumer_loss)
        self._channel.on_consumer_cancel_callbacks.add(self._handle_consumer_loss)
        await self._channel.basic_qos(prefetch_count=prefetch)
        await self._channel.basic_consume(queue, self._handle_message, consumer_tag=_CONSUMER_TAG)

    async def __aiter__(self) -> AsyncIterator[Delivery]:
        while item := await self._deliveries.get():
            if isinstance(item, BrokerUnavailable):
                raise item
            yield item

    async def acknowledge(self, delivery: Delivery) -> None:
        # Each acknowledgement lets the broker send another message. Cancel the consumer first, so
        # that no message is delivered and requeued, which would count against its delivery limit.
        self._remaining_refills -= 1
        if self._remaining_refills < 0:
            await self.end()
        with self._broker.translate_errors():
            await self._channel.basic_ack(delivery.tag)

    async def end(self) -> None:
        """Cancel the consumer. Received messages are still yielded, and can be acknowledged."""
        async with self._end_lock:
            if not self._has_ended:
                with self._broker.translate_errors():
                    await self._channel.basic_cancel(_CONSUMER_TAG)
                self._has_ended = True
                self._deliveries.put_nowait(None)

    async def _handle_message(self, message: DeliveredMessage) -> None:
        self._deliveries.put_nowait(Delivery.from_message(message))

    def _handle_consumer_loss(self, _: object) -> None:
        error_message = f"RabbitMQ at {self._broker.address} stopped delivering"
        self._deliveries.put_nowait(BrokerUnavailable(error_message))


@asynccontextmanager
async def subscribe(
    broker: Broker, queue: str, *, concurrency: int, max_messages: float
) -> AsyncIterator[Subscription]:
    """Yield a subscription to ``queue``. On exit, unacknowledged messages are requeued."""
    await broker.ensure_queue(queue)
    prefetch = int(min(concurrency, max_messages))
    async with broker.open_channel() as channel:
        with broker.translate_errors():
            # Use aiormq directly: aio-pika's message class raises on properties that it cannot
            # convert, which would leave such a message unacknowledged indefinitely.
            underlay = await channel.get_underlay_channel()
            subscription = Subscription(broker, underlay, max_messages - prefetch)
            await subscription.start(queue, prefetch)
        yield subscription
