"""`skills` and `analyze` against other tools that read Claude Code transcripts.

The tools are installed in ``build/peers``, and each runs in a new home directory with no network.
This needs Linux and npm.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from benchmarks.files import Timing, time_with_children
from benchmarks.inputs import write_sessions
from benchmarks.measurements import Measurement
from cognition_protocols.cli.console import print_message
from cognition_protocols.sandbox.stack import COMMAND

_INSTALL_DIRECTORY = Path("build/peers").absolute()
_NPM_PACKAGES = ("codeburn@0.9.15", "ccusage@20.0.24")
_PYPI_PACKAGES = ("agentsview==0.46.1",)
_NPM_BIN, _PYPI_BIN = _INSTALL_DIRECTORY / "node_modules/.bin", _INSTALL_DIRECTORY / "venv/bin"
_OUR_COMMANDS = {
    "skills": [*COMMAND, "skills", ".claude"],
    "analyze": [*COMMAND, "analyze", ".claude"],
}
_PEER_COMMANDS = {
    "codeburn": [str(_NPM_BIN / "codeburn"), "report", "--period", "all"],
    "ccusage": [str(_NPM_BIN / "ccusage"), "daily", "--offline"],
    "agentsview": [str(_PYPI_BIN / "agentsview"), "sync"],
}
# No network, and no process outlives the command.
_UNSHARE = ("unshare", "--map-root-user", "--net", "--pid", "--kill-child")
#: The highest ratios to codeburn's time, for the first and the second run.
_TARGETS = (1, 0.5)


def measure_peers(transcript_count: int, round_count: int) -> Iterator[Measurement]:
    if missing := [name for name in ("npm", "unshare") if not shutil.which(name)]:
        print_message(f"Skipping the peers, which need {' and '.join(missing)}")
        return
    _install_peers()
    commands = _OUR_COMMANDS | _PEER_COMMANDS
    with tempfile.TemporaryDirectory() as directory:
        history = Path(directory, "history")
        write_sessions(history / "projects", "Claude Code", transcript_count)
        rounds = [
            {name: _time_two_runs(command, history) for name, command in commands.items()}
            for _ in range(round_count)
        ]
    for run, name, peer, clock in product((0, 1), _OUR_COMMANDS, _PEER_COMMANDS, (0, 1)):
        run_name, clock_name = ("First", "Second")[run], Timing._fields[clock]
        yield Measurement(
            name=f"{run_name} run of {name}, {transcript_count:,} transcripts, {clock_name}",
            against=peer,
            unit="s",
            rounds=[(times[name][run][clock], times[peer][run][clock]) for times in rounds],
            at_most=_TARGETS[run] if peer == "codeburn" else None,
        )


def _install_peers() -> None:
    marker = _INSTALL_DIRECTORY / "installed.txt"
    pins = "\n".join([*_NPM_PACKAGES, *_PYPI_PACKAGES])
    if marker.exists() and marker.read_text() == pins:
        return
    commands: list[list[str | Path]] = [
        ["npm", "install", "--prefix", _INSTALL_DIRECTORY, "--no-audit", *_NPM_PACKAGES],
        [sys.executable, "-m", "venv", _PYPI_BIN.parent],
        [_PYPI_BIN / "pip", "install", "--quiet", "--only-binary=:all:", *_PYPI_PACKAGES],
    ]
    for command in commands:
        subprocess.run(command, check=True, stdout=sys.stderr)
    marker.write_text(pins)


def _time_two_runs(command: Sequence[str], history: Path) -> list[Timing]:
    """Run ``command`` twice, in a home directory that has only ``history``."""
    with tempfile.TemporaryDirectory() as home:
        shutil.copytree(history, Path(home, ".claude"), copy_function=os.link)
        variables = {"HOME": home, "PATH": os.environ["PATH"], "AGENTSVIEW_NO_DAEMON": "1"}

        def run_command() -> None:
            subprocess.run(
                [*_UNSHARE, *command],
                cwd=home,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                check=True,
            )

        return [time_with_children(run_command) for _ in range(2)]
