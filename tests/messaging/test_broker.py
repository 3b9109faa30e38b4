import asyncio
import time

import pytest

from cognition_protocols.messaging.broker import (
    Broker,
    BrokerRefused,
    probe_broker,
    publish_messages,
)
from cognition_protocols.messaging.settings import BrokerSettings
from cognition_protocols.messaging.subscription import subscribe


def make_settings(url):
    return BrokerSettings.load().with_url(url)


async def test_the_probe_describes_the_broker(rabbitmq_server, monkeypatch):
    user, password = rabbitmq_server.auth
    variables = {
        "HOST": "127.0.0.1",
        "PORT": rabbitmq_server.port,
        "USER": user,
        "PASSWORD": password,
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"RABBITMQ_{name}", str(value))
    description = await probe_broker(BrokerSettings.load())
    assert description == f"RabbitMQ 4.2.5 at 127.0.0.1:{rabbitmq_server.port}"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("amqp://{user}:wrong-{password}@{address}/", "rejected the credentials"),
        ("amqp://{address}/", "rejected the credentials"),
        ("amqp://{user}:{password}@{address}/elsewhere", "no such virtual host"),
        ("amqps://{user}:{password}@{address}/?cafile={folder}/none.pem", "certificate file"),
    ],
)
async def test_a_connection_error_names_its_cause_and_no_secret(
    rabbitmq_server, tmp_path, url, cause
):
    user, password = rabbitmq_server.auth
    address = f"127.0.0.1:{rabbitmq_server.port}"
    with pytest.raises(BrokerRefused, match=cause) as caught:
        await probe_broker(
            make_settings(
                url.format(user=user, password=password, address=address, folder=tmp_path)
            )
        )
    assert password not in str(caught.value)


async def test_publishing_creates_the_queue_as_the_platform_would(queues):
    await publish_messages(
        make_settings(queues.url), queues.input, (b"%d" % number for number in range(450))
    )
    queues.declare(queues.input)
    messages = queues.take(queues.input)
    assert sorted(int(message.body) for message in messages) == list(range(450))
    assert {(message.delivery_mode, message.content_type) for message in messages} == {(2, None)}


async def test_a_deleted_or_full_queue_loses_no_messages(queues):
    async with Broker(make_settings(queues.url)) as broker:
        await broker.send(queues.output, b"before")
        queues.delete(queues.output)
        await broker.send(queues.output, b"after")
        assert [message.body for message in queues.take(queues.output)] == [b"after"]

        queues.declare(queues.feedback, x_max_length=1, x_overflow="reject-publish")
        await broker.send(queues.feedback, b"first")
        second = asyncio.create_task(broker.send(queues.feedback, b"second"))
        assert not (await asyncio.wait([second], timeout=0.3))[0]
        assert [message.body for message in queues.take(queues.feedback)] == [b"first"]
        await second
        assert [message.body for message in queues.take(queues.feedback)] == [b"second"]


@pytest.mark.parametrize(("concurrency", "max_messages"), [(1, 1), (4, 2), (4, 5), (3, 20)])
async def test_a_subscription_does_not_exceed_its_message_limit(queues, concurrency, max_messages):
    queues.send(*map(str, range(30)))
    async with (
        Broker(make_settings(queues.url)) as broker,
        subscribe(
            broker, queues.input, concurrency=concurrency, max_messages=max_messages
        ) as subscription,
    ):
        async for delivery in subscription:
            await subscription.acknowledge(delivery)
    remaining = queues.take(queues.input)
    assert [message.redelivered for message in remaining] == [False] * (30 - max_messages)


async def test_cancellation_propagates_when_it_races_with_a_broker_error(queues):
    """A background task that swallowed its cancellation would prevent its process from exiting."""
    for iterations in range(500):
        async with Broker(make_settings(queues.url)) as broker:
            await broker.describe()
            request = asyncio.create_task(broker.get_queue_depth("missing"))
            for _ in range(iterations):
                await asyncio.sleep(0)
                time.sleep(0.001)  # noqa: ASYNC251 - So that the answer is there on the next turn.
            if not request.cancel():
                break
            await asyncio.wait([request])
            assert request.cancelled(), f"after {iterations} turns of the loop"
    assert request.result() is None
