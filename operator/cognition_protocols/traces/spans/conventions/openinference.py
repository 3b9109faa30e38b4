"""Arize's OpenInference."""

from cognition_protocols.session.messages import (
    find_structured_messages,
    is_reasoning,
    normalize_messages,
)
from cognition_protocols.session.payloads import JsonObject, decode_payload, to_object, to_text
from cognition_protocols.traces.spans.conventions import genai
from cognition_protocols.traces.spans.conventions.convention import Convention, unflatten_list
from cognition_protocols.traces.spans.model import Kind, Span

REDACTED = "__REDACTED__"
_KIND = "openinference.span.kind"
_KINDS = {"LLM": Kind.LLM, "TOOL": Kind.TOOL, "AGENT": Kind.AGENT}


def _classify_span(span: Span) -> Kind | None:
    kind = span.get_text(_KIND).upper()
    if kind in ("AGENT", "CHAIN"):
        # For LangChain the kind only says whether the word "agent" is in the span's name.
        if agent := span.metadata.get("lc_agent_name"):
            return Kind.AGENT if span.name == agent else Kind.OTHER
        if span.name.endswith((".before_agent", ".after_agent")):
            return Kind.OTHER
    return _KINDS.get(kind, Kind.OTHER) if kind not in ("", "UNKNOWN") else None


def _get_agent(span: Span) -> str:
    if agent := to_text(span.metadata.get("lc_agent_name")):
        return agent
    if _KIND not in span.attributes:
        return ""
    # CrewAI's spans are named `<role>.<task>.<method>`, and the node is the role.
    node = span.get_text("graph.node.id").strip()
    is_role = node and span.get_text(_KIND) == "AGENT" and span.name.startswith(f"{node}.")
    return span.get_text("agent.name") or (node if is_role else "")


def _translate_attributes(span: Span) -> JsonObject | None:
    """Read smolagents' cached tokens, which are only in the provider's raw response."""
    if not span.scope.endswith(".smolagents") or span.get_text(_KIND) != "LLM":
        return None
    response = to_object(to_object(decode_payload(span.get_text("output.value"))).get("raw"))
    usage = to_object(response.get("usage"))
    details = to_object(usage.get("prompt_tokens_details"))
    return {
        genai.CACHE_READ: details.get("cached_tokens") or (0 if usage else None),
        genai.CACHE_WRITE: usage.get("cache_creation_input_tokens"),
    }


def _parse_messages(span: Span, prefix: str, raw: str, role: str) -> list[JsonObject]:
    items = unflatten_list(span.attributes, prefix)
    if not (items or _KIND in span.attributes or span.dropped_attributes):
        return []
    flattened = normalize_messages([_parse_message(item) for item in items], role)
    if not any(message["content"] or "tool_calls" in message for message in flattened):
        return (
            [] if span.get_text(raw) == REDACTED else normalize_messages(span.get_text(raw), role)
        )
    if not span.dropped_attributes:
        return flattened
    # The attribute limit drops the oldest attributes, starting with the first role. Only a system
    # message can precede the user's first message.
    if [message["role"] for message in flattened[:2]] == ["", "user"]:
        flattened[0]["role"] = "system"
    return find_structured_messages(decode_payload(span.get_text(raw))) or flattened


def _parse_message(item: JsonObject) -> JsonObject:
    blocks = [
        block.get("message_content.text")
        for block in unflatten_list(item, "message.contents")
        if not is_reasoning({"type": block.get("message_content.type")})
    ]
    texts = [to_text(text) for text in (item.get("message.content"), *blocks) if text != REDACTED]
    return {
        "role": item.get("message.role"),
        "content": "\n".join(filter(None, texts)),
        "tool_call_id": item.get("message.tool_call_id"),
        "tool_calls": [
            {
                "id": call.get("tool_call.id"),
                "name": call.get("tool_call.function.name"),
                "arguments": call.get("tool_call.function.arguments"),
            }
            for call in unflatten_list(item, "message.tool_calls")
        ],
    }


OPENINFERENCE = Convention(
    name="OpenInference",
    capture_setting="OPENINFERENCE_HIDE_INPUTS=false and OPENINFERENCE_HIDE_OUTPUTS=false",
    kind=_classify_span,
    translate=_translate_attributes,
    get_agent=_get_agent,
    parse_prompt=lambda span: _parse_messages(span, "llm.input_messages", "input.value", ""),
    parse_completion=lambda span: _parse_messages(
        span, "llm.output_messages", "output.value", "assistant"
    ),
    tool_name=("tool.name",),
    input=("input.value",),
    output=("output.value",),
    model=("llm.model_name",),
    provider=("llm.provider", "llm.system"),
    input_tokens=("llm.token_count.prompt",),
    output_tokens=("llm.token_count.completion",),
    cached_tokens=("llm.token_count.prompt_details.cache_read",),
    cache_write_tokens=("llm.token_count.prompt_details.cache_write",),
    reasoning_tokens=("llm.token_count.completion_details.reasoning",),
    total_tokens=("llm.token_count.total",),
)
