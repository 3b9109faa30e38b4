"""An Arize Phoenix span, as its client returns it: standalone, or as a data frame row.

The Phoenix server nests OpenInference's attributes into a tree, and moves the span kind out of it.
"""

from collections.abc import Iterator
from typing import Any

from cognition_protocols.session.payloads import JsonObject, to_object
from cognition_protocols.traces.spans.containers.fields import (
    parse_attributes,
    rebuild_metadata,
    select_by_prefix,
)
from cognition_protocols.traces.spans.containers.otlp import parse_span
from cognition_protocols.traces.spill import materialize
lazy from cognition_protocols.traces.spans.model import Span

# Other exports also have a `span_kind`, which is OpenTelemetry's SpanKind.
_KINDS = (
    "LLM",
    "TOOL",
    "AGENT",
    "CHAIN",
    "RETRIEVER",
    "EMBEDDING",
    "RERANKER",
    "GUARDRAIL",
    "EVALUATOR",
    "PROMPT",
    "UNKNOWN",
)
#: Name suffixes of lists that were indexed attributes. Any other list is a single value.
_INDEXED_SUFFIXES = (
    "input_messages",
    "output_messages",
    ".contents",
    ".tool_calls",
    "gen_ai.prompt",
    "gen_ai.completion",
)
#: Name suffixes of objects that were a single JSON attribute.
_JSON_SUFFIXES = (
    "metadata",
    ".invocation_parameters",
    "input.value",
    "output.value",
    ".arguments",
    ".result",
)


def can_parse(document: JsonObject) -> bool:
    return document.get("span_kind") in _KINDS and (
        "context.span_id" in document or "span_id" in to_object(document.get("context"))
    )


def parse_records(document: JsonObject) -> Iterator[Span]:
    row = materialize(document)
    tree = parse_attributes(row.get("attributes")) | select_by_prefix("attributes", row)
    attributes = dict(
        pair for name, value in tree.items() for pair in _flatten_attribute(name, value)
    )
    attributes.setdefault("openinference.span.kind", row["span_kind"])
    context = to_object(row.get("context")) | select_by_prefix("context", row)
    yield parse_span(row | context | {"attributes": rebuild_metadata(attributes)}, {}, {})


def _flatten_attribute(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and name.endswith(_INDEXED_SUFFIXES):
        value = dict(enumerate(value))
    if isinstance(value, dict) and not name.endswith(_JSON_SUFFIXES):
        for key, inner in value.items():
            yield from _flatten_attribute(f"{name}.{key}", inner)
    # A data frame fills missing values with NaN, the only value that is not equal to itself.
    elif value is not None and value == value:
        yield name, value
