"""Standalone spans, as the console exporter prints them and as SDKs serialize them.

GitHub Copilot CLI's file exporter writes the field names of the JavaScript SDK, and also log
records and metrics.
"""

from collections.abc import Iterator

from cognition_protocols.session.payloads import (
    JsonObject,
    get_first_value,
    to_list,
    to_number,
    to_object,
)
from cognition_protocols.traces.spans.containers.fields import parse_attributes, rebuild_metadata
from cognition_protocols.traces.spans.containers.otlp import parse_log, parse_span
lazy from cognition_protocols.traces.spans.model import Log, Span


def can_parse(document: JsonObject) -> bool:
    if "attributes" not in document:
        return _is_metric(document)
    return (
        "span_id" in document
        or "span_id" in to_object(document.get("context"))
        or document.keys() >= {"spanId", "traceId"}
        or "hrTime" in document
    )


def _is_metric(document: JsonObject) -> bool:
    return document.get("type") == "metric" and "dataPoints" in document


def parse_records(span: JsonObject) -> Iterator[Span | Log]:
    if _is_metric(span):
        return
    resource = to_object(span.get("resource"))
    resource = parse_attributes(resource.get("attributes", resource))
    if "hrTime" in span:
        fields = {"timestamp": _convert_time(span["hrTime"]), "body": span.get("_body")}
        yield parse_log(to_object(span.get("spanContext")) | fields | span, resource)
        return
    if "spanId" in span:
        span = _convert_javascript_span(span)
    parsed = parse_span(
        to_object(span.get("context")) | span,
        resource,
        to_object(get_first_value(span, "scope", "instrumentationScope")),
    )
    parsed.attributes = rebuild_metadata(parsed.attributes)
    yield parsed


def _convert_javascript_span(span: JsonObject) -> JsonObject:
    events = map(to_object, to_list(span.get("events")))
    return {
        "parentSpanId": to_object(span.get("parentSpanContext")).get("spanId"),
        "start_time": _convert_time(span.get("startTime")),
        "end_time": _convert_time(span.get("endTime")),
        **span,
        "events": [{"timestamp": _convert_time(event.get("time"))} | event for event in events],
    }


def _convert_time(value: object) -> object:
    """Convert ``[seconds, nanoseconds]`` to seconds. Return any other ``value`` unchanged."""
    if isinstance(value, list) and len(value) == 2:
        return (to_number(value[0]) or 0) + (to_number(value[1]) or 0) / 1e9
    return value
