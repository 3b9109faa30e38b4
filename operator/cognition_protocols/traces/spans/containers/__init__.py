"""The formats in which tracing back ends export spans, distinguished by their keys.

Each format is a module with ``can_parse(document)`` and ``parse_records(document)``. A document
of the format has at least one of ``_IDENTIFYING_KEYS``, so other documents load no module.
"""

from collections.abc import Callable, Iterator
from functools import cache
from types import ModuleType
from typing import Any

from cognition_protocols.base.errors import InputError
from cognition_protocols.session.payloads import JsonObject, to_list, to_object
from cognition_protocols.traces.spill import SpilledList
from cognition_protocols.traces.values import get_object_list
lazy from cognition_protocols.traces.spans.containers import (
    clickhouse,
    flat,
    jaeger,
    langfuse,
    langsmith,
    mlflow,
    otlp,
    phoenix,
    zipkin,
)
lazy from cognition_protocols.traces.spans.model import Log, Span

type Container = Callable[[JsonObject], Iterator[Span | Log]]

#: Columns of Phoenix and MLflow data frames. They are objects only if saved by column.
_FRAME_COLUMNS = ("context.span_id", "client_request_id")
_IDENTIFYING_KEYS = frozenset().union(
    _FRAME_COLUMNS,
    ("resourceSpans", "resourceLogs", "resourceMetrics", "batches", "trace", "result"),  # OTLP
    ("resource_spans", "resource_logs", "resource_metrics"),  # OTLP
    ("traceID", "SpanId", "run_type", "span_kind"),  # Jaeger, ClickHouse, LangSmith, Phoenix
    ("observations", "traceId", "trace_id", "bookmarked"),  # Langfuse, Zipkin
    ("htmlPath", "html_path", "dataType", "data_type"),  # Langfuse
    ("info", "spans", "attributes", "dataPoints"),  # MLflow, flat spans
)
_LIST_TYPES = frozenset({list, SpilledList})
_RESPONSE_KEYS = ("data", "rows", "spans", "traces", "results", "items", "runs", "observations")


def detect_container(document: JsonObject) -> Container | None:
    # Every line of every other format comes here first, and usually has none of these keys.
    if not _IDENTIFYING_KEYS.isdisjoint(document):
        for column in _FRAME_COLUMNS:
            if isinstance(document.get(column), dict):
                return _reject_column_frame
        for module in _list_containers():
            if module.can_parse(document):
                container: Container = module.parse_records
                return container
    if _LIST_TYPES.isdisjoint(map(type, document.values())):
        return None
    for key, value in document.items():
        if isinstance(value, list) and not key.endswith(("_spans", "_calls")) and _has_spans(value):
            return _parse_keyed_lists
    return None


@cache
def _list_containers() -> tuple[ModuleType, ...]:
    return otlp, jaeger, clickhouse, langsmith, langfuse, mlflow, phoenix, zipkin, flat


def _reject_column_frame(frame: JsonObject) -> Iterator[Span | Log]:
    raise InputError('this data frame was saved by columns; use to_json(orient="records")')


def _has_spans(value: Any) -> bool:
    return any(detect_container(to_object(item)) for item in to_list(value)[:1])


def _parse_keyed_lists(document: JsonObject) -> Iterator[Span | Log]:
    """Parse lists of spans that are keyed by session id, or by an API's response key."""
    for key in sorted(key for key, value in document.items() if _has_spans(value)):
        for item in get_object_list(document, key):
            container = detect_container(item)
            for record in container(item) if container else ():
                if isinstance(record, Span) and key not in _RESPONSE_KEYS:
                    record.filed_under = key
                yield record
