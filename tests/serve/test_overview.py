"""LiveOverview tracks the reports in the graph, and warns when it is out of date."""

import asyncio

import pytest

from cognition_protocols.base.errors import GraphUnavailable
from cognition_protocols.queries import overview as live
from cognition_protocols.queries.overview import LiveOverview
from cognition_protocols.queries.stores import Graph as GraphRepository
from cognition_protocols.results.overview import OverviewQuery
from cognition_protocols.sandbox.examples import Scenario, generate_session
from cognition_protocols.storage.neo4j.deletion import erase_session
from cognition_protocols.storage.neo4j.store import GraphStore
from cognition_protocols.storage.neo4j.versions import VersionPoller
from tests.support.http_server import load_and_analyze


def build_session(name, ending=None):
    return generate_session(name, Scenario(concord_ending=ending, repairs=1, history_length=1))


def get_outcomes(totals):
    runs = ((row["id"], run) for row in totals["rows"] for run in row["runs"])
    return {name: run["outcome"] for name, run in runs if run["name"] == "concord"}


async def wait_for_totals(overview, predicate):
    async with asyncio.timeout(60):
        while not predicate(totals := await overview.get_totals(OverviewQuery())):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return totals


@pytest.fixture(autouse=True)
def short_poll_intervals(monkeypatch):
    monkeypatch.setattr(live, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(live, "_DELAY_FACTOR", 0)
    monkeypatch.setattr("cognition_protocols.storage.neo4j.versions._LISTING_INTERVAL_FACTOR", 1)


async def test_the_overview_tracks_new_changed_stale_and_deleted_reports(graph):
    graph.clear()
    load_and_analyze(graph, [build_session("a", "unfinished")])
    async with GraphRepository(graph.settings) as repository, LiveOverview(repository) as overview:
        assert get_outcomes(await wait_for_totals(overview, lambda t: not t["reading"])) == {
            "a": "stopped"
        }

        graph.load(build_session("a", "SUCCESS"))
        await wait_for_totals(overview, lambda totals: totals["rows"][0]["hasWarnings"])
        load_and_analyze(
            graph, [build_session("a", "SUCCESS"), build_session("b") | {"labels": {"k": "v"}}]
        )
        totals = await wait_for_totals(
            overview, lambda t: get_outcomes(t) == {"a": "agreed", "b": "unused"}
        )
        assert not any(row["hasWarnings"] for row in totals["rows"])

        await repository.store.transact(lambda tx: erase_session(tx, "b"))
        totals = await wait_for_totals(
            overview, lambda totals: get_outcomes(totals) == {"a": "agreed"}
        )
        assert [item["key"] for item in totals["labels"]] == ["model"]


async def test_polling_finds_new_reports_and_a_deletion_triggers_a_full_listing(graph, monkeypatch):
    monkeypatch.setattr("cognition_protocols.storage.neo4j.versions._LISTING_INTERVAL_FACTOR", 1e9)
    monkeypatch.setattr("cognition_protocols.storage.neo4j.versions._DELETION_INTERVAL_FACTOR", 0)
    graph.clear()
    load_and_analyze(graph, [build_session("a")])
    async with GraphStore(graph.settings) as store:
        feed = VersionPoller(store)
        assert [(await feed.poll()).is_complete for _ in range(3)] == [False, True, False]
        # Replace one report, so the report count stays the same.
        await store.transact(lambda tx: erase_session(tx, "a"))
        load_and_analyze(graph, [build_session("b")])
        polls = [await feed.poll() for _ in range(3)]
    assert [(list(session_ids), complete) for session_ids, complete in polls] == [
        (["b"], False),
        (["b"], True),
        (["b"], False),
    ]


async def test_the_overview_warns_of_outages_and_unreadable_reports(graph, monkeypatch):
    monkeypatch.setattr(live, "_BATCH_SIZE", 2)
    graph.clear()
    sessions = sorted(
        map(build_session, "abcde"), key=lambda item: item["agent_spans"][0]["startTime"]
    )
    load_and_analyze(graph, sessions)
    graph.query(
        "MATCH (:Session {id: $id})<-[:detectionOf]-(own) "
        "SET own.result = 'damaged' REMOVE own.rowFacts",
        id=sessions[0]["session_id"],
    )
    async with GraphRepository(graph.settings) as repository:
        read_row_facts, remaining_calls = repository.read_row_facts, [1]

        def read_facts_or_fail(session_ids):
            if not remaining_calls[0]:
                raise GraphUnavailable("Neo4j is away")
            remaining_calls[0] -= 1
            return read_row_facts(session_ids)

        repository.read_row_facts = read_facts_or_fail
        async with LiveOverview(repository) as overview:
            totals = await wait_for_totals(
                overview, lambda t: t["warnings"] and t["reading"] == {"of": 5}
            )
            assert set(get_outcomes(totals)) == {item["session_id"] for item in sessions[-2:]}
            assert totals["warnings"] == ["what is shown may be out of date: Neo4j is away"]

            remaining_calls[0] = 99
            totals = await wait_for_totals(overview, lambda totals: not totals["reading"])
            assert totals["total"] == 4
            assert totals["warnings"] == ["1 stored report could not be read; see the server's log"]
