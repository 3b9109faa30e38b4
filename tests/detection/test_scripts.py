import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.detection.builders import (
    MANIFEST,
    SCRIPT,
    SKILL,
    build_error_result,
    build_llm_call,
    build_system_message,
    build_tool_call,
    detect_evidence_kinds,
    detect_script_calls,
    to_parametrize_args,
    truncate_after,
)

RUN = f"python3 {SCRIPT}"
REPLY = '<reply agent="é">it\'s $5 & up</reply>\n'
QUOTED = shlex.quote(REPLY.strip())


def build_bash_call(line, result="STATUS: SEND\n", agent="lead"):
    return build_tool_call("Bash", {"command": line}, result, agent)


LAUNCHES = {
    "an interpreter": f"/usr/bin/python3.12 -u -X utf8 {SCRIPT} handle",
    "no interpreter": f"{SCRIPT} handle",
    "cd": f"cd /skills/{SKILL} && python scripts/concord_initiator.py handle",
    "cd twice": f"cd /skills/pdf; cd ../{SKILL}/scripts\n./concord_initiator.py handle",
    "a folder with a space": f'python "/my files{SCRIPT}" handle',
    "a plugin's folder": f"python ~/.claude/plugins/concord/0.2.0{SCRIPT} handle 2>&1",
    "an unknown folder": 'python "${CLAUDE_SKILL_DIR}/scripts/concord_initiator.py" handle',
    "wrappers": f"DEBUG=1 timeout 30s env A=b uv run --with lxml python {SCRIPT} handle",
    "variables": f'S={SCRIPT}; export C="python3 $S"\n$C handle',
    "a shell in a shell": f"bash -lc {shlex.quote(f'{RUN} handle')}",
    "a shell with options": f"bash -eu -o pipefail -c {shlex.quote(f'{RUN} handle')}",
    "a shell's input": f"bash -e <<'EOF'\n{RUN} handle\nEOF",
    "wrappers with values": f"sudo -u app env -u HOME timeout -s KILL 9 python -u {SCRIPT} handle",
    "a subshell": f"(cd /skills/{SKILL} && python scripts/concord_initiator.py handle)",
    "continued lines": f"# go on\n{RUN} \\\n  handle # next",
    "CRLF": f"cd /tmp\r\n{RUN} \\\r\n handle\r\n",
    "uvx": "uvx ioc-concord initiator handle",
    "uvx with a version": "uvx --from ioc-concord==0.2.0 ioc-concord@0.2.0 initiator handle",
}
INPUTS = {
    "a here-document": f"{RUN} handle <<'EOF'\n{REPLY}EOF",
    "expanding": f'A=é; {RUN} handle <<EOF\n<reply agent="$A">it\'s \\$5 & up</reply>\nEOF\n',
    "an indented one": f'{RUN} handle <<-"END"\n\t{REPLY}\tEND',
    "cat": f"cat <<'EOF' | {RUN} handle\n{REPLY}EOF",
    "echo": f"echo {QUOTED} | {RUN} handle",
    "echo -ne": f"echo -ne {QUOTED}'\\n' | {RUN} handle",
    "printf": f"printf '%s\\n' {QUOTED} | {RUN} handle",
    "a here-string": f"{RUN} handle <<< {QUOTED}",
    "a C string": f"echo -n $'<reply agent=\"é\">it\\'s $5 & up</reply>\\n' | {RUN} handle",
    "a substitution": f"R=$(cat <<'EOF'\n{REPLY}EOF\n)\necho \"$R\" | {RUN} handle",
    "backquotes": f'R=`echo {QUOTED}`; echo "$R" | {RUN} handle',
    "a file": f"cat > /tmp/r.xml <<'EOF'\n{REPLY}EOF\ncd /tmp && {RUN} handle < r.xml",
}
NOT_RUN = {
    "echo": f"echo {RUN} init",
    "a quoted separator": f"echo 'a; {RUN} init'",
    "a comment": f"ls # && {RUN} init",
    "a here-document": f"cat > notes.md <<EOF\n{RUN} init\nEOF",
    "reading": f"cat {SCRIPT} | grep init",
    "compiling": f"python -m py_compile {SCRIPT}",
    "checking the syntax": f"bash -n <<EOF\n{RUN} init\nEOF",
    "an argument": f"python lint.py {SCRIPT}",
    "a project named like a skill": "python /src/concord-app/scripts/build.py",
    "a program on the PATH": f"cd /skills/{SKILL} && ls",
    "a folder left again": f"(cd /skills/{SKILL}); python other.py",
    "editing SKILL.md": f"sed -i s/a/b/ /skills/{SKILL}/SKILL.md",
}
FAILED = {"exit_code": 2, "stdout": "out\n", "stderr": "bad\n"}
UNTRUSTED = "<untrusted_context>\n{}\n</untrusted_context>"
RESULTS = {
    "Deep Agents": ("execute", "out\n\n[Command succeeded with exit code 0]", (0, "out\n", "")),
    "Deep Agents, failed": (
        "execute",
        "out\n\n[stderr] bad\n[stderr] worse\n\nExit code: 2\n[Command failed with exit code 2]",
        (2, "out\n", "bad\nworse\n"),
    ),
    "Deep Agents, silent": (
        "execute",
        "<no output>\n[Command succeeded with exit code 0]",
        (0, "", ""),
    ),
    "Deep Agents, cut off": ("execute", "ou", (None, "ou", "")),
    "Claude Code": ("Bash", "out", (0, "out", "")),
    "Claude Code, JSON": ("Bash", '{"ok":false,"error":"x"}', (0, '{"ok":false,"error":"x"}', "")),
    "Claude Code, failed": ("Bash", build_error_result("Exit code 2\nbad"), (2, "bad", "")),
    "Claude Code, no result": ("Bash", None, (None, "", "")),
    "bash": ("bash", "out", (None, "out", "")),
    "bash, failed": ("bash", build_error_result("Exit code 2\nbad"), (2, "bad", "")),
    "Cognition": ("execute_bash", "out\n[Command failed with exit code 2]", (2, "out", "")),
    "fields": ("execute", FAILED, (2, "out\n", "bad\n")),
    "Codex": ("shell", {"output": "out", "metadata": {"exit_code": 1}}, (1, "out", "")),
    "Codex as text": (
        "shell_command",
        "Exit code: 0\nWall time: 1 s\nOutput:\nout",
        (0, "out", ""),
    ),
    "Codex, unified": (
        "exec_command",
        "Chunk ID: 1\nWall time: 1 s\nProcess exited with code 2\nOutput:\nout",
        (2, "out", ""),
    ),
    "Gemini CLI": (
        "run_shell_command",
        "Command: x\nDirectory: (root)\nOutput: out\nError: (none)\nExit Code: 2\nSignal: (none)",
        (2, "out", ""),
    ),
    "Gemini CLI, wrapped": (
        "run_shell_command",
        {"output": UNTRUSTED.format("Output: out\nProcess Group PGID: 7")},
        (0, "out", ""),
    ),
    "Gemini CLI, wrapped and failed": (
        "run_shell_command",
        UNTRUSTED.format("Output: out\nExit Code: 2\nProcess Group PGID: 7"),
        (2, "out", ""),
    ),
}


@pytest.mark.parametrize("line", **to_parametrize_args(LAUNCHES))
def test_a_script_is_recognised_however_it_is_started(line):
    (call,) = detect_script_calls(build_bash_call(line))
    assert (call.skill, call.script, call.args) == (SKILL, "concord_initiator.py", ("handle",))
    assert (call.exit_code, call.stdout, call.truncated) == (0, "STATUS: SEND\n", False)


@pytest.mark.parametrize("line", **to_parametrize_args(INPUTS))
def test_stdin_is_recovered_from_every_shell_construct(line):
    (call,) = detect_script_calls(build_bash_call(line))
    assert (call.args, call.stdin, call.truncated) == (("handle",), REPLY, False)


@pytest.mark.parametrize("line", **to_parametrize_args(NOT_RUN))
def test_naming_a_script_does_not_run_it(line):
    assert (
        detect_script_calls(build_bash_call(line)),
        detect_evidence_kinds(build_bash_call(line)),
    ) == ([], [])


@pytest.mark.parametrize(
    "line",
    [
        "cat $M 2>/dev/null",
        "cat $M 2>&1 | head -50 | nl",
        "cat $M | tee copy.md",
        "cat $M >&2",
        "cat $M > /dev/stdout",
        "cat $M; ls > files",
        "cat $M && ls | wc -l",
        "cat $M > copy.md; head $M",
        "cat $M; { ls; } > files",
        "{ cat $M; ls; } | head",
        'echo "$(cat $M)"',
    ],
)
def test_printing_a_skill_activates_it(line):
    assert detect_evidence_kinds(build_bash_call(f"M={MANIFEST}; {line}")) == [("activated", SKILL)]


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"cat $M {redirect} copy.md"
            for redirect in (">", ">>", "1>", "1>>", "&>", "&>>", ">|", ">&")
        ),
        "cp $M copy.md",
        "head $M > /dev/null 2>&1",
        "cat $M | sed s/a/b/ > copy.md",
        "cat $M | tee copy.md > /dev/null",
        "cat $M | wc -l | head",
        "(cat $M; ls) > copy.md",
        "{ cat $M; ls; } > copy.md",
        "for a in x y; do cat $M; done > copy.md",
        "if true; then cat $M; fi | wc",
        'bash -c "cat $M" > copy.md',
        "TEXT=$(cat $M)",
        'python lint.py "$(cat $M)"',
        'echo "$(cat $M)" > copy.md',
    ],
)
def test_a_skill_whose_text_never_reaches_the_agent_is_not_activated(line):
    assert detect_evidence_kinds(build_bash_call(f"M={MANIFEST}; {line}")) == []


@pytest.mark.parametrize(("name", "result", "expected"), **to_parametrize_args(RESULTS))
def test_the_result_is_parsed_for_each_shell_tool(name, result, expected):
    (call,) = detect_script_calls(build_tool_call(name, {"command": f"{RUN} status"}, result))
    assert (call.exit_code, call.stdout, call.stderr) == expected
    assert call.truncated == (call.exit_code is None)


@pytest.mark.parametrize(
    "arguments",
    [
        {"skill": SKILL, "script": "scripts/run.py", "args": ["--budget", 2]},
        {"skill": SKILL, "script": "run.py", "args": "--budget '2'"},
        {"skill": SKILL, "command": "python scripts/run.py --budget 2"},
        {"skill_name": SKILL, "file_path": "scripts/run.py", "args": {"budget": 2}},
    ],
)
def test_script_tools_give_the_same_call(arguments):
    (call,) = detect_script_calls(build_tool_call("run_skill_script", arguments, FAILED))
    assert (call.skill, call.script, call.args) == (SKILL, "run.py", ("--budget", "2"))
    assert (call.exit_code, call.stdout, call.stderr) == (2, "out\n", "bad\n")


def test_a_truncated_call_keeps_its_recorded_fields():
    arguments = truncate_after(
        {"skill": SKILL, "script": "run.py", "args": ["handle"], "stdin": "abc"}, "ab"
    )
    (call,) = detect_script_calls(
        build_tool_call("run_skill_script", arguments, truncate_after(FAILED, '"ou'))
    )
    assert (call.args, call.stdin, call.exit_code, call.stdout) == (("handle",), "ab", 2, "ou")
    assert call.truncated


@pytest.mark.parametrize(
    "line",
    [
        f"{RUN} handle < unseen.xml",
        f"curl x | {RUN} handle",
        f"{RUN} handle <<EOF\n<repl",
        f"{RUN} handle | tail -1",
        f"{RUN} handle > out.txt",
        f"{RUN} handle &>> out.txt",
        f"{{ {RUN} handle; }} > out.txt",
        f"X=$({RUN} handle)",
        f"for a in x y; do {RUN} handle; done",
    ],
)
def test_partly_recorded_calls_are_marked_truncated(line):
    assert [(call.args, call.truncated) for call in detect_script_calls(build_bash_call(line))] == [
        (("handle",), True)
    ]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("State: s\nSTATUS: SEND\n", [(0, "State: s\n", False), (0, "STATUS: SEND\n", False)]),
        ('{\n "a": 1\n}\n{"b": 2}', [(0, '{\n "a": 1\n}\n', False), (0, '{"b": 2}', False)]),
        (
            build_error_result("Exit code 2\nState: s\nSTATUS: ERROR"),
            [(0, "State: s\n", False), (2, "STATUS: ERROR", False)],
        ),
        (
            "STATUS: ERROR\nSTATUS: SEND",
            [(None, "STATUS: ERROR\n", True), (0, "STATUS: SEND", False)],
        ),
        (
            build_error_result("Exit code 2\nerror: no"),
            [(None, "", True), (None, "error: no", True)],
        ),
    ],
)
def test_scripts_on_one_line_each_get_their_own_output(result, expected):
    calls = detect_script_calls(build_bash_call(f"{RUN} init; {RUN} handle", result))
    assert [call.args for call in calls] == [("init",), ("handle",)]
    assert [(c.guessed_exit_code, c.stdout, c.truncated) for c in calls] == expected
    assert [call.exit_code for call in calls] == [None, expected[1][0]]


def test_the_exit_code_of_a_later_command_is_ignored():
    (call,) = detect_script_calls(build_bash_call(f"{RUN} handle || true", "error: no state"))
    assert call.exit_code is None


def test_the_working_directory_and_written_files_persist_between_calls():
    (call,) = detect_script_calls(
        build_bash_call("cd /skills/vote-chair"),
        build_tool_call("Write", {"file_path": "/tmp/r.xml", "content": REPLY}),
        build_bash_call("python scripts/tally.py", agent="api"),
        build_bash_call("cat /tmp/r.xml | python scripts/tally.py"),
    )
    assert (call.agent, call.skill, call.stdin) == ("lead", "vote-chair", REPLY)


def test_a_listed_skill_may_be_in_any_directory():
    line = build_bash_call("python /opt/vote-chair/bin/tally.py")
    assert detect_script_calls(line) == []
    assert [
        c.skill
        for c in detect_script_calls(
            build_llm_call([build_system_message("- **vote-chair**: x")]), line
        )
    ] == ["vote-chair"]


@pytest.mark.parametrize(
    "line",
    [
        "A=xx; " + "A=$A$A; " * 200 + f"{RUN} handle <<< $A",
        f"{RUN} handle " + "$(" * 5000,
        f"{RUN} handle " + "x" * 2**20,
    ],
    ids=["doubling", "nested", "long"],
)
def test_parsing_stops_at_the_size_and_nesting_limits(line):
    assert [call.truncated for call in detect_script_calls(build_bash_call(line))] == [True]


@given(st.lists(st.text(), max_size=4), st.text())
def test_quoted_arguments_and_stdin_round_trip(args, stdin):
    (call,) = detect_script_calls(
        build_bash_call(f"printf %s {shlex.quote(stdin)} | {RUN} {shlex.join(args)}")
    )
    assert (list(call.args), call.stdin) == (args, stdin)


@given(st.text(alphabet="a '\"\\$(){}<>|&;#\n-=", max_size=30))
def test_a_syntax_error_does_not_discard_earlier_commands(suffix):
    assert [
        call.args for call in detect_script_calls(build_bash_call(f"{RUN} init\n{suffix}"))
    ] == [("init",)]


def test_recorded_calls_are_the_same_through_a_shell(recorded_data):
    path = recorded_data / "concord" / "scripted" / "g2-repair-then-success.extract.json"
    for call in json.loads(path.read_bytes())["calls"]:
        line = f"printf %s {shlex.quote(call['stdin'])} | {RUN} {shlex.join(call['args'])}"
        output_lines = [call["stdout"], *(f"[stderr] {e}" for e in call["stderr"].splitlines())]
        result = "\n".join(filter(None, output_lines)) + "\n[Command succeeded with exit code 0]"
        arguments = {"skill": SKILL, "script": "concord_initiator.py", **call}
        expected = detect_script_calls(build_tool_call("run_skill_script", arguments, call))
        assert (
            detect_script_calls(build_tool_call("execute", {"command": line}, result)) == expected
        )
        assert expected[0].args == tuple(call["args"])


def test_adk_gives_arguments_in_three_parts():
    script = {"skill_name": SKILL, "file_path": "scripts/concord_initiator.py"}
    parts = {"positional_args": ["handle"], "short_options": {"v": 1}, "args": {"state": "s.json"}}
    (call,) = detect_script_calls(build_tool_call("run_skill_script", script | parts))
    assert call.args == ("--state", "s.json", "-v", "1", "handle")


def test_a_script_that_was_cancelled_is_incomplete():
    result = UNTRUSTED.format("Command was cancelled by user before it could complete.")
    (call,) = detect_script_calls(
        build_tool_call("run_shell_command", {"command": f"{RUN} init"}, result)
    )
    assert call.truncated
