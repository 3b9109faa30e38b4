import os
import sys

import pytest

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.sandbox.loopback import find_free_port, is_http_ok, is_listening
from cognition_protocols.sandbox.process import Process, StartFailed
from tests.support.waiting import wait_until


def make_shell_process(tmp_path, script):
    """Create a process for `script` that is ready after its first line of output."""
    process = Process(
        "script", ["sh", "-c", script], tmp_path / "log", is_ready=lambda: "\n" in process.log()
    )
    return process


def test_a_startup_error_includes_the_log_tail(tmp_path):
    script = "seq 100; echo no space left; exit 7"
    process = Process("server", ["sh", "-c", script], tmp_path / "log", is_ready=lambda: False)
    with pytest.raises(StartFailed, match="server exited with code 7") as raised:
        process.start()
    assert raised.value.tail.splitlines() == [*map(str, range(72, 101)), "no space left"]


def test_a_server_that_never_becomes_ready_is_killed(tmp_path, monkeypatch, is_alive):
    monkeypatch.setenv("COGNITION_PROTOCOLS_SANDBOX_START_SECONDS", "0.1")
    process = make_shell_process(tmp_path, "sleep 600")
    with pytest.raises(StartFailed, match=r"not ready after 0\.1 s"):
        process.start()
    assert not is_alive(process.pid)


def test_a_missing_program_is_named(tmp_path):
    with pytest.raises(DependencyError, match=r"cannot start server: .*absent"):
        Process("server", [tmp_path / "absent"], tmp_path / "log").start()


@pytest.mark.parametrize("method_name", ["stop", "kill"])
def test_stop_and_kill_terminate_child_processes(tmp_path, method_name, is_alive):
    with make_shell_process(tmp_path, "sleep 600 & echo $!; wait") as process:
        child = int(process.log())
        assert is_alive(child)
        getattr(process, method_name)()
        wait_until(lambda: not is_alive(child))


@pytest.mark.parametrize(("trap", "timeout", "code"), [("exit 5", 60, 5), ("", 0.1, -9)])
def test_stop_sends_sigterm_to_a_frozen_process_before_sigkill(tmp_path, trap, timeout, code):
    with make_shell_process(
        tmp_path, f"trap '{trap}' TERM; echo; while :; do sleep 0.1; done"
    ) as process:
        process.freeze()
        assert process.stop(timeout) == code


def test_start_thaws_and_a_restart_keeps_the_port(tmp_path):
    port = find_free_port()
    command = [sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", tmp_path, str(port)]
    with Process(
        "http", command, tmp_path / "log", is_ready=lambda: is_http_ok(port, "/")
    ) as server:
        first = server.pid
        server.freeze()
        assert os.WIFSTOPPED(os.waitpid(first, os.WUNTRACED)[1])
        assert server.start().pid == first
        server.restart()
        assert server.pid != first
        assert is_http_ok(port, "/")
    assert not is_listening(port)
