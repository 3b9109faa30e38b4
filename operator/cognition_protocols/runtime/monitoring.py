"""The probes and Prometheus metrics that the operator, the bridge and the direct worker share.

No label takes its value from a session, so the number of series does not grow with use.
"""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Literal, get_args

from prometheus_client import Counter, Gauge, Histogram, make_asgi_app
from pydantic import Field, field_validator
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from cognition_protocols.base.settings import Settings
from cognition_protocols.runtime.http_server import open_listeners, serve_app

logger = logging.getLogger(__name__)

#: Returns an error message, or ``None`` if the check passes.
Probe = Callable[[], str | None]
AnalysisOutcome = Literal["succeeded", "failed"]

ANALYSES = Counter("cognition_protocols_analyses", "Completed analyses, by outcome.", ["outcome"])
RETRIES = Counter(
    "cognition_protocols_retries", "Failed attempts that will be retried.", ["reason"]
)
STAGE_SECONDS = Histogram(
    "cognition_protocols_stage_duration_seconds",
    "Duration of each analysis stage.",
    ["stage"],
    buckets=(0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600),
)
QUEUE_DEPTH = Gauge("cognition_protocols_queue_depth", "Analyses waiting in the work queue.")
IN_PROGRESS = Gauge("cognition_protocols_analyses_in_progress", "Attempts that are running.")
DEAD_LETTERS = Counter(
    "cognition_protocols_dead_letters", "Messages sent to the dead queue.", ["reason"]
)
PROTOCOLS_SEEN = Counter(
    "cognition_protocols_protocols_seen",
    "Successful analyses in which a protocol was enabled, or activated.",
    ["protocol", "state"],
)
JUDGE_TOKENS = Counter("cognition_protocols_judge_tokens", "Tokens spent on the judge.", ["kind"])
JUDGE_DOLLARS = Counter(
    "cognition_protocols_judge_dollars", "Cost in USD of judge calls whose price is known."
)
LEADER = Gauge("cognition_protocols_leader", "1 while this operator is the leader.")
REANALYSIS_PENDING = Gauge(
    "cognition_protocols_reanalysis_pending_sessions",
    "The stale sessions that this operator still has to reanalyse for a protocol.",
    ["protocol"],
)
# Prometheus sets the label `namespace` to that of the operator's pod.
MONITOR_PASSED = Gauge(
    "cognition_protocols_monitor_passed",
    "1 for the status that a ProtocolMonitor's Passed condition has, and 0 for the other two.",
    ["monitor_namespace", "monitor", "status"],
)
MONITOR_VALUE = Gauge(
    "cognition_protocols_monitor_value",
    "The mean of an objective's measure, if it is known.",
    ["monitor_namespace", "monitor", "measure"],
)

# A series that first appears at 1 shows no increase, and an alert would miss the first failure.
for _outcome in get_args(AnalysisOutcome):
    ANALYSES.labels(_outcome)


class MonitoringSettings(Settings):
    """Probes and metrics."""

    monitoring_address: str | None = Field(
        None,
        description="`host:port` that serves `/metrics`, `/healthz` and `/readyz`. Off if unset. "
        "`[::]:8080` is every IPv6 and IPv4 address.",
    )

    @field_validator("monitoring_address")
    @classmethod
    def _validate_address(cls, address: str | None) -> str | None:
        if address is not None:
            host, _, port = address.rpartition(":")
            if not (host and port.isdecimal() and int(port) < 1 << 16):
                raise ValueError("must be host:port, as in 127.0.0.1:8080")
        return address


def observe_stage(stage: str, seconds: float) -> None:
    """Record the duration of ``stage``. This is the observer for ``Pipeline.run``."""
    STAGE_SECONDS.labels(stage).observe(seconds)


@asynccontextmanager
async def serve_endpoints(
    *, liveness_probe: Probe = lambda: None, readiness_probe: Probe = lambda: None
) -> AsyncIterator[None]:
    """Serve probes and metrics on the caller's event loop, so that a blocked loop fails them."""
    address = MonitoringSettings.load().monitoring_address
    if address is None:
        yield
        return

    probes, metrics_app = {"/healthz": liveness_probe, "/readyz": readiness_probe}, make_asgi_app()

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/metrics":
            app = metrics_app
        elif probe := probes.get(scope["path"]):
            error_message = probe()
            app = PlainTextResponse(f"{error_message or 'ok'}\n", 503 if error_message else 200)
        else:
            app = PlainTextResponse(
                "not found; valid paths are /healthz, /readyz and /metrics\n", 404
            )
        await app(scope, receive, send)

    host, _, port = address.rpartition(":")
    sockets = open_listeners(host, int(port), hint="change COGNITION_PROTOCOLS_MONITORING_ADDRESS")
    async with serve_app(handle_request, sockets, drain_seconds=1):
        logger.info("serving probes and metrics on %s", address)
        yield
