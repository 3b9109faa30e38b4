"""Writes a Markdown summary of bounded size, for a pull request or a CI job's page."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from cognition_protocols.base.formatting import (
    escape_unprintable,
    format_usd,
    pluralize,
    truncate_line,
)
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.gate import Gate
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.outcomes import format_outcomes
from cognition_protocols.results.rules import RulesCounter, RuleTotals
lazy from cognition_protocols.report import rules as rule_text

_MAX_SESSIONS = 20
_MAX_LINES = 40
_MAX_TEXT_LENGTH = 300
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$]")
# What would start a heading, a list or a rule at the start of a list item.
_BLOCK_START = re.compile(r"^(?=[-+#])|^(\d+)(?=[.)])")
# The positions inside what GitHub or GitLab would turn into a mention, a reference, a link or an
# emoji. A backslash does not prevent those; a word joiner does.
_AUTOLINK = re.compile(
    r"(?<=[@#])|(?<=:)(?=\S)|(?<=[!%&~])(?=\w)|(?<=www)(?=\.)|(?<=G[HL]-)(?=\d)",
    re.IGNORECASE,
)


def escape_markdown(text: str) -> str:
    parts = _AUTOLINK.split(escape_unprintable(text))
    return "&#8288;".join(_MARKUP.sub(r"\\\g<0>", part) for part in parts)


def format_table(
    headings: Sequence[str], alignments: Sequence[str], rows: Iterable[Iterable[str]]
) -> str:
    lines = [headings, alignments, *(map(escape_markdown, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def write_markdown(
    results: Iterable[SessionResult], stream: TextIO, catalog: Catalog, gate: Gate | None = None
) -> None:
    """``gate`` must have received every result by the time that ``results`` is exhausted."""
    counter = RulesCounter(catalog, with_comparisons=False)
    rows: list[list[str]] = []
    notes: list[str] = []
    for result in results:
        counter.add([result])
        problems = [f"{problem.protocol} failed: {problem.message}" for problem in result.problems]
        if len(rows) < _MAX_SESSIONS:
            outcomes = (line.removesuffix(".") for line in format_outcomes(result, catalog))
            cells = result.session_id, f"{'. '.join(outcomes)}."
            rows.append([*map(_truncate, cells), format_usd(result.counts.dollars)])
            problems += result.warnings
        if len(notes) <= _MAX_LINES:
            notes += [f"{result.session_id}: {problem}" for problem in problems]
    report = counter.build_report()
    blocks = [f"## {pluralize(report.sessions, 'session')}"]
    if gate and (lines := list(gate.format_lines())):
        blocks.append(f"### Thresholds {'failed' if gate.failed else 'passed'}")
        blocks.append(_format_list(lines))
    if report.rules:
        headings = rule_text.RULE_HEADINGS
        alignments = ["---", *["--:"] * (len(headings) - 1)]
        cell_rows = map(rule_text.format_rule_cells, report.rules)
        blocks += ["### Rules", format_table(headings, alignments, cell_rows)]
        if lines := list(_iter_rule_lines(report.rules)):
            blocks.append(_format_list(lines))
    if rows:
        table = format_table(("Session", "Outcome", "Cost"), ("---", "---", "--:"), rows)
        blocks += ["### Sessions", table]
    if omitted_count := report.sessions - len(rows):
        blocks.append(f"And {omitted_count:,} more.")
    if notes:
        blocks += ["### Warnings", _format_list(notes)]
    print(*blocks, sep="\n\n", file=stream)


def _iter_rule_lines(rules: Iterable[RuleTotals]) -> Iterator[str]:
    for rule in rules:
        if rule.violation_groups:
            yield f"{rule.name} was violated in {pluralize(rule.sessions_violated, 'session')}"
        for group in rule.violation_groups:
            example = group.examples[0]
            title = rule_text.format_group_title(group)
            yield f"  {title}. In {example.session_id}, {example.message}"
        for reason, count in rule.unknown_reasons.items():
            yield f"{rule.name} is unknown in {pluralize(count, 'session')}: {reason}"
        if not rule.sessions_applied and (text := rule_text.describe_missing_trigger(rule)):
            yield f"{rule.name} {text}"


def _format_list(lines: Sequence[str]) -> str:
    """Format ``lines`` as a list. A line that starts with two spaces is a nested item."""
    if len(lines) > _MAX_LINES:
        # The last line of a gate has its totals.
        lines = [*lines[: _MAX_LINES - 2], "(more lines are omitted)", lines[-1]]
    items = []
    for line in lines:
        text = _BLOCK_START.sub(r"\1\\", escape_markdown(_truncate(line)))
        items.append(f"{'  ' if line.startswith('  ') else ''}- {text}")
    return "\n".join(items)


def _truncate(text: str) -> str:
    return truncate_line(text, _MAX_TEXT_LENGTH)
