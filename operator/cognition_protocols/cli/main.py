"""The entry point of ``cognition-protocols``. It tunes the process before any slow import."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable

from cognition_protocols.base.errors import Error
lazy from cognition_protocols.cli.app import app
lazy from cognition_protocols.cli.console import print_message

# These either exit soon, or call `tune_gc` after their start-up.
_TUNED_COMMANDS = {"--help", "analyze", "compare", "rules", "serve", "skills"}


def run_command(command: Callable[[], object], *, exit_code: int | None = None) -> None:
    """Run ``command``, converting a user-facing ``Error`` to one line and an exit code."""
    # Results are UTF-8 whatever the locale, as they are in a file.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        command()
    except Error as error:
        print_message(f"error: {error}")
        sys.exit(exit_code or error.exit_code)


def main() -> None:
    if set(sys.argv[1:2]) & _TUNED_COMMANDS:
        # Start-up creates objects that all survive, so collecting them, also at exit, is wasted.
        gc.set_threshold(400_000)
        atexit.register(gc.freeze)
        # Otherwise pydantic reads the metadata of every installed package to find its plugins.
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    run_command(app)
