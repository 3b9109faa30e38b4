"""Interprets spans and log records: their kind, agent, harness, messages and token counts.

A span that no convention recognizes may still be a call.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain
from typing import Any

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.detection.ambiguous_calls import iter_keyed_strings
from cognition_protocols.session import Usage, wrappers
from cognition_protocols.session.messages import (
    SYSTEM,
    normalize_messages,
    serialize_completion,
    serialize_prompt,
    wrap_error_result,
)
from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    get_first_value,
    to_number,
    to_object,
    to_text,
)
from cognition_protocols.traces.fragments import FALLBACK_RANK
from cognition_protocols.traces.spans.ancestry import find_graph_node, get_metadata
from cognition_protocols.traces.spans.billing import read_billing
from cognition_protocols.traces.spans.continuations import CONVERSATION_ID, get_previous_response_id
from cognition_protocols.traces.spans.conventions import (
    CONVENTIONS,
    CONVENTIONS_BY_NAME,
    SESSION_ATTRIBUTES,
    SHARED_CONVENTIONS,
    genai,
)
from cognition_protocols.traces.spans.conventions.convention import Convention
from cognition_protocols.traces.spans.conventions.laminar import PARENT_SESSION
from cognition_protocols.traces.spans.conventions.openinference import REDACTED
from cognition_protocols.traces.spans.model import Kind, Log, LoggedMessages, Span, Step
from cognition_protocols.traces.spans.usage import parse_token_counts

# Attribute names that an unknown producer may use for a model, a token count or a usage object.
_MODEL = defer_regex(
    r"(?:^|\.)(?:gen_?ai|llm|ai|observation|generation)[._](?:\w+\.)?model(?:[._]?(?:name|id))?$"
)
# Devices and databases have models too, so for these names the value must name a language model.
_ANY_MODEL = defer_regex(r"(?:^|[._])model(?:[._]?(?:name|id))?$")
_LANGUAGE_MODEL = defer_regex(
    r"^(?!.*embed).*\b(?:gpt|claude|gemini|gemma|llama|mistral|mixtral|qwen|deepseek|grok|kimi|glm)",
    re.I,
)
_COUNT = defer_regex(
    r"(?:input|prompt|output|completion|total)[._]?tokens?(?:_?count)?$"
    r"|tokens?(?:_count|_usage)?[._](?:in|out|input|prompt|output|completion|total|used)$"
    r"|(?:^|\.)(?:tokens|token_count)$"
)
_USAGE = defer_regex(r"usage(?:_details|_?metadata)?$")
_COUNT_KEY = defer_regex(r"""["'](?:input|prompt)\w{0,12}["']: ?[1-9]""")
_ARGUMENTS = (genai.ARGUMENTS, "tool.arguments", "input.value")
_MAX_NAME = 200
# These operations have models and tokens too, but are not part of a conversation.
_RETRIEVAL = defer_regex(r"embed|rerank|retriev", re.I)
_KIND_ATTRIBUTES = (
    genai.OPERATION,
    "openinference.span.kind",
    "langsmith.span.kind",
    "llm.request.type",
    "ai.operationId",
    "span.type",
)


def infer_kind(span: Span) -> Kind:
    if is_retrieval(span):
        return Kind.OTHER
    # The attribute limit drops the oldest attributes first, and the span kind is among the oldest.
    if span.get_text("tool.name", genai.TOOL) and (
        span.dropped_attributes or span.get_text(*_ARGUMENTS)
    ):
        return Kind.TOOL
    if span.dropped_attributes and any(map(_is_message_attribute, span.attributes)):
        return Kind.LLM
    recorded = chain(span.attributes.items(), *(event.attributes.items() for event in span.events))
    may_be_call = any(_is_call_attribute(name, value) for name, value in recorded)
    return Kind.UNRECOGNIZED if may_be_call else Kind.OTHER


def _is_call_attribute(name: str, value: object) -> bool:
    pattern = _match_attribute_name(name[-_MAX_NAME:])
    if pattern is _COUNT:
        return bool(to_number(value))
    if pattern is _USAGE:
        return bool(_COUNT_KEY.search(to_text(value)))
    if pattern is _ANY_MODEL:
        return bool(_LANGUAGE_MODEL.search(to_text(value)[:_MAX_NAME]))
    return pattern is _MODEL


@lru_cache(maxsize=4096)
def _match_attribute_name(name: str) -> re.Pattern[str] | None:
    name = name.lower()
    patterns = () if "max" in name else (_MODEL, _ANY_MODEL, _COUNT, _USAGE)
    return next((pattern for pattern in patterns if pattern.search(name)), None)


def _is_message_attribute(name: str) -> bool:
    return name.startswith(("llm.input_messages.", "llm.output_messages.", "gen_ai.prompt."))


def is_retrieval(span: Span) -> bool:
    kinds = [kind for name in _KIND_ATTRIBUTES if (kind := span.get_text(name))]
    return any(map(_RETRIEVAL.search, kinds)) if kinds else "embed" in span.name.lower()


_MESSAGE_EVENT = defer_regex(r"gen_ai\.(system|user|assistant|tool)\.message")
# Instrumentations name an agent's span after the method that they wrap.
_METHOD_SUFFIX = defer_regex(
    r"\.(?:agent|a?(?:run|invoke|stream|execute|kickoff|call)(?:_[a-z_]++)?|_execute_core"
    r"|__call__|a?forward|on_messages(?:_stream)?)\Z"
)


def parse_logged_messages(log: Log) -> LoggedMessages | None:
    """Return the messages in a log record or span event, or None if it has none."""
    recorded = log.body or get_first_value(log.attributes, "gen_ai.event.content") or log.attributes
    body: JsonObject = to_object(
        decode_payload(recorded) if isinstance(recorded, str) else recorded
    )
    if match := _MESSAGE_EVENT.fullmatch(log.name):
        message = body if body else {"content": to_text(log.body)}
        # Gemini's instrumentation logs a whole message as the content.
        inner = to_object(message.get("content"))
        prompt, completion = (
            normalize_messages(inner if "parts" in inner else message, match[1]),
            [],
        )
    elif log.name == "gen_ai.choice":
        prompt, completion = (
            [],
            normalize_messages(get_first_value(body, "message", "content"), "assistant"),
        )
    else:
        details = log.attributes | body
        prompt = genai.parse_prompt(details) or normalize_messages(details.get("gen_ai.prompt"))
        completion = genai.parse_completion(details) or normalize_messages(
            details.get("gen_ai.completion")
        )
    has_content = any(
        m["content"] not in ("", "<elided>") or "tool_calls" in m for m in prompt + completion
    )
    if not has_content:
        return None
    return LoggedMessages((log.trace, log.span), log.time, prompt, completion, log.resource)


def is_partial_prompt(messages: list[JsonObject]) -> bool:
    """Return whether ``messages`` start with a tool result, so that its request is missing."""
    return next((m["role"] for m in messages if m["role"] != "system"), "") == "tool"


#: The convention names and instrumentation scopes that identify each harness. A harness is listed
#: before any harness that it is built on.
_HARNESS_MARKERS = {
    "claude-agent-sdk": ("claude_agent_sdk",),
    "claude-code": ("Claude Code",),
    "codex": ("Codex",),
    "qwen-code": ("Qwen Code", "qwen-code"),
    "gemini-cli": ("Gemini CLI",),
    "github-copilot": ("GitHub Copilot CLI",),
    "opencode": ("opencode",),
    "any-agent": ("any-agent",),
    "strands": ("Strands",),
    "adk": ("ADK", "gcp.vertex.agent", "google_adk"),
    "openai-agents": ("openai_agents",),
    "openhands": ("OpenHands",),
    "crewai": ("crewai",),
    "agent-framework": ("agent_framework",),
    "pydantic-ai": ("pydantic-ai",),
    "smolagents": ("smolagents",),
    "deep-agents": ("deepagents",),
    "langchain": ("langchain", "langchain_chat_model", "langgraph"),
    "vercel-ai-sdk": ("Vercel AI SDK",),
}
_HARNESS_BY_MARKER = {
    marker: harness for harness, markers in _HARNESS_MARKERS.items() for marker in markers
}


def detect_harness(span: Span, convention: str) -> str:
    integration = span.get_text("langsmith.metadata.ls_integration")
    if convention == "OpenInference":
        integration = str(span.metadata.get("ls_integration"))
    markers = (convention, span.scope.rpartition(".instrumentation.")[2], integration)
    return select_outermost_harness(_HARNESS_BY_MARKER.get(marker, "") for marker in markers)


def select_outermost_harness(harnesses: Iterable[str]) -> str:
    if not (candidates := set(harnesses) - {""}):
        return ""
    return next((harness for harness in _HARNESS_MARKERS if harness in candidates), "")


_PREVIOUS_RESPONSE_ID = defer_regex(r'"previous_response_id":\s*"[^"]')
# The prefixes of the attributes that hold the definitions of a model call's tools.
_TOOL_DEFINITIONS = (
    "gen_ai.tool.definitions",
    "llm.tools",
    "llm.request.functions",
    "ai.prompt.tools",
)
_LISTING_END = "</available_skills>"
# Attributes that hold JSON, so truncation is detectable. A tool's payload may be any text.
_JSON_ATTRIBUTES = (
    "gen_ai.input.messages",
    "gen_ai.system_instructions",
    "gen_ai.prompt",
    "gcp.vertex.agent.llm_request",
    "traceloop.entity.input",
    "traceloop.entity.output",
    "ioa_observe.entity.input",
    "input.value",
)


def convert_log_to_span(log: Log) -> Span | None:
    """Convert ``log`` to a synthetic span if a convention recognizes it as a call."""
    for convention in CONVENTIONS:
        if span := convention.parse_log(log):
            span.logged_by = convention.name
            return span
    return None


def find_session_attribute(span: Span, convention: Convention) -> tuple[int, Any] | None:
    """Return the rank and value of the best attribute that names the session of ``span``."""
    if caller := span.get_text(PARENT_SESSION):
        # The caller may be a subagent too. Its link then gives the session.
        return FALLBACK_RANK, caller
    if session_attributes := convention.session:
        return (0, session) if (session := span.get_text(*session_attributes)) else None
    for rank, name in enumerate(SESSION_ATTRIBUTES):
        value = get_first_value(span.attributes, name)
        if value is not None and not (name == CONVERSATION_ID and get_previous_response_id(span)):
            # LangGraph's thread ids are often numbers.
            return rank, str(value) if type(value) is int else value
    if value := span.resource.get("session.id"):
        return len(SESSION_ATTRIBUTES), value
    return None


def find_convention(span: Span) -> tuple[Convention, Kind | None]:
    for convention in [CONVENTIONS_BY_NAME[span.logged_by]] if span.logged_by else CONVENTIONS:
        if kind := convention.kind(span):
            return convention, kind
    return genai.GENAI, None


def interpret_span(span: Span, convention: Convention, kind: Kind | None) -> Step:
    """``convention`` and ``kind`` are the result of ``find_convention``."""
    if not kind:
        kind = infer_kind(span)
    elif translated := convention.translate(span):
        non_null = {name: value for name, value in translated.items() if value is not None}
        span = replace(span, attributes=span.attributes | non_null)
    step = Step(
        key=(span.trace, span.id),
        parent=(span.trace, span.parent),
        kind=kind,
        start=span.start,
        end=max(span.start, span.end),
        agent=_get_first_truthy(candidate.get_agent(span) for candidate in SHARED_CONVENTIONS)
        or "",
        thread=span.get_text(*convention.thread),
        fails_parent=bool(convention.fails_parent(span)),
    )
    operation = span.get_text(genai.OPERATION)
    if operation == genai.FETCH_RESPONSE:
        # A fetch is free, whichever kind a back end gave it. Its counts are the generation's.
        step.kind, step.response_id = Kind.OTHER, span.get_text(genai.RESPONSE_ID)
        step.fetched_tokens = parse_token_counts(span)
        return step
    if kind is not Kind.TOOL:
        tokens = parse_token_counts(span)
        step.tokens = None if tokens and kind is Kind.OTHER and is_retrieval(span) else tokens
    if not step.is_activity:
        return step
    step.convention = convention.name
    step.label = span.name
    step.is_logged = bool(span.logged_by)
    step.source = f"{convention.name} {'log' if step.is_logged else span.scope}"
    step.join_keys = tuple(filter(None, convention.get_join_keys(span) or ()))
    step.agent_hint = _get_attribute(span, "agent_hint")
    step.graph_node = find_graph_node(span)
    step.success = not (span.failed or span.get_text(genai.ERROR))
    step.capture_setting = convention.capture_setting
    step.resource = {name: to_text(value) for name, value in span.resource.items()}
    step.harness = detect_harness(span, convention.name)
    step.skill = span.get_text(genai.SKILL)
    step.dropped_attributes = span.dropped_attributes
    step.is_truncated = any(
        _is_truncated_json(span.attributes.get(name)) for name in _JSON_ATTRIBUTES
    )
    if kind is Kind.TOOL:
        _read_tool(span, step)
        return step
    step.name = _get_attribute(span, "model", skip="unknown")
    _read_usage(span, step)
    step.excludes_subagents = operation == "invoke_agent" and genai.INPUT_TOKENS in span.attributes
    step.provider = _get_attribute(span, "provider")
    if kind is Kind.AGENT:
        _read_agent(span, step, use_span_name=not convention.default_agent)
    elif kind is not Kind.OTHER:
        _read_llm(span, step)
    return step


def _read_usage(span: Span, step: Step) -> None:
    step.billing = billing = read_billing(span, step.tokens)
    if billing.is_cached_response:
        # Any recorded counts are those of the call that filled the cache.
        step.tokens, step.usage = None, Usage(0)
    elif tokens := step.tokens:
        writes = max(tokens.cache_write, billing.one_hour_writes + billing.five_minute_writes)
        step.tokens = tokens._replace(cache_write=writes)
        step.usage = Usage(*step.tokens[:4])


def _read_llm(span: Span, step: Step) -> None:
    step.response_id = span.get_text(genai.RESPONSE_ID)
    notes = [note for event in span.events if (note := parse_logged_messages(event))]
    input_value = _get_first_truthy(
        candidate.parse_prompt(span) for candidate in SHARED_CONVENTIONS
    )
    output_value = _get_first_truthy(
        candidate.parse_completion(span) for candidate in SHARED_CONVENTIONS
    )
    input_value = input_value or [m for note in notes for m in note.prompt]
    step.input = serialize_prompt(_add_tool_listings(span, input_value))
    step.prompt_is_whole = not (is_partial_prompt(input_value) or _is_continuation(span))
    step.output = serialize_completion(
        output_value or [m for note in notes for m in note.completion]
    )


def _add_tool_listings(span: Span, prompt: list[JsonObject]) -> list[JsonObject]:
    """Prepend each tool description that lists skills to ``prompt``, unless that lists them too."""
    definitions = [
        value
        for name, value in span.attributes.items()
        if name.startswith(_TOOL_DEFINITIONS) and _LISTING_END in to_text(value)
    ]
    if not (definitions and prompt) or any(_LISTING_END in m["content"] for m in prompt):
        return prompt
    texts = (text for _, text in iter_keyed_strings(definitions) if _LISTING_END in text)
    return [*({"role": SYSTEM, "content": text} for text in texts), *prompt]


def _is_continuation(span: Span) -> bool:
    """Return whether the provider stores the conversation, so only new messages were sent."""
    request = span.get_text("llm.invocation_parameters")
    return bool(
        span.get_text("gen_ai.request.previous_response.id")
        or span.get_text(genai.OPERATION) == genai.REALTIME_INFERENCE
        or get_previous_response_id(span)
        or _PREVIOUS_RESPONSE_ID.search(request)
    )


def _read_tool(span: Span, step: Step) -> None:
    # Any convention may write gen_ai.tool.name, which takes precedence over its own attribute.
    tool_name = span.get_text("gen_ai.tool.name") or _get_attribute(span, "tool_name")
    step.name = tool_name or span.name.removeprefix("execute_tool ").removesuffix(".tool")
    step.request_id = span.get_text("gen_ai.tool.call.id")
    step.is_mcp_request = bool(span.get_text(genai.MCP_METHOD))
    arguments, result = _get_payloads(span)
    if result == span.get_text(genai.RESULT):
        result = wrappers.unwrap_genai_result(result)
    step.input = wrappers.unwrap_arguments(arguments) or None
    step.output = wrappers.unwrap_result(result) or None
    if not (step.success or step.output):
        step.output = wrap_error_result(span.status_message)


def _read_agent(span: Span, step: Step, *, use_span_name: bool) -> None:
    if use_span_name and not step.agent and span.name != "invoke_agent":
        is_node = step.graph_node and span.name == get_metadata(span, "langgraph_node")
        name = step.graph_node if is_node else span.name.removeprefix("invoke_agent ")
        step.agent = _METHOD_SUFFIX.sub("", name)
    input_value, output_value = _get_payloads(span)
    step.input = wrappers.extract_agent_text(input_value, "user") or None
    step.output = wrappers.extract_agent_text(output_value, "assistant") or None


def _get_payloads(span: Span) -> tuple[str, str]:
    return (
        _get_attribute(span, "input", skip=REDACTED),
        _get_attribute(span, "output", skip=REDACTED),
    )


def _get_attribute(span: Span, field: str, skip: str = "") -> str:
    """Return the first text of the attributes that the shared conventions list in ``field``."""
    for name in _list_attribute_names(field):
        if name in span.attributes and (text := span.get_text(name)) and text != skip:
            return text
    return ""


@cache
def _list_attribute_names(field: str) -> list[str]:
    return [name for convention in SHARED_CONVENTIONS for name in getattr(convention, field)]


def _get_first_truthy[T](values: Iterable[T | None]) -> T | None:
    return next(filter(None, values), None)


def _is_truncated_json(value: Any) -> bool:
    return (
        isinstance(value, str) and value.startswith(('{"', "[{")) and decode_payload(value) is value
    )
