"""The listings, loads and refusals of Pydantic AI, Agent Framework, CrewAI and OpenHands."""

import json

import pytest

from cognition_protocols.results.skills import aggregate_skills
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
    detect_evidence_kinds,
    detect_script_calls,
    to_parametrize_args,
)
from tests.harnesses.test_histories import get_pipeline, read_single_session

ENABLED, ACTIVATED, ATTEMPTED = ((kind, SKILL) for kind in ("enabled", "activated", "attempted"))
QUESTION = build_user_message("Pick a day.")
# By file, the values that expected.json only describes: the agents, and the refused skills.
CASES = {
    "crew-always-on.json": (["lead"], []),
    "crew-failed.json": (["lead"], ["concord-receiver"]),
    "crew-unused.json": (["lead"], []),
    "lg-nodes.json": (["helper", "lead"], []),
    "maf-approved.json": (["lead"], []),
    "maf-responses.json": (["lead"], []),
    "oh-load.json": (["(main)"], []),
    "pyd-builtin-load.json": (["lead"], []),
    "pyd-failed.json": (["lead"], ["concord-receiver"]),
    "pyd-unused.json": (["lead"], []),
    "smol-one-stream.json": (["lead"], []),
}


@pytest.mark.parametrize("name", CASES)
def test_recorded_framework_has_its_expected_values(recorded_data, name):
    directory = recorded_data.parent / "cases/frameworks"
    expected = json.loads((directory / "expected.json").read_text())[name]
    session = read_single_session(directory / name)
    result = get_pipeline().analyze(session)

    actual = result.counts.model_dump(by_alias=True) | {
        "sessions": 1,
        "skillsListed": [skill.name for skill in result.skills if skill.listed],
        "skillsUsed": [skill.name for skill in result.skills if skill.used],
        "protocolsEnabled": result.protocols_enabled,
        "protocolsActivated": result.protocols_activated,
    }
    del expected["fault"]
    assert {key: actual[key] for key in expected} == expected
    assert (result.listing_seen, result.use_seen) == (True, True)
    assert None not in [skill.used for skill in result.skills]
    agents = sorted({call.agent for call in session.calls})
    failed = [skill.name for skill in aggregate_skills([result]).skills if skill.sessions_failed]
    assert (agents, failed) == CASES[name]


ELEMENT = f'<skill name="{SKILL}">\nVotes.\n</skill>'
PROMPTS = {
    "deferred capabilities": (
        f'<pyai:context id="capability:deferred_capabilities">\nText:\n- {SKILL}: Votes.\n'
        "</pyai:context>\n- concord-receiver: not in the list",
        [ENABLED],
    ),
    "deferred capabilities without an element": (
        f"The following capabilities are deferred:\n- {SKILL}\n\n- concord-receiver: not listed",
        [ENABLED],
    ),
    "named elements": (f"<available_skills>\nText.\n\n{ELEMENT}\n</available_skills>", [ENABLED]),
    "name with a directory": (
        f'<available_skills>\n<skill name="org/{SKILL}">\nVotes.\n</skill>\n</available_skills>',
        [ENABLED],
    ),
    "always on": (
        f'<skills>\n<skill name="{SKILL}">\nVotes.\n\nAsk each agent.\n</skill>\n</skills>',
        [ENABLED, ACTIVATED],
    ),
    "same element without instructions": (f"<skills>\n{ELEMENT}\n\n</skills>", [ENABLED]),
    "repository context": (f"[BEGIN context from [{SKILL}]]\nAsk.\n[END Context]", [ACTIVATED]),
}


@pytest.mark.parametrize(("prompt", "expected"), **to_parametrize_args(PROMPTS))
def test_system_prompt_lists_or_injects_a_skill(prompt, expected):
    call = build_llm_call([build_system_message(prompt), QUESTION])
    assert detect_evidence_kinds(call) == expected


def test_a_keyword_trigger_activates_a_skill():
    text = (
        "Vote.\n<EXTRA_INFO>\nThe following information has been included based on a keyword "
        f'match for "vote".\nText.\n\nSkill location: {MANIFEST}\nAsk.\n</EXTRA_INFO>'
    )
    assert detect_evidence_kinds(build_llm_call([build_user_message(text)])) == [ACTIVATED]


NAME = {"skill_name": SKILL}
CALLS = {
    "capability": ("load_capability", {"id": SKILL}, "Loaded.", ACTIVATED),
    "unknown capability": ("load_capability", {"id": SKILL}, "No capability found.", ATTEMPTED),
    "repeated load": (
        "load_capability",
        {"id": SKILL},
        build_error_result(f"Capability '{SKILL}' is already being loaded."),
        ACTIVATED,
    ),
    "not available": ("load_skill", NAME, f"Skill '{SKILL}' is not available.", ATTEMPTED),
    "renamed loader": ("load_skill_2", NAME, "Ask each agent.", ACTIVATED),
    "unknown skill": ("invoke_skill", {"name": SKILL}, f"Unknown skill '{SKILL}'.", ATTEMPTED),
    "unquoted name": ("load_skill", NAME, f"The skill {SKILL} does not exist", ATTEMPTED),
    "JSON refusal": ("load_skill", NAME, {"success": False, "message": "No."}, ATTEMPTED),
    "denied": ("load_skill", NAME, "The tool call was denied.", ATTEMPTED),
    "hook": ("load_skill", NAME, "Tool execution blocked by hook. Tool: load_skill", ATTEMPTED),
    "limit": ("load_skill", NAME, "Tool 'load_skill' has reached its usage limit of 1", ATTEMPTED),
    "rejected": ("invoke_skill", {"name": SKILL}, "Action rejected: not now", ATTEMPTED),
    "Agno": ("get_skill_instructions", NAME, "Ask each agent.", ACTIVATED),
    "instructions": ("load_skill", NAME, "Use this skill if a vote is not available.", ACTIVATED),
    "missing script": (
        "run_skill_script",
        NAME | {"script_name": "a.py"},
        f"Script 'a.py' not found in skill '{SKILL}'.",
        ATTEMPTED,
    ),
    "view": ("file_editor", {"command": "view", "path": MANIFEST}, "Ask.", ACTIVATED),
    "create": ("file_editor", {"command": "create", "path": MANIFEST}, "Created.", None),
    "resource": ("read_skill_resource", NAME | {"resource_name": "a.md"}, "Text.", None),
}


@pytest.mark.parametrize(("tool", "arguments", "result", "expected"), **to_parametrize_args(CALLS))
def test_tool_call_is_a_load_or_a_refusal(tool, arguments, result, expected):
    evidence = detect_evidence_kinds(build_tool_call(tool, arguments, result))
    assert evidence == ([expected] if expected else [])


SCRIPT_ARGUMENTS = NAME | {"script_name": "scripts/concord_initiator.py", "args": ["status"]}


@pytest.mark.parametrize(
    ("tool", "arguments", "result", "exit_code", "stdout"),
    [
        ("run_skill_script", SCRIPT_ARGUMENTS, '{"ok": false}', None, '{"ok": false}'),
        ("run_skill_script", SCRIPT_ARGUMENTS, "no\n\nScript exited with code 2", 2, "no"),
        ("run_command", {"command": f"{SCRIPT} status"}, "[stdout]\nno\n[exit code: 2]", 2, "no"),
        ("run_command", {"command": f"{SCRIPT} status"}, "[stdout]\nyes", 0, "yes"),
    ],
)
def test_script_result_is_parsed(tool, arguments, result, exit_code, stdout):
    (call,) = detect_script_calls(build_tool_call(tool, arguments, result))
    assert (call.script, call.args) == ("concord_initiator.py", ("status",))
    assert (call.exit_code, call.stdout) == (exit_code, stdout)


REQUEST = {"role": "assistant", "tool_calls": [{"id": "1", "name": "load_skill", "args": NAME}]}
HISTORY = [
    build_system_message(LISTING),
    QUESTION,
    REQUEST,
    {"role": "tool", "tool_call_id": "1", "content": "Text."},
]
REQUESTS = {
    "replayed from an earlier session": ([build_llm_call(HISTORY, "Friday.")], False, []),
    "awaiting approval": ([build_llm_call(HISTORY[:2], [REQUEST])], None, []),
    "blocked": (
        [build_llm_call(HISTORY[:2], [REQUEST]), build_llm_call(HISTORY, "Friday.")],
        False,
        ["lead"],
    ),
}


@pytest.mark.parametrize(("calls", "used", "agents_failed"), **to_parametrize_args(REQUESTS))
def test_only_a_blocked_request_is_a_failure(calls, used, agents_failed):
    session = build_call_session(build_tool_call("get_date", {"zone": "UTC"}), *calls)
    (skill,) = get_pipeline().analyze(session).skills
    assert (skill.used, skill.agents_failed) == (used, agents_failed)
