"""`dead-letters`, on a classic queue and on a quorum queue that allows a single redelivery."""

import asyncio
import base64
import json

import pytest
from typer.testing import CliRunner

from cognition_protocols.base.errors import AttemptError, Error, InputError
from cognition_protocols.cli.main import app
from cognition_protocols.messaging import settings
from cognition_protocols.messaging.broker import Broker
from cognition_protocols.messaging.dead_letters import scan_queue
from cognition_protocols.messaging.outbox import Outbox
from tests.support.command import run_cli
from tests.support.queue import Queues
from tests.support.waiting import wait_until

KINDS = {"classic": {}, "quorum": {"x_queue_type": "quorum", "x_delivery_limit": 1}}


class DeadLetterCommand:
    def __init__(self, queues):
        self.queues = queues

    def add(self, *bodies, reason="BackoffLimitExceeded", detail="gave up"):
        async def send():
            async with Broker(settings.BrokerSettings.load()) as broker:
                outbox = Outbox(broker, settings.Queues(self.queues.input))
                for body in bodies:
                    await outbox.publish_dead_letter(make_body(body), AttemptError(reason, detail))

        asyncio.run(send())

    def run(self, *arguments, stdin=None):
        result = CliRunner().invoke(
            app, ["dead-letters", *arguments], stdin, catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return result

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--format=json").stdout)

    def list_letters(self, *arguments):
        return self.json("list", *arguments)["deadLetters"]

    def list_session_ids(self):
        return [letter["sessionId"] for letter in self.list_letters()]

    def take_replayed(self):
        return sorted(message.body for message in self.queues.take(self.queues.input))


def make_body(value):
    return value if isinstance(value, bytes) else json.dumps({"session_id": value}).encode()


@pytest.fixture
def default_letters(queues, monkeypatch):
    for name, value in queues.env.items():
        monkeypatch.setenv(name, value)
    return DeadLetterCommand(queues)


@pytest.fixture(params=KINDS)
def letters(request, default_letters, queues):
    queues.declare(queues.dead, **KINDS[request.param])
    return default_letters


def test_listing_changes_neither_letters_nor_ids(letters, queues):
    letters.add("a", "b", "a")
    first = letters.list_letters()
    assert [letter["sessionId"] for letter in first] == ["a", "b", "a"]
    assert len({letter["id"] for letter in first}) == 3
    assert first[1] | {"id": None, "time": None} == {
        "id": None,
        "time": None,
        "reason": "BackoffLimitExceeded",
        "detail": "gave up",
        "sessionId": "b",
        "copies": 1,
        "bytes": 19,
        "truncated": False,
        "body": '{"session_id": "b"}',
        "bodyBase64": None,
    }
    for _ in range(4):
        assert letters.list_letters() == first
    assert len(queues.take(queues.dead, 3)) == 3


def test_only_selected_letters_are_replayed_or_dropped(letters):
    letters.add("a", "b", "c", "d")
    letters.add(b"\xff", b"{", reason="InvalidMessage")
    a, _, c, _, _, broken = (letter["id"] for letter in letters.list_letters())

    assert letters.json("replay", a) == {"replayed": 1, "ids": [a]}
    assert letters.json("drop", "--session=c") == {"dropped": 1, "ids": [c]}
    letters.run("replay", broken, "--body=-", stdin=make_body("mended"))
    assert letters.take_replayed() == [make_body("a"), make_body("mended")]
    assert letters.list_session_ids() == ["b", "d", None]

    letters.run("replay", "--reason=InvalidMessage")
    assert (letters.take_replayed(), letters.list_session_ids()) == ([b"\xff"], ["b", "d"])
    assert letters.json("drop", "--all")["dropped"] == 2
    assert (letters.take_replayed(), letters.list_letters()) == ([], [])


def test_repeatedly_rejected_replays_lose_no_letters(letters, queues):
    queues.declare(queues.input, x_max_length=0, x_overflow="reject-publish")
    letters.add("a")
    for _ in range(3):
        with pytest.raises(Error, match="rejected the message"):
            letters.run("replay", "--all")
    assert letters.list_session_ids() == ["a"]


def test_a_replay_that_dies_between_confirm_and_acknowledgement_loses_nothing(
    letters, queues, monkeypatch
):
    send = Broker.send_once

    async def send_and_die(*arguments):
        await send(*arguments)
        raise RuntimeError

    letters.add("a")
    with monkeypatch.context() as patch, pytest.raises(Error):
        patch.setattr(Broker, "send_once", send_and_die)
        letters.run("replay", "--all")
    assert (letters.take_replayed(), letters.list_session_ids()) == ([make_body("a")], ["a"])


def test_a_large_queue_written_by_an_older_release_is_listed_and_replayed(letters, queues):
    older, names = Queues(queues.url), [f"s{number}" for number in range(230)]
    older.input = queues.dead
    older.send(*names, "s0", headers={"cognition-reason": "InvalidSpec"})
    for _ in range(2):
        copies = {letter["sessionId"]: letter["copies"] for letter in letters.list_letters()}
        assert copies == dict.fromkeys(names, 1) | {"s0": 2}
    assert letters.json("replay", "--all")["replayed"] == 231
    assert letters.take_replayed() == sorted(map(make_body, [*names, "s0"]))
    assert queues.count_messages(queues.dead) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["drop"], "select dead letters"),
        (["replay", "--all", "--session=a"], "select dead letters"),
        (["drop", ""], "no such dead letter"),
        (["list", "0123"], "no such dead letter: 0123"),
        (["drop", "ID", "--session=b"], "no such dead letter with that --session: "),
        (["replay", "--all", "--body=-"], "exactly one dead letter id"),
        (["replay", "ID", "--body=-"], "--body was not sent: session_id is missing"),
    ],
)
def test_invalid_arguments_change_nothing(default_letters, arguments, message):
    default_letters.add("a")
    (letter,) = default_letters.list_letters()
    with pytest.raises(InputError, match=message):
        default_letters.run(
            *(argument.replace("ID", letter["id"]) for argument in arguments), stdin="{}"
        )
    assert (default_letters.list_letters(), default_letters.take_replayed()) == ([letter], [])


def test_control_characters_are_escaped_and_a_long_body_is_complete_by_id(default_letters):
    hostile, long = "\x1b[2J[bold]\n\u202e\x9b", "é".encode() * 5000
    default_letters.add(hostile, b"\xff\x1b", b" " + long, detail="long \ud800\x1b" * 100_000)
    table = default_letters.run("list").stdout
    assert len(table.splitlines()) == 4
    assert r"\x1b[2J[bold]\n\u202e\x9b" in table
    assert table.replace("\n", "").isprintable()

    first, binary, truncated = default_letters.list_letters()
    assert first["sessionId"] == hostile
    assert (binary["body"], base64.b64decode(binary["bodyBase64"])) == (None, b"\xff\x1b")
    assert (truncated["truncated"], truncated["body"]) == (True, " " + "é" * 1023)
    assert default_letters.list_letters(truncated["id"])[0]["body"].encode() == b" " + long


def test_a_missing_queue_is_an_error_and_is_not_created(default_letters, queues):
    for arguments in (["list"], ["replay", "--all"], ["drop", "--all"]):
        result = run_cli("dead-letters", *arguments)
        assert (result.returncode, result.stdout) == (2, "")
        assert f"there is no queue {queues.dead}" in result.stderr


async def test_a_concurrent_reader_gets_an_error_not_a_partial_list(default_letters, queues):
    await asyncio.to_thread(default_letters.add, "a")
    loop, errors = asyncio.get_running_loop(), []

    def start_second_reader(letter):
        async def second():
            async with Broker(settings.BrokerSettings.load()) as other:
                await scan_queue(other, queues.dead, print)

        with pytest.raises(Error, match="another command is reading") as error:
            asyncio.run_coroutine_threadsafe(second(), loop).result()
        errors.append(error)

    async def first():
        async with Broker(settings.BrokerSettings.load()) as broker:
            await scan_queue(broker, queues.dead, start_second_reader)

    await asyncio.to_thread(asyncio.run, first())
    assert len(errors) == 1
    wait_until(lambda: queues.count_messages(queues.dead) == 1)
