"""Scores from other programs' `gen_ai.evaluation.result` events."""

import pytest

from cognition_protocols.base.settings import Limits
from cognition_protocols.intake.chunks import ChunkPacker
from cognition_protocols.intake.sessions import build_session
from cognition_protocols.storage.model import SplitState
from cognition_protocols.traces.spans.containers.otlp import parse_records
from tests.traces.builders import (
    EPOCH,
    TRACE,
    build_chat_span,
    build_flat_span,
    build_otlp_request,
    to_otlp_attributes,
)

FIRST, SECOND = "a" * 16, "b" * 16
SESSION = {"session.id": "s1"}


def build_event(value, span=FIRST, attributes=(), *, trace=TRACE, at=5):
    key = "label" if isinstance(value, str) else "value"
    defaults = {"gen_ai.evaluation.name": "relevance", f"gen_ai.evaluation.score.{key}": value}
    return {
        "eventName": "gen_ai.evaluation.result",
        "traceId": trace,
        "spanId": span,
        "timeUnixNano": str((EPOCH + at) * 10**9),
        "attributes": to_otlp_attributes(defaults | dict(attributes)),
    }


def build_logs_request(*events):
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": list(events)}]}]}


@pytest.fixture(params=["files", "intake"])
def read_scores(request, read_files):
    def read_scores(other_request):
        calls = [build_chat_span(span, "", SESSION) for span in (FIRST, SECOND)]
        requests = [build_otlp_request(*calls), other_request]
        if request.param == "files":
            return read_files(requests).only_session.scores
        records = (record for item in requests for record in parse_records(item))
        (chunks,) = ChunkPacker().iter_batches(records)
        data = [c.data for c in chunks if "s1" in c.sessions]
        return build_session("s1", data, Limits(), SplitState()).built.session.scores

    return read_scores


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        pytest.param([build_event(4)], 4, id="by trace"),
        pytest.param([build_event(4, "", SESSION, trace="")], 4, id="by session id"),
        pytest.param([build_event(4, FIRST, SESSION, trace="f" * 32)], 4, id="evaluator's trace"),
        pytest.param([build_event(4, FIRST, {"session.id": "other"})], 4, id="evaluator's name"),
        pytest.param([build_event(1, FIRST, SESSION), build_event(4, SECOND)], 2.5, id="mean"),
        pytest.param([build_event(1, at=6), build_event(4)], 1, id="latest"),
        pytest.param([build_event("Fail")], 0, id="yes or no label"),
        pytest.param([build_event("verbose")], None, id="other label"),
        pytest.param([build_event(0, FIRST, {"error.type": "timeout"})], None, id="failed"),
        pytest.param([build_event(4, FIRST, {"cognition.protocol": "p"})], None, id="our own"),
        pytest.param([build_event(4, trace="f" * 32)], None, id="other trace"),
    ],
)
def test_log_records(read_scores, events, expected):
    assert read_scores(build_logs_request(*events)).get("relevance") == expected


def test_an_event_of_a_span_that_is_not_a_call(read_scores):
    request = build_otlp_request(build_flat_span("c" * 16, FIRST))
    request["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["events"] = [build_event(0.5)]

    assert read_scores(request) == {"relevance": 0.5}


def test_events_for_a_chat_log(read_files):
    chat_log = {"id": "s1", "messages": [{"role": "assistant", "content": "Hi"}]}
    events = build_logs_request(build_event(4, "", SESSION, trace=""))

    session = read_files([chat_log], [events]).only_session

    assert (session.scores, len(session.llm_calls)) == ({"relevance": 4}, 1)
