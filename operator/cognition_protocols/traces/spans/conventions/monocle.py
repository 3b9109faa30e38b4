"""Monocle. It lists a span's entities as indexed attributes, and stores content in events."""

from cognition_protocols.session.messages import ROLES, match_tool_request
from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    get_first_value,
    to_list,
    to_object,
    to_text,
)
from cognition_protocols.traces.spans.conventions import genai
from cognition_protocols.traces.spans.conventions.convention import (
    Convention,
    renamed,
    unflatten_list,
)
from cognition_protocols.traces.spans.model import Kind, Span

_KINDS = {
    "agentic.invocation": Kind.AGENT,
    "agentic.tool.invocation": Kind.TOOL,
    "agentic.mcp.invocation": Kind.TOOL,
    "inference": Kind.LLM,
    "inference.framework": Kind.LLM,
}
_TOKENS = {
    genai.INPUT_TOKENS: ("prompt_tokens", "input_tokens"),
    genai.OUTPUT_TOKENS: ("completion_tokens", "output_tokens"),
    genai.CACHE_READ: ("cache_read_tokens", "cache_read_input_tokens"),
    genai.CACHE_WRITE: ("cache_creation_tokens", "cache_creation_input_tokens"),
    genai.REASONING: ("thoughts_tokens",),
    genai.TOTAL_TOKENS: ("total_tokens",),
}


def _classify_span(span: Span) -> Kind | None:
    if "monocle_apptrace.version" not in span.attributes:
        return None
    return _KINDS.get(span.get_text("span.type"), Kind.OTHER)


def _translate_attributes(span: Span) -> JsonObject:
    inputs = get_first_value(span.get_event("data.input"), "input", "Inputs")
    outputs = get_first_value(span.get_event("data.output"), "response")
    translated = renamed(span.get_event("metadata"), _TOKENS) | {
        genai.MODEL: _get_entity_name(span, "model.")
    }
    match _classify_span(span):
        case Kind.AGENT:
            translated |= {
                genai.AGENT: _get_entity_name(span, "agent."),
                genai.INPUT_MESSAGES: inputs,
            }
            translated[genai.OUTPUT_MESSAGES] = outputs
        case Kind.TOOL:
            translated |= {
                genai.TOOL: _get_entity_name(span, ("tool.", "mcp.")),
                genai.RESULT: outputs,
            }
            translated[genai.ARGUMENTS] = inputs[0] if len(to_list(inputs)) == 1 else inputs
            if span.get_text("span.type") == "agentic.mcp.invocation":
                translated[genai.MCP_METHOD] = "tools/call"
        case Kind.LLM:
            provider = span.get_text("entity.1.type").removeprefix("inference.")
            translated |= {
                genai.INPUT_MESSAGES: _parse_messages(inputs),
                genai.OUTPUT_MESSAGES: _parse_messages(outputs),
            }
            translated[genai.PROVIDER] = provider
    return translated


def _get_entity_name(span: Span, kind: str | tuple[str, ...]) -> str | None:
    entities = unflatten_list(span.attributes, "entity")
    return next((e.get("name") for e in entities if to_text(e.get("type")).startswith(kind)), None)


def _parse_messages(recorded: object) -> list[JsonObject] | None:
    """Parse messages, each of which is a JSON object with the role as its only key."""
    value = decode_payload(recorded) if isinstance(recorded, str) else recorded
    messages = []
    for item in value if isinstance(value, list) else [value] if value else []:
        fields = to_object(decode_payload(item, partial=True) if isinstance(item, str) else item)
        if len(fields) == 1 and (role := next(iter(fields))) in ROLES:
            # A tool call is recorded as its Python repr.
            part = to_object(decode_payload(to_text(fields[role])))
            messages.append(
                {"role": role, "content": [part] if match_tool_request(part) else fields[role]}
            )
        else:
            messages.append(fields if "role" in fields else {"content": item})
    return messages or None


MONOCLE = Convention(
    name="Monocle",
    capture_setting="an exporter that keeps span events",
    kind=_classify_span,
    translate=_translate_attributes,
)
