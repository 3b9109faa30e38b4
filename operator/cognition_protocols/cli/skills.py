"""``cognition-protocols skills``"""

from enum import StrEnum
from typing import Annotated, TextIO

import typer

from cognition_protocols.base.errors import InputError
from cognition_protocols.cli.console import ErrorReporter, print_warning, stream_results
from cognition_protocols.cli.options import (
    AgentFilter,
    DataOption,
    HarnessFiles,
    NoCache,
    OutputOption,
    ProtocolFilter,
    Since,
    Until,
    Where,
    build_selection,
    check_output,
)
from cognition_protocols.report.output import Format, resolve_format, write_buffered
lazy from cognition_protocols.queries import Files
lazy from cognition_protocols.queries.stores import create_stored_results
lazy from cognition_protocols.report import skills as writers
lazy from cognition_protocols.results.skills import aggregate_skills

app = typer.Typer(add_completion=False)


class _Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


@app.command()
def skills(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH]...",
            help="Files, a harness's history directory, or - for stdin. By default, the graph.",
        ),
    ] = None,
    protocol: ProtocolFilter = None,
    agent: AgentFilter = None,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    harness: HarnessFiles = None,
    format: Annotated[
        _Format | None,
        typer.Option("--format", help="By default the extension of --output, or else table."),
    ] = None,
    output: OutputOption = None,
    data: DataOption = None,
    no_cache: NoCache = False,
) -> None:
    """Show how often each skill was listed and used, and what listing it costs."""

    if harness and not paths:
        raise InputError("--harness needs a PATH: stored sessions are analysed already")
    if paths and data:
        raise InputError("--data cannot be combined with a PATH")
    check_output(output, *(paths or ()), *(harness or ()))
    if resolve_format(Format, None, output) is Format.HTML and not format:
        raise InputError("skills has no HTML format; write a table, JSON or CSV")
    format = resolve_format(_Format, format, output)
    write = {
        _Format.TABLE: writers.write_table,
        _Format.JSON: writers.write_json,
        _Format.CSV: writers.write_csv,
    }[format]
    selection, errors = build_selection((), protocol, agent, since, until, where), ErrorReporter()
    source = (
        Files(paths, harness_files=harness or [], evaluate=False, cache=not no_cache)
        if paths
        else create_stored_results(data)
    )

    def write_report(file: TextIO) -> None:
        report = aggregate_skills(stream_results(source, selection, errors, "Reading"))
        write(report, file)
        if format is _Format.CSV:
            for warning in report.warnings:
                print_warning(warning)

    write_buffered(write_report, output, direct=format is _Format.TABLE)
    raise typer.Exit(errors.exit_code)
