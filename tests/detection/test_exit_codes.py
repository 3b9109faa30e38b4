"""A script's exit code is known only if the command line's exit code determines it."""

import shutil
import subprocess

import pytest

from tests.detection.builders import (
    build_error_result,
    build_tool_call,
    detect_script_calls,
    truncate_after,
)
from tests.support.accord import Recording

NO_OUTPUT = "(Bash completed with no output)"
PATH = "skills/relay-send/scripts/check"
# The expected exit codes when the script exits with 0 and with 3. None means unknown.
BOTH, SUCCESS, FAILURE, NEITHER = (0, 3), (0, None), (None, 3), (None, None)
LINES = {
    "X": BOTH,
    "X;\n": BOTH,
    "X > /dev/null 2>&1": BOTH,
    "cd . && X": BOTH,
    "ls; X": BOTH,
    "echo a | X": BOTH,
    "X && echo ok": BOTH,
    "(X) &&\n echo ok": BOTH,
    "bash -c 'X'": BOTH,
    "set -o pipefail; X 2>&1 | tail -5": BOTH,
    "bash -eo pipefail -c 'X | tee log'": BOTH,
    "false || true && X": BOTH,
    "X && ls": SUCCESS,
    "set -e; X; ls": SUCCESS,
    "set -euo pipefail\nX | sort\nls": SUCCESS,
    "false || X": FAILURE,
    "X | tail -5": NEITHER,
    "X |& head": NEITHER,
    "X | tail && echo ok": NEITHER,
    "X || true": NEITHER,
    "X || :": NEITHER,
    "X && echo ok || echo failed": NEITHER,
    "X; echo done": NEITHER,
    "X\nexit 0": NEITHER,
    "X; cd .": NEITHER,
    "X &": NEITHER,
    "X & wait": NEITHER,
    "! X": NEITHER,
    "(X) | cat": NEITHER,
    "(X; true)": NEITHER,
    "bash -c 'X || true'": NEITHER,
    "bash -c 'X' | tail": NEITHER,
    'echo "$(X)"': NEITHER,
    "if X; then echo ok; fi": NEITHER,
    "for a in 1 2; do X; done": NEITHER,
    "set -e; if X; then echo ok; fi": NEITHER,
    "set -e; X && echo ok; ls": NEITHER,
    "set -e; X | tail": NEITHER,
    "set -e; set +e; X; ls": NEITHER,
    "set -e; (X; ls) && echo ok": NEITHER,
    "(set -e; X; ls) && echo ok": NEITHER,
    "(set -o pipefail); X | tail": NEITHER,
    "set -o pipefail; bash -c 'X | tail'": NEITHER,
    "set -o pipefail; X | tail || true": NEITHER,
}


def get_exit_code(line, result, **arguments):
    (call,) = detect_script_calls(build_tool_call("Bash", {"command": line, **arguments}, result))
    return call.exit_code


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(("line", "expected"), LINES.items())
def test_the_exit_code_is_correct_or_unknown(tmp_path, line, expected):
    line, script, exit_codes = line.replace("X", PATH), tmp_path / PATH, []
    script.parent.mkdir(parents=True)
    for true_code in (0, 3):
        script.write_text(f"#!/bin/sh\necho checked\nexit {true_code}\n")
        script.chmod(0o755)
        process = subprocess.run(["bash", "-c", line], cwd=tmp_path, capture_output=True, text=True)
        failure = build_error_result(f"Exit code {process.returncode}\n{process.stdout}")
        exit_codes.append(
            get_exit_code(line, failure if process.returncode else process.stdout or NO_OUTPUT)
        )
    assert tuple(exit_codes) == expected


def test_an_unfinished_or_truncated_command_has_no_exit_code():
    assert get_exit_code(PATH, None) is None
    assert get_exit_code(PATH, "Command running in background with ID: b1") is None
    assert get_exit_code(PATH, "started", run_in_background=True) is None
    (call,) = detect_script_calls(
        build_tool_call("Bash", truncate_after({"command": f"{PATH} a || true"}, " a"), "checked")
    )
    assert call.exit_code is None


def test_a_failure_is_not_attributed_to_a_script_that_may_not_have_run():
    assert (
        get_exit_code(f"python lint.py && {PATH}", build_error_result("Exit code 1\nbad")) is None
    )


@pytest.mark.parametrize(
    ("suffix", "coverage"), [("", 0.2), (" || true", "skipped"), ("; ls", "skipped")]
)
def test_accord_ignores_the_exit_code_of_another_command(suffix, coverage):
    line = {"command": f"ioc-accord verify > out.json{suffix}"}
    recording = Recording().tool("Bash", line, NO_OUTPUT)
    assert recording.evaluate()["PhaseCoverage"] == coverage
