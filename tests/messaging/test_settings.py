import os

import pytest
import typer

from cognition_protocols.base.errors import InputError
from cognition_protocols.cli.worker import _resolve_concurrency
from cognition_protocols.messaging.settings import BrokerSettings, Queues, QueueSettings

SPLIT = {"HOST": "mq", "USER": "a@b", "PASSWORD": "p/ss #é"}
JOINED = "amqp://a%40b:p%2Fss%20%23%C3%A9@mq"


@pytest.fixture
def resolve(monkeypatch):
    def resolve_settings(variables, flag=None):
        for name, value in variables.items():
            monkeypatch.setenv(f"RABBITMQ_{name}", value)
        return BrokerSettings.load().with_url(flag).resolve_url()

    return resolve_settings


@pytest.mark.parametrize(
    ("variables", "flag", "url", "address"),
    [
        ({"URL": "amqp://u:p@one/\n"}, None, "amqp://u:p@one/", "one:5672"),
        ({"URL": "amqp://u:p@one/"}, "amqps://u:p@two/", "amqps://u:p@two/", "two:5671"),
        ({"URL": "amqp://u:p@one/", **SPLIT}, None, "amqp://u:p@one/", "one:5672"),
        ({"URL": "", **SPLIT}, None, f"{JOINED}:5672/%2F", "mq:5672"),
        ({"PORT": "1", "VHOST": "a/b", **SPLIT}, None, f"{JOINED}:1/a%2Fb", "mq:1"),
        ({"URL": "amqp://guest:guest@localhost/", **SPLIT}, None, f"{JOINED}:5672/%2F", "mq:5672"),
        ({"URL": "amqp://u:p@one/", "PORT": "tcp://mq:5672"}, None, "amqp://u:p@one/", "one:5672"),
    ],
)
def test_broker_settings_resolve_as_in_the_old_worker(resolve, variables, flag, url, address):
    assert resolve(variables, flag) == (url, address)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "no broker is configured"),
        ({"HOST": "mq", "PASSWORD": "hunter2"}, "RABBITMQ_USER"),
        ({"URL": "http://u:hunter2@mq/"}, "RABBITMQ_URL must be"),
        ({"URL": "u:hunter2@mq"}, "RABBITMQ_URL must be"),
        ({"URL": "amqp://u:hunter2/x@mq/"}, "percent-encoded"),
        ({"URL": "amqp://u:12#hunter2@mq/"}, "percent-encoded"),
        ({**SPLIT, "PASSWORD": "hunter2", "PORT": "tcp://mq:5672"}, "RABBITMQ_PORT a number"),
    ],
)
def test_invalid_broker_settings_are_named_without_their_values(resolve, variables, message):
    with pytest.raises(InputError, match=message) as caught:
        resolve(variables)
    assert "hunter2" not in str(caught.value)


def test_flags_override_the_variables_of_the_queues(monkeypatch):
    default = Queues("new_session_to_cognition_protocols", [], None)
    assert QueueSettings.load().resolve_queues(None, None, None) == default
    monkeypatch.setenv("COGNITION_PROTOCOLS_INPUT_QUEUE", "in")
    monkeypatch.setenv("COGNITION_PROTOCOLS_OUTPUT_QUEUE", "a, b,,a,")
    monkeypatch.setenv("COGNITION_PROTOCOLS_FEEDBACK_QUEUE", "told")
    settings = QueueSettings.load()
    assert settings.resolve_queues(None, None, None) == Queues("in", ["a", "b"], "told")
    assert settings.resolve_queues("x", ["y", "z"], "f") == Queues("x", ["y", "z"], "f")
    assert settings.resolve_queues(None, [""], "") == Queues("in", [], None)


@pytest.mark.parametrize("output", ["in", "amq.out", "é", "x" * 241])
def test_an_invalid_queue_name_is_rejected_at_startup(output):
    with pytest.raises(InputError, match=output):
        Queues("in", [output])


def test_the_in_flight_variable_overrides_the_flag():
    assert _resolve_concurrency(-1, None) == _resolve_concurrency(3, -1) == os.process_cpu_count()
    assert (_resolve_concurrency(3, None), _resolve_concurrency(3, 5)) == (3, 5)
    with pytest.raises(typer.BadParameter, match="MAX_INFLIGHT_MESSAGES"):
        _resolve_concurrency(3, 0)
    with pytest.raises(typer.BadParameter, match="--max-inflight-messages"):
        _resolve_concurrency(-2, None)
