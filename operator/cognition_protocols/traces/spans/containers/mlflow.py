"""An MLflow trace, a row of `search_traces`, or one span of either."""

from collections.abc import Iterator
from typing import Any

from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    get_first_value,
    to_object,
    to_text,
)
from cognition_protocols.traces.spans.containers import flat
from cognition_protocols.traces.spans.containers.fields import parse_trace_id
from cognition_protocols.traces.values import get_object_list
lazy from cognition_protocols.traces.spans.model import Span

_TRACE = "mlflow.traceRequestId"
# MLflow 2 uses the second key.
_METADATA = ("trace_metadata", "request_metadata")


def can_parse(document: JsonObject) -> bool:
    if "info" in document:
        return "spans" in to_object(document.get("data"))
    if "spans" in document:
        return not document.keys().isdisjoint(_METADATA)
    return _TRACE in to_object(document.get("attributes"))


def parse_records(document: JsonObject) -> Iterator[Span]:
    metadata = to_object(get_first_value(to_object(document.get("info")) or document, *_METADATA))
    data = to_object(document.get("data")) or document
    for record in get_object_list(data, "spans") if "spans" in data else [document]:
        for span in flat.parse_records(record):
            if not isinstance(span, Span):
                continue
            span.attributes = {
                name: _decode_value(value) for name, value in span.attributes.items()
            }
            # One release writes the trace's id as its UI shows it.
            if span.trace.startswith(("tr-", "trace:/")):
                span.trace = parse_trace_id(span.trace.rpartition("/")[2].removeprefix("tr-"))
            if session := metadata.get("mlflow.trace.session"):
                span.attributes["session.id"] = session
            yield span


def _decode_value(value: Any) -> Any:
    """Decode an attribute value. MLflow encodes every value as JSON, including strings."""
    if value == "null":
        return None
    return (
        to_text(decode_payload(value))
        if isinstance(value, str) and value.startswith('"')
        else value
    )
