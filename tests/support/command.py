"""Runs the `cognition-protocols` command, in the test's process or in a subprocess."""

import asyncio
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest import mock

from typer.testing import CliRunner

lazy from cognition_protocols.cli import main

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "sessions"


def run_cli(*arguments, env=None, stdin=None):
    """Run the command in this process, from ROOT, and return a `CompletedProcess`.

    This saves the seconds that a subprocess spends on imports. It replaces `os.environ` and the
    standard streams while it runs, so calls must not overlap. An uncaught exception propagates.
    Use a subprocess to test signals, memory, imports, or variables that Python reads at startup.
    """
    arguments = [str(argument) for argument in arguments]
    variables = {name: str(value) for name, value in (env or {}).items()}
    with (
        chdir(ROOT),
        _reset_logging(),
        CliRunner().isolation(input=stdin, env=variables) as (stdout, stderr, _),
    ):
        exit_code = _call_outside_event_loop(_call_main, arguments)
        sys.stdout.flush()
        sys.stderr.flush()
        return subprocess.CompletedProcess(
            arguments, exit_code, stdout.getvalue().decode(), stderr.getvalue().decode()
        )


def _call_main(arguments):
    with mock.patch.object(sys, "argv", ["cognition-protocols", *arguments]):
        try:
            main.main()
        except SystemExit as system_exit:
            return system_exit.code or 0
    return 0


def _call_outside_event_loop(function, *arguments):
    """Commands call `asyncio.run`, which fails in the thread of an async test or of Playwright."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *arguments).result()
    return function(*arguments)


@contextmanager
def _reset_logging():
    """Detach pytest's handlers, so that log records reach stderr as in a new process."""
    loggers = [logging.root, logging.getLogger("cognition_protocols")]
    levels = [logger.level for logger in loggers]
    try:
        with mock.patch.object(logging.root, "handlers", []):
            yield
    finally:
        logging.captureWarnings(False)
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def run_cli_subprocess(*arguments, env=None, stdin=None):
    """Run the installed command in a subprocess, from ROOT."""
    return subprocess.run(
        [Path(sys.executable).with_name("cognition-protocols"), *arguments],
        env=os.environ | (env or {}),
        input=stdin or "",
        capture_output=True,
        encoding="utf-8",
        cwd=ROOT,
        timeout=280,
    )
