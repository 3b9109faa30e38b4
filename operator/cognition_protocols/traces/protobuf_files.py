"""Read OTLP protobuf from a file, one span or log record at a time.

A file contains one export request, several concatenated requests, or requests with a 4-byte length
prefix, as the Collector's file exporter writes them. Protobuf parses only whole messages, so the
three levels around the records are parsed here. Traces, logs and metrics use the same field
numbers: field 1 is a level's resource or scope, and field 2 lists its children.
"""

import os
from collections.abc import Iterator
from typing import IO

lazy from google.protobuf.message import DecodeError
lazy from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
lazy from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
lazy from opentelemetry.proto.resource.v1.resource_pb2 import Resource
lazy from opentelemetry.proto.trace.v1 import trace_pb2

from cognition_protocols.base.errors import InputError
from cognition_protocols.traces.files import build_size_error
lazy from cognition_protocols.traces.spans.containers.otlp_protobuf import (
    parse_attributes,
    parse_log,
    parse_span,
)
lazy from cognition_protocols.traces.spans.model import Log, Span

_LENGTH_PREFIX_SIZE = 4
_FIELD_1_TAG, _FIELD_2_TAG = 0x0A, 0x12
_SPAN_START, _METRIC_NAME = 0x39, _FIELD_1_TAG
_ID_SIZES = (16, 8)
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def is_protobuf(head: bytes) -> bool:
    """Detect protobuf. Field 1's tag is a newline, as JSON may start, but no text has field 2's."""
    return _FIELD_2_TAG in head and (head[0] == _FIELD_1_TAG or _has_length_prefix(head))


def _has_length_prefix(head: bytes) -> bool:
    # An empty request consists of only its length prefix.
    while head.startswith(bytes(_LENGTH_PREFIX_SIZE)):
        head = head[_LENGTH_PREFIX_SIZE:]
    return (
        len(head) > _LENGTH_PREFIX_SIZE
        and head[0] != _FIELD_1_TAG
        and head[_LENGTH_PREFIX_SIZE] == _FIELD_1_TAG
        and head[0] < 0x20
    )


class ProtobufFile:
    def __init__(self, stream: IO[bytes], max_record_bytes: int) -> None:
        """``stream`` must support fast seeks."""
        #: Whether the last request was skipped because it is incomplete.
        self.is_truncated = False
        self._stream = stream
        self._max_record_bytes = max_record_bytes
        self._offset = 0

    def __iter__(self) -> Iterator[Span | Log]:
        try:
            for request in self._iter_requests():
                for tag, batch in self._iter_fields(request):
                    if tag != _FIELD_1_TAG:
                        raise self._build_error("the message is not an export request")
                    yield from self._iter_records(batch)
        except DecodeError:
            raise self._build_error("a message cannot be read") from None

    def _iter_requests(self) -> Iterator[range]:
        size = self._stream.seek(0, os.SEEK_END)
        if not _has_length_prefix(self._read_range(range(1024))):
            yield range(size)
            return
        offset = 0
        while offset < size:
            end = (
                offset
                + _LENGTH_PREFIX_SIZE
                + int.from_bytes(self._read_range(range(offset, offset + _LENGTH_PREFIX_SIZE)))
            )
            if end > size:
                if not offset:
                    raise self._build_error("unexpected end of file")
                self.is_truncated = True
                return
            yield range(offset + _LENGTH_PREFIX_SIZE, end)
            offset = end

    def _iter_records(self, batch: range) -> Iterator[Span | Log]:
        resource = parse_attributes(Resource.FromString(self._read_header(batch)).attributes)
        for scoped in self._iter_children(batch):
            scope = InstrumentationScope.FromString(self._read_header(scoped)).name
            # The signal type is not encoded, so infer it from the first record's fields.
            first = next(self._iter_children(scoped), range(0))
            sizes = {tag: len(extent) for tag, extent in self._iter_fields(first)}
            records = map(self._read_range, self._iter_children(scoped))
            if _SPAN_START in sizes or (
                (sizes.get(_FIELD_1_TAG), sizes.get(_FIELD_2_TAG)) == _ID_SIZES
            ):
                yield from (
                    parse_span(trace_pb2.Span.FromString(r), resource, scope) for r in records
                )
            elif _METRIC_NAME not in sizes:
                yield from (parse_log(LogRecord.FromString(r), resource) for r in records)

    def _read_header(self, message: range) -> bytes:
        return next(
            (
                self._read_range(extent)
                for tag, extent in self._iter_fields(message)
                if tag == _FIELD_1_TAG
            ),
            b"",
        )

    def _iter_children(self, message: range) -> Iterator[range]:
        return (extent for tag, extent in self._iter_fields(message) if tag == _FIELD_2_TAG)

    def _iter_fields(self, message: range) -> Iterator[tuple[int, range]]:
        """Yield the tag of each field in ``message``, and the byte range of its value."""
        offset = message.start
        while offset < message.stop:
            self._offset = self._stream.seek(offset)
            tag = self._read_varint()
            if tag & 7 == _LENGTH_DELIMITED:
                size = self._read_varint()
            elif tag & 7 == _VARINT:
                self._read_varint()
                size = 0
            elif not (size := _FIXED_SIZES.get(tag & 7, 0)):
                raise self._build_error("a field has an unknown wire type")
            start = self._stream.tell()
            offset = start + size
            if offset > message.stop:
                raise self._build_error("unexpected end of message")
            yield tag, range(start, offset)

    def _read_varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            if not (byte := self._stream.read(1)):
                break
            number |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return number
        raise self._build_error("unexpected end of message")

    def _read_range(self, extent: range) -> bytes:
        if len(extent) > max(self._max_record_bytes, 1024):
            raise build_size_error(f"byte {extent.start:,}: one record", self._max_record_bytes)
        self._offset = self._stream.seek(extent.start)
        return self._stream.read(len(extent))

    def _build_error(self, cause: str) -> InputError:
        return InputError(f"byte {self._offset:,}: invalid OTLP protobuf: {cause}")
