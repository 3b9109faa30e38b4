"""Lists and watches analyses with kopf, which is configured to keep no state and write nothing."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import aiohttp
import kopf

from cognition_protocols.kube.client import PAGE_SIZE, Client, WatchHealth
from cognition_protocols.kube.kinds import ANALYSES
from cognition_protocols.kube.types import Analysis

logger = logging.getLogger(__name__)

_RESOURCE = (ANALYSES.group, ANALYSES.version, ANALYSES.plural)


class Listener(Protocol):
    def __call__(self, analysis: Analysis, *, is_deleted: bool) -> None: ...


class Watcher:
    def __init__(
        self,
        client: Client,
        scope: Sequence[str | None],
        selector: str | None,
        health: WatchHealth,
        listener: Listener,
    ) -> None:
        self._client = client
        self._namespaces = [namespace for namespace in scope if namespace]
        self._settings = _build_kopf_settings(selector, health.period)
        self._heartbeats = {
            path: health.register_watch(path) for path in map(ANALYSES.build_path, scope)
        }
        self._registry = kopf.OperatorRegistry()

        @kopf.on.login(registry=self._registry)
        async def login(**_: Any) -> kopf.AiohttpSession:
            return kopf.AiohttpSession(server=client.server, aiohttp_session=self._create_session())

        @kopf.on.event(*_RESOURCE, registry=self._registry)
        async def forward_event(event: kopf.RawEvent, **_: Any) -> None:
            listener(
                Analysis.model_validate(event["object"]), is_deleted=event["type"] == "DELETED"
            )

    async def run(self, on_started: Callable[[], None]) -> None:
        """Watch until cancelled. kopf replaces the signal handlers; ``on_started`` restores them.

        ``kopf.operator`` is not used, because on exit it cancels every task of the event loop.
        """
        while True:
            tasks = await kopf.spawn_tasks(
                # Unused, but kopf's default needs a user name, which a container's user may lack.
                identity="operator",  # type: ignore[arg-type]
                registry=self._registry,
                settings=self._settings,
                namespaces=self._namespaces,
                clusterwide=not self._namespaces,
                standalone=True,
            )
            try:
                on_started()
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
            logger.warning("the watch of analyses ended; restarting it")
            await asyncio.sleep(1)

    def _create_session(self) -> aiohttp.ClientSession:
        """Return an HTTP session that uses the client's credentials and records heartbeats."""
        api = self._client.api

        async def send_request(
            request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
        ) -> aiohttp.ClientResponse:
            request.headers.update(await self._client.get_auth_headers())
            request.server_hostname = api.configuration.tls_server_name
            heartbeats = [
                record_heartbeat
                for path, record_heartbeat in self._heartbeats.items()
                if request.url.path.endswith(path)
            ]
            is_rejected = False
            try:
                response = await handler(request)
                is_rejected = 400 <= response.status < 500 and response.status != 429
                return response
            finally:
                # Retrying against an unreachable server counts as alive: a restart would not help.
                for record_heartbeat in () if is_rejected else heartbeats:
                    record_heartbeat()

        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=api.rest_client.ssl_context),
            proxy=api.configuration.proxy,
            middlewares=[send_request],
        )


class _NullDiffBaseStorage(kopf.DiffBaseStorage):
    """Replaces kopf's storage, which copies each event's body for diffs that no handler reads."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        pass

    def store(self, **_: Any) -> None:
        pass


def _build_kopf_settings(selector: str | None, period: int) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning needs to list every namespace and CRD.
    settings.scanning.disabled = True
    # The default kills the process some minutes after kopf stops, even if kopf was restarted.
    settings.process.ultimate_exiting_timeout = None
    settings.networking.connect_timeout = 5
    settings.networking.request_timeout = 30
    settings.networking.error_backoffs = itertools.repeat(1)
    settings.watching.server_timeout = period
    settings.watching.client_timeout = period + 10
    settings.watching.chunk_size = PAGE_SIZE
    if selector:
        settings.watching.label_selectors[_RESOURCE] = selector
    # By default a task and the last body linger for 5 s after each resource's event.
    settings.queueing.idle_timeout = 0.01
    settings.queueing.worker_limit = 256
    settings.queueing.exit_timeout = 0.1
    settings.persistence.consistency_timeout = 0
    settings.persistence.diffbase_storage = _NullDiffBaseStorage()
    return settings
