"""Runs the commands of docs/guides/operate.md: dumps one Neo4j and restores it into another."""

import os
import re
import subprocess
from contextlib import closing

import pytest

from cognition_protocols.intake.chunks import ChunkPacker
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, generate_session
from cognition_protocols.sandbox.neo4j import Neo4j, find_java_home
from cognition_protocols.storage.neo4j.build_queue import lease_due_sessions
from cognition_protocols.storage.neo4j.span_store import store_chunks
from cognition_protocols.storage.neo4j.store import GraphStore
from cognition_protocols.traces.spans.containers.otlp import parse_records
from tests.support.command import ROOT, run_cli
from tests.support.graph import Graph
from tests.support.in_process_intake import IMMEDIATELY, analyze_stored, make_request, read_report
from tests.traces.builders import build_chat_span

pytestmark = [pytest.mark.extended, pytest.mark.server, pytest.mark.slow]

FORGOTTEN_SPAN = build_chat_span("a" * 16, "", {"session.id": "forgotten"}, trace="a" * 32)
PENDING_SPAN = build_chat_span("b" * 16, "", {"session.id": "pending"}, trace="b" * 32)


async def store_span(connection, span):
    """Return the chunks that a tombstone rejected."""
    (chunks,) = ChunkPacker().iter_batches(parse_records(make_request(span)))
    return await store_chunks(connection, chunks, IMMEDIATELY)


def run_documented_command(subcommand, server, backup_directory):
    """Run `neo4j-admin` from the server's jars, which come without its launcher script."""
    pattern = rf"^neo4j-admin (database {subcommand} .*)$"
    (command,) = re.findall(pattern, (ROOT / "docs/guides/operate.md").read_text(), re.MULTILINE)
    java = find_java_home((17, 21) if server.version.startswith("5.") else range(21, 100))
    process = subprocess.run(
        [
            java / "bin" / "java",
            "-XX:TieredStopAtLevel=1",
            f"--class-path={server.download()}/*",
            "org.neo4j.cli.AdminTool",
            *(word.replace("/backups", str(backup_directory)) for word in command.split()),
        ],
        env=os.environ
        | {"NEO4J_HOME": str(server.directory), "NEO4J_CONF": str(server.directory / "conf")},
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 0, process.stdout + process.stderr


async def test_a_restored_graph_has_its_reports_pending_spans_and_tombstones(tmp_path):
    original, replacement = (Neo4j(tmp_path / name, light=True) for name in ("old", "new"))
    with original, closing(Graph(original.env)) as graph:
        graph.load(generate_session("loaded", BOTH_PROTOCOLS))
        async with GraphStore(graph.settings) as connection:
            expected_report = await analyze_stored(connection, "loaded")
            await store_span(connection, FORGOTTEN_SPAN)
            assert run_cli("forget", "forgotten", env=graph.env).returncode == 0
            await store_span(connection, PENDING_SPAN)
        expected_contents = graph.dump_contents()
        # `neo4j-admin` refuses to dump a database that was killed.
        original.stop(timeout=200)

    run_documented_command("dump", original, tmp_path)
    run_documented_command("load", replacement, tmp_path)

    with replacement, closing(Graph(replacement.env)) as graph:
        assert graph.dump_contents() == expected_contents
        async with GraphStore(graph.settings) as connection:
            assert await read_report(connection, "loaded") == expected_report
            assert len(await store_span(connection, FORGOTTEN_SPAN)) == 1
            assert [lease.session_id for lease in await lease_due_sessions(connection, 10)] == [
                "pending"
            ]
