"""A RabbitMQ test client."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import aio_pika

from tests.support.waiting import wait_until


class Queues:
    """Unique names for an input, output, feedback and dead queue. Declares none of them."""

    def __init__(self, url):
        self.url = url
        self.input = f"in-{uuid4().hex[:8]}"
        self.output, self.feedback, self.dead = (
            f"{self.input}.{suffix}" for suffix in ("output", "feedback", "dead")
        )
        self.env = {
            "RABBITMQ_URL": url,
            "COGNITION_PROTOCOLS_INPUT_QUEUE": self.input,
            "COGNITION_PROTOCOLS_OUTPUT_QUEUE": self.output,
            "COGNITION_PROTOCOLS_FEEDBACK_QUEUE": self.feedback,
        }

    def declare(self, queue, **arguments):
        arguments = {name.replace("_", "-"): value for name, value in arguments.items()}
        self._run_on_channel(
            lambda channel: channel.declare_queue(queue, durable=True, arguments=arguments)
        )

    def delete(self, queue):
        self._run_on_channel(lambda channel: channel.queue_delete(queue))

    def send(self, *messages, **properties):
        """Publish as the platform does. Each is a session id, a dict, or the bytes of a body."""

        def publish(channel, message):
            message = {"session_id": message} if isinstance(message, str) else message
            body = message if isinstance(message, bytes) else json.dumps(message).encode()
            amqp_message = aio_pika.Message(body, delivery_mode=2, **properties)
            return channel.default_exchange.publish(amqp_message, self.input)

        if not self._get_declaration(self.input):
            self.declare(self.input)
        self._run_on_channel(
            lambda channel: asyncio.gather(*(publish(channel, message) for message in messages))
        )

    def count_messages(self, queue):
        """Return the number of ready messages in `queue`, excluding unacknowledged ones."""
        state = self._get_declaration(queue)
        return state.message_count if state else 0

    def count_consumers(self):
        return self._get_declaration(self.input).consumer_count

    def take(self, queue, count=0, seconds=90):
        """Wait for at least `count` messages in `queue`, then remove and return all of them."""
        wait_until(lambda: self.count_messages(queue) >= count, seconds)

        async def drain(channel):
            source, messages = await channel.get_queue(queue), []
            while message := await source.get(no_ack=True, fail=False):
                messages.append(message)
            return messages

        return self._run_on_channel(drain) if self._get_declaration(queue) else []

    def take_json(self, queue, count=0, seconds=90):
        return [json.loads(message.body) for message in self.take(queue, count, seconds)]

    def _get_declaration(self, queue):
        try:
            return self._run_on_channel(lambda channel: channel.get_queue(queue)).declaration_result
        except aio_pika.exceptions.ChannelNotFoundEntity:
            return None

    def _run_on_channel(self, operation):
        # Each call connects anew, so that it works after a broker restart. It runs on a thread,
        # so that it also works inside a test's event loop.
        async def run_operation():
            async with await aio_pika.connect(self.url) as connection:
                return await operation(await connection.channel(on_return_raises=True))

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, run_operation()).result()
