"""A session's calls in order, with its protocols' phases and the calls behind each finding."""

from cognition_protocols.results.timeline.model import (
    DEFAULT_CALL_LIMIT,
    DEFAULT_TEXT_LIMIT,
    MAX_CALL_LIMIT,
    MAX_TEXT_LIMIT,
    CallText,
    TimelinePage,
)
from cognition_protocols.results.timeline.timeline import Timeline, TimelineItemNotFound

__all__ = [
    "DEFAULT_CALL_LIMIT",
    "DEFAULT_TEXT_LIMIT",
    "MAX_CALL_LIMIT",
    "MAX_TEXT_LIMIT",
    "CallText",
    "Timeline",
    "TimelineItemNotFound",
    "TimelinePage",
]
