"""Each rule's totals over many sessions, and the ranking of mined rules by the sessions' scores."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pydantic import Field

from cognition_protocols.base.codes import CodedWarning, WarningText, get_code, replace_text
from cognition_protocols.base.formatting import pluralize
from cognition_protocols.base.records import Record, RecordWithWarnings
from cognition_protocols.evaluation.outcomes import (
    NearestEvent,
    RuleResult,
    Violation,
    ViolationCause,
)
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared.evaluator import DeclaredDetector, DeclaredSkillDetector
from cognition_protocols.protocols.rules.mining import MinedRule
from cognition_protocols.results.comparison.model import CAUSALITY_NOTE, SCORE_PREFIX, Comparison
from cognition_protocols.results.model import Counts, SessionResult
from cognition_protocols.results.revisions import format_stale_counts
from cognition_protocols.results.row_names import NOT_CHECKED_REASON

# It imports scipy, which takes a second or more.
# It imports scipy, which takes a second or more.
lazy from cognition_protocols.results.comparison.comparer import EffectTable

_MAX_EXAMPLES = 3
_MAX_WARNINGS = 20


class ViolationExample(Violation):
    session_id: str


class ViolationGroup(Record):
    """The violations of one rule that have the same cause and agent."""

    cause: ViolationCause
    #: Empty for a violation of ``minCount``.
    agent: str
    sessions: int = 0
    #: The first violation of each of the first few sessions.
    examples: list[ViolationExample] = Field(default_factory=list)


class RuleTotals(Record):
    protocol: str
    name: str
    #: ``None`` if the rule has no description, or its definition is not known.
    description: str | None
    #: The sum of ``sessions_passed`` and ``sessions_violated``.
    sessions_applied: int
    sessions_passed: int
    sessions_violated: int
    sessions_unknown: int
    #: The sessions without a trigger, and those that the protocol does not apply to.
    sessions_not_applicable: int
    #: The sessions in which the rule was checked, whatever its status.
    sessions_checked: int
    trigger_count: int
    violation_count: int
    #: Sorted by descending number of sessions.
    violation_groups: list[ViolationGroup]
    #: The number of sessions for each reason of the status ``unknown``.
    unknown_reasons: dict[str, int]
    #: Set only if no session has a trigger.
    nearest_event: NearestEvent | None
    #: Each score and the cost, with ``passed`` as the baseline and ``violated`` as the candidate.
    #: Empty unless both groups have sessions.
    comparisons: list[Comparison] = Field(default_factory=list)


class RulesReport(RecordWithWarnings):
    """The schema of ``rules report --format json``, so keys are only ever added."""

    #: Sorted by protocol, then in the order of the definition.
    rules: list[RuleTotals]
    sessions: int
    warnings: list[WarningText]
    note: str = CAUSALITY_NOTE


class _RuleCounts:
    def __init__(self) -> None:
        self._statuses: Counter[str] = Counter()
        self._reasons: Counter[str] = Counter()
        self._groups: dict[tuple[str, str], ViolationGroup] = {}
        self._trigger_count = self._violation_count = 0
        self._nearest: NearestEvent | None = None
        #: The indices of the sessions that passed, and of those that violated the rule.
        self.rows = {"passed": array("I"), "violated": array("I")}

    def add(self, rule: RuleResult, session_id: str, row: int) -> None:
        self._statuses[rule.status] += 1
        self._trigger_count += rule.trigger_count
        self._violation_count += rule.violation_count
        if rule.status in self.rows:
            self.rows[rule.status].append(row)
        if rule.reason:
            self._reasons[rule.reason] += 1
        self._nearest = max(
            filter(None, (self._nearest, rule.nearest_event)),
            key=lambda event: (event.similarity, event.name),
            default=None,
        )
        first_violations = {(item.cause, item.agent): item for item in reversed(rule.violations)}
        for (cause, agent), violation in first_violations.items():
            group = self._groups.setdefault(
                (cause, agent), ViolationGroup(cause=cause, agent=agent)
            )
            group.sessions += 1
            if len(group.examples) < _MAX_EXAMPLES:
                group.examples.append(ViolationExample(**dict(violation), session_id=session_id))

    def to_totals(
        self, protocol: str, name: str, description: str | None, selected: int, total: int
    ) -> RuleTotals:
        """``selected`` counts the sessions that ``protocol`` applies to, or may apply to."""
        statuses = self._statuses
        reasons = self._reasons + Counter({NOT_CHECKED_REASON: selected - statuses.total()})
        applied = statuses["passed"] + statuses["violated"]
        return RuleTotals(
            protocol=protocol,
            name=name,
            description=description,
            sessions_applied=applied,
            sessions_passed=statuses["passed"],
            sessions_violated=statuses["violated"],
            sessions_unknown=reasons.total(),
            sessions_not_applicable=total - applied - reasons.total(),
            sessions_checked=statuses.total(),
            trigger_count=self._trigger_count,
            violation_count=self._violation_count,
            violation_groups=sorted(
                self._groups.values(), key=lambda group: (-group.sessions, group.cause, group.agent)
            ),
            unknown_reasons=dict(reasons.most_common()),
            nearest_event=None if self._trigger_count else self._nearest,
        )


class RulesCounter:
    """``catalog`` supplies descriptions, and the rules that no result has."""

    def __init__(self, catalog: Catalog, *, with_comparisons: bool = True) -> None:
        self._counts: dict[tuple[str, str], _RuleCounts] = defaultdict(_RuleCounts)
        self._descriptions = {
            (protocol, name): description
            for protocol, descriptions in get_rule_descriptions(catalog).items()
            for name, description in descriptions.items()
        }
        self._catalog = catalog
        self._effects = EffectTable() if with_comparisons else None
        self._selected_counts: Counter[str] = Counter()
        self._warnings: Counter[str] = Counter()
        self._session_count = self._stale_count = 0
        self._stale_protocols: Counter[str] = Counter()

    def add(self, results: Iterable[SessionResult]) -> None:
        for result in results:
            for run in result.current_protocols:
                for rule in run.rules:
                    counts = self._counts[run.name, rule.name]
                    counts.add(rule, result.session_id, self._session_count)
            self._selected_counts.update(_find_selected_protocols(result, self._catalog))
            for warning in result.warnings:
                if get_code(warning) == "ExpressionFailed" and (
                    warning in self._warnings or len(self._warnings) < _MAX_WARNINGS
                ):
                    self._warnings[warning] += 1
            if self._effects:
                self._effects.add(result.scores, result.counts)
            self._session_count += 1
            self._stale_count += result.has_session_changed
            self._stale_protocols.update(result.stale_protocols)

    def build_report(self, lower_is_better: Sequence[str] = ()) -> RulesReport:
        keys = sorted(self._descriptions | self._counts, key=lambda key: key[0])
        rules = [
            self._counts[key].to_totals(
                *key,
                self._descriptions.get(key),
                self._selected_counts[key[0]],
                self._session_count,
            )
            for key in keys
        ]
        if self._effects:
            rows = [self._counts[key].rows for key in keys]
            splits = [(item["passed"], item["violated"]) for item in rows]
            comparisons = self._effects.compare_splits(splits, lower_is_better)
            for rule, rule_comparisons in zip(rules, comparisons, strict=True):
                rule.comparisons = rule_comparisons
        return RulesReport(
            rules=rules, sessions=self._session_count, warnings=list(self._iter_warnings())
        )

    def _iter_warnings(self) -> Iterator[str]:
        for warning, count in self._warnings.most_common():
            yield replace_text(warning, f"in {pluralize(count, 'session')}, {warning}")
        if self._stale_count:
            sessions = pluralize(self._stale_count, "session")
            yield CodedWarning("Stale", f"{sessions} changed after the last analysis")
        yield from format_stale_counts(self._stale_protocols)


def get_rule_descriptions(catalog: Catalog) -> dict[str, dict[str, str | None]]:
    """Return the description of each declared rule, by protocol and name."""
    return {
        protocol: {rule.name: rule.description for rule in definition.spec.rules}
        for protocol, definition in catalog.declared.items()
    }


def list_unchecked_rules(result: SessionResult, catalog: Catalog) -> list[str]:
    """Return each ``PROTOCOL/NAME`` that applies and has no result, and so counts as unknown."""
    if not catalog.declared:
        return []
    checked = {(run.name, rule.name) for run in result.current_protocols for rule in run.rules}
    return [
        f"{name}/{definition.name}"
        for name in sorted(_find_selected_protocols(result, catalog) & catalog.declared.keys())
        for definition in catalog.declared[name].spec.rules
        if (name, definition.name) not in checked
    ]


def _find_selected_protocols(result: SessionResult, catalog: Catalog) -> set[str]:
    """Return the protocols whose rules apply to ``result``, or may apply."""
    return {
        *(
            run.name
            for run in result.current_protocols
            if run.activated or run.uncertain or run.rules
        ),
        *(failure.protocol for failure in result.failures),
        *(
            detector.name
            for detector in catalog.detectors.items()
            if isinstance(detector, DeclaredDetector)
            and detector.rules
            and _should_apply(detector, result)
        ),
    }


def _should_apply(detector: DeclaredDetector, result: SessionResult) -> bool:
    """Whether a protocol applies to ``result``, which may have been stored before it existed."""
    labels = result.mixed_labels | {key: [value] for key, value in result.labels.items()}
    if not detector.is_selected(labels):
        return False
    return not isinstance(detector, DeclaredSkillDetector) or (
        not result.use_seen
        or any(
            skill.used is not False and detector.owns(skill.name.rpartition(":")[2])
            for skill in result.skills or ()
        )
    )


def aggregate_rules(
    results: Iterable[SessionResult], catalog: Catalog, lower_is_better: Sequence[str] = ()
) -> RulesReport:
    counter = RulesCounter(catalog)
    counter.add(results)
    return counter.build_report(lower_is_better)


class Suggestion(NamedTuple):
    mined: MinedRule
    #: For each score, the sessions that violated the rule against those that passed it.
    comparisons: list[Comparison]


def rank_rules(
    rules: Sequence[MinedRule],
    scores: Sequence[Mapping[str, float]],
    lower_is_better: Sequence[str] = (),
) -> list[Suggestion]:
    """Put first the rules whose violation goes with a worse score. Otherwise keep the order.

    ``scores`` has one item for each mined session. Mining does not read them, so the verdicts need
    only the correction for the number of rules.
    """
    if not any(scores) and not lower_is_better:
        return [Suggestion(rule, []) for rule in rules]
    table = EffectTable()
    for session_scores in scores:
        table.add(session_scores, Counts())
    splits = [
        (training.passed + held_out.passed, training.violated + held_out.violated)
        for _, training, held_out in rules
    ]
    suggestions = [
        Suggestion(rule, [item for item in items if item.measure.startswith(SCORE_PREFIX)])
        for rule, items in zip(rules, table.compare_splits(splits, lower_is_better), strict=True)
    ]
    return sorted(suggestions, key=_get_sort_key)


def _get_sort_key(suggestion: Suggestion) -> float:
    p_values = (item.p_value or 0 for item in suggestion.comparisons if item.verdict == "worse")
    return min(p_values, default=1)
