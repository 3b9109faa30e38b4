import json

import pytest

from tests.detection.builders import (
    MANIFEST,
    SCRIPT,
    SKILL,
    build_tool_call,
    detect_concord,
    detect_evidence_kinds,
    detect_script_calls,
    to_parametrize_args,
)

READ = f"cat {MANIFEST}"
RUN = f"python3 {SCRIPT} status"


def format_output(*results):
    lines = [json.dumps({"chunk_id": "a1", "exit_code": c, "output": o}) for c, o in results]
    return "\n".join(["Script completed\nWall time 1 seconds\nOutput:\n", *lines])


def build_program(*commands):
    return "\n".join(
        f"text(await tools.exec_command({{ cmd: {json.dumps(c)} }}));" for c in commands
    )


READS = {
    "double quotes": build_program(READ),
    "single quotes": f"await tools.exec_command({{cmd:'{READ}'}})",
    "a template": f"await tools.exec_command({{\n  cmd: `{READ}`,\n}})",
    "a quoted key": f'await tools.exec_command({{"login": false, "cmd": "{READ}"}})',
    "a folder": f'await tools.exec_command({{ cmd: "cat SKILL.md", workdir: "/s/{SKILL}" }})',
    "after a comment": f"// Let's read it.\n{build_program(READ)}",
}
MENTIONS = {
    "a comment": f"// {build_program(READ)}",
    "a string": f"text(`{build_program(READ)}`)",
    "another tool": f'await tools.send({{ cmd: "{READ}" }})',
}


@pytest.mark.parametrize("source", **to_parametrize_args(READS))
def test_a_command_in_a_program_is_read(source):
    assert detect_evidence_kinds(build_tool_call("exec", source, format_output((0, "Steps")))) == [
        ("activated", SKILL)
    ]


@pytest.mark.parametrize("source", **to_parametrize_args(MENTIONS))
def test_a_command_that_the_program_does_not_run_is_no_use(source):
    assert detect_evidence_kinds(build_tool_call("exec", source)) == []


def test_each_command_gets_its_own_result():
    source = build_program("ls", f"{RUN} <<'EOF'\n\"é\"\nEOF", RUN)
    calls = detect_script_calls(
        build_tool_call("exec", source, format_output((0, "a"), (0, "first"), (2, "second")))
    )
    assert [(s.stdin, s.exit_code, s.stdout) for s in calls] == [
        ('"é"\n', 0, "first"),
        ("", 2, "second"),
    ]


def test_results_that_cannot_be_matched_are_unknown():
    (call,) = detect_script_calls(
        build_tool_call("exec", build_program("ls", RUN), format_output((0, "a")))
    )
    assert (call.exit_code, call.truncated) == (None, True)


def test_a_command_that_is_also_recorded_by_itself_counts_once():
    assert (
        len(
            detect_script_calls(
                build_tool_call("exec", build_program(RUN)),
                build_tool_call("exec_command", {"cmd": RUN}),
            )
        )
        == 1
    )


def test_a_computed_command_makes_the_agent_uncertain():
    finding = detect_concord(
        build_tool_call("exec", f'const cmd = "{READ}";\nawait tools.exec_command({{ cmd }});')
    )
    assert (finding.activated, finding.agents_uncertain) == (False, ["lead"])


def test_a_literal_command_without_skill_use_is_not_ambiguous():
    for call in (
        build_tool_call(
            "exec", build_program(READ), format_output((1, "cat: No such file or directory"))
        ),
        build_tool_call("exec", build_program(READ.replace("cat", "wc")), format_output((0, "3"))),
    ):
        finding = detect_concord(call)
        assert (finding.activated, finding.agents_uncertain, finding.warnings) == (False, [], [])


def test_an_exec_tool_with_a_command_argument_is_a_shell():
    assert detect_concord(build_tool_call("exec", {"command": READ})).agents_activated == ["lead"]
