import json

import pytest
import yaml
from typer.testing import CliRunner

from cognition_protocols.base.errors import InputError
from cognition_protocols.cli.agents import app
from cognition_protocols.detection.definitions import (
    apply_definitions,
    read_project,
    validate_project,
)
from cognition_protocols.session import to_context
from tests.detection.builders import (
    CONCORD,
    LISTING,
    SKILL,
    build_call_session,
    build_llm_call,
    build_system_message,
    build_user_message,
    to_parametrize_args,
)
from tests.support.command import ROOT

EXAMPLE = ROOT / "examples" / "project"
LEAD = {"mode": "primary", "skills": [{"name": SKILL}]}
PEER = {"mode": "subagent", "skills": [{"name": "concord-receiver"}]}


def write_project(directory, files):
    for name, content in files.items():
        path = directory / ".cognition" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = yaml.safe_dump(content) if isinstance(content, dict) else content
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return directory


def inspect_directory(directory):
    return validate_project(read_project(directory), [CONCORD])


def build_middleware(name, **options):
    return {"middleware": [{"name": name, **options}]}


WARNING_CASES = {
    "a sound project": ({}, {}, []),
    "no receiver": ({}, {"skills": None}, ["NoReceiver"]),
    "its own receiver": (
        {"skills": [SKILL, "skills/concord-receiver/"]},
        {"skills": []},
        ["NoReceiver"],
    ),
    "a primary receiver": ({}, {"mode": "primary"}, ["ReceiverUnreachable"]),
    "one reached by A2A": ({}, {"mode": "primary", "a2a": {"exposed": True}}, []),
    "an exposed subagent": ({}, {"a2a": {"exposed": True}}, ["NotExposable"]),
    "a subagent initiates": ({"mode": "subagent"}, {}, ["CannotDelegate"]),
    "no task tool": ({"config": {"excluded_tools": ["task"]}}, {}, ["CannotDelegate"]),
    "blocked": ({"config": {"blocked_tools": ["execute"]}}, {}, ["ExecuteBlocked"]),
    "excluded": ({}, {"config": {"excluded_tools": ["execute"]}}, ["ExecuteExcluded"]),
    "a skill with no script": (
        {},
        {"skills": ["l9-concord-v2-receiver"], "config": {"blocked_tools": ["execute"]}},
        [],
    ),
    "no reading": ({"config": {"blocked_tools": ["read_file"]}}, {}, ["ReadBlocked"]),
    "a limit": (build_middleware("tool_call_limit", run_limit=5), {}, ["CallLimit"]),
    "a tool's limit": (
        build_middleware("tool_call_limit", per_tool_limits={"execute_bash": 0}),
        {},
        ["CallLimit"],
    ),
    "another tool's limit": (
        build_middleware("tool_call_limit", run_limit=5, tool_name="ls"),
        {},
        [],
    ),
    "a gate": (
        build_middleware("human_in_the_loop", approve_tools=["execute"]),
        {},
        ["ApprovalGate"],
    ),
    "another tool's gate": (build_middleware("human_in_the_loop", approve_tools=["ls"]), {}, []),
    "missing memory": ({"memory": ["docs/gone.md"]}, {}, ["MemoryMissing"]),
}
INVALID_PROJECTS = {
    "YAML": ({"agents/a.yaml": "mode: all\nskills: [\n"}, r"a.yaml: line 3: not valid YAML"),
    "front matter": ({"agents/a.md": "---\nmode: all\nmode: all\n---\n"}, r"a.md: line 3: "),
    "an open fence": ({"agents/a.md": "---\nmode: all\n"}, "no closing ---"),
    "a mode": ({"agents/a.yml": {"mode": "boss"}}, r"a.yml: mode: .*'primary'"),
    "a list": ({"config.yaml": "- a"}, "config.yaml: must be one mapping"),
    "a nameless skill": ({"config.yaml": {"agent": {"skills": [{}]}}}, r"agent.skills\[0\].name"),
    "a name twice": ({"agents/a.md": "Hi", "agents/b.yaml": {"name": "a"}}, "already defines"),
    "bytes": ({"agents/a.md": b"\xff\x00"}, "UTF-8"),
    "a Python tag": ({"agents/a.yaml": "name: !!python/name:os.getcwd"}, "not valid YAML"),
    "no project": ({}, "has no .cognition directory"),
}


@pytest.mark.parametrize(("lead", "peer", "reasons"), **to_parametrize_args(WARNING_CASES))
def test_settings_that_block_a_protocol_give_warnings(tmp_path, lead, peer, reasons):
    write_project(tmp_path, {"agents/lead.yaml": LEAD | lead, "agents/peer.yaml": PEER | peer})
    assert [warning.reason for warning in inspect_directory(tmp_path).warnings] == reasons


@pytest.mark.parametrize(("files", "message"), **to_parametrize_args(INVALID_PROJECTS))
def test_an_invalid_definition_gives_a_specific_error(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_project(write_project(tmp_path, files))


@pytest.mark.parametrize(
    "lines",
    [
        "mode:~all",
        "mode:~all\nmemory: []",
        "mode~: all",
        "mode: ~all",
        "mode: all~",
        "mode: all~# or primary",
        '"mode":~all',
        "skills:~\n  - pdf",
        "~~mode: all",
        "-~pdf",
        "skills: [pdf,~docx]",
    ],
)
@pytest.mark.parametrize("space", ["\u00a0", "\u202f"])
def test_a_no_break_space_in_yaml_syntax_is_reported(tmp_path, lines, space):
    write_project(tmp_path, {"agents/a.yaml": "name: a\n" + lines.replace("~", space)})
    with pytest.raises(InputError, match=r"a.yaml: line 2: .*no-break space \(U\+"):
        read_project(tmp_path)


def test_a_no_break_space_is_allowed_in_text_and_after_a_fence(tmp_path):
    text = "---~\nmode: primary\ndescription: Note:~5~km\nx: '~'\ny: |\n  ~a:~b\n---~\n"
    write_project(tmp_path, {"agents/a.md": text.replace("~", "\u00a0")})
    assert read_project(tmp_path).agents["a"].mode == "primary"


def test_config_gives_skills_to_the_default_agent_and_middleware_to_all(tmp_path):
    shared = {
        "skills": [{"content": f"---\nname: {SKILL}\n---\n"}],
        "middleware": ["no.such.Module", {"name": "tool_call_limit", "run_limit": 9}],
    }
    report = inspect_directory(
        write_project(tmp_path, {"config.yaml": {"agent": shared}, "agents/peer.yaml": PEER})
    )
    assert {a.name: a.skills for a in report.agents} == {
        "default": [SKILL],
        "peer": ["concord-receiver"],
    }
    assert [(w.agent, w.reason) for w in report.warnings] == [
        ("default", "CallLimit"),
        ("peer", "CallLimit"),
    ]


def test_memory_enables_nothing_and_is_read_only_inside_the_project(tmp_path):
    project = write_project(tmp_path / "project", {"agents/a.yaml": {"memory": ["../outside.md"]}})
    for path in (project / "AGENTS.md", tmp_path / "outside.md"):
        path.write_text(LISTING)
    report = inspect_directory(project)
    assert report.agents[0].protocols == []
    assert [warning.reason for warning in report.warnings] == ["MentionOnly", "MemoryMissing"]


def test_files_with_bom_and_crlf_give_the_same_result(tmp_path):
    for path in EXAMPLE.rglob("*.*"):
        if path.is_file():
            copy = tmp_path / path.relative_to(EXAMPLE)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(f"\n{path.read_text()}\n# Café 注文\n", "utf-8-sig", newline="\r\n")
    assert (
        inspect_directory(tmp_path)
        == inspect_directory(EXAMPLE)
        == inspect_directory(EXAMPLE / ".cognition" / "agents")
    )


@pytest.mark.parametrize(
    ("prompt", "evidence", "agents"),
    [
        (None, "definition", ["lead"]),
        ([build_user_message("Which fix?")], "definition", ["lead"]),
        (
            [build_system_message(LISTING), build_user_message("Which fix?")],
            "system_prompt",
            ["lead"],
        ),
        ([build_system_message("No skills today."), build_user_message("Which fix?")], "", []),
    ],
)
def test_a_definition_counts_only_for_agents_that_ran_with_no_recorded_prompt(
    prompt, evidence, agents
):
    recorded_data = build_call_session(build_llm_call(prompt))
    apply_definitions(recorded_data, read_project(EXAMPLE))
    finding = CONCORD.detect(to_context(recorded_data))
    assert (finding.enabled_evidence, finding.agents_enabled) == (evidence, agents)
    assert not finding.activated


def test_the_command_prints_what_the_manual_shows():
    result = CliRunner().invoke(app, [str(EXAMPLE)], catch_exceptions=False)
    assert "concord-initiator" in result.stdout
    assert f"\n{result.stdout}```" in (ROOT / "docs/reference/detection.md").read_text()


def test_json_names_servers_but_not_their_addresses():
    result = CliRunner().invoke(app, [str(EXAMPLE), "--format", "json"], catch_exceptions=False)
    lead = json.loads(result.stdout)["agents"][-1]
    assert lead["protocols"][1] == {"protocol": "concord", "role": "initiator", "skill": SKILL}
    assert (lead["mcpServers"], lead["exposed"]) == (["tickets"], True)
    assert "example.com" not in result.stdout
