"""The events that rules and steps match: tool calls, commands, skills, files and messages.

A gap in the recording is an event too. It is uncertain, and has no names, so it may match anything
of its kind. A matcher can therefore tell "did not happen" from "was not recorded".
"""

from collections.abc import Sequence

from cognition_protocols.activity.session_events.calls import read_call_events
from cognition_protocols.activity.session_events.messages import read_message_events
from cognition_protocols.activity.session_events.model import (
    EVENT_FIELDS,
    UNKNOWN,
    EventKind,
    SessionEvent,
)
from cognition_protocols.session import Session

__all__ = ["EVENT_FIELDS", "UNKNOWN", "EventKind", "SessionEvent", "get_events"]


def get_events(session: Session, kind: EventKind) -> Sequence[SessionEvent]:
    """Return the events of ``kind`` in ``session``. Calls that were denied have none."""
    if kind == "messages":
        return session.derive(read_message_events)
    return session.derive(read_call_events).get(kind, ())
