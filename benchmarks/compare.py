"""`compare` over a large graph, against a raw read of the values that it needs."""

import asyncio
import json
import os
import subprocess
import tempfile
from collections.abc import AsyncIterator
from itertools import batched
from pathlib import Path

import neo4j

from benchmarks.measurements import ROUNDS, Measurement, time_call
from benchmarks.offline import measure_command_peak
from benchmarks.population import run_concurrently
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.cli.console import print_message
from cognition_protocols.sandbox.examples import generate_session, pick_scenario
from cognition_protocols.sandbox.neo4j import Neo4j
from cognition_protocols.sandbox.stack import COMMAND
from cognition_protocols.session import parse_context
from cognition_protocols.storage.neo4j.session_writer import load_session
from cognition_protocols.storage.neo4j.settings import GraphSettings
from cognition_protocols.storage.neo4j.store import GraphStore

DEFAULT_SESSION_COUNT = 100_000
ORIGINAL_IDS = [f"compared-{number:02}" for number in range(50)]
_COPY_BATCH_SIZE, _COPY_CONCURRENCY, _MAX_MEMORY_MIB = 10, 3, 500

# Copies omit calls. Of metrics, evaluations and load markers, they keep what a scan reads.
_COPY_QUERY = """
MATCH (original:Session) WHERE original.id IN $originals
MATCH (original)<-[:reportsOn]-(report:CognitionProtocolReport)
MATCH (original)<-[:detectionOf]-(own)
WITH original, report, own, [(original)<-[:loadOf]-(n) | n {.changedAt}] AS markers,
  [(original)<-[:evaluationOf]-(n)
    | n {.protocol, .reportedAt, .readAt, .finished, .notApplicable, .revision}] AS evaluations
UNWIND $suffixes AS suffix
CREATE (session:Session {id: original.id + suffix, startTime: original.startTime})
CREATE (newReport:CognitionProtocolReport)-[:reportsOn]->(session)
CREATE (newOwn:CognitionDetection)-[:detectionOf]->(session)
SET newReport = report {.*, id: report.id + suffix}, newOwn = own {.*, id: own.id + suffix}
FOREACH (marker IN markers | CREATE (new:CognitionLoad)-[:loadOf]->(session) SET new = marker)
FOREACH (evaluation IN evaluations |
  CREATE (new:CognitionEvaluation)-[:evaluationOf]->(session) SET new = evaluation)
WITH original, session, suffix
MATCH (original)<-[:reportsOn]-(run:CognitionProtocolExecutionReport)
CREATE (newRun:CognitionProtocolExecutionReport)-[:reportsOn]->(session)
SET newRun = run {.*, id: run.id + suffix}
WITH run, newRun
MATCH (run)<-[:measures]-(result)
CREATE (:MetricResult {name: result.name, result: result.result})-[:measures]->(newRun)
"""
_BASELINE_QUERY = """
MATCH (session:Session)<-[:detectionOf]-(own)
RETURN own.result, [(session)<-[:reportsOn]-(run) | [run.protocol,
  [(run)<-[:measures]-(result) | [result.name, result.result]]]]
"""


async def measure_compare(pipeline: Pipeline, sessions: int) -> AsyncIterator[Measurement]:
    with tempfile.TemporaryDirectory() as directory, Neo4j(Path(directory)) as server:
        os.environ.update(server.env)
        settings, output = GraphSettings.load(), Path(directory, "comparison.json")
        print_message(f"Storing {sessions:,} sessions")
        session_count = await populate_graph(settings, pipeline, sessions)
        arguments = "compare", "--by=variant", f"--output={output}"

        def run_compare() -> None:
            subprocess.run([*COMMAND, *arguments], check=True)

        def run_baseline() -> None:
            with (
                neo4j.GraphDatabase.driver(settings.address, auth=settings.credentials) as driver,
                driver.session(database=settings.database) as session,
            ):
                assert sum(1 for _ in session.run(_BASELINE_QUERY)) == session_count

        # Sampling memory would distort the timing, so it has its own run. Both warm the server.
        peak = measure_command_peak(*arguments)
        run_baseline()
        rounds = [(time_call(run_compare), time_call(run_baseline)) for _ in range(ROUNDS)]
        report = json.loads(await asyncio.to_thread(output.read_text))
        assert sum(group["sessions"] for group in report["groups"]) == session_count
    name = f"`compare` of {session_count:,} stored sessions, {len(report['comparisons'])} measures"
    yield Measurement(
        name=f"Time, {name}", against="A bare read", unit="s", rounds=rounds, at_most=3
    )
    yield Measurement(
        name=f"Peak memory, {name}",
        against=f"{_MAX_MEMORY_MIB} MiB",
        unit="MiB",
        rounds=[(peak, _MAX_MEMORY_MIB)],
        at_most=1,
    )


async def populate_graph(settings: GraphSettings, pipeline: Pipeline, sessions: int) -> int:
    """Analyse a few sessions and copy their reports. Return the number of stored sessions."""
    suffixes = [f"-{copy}" for copy in range(1, sessions // len(ORIGINAL_IDS))]
    async with GraphStore(settings) as store:
        for number, name in enumerate(ORIGINAL_IDS):
            labels = {"labels": {"variant": "ab"[number % 2]}}
            await load_session(
                store, parse_context(generate_session(name, pick_scenario(name)) | labels)
            )
            await pipeline.run(store, name)
        await run_concurrently(
            batched(suffixes, _COPY_BATCH_SIZE, strict=False),
            lambda batch: store.query(_COPY_QUERY, originals=ORIGINAL_IDS, suffixes=batch),
            _COPY_CONCURRENCY,
        )
    return len(ORIGINAL_IDS) * (1 + len(suffixes))
