import pytest

from cognition_protocols.base.errors import SessionNotFound, SessionTooLarge
from cognition_protocols.base.settings import Limits
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, generate_session
from cognition_protocols.session import Usage, to_context
from cognition_protocols.storage.neo4j.store import GraphStore
from tests.support.protocols import make_pipeline


async def test_names_content_and_owners_come_from_the_edges(store, platform_session):
    session = (await store.read(platform_session)).session

    assert (session.input_text, session.output_text) == ("Why is it slow?", "An index is missing.")
    assert [(c.agent, c.start, c.end, c.input) for c in session.agent_calls] == [
        ("lead", 100, 120, None),
        ("db", 105, 110, None),
    ]
    assert [(c.agent, c.model, c.provider, c.usage) for c in session.llm_calls] == [
        ("lead", "some-model", "some-provider", Usage(700, 30, 500)),
        ("db", "some-model", "some-provider", None),
    ]
    (tool,) = session.tool_calls
    assert (tool.agent, tool.name, tool.output) == ("db", "activate_skill", None)
    assert tool.input == session.llm_calls[0].output == '{"name": "accord-receiver"}'


async def test_a_long_session_is_the_same_in_batches(graph, store, monkeypatch):
    graph.load(generate_session("long", BOTH_PROTOCOLS))
    one_by_one = to_context((await store.read("long")).session)
    monkeypatch.setattr("cognition_protocols.storage.neo4j.session_reader._TARGET_ROW_COUNT", 7)
    assert len(one_by_one.session.calls) > 2 * 7
    assert to_context((await store.read("long")).session) == one_by_one


async def test_plugins_see_every_property_of_a_node(store, platform_session):
    context = to_context((await store.read(platform_session)).session)

    span = context["llm_spans"][0]
    assert (span["id"], span["finishReason"], span["contains_error"]) == ("z-first", "stop", True)
    assert context["session"]["endTime"] == 120
    assert context["conversation"] == "User: Why is it slow?\nAssistant: An index is missing."


async def test_protocols_are_found_in_the_platforms_own_shape(store, platform_session):
    result = await make_pipeline().run(store, platform_session)

    assert result.protocols_enabled == ["accord", "concord"]
    assert result.protocols_activated == ["accord"]
    assert result.protocols[0].agents_activated == ["db"]


async def test_a_missing_session_writes_nothing(graph, store):
    with pytest.raises(SessionNotFound, match="'absent' is not in the graph"):
        await make_pipeline().run(store, "absent")
    assert graph.dump_contents() == ([], [])


@pytest.mark.parametrize(
    ("limits", "variable"),
    [({"max_session_calls": 4}, "MAX_SESSION_CALLS"), ({"max_session_bytes": 99}, "_BYTES")],
)
async def test_an_oversized_session_is_refused(graph, platform_session, limits, variable):
    async with GraphStore(graph.settings, Limits(**limits)) as store:
        with pytest.raises(SessionTooLarge, match=variable):
            await make_pipeline().run(store, platform_session)
    assert graph.read_report(platform_session) is None


async def test_a_session_at_the_limit_is_read(graph, platform_session):
    async with GraphStore(graph.settings, Limits(max_session_calls=5)) as store:
        assert len((await store.read(platform_session)).session.calls) == 5


async def test_a_call_has_the_id_of_the_agent_call_that_owns_it(store, platform_session):
    context = to_context((await store.read(platform_session)).session)

    agents = {span["id"]: span["agentName"] for span in context["agent_spans"]}
    calls = context["llm_spans"] + context["tool_spans"]
    assert {agents[span["agentCallId"]] for span in calls} == {"lead", "db"}
    assert all(agents[span["agentCallId"]] == span["agentName"] for span in calls)
