"""The listening sockets and uvicorn setup that the probes, the intake and ``serve`` share."""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cognition_protocols.base.errors import InputError
from cognition_protocols.runtime.shutdown import run_background_tasks

#: All IPv6 and IPv4 addresses, or all IPv4 addresses on a host without IPv6.
WILDCARD_ADDRESS = "::"

# `localhost` can resolve to ::1 even on a host that has no such address.
_ADDRESS_UNAVAILABLE_ERRNOS = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


def open_listeners(host: str, port: int, *, hint: str) -> list[socket.socket]:
    """Return a listening socket per address of ``host``. ``hint`` is appended to any error."""
    try:
        return (
            _bind_wildcard(port)
            if host.strip("[]") == WILDCARD_ADDRESS
            else _bind_host(host.strip("[]"), port)
        )
    except UnicodeError:
        cause = "not a host name"
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error.strerror)
    raise InputError(f"cannot listen on port {port} of {host} ({cause}); {hint}")


def _bind_wildcard(port: int) -> list[socket.socket]:
    # By default, asyncio binds the wildcard address as IPv6-only.
    is_dual_stack = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack else socket.AF_INET
    return [socket.create_server(("", port), family=family, dualstack_ipv6=is_dual_stack)]


def _bind_host(host: str, port: int) -> list[socket.socket]:
    sockets: list[socket.socket] = []
    errors = []
    address_infos = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, *_, (address, _, *scope) in dict.fromkeys(address_infos):
        try:
            sockets.append(socket.create_server((address, port, *scope), family=family))
            # If `port` was 0, bind the remaining addresses to the port that was assigned.
            port = sockets[0].getsockname()[1]
        except OSError as error:
            errors.append(error)
    if fatal_errors := [
        error for error in errors if error.errno not in _ADDRESS_UNAVAILABLE_ERRNOS or not sockets
    ]:
        for listener in sockets:
            listener.close()
        raise fatal_errors[0]
    return sockets


# Longer than the idle timeouts of clients and proxies. With uvicorn's 5 s, which is also the
# export interval of the OpenTelemetry SDKs, requests would race with the closing of connections.
_KEEP_ALIVE_SECONDS = 3630
_DISCARD_BODY_SECONDS = 10


def create_config(
    app: ASGIApp, *, drain_seconds: int, tls_context: ssl.SSLContext | None = None
) -> uvicorn.Config:
    """Return a config that gives active requests ``drain_seconds`` to finish at shutdown."""
    return uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
        ssl_context_factory=(lambda *_: tls_context) if tls_context else None,
    )


class _BackgroundServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the process, which stops its components in order."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        async with run_background_tasks(self._abort_idle_connections()):
            await super().shutdown(sockets)

    async def _abort_idle_connections(self) -> None:
        """An idle TLS client never confirms the close, so uvicorn would wait for its timeout."""
        while True:
            await asyncio.sleep(0.5)
            if not self.server_state.tasks:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()


@asynccontextmanager
async def serve_app(
    app: ASGIApp,
    sockets: list[socket.socket],
    *,
    drain_seconds: int,
    tls_context: ssl.SSLContext | None = None,
) -> AsyncIterator[None]:
    """Serve ``app`` on the running event loop until the block exits, then close ``sockets``."""
    config = create_config(app, drain_seconds=drain_seconds, tls_context=tls_context)
    server = _BackgroundServer(config)
    task = asyncio.create_task(server.serve(sockets))
    try:
        yield
    finally:
        server.should_exit = True
        try:
            await task
        finally:
            for listener in sockets:
                listener.close()


def discard_unread_body(app: ASGIApp) -> ASGIApp:
    """Wrap ``app`` to drain the request body after an early response (needs Content-Length).

    After ``Connection: close``, uvicorn closes the socket as soon as the response is complete. A
    client that is still sending would get a connection reset instead of the status.
    """

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        has_unread_body = True

        async def receive_message() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def send_message(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and has_unread_body:
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DISCARD_BODY_SECONDS):
                        while has_unread_body:
                            await receive_message()
                message = {"type": "http.response.body"}
            await send(message)

        await app(scope, receive_message, send_message)

    return handle_request
