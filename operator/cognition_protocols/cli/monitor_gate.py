"""``cognition-protocols report --monitor FILE``"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from cognition_protocols.base.errors import Error, InputError
from cognition_protocols.base.formatting import format_list
from cognition_protocols.cli.console import format_table, print_message, print_warning
from cognition_protocols.cli.options import GATE_FAILED, check_output
from cognition_protocols.queries.repository import ResultRepository
from cognition_protocols.queries.source import open_blocking
from cognition_protocols.report.output import Format, resolve_format, write_buffered
from cognition_protocols.results.monitors.model import MonitorReport, MonitorsReport
from cognition_protocols.results.monitors.spec import read_monitors

_HEADINGS = "MONITOR", "MEASURE", "BOUNDS", "MEAN", "95% INTERVAL", "COUNT", "UNKNOWN", "PASSED"


def run_monitor_gate(
    repository: ResultRepository,
    paths: Sequence[Path],
    end_time: datetime | None,
    output_format: Format | None,
    output: Path | None,
    *,
    allow_unknown: bool,
) -> int:
    """Evaluate the monitors in the files at ``paths``, write them, and return the exit code."""
    check_output(output, *paths)
    specs, output_format = read_monitors(paths), resolve_format(Format, output_format, output)
    if output_format not in (Format.TABLE, Format.JSON):
        raise InputError(f"--monitor writes the formats table and json, not {output_format}")

    async def evaluate_all(source: ResultRepository) -> list[MonitorReport]:
        return [await source.evaluate_monitor(*item, end_time) for item in specs.items()]

    with open_blocking(repository) as blocking:
        reports = blocking.run(evaluate_all)
    if output_format is Format.JSON:
        text = MonitorsReport(monitors=reports).model_dump_json(indent=2)
    else:
        text = format_table(_HEADINGS, (row for report in reports for row in _iter_rows(report)))
    write_buffered(lambda file: print(text, file=file), output, direct=False)
    for report in reports:
        _print_outcome(report)
    return max(_get_exit_code(report, allow_unknown=allow_unknown) for report in reports)


def _iter_rows(report: MonitorReport) -> Iterator[list[str]]:
    for result in report.objectives:
        bounds = {"min": result.min, "max": result.max}
        yield [
            report.name,
            result.measure,
            ", ".join(f"{key} {bound:g}" for key, bound in bounds.items() if bound is not None),
            "-" if result.value is None else f"{result.value:.6g}",
            "-" if result.low is None else f"{result.low:.6g} to {result.high:.6g}",
            *("-" if n is None else f"{n:,}" for n in (result.count, result.unknown_count)),
            result.passed,
        ]
    if report.comparison and report.spec.compare:
        by = report.spec.compare.by
        yield [report.name, f"by {by}", "not worse", *"----", report.comparison.passed]


def _print_outcome(report: MonitorReport) -> None:
    for warning in report.warnings:
        print_warning(f"{report.name}: {warning}")
    outcome = {"True": "passed", "False": "failed", "Unknown": "unknown"}[report.passed]
    print_message(f"{outcome}: {report.name}: {report.message}")
    if report.spec_error and report.reason != InputError.reason:
        print_message(f"error: {report.name}: {report.spec_error}")
    for result in report.objectives:
        if result.offending_sessions:
            sessions = format_list(result.offending_sessions)
            print_message(f"  newest sessions beyond the bound of {result.measure}: {sessions}")


def _get_exit_code(report: MonitorReport, *, allow_unknown: bool) -> int:
    if report.session_count is None:
        return Error.exit_code
    if report.spec_error:
        return InputError.exit_code
    return (
        0
        if report.passed == "True" or (allow_unknown and report.passed == "Unknown")
        else GATE_FAILED
    )
