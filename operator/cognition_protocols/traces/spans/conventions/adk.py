"""Google's Agent Development Kit."""

from cognition_protocols.session.messages import extract_content_text, normalize_messages
from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    get_first_value,
    to_object,
)
from cognition_protocols.traces.spans.conventions.convention import Convention
from cognition_protocols.traces.spans.model import Kind, Span

_REQUEST = "gcp.vertex.agent.llm_request"
_ARGUMENTS = "gcp.vertex.agent.tool_call_args"


def _classify_span(span: Span) -> Kind | None:
    # Parallel tool calls are followed by one more span, which repeats their results.
    if span.name.startswith("execute_tool (merged"):
        return Kind.OTHER
    if _ARGUMENTS in span.attributes:
        return Kind.TOOL
    return Kind.LLM if span.name == "call_llm" else None


def _parse_prompt(span: Span) -> list[JsonObject]:
    request = to_object(decode_payload(span.get_text(_REQUEST), partial=True))
    config = to_object(request.get("config"))
    instructions = extract_content_text(
        get_first_value(config, "system_instruction", "systemInstruction")
    )
    system = [{"role": "system", "content": instructions}] if instructions else []
    return system + normalize_messages(request.get("contents"))


def _parse_completion(span: Span) -> list[JsonObject]:
    response = to_object(
        decode_payload(span.get_text("gcp.vertex.agent.llm_response"), partial=True)
    )
    return normalize_messages(response.get("content"), "assistant")


ADK = Convention(
    name="ADK",
    capture_setting="ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS=true",
    kind=_classify_span,
    parse_prompt=_parse_prompt,
    parse_completion=_parse_completion,
    input=(_ARGUMENTS,),
    output=("gcp.vertex.agent.tool_response",),
)
