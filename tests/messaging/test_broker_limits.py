"""Quorum queues as the virtual host's default, and a memory alarm."""

import asyncio
import os
import subprocess
from contextlib import asynccontextmanager

import pytest

from cognition_protocols.messaging import settings
from cognition_protocols.messaging.broker import Broker, BrokerUnavailable, probe_broker
from cognition_protocols.messaging.consumer import Consumer
from cognition_protocols.messaging.dead_letters import purge_queue
from cognition_protocols.messaging.outbox import Outbox
from cognition_protocols.messaging.subscription import subscribe
from cognition_protocols.runtime.shutdown import run_background_tasks
from tests.support.command import run_cli_subprocess
from tests.support.queue import Queues
from tests.support.waiting import wait_until


def run_rabbitmqctl(server, *arguments):
    flags = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
    env = os.environ | server.variables | {"RABBITMQ_CTL_ERL_ARGS": flags}
    subprocess.run(["rabbitmqctl", *arguments], env=env, check=True, capture_output=True)


def make_settings(queues):
    return settings.BrokerSettings.load().with_url(queues.url)


class Handler:
    """Blocks on each message until `go` is set."""

    def __init__(self):
        self.jobs, self.go = asyncio.Queue(), asyncio.Event()

    async def wait_for_capacity(self):
        return 1000

    async def handle(self, job):
        self.jobs.put_nowait(job)
        await self.go.wait()


@asynccontextmanager
async def run_consumer(queues, handler):
    """Run a consumer that exits without draining, like a killed process."""
    async with Broker(make_settings(queues)) as broker:
        outbox = Outbox(broker, settings.Queues(queues.input))
        consumer = Consumer(outbox, handler, concurrency=1, backoff_limit=0)
        async with run_background_tasks(consumer.run(asyncio.Event())):
            yield broker


async def wait_until_async(check):
    await asyncio.to_thread(wait_until, check)


async def test_crashes_do_not_exhaust_the_delivery_limit(queues):
    queues.declare(queues.input, x_queue_type="quorum", x_delivery_limit=1)
    queues.send("s1")
    handler = Handler()
    for _ in range(3):
        async with run_consumer(queues, handler), asyncio.timeout(60):
            assert (await handler.jobs.get()).message.session_id == "s1"
    assert queues.count_messages(queues.dead) == 0


async def test_the_dead_queue_has_no_delivery_limit_when_quorum_is_the_default(rabbitmq_server):
    user = rabbitmq_server.auth[0]
    run_rabbitmqctl(
        rabbitmq_server,
        "eval",
        'rabbit_vhost:add(<<"quorum">>, #{default_queue_type => <<"quorum">>}, <<"test">>), '
        f'rabbit_auth_backend_internal:set_permissions(<<"{user}">>, <<"quorum">>, '
        '<<".*">>, <<".*">>, <<".*">>, <<"test">>).',
    )
    queues = Queues(f"{rabbitmq_server.url}quorum")
    queues.send(b"not JSON")
    async with run_consumer(queues, Handler()) as broker, asyncio.timeout(120):
        await wait_until_async(lambda: queues.count_messages(queues.dead))
        # As the broker's console does to show a message.
        for _ in range(23):
            async with subscribe(
                broker, queues.dead, concurrency=1, max_messages=1
            ) as subscription:
                letter = await anext(aiter(subscription))
    assert letter.headers["x-delivery-count"] == 22


async def test_a_memory_alarm_is_reported_and_blocks_only_publishing(
    rabbitmq_server, queues, caplog
):
    queues.send("s1", "s2")
    handler = Handler()
    async with run_consumer(queues, handler) as broker, asyncio.timeout(240):
        await broker.send(queues.dead, b"dead")
        await handler.jobs.get()
        run_rabbitmqctl(rabbitmq_server, "set_vm_memory_high_watermark", "0.0001")
        try:
            output = asyncio.create_task(broker.send(queues.output, b"output"))
            await wait_until_async(lambda: broker.readiness_error)
            assert "memory or disk alarm" in broker.readiness_error
            assert "memory or disk alarm" in caplog.text
            handler.go.set()
            assert (await handler.jobs.get()).message.session_id == "s2"

            with pytest.raises(BrokerUnavailable, match="memory or disk alarm"):
                await probe_broker(make_settings(queues))
            # In a subprocess, which must exit although the broker blocks the connection's close.
            listing = run_cli_subprocess("dead-letters", "list", env=queues.env)
            assert (listing.returncode, listing.stderr.count("\n")) == (3, 1)
            assert "memory or disk alarm" in listing.stderr
            assert await purge_queue(broker, queues.dead) == 1
            assert not output.done()
        finally:
            run_rabbitmqctl(rabbitmq_server, "set_vm_memory_high_watermark", "0.6")
        await output
        await wait_until_async(lambda: not broker.readiness_error)
    assert [message.body for message in queues.take(queues.output)] == [b"output"]
