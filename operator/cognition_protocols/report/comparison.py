"""Renders a comparison as a table, Markdown, JSON, CSV or HTML."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, TextIO

from cognition_protocols.base.formatting import pluralize
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.report.assets import get_metric_titles, get_template_environment
from cognition_protocols.report.layout import Layout
from cognition_protocols.report.markdown import escape_markdown, format_table
from cognition_protocols.report.serialization import write_csv_row
from cognition_protocols.results.comparison.model import (
    DEFAULT_MIN_EFFECT,
    SCORE_PREFIX,
    Comparison,
    ComparisonReport,
    Side,
    Verdict,
)

METHOD_NOTE = (
    "Each interval is at 95%. Verdicts are corrected for the number of comparisons, so an "
    "interval can exclude 0 while its verdict is unknown."
)
HEADINGS = ("Measure", "Baseline", "Candidate", "Difference", "95% interval", "Left out", "Verdict")

_VERDICT_ORDER: tuple[Verdict, ...] = ("worse", "better", "changed", "unknown", "no-difference")
# A section with at most this many rows has no collapsed part.
_MAX_EXPANDED_ROWS = 8
_RATE_UNITS = ("boolean", "share")


class Section(NamedTuple):
    """One group against the baseline."""

    title: str
    summary: str
    #: Scores and outcomes, then the cost, then other measures that are worse or changed.
    comparisons: list[Comparison]
    #: The other measures, which are collapsed.
    details: list[Comparison]

    @property
    def details_summary(self) -> str:
        return f"{pluralize(len(self.details), 'more measure')}: {_count_verdicts(self.details)}"


def iter_sections(report: ComparisonReport) -> Iterator[Section]:
    baseline, *others = report.groups
    for group in others:
        rows = [row for row in report.comparisons if row.group == group.name]
        has_dollars = any(row.measure == "dollars" and row.difference is not None for row in rows)
        costs = ("dollars",) if has_dollars else ("dollars", "tokens")
        rows.sort(
            key=lambda row: (
                not _is_outcome(row),
                row.measure not in costs,
                _VERDICT_ORDER.index(row.verdict),
            )
        )
        primary: list[Comparison] = []
        details: list[Comparison] = []
        for row in rows:
            is_primary = (
                _is_outcome(row) or row.measure in costs or row.verdict in ("worse", "changed")
            )
            (primary if is_primary else details).append(row)
        if not primary or len(rows) <= _MAX_EXPANDED_ROWS:
            primary, details = rows, []
        title = (
            f"{report.by}: {group.name} ({pluralize(group.sessions, 'session')}) against the "
            f"baseline {baseline.name} ({baseline.sessions:,})"
        )
        if report.pair_by:
            title += f", paired by {report.pair_by}"
        yield Section(title, _count_verdicts(rows), primary, details)


def _is_outcome(comparison: Comparison) -> bool:
    return comparison.outcome or comparison.measure.startswith(SCORE_PREFIX)


def _count_verdicts(comparisons: Iterable[Comparison]) -> str:
    counts = Counter(comparison.verdict for comparison in comparisons)
    return ", ".join(
        f"{counts[verdict]} {verdict.replace('no-', 'with no ')}"
        for verdict in _VERDICT_ORDER
        if counts[verdict]
    )


def format_comparison_cells(
    comparison: Comparison, report: ComparisonReport | None = None
) -> tuple[str, ...]:
    """Return one cell for each of ``HEADINGS``. Without ``report``, assume default options."""
    unit, low, high = comparison.unit, comparison.low, comparison.high
    left_out = comparison.baseline.left_out, comparison.candidate.left_out
    return (
        comparison.measure,
        _format_mean(comparison.baseline, unit),
        _format_mean(comparison.candidate, unit),
        "" if comparison.difference is None else _format_difference(comparison.difference, unit),
        ""
        if low is None or high is None
        else f"{_format_difference(low, unit)} to {_format_difference(high, unit)}",
        f"{left_out[0]:,} and {left_out[1]:,}" if any(left_out) else "",
        _format_verdict(comparison, report),
    )


def _format_verdict(comparison: Comparison, report: ComparisonReport | None) -> str:
    paired = bool(report and report.pair_by)
    min_effect = report.min_effect if report else DEFAULT_MIN_EFFECT
    if comparison.verdict == "no-difference":
        if (comparison.low or 0) > 0 or (comparison.high or 0) < 0:
            return f"no difference: within {min_effect * 100:g}%"
        return "no difference found"
    if comparison.verdict != "unknown":
        return f"{comparison.verdict}: {'higher' if (comparison.difference or 0) > 0 else 'lower'}"
    if comparison.sessions_needed:
        noun = "pairs" if paired else "sessions a group"
        return f"unknown: needs about {comparison.sessions_needed:,} {noun}"
    return f"unknown: {'no pair has values' if paired else 'a group has no value'}"


def _format_mean(side: Side, unit: str) -> str:
    if side.mean is None:
        return ""
    if unit in _RATE_UNITS:
        # Never round up to 100%.
        return ">99.9%" if 0.999 < side.mean < 1 else f"{_format_number(side.mean * 100)}%"
    return _format_amount(side.mean, unit)


def _format_difference(value: float, unit: str) -> str:
    size = (
        f"{_format_number(abs(value) * 100)} pt"
        if unit in _RATE_UNITS
        else _format_amount(abs(value), unit)
    )
    return ("+" if value > 0 else "-" if value < 0 else "") + size


def _format_amount(value: float, unit: str) -> str:
    return {"dollars": "${}", "seconds": "{} s"}.get(unit, "{}").format(_format_number(value))


def _format_number(value: float) -> str:
    """Format ``value`` with at least three significant digits, and without an exponent."""
    decimals = min(max(2 - math.floor(math.log10(abs(value))), 0), 6) if value else 0
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


_STYLES = {"worse": "red", "better": "green", "changed": "yellow"}
_SIDES = ("baseline", "candidate")


def write_json(report: ComparisonReport, stream: TextIO) -> None:
    print(report.model_dump_json(indent=2, ensure_ascii=True), file=stream)


def write_csv(report: ComparisonReport, stream: TextIO) -> None:
    rows = []
    for comparison in report.comparisons:
        row = {"by": report.by, "baseline": report.baseline}
        for key, value in comparison.model_dump().items():
            if key in _SIDES:
                row |= {
                    key + name[0].upper() + name[1:]: side_value
                    for name, side_value in value.items()
                }
            else:
                row[key] = value
        rows.append(row)
    write_csv_row(rows[0] if rows else (), stream)
    for row in rows:
        write_csv_row(row.values(), stream)


def write_table(report: ComparisonReport, stream: TextIO, *, show_details: bool = False) -> None:
    layout = Layout(stream)
    for section in iter_sections(report):
        layout.add_text(section.title, "bold")
        layout.add_text(section.summary)
        layout.add_text()
        items = section.comparisons + (section.details if show_details else [])
        layout.add_table(
            (format_comparison_cells(item, report) for item in items),
            HEADINGS,
            right_aligned=range(1, len(HEADINGS) - 1),
            row_styles=[_STYLES.get(item.verdict, "") for item in items],
        )
        layout.add_text()
        if section.details and not show_details:
            layout.add_text(f"{section.details_summary}. --details lists them.")
            layout.add_text()
    for line in (*(f"warning: {item}" for item in report.warnings), METHOD_NOTE, report.note):
        layout.add_text(line)
    layout.write_lines()


def write_markdown(report: ComparisonReport, stream: TextIO) -> None:
    blocks = []
    for section in iter_sections(report):
        blocks += [f"### {escape_markdown(section.title)}", f"**{section.summary}**"]
        blocks.append(_format_markdown_table(section.comparisons, report))
        if section.details:
            blocks += [
                f"<details><summary>{section.details_summary}</summary>",
                _format_markdown_table(section.details, report),
                "</details>",
            ]
    blocks += [f"> Warning: {escape_markdown(warning)}" for warning in report.warnings]
    print(*blocks, f"{METHOD_NOTE} {report.note}", sep="\n\n", file=stream)


def _format_markdown_table(comparisons: Iterable[Comparison], report: ComparisonReport) -> str:
    alignments = ("---", *["--:"] * (len(HEADINGS) - 2), "---")
    rows = (format_comparison_cells(comparison, report) for comparison in comparisons)
    return format_table(HEADINGS, alignments, rows)


_DERIVED_KEY_PREFIXES = ("activated.", "rule.", "skill.", "skillVersion.")
_COST_TITLES = {
    "tokens": "Tokens",
    "dollars": "Cost",
    "seconds": "Time",
    "llmCalls": "Model calls",
    "toolCalls": "Tool calls",
}


def write_html(report: ComparisonReport, stream: TextIO, catalog: Catalog) -> None:
    stream.write(render_comparison_html(report, catalog, "comparison.html"))


def render_comparison_html(
    report: ComparisonReport, catalog: Catalog, template: str = "compared.html"
) -> str:
    """Render ``report``. The default ``template`` gives an HTML fragment, not a full page."""
    loaded_template = get_template_environment().get_template(template)
    return loaded_template.render(
        report=report,
        sections=list(map(_drop_rows_without_values, iter_sections(report))),
        without_values=[row for row in report.comparisons if not _has_values(row)],
        categorize=_categorize_comparisons,
        is_by_label=report.by != "path" and not report.by.startswith(_DERIVED_KEY_PREFIXES),
        headings=HEADINGS,
        method=METHOD_NOTE,
        cells=format_comparison_cells,
        plot=_scale_interval,
        title=partial(format_title, catalog),
    )


def _has_values(comparison: Comparison) -> bool:
    return bool(comparison.baseline.n or comparison.candidate.n)


def _drop_rows_without_values(section: Section) -> Section:
    primary = list(filter(_has_values, section.comparisons))
    details = list(filter(_has_values, section.details))
    if not primary:
        primary, details = details, []
    return Section(section.title, _count_verdicts(primary + details), primary, details)


def _categorize_comparisons(
    comparisons: Iterable[Comparison],
) -> Iterable[tuple[str, list[Comparison]]]:
    """Group ``comparisons`` under headings, in the order of each group's first member."""
    categories: dict[str, list[Comparison]] = {}
    for comparison in comparisons:
        protocol, _, metric = comparison.measure.partition("/")
        category = protocol.upper() if metric else "Usage"
        if _is_outcome(comparison):
            category = "Outcomes and scores"
        categories.setdefault(category, []).append(comparison)
    return categories.items()


def format_title(catalog: Catalog, measure: str) -> str:
    protocol, _, metric = measure.partition("/")
    if not metric or measure.startswith(SCORE_PREFIX):
        return _COST_TITLES.get(measure, measure)
    titles = {"activated": "Used it", **get_metric_titles(catalog, protocol)}
    # A name without a title, such as a rubric's, is split into words.
    words = re.sub(
        r"(?<=[a-z0-9])[A-Z](?=[a-z])|(?<=[a-z])[0-9]", lambda m: f" {m[0].lower()}", metric
    )
    return f"{protocol.upper()}: {titles.get(metric, words)}"


def _scale_interval(comparison: Comparison) -> list[float] | None:
    """Return the lower bound, the difference and the upper bound, scaled to -100 to 100.

    Rates are in percentage points. Other measures are in percent of the larger mean, so that all
    rows share one axis and a baseline of 0 can be drawn.
    """
    low, middle, high = comparison.low, comparison.difference, comparison.high
    if low is None or middle is None or high is None:
        return None
    larger = max(abs(side.mean or 0) for side in (comparison.baseline, comparison.candidate))
    scale = 1 if comparison.unit in ("boolean", "share") else larger or 1
    return [round(100 * min(max(value / scale, -1), 1), 1) for value in (low, middle, high)]


def get_writer(format: str, catalog: Catalog) -> Callable[[ComparisonReport, TextIO], None]:
    writers: dict[str, Callable[[ComparisonReport, TextIO], None]] = {
        "table": write_table,
        "json": write_json,
        "csv": write_csv,
        "html": partial(write_html, catalog=catalog),
        "markdown": write_markdown,
    }
    return writers[format]
