"""``cognition-protocols compare``"""

import os
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from cognition_protocols.base.errors import InputError
from cognition_protocols.cli.console import (
    ErrorReporter,
    print_message,
    print_warning,
    show_progress,
)
from cognition_protocols.cli.options import (
    GATE_FAILED,
    AgentFilter,
    DataOption,
    HarnessFiles,
    JudgeOption,
    NoCache,
    OutputOption,
    PricesFile,
    ScoresFile,
    Since,
    Until,
    Where,
    build_selection,
    check_output,
)
from cognition_protocols.report.output import resolve_format, write_buffered
from cognition_protocols.results.comparison.model import (
    DEFAULT_MIN_EFFECT,
    INCOMPLETE_WARNING,
    MIN_EFFECT_HELP,
    ComparisonReport,
    parse_min_effect,
)
from cognition_protocols.runtime.child_process import tune_gc
lazy from cognition_protocols.queries.functions import create_source
lazy from cognition_protocols.queries.source import Callbacks, ComparisonQuery, open_blocking
lazy from cognition_protocols.report.comparison import get_writer, write_table

app = typer.Typer(add_completion=False)


class _Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    HTML = "html"
    MARKDOWN = "markdown"


class _FailOn(StrEnum):
    WORSE = "worse"
    CHANGED = "changed"
    UNKNOWN = "unknown"


@app.command()
def compare(
    by: Annotated[
        str,
        typer.Option(
            metavar="KEY",
            help="The key to group by: a label, path, activated.PROTOCOL, rule.NAME, skill.NAME "
            "or skillVersion.NAME.",
        ),
    ],
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH]...", help="Files, directories, or - for stdin. By default, the graph."
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="VALUE",
            help="The group to compare with. By default the one named baseline, control, before "
            "or old, and otherwise the first.",
        ),
    ] = None,
    pair_by: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="Pair the runs of one task: a label, or sessionId."),
    ] = None,
    measure: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this measure, or this protocol's. Repeatable."),
    ] = None,
    min_effect: Annotated[
        str, typer.Option(metavar="SHARE", help=MIN_EFFECT_HELP)
    ] = f"{DEFAULT_MIN_EFFECT:.0%}",
    lower_is_better: Annotated[
        list[str] | None,
        typer.Option(metavar="SCORE", help="A score for which lower is better. Repeatable."),
    ] = None,
    details: Annotated[
        bool, typer.Option("--details", help="List every measure in the table format.")
    ] = False,
    fail_on: Annotated[
        list[_FailOn] | None,
        typer.Option(help="Exit with 1 on this verdict; each also fails on worse. Repeatable."),
    ] = None,
    allow_unknown: Annotated[
        bool, typer.Option("--allow-unknown", help="Let --fail-on pass unmeasured values.")
    ] = False,
    protocol: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|FILE",
            help="Only sessions with this protocol, or a CognitionProtocol to load. Repeatable.",
        ),
    ] = None,
    agent: AgentFilter = None,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    judge: JudgeOption = False,
    harness: HarnessFiles = None,
    prices: PricesFile = None,
    scores: ScoresFile = None,
    format: Annotated[
        _Format | None,
        typer.Option("--format", help="By default the extension of --output, or else table."),
    ] = None,
    output: OutputOption = None,
    no_cache: NoCache = False,
    data: DataOption = None,
) -> None:
    """Test whether groups of sessions differ, with effect sizes and confidence intervals."""

    check_output(output, *(paths or ()), scores, prices, *(protocol or ()), *(harness or ()))
    if allow_unknown and _FailOn.UNKNOWN in (fail_on or ()):
        raise InputError("--allow-unknown and --fail-on unknown are mutually exclusive")
    fraction = parse_min_effect(min_effect)
    format = resolve_format(_Format, format, output)
    definitions = [argument for argument in protocol or () if _is_file(argument)]
    names = [argument for argument in protocol or () if argument not in definitions]
    selection, errors = build_selection((), names, agent, since, until, where), ErrorReporter()
    measures = [name for argument in measure or () for name in argument.split(",")]
    query = ComparisonQuery(by, baseline, pair_by, measures, fraction, lower_is_better or ())
    source = create_source(
        paths or [],
        protocol_files=definitions,
        harness_files=harness or [],
        judge=judge,
        prices_file=prices,
        scores_file=scores,
        data=data,
        cache=not no_cache,
    )
    # While a large graph is read, the garbage collector would repeatedly traverse scipy's objects.
    tune_gc(100_000)
    with show_progress("Reading") as advance, open_blocking(source) as blocking:
        callbacks = Callbacks(errors.report_error, advance, print_warning)
        report = blocking.run(lambda source: source.compare(query, selection, callbacks))
    if errors.exit_code:
        report.warnings.insert(0, INCOMPLETE_WARNING)
    if format is _Format.TABLE:
        show_details = details or bool(measures)
        write_buffered(partial(write_table, report, show_details=show_details), output, direct=True)
    else:
        write_buffered(partial(get_writer(format, source.catalog), report), output, direct=False)
    if format is _Format.CSV:
        for warning in report.warnings:
            print_warning(warning)
        print_message(report.note)
    unmeasured = [] if allow_unknown else _find_unmeasured(report, measures)
    failed = _report_gate_failures(report, fail_on, unmeasured) if fail_on else False
    raise typer.Exit(errors.exit_code or (GATE_FAILED if failed else 0))


def _is_file(argument: str) -> bool:
    """Return whether a ``--protocol`` argument is a file, as opposed to a protocol name."""
    extension = Path(argument).suffix.lower()
    return os.sep in argument or extension in (".yaml", ".yml", ".json") or os.path.isfile(argument)  # noqa: PTH113


def _find_unmeasured(report: ComparisonReport, measures: Sequence[str]) -> list[str]:
    """Describe each group with no value at all, and each of ``measures`` that a group lacks."""
    measured_groups = {row.group for row in report.comparisons if row.difference is not None}
    return [
        f"no measure of {group.name} could be compared"
        for group in report.groups[1:]
        if group.name not in measured_groups
    ] + [
        f"{row.measure} of {row.group} could not be compared"
        for row in report.comparisons
        if row.difference is None and row.group in measured_groups and row.is_named_by(measures)
    ]


def _report_gate_failures(
    report: ComparisonReport, fail_on: Sequence[str], unmeasured: Sequence[str]
) -> bool:
    """Print each reason why ``--fail-on`` fails, and return whether there is any."""
    for problem in unmeasured:
        print_message(f"failed: {problem}; pass --allow-unknown to ignore this")
    failing = [
        comparison
        for comparison in report.comparisons
        if comparison.verdict in (_FailOn.WORSE, *fail_on)
    ]
    for comparison in failing:
        print_message(f"failed: {comparison.measure} is {comparison.verdict} in {comparison.group}")
    verdicts = Counter(comparison.verdict for comparison in report.comparisons)
    if verdicts["unknown"] and not failing and not unmeasured:
        print_warning(
            f"passed with {verdicts['unknown']} of {verdicts.total()} verdicts unknown; "
            "--fail-on unknown fails on those"
        )
    return bool(failing or unmeasured)
