"""The stored format of spans and log records: one line of JSON each, compressed by trace.

Records are stored as the file readers produce them, before any convention is applied. So receiving
does not decode their content, and the running release always builds the session. A chunk's first
line names its group: the trace, or what stands for one.
"""

import asyncio
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from compression import zstd
from copy import replace
from operator import attrgetter
from typing import Any, NamedTuple

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.masking import mask_if_enabled
from cognition_protocols.base.settings import MIB
from cognition_protocols.session.payloads import JsonObject
from cognition_protocols.storage.interface import SpanStore
from cognition_protocols.storage.model import (
    NO_CANDIDATE_RANK,
    Chunk,
    Schedule,
    Tombstone,
    hash_key,
)
from cognition_protocols.traces.fragments import SessionIdCandidate, TraceFragment
from cognition_protocols.traces.spans.conventions import CONVENTIONS, SESSION_ATTRIBUTES
from cognition_protocols.traces.spans.model import Kind, Log, Span, Step
from cognition_protocols.traces.spans.records import (
    TRACE_ID_RANK,
    find_named_candidate,
    get_trace_group,
    split_record,
)
from cognition_protocols.traces.values import validate_session_id

TelemetryRecord = Span | Log

# The limits of one batch, which is stored in one transaction.
_BATCH_BYTES = 8 * MIB
_BATCH_TRACES = 1000


class _StoredField(NamedTuple):
    attribute: str
    #: An optional field is omitted when its value is empty.
    is_required: bool = False


#: The stored format: each JSON key, in order, and the attribute that it holds. Keys never change.
_FIELDS: dict[type[TelemetryRecord], dict[str, _StoredField]] = {
    Span: {
        "trace": _StoredField("trace", is_required=True),
        "id": _StoredField("id", is_required=True),
        "parent": _StoredField("parent", is_required=True),
        "name": _StoredField("name", is_required=True),
        "start": _StoredField("start", is_required=True),
        "end": _StoredField("end", is_required=True),
        "attributes": _StoredField("attributes", is_required=True),
        "resource": _StoredField("resource"),
        "scope": _StoredField("scope"),
        "events": _StoredField("events"),
        "failed": _StoredField("failed"),
        "status_message": _StoredField("status_message"),
        "dropped_attributes": _StoredField("dropped_attributes"),
        "filed_under": _StoredField("filed_under"),
        "logged_by": _StoredField("logged_by"),
    },
    Log: {
        "trace": _StoredField("trace"),
        "span": _StoredField("span"),
        "name": _StoredField("name"),
        "time": _StoredField("time"),
        "attributes": _StoredField("attributes"),
        "body": _StoredField("body"),
        "resource": _StoredField("resource"),
    },
}

_POSITION_FIELDS = ("key", "parent", "start", "end")
_get_details = attrgetter(
    *(name for name in Step.__struct_fields__ if name not in _POSITION_FIELDS)
)
_NO_DETAILS = _get_details(Step(key=("", ""), parent=("", ""), kind=Kind.OTHER, start=0, end=0))


class ChunkPacker:
    """Packs the records of one request."""

    def __init__(self) -> None:
        self.accepted_count = self.rejected_count = 0
        #: Why the first record was rejected.
        self.error_message = ""

    def iter_batches(self, records: Iterable[TelemetryRecord]) -> Iterator[list[Chunk]]:
        """Yield batches of bounded size, each with at most one chunk per group."""
        builders: dict[str, _ChunkBuilder] = {}
        size = 0
        for record in records:
            try:
                entries = _assign_to_groups(record)
            except InputError as error:
                self.rejected_count += 1
                self.error_message = self.error_message or str(error)
                continue
            self.accepted_count += 1
            for group, stripped, candidates in entries:
                if group not in builders:
                    builders[group] = _ChunkBuilder(group)
                size += builders[group].add(stripped, candidates)
            if size >= _BATCH_BYTES or len(builders) >= _BATCH_TRACES:
                yield _build_chunks(builders)
                builders, size = {}, 0
        if builders:
            yield _build_chunks(builders)


def pack_chunk(group: str, records: Iterable[TelemetryRecord]) -> Chunk | None:
    """Pack the ``records`` of ``group`` into one chunk of any size, if there are any."""
    entries = [
        entry for record in records for entry in _assign_to_groups(record) if entry[0] == group
    ]
    builder = _ChunkBuilder(group)
    for _, record, candidates in entries:
        builder.add(record, candidates)
    return builder.build_chunk(zstd.ZstdCompressor()) if entries else None


def unpack_chunk(data: bytes) -> tuple[str, Iterator[TelemetryRecord]]:
    group, *lines = zstd.decompress(data).splitlines()
    return json.loads(group), map(_parse_record, lines)


def read_records(
    data: bytes,
) -> Iterator[tuple[TelemetryRecord, list[TraceFragment | SessionIdCandidate]]]:
    """Yield each record of a chunk with the fragments and candidates that it adds to the group."""
    group, records = unpack_chunk(data)
    for record in records:
        yield record, [item for item in split_record(record) if item.group == group]


def _parse_record(line: bytes) -> Any:
    stored = json.loads(line)
    if "start" not in stored:
        return _restore_record(Log, stored)
    events = [_restore_record(Log, event) for event in stored.get("events", ())]
    return _restore_record(Span, stored | {"events": events})


def _restore_record(record_type: type[TelemetryRecord], stored: JsonObject) -> Any:
    # During an upgrade, a newer replica may have stored keys that this release does not know.
    stored_fields = _FIELDS[record_type]
    return record_type(
        **{
            stored_fields[key].attribute: value
            for key, value in stored.items()
            if key in stored_fields
        }
    )


def _serialize_record(record: TelemetryRecord) -> JsonObject:
    return {
        key: value
        for key, (attribute, is_required) in _FIELDS[type(record)].items()
        if (value := getattr(record, attribute)) or is_required
    }


_ENCODER = json.JSONEncoder(default=_serialize_record, separators=(",", ":"), check_circular=False)


class _ChunkBuilder:
    def __init__(self, group: str) -> None:
        self._group = group
        self._lines = [json.dumps(group)]
        self._rank = NO_CANDIDATE_RANK
        self._sessions: set[str] = set()

    def add(self, record: TelemetryRecord, candidates: Iterable[SessionIdCandidate]) -> int:
        for candidate in candidates:
            if candidate.rank < self._rank:
                self._rank, self._sessions = candidate.rank, set()
            if candidate.rank == self._rank:
                self._sessions.add(candidate.session)
        self._lines.append(_ENCODER.encode(record))
        return len(self._lines[-1])

    def build_chunk(self, compressor: zstd.ZstdCompressor) -> Chunk:
        # A masked id would no longer match the session or the group that the chunk is filed under.
        identifiers = [self._group, *self._sessions]
        text = mask_if_enabled("\n".join(self._lines), exempt=identifiers).encode()
        data = compressor.compress(text, compressor.FLUSH_FRAME)
        digest = hashlib.sha256(data).hexdigest()
        return Chunk(self._group, digest, data, len(text), self._rank, frozenset(self._sessions))


def _build_chunks(builders: dict[str, _ChunkBuilder]) -> list[Chunk]:
    compressor = zstd.ZstdCompressor()
    return [builder.build_chunk(compressor) for builder in builders.values()]


def _assign_to_groups(
    record: TelemetryRecord,
) -> list[tuple[str, TelemetryRecord, list[SessionIdCandidate]]]:
    """Return each group that ``record`` adds to, the part to store, and its session candidates."""
    if isinstance(record, Span):
        if not record.trace:
            raise InputError("a span has no trace id")
        if _is_call(record):
            group = get_trace_group(record)
            fallback = SessionIdCandidate(group, validate_session_id(record.trace), TRACE_ID_RANK)
            return [(group, record, [find_named_candidate(record, group) or fallback])]
    items = list(split_record(record))
    has_calls = any(isinstance(item, TraceFragment) and item.calls for item in items)
    candidates: dict[str, list[SessionIdCandidate]] = {item.group: [] for item in items}
    for candidate in (
        item if isinstance(item, SessionIdCandidate) else item.candidate for item in items
    ):
        # A trace is named after its id only once it has a call, so a health check is ignored.
        if candidate and (has_calls or candidate.rank < TRACE_ID_RANK):
            candidates[candidate.group].append(candidate)
    if isinstance(record, Span):
        # Store only the outline if the readers get the same result from it.
        outline = _build_outline(record)
        if all(map(_is_blank, items)) or repr(list(split_record(outline))) == repr(items):
            record = outline
    return [(group, record, group_candidates) for group, group_candidates in candidates.items()]


def _is_call(span: Span) -> bool:
    kinds = (convention.kind(span) for convention in CONVENTIONS)
    return next(filter(None, kinds), Kind.OTHER) is not Kind.OTHER


def _is_blank(item: TraceFragment | SessionIdCandidate) -> bool:
    """Whether ``item`` has only a span's ids and times. Most do, and need no second parse."""
    if isinstance(item, SessionIdCandidate):
        return item.rank == TRACE_ID_RANK
    step = item.body
    return not item.candidate and isinstance(step, Step) and _get_details(step) == _NO_DETAILS


def _build_outline(span: Span) -> Span:
    """Strip ``span`` to its ids, its times and the attributes that name a session."""

    def select_session_attributes(attributes: JsonObject) -> JsonObject:
        return {name: attributes[name] for name in SESSION_ATTRIBUTES if name in attributes}

    return replace(
        span,
        name="",
        attributes=select_session_attributes(span.attributes),
        resource=select_session_attributes(span.resource),
        scope="",
        events=[],
        status_message="",
    )


async def store_filtered_chunks(
    store: SpanStore, chunks: Sequence[Chunk], schedule: Schedule
) -> None:
    """Store ``chunks``, except for the records that a tombstone covers."""
    while chunks:
        rejected = await store.store_chunks(chunks, schedule)
        filtered = [await asyncio.to_thread(_filter_chunk, *pair) for pair in rejected]
        chunks = [chunk for chunk in filtered if chunk]


def _filter_chunk(chunk: Chunk, tombstone: Tombstone) -> Chunk | None:
    if not chunk.group.startswith("trace "):
        # Log records outside any trace are grouped by session id, which a new conversation may use.
        records = [
            record
            for record in unpack_chunk(chunk.data)[1]
            if (record.start if isinstance(record, Span) else record.time) * 1000
            > tombstone.forgotten_at
        ]
    elif tombstone.retained_hashes:
        records = _select_other_sessions(chunk, tombstone)
    else:
        return None
    filtered = pack_chunk(chunk.group, records)
    return filtered and replace(filtered, filtered_at=tombstone.forgotten_at)


def _select_other_sessions(chunk: Chunk, tombstone: Tombstone) -> list[TelemetryRecord]:
    """Return the records of a shared trace that are known to belong to another session."""
    entries = [
        (record, [item for item in items if isinstance(item, TraceFragment)])
        for record, items in read_records(chunk.data)
    ]
    fragments_by_key = {
        fragment.key: fragment for _, fragments in entries for fragment in fragments
    }
    erased, retained = set(tombstone.erased_hashes), set(tombstone.retained_hashes)
    # For each span key: True if it is another session's, False if forgotten, None if unknown.
    retention_by_key: dict[str, bool | None] = {}

    def is_retained(key: str) -> bool:
        path: list[str] = []
        while key not in retention_by_key:
            key_hash = hash_key(key)
            retention_by_key[key] = (
                False if key_hash in erased else True if key_hash in retained else None
            )
            if retention_by_key[key] is None and key in fragments_by_key:
                path.append(key)
                key = fragments_by_key[key].parent
        should_retain = retention_by_key[key]
        # As in grouping, the outermost span that names a session decides for its descendants.
        for descendant in reversed(path):
            if should_retain is None and (candidate := fragments_by_key[descendant].candidate):
                should_retain = hash_key(candidate.session) not in erased
            retention_by_key[descendant] = should_retain
        return bool(should_retain)

    return [
        record
        for record, fragments in entries
        if fragments and all(is_retained(fragment.key) for fragment in fragments)
    ]
