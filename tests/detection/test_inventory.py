import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.results.skills import aggregate_skills
from tests.detection.builders import (
    BULLET,
    SKILL,
    build_call_session,
    build_error_result,
    build_llm_call,
    build_system_message,
    build_tool_call,
    build_user_message,
    to_parametrize_args,
)

# Each entry has 40 characters including its line break, which is 10 tokens.
PDF = "- **pdf**: Fills in forms".ljust(39, ".") + "\n"
CSV = "- **csv**: Reads tables".ljust(39, ".") + "\n"
LISTING_MESSAGE = build_system_message(f"## Available Skills\n\n{PDF}{CSV}")
LISTED = build_llm_call([LISTING_MESSAGE, build_user_message("Hi")])
PLAIN = build_llm_call([build_system_message("Be brief."), build_user_message("Hi")])
LOAD = build_tool_call("activate_skill", {"name": "pdf"})


def analyze_spans(*spans):
    return Pipeline.from_environment().analyze(build_call_session(*spans))


def get_skills(*spans):
    return {skill.name: skill for skill in analyze_spans(*spans).skills}


PROMPTS = {
    "advice in bold": ("- **Tone**: warm\n- **length**: short", []),
    "advice after the listing": (
        f"{LISTING_MESSAGE['content']}## Rules\n- **brevity**: yes",
        ["csv", "pdf"],
    ),
    "advice with no heading": (
        f"{LISTING_MESSAGE['content']}Mind:\n- **Tone**: warm",
        ["csv", "pdf"],
    ),
    "advice after an empty one": ("## Skills System\nNone yet.\n## Tools\n- **ls**: lists", []),
    "a description of two lines": (f"## Available Skills\n{PDF}More.\n{CSV}", ["csv", "pdf"]),
    "groups": (f"## Available Skills\n### Files\n{PDF}### Data\n{CSV}", ["csv", "pdf"]),
    "a name in capitals": ("## Available Skills\n- **PDF**: forms", ["PDF"]),
    "introduced in other words": (f"You can load these skills:\n{PDF}", ["pdf"]),
    "beside a protocol's": (f"{PDF}{BULLET}\nMind:\n- **tone**: warm", [SKILL, "pdf"]),
}


@pytest.mark.parametrize(("prompt", "names"), **to_parametrize_args(PROMPTS))
def test_not_every_list_in_bold_is_a_listing(prompt, names):
    assert (
        list(get_skills(build_llm_call([build_system_message(prompt), build_user_message("Hi")])))
        == names
    )


def test_a_call_shows_that_a_bare_list_is_a_listing():
    bare = build_llm_call([build_system_message(PDF + CSV), build_user_message("Hi")])
    assert get_skills(bare) == {}
    assert [skill.listed for skill in get_skills(bare, LOAD).values()] == [True, True]


def test_built_in_harness_commands_are_not_skills():
    commands = [
        build_user_message(f"<command-name>/{name}</command-name>") for name in ("clear", "pdf")
    ]
    skills_by_name = get_skills(build_llm_call([LISTING_MESSAGE, *commands]))
    assert {name: skill.used for name, skill in skills_by_name.items()} == {
        "csv": False,
        "pdf": True,
    }


STATES = {
    "unused": ([LISTED], (True, False, [])),
    "used": ([LISTED, LOAD], (True, True, [])),
    "refused": ([LISTED, LOAD | {"toolOutput": build_error_result("no")}], (True, False, ["lead"])),
    "loaded without any listing": ([PLAIN, LOAD], (None, True, [])),
    "read without any listing": (
        [PLAIN, build_tool_call("read_file", {"path": "/skills/pdf/SKILL.md"})],
        (False, True, []),
    ),
    "no system prompt": ([build_llm_call([build_user_message("Hi")]), LOAD], (None, True, [])),
    "a prompt that was cut": (
        [build_llm_call('[{"role": "system", "content": "Be'), LOAD],
        (None, True, []),
    ),
    "only another agent's prompt": ([PLAIN, LOAD | {"agentName": "db"}], (None, True, [])),
    "lost arguments": ([LISTED, build_tool_call("activate_skill", None)], (True, None, [])),
    "an unknown tool": ([LISTED, build_tool_call("playbook", {"title": "pdf"})], (True, None, [])),
    "a mention": ([LISTED, build_tool_call("send", {"text": "the pdf"})], (True, False, [])),
}


@pytest.mark.parametrize(("spans", "state"), **to_parametrize_args(STATES))
def test_unrecorded_skill_state_is_unknown(spans, state):
    skill = get_skills(*spans)["pdf"]
    assert (skill.listed, skill.used, skill.agents_failed) == state


XML = "<skill><name>pdf</name><description>".ljust(58, ".") + "</description></skill>"
PARTIAL_PROMPT = {"promptIsWhole": False}
COSTS = {
    "one call": ([LISTED], 10),
    "each call of a conversation": (
        [
            LISTED,
            build_llm_call([LISTING_MESSAGE, build_user_message("Hi"), build_user_message("More")]),
            LISTED,
        ],
        30,
    ),
    "each agent": ([LISTED, LISTED | {"agentName": "db"}], 20),
    "no call without it": ([PLAIN, LISTED, PLAIN], 10),
    "a history of what was added": (
        [LISTED | PARTIAL_PROMPT, build_llm_call([build_user_message("More")]) | PARTIAL_PROMPT],
        20,
    ),
    "not the text that follows": (
        [build_llm_call([build_system_message(f"## Available Skills\n{PDF}Be brief.")])],
        10,
    ),
    "an element": (
        [build_llm_call([build_system_message(f"<available_skills>{XML}</available_skills>")])],
        20,
    ),
    "the calls after a tool's listing": (
        [
            PLAIN,
            build_tool_call("list_skills", {}, f"<available_skills>{XML}</available_skills>"),
            PLAIN,
        ],
        20,
    ),
}


@pytest.mark.parametrize(("spans", "tokens"), **to_parametrize_args(COSTS))
def test_an_entry_costs_tokens_in_each_call_that_carries_it(spans, tokens):
    assert get_skills(*spans)["pdf"].listing_tokens == tokens


def test_totals_count_unknown_sessions_separately():
    stored_without = analyze_spans(LISTED).model_copy(update={"skills": None})
    report = aggregate_skills(
        [
            analyze_spans(LISTED, LOAD),
            analyze_spans(LISTED, build_tool_call("playbook", {"title": "pdf"})),
            analyze_spans(LISTED, build_tool_call("activate_skill", None)),
            analyze_spans(PLAIN),
            analyze_spans(LOAD),
            analyze_spans(build_llm_call(None)),
            stored_without,
        ]
    )
    assert [
        (
            totals.name,
            (totals.sessions_listed, totals.sessions_listing_unknown),
            (totals.sessions_used, totals.sessions_use_unknown),
            totals.listing_tokens,
        )
        for totals in report.skills
    ] == [("csv", (3, 3), (0, 3), 30), ("pdf", (3, 3), (2, 4), 30)]
    assert [warning[:40] for warning in report.warnings] == [
        "in 1 session, the stored report does not",
        "in 2 sessions, no listing or whole syste",
        "in 2 sessions, tool calls or their argum",
        "in 1 session, the unknown tool 'playbook",
    ]


def test_a_count_that_is_unknown_in_every_session_is_none():
    (unlisted,) = aggregate_skills([analyze_spans(LOAD)]).skills
    assert (unlisted.sessions_listed, unlisted.listing_tokens) == (None, None)
    unknown_use = aggregate_skills(
        [analyze_spans(LISTED, build_tool_call("activate_skill", None))]
    ).skills
    assert [totals.sessions_used for totals in unknown_use] == [None, None]
