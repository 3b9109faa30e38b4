"""Pure functions that decide when a ProtocolMonitor is due, and build its status and Events."""

from datetime import datetime, timedelta

from pydantic import ValidationError

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.filters import parse_duration
from cognition_protocols.base.yaml_files import format_validation_error
from cognition_protocols.kube import conditions as c
from cognition_protocols.kube.decisions import Event
from cognition_protocols.kube.types import Monitor, MonitorStatus
from cognition_protocols.results.monitors.model import MonitorFindings, MonitorResult
from cognition_protocols.results.monitors.spec import MonitorSpec

_MAX_STATUS_BYTES = 32 * 1024
_MAX_TEXT_BYTES, _MAX_NAME_BYTES, _MAX_WARNINGS = 300, 260, 5
_IS_TRUE = {"True": True, "False": False, "Unknown": None}


def parse_spec(monitor: Monitor) -> MonitorSpec:
    """Raise ``InputError`` for a spec that the CRD schema accepts and the model does not."""
    try:
        return MonitorSpec.model_validate(monitor.spec)
    except ValidationError as error:
        raise InputError(f"spec: {format_validation_error(error)}") from None


def compute_delay(monitor: Monitor, now: datetime) -> timedelta | None:
    """Return the time until the next evaluation, or ``None`` if only an edit can change it."""
    last_time = monitor.status.last_evaluation_time
    is_observed = monitor.status.observed_generation == monitor.metadata.generation
    # A time in the future comes from another replica's clock, and must not suspend the monitor.
    if not is_observed or not last_time or last_time > now:
        return timedelta()
    try:
        interval = parse_duration(parse_spec(monitor).interval)
    except InputError:
        return None
    return max(interval - (now - last_time), timedelta())


def build_status(monitor: Monitor, result: MonitorResult, now: datetime) -> MonitorStatus:
    generation = monitor.metadata.generation
    drafts = [c.ConditionDraft(c.PASSED, _IS_TRUE[result.passed], result.reason, result.message)]
    if message := result.spec_error:
        drafts += [
            c.ConditionDraft(c.READY, False, InputError.reason, message),
            c.ConditionDraft(c.STALLED, True, InputError.reason, message),
        ]
    elif result.session_count is None:
        drafts += [
            c.ConditionDraft(c.READY, False, result.reason, result.message),
            c.ConditionDraft(c.RECONCILING, True, c.RETRY_SCHEDULED, "retrying at each interval"),
        ]
    else:
        drafts.append(c.ConditionDraft(c.READY, True, c.EVALUATED, "the window was evaluated"))
    status = MonitorStatus(
        **result.model_dump(include=set(MonitorFindings.model_fields)),
        observed_generation=generation,
        last_evaluation_time=now.replace(microsecond=0),
        conditions=c.build_conditions(drafts, monitor.status.conditions, generation, now),
    )
    _truncate_status(status)
    return status


def _truncate_status(status: MonitorStatus) -> None:
    """Shorten texts, and drop the oldest session ids whole, since part of an id is useless."""
    status.warnings = [
        c.truncate_middle(text, _MAX_TEXT_BYTES) for text in status.warnings[:_MAX_WARNINGS]
    ]
    for objective in status.objectives:
        objective.measure = c.truncate_middle(objective.measure, _MAX_NAME_BYTES)
        objective.message = c.truncate_middle(objective.message, _MAX_TEXT_BYTES)
    if comparison := status.comparison:
        comparison.message = c.truncate_middle(comparison.message, _MAX_TEXT_BYTES)
        for regression in comparison.regressions:
            regression.group = c.truncate_middle(regression.group, _MAX_NAME_BYTES)
            regression.measure = c.truncate_middle(regression.measure, _MAX_NAME_BYTES)
    id_lists = [objective.offending_sessions for objective in status.objectives]
    excess_bytes = c.measure_json_size(status.model_dump(mode="json")) - _MAX_STATUS_BYTES
    while excess_bytes >= 0 and any(id_lists):
        excess_bytes -= c.measure_json_size(max(id_lists, key=len).pop())


def build_event(before: MonitorStatus, after: MonitorStatus) -> Event | None:
    """Return an Event if the status or the reason of the Passed condition changed."""
    previous, passed = before.get_condition(c.PASSED), after.get_condition(c.PASSED)
    assert passed
    if previous and (previous.status, previous.reason) == (passed.status, passed.reason):
        return None
    if passed.status != "True":
        return Event("Warning", passed.reason, passed.message)
    has_failed = previous and previous.status == "False"
    return Event("Normal", c.RECOVERED if has_failed else passed.reason, passed.message)
