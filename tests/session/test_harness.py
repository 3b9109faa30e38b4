"""Synthetic sessions in the formats that the platform's harness normaliser writes."""

import pytest

from cognition_protocols.detection import ProtocolDetector, ProtocolFinding
from cognition_protocols.detection.detector import Evidence
from cognition_protocols.session import PromptMessage, Usage, parse_context, to_context
from tests.support.protocols import make_pipeline


def build_context(kind, agent="lead (claude-code)", **span):
    turn = {"id": "harness:agent-call:1", "spanId": "a1", "agentName": agent}
    call = {"id": f"harness:{kind}-call:1", "parentSpanId": "a1", **span}
    return {"session_id": "harness:session:1", "agent_spans": [turn], f"{kind}_spans": [call]}


@pytest.mark.parametrize(
    ("recorded_name", "name"),
    [
        ("Bash [harness:tool]", "Bash"),
        ("activate_skill [mcp:kit]", "activate_skill"),
        ("functions.exec_command [harness:tool]", "functions.exec_command"),
        ("search [beta]", "search [beta]"),
    ],
)
def test_only_plugins_get_the_label_of_a_tool(recorded_name, name):
    session = parse_context(build_context("tool", toolName=recorded_name))
    assert (session.tool_calls[0].name, session.tool_calls[0].agent) == (name, "lead")
    (span,) = to_context(session)["tool_spans"]
    assert (span["toolName"], span["agentName"]) == (recorded_name, "lead (claude-code)")


@pytest.mark.parametrize(
    ("recorded_name", "model"),
    [("gpt-5 [harness:llm:0a1b]", "gpt-5"), ("Unknown model [harness:llm:0a1b]", "")],
)
def test_the_label_is_stripped_from_a_model_name(recorded_name, model):
    assert parse_context(build_context("llm", modelName=recorded_name)).llm_calls[0].model == model


def test_agents_that_differ_only_in_their_label_stay_distinct():
    names = ["codex [harness:agent:f0]", "codex [harness:agent:0a]", "db (codex)", "db", "x (eu)"]
    turns = [{"agentName": name, "startTime": index} for index, name in enumerate(names * 2)]
    agents = [call.agent for call in parse_context({"agent_spans": turns}).agent_calls]
    assert agents == ["codex", "codex #2", "db #2", "db", "x (eu)"] * 2


@pytest.mark.parametrize(
    ("span", "failed"),
    [
        ({"success": False}, True),
        ({"success": True}, False),
        ({}, False),
        ({"success": False, "id": "toolcall:1"}, False),
    ],
)
def test_success_false_is_a_failure_only_in_a_harness_session(span, failed):
    session = parse_context(build_context("tool", toolName="Skill", **span))
    assert session.tool_calls[0].failed is failed
    assert parse_context(dict(to_context(session))).tool_calls[0].failed is failed


@pytest.mark.parametrize(
    ("agent", "prompt_tokens", "is_whole"),
    [
        ("lead (claude-code)", 1400, False),
        ("claude-code [harness:agent:0a]", 1400, False),
        ("lead (codex)", 900, True),
    ],
)
def test_only_claude_code_excludes_cache_reads_and_history(agent, prompt_tokens, is_whole):
    context = build_context("llm", agent, promptTokenCount=900, cacheReadTokenCount=500)
    session = parse_context(context)
    for (call,) in (session.llm_calls, parse_context(dict(to_context(session))).llm_calls):
        assert (call.usage, call.prompt_is_whole) == (Usage(prompt_tokens, 0, 500), is_whole)
        assert call.omits_cache_writes is not is_whole


def test_the_newest_turn_has_roles_and_an_empty_reply_has_no_text():
    prompt = "[TOOL RESULT: t1]\n## Available Skills\n\n---\n\n[USER]\nGo on."
    context = build_context("llm", prompt=prompt, completion="(no text; stop reason: tool_use)")
    (call,) = parse_context(context).llm_calls
    assert call.messages == (
        PromptMessage("tool", "## Available Skills"),
        PromptMessage("user", "Go on."),
    )
    assert call.output is None


class EveryAgentDetector(ProtocolDetector):
    name = "review"

    def detect(self, context):
        skills = {span["agentName"]: ["review"] for span in context["agent_spans"]}
        evidence = [Evidence(kind="activated", agent=agent, skill="review") for agent in skills]
        return ProtocolFinding(self.name, True, True, skills, skills, evidence=evidence)


def test_agents_that_a_plugin_names_with_labels_match_the_results_agents():
    names = ["codex [harness:agent:f0]", "codex [harness:agent:0a]", "db (claude-code)", "web"]
    turns = [{"agentName": name, "startTime": index} for index, name in enumerate(names)]
    pipeline = make_pipeline()
    pipeline.catalog.detectors.register(EveryAgentDetector())

    result = pipeline.analyze(parse_context({"agent_spans": turns}))

    (protocol,) = result.protocols
    assert result.agents == ["codex", "codex #2", "db", "web"]
    assert protocol.agents_enabled == protocol.agents_activated == result.agents
    assert [evidence.agent for evidence in protocol.evidence] == result.agents
