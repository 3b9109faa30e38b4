"""OTLP/JSON, including the variants that the Tempo and Jaeger APIs return."""

from collections.abc import Iterator

from cognition_protocols.session.payloads import (
    JsonObject,
    get_first_value,
    to_list,
    to_number,
    to_object,
    to_text,
)
from cognition_protocols.traces.spans.containers.fields import (
    get_timestamp,
    is_error,
    parse_attributes,
    parse_span_id,
    parse_trace_id,
    unwrap_any_value,
)
from cognition_protocols.traces.values import get_object_list
lazy from cognition_protocols.traces.spans.model import Log, Span

_SPANS = ("resourceSpans", "resource_spans", "batches")
_LOGS = ("resourceLogs", "resource_logs")
_METRICS = ("resourceMetrics", "resource_metrics")
_SCOPED_SPANS = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_SCOPED_LOGS = ("scopeLogs", "scope_logs")
_LOG_RECORDS = ("logRecords", "log_records")
#: The keys under which the Tempo and Jaeger APIs nest an export request.
_WRAPPERS = ("trace", "result")


def can_parse(document: JsonObject) -> bool:
    return not document.keys().isdisjoint((*_SPANS, *_LOGS, *_METRICS)) or bool(
        _unwrap_request(document)
    )


def _unwrap_request(document: JsonObject) -> JsonObject:
    inner = to_object(get_first_value(document, *_WRAPPERS))
    return {} if inner.keys().isdisjoint(_SPANS) else inner


def parse_records(request: JsonObject) -> Iterator[Span | Log]:
    """Yield the spans and log records of an export request. Metrics are ignored."""
    request = _unwrap_request(request) or request
    for batch in get_object_list(request, *_SPANS):
        resource = parse_attributes(to_object(batch.get("resource")).get("attributes"))
        for scoped in get_object_list(batch, *_SCOPED_SPANS):
            scope = to_object(get_first_value(scoped, "scope", "instrumentationLibrary"))
            for span in get_object_list(scoped, "spans"):
                yield parse_span(span, resource, scope)
    for batch in get_object_list(request, *_LOGS):
        resource = parse_attributes(to_object(batch.get("resource")).get("attributes"))
        for scoped in get_object_list(batch, *_SCOPED_LOGS):
            for record in get_object_list(scoped, *_LOG_RECORDS):
                yield parse_log(record, resource)


def count_records(request: JsonObject) -> int:
    """Return how many records ``parse_records`` would yield, without building them."""
    request = _unwrap_request(request) or request
    return sum(
        len(to_list(get_first_value(scoped, *record_keys)))
        for batch_keys, scope_keys, record_keys in (
            (_SPANS, _SCOPED_SPANS, ("spans",)),
            (_LOGS, _SCOPED_LOGS, _LOG_RECORDS),
        )
        for batch in get_object_list(request, *batch_keys)
        for scoped in get_object_list(batch, *scope_keys)
    )


def parse_span(span: JsonObject, resource: JsonObject, scope: JsonObject) -> Span:
    status = to_object(span.get("status")) or span
    return Span(
        trace=parse_trace_id(get_first_value(span, "traceId", "trace_id")),
        id=parse_span_id(get_first_value(span, "spanId", "span_id")),
        parent=parse_span_id(get_first_value(span, "parentSpanId", "parent_span_id", "parent_id")),
        name=to_text(span.get("name")),
        start=get_timestamp(span, "startTimeUnixNano", "start_time_unix_nano", "start_time"),
        end=get_timestamp(span, "endTimeUnixNano", "end_time_unix_nano", "end_time"),
        attributes=parse_attributes(span.get("attributes")),
        resource=resource,
        scope=to_text(scope.get("name")),
        events=[
            parse_log(to_object(event), {})
            for event in to_list(get_first_value(span, "events", "span_events"))
        ],
        failed=is_error(get_first_value(status, "code", "status_code")),
        status_message=to_text(get_first_value(status, "message", "description", "status_message")),
        dropped_attributes=bool(
            to_number(get_first_value(span, "droppedAttributesCount", "dropped_attributes_count"))
        ),
    )


def parse_log(record: JsonObject, resource: JsonObject) -> Log:
    attributes = parse_attributes(record.get("attributes"))
    return Log(
        trace=parse_trace_id(get_first_value(record, "traceId", "trace_id")),
        span=parse_span_id(get_first_value(record, "spanId", "span_id")),
        name=to_text(
            get_first_value(record, "eventName", "event_name", "name")
            or attributes.get("event.name")
        ),
        time=get_timestamp(
            record,
            "timeUnixNano",
            "time_unix_nano",
            "observedTimeUnixNano",
            "observed_time_unix_nano",
            "timestamp",
        ),
        attributes=attributes,
        body=unwrap_any_value(record.get("body")),
        resource=resource,
    )
