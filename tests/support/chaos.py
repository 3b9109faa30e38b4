"""Invariants after a crash: no lost messages, no duplicate nodes, no incomplete reports."""

from collections import Counter, defaultdict

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.evaluation import Scored
from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from cognition_protocols.session import parse_context
from tests.support.waiting import wait_until

_IS_RESULT_NODE = (
    "n:CognitionProtocolReport OR n:CognitionProtocolExecutionReport OR n:MetricResult "
    "OR n:Metric OR n:CognitionDetection OR n:CognitionEvaluation"
)
_SESSIONS = "UNWIND $ids AS id MATCH (s:Session {id: id}) WITH s"


def load_example_sessions(graph, session_ids):
    """Load sessions, a tenth of them with both protocols.

    Return the metric values of a fault-free analysis, by session, protocol and metric.
    """
    pipeline, expected = Pipeline.from_environment(), {}
    for start in range(0, len(session_ids), 100):
        sessions = [
            parse_context(
                generate_session(name, EXAMPLES["never-used" if number % 10 else "both-protocols"])
            )
            for number, name in enumerate(session_ids[start : start + 100])
        ]
        graph.load(*sessions)
        for session in sessions:
            result = pipeline.analyze(session)
            expected[session.id] = {
                name: {m.name: m.value for m in result.metrics[name] if isinstance(m, Scored)}
                for name in result.protocols_activated
            }
    return expected


def delete_reports(graph):
    graph.query(f"MATCH (n) WHERE {_IS_RESULT_NODE} DETACH DELETE n")


def assert_outputs_published(queues, session_ids, seconds=480):
    """Wait for an output per session, with no dead letters. Return the duplicate output count."""
    outputs = Counter()

    def has_all_outputs():
        outputs.update(message["session_id"] for message in queues.take_json(queues.output))
        assert [dead.headers for dead in queues.take(queues.dead)] == []
        return not Counter(session_ids) - outputs

    wait_until(has_all_outputs, seconds)
    assert set(outputs) == set(session_ids)
    return outputs.total() - len(session_ids)


def assert_reports_complete(graph, expected):
    """Assert that each session has one report, with the runs and metrics in `expected`."""
    names = list(expected)
    for start in range(0, len(names), 1000):
        _assert_batch_complete(
            graph, {name: expected[name] for name in names[start : start + 1000]}
        )


def _assert_batch_complete(graph, expected):
    reports = graph.query(
        f"{_SESSIONS} MATCH (s)<-[:reportsOn]-(r:CognitionProtocolReport) "
        "RETURN s.id AS id, r.protocolsActivated AS activated",
        ids=list(expected),
    )
    assert sorted((row["id"], row["activated"]) for row in reports) == sorted(
        (name, sorted(protocols)) for name, protocols in expected.items()
    )
    runs = graph.query(
        f"{_SESSIONS} MATCH (s)<-[:reportsOn]-(r:CognitionProtocolExecutionReport) "
        "RETURN s.id AS id, r.protocol AS protocol, r.metricCount AS count, "
        "[(r)<-[:measures]-(v)-[:ofMetricType]->(m) | [m.name, v.result]] AS values",
        ids=list(expected),
    )
    stored = defaultdict(list)
    for run in runs:
        stored[run["id"]].append(run["protocol"])
        expected_values = expected[run["id"]][run["protocol"]]
        assert run["count"] == len(run["values"]) == len(expected_values), run
        assert dict(run["values"]) == pytest.approx(expected_values), run
    assert all(sorted(stored[name]) == sorted(expected[name]) for name in expected)


def assert_no_duplicates(graph):
    nodes = graph.query(
        f"MATCH (n) WHERE {_IS_RESULT_NODE} WITH n.id AS id, count(*) AS copies "
        "WHERE copies > 1 RETURN id"
    )
    edges = graph.query(
        # Node by node, since all the edges of a large graph do not fit in a transaction's memory.
        f"MATCH (n) WHERE {_IS_RESULT_NODE} CALL (n) {{ MATCH (n)-[e]->(to) "
        # A session has one edge for each of its labels.
        "WITH type(e) AS type, e.key AS key, to.id AS target, count(*) AS copies "
        "WHERE copies > 1 RETURN type, key, target } RETURN n.id AS id, type, key, target"
    )
    assert (nodes, edges) == ([], []), (nodes[:5], edges[:5])
