"""The Vercel AI SDK's `ai.*` attributes. Since release 7 it writes GenAI attributes by default."""

from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    get_first_value,
    to_list,
    to_number,
    to_object,
)
from cognition_protocols.traces.spans.conventions import genai
from cognition_protocols.traces.spans.conventions.convention import (
    Convention,
    renamed,
)
from cognition_protocols.traces.spans.model import Kind, Span

_OPERATION = "ai.operationId"
_MODEL_CALLS = (".doGenerate", ".doStream")
_ATTRIBUTE_MAP = {
    genai.MODEL: ("ai.model.id",),
    genai.PROVIDER: ("ai.model.provider",),
    genai.INPUT_MESSAGES: ("ai.prompt.messages",),
    genai.TOOL: ("ai.toolCall.name",),
    genai.REQUEST_ID: ("ai.toolCall.id",),
    genai.ARGUMENTS: ("ai.toolCall.args", "ai.toolCall.input"),
    genai.RESULT: ("ai.toolCall.result", "ai.toolCall.output"),
    genai.INPUT_TOKENS: ("ai.usage.inputTokens", "ai.usage.promptTokens"),
    genai.OUTPUT_TOKENS: ("ai.usage.outputTokens", "ai.usage.completionTokens"),
    genai.CACHE_READ: ("ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"),
    genai.CACHE_WRITE: ("ai.usage.inputTokenDetails.cacheWriteTokens",),
    genai.REASONING: ("ai.usage.outputTokenDetails.reasoningTokens", "ai.usage.reasoningTokens"),
    genai.TOTAL_TOKENS: ("ai.usage.totalTokens",),
}
_ANTHROPIC = {
    genai.CACHE_READ: ("cache_read_input_tokens", "cacheReadInputTokens"),
    genai.CACHE_WRITE: ("cache_creation_input_tokens", "cacheCreationInputTokens"),
}
_GOOGLE = {
    genai.CACHE_READ: ("cachedContentTokenCount",),
    genai.REASONING: ("thoughtsTokenCount",),
    genai.TOTAL_TOKENS: ("totalTokenCount",),
}


def _classify_span(span: Span) -> Kind | None:
    if not (operation := span.get_text(_OPERATION)):
        return None
    # The span of the whole function, such as `ai.streamText`, repeats the tokens of its calls.
    other = Kind.LLM if operation.endswith(_MODEL_CALLS) else Kind.OTHER
    return Kind.TOOL if operation == "ai.toolCall" else other


def _translate_attributes(span: Span) -> JsonObject:
    translated = renamed(span.attributes, _ATTRIBUTE_MAP)
    text = span.get_text("ai.response.text", "ai.response.object")
    requests = to_list(decode_payload(span.get_text("ai.response.toolCalls"), partial=True))
    if text or requests:
        translated[genai.OUTPUT_MESSAGES] = [
            {"role": "assistant", "content": text, "tool_calls": requests}
        ]
    if span.get_text("ai.usage.inputTokenDetails.noCacheTokens"):
        return translated
    # Before release 6, the SDK's counts exclude the tokens that the provider reports separately.
    providers = to_object(decode_payload(span.get_text("ai.response.providerMetadata")))
    if anthropic := to_object(providers.get("anthropic")):
        return translated | _translate_anthropic_usage(
            anthropic | to_object(anthropic.get("usage")), translated
        )
    google = to_object(
        to_object(get_first_value(providers, "google", "vertex")).get("usageMetadata")
    )
    return translated | {name: n for name, n in renamed(google, _GOOGLE).items() if n}


def _translate_anthropic_usage(usage: JsonObject, translated: JsonObject) -> JsonObject:
    cache = {name: n or translated[name] for name, n in renamed(usage, _ANTHROPIC).items()}
    uncached = to_number(get_first_value(usage, "input_tokens") or translated[genai.INPUT_TOKENS])
    cached = sum(to_number(count) or 0 for count in cache.values())
    return cache | {genai.INPUT_TOKENS: None if uncached is None else uncached + cached}


VERCEL = Convention(
    name="Vercel AI SDK",
    capture_setting="recordInputs and recordOutputs of experimental_telemetry",
    kind=_classify_span,
    translate=_translate_attributes,
)
