import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cognition_protocols.detection import SessionSpans, SkillProtocolDetector
from cognition_protocols.detection.content_warnings import find_content_warnings
from cognition_protocols.detection.delegations import get_delegations
from cognition_protocols.detection.dialects import DIALECTS
from cognition_protocols.detection.skills import get_skill_uses
from tests.detection.builders import (
    LISTING,
    MANIFEST,
    SCRIPT,
    SKILL,
    build_call_session,
    build_error_result,
    build_llm_call,
    build_system_message,
    build_tool_call,
    build_user_message,
    detect_concord,
    detect_evidence_kinds,
    detect_script_calls,
    to_parametrize_args,
)

NAME_ARGUMENTS = {"name": SKILL}
READ = {"file_path": MANIFEST}
PROMPT_WITH_SYSTEM = [build_system_message("Be brief."), build_user_message("Hi")]
RUN = {"command": f"python3 {SCRIPT} status"}


def build_langchain_result(content, status):
    message = {"content": content, "type": "tool", "tool_call_id": "c1", "status": status}
    return {"output": {"lc": 1, "type": "constructor", "kwargs": message}, "kwargs": {}}


ACTIVATED = {
    "MAS-Lab": build_tool_call("activate_skill", NAME_ARGUMENTS),
    "a repeat": build_tool_call(
        "activate_skill", NAME_ARGUMENTS, {"already_activated": True, "error": None}
    ),
    "no result": build_tool_call("activate_skill", NAME_ARGUMENTS, None),
    "unload set to false": build_tool_call("activate_skill", NAME_ARGUMENTS | {"unload": False}),
    "single quotes": build_tool_call("activate_skill", repr(NAME_ARGUMENTS)),
    "encoded twice": build_tool_call("activate_skill", json.dumps(json.dumps(NAME_ARGUMENTS))),
    "a bare argument": build_tool_call("activate_skill", SKILL),
    "cut after the name": build_tool_call(
        "run_skill_script", f'{{"skill": "{SKILL}", "args": ["in'
    ),
    "cut before the quote": build_tool_call("activate_skill", f'{{"name": "{SKILL}'),
    "cut with a mark": build_tool_call("activate_skill", f'{{"name": "{SKILL}... [truncated]'),
    "cut in single quotes": build_tool_call("activate_skill", f"{{'name': '{SKILL}"),
    "cut before the name": build_tool_call(
        "run_skill_script", '{"stdin": "a', {"skill": SKILL, "exit_code": 0}
    ),
    "a dotted namespace": build_tool_call("skills.activate_skill", NAME_ARGUMENTS),
    "an MCP namespace": build_tool_call("mcp__skills__activate_skill", NAME_ARGUMENTS),
    "wrapped as keywords": build_tool_call(
        "activate_skill", {"args": [], "kwargs": NAME_ARGUMENTS}
    ),
    "a script that failed": build_tool_call(
        "run_skill_script", {"skill": SKILL}, {"ok": False, "exit_code": 2}
    ),
    "Deep Agents": build_tool_call("read_file", READ),
    "wrapped by LangChain": build_tool_call(
        "read_file",
        {"input_str": repr(READ), "inputs": READ},
        build_langchain_result("# Steps", "success"),
    ),
    "a wrapper that was cut": build_tool_call(
        "read_file", f'{{"input_str": "{READ!r}", "tags": ["se'
    ),
    "a shell": build_tool_call("execute", RUN),
    "a shell in lower case": build_tool_call("bash", RUN),
    "a shell in upper case": build_tool_call("Shell", RUN),
    "Cognition's other shell": build_tool_call("execute_bash", RUN),
    "a reading tool in lower case": build_tool_call("read", READ),
    "Claude Code": build_tool_call("Skill", {"skill": f"concord:{SKILL}"}, "Launching skill: x"),
    "a Windows path": build_tool_call("Read", {"file_path": f"C:\\skills\\{SKILL}\\SKILL.md"}),
    "a failing script in Bash": build_tool_call(
        "Bash", RUN, build_error_result("Exit code 2\nerror: no state")
    ),
    "ADK": build_tool_call("team_load_skill", {"skill_name": SKILL}),
    "early ADK": build_tool_call("load_skill", NAME_ARGUMENTS),
    "Codex": build_tool_call("shell", {"command": ["bash", "-lc", f"sed -n '1,200p' {MANIFEST}"]}),
    "Qwen Code": build_tool_call(
        "skill", {"skill": SKILL}, f'Skill "{SKILL}" is already loaded in context.'
    ),
    "opencode": build_tool_call("skill", NAME_ARGUMENTS),
    "opencode's read": build_tool_call("read", {"filePath": MANIFEST}),
    "Strands": build_tool_call("skills", {"skill_name": SKILL}, "If the file is not found, ask."),
    "Strands' read": build_tool_call("read", {"path": MANIFEST}),
    "Codex in a folder": build_tool_call(
        "exec_command", {"cmd": "cat SKILL.md", "workdir": f"/s/{SKILL}"}
    ),
}
ATTEMPTED = {
    "MAS-Lab": build_tool_call("activate_skill", NAME_ARGUMENTS, {"error": "no such skill"}),
    "no such script": build_tool_call("run_skill_script", {"skill": SKILL}, {"error": "not found"}),
    "a failed read": build_tool_call("read_file", READ, "Error: File not found"),
    "flagged by OpenLLMetry": build_tool_call(
        "read_file", READ, build_langchain_result("gone", "error")
    ),
    "flagged by OpenInference": build_tool_call(
        "read_file", READ, {"type": "tool", "data": build_error_result("gone")}
    ),
    "a policy": build_tool_call("execute", RUN, "Tool 'execute' is disabled by server policy."),
    "Claude Code": build_tool_call("Skill", {"skill": SKILL}, build_error_result("Unknown skill")),
    "a denied permission": build_tool_call(
        "Bash", RUN, build_error_result("Permission to use Bash has been denied.")
    ),
    "a missing script": build_tool_call(
        "Bash",
        RUN,
        build_error_result("Exit code 2\npython3: can't open file 'x': [Errno 2] No such file"),
    ),
    "ADK": build_tool_call("load_skill", {"skill_name": SKILL}, {"error_code": "SKILL_NOT_FOUND"}),
    "Strands": build_tool_call(
        "skills", {"skill_name": SKILL}, f"Skill '{SKILL}' not found. Available"
    ),
    "Strands' shell": build_tool_call(
        "shell", RUN, {"output": "", "error": "sh: 1: python3: not found", "exit_code": 127}
    ),
    "Qwen Code": build_tool_call(
        "skill", {"skill": SKILL}, f'Skill "{SKILL}" is disabled. Re-enable it.'
    ),
    "Gemini CLI": build_tool_call(
        "activate_skill", NAME_ARGUMENTS, "[Operation Cancelled] Reason: declined"
    ),
    "Codex": build_tool_call(
        "shell",
        {"command": ["cat", MANIFEST]},
        {"output": "cat: SKILL.md: No such file or directory", "metadata": {"exit_code": 1}},
    ),
}
UNRELATED_CALLS = {
    "unloading": build_tool_call("activate_skill", NAME_ARGUMENTS | {"unload": True}),
    "unloading in ADK": build_tool_call("unload_skill", {"skill_name": SKILL}),
    "browsing": build_tool_call("read_skill_file", {"skill": SKILL, "path": "SKILL.md"}),
    "a nested key": build_tool_call("activate_skill", {"options": NAME_ARGUMENTS, "name": "pdf"}),
    "a nested key, cut off": build_tool_call(
        "run_skill_script", f'{{"env": {{"skill": "{SKILL}"}}, "sk'
    ),
    "an argument of another script": build_tool_call(
        "run_skill_script", {"skill": "pdf", "args": [SKILL]}
    ),
    "another tool": build_tool_call("create_ticket", NAME_ARGUMENTS),
    "an MCP server's read_file": build_tool_call("drive_read_file", READ),
    "another file of the skill": build_tool_call("read_file", {"file_path": SCRIPT}),
    "writing the skill": build_tool_call("write_file", READ | {"content": "x"}),
}


@pytest.mark.parametrize("span", **to_parametrize_args(ACTIVATED))
def test_a_call_activates_and_so_enables(span):
    finding = detect_concord(span)
    assert finding.activated_by_agent == finding.enabled_by_agent == {"lead": [SKILL]}
    assert (finding.enabled, finding.activated, finding.enabled_evidence) == (
        True,
        True,
        "activation",
    )


@pytest.mark.parametrize("span", **to_parametrize_args(ATTEMPTED))
def test_a_refused_call_is_only_an_attempt(span):
    finding = detect_concord(span)
    assert [(e.kind, e.skill) for e in finding.evidence] == [("attempted", SKILL)]
    assert (finding.enabled, finding.activated, detect_script_calls(span)) == (False, False, [])


@pytest.mark.parametrize("span", **to_parametrize_args(UNRELATED_CALLS))
def test_other_calls_are_not_evidence(span):
    assert detect_evidence_kinds(span) == []


@pytest.mark.parametrize(
    "request_fields",
    [
        {"tool_calls": [{"id": "c1", "name": "execute", "arguments": RUN}]},
        {"tool_calls": [{"function": {"name": "execute", "arguments": json.dumps(RUN)}}]},
        {"parts": [{"type": "tool_call", "name": "execute", "arguments": RUN}]},
    ],
)
def test_a_request_is_an_attempt_unless_a_tool_ran_it(request_fields):
    message = {"role": "assistant", **request_fields}
    for call in (
        build_llm_call([build_user_message("Go")], [message]),
        build_llm_call([build_user_message("Go"), message]),
    ):
        assert detect_evidence_kinds(call) == [("attempted", SKILL)]
        assert detect_evidence_kinds(call, build_tool_call("execute", RUN)) == [
            ("activated", SKILL)
        ]


@pytest.mark.parametrize(("is_executed", "expected"), [(True, []), (False, [("attempted", SKILL)])])
def test_a_request_starts_in_the_directory_of_earlier_calls(is_executed, expected):
    directory = f"/skills/{SKILL}"
    # The last `cd` decides the directory, although it repeats an earlier request.
    lines = ["cd /tmp", f"cd {directory}", "cd /tmp"]
    lines += ["cat SKILL.md"] if is_executed else [f"cd {directory}", "cat SKILL.md"]
    spans = []
    for line in lines:
        request = {"name": "Bash", "arguments": {"command": line}}
        message = {"role": "assistant", "content": "", "tool_calls": [request]}
        spans += [build_llm_call("Go on.", [message]), build_tool_call("Bash", {"command": line})]
    assert detect_evidence_kinds(*(spans if is_executed else spans[:-1])) == expected


def test_evidence_lists_the_first_span_and_uses_list_every_call():
    spans = [
        build_llm_call([build_system_message(LISTING)]),
        build_tool_call("activate_skill", NAME_ARGUMENTS),
    ] * 50
    finding = detect_concord(*spans)
    assert [(e.kind, e.agent, e.span_id, e.rule) for e in finding.evidence] == [
        ("enabled", "lead", "s1", "available_skills"),
        ("activated", "lead", "s2", "activate_skill"),
    ]
    assert finding.enabled_evidence == "system_prompt"
    assert len(get_skill_uses(build_call_session(*spans))) == 51


@pytest.mark.parametrize("prefixes", [(), ("",)])
def test_a_detector_needs_a_prefix(prefixes):
    with pytest.raises(ValueError, match="prefix"):
        SkillProtocolDetector("vote", *prefixes)


def test_session_spans_finds_owners_by_edge_then_by_ancestor():
    spans = SessionSpans.of(
        {
            "agent_spans": [{"spanId": "a", "agentName": "lead"}],
            "llm_spans": [{"spanId": "m", "parentSpanId": "a"}],
            "tool_calls": [
                {"parentSpanId": "m"},
                {"parentSpanId": "a", "agentName": "api"},
                {"parentSpanId": "gone"},
            ],
        }
    )
    assert spans.owner == {"a": "lead"}
    assert [spans.agent_of(span) for span in spans.tools] == ["lead", "api", "unknown"]


@pytest.mark.parametrize(
    ("spans", "expected_prefix"),
    [
        (
            [build_llm_call(None), build_tool_call("read_file", "(no content recorded)")],
            "no prompt or tool content",
        ),
        ([build_llm_call(None), build_tool_call("read_file", READ)], "no prompt was"),
        (
            [build_llm_call(PROMPT_WITH_SYSTEM), build_tool_call("read_file", None)],
            "no tool arguments",
        ),
        (
            [
                build_llm_call(
                    PROMPT_WITH_SYSTEM, [{"tool_calls": [{"name": "read_file", "args": READ}]}]
                )
            ],
            "only model calls",
        ),
        (
            [build_llm_call([build_user_message("Hi")]), build_tool_call("read_file", READ)],
            "no system prompt",
        ),
        ([build_llm_call("Hi")], "no system prompt"),
    ],
)
def test_missing_content_gives_a_warning(spans, expected_prefix):
    (warning,) = find_content_warnings(build_call_session(*spans))
    assert warning.startswith(expected_prefix)


@pytest.mark.parametrize("prompt", [PROMPT_WITH_SYSTEM, "System: Be brief.\nUser: Hi", LISTING])
def test_one_call_with_a_system_prompt_is_enough(prompt):
    assert (
        find_content_warnings(
            build_call_session(
                build_llm_call("Hi"), build_llm_call(prompt), build_tool_call("read_file", READ)
            )
        )
        == []
    )


@pytest.mark.parametrize(
    ("name", "arguments", "result"),
    [
        ("delegate_to_db_team", {"task": "Why?"}, "Lag."),
        ("db_team", {"request": "Why?"}, {"result": "Lag."}),
        ("Task", {"subagent_type": "db-team", "description": "Ask", "prompt": "Why?"}, "Lag."),
        (
            "task",
            {"subagent_type": "db-team", "description": "Why?"},
            {"update": {"messages": [{"type": "tool", "data": {"content": "Lag."}}]}},
        ),
    ],
)
def test_a_delegation_reads_the_same_in_each_harness(name, arguments, result):
    spans = [
        build_tool_call(name, arguments, result),
        build_llm_call("Why?", agent="db-team"),
        build_tool_call("search", "db"),
    ]
    actual = [
        (d.caller, d.callee, d.request, d.reply)
        for d in get_delegations(build_call_session(*spans))
    ]
    assert actual == [("lead", "db-team", "Why?", "Lag.")]


TOOLS = [entry for dialect in DIALECTS.values() for entry in dialect.tools]
KEYS = sorted(
    {key for entry in TOOLS for key in entry.subject_keys + entry.detail_keys}
    | {"args", "kwargs", "input_str", "stdin", "exit_code", "stdout", "status", "type", "content"}
    | {"role", "parts", "tool_calls", "function", "messages", "update", "data", "metadata"}
)
PAYLOADS = st.recursive(
    st.none()
    | st.floats()
    | st.sampled_from([True, "tool", "error", "pdf", "python skills/a/b.py"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)


@given(PAYLOADS, PAYLOADS)
def test_arbitrary_payloads_do_not_break_detection(payload, result):
    spans = [
        build_llm_call(payload, result),
        *(build_tool_call(entry.name, payload, result) for entry in TOOLS),
    ]
    assert detect_evidence_kinds(*spans, build_tool_call("activate_skill", NAME_ARGUMENTS)) == [
        ("activated", SKILL)
    ]
    assert all(d.caller == "lead" for d in get_delegations(build_call_session(*spans)))
