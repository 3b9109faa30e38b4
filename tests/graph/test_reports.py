from datetime import UTC, datetime

import pytest

from cognition_protocols.evaluation import Failed
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, generate_session
from cognition_protocols.storage.neo4j import result_queries, schema
from cognition_protocols.storage.neo4j.result_queries import Selection
from tests.support.protocols import StubProtocol, make_pipeline, make_scored

OLD_WORKER = """
MATCH (s:Session {id: 's1'})
MERGE (report:CognitionProtocolReport {id: $report})
SET report += {protocolsEnabled: ['accord', 'concord'], protocolsActivated: ['accord'],
  sessionId: 's1', reportedAt: datetime()}
MERGE (report)-[:reportsOn]->(s)
MERGE (run:CognitionProtocolExecutionReport {id: $run})
SET run += {protocol: 'accord', agentsActivated: ['unknown'], metricCount: 2,
  enabledEvidence: 'activation', reportedAt: datetime()}
MERGE (run)-[:reportsOn]->(s)
WITH run
UNWIND [['AccordLockRecall', 0.0 / 0.0], ['AccordConverged', 1.0]] AS pair
CREATE (run)<-[:measures]-(:MetricResult {id: pair[0], name: pair[0], result: pair[1],
  reasoning: 'old'})-[:ofMetricType]->(:Metric {id: pair[0], metricProvider: 'Accord'})
"""


async def read_results(store, **selection):
    results = [
        result async for result in result_queries.iter_results(store, Selection(**selection))
    ]
    assert await result_queries.count_results(store, Selection(**selection)) == len(results)
    return results


async def test_an_analysis_result_round_trips(graph, store):
    graph.load(generate_session("s1", BOTH_PROTOCOLS), {"session_id": "not analysed"})
    result = await make_pipeline().run(store, "s1")
    assert await read_results(store) == [result]


@pytest.mark.parametrize("after_ours", [False, True])
async def test_the_old_workers_reports_are_shown(graph, store, platform_session, after_ours):
    if after_ours:
        await make_pipeline().run(store, "s1")
        graph.query("MATCH (result:MetricResult) DETACH DELETE result")
    graph.query(
        OLD_WORKER,
        report=schema.make_report_id("s1"),
        run=schema.make_execution_report_id("accord", "s1"),
    )

    (result,) = await read_results(store)

    assert (result.agents, result.counts.llm_calls, result.counts.input_tokens) == (
        ["db", "lead"],
        2,
        700,
    )
    assert result.protocols_enabled == ["accord", "concord"]
    accord = result.protocols[0]
    assert (accord.agents_activated, accord.finished) == (["unknown"], True)
    assert [(metric.name, metric.status, metric.unit) for metric in accord.metrics] == [
        ("AccordConverged", "scored", "boolean"),
        ("AccordLockRecall", "failed", "share"),
    ]


async def test_our_run_replaces_the_old_workers_results(graph, store, platform_session):
    graph.query(
        OLD_WORKER,
        report=schema.make_report_id("s1"),
        run=schema.make_execution_report_id("accord", "s1"),
    )
    await make_pipeline().run(store, "s1")

    assert graph.query("MATCH (r:MetricResult {reasoning: 'old'}) RETURN r") == []
    assert graph.query("MATCH ()-[e:reportsOn]->() RETURN count(e) AS n") == [{"n": 2}]


async def test_a_result_kept_through_a_failure_is_shown_as_earlier(graph, store):
    graph.load({"session_id": "s1"})
    for outcome in (make_scored("m", 3), Failed(name="m", reason="the judge is down")):
        await make_pipeline(StubProtocol("p", outcomes=[outcome])).run(store, "s1")

    (result,) = await read_results(store)

    assert result.protocols[0].metrics[0].value == 3
    assert "m is from an earlier run; the last: the judge is down" in result.warnings


async def test_a_missing_evaluation_gives_a_warning(graph, store):
    graph.load({"session_id": "s1"})
    pipeline = make_pipeline(StubProtocol("broken", outcomes=RuntimeError()), StubProtocol("whole"))
    pipeline.catalog.detectors.register(StubProtocol("only-detected"))
    await pipeline.run(store, "s1")

    (result,) = await read_results(store)

    assert [warning for warning in result.warnings if "evaluated" in warning] == [
        "broken is not evaluated yet, or its evaluator failed; `backfill` or a restart of "
        "`serve --data` runs it"
    ]


async def test_filters_narrow_the_sessions(graph, store, monkeypatch):
    monkeypatch.setattr("cognition_protocols.storage.neo4j.result_queries._RESULT_BATCH_SIZE", 2)
    monkeypatch.setattr("cognition_protocols.storage.neo4j.result_queries._ID_PAGE_SIZE", 3)
    for name, start, agent, matches in [
        ("a", 10, "ann", "activated"),
        ("b", 20, "bob", "enabled"),
        ("c", 30, "ann", None),
    ]:
        graph.load({"session_id": name, "agent_spans": [{"agentName": agent, "startTime": start}]})
        await make_pipeline(StubProtocol("p", matches)).run(store, name)

    for selection, expected in [
        ({}, "abc"),
        ({"sessions": ["c", "a", "absent"]}, "ac"),
        ({"protocols": ["p"]}, "ab"),
        ({"protocols": ["P"]}, "ab"),
        ({"agents": ["ann"]}, "ac"),
        ({"agents": ["ann"], "protocols": ["p"]}, "a"),
        ({"since": datetime.fromtimestamp(20, UTC)}, "bc"),
        ({"until": datetime.fromtimestamp(20, UTC)}, "a"),
    ]:
        matches = await read_results(store, **selection)
        assert "".join(result.session_id for result in matches) == expected, selection
