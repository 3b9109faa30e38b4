"""Listings and skill tools that no dialect describes, and listings in a harness file."""

import pytest

from cognition_protocols.base.codes import has_code
from cognition_protocols.base.errors import InputError
from cognition_protocols.detection.harness_files import load_declarations
from cognition_protocols.results.skills import aggregate_skills
from tests.detection.builders import (
    LISTING,
    SKILL,
    build_call_session,
    build_llm_call,
    build_system_message,
    build_tool_call,
    build_user_message,
    to_parametrize_args,
)
from tests.harnesses.test_histories import get_pipeline
from tests.support.rules import check_rule, parse_rule

LAYOUTS = {
    "bullets": "Skills you can load:\n* pdf-tools - Reads PDFs.\n* notes - Takes notes.",
    "names only": "# Installed skills\n\n1. `pdf-tools`\n2. `notes`",
    "table": "## Skills\n| Name | Use |\n|---|---|\n| pdf-tools | Reads PDFs. |",
    "attributes": '<skill_catalog>\n<item id="pdf-tools" about="Reads PDFs."/>\n</skill_catalog>',
    "elements": "<skills>\n<entry>\n<name>pdf-tools</name>\n</entry>\n</skills>",
    "known element": "<available_skills>\n- pdf-tools: Reads PDFs.\n</available_skills>",
    "JSON": '{"skills": [{"name": "pdf-tools", "description": "Reads PDFs."}]}',
    "YAML": "skills:\n  - name: pdf-tools\n    description: Reads PDFs.",
    "headings": "# Skills\n## pdf-tools\nReads PDFs.",
    "one line": "Be brief. Available skills: pdf-tools, notes.",
    "paths": "Read a file first if it applies.\n- Reads PDFs (/opt/kit/pdf-tools/SKILL.md)",
    "sentence": "You have access to the following skills. Use them well.\n- pdf-tools: Reads PDFs.",
    "titles": "Available skills:\n1. PDF Tools: Reads PDFs.",
    "bold titles": "# Skills\nOpen one first.\n- **PDF Tools** - Reads PDFs.",
    "namespaces": "Installed skills:\n* pdf/tools - Reads PDFs.",
    "long introduction": "# Available skills\n" + "Read this with care.\n" * 12 + "- pdf-tools",
    "fields": "Skill: pdf-tools\nDescription: Reads PDFs.",
    "table without a heading": "| Skill | Use |\n|---|---|\n| pdf-tools | Reads PDFs. |",
    "Chinese": "可用技能:\n- pdf-tools: 读取文件",
    "other term": "Open one of these playbooks first:\n- pdf-tools: Reads PDFs.",
}
OTHER_TEXTS = {
    "persona": "Your skills:\n- python\n- problem-solving\n- writing: clear and short",
    "persona with titles": "You have the following skills:\n- Negotiation: calm and firm",
    "table about skills": "| Harness | Use |\n| Codex | It loads a skill. |\n| pi | The same. |",
    "prose": "You have strong analytical skills. Use the pdf-tools package.",
    "tools": "Tools:\n- web-search: Searches.\n\nGuidelines:\n- follow-up: ask once",
    "empty list": "Available skills: none",
    "later section": "# Skills\nNo skills are installed.\n# Tools\n- web-search: Searches.",
    "beside a known listing": f"{LISTING}\n# Team skills\n1. code-review: Ask Ann.",
}


def analyze_prompt(prompt, *tool_calls, declarations=()):
    call = build_llm_call([build_system_message(prompt), build_user_message("Go.")], "Done.")
    session = build_call_session(call, *tool_calls)
    session.declarations = declarations
    return get_pipeline().analyze(session)


def get_statuses(result):
    return {skill.name: (skill.listed, skill.used) for skill in result.skills}


@pytest.mark.parametrize("prompt", **to_parametrize_args(LAYOUTS))
def test_an_unknown_layout_makes_listing_and_use_unknown(prompt):
    result = analyze_prompt(prompt)
    assert get_statuses(result)["pdf-tools"] == (None, None)
    assert (result.listing_seen, result.use_seen) == (False, False)
    assert has_code(result.warnings, "ListingUnknown")


@pytest.mark.parametrize("prompt", **to_parametrize_args(OTHER_TEXTS))
def test_other_text_leaves_the_answer_known(prompt):
    result = analyze_prompt(prompt)
    assert (result.listing_seen, result.use_seen) == (True, True)
    assert not has_code(result.warnings, "ListingUnknown")


def test_a_protocol_in_an_unknown_layout_is_uncertain():
    result = analyze_prompt(f"Extras\n[{SKILL}] - Votes.")
    assert [protocol.name for protocol in result.protocols if protocol.uncertain] == ["concord"]


def test_totals_of_every_skill_exclude_a_session_with_an_unknown_layout():
    report = aggregate_skills([analyze_prompt(LISTING), analyze_prompt(LAYOUTS["table"])])
    assert {
        skill.name: (skill.sessions_listing_unknown, skill.sessions_use_unknown)
        for skill in report.skills
    } == {SKILL: (1, 1), "pdf-tools": (1, 1)}
    assert report.warning_codes == ["ListingUnknown"]


@pytest.mark.parametrize(
    ("prompt", "tool", "arguments"),
    [
        (LAYOUTS["table"], "open_playbook", {"title": "pdf-tools"}),
        ("Be brief.", "use_skill", {"name": "pdf-tools"}),
        ("Be brief.", "open_playbook", {"skill_name": "pdf-tools"}),
    ],
)
def test_an_unknown_tool_with_a_skills_name_is_reported(prompt, tool, arguments):
    (skill,) = analyze_prompt(prompt, build_tool_call(tool, arguments)).skills
    assert (skill.name, skill.listed, skill.used) == ("pdf-tools", None, None)
    assert skill.unknown_tools == [tool]


def test_a_known_load_is_a_use_in_an_unknown_layout():
    result = analyze_prompt(LAYOUTS["bullets"], build_tool_call("load_skill", {"name": "notes"}))
    assert get_statuses(result) == {"notes": (None, True), "pdf-tools": (None, None)}


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [
        (
            "listings: [{heading: 'Skills you can load:', entry: '* {skill} -', end: Rules}]",
            {"notes": (True, False), "pdf-tools": (True, False)},
        ),
        ("otherLists: ['Skills you can load:']", {}),
    ],
)
def test_a_harness_file_declares_a_list(tmp_path, declaration, expected):
    (path := tmp_path / "harness.yaml").write_text(declaration)
    prompt = f"{LAYOUTS['bullets']}\nRules\n* tone - Warm."
    result = analyze_prompt(prompt, declarations=load_declarations([path]))
    assert get_statuses(result) == expected
    assert (result.listing_seen, result.use_seen) == (True, True)


def test_a_declared_entry_needs_the_placeholder(tmp_path):
    (path := tmp_path / "harness.yaml").write_text("listings: [{heading: Skills, entry: '* x'}]")
    with pytest.raises(InputError, match=r"must contain \{skill\} exactly once"):
        load_declarations([path])


def test_a_rule_on_skills_is_unknown_in_an_unknown_layout():
    call = build_llm_call([build_system_message(LAYOUTS["table"]), build_user_message("Go.")])
    rule = parse_rule("when: {skills: [pdf-tools]}, maxCount: 0")
    assert check_rule(rule, build_call_session(call)).result.status == "unknown"
