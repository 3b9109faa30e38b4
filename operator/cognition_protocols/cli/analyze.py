"""``cognition-protocols analyze``"""

from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from cognition_protocols.base.errors import InputError
from cognition_protocols.cli.console import (
    ErrorReporter,
    print_message,
    print_warning,
    stream_results,
)
from cognition_protocols.cli.options import (
    GATE_FAILED,
    FormatOption,
    HarnessFiles,
    JudgeOption,
    Labels,
    NoCache,
    OutputOption,
    Paths,
    PricesFile,
    ProtocolFiles,
    ScoresFile,
    Since,
    Until,
    Where,
    WithContent,
    build_selection,
    check_output,
    parse_labels,
)
from cognition_protocols.report.output import write_results
lazy from cognition_protocols.queries import Files
lazy from cognition_protocols.queries.files import FilesWithContent
lazy from cognition_protocols.results.gate import Gate, parse_thresholds
lazy from cognition_protocols.results.model import SessionResult

app = typer.Typer(add_completion=False)


class _FailOn(StrEnum):
    UNKNOWN = "unknown"


@app.command()
def analyze(
    paths: Paths,
    format: FormatOption = None,
    output: OutputOption = None,
    protocol: ProtocolFiles = None,
    threshold: Annotated[
        list[str] | None,
        typer.Option(metavar="'METRIC>=N'", help="Exit with 1 unless this is true. Repeatable."),
    ] = None,
    judge: JudgeOption = False,
    agents: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A Cognition project, for prompts that were not captured."
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The timeout for each session."),
    ] = None,
    harness: HarnessFiles = None,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PROTOCOL", help="Exit with 1 unless every session used PROTOCOL. Repeatable."
        ),
    ] = None,
    fail_on: Annotated[
        _FailOn | None,
        typer.Option(help="Apply thresholds also to sessions that did not use their protocol."),
    ] = None,
    allow_unknown: Annotated[
        bool, typer.Option("--allow-unknown", help="Pass a threshold that could not be measured.")
    ] = False,
    prices: PricesFile = None,
    scores: ScoresFile = None,
    label: Labels = None,
    where: Where = None,
    since: Since = None,
    until: Until = None,
    with_content: WithContent = False,
    no_cache: NoCache = False,
) -> None:
    """Detect and evaluate the protocols in files. No server is needed."""

    check_output(output, *paths, scores, prices, *(protocol or ()), *(harness or ()))
    files = (FilesWithContent if with_content else Files)(
        paths,
        protocol_files=protocol or [],
        judge=judge,
        agents_folder=agents,
        timeout=timeout,
        harness_files=harness or [],
        labels=parse_labels(label),
        prices_file=prices,
        scores_file=scores,
        cache=not no_cache,
    )
    selection = build_selection((), (), (), since, until, where)
    thresholds = parse_thresholds(threshold or [], files.catalog, print_warning)
    for name in require or []:
        files.catalog.check_protocol(name)
    if fail_on and not thresholds and not require:
        raise InputError("--fail-on unknown has nothing to check; add --threshold or --require")
    if fail_on and allow_unknown:
        raise InputError("--allow-unknown and --fail-on unknown are mutually exclusive")
    gate = Gate(
        files.catalog,
        thresholds,
        require or [],
        fail_on_unknown="always" if fail_on else "never" if allow_unknown else "applicable",
    )
    errors = ErrorReporter()

    def iter_results() -> Iterator[SessionResult]:
        for result in stream_results(files, selection, errors, "Analysing"):
            gate.add(result)
            yield result

    get_session = files.pop_session if isinstance(files, FilesWithContent) else None
    write_results(iter_results(), format, output, files.catalog, get_session, gate, files.prices)
    for line in gate.format_lines():
        print_message(line)
    raise typer.Exit(errors.exit_code or (GATE_FAILED if gate.failed else 0))
