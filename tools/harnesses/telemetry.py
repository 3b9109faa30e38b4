"""Rewrite received OTLP with one span or log record per line, so that diffs are short."""

import json
from collections.abc import Callable, Iterator

_SPANS = ("resourceSpans", "scopeSpans", "spans")
_LOGS = ("resourceLogs", "scopeLogs", "logRecords")


def split_exports(received: str, keep_span: Callable[[dict], bool]) -> list[dict]:
    """Return one export per span, by end time, followed by one per log record."""
    batches = [json.loads(line) for line in received.splitlines()]
    spans = sorted(
        _split_batches(batches, *_SPANS), key=lambda pair: int(pair[0]["endTimeUnixNano"])
    )
    kept_ids = _select_with_ancestors([span for span, _ in spans], keep_span)
    logs = sorted(_split_batches(batches, *_LOGS), key=lambda pair: _get_log_time(pair[0]))
    return [export for span, export in spans if span["spanId"] in kept_ids] + [
        export for _, export in logs
    ]


def _split_batches(batches: list[dict], resources: str, scopes: str, items: str) -> Iterator[tuple]:
    for resource in (entry for batch in batches for entry in batch.get(resources, [])):
        # Some exporters write these in another order in every run.
        resource["resource"].get("attributes", []).sort(key=lambda attribute: attribute["key"])
        for scope in resource[scopes]:
            for item in scope[items]:
                yield item, {resources: [resource | {scopes: [scope | {items: [item]}]}]}


def _get_log_time(record: dict) -> int:
    return int(record.get("timeUnixNano", 0)) or int(record["observedTimeUnixNano"])


def _select_with_ancestors(spans: list[dict], keep: Callable[[dict], bool]) -> set[str]:
    parents = {span["spanId"]: span.get("parentSpanId") for span in spans}
    kept_ids = set()
    for span in filter(keep, spans):
        span_id = span["spanId"]
        while span_id in parents and span_id not in kept_ids:
            kept_ids.add(span_id)
            span_id = parents[span_id]
    return kept_ids
