"""Traceloop's OpenLLMetry. Newer releases add GenAI attributes; older ones index each message."""

from cognition_protocols.session.messages import normalize_messages
from cognition_protocols.session.payloads import JsonObject, decode_payload, to_list, to_object
from cognition_protocols.traces.spans.conventions.convention import Convention, unflatten_list
from cognition_protocols.traces.spans.conventions.genai import OPERATIONS
from cognition_protocols.traces.spans.model import Kind, Span

_KINDS = {"agent": Kind.AGENT, "tool": Kind.TOOL}


def _classify_span(span: Span) -> Kind | None:
    if operation := span.get_text("gen_ai.operation.name"):
        is_traceloop = any(name.startswith("traceloop.") for name in span.attributes)
        return OPERATIONS.get(operation) if is_traceloop else None
    if request := span.get_text("llm.request.type"):
        return Kind.LLM if request in ("chat", "completion") else Kind.OTHER
    if kind := span.get_text("traceloop.span.kind"):
        return _KINDS.get(kind, Kind.OTHER)
    if span.name.endswith((".chat", ".completion")) or span.get_text("gen_ai.completion.0.role"):
        return Kind.LLM if any(name.startswith("gen_ai.") for name in span.attributes) else None
    return None


def _get_agent(span: Span) -> str:
    # A subagent's span is a sibling of its calls, so only this attribute identifies their agent.
    agent_name = span.get_text("traceloop.association.properties.lc_agent_name")
    if span.get_text("gen_ai.operation.name") == "invoke_agent":
        return span.get_text("gen_ai.agent.name") or agent_name
    if span.get_text("traceloop.span.kind") == "agent":
        return span.get_text("gen_ai.agent.name", "traceloop.entity.name")
    return agent_name


def _parse_messages(span: Span, prefix: str, role: str) -> list[JsonObject]:
    messages = [
        item
        | {
            "content": _decode_content(item.get("content")),
            "tool_calls": unflatten_list(item, "tool_calls"),
        }
        for item in unflatten_list(span.attributes, prefix)
        if item.keys() - {"finish_reason", "content_filter_results"}
    ]
    return normalize_messages(messages, role)


def _decode_content(content: object) -> object:
    """Decode content blocks, and in some releases plain strings, which are encoded as JSON."""
    decoded = decode_payload(content) if isinstance(content, str) else content
    is_blocks = any("type" in to_object(block) for block in to_list(decoded))
    return decoded if is_blocks or isinstance(decoded, str) else content


OPENLLMETRY = Convention(
    name="OpenLLMetry",
    capture_setting="TRACELOOP_TRACE_CONTENT=true",
    kind=_classify_span,
    get_agent=_get_agent,
    parse_prompt=lambda span: _parse_messages(span, "gen_ai.prompt", ""),
    parse_completion=lambda span: _parse_messages(span, "gen_ai.completion", "assistant"),
    tool_name=("traceloop.entity.name",),
    input=("traceloop.entity.input",),
    output=("traceloop.entity.output",),
    input_tokens=("llm.usage.prompt_tokens",),
    output_tokens=("llm.usage.completion_tokens",),
    total_tokens=("llm.usage.total_tokens",),
)
