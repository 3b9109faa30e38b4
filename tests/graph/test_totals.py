"""Prometheus counters of stored results, and the stored cost of judge verdicts."""

import asyncio

import pytest

from cognition_protocols.analysis.exporter import TotalsExporter
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, generate_session
from cognition_protocols.sandbox.judge import ScriptedJudge
from cognition_protocols.storage.neo4j.result_queries import Selection, iter_results
from tests.support.prometheus import collect_samples
from tests.support.protocols import StubProtocol, make_pipeline


@pytest.fixture
def restart(store):
    """A function that resets and returns the totals, as after a process restart."""

    def restart():
        store.totals = TotalsExporter()
        return store.totals

    return restart


async def test_racing_runs_count_once_and_a_later_one_only_what_is_new(graph, store, restart):
    session, totals = generate_session("s1", BOTH_PROTOCOLS), restart()
    graph.load(session)
    result, *_ = await asyncio.gather(*(make_pipeline().run(store, "s1") for _ in range(3)))

    samples, concord = collect_samples(totals), result.protocols[1]
    assert samples["sessions_total",] == samples["sessions_priced_total",] == 1
    assert samples["session_dollars_total",] == result.counts.dollars
    tokens = sum(count for key, count in samples.items() if key[0] == "session_tokens_total")
    assert tokens == result.counts.input_tokens + result.counts.output_tokens
    assert samples["protocol_dollars_total", "concord"] == concord.counts.dollars
    assert {n for key, n in samples.items() if key[0] == "protocol_sessions_total"} == {1}
    assert samples["metric_value_count", "concord", "ConcordRounds"] == 1

    totals = restart()
    extra_call = {"modelName": "gpt-4o", "promptTokenCount": 400, "completionTokenCount": 100}
    extra_call |= {"startTime": session["llm_spans"][-1]["endTime"] + 60}
    for spans in ([], [extra_call], [], [extra_call]):
        graph.load(session | {"llm_spans": session["llm_spans"] + spans})
        await make_pipeline().run(store, "s1")
    assert {key: count for key, count in collect_samples(totals).items() if count} == {
        ("session_tokens_total", "uncached_input"): 400,
        ("session_tokens_total", "output"): 100,
        ("session_dollars_total",): pytest.approx(0.002),
    }


async def test_a_retry_counts_only_what_the_failed_attempt_did_not(graph, store, restart):
    totals = restart()
    graph.load({"session_id": "s1"})
    for outcomes in (RuntimeError(), None, RuntimeError(), None):
        await make_pipeline(StubProtocol("p", outcomes=outcomes)).run(store, "s1")
    samples = collect_samples(totals)
    assert samples["protocol_sessions_total", "p", "activated"] == 1
    assert samples["metric_value_count", "p", "p-value"] == 1


async def test_evaluation_cost_is_the_judge_s_also_for_verdicts_stored_without_it(
    graph, store, monkeypatch, tmp_path
):
    async def read_costs():
        (row,) = graph.query("MATCH (r:MetricResult) RETURN sum(r.evaluationCost) AS cost")
        (report,) = [item async for item in iter_results(store, Selection())]
        judged = [m.judge for p in report.protocols for m in p.metrics if getattr(m, "judge", None)]
        return row["cost"], any(item.cost_usd is None for item in judged)

    graph.load(generate_session("s1", BOTH_PROTOCOLS))
    with ScriptedJudge() as judge:
        for name, value in judge.env.items():
            monkeypatch.setenv(name, value)
        await make_pipeline().run(store, "s1")
        assert await read_costs() == (0, True)
        match_judged = "MATCH (r:MetricResult) WHERE r.evaluationTotalTokenCount > 0"
        assert graph.query(f"{match_judged} RETURN DISTINCT r.evaluationCost AS c") == [{"c": None}]
        request_count = len(judge.requests)

        (tmp_path / "p.yaml").write_text("models: [{name: scripted*, input: 10, output: 100}]")
        monkeypatch.setenv("COGNITION_PROTOCOLS_PRICES_FILE", str(tmp_path / "p.yaml"))
        await make_pipeline().run(store, "s1")
        assert len(judge.requests) == request_count
        assert await read_costs() == (pytest.approx(request_count * 0.002), False)
