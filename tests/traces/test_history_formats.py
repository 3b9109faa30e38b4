"""Turns, failures, skills and tokens in made-up histories of each format."""

import json

import pytest

from cognition_protocols.base.codes import get_code
from cognition_protocols.detection.skill_calls import get_skill_script_calls
from cognition_protocols.detection.skills import get_skill_uses
from cognition_protocols.session import Usage
from tests.traces.builders import EPOCH, build_maslab_event, build_transcript_line


def list_turns(session):
    return [(turn.input, turn.output) for turn in session.agent_calls]


def list_skill_uses(session):
    return sorted({(u.kind, u.skill) for u in get_skill_uses(session) if u.kind != "enabled"})


def list_warning_codes(session):
    return list(map(get_code, session.warnings))


@pytest.mark.parametrize(
    ("texts", "expected_turns"),
    [
        (["Q1", "A1", "Q2", "A2"], [("Q1", "A1"), ("Q2", "A2")]),
        (["Q1", "[Request interrupted by user]", "Q2", "A2"], [("Q1", None), ("Q2", "A2")]),
        (["Q1", "A1", "<task-notification>done", "A2"], [("Q1", "A2")]),
        (["Q1", "A1", "This session is being continued from a", "A2"], [("Q1", "A2")]),
        (["<command-name>/model", "<local-command-stdout>", "Q1", "A1"], [("Q1", "A1")]),
        (["Q1", "A1", "<command-name>/exit", "<local-command-stdout>"], [("Q1", "A1")]),
        (["Q1", "A1", "<command-name>/plan", "A2"], [("Q1", "A1"), ("<command-name>/plan", "A2")]),
        (["Q1", "A1", "Q2"], [("Q1", "A1"), ("Q2", None)]),
    ],
)
def test_each_request_starts_a_turn(read_files, texts, expected_turns):
    lines = [
        build_transcript_line("assistant" if text[0] == "A" else "user", text, time)
        for time, text in enumerate(texts)
    ]
    session = read_files(lines).only_session
    assert list_turns(session) == expected_turns
    assert session.output_text == [text for text in texts if text[0] == "A"][-1]
    answered_turns = {turn.span_id for turn in session.agent_calls if turn.output}
    assert {call.parent_span_id for call in session.llm_calls} == answered_turns


def build_rollout(*calls, listing=""):
    """Build a Codex rollout. Each of ``calls`` is a tool's name, arguments and output."""
    items = [
        {"type": "message", "role": "developer", "content": f"### Available skills\n{listing}"},
        {"type": "message", "role": "user", "content": "<task>Go</task>"},
    ]
    for index, (name, arguments, output) in enumerate(calls):
        call = {"call_id": f"c{index}", "name": name, "arguments": json.dumps(arguments)}
        items.append(call | {"type": "function_call"})
        items.append({"type": "function_call_output", "call_id": f"c{index}", "output": output})
    lines = [{"type": "session_meta", "payload": {"id": "s1"}}]
    lines += [{"type": "response_item", "payload": item} for item in items]
    return [line | {"timestamp": EPOCH + index} for index, line in enumerate(lines)]


@pytest.mark.parametrize(
    ("tool", "output", "is_failed"),
    [
        ("shell", '{"output": "", "metadata": {"exit_code": 2}}', True),
        ("shell_command", "Exit code: -1\nWall time: 1 seconds\nOutput:\n", True),
        ("exec_command", "Chunk ID: a\nProcess exited with code 1\nOutput:\n", True),
        ("exec_command", "Process exited with code 0\nOutput:\nExit code: 1\n", False),
        ("run_shell_command", "Output: no\nExit Code: 1", True),
        ("Bash", '{"exit_code": 1}', False),
    ],
)
def test_a_nonzero_exit_code_marks_a_command_as_failed(read_files, tool, output, is_failed):
    session = read_files(build_rollout((tool, {"command": "make"}, output))).only_session
    (call,) = session.tool_calls
    assert (call.failed, call.success) == (is_failed, not is_failed)
    assert session.input_text == "<task>Go</task>"


def test_a_command_in_codexs_log_records_fails_with_its_exit_code(read_files):
    attributes = {"event.name": "codex.tool_result", "conversation.id": "s1", "success": "true"}
    attributes |= {"tool_name": "shell", "output": "Exit code: 1\nOutput:\n"}
    logs = [{"resourceLogs": [{"scopeLogs": [{"logRecords": [{"attributes": attributes}]}]}]}]
    assert read_files(logs).only_session.tool_calls[0].failed


@pytest.mark.parametrize(("command_count", "is_failed"), [(1, True), (2, False)])
def test_a_codex_script_fails_if_its_commands_match_the_results(
    read_files, command_count, is_failed
):
    program = {"input": 'text(await tools.exec_command({cmd: "make"}));' * command_count}
    output = 'Script completed\nOutput:\n{"chunk_id":"a","exit_code":1,"output":""}'
    (call,) = read_files(build_rollout(("exec", program, output))).only_session.tool_calls
    assert call.failed == is_failed


def test_a_polled_codex_command_fails_with_its_process(read_files):
    rollout = build_rollout(
        ("exec_command", {"cmd": "make"}, "Process running with session ID 7\nOutput:\n"),
        ("write_stdin", {"session_id": 7}, "Process exited with code 2\nOutput:\n"),
    )
    assert read_files(rollout).only_session.tool_calls[0].failed


LISTING = """\
- planner: Plans. (file: C:/team/skills/main/SKILL.md)
- auditor: Audits. (file: C:/user/skills/main/SKILL.md)
- notes: Writes. (file: C:/team/skills/notes/SKILL.md)
"""


@pytest.mark.parametrize(
    ("command", "skill"),
    [
        ("cat C:/team/skills/main/SKILL.md", "planner"),
        (r"Get-Content -Raw C:\user\skills\main\SKILL.md", "auditor"),
        (r"get-content -LiteralPath .\skills\notes\SKILL.md | Select-Object -First 90", "notes"),
        (r"gc $env:USERPROFILE\skills\notes\SKILL.md -Encoding utf8", "notes"),
        (r"Set-Location C:\team\skills\notes; Get-Content SKILL.md", "notes"),
        (r"cmd /c type skills\notes\SKILL.md", "notes"),
        (["powershell.exe", "-Command", r"Get-Content C:\user\skills\main\SKILL.md"], "auditor"),
        (r"python C:\user\skills\main\scripts\check.py", "auditor"),
        (r"echo C:\team\skills\notes\SKILL.md", None),
    ],
)
def test_a_skill_is_identified_by_its_listed_path(read_files, command, skill):
    call = ("shell", {"command": command}, "Exit code: 0\nOutput:\nSteps.")
    session = read_files(build_rollout(call, listing=LISTING)).only_session
    assert list_skill_uses(session) == ([("activated", skill)] if skill else [])
    assert {script.skill for script in get_skill_script_calls(session)} <= {skill}


@pytest.mark.parametrize(
    "error",
    [
        "Get-Content : Cannot find path 'C:\\notes' because it does not exist.",
        "\x1b[31;1mGet-Content: \nLine |\n   2 | Get-Content\n     | Cannot find path 'C:\\notes'",
        "The system cannot find the file specified.",
    ],
)
def test_a_failed_read_on_windows_is_no_use(read_files, error):
    command = {"command": r"type C:\skills\notes\SKILL.md"}
    rollout = build_rollout(("shell", command, f"Exit code: 1\nOutput:\n{error}"), listing=LISTING)
    assert list_skill_uses(read_files(rollout).only_session) == [("attempted", "notes")]


def test_a_listing_without_paths_is_matched_by_front_matter(read_files):
    rollout = build_rollout(
        ("view", {"path": "/skills/main/SKILL.md"}, "1. ---\n2. name: planner\n3. ---"),
        ("shell", {"command": "sh /skills/main/scripts/a.sh"}, "Exit code: 0\nOutput:\n"),
        listing="- planner: Plans.",
    )
    assert list_skill_uses(read_files(rollout).only_session) == [("activated", "planner")]


def build_claude_logs(*records):
    log_records = [
        {
            "timeUnixNano": (EPOCH + index) * 10**9,
            "body": f"claude_code.{name}",
            "attributes": {"session.id": "s1", **attributes},
        }
        for index, (name, attributes) in enumerate(records)
    ]
    return [{"resourceLogs": [{"scopeLogs": [{"logRecords": log_records}]}]}]


REQUEST_RECORD = ("api_request", {"input_tokens": 5, "output_tokens": 1})
SKILL_RECORD = ("skill_activated", {"skill.name": "notes"})
TOOL_RECORD = ("tool_result", {"tool_name": "Skill", "tool_input": '{"skill": "notes"}'})


@pytest.mark.parametrize(
    ("records", "tool_count"),
    [([SKILL_RECORD, REQUEST_RECORD], 0), ([REQUEST_RECORD, SKILL_RECORD, TOOL_RECORD], 1)],
)
def test_claude_codes_skill_record_is_one_use(read_files, records, tool_count):
    session = read_files(build_claude_logs(*records)).only_session
    assert [(use.kind, use.skill) for use in get_skill_uses(session)] == [("activated", "notes")]
    assert len(session.tool_calls) == tool_count


def test_pi_counts_every_branch_and_its_own_calls(read_files):
    def build_reply(tokens):
        usage = {"input": tokens, "output": 1, "cacheWrite": 4, "cacheWrite1h": 3}
        return {"role": "assistant", "content": f"A{tokens}", "model": "m", "usage": usage}

    entries = [
        {"type": "session", "cwd": "/"},
        {"message": {"role": "user", "content": "Q1"}},
        {"message": build_reply(1)},
        {"type": "branch_summary", "usage": {"input": 20, "output": 2}},
        {"message": {"role": "user", "content": "Q2"}, "parentId": None},
        {"type": "custom_message", "content": "From an extension"},
        {"message": build_reply(2) | {"stopReason": "aborted"}},
    ]
    lines = [
        {"type": "message", "id": f"e{index}", "timestamp": EPOCH + index} | entry
        for index, entry in enumerate(entries)
    ]
    session = read_files(lines).only_session
    assert list_turns(session) == [("Q1", "A1"), ("Q2", "A2")]
    assert [(call.model, call.usage, call.failed) for call in session.llm_calls] == [
        ("m", Usage(5, 1, 0, 4, 3), False),
        ("m", Usage(20, 2), False),
        ("m", Usage(6, 1, 0, 4, 3), True),
    ]


@pytest.mark.parametrize(("is_complete", "codes"), [(True, []), (False, ["CallsMissing"])])
def test_pis_nested_tool_calls_are_no_model_calls(read_files, is_complete, codes):
    calls = [
        {"name": "read", "arguments": {"path": "/skills/notes/SKILL.md"}, "status": "ok"},
        {"name": "bash", "arguments": {"command": "make"}, "status": "error"},
    ]
    request = {"type": "toolCall", "id": "c1", "name": "codemode", "arguments": {}}
    nested = {"calls": calls, "complete": is_complete}
    messages = [
        {"role": "assistant", "content": [request]},
        {"role": "toolResult", "toolCallId": "c1", "content": "Done", "nestedCalls": nested},
    ]
    lines = [{"type": "session", "id": "s1", "timestamp": EPOCH, "cwd": "/"}]
    lines += [
        {"type": "message", "id": f"e{index}", "timestamp": EPOCH + index, "message": message}
        for index, message in enumerate(messages)
    ]
    session = read_files(lines).only_session
    statuses = {call.name: call.failed for call in session.tool_calls}
    assert statuses == {"codemode": False, "read": False, "bash": True}
    assert (len(session.llm_calls), list_warning_codes(session)) == (1, codes)
    assert list_skill_uses(session) == [("activated", "notes")]


def build_copilot_events(*events):
    start = ("session.start", {"sessionId": "s1", "selectedModel": "m"})
    return [
        {"type": kind, "data": data, "id": f"e{index}", "timestamp": EPOCH + index}
        for index, (kind, data) in enumerate([start, *events])
    ]


def build_shutdown(count, input_tokens, output_tokens):
    usage = {"inputTokens": input_tokens, "outputTokens": output_tokens}
    metrics = {"m": {"requests": {"count": count}, "usage": usage}}
    return "session.shutdown", {"modelMetrics": metrics}


@pytest.mark.parametrize("last_totals", [(1, 300, 5), (3, 401, 12)])
def test_copilots_totals_may_restart_or_continue_after_a_resume(read_files, last_totals):
    events = build_copilot_events(
        ("assistant.message", {"content": "A1", "outputTokens": 3}),
        ("assistant.message", {"content": "A2", "outputTokens": 4}),
        build_shutdown(2, 101, 7),
        ("session.resume", {}),
        ("assistant.message", {"content": "A3", "outputTokens": 5}),
        build_shutdown(*last_totals),
    )
    session = read_files(events).only_session
    assert [call.usage for call in session.llm_calls] == [Usage(50, 3), Usage(51, 4), Usage(300, 5)]
    assert list_warning_codes(session) == ["TokensUncertain"]


def test_a_copilot_fork_counts_only_its_own_calls(read_files):
    def build_turn(tokens):
        return [
            ("user.message", {"content": f"Q{tokens}"}),
            ("assistant.message", {"content": f"A{tokens}", "apiCallId": f"c{tokens}"}),
            ("session.usage_record", {"usage": {"inputTokens": tokens, "apiCallId": f"c{tokens}"}}),
        ]

    original = build_copilot_events(*build_turn(1))
    fork = build_copilot_events(*build_turn(1), *build_turn(2))
    fork[0]["data"] = {"sessionId": "fork", "startTime": EPOCH + 4}
    sessions = read_files(fork, original).sessions
    assert {session.id: list_prompt_tokens(session) for session in sessions} == {
        "s1": [("(main)", 1)],
        "fork": [("(main)", 2)],
    }


def test_copilots_chunks_compaction_and_slash_command(read_files):
    events = build_copilot_events(
        ("user.message", {"content": "/notes"}),
        ("skill.invoked", {"name": "notes", "trigger": "user-invoked"}),
        ("assistant.message", {"content": "", "apiCallId": "a"}),
        ("assistant.message", {"content": "A1", "apiCallId": "a", "chunkIndex": 1}),
        ("session.compaction_complete", {"compactionTokensUsed": {"inputTokens": 9}}),
    )
    session = read_files(events).only_session
    assert list_turns(session) == [("/notes", "A1")]
    assert [call.usage for call in session.llm_calls] == [None, Usage(9)]
    assert list_skill_uses(session) == [("activated", "notes")]


def test_copilots_file_export_has_spans_log_records_and_metrics(read_files):
    def build_usage(tokens):
        return {"gen_ai.conversation.id": "s1", "gen_ai.usage.input_tokens": tokens}

    span = {"traceId": "a" * 32, "spanId": "b" * 16, "startTime": [EPOCH, 500_000_000]}
    details = {"event.name": "gen_ai.client.inference.operation.details"}
    records = [
        span | {"attributes": build_usage(1) | {"gen_ai.operation.name": "chat"}},
        {"hrTime": [EPOCH + 1, 0], "attributes": build_usage(2) | details},
        {"type": "metric", "dataPoints": []},
    ]
    calls = read_files(records).only_session.llm_calls
    assert [(call.start, call.usage.prompt) for call in calls] == [(EPOCH + 0.5, 1), (EPOCH + 1, 2)]


def build_trajectory(name, *steps, **fields):
    steps = [{"source": "user", "message": f"Q {name}"}, *steps]
    return {"schema_version": "ATIF-v1.8", "agent": {"name": name}, "steps": steps, **fields}


def build_step(tokens, subagent=None, **fields):
    step = {"source": "agent", "message": f"A{tokens}"}
    step["metrics"] = {"prompt_tokens": tokens, "completion_tokens": 1} if tokens else None
    step["tool_calls"] = [{"tool_call_id": "c1", "function_name": "run", "arguments": {}}]
    result = {"source_call_id": "c1", "subagent_trajectory_ref": subagent and [subagent]}
    return step | {"observation": {"results": [result | {"content": f"R{tokens}"}]}} | fields


def list_prompt_tokens(session):
    return sorted((call.agent, call.usage.prompt) for call in session.llm_calls)


@pytest.mark.parametrize("is_embedded", [True, False])
def test_an_atif_subagent_joins_its_caller(read_files, is_embedded):
    reference = {"trajectory_id": "child"} if is_embedded else {"session_id": "child"}
    child = build_trajectory(
        "helper", build_step(1, is_copied_context=True), build_step(2), **reference
    )
    steps = build_step(1), build_step(3, reference)
    parent = build_trajectory("lead", *steps, session_id="s1")
    files = [[parent | {"subagent_trajectories": [child]}]] if is_embedded else [[child], [parent]]
    session = read_files(*files).only_session
    assert (session.id, session.labels, session.warnings) == ("s1", {"harness": "lead"}, [])
    assert list_prompt_tokens(session) == [("(main)", 1), ("(main)", 3), ("helper", 2)]
    assert sorted(call.output for call in session.tool_calls) == ["R1", "R2", "R3"]
    assert (session.input_text, session.output_text) == ("Q lead", "A3")
    assert list_warning_codes(read_files([parent]).only_session) == ["CallsMissing"]


def test_an_atif_continuation_joins_its_start(read_files):
    first = build_trajectory("a", build_step(1), session_id="s1", continued_trajectory_ref="b.json")
    second = build_trajectory(
        "a", build_step(1, is_copied_context=True), build_step(2), session_id="s1-cont-1"
    )
    second["agent"]["extra"] = {"continuation_index": 1}
    session = read_files([second], [first]).only_session
    assert list_turns(session) == [("Q a", "A1"), ("Q a", "A2")]
    assert (list_prompt_tokens(session), session.warnings) == ([("(main)", 1), ("(main)", 2)], [])
    assert list_warning_codes(read_files([first]).only_session) == ["CallsMissing"]


def test_an_atif_step_may_be_several_model_calls_or_none(read_files):
    steps = build_step(0, llm_call_count=0), build_step(10, llm_call_count=2)
    session = read_files([build_trajectory("a", *steps)]).only_session
    assert ([call.usage.prompt for call in session.llm_calls], len(session.tool_calls)) == (
        [5, 5],
        2,
    )
    assert list_warning_codes(session) == ["TokensUncertain"]


def test_nested_atif_subagents_in_their_own_files_join_the_outermost_caller(read_files):
    files = [
        [build_trajectory(f"a{n}", build_step(n, reference), session_id=f"s{n}")]
        for n, reference in [(3, None), (2, {"session_id": "s3"}), (1, {"session_id": "s2"})]
    ]
    session = read_files(*files).only_session
    assert (session.id, session.warnings) == ("s1", [])
    assert list_prompt_tokens(session) == [("(main)", 1), ("a2", 2), ("a3", 3)]


def test_atifs_final_metrics_replace_missing_step_metrics(read_files):
    totals = {"total_prompt_tokens": 8, "total_completion_tokens": 2, "total_cached_tokens": 4}
    trajectory = build_trajectory("a", build_step(0), build_step(0), final_metrics=totals)
    session = read_files([trajectory]).only_session
    assert [call.usage for call in session.llm_calls] == [Usage(4, 1, 2)] * 2


def test_only_the_trajectories_of_a_harbor_job_are_read(read_files, tmp_path):
    trial = tmp_path / "job/trial"
    (trial / "agent").mkdir(parents=True)
    (trial / "agent/trajectory.json").write_text(json.dumps(build_trajectory("a", build_step(1))))
    for name in ("../config.json", "../job.log", "result.json", "agent/output.txt"):
        (trial / name).write_text("not a trace")
    assert len(read_files(paths=["job"]).only_session.llm_calls) == 1


def test_an_opencode_2_export_has_selected_skills_and_compaction(read_files):
    tokens = {"input": 5, "output": 3, "reasoning": 2, "cache": {"read": 1, "write": 0}}
    messages = [
        {"type": "user", "text": "Q1", "skills": [{"id": "notes", "name": "Notes"}]},
        {"type": "skill", "skill": "planner"},
        {"type": "assistant", "content": [{"type": "text", "text": "A1"}], "tokens": tokens},
        {"type": "compaction", "tokens": tokens},
        {"type": "idle"},
    ]
    for index, message in enumerate(messages):
        message |= {"id": f"msg_{index}", "time": {"created": EPOCH + index}}
    session = read_files([{"info": {"id": "ses_1"}, "messages": messages}]).only_session
    assert (list_turns(session), session.warnings) == ([("Q1", "A1")], [])
    assert [call.usage for call in session.llm_calls] == [Usage(6, 5, 1)] * 2
    assert list_skill_uses(session) == [("activated", "notes"), ("activated", "planner")]


TIERED_FILES = {
    "MAS-Lab": [
        build_maslab_event("llm_call_start", "c1", 0),
        build_maslab_event("llm_call_end", "c1", 1, tokens_used={"service_tier": "flex"}),
    ],
    "Qwen Code": [
        {
            "type": "assistant",
            "sessionId": "s1",
            "message": {"parts": [{"text": "A1"}]},
            "usageMetadata": {"promptTokenCount": 1, "trafficType": "ON_DEMAND_FLEX"},
        }
    ],
    "opencode 2": [
        {
            "info": {"id": "ses_1"},
            "messages": [{"type": "assistant", "providerState": {"serviceTier": "flex"}}],
        }
    ],
}


@pytest.mark.parametrize("records", TIERED_FILES.values(), ids=TIERED_FILES)
def test_the_providers_tier_is_read(read_files, records):
    (call,) = read_files(records).only_session.llm_calls
    assert call.service_tier == "flex"
