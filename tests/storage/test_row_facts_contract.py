"""The page's rows come from facts that are stored with each result, and always agree with it."""

import asyncio
import json
from unittest.mock import AsyncMock

import pytest

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.evaluation import Failed, ProtocolProfile
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.queries import overview
from cognition_protocols.queries.repository import StoredResults
from cognition_protocols.results.filters import ALL_SESSIONS
from cognition_protocols.results.model import Failure
from cognition_protocols.results.overview import OverviewQuery
from cognition_protocols.results.row_facts import RowFacts
from cognition_protocols.results.rows import build_row
from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from cognition_protocols.session import parse_context
from cognition_protocols.storage.annotations import Annotations
from cognition_protocols.storage.sqlite.store import SqliteStore
from tests.storage.test_revisions_contract import build_definition, build_pipeline, store_session
from tests.storage.test_spans_contract import forget_session
from tests.support.rules import build_call, build_session

UNREADABLE_WARNING = "1 stored report could not be read; see the server's log"


@pytest.fixture(autouse=True)
def upgrade_any_number_of_sessions(monkeypatch):
    monkeypatch.setattr(overview, "_MIN_UPGRADED_SESSIONS", 0)


async def load_rows(create_store, *, content=True, catalog=None):
    """Start an overview, and check its rows. Return them, and the ids whose results it read."""
    read_ids = set()

    class RecordingResults(StoredResults):
        def build_row_facts(self, session_ids):
            read_ids.update(session_ids)
            return super().build_row_facts(session_ids)

    repository = RecordingResults(create_store, catalog or Catalog.load(), content=content)
    async with repository, overview.LiveOverview(repository) as live, asyncio.timeout(60):
        while (totals := await live.get_totals(OverviewQuery(sort="id")))["reading"]:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        results = (await repository.get_page()).sessions
    rows = json.loads(json.dumps(totals["rows"]))
    assert rows == [build_row(result, repository.catalog) for result in results]
    assert totals["warnings"] == []
    return {row["id"]: row for row in rows}, read_ids


async def list_versions(create_store):
    async with create_store() as store:
        while not (update := await store.poll_versions()).is_complete:
            pass
    return update.versions


async def store_example(store, name):
    await store.load_session(parse_context(generate_session(name, EXAMPLES[name])))
    await build_pipeline().run(store, name)


async def damage_facts(store):
    """Make all facts unreadable, as those of another format are."""
    if isinstance(store, SqliteStore):
        await store.run_write(lambda db: db.execute("UPDATE row_facts SET data = x'00'").close())
    else:
        await store.query("MATCH (own:CognitionDetection) SET own.rowFacts = $data", data=b"\0")


async def test_the_first_start_reads_no_result(create_store, store):
    for name in ("both-protocols", "never-used", "no-agreement"):
        await store_example(store, name)
    for content in (True, False):
        rows, read_ids = await load_rows(create_store, content=content)
        assert (len(rows), read_ids) == (3, set())


async def test_a_protocol_without_an_evaluator_needs_no_result(create_store, store):
    pipeline = build_pipeline()
    pipeline.catalog.evaluators.remove("concord")
    await store.load_session(parse_context(generate_session("a", EXAMPLES["both-protocols"])))
    await pipeline.run(store, "a")

    assert (await load_rows(create_store))[1] == set()


async def test_annotations_staleness_and_protocols_apply_to_stored_facts(create_store, store):
    selector = {"selector": {"matchLabels": {"team": "x"}}}
    await store.replace_definitions([build_definition(0, **selector)])
    for name, team in zip("abcd", "xxyx", strict=True):
        await store_session(store, name, build_definition(0, **selector), team=team)
    await store.annotate_session("a", Annotations(scores={"rating": 4}, labels={"tier": "1"}))
    changed = build_session(build_call("refund"), build_call("get_order"), labels={"team": "x"})
    changed.id = "b"
    await store.load_session(changed)
    versions = await list_versions(create_store)
    await forget_session(store, "d")

    rows, read_ids = await load_rows(create_store)
    assert (rows["a"]["scores"], rows["a"]["labels"]) == ({"rating": 4}, ["team=x", "tier=1"])
    assert [(row["stale"], row["rulesPassed"]) for row in rows.values()] == [
        (False, 0),
        (True, 0),
        (False, None),
    ]
    assert (read_ids, (await store.read_row_facts(versions)).keys()) == (set(), {"a", "b", "c"})

    await store.replace_definitions([build_definition(1, **selector)])
    rows, read_ids = await load_rows(create_store)
    assert [row["staleProtocols"] for row in rows.values()] == [["shop"], ["shop"], []]
    assert read_ids == set()


async def test_missing_facts_are_stored_by_the_first_reader(create_store, store):
    await store_example(store, "both-protocols")
    await damage_facts(store)
    assert (await load_rows(create_store, content=False))[1] == {"both-protocols"}
    assert (await load_rows(create_store))[1] == set()


async def test_facts_of_a_replaced_result_are_not_stored(create_store, store):
    await store_session(store, "a", team="x")
    versions = await list_versions(create_store)
    (result,) = await store.read_page(ALL_SESSIONS, "", 1, Catalog.load())
    await store_session(store, "a", team="y")

    await store.write_row_facts({"a": RowFacts.from_result(result)}, versions)

    facts = await store.read_row_facts(await list_versions(create_store))
    assert facts["a"].labels == (("team", "y"),)


async def test_facts_of_another_profile_are_rebuilt(create_store, store):
    class StoppingProfile(ProtocolProfile):
        def classify_run(self, run):
            return "stopped"

    await store_example(store, "both-protocols")
    catalog = Catalog.load()
    catalog.evaluators.get("concord").profile = StoppingProfile()
    for expected_ids in ({"both-protocols"}, set()):
        rows, read_ids = await load_rows(create_store, catalog=catalog)
        assert (rows["both-protocols"]["runs"][1]["outcome"], read_ids) == ("stopped", expected_ids)


async def test_a_row_follows_a_failed_metric_and_a_failed_evaluator(create_store, store):
    await store_example(store, name := "no-agreement")
    run = (await store.read_page(ALL_SESSIONS, "", 1, Catalog.load()))[0].protocols[0]
    run.metrics[0] = Failed(name=run.metrics[0].name, reason="made up")
    await store.record_evaluation(name, run, [], (await store.read(name)).read_at, None)
    assert (await load_rows(create_store))[0][name]["hasWarnings"]

    await store_example(store, name)
    assert not (await load_rows(create_store))[0][name]["hasWarnings"]

    failure = Failure(protocol=run.name, reason="EvaluatorFailed", message="made up")
    await store.record_failure(name, failure, [], (await store.read(name)).read_at)
    assert (await load_rows(create_store))[0][name]["hasWarnings"]


@pytest.mark.server
@pytest.mark.parametrize("label", ["CognitionProtocolReport", "CognitionProtocolExecutionReport"])
async def test_facts_are_ignored_after_the_old_worker_has_run(neo4j_factory, label):
    async with neo4j_factory() as store:
        await store_example(store, "no-agreement")
        await store.query(f"MATCH (report:{label}) SET report.reportedAt = datetime()")
    for _ in range(2):
        assert (await load_rows(neo4j_factory))[1] == {"no-agreement"}


async def test_the_rules_of_a_deleted_protocol_are_no_longer_unknown(create_store, store):
    async def wait_for_facet(*, is_present):
        while True:
            rows = (await live.get_totals(OverviewQuery()))["rows"]
            if rows and ("rules=unknown" in rows[0]["facets"]) == is_present:
                return
            await asyncio.sleep(0.01)

    await store_session(store, "a")
    await store.replace_definitions([build_definition()])
    repository = StoredResults(create_store, Catalog.load(), content=True)
    async with repository, overview.LiveOverview(repository) as live, asyncio.timeout(20):
        await wait_for_facet(is_present=True)
        await store.replace_definitions([])
        await wait_for_facet(is_present=False)


async def read_loaded_totals(repository):
    async with repository, overview.LiveOverview(repository) as live, asyncio.timeout(60):
        while (totals := await live.get_totals(OverviewQuery()))["reading"]:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return [row["id"] for row in totals["rows"]], totals["warnings"]


@pytest.mark.server
async def test_a_damaged_annotation_hides_no_other_session(neo4j_factory):
    async with neo4j_factory() as store:
        for name in "ab":
            await store_session(store, name)
        await store.annotate_session("a", Annotations(scores={"rating": 4}))
        await store.query("MATCH (own:CognitionAnnotation) SET own.annotations = 'damaged'")
    repository = StoredResults(neo4j_factory, Catalog.load(), content=True)

    assert await read_loaded_totals(repository) == (["b"], [UNREADABLE_WARNING])


async def test_a_profile_that_raises_hides_no_other_session(sqlite_factory):
    class FaultyProfile(ProtocolProfile):
        def redact_summary(self, run):
            raise IndexError

    async with sqlite_factory() as store:
        await store_example(store, "no-agreement")
        await store_session(store, "b")
    catalog = Catalog.load()
    catalog.evaluators.get("concord").profile = FaultyProfile()
    repository = StoredResults(sqlite_factory, catalog, content=True)

    assert await read_loaded_totals(repository) == (["b"], [UNREADABLE_WARNING])


async def test_a_refused_write_only_slows_the_next_start(sqlite_factory, monkeypatch, caplog):
    async with sqlite_factory() as store:
        await store_session(store, "a")
        await damage_facts(store)
    refuse_write = AsyncMock(side_effect=DependencyError("forbidden"))
    monkeypatch.setattr(SqliteStore, "write_row_facts", refuse_write)

    assert (await load_rows(sqlite_factory))[1] == {"a"}
    assert "cannot store the page's rows" in caplog.text
