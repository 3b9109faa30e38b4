"""The session file format, which is the platform's dict representation of a session."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from cognition_protocols.base.codes import CodedWarning, list_codes, restore_codes
from cognition_protocols.base.errors import InputError
from cognition_protocols.session import Session, parse_context, to_context
from cognition_protocols.session.context import Span, get_context_spans, measure_context
from cognition_protocols.session.merging import find_mixed_labels, normalize_resource
from cognition_protocols.session.payloads import (
    JsonObject,
    get_first_value,
    to_number,
    to_object,
    to_text,
)
from cognition_protocols.session.scores import parse_scores
from cognition_protocols.traces.fragments import SessionIdCandidate, TraceFormat, TraceFragment
from cognition_protocols.traces.spill import materialize
from cognition_protocols.traces.values import hash_json, to_unix_seconds, validate_session_id

_KINDS = ("agent", "llm", "tool")
_SPAN_LIST_KEYS = frozenset(f"{kind}_{form}" for kind in _KINDS for form in ("spans", "calls"))
# Many programs print events with a session_id. These keys show that a document is not a session.
_FOREIGN_KEYS = frozenset(
    {"type", "event", "hook_event_name", "role", "text", "message", "messages"}
    | {"spans", "events", "steps", "turns", "stats", "usage", "session_type"}
)
_PAYLOAD_ALIASES = (
    *(("prompt", "inputContent"), ("completion", "outputContent")),
    *(("toolArguments", "inputContent"), ("toolArguments", "inputParams")),
    ("toolOutput", "outputContent"),
)
_REQUEST_KEYS = (
    *("agentName", "toolName", "name"),
    *("prompt", "toolArguments", "inputContent", "inputParams"),
)


class SessionFile(TraceFormat):
    accepts_spilled_lists = True
    has_independent_documents = True

    def can_parse(self, document: JsonObject) -> bool:
        if any(isinstance(document.get(key), list) for key in _SPAN_LIST_KEYS):
            return True
        return "session_id" in document and document.keys().isdisjoint(_FOREIGN_KEYS)

    def split(self, document: JsonObject) -> Iterator[TraceFragment | SessionIdCandidate]:
        if "session_id" not in document:
            raise InputError("the session has no session_id")
        session_id = validate_session_id(document["session_id"])
        group = f"session {session_id}"
        yield SessionIdCandidate(group, session_id)
        calls, size = measure_context(document)
        # This identifies a duplicate without serializing all the payloads again.
        content = hashlib.sha256(hash_json([_drop_span_lists(document), size]).encode())
        for kind in _KINDS:
            for key in map(_get_span_key, get_context_spans(document, kind)):
                content.update(f"{kind} {key}\n".encode())
        yield TraceFragment(group, content.hexdigest(), document, calls, size)

    @staticmethod
    def assemble(session_id: str, bodies: list[Any]) -> Session:
        bodies = [materialize(body) for body in bodies]
        spans_read = (
            span for body in bodies for kind in _KINDS for span in get_context_spans(body, kind)
        )
        invalid_times = [raw_time for span in spans_read for raw_time in _normalize_times(span)]
        context: JsonObject = {}
        for document in reversed(bodies):
            context |= _drop_span_lists(document)
        for key in ("resource", "labels"):
            maps = [to_object(document.get(key)) for document in reversed(bodies)]
            context[key] = {name: value for mapping in maps for name, value in mapping.items()}
        duplicate_ids: list[str] = []
        for kind in _KINDS:
            spans = _deduplicate_spans([get_context_spans(document, kind) for document in bodies])
            context[f"{kind}_spans"] = spans
            duplicate_ids += [
                name
                for name, count in Counter(map(_get_span_id, spans)).items()
                if name and count > 1
            ]
        session = parse_context(context)
        session.scores, score_warnings = parse_scores(body.get("scores") for body in bodies)
        session.warnings += score_warnings
        if any(not isinstance(document.get("labels") or {}, dict) for document in bodies):
            session.warnings.append(
                CodedWarning(
                    "LabelDropped",
                    'labels is left out, because it is not an object such as {"team": "search"}',
                )
            )
        mixed = find_mixed_labels(_read_strings(body, "labels") for body in bodies)
        resources = (normalize_resource(_read_strings(body, "resource")) for body in bodies)
        session.labels = {key: value for key, value in session.labels.items() if key not in mixed}
        session.mixed_labels = find_mixed_labels(resources) | mixed
        if duplicate_ids:
            session.warnings.append(
                CodedWarning(
                    "CallsMayRepeat",
                    f"calls that differ share a spanId such as {duplicate_ids[0][:40]!r}, "
                    "so each is counted; "
                    "give every call its own",
                )
            )
        if invalid_times:
            session.warnings.append(
                CodedWarning(
                    "TimesInvalid",
                    f"times such as {invalid_times[0][:40]!r} cannot be read, "
                    "so calls may be out of order; write Unix seconds or ISO 8601",
                )
            )
        for body in bodies:
            _restore_exported_fields(session, body)
        return session


def to_session_document(session: Session) -> JsonObject:
    """Return ``session`` as a session file, with what its reader found. This is a stored format."""
    document = dict(to_context(session))
    # The context repeats each text under other keys, for plugins.
    del document["conversation"], document["conversation_data"]
    for span in (*document["llm_spans"], *document["tool_spans"]):
        for key, alias in _PAYLOAD_ALIASES:
            if span.get(key) and span.get(alias) == span[key]:
                del span[alias]
    return document | {
        "warnings": session.warnings,
        "warningCodes": list_codes(session.warnings),
        "mixedLabels": session.mixed_labels,
    }


def _restore_exported_fields(session: Session, document: JsonObject) -> None:
    """Add the keys that ``export`` writes. Without codes, ``warnings`` is another program's."""
    texts, codes = _read_list(document.get("warnings")), _read_list(document.get("warningCodes"))
    if len(texts) == len(codes):
        exported = restore_codes(texts, codes)
        session.warnings = exported + [text for text in session.warnings if text not in exported]
    for key, values in to_object(document.get("mixedLabels")).items():
        if mixed_values := _read_list(values):
            session.mixed_labels.setdefault(key, mixed_values)
    for name, note in _read_strings(document, "scoreNotes").items():
        if note and name in session.scores:
            session.score_notes.setdefault(name, note)


def _read_list(values: Any) -> list[str]:
    return list(map(to_text, values)) if isinstance(values, list) else []


def _read_strings(document: JsonObject, key: str) -> dict[str, str]:
    return {name: to_text(value) for name, value in to_object(document.get(key)).items()}


def _drop_span_lists(document: JsonObject) -> JsonObject:
    return {key: value for key, value in document.items() if key not in _SPAN_LIST_KEYS}


def _get_span_id(span: Any) -> str:
    return to_text(get_first_value(span, "spanId", "id"))


def _get_span_key(span: Any) -> str:
    return _get_span_id(span) or hash_json(span)


def _deduplicate_spans(records: list[list[Span]]) -> list[Span]:
    """Merge duplicate spans. A duplicate may have been written later, and fills in missing keys."""
    spans: list[Span] = []
    earlier_indices: dict[str, int] = {}
    for record in records:
        record_indices: dict[str, int] = {}
        index_by_identity: dict[object, int] = {}
        for span in record:
            key = _get_span_key(span) if len(records) > 1 else ""
            index = earlier_indices.get(key)
            # Without an id, two equal spans in one record are two identical calls.
            if index is None:
                index = (
                    index_by_identity.setdefault(_get_call_identity(span), len(spans))
                    if _get_span_id(span)
                    else len(spans)
                )
            if index == len(spans):
                spans.append(span)
            else:
                spans[index] = _merge_spans(spans[index], span)
            record_indices.setdefault(key, index)
        earlier_indices |= record_indices
    return spans


def _get_call_identity(span: Any) -> object:
    """Return the identity of a call. The id is not enough: some harnesses reuse ids each turn."""
    identity_keys = (
        ("startTime", "toolName") if get_first_value(span, "startTime") else _REQUEST_KEYS
    )
    return _get_span_id(span), *(to_text(span.get(key)) for key in identity_keys)


def _merge_spans(span: Span, duplicate: Span) -> Span:
    return {
        **duplicate,
        **{key: value for key, value in span.items() if value or key not in duplicate},
    }


def _normalize_times(span: Any) -> list[str]:
    """Convert the span's times to seconds in place, and return the values that are invalid."""
    invalid_times = []
    for key in ("startTime", "endTime"):
        if (raw_time := get_first_value(span, key)) is not None:
            span[key] = to_unix_seconds(raw_time)
            if not span[key] and to_number(raw_time) != 0:
                invalid_times.append(to_text(raw_time))
    return invalid_times
