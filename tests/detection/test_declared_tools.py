import pickle
from dataclasses import replace

import pytest

from cognition_protocols.base.errors import InputError
from cognition_protocols.detection.harness_files import load_declarations
from cognition_protocols.detection.skill_calls import get_skill_script_calls
from cognition_protocols.session import to_context
from tests.detection.builders import (
    CONCORD,
    MANIFEST,
    SCRIPT,
    SKILL,
    build_call_session,
    build_tool_call,
    to_parametrize_args,
)

HARNESS = """\
skillTools:
  - name: playbook
    argument: title
    refusals:
      - No playbook (yet).*
      - "{skill} is locked"
      - '"found": false'
  - name: skill
    argument: input.options.id
    refusals: not found
shellTools:
  - {name: terminal, argument: line}
otherTools: [create_ticket]
"""
TITLE_ARGUMENTS = {"title": SKILL}


@pytest.fixture
def load_tools(tmp_path):
    def load_from_texts(*texts):
        paths = [tmp_path / f"harness{n}.yaml" for n, _ in enumerate(texts)]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_declarations(paths)

    return load_from_texts


CALLS = {
    "loaded": (build_tool_call("playbook", TITLE_ARGUMENTS, "Steps"), "activated"),
    "by its path": (build_tool_call("playbook", {"title": MANIFEST}), "activated"),
    "one of several": (build_tool_call("playbook", {"title": ["pdf", SKILL]}), "activated"),
    "nested": (build_tool_call("skill", {"input": {"options": {"id": SKILL}}}), "activated"),
    "no pattern": (
        build_tool_call("playbook", TITLE_ARGUMENTS, "No playbook yet, sorry"),
        "activated",
    ),
    "the words in the skill": (
        build_tool_call("playbook", TITLE_ARGUMENTS, f"Steps\n{SKILL} is locked"),
        "activated",
    ),
    "the same in a field": (
        build_tool_call("playbook", TITLE_ARGUMENTS, {"text": f"Steps\n{SKILL} is locked"}),
        "activated",
    ),
    "refused": (
        build_tool_call("playbook", TITLE_ARGUMENTS, "\nSorry. No playbook (yet).*"),
        "attempted",
    ),
    "refused by name": (
        build_tool_call("playbook", TITLE_ARGUMENTS, f"{SKILL} is locked"),
        "attempted",
    ),
    "refused in a field": (
        build_tool_call("playbook", TITLE_ARGUMENTS, {"why": f"{SKILL} is locked"}),
        "attempted",
    ),
    "refused by a flag": (
        build_tool_call("playbook", TITLE_ARGUMENTS, '{\n "found":false\n}'),
        "attempted",
    ),
    "refused as any tool is": (
        build_tool_call("playbook", TITLE_ARGUMENTS, "Error: no disk"),
        "attempted",
    ),
    "a shell": (build_tool_call("terminal", {"line": f"cat {MANIFEST}"}), "activated"),
    "another tool": (build_tool_call("create_ticket", TITLE_ARGUMENTS), None),
}


@pytest.mark.parametrize(("span", "kind"), **to_parametrize_args(CALLS))
def test_a_declared_tool_is_read(load_tools, span, kind):
    finding = CONCORD.detect(
        to_context(replace(build_call_session(span), declarations=load_tools(HARNESS)))
    )
    assert [(e.kind, e.skill) for e in finding.evidence] == ([(kind, SKILL)] if kind else [])
    assert finding.warnings == []


def test_an_undeclared_argument_leaves_the_agent_uncertain(load_tools):
    declared = replace(
        build_call_session(build_tool_call("playbook", {"name": SKILL})),
        declarations=load_tools(HARNESS),
    )
    assert CONCORD.detect(to_context(declared)).agents_uncertain == ["lead"]


def test_declared_tools_are_pickled_with_the_session(load_tools):
    script_session = build_call_session(
        build_tool_call("terminal", {"line": f"python {SCRIPT} status"}, "Exit code 2\nNo state")
    )
    pickled = pickle.dumps(replace(script_session, declarations=load_tools(HARNESS)))
    (script,) = get_skill_script_calls(pickle.loads(pickled))
    assert (script.args, script.exit_code) == (("status",), 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load_tools, encoding):
    assert load_tools(HARNESS.replace("\n", "\r\n").encode(encoding)) == load_tools(HARNESS)


def test_the_setting_and_the_files_are_merged(load_tools, tmp_path, monkeypatch):
    (tmp_path / "set.yaml").write_text("otherTools: grep_code")
    monkeypatch.setenv("COGNITION_PROTOCOLS_HARNESS_FILE", str(tmp_path / "set.yaml"))
    assert [
        declared_tool.name for declared_tool in load_tools("otherTools: [a]", "otherTools: [a]")
    ] == ["grep_code", "a"]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([""], "declares no tool"),
        (["skillTools: [{name: a}]"], r"skillTools\[0\].argument: Field required"),
        (["skillTools: [{name: a, argument: b, refusal: c}]"], "refusal: unknown key; .*refusals"),
        (["skillTools: [{name: a, argument: b, refusals: [Error: no]}]"], "put it in quotes"),
        (["skillTools: [{name: a, argument: b, refusals: ' '}]"], "at least 1 character"),
        (["- a"], "must be a mapping"),
        (["shellTools: [{name: a, argument: b}]\notherTools: a"], "'a' is declared twice"),
        (["shellTools: [{name: a, argument: b}]", "otherTools: a"], "differently in .*harness0"),
    ],
)
def test_an_invalid_file_gives_a_specific_error(load_tools, texts, message):
    with pytest.raises(InputError, match=rf"harness\d.yaml: .*{message}"):
        load_tools(*texts)
