"""No secret reaches a stored chunk, a session that is read, or a stored result that is read."""

import asyncio
import json
from compression import zstd

import pytest

from cognition_protocols.base.settings import Limits
from cognition_protocols.intake.chunks import ChunkPacker
from cognition_protocols.intake.sessions import build_session
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.filters import FilterDiagnostics, Selection
from cognition_protocols.storage.model import SplitState
from cognition_protocols.storage.neo4j import result_queries
from cognition_protocols.storage.neo4j.connection import Connection
from cognition_protocols.storage.neo4j.filters import diagnose_filter
from cognition_protocols.storage.neo4j.session_reader import read_session
from cognition_protocols.traces.spans.model import Span
from tests.session.test_masking import API_KEY, RANDOM
from tests.support.command import run_cli
from tests.support.http_server import load_and_analyze
from tests.support.otlp import read_stored_reports

PAYLOAD = json.dumps({"command": f"cd app\n{API_KEY} psql postgres://app:hunter2@db"})
CONTEXT = {"session_id": "leaky", "tool_spans": [{"toolName": "bash", "toolArguments": PAYLOAD}]}


def has_secret(text):
    return "hunter2" in text or RANDOM[:20] in text


def pack_span(session_id):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "bash"}
    attributes |= {"gen_ai.tool.call.arguments": PAYLOAD, "session.id": session_id}
    ids = {"trace": "ab" * 16, "id": "cd" * 8, "parent": ""}
    span = Span(**ids, name="bash", start=1.79e9, end=1.79e9, attributes=attributes)
    ((chunk,),) = ChunkPacker().iter_batches([span])
    return chunk.data


@pytest.mark.parametrize("is_stored_masked", [True, False])
@pytest.mark.parametrize("session_id", ["plain", "sk-" + RANDOM[100:140]], ids=["plain", "key"])
def test_received_spans_are_masked(session_id, is_stored_masked, monkeypatch):
    with monkeypatch.context() as patch:
        if not is_stored_masked:
            patch.setenv("COGNITION_PROTOCOLS_MASK_SECRETS", "false")
        data = pack_span(session_id)
    assert has_secret(zstd.decompress(data).decode()) != is_stored_masked
    session = build_session(session_id, [data], Limits(), SplitState()).built.session
    assert not has_secret(session.tool_calls[0].arguments["command"])
    assert "2 secrets were masked" in session.warnings


def test_the_result_of_a_file_is_masked(tmp_path):
    file = tmp_path / "session.json"
    file.write_text(json.dumps(CONTEXT | {"labels": {"note": "pg://app:hunter2@db"}}))
    process = run_cli("analyze", "--format=json", file)
    assert not has_secret(process.stdout)
    assert "2 secrets were masked" in json.loads(process.stdout)["sessions"][0]["warnings"]


def test_the_summary_of_a_result_that_0_2_0_stored_is_masked():
    caveat = "the label 'postgres://app:hunter2@db' cannot be kept"
    labels = {"database": "postgres://app:hunter2@db"}
    text = json.dumps(
        {"sessionId": "s", "labels": labels, "warnings": [caveat], "caveats": [caveat]}
    )
    row = {"id": "s", "start": 1, "nodes": [["report", 1, [], []], ["detection", 1, 1, text]]}

    summary = result_queries._to_summary(row, Catalog(), unbuilt_ids=())

    assert summary.labels == {"database": "postgres://app:[MASKED_SECRET]@db"}
    assert summary.caveats == ["the label 'postgres://app:[MASKED_SECRET]@db' cannot be kept"]


def test_content_stored_unmasked_is_masked_when_read(graph, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("COGNITION_PROTOCOLS_MASK_SECRETS", "false")
        load_and_analyze(graph, [CONTEXT | {"labels": {"note": "pg://app:hunter2@db"}}])
        assert has_secret(json.dumps(read_stored_reports(graph, "leaky")))
    assert graph.query("MATCH (state:State) WHERE state.content CONTAINS 'hunter2' RETURN 1")

    async def read():
        async with Connection(graph.settings) as connection:
            return await connection.transact(lambda tx: read_session(tx, "leaky", Limits()))

    session = asyncio.run(read()).session
    assert not has_secret(session.tool_calls[0].input)
    assert "2 secrets were masked" in session.warnings
    assert not has_secret(json.dumps(read_stored_reports(graph, "leaky")))

    async def suggest_labels():
        diagnostics = FilterDiagnostics(Selection(where={"note": "absent"}))
        async with Connection(graph.settings) as connection:
            await diagnose_filter(connection, diagnostics)
        return diagnostics.labels

    assert asyncio.run(suggest_labels()) == {"note": {"pg://app:[MASKED_SECRET]@db"}}
    # Another worker replaces the report, so the labels are read from their edges.
    graph.query("MATCH (report:CognitionProtocolReport) SET report.reportedAt = datetime()")
    report = read_stored_reports(graph, "leaky")["leaky"]
    assert report["labels"] == {"note": "pg://app:[MASKED_SECRET]@db"}
