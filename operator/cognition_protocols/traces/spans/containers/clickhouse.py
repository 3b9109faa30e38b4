"""A row of the table that the Collector's ClickHouse exporter writes."""

from collections.abc import Iterator

from cognition_protocols.session.payloads import (
    JsonObject,
    get_first_value,
    to_list,
    to_number,
    to_text,
)
from cognition_protocols.traces.spans.containers.fields import (
    is_error,
    parse_attributes,
    parse_span_id,
    parse_trace_id,
)
from cognition_protocols.traces.values import to_unix_seconds
lazy from cognition_protocols.traces.spans.model import Log, Span


def can_parse(document: JsonObject) -> bool:
    return "SpanId" in document


def parse_records(row: JsonObject) -> Iterator[Span]:
    start = to_unix_seconds(row.get("Timestamp"))
    names = to_list(get_first_value(row, "Events.Name", "EventsName"))
    details = to_list(get_first_value(row, "Events.Attributes", "EventsAttributes"))
    yield Span(
        trace=parse_trace_id(row.get("TraceId")),
        id=parse_span_id(row["SpanId"]),
        parent=parse_span_id(row.get("ParentSpanId")),
        name=to_text(row.get("SpanName")),
        start=start,
        end=to_unix_seconds(start + (to_number(row.get("Duration")) or 0) / 1e9),
        attributes=parse_attributes(row.get("SpanAttributes")),
        resource=parse_attributes(row.get("ResourceAttributes")),
        scope=to_text(row.get("ScopeName")),
        events=[
            Log(name=to_text(name), attributes=parse_attributes(attributes))
            for name, attributes in zip(names, details, strict=False)
        ],
        failed=is_error(row.get("StatusCode")),
        status_message=to_text(row.get("StatusMessage")),
    )
