"""``cognition-protocols dead-letters``"""

import base64
import codecs
import json
from collections.abc import Awaitable, Callable
from typing import Annotated, NoReturn
lazy import asyncio

import typer

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.formatting import escape_unprintable, pluralize
from cognition_protocols.cli.console import print_message
from cognition_protocols.cli.options import TableOrJson, TableOrJsonOption
lazy from cognition_protocols.base.settings import Limits
lazy from cognition_protocols.messaging.broker import Broker
lazy from cognition_protocols.messaging.dead_letters import (
    DeadLetter,
    DeadLetterFilter,
    DeadLetterSummary,
    list_dead_letters,
    purge_queue,
    remove_dead_letters,
)
lazy from cognition_protocols.messaging.messages import InvalidMessage, QueueMessage
lazy from cognition_protocols.messaging.settings import BrokerSettings, Queues, QueueSettings

app = typer.Typer(add_completion=False, no_args_is_help=True)

Ids = Annotated[
    list[str] | None,
    typer.Argument(metavar="[ID]...", help="Dead letter ids, as printed by `list`."),
]
Reasons = Annotated[
    list[str] | None, typer.Option("--reason", help="Filter by reason. Repeatable.")
]
Sessions = Annotated[
    list[str] | None, typer.Option("--session", help="Filter by session id. Repeatable.")
]
AllOption = Annotated[bool, typer.Option("--all", help="Every dead letter.")]
InputQueue = Annotated[
    str | None,
    typer.Option(
        help="The input queue of the dead letters. By default COGNITION_PROTOCOLS_INPUT_QUEUE, "
        "or else new_session_to_cognition_protocols."
    ),
]
_MAX_COLUMN_WIDTH = 40


@app.callback()
def dead_letters() -> None:
    """List, replay or drop the messages that could not be processed."""


@app.command("list")
def list_(
    ids: Ids = None,
    reasons: Reasons = None,
    sessions: Sessions = None,
    input_queue: InputQueue = None,
    format: TableOrJsonOption = TableOrJson.TABLE,
) -> None:
    """Show dead letters, oldest first. They stay in the queue."""

    queues, letter_filter = _resolve_queues(input_queue), _build_filter(ids, reasons, sessions)
    entries = _run_with_broker(lambda broker: list_dead_letters(broker, queues.dead, letter_filter))
    if entries is None:
        _raise_missing_queue(queues)
    if format is TableOrJson.JSON:
        print(json.dumps({"deadLetters": [_to_json(item) for item in entries]}, indent=2))
    elif entries:
        _print_table(entries)
    else:
        print_message("no dead letters were found")
    _check_ids_found(letter_filter, {item.id for item in entries})


@app.command()
def replay(
    ids: Ids = None,
    reasons: Reasons = None,
    sessions: Sessions = None,
    everything: AllOption = False,
    body: Annotated[
        typer.FileBinaryRead | None,
        typer.Option(metavar="FILE", help="Replace the body of one dead letter; - for stdin."),
    ] = None,
    input_queue: InputQueue = None,
    format: TableOrJsonOption = TableOrJson.TABLE,
) -> None:
    """Move dead letters back to the input queue, to be processed as new messages."""

    queues, letter_filter = (
        _resolve_queues(input_queue),
        _build_filter(ids, reasons, sessions, everything),
    )
    new_body = None
    if body:
        if len(letter_filter.ids) != 1:
            raise InputError("--body requires exactly one dead letter id")
        limit = Limits.load().max_message_bytes
        try:
            QueueMessage.parse(new_body := body.read(limit + 1), limit)
        except InvalidMessage as error:
            raise InputError(f"--body was not sent: {error}") from None
    _remove_and_report(queues, letter_filter, format, "replayed", to=queues.input, body=new_body)


@app.command()
def drop(
    ids: Ids = None,
    reasons: Reasons = None,
    sessions: Sessions = None,
    everything: AllOption = False,
    input_queue: InputQueue = None,
    format: TableOrJsonOption = TableOrJson.TABLE,
) -> None:
    """Delete dead letters permanently."""

    queues, letter_filter = (
        _resolve_queues(input_queue),
        _build_filter(ids, reasons, sessions, everything),
    )
    if not everything:
        _remove_and_report(queues, letter_filter, format, "dropped")
        return
    count = _run_with_broker(lambda broker: purge_queue(broker, queues.dead))
    if count is None:
        _raise_missing_queue(queues)
    _print_total(format, "dropped", count, None)


def _remove_and_report(
    queues: Queues,
    letter_filter: DeadLetterFilter,
    format: TableOrJson,
    verb: str,
    *,
    to: str | None = None,
    body: bytes | None = None,
) -> None:
    removed: list[str] = []

    def record_removal(letter: DeadLetter) -> None:
        removed.append(letter.id)

    def remove(broker: Broker) -> Awaitable[bool]:
        return remove_dead_letters(
            broker, queues.dead, letter_filter, record_removal, replay_queue=to, body=body
        )

    try:
        if not _run_with_broker(remove):
            _raise_missing_queue(queues)
    except BaseException:
        if removed:
            _print_total(format, verb, len(removed), removed)
        raise
    _print_total(format, verb, len(removed), removed)
    _check_ids_found(letter_filter, set(removed))


def _resolve_queues(input_queue: str | None) -> Queues:
    return QueueSettings.load().resolve_queues(input_queue, None, None)


def _build_filter(
    ids: list[str] | None,
    reasons: list[str] | None,
    sessions: list[str] | None,
    select_all: bool | None = None,
) -> DeadLetterFilter:
    """Build the filter. ``select_all`` is ``--all``, or None for a read-only command."""

    if select_all == bool(ids or reasons or sessions):
        raise InputError("select dead letters either by id, --reason or --session, or with --all")
    return DeadLetterFilter(
        {item.strip().lower() for item in ids or ()}, reasons or (), set(sessions or ())
    )


def _run_with_broker[T](operation: Callable[[Broker], Awaitable[T]]) -> T:

    async def connect_and_run() -> T:
        async with Broker(BrokerSettings.load()) as broker:
            return await operation(broker)

    return asyncio.run(connect_and_run())


def _raise_missing_queue(queues: Queues) -> NoReturn:
    raise InputError(f"there is no queue {queues.dead}; check --input-queue and the virtual host")


def _check_ids_found(letter_filter: DeadLetterFilter, found_ids: set[str]) -> None:
    if missing := sorted(set(letter_filter.ids) - found_ids):
        flags = ["--reason"] * bool(letter_filter.reasons) + ["--session"] * bool(
            letter_filter.sessions
        )
        qualifier = f" with that {' and '.join(flags)}" if flags else ""
        raise InputError(
            f"no such dead letter{qualifier}: {', '.join(missing)}; see dead-letters list"
        )


def _print_total(format: TableOrJson, verb: str, count: int, ids: list[str] | None) -> None:
    if format is TableOrJson.JSON:
        print(json.dumps({verb: count, "ids": ids}, indent=2))
        return
    for item in ids or ():
        print(item)
    print_message(f"{verb} {pluralize(count, 'dead letter')}")


def _print_table(entries: list[DeadLetterSummary]) -> None:
    # `format_table` is not used: it takes minutes to lay out a long queue.
    rows = [("ID", "TIME", "REASON", "SESSION", "DETAIL")]
    for item in entries:
        time = item.time and f"{item.time[:19]}Z"
        detail = f"({item.copies} copies) " * (item.copies > 1) + (item.detail or "-")
        reason, session = (
            escape_unprintable(item.reason or "-"),
            escape_unprintable(item.session_id or "-"),
        )
        rows.append(
            (item.id, escape_unprintable(time or "-"), reason, session, escape_unprintable(detail))
        )
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def _to_json(entry: DeadLetterSummary) -> dict[str, object]:
    is_complete = len(entry.body) == entry.size
    try:
        # An excerpt may end within a character.
        text = codecs.getincrementaldecoder("utf-8")().decode(entry.body, final=is_complete)
    except UnicodeDecodeError:
        text = None
    return {
        "id": entry.id,
        "time": entry.time,
        "reason": entry.reason,
        "detail": entry.detail,
        "sessionId": entry.session_id,
        "copies": entry.copies,
        "bytes": entry.size,
        "truncated": not is_complete,
        "body": text,
        "bodyBase64": base64.b64encode(entry.body).decode() if text is None else None,
    }
