"""Lists, replays and drops dead letters, and loses none if the process is killed.

AMQP cannot peek, so each message is consumed and left unacknowledged, and the broker requeues it
when the channel closes. A quorum queue counts that against its delivery limit, so a redelivered
message is replaced with a new copy. A message is acknowledged only after the broker has confirmed
its copy, or when the user has requested its removal.
"""

import asyncio
import hashlib
import json
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from aiormq import exceptions
from aiormq.abc import AbstractChannel, DeliveredMessage

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.messaging.broker import Broker, BrokerUnavailable
from cognition_protocols.messaging.messages import InvalidMessage, decode_message
from cognition_protocols.messaging.outbox import DETAIL_HEADER, REASON_HEADER, TIME_HEADER
from cognition_protocols.messaging.subscription import Delivery

logger = logging.getLogger(__name__)

_BATCH_SIZE = 100
_IDLE_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class DeadLetter:
    body: bytes
    reason: str | None
    detail: str | None
    #: When it was dead-lettered. ``None`` if an older release or another program published it.
    time: str | None

    @classmethod
    def from_delivery(cls, delivery: Delivery) -> Self:
        def get_text_header(header: str) -> str | None:
            value = delivery.headers.get(header)
            return value if isinstance(value, str) else None

        # The broker sets x-first-death-reason when it dead-letters a message itself.
        reason = get_text_header(REASON_HEADER) or get_text_header("x-first-death-reason")
        return cls(
            delivery.body, reason, get_text_header(DETAIL_HEADER), get_text_header(TIME_HEADER)
        )

    @property
    def headers(self) -> dict[str, str]:
        values = {REASON_HEADER: self.reason, DETAIL_HEADER: self.detail, TIME_HEADER: self.time}
        return {name: value for name, value in values.items() if value is not None}

    @cached_property
    def id(self) -> str:
        """A hash of the content, so that copies have the same id."""
        return hashlib.sha256(json.dumps(self.headers).encode() + self.body).hexdigest()[:16]

    @cached_property
    def session_id(self) -> str | None:
        with suppress(InvalidMessage):
            message = decode_message(self.body)
            if isinstance(message, dict) and isinstance(
                session_id := message.get("session_id"), str
            ):
                return session_id
        return None


class Removal(NamedTuple):
    """A decision to remove a dead letter, after publishing ``body`` to ``queue`` if that is set."""

    queue: str | None = None
    body: bytes = b""


async def scan_queue(
    broker: Broker,
    queue: str,
    decide: Callable[[DeadLetter], Removal | None],
    on_removed: Callable[[DeadLetter], None] = lambda letter: None,
) -> bool:
    """Call ``decide`` for each message now in ``queue``. Return whether the queue exists."""
    if await broker.get_queue_depth(queue) is None:
        return False
    # An alarm blocks republishing, so each scan would raise the delivery counts.
    await broker.check_alarms()

    async def retain_letter(delivery: Delivery, letter: DeadLetter) -> None:
        if delivery.is_redelivered:
            await broker.send_once(queue, letter.body, letter.headers)
            await channel.basic_ack(delivery.tag)

    async def process_delivery(delivery: Delivery) -> None:
        letter = DeadLetter.from_delivery(delivery)
        if (removal := decide(letter)) is None:
            await retain_letter(delivery, letter)
            return
        try:
            if removal.queue:
                await broker.send_once(removal.queue, removal.body)
        except BrokerUnavailable:
            await retain_letter(delivery, letter)
            raise
        await channel.basic_ack(delivery.tag)
        on_removed(letter)

    async with _lock_queue(broker, queue), broker.open_channel() as scan_channel:
        with broker.translate_errors():
            channel = await scan_channel.get_underlay_channel()
            # Copies, and replayed messages that fail again, are queued behind this count.
            remaining_count = await broker.get_queue_depth(queue) or 0
            while remaining_count and (
                batch := await _consume_batch(channel, queue, min(remaining_count, _BATCH_SIZE))
            ):
                remaining_count -= len(batch)
                # Finish the batch before raising, or a confirmed copy would duplicate its original.
                for error in await asyncio.gather(
                    *map(process_delivery, batch), return_exceptions=True
                ):
                    if error:
                        raise error
            # The response to this call proves that the broker has read the last acknowledgement.
            await channel.basic_qos(prefetch_count=1)
    if remaining_count:
        logger.warning(
            "%d messages in %s expired, or went to another consumer", remaining_count, queue
        )
    return True


async def purge_queue(broker: Broker, queue: str) -> int | None:
    """Empty ``queue`` and return the number of removed messages. Works under an alarm too."""
    if await broker.get_queue_depth(queue) is None:
        return None
    async with _lock_queue(broker, queue), broker.open_channel() as channel:
        with broker.translate_errors():
            return (await (await channel.get_queue(queue, ensure=False)).purge()).message_count


@asynccontextmanager
async def _lock_queue(broker: Broker, queue: str) -> AsyncIterator[None]:
    """Lock ``queue``, because concurrent scans would each see only some of its messages.

    The broker releases the lock if the connection closes.
    """
    async with broker.open_channel() as channel:
        with broker.translate_errors():
            try:
                lock = await channel.declare_queue(
                    f"{queue}.lock", exclusive=True, arguments={"x-queue-type": "classic"}
                )
            except exceptions.ChannelLockedResource:
                lock = None
        if not lock:
            raise DependencyError(f"another command is reading {queue}; try again when it is done")
        yield
        with broker.translate_errors():
            await lock.delete(if_unused=False, if_empty=False)


async def _consume_batch(channel: AbstractChannel, queue: str, count: int) -> list[Delivery]:
    """Consume up to ``count`` messages without acknowledging them.

    Each batch has a new consumer: a quorum queue allows 2,000 per consumer, and ``get`` is slow.
    """
    received, batch = asyncio.Queue[DeliveredMessage](), list[Delivery]()
    await channel.basic_qos(prefetch_count=count)
    consumer = await channel.basic_consume(queue, received.put)
    with suppress(TimeoutError):
        while len(batch) < count:
            async with asyncio.timeout(_IDLE_TIMEOUT_SECONDS):
                batch.append(Delivery.from_message(await received.get()))
    await channel.basic_cancel(str(consumer.consumer_tag))
    return batch


#: The number of body bytes in a listing, unless the letter was selected by id.
EXCERPT_BYTES = 2048


@dataclass(frozen=True)
class DeadLetterFilter:
    """Matches the letters that satisfy every non-empty field."""

    ids: Collection[str] = ()
    reasons: Collection[str] = ()
    sessions: Collection[str] = ()

    def __contains__(self, letter: DeadLetter) -> bool:
        return (
            (not self.ids or letter.id in self.ids)
            and (not self.reasons or letter.reason in self.reasons)
            and (not self.sessions or letter.session_id in self.sessions)
        )


@dataclass(frozen=True, slots=True)
class DeadLetterSummary:
    """A dead letter as it appears in a listing."""

    id: str
    time: str | None
    reason: str | None
    detail: str | None
    session_id: str | None
    size: int
    #: The first ``EXCERPT_BYTES``, or the full body.
    body: bytes
    copies: int = 1

    @classmethod
    def from_letter(
        cls, letter: DeadLetter, *, include_full_body: bool = False
    ) -> DeadLetterSummary:
        end = None if include_full_body else EXCERPT_BYTES
        session_id = letter.session_id and letter.session_id[:end]
        header_fields = letter.id, letter.time, letter.reason, letter.detail, session_id
        return cls(*header_fields, len(letter.body), letter.body[:end])


async def list_dead_letters(
    broker: Broker, queue: str, letter_filter: DeadLetterFilter
) -> list[DeadLetterSummary] | None:
    """Return the matching letters, oldest first, or ``None`` if ``queue`` does not exist."""
    summaries: dict[str, DeadLetterSummary] = {}

    def collect_letter(letter: DeadLetter) -> None:
        if existing := summaries.get(letter.id):
            summaries[letter.id] = replace(existing, copies=existing.copies + 1)
        elif letter in letter_filter:
            summaries[letter.id] = DeadLetterSummary.from_letter(
                letter, include_full_body=bool(letter_filter.ids)
            )

    if not await scan_queue(broker, queue, collect_letter):
        return None
    return sorted(summaries.values(), key=lambda entry: entry.time or "")


async def remove_dead_letters(
    broker: Broker,
    queue: str,
    letter_filter: DeadLetterFilter,
    on_removed: Callable[[DeadLetter], None],
    *,
    replay_queue: str | None = None,
    body: bytes | None = None,
) -> bool:
    """Drop the matching letters, or move them to ``replay_queue`` if it is set.

    Return whether ``queue`` exists.
    """

    def decide_removal(letter: DeadLetter) -> Removal | None:
        return (
            Removal(replay_queue, letter.body if body is None else body)
            if letter in letter_filter
            else None
        )

    return await scan_queue(broker, queue, decide_removal, on_removed)


async def erase_dead_letters(
    broker: Broker, queue: str, session_ids: Collection[str], *, dry_run: bool
) -> Counter[str]:
    """Remove the letters of ``session_ids``, and return their count per session."""
    counts = Counter[str]()

    def decide_removal(letter: DeadLetter) -> Removal | None:
        counts.update(matched_ids := _match_session_ids(letter, session_ids))
        return Removal() if matched_ids and not dry_run else None

    await scan_queue(broker, queue, decide_removal)
    return counts


def _match_session_ids(letter: DeadLetter, session_ids: Collection[str]) -> list[str]:
    if (letter_session_id := letter.session_id) is not None:
        return [letter_session_id] if letter_session_id in session_ids else []
    # A malformed message matches if it contains the id as a JSON string.
    return [
        session_id
        for session_id in session_ids
        if any(
            json.dumps(session_id, ensure_ascii=ensure_ascii).encode() in letter.body
            for ensure_ascii in (True, False)
        )
    ]
