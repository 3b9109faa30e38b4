"""Reads the messages of the user and of agents from prompts and replies."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import count

from cognition_protocols.activity.session_events.model import (
    MAX_SYNTHETIC_TIME,
    UNKNOWN,
    SessionEvent,
    build_event,
    build_gap,
    has_dates,
    has_lost_calls,
)
from cognition_protocols.detection.delegations import get_delegations
from cognition_protocols.detection.dialects import INJECTIONS
from cognition_protocols.session import Call, LLMCall, PromptMessage, Session
from cognition_protocols.session.messages import USER
from cognition_protocols.session.payloads import (
    decode_payload,
    to_object,
)
from cognition_protocols.session.prompts import read_appended_messages, read_messages

_HARNESS_TEXT = re.compile(
    r"<(system-reminder|environment_context|session_context)>.*?(?:</\1>|\Z)", re.DOTALL
)
_INJECTION_PREFIXES = tuple(
    injection.prefix for injection in INJECTIONS if injection.role == USER and injection.prefix
)
_REPLY_KEYS = frozenset({"role", "content", "tool_calls"})
_STRUCTURED_TEXT = re.compile(r'\s*(?:\[\s*)?\{\s*"')


def read_message_events(session: Session) -> list[SessionEvent]:
    events: list[SessionEvent] = []
    # Negative, because a reply's text precedes the tool calls that have the same time.
    sequence = count(-(1 << 62))
    has_times = any(call.start for call in session.llm_calls or session.agent_calls)

    def add_message(role: str, call: Call, time: float, text: str | None) -> None:
        if text is not None and not text.strip():
            return
        interval = (time, time)
        if not has_times or (not time and session.derive(has_dates)):
            is_first_request = role == USER and not events
            interval = -math.inf, -math.inf if is_first_request else math.inf
        values = {"succeeded": True, "text": UNKNOWN if text is None else text}
        uncertainty = "a message is truncated or missing" if text is None else ""
        event = build_event(
            "messages",
            call.agent,
            call.span_id,
            interval,
            next(sequence),
            values,
            names=(role,),
            uncertainty=uncertainty,
            may_repeat=text is None,
        )
        event.message_call = call
        events.append(event)

    subagents = _find_subagents(session)
    model_starts = [call.start for call in session.llm_calls]
    for turn in session.agent_calls:
        # A recorded prompt has the same request.
        index = bisect_right(model_starts, math.nextafter(turn.start, -math.inf))
        next_calls = session.llm_calls[index : index + 1]
        if turn.agent not in subagents and turn.input and not any(c.input for c in next_calls):
            add_message(USER, turn, turn.start, turn.input)
        if turn.output and not session.llm_calls:
            add_message("agent", turn, turn.end, turn.output)
    tool_starts = [call.start for call in session.tool_calls]
    previous_prompts: dict[str, str] = {}
    for call in session.llm_calls:
        if call.agent not in subagents:
            for text in _iter_user_texts(call, previous_prompts):
                add_message(USER, call, call.start, text)
        # A streamed reply can start a tool before it ends.
        index = bisect_right(tool_starts, call.start)
        time = min([call.end, *tool_starts[index : index + 1]])
        add_message("agent", call, time, _read_reply_text(call))
    if has_lost_calls(session) or not session.llm_calls:
        events.append(build_gap("messages", "model calls are missing from the recording"))
    return events


def _find_subagents(session: Session) -> set[str]:
    """Return the agents whose requests come from another agent instead of the user."""
    parents = {call.span_id for call in (*session.agent_calls, *session.tool_calls)} - {""}
    transfers = {call.span_id for call in session.tool_calls if "transfer_to" in call.name}
    delegations = get_delegations(session)
    subagents = {call.agent for call in session.agent_calls if call.parent_span_id in parents}
    subagents |= {delegation.callee for delegation in delegations}
    subagents -= {d.callee for d in delegations if d.span_id in transfers}
    return subagents - {call.agent for call in session.llm_calls[:1]}


def _iter_user_texts(call: LLMCall, previous_prompts: dict[str, str]) -> Iterator[str | None]:
    """Yield the user's texts that are new in the prompt of ``call``, and None for a gap."""
    if not call.input and _is_from_chat_log(call):
        return
    messages: Sequence[PromptMessage] | None = None
    if call.input and call.prompt_is_whole:
        # This avoids decoding the whole conversation again for each call.
        messages = read_appended_messages(previous_prompts.get(call.agent, ""), call.input)
    if not call.input or (messages is None and _has_truncated_prompt(call)):
        yield None
        return
    if messages is None:
        messages = call.messages
        if previous_prompts and call.prompt_is_whole:
            replies = (i for i, m in enumerate(messages, 1) if m.role == "assistant")
            messages = messages[max(replies, default=0) :]
    previous_prompts[call.agent] = call.input
    for message in messages:
        if message.role == USER and not message.text.lstrip().startswith(_INJECTION_PREFIXES):
            yield _HARNESS_TEXT.sub("", message.text).strip()
        elif not message.role:
            yield None


def _read_reply_text(call: LLMCall) -> str | None:
    if call.output is None and _is_from_chat_log(call):
        return ""
    if call.output is None:
        return "" if call.failed else None
    if _STRUCTURED_TEXT.match(call.output):
        if isinstance(value := decode_payload(call.output), str) and not _is_from_chat_log(call):
            return "" if call.failed else None
        # Most replies are one message that only requests tools, which are costly to parse.
        reply = to_object(value[0] if isinstance(value, list) and len(value) == 1 else value)
        if "tool_calls" in reply and reply.keys() <= _REPLY_KEYS and not reply.get("content"):
            return ""
        messages = read_messages(call.output)
        if any(message.role or message.requests for message in messages):
            return "\n".join(message.text for message in messages if message.text)
    return call.output


def _is_from_chat_log(call: LLMCall) -> bool:
    """Whether ``call`` is from a list of all messages, so that an absent text is an empty one."""
    return 0 < call.start < MAX_SYNTHETIC_TIME and not call.prompt_is_whole


def _has_truncated_prompt(call: LLMCall) -> bool:
    may_be_truncated = not _is_from_chat_log(call) and _STRUCTURED_TEXT.match(call.input or "")
    return bool(may_be_truncated) and isinstance(decode_payload(call.input), str)
