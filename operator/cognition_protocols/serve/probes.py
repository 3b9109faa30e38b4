"""Liveness and readiness probes. Neither requires a token."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, Request
from starlette.responses import PlainTextResponse, Response

from cognition_protocols.base.errors import Error
from cognition_protocols.queries.repository import ResultRepository
from cognition_protocols.runtime import monitoring
from cognition_protocols.runtime.retry import OutageLogger
from cognition_protocols.runtime.shutdown import run_background_tasks
from cognition_protocols.serve.requests import RepositoryDependency, build_problem_response

logger = logging.getLogger(__name__)

PROBE_PATHS = ("/healthz", "/readyz")
_NOT_READY = "sessions are temporarily unavailable"
_CHECK_SECONDS, _RETRY_SECONDS = 5, 0.5

router = APIRouter(include_in_schema=False)


@router.get("/healthz")
async def check_liveness(request: Request) -> Response:
    if error_message := request.app.state.get_liveness_error():
        return build_problem_response(503, error_message)
    return PlainTextResponse("ok\n")


@router.get("/readyz")
async def check_readiness(repository: RepositoryDependency) -> Response:
    try:
        await repository.check()
    except Error:
        # The probe is unauthenticated, so omit the cause, which contains the graph's address.
        return build_problem_response(503, _NOT_READY)
    return PlainTextResponse("ok\n")


@asynccontextmanager
async def monitor_repository(
    repository: ResultRepository, alive: monitoring.Probe
) -> AsyncIterator[None]:
    """Log repository outages, and serve the monitoring endpoint that all processes have."""
    outage = OutageLogger(logger, "reading sessions")
    error_message: str | None = _NOT_READY

    async def poll_repository() -> None:
        nonlocal error_message
        while True:
            try:
                await repository.check()
                error_message = None
                outage.record_recovery()
            except Error as error:
                error_message = _NOT_READY
                if not repository.paths:
                    outage.record_failure(error)
            await asyncio.sleep(
                _RETRY_SECONDS if error_message and repository.paths else _CHECK_SECONDS
            )

    try:
        await repository.check()
    except Error as error:
        # Fail at startup on a rejected password. Later it is retried, since it may be rotating.
        if error.permanent:
            raise
    async with (
        run_background_tasks(poll_repository()),
        monitoring.serve_endpoints(liveness_probe=alive, readiness_probe=lambda: error_message),
    ):
        yield
