"""The download cache. An incomplete entry is deleted and downloaded again."""

import hashlib
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

lazy import filelock
lazy import platformdirs

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.base.formatting import escape_unprintable
from cognition_protocols.sandbox.process import Process
from cognition_protocols.sandbox.settings import SandboxSettings

_EXTRA_MODULES = ("filelock", "rattler")
_PROGRESS_SECONDS = 5


def print_status(line: str) -> None:
    # A single write, so that lines from concurrent downloads do not interleave.
    sys.stderr.write(f"sandbox: {escape_unprintable(line)}\n")


def get_cache_directory() -> Path:
    """Return the cache directory. Raise DependencyError if the ``sandbox`` extra is missing."""
    if not all(map(find_spec, _EXTRA_MODULES)):
        raise DependencyError(
            "the sandbox needs its extra: run pip install '.[sandbox]' in the project's directory"
        )

    configured = SandboxSettings.load().sandbox_cache
    return (
        (configured or platformdirs.user_cache_path("cognition-protocols")).expanduser().absolute()
    )


def ensure_cached(
    name: str, pins: Sequence[str], populate: Callable[[Path], None], parent: Path | None = None
) -> Path:
    """Return the cache entry for ``pins``. Call ``populate`` first if the entry is incomplete.

    ``parent`` replaces the cache directory.
    """
    digest = hashlib.sha256("\n".join(pins).encode()).hexdigest()[:8]
    directory = (parent or get_cache_directory()) / f"{name}-{digest}"
    # Use a marker file, not a rename: conda writes the directory's path into installed files.
    marker = directory / ".complete"
    if marker.exists():
        return directory

    lock = filelock.FileLock(f"{directory}.lock")
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            print_status(f"waiting for another process that is downloading {name}")
            lock.acquire()
        if not marker.exists():
            print_status(f"downloading {', '.join(pins)} to {directory} (first use only)")
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            populate(directory)
            marker.touch()
    except OSError as error:
        raise DependencyError(
            f"cannot write to {directory.parent} ({error.strerror}); "
            "set COGNITION_PROTOCOLS_SANDBOX_CACHE to another directory"
        ) from None
    finally:
        lock.release()
    return directory


def run_concurrently(*downloads: Callable[[], object]) -> None:
    """Run ``downloads`` in threads and wait for all. Raise the first error immediately."""
    errors: SimpleQueue[BaseException | None] = SimpleQueue()

    def run_download(download: Callable[[], object]) -> None:
        try:
            download()
        except BaseException as error:
            errors.put(error)
        else:
            errors.put(None)

    # Not an executor, whose threads are joined at exit: Ctrl-C would wait for the downloads.
    # Not multiprocessing's ThreadPool, which starts a resource tracker process.
    for download in downloads:
        Thread(target=run_download, args=(download,), daemon=True).start()
    for _ in downloads:
        if (error := errors.get()) is not None:
            raise error


def run_downloader(
    name: str,
    command: Sequence[str | Path],
    directory: Path,
    format_progress: Callable[[str], str],
    variables: Mapping[str, str] | None = None,
) -> None:
    """Run the download ``command`` to completion. ``format_progress`` summarizes its log."""
    log_path = directory / "download.log"
    start_time = time.monotonic()
    with Process(f"the download of {name}", command, log_path, variables=variables) as downloader:
        while downloader.wait(_PROGRESS_SECONDS) is None:
            elapsed = time.monotonic() - start_time
            print_status(f"{name}: {format_progress(downloader.log())} ({elapsed:.0f} s)")
        if downloader.returncode:
            raise downloader.build_error(
                f"failed; check the network and try again, or see {log_path}"
            )
    log_path.unlink()
