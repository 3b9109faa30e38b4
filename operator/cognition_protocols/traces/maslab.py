"""MAS-Lab's ``events.jsonl``: a call is a start event and an end event with one ``call_id``."""

import hashlib
import uuid
from collections.abc import Iterator
from typing import Any

from cognition_protocols.session import (
    UNKNOWN_AGENT,
    AgentCall,
    Call,
    LLMCall,
    Session,
    ToolCall,
    Usage,
)
from cognition_protocols.session.context import include_cached_tokens, parse_usage
from cognition_protocols.session.messages import normalize_messages, serialize_prompt
from cognition_protocols.session.model import normalize_service_tier
from cognition_protocols.session.payloads import (
    JsonObject,
    get_first_value,
    to_object,
    to_optional_text,
    to_text,
)
from cognition_protocols.traces.fragments import SessionIdCandidate, TraceFormat, TraceFragment
from cognition_protocols.traces.provider_usage import read_service_tier
from cognition_protocols.traces.values import hash_json, to_unix_seconds, validate_session_id

_CALL_TYPES: dict[str, type[Call]] = {
    "execution": AgentCall,
    "llm_call": LLMCall,
    "tool_call": ToolCall,
}
_START_EVENTS = frozenset(f"{name}_start" for name in _CALL_TYPES)
_END_EVENTS = frozenset(f"{name}_end" for name in _CALL_TYPES)
_PROMPT, _ANSWER = "context_assembled", "user_response"
_PAYLOADS = ("messages", "arguments", "args", "input", "output", "result")
_FAILURES = frozenset(
    {"error", "failed", "failure", "denied", "blocked", "rejected", "cancelled", "timeout"}
)
# The ranks of a turn's session id candidates, best first.
_SESSION_ID_RANK, _RUN_ID_RANK, _CONTENT_HASH_RANK = range(3)


class MasLab(TraceFormat):
    """Only some events name their session. The others inherit it from their call or their turn."""

    allows_unknown_records = True

    def __init__(self) -> None:
        self._turns = [uuid.uuid4().hex]
        self._session_by_call: dict[str, str] = {}
        self._session_by_run: dict[str, str] = {}
        self._run_by_turn: dict[str, str] = {}
        self._content_hash = hashlib.sha256()

    def can_parse(self, document: JsonObject) -> bool:
        return isinstance(document.get("kind"), str) and bool(
            document.keys() & {"agent_id", "call_id", "run_id"}
        )

    def split(self, document: JsonObject) -> Iterator[TraceFragment | SessionIdCandidate]:
        kind, call_id = document["kind"], to_text(document.get("call_id"))
        if kind == "mas_call_start":
            self._turns.append(uuid.uuid4().hex)
        group = self._turns[-1]
        if run := to_text(document.get("run_id")):
            self._run_by_turn.setdefault(group, run)
        if (named := get_first_value(document, "session_id")) is not None:
            session = validate_session_id(named)
            self._session_by_run[run] = session
            yield SessionIdCandidate(
                group, session, _SESSION_ID_RANK, to_unix_seconds(document.get("timestamp"))
            )
        else:
            # Ids such as `lead-u1-exec` repeat in each run, so they are scoped to one turn.
            related = (call_id, to_text(document.get("parent_call_id")))
            known = (self._session_by_call.get(f"{group} {other}") for other in related if other)
            session = next(filter(None, known), "")
        if kind not in _START_EVENTS and kind not in _END_EVENTS and kind not in (_PROMPT, _ANSWER):
            return
        if session:
            self._session_by_call[f"{group} {call_id}"] = session
            group = f"events {session}"
            yield SessionIdCandidate(group, session)
        key = hash_json(document)
        self._content_hash.update(key.encode())
        # A prompt is recorded twice: before its call has an id, and after.
        repeated = kind == _PROMPT and not document.get("llm_call_id")
        text = None if repeated else get_first_value(document, *_PAYLOADS)
        yield TraceFragment(group, key, document, int(kind in _START_EVENTS), len(to_text(text)))

    def finish(self) -> Iterator[SessionIdCandidate]:
        for turn in self._turns:
            run = self._run_by_turn.get(turn, "")
            if session := self._session_by_run.get(run, run):
                yield SessionIdCandidate(turn, validate_session_id(session), _RUN_ID_RANK)
            else:
                yield SessionIdCandidate(
                    turn, self._content_hash.hexdigest()[:32], _CONTENT_HASH_RANK
                )

    @staticmethod
    def assemble(session_id: str, bodies: list[Any]) -> Session:
        calls: list[Call] = []
        latest: dict[tuple[str, str, str], Call] = {}
        prompts: dict[tuple[str, str], Any] = {}
        # Files may be read in any order, and a start event must precede its end event.
        if all(event.get("timestamp") for event in bodies):
            bodies.sort(key=lambda event: to_unix_seconds(event["timestamp"]))
        for event in bodies:
            kind, call_id = event["kind"], to_text(event.get("call_id"))
            agent = to_text(event.get("agent_id")) or UNKNOWN_AGENT
            name, parent = kind.rpartition("_")[0], to_text(event.get("parent_call_id"))
            if kind in _START_EVENTS:
                calls.append(_start_call(_CALL_TYPES[name], event, agent))
                latest[name, agent, call_id] = calls[-1]
            elif kind in _END_EVENTS and (call := latest.get((name, agent, call_id))):
                _end_call(call, event)
            elif kind == _ANSWER and (call := latest.get(("execution", agent, parent))):
                call.output = to_optional_text(event.get("content")) or None
            elif kind == _PROMPT:
                call_id = to_text(event.get("llm_call_id")) or parent
                prompts[agent, call_id] = event.get("messages")
            if (agent, call_id) in prompts and (call := latest.get(("llm_call", agent, call_id))):
                call.input = (
                    serialize_prompt(normalize_messages(prompts.pop((agent, call_id))))
                    or call.input
                )
        return Session(
            id=session_id,
            agent_calls=[call for call in calls if isinstance(call, AgentCall)],
            llm_calls=[call for call in calls if isinstance(call, LLMCall)],
            tool_calls=[call for call in calls if isinstance(call, ToolCall)],
        )


def _start_call(kind: type[Call], event: JsonObject, agent: str) -> Call:
    call = kind(
        span_id=to_text(event.get("call_id")),
        parent_span_id=to_text(event.get("parent_call_id")),
        agent=agent,
        start=to_unix_seconds(event.get("timestamp")),
        input=to_optional_text(get_first_value(event, "arguments", "args", "input")),
    )
    if isinstance(call, ToolCall):
        call.name = to_text(event.get("tool_name"))
    elif isinstance(call, LLMCall):
        call.model = to_text(event.get("model"))
        call.input = serialize_prompt(
            normalize_messages(get_first_value(event, "messages", "input"))
        )
    return call


def _end_call(call: Call, event: JsonObject) -> None:
    call.end = max(call.start, to_unix_seconds(event.get("timestamp")))
    call.output = to_optional_text(get_first_value(event, "output", "result")) or call.output
    status, error = to_text(event.get("status")).lower(), event.get("error")
    call.failed = status in _FAILURES or bool(error) or event.get("success") is False
    call.success = status in ("", "ok", "success") and not call.failed
    if isinstance(call, LLMCall):
        call.model = to_text(event.get("model")) or call.model
        call.usage = _parse_usage(event.get("tokens_used"))
        tier = read_service_tier(to_object(event.get("tokens_used"))) or read_service_tier(event)
        call.service_tier = normalize_service_tier(tier)


def _parse_usage(tokens_used: Any) -> Usage | None:
    """Parse ``tokens_used``. A bare total counts as input, so that total counts stay correct."""
    counts = to_object(tokens_used) or {"total_tokens": tokens_used}
    prompt = get_first_value(counts, "prompt_tokens", "input_tokens", "prompt", "input")
    if prompt is None:
        return parse_usage(get_first_value(counts, "total_tokens", "total"))
    completion = get_first_value(
        counts, "completion_tokens", "output_tokens", "completion", "output"
    )
    details = to_object(counts.get("prompt_tokens_details"))
    read = counts.get("cache_read_input_tokens") or details.get("cached_tokens")
    written = counts.get("cache_creation_input_tokens")
    one_hour_writes = to_object(counts.get("cache_creation")).get("ephemeral_1h_input_tokens")
    return include_cached_tokens(parse_usage(prompt, completion, read, written, one_hour_writes))
