"""One synthetic CONCORD run in the formats of MAS-Lab, Deep Agents and Claude Code."""

import shlex

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.sandbox.examples import Scenario, generate_session
from cognition_protocols.session import AgentCall, LLMCall, parse_context
from tests.traces.builders import EPOCH, build_flat_span, build_maslab_event, build_transcript_line

SKILLS = "/home/dev/.agents/skills"


def get_relative_times(call):
    return call.start - EPOCH, call.end - EPOCH


def to_events(run):
    for call in run.calls:
        if isinstance(call, AgentCall):
            kind, start_fields, end_fields = "execution", {"input": call.input}, {}
        elif isinstance(call, LLMCall):
            token_usage = {
                "prompt_tokens": call.usage.prompt,
                "completion_tokens": call.usage.completion,
            }
            kind, start_fields, end_fields = (
                "llm_call",
                {"messages": call.input},
                {"tokens_used": token_usage},
            )
        else:
            kind, start_fields, end_fields = (
                "tool_call",
                {"tool_name": call.name, "arguments": call.arguments},
                {},
            )
        start, end = get_relative_times(call)
        yield build_maslab_event(
            f"{kind}_start", call.span_id, start, call.agent, session_id=run.id, **start_fields
        )
        yield build_maslab_event(
            f"{kind}_end", call.span_id, end, call.agent, output=call.output, **end_fields
        )


def build_shell_command(arguments):
    script = f"{SKILLS}/{arguments['skill']}/scripts/{arguments['script']}"
    command = shlex.join(["python3", script, *arguments["args"]])
    return f"{command} <<'EOF'\n{arguments['stdin']}\nEOF" if arguments["stdin"] else command


def to_deep_agents_tool(call):
    if call.name == "activate_skill":
        return (
            "read_file",
            {"file_path": f"{SKILLS}/{call.arguments['name']}/SKILL.md"},
            call.output,
        )
    if call.name == "run_skill_script":
        stdout = call.result["stdout"] + "\n[Command succeeded with exit code 0]"
        return "execute", {"command": build_shell_command(call.arguments)}, stdout
    receiver = call.name.removeprefix("delegate_to_")
    return "task", {"subagent_type": receiver, "description": call.arguments["task"]}, call.output


def to_deep_agents_trace(run):
    for call in run.calls:
        name, kind, payloads = call.agent, "CHAIN", (call.input, call.output)
        attributes = {"session.id": run.id, "metadata": {"lc_agent_name": call.agent}}
        if isinstance(call, LLMCall):
            name, kind = "ChatModel", "LLM"
            attributes["llm.token_count.prompt"] = call.usage.prompt
            attributes["llm.token_count.completion"] = call.usage.completion
        elif not isinstance(call, AgentCall):
            name, arguments, result = to_deep_agents_tool(call)
            kind, payloads = "TOOL", (arguments, {"type": "tool", "data": {"content": result}})
        attributes |= dict(zip(("input.value", "output.value"), payloads, strict=True))
        attributes["openinference.span.kind"] = kind
        yield build_flat_span(
            call.span_id, call.parent_span_id, attributes, name=name, at=get_relative_times(call)
        )


def to_claude_code_tool(call):
    if call.name == "activate_skill":
        skill = f"concord:{call.arguments['name']}"
        return "Skill", {"skill": skill}, f"Launching skill: {skill}"
    if call.name == "run_skill_script":
        return "Bash", {"command": build_shell_command(call.arguments)}, call.result["stdout"]
    receiver = call.name.removeprefix("delegate_to_")
    return "Task", {"subagent_type": receiver, "prompt": call.arguments["task"]}, call.output


def to_transcript(run):
    lead, replies = run.agent_calls[0], {}
    for call in sorted(run.calls, key=lambda call: call.start):
        start, end = get_relative_times(call)
        line_fields = {"session": run.id}
        if call.agent != lead.agent:
            turn = call.span_id if isinstance(call, AgentCall) else call.parent_span_id
            line_fields |= {"isSidechain": True, "agentId": turn}
        if isinstance(call, AgentCall):
            yield build_transcript_line("user", call.input, start, **line_fields)
        elif isinstance(call, LLMCall):
            usage = {"input_tokens": call.usage.prompt, "output_tokens": call.usage.completion}
            replies[call.agent] = {"id": call.span_id, "usage": usage}
            yield build_transcript_line(
                "assistant", call.output, end, message=replies[call.agent], **line_fields
            )
        else:
            name, arguments, result = to_claude_code_tool(call)
            request = {"type": "tool_use", "id": call.span_id, "name": name, "input": arguments}
            answer = {"type": "tool_result", "tool_use_id": call.span_id, "content": result}
            yield build_transcript_line(
                "assistant", [request], start, message=replies[call.agent], **line_fields
            )
            yield build_transcript_line("user", [answer], end, **line_fields)


def compute_concord_metrics(session):
    result = Pipeline.from_environment().analyze(session)
    (concord,) = (protocol for protocol in result.protocols if protocol.name == "concord")
    return {metric.name: metric.value for metric in concord.metrics if metric.status == "scored"}


@pytest.mark.parametrize("convert", [to_events, to_deep_agents_trace, to_transcript])
def test_the_metrics_are_the_same(read_files, convert):
    run = parse_context(generate_session("s1", Scenario(concord_ending="SUCCESS", repairs=1)))
    expected = compute_concord_metrics(run)

    assert len(expected) > 15
    assert compute_concord_metrics(read_files(list(convert(run))).only_session) == expected
