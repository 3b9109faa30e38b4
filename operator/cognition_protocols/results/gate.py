"""Checks sessions against thresholds and required protocols, for ``analyze`` and the operator."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal

from cognition_protocols.base.formatting import pluralize
from cognition_protocols.evaluation.thresholds import (
    Threshold,
    ThresholdCheck,
    check_thresholds,
    combine_checks,
)
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared.evaluator import ALL_RULES_METRIC
from cognition_protocols.results.model import SessionResult

_MAX_MESSAGES = 20
_MAX_RULE_VIOLATIONS = 5

#: Where a threshold without a value fails the gate: in no session, in those that it applies to,
#: or in all.
type UnknownPolicy = Literal["never", "applicable", "always"]


class ThresholdsFailed(AssertionError):
    """Raised by ``analyze``. Test runners report an ``AssertionError`` as a failure."""


def parse_thresholds(
    texts: Iterable[str], catalog: Catalog, on_warning: Callable[[str], None]
) -> list[Threshold]:
    """Raise ``InputError`` for an invalid threshold, or one on a metric that ``catalog`` lacks."""
    thresholds = list(map(Threshold.parse, texts))
    for threshold in thresholds:
        catalog.check_threshold(threshold)
    for warning in catalog.list_threshold_warnings(thresholds):
        on_warning(warning)
    return thresholds


def check_session(
    result: SessionResult, thresholds: Iterable[Threshold], required: Iterable[str]
) -> list[ThresholdCheck]:
    return [_check_required(result, name) for name in required] + check_thresholds(
        thresholds, result.metrics
    )


def is_applicable(result: SessionResult, protocols: Collection[str]) -> bool:
    """Whether the session used one of ``protocols``, or its recording cannot rule that out."""
    return (
        result.use_seen is False
        or any(failure.protocol in protocols for failure in result.failures)
        or any(
            protocol.name in protocols and (protocol.activated or protocol.uncertain)
            for protocol in result.protocols
        )
    )


def _check_required(result: SessionResult, name: str) -> ThresholdCheck:
    """Check that protocol ``name`` was used. Unknown use fails the check."""
    used = result.protocol_use.get(name)
    if used:
        return ThresholdCheck(None, True, f"{name} was used")
    if any(failure.protocol.lower() == name.lower() for failure in result.failures):
        return ThresholdCheck(None, None, f"{name} is required, and its detector failed")
    if used is None:
        return ThresholdCheck(
            None, False, f"{name} is required, and the recording does not show its use"
        )
    return ThresholdCheck(None, False, f"{name} is required, and was not used")


class Gate:
    def __init__(
        self,
        catalog: Catalog,
        thresholds: Sequence[Threshold],
        required: Sequence[str] = (),
        *,
        fail_on_unknown: UnknownPolicy = "applicable",
    ) -> None:
        self._required, self._fail_on_unknown = required, fail_on_unknown
        self._protocols_by_threshold = {
            threshold: _find_protocols(catalog, threshold) for threshold in thresholds
        }
        self._vacuous = [threshold for threshold in thresholds if _is_vacuous(catalog, threshold)]
        self._applied: set[Threshold] = set()
        self._outcome_counts: Counter[bool | None] = Counter()
        self._not_applicable_count = 0
        self._violations: list[str] = []
        #: The violations of rules that are shown after an item of ``_violations``, by its index.
        self._details: dict[int, list[str]] = {}
        self._unknowns: Counter[str] = Counter()
        #: The id of the first session with each message of ``_unknowns``.
        self._examples: dict[str, str] = {}

    def check(self, result: SessionResult) -> list[ThresholdCheck]:
        """Return the checks that apply to ``result``, without recording them."""
        thresholds = [
            threshold
            for threshold, protocols in self._protocols_by_threshold.items()
            if self._fail_on_unknown == "always" or is_applicable(result, protocols)
        ]
        return check_session(result, thresholds, self._required)

    def add(self, result: SessionResult) -> None:
        checks = self.check(result)
        self._applied.update(check.threshold for check in checks if check.threshold)
        if not checks:
            self._not_applicable_count += 1
            return
        self._outcome_counts[combine_checks(checks)] += 1
        previous_count = len(self._violations)
        for passed, message in dict.fromkeys((item.passed, item.message) for item in checks):
            if passed is False and len(self._violations) < _MAX_MESSAGES:
                self._violations.append(f"failed in session {result.session_id!r}: {message}")
            elif passed is None and (
                message in self._unknowns or len(self._unknowns) < _MAX_MESSAGES
            ):
                self._unknowns[message] += 1
                self._examples.setdefault(message, result.session_id)
        if len(self._violations) > previous_count:
            failed = [item.threshold for item in checks if item.threshold and item.passed is False]
            lines = islice(_iter_rule_violations(result, failed), _MAX_RULE_VIOLATIONS)
            self._details[len(self._violations) - 1] = list(lines)

    @property
    def failed(self) -> bool:
        if self._outcome_counts[False] or (self._required and not self._outcome_counts):
            return True
        return self._fail_on_unknown != "never" and bool(self._describe_gaps())

    def format_lines(self) -> Iterator[str]:
        if not self._protocols_by_threshold and not self._required:
            return
        for index, violation in enumerate(self._violations):
            yield violation
            yield from self._details.get(index, ())
        for message, count in self._unknowns.items():
            example = self._examples[message]
            yield f"unknown in {pluralize(count, 'session')}: {message} (first in {example!r})"
        passed, failed, unknown = (self._outcome_counts[key] for key in (True, False, None))
        totals = f"{pluralize(passed, 'session')} passed, {failed:,} failed, {unknown:,} unknown"
        if self._not_applicable_count:
            totals += f", {self._not_applicable_count:,} not applicable"
        yield f"thresholds: {totals}"
        if not failed and (gaps := " and ".join(self._describe_gaps())):
            if not self.failed:
                yield f"warning: passed, although {gaps}"
            elif self._fail_on_unknown == "applicable" and self._outcome_counts:
                yield f"failed, because {gaps}; pass --allow-unknown to ignore this"
            else:
                yield f"failed, because {gaps}"

    def _describe_gaps(self) -> list[str]:
        """Return the reasons why the gate was not fully checked."""
        if not self._protocols_by_threshold and not self._required:
            return []
        if not self._outcome_counts and not self._not_applicable_count:
            return ["no session was checked"]
        gaps = [
            f"the threshold on {threshold.metric} applies to no session"
            for threshold in self._protocols_by_threshold
            if threshold not in self._applied
        ]
        gaps += [
            f"{threshold.metric} is at most 1 and cannot exceed {threshold.max:g}"
            for threshold in self._vacuous
        ]
        if unknown_count := self._outcome_counts[None]:
            gaps.append(f"{pluralize(unknown_count, 'session')} could not be measured")
        return list(dict.fromkeys(gaps))


def _iter_rule_violations(result: SessionResult, thresholds: Sequence[Threshold]) -> Iterator[str]:
    for run in result.protocols:
        names = {item.metric for item in thresholds if item.protocol in (None, run.name)}
        for rule in run.rules:
            if names & {rule.name, ALL_RULES_METRIC}:
                for violation in rule.violations:
                    yield f"  {rule.name}: {violation.describe()}"


def _is_vacuous(catalog: Catalog, threshold: Threshold) -> bool:
    """Whether ``threshold`` limits a fraction to above 1, such as ``Share<=30`` for 30%."""
    maximums = {
        metric.maximum
        for protocol, metrics in catalog.list_metrics_by_protocol().items()
        for metric in metrics or ()
        if metric.name == threshold.metric and threshold.protocol in (None, protocol)
    }
    return maximums == {1} and threshold.min is None and (threshold.max or 0) > 1


def _find_protocols(catalog: Catalog, threshold: Threshold) -> set[str]:
    """Return the protocols whose evaluators may compute the metric of ``threshold``."""
    if threshold.protocol:
        return {threshold.protocol}
    return {
        protocol
        for protocol, metrics in catalog.list_metrics_by_protocol().items()
        if metrics is None or any(metric.name == threshold.metric for metric in metrics)
    }
