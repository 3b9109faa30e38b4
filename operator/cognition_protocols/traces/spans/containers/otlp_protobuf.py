"""OTLP protobuf messages, parsed to the same records as OTLP/JSON.

Messages are read directly, since protobuf's conversion to JSON is several times slower.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.message import Message
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1 import trace_pb2

from cognition_protocols.session.payloads import JsonObject, to_text
from cognition_protocols.traces.spans.containers.fields import format_id
from cognition_protocols.traces.spans.model import Log, Span


def parse_records(request: Message) -> Iterator[Span | Log]:
    """Yield the spans and log records of an export request. Metrics are ignored."""
    for batch in getattr(request, "resource_spans", ()):
        resource = parse_attributes(batch.resource.attributes)
        for scoped in batch.scope_spans:
            for span in scoped.spans:
                yield parse_span(span, resource, scoped.scope.name)
    for batch in getattr(request, "resource_logs", ()):
        resource = parse_attributes(batch.resource.attributes)
        for scoped in batch.scope_logs:
            for record in scoped.log_records:
                yield parse_log(record, resource)


def parse_span(span: trace_pb2.Span, resource: JsonObject, scope: str) -> Span:
    return Span(
        trace=format_id(span.trace_id),
        id=format_id(span.span_id),
        parent=format_id(span.parent_span_id),
        name=span.name,
        start=span.start_time_unix_nano / 1e9,
        end=span.end_time_unix_nano / 1e9,
        attributes=parse_attributes(span.attributes),
        resource=resource,
        scope=scope,
        events=[_parse_event(event) for event in span.events],
        failed=span.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
        status_message=span.status.message,
        dropped_attributes=bool(span.dropped_attributes_count),
    )


def _parse_event(event: trace_pb2.Span.Event) -> Log:
    attributes = parse_attributes(event.attributes)
    name = event.name or to_text(attributes.get("event.name"))
    return Log(name=name, time=event.time_unix_nano / 1e9, attributes=attributes)


def parse_log(record: LogRecord, resource: JsonObject) -> Log:
    attributes = parse_attributes(record.attributes)
    return Log(
        trace=format_id(record.trace_id),
        span=format_id(record.span_id),
        name=record.event_name or to_text(attributes.get("event.name")),
        time=(record.time_unix_nano or record.observed_time_unix_nano) / 1e9,
        attributes=attributes,
        body=_unwrap_value(record.body),
        resource=resource,
    )


def parse_attributes(pairs: Iterable[KeyValue]) -> JsonObject:
    return {pair.key: _unwrap_value(pair.value) for pair in pairs}


def _unwrap_value(value: AnyValue) -> Any:
    match kind := value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [_unwrap_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return parse_attributes(value.kvlist_value.values)
        case "bytes_value":
            return value.bytes_value.decode(errors="replace")
        case _:
            return getattr(value, kind)
