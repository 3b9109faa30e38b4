"""Computes a monitor's result from the summaries of the sessions in its window."""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from heapq import nlargest

import numpy as np
from numpy.typing import NDArray

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.formatting import format_list, pluralize
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.aggregates import fill_unfinished
from cognition_protocols.results.comparison.comparer import Comparer
from cognition_protocols.results.comparison.dataset import (
    ACTIVATED,
    Measure,
    MeasureColumns,
    list_measures,
    validate_measure_names,
)
from cognition_protocols.results.comparison.inference import Values, compute_mean_interval
from cognition_protocols.results.comparison.model import SCORE_PREFIX, Comparison, ComparisonReport
from cognition_protocols.results.monitors import model as m
from cognition_protocols.results.monitors.spec import MonitorSpec, Objective
from cognition_protocols.results.summary import SessionSummary

#: The largest p-value, after the correction for the number of measures, that counts as `worse`.
#: A monitor tests overlapping windows again and again. However often it does, they amount to at
#: most about 50 independent tests per window, so this keeps false alarms within 5% of windows
#: without any state. ``tools/simulation.py`` measures that.
REPEATED_TEST_ALPHA = 0.001
MAX_OFFENDING_SESSIONS = 10
_MAX_REGRESSIONS = 5
# A mean is rounded, so that floating-point error does not put it beyond an equal bound.
_SIGNIFICANT_DIGITS = 12


class MonitorEvaluator:
    """Add each session of the window that has ``matchLabels``, and then build the result."""

    def __init__(self, spec: MonitorSpec, catalog: Catalog) -> None:
        self._spec, self._catalog = spec, catalog
        self._comparer = Comparer(catalog, spec.compare.by) if spec.compare else None
        self._comparer_error: InputError | None = None
        self._columns = self._comparer.columns if self._comparer else MeasureColumns()
        self._session_ids: list[str] = []
        self._start_times = array("d")
        #: The row indices at which each protocol's metric does not apply.
        self._not_applicable: dict[tuple[str, str], array[int]] = defaultdict(lambda: array("I"))
        #: The row indices that were checked for each declared protocol that the catalog lacks.
        self._checked_rows: dict[str, array[int]] = defaultdict(lambda: array("I"))
        self._stale_count = 0
        self._is_measured = cache(self._has_measure_of)

    def list_required_metrics(self) -> list[str] | None:
        """Return the names of the metrics that the result depends on, or ``None`` for all."""
        if self._spec.compare:
            return None
        metrics: set[str] = set()
        for objective in self._spec.objectives:
            try:
                measure = self._find_measure(objective.measure)
            except InputError:  # The stored results may have metrics that the catalog lacks.
                return None
            metrics.add(measure.metric)
            if measure.if_unfinished is not None:
                names = self._catalog.get_profile(measure.protocol).finished_metrics
                if names is None:
                    return None
                metrics.update(names)
        return sorted(metrics)

    def add(self, session: SessionSummary) -> None:
        selector = self._spec.selector
        if selector and selector.match_expressions:
            labels = {key: [value] for key, value in session.labels.items()}
            if not selector.matches({**labels, **session.mixed_labels}):
                return
        if session.stale or any(map(self._is_measured, session.stale_protocols)):
            self._stale_count += 1
            return
        for run in session.runs:
            for metric in run.not_applicable:
                self._not_applicable[run.protocol, metric].append(len(self._session_ids))
        for protocol in session.revisions:
            if protocol not in self._catalog.declared:
                self._checked_rows[protocol].append(len(self._session_ids))
        self._session_ids.append(session.session_id)
        self._start_times.append(session.start_time or 0)
        if self._comparer:
            try:
                self._comparer.add(session)
                return
            except InputError as error:
                self._comparer, self._comparer_error = None, error
        self._columns.add(session)

    def _has_measure_of(self, protocol: str) -> bool:
        """Whether an objective or the comparison depends on the results of ``protocol``."""
        names = [objective.measure for objective in self._spec.objectives]
        if compare := self._spec.compare:
            if not compare.measures or compare.by.lower() == f"activated.{protocol}":
                return True
            names += compare.measures
        measures = list_measures(self._catalog, [protocol], ())
        return any(name.lower().startswith(f"{protocol}/") for name in names) or any(
            measure.protocol == protocol and measure.matches_name(name)
            for measure in measures
            for name in names
        )

    def build_result(self) -> m.MonitorResult:
        spec, session_count = self._spec, len(self._session_ids)
        objectives = [self._evaluate_objective(objective) for objective in spec.objectives]
        comparison, warnings = self._evaluate_comparison() if spec.compare else (None, [])
        checks: list[m.CheckResult] = [*objectives, *filter(None, [comparison])]
        invalid = [check for check in checks if check.reason == InputError.reason]
        if session_count < spec.min_sessions and not invalid:
            message = (
                f"{pluralize(session_count, 'session')} in the last {spec.window}; "
                f"minSessions is {spec.min_sessions:,}"
            )
            summary = m.CheckResult(passed="Unknown", reason=m.TOO_FEW_SESSIONS, message=message)
        else:
            deciding = (
                [check for check in checks if check.passed == "False"]
                or invalid
                or [check for check in checks if check.passed == "Unknown"]
                or checks
            )
            summary = m.CheckResult(
                passed=deciding[0].passed,
                reason=deciding[0].reason,
                message="; ".join(check.message for check in deciding),
            )
        if self._stale_count:
            summary.message += f"; {pluralize(self._stale_count, 'stale session')} left out"
        return m.MonitorResult(
            **dict(summary),
            session_count=session_count,
            stale_count=self._stale_count,
            objectives=objectives,
            comparison=comparison,
            warnings=warnings,
        )

    def _list_measures(self, names: Sequence[str]) -> list[Measure]:
        """Return all measures, including the scores among ``names`` that no session has yet."""
        columns = self._columns
        measures = columns.list_score_measures()
        measures += [
            Measure("", name, None)
            for name in names
            if name.startswith(SCORE_PREFIX) and not any(s.matches_name(name) for s in measures)
        ]
        return measures + list_measures(self._catalog, columns.protocols, columns.metrics)

    def _find_measure(self, name: str) -> Measure:
        measures = self._list_measures([name])
        validate_measure_names([name], measures)
        matches = [measure for measure in measures if measure.name == name] or [
            measure for measure in measures if measure.matches_name(name)
        ]
        if len(matches) > 1:
            names = format_list(measure.name for measure in matches)
            raise InputError(f"ambiguous measure {name!r}; name one of {names}")
        return matches[0]

    def _evaluate_objective(self, objective: Objective) -> m.ObjectiveResult:
        result = m.ObjectiveResult(
            passed="Unknown",
            reason=InputError.reason,
            message="",
            measure=objective.measure,
            min=objective.min,
            max=objective.max,
        )
        try:
            measure = self._find_measure(objective.measure)
            _validate_bounds(objective, measure)
        except InputError as error:
            result.message = str(error)
            return result

        values, is_unused, is_not_applicable = self._get_values(measure)
        known = values[~np.isnan(values)]
        result.unit, result.count = measure.unit, len(known)
        result.not_applicable_count = int((is_unused | is_not_applicable).sum())
        result.unknown_count = len(values) - len(known) - result.not_applicable_count
        is_offending = np.zeros(len(values), dtype=bool)
        if len(known):
            mean = result.value = float(f"{math.fsum(known) / len(known):.{_SIGNIFICANT_DIGITS}g}")
            result.low, result.high = _compute_interval(known, measure)
            if objective.min is not None and mean < objective.min:
                is_offending = values < objective.min
            elif objective.max is not None and mean > objective.max:
                is_offending = values > objective.max
        result.offending_sessions = self._list_newest_sessions(is_offending)
        result.passed, result.reason, result.message = self._decide_objective(
            objective, measure, result, int(is_not_applicable.sum())
        )
        return result

    def _get_values(self, measure: Measure) -> tuple[Values, NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the values, and two masks of the missing values that are not unknown.

        They are the sessions that did not use the protocol, and the runs that the metric does not
        apply to.
        """
        values = self._columns.get_values(measure)
        is_unused, is_not_applicable = np.zeros((2, len(values)), dtype=bool)
        if measure.protocol and measure.metric != ACTIVATED:
            if measure.if_unfinished is not None:
                finished = self._columns.get_finished(measure.protocol)
                values = fill_unfinished(values, finished, np.True_, measure.if_unfinished)
            is_unused = self._columns.get_activated(measure.protocol) == 0
            rows = self._not_applicable[measure.protocol, measure.metric]
            is_not_applicable[np.asarray(rows)] = True
        if checked_rows := self._checked_rows.get(measure.protocol):
            # After a definition is deleted or rejected, sessions only appear not to use it.
            is_checked = np.zeros(len(values), dtype=bool)
            is_checked[np.asarray(checked_rows)] = True
            values, is_unused = np.where(is_checked, values, np.nan), is_unused & is_checked
        return values, is_unused & np.isnan(values), is_not_applicable & np.isnan(values)

    def _decide_objective(
        self, objective: Objective, measure: Measure, result: m.ObjectiveResult, skipped_count: int
    ) -> tuple[m.Passed, str, str]:
        """``skipped_count`` is the number of runs that the metric does not apply to."""
        name, min_sessions = objective.measure, self._spec.min_sessions
        count, unknown_count = result.count or 0, result.unknown_count or 0
        # Such an objective says that every session passes. So one violation decides it, and a run
        # that it does not apply to is also a run without a violation.
        is_absolute = _is_absolute(objective, measure)
        checked_count = count + skipped_count if is_absolute and count else count
        is_violated = bool(result.offending_sessions)
        is_decided = is_violated and (
            len(self._session_ids) >= min_sessions
            if is_absolute
            else count + unknown_count >= min_sessions and _fails_in_best_case(measure, result)
        )
        if not is_decided:
            if unknown_count > objective.max_unknown * (count + unknown_count):
                message = (
                    f"{name} is unknown in {unknown_count:,} of "
                    f"{pluralize(count + unknown_count, 'session')}; "
                    f"maxUnknown is {objective.max_unknown:g}"
                )
                return "Unknown", m.TOO_MANY_UNKNOWN, message
            if checked_count < min_sessions:
                message = (
                    f"{name} has a value in {pluralize(count, 'session')}; "
                    f"minSessions is {min_sessions:,}"
                )
                return "Unknown", m.TOO_FEW_SESSIONS, message
        assert result.value is not None
        message = (
            f"{name} is {_format_mean(result.value, objective)} in {pluralize(count, 'session')}"
        )
        if not is_violated:
            return "True", m.OBJECTIVE_MET, message
        if objective.min is not None and result.value < objective.min:
            return "False", m.OBJECTIVE_NOT_MET, f"{message}, below min {objective.min:g}"
        return "False", m.OBJECTIVE_NOT_MET, f"{message}, above max {objective.max:g}"

    def _list_newest_sessions(self, is_selected: NDArray[np.bool_]) -> list[str]:
        rows = np.flatnonzero(is_selected).tolist()
        sessions = ((self._start_times[row], self._session_ids[row]) for row in rows)
        return [session_id for _, session_id in nlargest(MAX_OFFENDING_SESSIONS, sessions)]

    def _evaluate_comparison(self) -> tuple[m.ComparisonResult, list[str]]:
        """Return the result of ``spec.compare``, and the comparison's warnings."""
        spec = self._spec.compare
        assert spec
        reason = InputError.reason
        try:
            validate_measure_names(spec.measures, self._list_measures(spec.measures))
            reason = m.NOT_COMPARABLE
            if not self._comparer:
                raise InputError(str(self._comparer_error))
            if not self._session_ids:
                raise InputError("there is no session")
            report = self._comparer.build_report(
                spec.baseline, spec.measures, lower_is_better=self._list_inverted_scores()
            )
        except InputError as error:
            message = f"cannot compare by {spec.by}: {error}"
            return m.ComparisonResult(passed="Unknown", reason=reason, message=message), []
        return _decide_comparison(report, spec.measures, self._spec.min_sessions), report.warnings

    def _list_inverted_scores(self) -> list[str]:
        """Return the scores for which lower is better: their objective has only ``max``."""
        return [
            score.name
            for score in self._columns.list_score_measures()
            for objective in self._spec.objectives
            if objective.min is None and score.matches_name(objective.measure)
        ]


def _get_range(measure: Measure) -> tuple[float, float]:
    if measure.unit == "boolean":
        return 0, 1
    description = measure.description
    minimum, maximum = (description.minimum, description.maximum) if description else (None, None)
    return -math.inf if minimum is None else minimum, math.inf if maximum is None else maximum


def _validate_bounds(objective: Objective, measure: Measure) -> None:
    """Reject a bound such as ``max: 30`` for 30%. A score's range is only inferred from values."""
    for key, bound in (("min", objective.min), ("max", objective.max)):
        if measure.protocol and _get_range(measure)[1] == 1 and bound is not None and bound > 1:
            raise InputError(f"{key} is {bound:g}, but {measure.name} is at most 1")


def _is_absolute(objective: Objective, measure: Measure) -> bool:
    """Return whether the objective only allows one end of the measure's range."""
    minimum, maximum = _get_range(measure)
    return objective.min == maximum or objective.max == minimum


def _fails_in_best_case(measure: Measure, result: m.ObjectiveResult) -> bool:
    """Return whether the mean is beyond a bound for all possible unknown values."""
    # A score's range is only inferred from the known values, so it does not limit the others.
    if measure.name.startswith(SCORE_PREFIX) or result.value is None or not result.unknown_count:
        return False
    count, unknown_count, mean = result.count or 0, result.unknown_count, result.value
    lowest_mean, highest_mean = (
        (mean * count + limit * unknown_count) / (count + unknown_count)
        for limit in _get_range(measure)
    )
    # The tolerance covers the rounding of ``mean``.
    return any(
        lower < upper and not math.isclose(lower, upper)
        for lower, upper in ((highest_mean, result.min), (result.max, lowest_mean))
        if lower is not None and upper is not None
    )


def _compute_interval(values: Values, measure: Measure) -> tuple[float | None, float | None]:
    interval = compute_mean_interval(values, is_boolean=measure.unit == "boolean")
    if not interval:
        return None, None
    minimum, maximum = _get_range(measure)
    return max(interval[0], minimum), min(interval[1], maximum)


def _format_mean(mean: float, objective: Objective) -> str:
    """Format ``mean`` with enough digits to differ from a bound that it does not equal."""
    rounded = float(f"{mean:.4g}")
    return f"{mean if rounded in (objective.min, objective.max) else rounded:.12g}"


def is_regression(comparison: Comparison) -> bool:
    return comparison.verdict == "worse" and (comparison.p_value or 0) <= REPEATED_TEST_ALPHA


def _decide_comparison(
    report: ComparisonReport, requested_measures: Sequence[str], min_sessions: int
) -> m.ComparisonResult:
    baseline, *candidates = report.groups
    small_groups = [group.name for group in report.groups if group.sessions < min_sessions]
    groups = [group.name for group in candidates if group.name not in small_groups]
    size_note = f"{report.by}={format_list(small_groups)} has fewer than {min_sessions:,} sessions"
    if baseline.name in small_groups or not groups:
        return m.ComparisonResult(passed="Unknown", reason=m.TOO_FEW_SESSIONS, message=size_note)

    rows = [row for row in report.comparisons if row.group in groups]
    if worse := sorted(filter(is_regression, rows), key=lambda row: row.p_value or 0):
        names = format_list(f"{row.measure} in {row.group}" for row in worse)
        return m.ComparisonResult(
            passed="False",
            reason=m.WORSE,
            message=f"worse than {report.by}={baseline.name}: {names}",
            regressions=[_to_regression(row) for row in worse[:_MAX_REGRESSIONS]],
        )
    tested = [row for row in rows if _is_testable(row, min_sessions)]
    untested = [
        f"any measure of {group}" for group in groups if all(row.group != group for row in tested)
    ] or [
        f"{row.measure} of {row.group}"
        for row in rows
        if row.is_named_by(requested_measures) and not _is_testable(row, min_sessions)
    ]
    if untested:
        message = (
            f"cannot compare {format_list(untested)} with {report.by}={baseline.name}; a measure "
            f"needs a preferred direction, and {min_sessions:,} values in each group"
        )
        return m.ComparisonResult(passed="Unknown", reason=m.NOT_COMPARABLE, message=message)
    message = f"no measure of {format_list(groups)} is worse than in {report.by}={baseline.name}"
    if small_groups:
        message += f"; {size_note}, and is not compared"
    return m.ComparisonResult(passed="True", reason=m.NOT_WORSE, message=message)


def _is_testable(row: Comparison, min_sessions: int) -> bool:
    """Return whether ``row`` has an interval, a preferred direction and ``min_sessions`` values."""
    value_count = min(row.baseline.n, row.candidate.n)
    return row.low is not None and row.better != "neither" and value_count >= min_sessions


def _to_regression(row: Comparison) -> m.Regression:
    return m.Regression(
        group=row.group,
        measure=row.measure,
        unit=row.unit,
        baseline_value=row.baseline.mean,
        baseline_count=row.baseline.n,
        value=row.candidate.mean,
        count=row.candidate.n,
        low=row.low,
        high=row.high,
    )
