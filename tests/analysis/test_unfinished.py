"""The stored state after an interrupted evaluation."""

import asyncio
from threading import Event

import pytest

from cognition_protocols.analysis import pipeline as pipeline_module
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.queries import Graph, Selection
from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from cognition_protocols.sandbox.judge import Response, ScriptedJudge
from cognition_protocols.storage.neo4j.reanalysis import iter_backfill_ids
from tests.support.waiting import wait_until


@pytest.mark.parametrize("fault", ["evaluator-raises", "segfaults"])
async def test_results_from_before_a_crash_are_marked_incomplete(
    with_plugin, plugin_directory, make_faulty_session, store, graph, fault
):
    session = make_faulty_session()

    async def read_state():
        unreported_ids = [
            name async for name in iter_backfill_ids(store, only_unreported=True, since=None)
        ]
        (result,) = Graph(graph.settings).read(Selection(session.id))
        is_stale = any("moody are from an earlier run" in warning for warning in result.warnings)
        return session.id in unreported_ids, is_stale, graph.read_metrics(session.id)

    with Pipeline.from_environment().isolated(1) as pipeline:
        await pipeline.run(store, session.id)
        assert await read_state() == (False, False, {"Mood": 0.5})
        (plugin_directory / f"{session.id}.{fault}").touch()
        assert (await pipeline.run(store, session.id)).failures
        assert await read_state() == (True, True, {"Mood": 0.5})
        session.clear_faults()
        await pipeline.run(store, session.id)
        assert await read_state() == (False, False, {"Mood": 0.5})


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_failure_is_recorded_even_if_the_graph_is_slow(
    with_plugin, plugin_directory, make_faulty_session, store, monkeypatch, is_cancelled
):
    session, record_failure = make_faulty_session(), store.record_failure
    may_write, written = asyncio.Event(), asyncio.Event()

    async def record_slowly(*arguments):
        await (may_write.wait() if is_cancelled else asyncio.sleep(0.1))
        await record_failure(*arguments)
        written.set()

    monkeypatch.setattr(pipeline_module, "_LAST_WRITE_SECONDS", 0)
    monkeypatch.setattr(store, "record_failure", record_slowly)
    with Pipeline.from_environment().isolated(1) as pipeline:
        await pipeline.run(store, session.id)
        (
            plugin_directory / f"{session.id}.{'hangs' if is_cancelled else 'evaluator-raises'}"
        ).touch()
        stages = []
        attempt = asyncio.create_task(
            pipeline.run(store, session.id, observe=lambda stage, _: stages.append(stage))
        )
        if is_cancelled:
            await asyncio.to_thread(wait_until, lambda: "record" in stages)
            attempt.cancel()
        await asyncio.wait([attempt])
    assert written.is_set() != is_cancelled
    may_write.set()
    await asyncio.wait_for(written.wait(), 60)
    unreported_ids = [
        name async for name in iter_backfill_ids(store, only_unreported=True, since=None)
    ]
    assert session.id in unreported_ids


@pytest.mark.parametrize("detection", ["stored", "being-written"])
async def test_judge_verdicts_survive_a_cancelled_attempt(graph, store, monkeypatch, detection):
    monkeypatch.setattr(pipeline_module, "_LAST_WRITE_SECONDS", 0)
    name = f"cut-off-{detection}"
    graph.load(generate_session(name, EXAMPLES["no-agreement"]))
    stuck, released, reached = Event(), Event(), Event()
    record_detection = store.record_detection

    async def record_first_detection(*arguments):
        monkeypatch.setattr(store, "record_detection", record_detection)
        if detection == "stored":
            await record_detection(*arguments)
        reached.set()
        if detection == "being-written":
            await asyncio.Event().wait()

    monkeypatch.setattr(store, "record_detection", record_first_detection)

    def respond(_):
        if len(judge.requests) == 2:
            stuck.set()
            released.wait(60)
        return Response()

    with ScriptedJudge(respond) as judge:
        for variable, value in judge.env.items():
            monkeypatch.setenv(variable, value)
        with Pipeline.from_environment().isolated(1) as pipeline:
            attempt = asyncio.create_task(pipeline.run(store, name))
            assert await asyncio.to_thread(reached.wait, 60)
            assert await asyncio.to_thread(stuck.wait, 60)
            attempt.cancel()
            await asyncio.wait([attempt])
            assert graph.read_metrics(name) == {}
            result = await pipeline.run(store, name)
        released.set()

    assert (result.problems, result.judge.reused) == ([], 1)
    assert [request.user for request in judge.requests].count(judge.requests[0].user) == 1
