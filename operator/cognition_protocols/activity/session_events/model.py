"""An event, the fields of each kind, and the order of two events."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, field

from cognition_protocols.base.codes import has_code
from cognition_protocols.detection.ambiguous_calls import (
    has_missing_calls,
)
from cognition_protocols.session import Call, Session, ToolCall
from cognition_protocols.session.model import EARLIEST_DATE, UNKNOWN_AGENT

type EventKind = Literal[
    "tools", "commands", "skills", "reads", "writes", "messages", "delegations"
]

#: The fields of each kind of event, in addition to ``agent``, ``time`` and ``succeeded``.
EVENT_FIELDS: Mapping[EventKind, tuple[str, ...]] = {
    "tools": ("name", "arguments", "result", "output"),
    "commands": ("argv", "output"),
    "skills": ("name",),
    "reads": ("path",),
    "writes": ("path",),
    "messages": ("text",),
    "delegations": ("target", "text"),
}

#: The readers' synthetic times, which only give an order, are below this many seconds.
MAX_SYNTHETIC_TIME = 1e-3


class SessionEvent(Struct, eq=False):
    kind: EventKind
    agent: str
    span_id: str
    #: The event happened within this interval. An unknown bound is infinite.
    start: float
    end: float
    #: Orders the events that have equal times.
    sequence: int
    #: The names that a pattern may match. Empty if the name was not recorded.
    names: tuple[str, ...] = ()
    #: The values for expressions. A field that is missing or truncated is ``UNKNOWN``.
    fields: Mapping[str, Any] = field(default_factory=dict)
    #: Why the event may not have happened. Empty if it did.
    uncertainty: str = ""
    #: The event may have happened more than once, as in a loop.
    may_repeat: bool = False
    #: The tool call that it is part of. Events of one call are ordered by ``sequence``.
    call: ToolCall | None = None
    #: For a command: its words, then the words without each wrapper in turn.
    argvs: Sequence[Sequence[str]] = ()
    #: For a command that may run other commands: the text in which they would be named.
    nested_text: str = ""
    #: For a message: the model call or turn that recorded it.
    message_call: Call | None = None

    def precedes(self, other: SessionEvent) -> bool:
        """Whether this event is known to be before ``other``."""
        if self.call is not None and self.call is other.call:
            # The iterations of a loop interleave, as do the events that a gap stands for.
            return self.sequence < other.sequence and not (self.may_repeat and other.may_repeat)
        return self.end <= other.start and (
            self.start < other.end or self.sequence < other.sequence
        )

    def follows(self, other: SessionEvent) -> bool:
        return other.precedes(self)


UNKNOWN = sentinel("UNKNOWN")
_UNKNOWN_FIELDS = {
    kind: dict.fromkeys(("succeeded", *names), UNKNOWN) for kind, names in EVENT_FIELDS.items()
}


def build_event(
    kind: EventKind,
    agent: str,
    span_id: str,
    interval: tuple[float, float],
    sequence: int,
    values: Mapping[str, Any],
    names: tuple[str, ...] = (),
    uncertainty: str = "",
    may_repeat: bool = False,
    call: ToolCall | None = None,
) -> SessionEvent:
    """Build an event. Each of its fields that ``values`` omits is unknown."""
    start, end = interval
    fields = {
        **_UNKNOWN_FIELDS[kind],
        "agent": UNKNOWN if agent == UNKNOWN_AGENT else agent,
        "time": start if MAX_SYNTHETIC_TIME < start < math.inf else UNKNOWN,
        **values,
    }
    if fields["succeeded"] is None:
        fields["succeeded"] = UNKNOWN
    return SessionEvent(
        kind, agent, span_id, start, end, sequence, names, fields, uncertainty, may_repeat, call
    )


def build_gap(kind: EventKind, reason: str) -> SessionEvent:
    """Build an event that stands for any number of events of ``kind``, at any time."""
    interval = -math.inf, math.inf
    return build_event(
        kind, UNKNOWN_AGENT, "", interval, 0, {}, uncertainty=reason, may_repeat=True
    )


def has_dates(session: Session) -> bool:
    return (session.start or 0) >= EARLIEST_DATE


def has_lost_calls(session: Session) -> bool:
    return has_missing_calls(session) or has_code(session.warnings, "CallsDeleted", "FileTruncated")
