"""Langfuse's SDK, and the observations in its exports."""

import re

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.session.messages import normalize_messages
from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    to_number,
    to_object,
    to_text,
)
from cognition_protocols.traces.spans.conventions import genai
from cognition_protocols.traces.spans.conventions.convention import Convention
from cognition_protocols.traces.spans.model import Kind, Span

TYPE = "langfuse.observation.type"
INPUT = "langfuse.observation.input"
OUTPUT = "langfuse.observation.output"
MODEL = "langfuse.observation.model.name"
USAGE = "langfuse.observation.usage_details"
PARAMETERS = "langfuse.observation.model.parameters"
METADATA = "langfuse.observation.metadata"

TYPES = {
    "GENERATION": Kind.LLM,
    "TOOL": Kind.TOOL,
    "AGENT": Kind.AGENT,
    **dict.fromkeys(("SPAN", "EVENT", "CHAIN", "RETRIEVER", "EMBEDDING"), Kind.OTHER),
    **dict.fromkeys(("EVALUATOR", "GUARDRAIL"), Kind.OTHER),
}
# OpenAI's usage keys, which the SDK passes on unchanged. These counts include their details.
_OPENAI_USAGE_KEYS = {
    "prompt_tokens": "input",
    "completion_tokens": "output",
    "total_tokens": "total",
}
_OPENAI_USAGE_KEYS |= {"input_tokens": "input", "output_tokens": "output"}
# These counts are already included in other counts.
_REDUNDANT_KEY = defer_regex(r"priority|^cache_creation_ephemeral|_details\.")
_DETAIL_PATTERNS = {
    genai.CACHE_READ: defer_regex(r"cache_?read|cached", re.I),
    genai.CACHE_WRITE: defer_regex(r"cache_?(creation|write)|^input_ephemeral", re.I),
    genai.REASONING: defer_regex(r"reasoning|thoughts", re.I),
}


def _get_metadata(span: Span, key: str) -> str:
    """Return the metadata value at ``key``. Newer SDKs encode even strings as JSON."""
    return to_text(decode_payload(span.get_text(f"{METADATA}.{key}")))


def _classify_span(span: Span) -> Kind | None:
    kind = TYPES.get(span.get_text(TYPE).upper())
    if kind in (Kind.AGENT, Kind.OTHER):
        if agent := _get_metadata(span, "lc_agent_name"):
            return Kind.AGENT if span.name == agent else Kind.OTHER
        # For LangChain the type only says whether the word "agent" is in the step's name.
        if span.name == _get_metadata(span, "langgraph_node"):
            return Kind.OTHER
    return kind


def _parse_prompt(span: Span) -> list[JsonObject]:
    decoded = decode_payload(text := span.get_text(INPUT))
    if isinstance(decoded, list):
        return normalize_messages(
            [item for item in decoded if not _is_tool_definition(to_object(item))]
        )
    return normalize_messages(text)


def _is_tool_definition(message: JsonObject) -> bool:
    """Detect a tool definition, which the LangChain handler adds to the prompt as a tool result."""
    content = to_object(message.get("content"))
    is_schema = not content.keys().isdisjoint(("function", "input_schema", "parameters"))
    return is_schema and message.keys() == {"role", "content"} and message["role"] == "tool"


def _translate_attributes(span: Span) -> JsonObject:
    translated: JsonObject = {
        genai.PROVIDER: _get_metadata(span, "ls_provider") or None,
        genai.REQUEST_ID: _get_metadata(span, "tool_call_id") or None,
    }
    if span.get_text(TYPE).lower() == "embedding" or span.get_text(genai.INPUT_TOKENS):
        return translated
    return translated | _translate_usage(to_object(decode_payload(span.get_text(USAGE))))


def _translate_usage(usage: JsonObject) -> JsonObject:
    """Convert Langfuse's disjoint counts, where `input` excludes `input_cache_read` and so on."""
    details = {
        f"{key}.{name}": count
        for key, inner in usage.items()
        for name, count in to_object(inner).items()
    }
    counts = {
        _OPENAI_USAGE_KEYS.get(key, key): to_number(n) or 0 for key, n in (usage | details).items()
    }
    parts = {
        part: sum(n for key, n in counts.items() if name.search(key) and "priority" not in key)
        for part, name in _DETAIL_PATTERNS.items()
    }
    parts[genai.CACHE_READ] = parts[genai.CACHE_READ] or counts.get("input_priority_cache_read", 0)
    parts[genai.CACHE_WRITE] = counts.get("cache_creation_input_tokens", parts[genai.CACHE_WRITE])
    input_count, output_count, total = (counts.get(key, 0) for key in ("input", "output", "total"))
    # Older SDKs included the details in the counts, in which case the total is input plus output.
    if total != input_count + output_count:
        disjoint = {key: n for key, n in counts.items() if not _REDUNDANT_KEY.search(key)}
        input_count = sum(
            n for key, n in disjoint.items() if "input" in key or "cached_modality" in key
        )
        output_count = sum(n for key, n in disjoint.items() if "output" in key)
    totals = {
        genai.INPUT_TOKENS: input_count,
        genai.OUTPUT_TOKENS: output_count,
        genai.TOTAL_TOKENS: total,
    }
    return totals | parts if input_count or output_count else {}


LANGFUSE = Convention(
    name="Langfuse",
    capture_setting="LANGFUSE_OBSERVE_DECORATOR_IO_CAPTURE_ENABLED=true",
    missing_content_advice="let Langfuse capture input and output, and include both in the export",
    kind=_classify_span,
    translate=_translate_attributes,
    get_agent=lambda span: _get_metadata(span, "lc_agent_name"),
    parse_prompt=_parse_prompt,
    parse_completion=lambda span: normalize_messages(span.get_text(OUTPUT), "assistant"),
    input=(INPUT,),
    output=(OUTPUT,),
    model=(MODEL,),
)
