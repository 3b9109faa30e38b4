"""Traces and observations of Langfuse, from its UI, its API and its blob storage export.

An observation is converted to the attributes that Langfuse's SDK sends. An observation from other
instrumentation also keeps its original attributes, which the server stores in its metadata.
"""

import re
from collections.abc import Iterator

from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    get_first_value,
    to_list,
    to_object,
    to_text,
)
from cognition_protocols.traces.spans.containers.fields import (
    add_key_prefix,
    get_timestamp,
    parse_attributes,
    parse_span_id,
    parse_trace_id,
    select_by_prefix,
)
from cognition_protocols.traces.spill import materialize
lazy from cognition_protocols.traces.spans.conventions import genai, langfuse
lazy from cognition_protocols.traces.spans.model import Span

_CAPITAL = re.compile(r"(?<=[a-z])[A-Z]")
_OBSERVATION_KEYS = (("traceId", "trace_id"), ("startTime", "start_time"), ("type",), ("id",))
_TRACE_KEYS = (("bookmarked", "htmlPath", "html_path"), ("timestamp",), ("id",))
_SCORE_KEYS = (("dataType", "data_type"), ("traceId", "trace_id"), ("source",), ("id",))
_OLD_USAGE = {"prompt_tokens": "input", "completion_tokens": "output", "total_tokens": "total"}


def can_parse(document: JsonObject) -> bool:
    if "observations" in document and _has_keys(_TRACE_KEYS, to_object(document.get("trace"))):
        return True
    if _has_keys(_OBSERVATION_KEYS, document):
        return to_text(document["type"]) in langfuse.TYPES
    return _has_keys(_TRACE_KEYS, document) or _has_keys(_SCORE_KEYS, document)


def _has_keys(key_groups: tuple[tuple[str, ...], ...], record: JsonObject) -> bool:
    return not any(map(record.keys().isdisjoint, key_groups))


def parse_records(document: JsonObject) -> Iterator[Span]:
    """Yield the spans of a trace or an observation. A score yields none."""
    if _has_keys(_OBSERVATION_KEYS, document):
        yield _parse_observation(_to_snake_case(materialize(document)))
    elif not _has_keys(_SCORE_KEYS, document):
        trace = to_object(document.get("trace")) or document
        yield _parse_trace(_to_snake_case(trace))
        # A list of traces has only the ids of their observations.
        for item in to_list(document.get("observations") or trace.get("observations")):
            if isinstance(item, dict):
                yield _parse_observation(
                    {"trace_id": trace.get("id")} | _to_snake_case(materialize(item))
                )


def _to_snake_case(record: JsonObject) -> JsonObject:
    return {_CAPITAL.sub(r"_\g<0>", key).lower(): value for key, value in record.items()}


def _parse_trace(trace: JsonObject) -> Span:
    """Convert ``trace`` to a non-call span. In older exports, only the trace names the session."""
    time = get_timestamp(trace, "timestamp")
    return Span(
        trace=parse_trace_id(trace.get("id")),
        id="trace",
        parent="",
        name=to_text(trace.get("name")),
        start=time,
        end=time,
        attributes={"session.id": trace.get("session_id")},
    )


def _parse_observation(row: JsonObject) -> Span:
    metadata = parse_attributes(row.get("metadata"))
    original = parse_attributes(metadata.pop("attributes", None)) | select_by_prefix(
        "attributes", metadata
    )
    langfuse_attributes = {
        langfuse.TYPE: to_text(row.get("type")).lower(),
        langfuse.INPUT: _get_payload(row, "input"),
        langfuse.OUTPUT: _get_payload(row, "output"),
        langfuse.MODEL: get_first_value(row, "model", "provided_model_name"),
        langfuse.USAGE: _get_usage(row),
        langfuse.PARAMETERS: row.get("model_parameters"),
        "session.id": row.get("session_id"),
    }
    if genai.INSTRUCTIONS in original:
        # The server moves the messages to the input, and the instructions alone are no prompt.
        original.setdefault(genai.INPUT_MESSAGES, langfuse_attributes[langfuse.INPUT])
    return Span(
        trace=parse_trace_id(row["trace_id"]),
        id=parse_span_id(row.get("id")),
        parent=parse_span_id(row.get("parent_observation_id")),
        name=to_text(row.get("name")),
        start=get_timestamp(row, "start_time"),
        end=get_timestamp(row, "end_time"),
        resource=parse_attributes(metadata.pop("resourceAttributes", None)),
        scope=to_text(parse_attributes(metadata.pop("scope", None)).get("name")),
        attributes=add_key_prefix(langfuse.METADATA, metadata)
        | original
        | {name: value for name, value in langfuse_attributes.items() if value},
        failed=row.get("level") == "ERROR",
        status_message=to_text(row.get("status_message")),
    )


def _get_payload(row: JsonObject, key: str) -> str:
    """Return the payload at ``key``. The UI's download encodes some payloads as JSON twice."""
    text = to_text(row.get(key))
    return to_text(decode_payload(text)) if text.startswith('"') else text


def _get_usage(row: JsonObject) -> JsonObject:
    if details := parse_attributes(row.get("usage_details")):
        return details
    usage = to_object(row.get("usage")) or {
        new: row.get(old) or row.get(f"{new}_usage") for old, new in _OLD_USAGE.items()
    }
    in_tokens = (usage.get("unit") or row.get("unit") or "TOKENS") == "TOKENS"
    return {name: usage.get(name) for name in _OLD_USAGE.values()} if in_tokens else {}
