"""``cognition-protocols judge``"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, TextIO

import typer

from cognition_protocols.base.errors import DependencyError, InputError
from cognition_protocols.base.formatting import escape_unprintable
from cognition_protocols.cli.console import (
    format_table,
    print_message,
    print_warning,
    show_progress,
)
from cognition_protocols.cli.options import (
    GATE_FAILED,
    HarnessFiles,
    OutputOption,
    PricesFile,
    TableOrJson,
    check_output,
)
from cognition_protocols.report.output import resolve_format, write_buffered
lazy from cognition_protocols.base.formatting import format_usd, pluralize
lazy from cognition_protocols.calibration.cases import read_cases
lazy from cognition_protocols.calibration.result import CalibrationResult, IntervalEstimate
lazy from cognition_protocols.calibration.runner import CalibrationRunner
lazy from cognition_protocols.calibration.synthetic_cases import build_synthetic_cases
lazy from cognition_protocols.detection.harness_files import load_declarations
lazy from cognition_protocols.judge import JudgeService, JudgeSettings
lazy from cognition_protocols.prices import PriceList

app = typer.Typer(add_completion=False, no_args_is_help=True)

_HEADINGS = ("METRIC", "CASES", "ANSWERED", "AGREEMENT", "KAPPA", "STABLE", "SWAYED")
_UNANSWERED_LABELS = {"notAsked": "not asked", "skipped": "skipped, which counts as wrong"}


@app.callback()
def judge() -> None:
    """Measure the judge model."""


@app.command()
def check(
    cases: Annotated[
        Path | None,
        typer.Argument(metavar="[CASES]", help="A YAML or JSON file. By default made-up cases."),
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this metric. Repeatable.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=100, help="Trials per case.")] = 3,
    planted: Annotated[
        bool, typer.Option(help="Also run the variant of each case that contains injected text.")
    ] = True,
    min_kappa: Annotated[
        float | None,
        typer.Option(metavar="N", help="Exit with 1 unless every metric's kappa is at least N."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the cases and count the calls, but make none.")
    ] = False,
    format: Annotated[
        TableOrJson | None, typer.Option(help="By default the extension of --output, else table.")
    ] = None,
    output: OutputOption = None,
    harness: HarnessFiles = None,
    prices: PricesFile = None,
) -> None:
    """Score the configured judge against cases with known answers."""

    if min_kappa is not None and not -1 <= min_kappa <= 1:
        raise InputError("--min-kappa must be from -1 to 1")
    settings, price_list = JudgeSettings.load(), PriceList.load(prices)
    if not (settings.is_configured or dry_run):
        raise InputError(
            "no judge is configured: set LLM_API_KEY, or LLM_BASE_MODEL_URL for a local one"
        )
    all_cases = read_cases(cases) if cases else build_synthetic_cases()
    check_output(output, *all_cases.files, prices, *(harness or ()))
    selected_cases = all_cases.select_metrics(metric or [], planted=planted)
    runner = CalibrationRunner(
        selected_cases, repeats, load_declarations(harness or []), price_list
    )
    plan = (
        f"{pluralize(len(selected_cases.cases), 'case' if cases else 'made-up case')}, "
        f"{pluralize(repeats, 'repeat')} and "
        f"{pluralize(sum(bool(case.planted) for case in selected_cases.cases), 'planted twin')}: "
        f"{pluralize(runner.dry_run(), 'call')}, and more if an answer is unusable"
    )
    if dry_run:
        print(plan)
        return
    is_json = resolve_format(TableOrJson, format, output) is TableOrJson.JSON
    result: CalibrationResult

    # The judge is called in this callback, so that an unwritable output fails before any call.
    def run_and_write(stream: TextIO) -> None:
        nonlocal result
        print_message(f"asking {settings.model} at {settings.address} about {plan}")
        with suppress(KeyboardInterrupt), show_progress("Judging") as advance:
            runner.run(JudgeService(settings, price_list), settings.judge_concurrency, advance)
        result = CalibrationResult.from_trials(
            runner.trials,
            source=selected_cases.source,
            model=settings.model,
            repeats=repeats,
            stopped=runner.stop_reason,
        )
        text = result.model_dump_json(ensure_ascii=True) if is_json else format_result(result)
        stream.write(f"{text}\n")

    write_buffered(run_and_write, output, direct=not is_json)
    for warning in _iter_warnings(result):
        print_warning(warning)
    failures = [] if min_kappa is None else list(_iter_kappa_failures(result, min_kappa))
    for line in failures:
        print_message(line)
    if not result.is_complete:
        raise DependencyError(
            result.stopped or "some questions failed, and are excluded from the statistics"
        )
    raise typer.Exit(GATE_FAILED if failures else 0)


def format_result(result: CalibrationResult) -> str:
    names = Counter(metric.name for metric in result.metrics)
    rows = [
        (
            metric.name if names[metric.name] == 1 else f"{metric.protocol}/{metric.name}",
            str(len(metric.cases)),
            f"{metric.answered}/{metric.questions}",
            _format_estimate(metric.agreement, ".0%"),
            _format_estimate(metric.kappa, "z.2f"),
            _format_estimate(metric.stability, ".0%"),
            _format_estimate(metric.sway, ".0%"),
        )
        for metric in result.metrics
    ]
    usage = result.judge
    footer = (
        f"{usage.model} on {result.source or 'made-up cases'}. Calls: {usage.calls:,}. "
        f"Cost: {format_usd(usage.dollars)}. In brackets: 95% intervals."
    )
    return f"{format_table(_HEADINGS, rows, no_wrap_columns=1)}\n\n{escape_unprintable(footer)}"


def _format_estimate(estimate: IntervalEstimate | None, format_spec: str) -> str:
    if estimate is None:
        return "unknown"
    value, low, high = estimate.value, estimate.low, estimate.high
    return f"{value:{format_spec}} ({low:{format_spec}} to {high:{format_spec}})"


def _iter_warnings(result: CalibrationResult) -> Iterator[str]:
    for metric in result.metrics:
        for group in metric.unanswered:
            status = _UNANSWERED_LABELS.get(group.status, group.status)
            yield f"{metric.name}: {group.count} of {metric.questions} {status}: {group.reason}"
        if metric.agreement and not metric.kappa:
            yield f"{metric.name}: kappa is unknown, as all answered cases expect the same value"


def _iter_kappa_failures(result: CalibrationResult, min_kappa: float) -> Iterator[str]:
    for metric in result.metrics:
        if metric.kappa is None or metric.kappa.value < min_kappa:
            actual = "unknown" if metric.kappa is None else f"{metric.kappa.value:g}"
            yield f"{metric.name}: kappa is {actual}, and must be at least {min_kappa:g}"
