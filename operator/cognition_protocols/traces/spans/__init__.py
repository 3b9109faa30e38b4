"""Read OpenTelemetry traces.

A container module parses an export format into spans, a convention interprets their attributes, and
`assembly` reduces the spans of a session to its calls.
"""

import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from cognition_protocols.session import Session
from cognition_protocols.session.payloads import JsonObject
from cognition_protocols.traces.fragments import SessionIdCandidate, TraceFormat, TraceFragment
from cognition_protocols.traces.spans.containers import detect_container
from cognition_protocols.traces.values import hash_json
lazy from cognition_protocols.traces.spans.assembly import assemble_session
lazy from cognition_protocols.traces.spans.model import Log, Span
lazy from cognition_protocols.traces.spans.records import TRACE_ID_RANK, split_record


class SpanFormat(TraceFormat):
    accepts_spilled_lists = True
    allows_batching = True

    def __init__(self) -> None:
        #: The group for the file's spans that have no trace id, and the hashes of those spans.
        self._untraced_group = uuid.uuid4().hex
        self._hashes: set[str] = set()

    def can_parse(self, document: JsonObject) -> bool:
        return detect_container(document) is not None

    def split(self, document: JsonObject) -> Iterator[TraceFragment | SessionIdCandidate]:
        container = detect_container(document)
        return self.split_records(container(document) if container else ())

    def split_records(
        self, records: Iterable[Span | Log]
    ) -> Iterator[TraceFragment | SessionIdCandidate]:
        for record in records:
            if isinstance(record, Span) and not record.trace:
                yield from split_record(record, self._untraced_group)
                self._hashes.add(hash_json([record.id, record.start, record.attributes]))
            else:
                yield from split_record(record)

    def finish(self) -> Iterator[SessionIdCandidate]:
        if hashes := sorted(self._hashes):
            yield SessionIdCandidate(self._untraced_group, hash_json(hashes), TRACE_ID_RANK)

    @staticmethod
    def assemble(session_id: str, bodies: list[Any]) -> Session:
        return assemble_session(session_id, bodies)
