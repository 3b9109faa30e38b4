"""Converts between ``Session`` and the platform's context dict, used by files and plugins."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from cognition_protocols.base.errors import InputError
from cognition_protocols.session.harness import PLATFORM_VALUES, normalize_span, strip_agent_labels
from cognition_protocols.session.model import (
    UNKNOWN_AGENT,
    AgentCall,
    Call,
    LLMCall,
    Session,
    ToolCall,
    Usage,
    normalize_service_tier,
)
from cognition_protocols.session.payloads import to_number, to_object, to_optional_text, to_text
from cognition_protocols.session.scores import parse_scores

Span = Mapping[str, Any]

MAX_SESSION_ID = 512
#: The placeholder that the platform stores for empty content.
NO_CONTENT = "(no content recorded)"

# The keys under which a payload appears, in order of preference.
_AGENT_INPUT = ("inputContent",)
_AGENT_OUTPUT = ("outputContent",)
_PROMPT = ("prompt", "inputContent")
_COMPLETION = ("completion", "outputContent")
_ARGUMENTS = ("toolArguments", "inputContent", "inputParams")
_RESULT = ("toolOutput", "outputContent")
_PAYLOADS_BY_KIND = {
    "agent": (_AGENT_INPUT, _AGENT_OUTPUT),
    "llm": (_PROMPT, _COMPLETION),
    "tool": (_ARGUMENTS, _RESULT),
}
_PAYLOAD_KEYS = frozenset(_PROMPT + _COMPLETION + _ARGUMENTS + _RESULT)

_TOKEN_COUNTS = (
    "promptTokenCount",
    "completionTokenCount",
    "cacheReadTokenCount",
    "cacheWriteTokenCount",
    "cacheWrite1hTokenCount",
)
_AUDIO_COUNTS = (
    "audioPromptTokenCount",
    "audioCompletionTokenCount",
    "audioCacheReadTokenCount",
)
_BOOLEAN_STRINGS = {"true": True, "1": True, "false": False, "0": False}
# Far beyond any real call, and small enough for sums to fit the graph's integers.
_MAX_TOKENS = 10**12


class SessionContext(dict[str, Any]):
    """A context that caches its ``Session``, so that payloads are not decoded twice."""

    session: Session

    @classmethod
    def from_session(cls, session: Session) -> Self:
        """Return a context without keys, for code that reads it only through ``parse_context``."""
        context = cls()
        context.session = session
        return context


def parse_context(context: Mapping[str, Any]) -> Session:
    """Build a ``Session`` from ``context``. Every key of ``context`` is optional."""
    if isinstance(context, SessionContext):
        return context.session
    agents, llms, tools = _read_spans(context)
    resolver = AgentResolver(agents, [*llms, *tools])
    properties, resource = context.get("session"), context.get("resource")
    labels = context.get("labels")
    return Session(
        id=_get_string(context, "session_id"),
        agent_calls=[
            AgentCall(
                agent=_get_string(span, "agentName") or UNKNOWN_AGENT,
                **_parse_common_fields(span, _AGENT_INPUT, _AGENT_OUTPUT),
            )
            for span in agents
        ],
        llm_calls=[
            LLMCall(
                agent=resolver.resolve_agent(span),
                model=_get_string(span, "modelName", "llmName"),
                provider=_get_string(span, "provider"),
                usage=include_cached_tokens(
                    parse_usage(*map(span.get, _TOKEN_COUNTS + _AUDIO_COUNTS))
                ),
                prompt_is_whole=_get_flag(span, "promptIsWhole") is not False,
                omits_cache_writes=bool(_get_flag(span, "promptOmitsCacheWrites")),
                service_tier=normalize_service_tier(_get_string(span, "serviceTier")),
                server_address=_get_string(span, "serverAddress"),
                is_cached_response=bool(_get_flag(span, "responseIsCached")),
                **_parse_common_fields(span, _PROMPT, _COMPLETION),
            )
            for span in llms
        ],
        tool_calls=[
            ToolCall(
                agent=resolver.resolve_agent(span),
                name=_get_string(span, "toolName", "name"),
                skill=_get_string(span, "skillName"),
                **_parse_common_fields(span, _ARGUMENTS, _RESULT),
            )
            for span in tools
        ],
        input_text=_get_payload(context, ("input_text",)) or "",
        output_text=_get_payload(context, ("output_text",)) or "",
        properties=dict(properties) if isinstance(properties, Mapping) else {},
        resource=_stringify_mapping(resource) if isinstance(resource, Mapping) else {},
        labels=_stringify_mapping(labels) if isinstance(labels, Mapping) else {},
        scores=parse_scores([context.get("scores")])[0],
    )


def _read_spans(context: Mapping[str, Any]) -> list[list[Span]]:
    """Return the agent, LLM and tool spans, with those of harness sessions normalized."""
    spans = {kind: get_context_spans(context, kind) for kind in _PAYLOADS_BY_KIND}
    resolver = AgentResolver(spans["agent"], [*spans["llm"], *spans["tool"]])
    turns = sorted(spans["agent"], key=lambda span: to_number(span.get("startTime")) or 0.0)
    agents = {kind: list(map(resolver.resolve_agent, spans[kind])) for kind in spans}
    names = strip_agent_labels(
        dict.fromkeys([*map(resolver.resolve_agent, turns), *agents["llm"], *agents["tool"]])
    )
    return [
        [
            normalize_span(span, kind, agent, names)
            for span, agent in zip(spans[kind], agents[kind], strict=True)
        ]
        for kind in spans
    ]


def measure_context(context: Mapping[str, Any]) -> tuple[int, int]:
    """Return the call count and total payload length of ``context`` without parsing it."""
    call_count = size = 0
    for kind, payloads in _PAYLOADS_BY_KIND.items():
        spans = get_context_spans(context, kind)
        call_count += len(spans)
        size += sum(len(_get_payload(span, keys) or "") for span in spans for keys in payloads)
    return call_count, size


def get_context_spans(context: Mapping[str, Any], kind: str) -> list[Span]:
    """Return the spans of ``context`` for ``kind``: ``agent``, ``llm`` or ``tool``."""
    key = f"{kind}_calls" if context.get(f"{kind}_calls") else f"{kind}_spans"
    spans = context.get(key) or []
    if not isinstance(spans, list) or not all(isinstance(span, Mapping) for span in spans):
        raise InputError(f"{key} must be a list of objects")
    return spans


def parse_usage(prompt: Any, *other_counts: Any) -> Usage | None:
    """Parse token counts, in the order of the fields of ``Usage``.

    Return None if all are 0, which the platform uses for "not reported".
    """
    numbers = map(to_number, (prompt, *other_counts))
    counts = [int(n) if n is not None and 0 <= n < _MAX_TOKENS else None for n in numbers]
    if counts[0] is None or not any(counts):
        return None
    return Usage(*[count or 0 for count in counts])


def include_cached_tokens(usage: Usage | None) -> Usage | None:
    """Add the cached tokens to ``usage.prompt`` if it is too small to include them already."""
    if usage and (cached := usage.cache_read + usage.cache_write) > usage.prompt:
        return replace(usage, prompt=usage.prompt + cached)
    return usage


class AgentResolver:
    """Resolves a span's agent from ``agentCallId`` or ``agentName``, else from its ancestors."""

    def __init__(self, agents: list[Span], other_spans: list[Span]) -> None:
        self._other_spans = other_spans
        self._agents_by_span_id = {
            _get_string(span, "spanId"): _get_string(span, "agentName") for span in agents
        }
        self._agents_by_span_id[""] = ""
        self.agents_by_call_id = {
            _get_string(span, "id"): _get_string(span, "agentName")
            for span in agents
            if span.get("id")
        }

    @cached_property
    def _parents(self) -> dict[str, str]:
        return {
            _get_string(span, "spanId"): _get_string(span, "parentSpanId")
            for span in self._other_spans
        }

    def resolve_agent(self, span: Span) -> str:
        if agent_name := self.agents_by_call_id.get(
            _get_string(span, "agentCallId")
        ) or _get_string(span, "agentName"):
            return agent_name
        visited: set[str] = set()
        parent = _get_string(span, "parentSpanId")
        while parent not in self._agents_by_span_id and parent not in visited:
            visited.add(parent)
            parent = self._parents.get(parent, "")
        owner = self._agents_by_span_id.get(parent, "")
        self._agents_by_span_id.update(dict.fromkeys(visited, owner))
        return owner or UNKNOWN_AGENT


def _parse_common_fields(
    span: Span, input_keys: tuple[str, ...], output_keys: tuple[str, ...]
) -> dict[str, Any]:
    start = to_number(span.get("startTime")) or 0.0
    milliseconds = to_number(span.get("duration")) or 0.0
    failed, properties = bool(_get_flag(span, "failed")), dict(span)
    for key in _PAYLOAD_KEYS:
        properties.pop(key, None)
    return {
        "span_id": _get_string(span, "spanId", "id"),
        "parent_span_id": _get_string(span, "parentSpanId"),
        "start": start,
        "end": to_number(span.get("endTime")) or start + milliseconds / 1000,
        "input": _get_payload(span, input_keys),
        "output": _get_payload(span, output_keys),
        "success": bool(_get_flag(span, "success")) and not failed,
        "failed": failed,
        "properties": properties,
    }


def _get_flag(span: Span, key: str) -> bool | None:
    value = span.get(key)
    return (
        value
        if value is None or isinstance(value, bool)
        else _BOOLEAN_STRINGS.get(str(value).lower())
    )


def _stringify_mapping(values: Mapping[str, Any]) -> dict[str, str]:
    return {to_text(name): to_text(value) for name, value in values.items()}


def _get_string(span: Span, *keys: str) -> str:
    for key in keys:
        value = span.get(key)
        # The usual case, without a function call.
        if type(value) is str and value and value.isascii():
            return value
        if value is not None and (text := to_optional_text(value)):
            return text
    return ""


def _get_payload(span: Span, keys: tuple[str, ...]) -> str | None:
    text = _get_string(span, *keys)
    return text if text and text != NO_CONTENT else None


def to_context(session: Session) -> SessionContext:
    """Convert ``session`` to the context that the platform passes to detectors and metrics."""
    query, response = session.input_text, session.output_text
    context = SessionContext.from_session(session)
    context.update(
        session_id=session.id,
        session={"id": session.id, "sessionId": session.id, **session.properties},
        agent_spans=[
            _build_span(session, call, _AGENT_INPUT, _AGENT_OUTPUT) for call in session.agent_calls
        ],
        llm_spans=[
            _build_span(session, call, _PROMPT, _COMPLETION) | _build_model_fields(call)
            for call in session.llm_calls
        ],
        tool_spans=[
            _build_span(session, call, _ARGUMENTS, _RESULT) | {"toolName": call.name}
            for call in session.tool_calls
        ],
        resource=dict(session.resource),
        labels=dict(session.labels),
        input_text=query,
        output_text=response,
        conversation_data={"query": query, "response": response},
        conversation=f"User: {query}\nAssistant: {response}",
    )
    for kind in _PAYLOADS_BY_KIND:
        for span in context[f"{kind}_spans"]:
            span.update(to_object(span.pop(PLATFORM_VALUES, None)))
    if session.scores:
        context["scores"] = dict(session.scores)
    return context


def _build_span(
    session: Session, call: Call, input_keys: tuple[str, ...], output_keys: tuple[str, ...]
) -> dict[str, Any]:
    span = {
        "id": call.span_id,
        **call.properties,
        "sessionId": session.id,
        "spanId": call.span_id,
        "parentSpanId": call.parent_span_id,
        "startTime": call.start,
        "endTime": call.end,
        "duration": (call.end - call.start) * 1000,
        "success": call.success,
        "contains_error": not call.success,
        "failed": call.failed,
    }
    span |= get_optional_fields(call)
    if call.agent != UNKNOWN_AGENT:
        span["agentName"] = call.agent
    for keys, text in ((input_keys, call.input), (output_keys, call.output)):
        if text is not None:
            span.update(dict.fromkeys(keys, text))
    return span


def get_optional_fields(call: Call) -> dict[str, Any]:
    """Return the session file's keys for ``call`` that are written only when they are set."""
    fields: dict[str, Any] = {}
    if isinstance(call, LLMCall):
        fields = {
            "serviceTier": call.service_tier,
            "serverAddress": call.server_address,
            "responseIsCached": call.is_cached_response,
        }
        if usage := call.usage:
            audio = usage.audio_prompt, usage.audio_completion, usage.audio_cache_read
            fields |= zip(_AUDIO_COUNTS, audio, strict=True)
    elif isinstance(call, ToolCall):
        fields = {"skillName": call.skill}
    return {key: value for key, value in fields.items() if value}


def _build_model_fields(call: LLMCall) -> dict[str, Any]:
    usage = call.usage or Usage(0)
    counts = (
        usage.prompt,
        usage.completion,
        usage.cache_read,
        usage.cache_write,
        usage.cache_write_1h,
    )
    names = {"modelName": call.model, "llmName": call.model, "provider": call.provider}
    return {
        **dict(zip(_TOKEN_COUNTS, counts, strict=True)),
        "totalTokenCount": call.properties.get("totalTokenCount") or usage.total,
        "promptIsWhole": call.prompt_is_whole,
        **{key: name for key, name in names.items() if name},
    }
