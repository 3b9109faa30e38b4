from datetime import UTC, datetime

import pytest

from cognition_protocols.evaluation import Failed
from cognition_protocols.results.filters import Selection
from cognition_protocols.storage.neo4j import reanalysis, result_queries
from tests.support.protocols import StubProtocol, make_pipeline


async def list_session_ids(store, only_unreported=True, since=None):
    options = {"only_unreported": only_unreported, "since": since}
    session_ids = [name async for name in reanalysis.iter_backfill_ids(store, **options)]
    assert await reanalysis.count_backfill_sessions(store, **options) == len(session_ids)
    return session_ids


async def test_sessions_without_a_complete_report_are_listed(graph, store, monkeypatch):
    monkeypatch.setattr("cognition_protocols.storage.neo4j.reanalysis._BACKFILL_PAGE_SIZE", 2)
    detector_only = make_pipeline()
    detector_only.catalog.detectors.register(StubProtocol("p"))
    pipelines = {
        "done": make_pipeline(StubProtocol("p")),
        "no protocol": make_pipeline(),
        "no evaluator": detector_only,
        "detector failed": make_pipeline(StubProtocol("p", RuntimeError())),
        "evaluator failed": make_pipeline(StubProtocol("p", outcomes=RuntimeError())),
        "metric failed": make_pipeline(StubProtocol("p", outcomes=[Failed(name="m", reason="r")])),
        "loaded again": make_pipeline(),
    }
    graph.load(*({"session_id": name} for name in [*pipelines, "new"]))
    for name, pipeline in pipelines.items():
        await pipeline.run(store, name)
    graph.load({"session_id": "loaded again"})

    assert await list_session_ids(store) == [
        "detector failed",
        "evaluator failed",
        "loaded again",
        "metric failed",
        "new",
    ]
    assert await list_session_ids(store, only_unreported=False) == sorted([*pipelines, "new"])


async def test_since_includes_a_session_that_began_then(graph, store):
    graph.load(*({"session_id": f"s{t}", "llm_spans": [{"startTime": t}]} for t in (10, 20, 30)))
    assert await list_session_ids(store, since=datetime.fromtimestamp(20, UTC)) == ["s20", "s30"]


@pytest.mark.parametrize("size", [1, 2])
async def test_no_id_is_lost_between_pages(graph, store, monkeypatch, size):
    """Emoji and the end of the basic plane have one order in UTF-8, and another in UTF-16."""
    monkeypatch.setattr("cognition_protocols.storage.neo4j.reanalysis._BACKFILL_PAGE_SIZE", size)
    monkeypatch.setattr("cognition_protocols.storage.neo4j.result_queries._ID_PAGE_SIZE", size)
    names = sorted(["a", "a🙂", "a\uff5e", "b", "🙂", "🙂🙂", "\uff5e", "\uff5e🙂"])
    graph.load(*({"session_id": name} for name in names))
    assert await list_session_ids(store) == names
    for name in names:
        await make_pipeline().run(store, name)
    assert [
        report.session_id async for report in result_queries.iter_results(store, Selection())
    ] == names
