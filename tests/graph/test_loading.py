import pytest
from oxp_ontology.models import nodes

from cognition_protocols.base.errors import InputError
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, SMALL, generate_session
from cognition_protocols.session import AgentCall, LLMCall, Session, ToolCall, Usage, parse_context
from cognition_protocols.storage.neo4j.session_writer import load_session
from tests.support.protocols import make_pipeline

SHARED = "n:Agent OR n:LLM OR n:Tool"


async def test_a_loaded_session_gives_the_same_result_as_its_file(graph, store):
    session = parse_context(generate_session("s1", BOTH_PROTOCOLS))
    session.warnings.append("the last line was cut off")
    await load_session(store, session)

    assert await make_pipeline().run(store, "s1") == make_pipeline().analyze(session)


async def test_loaded_nodes_follow_the_ontology(graph, store):
    graph.load(generate_session("s1", SMALL))
    rows = graph.query("MATCH (n:!CognitionLoad) RETURN labels(n) AS labels, n")
    for row in rows:
        (label,) = row["labels"]
        getattr(nodes, label).model_validate(row["n"], strict=True)
    assert len({row["labels"][0] for row in rows}) == 10


async def test_calls_with_no_times_and_no_agent_call_keep_their_order_and_owner(store):
    tools = [ToolCall(name=f"tool-{number}", agent="solo") for number in range(12)]
    await load_session(store, Session("s1", llm_calls=[LLMCall(input="hi")], tool_calls=tools))

    session = (await store.read("s1")).session
    assert [(call.name, call.agent) for call in session.tool_calls] == [
        (call.name, "solo") for call in tools
    ]
    assert [call.agent for call in session.llm_calls] == ["unknown"]
    assert session.agent_calls == []


async def test_loading_again_replaces_the_calls_and_keeps_the_report(graph, store):
    def count_nodes():
        return graph.query(f"MATCH (n) WHERE NOT ({SHARED}) RETURN count(n) AS n")[0]["n"]

    graph.load(generate_session("s1", SMALL), generate_session("other", SMALL))
    await make_pipeline().run(store, "s1")
    before = count_nodes()
    graph.load(generate_session("s1", BOTH_PROTOCOLS))
    assert len((await store.read("s1")).session.llm_calls) == 48
    graph.load(generate_session("s1", SMALL))

    assert count_nodes() == before
    assert graph.read_report("s1")


@pytest.mark.parametrize("loaded_first", [False, True])
async def test_a_session_that_the_platform_wrote_is_never_touched(graph, store, loaded_first):
    if loaded_first:
        graph.load(generate_session("s1", SMALL))
    graph.query("MERGE (s:Session {id: 's1'}) CREATE (s)-[:hasMASCall]->(:MASCall {id: 'run'})")
    before = graph.dump_contents()

    with pytest.raises(InputError, match="'s1' was written by the platform"):
        await load_session(store, parse_context(generate_session("s1", BOTH_PROTOCOLS)))
    assert graph.dump_contents() == before


def make_complete_session():
    return Session(
        "s1",
        agent_calls=[AgentCall(agent="lead", failed=True)],
        llm_calls=[LLMCall(), LLMCall(usage=Usage(90, 5, 30, 50), prompt_is_whole=False)],
        tool_calls=[ToolCall(name="ls"), ToolCall(failed=True, output="No.")],
        resource={"service.name": "shop"},
    )


async def test_fields_without_a_platform_property_round_trip(graph, store):
    await load_session(store, make_complete_session())

    session = (await store.read("s1")).session
    assert [call.failed for call in session.calls] == [True, False, False, False, True]
    assert [(call.usage, call.prompt_is_whole) for call in session.llm_calls] == [
        (None, True),
        (Usage(90, 5, 30, 50), False),
    ]
    assert session.resource == {"service.name": "shop"}
    assert [(call.span_id, call.name) for call in session.tool_calls] == [("", "ls"), ("", "")]
    for row in graph.query("MATCH (n:!CognitionLoad) RETURN labels(n) AS labels, n"):
        getattr(nodes, row["labels"][0]).model_validate(row["n"], strict=True)


async def test_loading_again_clears_earlier_failures(store):
    await load_session(store, make_complete_session())
    await load_session(store, Session("s1", tool_calls=[ToolCall(), ToolCall()]))

    session = (await store.read("s1")).session
    assert ([call.failed for call in session.calls], session.resource) == ([False, False], {})
