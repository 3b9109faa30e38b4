"""Starts and tunes interpreters. A child can be killed, and exits with its parent.

multiprocessing is unsuitable: fork copies held locks, and spawn reruns the caller's script.
"""

import fcntl
import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from threading import Lock
from typing import Any

from cognition_protocols.base.errors import Crashed, Error


def tune_gc(allocations: int = 10_000) -> None:
    """Collect only every ``allocations`` allocations, and never scan the existing objects.

    Call this at the end of start-up, whose objects live as long as the process.
    """
    gc.freeze()
    gc.set_threshold(allocations)


_STDERR = 2


class Channel:
    """Pickles messages directly to the socket, so that a large message is not buffered twice."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # Overrides the caller's `socket.setdefaulttimeout`.
        self._socket = connection
        self._reader, self._writer = connection.makefile("rb"), connection.makefile("wb")
        self._send_lock = Lock()

    def send(self, message: object) -> None:
        with self._send_lock:
            pickle.dump(message, self._writer, pickle.HIGHEST_PROTOCOL)
            self._writer.flush()

    def receive(self) -> Any:
        """Return the next message. Raise EOFError if the peer has closed, even mid-message."""
        try:
            return pickle.load(self._reader)
        except pickle.UnpicklingError, ConnectionError:
            raise EOFError from None

    def interrupt(self) -> None:
        """Unblock a thread in ``send`` or ``receive``, even if the other end is still open."""
        self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._writer.raw.close()
        self._socket.close()


class ChildProcess:
    """Calls ``target``, a module-level function, with the child's end of a channel.

    The child inherits ``descriptors`` under the same numbers. Its output goes to stderr, or is
    discarded if ``quiet``. ``name`` identifies it in errors. Only one thread may call ``send`` and
    ``receive``, which raise ``kill_reason`` or ``Crashed`` if the child has exited.
    """

    def __init__(
        self,
        target: Callable[[Channel], None],
        name: str,
        descriptors: Sequence[int] = (),
        *,
        quiet: bool = False,
    ) -> None:
        self._name, self._close_lock, self._closed = name, Lock(), False
        #: The reason for killing the process, or None.
        self.kill_reason: Error | None = None
        parent_socket, child_socket = socket.socketpair()
        read_end, self._parent_pipe = os.pipe()
        script = f"from {__name__} import _run_target; _run_target()"
        arguments = (target.__module__, target.__name__, child_socket.fileno(), read_end)
        # The import system ignores entries that are not strings, such as a `Path`.
        import_path = os.pathsep.join(entry for entry in sys.path if isinstance(entry, str))
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", script, *map(str, arguments)],
                env=os.environ | {"PYTHONPATH": import_path},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if quiet else _STDERR,
                stderr=subprocess.DEVNULL if quiet else None,
                pass_fds=(child_socket.fileno(), read_end, *descriptors),
                start_new_session=True,
            )
        except OSError as error:
            parent_socket.close()
            os.close(self._parent_pipe)
            raise Crashed(f"cannot start a child process: {error.strerror}") from None
        finally:
            child_socket.close()
            os.close(read_end)
        self._channel = Channel(parent_socket)
        #: The process id, which is also the id of the process group of its descendants.
        self.pid = self._process.pid

    def send(self, message: object) -> None:
        try:
            self._channel.send(message)
        except OSError:
            raise self.kill_reason or self._build_crash_error() from None

    def receive(self) -> Any:
        try:
            return self._channel.receive()
        except EOFError, OSError:
            raise self.kill_reason or self._build_crash_error() from None

    @property
    def is_alive(self) -> bool:
        # WNOWAIT leaves the process unreaped, so that `kill` can still signal its group.
        options = os.WEXITED | os.WNOHANG | os.WNOWAIT
        try:
            return not (self.kill_reason or os.waitid(os.P_PID, self.pid, options))
        except ChildProcessError:
            return False

    def interrupt_if_dead(self) -> None:
        """Unblock the channel if the process died. One of its forks may keep the channel open."""
        with self._close_lock:
            if not (self._closed or self.is_alive):
                with suppress(OSError):
                    self._channel.interrupt()

    def kill(self, reason: Error) -> None:
        """Kill the process and its descendants, and record ``reason``. Any thread may call it."""
        with self._close_lock:
            # The pid cannot be reused until the process is reaped.
            if not self._closed and not self.kill_reason:
                self.kill_reason = reason
                with suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
                with suppress(OSError):
                    self._channel.interrupt()

    def close(self) -> None:
        """Kill and reap the process. Call it from the thread that uses the channel, if any."""
        self.kill(Crashed(f"{self._name} was stopped"))
        with self._close_lock:
            if not self._closed:
                self._closed = True
                self._process.wait()
                self._channel.close()
                os.close(self._parent_pipe)

    def _build_crash_error(self) -> Crashed:
        # The channel closes shortly before the exit code is available.
        deadline = time.monotonic() + 1
        while self.is_alive and time.monotonic() < deadline:
            time.sleep(0.01)
        self.close()
        code = self._process.returncode
        if code >= 0:
            return Crashed(f"{self._name} exited with code {code}")
        if code == -signal.SIGKILL:
            return Crashed(f"{self._name} was killed, most likely for lack of memory")
        return Crashed(f"{self._name} ended on signal {-code} ({signal.strsignal(-code)})")


def _run_target() -> None:
    """The entry point of the child. ``sys.argv`` has the target and two file descriptors."""
    module_name, function_name = sys.argv[1:3]
    descriptor, parent_pipe = map(int, sys.argv[3:])
    os.set_inheritable(descriptor, False)
    # The parent holds the only write end of `parent_pipe`. When the parent dies, the kernel sends
    # SIGIO to this process group, which is fatal even during a regex match.
    fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)
    # The OOM killer should choose this process instead of the parent.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.disable()  # Imports create no garbage.
    target = getattr(import_module(module_name), function_name)
    gc.freeze()
    gc.enable()
    with suppress(EOFError, ConnectionError):
        target(Channel(socket.socket(fileno=descriptor)))
