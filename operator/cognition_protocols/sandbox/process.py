"""A subprocess that can be stopped, killed, suspended and restarted, and dies with its parent."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.sandbox import reaper
from cognition_protocols.sandbox.settings import SandboxSettings

# Variables that would point a server or a client at something outside the sandbox.
_EXCLUDED_PREFIXES = ("NEO4J_", "RABBITMQ_", "KUBERNETES_", "KUBECONFIG", "ETCD_", "ERL_")
# The headless shell comes first: it opens a page with a third of the full browser's CPU time.
_BROWSERS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")


def find_browser_executable() -> str | None:
    """Return the path of an installed Chromium, if there is one."""
    return next(filter(None, map(shutil.which, _BROWSERS)), None)


def get_inherited_environment() -> dict[str, str]:
    """Return ``os.environ`` without the variables that point at servers outside the sandbox."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(_EXCLUDED_PREFIXES)
    }
    no_proxy = ",".join(filter(None, (env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1")))
    if not no_proxy.startswith("*"):
        env |= {"no_proxy": no_proxy, "NO_PROXY": no_proxy}
    return env | {"KUBECONFIG": os.devnull}


class StartFailed(DependencyError):
    """A process exited or timed out. The message is one line; ``tail`` is the end of its log."""

    def __init__(self, message: str, tail: str) -> None:
        super().__init__(message)
        self.tail = tail
        self.add_note(tail)


class Process:
    """A subprocess in a new process group, which receives all signals. It logs to ``log_path``.

    ``variables`` are added to the inherited environment. As a context manager, the process is
    started and ready on entry, and killed on exit.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        log_path: Path,
        *,
        variables: Mapping[str, str] | None = None,
        is_ready: Callable[[], bool] = lambda: True,
    ) -> None:
        self.name = name
        self.command = list(command)
        self.log_path = log_path
        self.variables = dict(variables or {})
        self._is_ready = is_ready
        self._child: subprocess.Popen[bytes] | None = None
        self._group: int | None = None
        self._log_start = 0

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def pid(self) -> int:
        assert self._child, f"{self.name} was never started"
        return self._child.pid

    @property
    def returncode(self) -> int | None:
        if self._child and self._child.poll() is not None:
            self._kill_group()
        return self._child.returncode if self._child else None

    @property
    def running(self) -> bool:
        return self._child is not None and self.returncode is None

    def start(self) -> Self:
        """Start or resume the process unless it is running, and wait until it is ready."""
        try:
            self.launch()
            self.wait_until_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def launch(self) -> None:
        """Start the process without waiting, so that several can start up concurrently."""
        if self.running:
            self.thaw()
            return
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("ab") as log:
            self._log_start = log.tell()
            try:
                self._child = subprocess.Popen(
                    self.command,
                    env=get_inherited_environment() | self.variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise DependencyError(f"cannot start {self.name}: {error}") from None
        self._group = self._child.pid
        reaper.register_target(-self._group)

    def wait_until_ready(self, timeout: float | None = None) -> None:
        timeout = timeout or SandboxSettings.load().sandbox_start_seconds
        deadline = time.monotonic() + timeout
        while not self._is_ready():
            if not self.running:
                raise self.build_error(f"exited with code {self.returncode} before it was ready")
            if time.monotonic() > deadline:
                raise self.build_error(f"was not ready after {timeout:g} s")
            time.sleep(0.1)

    def wait(self, timeout: float | None = None) -> int | None:
        """Return the exit code, or None if the process is still running after ``timeout``."""
        if self._child:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(timeout)
        return self.returncode

    def stop(self, timeout: float = 60) -> int | None:
        """Send SIGTERM, then SIGKILL after ``timeout`` seconds. Return the exit code."""
        self.send_signal(signal.SIGTERM)
        self.thaw()
        self.wait(timeout)
        self.kill()
        return self.returncode

    def kill(self) -> None:
        self._kill_group()
        self.wait()

    def restart(self) -> None:
        self.stop()
        self.start()

    def freeze(self) -> None:
        """Send SIGSTOP. Connections stay open but get no response, as with a hung server."""
        self.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.send_signal(signal.SIGCONT)

    def send_signal(self, signum: int) -> None:
        if self._group is not None:
            # macOS returns EPERM for a group that contains only zombies.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._group, signum)

    def measure_rss_mib(self) -> float:
        """Return the total RSS of the process and its descendants, in MiB."""
        process = psutil.Process(self.pid)
        size = process.memory_info().rss
        for child in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                size += child.memory_info().rss
        return size / 2**20

    def log(self) -> str:
        """Return the output since the last start. The log file also contains earlier runs."""
        with self.log_path.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")

    def build_error(self, description: str) -> StartFailed:
        tail = "\n".join(line[:400] for line in self.log().strip().splitlines()[-30:])
        return StartFailed(f"{self.name} {description}", tail)

    def _kill_group(self) -> None:
        # Clear the group id immediately: once the group is empty, the kernel may reuse the id.
        if self._group is not None:
            self.send_signal(signal.SIGKILL)
            reaper.unregister_target(-self._group)
            self._group = None
