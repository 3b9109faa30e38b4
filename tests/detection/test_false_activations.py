"""Calls that reference a skill but may not have used it."""

import shutil
import subprocess

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.detection import SkillProtocolDetector
from cognition_protocols.results.skills import aggregate_skills
from tests.detection.builders import (
    MANIFEST,
    SCRIPT,
    build_call_context,
    build_call_session,
    build_error_result,
    build_llm_call,
    build_system_message,
    build_tool_call,
    build_user_message,
    detect_concord,
    detect_script_calls,
    to_parametrize_args,
)

PATH = "skills/ship/scripts/check.sh"
# For each line: whether a run of X is recognised when X prints nothing and exits with 0.
LINES = {
    "cd . && X | tail": True,
    "cd . || exit 1; X": True,
    "C && X": True,
    "C && X | tail": True,
    "C || exit 1; X": True,
    "set -e; C; X": True,
    "false || X": True,
    "if X; then :; fi": True,
    "if C; then :; fi; X": True,
    "for a in 1 2; do X; done": True,
    "C && bash -c 'X; ls'": True,
    "{ X; }": True,
    "a=(); X": True,
    "C || X": False,
    "C && X; ls": False,
    "C && X || true": False,
    "C || { ls; X; }": False,
    "C || (X)": False,
    "(C && X); ls": False,
    "echo $(C && X)": False,
    "C || exit 0; X": False,
    "C && exec ls; X": False,
    "if C; then X; fi": False,
    "if C; then :; else X; fi": False,
    "if C; then :; elif X; then :; fi": False,
    "if C; then for a in 1; do X; done; fi": False,
    "if C; then\n if true; then :; fi\n X\nfi": False,
    "while C; do X; break; done": False,
    "for a in $(ls flag); do X; done": False,
    "for a in 1; do C || continue; X; done": False,
    "case $(ls flag) in\nflag)\n X\n;;\nesac": False,
    "f() {\n X\n}\nC && f": False,
    "f()\n{\n X\n}\nC && f": False,
    "function f {\n X\n}\nC && f": False,
    "f() (X)\nC && f": False,
}


def build_bash_call(line, result=""):
    return build_tool_call("Bash", {"command": line}, result or "(Bash completed with no output)")


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(("line", "expected"), LINES.items())
def test_a_script_counts_as_run_only_if_bash_ran_it(tmp_path, line, expected):
    line, script = line.replace("X", PATH).replace("C", "test -f flag"), tmp_path / PATH
    script.parent.mkdir(parents=True)
    script.write_text("#!/bin/sh\ntouch ran\n")
    script.chmod(0o755)
    recognised = []
    for _ in ("without the flag", "with the flag"):
        code = subprocess.run(["bash", "-c", line], cwd=tmp_path, capture_output=True).returncode
        spans = build_call_context(
            build_bash_call(line, build_error_result(f"Exit code {code}") if code else "")
        )
        finding = SkillProtocolDetector("ship", "ship").detect(spans)
        if (tmp_path / "ran").exists():
            recognised.append(finding.activated)
            (tmp_path / "ran").unlink()
        else:
            assert not finding.activated
        assert finding.activated or finding.agents_uncertain == ["lead"]
        (tmp_path / "flag").touch()
    assert set(recognised) == {expected}


@pytest.mark.parametrize(
    ("line", "output", "expected"),
    [
        (f"if [ -f x ]; then {SCRIPT} init; fi", "anything", True),
        (f"git pull || {SCRIPT} init", "Already up to date.", False),
        (f"git pull || {SCRIPT} init", "fatal: no remote\nSTATUS: SEND\n", True),
        (f"cat state.json 2>/dev/null || {SCRIPT} init", '{"round": 1}', False),
        (f"ls notes || cat {MANIFEST}", "notes", False),
        (f"ls notes || cat {MANIFEST}", "---\nname: concord-initiator\n---", True),
    ],
)
def test_output_can_show_that_a_conditional_command_ran(line, output, expected):
    finding = detect_concord(build_bash_call(line, output))
    assert (finding.activated, bool(finding.warnings)) == (expected, not expected)


def test_a_failed_condition_is_not_a_failure_of_the_script():
    (call,) = detect_script_calls(
        build_bash_call(
            f"git pull && {SCRIPT} init", build_error_result("Exit code 1\nfatal: no remote")
        )
    )
    assert (call.conditional, call.exit_code, call.guessed_exit_code) == (True, None, None)


READ = build_tool_call("Read", {"file_path": MANIFEST})
PATCH = f"*** Begin Patch\n*** Update File: {MANIFEST}\n@@\n-a\n+b\n*** End Patch\n"
EDITS = {
    "Edit": build_tool_call("Edit", {"file_path": MANIFEST}),
    "a refused Edit": build_tool_call(
        "Edit", {"file_path": MANIFEST}, build_error_result("no match")
    ),
    "MultiEdit": build_tool_call("MultiEdit", {"file_path": MANIFEST}),
    "Write": build_tool_call("Write", {"file_path": MANIFEST, "content": "new"}),
    "replace": build_tool_call("replace", {"file_path": MANIFEST}),
    "apply_patch": build_tool_call("apply_patch", {"input": PATCH}),
    "apply_patch in a shell": build_bash_call(f"apply_patch <<'EOF'\n{PATCH}EOF"),
    "sed": build_bash_call(f"sed -i s/a/b/ {MANIFEST}"),
    "a redirect": build_bash_call(f"echo more >> {MANIFEST}"),
}


@pytest.mark.parametrize("edit", **to_parametrize_args(EDITS))
@pytest.mark.parametrize(
    "read", [READ, build_bash_call(f"cat {MANIFEST}", "text")], ids=["Read", "cat"]
)
def test_reading_a_skill_around_an_edit_is_no_use(read, edit):
    finding = detect_concord(read, edit, read)
    assert (finding.evidence, finding.agents_uncertain) == ([], [])


def test_a_model_request_for_such_a_read_is_no_attempt():
    request = {"function": {"name": "Read", "arguments": {"file_path": MANIFEST}}}
    request_call = build_llm_call(
        [build_user_message("Fix it")], {"role": "assistant", "tool_calls": [request]}
    )
    assert detect_concord(request_call).evidence
    assert not detect_concord(request_call, READ, EDITS["Edit"]).evidence


def test_work_between_the_read_and_the_edit_makes_the_use_unknown():
    finding = detect_concord(READ, build_bash_call("make release"), EDITS["Edit"])
    assert (finding.activated, finding.agents_uncertain) == (False, ["lead"])
    assert "also edits" in finding.warnings[0]


def test_an_edit_does_not_affect_other_activations():
    assert detect_concord(
        READ, build_tool_call("Edit", {"file_path": "/skills/other/SKILL.md"})
    ).activated
    assert detect_concord(READ, EDITS["Edit"], build_bash_call(f"{SCRIPT} init")).activated
    assert detect_concord(
        build_tool_call("Skill", {"skill": "concord-initiator"}), READ, EDITS["Edit"]
    ).activated


@pytest.mark.parametrize(
    ("prefix", "skill", "expected"),
    [
        ("code-review", "code-review", True),
        ("code", "code-review", True),
        ("code-", "code-", False),
    ],
)
def test_a_prefix_may_be_a_whole_name(prefix, skill, expected):
    assert SkillProtocolDetector("review", prefix).owns(skill) is expected


def analyze_plugins(names, *spans):
    listing = "".join(f"- {name}: Reviews.\n" for name in names)
    prompt = build_llm_call(
        [
            build_system_message(f"<skill_listing>\n{listing}</skill_listing>"),
            build_user_message("Hi"),
        ]
    )
    return Pipeline.from_environment().analyze(build_call_session(prompt, *spans))


def build_skill_injection(directory):
    return build_llm_call(
        [build_user_message(f"Base directory for this skill: {directory}/skills/review\n\nSteps")]
    )


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        (
            [build_tool_call("Skill", {"skill": "a:review"}), build_skill_injection("/opt")],
            (True, False, False),
        ),
        (
            [build_tool_call("Skill", {"skill": "review"}), build_skill_injection("/opt")],
            (False, False, True),
        ),
        (
            [build_tool_call("Read", {"file_path": "/b/1.0/skills/review/SKILL.md"})],
            (False, True, False),
        ),
        ([build_tool_call("Read", {"file_path": "/skills/review/SKILL.md"})], (None, None, None)),
    ],
)
def test_same_named_skills_of_two_plugins_are_counted_separately(spans, expected):
    names = ("a:review", "b:review", "review")
    result = analyze_plugins(names, *spans)
    assert [(skill.name, skill.used) for skill in result.skills] == list(
        zip(names, expected, strict=True)
    )
    assert result.use_seen


def test_totals_name_the_plugin_only_where_skills_share_a_name():
    first = analyze_plugins(["a:review", "a:pdf"], build_tool_call("Skill", {"skill": "review"}))
    second = analyze_plugins(["b:review"])
    assert [skill.name for skill in first.skills] == ["a:pdf", "a:review"]
    totals = {s.name: (s.plugin, s.sessions_used) for s in aggregate_skills([first, second]).skills}
    assert totals == {"pdf": ("a", 0), "a:review": ("a", 1), "b:review": ("b", 0)}
