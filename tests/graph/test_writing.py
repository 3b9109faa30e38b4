import asyncio
import json
import time
from datetime import timedelta

import pytest
from oxp_ontology.models import nodes

from cognition_protocols.analysis.core import AnalysisOptions
from cognition_protocols.evaluation import Failed, Skipped
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, generate_session
from cognition_protocols.storage.neo4j import schema
from cognition_protocols.storage.neo4j.result_queries import read_results
from tests.support.protocols import StubProtocol, make_pipeline, make_scored

PLATFORM_LABELS = [
    "CognitionProtocolReport",
    "CognitionProtocolExecutionReport",
    "Metric",
    "MetricResult",
]


@pytest.fixture
def analyze(graph, store):
    graph.load({"session_id": "s1"})

    async def analyze(*protocols, target_store=store, **options):
        return await make_pipeline(*protocols).run(target_store, "s1", AnalysisOptions(**options))

    return analyze


@pytest.fixture
def read_runs(graph):
    def read_runs():
        rows = graph.query("MATCH (run:CognitionProtocolExecutionReport) RETURN run")
        return {row["run"]["protocol"]: row["run"] for row in rows}

    return read_runs


class RacingStore:
    """A store proxy that awaits the run `other` just before the first call of method `before`."""

    def __init__(self, store, before, other):
        self._store, self._before, self._other = store, before, [other]

    def __getattr__(self, name):
        async def call(*arguments):
            if name == self._before and self._other:
                await self._other.pop()
            return await getattr(self._store, name)(*arguments)

        return call


def test_ids_are_the_platforms():
    run, metric = (
        schema.make_execution_report_id("accord", "s1"),
        schema.make_metric_id("Accord", "AccordConverged"),
    )
    assert schema.make_report_id("s1") == "cognitionprotocolreport:640d87e741e6"
    assert run == "cognitionprotocolexecutionreport:aafe90b69c70"
    assert metric == "metric:1559ec584c52"
    assert schema.make_metric_result_id(metric, run) == "metricresult:a75f8a9ea4ed"


async def test_nodes_have_exactly_the_ontologys_properties(graph, store):
    graph.load(generate_session("s1", BOTH_PROTOCOLS))
    session_before = graph.query("MATCH (s:Session) RETURN s")
    await make_pipeline().run(store, "s1")

    for label in PLATFORM_LABELS:
        model, rows = getattr(nodes, label), graph.query(f"MATCH (n:{label}) RETURN n")
        assert rows
        for node in (row["n"] for row in rows):
            for name in {"reportedAt", "timestamp"} & set(node):
                node[name] = node[name].to_native()
                assert node[name].utcoffset() == timedelta(0)
            assert set(node) == set(model.model_fields)
            model.model_validate(node, strict=True)
    assert graph.query(
        "MATCH (:Session {id: 's1'})<-[:reportsOn]-(run)<-[:measures]-(result)-[:ofMetricType]->"
        "(metric {name: 'AccordConverged'}) RETURN run.id, metric.id, result.id, result.result"
    ) == [
        {
            "run.id": "cognitionprotocolexecutionreport:aafe90b69c70",
            "metric.id": "metric:1559ec584c52",
            "result.id": "metricresult:a75f8a9ea4ed",
            "result.result": 1.0,
        }
    ]
    assert graph.query("MATCH (s:Session) RETURN s") == session_before
    private_nodes = graph.query(
        "MATCH (n:CognitionDetection|CognitionEvaluation|CognitionLoad) RETURN n"
    )
    assert [("id" in row["n"], "sessionId" in row["n"]) for row in private_nodes] == [
        (True, False)
    ] * 4


async def test_a_session_with_no_protocol_is_recorded_as_checked(graph, analyze, read_runs):
    await analyze()
    report = graph.read_report("s1")
    assert (report["protocolsEnabled"], report["protocolsActivated"]) == ([], [])
    assert read_runs() == {}


async def test_only_an_activated_protocol_has_an_execution_report(graph, analyze, read_runs):
    await analyze(StubProtocol("z"), StubProtocol("a", "enabled"))
    assert graph.read_report("s1")["protocolsEnabled"] == ["a", "z"]
    assert list(read_runs()) == ["z"]
    assert graph.read_metrics("s1") == {"z-value": 1}


async def test_a_rerun_replaces_results_and_keeps_those_of_failed_metrics(
    graph, analyze, read_runs
):
    await analyze(StubProtocol("p", outcomes=[make_scored(name, 1) for name in "abcd"]))
    later = [
        make_scored("a", 2),
        Skipped(name="b", reason="n/a"),
        Failed(name="c", reason="outage"),
    ]
    result = await analyze(StubProtocol("p", outcomes=later))

    assert graph.read_metrics("s1") == {"a": 2, "c": 1}
    assert read_runs()["p"]["metricCount"] == 2
    assert [problem.message for problem in result.problems] == ["c: outage"]
    assert graph.query("MATCH (r:MetricResult) RETURN count(r) AS n") == [{"n": 2}]


async def test_the_count_is_absent_before_an_evaluation_and_0_if_all_is_skipped(analyze, read_runs):
    await analyze(StubProtocol("p"), evaluate=[])
    assert "metricCount" not in read_runs()["p"]
    await analyze(StubProtocol("p", outcomes=[Skipped(name="a", reason="n/a")]))
    assert read_runs()["p"]["metricCount"] == 0


async def test_a_stale_execution_report_is_deleted_with_its_results(graph, analyze, read_runs):
    await analyze(StubProtocol("p"), StubProtocol("q"))
    await analyze(StubProtocol("p", "enabled"), StubProtocol("q"))

    assert graph.read_report("s1")["protocolsActivated"] == list(read_runs()) == ["q"]
    remaining = graph.query("MATCH (n:MetricResult|CognitionEvaluation) RETURN count(n) AS n")
    assert remaining == [{"n": 2}]


@pytest.mark.parametrize(
    ("protocols", "options", "reasons"),
    [
        ([StubProtocol("p", RuntimeError("broken"))], {}, ["DetectorFailed"]),
        ([StubProtocol("p", outcomes=SystemExit(1))], {}, ["EvaluatorFailed"]),
        ([StubProtocol("p", outcomes=[make_scored("p-value", 2)])], {"evaluate": ["q"]}, []),
        ([], {}, []),
    ],
    ids=["detector fails", "evaluator fails", "not asked", "not installed"],
)
async def test_earlier_results_stay_as_they_were(
    graph, analyze, read_runs, protocols, options, reasons
):
    await analyze(StubProtocol("p"))
    before = read_runs()["p"]
    result = await analyze(*protocols, StubProtocol("q"), **options)

    assert [problem.reason for problem in result.problems] == reasons
    assert read_runs()["p"] == before
    assert graph.read_report("s1")["protocolsActivated"] == ["p", "q"]
    assert graph.read_metrics("s1") == {"p-value": 1, "q-value": 1}


@pytest.mark.parametrize("before", ["record_detection", "record_evaluation"])
@pytest.mark.parametrize(
    ("newer", "options", "activated", "metrics"),
    [
        (StubProtocol("p", outcomes=[make_scored("new", 2)]), {}, ["p"], {"new": 2}),
        (StubProtocol("p", None), {}, [], {}),
        (StubProtocol("p"), {"evaluate": []}, ["p"], {"old": 1}),
        (StubProtocol("p", RuntimeError()), {}, ["p"], {"old": 1}),
        (StubProtocol("q"), {}, ["p", "q"], {"old": 1, "q-value": 1}),
    ],
    ids=["newer results", "no longer used", "not evaluated", "detector fails", "other detectors"],
)
async def test_the_later_read_wins_and_nothing_else_is_dropped(
    graph, store, analyze, read_runs, before, newer, options, activated, metrics
):
    racing_store = RacingStore(store, before, analyze(newer, **options))
    await analyze(StubProtocol("p", outcomes=[make_scored("old", 1)]), target_store=racing_store)

    assert graph.read_report("s1")["protocolsActivated"] == sorted(read_runs()) == activated
    assert graph.read_metrics("s1") == metrics


async def test_concurrent_runs_create_no_duplicates_and_keep_one_run_s_results(graph, store):
    sessions = ["a", "b", "c"]
    graph.load(*({"session_id": name} for name in sessions))
    names = [f"m{number}" for number in range(20)]

    def run(session, value):
        protocol = StubProtocol("p", outcomes=[make_scored(name, value) for name in names])
        return make_pipeline(protocol).run(store, session)

    await asyncio.gather(*(run(session, value) for value in range(6) for session in sessions))

    for session in sessions:
        stored = graph.read_metrics(session)
        assert sorted(stored) == sorted(names)
        assert len(set(stored.values())) == 1
    count_edges = "MATCH (a)-[e]->(b) WITH a.id AS a, type(e) AS e, b.id AS b, count(*) AS n"
    assert graph.query(f"{count_edges} WHERE n > 1 RETURN a, e, b") == []
    assert graph.query("MATCH (m:Metric) RETURN count(m) AS n") == [{"n": 20}]


async def test_reruns_do_not_grow_the_graph(graph, analyze):
    await analyze(StubProtocol("p"))
    sizes = [len(part) for part in graph.dump_contents()]
    await analyze(StubProtocol("p"))
    assert [len(part) for part in graph.dump_contents()] == sizes


@pytest.mark.parametrize("name", ["a/b c", 'it\'s "x" `y` $id \\', "会话-ü-🙂", "x" * 512, "a\0b"])
async def test_any_session_id_works(graph, store, name):
    graph.load({"session_id": name})
    await make_pipeline(StubProtocol("p")).run(store, name)
    assert graph.read_report(name)["sessionId"] == name
    assert graph.read_metrics(name) == {"p-value": 1}


async def test_tables_are_on_the_platforms_nodes_and_not_in_our_reports(graph, store):
    graph.load(generate_session("s1", BOTH_PROTOCOLS))
    result = await make_pipeline().run(store, "s1")
    await store.record_evaluation("s1", result.protocols[1], [], time.time_ns(), None)

    (row,) = graph.query(
        "MATCH (r:MetricResult {name: 'ConcordRounds'}) RETURN r.reasoning AS text"
    )
    sentence, _, table = row["text"].partition("; ")
    assert json.loads(table)["repair_rounds"] == 1
    (report,) = await read_results(store, ["s1"], Catalog.load())
    reasoning = {m.name: m.reasoning for m in report.protocols[1].metrics if m.status == "scored"}
    assert reasoning["ConcordRounds"] == sentence
