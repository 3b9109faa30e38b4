"""The OTLP/gRPC server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc

from cognition_protocols.base.errors import InputError
from cognition_protocols.intake.receiver import (
    READ_TIMEOUT_SECONDS,
    SIGNALS,
    OtlpError,
    Receiver,
    Signal,
)
from cognition_protocols.intake.tls import Certificate

_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}
# A message's size is only known once it is in memory.
_MAX_CONCURRENT_READS = 4
_PREEMPTION_SECONDS = 2.0


class _ReadSlots:
    """Limits concurrent reads, and preempts stalled ones so that they cannot block other senders.

    A call that has waited ``_PREEMPTION_SECONDS`` ends the oldest read that has run as long.
    That read's sender gets ``UNAVAILABLE``, and retries.
    """

    def __init__(self) -> None:
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_READS)
        #: The start time of each read, oldest first.
        self._start_times: dict[asyncio.Timeout, float] = {}

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[None]:
        """Raise ``TimeoutError`` after ``READ_TIMEOUT_SECONDS``, or when the read is preempted."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def preempt_and_reschedule() -> None:
            nonlocal timer
            self._preempt_oldest(loop.time())
            timer = loop.call_later(_PREEMPTION_SECONDS, preempt_and_reschedule)

        timer = loop.call_later(_PREEMPTION_SECONDS, preempt_and_reschedule)
        try:
            async with asyncio.timeout(READ_TIMEOUT_SECONDS) as timeout, self._semaphore:
                timer.cancel()
                self._start_times[timeout] = loop.time()
                try:
                    yield
                finally:
                    self._start_times.pop(timeout, None)
        finally:
            timer.cancel()

    def _preempt_oldest(self, now: float) -> None:
        for timeout, start_time in self._start_times.items():
            if now - start_time >= _PREEMPTION_SECONDS and not timeout.expired():
                del self._start_times[timeout]
                timeout.reschedule(now)
                return


@asynccontextmanager
async def serve_grpc(
    receiver: Receiver, host: str, port: int, certificate: Certificate | None
) -> AsyncIterator[None]:
    """Serve until the block ends, and then wait for the requests in progress."""
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", receiver.max_bytes),
            # Otherwise a second program on the port would silently get a share of the spans.
            ("grpc.so_reuseport", 0),
            # Senders keep their connection indefinitely, and would never reach a new replica.
            ("grpc.max_connection_age_ms", 300_000),
        ]
    )
    read_slots = _ReadSlots()
    for signal in SIGNALS:
        # On the wire, a unary call is a stream of one message. A stream can be rejected unread.
        handler: grpc.RpcMethodHandler[bytes, bytes]
        handler = grpc.stream_unary_rpc_method_handler(
            partial(_handle_export, receiver, signal, read_slots)
        )
        service = grpc.method_handlers_generic_handler(signal.service, {"Export": handler})
        server.add_generic_rpc_handlers([service])
    address = f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        if certificate:
            server.add_secure_port(address, _create_credentials(certificate))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise InputError(
            f"cannot listen on port {port} of {host}; change --host or --grpc-port"
        ) from None
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace=10)


async def _handle_export(
    receiver: Receiver,
    signal: Signal,
    read_slots: _ReadSlots,
    _: object,
    context: grpc.aio.ServicerContext[Any, Any],
) -> bytes:
    metadata = {item[0]: item[1] for item in context.invocation_metadata() or ()}
    try:
        with receiver.admit(signal, str(metadata.get("authorization", ""))) as reserve_bytes:
            async with read_slots.acquire():
                body = await context.read()
            if not isinstance(body, bytes):
                # If the message was too large, gRPC has already sent that error to the sender.
                raise InputError("the gRPC call has no readable request message")
            reserve_bytes(len(body))
            read_records = partial(signal.parse_protobuf, body, receiver.max_records)
            response = await receiver.export(signal, read_records)
            return response.SerializeToString()
    except OtlpError as error:
        details = (("grpc-status-details-bin", error.status.SerializeToString()),)
        try:
            await context.abort(_STATUS_CODES[error.grpc_code], str(error), details)
        except grpc.aio.InternalError:
            # The call has just ended, and gRPC would log the abort as a handler error.
            raise asyncio.CancelledError from None


def _create_credentials(certificate: Certificate) -> grpc.ServerCredentials:
    current_pair = certificate.pair

    def fetch_renewed_configuration() -> grpc.ServerCertificateConfiguration | None:
        nonlocal current_pair
        if current_pair is certificate.pair:
            return None
        current_pair = certificate.pair
        return grpc.ssl_server_certificate_configuration([current_pair])

    initial_configuration = grpc.ssl_server_certificate_configuration([current_pair])
    return grpc.dynamic_ssl_server_credentials(initial_configuration, fetch_renewed_configuration)  # type: ignore[arg-type]
