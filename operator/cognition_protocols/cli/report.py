"""``cognition-protocols report``"""

from pathlib import Path
from typing import Annotated

import typer

from cognition_protocols.base.errors import InputError
from cognition_protocols.cli.console import ErrorReporter, stream_results
from cognition_protocols.cli.options import (
    AgentFilter,
    DataOption,
    FormatOption,
    OutputOption,
    ProtocolFilter,
    Since,
    Until,
    Where,
    WithContent,
    build_selection,
)
from cognition_protocols.report.output import write_results
lazy from cognition_protocols.cli.monitor_gate import run_monitor_gate
lazy from cognition_protocols.queries.source import open_blocking
lazy from cognition_protocols.queries.stores import create_stored_results
lazy from cognition_protocols.session import Session

app = typer.Typer(add_completion=False)


@app.command()
def report(
    sessions: Annotated[
        list[str] | None, typer.Argument(metavar="[SESSION]...", help="By default, all.")
    ] = None,
    protocol: ProtocolFilter = None,
    agent: AgentFilter = None,
    since: Since = None,
    until: Until = None,
    format: FormatOption = None,
    output: OutputOption = None,
    where: Where = None,
    with_content: WithContent = False,
    monitor: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Show this ProtocolMonitor instead, and exit with 1 unless it passes. Repeatable.",
        ),
    ] = None,
    allow_unknown: Annotated[
        bool, typer.Option("--allow-unknown", help="Let --monitor pass on Unknown.")
    ] = False,
    data: DataOption = None,
) -> None:
    """Show the reports in the graph, or in an embedded store."""

    errors, stored = ErrorReporter(), create_stored_results(data)
    if monitor:
        flags: dict[str, object] = {
            "SESSION": sessions,
            "--protocol": protocol,
            "--agent": agent,
            "--since": since,
        }
        flags |= {"--where": where, "--with-content": with_content}
        for flag in filter(flags.get, flags):
            raise InputError(
                f"{flag} cannot be combined with --monitor, whose spec selects sessions"
            )
        raise typer.Exit(
            run_monitor_gate(stored, monitor, until, format, output, allow_unknown=allow_unknown)
        )
    if allow_unknown:
        raise InputError("--allow-unknown needs --monitor")
    selection = build_selection(sessions, protocol, agent, since, until, where)
    with open_blocking(stored) as blocking:

        def get_session(session_id: str) -> Session:
            return blocking.run(lambda source: source.get_session(session_id))

        session_loader = get_session if with_content else None
        results = stream_results(stored, selection, errors, "Reading")
        prices = stored.prices if with_content else None
        write_results(results, format, output, stored.catalog, session_loader, prices=prices)
    raise typer.Exit(errors.exit_code)
