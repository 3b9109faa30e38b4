"""What `--help` shows."""

import pytest
from typer.testing import CliRunner

from cognition_protocols.cli import worker
from cognition_protocols.cli.app import COMMANDS
from tests.support.command import run_cli

SUBCOMMANDS = ("sandbox run", "judge check", "dead-letters replay")


@pytest.mark.parametrize("command", ["", *COMMANDS, *SUBCOMMANDS])
def test_a_flag_is_shown_without_a_value(command):
    result = run_cli(*command.split(), "--help")
    assert (result.returncode, "--help" in result.stdout) == (0, True)
    assert "<bool>" not in result.stdout


def test_a_flag_of_the_worker_is_shown_without_a_value():
    output = CliRunner().invoke(worker.app, ["--help"]).stdout
    assert "--run-once" in output
    assert "<bool>" not in output


def test_the_summaries_of_commands_are_not_truncated():
    assert "..." not in run_cli("--help").stdout.partition("Commands:")[2]
