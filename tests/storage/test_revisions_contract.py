"""Stored results of declared protocols, after the definitions have changed."""

import csv
import io
from datetime import UTC, datetime

import pytest

from cognition_protocols.analysis.core import AnalysisOptions
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.queries.repository import StoredResults
from cognition_protocols.queries.source import ComparisonQuery
from cognition_protocols.report.serialization import write_csv
from cognition_protocols.report.terminal import write_table
from cognition_protocols.results.filters import ALL_SESSIONS
from cognition_protocols.results.monitors.spec import MonitorSpec
from cognition_protocols.results.overview import OverviewQuery, compute_totals
from cognition_protocols.results.table import SessionTable
from cognition_protocols.storage.neo4j.reanalysis import iter_backfill_ids
from tests.support.protocols import make_pipeline
from tests.support.rules import START, build_call, build_session

RULE = {"name": "FewRefunds", "when": {"tools": ["refund"]}}


def build_definition(max_count=1, name="shop", **spec):
    return ProtocolDefinition(name=name, spec={"rules": [RULE | {"maxCount": max_count}]} | spec)


def build_pipeline(*definitions):
    pipeline = make_pipeline()
    for definition in definitions:
        pipeline.catalog.add_definition(definition)
    return pipeline


async def store_session(store, session_id, *definitions, **labels):
    session = build_session(build_call("refund"), labels=labels)
    session.id = session_id
    await store.load_session(session)
    await build_pipeline(*definitions).run(store, session_id)


async def read_stale_protocols(repository):
    """Return the stale protocols by session id, on which results and summaries must agree."""
    results, summaries = (await repository.get_page()).sessions, []
    await repository.store.scan_summaries(ALL_SESSIONS, repository.catalog, summaries.append)
    stale = {result.session_id: result.stale_protocols for result in results}
    assert {item.session_id: list(item.stale_protocols) for item in summaries} == stale
    assert [result.stale for result in results] == [bool(names) for names in stale.values()]
    return stale


@pytest.fixture
async def repository(create_store, store):
    async with StoredResults(create_store, Catalog.load(), content=True) as repository:
        yield repository


def test_only_the_fields_that_affect_results_change_the_revision():
    # Stored results hold this hash, so a different value would make all of them stale.
    assert build_definition().revision == "159d140497d8"
    same = [
        build_definition(reanalyzeWindow="1h", reanalyzeJudgeSessions=5, steps=[]),
        build_definition(rules=[RULE | {"maxCount": 1, "description": "At most one."}]),
    ]
    different = [
        build_definition(0),
        build_definition(skillPrefixes=["shop-"]),
        build_definition(selector={"matchLabels": {"team": "a"}}),
        build_definition(steps=["refund"]),
        build_definition(rubrics=[{"name": "Polite", "question": "Was it polite?"}]),
    ]
    assert {item.revision for item in same} == {build_definition().revision}
    assert len({item.revision for item in same + different}) == len(different) + 1


async def test_a_result_of_an_older_revision_is_left_out_with_a_count(store, repository):
    await store_session(store, "old", build_definition(0), team="a")
    await store_session(store, "new1", build_definition(), team="a")
    await store_session(store, "new2", build_definition(), team="b")
    await store.replace_definitions([build_definition()])
    count_text = "1 session left out of the results of shop"

    assert await read_stale_protocols(repository) == {"new1": [], "new2": [], "old": ["shop"]}
    results = (await repository.get_page()).sessions
    assert results[2].protocols[0].revision == build_definition(0).revision
    assert "ProtocolChanged" in results[2].warning_codes

    write_table(results, table := io.StringIO(), repository.catalog)
    assert "2 enabled, 2 activated" in table.getvalue()
    assert count_text in table.getvalue()
    write_csv(results, text := io.StringIO(), repository.catalog)
    rows = csv.DictReader(io.StringIO(text.getvalue()))
    cells = [(row["shop/FewRefunds"], row["staleProtocols"]) for row in rows]
    assert cells == [("1.0", ""), ("1.0", ""), ("", "shop")]
    page = SessionTable(repository.catalog)
    for result in results:
        page.add(result)
    totals = compute_totals(page, OverviewQuery(chart=["shop/FewRefunds"]))
    assert totals["stale"] == {"shop": 1}
    assert totals["protocols"][0]["metrics"][-1]["count"] == 2

    rules = await repository.get_rules()
    assert count_text in rules.warnings[-1]
    assert (rules.rules[0].sessions_passed, rules.rules[0].sessions_violated) == (2, 0)
    comparison = await repository.get_comparison(ComparisonQuery("team"), ALL_SESSIONS)
    assert any(count_text in warning for warning in comparison.warnings)
    for measure, expected in (
        ("shop/FewRefunds", (2, 1)),
        ("FewRefunds", (2, 1)),
        ("seconds", (3, 0)),
    ):
        spec = MonitorSpec(objectives=[{"measure": measure, "min": 1}], min_sessions=1)
        end_time = datetime.fromtimestamp(START + 60, UTC)
        monitor = await repository.evaluate_monitor("m", spec, end_time)
        assert (monitor.session_count, monitor.stale_count) == expected


async def test_a_new_protocol_is_stale_only_where_it_may_apply(store, repository):
    await store_session(store, "a", team="a")
    await store_session(store, "b", team="b")
    await store.replace_definitions([build_definition(selector={"matchLabels": {"team": "a"}})])

    assert await read_stale_protocols(repository) == {"a": ["shop"], "b": []}


async def test_a_result_without_a_revision_is_stale_and_whole(store, repository):
    pipeline = build_pipeline(build_definition())
    pipeline.catalog.revisions = {}  # As in release 0.2.0.
    await store_session(store, "s1")
    await pipeline.run(store, "s1")
    await store.replace_definitions([build_definition()])

    assert await read_stale_protocols(repository) == {"s1": ["shop"]}
    assert (await repository.get_result("s1")).protocols[0].rules[0].status == "passed"


async def test_a_new_detection_does_not_make_an_old_evaluation_current(store, repository):
    await store_session(store, "s1", build_definition(0))
    await store.replace_definitions([build_definition()])
    await build_pipeline(build_definition()).run(store, "s1", AnalysisOptions(evaluate=[]))
    assert await read_stale_protocols(repository) == {"s1": ["shop"]}

    await build_pipeline(build_definition()).run(store, "s1")
    assert await read_stale_protocols(repository) == {"s1": []}


async def test_a_deleted_protocol_keeps_its_last_revision(store, repository):
    await store_session(store, "never")
    await store_session(store, "old", build_definition(0))
    await store_session(store, "new", build_definition())
    await store.replace_definitions([build_definition()])
    await store.replace_definitions([])

    assert await store.read_definitions() == []
    assert await read_stale_protocols(repository) == {"never": [], "new": [], "old": ["shop"]}
    await store.replace_definitions([build_definition(0)])
    assert await store.read_definitions(deleted=True) == []
    assert (await read_stale_protocols(repository))["old"] == []


@pytest.mark.server
async def test_backfill_finds_the_sessions_that_lack_a_revision(neo4j_factory):
    async with neo4j_factory() as store:
        await store_session(store, "never")
        await store_session(store, "new", build_definition())
        for session_id in ("old", "old-evaluation"):
            await store_session(store, session_id, build_definition(0))
        options = AnalysisOptions(evaluate=[])
        await build_pipeline(build_definition()).run(store, "old-evaluation", options)

        revisions = {"shop": build_definition().revision}
        session_ids = iter_backfill_ids(store, only_unreported=True, revisions=revisions)
        assert [item async for item in session_ids] == ["never", "old", "old-evaluation"]
