"""MLflow Tracing. It encodes every attribute as JSON, including strings."""

from cognition_protocols.session.payloads import JsonObject, decode_payload, to_object, to_text
from cognition_protocols.traces.spans.conventions import genai
from cognition_protocols.traces.spans.conventions.convention import Convention, renamed
from cognition_protocols.traces.spans.model import Kind, Span

_KINDS = {"LLM": Kind.LLM, "CHAT_MODEL": Kind.LLM, "TOOL": Kind.TOOL, "AGENT": Kind.AGENT}
_TOKENS = {
    genai.INPUT_TOKENS: ("input_tokens",),
    genai.OUTPUT_TOKENS: ("output_tokens",),
    genai.TOTAL_TOKENS: ("total_tokens",),
    genai.CACHE_READ: ("cache_read_input_tokens",),
    genai.CACHE_WRITE: ("cache_creation_input_tokens",),
}


def _decode_attribute(span: Span, name: str) -> str | None:
    text = span.get_text(name)
    return (
        None if text in ("", "null") else to_text(decode_payload(text)) if text[0] == '"' else text
    )


def _classify_span(span: Span) -> Kind | None:
    # The server also adds a type to other instrumentations' spans, whose attributes are richer.
    if (
        not (name := _decode_attribute(span, "mlflow.spanType"))
        or genai.OPERATION in span.attributes
    ):
        return None
    kind = _KINDS.get(name.upper(), Kind.OTHER)
    if kind in (Kind.AGENT, Kind.OTHER) and (agent := span.metadata.get("lc_agent_name")):
        return Kind.AGENT if span.name == agent else Kind.OTHER
    return kind


def _translate_attributes(span: Span) -> JsonObject:
    kind = _classify_span(span)
    inputs, outputs = (
        _decode_attribute(span, "mlflow.spanInputs"),
        _decode_attribute(span, "mlflow.spanOutputs"),
    )
    if kind is Kind.TOOL:
        request = _decode_attribute(span, "tool_call_id")
        return {genai.ARGUMENTS: inputs, genai.RESULT: outputs, genai.REQUEST_ID: request}
    if _decode_attribute(span, "mlflow.spanType") in ("EMBEDDING", "RETRIEVER", "RERANKER"):
        return {}
    return renamed(to_object(decode_payload(span.get_text("mlflow.chat.tokenUsage"))), _TOKENS) | {
        genai.INPUT_MESSAGES: inputs,
        genai.OUTPUT_MESSAGES: outputs,
        genai.MODEL: _decode_attribute(span, "mlflow.llm.model"),
        genai.PROVIDER: _decode_attribute(span, "mlflow.llm.provider"),
    }


MLFLOW = Convention(
    name="MLflow",
    capture_setting="the span's inputs and outputs",
    kind=_classify_span,
    translate=_translate_attributes,
)
