"""Mozilla's any-agent. It records the prompt of a trace's first model call only."""

from cognition_protocols.session.payloads import JsonObject, decode_payload, to_list, to_object
from cognition_protocols.traces.spans.conventions import genai
from cognition_protocols.traces.spans.conventions.convention import (
    Convention,
)
from cognition_protocols.traces.spans.model import Kind, Span

_OUTPUT = "gen_ai.output"
_ARGUMENTS = "gen_ai.tool.args"


def _classify_span(span: Span) -> Kind | None:
    operation = span.get_text(genai.OPERATION)
    if operation == "execute_tool" and span.get_text(_ARGUMENTS, _OUTPUT):
        return Kind.TOOL
    return Kind.LLM if operation == "call_llm" else None


def _translate_attributes(span: Span) -> JsonObject:
    output = span.get_text(_OUTPUT) or None
    if _classify_span(span) is Kind.TOOL:
        return {genai.ARGUMENTS: span.get_text(_ARGUMENTS) or None, genai.RESULT: output}
    requests = [
        {"name": item["tool.name"], "arguments": item.get("tool.args")}
        for item in map(to_object, to_list(decode_payload(output)))
        if "tool.name" in item
    ]
    answer = {"role": "assistant", "content": "" if requests else output, "tool_calls": requests}
    return {genai.OUTPUT_MESSAGES: [answer] if output else None}


ANY_AGENT = Convention(
    name="any-agent",
    capture_setting="the default callbacks of AgentConfig",
    kind=_classify_span,
    translate=_translate_attributes,
)
