"""Decides the next step of an analysis, as a pure function of the resource and the time."""

from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from cognition_protocols.kube import conditions as c
from cognition_protocols.kube.types import Analysis, AnalysisStatus

# The time that an operator has to report an attempt after the attempt's timeout.
_REPORT_GRACE_PERIOD = timedelta(seconds=15)


class ReconcileAction(Enum):
    NONE = auto()
    ATTEMPT = auto()
    SUSPEND = auto()
    GIVE_UP = auto()
    DELETE = auto()


class Event(NamedTuple):
    type: str
    reason: str
    message: str


def decide_next_step(
    analysis: Analysis, now: datetime, active_since: datetime | None
) -> ReconcileAction | datetime:
    """Return the step to take now, or the time at which to reconcile again.

    ``active_since`` is when this operator became the leader, or ``None`` for a standby.
    """
    spec, status = analysis.spec, analysis.status
    if analysis.metadata.deletion_timestamp:
        return ReconcileAction.NONE
    if spec.suspend:
        return ReconcileAction.NONE if analysis.is_observed else ReconcileAction.SUSPEND
    if not analysis.is_observed:
        return ReconcileAction.ATTEMPT
    if analysis.is_finished:
        if spec.ttl_seconds_after_finished is None or status.completion_time is None:
            return ReconcileAction.NONE
        expiry = status.completion_time + timedelta(seconds=spec.ttl_seconds_after_finished)
        return ReconcileAction.DELETE if expiry <= now else expiry
    if status.phase == "Running":
        # An attempt that started before `active_since` died with its operator. A later attempt is
        # ours, or that of an operator whose shard overlaps ours during resharding. If both kept
        # restarting it, they would exhaust its backoff limit.
        attempt_start = status.last_attempt_time
        if attempt_start and active_since and attempt_start >= active_since:
            deadline = (
                attempt_start + timedelta(seconds=spec.timeout_seconds) + _REPORT_GRACE_PERIOD
            )
            if now < deadline:
                return deadline
        return (
            ReconcileAction.GIVE_UP
            if status.attempts > spec.backoff_limit
            else ReconcileAction.ATTEMPT
        )
    retry_time = status.next_retry_time
    return retry_time if retry_time and now < retry_time else ReconcileAction.ATTEMPT


def build_events(before: AnalysisStatus, after: AnalysisStatus) -> list[Event]:
    """Return the Events for an attempt's status change. A repeated failure has no Event."""
    previous_ready, ready = before.get_condition(c.READY), after.get_condition(c.READY)
    previous_reason = (
        previous_ready.reason
        if previous_ready
        and previous_ready.status == "False"
        and previous_ready.reason != c.SUSPENDED
        else None
    )
    is_same_generation = before.observed_generation == after.observed_generation
    stalled, passed = after.get_condition(c.STALLED), after.get_condition(c.PASSED)
    new_events = []
    if ready and ready.status == "False":
        is_final = stalled and stalled.reason == ready.reason
        if is_final or not (is_same_generation and ready.reason == previous_reason):
            new_events.append(Event("Warning", ready.reason, ready.message))
    if stalled and stalled.reason == c.BACKOFF_LIMIT_EXCEEDED:
        new_events.append(Event("Warning", stalled.reason, stalled.message))
    if after.phase == "Succeeded":
        if previous_reason:
            new_events.append(Event("Normal", c.RECOVERED, f"succeeded after {previous_reason}"))
        if passed and passed.status == "False":
            new_events.append(Event("Warning", passed.reason, passed.message))
    return new_events
