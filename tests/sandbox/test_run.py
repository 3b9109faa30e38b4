"""Termination of `sandbox run`. tests/release/test_package.py tests a complete run."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from cognition_protocols.sandbox.stack import COMMAND
from tests.support.waiting import wait_until

# The part of `sandbox run` that supervises the command, without starting the servers.
SUPERVISOR_SCRIPT = """
import os, signal, sys, threading, time
from cognition_protocols.sandbox.command import _run_command

def report_handler_installed():
    while not callable(signal.getsignal(signal.SIGTERM)):
        time.sleep(0.01)
    os.write(1, b"0\\n")

threading.Thread(target=report_handler_installed).start()
print(_run_command(["sh", "-c", sys.argv[1]], os.environ))
"""


@contextmanager
def start_process(command, **env):
    with subprocess.Popen(
        command, env=os.environ | env, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def list_child_pids(pid):
    rows = subprocess.check_output(["ps", "-A", "-o", "ppid=,pid="], text=True)
    return [child for parent, child in map(str.split, rows.splitlines()) if int(parent) == pid]


@pytest.mark.server
@pytest.mark.parametrize(
    ("signum", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_during_startup_leaves_no_processes_or_files(tmp_path, signum, code, is_alive):
    # A run in the background of a script inherits an ignored SIGINT, and would pass that on.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with start_process([*COMMAND, "sandbox", "run", "--bare", "true"], TMPDIR=str(tmp_path)) as run:
        signal.signal(signal.SIGINT, previous)
        wait_until(lambda: any(log.stat().st_size for log in tmp_path.glob("*/*/apiserver.log")))
        servers = list_child_pids(run.pid)
        assert len(servers) >= 5
        run.send_signal(signum)
        assert run.wait() == code
    wait_until(lambda: not any(map(is_alive, servers)))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("signum", "expected_output"), [(signal.SIGTERM, "9\n"), (signal.SIGKILL, "")]
)
def test_the_command_and_its_children_end_with_the_run(signum, expected_output, is_alive):
    script = "trap 'exit 9' TERM; sleep 600 & echo $!; wait"
    with start_process([sys.executable, "-c", SUPERVISOR_SCRIPT, script]) as run:
        child = max(int(run.stdout.readline()), int(run.stdout.readline()))
        assert is_alive(child)
        run.send_signal(signum)
        assert run.stdout.read() == expected_output
    wait_until(lambda: not is_alive(child))


def test_an_unknown_command_is_refused_before_anything_starts():
    run = subprocess.run([*COMMAND, "sandbox", "run", "--", "kubeclt"], capture_output=True)
    assert run.returncode == 2
    assert run.stderr == b"error: cannot run 'kubeclt': it was not found, or is not executable\n"
