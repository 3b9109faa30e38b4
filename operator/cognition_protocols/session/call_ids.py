"""Gives every call of a session an id for the timeline, even if its span id cannot serve as one."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Literal

from cognition_protocols.session.model import AgentCall, Call, LLMCall, Session

CallKind = Literal["turn", "model", "tool"]

_USABLE_ID = re.compile(r"[!-~]{1,200}")


def get_call_kind(call: Call) -> CallKind:
    return (
        "turn" if isinstance(call, AgentCall) else "model" if isinstance(call, LLMCall) else "tool"
    )


def assign_call_ids(session: Session) -> Mapping[Call, str]:
    """Return a unique id for each call whose span id is missing, shared or not printable.

    The first call with a shared id keeps it. Results store these ids, so they are a format.
    """
    counts = Counter(call.span_id for call in session.calls)
    call_ids: dict[Call, str] = {}
    kept_ids: set[str] = set()
    for calls in (session.agent_calls, session.llm_calls, session.tool_calls):
        for number, call in enumerate(calls, 1):
            if call.span_id in kept_ids or not _USABLE_ID.fullmatch(call.span_id):
                call_id = f"{get_call_kind(call)}-{number}"
                while call_id in counts:
                    call_id += "_"
                call_ids[call] = call_id
            elif counts[call.span_id] > 1:
                call_ids[call] = call.span_id
                kept_ids.add(call.span_id)
    return call_ids
