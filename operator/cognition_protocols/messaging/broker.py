"""The RabbitMQ client, with one connection for publishing and one for everything else.

Under a memory or disk alarm, the broker stops reading from any connection that has published. On
a shared connection, that would also block the acknowledgements that free the memory.
"""

import asyncio
import logging
import ssl
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context
from functools import partial
from itertools import islice
from typing import Any, Self

import aio_pika
from aio_pika.abc import AbstractChannel, AbstractConnection
from aiormq import exceptions
from aiormq.abc import AbstractConnection as Underlay

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.messaging.settings import BrokerSettings
from cognition_protocols.runtime.retry import OutageLogger, retry_forever

_CONNECT_TIMEOUT_SECONDS = 10
# The client waits up to twice this long for the broker to confirm a close.
_CLOSE_TIMEOUT_SECONDS = 3


class AmqpConnection:
    """A connection that is reopened on demand.

    aio-pika's robust connection is not used: it would silently restore a consumer while work
    continues on deliveries that can no longer be acknowledged.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._connection: AbstractConnection | None = None
        self._connect_lock = asyncio.Lock()

    @property
    def active_connection(self) -> AbstractConnection | None:
        connection = self._connection
        return connection if connection and connection.connected.is_set() else None

    async def connect(self) -> AbstractConnection:
        async with self._connect_lock:
            self._connection = self.active_connection or await aio_pika.connect(
                self._url, timeout=_CONNECT_TIMEOUT_SECONDS
            )
            return self._connection

    async def is_blocked(self) -> bool:
        """Return whether the broker blocks this connection. It reports that only on a publish."""
        if self.active_connection and self.active_connection.transport:
            # The client has no flag for this, but `ready` returns immediately unless blocked.
            try:
                async with asyncio.timeout(0):
                    await self.active_connection.transport.connection.ready()
            except TimeoutError:
                return True
        return False

    async def close(self) -> None:
        connection = self._connection
        if connection and connection.transport:
            # Close the aiormq connection first. If the broker does not respond, as under an alarm,
            # aio-pika's close cannot be cancelled, and the process would never exit.
            underlay = connection.transport.connection
            await close_quietly(underlay)
            if underlay.is_closed:
                await close_quietly(connection)


async def close_quietly(resource: AbstractConnection | AbstractChannel | Underlay) -> None:
    # A separate task, so that neither a hung broker nor a client exception affects the caller.
    async def close_ignoring_errors() -> None:
        with suppress(Exception):
            await resource.close()

    await asyncio.wait(
        [asyncio.create_task(close_ignoring_errors())], timeout=_CLOSE_TIMEOUT_SECONDS
    )


logger = logging.getLogger(__name__)

# These libraries log a traceback for each lost connection, which duplicates the error we raise.
for _library in ("aio_pika", "aiormq"):
    logging.getLogger(_library).setLevel(logging.CRITICAL)

RETRY_SECONDS = 1
_ALARM_POLL_SECONDS = 0.25
_ALARM_CHECK_TIMEOUT_SECONDS = 10
_MAX_UNCONFIRMED = 200

Table = Mapping[str, Any]

#: Arguments for a queue that may be a quorum queue. RabbitMQ 3 does not support -1 for no limit.
NO_DELIVERY_LIMIT: Table = {"x-delivery-limit": 2**31 - 1}


class BrokerUnavailable(DependencyError):
    reason = "BrokerUnavailable"


class BrokerRefused(BrokerUnavailable):
    """The login, the virtual host or the certificate is wrong."""

    permanent = True


class Broker:
    def __init__(self, settings: BrokerSettings) -> None:
        url, self.address = settings.resolve_url()
        self._consumer_connection, self._publisher_connection = (
            AmqpConnection(url),
            AmqpConnection(url),
        )
        self._publisher_channel: AbstractChannel | None = None
        self._channel_lock = asyncio.Lock()
        self._alarm_task: asyncio.Task[None] | None = None
        self._outage = OutageLogger(logger, "using RabbitMQ")
        # One per queue, so that a publish to another queue does not end a full queue's outage.
        self._publish_outages: dict[str, OutageLogger] = {}
        #: Whether an alarm blocks the publishing connection.
        self.is_blocked = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._alarm_task:
            self._alarm_task.cancel()
        await asyncio.gather(self._consumer_connection.close(), self._publisher_connection.close())

    @property
    def readiness_error(self) -> str | None:
        """The readiness probe's error message, or ``None``."""
        if not self._consumer_connection.active_connection:
            return f"not connected to RabbitMQ at {self.address}"
        return self._alarm_message if self.is_blocked else None

    @property
    def _alarm_message(self) -> str:
        return (
            f"RabbitMQ at {self.address} has a memory or disk alarm, and is blocking publishers; "
            "see rabbitmq-diagnostics alarms"
        )

    async def describe(self) -> str:
        with self.translate_errors():
            transport = (await self._connect()).transport
            assert transport
            server = transport.connection.server_properties
        return f"{server.get('product')!s} {server.get('version')!s} at {self.address}"

    async def check_alarms(self) -> None:
        """Raise ``BrokerUnavailable`` under an alarm, which only a publish can detect."""

        async def publish_and_roll_back() -> None:
            with self.translate_errors():
                channel = await (await self._publisher_connection.connect()).channel(
                    publisher_confirms=False
                )
                transaction = channel.transaction()
                await transaction.select()
                await channel.default_exchange.publish(aio_pika.Message(b""), "", mandatory=False)
                await transaction.rollback()
                await channel.close()

        probe_task, deadline = (
            asyncio.create_task(publish_and_roll_back()),
            time.monotonic() + _ALARM_CHECK_TIMEOUT_SECONDS,
        )
        try:
            while not (await asyncio.wait([probe_task], timeout=_ALARM_POLL_SECONDS))[0]:
                if await self._publisher_connection.is_blocked():
                    raise BrokerUnavailable(self._alarm_message)
                if time.monotonic() > deadline:
                    raise self._to_broker_error(TimeoutError())
            probe_task.result()
        finally:
            probe_task.cancel()

    async def wait_until_unblocked(self) -> None:
        while self.is_blocked:  # noqa: ASYNC110 - The client has no callback for this.
            await asyncio.sleep(_ALARM_POLL_SECONDS)

    async def wait_for_login(self) -> None:
        """Retry while the broker is unreachable, but raise if it rejects the login.

        Only this first rejection is fatal, so that later work survives a password rotation.
        """
        await retry_forever(
            self.describe,
            is_retryable=lambda error: isinstance(error, BrokerUnavailable) and not error.permanent,
            outage=self._outage,
            interval_seconds=RETRY_SECONDS,
        )

    async def back_off(self, error: BaseException) -> None:
        """Log ``error`` and sleep for the retry interval."""
        self._outage.record_failure(error)
        await asyncio.sleep(RETRY_SECONDS)

    @asynccontextmanager
    async def open_channel(self) -> AsyncIterator[AbstractChannel]:
        """Yield a dedicated channel, because any AMQP error closes the channel it occurs on."""
        with self.translate_errors():
            channel = await (await self._connect()).channel(publisher_confirms=False)
        try:
            yield channel
        finally:
            await close_quietly(channel)

    async def get_queue_depth(self, queue: str) -> int | None:
        """Return the number of messages in ``queue``, or ``None`` if it does not exist."""
        with self.translate_errors():
            try:
                async with self.open_channel() as channel:
                    declared_queue = await channel.declare_queue(queue, passive=True)
            except exceptions.ChannelNotFoundEntity:
                return None
        return declared_queue.declaration_result.message_count or 0

    async def ensure_queue(self, queue: str, arguments: Table | None = None) -> int:
        """Create ``queue`` as a durable queue unless it exists, and return its message count."""
        if (depth := await self.get_queue_depth(queue)) is not None:
            return depth
        with self.translate_errors():
            try:
                await self._create_queue(queue, arguments or {})
            except exceptions.ChannelPreconditionFailed:
                # The virtual host defaults to classic queues, which have no delivery limit.
                if arguments != NO_DELIVERY_LIMIT:
                    raise
                await self._create_queue(queue, {})
        return 0

    async def _create_queue(self, queue: str, arguments: Table) -> None:
        async with self.open_channel() as channel:
            await channel.declare_queue(queue, durable=True, arguments=dict(arguments))

    async def send_once(
        self, queue: str, body: bytes, headers: Table | None = None, arguments: Table | None = None
    ) -> None:
        """Publish and wait for the confirm. A missing queue is created with ``arguments``."""
        with self.translate_errors():
            try:
                await self._publish(queue, body, headers)
            except exceptions.PublishError:
                await self.ensure_queue(queue, arguments)
                await self._publish(queue, body, headers)

    async def send(
        self, queue: str, body: bytes, headers: Table | None = None, arguments: Table | None = None
    ) -> None:
        """Publish ``body``, retrying until the broker confirms it."""
        if queue not in self._publish_outages:
            self._publish_outages[queue] = OutageLogger(logger, f"publishing to {queue!r}")
        await retry_forever(
            partial(self.send_once, queue, body, headers, arguments),
            is_retryable=lambda error: isinstance(error, BrokerUnavailable),
            outage=self._publish_outages[queue],
            interval_seconds=RETRY_SECONDS,
        )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert any exception from the AMQP client into ``BrokerUnavailable``.

        When a connection dies, the client raises the cause in every pending call. The cause can be
        of any type, including a spurious ``CancelledError``, and can mask a real cancellation. An
        error that the block handles, such as a missing queue, can mask a cancellation too.
        """
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        try:
            yield
        except (Exception, asyncio.CancelledError) as error:
            if task.cancelling():
                raise asyncio.CancelledError from None
            if isinstance(error, BrokerUnavailable):
                raise
            raise self._to_broker_error(error) from None
        if task.cancelling() > cancellations:
            raise asyncio.CancelledError

    async def _publish(self, queue: str, body: bytes, headers: Table | None) -> None:
        async with self._channel_lock:
            if (
                not (self._publisher_connection.active_connection and self._publisher_channel)
                or self._publisher_channel.is_closed
            ):
                self._publisher_channel = None
                connection = await self._publisher_connection.connect()
                self._publisher_channel = await connection.channel(on_return_raises=True)
            if not self._alarm_task:
                # An empty context, or its log lines would name the first session that published.
                self._alarm_task = asyncio.create_task(self._watch_for_alarms(), context=Context())
            exchange = self._publisher_channel.default_exchange
        message = aio_pika.Message(
            body, headers=dict(headers or {}), delivery_mode=aio_pika.DeliveryMode.PERSISTENT
        )
        try:
            await exchange.publish(message, queue, mandatory=True)
        except exceptions.PublishError:
            raise
        except exceptions.DeliveryError:
            raise BrokerUnavailable(f"the queue {queue!r} rejected the message") from None

    async def _watch_for_alarms(self) -> None:
        while True:
            await asyncio.sleep(_ALARM_POLL_SECONDS)
            was_blocked, self.is_blocked = (
                self.is_blocked,
                await self._publisher_connection.is_blocked(),
            )
            if self.is_blocked and not was_blocked:
                logger.warning("%s. Waiting for the alarm to clear", self._alarm_message)
            elif (
                was_blocked and not self.is_blocked and self._publisher_connection.active_connection
            ):
                logger.info("RabbitMQ at %s accepts messages again", self.address)

    async def _connect(self) -> AbstractConnection:
        was_connected = self._consumer_connection.active_connection
        connection = await self._consumer_connection.connect()
        if not was_connected:
            self._outage.record_recovery()
        return connection

    def _to_broker_error(self, error: BaseException) -> BrokerUnavailable:
        broker = f"RabbitMQ at {self.address}"
        if isinstance(
            error, exceptions.ProbableAuthenticationError | exceptions.AuthenticationError
        ):
            return BrokerRefused(
                f"{broker} rejected the credentials; "
                "check RABBITMQ_URL, or RABBITMQ_USER and RABBITMQ_PASSWORD"
            )
        # The client omits the broker's reason, and only names the frame that it expected.
        if isinstance(error, exceptions.InvalidFrameError) and "Connection.OpenOk" in str(error):
            return BrokerRefused(f"{broker} has no such virtual host, or the user may not use it")
        if isinstance(error.__cause__, ssl.SSLCertVerificationError):
            return BrokerRefused(
                f"the certificate of {broker} is not trusted ({error.__cause__.verify_message}); "
                "set its certificate authority with SSL_CERT_FILE, or with ?cafile= in "
                "RABBITMQ_URL"
            )
        if isinstance(error, FileNotFoundError | ssl.SSLError):
            return BrokerRefused(f"a certificate file in RABBITMQ_URL is not usable: {error}")
        cause = " ".join(str(error).split()) or "no answer"
        if isinstance(error, exceptions.AMQPChannelError):
            return BrokerUnavailable(f"{broker} answered: {cause}")
        return BrokerUnavailable(f"cannot reach {broker} ({cause})")


async def probe_broker(settings: BrokerSettings) -> str:
    """Return the broker's description if it accepts messages. Changes nothing on the broker."""
    async with Broker(settings) as broker:
        description = await broker.describe()
        await broker.check_alarms()
        return description


async def publish_messages(settings: BrokerSettings, queue: str, bodies: Iterable[bytes]) -> None:
    """Publish ``bodies`` to ``queue``, creating it if missing. Raise if the broker is down."""
    remaining = iter(bodies)
    async with Broker(settings) as broker:
        await broker.ensure_queue(queue)
        await broker.check_alarms()
        while batch := list(islice(remaining, _MAX_UNCONFIRMED)):
            await asyncio.gather(*(broker.send_once(queue, body) for body in batch))
