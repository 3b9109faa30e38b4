import json

import pytest

from tests.detection.builders import (
    BULLET,
    LISTING,
    MANIFEST,
    SKILL,
    build_llm_call,
    build_system_message,
    build_tool_call,
    build_user_message,
    detect_concord,
    detect_evidence_kinds,
    to_parametrize_args,
    truncate_after,
)

USER_MESSAGE = build_user_message("Which fix?")
DEEP_AGENTS_LISTING = (
    f"## Skills System\n\n**Available Skills:**\n\n{BULLET}\n  -> Read `{MANIFEST}`"
)
XML_LISTING = (
    f"<available_skills>\n<skill>\n<name>\n{SKILL}\n</name>\n"
    "<description>A &amp; B</description>\n</skill>\n</available_skills>"
)
CODEX_LISTING = (
    f"<skills_instructions>\n### Available skills\n- {SKILL}: Settle. (file: {MANIFEST})\n"
    "### How to use skills\n- concord-other: no entry\n</skills_instructions>"
)
INJECTED_SKILL = f'<skill name="{SKILL}" path="{MANIFEST}">\n# Steps\n</skill>'

LISTED = {
    "MAS-Lab": [build_system_message(LISTING), USER_MESSAGE],
    "a bullet without a heading": [build_system_message(f"You can use:\n  * **{SKILL}**")],
    "CRLF": [build_system_message(LISTING.replace("\n", "\r\n"))],
    "Deep Agents blocks": [
        build_system_message(
            [{"type": "text", "text": t} for t in ("Be brief.", DEEP_AGENTS_LISTING)]
        )
    ],
    "parts": [{"role": "system", "parts": [{"type": "text", "content": LISTING}]}],
    "the developer role": [{"role": "developer", "content": LISTING}],
    "serialised by LangChain": {
        "messages": [
            [{"type": "constructor", "kwargs": {"type": "system", "content": DEEP_AGENTS_LISTING}}]
        ]
    },
    "a request body": {"system": LISTING, "messages": [USER_MESSAGE]},
    "a role that was dropped": [{"content": DEEP_AGENTS_LISTING}, USER_MESSAGE],
    "cut off": truncate_after([build_system_message(LISTING), USER_MESSAGE], "**: Se"),
    "encoded twice": json.dumps(json.dumps([build_system_message(LISTING)])),
    "a Python repr": repr([build_system_message(LISTING), USER_MESSAGE]),
    "instructions in front": f"{BULLET}\n\n{json.dumps([USER_MESSAGE])}",
    "cut instructions in front": truncate_after([{"content": DEEP_AGENTS_LISTING}], "**: Se")
    + f"\n\n{json.dumps([USER_MESSAGE])}",
    "plain text": f"Be brief.\n{LISTING}\nUser: which fix?",
    "Claude Code": [
        build_system_message(f"<skill_listing>\n- concord:{SKILL}: Settle.\n</skill_listing>")
    ],
    "Claude Code, names only": [
        build_system_message(f"<skill_listing>\n- {SKILL}\n- pdf\n</skill_listing>")
    ],
    "agentskills.io": [build_system_message(XML_LISTING)],
    "Codex": [{"role": "developer", "content": CODEX_LISTING}],
}
MENTIONED = {
    "pasted by the user": [build_system_message("Be brief."), build_user_message(LISTING)],
    "read from a file": [USER_MESSAGE, {"role": "tool", "content": DEEP_AGENTS_LISTING}],
    "said by the model": [USER_MESSAGE, {"role": "assistant", "content": XML_LISTING}],
    "a later message without a role": [USER_MESSAGE, {"content": LISTING}],
    "plain text without a heading": f"Should we install this?\n{BULLET}",
    "the user's turn in plain text": f"System: be brief.\nUser: look:\n{LISTING}",
    "a user message behind instructions": "Be brief.\n\n"
    + json.dumps([build_user_message(LISTING)]),
    "a user message that was cut off": truncate_after([build_user_message(LISTING)], "**: Se"),
    "prose": [build_system_message(f"Never use {SKILL} or **{SKILL}**.\n- {SKILL}: no")],
    "a memory file": [build_system_message(f"<agent_memory>\n{BULLET}\n</agent_memory>")],
    "another skill's body": [
        build_system_message(f'<activated_skill name="x">\n{BULLET}\n</activated_skill>')
    ],
    "a longer name": [build_system_message(f"- **my-{SKILL}**: no")],
    "another case": [build_system_message("- **Concord-initiator**: no")],
    "the prefix alone": [build_system_message("- **concord-**: no")],
    "a name after the listing": [
        build_system_message(XML_LISTING.replace(SKILL, "pdf") + f"<name>{SKILL}</name>")
    ],
    "a quoted injection": [build_user_message(f"What is this?\n{INJECTED_SKILL}")],
    "an injection in a tool's result": [
        build_user_message([{"type": "tool_result", "content": INJECTED_SKILL}])
    ],
}
INJECTED = {
    "MAS-Lab": build_system_message(
        f'Be brief.\n<activated_skill name="{SKILL}">\nSteps\n</activated_skill>'
    ),
    "Deep Agents": build_user_message(INJECTED_SKILL),
    "a slash command": build_user_message(
        f"<command-message>x</command-message>\n<command-name>/concord:{SKILL}</command-name>"
    ),
    "Claude Code": build_user_message(
        f"Base directory for this skill: /home/a b/skills/{SKILL}\n\n# Steps"
    ),
    "Claude Code on Windows": build_user_message(
        f"Base directory for this skill: C:\\skills\\{SKILL}\r\n"
    ),
    "Codex": build_user_message(
        f"<skill>\n<name>{SKILL}</name>\n<path>{MANIFEST}</path>\n</skill>"
    ),
}


@pytest.mark.parametrize("prompt", **to_parametrize_args(LISTED))
def test_a_listing_enables(prompt):
    finding = detect_concord(build_llm_call(prompt))
    assert finding.enabled_by_agent == {"lead": [SKILL]}
    assert (finding.enabled, finding.activated) == (True, False)
    assert finding.enabled_evidence == "system_prompt"


@pytest.mark.parametrize("prompt", **to_parametrize_args(MENTIONED))
def test_a_mention_is_not_evidence(prompt):
    assert detect_evidence_kinds(build_llm_call(prompt)) == []


@pytest.mark.parametrize("message", **to_parametrize_args(INJECTED))
def test_an_injection_activates(message):
    assert detect_evidence_kinds(build_llm_call([message, USER_MESSAGE])) == [("activated", SKILL)]


def test_adk_may_list_skills_only_in_a_tool_result():
    assert detect_evidence_kinds(build_tool_call("list_skills", {}, {"result": XML_LISTING})) == [
        ("enabled", SKILL)
    ]


def test_new_messages_are_attributed_to_the_first_call_that_has_them():
    history = [
        build_system_message("Be brief."),
        USER_MESSAGE,
        build_system_message(LISTING),
        build_user_message(INJECTED_SKILL),
        USER_MESSAGE,
    ]
    finding = detect_concord(*(build_llm_call(history[:length]) for length in range(2, 6)))
    assert [(e.kind, e.span_id) for e in finding.evidence] == [
        ("enabled", "s2"),
        ("activated", "s3"),
    ]


def test_agents_with_the_same_prompt_each_have_the_skill():
    prompt = [build_system_message(LISTING), USER_MESSAGE]
    finding = detect_concord(
        build_llm_call(prompt),
        build_llm_call(prompt, agent="api"),
        build_llm_call([USER_MESSAGE], agent="database"),
    )
    assert finding.agents_enabled == ["api", "lead"]
