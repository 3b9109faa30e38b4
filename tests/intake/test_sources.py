"""A session that both `load` and the intake write, or that resumes after its content expired."""

import json

import pytest

from cognition_protocols.base.errors import AttemptError, InputError
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.filters import Selection
from cognition_protocols.results.model import Counts
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, generate_session
from cognition_protocols.sandbox.examples.otlp import build_export_request, to_otlp_spans
from cognition_protocols.session import AgentCall, LLMCall, Session, ToolCall, Usage, parse_context
from cognition_protocols.storage.neo4j.result_queries import scan_summaries
from cognition_protocols.storage.neo4j.retention import expire_chunks
from cognition_protocols.storage.neo4j.session_writer import load_session
from cognition_protocols.storage.sources import CALLS_DELETED_WARNING, Sources, compute_fingerprint
from tests.support.in_process_intake import (
    analyze_stored,
    expire_everything,
    read_report,
    receive_request,
    receive_spans,
)
from tests.traces.builders import TRACE, build_agent_span, build_chat_span

SESSION_FILE = generate_session("s1", BOTH_PROTOCOLS)
SESSION_REQUEST = build_export_request(to_otlp_spans(SESSION_FILE))
LATE_TURN = build_chat_span(
    "f" * 16, "", {"session.id": "s1"}, tokens=(100, 10), at=(16e6, 16e6 + 1)
)


def get_metric_values(result):
    return {
        metric.name: metric.value
        for protocol in result.protocols
        for metric in protocol.metrics
        if metric.status == "scored"
    }


async def get_span_ids(connection, session_id="s1"):
    return sorted(call.span_id[0] for call in (await connection.read(session_id)).session.calls)


def make_loaded_session(*span_ids, session_id="s1"):
    return Session(session_id, llm_calls=[LLMCall(span_id=span_id * 16) for span_id in span_ids])


async def test_a_live_span_is_added_to_a_loaded_session(connection):
    await load_session(connection, parse_context(SESSION_FILE))
    before = await analyze_stored(connection, "s1")

    await receive_spans(connection, LATE_TURN)

    after = await analyze_stored(connection, "s1")
    assert (before.counts.llm_calls, after.counts.llm_calls) == (48, 49)
    assert get_metric_values(after).keys() == get_metric_values(before).keys() != set()


async def test_loading_only_a_label_keeps_the_received_calls(connection):
    await receive_request(connection, SESSION_REQUEST)
    before = await analyze_stored(connection, "s1")

    assert await load_session(connection, Session("s1", labels={"prompt": "v2"}))
    assert not await load_session(connection, Session("s1", labels={"prompt": "v2"}))

    after = await analyze_stored(connection, "s1")
    assert (after.counts, after.protocols) == (before.counts, before.protocols)
    assert after.labels == before.labels | {"prompt": "v2"}


async def test_a_copy_under_other_span_ids_counts_once(connection):
    await load_session(connection, parse_context(SESSION_FILE))
    before = (await connection.read("s1")).session

    await receive_request(connection, SESSION_REQUEST)

    assert len((await connection.read("s1")).session.calls) == len(before.calls)


async def test_load_replaces_only_what_load_wrote(connection):
    await load_session(connection, make_loaded_session("a", "b"))
    await receive_spans(
        connection, build_chat_span("b" * 16, "", {"session.id": "s1"}), build_chat_span("c" * 16)
    )
    assert await get_span_ids(connection) == ["a", "b", "c"]
    assert sum(bool(call.usage) for call in (await connection.read("s1")).session.calls) == 2

    await load_session(connection, make_loaded_session("d"))
    assert await get_span_ids(connection) == ["b", "c", "d"]

    await receive_spans(connection, build_chat_span("e" * 16))
    assert await get_span_ids(connection) == ["b", "c", "d", "e"]


async def test_a_withdrawal_keeps_the_loaded_calls(connection):
    await load_session(connection, make_loaded_session("d", session_id=TRACE))
    await receive_spans(connection, build_chat_span("c" * 16, "a" * 16))
    assert await get_span_ids(connection, TRACE) == ["c", "d"]

    await receive_spans(connection, build_agent_span("a" * 16, "", "lead", {"session.id": "s1"}))

    assert await get_span_ids(connection, TRACE) == ["d"]


async def test_expiry_keeps_loaded_content_and_deletes_received_content(connection):
    await load_session(connection, Session("s1", llm_calls=[LLMCall(input="loaded")]))
    await receive_spans(connection, LATE_TURN)

    await expire_everything(connection)

    loaded, expired = (await connection.read("s1")).session.llm_calls
    assert (loaded.input, expired.input, expired.usage) == ("loaded", None, Usage(100, 10))


@pytest.mark.parametrize("expire", [expire_everything, lambda graph: expire_chunks(graph, -1)])
async def test_a_resumed_session_keeps_what_was_known(connection, graph, expire):
    await receive_request(connection, SESSION_REQUEST)
    before = await analyze_stored(connection, "s1")
    await expire(connection)

    await receive_spans(connection, LATE_TURN)

    for _ in range(2):
        after = await analyze_stored(connection, "s1")
        assert after.counts.input_tokens == before.counts.input_tokens + 100
        assert (after.start_time, after.labels) == (before.start_time, before.labels)
        assert after.protocols == before.protocols
        used = [{skill.name for skill in result.skills if skill.used} for result in (before, after)]
        assert used[0] == used[1] != set()
        assert not any(skill.used is False for skill in after.skills)
        assert (after.use_seen, after.stale) == (False, False)
        assert "earlier calls has expired" in after.warnings[0]
    assert "SKILL.md" not in json.dumps(graph.query("MATCH (s:State) RETURN s.content"))


async def test_spans_that_are_sent_again_after_expiry_count_once(connection):
    await receive_request(connection, SESSION_REQUEST)
    before = await analyze_stored(connection, "s1")
    await expire_everything(connection)

    await receive_request(connection, SESSION_REQUEST)

    assert await analyze_stored(connection, "s1") == before


async def test_a_session_that_expired_without_a_record_keeps_its_report(connection, graph):
    await receive_request(connection, SESSION_REQUEST)
    before = await analyze_stored(connection, "s1")
    await expire_everything(connection)
    # As release 0.2.0 left it.
    graph.query("MATCH (marker:CognitionLoad) REMOVE marker.expiredSource")

    with pytest.raises(InputError, match="report covers calls that the file lacks"):
        await load_session(connection, Session("s1", labels={"prompt": "v2"}))
    await receive_spans(connection, LATE_TURN)

    with pytest.raises(AttemptError, match="left no record"):
        await connection.read("s1")
    after = await read_report(connection, "s1")
    assert (after.counts, after.protocols, after.stale) == (before.counts, before.protocols, True)

    await load_session(connection, parse_context(SESSION_FILE))
    assert (await analyze_stored(connection, "s1")).counts.llm_calls == 48


async def test_a_stored_report_of_only_the_later_calls_has_unknown_totals(connection):
    session = parse_context(SESSION_FILE)
    session.warnings.append(CALLS_DELETED_WARNING)
    await load_session(connection, session)
    summaries = []

    result = await analyze_stored(connection, "s1")
    await scan_summaries(connection, Selection(), Catalog(), summaries.append)

    assert {skill.used for skill in result.skills} <= {True, None}
    assert [(summary.counts, summary.protocol_use.default) for summary in summaries] == [
        (Counts(), None)
    ]


def test_a_history_and_its_spans_are_not_added_up():
    def make_calls(prefix, count):
        return [LLMCall(span_id=f"{prefix}{n}", usage=Usage(10 + n)) for n in range(count)]

    history = Session(
        "s1",
        llm_calls=make_calls("message", 3),
        resource={"service.name": "claude-code"},
        labels={"harness": "claude-code"},
    )
    spans = Session("s1", llm_calls=make_calls("span", 2))
    expired = Session("s1", llm_calls=make_calls("span", 5))

    assert len(Sources("s1", loaded=history, received=spans).merge().llm_calls) == 3
    assert len(Sources("s1", loaded=history, expired=expired).merge().llm_calls) == 5


def test_the_fingerprint_is_that_of_release_0_2_0():
    session = Session(
        "s1",
        agent_calls=[AgentCall(agent="lead", input="Hi", properties={"a": 1})],
        llm_calls=[LLMCall(), LLMCall(model="m", start=1.5, usage=Usage(9, 5, 3, 2, 1))],
        tool_calls=[ToolCall(name="ls", failed=True, output="It's gone")],
        resource={"service.name": "shop"},
    )
    assert (
        compute_fingerprint(session)
        == "c6c4515ff528b76ff3da3fa99af0ca537710687f43ef4d692a7bd27b7acb4bed"
    )
