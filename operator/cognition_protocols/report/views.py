"""The page's ``rules``, ``skills`` and ``compare`` views, with the same wording as the commands.

Each view is an HTML fragment from a template that escapes every value. The server renders views on
request, and the exported file contains precomputed ones.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import IO, Any

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.formatting import pluralize
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.report import comparison, rules, skills
from cognition_protocols.report.assets import get_template_environment
from cognition_protocols.results.comparison.model import ComparisonReport
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.row_names import format_reason_key, format_violation_key
from cognition_protocols.results.rules import RulesCounter, RulesReport, get_rule_descriptions
from cognition_protocols.results.skills import SkillsCounter, SkillsReport, SkillTotals
from cognition_protocols.results.summary import SessionSummary
lazy from cognition_protocols.results.comparison.comparer import Comparer

# Fewer sessions give no conclusive comparison, and importing scipy takes about a second.
_MIN_SESSIONS = 10
_MAX_LABELS, _MAX_GROUPS = 6, 8
_SKILL_GROUPS = ("Refused", "Listed and never used", "Not seen in use", "Used")


def render_rules_view(report: RulesReport, catalog: Catalog) -> dict[str, Any]:
    html = (
        get_template_environment()
        .get_template("rules.html")
        .render(
            report=report,
            summary=_summarize_rules(report),
            rules=sorted(
                report.rules, key=lambda rule: (-rule.sessions_violated, -rule.sessions_unknown)
            ),
            describe_violations=rules.describe_violations,
            describe_missing_trigger=rules.describe_missing_trigger,
            format_group_name=rules.format_group_name,
            format_reason_key=format_reason_key,
            format_violation_key=format_violation_key,
            headings=rules.EFFECT_HEADINGS,
            cells=comparison.format_comparison_cells,
            title=partial(comparison.format_title, catalog),
            method=comparison.METHOD_NOTE,
        )
    )
    return {"html": html}


def _summarize_rules(report: RulesReport) -> str:
    sessions = pluralize(report.sessions, "session")
    if not report.rules:
        return f"No rule was checked in {sessions}."
    counts = {
        "violated": sum(rule.sessions_violated > 0 for rule in report.rules),
        "unknown in some sessions": sum(rule.sessions_unknown > 0 for rule in report.rules),
        "never applied": sum(
            not (rule.sessions_applied or rule.sessions_unknown) for rule in report.rules
        ),
    }
    findings = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
    return f"{pluralize(len(report.rules), 'rule')} in {sessions}: {findings or 'none violated'}."


def render_skills_view(report: SkillsReport) -> dict[str, Any]:
    groups: dict[str, list[SkillTotals]] = {title: [] for title in _SKILL_GROUPS}
    for skill in report.skills:
        groups[_classify_skill(skill)].append(skill)
    html = (
        get_template_environment()
        .get_template("skills.html")
        .render(
            report=report,
            groups=[(title, members) for title, members in groups.items() if members],
            cells=skills.format_skill_cells,
            summary=skills.format_skills_summary,
        )
    )
    return {"html": html}


def _classify_skill(skill: SkillTotals) -> str:
    refused, unused, unknown, used = _SKILL_GROUPS
    if skill.sessions_used:
        return used
    if skill.sessions_failed:
        return refused
    return unused if skill.sessions_listed and not skill.sessions_use_unknown else unknown


def render_comparison_view(report: ComparisonReport, catalog: Catalog) -> dict[str, Any]:
    return {
        "html": comparison.render_comparison_html(report, catalog),
        "groups": [group.name for group in report.groups],
    }


class ExportedViews:
    """Spools session summaries, because grouping keys are known only after the last session."""

    def __init__(self, spool: IO[bytes], catalog: Catalog) -> None:
        self._catalog = catalog
        self._spool, self._batch_count, self._session_count = spool, 0, 0
        self._skills = SkillsCounter()
        self._label_values: dict[str, set[str]] = defaultdict(set)
        self._protocols: set[str] = set()

    @cached_property
    def _rules(self) -> RulesCounter:
        """Created late, because a store adds its protocols to the catalog while it is read."""
        has_rules = any(definition.spec.rules for definition in self._catalog.declared.values())
        return RulesCounter(self._catalog, with_comparisons=has_rules)

    def add(self, results: Sequence[SessionResult]) -> None:
        self._skills.add(results)
        self._rules.add(results)
        pickle.dump(list(map(SessionSummary.from_result, results)), self._spool)
        self._batch_count += 1
        self._session_count += len(results)
        for result in results:
            self._protocols.update(result.protocols_activated)
            for key, value in result.labels.items():
                if len(self._label_values[key]) <= _MAX_GROUPS:
                    self._label_values[key].add(value)

    def render_views(self) -> dict[str, Any]:
        comparisons = list(self._iter_comparisons()) if self._session_count >= _MIN_SESSIONS else []
        return {
            "rules": render_rules_view(self._rules.build_report(), self._catalog),
            "ruleDescriptions": get_rule_descriptions(self._catalog),
            "skills": render_skills_view(self._skills.build_report()),
            "comparisons": comparisons,
        }

    def _iter_comparisons(self) -> Iterator[tuple[str, dict[str, Any]]]:
        labels = sorted(
            key for key, values in self._label_values.items() if 1 < len(values) <= _MAX_GROUPS
        )
        for key in [*labels[:_MAX_LABELS], *(f"activated.{n}" for n in sorted(self._protocols))]:
            comparer = Comparer(self._catalog, key)
            self._spool.seek(0)
            # Skip a key that has only one group, such as a protocol that every session used.
            with suppress(InputError):
                for _ in range(self._batch_count):
                    for session in pickle.load(self._spool):
                        comparer.add(session)
                yield key, render_comparison_view(comparer.build_report(), self._catalog)
