"""Receives OTLP requests on any transport: authenticates, decodes, limits and stores them.

A request's records are stored before the response is sent.

Records and fields are limited before a request is decoded. An empty span takes two bytes on the
wire and hundreds in memory, so a limit on bytes does not bound the work.
"""

import asyncio
import io
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import partial
from http import HTTPStatus
from typing import cast

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message
from google.rpc import code_pb2, error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from prometheus_client import Counter

from cognition_protocols.base.errors import DependencyError, Error, InputError
from cognition_protocols.base.masking import MaskingSettings
from cognition_protocols.intake.chunks import ChunkPacker, TelemetryRecord, store_filtered_chunks
from cognition_protocols.intake.settings import IntakeSettings
from cognition_protocols.runtime.auth import BearerToken, verify_bearer_token
from cognition_protocols.runtime.retry import OutageLogger
from cognition_protocols.storage.interface import SpanStore
from cognition_protocols.storage.model import Chunk, Schedule
from cognition_protocols.traces.json_stream import DocumentReader
from cognition_protocols.traces.spans.containers import otlp, otlp_protobuf

# The Node SDK tries five times within 10 s, so a shorter wait would make it give up sooner.
RETRY_AFTER_SECONDS = 2


class OtlpErrorCause(Enum):
    """Why a request fails, as the HTTP status and gRPC code that the OTLP specification gives."""

    BAD_DATA = HTTPStatus.BAD_REQUEST, code_pb2.INVALID_ARGUMENT
    UNAUTHENTICATED = HTTPStatus.UNAUTHORIZED, code_pb2.UNAUTHENTICATED
    NOT_FOUND = HTTPStatus.NOT_FOUND, code_pb2.UNIMPLEMENTED
    WRONG_METHOD = HTTPStatus.METHOD_NOT_ALLOWED, code_pb2.UNIMPLEMENTED
    TOO_LARGE = HTTPStatus.REQUEST_ENTITY_TOO_LARGE, code_pb2.RESOURCE_EXHAUSTED
    WRONG_MEDIA = HTTPStatus.UNSUPPORTED_MEDIA_TYPE, code_pb2.INVALID_ARGUMENT
    INTERNAL = HTTPStatus.INTERNAL_SERVER_ERROR, code_pb2.INTERNAL
    #: The only cause that senders retry. Not 429, which older Python SDKs do not retry.
    UNAVAILABLE = HTTPStatus.SERVICE_UNAVAILABLE, code_pb2.UNAVAILABLE


class OtlpError(Error):
    def __init__(self, cause: OtlpErrorCause, message: str) -> None:
        super().__init__(message)
        self.cause = cause
        self.http_status, self.grpc_code = cause.value

    @property
    def status(self) -> status_pb2.Status:
        status = status_pb2.Status(code=self.grpc_code, message=str(self))
        if self.cause is OtlpErrorCause.UNAVAILABLE:
            delay = {"seconds": RETRY_AFTER_SECONDS}
            status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=delay))
        elif self.cause is OtlpErrorCause.BAD_DATA:
            violations = [{"description": str(self)}]
            status.details.add().Pack(error_details_pb2.BadRequest(field_violations=violations))
        return status


#: The fields allowed in a request, per record allowed. An attribute has four in protobuf.
_FIELDS_PER_RECORD = 100
_RECORD_TYPES = ("Span", "LogRecord")
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')


def check_record_count(record_count: int, max_records: int) -> None:
    if record_count > max_records:
        raise _make_limit_error(f"{max_records:,} spans or log records")


def check_json(body: bytes, max_records: int) -> None:
    """Reject a ``body`` with too many values. Its records are counted later, during parsing."""
    max_fields = max_records * _FIELDS_PER_RECORD
    if body.count(b",") > max_fields and _JSON_STRING.sub(b"", body).count(b",") > max_fields:
        raise _make_limit_error(f"{max_fields:,} fields")


def check_protobuf(body: bytes, request_type: Descriptor, max_records: int) -> None:
    """Walk the wire format, and stop at the first record or field over the limit."""
    max_fields = max_records * _FIELDS_PER_RECORD
    # A field takes at least two bytes, so a shorter body cannot have too many.
    enters_records = len(body) > 2 * max_fields
    record_count = field_count = position = 0
    open_messages = [(request_type, len(body))]
    while open_messages:
        message_type, end = open_messages[-1]
        if position >= end:
            open_messages.pop()
            continue
        if (field_count := field_count + 1) > max_fields:
            raise _make_limit_error(f"{max_fields:,} fields")
        tag, position = _read_varint(body, position)
        if (wire_type := tag & 7) in _FIXED_SIZES:
            position += _FIXED_SIZES[wire_type]
        elif wire_type == _VARINT:
            _, position = _read_varint(body, position)
        elif wire_type == _LENGTH_DELIMITED:
            length, position = _read_varint(body, position)
            field = message_type.fields_by_number.get(tag >> 3)
            child_type = field.message_type if field else None
            if is_record := child_type is not None and child_type.name in _RECORD_TYPES:
                check_record_count(record_count := record_count + 1, max_records)
            if child_type is not None and (enters_records or not is_record):
                open_messages.append((child_type, position + length))
            else:
                position += length
        else:
            raise DecodeError(f"unsupported wire type {wire_type}")


def _read_varint(body: bytes, position: int) -> tuple[int, int]:
    """Return the value at ``position``, and the position after it."""
    value = 0
    for index, byte in enumerate(body[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError("truncated varint")


def _make_limit_error(limit: str) -> OtlpError:
    return OtlpError(
        OtlpErrorCause.TOO_LARGE,
        f"the request has more than {limit}; send smaller batches, "
        "or raise COGNITION_PROTOCOLS_MAX_REQUEST_RECORDS",
    )


@dataclass(frozen=True)
class Signal:
    """Parses the requests, and builds the responses, of one of OTLP's three signals."""

    name: str
    service: str
    request_type: type[Message]
    response_type: Callable[..., Message]
    #: The field of ``partial_success`` that holds the number of rejected items.
    rejected_field: str

    def parse_protobuf(self, body: bytes, max_records: int) -> Iterable[TelemetryRecord]:
        try:
            check_protobuf(body, cast(Descriptor, self.request_type.DESCRIPTOR), max_records)
            return otlp_protobuf.parse_records(self.request_type.FromString(body))
        except DecodeError:
            raise InputError(
                f"the body is not a valid {self.request_type.__name__} in protobuf"
            ) from None

    def parse_json(
        self, body: bytes, max_nesting: int, max_records: int
    ) -> Iterable[TelemetryRecord]:
        if not body:
            return ()
        check_json(body, max_records)
        check_count = partial(check_record_count, max_records=max_records)
        documents = DocumentReader(io.BytesIO(body), max_nesting, check_list_length=check_count)
        iterator = iter(documents)
        request = next(iterator, None)
        if (
            not isinstance(request, dict)
            or next(iterator, None) is not None
            or documents.truncated_line
        ):
            raise InputError(f"the body is not exactly one {self.request_type.__name__} in JSON")
        check_count(otlp.count_records(request))
        return otlp.parse_records(request)

    def build_response(self, rejected_count: int, error_message: str) -> Message:
        if not rejected_count:
            return self.response_type()
        return self.response_type(
            partial_success={self.rejected_field: rejected_count, "error_message": error_message}
        )


SIGNALS = (
    Signal(
        "traces",
        traces.DESCRIPTOR.services_by_name["TraceService"].full_name,
        traces.ExportTraceServiceRequest,
        traces.ExportTraceServiceResponse,
        "rejected_spans",
    ),
    Signal(
        "logs",
        logs.DESCRIPTOR.services_by_name["LogsService"].full_name,
        logs.ExportLogsServiceRequest,
        logs.ExportLogsServiceResponse,
        "rejected_log_records",
    ),
    # Metrics requests yield no records, so they are accepted and dropped.
    Signal(
        "metrics",
        metrics.DESCRIPTOR.services_by_name["MetricsService"].full_name,
        metrics.ExportMetricsServiceRequest,
        metrics.ExportMetricsServiceResponse,
        "rejected_data_points",
    ),
)


logger = logging.getLogger(__name__)


REQUESTS = Counter(
    "cognition_protocols_intake_requests", "OTLP requests, by outcome.", ["signal", "outcome"]
)
RECORDS = Counter(
    "cognition_protocols_intake_records", "Spans and log records.", ["signal", "outcome"]
)

#: The timeout for reading the body of a request.
READ_TIMEOUT_SECONDS = 30
_MAX_CONCURRENT_REQUESTS = 256
_MAX_CONCURRENT_WRITES = 8
_DECODER_THREADS = 4


class TokenAuthenticator:
    def __init__(self, settings: IntakeSettings) -> None:
        outage = OutageLogger(logger, "loading the token")
        self._token = BearerToken(settings.intake_token, settings.intake_token_file, outage)

    def authenticate(self, authorization: str) -> None:
        """Raise ``OtlpError`` if a token is configured and ``authorization`` does not have it."""
        token = self._token.read_token()
        if token is None:
            return
        if not token:
            raise OtlpError(
                OtlpErrorCause.UNAUTHENTICATED, "the intake has no token yet; see its log"
            )
        if not verify_bearer_token(token, authorization):
            raise OtlpError(
                OtlpErrorCause.UNAUTHENTICATED,
                "the token is missing or wrong; "
                "set OTEL_EXPORTER_OTLP_HEADERS to authorization=Bearer%20TOKEN",
            )


class Receiver:
    def __init__(self, store: SpanStore, settings: IntakeSettings, schedule: Schedule) -> None:
        self.max_bytes = settings.max_request_bytes
        self.max_records = settings.max_request_records
        # Fail at start-up: during a request, an invalid setting would be reported as bad data.
        MaskingSettings.load()
        self._store, self._schedule = store, schedule
        self._store_timeout_seconds = settings.store_timeout_seconds
        self._authenticator = TokenAuthenticator(settings)
        self._request_count = self._reserved_bytes = self._write_count = 0
        self._write_slots = asyncio.Semaphore(_MAX_CONCURRENT_WRITES)
        self._outage = OutageLogger(logger, "storing spans")
        # A request uses one thread at a time, so a slow one does not block the others.
        self._decoder = ThreadPoolExecutor(_DECODER_THREADS, "decoder")

    @contextmanager
    def admit(self, signal: Signal, authorization: str) -> Iterator[Callable[[int], None]]:
        """Admit a request, and yield a function that reserves memory for its size so far.

        Any exception in the block is raised as a ``OtlpError``.
        """
        request_bytes = 0

        def reserve_bytes(size: int) -> None:
            nonlocal request_bytes
            if size > self.max_bytes:
                raise OtlpError(
                    OtlpErrorCause.TOO_LARGE,
                    f"the request has more than {self.max_bytes:,} bytes; send smaller batches, "
                    "or raise COGNITION_PROTOCOLS_MAX_REQUEST_BYTES",
                )
            # The capacity exceeds the request limit, so that small requests cannot starve the
            # largest. Its last part is reserved for small requests, so that large ones cannot
            # starve them.
            capacity = self.max_bytes * (1.5 if size <= self.max_bytes / 16 else 1.25)
            if self._reserved_bytes - request_bytes + size > capacity:
                raise _make_saturated_error()
            self._reserved_bytes += size - request_bytes
            request_bytes = size

        self._request_count += 1
        outcome = "abandoned"
        try:
            with _translate_errors():
                self._authenticator.authenticate(authorization)
                if self._request_count > _MAX_CONCURRENT_REQUESTS:
                    raise _make_saturated_error()
                # During an outage, only one request at a time tests whether the store is back.
                if self._outage.is_failing and self._write_count and signal.name != "metrics":
                    raise _make_unavailable_error()
                yield reserve_bytes
            outcome = "accepted"
        except OtlpError as error:
            outcome = error.cause.name.lower()
            raise
        finally:
            self._request_count -= 1
            self._reserved_bytes -= request_bytes
            REQUESTS.labels(signal.name, outcome).inc()

    async def run_in_decoder[T](self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._decoder, work)

    async def export(
        self, signal: Signal, read_records: Callable[[], Iterable[TelemetryRecord]]
    ) -> Message:
        """Store the records, and respond after the last commit. A retry is idempotent."""
        packer = ChunkPacker()

        def iter_batches() -> Iterator[list[Chunk]]:
            yield from packer.iter_batches(read_records())

        batches = iter_batches()
        while batch := await self.run_in_decoder(lambda: next(batches, None)):
            await self._store_batch(batch)
        RECORDS.labels(signal.name, "accepted").inc(packer.accepted_count)
        RECORDS.labels(signal.name, "rejected").inc(packer.rejected_count)
        return signal.build_response(packer.rejected_count, packer.error_message)

    async def _store_batch(self, batch: list[Chunk]) -> None:
        self._write_count += 1
        try:
            async with asyncio.timeout(self._store_timeout_seconds), self._write_slots:
                await store_filtered_chunks(self._store, batch, self._schedule)
        except (DependencyError, TimeoutError) as error:
            self._outage.record_failure(
                str(error) or f"the store did not answer within {self._store_timeout_seconds:g} s"
            )
            raise _make_unavailable_error() from None
        finally:
            self._write_count -= 1
        self._outage.record_recovery()


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except OtlpError:
        raise
    except InputError as error:
        raise OtlpError(OtlpErrorCause.BAD_DATA, str(error)) from None
    except TimeoutError, ConnectionError:
        raise OtlpError(
            OtlpErrorCause.UNAVAILABLE,
            f"the request body was not received within {READ_TIMEOUT_SECONDS} s",
        ) from None
    except Exception:
        logger.exception("unexpected error while handling a request")
        raise OtlpError(OtlpErrorCause.INTERNAL, "internal error; see the intake's log") from None


def _make_saturated_error() -> OtlpError:
    return OtlpError(OtlpErrorCause.UNAVAILABLE, "the intake is saturated; retry later")


def _make_unavailable_error() -> OtlpError:
    # The cause names internal servers, so it is only logged.
    return OtlpError(OtlpErrorCause.UNAVAILABLE, "the store is not available; retry later")
