"""The OTLP/HTTP server."""

import asyncio
import gzip
import io
import socket
import zlib
from collections.abc import AsyncIterator, Callable
from compression import zstd
from contextlib import asynccontextmanager
from functools import partial

from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cognition_protocols.base.errors import InputError
from cognition_protocols.intake.receiver import (
    READ_TIMEOUT_SECONDS,
    RETRY_AFTER_SECONDS,
    SIGNALS,
    OtlpError,
    OtlpErrorCause,
    Receiver,
)
from cognition_protocols.intake.tls import Certificate
from cognition_protocols.runtime.http_server import discard_unread_body, serve_app

_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_SIGNAL_BY_PATH = {f"/v1/{signal.name}": signal for signal in SIGNALS}
_ERROR_HEADERS = {
    OtlpErrorCause.UNAVAILABLE: {"Retry-After": str(RETRY_AFTER_SECONDS)},
    OtlpErrorCause.UNAUTHENTICATED: {"WWW-Authenticate": "Bearer"},
    OtlpErrorCause.WRONG_METHOD: {"Allow": "POST"},
}


@asynccontextmanager
async def serve_http(
    receiver: Receiver,
    listeners: list[socket.socket],
    certificate: Certificate | None,
    max_nesting: int,
) -> AsyncIterator[None]:
    """Serve until the block ends, and then wait for the requests in progress."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response = _build_response(
                request, await _handle_export(receiver, request, max_nesting)
            )
        except OtlpError as error:
            response = _build_response(request, error.status, error.http_status)
            response.headers.update(_ERROR_HEADERS.get(error.cause, {}))
        await response(scope, receive, send)

    async with serve_app(
        discard_unread_body(handle_request),
        listeners,
        drain_seconds=10,
        tls_context=certificate.context if certificate else None,
    ):
        yield


async def _handle_export(receiver: Receiver, request: Request, max_nesting: int) -> Message:
    if not (signal := _SIGNAL_BY_PATH.get(request.scope["path"])):
        raise OtlpError(
            OtlpErrorCause.NOT_FOUND, f"not found; valid paths are {', '.join(_SIGNAL_BY_PATH)}"
        )
    if request.method != "POST":
        raise OtlpError(OtlpErrorCause.WRONG_METHOD, "method not allowed; OTLP requires POST")
    with receiver.admit(signal, request.headers.get("Authorization", "")) as reserve_bytes:
        if _get_media_type(request) not in (_JSON, _PROTOBUF):
            raise OtlpError(
                OtlpErrorCause.WRONG_MEDIA, f"Content-Type must be {_PROTOBUF} or {_JSON}"
            )
        encoding = request.headers.get("Content-Encoding", "").lower()
        if encoding not in ("", "identity", *_DECOMPRESSORS):
            raise OtlpError(
                OtlpErrorCause.WRONG_MEDIA,
                f"unsupported Content-Encoding; expected one of {', '.join(_DECOMPRESSORS)}",
            )
        body = await _read_body(request, reserve_bytes)
        if encoding in _DECOMPRESSORS:
            body = await receiver.run_in_decoder(
                partial(_decompress_body, encoding, body, receiver.max_bytes + 1)
            )
            reserve_bytes(len(body))
        if _get_media_type(request) == _JSON:
            read_records = partial(signal.parse_json, body, max_nesting, receiver.max_records)
        else:
            read_records = partial(signal.parse_protobuf, body, receiver.max_records)
        return await receiver.export(signal, read_records)


async def _read_body(request: Request, reserve_bytes: Callable[[int], None]) -> bytes:
    content_length = int(request.headers.get("Content-Length", 0))
    reserve_bytes(content_length)
    body = io.BytesIO()
    try:
        async with asyncio.timeout(READ_TIMEOUT_SECONDS):
            async for data in request.stream():
                body.write(data)
                reserve_bytes(max(content_length, body.tell()))
    except ClientDisconnect:
        raise ConnectionResetError from None
    return body.getvalue()


def _get_media_type(request: Request) -> str:
    return request.headers.get("Content-Type", "").partition(";")[0].strip().lower()


def _inflate_body(body: bytes, max_bytes: int) -> bytes:
    """Decompress HTTP's deflate, which is zlib's format. Some clients omit the zlib header."""
    has_header = len(body) > 1 and body[0] & 0x0F == 8 and int.from_bytes(body[:2]) % 31 == 0
    decompressor = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
    data = decompressor.decompress(body, max_bytes)
    if len(data) < max_bytes and not decompressor.eof:
        raise EOFError("the stream is truncated")
    if decompressor.unused_data:
        raise zlib.error("data follows the end of the stream")
    return data


#: By Content-Encoding: a function that returns at most the given number of decompressed bytes.
_DECOMPRESSORS: dict[str, Callable[[bytes, int], bytes]] = {
    "gzip": lambda body, max_bytes: gzip.GzipFile(fileobj=io.BytesIO(body)).read(max_bytes),
    "deflate": _inflate_body,
    "zstd": lambda body, max_bytes: zstd.ZstdFile(io.BytesIO(body)).read(max_bytes),
}


def _decompress_body(encoding: str, body: bytes, max_bytes: int) -> bytes:
    try:
        return _DECOMPRESSORS[encoding](body, max_bytes)
    except (gzip.BadGzipFile, EOFError, zlib.error, zstd.ZstdError) as error:
        raise InputError(f"the body is not valid {encoding}: {error}") from None


def _build_response(request: Request, message: Message, status: int = 200) -> Response:
    if _get_media_type(request) == _JSON:
        body = MessageToJson(message, indent=None).encode()
        return Response(body, status, media_type=_JSON)
    return Response(message.SerializeToString(), status, media_type=_PROTOBUF)
