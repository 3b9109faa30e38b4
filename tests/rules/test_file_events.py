"""One rule set on made-up calls of each harness's file tools, with their real argument names."""

import json

import pytest

from cognition_protocols.activity.session_events import get_events
from tests.support.rules import START, build_call, build_session, build_shell_call, check_calls

PATH = "/project/src/app.py"
PATCH = f"*** Begin Patch\n*** Update File: {PATH}\n@@\n-a\n+b\n*** End Patch\n"
PROGRAM = f"await tools.apply_patch({json.dumps(PATCH)})"
OPERATION = {"type": "update_file", "path": PATH, "diff": "@@\n-a\n+b"}
CODEX_READ = "exec_command", {"cmd": f"sed -n 1,80p {PATH}"}


def list_calls(key, read_tool, *write_tools):
    return [((read_tool, {key: PATH}), (tool, {key: PATH})) for tool in write_tools]


#: By harness: pairs of a read and a write.
FILE_CALLS = {
    "adk": list_calls("path", "ReadFile", "WriteFile", "EditFile"),
    "claude-code": [
        *list_calls("file_path", "Read", "Write", "Edit", "MultiEdit"),
        (("Read", {"file_path": PATH}), ("NotebookEdit", {"notebook_path": PATH})),
    ],
    "codex": [
        (CODEX_READ, ("exec", PROGRAM)),
        (CODEX_READ, ("apply_patch", PATCH)),
        (CODEX_READ, ("exec_command", {"cmd": f"apply_patch <<'EOF'\n{PATCH}EOF"})),
    ],
    "deep-agents": list_calls("file_path", "read_file", "write_file", "edit_file", "delete"),
    "gemini-cli": list_calls("file_path", "read_file", "write_file", "replace"),
    "openai-agents": [
        (CODEX_READ, ("apply_patch", patch))
        for patch in (PATCH, OPERATION, [OPERATION], {"operations": [OPERATION]})
    ],
    "opencode": [
        *list_calls("filePath", "read", "write", "edit"),
        (("read", {"filePath": PATH}), ("apply_patch", {"patchText": PATCH})),
    ],
    "qwen-code": [
        *list_calls("file_path", "read_file", "write_file", "edit"),
        (("read_file", {"file_path": PATH}), ("notebook_edit", {"notebook_path": PATH})),
    ],
    "strands": [
        *list_calls("path", "read", "write", "edit"),
        *list_calls("path", "file_read", "file_write"),
        *(
            ((tool, {"command": "view", "path": PATH}), (tool, {"command": "insert", "path": PATH}))
            for tool in ("editor", "file_editor")
        ),
    ],
}
EXPECTED_STATUSES = {
    "when: {writes: ['src/*.py']}, requireBefore: "
    "{reads: ['*'], where: event.path == trigger.path}": "passed",
    "when: {writes: ['*']}, requireAfter: {reads: ['*']}": "violated",
    "when: {writes: ['*']}, maxCount: 1": "passed",
    "when: {reads: ['*']}, maxCount: 1": "passed",
    "when: {writes: ['*.md']}, maxCount: 0": "passed",
}


def build_file_call(name, arguments, **fields):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return build_call(name, input=text, **fields)


def list_written_paths(*calls):
    return [event.names for event in get_events(build_session(*calls), "writes")]


@pytest.mark.parametrize("harness", FILE_CALLS)
def test_one_rule_set_on_every_file_tool(harness):
    for pair in FILE_CALLS[harness]:
        calls = [build_file_call(*call) for call in pair]
        statuses = {rule: check_calls(rule, *calls).status for rule in EXPECTED_STATUSES}
        assert statuses == EXPECTED_STATUSES, pair


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("sed -Ei 's/a/b/' app.py", [("app.py",)]),
        ("perl -0pi -e 's/a/b/' app.py", [("app.py",)]),
        ("echo a | sudo tee /etc/hosts", [("/etc/hosts",)]),
        ("git apply <<'EOF'\n--- a/app.py\n+++ b/app.py\n@@\nEOF", [("app.py",)]),
        ("patch -p1 <<'EOF'\n--- /dev/null\n+++ b/new.py\n@@\nEOF", [("new.py",)]),
        ("> app.py", [("app.py",)]),
        ("make 2> errors.log", [("errors.log",)]),
        ("make > out.log 2>> errors.log", [("out.log",), ("errors.log",)]),
        ("make 2>&1 2>/dev/null 3>&-", []),
        ("git apply fix.diff", [()]),
        ("grep -rl a . | xargs sed -i s/a/b/", [()]),
        ("git apply --check fix.diff", []),
        ("sed -n 1p app.py", []),
    ],
)
def test_writes_of_a_shell_line(line, expected):
    assert list_written_paths(build_shell_call(line)) == expected


def test_a_list_of_whole_commands():
    call = build_call("shell", {"command": ["echo a > a.txt", "echo b > b.txt"]})
    assert list_written_paths(call) == [("a.txt",), ("b.txt",)]


def test_a_move_writes_both_paths():
    patch = "*** Begin Patch\n*** Update File: a.py\n*** Move to: b.py\n*** End Patch"
    assert list_written_paths(build_file_call("apply_patch", patch)) == [("a.py",), ("b.py",)]


def test_a_patch_that_is_recorded_with_its_program_counts_once():
    program = build_file_call("exec", PROGRAM, start=START, end=START + 3)
    patch = build_file_call("apply_patch", PATCH, start=START + 1, end=START + 2)
    assert list_written_paths(program, patch) == [(PATH,)]


@pytest.mark.parametrize("name", ["delete", "edit", "replace"])
def test_a_tool_without_a_path_is_not_a_file_tool(name):
    assert list_written_paths(build_call(name, {"ticket": 7})) == []


@pytest.mark.parametrize("name", ["", "file_editor", "run_command", "mcp__files__write_file"])
def test_a_call_without_arguments_may_have_written(name):
    call = build_call(name, input=None)
    assert check_calls("when: {writes: ['*']}, maxCount: 0", call).status == "unknown"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("pytest 2>&1 | tee log", "passed"),
        ("pytest | tail > log", "passed"),
        ("pytest | tail; echo a | tee app.py", "violated"),
        ("pytest |", "passed"),
    ],
)
def test_a_write_in_a_pipeline_precedes_its_commands(line, expected):
    rule = (
        "when: {commands: [git push]}, requireBefore: {commands: [pytest]}, since: {writes: ['*']}"
    )
    result = check_calls(rule, build_shell_call(line), build_shell_call("git push"))
    assert result.status == expected


@pytest.mark.parametrize("field", ["input.amount", "amount"])
def test_a_sole_argument_named_like_a_wrapper_has_both_paths(field):
    rule = f"when: {{tools: [refund], where: event.arguments.{field} > 100}}, maxCount: 0"
    assert check_calls(rule, build_call("refund", {"input": {"amount": 101}})).status == "violated"
