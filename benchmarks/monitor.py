"""A monitor over a large graph, against a raw read of the values that it needs."""

import os
import tempfile
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import neo4j

from benchmarks.compare import populate_graph
from benchmarks.measurements import Measurement, time_awaitable, time_call
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.cli.console import print_message
from cognition_protocols.queries import Graph
from cognition_protocols.results.monitors.spec import MonitorSpec
from cognition_protocols.runtime.child_process import tune_gc
from cognition_protocols.sandbox.neo4j import Neo4j
from cognition_protocols.storage.neo4j.settings import GraphSettings

_METRIC = "ConcordWorstOffAboveTau"
_OBJECTIVES = [{"measure": _METRIC, "min": 1}, {"measure": "dollars", "max": 0.25}]
#: By name: the spec's other fields, and the condition on the metrics that the bare read returns.
_CASES = {
    "2 objectives": ({}, f"result.name = '{_METRIC}'"),
    "2 objectives and a comparison of all measures": ({"compare": {"by": "variant"}}, "true"),
}
# Costs, scores and labels are stored in `own.result`.
_BASELINE_QUERY = """
MATCH (session:Session)<-[:detectionOf]-(own) WHERE session.startTime > 0
RETURN session.id, session.startTime, own.result,
  [(session)<-[:reportsOn]-()<-[:measures]-(result) WHERE {} | [result.name, result.result]]
"""


async def measure_monitor(
    pipeline: Pipeline, sessions: int, round_count: int
) -> AsyncIterator[Measurement]:
    with tempfile.TemporaryDirectory() as directory, Neo4j(Path(directory)) as server:
        os.environ.update(server.env)
        settings = GraphSettings.load()
        print_message(f"Storing {sessions:,} sessions")
        session_count = await populate_graph(settings, pipeline, sessions)
        tune_gc()

        def run_baseline(condition: str) -> None:
            with driver.session(database=settings.database) as session:
                rows = session.run(_BASELINE_QUERY.format(condition))
                assert sum(1 for _ in rows) == session_count

        async def run_monitor(spec: MonitorSpec) -> None:
            report = await graph.evaluate_monitor("benchmark", spec)
            assert (report.session_count, report.spec_error) == (session_count, None)

        with neo4j.GraphDatabase.driver(settings.address, auth=settings.credentials) as driver:
            async with Graph(settings) as graph:
                for name, (fields, condition) in _CASES.items():
                    spec = MonitorSpec.model_validate(
                        {"window": "9999d", "objectives": _OBJECTIVES, **fields}
                    )
                    rounds = [
                        (
                            await time_awaitable(run_monitor(spec)),
                            time_call(partial(run_baseline, condition)),
                        )
                        for _ in range(round_count + 1)
                    ]
                    # The first round warms the server, and imports scipy.
                    yield Measurement(
                        name=f"Time, a monitor of {session_count:,} stored sessions, {name}",
                        against="A bare read",
                        unit="s",
                        rounds=rounds[1:],
                        at_most=2,
                    )
