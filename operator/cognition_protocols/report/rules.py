"""Renders the totals of rules as text, and suggested rules as YAML."""

from collections.abc import Iterator, Sequence
from textwrap import indent
from typing import TextIO

lazy import yaml

from cognition_protocols.base.formatting import format_quantity, pluralize
from cognition_protocols.report.comparison import HEADINGS, METHOD_NOTE, format_comparison_cells
from cognition_protocols.report.layout import Layout
from cognition_protocols.results.comparison.model import CAUSALITY_NOTE
from cognition_protocols.results.rules import RulesReport, RuleTotals, ViolationGroup
lazy from cognition_protocols.results.rules import Suggestion

RULE_HEADINGS = ("Rule", "Applied", "Passed", "Violated", "Unknown", "Not applicable")
EFFECT_HEADINGS = (HEADINGS[0], "Passed", "Violated", *HEADINGS[3:])
_MAX_LISTED_GROUPS = 5
_MAX_LISTED_REASONS = 3


def format_rule_cells(rule: RuleTotals) -> list[str]:
    """Return one cell for each of ``RULE_HEADINGS``."""
    counts = (
        rule.sessions_applied,
        rule.sessions_passed,
        rule.sessions_violated,
        rule.sessions_unknown,
        rule.sessions_not_applicable,
    )
    return [f"{rule.protocol}/{rule.name}", *(f"{count:,}" for count in counts)]


def describe_missing_trigger(rule: RuleTotals) -> str:
    """Explain why ``rule`` has no trigger. Return an empty string if it has one."""
    if rule.trigger_count or (rule.sessions_unknown and not rule.sessions_checked):
        return ""
    if not rule.sessions_checked:
        return "never applied: its protocol was checked in no session; see its selector and skills"
    text = f"no event {'is known to match' if rule.sessions_unknown else 'matched'} `when`"
    if not rule.sessions_applied:
        text = f"never applied: {text}"
    if not (event := rule.nearest_event):
        return text
    if event.similarity == 1:
        return f"{text}; {event.name} was seen, but did not satisfy `where` or `agents`"
    return f"{text}; the nearest {event.kind.removesuffix('s')} seen is {event.name}"


def describe_violations(rule: RuleTotals) -> str:
    share = format_quantity(rule.sessions_violated / rule.sessions_applied, "share")
    return (
        f"violated in {rule.sessions_violated:,} of "
        f"{pluralize(rule.sessions_applied, 'session')} ({share}), "
        f"{pluralize(rule.violation_count, 'time')}"
    )


def format_group_name(group: ViolationGroup) -> str:
    return f"{group.cause}, agent {group.agent}" if group.agent else group.cause


def format_group_title(group: ViolationGroup) -> str:
    return f"{format_group_name(group)}: {pluralize(group.sessions, 'session')}"


def write_table(report: RulesReport, stream: TextIO) -> None:
    layout = Layout(stream)
    sessions = pluralize(report.sessions, "session")
    if not report.rules:
        layout.add_text(
            f"No rule was checked in {sessions}. Pass --protocol FILE, or try `rules suggest`."
        )
    else:
        layout.add_text(f"{pluralize(len(report.rules), 'rule')} in {sessions}", "bold")
        layout.add_text()
        rows = map(format_rule_cells, report.rules)
        layout.add_table(rows, RULE_HEADINGS, right_aligned=range(1, len(RULE_HEADINGS)))
    for rule in report.rules:
        _add_details(layout, rule)
    notes = [f"warning: {warning}" for warning in report.warnings]
    if any(rule.comparisons for rule in report.rules):
        notes += [METHOD_NOTE, report.note]
    for note in ["", *notes] if notes else ():
        layout.add_text(note)
    layout.write_lines()


def _add_details(layout: Layout, rule: RuleTotals) -> None:
    missing_trigger = describe_missing_trigger(rule)
    has_violations = rule.sessions_violated or rule.violation_groups
    if not (missing_trigger or has_violations or rule.unknown_reasons or rule.comparisons):
        return
    layout.add_text()
    layout.add_text(f"{rule.protocol}/{rule.name}", "bold cyan")
    if rule.description:
        layout.add_text(" ".join(rule.description.split()), "dim", indent=2)
    if missing_trigger:
        layout.add_text(missing_trigger, "yellow", indent=2)
    if rule.sessions_violated:
        layout.add_text(describe_violations(rule), "red", indent=2)
    for group in rule.violation_groups[:_MAX_LISTED_GROUPS]:
        layout.add_text(format_group_title(group), indent=2)
        for example in group.examples:
            span = f" [{example.span_id}]" if example.span_id else ""
            layout.add_text(f"{example.session_id}: {example.message}{span}", indent=4)
    if omitted := rule.violation_groups[_MAX_LISTED_GROUPS:]:
        layout.add_text(f"and {pluralize(len(omitted), 'more group')}; see --format json", indent=2)
    for reason, count in list(rule.unknown_reasons.items())[:_MAX_LISTED_REASONS]:
        layout.add_text(f"unknown in {pluralize(count, 'session')}: {reason}", indent=2)
    if rule.comparisons:
        layout.add_table(
            map(format_comparison_cells, rule.comparisons),
            EFFECT_HEADINGS,
            indent=2,
            right_aligned=range(1, len(EFFECT_HEADINGS) - 1),
        )


_PROTOCOL_HEADER = """\
apiVersion: protocols.cognition.io/v1alpha1
kind: CognitionProtocol
metadata:
  name: suggested
spec:
  rules:
"""


def write_suggestions(suggestions: Sequence[Suggestion], summary: str, stream: TextIO) -> None:
    """Write a ``CognitionProtocol``, with ``summary`` and each rule's support in comments."""
    comments = [summary, "These are the agents' habits. Keep only the rules that you require."]
    if any(suggestion.comparisons for suggestion in suggestions):
        comments.append(CAUSALITY_NOTE)
    stream.write(_format_comments(comments) + _PROTOCOL_HEADER)
    for suggestion in suggestions:
        rule = suggestion.mined.rule.model_dump()
        text = yaml.safe_dump([rule], sort_keys=False, default_flow_style=None, width=92)
        stream.write(indent(_format_comments(list(_describe_support(suggestion))) + text, " " * 4))


def _describe_support(suggestion: Suggestion) -> Iterator[str]:
    _, training, held_out = suggestion.mined
    yield (
        f"Holds in {len(training.passed):,} of {pluralize(training.applied_count, 'session')} "
        f"({format_quantity(training.share, 'share')}), and in {len(held_out.passed):,} of "
        f"{held_out.applied_count:,} held out ({format_quantity(held_out.share, 'share')})."
    )
    for comparison in suggestion.comparisons:
        measure, passed, violated, _, interval, _, _ = format_comparison_cells(comparison)
        if comparison.verdict in ("worse", "better"):
            yield (
                f"{measure} is {comparison.verdict} when it is violated: {violated} against "
                f"{passed} (95% interval of the difference: {interval})."
            )
        else:
            yield f"No relation to {measure} is shown."


def _format_comments(lines: Sequence[str]) -> str:
    # The codec also escapes the noncharacters, which YAML forbids even in a comment.
    return "".join(f"# {line.encode('unicode_escape').decode()}\n" for line in lines)
