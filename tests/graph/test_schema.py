import asyncio

import pytest
from neo4j import AsyncTransaction

from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, generate_session
from cognition_protocols.session import LLMCall, Session, ToolCall
from cognition_protocols.storage.neo4j.deletion import erase_session
from cognition_protocols.storage.neo4j.schema import SHARED_LABELS, UNIQUE_LABELS
from cognition_protocols.storage.neo4j.session_writer import load_session
from cognition_protocols.storage.neo4j.store import GraphStore
from tests.support.protocols import StubProtocol, make_pipeline

pytestmark = pytest.mark.clears_query_plans


async def test_no_statement_of_an_analysis_scans(graph, store, monkeypatch):
    graph.load(generate_session("s1", BOTH_PROTOCOLS))
    await make_pipeline(StubProtocol("p")).run(store, "s1")
    statements, run = {}, AsyncTransaction.run

    def record_statement(tx, statement, parameters=None, **keyword_parameters):
        statements[statement] = {**(parameters or {}), **keyword_parameters}
        return run(tx, statement, parameters, **keyword_parameters)

    monkeypatch.setattr(AsyncTransaction, "run", record_statement)
    await make_pipeline(StubProtocol("p", None)).run(store, "s1")

    assert any("DETACH DELETE node" in statement for statement in statements)
    for statement, parameters in statements.items():
        operators = graph.explain_query(statement, **parameters)
        assert [name for name in operators if "Scan" in name] == [], statement
    assert "NodeByLabelScan" in graph.explain_query("MATCH (s:Session {sessionId: 's1'}) RETURN s")


async def test_old_duplicates_get_a_warning_and_a_plain_index(graph, store, caplog):
    graph.load({"session_id": "s1"})
    await make_pipeline(StubProtocol("p")).run(store, "s1")
    graph.drop_schema()
    graph.query("MATCH (metric:Metric) CREATE (twin:Metric) SET twin = properties(metric)")
    graph.load({"session_id": "s2"})
    try:
        assert "cannot index Metric by id" in caplog.text
        assert graph.query("SHOW INDEXES YIELD name WHERE name = 'metric_id' RETURN name")
        await make_pipeline(StubProtocol("p")).run(store, "s2")
        assert graph.read_metrics("s2") == {"p-value": 1}
    finally:
        graph.clear()
        graph.drop_schema()


async def test_processes_that_start_together_create_the_schema_quietly(graph, caplog):
    graph.clear()
    graph.drop_schema()

    async def start():
        async with GraphStore(graph.settings) as store:
            await store.query("RETURN 1")

    await asyncio.gather(start(), start(), start())

    assert caplog.messages == []
    constraints = graph.query("SHOW CONSTRAINTS YIELD name RETURN name")
    assert len(constraints) == len(UNIQUE_LABELS) + len(SHARED_LABELS)
    # The platform's index statement still succeeds.
    graph.query("CREATE INDEX metric_id IF NOT EXISTS FOR (n:Metric) ON (n.id)")


def ingest_platform_model(graph):
    """Write a model under the constraints that the platform's ingestion creates."""
    for label, key in [("MAS", "id"), ("Agent", "id"), ("Tool", "id"), ("LLM", "name")]:
        graph.query(f"DROP INDEX {label.lower()}_id IF EXISTS")
        graph.query(
            f"CREATE CONSTRAINT {label.lower()}_{key}_unique IF NOT EXISTS "
            f"FOR (n:{label}) REQUIRE n.{key} IS UNIQUE"
        )
    graph.query("MERGE (n:LLM {name: 'gpt-4o'}) SET n.id = 'llm:1', n.provider = 'other'")


def build_session(session_id, *providers, model="gpt-4o"):
    calls = [LLMCall(model=model, provider=provider, agent="lead") for provider in providers]
    return Session(session_id, llm_calls=calls, tool_calls=[ToolCall(name="bash", agent="lead")])


async def read_providers(store, session_id):
    return [call.provider for call in (await store.read(session_id)).session.llm_calls]


@pytest.mark.parametrize("platform_first", [True, False])
async def test_a_model_is_shared_with_the_platform_in_either_order(graph, store, platform_first):
    graph.drop_schema()
    if platform_first:
        ingest_platform_model(graph)
    graph.load(build_session("s1", "openai", "azure", ""))
    ingest_platform_model(graph)
    graph.load(build_session("s2", "azure"))

    assert await read_providers(store, "s1") == ["openai", "azure", ""]
    for session_id in ("s1", "s2"):
        await store.transact(lambda tx, session_id=session_id: erase_session(tx, session_id))
    assert graph.query("MATCH (n:LLM) RETURN n.id, n.provider") == [
        {"n.id": "llm:1", "n.provider": "other"}
    ]


async def test_concurrent_loads_create_each_shared_node_once(graph, store):
    await asyncio.gather(*(load_session(store, build_session(f"s{n}", f"p{n}")) for n in range(6)))

    assert graph.query("MATCH (n:MAS|Agent|LLM|Tool) RETURN count(n) AS n") == [{"n": 4}]


async def test_a_model_name_that_exceeds_the_index_key_size_is_kept(store):
    await load_session(store, build_session("s1", "openai", model="m" * 20_000))

    assert (await store.read("s1")).session.llm_calls[0].model == "m" * 20_000


@pytest.mark.parametrize("platform_has_model", [True, False])
async def test_stored_duplicates_are_merged_at_start(graph, store, caplog, platform_has_model):
    graph.load(build_session("s1", "openai", "azure"), build_session("s2", "azure"))
    graph.drop_schema()
    for label, edge in [(name, f"executes{name}") for name in ("Agent", "LLM", "Tool")] + [
        ("MAS", "executesSession")
    ]:
        graph.query(f"CREATE INDEX {label.lower()}_id FOR (n:{label}) ON (n.id)")
        graph.query(
            f"MATCH (source)-[edge:{edge}]->(shared) CREATE (source)-[:{edge}]->(copy:{label}) "
            "SET copy = properties(shared), copy.provider = edge.provider DELETE edge"
        )
    if platform_has_model:
        graph.query("CREATE (:LLM {id: 'other:1', name: 'gpt-4o', provider: 'other'})")

    async def start():
        async with GraphStore(graph.settings) as started:
            await started.query("RETURN 1")

    await asyncio.gather(start(), start())

    assert caplog.messages == []
    assert graph.query("MATCH (n:MAS|Agent|LLM|Tool) RETURN count(n) AS n") == [{"n": 4}]
    assert graph.query("MATCH (:MAS|Agent|LLM|Tool)<-[e]-() RETURN count(e) AS n") == [{"n": 9}]
    assert bool(graph.query("MATCH (n:LLM {id: 'other:1'}) RETURN n")) == platform_has_model
    ingest_platform_model(graph)
    assert await read_providers(store, "s1") == ["openai", "azure"]
    assert await read_providers(store, "s2") == ["azure"]
