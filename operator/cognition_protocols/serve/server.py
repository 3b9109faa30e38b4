"""Builds the FastAPI app, and serves it until the process receives a signal.

The ``/mcp`` route loads the MCP SDK on first use, since that is a third of start-up.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from importlib import metadata

import uvicorn
import uvloop
from fastapi import Depends, FastAPI
from fastapi.responses import JSONResponse
from starlette.routing import BaseRoute, Route
from starlette.types import Receive, Scope, Send

from cognition_protocols.base.settings import format_url_host
from cognition_protocols.queries.overview import LiveOverview
from cognition_protocols.queries.repository import MonitorCache, ResultRepository
from cognition_protocols.queries.timelines import TimelineCache
from cognition_protocols.results.monitors.spec import MonitorSpec
from cognition_protocols.runtime.child_process import tune_gc
from cognition_protocols.runtime.http_server import create_config, open_listeners
from cognition_protocols.runtime.threads import run_in_thread
from cognition_protocols.serve import api, page, probes
from cognition_protocols.serve.a2a import A2aEndpoint
from cognition_protocols.serve.api import customize_openapi, validate_query_parameters
from cognition_protocols.serve.auth import AccessMiddleware
from cognition_protocols.serve.requests import EncodedPathMiddleware, register_error_handlers
from cognition_protocols.serve.settings import ServeSettings
lazy from cognition_protocols.serve.mcp.server import McpServer


class McpEndpoint:
    """``route`` works while ``lifespan`` is active."""

    def __init__(self, repository: ResultRepository, timelines: TimelineCache) -> None:
        self.route = Route("/mcp", self)
        self._create_server = lambda: McpServer(repository, timelines)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._is_requested.set()
        route = await asyncio.shield(self._loaded_route)
        await route.handle(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._is_requested, self._loaded_route = asyncio.Event(), asyncio.Future[BaseRoute]()
        task = asyncio.create_task(self._run_server())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def _run_server(self) -> None:
        await self._is_requested.wait()
        try:
            server = await run_in_thread(self._create_server)
        except Exception as error:
            self._loaded_route.set_exception(error)
            return
        (route,) = server.create_routes()
        async with server.session_manager.run():
            self._loaded_route.set_result(route)
            await asyncio.Event().wait()


def create_app(
    repository: ResultRepository,
    settings: ServeSettings,
    monitors: Mapping[str, MonitorSpec] = frozendict(),
) -> FastAPI:
    """Create the app. It opens ``repository`` at startup and closes it at shutdown."""
    #: Contexts that stay open while the server runs. Entered in order, after the repository.
    lifespans: list[Callable[[], AbstractAsyncContextManager[object]]] = []

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with (
            repository,
            probes.monitor_repository(repository, a2a.get_liveness_error),
            AsyncExitStack() as stack,
        ):
            for create_context in lifespans:
                await stack.enter_async_context(create_context())
            yield

    app = FastAPI(
        title="cognition-protocols",
        version=metadata.version("cognition-protocols"),
        lifespan=lifespan,
        # This also omits both documentation pages, which load their scripts from a CDN.
        openapi_url=None,
        redirect_slashes=False,
        dependencies=[Depends(validate_query_parameters)],
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.repository, app.state.settings = repository, settings
    app.state.timelines = TimelineCache(repository)
    app.state.monitors = MonitorCache(repository, monitors)
    app.state.overview = LiveOverview(repository)
    lifespans.append(lambda: app.state.overview)
    register_error_handlers(app)

    app.add_route("/openapi.json", lambda _: JSONResponse(app.openapi()), include_in_schema=False)
    app.include_router(page.router)
    mcp, a2a = McpEndpoint(repository, app.state.timelines), A2aEndpoint(repository, settings)
    app.router.routes += [mcp.route, *a2a.routes]
    lifespans += [mcp.lifespan, a2a.lifespan]
    app.state.get_liveness_error = a2a.get_liveness_error
    app.include_router(api.router)

    app.include_router(probes.router)
    customize_openapi(app, needs_token=settings.has_token)
    app.add_middleware(EncodedPathMiddleware)
    app.add_middleware(AccessMiddleware, settings)
    return app


_DRAIN_SECONDS = 5


class Server(uvicorn.Server):
    """Binds its port in the constructor, so ``url`` is valid before the server runs."""

    def __init__(
        self,
        repository: ResultRepository,
        settings: ServeSettings,
        monitors: Mapping[str, MonitorSpec] = frozendict(),
    ) -> None:
        host, port = settings.serve_host.strip("[]"), settings.serve_port
        #: Set if ``settings`` has no token and requires one.
        self.generated_token = settings.generate_missing_token()
        if self.generated_token:
            settings = settings.model_copy(update={"serve_token": self.generated_token})
        self._app = create_app(repository, settings, monitors)
        super().__init__(create_config(self._app, drain_seconds=_DRAIN_SECONDS))
        self._sockets = open_listeners(host, port, hint="change --host or --port")
        port = self._sockets[0].getsockname()[1]
        self.url = f"http://{format_url_host(host)}:{port}"

    def run_until_stopped(self) -> None:
        try:
            uvloop.run(self._serve_within_lifespan())
        finally:
            for listener in self._sockets:
                listener.close()

    async def _serve_within_lifespan(self) -> None:
        """Run the lifespan outside uvicorn, which would print a traceback for a startup error
        and keep running after a background task fails."""
        async with self._app.router.lifespan_context(self._app):
            tune_gc()
            await self.serve(self._sockets)
