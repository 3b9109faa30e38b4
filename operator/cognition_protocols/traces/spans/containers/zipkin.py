"""A span in Zipkin's JSON, version 2."""

import re
from collections.abc import Iterator

from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    get_first_value,
    to_number,
    to_object,
    to_text,
)
from cognition_protocols.traces.spans.containers.fields import (
    is_error,
    parse_span_id,
    parse_trace_id,
)
from cognition_protocols.traces.values import get_object_list, to_unix_seconds
lazy from cognition_protocols.traces.spans.model import Log, Span

_MARKER_KEYS = ("localEndpoint", "tags", "duration")
# Zipkin has no events, and each exporter packs them in its own way: Python's as `{"name": {...}}`,
# Java's as `"name":{...}`, Go's as `name: {...}` and the Collector's as `name|{...}|0`.
_EVENT = re.compile(r'(\{)?"?([^"|:]*)"?[:|] ?(\{.*\})(?(1)\})(?:\|\d+)?', re.DOTALL)


def can_parse(document: JsonObject) -> bool:
    return (
        "traceId" in document and "id" in document and not document.keys().isdisjoint(_MARKER_KEYS)
    )


def parse_records(span: JsonObject) -> Iterator[Span]:
    tags = to_object(span.get("tags"))
    start = (to_number(span.get("timestamp")) or 0) / 1e6
    service = to_object(span.get("localEndpoint")).get("serviceName")
    yield Span(
        trace=parse_trace_id(span["traceId"]),
        id=parse_span_id(span["id"]),
        parent=parse_span_id(span.get("parentId")),
        name=to_text(span.get("name")),
        start=to_unix_seconds(start),
        end=to_unix_seconds(start + (to_number(span.get("duration")) or 0) / 1e6),
        attributes=tags,
        resource={"service.name": service} if service else {},
        scope=to_text(get_first_value(tags, "otel.scope.name", "otel.repository.name")),
        events=[_parse_event(annotation) for annotation in get_object_list(span, "annotations")],
        failed=tags.get("error", "false") != "false" or is_error(tags.get("otel.status_code")),
        status_message=to_text(get_first_value(tags, "otel.status_description", "error")),
        dropped_attributes=bool(to_number(tags.get("otel.dropped_attributes_count"))),
    )


def _parse_event(annotation: JsonObject) -> Log:
    value = to_text(annotation.get("value"))
    match = _EVENT.fullmatch(value)
    return Log(
        name=match[2] if match else value,
        time=to_unix_seconds((to_number(annotation.get("timestamp")) or 0) / 1e6),
        attributes=to_object(decode_payload(match[3])) if match else {},
    )
