"""Session ids, agent names and token counts in the spans of agent frameworks."""

import pytest

from cognition_protocols.traces.fragments import CONVERSATION_RANK
from cognition_protocols.traces.spans.containers.otlp import parse_records
from cognition_protocols.traces.spans.conventions import SESSION_ATTRIBUTES, laminar
from cognition_protocols.traces.spans.records import build_sessions
from tests.harnesses.test_histories import get_pipeline
from tests.traces.builders import (
    build_agent_span,
    build_chat_span,
    build_flat_span,
    build_otlp_request,
)

CONVERSATION = "gen_ai.conversation.id"
KIND = "openinference.span.kind"
ROOT, FIRST, SECOND, THIRD = (digit * 16 for digit in "1234")
OTHER_TRACE = "b" * 32


@pytest.fixture(params=["files", "intake"])
def read_spans(request, read_files):
    """A function that returns the sessions of spans, grouped on disk or in memory."""

    def read_spans(*spans, scope=""):
        export = build_otlp_request(*spans)
        for resource in export["resourceSpans"]:
            for scope_spans in resource["scopeSpans"]:
                scope_spans["scope"] = {"name": scope}
        if request.param == "files":
            return read_files([export]).sessions
        return list(build_sessions(parse_records(export)).values())

    return read_spans


@pytest.mark.parametrize(
    ("root", "prefix"),
    [
        (build_agent_span(ROOT, "", "lead"), "c"),
        (build_flat_span(ROOT), "c"),
        (build_flat_span(ROOT), "resp_"),
        # The common parent was not exported.
        (build_flat_span(THIRD), "c"),
    ],
)
def test_a_changing_conversation_id_does_not_split_a_trace(read_spans, root, prefix):
    (session,) = read_spans(
        root,
        build_chat_span(FIRST, ROOT, {CONVERSATION: f"{prefix}1"}, at=(0, 1)),
        build_chat_span(SECOND, ROOT, {CONVERSATION: f"{prefix}2"}, at=(2, 3)),
    )
    assert len(session.llm_calls) == 2


def test_only_the_conversation_ids_rank_keeps_a_span_tree_whole(read_spans):
    assert SESSION_ATTRIBUTES[CONVERSATION_RANK] == CONVERSATION
    sessions = read_spans(
        build_flat_span(ROOT),
        build_agent_span(FIRST, ROOT, "lead", {"session.id": "s1"}),
        build_agent_span(SECOND, ROOT, "lead", {"session.id": "s2"}),
    )
    assert [session.id for session in sessions] == ["s1", "s2"]


def build_openhands_run(depth):
    """Build the trace of an agent that has ``depth`` callers."""
    attributes = {"lmnr.span.type": "DEFAULT", "lmnr.span.path": "conversation.run"}
    attributes[laminar.SESSION] = f"s{depth}"
    if depth:
        attributes[laminar.PARENT_SESSION] = f"s{depth - 1}"
    return build_flat_span(ROOT, "", attributes, name="conversation.run", trace=f"{depth + 1:032}")


@pytest.mark.parametrize("depths", [(0, 1), (3, 2, 1, 0), (1, 2)])
def test_nested_openhands_subagents_join_the_outermost_caller(read_spans, depths):
    (session,) = read_spans(*map(build_openhands_run, depths))
    assert (session.id, len(session.agent_calls)) == ("s0", len(depths))


APPROVAL = [{"role": "user", "parts": [{"type": "approval", "id": "af-call-" + "0a" * 16}]}]


@pytest.mark.parametrize(
    ("attributes", "session_count"),
    [
        ({CONVERSATION: "resp_1"}, 1),
        ({"gen_ai.input.messages": APPROVAL}, 1),
        ({CONVERSATION: "resp_9"}, 2),
    ],
)
def test_a_run_that_continues_another_joins_its_session(read_spans, attributes, session_count):
    sessions = read_spans(
        build_agent_span(ROOT, "", "lead", {"gen_ai.output.messages": APPROVAL}),
        build_chat_span(FIRST, ROOT, {"gen_ai.response.id": "resp_1"}),
        build_agent_span(SECOND, "", "lead", attributes, trace=OTHER_TRACE, at=(2, 3)),
        build_chat_span(THIRD, SECOND, trace=OTHER_TRACE, at=(2, 3)),
        scope="agent_framework",
    )
    assert len(sessions) == session_count
    assert sum(len(session.calls) for session in sessions) == 4


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("lead.run", {}),
        ("lead.kickoff", {}),
        ("lead.ainvoke", {}),
        ("lead.run_async", {}),
        ("lead.Pick a day._execute_core", {"graph.node.id": "lead\n"}),
    ],
)
def test_an_agents_name_has_no_method_or_task(read_spans, name, attributes):
    (session,) = read_spans(build_flat_span(ROOT, "", {KIND: "AGENT"} | attributes, name=name))
    assert session.agent_calls[0].agent == "lead"


def build_node_metadata(*path):
    namespace = "|".join(f"{node}:1" for node in path)
    return {"langgraph_node": path[-1], "langgraph_checkpoint_ns": namespace}


@pytest.mark.parametrize("prefix", ["", "traceloop.association.properties", "langsmith.metadata"])
def test_langgraph_nodes_that_call_a_model_are_agents(read_spans, prefix):
    def build_node_span(index, kind, *path):
        metadata = build_node_metadata(*path)
        flattened = {f"{prefix}.{key}": value for key, value in metadata.items()}
        attributes = {KIND: kind} | (flattened if prefix else {"metadata": metadata})
        return build_flat_span(f"{index:016}", "", attributes, at=(index, index + 1))

    (session,) = read_spans(
        build_node_span(1, "LLM", "lead"),
        build_node_span(2, "TOOL", "run_tools"),
        build_node_span(3, "LLM", "helper", "model"),
        build_node_span(4, "TOOL", "helper", "tools"),
    )
    assert [call.agent for call in session.llm_calls] == ["lead", "helper"]
    assert [call.agent for call in session.tool_calls] == ["lead", "helper"]


@pytest.mark.parametrize(
    ("method", "raw", "expected"),
    [
        ("generate", {"usage": {"prompt_tokens_details": {"cached_tokens": 60}}}, 60),
        ("generate_stream", None, None),
    ],
)
def test_smolagents_cached_tokens_are_read_or_unknown(read_spans, method, raw, expected):
    attributes = {KIND: "LLM", "llm.token_count.prompt": 100, "output.value": {"raw": raw}}
    (session,) = read_spans(
        build_flat_span(ROOT, "", attributes, name=f"OpenAIModel.{method}"),
        scope="openinference.instrumentation.smolagents",
    )
    counts = get_pipeline().analyze(session).counts
    assert (counts.input_tokens, counts.cache_read_tokens) == (100, expected)


@pytest.mark.parametrize("attribute", ["gen_ai.tool.definitions", "llm.tools.0.tool.json_schema"])
def test_a_tools_description_may_hold_the_listing(read_spans, attribute):
    listing = "Loads.\n<available_skills><skill><name>notes</name></skill></available_skills>"
    tool = {"name": "skill", "description": listing}
    (session,) = read_spans(build_chat_span(ROOT, "", {attribute: tool}))
    (skill,) = get_pipeline().analyze(session).skills
    assert (skill.name, skill.listed, skill.used) == ("notes", True, False)


def test_laminar_tool_spans_are_tool_calls(read_spans):
    attributes = {"lmnr.span.type": "TOOL", "lmnr.span.input": {"a": 1}, "lmnr.span.output": "ok"}
    (session,) = read_spans(build_flat_span(ROOT, "", attributes, name="get_date"))
    (call,) = session.tool_calls
    assert (call.name, call.arguments, call.output) == ("get_date", {"a": 1}, "ok")
