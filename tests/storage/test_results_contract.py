"""The contract of `AnalysisStore` and `ResultStore`."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from cognition_protocols.analysis.exporter import TotalsExporter
from cognition_protocols.analysis.memory import MemoryBudget
from cognition_protocols.base.errors import SessionNotFound, SessionTooLarge
from cognition_protocols.base.settings import Limits
from cognition_protocols.evaluation import Failed, Skipped, Verdict
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.filters import FilterDiagnostics, Selection
from cognition_protocols.results.model import Failure, ProtocolResult
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, generate_session
from cognition_protocols.session import LLMCall, Session, parse_context
from tests.support.in_process_intake import analyze_stored, read_report
from tests.support.prometheus import collect_samples
from tests.support.protocols import StubProtocol, make_pipeline, make_scored

EXAMPLE_PROTOCOL = Path(__file__).parents[2] / "examples" / "protocol.yaml"
VERDICT = Verdict(key="key", prompt_key="prompt", model="model", answer="yes")


async def store_result(store, session_id, protocol="p", start=1000, agent="lead", **labels):
    call = LLMCall(span_id="a" * 16, agent=agent, start=start, end=start + 1)
    await store.load_session(Session(session_id, llm_calls=[call], labels=labels))
    await make_pipeline(StubProtocol(protocol)).run(store, session_id)


async def read_metric_values(store):
    (protocol,) = (await read_report(store, "s1")).protocols
    return {metric.name: metric.value for metric in protocol.metrics}


async def test_a_stored_session_has_the_result_of_its_file(store):
    assert await store.check(writable=True)
    expected = make_pipeline().analyze(parse_context(generate_session("s1", BOTH_PROTOCOLS)))
    await store.load_session(parse_context(generate_session("s1", BOTH_PROTOCOLS)))

    actual = await analyze_stored(store, "s1")

    assert actual.protocols_activated == ["accord", "concord"]
    assert actual.model_dump() == expected.model_dump()


async def test_a_summary_has_the_requested_metrics(store):
    await store.load_session(parse_context(generate_session("s1", BOTH_PROTOCOLS)))
    await make_pipeline().run(store, "s1")
    summaries = []

    for metrics in (None, ["ConcordRounds"]):
        await store.scan_summaries(Selection(), Catalog.load(), summaries.append, metrics)

    expected, actual = (
        {run.protocol: (run.finished, run.values.get("ConcordRounds")) for run in summary.runs}
        for summary in summaries
    )
    assert actual == expected
    assert actual["concord"][1] > 0


async def test_a_read_is_checked_against_the_limits(create_store):
    calls = [LLMCall(span_id=digit * 16, input="text") for digit in "123"]
    async with create_store(limits=Limits(max_session_calls=2)) as store:
        await store.load_session(Session("s1", llm_calls=calls))
        for read in (store.read, store.read_conversation):
            with pytest.raises(SessionTooLarge):
                await read("s1")
            with pytest.raises(SessionNotFound):
                await read("unknown")


async def test_a_read_reserves_memory_for_the_content(store):
    content = "word " * 20_000
    await store.load_session(Session("s1", llm_calls=[LLMCall(input=content)]))

    async with MemoryBudget(2**30, 1).admit("s1") as reservation:
        snapshot = await store.read_within("s1", reservation)
        assert snapshot.session.llm_calls[0].input == content
        assert reservation.size >= len(content)


async def test_the_evaluation_of_the_later_read_wins(store):
    await store_result(store, "s1")
    earlier, later = [(await store.read("s1")).read_at for _ in range(2)]

    for name, read_at in [("later", later), ("earlier", earlier)]:
        result = ProtocolResult(name="p", metrics=[make_scored(name, 2)])
        await store.record_evaluation("s1", result, [VERDICT], read_at, {})

    assert await read_metric_values(store) == {"later": 2}
    assert (await store.read("s1")).verdicts == {"p": [VERDICT]}


async def test_a_failure_keeps_the_earlier_metrics_and_stores_its_verdicts(store):
    await store_result(store, "s1")
    failure = Failure(protocol="p", reason="TimedOut", message="timed out after 1 s")

    await store.record_failure("s1", failure, [VERDICT], (await store.read("s1")).read_at)

    assert await read_metric_values(store) == {"p-value": 1}
    assert any(failure.message in text for text in (await read_report(store, "s1")).warnings)
    assert (await store.read("s1")).verdicts == {"p": [VERDICT]}


async def test_a_failed_metric_keeps_its_last_value_with_a_warning(store):
    await store_result(store, "s1")
    result = ProtocolResult(name="p", metrics=[Failed(name="p-value", reason="the judge is down")])

    for _ in range(2):
        await store.record_evaluation("s1", result, [], (await store.read("s1")).read_at, {})

    assert await read_metric_values(store) == {"p-value": 1}
    assert "EarlierResults" in (await read_report(store, "s1")).warning_codes


async def test_a_repeated_analysis_is_added_to_the_totals_once(create_store):
    exporter = TotalsExporter()
    for _ in range(2):
        async with create_store(totals=exporter) as store:
            await store_result(store, "s1")

    assert collect_samples(exporter)["metric_value_count", "p", "p-value"] == 1


async def test_every_query_applies_the_selection(store):
    await store_result(store, "a", "p", start=1000, agent="lead", team="x")
    await store_result(store, "b", "q", start=2000, agent="helper", team="y")
    await store.load_session(Session("not analysed", labels={"team": "x"}))
    catalog, boundary = Catalog.load(), datetime.fromtimestamp(2000, UTC)

    for selection, expected in [
        (Selection(), ["a", "b"]),
        (Selection(sessions=["b", "not analysed"]), ["b"]),
        (Selection(protocols=["P"]), ["a"]),
        (Selection(agents=["helper"]), ["b"]),
        (Selection(since=boundary), ["b"]),
        (Selection(until=boundary), ["a"]),
        (Selection(where={"team": "x"}), ["a"]),
        (Selection(since=boundary, where={"team": "x"}), []),
    ]:
        summaries, detections = [], []
        await store.scan_summaries(selection, catalog, summaries.append)
        await store.scan_detections(selection, detections.append)
        page = await store.read_page(selection, "", 10, catalog)

        assert await store.count_results(selection) == len(expected), selection
        assert [result async for result in store.iter_results(selection, catalog)] == page
        for items in (page, summaries, detections):
            assert sorted(item.session_id for item in items) == expected, selection


async def test_a_summary_has_its_start_time_mixed_labels_and_inapplicable_metrics(store):
    outcomes = [
        Skipped(name=code, reason="made up", code=code) for code in ("NotApplicable", "NotRecorded")
    ]
    call = LLMCall(span_id="a" * 16, agent="lead", start=1000, end=1001)
    await store.load_session(Session("s1", llm_calls=[call], mixed_labels={"team": ["x", "y"]}))
    await make_pipeline(StubProtocol("p", outcomes=outcomes)).run(store, "s1")

    summaries = []
    await store.scan_summaries(Selection(), Catalog.load(), summaries.append)

    (summary,) = summaries
    assert (summary.start_time, summary.mixed_labels) == (1000, {"team": ["x", "y"]})
    assert [run.not_applicable for run in summary.runs] == [["NotApplicable"]]


async def test_pages_are_in_the_order_of_python_strings(store):
    # UTF-16 sorts the last two the other way round.
    session_ids, catalog = ["B", "a", "\uff21", "\U0001f600"], Catalog.load()
    for session_id in reversed(session_ids):
        await store_result(store, session_id)

    for index, after in enumerate(["", *session_ids]):
        page = await store.read_page(Selection(), after, 2, catalog)
        assert [result.session_id for result in page] == session_ids[index : index + 2]


async def test_diagnostics_list_the_existing_labels_and_protocols(store):
    await store_result(store, "s1", team="x")
    diagnostics = FilterDiagnostics(Selection(protocols=["misspelt"], where={"team": "y"}))

    await store.diagnose_filter(diagnostics)

    assert (diagnostics.labels, diagnostics.protocols) == ({"team": {"x"}}, {"p"})


async def test_a_version_changes_only_with_its_result(store):
    await store_result(store, "s1")
    await store_result(store, "s2", start=500)
    while not (before := await store.poll_versions()).is_complete:
        pass
    assert list(before.versions) == ["s2", "s1"]

    await store_result(store, "s1", team="x")

    after = before.versions | (await store.poll_versions()).versions
    assert [name for name in after if after[name] != before.versions[name]] == ["s1"]


async def test_definitions_are_replaced(store):
    (definition,) = Catalog.load([EXAMPLE_PROTOCOL]).declared.values()

    for definitions in ([definition], [definition], []):
        await store.replace_definitions(definitions)
        assert await store.read_definitions() == definitions
