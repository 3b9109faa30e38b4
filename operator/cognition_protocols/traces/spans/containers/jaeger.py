"""A trace as exported by Jaeger's UI and API."""

from collections.abc import Iterator
from typing import Any

from cognition_protocols.session.payloads import (
    JsonObject,
    get_first_value,
    to_list,
    to_number,
    to_object,
    to_text,
)
from cognition_protocols.traces.spans.containers.fields import (
    decode_base64_text,
    is_error,
    parse_attributes,
    parse_span_id,
    parse_trace_id,
)
from cognition_protocols.traces.values import get_object_list, to_unix_seconds
lazy from cognition_protocols.traces.spans.model import Log, Span


def can_parse(document: JsonObject) -> bool:
    return "traceID" in document and "spans" in document


def parse_records(trace: JsonObject) -> Iterator[Span]:
    resources = {
        key: _parse_tags(to_object(process).get("tags"))
        | {"service.name": to_object(process).get("serviceName")}
        for key, process in to_object(trace.get("processes")).items()
    }
    for span in get_object_list(trace, "spans"):
        tags = _parse_tags(span.get("tags"))
        # A span link is a FOLLOWS_FROM reference, and names no parent.
        references = get_object_list(span, "references")
        parents = [r.get("spanID") for r in references if r.get("refType") != "FOLLOWS_FROM"]
        start = (to_number(span.get("startTime")) or 0) / 1e6
        log_fields = [_parse_tags(log.get("fields")) for log in get_object_list(span, "logs")]
        yield Span(
            trace=parse_trace_id(span.get("traceID") or trace["traceID"]),
            id=parse_span_id(span.get("spanID")),
            parent=parse_span_id(parents[0] if parents else span.get("parentSpanID")),
            name=to_text(span.get("operationName")),
            start=to_unix_seconds(start),
            end=to_unix_seconds(start + (to_number(span.get("duration")) or 0) / 1e6),
            attributes=tags,
            resource=resources.get(to_text(span.get("processID")), {}),
            scope=to_text(get_first_value(tags, "otel.scope.name", "otel.repository.name")),
            events=[
                Log(name=to_text(fields.get("event")), attributes=fields) for fields in log_fields
            ],
            failed=tags.get("error") is True or is_error(tags.get("otel.status_code")),
            status_message=to_text(tags.get("otel.status_description")),
            dropped_attributes=bool(to_number(tags.get("otel.dropped_attributes_count"))),
        )


def _parse_tags(source: Any) -> JsonObject:
    binary = (tag for tag in map(to_object, to_list(source)) if tag.get("type") == "binary")
    return parse_attributes(source) | {
        to_text(tag.get("key")): decode_base64_text(tag.get("value")) for tag in binary
    }
