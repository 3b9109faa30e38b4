"""Effects of `forget` and expiry on the graph. The tests call the build steps directly."""

import json

import pytest

from cognition_protocols.base.errors import AttemptError
from cognition_protocols.base.settings import Limits
from cognition_protocols.intake.chunks import ChunkPacker
from cognition_protocols.intake.sessions import build_session
from cognition_protocols.storage.model import Schedule, SplitState
from cognition_protocols.storage.neo4j import build_queue
from cognition_protocols.storage.neo4j.retention import expire_calls, expire_chunks
from cognition_protocols.storage.neo4j.session_reader import read_session
from cognition_protocols.storage.neo4j.span_store import join_traces, read_chunks, store_chunks
from cognition_protocols.traces.spans.containers.otlp import parse_records
from tests.support.command import run_cli
from tests.support.in_process_intake import get_contents_without_tombstones
from tests.traces.builders import (
    build_agent_span,
    build_chat_span,
    build_client_span,
    build_framework_span,
    build_otlp_request,
)

IMMEDIATELY = Schedule(0, 0)
LEAD = build_agent_span("a" * 16, "", "lead", {"session.id": "caller"})


async def store_spans(connection, *spans):
    for batch in ChunkPacker().iter_batches(parse_records(build_otlp_request(*spans))):
        await store_chunks(connection, batch, IMMEDIATELY)


async def store_and_build(connection, *spans):
    """Store `spans` and build each due session once, without withdrawing any."""
    await store_spans(connection, *spans)
    for lease in await build_queue.lease_due_sessions(connection, 10):
        chunks, received_at = await read_chunks(connection, lease.session_id)
        built, answers, _ = build_session(lease.session_id, chunks, Limits.load(), SplitState())
        await join_traces(connection, lease.session_id, answers, IMMEDIATELY)
        if built:
            await build_queue.write_received_session(
                connection, lease, built.session, built.fingerprint, received_at
            )
        await build_queue.finish_build(connection, lease, built and built.fingerprint, IMMEDIATELY)


async def test_a_subagent_is_forgotten_with_its_caller_and_not_by_itself(connection, graph):
    helper = build_agent_span("b" * 16, "a" * 16, "helper", {"session.id": "subagent"})
    await store_and_build(connection, LEAD, helper, build_chat_span("c" * 16, "b" * 16, {}))
    before = graph.dump_contents()
    assert "subagent" in json.dumps(before, default=str)

    process = run_cli("forget", "subagent", env=graph.env)

    assert (process.returncode, process.stdout, graph.dump_contents()) == (0, "", before)
    assert "are a part of session 'caller'" in process.stderr

    assert run_cli("forget", "caller", env=graph.env).returncode == 0
    assert get_contents_without_tombstones(graph) == ([], [])


@pytest.mark.parametrize("ingest", [store_spans, store_and_build])
async def test_a_client_s_traces_are_forgotten_before_they_are_joined(ingest, connection, graph):
    middle, last = "b" * 32, "c" * 32
    await ingest(connection, build_client_span("of-another-session", trace="d" * 32))
    before = graph.dump_contents()
    await ingest(connection, build_client_span(2, trace=last))
    await ingest(
        connection, build_client_span(1, trace=middle), build_framework_span(2, trace=middle)
    )
    await store_spans(connection, LEAD, build_framework_span(1, "a" * 16))
    full_contents = graph.dump_contents()

    dry_run_output = run_cli("forget", "--dry-run", "caller", env=graph.env).stdout
    assert graph.dump_contents() == full_contents
    output = run_cli("forget", "caller", env=graph.env).stdout

    assert get_contents_without_tombstones(graph) == before
    assert "3 CognitionTrace nodes" in output
    assert output == dry_run_output.replace("would erase", "erased")


async def test_a_session_stored_under_its_trace_id_is_also_forgotten(connection, graph):
    await store_and_build(connection, build_chat_span("c" * 16, "a" * 16))
    await store_spans(connection, LEAD)

    assert f"session {LEAD['trace_id']!r}" in run_cli("forget", "caller", env=graph.env).stdout

    assert get_contents_without_tombstones(graph) == ([], [])


async def test_expiry_leaves_only_what_a_report_needs(connection, graph):
    await store_and_build(connection, LEAD, build_chat_span("c" * 16, "a" * 16))

    await expire_chunks(connection, -1)
    await expire_calls(connection, -1)

    remaining_nodes = {
        row["l"]: row["n"] for row in graph.query("MATCH (n) RETURN labels(n)[0] AS l, n")
    }
    assert set(remaining_nodes) == {"Session", "CognitionLoad", "MAS"}
    assert set(remaining_nodes["CognitionLoad"]) == {
        "id",
        "agents",
        "changedAt",
        "expired",
        "expiredSource",
        "refusal",
        "traces",
    }


async def test_a_withdrawal_persists_until_the_analyses_are_notified(connection):
    await store_and_build(connection, build_chat_span("c" * 16, "a" * 16))
    await store_spans(connection, LEAD)

    for _ in range(2):
        leases = {
            lease.session_id: lease
            for lease in await build_queue.lease_due_sessions(connection, 10)
        }
        assert await build_queue.withdraw_session(connection, leases[LEAD["trace_id"]])
        await build_queue.release_lease(connection, leases[LEAD["trace_id"]])


async def test_nodes_used_only_by_an_earlier_version_are_also_forgotten(connection, graph):
    graph.load({"session_id": "caller", "llm_spans": [{"modelName": "ours"}]})
    graph.load({"session_id": "caller"})
    graph.query("CREATE (:Agent {id: 'the-platforms'})")

    assert "erased 1 LLM node" in run_cli("forget", "caller", env=graph.env).stdout

    assert graph.query("MATCH (n:!CognitionTrace) RETURN n.id AS id") == [{"id": "the-platforms"}]


async def test_expiry_does_not_refuse_a_session_that_the_platform_has_written_since(
    connection, graph
):
    async def read():
        return await connection.transact(lambda tx: read_session(tx, "caller", Limits.load()))

    def run_backfill():
        return run_cli("backfill", "--all", "--dry-run", env=graph.env).stdout

    await store_and_build(connection, LEAD)
    await expire_calls(connection, -1)
    with pytest.raises(AttemptError, match="keep-days"):
        await read()
    assert run_backfill() == ""

    graph.query(
        "MATCH (s:Session {id: 'caller'}) "
        "CREATE (s)-[:hasMASCall]->(:MASCall {id: 'run'})-[:hasAgentCall]->(:AgentCall {id: 'a'})"
    )

    assert len((await read()).session.calls) == 1
    assert run_backfill() == "caller\n"
