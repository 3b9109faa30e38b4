"""Run a sandbox until the user's command exits or a termination signal arrives."""

import os
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from cognition_protocols.base.errors import InputError
from cognition_protocols.sandbox import reaper
from cognition_protocols.sandbox.downloads import print_status
from cognition_protocols.sandbox.stack import (
    PROGRAMS,
    SERVE_TOKEN_VARIABLE,
    get_search_path,
    start_sandbox,
)
lazy from cognition_protocols.serve.auth import format_link

_TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GRACE_SECONDS = 10


def run_in_sandbox(command: Sequence[str], *, bare: bool) -> int:
    """Run ``command``; return its exit code, or 128 + the signal. Installs signal handlers."""
    program = command[0]
    if program not in PROGRAMS and not shutil.which(
        program, path=os.pathsep.join(get_search_path())
    ):
        raise InputError(f"cannot run {program!r}: it was not found, or is not executable")
    _set_termination_handler(_exit_on_signal)
    with start_sandbox(bare=bare, light=True) as running_sandbox:
        code = _run_command(command, running_sandbox.env)
        for process in running_sandbox.processes:
            if not process.running:
                failure = process.build_error(f"exited early with code {process.returncode}")
                for line in (str(failure), *failure.tail.splitlines()):
                    print_status(line)
    return code if code >= 0 else 128 - code


def run_until_signal(data: Path | None) -> NoReturn:
    """Print the connection variables as shell exports, and block. Installs signal handlers."""
    _set_termination_handler(_exit_on_signal)
    with start_sandbox(data=data, serve=True) as running_sandbox:
        lines = [
            f"export {name}={shlex.quote(value)}"
            for name, value in running_sandbox.connections.items()
        ]
        programs = running_sandbox.env["PATH"].partition(os.pathsep)[0]
        print(*lines, f'export PATH={shlex.quote(programs)}:"$PATH"', sep="\n", flush=True)
        persistence_note = f"sessions are stored in {data}" if data else "no data is stored"
        url, token = (
            running_sandbox.connections["SERVE_URL"],
            running_sandbox.connections.get(SERVE_TOKEN_VARIABLE),
        )
        print_status(f"the page is at {format_link(url, token) if token else url}")
        print_status(
            f"paste these lines into another shell. Ctrl-C stops it all; {persistence_note}"
        )
        _set_termination_handler(lambda _: _exit_on_signal(None))
        while not (
            exited := [process for process in running_sandbox.processes if not process.running]
        ):
            time.sleep(0.5)
        raise exited[0].build_error(f"exited with code {exited[0].returncode}")


def _set_termination_handler(handler: Callable[[int], None]) -> None:
    for signum in _TERMINATION_SIGNALS:
        # An ignored signal stays ignored, as under nohup.
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, lambda received, _: handler(received))


def _exit_on_signal(signum: int | None) -> None:
    # A second Ctrl-C must not interrupt the cleanup.
    _set_termination_handler(lambda _: None)
    raise SystemExit(128 + signum if signum else 0)


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _run_command(command: Sequence[str], env: Mapping[str, str]) -> int:
    # On a terminal, the command must share our process group to read input and to receive Ctrl-C
    # and Ctrl-Z. Otherwise it gets a new group, so that its descendants can be killed with it.
    has_terminal = _has_terminal()
    try:
        child = subprocess.Popen(command, env=env, process_group=None if has_terminal else 0)
    except OSError as error:
        raise InputError(f"cannot run {command[0]!r}: {error.strerror}") from None
    target = child.pid if has_terminal else -child.pid
    reaper.register_target(target)

    def send_signal(signum: int) -> None:
        if child.returncode is None or not has_terminal:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(target, signum)

    def forward_signal(signum: int) -> None:
        # A shell or a debugger may continue after Ctrl-C; the other signals require an exit.
        if signum != signal.SIGINT:
            signal.alarm(_GRACE_SECONDS)
        if signum != signal.SIGINT or not has_terminal:
            send_signal(signum)

    signal.signal(signal.SIGALRM, lambda *_: send_signal(signal.SIGKILL))
    _set_termination_handler(forward_signal)
    try:
        return child.wait()
    finally:
        _set_termination_handler(lambda _: None)
        signal.alarm(0)
        send_signal(signal.SIGKILL)
        reaper.unregister_target(target)
