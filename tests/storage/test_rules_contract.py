"""Rules and scores on sessions that the intake receives."""

from cognition_protocols.analysis.exporter import TotalsExporter
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.storage.model import Schedule
from cognition_protocols.traces.spans.containers.otlp import parse_records
from tests.storage.test_spans_contract import make_call
from tests.support.in_process_intake import (
    analyze_stored,
    expire_everything,
    make_request,
    read_report,
    receive_records,
    receive_request,
    receive_spans,
)
from tests.support.prometheus import collect_samples
from tests.support.rules import write_protocol
from tests.traces.builders import build_flat_span, build_tool_span
from tests.traces.test_evaluations import build_event, build_logs_request

RULE = "name: Notified, when: {tools: [refund]}, requireAfter: {tools: [notify]}"
HOUR = 3600


async def test_a_rule_is_violated_only_once_the_session_is_quiet(create_store, tmp_path):
    pipeline, exporter = (
        Pipeline.from_environment([write_protocol(tmp_path, RULE)]),
        TotalsExporter(),
    )
    request = make_request(build_tool_span("a" * 16, "", "refund", {"session.id": "s1"}))

    async def analyze_rule():
        await pipeline.run(store, "s1")
        return (await read_report(store, "s1")).protocols[0].rules[0].status

    async with create_store(totals=exporter) as store:
        await receive_records(store, parse_records(request), Schedule(HOUR, 0), rounds=1)
        assert await analyze_rule() == "unknown"
        assert ("metric_value_count", "shop", "Notified") not in collect_samples(exporter)

        await receive_spans(store, build_flat_span("b" * 16))  # No call, and no quiet period.
        assert await analyze_rule() == "violated"

    samples = collect_samples(exporter)
    assert [samples[f"metric_value_{s}", "shop", "Notified"] for s in ("count", "sum")] == [1, 0]


async def test_a_session_that_passed_is_counted_when_it_violates_a_rule(create_store, tmp_path):
    rule = "name: OneRefund, when: {tools: [refund]}, maxCount: 1"
    pipeline = Pipeline.from_environment([write_protocol(tmp_path, rule)])
    exporter, counts = TotalsExporter(), []
    exporter.catalog = pipeline.catalog

    async with create_store(totals=exporter) as store:
        for letter in "abc":
            span = build_tool_span(letter * 16, "", "refund", {"session.id": "s1"})
            await receive_spans(store, span)
            await pipeline.run(store, "s1")
            samples = collect_samples(exporter)
            counts.append(samples["rule_violated_sessions_total", "shop", "OneRefund"])

    assert counts == [0, 1, 1]


async def test_a_live_session_is_due_again_without_new_records(store):
    records = parse_records(make_request(make_call("a")))
    await receive_records(store, records, Schedule(HOUR, 0), rounds=1)

    (lease,) = await store.lease_due_sessions(10)

    assert lease.is_live


async def test_scores_of_evaluation_events_survive_expiry(store):
    await receive_spans(store, make_call("a"))
    await receive_request(store, build_logs_request(build_event(4)))
    assert (await analyze_stored(store, "s1")).scores == {"relevance": 4}

    await expire_everything(store)
    await receive_spans(store, make_call("b", trace="f" * 32))

    assert (await analyze_stored(store, "s1")).scores == {"relevance": 4}
