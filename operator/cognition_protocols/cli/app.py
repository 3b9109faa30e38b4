"""The group of subcommands.

Each subcommand is the Typer ``app`` of the module with its name. Only the invoked module is
imported, because the Kubernetes and Neo4j clients take seconds to load.
"""

from importlib import import_module, metadata
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

COMMANDS = (
    "analyze",
    "report",
    "compare",
    "rules",
    "skills",
    "serve",
    "mcp",
    "load",
    "export",
    "annotate",
    "agents",
    "metrics",
    "doctor",
    "judge",
    "operator",
    "bridge",
    "intake",
    "backfill",
    "dead-letters",
    "forget",
    "sandbox",
)


class _LazyGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"{__package__}.{cmd_name.replace('-', '_')}")
        module.app.rich_markup_mode = app.rich_markup_mode
        command = typer.main.get_command(module.app)
        command.name = cmd_name
        # Without `short_help`, the list of commands truncates each summary to one line.
        command.short_help = (command.help or "").partition("\n\n")[0]
        return command


# Plain tracebacks: the decorated ones can print local variables, and those hold passwords.
# Plain help: the formatted one shows "<bool>" beside each flag, although a flag takes no value.
app = typer.Typer(
    cls=_LazyGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(metadata.version("cognition-protocols"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Find out whether agents had a coordination protocol, used it, and what it cost."""
