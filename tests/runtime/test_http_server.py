"""The HTTP server of the probes and the intake."""

import asyncio
import signal
import socket
import ssl
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection

import pytest
from starlette.responses import Response

from cognition_protocols.base.settings import MIB
from cognition_protocols.runtime import monitoring
from cognition_protocols.runtime.http_server import discard_unread_body, serve_app
from cognition_protocols.sandbox.loopback import HOST
from tests.support.certificates import write_self_signed_certificate


async def send_request(port, path, method="GET", body=None):
    def exchange():
        with closing(HTTPConnection(HOST, port)) as connection:
            connection.request(method, path, body, {"Connection": "close"})
            response = connection.getresponse()
            return response.status, response.read().decode()

    return await asyncio.to_thread(exchange)


@pytest.fixture
def listener():
    with socket.create_server((HOST, 0)) as listener:
        yield listener


async def test_a_client_that_is_still_sending_receives_an_early_response(listener):
    port = listener.getsockname()[1]
    app = discard_unread_body(Response("too large", 413))
    async with serve_app(app, [listener], drain_seconds=1):
        assert await send_request(port, "/", "POST", bytes(32 * MIB)) == (413, "too large")


async def test_a_request_in_progress_finishes_at_shutdown(listener):
    started = asyncio.Event()

    async def respond_slowly(*arguments):
        started.set()
        await asyncio.sleep(0.5)
        await Response("done")(*arguments)

    handler = signal.getsignal(signal.SIGTERM)
    async with serve_app(respond_slowly, [listener], drain_seconds=60):
        request = asyncio.create_task(send_request(listener.getsockname()[1], "/"))
        await started.wait()
        assert signal.getsignal(signal.SIGTERM) == handler
    assert await request == (200, "done")


async def test_an_idle_tls_client_does_not_delay_shutdown(listener, tmp_path, caplog):
    chain, key = write_self_signed_certificate(tmp_path / "tls")
    server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server_context.load_cert_chain(chain, key)
    client_context = ssl.create_default_context(cafile=chain)
    with closing(HTTPSConnection(*listener.getsockname(), context=client_context)) as client:
        async with serve_app(Response(), [listener], drain_seconds=20, tls_context=server_context):
            await asyncio.to_thread(client.request, "GET", "/")
            assert (await asyncio.to_thread(client.getresponse)).status == 200
    assert "timeout graceful shutdown exceeded" not in caplog.text


async def test_the_probes_and_metrics_are_served(listener, monkeypatch):
    port = listener.getsockname()[1]
    listener.close()
    monkeypatch.setenv("COGNITION_PROTOCOLS_MONITORING_ADDRESS", f"{HOST}:{port}")
    async with monitoring.serve_endpoints(readiness_probe=lambda: "not connected"):
        assert await send_request(port, "/healthz") == (200, "ok\n")
        assert await send_request(port, "/readyz") == (503, "not connected\n")
        assert "cognition_protocols_leader" in (await send_request(port, "/metrics"))[1]
        assert (await send_request(port, "/other"))[0] == 404
