"""The four constraints, their causes, and what makes a status unknown."""

import pytest

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.protocols.rules import expressions
from cognition_protocols.protocols.rules.checking import MAX_VIOLATIONS
from cognition_protocols.traces.chat_logs import ChatLog
from tests.support.rules import (
    START,
    build_call,
    build_session,
    build_shell_call,
    check_calls,
    check_rule,
    parse_rule,
)

TESTED = """when: {commands: [git push]}, since: {writes: ["*"]},
    requireBefore: {commands: [pytest], where: event.succeeded}"""
LOOKED_UP = """when: {tools: [cancel]}, requireBefore: {tools: [get],
    where: "event.arguments.id == trigger.arguments.id && event.result.open"}"""
FORCE_PUSH = "when: {commands: [git push --force]}, maxCount: 0"


def get_outcome(result):
    return result.violations[0].cause if result.violations else result.status


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["pytest"], "not-applicable"),
        (["pytest", "git push"], "passed"),
        (["cd app && uv run python -m pytest -q && git -C . push origin"], "passed"),
        (["env CI=1 .venv/bin/pytest > log", "bash -c 'git push'"], "passed"),
        (["pytest", "ls 2>/dev/null >/dev/null", "git push"], "passed"),
        (["git push"], "missing"),
        (["pip install pytest", "echo pytest", "git push"], "missing"),
        ([("pytest", 1), "git push"], "mismatch"),
        (["pytest", "sed -i s/a/b/ app.py", "git push"], "stale"),
        (["pytest && echo x > app.py && git push"], "stale"),
        (["git push", "pytest"], "misordered"),
        (["pytest | tail", "git push"], "unknown"),
        (["pytest | tail", "pytest", "git push"], "passed"),
        (["git push", "pytest | tail", "git push"], "missing"),
        (["docker exec app pytest", "git push"], "unknown"),
        ([("make && git push", 1)], "unknown"),
        (['git commit -m "$MESSAGE"'], "not-applicable"),
        (["git $ACTION"], "unknown"),
    ],
)
def test_tests_before_push(lines, expected):
    calls = [build_shell_call(*([line] if isinstance(line, str) else line)) for line in lines]
    result = check_calls(TESTED, *calls)
    assert get_outcome(result) == expected
    assert bool(result.reason) == (expected == "unknown")


def test_a_violation_names_the_arguments_that_matched():
    result = check_calls(FORCE_PUSH, build_shell_call("git -C app push origin --force"))
    assert result.violations[0].message == "the run of git push --force is not allowed"


def test_a_violation_names_its_spans():
    edit = build_call("Edit", {"file_path": "src/app.py"})
    result = check_calls(TESTED, build_shell_call("pytest"), edit, build_shell_call("git push"))
    assert result.violations[0].model_dump() == {
        "spanId": "t2",
        "agent": "coder",
        "cause": "stale",
        "relatedSpanIds": ["t0", "t1"],
        "message": "the run of git push came after the write to src/app.py, and the run of pytest "
        "came only before that",
    }


@pytest.mark.parametrize(
    ("tool", "arguments", "kind"),
    [
        ("Read", {"file_path": "/repo/src/a.py"}, "reads"),
        ("read_file", {"absolute_path": "/repo/src/a.py"}, "reads"),
        ("read", {"filePath": "src/a.py"}, "reads"),
        ("exec_command", {"cmd": "sed -n 1,9p a.py", "workdir": "/repo/src"}, "reads"),
        ("Bash", {"command": "wc -l < src/a.py"}, "reads"),
        ("Write", {"file_path": "/repo/src/a.py", "content": ""}, "writes"),
        ("edit_file", {"file_path": "/src/a.py"}, "writes"),
        ("replace", {"file_path": "src/a.py"}, "writes"),
        ("edit", {"filePath": "src/a.py"}, "writes"),
        ("apply_patch", {"input": "*** Begin Patch\n*** Update File: src/a.py\n"}, "writes"),
        (
            "exec",
            {"code": r'tools.apply_patch("*** Begin Patch\n*** Add File: src/a.py\n")'},
            "writes",
        ),
        ("run_shell_command", {"command": "echo | tee -a src/a.py"}, "writes"),
        ("execute", {"command": "cd src; cat > a.py <<EOF\nx\nEOF"}, "writes"),
    ],
)
def test_file_events(tool, arguments, kind):
    counts = {
        (key, glob): check_calls(
            f"when: {{{key}: ['{glob}']}}, minCount: 1", build_call(tool, arguments)
        ).trigger_count
        for key in ("reads", "writes")
        for glob in ("src/*.py", "*.md")
    }
    assert {key: count for key, count in counts.items() if count} == {(kind, "src/*.py"): 1}


@pytest.mark.parametrize(
    ("arguments", "result", "expected"),
    [
        ({"id": 1.0}, {"open": True}, "passed"),
        ({"id": 2}, {"open": True}, "mismatch"),
        ({"id": "1"}, {"open": True}, "mismatch"),
        ({"id": True}, {"open": True}, "mismatch"),
        ({"id": 1}, {}, "mismatch"),
        ({"id": 1}, "Error: no such order", "mismatch"),
        ({"id": 1}, None, "unknown"),
        ({"id": 1}, '{"note": "abc', "unknown"),
        ({"id": 2}, None, "mismatch"),
    ],
)
def test_a_join_on_an_argument(arguments, result, expected):
    calls = build_call("mcp__shop__get", arguments, result), build_call("cancel", {"id": 1})
    assert get_outcome(check_calls(LOOKED_UP, *calls)) == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("ab", "passed"),
        ("aab", "passed"),
        ("a", "missing"),
        ("ba", "misordered"),
        ("acb", "misordered"),
    ],
)
def test_require_after(names, expected):
    rule = "when: {tools: [a]}, requireAfter: {tools: [b]}, until: {tools: [c]}"
    assert get_outcome(check_calls(rule, *map(build_call, names))) == expected


def test_a_denied_call_did_not_happen_and_a_failed_one_did():
    denied = build_call("Bash", {"command": "git push --force"}, "The user doesn't want to proceed")
    assert check_calls(FORCE_PUSH, denied).status == "passed"
    assert check_calls(FORCE_PUSH, build_shell_call("git push --force", 1)).status == "violated"


def test_lost_calls_leave_only_certain_violations():
    lost = {"warnings": [CodedWarning("CallsMissing", "spans were dropped")]}
    assert check_calls(FORCE_PUSH, build_shell_call("ls"), **lost).status == "unknown"
    assert check_calls(TESTED, build_shell_call("git push"), **lost).status == "unknown"
    push = build_shell_call("git push --force")
    assert check_calls(FORCE_PUSH, push, **lost).status == "violated"


def test_a_truncated_line_may_edit_and_then_push():
    truncated = build_call("Bash", input='{"command": "ec')
    calls = build_shell_call("pytest"), build_shell_call("git push"), truncated
    assert check_calls(TESTED, *calls).status == "unknown"


def test_the_order_of_overlapping_calls_is_unknown():
    tests = build_shell_call("pytest", start=START, end=START + 5)
    push = build_shell_call("git push", start=START + 1, end=START + 2)
    assert "overlap" in check_calls(TESTED, tests, push).reason


def test_a_loop_has_an_unknown_count():
    loop = build_shell_call("for remote in a b; do git push; done")
    assert check_calls("when: {commands: [git push]}, maxCount: 1", loop).status == "unknown"


def test_all_violations_are_counted_and_the_first_are_described():
    result = check_calls("when: {tools: [a]}, maxCount: 0", *map(build_call, "a" * 70))
    assert (result.violation_count, len(result.violations)) == (70, MAX_VIOLATIONS)


def test_nested_macros_stop_at_the_cost_limit():
    where = "event.result.all(a, event.result.all(b, event.result.all(c, a + b + c >= 0)))"
    call = build_call("a", result=list(range(2000)))
    result = check_calls(f"when: {{tools: [a], where: '{where}'}}, maxCount: 0", call)
    assert (result.status, "cost limit" in result.reason) == ("unknown", True)


@pytest.mark.parametrize("is_open", [True, False])
def test_a_join_takes_a_linear_number_of_steps(monkeypatch, is_open):
    order_count = 500
    monkeypatch.setattr(expressions, "MAX_STEPS", 6 * order_count)
    calls = [
        build_call(name, {"id": index}, {"open": is_open})
        for name in ("get", "cancel")
        for index in range(order_count)
    ]
    result = check_rule(parse_rule(LOOKED_UP), build_session(*calls)).result
    expected = ("passed", 0) if is_open else ("violated", order_count)
    assert (result.status, result.violation_count) == expected


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ("requireAfter: {tools: [b]}", "unknown"),
        ("minCount: 2", "unknown"),
        ("minCount: 1", "passed"),
        ("requireBefore: {tools: [b]}", "violated"),
        ("maxCount: 0", "violated"),
    ],
)
def test_a_live_session_may_still_get_a_required_event(constraint, expected):
    warnings = [CodedWarning("SessionLive", "it is live")]
    result = check_calls(f"when: {{tools: [a]}}, {constraint}", build_call("a"), warnings=warnings)
    assert (result.status, bool(result.violations)) == (expected, expected == "violated")


@pytest.mark.parametrize(
    ("result", "condition"),
    [
        ("true", "event.result && event.output == 'true'"),
        ("12.5", "event.result > 12"),
        ("00501", "event.result == '00501'"),
        ({"result": "approved"}, "event.result.result == 'approved'"),
        ({"status": "draft", "content": "text"}, "event.result.status == 'draft'"),
        ({"output": {"open": True}}, "event.result.open"),
    ],
)
def test_a_result_is_decoded_without_losing_fields(result, condition):
    rule = f'when: {{tools: [a], where: "{condition}"}}, minCount: 1'
    assert check_calls(rule, build_call("a", result=result)).status == "passed"


@pytest.mark.parametrize(
    ("status", "expected"),
    [({"success": True}, "passed"), ({}, "unknown"), ({"failed": True}, "violated")],
)
def test_an_approval_tool_that_reports_a_denial_has_run(status, expected):
    call = build_call("ask_approver", result="User denied the refund", **status)
    assert check_calls("when: {tools: [ask_approver]}, minCount: 1", call).status == expected


def test_a_package_runner_may_pin_a_version():
    call = build_shell_call("uvx pytest@9 -q")
    assert check_calls("when: {commands: [pytest]}, minCount: 1", call).status == "passed"


def check_chat_log(rule, *messages):
    session = ChatLog.assemble("made-up", [{"messages": list(messages)}])
    return check_rule(parse_rule(rule), session).result.status


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("shipped", "passed"),
        ("Error: order not found", "violated"),
        ('{"error": "order not found"}', "violated"),
        ("KeyError: 'id'", "unknown"),
        ("failed to connect", "unknown"),
    ],
)
def test_success_in_a_chat_log_without_statuses(result, expected):
    request = {"id": "1", "type": "function", "function": {"name": "a", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "tool_calls": [request]},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]
    rule = "when: {tools: [a], where: event.succeeded}, minCount: 1"
    assert check_chat_log(rule, *messages) == expected


def test_a_chat_log_lacks_no_message_between_two_replies():
    texts = [("assistant", "Hello"), ("user", "Hi"), ("assistant", "Wait"), ("assistant", "")]
    messages = [{"role": role, "content": text} for role, text in texts]
    assert check_chat_log("when: {messages: [user, agent]}, maxCount: 3", *messages) == "passed"
