"""LangSmith's OpenTelemetry bridge, through which the Cognition runtime exports."""

from cognition_protocols.session.messages import normalize_messages
from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    to_list,
    to_number,
    to_object,
)
from cognition_protocols.traces.spans.conventions import genai
from cognition_protocols.traces.spans.conventions.convention import Convention
from cognition_protocols.traces.spans.model import Kind, Span

_AGENT = "langsmith.metadata.lc_agent_name"
_KINDS = {"llm": Kind.LLM, "tool": Kind.TOOL}


def _classify_span(span: Span) -> Kind | None:
    kind = span.get_text("langsmith.span.kind").lower()
    if kind == "chain" and span.name == span.get_text(_AGENT):
        return Kind.AGENT
    # Chains repeat the tokens of nested calls, and prompt templates are marked as chat operations.
    return _KINDS.get(kind, Kind.OTHER) if kind else None


def _translate_attributes(span: Span) -> JsonObject | None:
    if _classify_span(span) is not Kind.LLM:
        return None
    answer = to_object(decode_payload(span.get_text("gen_ai.completion")))
    message = to_object(_get_first_generation(answer.get("generations")).get("message"))
    message = to_object(message.get("kwargs")) or message
    usage = _decode_attribute(span, "langsmith.metadata.usage_metadata") or to_object(
        message.get("usage_metadata") or answer.get("usage_metadata")
    )
    inputs, outputs = (
        _decode_attribute(span, f"gen_ai.usage.{name}") or to_object(usage.get(name))
        for name in ("input_token_details", "output_token_details")
    )
    return {
        genai.INPUT_TOKENS: span.get_text(genai.INPUT_TOKENS) or usage.get("input_tokens"),
        genai.OUTPUT_TOKENS: span.get_text(genai.OUTPUT_TOKENS) or usage.get("output_tokens"),
        genai.CACHE_READ: _sum_details(inputs, "cache_read"),
        genai.CACHE_WRITE: _sum_details(inputs, "cache_creation")
        or _sum_details(inputs, "m_input_tokens", "h_input_tokens"),
        genai.REASONING: _sum_details(outputs, "reasoning"),
        genai.RESPONSE_ID: to_object(message.get("response_metadata")).get("id"),
    }


def _get_first_generation(generations: object) -> JsonObject:
    """Return the first generation. There is a list per prompt, and a chat has one prompt."""
    answers = next(iter(to_list(generations)), None)
    return to_object(next(iter(to_list(answers)), answers))


def _decode_attribute(span: Span, name: str) -> JsonObject:
    return to_object(decode_payload(span.get_text(name)))


def _sum_details(details: JsonObject, *suffixes: str) -> float | None:
    """Sum the counts with these suffixes. Names may have a service tier or lifetime prefix."""
    return sum(to_number(n) or 0 for name, n in details.items() if name.endswith(suffixes)) or None


LANGSMITH = Convention(
    name="LangSmith",
    capture_setting="LANGSMITH_HIDE_INPUTS=false and LANGSMITH_HIDE_OUTPUTS=false",
    kind=_classify_span,
    translate=_translate_attributes,
    get_agent=lambda span: span.get_text(_AGENT),
    parse_prompt=lambda span: normalize_messages(_get_content(span, "gen_ai.prompt")),
    parse_completion=lambda span: normalize_messages(
        _get_content(span, "gen_ai.completion"), "assistant"
    ),
    input=("gen_ai.prompt",),
    output=("gen_ai.completion",),
)


def _get_content(span: Span, name: str) -> str:
    """Return attribute ``name``, or "" for the empty object that marks hidden content."""
    text = span.get_text(name)
    return "" if text == "{}" else text
