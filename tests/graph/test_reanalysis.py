"""The bulk reanalysis of stored sessions for one protocol."""

from asyncio import Semaphore
from dataclasses import replace
from datetime import UTC, datetime
from unittest import mock

import pytest
from neo4j import AsyncTransaction

from cognition_protocols.analysis.reanalysis import reanalyze_sessions
from cognition_protocols.results.filters import Selection
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, generate_session
from cognition_protocols.sandbox.judge import ScriptedJudge
from cognition_protocols.session import parse_context
from cognition_protocols.storage.annotations import Annotations
from tests.storage.test_revisions_contract import build_definition, build_pipeline, store_session
from tests.storage.test_spans_contract import forget_session, make_call
from tests.support.in_process_intake import expire_everything, receive_spans
from tests.support.rules import START, build_call, build_session

pytestmark = pytest.mark.server

OLD, NEW = build_definition(0), build_definition(1)
EPOCH = datetime.fromtimestamp(1, UTC)


@pytest.fixture(autouse=True)
def empty_graph(graph):
    graph.clear()


async def reanalyze(store, definition=NEW, judge_count=0):
    session_ids = await store.list_stale_ids("shop", definition.revision, EPOCH)
    reserve_judge = mock.AsyncMock(return_value=judge_count)
    pipeline = build_pipeline(definition)
    return +await reanalyze_sessions(
        pipeline, store, "shop", session_ids, reserve_judge, Semaphore(2)
    )


async def read_result(store, session_id, *definitions):
    catalog = build_pipeline(*definitions).catalog
    (result,) = await store.read_page(Selection([session_id]), "", 1, catalog)
    return result


async def test_a_batch_gives_the_result_of_an_analysis_and_keeps_everything_else(store):
    other = build_definition(0, name="other")
    large = build_session(build_call("refund", result="x" * 300_000))
    for session in (parse_context(generate_session("s1", BOTH_PROTOCOLS)), large):
        await store.load_session(session)
        await build_pipeline(OLD, other).run(store, session.id)
    await store.annotate_session("s1", Annotations(scores={"reward": 1}, labels={"team": "a"}))
    pipeline = build_pipeline(NEW, build_definition(1, name="other"))

    builders, _ = await store.read_snapshots(["s1", large.id])
    assert builders.keys() == {"s1"}
    # A session that needs the judge is built a second time.
    assert repr(builders["s1"]().session) == repr(builders["s1"]().session)
    counts = await reanalyze_sessions(
        pipeline, store, "shop", ["s1", large.id], mock.AsyncMock(), Semaphore(2)
    )

    assert +counts == {"updated": 2}
    assert await store.list_stale_ids("shop", NEW.revision, EPOCH) == []
    for session_id in ("s1", large.id):
        actual = await read_result(store, session_id, NEW, other)
        await build_pipeline(NEW, other).run(store, session_id)
        assert actual == await read_result(store, session_id, NEW, other)
        assert (actual.stale, actual.scores) == (False, {"reward": 1} if session_id == "s1" else {})


async def test_the_number_of_statements_is_constant_and_none_scans(graph, store, monkeypatch):
    for index in range(6):
        await store_session(store, f"s{index}", OLD, team="ab"[index % 2])
    definition = build_definition(selector={"matchLabels": {"team": "a"}})
    statements, run = [], AsyncTransaction.run

    def record_statement(tx, statement, parameters):
        statements.append((statement, parameters))
        return run(tx, statement, parameters)

    with monkeypatch.context() as patch:
        patch.setattr(AsyncTransaction, "run", record_statement)
        assert await reanalyze(store, definition) == {"updated": 6}

    assert len(statements) == 8
    for statement, parameters in statements:
        assert not [item for item in graph.explain_query(statement, **parameters) if "Scan" in item]
    assert (graph.read_metrics("s0")["FewRefunds"], graph.read_metrics("s1")) == (1, {})


async def test_only_reported_sessions_of_the_window_are_listed(store):
    await store_session(store, "reported", OLD)
    await store.load_session(build_session(build_call("refund")))

    assert await store.list_stale_ids("shop", NEW.revision, EPOCH) == ["reported"]
    later = datetime.fromtimestamp(START + 1, UTC)
    assert await store.list_stale_ids("shop", NEW.revision, later) == []


async def test_an_expired_session_is_counted_and_stays_stale(store):
    await receive_spans(store, make_call("a"))
    await build_pipeline(OLD).run(store, "s1")
    await expire_everything(store)

    assert await reanalyze(store) == {"expired": 1}
    assert (await read_result(store, "s1", NEW)).stale_protocols == ["shop"]


async def test_a_write_yields_to_what_happened_after_its_read(graph, store, monkeypatch):
    for session_id in ("changed", "forgotten", "newer", "reloaded", "unchanged"):
        await store_session(store, session_id, OLD)
    newer, record_reanalyses = build_definition(2), store.record_reanalyses
    two_calls = build_session(build_call("refund"), build_call("refund"))

    async def record_after_other_writes(reanalyses):
        await build_pipeline(newer).run(store, "newer")
        for session_id in ("forgotten", "reloaded"):
            await forget_session(store, session_id)
        for session_id in ("changed", "reloaded"):
            await store.load_session(replace(two_calls, id=session_id))
        return await record_reanalyses(reanalyses)

    monkeypatch.setattr(store, "record_reanalyses", record_after_other_writes)

    assert await reanalyze(store) == {"updated": 1, "skipped": 4}
    assert not (await read_result(store, "newer", newer)).stale
    assert (await read_result(store, "changed", NEW)).has_session_changed
    assert graph.read_report("reloaded") is None
    assert not graph.query("MATCH (n) WHERE n.sessionId = 'forgotten' RETURN n")


async def test_the_judge_is_asked_only_within_the_budget(store, monkeypatch):
    for index in range(3):
        await store_session(store, f"s{index}")
    rubrics = [{"name": "Polite", "question": "Was it polite?"}]
    with ScriptedJudge() as judge:
        for name, value in judge.env.items():
            monkeypatch.setenv(name, value)
        counts = await reanalyze(store, build_definition(rubrics=rubrics), judge_count=2)

    assert (counts, len(judge.requests)) == ({"updated": 3, "unjudged": 1}, 2)
