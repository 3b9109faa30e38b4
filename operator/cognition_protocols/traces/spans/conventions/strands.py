"""Strands Agents: GenAI attributes, with the content in events, in Bedrock's message format."""

from cognition_protocols.session.messages import extract_content_text
from cognition_protocols.session.payloads import JsonObject, decode_payload, to_text
from cognition_protocols.traces.spans.conventions import genai
from cognition_protocols.traces.spans.conventions.convention import (
    Convention,
)
from cognition_protocols.traces.spans.model import Kind, Span

_PROGRAM = "strands-agents"
_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}


def _classify_span(span: Span) -> Kind | None:
    if span.get_text("gen_ai.system", genai.PROVIDER) != _PROGRAM:
        return None
    return genai.OPERATIONS.get(span.get_text(genai.OPERATION), Kind.OTHER)


def _translate_attributes(span: Span) -> JsonObject:
    kind = _classify_span(span)
    if kind is Kind.OTHER:
        return {}
    translated = _read_details_events(span) or _read_message_events(span)
    if kind is Kind.TOOL:
        translated[genai.ARGUMENTS] = span.get_event("gen_ai.tool.message").get("content")
        result = span.get_text(genai.RESULT) or to_text(
            span.get_event("gen_ai.choice").get("message")
        )
        translated[genai.RESULT] = (
            extract_content_text(decode_payload(result, partial=True)) if result else None
        )
        translated[genai.ERROR] = (
            "failed" if span.get_text("gen_ai.tool.status") == "error" else None
        )
    return translated


def _read_details_events(span: Span) -> JsonObject:
    """Merge the attributes that the latest conventions spread over several details events."""
    events = (event.attributes for event in span.events if event.name == genai.DETAILS)
    return {name: value for attributes in events for name, value in attributes.items()}


def _read_message_events(span: Span) -> JsonObject:
    if _classify_span(span) is Kind.TOOL:
        return {}
    prompt = [
        _parse_message(_ROLES[event.name], event.attributes.get("content"))
        for event in span.events
        if event.name in _ROLES
    ]
    answer = span.get_event("gen_ai.choice").get("message")
    return {
        genai.INPUT_MESSAGES: prompt or None,
        genai.OUTPUT_MESSAGES: [_parse_message("assistant", answer)] if answer else None,
    }


def _parse_message(role: str, content: object) -> JsonObject:
    parts = decode_payload(to_text(content), partial=True)
    return {"role": role, "content": parts if isinstance(parts, list) else content}


STRANDS = Convention(
    name="Strands",
    capture_setting="an exporter that keeps span events",
    kind=_classify_span,
    translate=_translate_attributes,
)
