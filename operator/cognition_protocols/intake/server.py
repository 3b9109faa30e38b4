"""The intake process: two OTLP servers, and the background tasks that all replicas share."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from cognition_protocols.base.errors import DependencyError, GraphUnavailable
from cognition_protocols.base.settings import Limits
from cognition_protocols.intake.builder import AnalysisRequester, SessionBuilder
from cognition_protocols.intake.http import serve_http
from cognition_protocols.intake.receiver import Receiver
from cognition_protocols.intake.settings import IntakeSettings, ResultSettings
from cognition_protocols.intake.tls import Certificate
from cognition_protocols.runtime import monitoring
from cognition_protocols.runtime.http_server import open_listeners
from cognition_protocols.runtime.retry import OutageLogger
from cognition_protocols.runtime.shutdown import handle_shutdown_signals, run_background_tasks
from cognition_protocols.storage.interface import SpanStore, Store, StoreFactory
from cognition_protocols.storage.model import Schedule
lazy from cognition_protocols.intake.export import send_results
lazy from cognition_protocols.intake.grpc import serve_grpc
lazy from cognition_protocols.kube.managed.requests import open_resource_analyses
lazy from cognition_protocols.messaging.intake import open_queued_analyses

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 25
_WARM_UP_SECONDS = 60
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


async def expire_periodically(store: SpanStore, keep_seconds: float) -> None:
    """Periodically delete received content that is older than ``keep_seconds``."""
    outage = OutageLogger(logger, "deleting old content")
    while True:
        try:
            # Run both in each round, so that a backlog of one does not delay the other.
            while any(
                [await store.expire_chunks(keep_seconds), await store.expire_calls(keep_seconds)]
            ):
                pass
            outage.record_recovery()
        except DependencyError as error:
            outage.record_failure(error)
        await asyncio.sleep(min(max(keep_seconds / 10, 0.1), 60))


def load_certificate(settings: IntakeSettings) -> Certificate | None:
    chain, key = settings.intake_tls_cert_file, settings.intake_tls_key_file
    return Certificate(chain, key) if chain and key else None


@asynccontextmanager
async def receive_otlp(
    store: SpanStore,
    analyses: AnalysisRequester,
    settings: IntakeSettings,
    listeners: list[socket.socket],
    certificate: Certificate | None,
) -> AsyncIterator[Receiver]:
    """Serve OTLP/HTTP, and build, export and expire sessions, until the block ends."""
    limits, result_settings, host = Limits.load(), ResultSettings.load(), settings.intake_host
    if host not in _LOOPBACK and not (settings.intake_token or settings.intake_token_file):
        logger.warning(
            "the intake on %s accepts unauthenticated requests; set "
            "COGNITION_PROTOCOLS_INTAKE_TOKEN",
            host,
        )
    schedule = Schedule(settings.quiet_seconds, settings.refresh_seconds)
    sends_results = bool(result_settings.results_endpoint)
    receiver = Receiver(store, settings, schedule)
    async with (
        run_background_tasks(
            SessionBuilder(store, analyses, limits, schedule, sends_results=sends_results).run(),
            *([send_results(store, result_settings)] if sends_results else []),
            expire_periodically(store, settings.keep_seconds),
            *([certificate.reload_periodically()] if certificate else []),
        ),
        serve_http(receiver, listeners, certificate, limits.max_nesting),
    ):
        yield receiver


async def run_intake(
    create_store: StoreFactory,
    settings: IntakeSettings,
    namespaces: Sequence[str],
    *,
    all_namespaces: bool,
    queue: bool,
) -> None:
    """Run until a signal. Analyses are requested with resources or, if ``queue``, messages."""
    host, certificate = settings.intake_host, load_certificate(settings)
    http_port, grpc_port = settings.intake_http_port, settings.intake_grpc_port
    # Fail on an invalid setting before connecting to any server.
    Limits.load()
    ResultSettings.load()
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        store = await enter(create_store())
        await _prepare_store(store)
        analyses: AnalysisRequester
        if queue:
            analyses = await enter(open_queued_analyses())
        else:
            analyses = await enter(
                open_resource_analyses(namespaces, all_namespaces=all_namespaces)
            )

        stop = await enter(handle_shutdown_signals(_DRAIN_SECONDS))
        listeners = open_listeners(host, http_port, hint="change --host or --http-port")
        receiver = await enter(receive_otlp(store, analyses, settings, listeners, certificate))
        await enter(serve_grpc(receiver, host, grpc_port, certificate))
        # Ready even while the store is down, so that senders get a retryable error.
        await enter(monitoring.serve_endpoints(liveness_probe=lambda: analyses.liveness_error))
        logger.info(
            "listening for OTLP on %s: HTTP on port %d, gRPC on %d", host, http_port, grpc_port
        )
        await stop.wait()


async def _prepare_store(store: Store) -> None:
    """Warm up ``store``. An outage is tolerated, but a permanent error means invalid settings."""
    try:
        await store.check(writable=True)
    except GraphUnavailable as error:
        if error.permanent:
            raise
    else:
        with suppress(DependencyError, TimeoutError):
            async with asyncio.timeout(_WARM_UP_SECONDS):
                await store.warm_up()
