import asyncio

from cognition_protocols.storage.neo4j.deletion import collect_orphans, delete_orphans
from tests.support.protocols import StubProtocol, make_pipeline

SESSION_NODES = "MATCH (n:!Metric&!MAS&!Agent&!LLM&!Tool) RETURN n.id AS id ORDER BY id"


def apply_retention(graph, session_id):
    """Delete the labels that the platform's retention deletes."""
    graph.query(
        "MATCH (n:Session|MASCall|AgentCall|LLMCall|ToolCall|State {sessionId: $id}) "
        "DETACH DELETE n",
        id=session_id,
    )


async def store_analysed_session(graph, store, session_id):
    graph.load({"session_id": session_id})
    await make_pipeline(StubProtocol("p"), StubProtocol("q")).run(store, session_id)


async def test_only_our_nodes_of_deleted_sessions_are_removed(graph, store, monkeypatch):
    monkeypatch.setattr("cognition_protocols.storage.neo4j.deletion._BATCH_SIZE", 1)
    await store_analysed_session(graph, store, "kept")
    graph.query("CREATE (:CognitionProtocolReport {id: 'old worker', sessionId: 'other'})")
    expected = graph.query(SESSION_NODES)
    for session_id in ("s1", "s2"):
        await store_analysed_session(graph, store, session_id)
        apply_retention(graph, session_id)
    assert graph.query(SESSION_NODES) != expected

    await delete_orphans(store)

    assert graph.query(SESSION_NODES) == expected
    assert graph.read_metrics("kept") == {"p-value": 1, "q-value": 1}


async def test_the_background_task_repeats(graph, store, monkeypatch):
    monkeypatch.setattr("cognition_protocols.storage.neo4j.deletion._INTERVAL_SECONDS", 0.05)
    async with collect_orphans(store), asyncio.timeout(60):
        await store_analysed_session(graph, store, "s1")
        apply_retention(graph, "s1")
        while graph.query(SESSION_NODES):  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    assert graph.query("MATCH (n:MetricResult) RETURN n") == []
