"""Kill the sandbox's processes and delete its directories when the owner exits, even on SIGKILL.

This file runs as a subprocess. The owner writes the full list of cleanup targets to its stdin
whenever the list changes. The kernel closes the pipe however the owner exits, which triggers the
cleanup. Only the standard library is imported, so that the subprocess is small and starts fast.
"""

import atexit
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache

#: A pid as kill(2) takes it (negative for a process group), or the path of a directory.
CleanupTarget = int | str

_targets: set[CleanupTarget] = set()
_lock = threading.RLock()


def register_target(target: CleanupTarget) -> None:
    with _lock:
        _targets.add(target)
        _send_targets()


def unregister_target(target: CleanupTarget) -> None:
    with _lock:
        _targets.discard(target)
        _send_targets()


def _send_targets() -> None:
    pipe = _start_reaper().stdin
    assert pipe
    pipe.write(json.dumps(list(_targets)).encode() + b"\n")


@cache
def _start_reaper() -> subprocess.Popen[bytes]:
    # Start a new session, so that a signal to the owner's process group does not reach the reaper.
    reaper = subprocess.Popen(
        [sys.executable, "-I", "-S", __file__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    atexit.register(_stop_reaper, reaper)
    return reaper


def _stop_reaper(reaper: subprocess.Popen[bytes]) -> None:
    # A forked child may hold the pipe open for longer.
    with suppress(subprocess.TimeoutExpired):
        reaper.communicate(timeout=10)


def _reap_targets() -> None:
    targets: list[CleanupTarget] = []
    for line in sys.stdin:
        if line.endswith("\n"):
            targets = json.loads(line)
    for target in targets:
        if isinstance(target, int):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(target, signal.SIGKILL)
    # Twice, because a process that is still dying can add a file during the first pass.
    for directory in targets * 2:
        if isinstance(directory, str):
            shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    _reap_targets()
