"""Assembles the operator, and starts and stops its components in order."""

import asyncio
import logging
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from cognition_protocols.analysis.exporter import EXPORTER, register_exporter
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import GraphUnavailable
from cognition_protocols.kube.client import Client, WatchHealth, connect
from cognition_protocols.kube.controller import Controller, attempt_analysis
from cognition_protocols.kube.definitions import DefinitionController
from cognition_protocols.kube.kinds import ANALYSES, EVENTS, LEASES, PROTOCOLS
from cognition_protocols.kube.lease import Lease
from cognition_protocols.kube.monitors import MonitorController
from cognition_protocols.kube.permissions import RequiredPermission, check_permissions
from cognition_protocols.kube.reanalysis import ReanalysisController, StalenessController
from cognition_protocols.kube.settings import OperatorSettings
from cognition_protocols.kube.shards import Shard
from cognition_protocols.kube.types import Analysis
from cognition_protocols.kube.watcher import Watcher
from cognition_protocols.runtime import monitoring
from cognition_protocols.runtime.child_process import tune_gc
from cognition_protocols.storage.neo4j.deletion import collect_orphans
from cognition_protocols.storage.neo4j.settings import GraphSettings
from cognition_protocols.storage.neo4j.store import GraphStore

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class OperatorOptions:
    """The command-line options that select this operator's analyses and its Lease."""

    namespaces: Sequence[str]
    all_namespaces: bool
    shard: Shard
    leader_elect: bool
    lease_name: str
    lease_namespace: str | None


def list_required_permissions(
    scope: Sequence[str | None], lease_namespace: str | None
) -> list[RequiredPermission]:
    """Return the permissions that the operator needs to start. Those of monitors are optional."""
    permissions = [
        RequiredPermission(PROTOCOLS, None, ("get", "list", "watch")),
        RequiredPermission(PROTOCOLS, None, ("patch",), "status"),
    ]
    for namespace in scope:
        permissions += [
            RequiredPermission(ANALYSES, namespace, ("get", "list", "watch", "delete")),
            RequiredPermission(ANALYSES, namespace, ("patch",), "status"),
            RequiredPermission(EVENTS, namespace, ("create",)),
        ]
    if lease_namespace:
        permissions.append(RequiredPermission(LEASES, lease_namespace, ("get", "create", "update")))
    return permissions


async def run_operator(options: OperatorOptions) -> None:
    """Run until SIGTERM or SIGINT."""
    settings, graph_settings = OperatorSettings.load(), GraphSettings.load()
    pipeline = Pipeline.from_environment()
    async with connect() as client:
        scope = client.resolve_namespaces(options.namespaces, all_namespaces=options.all_namespaces)
        lease_namespace = None
        if options.leader_elect:
            default_namespace = min(options.namespaces, default=client.namespace)
            lease_namespace = options.lease_namespace or default_namespace
        await check_permissions(client, list_required_permissions(scope, lease_namespace))
        async with GraphStore(graph_settings, totals=EXPORTER) as store:
            try:
                await store.check(writable=True)
            except GraphUnavailable as error:
                if error.permanent:
                    raise
                logger.warning("analyses will wait for the graph: %s", error)
            with pipeline.isolated(settings.max_concurrent_analyses) as isolated:
                register_exporter(isolated.catalog, has_judge=isolated.has_judge)
                operator = _Operator(client, isolated, store, settings, scope, options.shard)
                name, lease = f"{options.lease_name}-{options.shard.index}", None
                if lease_namespace:
                    lease = Lease(
                        client,
                        lease_namespace,
                        name,
                        operator.run_as_leader,
                        duration_seconds=settings.lease_seconds,
                    )
                async with collect_orphans(store):
                    await operator.run(lease)


class _Operator:
    def __init__(
        self,
        client: Client,
        pipeline: Pipeline,
        store: GraphStore,
        settings: OperatorSettings,
        scope: Sequence[str | None],
        shard: Shard,
    ) -> None:
        self._client, self._store = client, store
        self._scope, self._shard = scope, shard
        self._health = WatchHealth(settings.watch_seconds)
        self._definitions = DefinitionController(client, pipeline.catalog, shard.count)
        self._monitors = MonitorController(client, store, pipeline.catalog)
        self._controller = Controller(
            client,
            partial(attempt_analysis, pipeline, store),
            concurrency=pipeline.limit_concurrency(settings.max_concurrent_analyses),
        )
        self._reanalyses = ReanalysisController(
            self._definitions, pipeline, store, shard, self._controller.has_work
        )
        self._staleness = StalenessController(
            client, store, pipeline.catalog, self._controller.has_work
        )
        self._stop = asyncio.Event()

    async def run(self, lease: Lease | None) -> None:
        scope, shard, health = self._scope, self._shard, self._health
        watcher = Watcher(self._client, scope, shard.selector, health, self._handle_event)
        scope_text = ", ".join(namespace or "all namespaces" for namespace in scope)
        logger.info("watching %s as shard %d of %d", scope_text, shard.index, shard.count)
        self._install_signal_handlers()
        tune_gc()
        async with (
            monitoring.serve_endpoints(
                liveness_probe=health.get_liveness_error, readiness_probe=self._get_readiness_error
            ),
            asyncio.TaskGroup() as tasks,
        ):
            watches = [
                tasks.create_task(self._definitions.watch_definitions(health)),
                tasks.create_task(watcher.run(self._install_signal_handlers)),
                *(
                    tasks.create_task(
                        self._monitors.watch_monitors(namespace, shard.selector, health)
                    )
                    for namespace in scope
                ),
            ]
            work = tasks.create_task(lease.run() if lease else self.run_as_leader())
            await self._stop.wait()
            logger.info("stopping")
            # Release the Lease last, so that the next holder finds no attempt still running.
            work.cancel()
            await asyncio.wait([work])
            await self._controller.release_attempts()
            if lease:
                await lease.release()
            for watch in watches:
                watch.cancel()

    async def run_as_leader(self) -> None:
        await self._definitions.loaded.wait()
        with monitoring.LEADER.track_inprogress():
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._controller.run())
                tasks.create_task(self._monitors.run())
                tasks.create_task(self._reanalyses.run())
                tasks.create_task(self._staleness.run(self._scope, self._shard.selector))
                if self._shard.index == 0:
                    tasks.create_task(self._definitions.write_statuses())
                    tasks.create_task(self._definitions.publish_definitions(self._store))

    def _handle_event(self, analysis: Analysis, *, is_deleted: bool) -> None:
        self._controller.handle_event(analysis, is_deleted=is_deleted)
        if not is_deleted:
            self._staleness.handle_event(analysis)

    def _get_readiness_error(self) -> str | None:
        """Return why the operator is not ready. A standby is ready, or rolling updates hang."""
        return None if self._definitions.loaded.is_set() else "loading the CognitionProtocols"

    def _install_signal_handlers(self) -> None:
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, self._stop.set)
