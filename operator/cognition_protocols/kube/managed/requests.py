"""Requests analyses for ``backfill`` and for the intake, with one resource per session.

The command is stateless. A session's resource always has the same name, so a second run leaves
the first run's unfinished analyses unchanged.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from uuid import uuid4

from cognition_protocols.base.errors import Error, InputError
from cognition_protocols.kube.client import Client, Invalid, connect
from cognition_protocols.kube.kinds import ANALYSES
from cognition_protocols.kube.managed import resources
from cognition_protocols.kube.managed.resources import (
    RERUN_VERBS,
    SOURCE_LABEL,
    VERBS,
    Scope,
    build_resource_name,
    format_label_selector,
)
from cognition_protocols.kube.managed.tracker import ResourceTracker
from cognition_protocols.kube.permissions import RequiredPermission, check_permissions
from cognition_protocols.kube.settings import ResourceSettings
from cognition_protocols.kube.types import Key
from cognition_protocols.runtime.shutdown import run_background_tasks

logger = logging.getLogger(__name__)

_LABELS = {SOURCE_LABEL: "backfill"}
SELECTOR = format_label_selector(_LABELS)
_CAPACITY_WARNING_SECONDS = 15


class Backfill:
    def __init__(self, client: Client, namespace: str, settings: ResourceSettings) -> None:
        self._client, self._namespace, self._settings = client, namespace, settings
        self._tracker = ResourceTracker(client, [namespace], _LABELS, settings)

    async def run(
        self, session_ids: AsyncIterator[str], on_done: Callable[[str, Error | None], None]
    ) -> None:
        """Create or restart a resource per session. ``on_done`` gets each id and any rejection."""
        await check_permissions(
            self._client, [RequiredPermission(ANALYSES, self._namespace, VERBS)]
        )
        scope = await resources.find_widest_scope(
            self._client, resources.RERUN_VERBS, self._namespace
        )
        existing = await resources.find_analyses(self._client, scope, None)
        capacity = 0
        async with run_background_tasks(self._tracker.run()):
            async for session_id in session_ids:
                capacity = (capacity or await self._wait_for_capacity()) - 1
                key = Key(self._namespace, build_resource_name(session_id))
                try:
                    while not await self._request_analysis(key, session_id):
                        logger.debug("%s was modified concurrently, retrying", key)
                except Invalid as error:
                    on_done(session_id, InputError(f"session {session_id[:80]!r}: {error}"))
                else:
                    # Rerun other analyses of the session, whose statuses would become stale.
                    other_keys = set(existing.get(session_id, ())) - {key}
                    await resources.rerun_analyses(self._client, other_keys)
                    on_done(session_id, None)

    async def _wait_for_capacity(self) -> int:
        with suppress(TimeoutError):
            async with asyncio.timeout(_CAPACITY_WARNING_SECONDS):
                return await self._tracker.wait_for_capacity()
        logger.warning(
            "waiting for the operator in namespace %r to finish some of %d analyses",
            self._namespace,
            self._tracker.unfinished_count,
        )
        return await self._tracker.wait_for_capacity()

    async def _request_analysis(self, key: Key, session_id: str) -> bool:
        request_id = str(uuid4())
        # The operator deletes the resource by TTL, because this command may have exited by then.
        ttl_seconds = self._settings.keep_succeeded_seconds
        spec = {
            "sessionId": session_id,
            "requestId": request_id,
            "ttlSecondsAfterFinished": ttl_seconds,
        }
        if await self._tracker.create(key, spec, {}):
            return True
        entry = await self._tracker.read(key)
        if not entry:
            return False
        return not entry.is_finished or await self._tracker.restart(entry, request_id, {})


_SOURCE = "intake"


class ResourceAnalyses:
    def __init__(self, client: Client, scope: Scope, settings: ResourceSettings) -> None:
        self._client, self._scope = client, scope
        self.namespace = scope[0] or client.namespace
        self.tracker = ResourceTracker(client, [self.namespace], {SOURCE_LABEL: _SOURCE}, settings)

    @property
    def liveness_error(self) -> str | None:
        return self.tracker.liveness_error

    async def wait_for_capacity(self) -> int:
        return await self.tracker.wait_for_capacity()

    async def request(self, session_id: str) -> None:
        """Create or restart the intake's resource for ``session_id``, and restart its others."""
        key, request_id = self._build_key(session_id), str(uuid4())
        spec = {"sessionId": session_id, "requestId": request_id}
        while not await self.tracker.create(key, spec, {}):
            entry = await self.tracker.read(key)
            if entry and await self.tracker.restart(entry, request_id, {}):
                break
        logger.info("session %r is %s", session_id, key, extra={"resource": str(key)})
        await self._rerun_other_analyses(session_id)

    async def withdraw(self, session_id: str) -> None:
        await self._rerun_other_analyses(session_id)
        await resources.delete_analysis(self._client, self._build_key(session_id))

    async def _rerun_other_analyses(self, session_id: str) -> None:
        keys_by_session = await resources.find_analyses(self._client, self._scope, [session_id])
        other_keys = set(keys_by_session.get(session_id, ())) - {self._build_key(session_id)}
        await resources.rerun_analyses(self._client, other_keys)

    def _build_key(self, session_id: str) -> Key:
        return Key(self.namespace, build_resource_name(session_id, _SOURCE))


@asynccontextmanager
async def open_resource_analyses(
    namespaces: Sequence[str], *, all_namespaces: bool
) -> AsyncIterator[ResourceAnalyses]:
    """Yield a requester that creates resources in the first namespace and reruns them in all."""
    async with connect() as client:
        scope = client.resolve_namespaces(namespaces, all_namespaces=all_namespaces)
        analyses = ResourceAnalyses(client, scope, ResourceSettings.load())
        rerun_permissions = [
            RequiredPermission(ANALYSES, namespace, RERUN_VERBS)
            for namespace in scope
            if namespace != analyses.namespace
        ]
        await check_permissions(
            client, [RequiredPermission(ANALYSES, analyses.namespace, VERBS), *rerun_permissions]
        )
        async with run_background_tasks(analyses.tracker.run()):
            yield analyses
