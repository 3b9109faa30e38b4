"""A session's turns, and its messages, completions and script calls as events in time order.

Judge prompts are built from these lists. Any change of order or text, even between events with
equal timestamps, invalidates users' stored verdicts.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import replace
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from cognition_protocols.detection.delegations import get_delegations, iter_shell_delegations
from cognition_protocols.detection.implicit_activations import LOGGED_REQUEST_PREFIX
from cognition_protocols.detection.skill_calls import get_skill_script_calls
from cognition_protocols.detection.skills import get_skill_uses
from cognition_protocols.detection.usage import ScriptCall, SkillUse
from cognition_protocols.session import LLMCall, Session
from cognition_protocols.session.payloads import decode_payload, to_optional_text


class Turn(Struct, frozen=True):
    """A request to ``agent`` and its reply. Text that was not recorded is empty."""

    agent: str
    request: str
    reply: str
    start: float
    end: float
    #: True if read from the caller's tool call, false if read from the agent's own span.
    delegated: bool = False
    #: Empty unless ``delegated`` is true.
    caller: str = ""
    span_id: str = ""


def get_lead_agent(session: Session) -> str:
    """Return the agent that received the session's request, or "" if there are no agent calls."""
    return session.agent_calls[0].agent if session.agent_calls else ""


def is_message_log(session: Session) -> bool:
    """Whether ``session`` is a message log, which omits the scripts that its agents ran."""
    calls = session.tool_calls
    return bool(calls) and all(call.name.startswith(LOGGED_REQUEST_PREFIX) for call in calls)


def strip_agent_prefix(text: str | None, agent: str) -> str:
    """Remove the platform's ``input:<agent>:`` or ``output:<agent>:`` prefix from ``text``."""
    return (text or "").removeprefix(f"input:{agent}:").removeprefix(f"output:{agent}:")


def get_recorded_turns(session: Session) -> Sequence[Turn]:
    """Return the delegated turns, then the agents' own spans, each group ordered by start time.

    Many harnesses record a turn in both ways. Such a turn is returned twice.
    """
    return session.derive(_read_turns)


def list_distinct_turns(session: Session, unwrap: Callable[[str], str] = str) -> list[Turn]:
    """Return deduplicated turns by start time. ``unwrap`` is applied to each text beforehand."""
    turns = [
        replace(turn, request=unwrap(turn.request), reply=unwrap(turn.reply))
        for turn in get_recorded_turns(session)
    ]
    get_key = attrgetter("agent", "request", "reply")
    delegated = {get_key(turn) for turn in turns if turn.delegated}
    distinct = (turn for turn in turns if turn.delegated or get_key(turn) not in delegated)
    return sorted(distinct, key=attrgetter("start"))


def _read_turns(session: Session) -> list[Turn]:
    turns = [
        Turn(d.callee, d.request, d.reply, d.start, d.end, True, d.caller, d.span_id)
        for d in get_delegations(session)
    ]
    for call in session.agent_calls:
        request, reply = (
            strip_agent_prefix(text, call.agent) for text in (call.input, call.output)
        )
        turns.append(Turn(call.agent, request, reply, call.start, call.end, span_id=call.span_id))
    return turns


#: ``task`` and ``answer`` are the user's request and the session's answer. A turn produces a
#: ``request`` and a ``reply``, a model call a ``completion``, a script call a ``command`` and an
#: ``output``, and a skill use an ``activation``.
ActivityEventKind = Literal[
    "task", "request", "reply", "completion", "activation", "command", "output", "answer"
]


class ActivityEvent(Struct, frozen=True):
    kind: ActivityEventKind
    #: Minus infinity for the task, and infinity for the answer.
    time: float
    #: An agent, or the script that printed an output. Empty for the user, or when not recorded.
    speaker: str
    text: str
    recipient: str = ""
    source: Turn | LLMCall | SkillUse | ScriptCall | None = None

    @property
    def span_id(self) -> str:
        return self.source.span_id if self.source else ""


def list_events(session: Session) -> list[ActivityEvent]:
    """Return all events in time order. A text may repeat as completion, reply and answer."""
    return sorted(_iter_events(session), key=attrgetter("time"))


def list_dialogue_events(session: Session) -> list[ActivityEvent]:
    """Return the requests to non-lead agents and their replies, deduplicated and unescaped."""
    lead, turns = get_lead_agent(session), get_recorded_turns(session)
    messages = [
        event
        for turn in turns
        if not turn.delegated and turn.agent != lead
        for event in _build_turn_events(_unescape_turn(turn), lead)
    ]
    seen_requests = {(event.recipient, event.text) for event in messages}
    seen_replies = {(event.speaker, event.text) for event in messages}
    for turn in turns:
        if turn.delegated:
            request, reply = _build_turn_events(_unescape_turn(turn), turn.caller)
            if (turn.agent, request.text) not in seen_requests:
                messages.append(request)
            if (turn.agent, reply.text) not in seen_replies:
                # Use the request's time, so that concurrent delegations sort as pairs.
                messages.append(replace(reply, time=turn.start))
    return sorted((event for event in messages if event.text), key=attrgetter("time"))


def list_shell_messages(session: Session) -> list[ActivityEvent]:
    """Return the requests and replies of ``agentbridge delegate``, which the dialogue omits.

    A reply that was not printed has no text. Each reply has the time of its request.
    """
    turns = [
        Turn(d.callee, d.request, d.reply, d.start, d.end, True, d.caller, d.span_id)
        for d in iter_shell_delegations(session)
    ]
    return [
        replace(event, time=turn.start)
        for turn in turns
        for event in _build_turn_events(_unescape_turn(turn), turn.caller)
    ]


def normalize_session_text(session: Session, text: str) -> str:
    """Normalize the session's request or answer ``text`` as ``list_dialogue_events`` does."""
    return _unescape_text(strip_agent_prefix(text, get_lead_agent(session)))


def _iter_events(session: Session) -> Iterator[ActivityEvent]:
    lead = get_lead_agent(session)
    yield ActivityEvent("task", -math.inf, "", strip_agent_prefix(session.input_text, lead), lead)
    for turn in get_recorded_turns(session):
        yield from _build_turn_events(turn, turn.caller)
    for call in session.llm_calls:
        yield ActivityEvent("completion", call.end, call.agent, call.output or "", source=call)
    for use in get_skill_uses(session):
        if use.kind == "activated":
            yield ActivityEvent("activation", use.time, use.agent, use.skill, source=use)
    for run in get_skill_script_calls(session):
        command = " ".join((run.script, *run.args, run.stdin))
        yield ActivityEvent("command", run.start, run.agent, command, run.script, run)
        yield ActivityEvent("output", run.end, run.script, run.stdout + run.stderr, run.agent, run)
    yield ActivityEvent("answer", math.inf, lead, strip_agent_prefix(session.output_text, lead))


def _build_turn_events(turn: Turn, caller: str) -> tuple[ActivityEvent, ActivityEvent]:
    return (
        ActivityEvent("request", turn.start, caller, turn.request, turn.agent, turn),
        ActivityEvent("reply", turn.end, turn.agent, turn.reply, caller, turn),
    )


def _unescape_turn(turn: Turn) -> Turn:
    return replace(turn, request=_unescape_text(turn.request), reply=_unescape_text(turn.reply))


def _unescape_text(text: str) -> str:
    """Decode JSON escapes, which hide non-ASCII words and line breaks from pattern matching."""
    if text.startswith('"') or "\\" in text:
        value = decode_payload(text)
        text = (
            value
            if isinstance(value, str)
            else (to_optional_text(value) or "").replace("\\n", "\n")
        )
    return text.strip()
