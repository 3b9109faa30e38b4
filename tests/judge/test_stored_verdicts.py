"""The built-in questions, with verdicts kept in the real graph."""

import json
from pathlib import Path

from cognition_protocols.analysis.core import AnalysisOptions
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.judge import JudgeService
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.sandbox.judge import Response
from cognition_protocols.storage.neo4j.store import GraphStore

EXAMPLE = Path(__file__).parents[2] / "examples/sessions/both-protocols.json"


async def test_verdicts_are_requested_once_and_survive_an_outage(graph, server, service):
    graph.load(json.loads(EXAMPLE.read_bytes()) | {"session_id": "judged"})

    async def run_pipeline(judge, policy="IfNeeded"):
        async with GraphStore(graph.settings) as store:
            return await Pipeline(Catalog.load(), judge).run(
                store, "judged", AnalysisOptions(None, policy)
            )

    first = await run_pipeline(service())
    values, calls = graph.read_metrics("judged"), len(server.requests)
    assert (len(values), first.judge.calls) == (46, calls)
    assert graph.query(
        "MATCH (:Session {id: 'judged'})<-[:reportsOn]-()<-[:measures]-(result) "
        "RETURN sum(result.evaluationTotalTokenCount) AS tokens"
    ) == [{"tokens": 110 * calls}]

    server.respond = lambda _: Response(status=503)
    outage = await run_pipeline(service(), "Always")
    assert [problem.reason for problem in outage.problems] == ["JudgeUnavailable"] * 6
    assert graph.read_metrics("judged") == values

    server.requests.clear()
    for judge in (JudgeService(None), service()):
        rerun = await run_pipeline(judge)
        assert (rerun.problems, rerun.judge.reused, server.requests) == ([], calls, [])
        assert graph.read_metrics("judged") == values
