"""Builds the statuses of an analysis, as pure functions of the resource and the time."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from cognition_protocols.base.codes import list_codes
from cognition_protocols.base.errors import AttemptError, GraphUnavailable, WaitingForMemory
from cognition_protocols.evaluation import Failed, Scored, Skipped, thresholds
from cognition_protocols.kube import conditions as c
from cognition_protocols.kube.conditions import ConditionDraft, measure_json_size, truncate_middle
from cognition_protocols.kube.types import Analysis, AnalysisStatus, Phase
from cognition_protocols.results.gate import check_session
from cognition_protocols.results.model import Failure, ProtocolResult, SessionResult

# Conditions, times and stale protocols take at most 9 of a status's 32 KiB.
_MAX_RESULT_BYTES = 23 * 1024


class _SizeLimits(NamedTuple):
    name_bytes: int
    reason_bytes: int
    #: The maximum length of each list of agents, warnings, or metrics without a value.
    entries: int
    values: int
    protocols: int


# Tried in order. Scripts read metric values, so those are truncated last. The last row always fits.
_SIZE_LIMITS = (
    _SizeLimits(300, 600, 200, 500, 100),
    _SizeLimits(300, 120, 30, 500, 100),
    _SizeLimits(100, 60, 3, 500, 100),
    _SizeLimits(100, 60, 1, 50, 30),
    _SizeLimits(60, 60, 1, 20, 8),
)


def build_result_fields(result: SessionResult) -> dict[str, Any]:
    """Return the ``AnalysisStatus`` fields for ``result``, truncated to ``_MAX_RESULT_BYTES``."""
    for limits in _SIZE_LIMITS:
        fields = _ResultTruncator(limits).build_fields(result)
        if measure_json_size(fields) <= _MAX_RESULT_BYTES:
            break
    return fields


class _ResultTruncator:
    def __init__(self, limits: _SizeLimits) -> None:
        self._limits = limits
        self._is_truncated = False

    def build_fields(self, result: SessionResult) -> dict[str, Any]:
        limits = self._limits
        fields: dict[str, Any] = {
            "protocols_enabled": self._truncate_names(result.protocols_enabled, limits.protocols),
            "protocols_activated": self._truncate_names(
                result.protocols_activated, limits.protocols
            ),
            "protocols": [
                self._build_protocol(p)
                for p in self._truncate_list(result.protocols, limits.protocols)
            ],
        }
        if revisions := self._truncate_list(sorted(result.revisions.items()), limits.protocols):
            fields["revisions"] = {
                self._truncate_text(name, limits.name_bytes): revision
                for name, revision in revisions
            }
        if warnings := self._truncate_list(result.warnings, limits.entries):
            fields["warnings"] = [
                self._truncate_text(warning, limits.reason_bytes) for warning in warnings
            ]
            fields["warning_codes"] = list_codes(warnings)
        if result.judge:
            model = self._truncate_text(result.judge.model, limits.name_bytes)
            fields["judge"] = result.judge.model_dump() | {"model": model}
        return fields | {"truncated": self._is_truncated or None}

    def _build_protocol(self, protocol: ProtocolResult) -> dict[str, Any]:
        limits = self._limits
        scored = [metric for metric in protocol.metrics if isinstance(metric, Scored)]
        fields = {
            "revision": protocol.revision,
            "agents_enabled": self._truncate_names(protocol.agents_enabled, limits.entries),
            "agents_activated": self._truncate_names(protocol.agents_activated, limits.entries),
            "agents_uncertain": self._truncate_names(protocol.agents_uncertain, limits.entries),
            "metrics": [
                {"name": self._truncate_text(metric.name, limits.name_bytes), "value": metric.value}
                for metric in self._truncate_list(scored, limits.values)
            ],
            "skipped": self._build_reasons([m for m in protocol.metrics if isinstance(m, Skipped)]),
            "failed": self._build_reasons([m for m in protocol.metrics if isinstance(m, Failed)]),
        }
        name = self._truncate_text(protocol.name, limits.name_bytes)
        return {"name": name} | {key: value for key, value in fields.items() if value}

    def _build_reasons(self, outcomes: Sequence[Skipped | Failed]) -> list[dict[str, str]]:
        return [
            {
                "name": self._truncate_text(outcome.name, self._limits.name_bytes),
                "reason": self._truncate_text(outcome.reason, self._limits.reason_bytes),
            }
            for outcome in self._truncate_list(outcomes, self._limits.entries)
        ]

    def _truncate_names(self, names: Sequence[str], max_count: int) -> list[str]:
        return [
            self._truncate_text(name, self._limits.name_bytes)
            for name in self._truncate_list(names, max_count)
        ]

    def _truncate_list[T](self, items: Sequence[T], max_count: int) -> Sequence[T]:
        self._is_truncated |= len(items) > max_count
        return items[:max_count]

    def _truncate_text(self, text: str, max_bytes: int) -> str:
        truncated = truncate_middle(text, max_bytes)
        self._is_truncated |= truncated != text
        return truncated


_INITIAL_DELAY_SECONDS = 2
_MAX_DELAY_SECONDS = 300
_MAX_OUTAGE_DELAY_SECONDS = 30


def build_running_status(analysis: Analysis, now: datetime) -> AnalysisStatus:
    """Return the status at the start of an attempt.

    The attempt is counted before it runs, so that the backoff limit also applies to crashes.
    """
    before = _get_current_status(analysis)
    attempts = before.attempts + 1
    message = f"attempt {attempts} of {analysis.spec.backoff_limit + 1} is running"
    ready = ConditionDraft(c.READY, None, c.PROGRESSING, message)
    # Keep the last failure in Ready, or the condition would flap with each retry.
    if (previous_ready := before.get_condition(c.READY)) and previous_ready.status == "False":
        ready = ConditionDraft(c.READY, False, previous_ready.reason, previous_ready.message)
    drafts = [ready, ConditionDraft(c.RECONCILING, True, c.PROGRESSING, message)]
    start_time = before.start_time or now.replace(microsecond=0)
    fields = {"attempts": attempts, "start_time": start_time, "last_attempt_time": now}
    return _build_status(analysis, now, "Running", drafts, **fields)


def build_outcome_status(
    analysis: Analysis, outcome: SessionResult | AttemptError, now: datetime, jitter: float
) -> AnalysisStatus:
    """Return the status after the running attempt. ``jitter`` is a random number from 0 to 1."""
    if isinstance(outcome, AttemptError):
        stages = [
            ConditionDraft(c.DETECTED, None, outcome.reason, "the attempt produced no result")
        ]
        stages.append(stages[0]._replace(type=c.EVALUATED))
        return _build_failure_status(analysis, outcome, stages, now, jitter)
    stages = [*_build_stage_conditions(outcome), *_build_passed_conditions(analysis, outcome)]
    if problems := outcome.problems:
        error = AttemptError(
            problems[0].reason, _describe_failures(problems), permanent=problems[0].permanent
        )
        return _build_failure_status(
            analysis, error, stages, now, jitter, **build_result_fields(outcome)
        )
    drafts = [ConditionDraft(c.READY, True, c.SUCCEEDED, _summarize_result(outcome)), *stages]
    return _build_status(analysis, now, "Succeeded", drafts, **build_result_fields(outcome))


def build_suspended_status(analysis: Analysis, now: datetime) -> AnalysisStatus:
    ready = ConditionDraft(
        c.READY, False, c.SUSPENDED, "set spec.suspend to false to run the analysis"
    )
    return _build_status(analysis, now, "Suspended", [ready])


def build_released_status(analysis: Analysis, now: datetime) -> AnalysisStatus:
    """Return the status for an attempt that a shutdown interrupted. It is not counted."""
    message = "the operator shut down; the next operator will resume the analysis"
    drafts = [
        ConditionDraft(c.READY, None, c.INTERRUPTED, message),
        ConditionDraft(c.RECONCILING, True, c.PROGRESSING, message),
    ]
    return _build_status(analysis, now, "Pending", drafts, attempts=analysis.status.attempts - 1)


def build_interrupted_status(analysis: Analysis, now: datetime) -> AnalysisStatus:
    """Return the status for a final attempt whose operator never reported an outcome."""
    message = (
        "the operator exited during the attempt; check its log, and whether it ran out of memory"
    )
    return build_outcome_status(analysis, AttemptError(c.INTERRUPTED, message), now, jitter=0)


def _build_failure_status(
    analysis: Analysis,
    error: AttemptError,
    stages: list[ConditionDraft],
    now: datetime,
    jitter: float,
    **result_fields: Any,
) -> AnalysisStatus:
    attempts = analysis.status.attempts
    ready = ConditionDraft(c.READY, False, error.reason, str(error))
    if error.reason in (GraphUnavailable.reason, WaitingForMemory.reason):
        # These attempts are not counted, so back off exponentially by using the elapsed time.
        attempts -= 1
        elapsed_seconds = (now - (analysis.status.start_time or now)).total_seconds()
        delay = min(max(elapsed_seconds, _INITIAL_DELAY_SECONDS), _MAX_OUTAGE_DELAY_SECONDS)
    elif error.permanent:
        stalled = ConditionDraft(c.STALLED, True, error.reason, str(error))
        return _build_status(analysis, now, "Failed", [ready, stalled, *stages], **result_fields)
    elif attempts > analysis.spec.backoff_limit:
        message = f"gave up after attempt {attempts}; change spec.requestId to run it again"
        stalled = ConditionDraft(c.STALLED, True, c.BACKOFF_LIMIT_EXCEEDED, message)
        return _build_status(analysis, now, "Failed", [ready, stalled, *stages], **result_fields)
    else:
        delay = min(_INITIAL_DELAY_SECONDS << min(attempts - 1, 16), _MAX_DELAY_SECONDS)
    delay *= 1 - jitter / 5
    retrying = ConditionDraft(
        c.RECONCILING, True, c.RETRY_SCHEDULED, f"retrying after {delay:.0f} s"
    )
    fields = {"attempts": attempts, "next_retry_time": now + timedelta(seconds=delay)}
    return _build_status(
        analysis, now, "Retrying", [ready, retrying, *stages], **fields, **result_fields
    )


def _build_stage_conditions(result: SessionResult) -> list[ConditionDraft]:
    detector_failures = [
        failure for failure in result.problems if failure.reason == c.DETECTOR_FAILED
    ]
    evaluator_failures = [
        failure for failure in result.problems if failure.reason != c.DETECTOR_FAILED
    ]
    statuses = [metric.status for metrics in result.metrics.values() for metric in metrics]
    metric_summary = (
        f"metrics: {statuses.count('scored')} scored, {statuses.count('skipped')} skipped"
    )
    return [
        ConditionDraft(type, False, problems[0].reason, _describe_failures(problems))
        if problems
        else ConditionDraft(type, True, c.SUCCEEDED, message)
        for type, problems, message in (
            (c.DETECTED, detector_failures, _summarize_result(result)),
            (c.EVALUATED, evaluator_failures, metric_summary),
        )
    ]


def _build_passed_conditions(analysis: Analysis, result: SessionResult) -> list[ConditionDraft]:
    bounds = [threshold_spec.to_threshold() for threshold_spec in analysis.spec.thresholds]
    checks = check_session(result, bounds, analysis.spec.require)
    passed = thresholds.combine_checks(checks)
    reason = {True: c.THRESHOLDS_MET, False: c.THRESHOLD_NOT_MET, None: c.METRIC_MISSING}[passed]
    if any(check.passed is False and not check.threshold for check in checks):
        reason = c.PROTOCOL_NOT_USED
    message = "; ".join(check.message for check in checks if check.passed is passed)
    return [ConditionDraft(c.PASSED, passed, reason, message)] if checks else []


def _summarize_result(result: SessionResult) -> str:
    enabled, activated = result.protocols_enabled, result.protocols_activated
    uncertain = [f"perhaps {protocol.name}" for protocol in result.protocols if protocol.uncertain]
    used = ", ".join(activated + uncertain) or "none"
    return f"enabled: {', '.join(enabled) or 'none'}; activated: {used}"


def _describe_failures(problems: list[Failure]) -> str:
    suffix = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
    return f"{problems[0].protocol}: {problems[0].message}{suffix}"


def _get_current_status(analysis: Analysis) -> AnalysisStatus:
    """Return the status if it describes the current spec, and otherwise an empty status."""
    return analysis.status if analysis.is_observed else AnalysisStatus()


def _build_status(
    analysis: Analysis, now: datetime, phase: Phase, drafts: list[ConditionDraft], **fields: Any
) -> AnalysisStatus:
    if analysis.spec.is_gate and all(draft.type != c.PASSED for draft in drafts):
        drafts = [
            *drafts,
            ConditionDraft(c.PASSED, None, c.NO_RESULT, "there are no metrics to check"),
        ]
    if analysis.spec.fail_on and phase in ("Succeeded", "Failed"):
        # Only in a terminal phase: before that, a retry may still produce the value.
        drafts = [
            draft._replace(is_true=bool(draft.is_true)) if draft.type == c.PASSED else draft
            for draft in drafts
        ]
    before, generation = _get_current_status(analysis), analysis.metadata.generation
    common_fields = {
        "observed_generation": generation,
        "phase": phase,
        "attempts": before.attempts,
        "start_time": before.start_time,
        "last_attempt_time": before.last_attempt_time,
        "completion_time": now.replace(microsecond=0) if phase in ("Succeeded", "Failed") else None,
        "conditions": c.build_conditions(drafts, analysis.status.conditions, generation, now),
    }
    return AnalysisStatus.model_validate(common_fields | fields)
