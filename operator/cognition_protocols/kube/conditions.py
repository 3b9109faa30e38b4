"""Builds status conditions. A failure's reason is the ``reason`` of the error that caused it."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from cognition_protocols.kube.types import Condition

READY = "Ready"
RECONCILING = "Reconciling"
STALLED = "Stalled"
DETECTED = "Detected"
EVALUATED = "Evaluated"
PASSED = "Passed"
REANALYZED = "Reanalyzed"

SUCCEEDED = "Succeeded"
PROGRESSING = "Progressing"
RETRY_SCHEDULED = "RetryScheduled"
SUSPENDED = "Suspended"
RECOVERED = "Recovered"
INTERRUPTED = "Interrupted"
DETECTOR_FAILED = "DetectorFailed"
BACKOFF_LIMIT_EXCEEDED = "BackoffLimitExceeded"
NO_RESULT = "NoResult"
THRESHOLDS_MET = "ThresholdsMet"
THRESHOLD_NOT_MET = "ThresholdNotMet"
METRIC_MISSING = "MetricMissing"
PROTOCOL_NOT_USED = "ProtocolNotUsed"
REGISTERED = "Registered"
SESSIONS_FAILED = "SessionsFailed"

_MAX_MESSAGE_BYTES = 1000
_STATUS: dict[bool | None, Literal["True", "False", "Unknown"]] = {
    True: "True",
    False: "False",
    None: "Unknown",
}


class ConditionDraft(NamedTuple):
    """A condition without its observed generation and transition time."""

    type: str
    is_true: bool | None
    reason: str
    message: str


def build_conditions(
    drafts: Iterable[ConditionDraft], previous: Sequence[Condition], generation: int, now: datetime
) -> list[Condition]:
    transition_times = {
        (condition.type, condition.status): condition.last_transition_time for condition in previous
    }
    return [
        Condition(
            type=type,
            status=_STATUS[is_true],
            reason=truncate_middle(reason, 100),
            message=truncate_middle(message, _MAX_MESSAGE_BYTES),
            observed_generation=generation,
            last_transition_time=transition_times.get(
                (type, _STATUS[is_true]), now.replace(microsecond=0)
            ),
        )
        for type, is_true, reason, message in drafts
    ]


def measure_json_size(value: object) -> int:
    """Return an upper bound on the JSON bytes of ``value``. The API server escapes <, > and &."""
    text = json.dumps(value)
    return len(text) + 5 * sum(map(text.count, "<>&"))


def truncate_middle(text: str, max_bytes: int) -> str:
    """Shorten ``text`` to ``max_bytes`` of JSON. The end is kept: it usually has the remedy."""
    text = text.encode(errors="replace").decode()
    truncated, side_length = text, min(len(text), max_bytes) // 2
    while measure_json_size(truncated) > max_bytes:
        side_length = side_length * 9 // 10
        truncated = f"{text[:side_length]}...{text[len(text) - side_length :]}"
    return truncated


def format_backoff_limit_detail(attempts: int, reason: str, message: str) -> str:
    """Return a dead letter's detail from the ``reason`` and ``message`` of the last attempt."""
    return f"attempt {attempts} was the last: {reason}: {message}"
