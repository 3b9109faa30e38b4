"""Synthetic calls in the formats that the platform's harness normaliser writes."""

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

LINE = f"python3 {SCRIPT} init --agents=a,b"


@pytest.mark.parametrize(
    ("name", "arguments"),
    **to_parametrize_args(
        {
            "read_skill": ("read_skill [harness:tool]", {"name": SKILL}),
            "tool parameters": ("Skill [harness:tool]", {"skill_name": SKILL}),
            "MCP": ("activate_skill [mcp:kit]", {"skill": SKILL}),
            "exec": ("exec", {"cmd": f"cat {MANIFEST}"}),
            "bare pair": ("activate_skill", f"name={SKILL}"),
            "bare pairs": ("Skill", f"reason=to decide, skill={SKILL} args=now"),
            "quoted pair": ("read_file", f"file_path='{MANIFEST}', limit=100"),
            "truncated pair": ("activate_skill", f'name="{SKILL}'),
        }
    ),
)
def test_a_skill_is_loaded(name, arguments):
    assert detect_evidence_kinds(build_tool_call(name, arguments)) == [("activated", SKILL)]


@pytest.mark.parametrize(
    ("name", "arguments"),
    **to_parametrize_args(
        {
            "full_command": ("Bash", {"bash_command": "python3", "full_command": LINE}),
            "exec": ("exec", {"cmd": LINE}),
            "namespaced exec": ("container.exec", {"cmd": LINE.split()}),
            "namespaced exec_command": ("functions.exec_command", {"cmd": LINE}),
            "namespaced shell": ("functions.shell", {"command": ["bash", "-lc", LINE]}),
            "bare pairs": ("Bash", f"command=DEBUG=1 {LINE}, timeout=5"),
            "variable": ("Bash", f'command="{SCRIPT}"; python3 $command init --agents=a,b'),
            "quoted pairs": (
                "run_skill_script",
                f"skill='{SKILL}', script='concord_initiator.py', args=['init', '--agents=a,b']",
            ),
            "lines": (
                "run_skill_script",
                f"skill={SKILL}\nscript=concord_initiator.py\nargs=init --agents=a,b",
            ),
            "uvx": (
                "Bash",
                {"command": "uvx --from ioc-concord ioc-concord-initiator init --agents=a,b"},
            ),
        }
    ),
)
def test_a_script_is_run(name, arguments):
    (call,) = detect_script_calls(build_tool_call(name, arguments))
    assert (call.skill, call.script) == (SKILL, "concord_initiator.py")
    assert (call.args, call.partial) == (("init", "--agents=a,b"), False)


def test_a_pair_for_an_unknown_tool_makes_the_agent_uncertain():
    assert detect_concord(build_tool_call("open_playbook", f"title={SKILL}")).agents_uncertain == [
        "lead"
    ]


def test_a_shortened_command_is_partial():
    (call,) = detect_script_calls(
        build_tool_call("Bash", {"command": f"{LINE} --context a…[719 chars]z"})
    )
    assert call.partial


@pytest.mark.parametrize(
    ("name", "arguments", "result", "kind"),
    [
        ("Skill", {"skill": SKILL}, None, "attempted"),
        ("Bash", {"command": LINE}, "Permission to use Bash has been denied.", "attempted"),
        ("Bash", {"command": LINE}, "usage: concord_initiator.py [-h]", "activated"),
    ],
)
def test_a_failed_call_counts_only_if_the_script_ran(name, arguments, result, kind):
    span = build_tool_call(f"{name} [harness:tool]", arguments, result) | {"success": False}
    assert detect_evidence_kinds(span) == [(kind, SKILL)]
