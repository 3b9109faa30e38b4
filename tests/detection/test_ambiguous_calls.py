import pytest

from cognition_protocols.detection import SkillProtocolDetector
from tests.detection.builders import (
    LISTING,
    MANIFEST,
    SCRIPT,
    SKILL,
    build_call_context,
    build_llm_call,
    build_system_message,
    build_tool_call,
    build_user_message,
    detect_concord,
    to_parametrize_args,
)

LISTED = build_llm_call([build_system_message(LISTING), build_user_message("Hi")])
AMBIGUOUS_CALLS = {
    "an argument": build_tool_call("playbook", {"title": SKILL}),
    "a bare argument": build_tool_call("playbook", SKILL),
    "a nested one": build_tool_call("playbook", {"options": {"titles": ["pdf", SKILL]}}),
    "one that is encoded again": build_tool_call(
        "playbook", {"options": f'{{"title": "{SKILL}"}}', "n": 1}
    ),
    "a plugin's": build_tool_call("playbook", {"title": f"concord:{SKILL}"}),
    "cut off": build_tool_call("playbook", f'{{"title": "{SKILL}", "reason": "To set'),
    "a known tool's unknown argument": build_tool_call("load_skill", {"id": SKILL}),
    "the path of its instructions": build_tool_call("view", {"where": MANIFEST}),
    "a command that runs its script": build_tool_call(
        "console", {"command": f"python {SCRIPT} status"}
    ),
    "a name with a sign": build_tool_call("playbook", {"title": f"${SKILL}"}),
    "an address": build_tool_call("fetch", {"uri": f"skill://{SKILL}"}),
    "a container": build_tool_call("Bash", {"command": f"docker exec box python {SCRIPT} status"}),
    "an inline program": build_tool_call(
        "Bash", {"command": f"python -c 'print(*open(\"{MANIFEST}\"))'"}
    ),
    "an unknown reader": build_tool_call(
        "shell", {"command": ["bash", "-lc", f"awk 'NR<99' {MANIFEST}"]}
    ),
    "a Windows path": build_tool_call(
        "shell", {"command": rf"Select-String . C:\skills\{SKILL}\SKILL.md"}
    ),
    "a tool for each skill": build_tool_call("concord_initiator", {}),
}
UNAMBIGUOUS_CALLS = {
    "a mention": build_tool_call("send", {"text": f"Use {SKILL}, see {MANIFEST}"}),
    "a longer name": build_tool_call("playbook", {"title": f"{SKILL}-notes"}),
    "a branch": build_tool_call("checkout", {"branch": "concord-fix"}),
    "another skill": build_tool_call("playbook", {"title": "pdf"}),
    "a result": build_tool_call("search", {"query": "skills"}, SKILL),
    "browsing": build_tool_call("read_skill_file", {"skill": SKILL, "path": "notes.md"}),
    "unloading": build_tool_call("unload_skill", {"skill_name": SKILL}),
    "a search": build_tool_call("Grep", {"pattern": SKILL}),
    "a subagent of that name": build_tool_call("Task", {"subagent_type": SKILL, "prompt": "Go"}),
    "a copy": build_tool_call(
        "Bash", {"command": f"mkdir -p x && cp {MANIFEST} {SCRIPT} x && git add {SCRIPT}"}
    ),
    "a command's mention": build_tool_call(
        "Bash", {"command": f"echo {MANIFEST}; wc -l {MANIFEST}"}
    ),
    "another skill's wildcard": build_tool_call("Bash", {"command": "cat /skills/pdf-*/SKILL.md"}),
    "a handover": build_tool_call("delegate_to_db", {"task": SKILL}),
    "another skill's argument": build_tool_call(
        "run_skill_script", {"skill": "pdf", "args": [SKILL]}
    ),
}


@pytest.mark.parametrize("listing", [[], [LISTED]], ids=["unlisted", "listed"])
@pytest.mark.parametrize("span", **to_parametrize_args(AMBIGUOUS_CALLS))
def test_an_ambiguous_call_gives_a_warning_and_no_activation(span, listing):
    finding = detect_concord(*listing, span)
    assert (finding.enabled, finding.activated) == (bool(listing), False)
    assert finding.agents_uncertain == ["lead"]
    (warning,) = finding.warnings
    assert warning.startswith(f"the tool '{span['toolName']}' was called with the skill '{SKILL}'")


@pytest.mark.parametrize("span", **to_parametrize_args(UNAMBIGUOUS_CALLS))
def test_other_calls_are_not_ambiguous(span):
    finding = detect_concord(LISTED, span)
    assert (finding.agents_uncertain, finding.warnings) == ([], [])


def test_a_request_counts_where_the_tool_has_no_record_of_its_arguments():
    request = build_llm_call(
        "Hi", [{"tool_calls": [{"name": "playbook", "args": {"title": SKILL}}]}]
    )
    for spans in ([request], [request, build_tool_call("playbook", None)]):
        assert "'playbook'" in detect_concord(*spans).warnings[0]


def test_uncertainty_is_tracked_per_agent():
    calls = [build_tool_call("playbook", SKILL, agent=agent) for agent in ("lead", "db")]
    loaded = build_tool_call("activate_skill", {"name": SKILL})
    assert detect_concord(loaded, *calls).agents_uncertain == ["db"]
    assert detect_concord(loaded, calls[0]).warnings == []


def test_any_prefixed_name_is_ambiguous_unless_a_listing_excludes_it():
    vote = SkillProtocolDetector("vote", "vote-")
    call, listed = (
        build_tool_call("playbook", "vote-17"),
        build_llm_call([build_system_message("- **vote-leader**: Counts.")]),
    )
    assert vote.detect(build_call_context(call)).agents_uncertain == ["lead"]
    assert vote.detect(build_call_context(listed, call)).agents_uncertain == []


def test_missing_arguments_make_the_agent_uncertain():
    assert detect_concord(LISTED, build_tool_call("activate_skill", None)).agents_uncertain == [
        "lead"
    ]
    assert detect_concord(LISTED, build_tool_call("search", None)).agents_uncertain == []


def test_a_request_is_uncertain_if_no_tool_call_is_recorded():
    request = build_llm_call(
        "Hi", [{"tool_calls": [{"name": "activate_skill", "args": {"name": SKILL}}]}]
    )
    assert detect_concord(request).agents_uncertain == ["lead"]
    assert detect_concord(request, build_tool_call("search", "x")).agents_uncertain == []


@pytest.mark.parametrize(
    "line", ["cat /skills/*/SKILL.md", "for s in $(ls /skills); do cat /skills/$s/SKILL.md; done"]
)
def test_printing_every_skill_may_load_those_that_are_listed(line):
    finding = detect_concord(LISTED, build_tool_call("Bash", {"command": line}))
    assert (finding.activated, finding.agents_uncertain) == (False, ["lead"])
    assert "in a command that cannot be followed" in finding.warnings[0]
    assert detect_concord(build_tool_call("Bash", {"command": line})).agents_uncertain == []
