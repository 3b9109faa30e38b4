"""Reconciles ProtocolMonitors: evaluates each when it is due, and exports its status as gauges.

The watch delivers our own status writes too, and each schedules the next evaluation.
"""

import asyncio
import logging
from collections.abc import Sequence
from datetime import UTC, datetime

from cognition_protocols.base.errors import DependencyError, Error, InputError
from cognition_protocols.kube.client import ApiError, Client, Conflict, NotFound, WatchHealth
from cognition_protocols.kube.conditions import PASSED
from cognition_protocols.kube.controller import post_event, to_body
from cognition_protocols.kube.kinds import MONITORS
from cognition_protocols.kube.monitor_status import (
    build_event,
    build_status,
    compute_delay,
    parse_spec,
)
from cognition_protocols.kube.permissions import RequiredPermission, check_permissions
from cognition_protocols.kube.types import Key, Monitor
from cognition_protocols.kube.workqueue import WorkQueue
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.filters import FilterDiagnostics
from cognition_protocols.results.monitors.model import MonitorResult
from cognition_protocols.results.monitors.scan import evaluate_monitor
from cognition_protocols.results.summary import OnSummary
from cognition_protocols.runtime import monitoring
from cognition_protocols.runtime.logs import log_context
from cognition_protocols.storage.interface import Store

logger = logging.getLogger(__name__)

# Each evaluation scans a window, and competes with analyses for the graph.
_CONCURRENCY = 2
_RETRY_SECONDS = 5
_INSTALLATION_CHECK_SECONDS = 15


def list_monitor_permissions(namespace: str | None) -> list[RequiredPermission]:
    return [
        RequiredPermission(MONITORS, namespace, ("list", "watch")),
        RequiredPermission(MONITORS, namespace, ("patch",), "status"),
    ]


class MonitorController:
    def __init__(self, client: Client, store: Store, catalog: Catalog) -> None:
        self._client, self._store, self._catalog = client, store, catalog
        self._monitors: dict[Key, Monitor] = {}
        self._queue: WorkQueue[Key, None] = WorkQueue()
        self._is_leader = False

    async def watch_monitors(
        self, namespace: str | None, selector: str | None, health: WatchHealth
    ) -> None:
        """Queue the monitors of ``namespace``. Standbys run this too."""
        await self._wait_for_installation(namespace)
        unlisted_keys: set[Key] = set()
        async for event_type, body in self._client.watch(
            MONITORS, namespace, selector, health=health
        ):
            if event_type == "LISTING":
                unlisted_keys = {
                    key for key in self._monitors if namespace in (None, key.namespace)
                }
            elif event_type == "LISTED":
                for key in unlisted_keys:
                    self._remove_monitor(key)
            elif event_type == "DELETED":
                self._remove_monitor(Monitor.model_validate(body).key)
            else:
                monitor = Monitor.model_validate(body)
                unlisted_keys.discard(monitor.key)
                self._monitors[monitor.key] = monitor
                self._queue.add(monitor.key)
                self._update_gauges(monitor.key)

    async def run(self) -> None:
        """Evaluate until cancelled. Only the holder of the Lease may call this."""
        self._set_leader(True)
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(_CONCURRENCY):
                    workers.create_task(self._run_worker())
        finally:
            self._set_leader(False)

    async def _wait_for_installation(self, namespace: str | None) -> None:
        """Wait for the CRD and the roles, which may be applied after the operator is upgraded."""
        logged_message = None
        while True:
            try:
                await check_permissions(self._client, list_monitor_permissions(namespace))
            except DependencyError as error:
                if str(error) != logged_message:
                    logged_message = str(error)
                    logger.warning("analyses continue, but monitors are not evaluated: %s", error)
                await asyncio.sleep(_INSTALLATION_CHECK_SECONDS)
            else:
                if logged_message:
                    logger.info("monitors in %s are now evaluated", namespace or "all namespaces")
                return

    def _remove_monitor(self, key: Key) -> None:
        self._monitors.pop(key, None)
        self._queue.discard(key)
        self._update_gauges(key)

    def _set_leader(self, is_leader: bool) -> None:
        self._is_leader = is_leader
        for key in self._monitors:
            self._queue.add(key)
            self._update_gauges(key)

    def _update_gauges(self, key: Key) -> None:
        """Export the stored status of ``key``. A standby exports none, so no series is doubled."""
        for gauge in (monitoring.MONITOR_PASSED, monitoring.MONITOR_VALUE):
            gauge.remove_by_labels({"monitor_namespace": key.namespace, "monitor": key.name})
        monitor = self._monitors.get(key)
        if not (self._is_leader and monitor and (passed := monitor.status.get_condition(PASSED))):
            return
        for status in ("True", "False", "Unknown"):
            monitoring.MONITOR_PASSED.labels(*key, status.lower()).set(passed.status == status)
        for objective in monitor.status.objectives:
            if objective.value is not None:
                monitoring.MONITOR_VALUE.labels(*key, objective.measure).set(objective.value)

    async def _run_worker(self) -> None:
        while True:
            key, _ = await self._queue.take()
            try:
                with log_context(resource=str(key)):
                    await self._reconcile(self._monitors[key])
            except NotFound, Conflict:
                self._queue.postpone(key, _RETRY_SECONDS)
            except Exception as error:
                is_unexpected = not isinstance(error, ApiError)
                logger.error("cannot reconcile monitor %s: %s", key, error, exc_info=is_unexpected)
                self._queue.postpone(key, _RETRY_SECONDS)
            finally:
                if key not in self._monitors:
                    self._queue.discard(key)
                self._queue.release(key)

    async def _reconcile(self, monitor: Monitor) -> None:
        delay = compute_delay(monitor, datetime.now(UTC))
        if delay is None:
            return
        if delay:
            self._queue.postpone(monitor.key, delay.total_seconds())
            return
        result = await self._evaluate(monitor)
        status = build_status(monitor, result, datetime.now(UTC))
        await self._client.replace_status(
            MONITORS,
            *monitor.key,
            to_body(status),
            resource_version=monitor.metadata.resource_version,
        )
        if event := build_event(monitor.status, status):
            logger.info("monitor %s has Passed=%s: %r", monitor.key, result.passed, event.message)
            await post_event(self._client, MONITORS, monitor.metadata, event)

    async def _evaluate(self, monitor: Monitor) -> MonitorResult:
        """Return Unknown after any failure, so that an earlier True does not remain."""
        try:
            spec = parse_spec(monitor)
            return await evaluate_monitor(spec, self._catalog, self._scan, datetime.now(UTC))
        except InputError as error:
            return MonitorResult(passed="Unknown", reason=error.reason, message=str(error))
        except Exception as error:
            logger.exception("unexpected error in the evaluation of monitor %s", monitor.key)
            message = f"{type(error).__name__}; see the operator's log"
            return MonitorResult(passed="Unknown", reason=Error.reason, message=message)

    async def _scan(
        self, diagnostics: FilterDiagnostics, add: OnSummary, metrics: Sequence[str] | None
    ) -> None:
        # A check has a short timeout, while a query of a hung server takes minutes to fail.
        await self._store.check()
        await self._store.diagnose_filter(diagnostics)
        await self._store.scan_summaries(diagnostics.selection, self._catalog, add, metrics)
