import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cognition_protocols.kube.managed.resources import build_resource_name
from cognition_protocols.messaging.messages import InvalidMessage, QueueMessage
from cognition_protocols.messaging.outbox import RetryState

LIMIT = 1 << 20


@pytest.mark.parametrize(
    "body",
    [
        '{"session_id": "é会"}'.encode(),
        '\ufeff{"session_id": "é会"}'.encode(),
        '\r\n{\r\n\t"job_id": null,\r\n\t"session_id": "é会"\r\n}\r\n'.encode(),
        rb'{"other": [1, {}], "session_id": "\u00e9\u4f1a"}',
    ],
)
def test_equivalent_encodings_parse_to_the_same_message(body):
    assert QueueMessage.parse(body, LIMIT) == QueueMessage("é会")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not JSON"),
        (b"session_id=s1", "not JSON"),
        (b'{"session_id": "a\x00b"}', "not JSON"),
        ('{"session_id": "é"}'.encode("latin-1"), "not UTF-8"),
        ('{"session_id": "s1"}'.encode("utf-16"), "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b'["s1"]', "not a JSON object"),
        (b"{}", "session_id is missing"),
        (b'{"session_id": null}', "session_id is missing"),
        (b'{"session_id": ""}', "session_id is missing or empty"),
        (b'{"session_id": 7}', "session_id is not a string"),
        (b'{"session_id": "s1", "job_id": 7}', "job_id is not a string"),
        (b'{"session_id": "%s"}' % (b"x" * 513), "longer than 512"),
        (rb'{"session_id": "a\ud83d"}', "an unpaired surrogate"),
        (b" " * LIMIT + b"{}", "COGNITION_PROTOCOLS_MAX_MESSAGE_BYTES"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_refused_with_its_cause(body, cause):
    with pytest.raises(InvalidMessage, match=cause):
        QueueMessage.parse(body, LIMIT)


@given(st.text(min_size=1), st.text(st.characters(categories=["Cs", "L", "Cc"]), max_size=1))
def test_any_message_round_trips_and_gives_a_valid_resource_name(session_id, job_id):
    message = QueueMessage(session_id, job_id)
    assert QueueMessage.parse(message.to_json().encode(), LIMIT) == message
    assert re.fullmatch("[a-z0-9][a-z0-9-]{0,61}[a-z0-9]", build_resource_name(session_id, job_id))


def test_messages_that_differ_in_any_way_have_different_names():
    identities = [("s1", None, None), ("S1", None, None), ("s1", "", None), ("s1", None, "")]
    assert len({build_resource_name(*identity) for identity in identities}) == len(identities)


@pytest.mark.parametrize(("workflow_id", "expected_id"), [("w1", "w1"), (None, "run"), ("", "run")])
def test_feedback_has_the_platforms_shape(workflow_id, expected_id):
    message = QueueMessage("s1", workflow_id=workflow_id)
    common = {
        "session_id": "s1",
        "workflow": "CognitionProtocolsWorker",
        "workflow_id": expected_id,
    }
    start = json.loads(message.build_feedback("start", "run", "in"))
    expected_input = {
        "session_id": "s1",
        "job_id": None,
        "workflow_id": workflow_id,
        "local_file": None,
    }
    assert json.loads(start.pop("input")) == expected_input
    assert start == {"event": "start", "queue_name": "in", **common}
    assert json.loads(message.build_feedback("error", "run", "in")) == {"event": "error", **common}


@pytest.mark.parametrize(
    ("run_id", "failures"),
    [(None, None), ("a b", 1), ("0" * 36, "1"), ("0" * 36, -5), (b"\xff", 1)],
)
def test_invalid_retry_headers_mean_a_first_attempt(run_id, failures):
    history = RetryState.from_headers({"cognition-run": run_id, "cognition-failures": failures})
    assert (history.failure_count, history.has_started) == (0, False)
    assert history.run_id != run_id
