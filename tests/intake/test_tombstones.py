"""Records that arrive after `forget`."""

import json
import time

from cognition_protocols.intake.chunks import ChunkPacker, unpack_chunk
from cognition_protocols.storage.neo4j.retention import expire_chunks
from cognition_protocols.traces.spans.containers.otlp import parse_records
from cognition_protocols.traces.spans.model import Log, Span
from tests.support.command import run_cli
from tests.support.in_process_intake import make_request, receive_records, receive_spans
from tests.traces.builders import TRACE, build_agent_span, build_chat_span

ROOT_SPAN = build_agent_span("a" * 16, "", "lead", {"session.id": "private"})
CHILD_SPAN = build_chat_span("c" * 16, "a" * 16)


def forget_session(graph, session_id="private"):
    assert run_cli("forget", session_id, env=graph.env).returncode == 0


async def get_span_ids(connection, session_id):
    return {call.span_id[0] for call in (await connection.read(session_id)).session.calls}


async def test_late_and_repeated_spans_are_dropped(connection, graph):
    await receive_spans(connection, ROOT_SPAN, CHILD_SPAN)
    forget_session(graph)
    after_forget = graph.dump_contents()

    await receive_spans(connection, build_chat_span("d" * 16, "a" * 16))
    await receive_spans(connection, ROOT_SPAN, CHILD_SPAN)

    assert graph.dump_contents() == after_forget
    assert [row["labels"] for row in after_forget[0]] == [["CognitionTrace"]]
    assert not any(text in json.dumps(after_forget) for text in ("private", TRACE, "a" * 16))


async def test_a_new_trace_starts_the_session_again(connection, graph):
    await receive_spans(connection, ROOT_SPAN, CHILD_SPAN)
    forget_session(graph)

    await receive_spans(
        connection, build_chat_span("e" * 16, "", {"session.id": "private"}, trace="e" * 32)
    )

    assert await get_span_ids(connection, "private") == {"e"}


async def test_a_shared_trace_accepts_only_the_other_session_s_spans(connection, graph):
    other_root = build_agent_span("b" * 16, "", "lead", {"session.id": "public"})
    await receive_spans(connection, ROOT_SPAN, CHILD_SPAN, other_root)
    forget_session(graph)

    await receive_spans(
        connection,
        ROOT_SPAN,
        build_chat_span("1" * 16, "a" * 16),
        build_agent_span("2" * 16, "c" * 16, "subagent", {"session.id": "subagent"}),
        build_chat_span("3" * 16, "2" * 16),
        build_chat_span("4" * 16, "f" * 16),
        build_chat_span("5" * 16, "", {"session.id": "private"}),
        build_chat_span("6" * 16, "b" * 16, at=(6, 7)),
        build_chat_span("7" * 16, "", {"session.id": "public"}, at=(7, 8)),
    )

    assert graph.query("MATCH (s:Session) RETURN s.id AS id") == [{"id": "public"}]
    assert await get_span_ids(connection, "public") == {"b", "6", "7"}

    await expire_chunks(connection, -1)
    await receive_spans(connection, ROOT_SPAN)
    assert graph.query("MATCH (chunk:CognitionChunk) RETURN chunk.id") == []


async def test_log_records_without_a_trace_are_dropped_by_their_time(connection, graph):
    def make_log(timestamp):
        attributes = {"event.name": "api_request", "session.id": "private", "input_tokens": 5}
        return Log(time=timestamp, attributes=attributes, body="claude_code.api_request")

    old_log = make_log(time.time() - 60)
    await receive_records(connection, [old_log])
    forget_session(graph)

    await receive_records(connection, [old_log, make_log(time.time() + 60)])

    (call,) = (await connection.read("private")).session.llm_calls
    assert call.end > old_log.time + 60


async def test_a_late_span_of_a_loaded_trace_is_dropped(connection, graph):
    request = json.dumps(make_request(ROOT_SPAN, CHILD_SPAN))
    assert run_cli("load", "-", stdin=request, env=graph.env).returncode == 0
    forget_session(graph)

    await receive_spans(connection, build_chat_span("d" * 16, "a" * 16))

    assert graph.query("MATCH (n:Session|CognitionChunk) RETURN n.id") == []


def test_every_field_of_a_record_survives_storage():
    (span,) = parse_records(make_request(ROOT_SPAN, resource={"service.name": "shop"}))
    event = Log(**{name: name for name in Log.__dataclass_fields__} | {"attributes": {"a": 1}})
    empty_fields = [name for name in Span.__dataclass_fields__ if not getattr(span, name)]
    vars(span).update({name: name for name in empty_fields}, events=[event], logged_by="GenAI")

    ((chunk,),) = ChunkPacker().iter_batches([span])

    assert list(unpack_chunk(chunk.data)[1]) == [span]
