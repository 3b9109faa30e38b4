"""Creates and watches managed resources, to apply backpressure and to delete expired ones."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime

from cognition_protocols.kube.client import (
    ApiError,
    Body,
    Client,
    Conflict,
    Invalid,
    NotFound,
    WatchHealth,
)
from cognition_protocols.kube.kinds import ANALYSES
from cognition_protocols.kube.managed.resources import (
    UNANSWERED_ANNOTATION,
    TrackedResource,
    format_label_selector,
)
from cognition_protocols.kube.settings import ResourceSettings
from cognition_protocols.kube.shards import build_shard_labels
from cognition_protocols.kube.types import Key
from cognition_protocols.runtime.retry import OutageLogger

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 1
_DELETE_CONCURRENCY = 8

#: Called with each new state of a resource, and whether the resource was deleted.
Listener = Callable[[TrackedResource, bool], None]


class ResourceTracker:
    def __init__(
        self,
        client: Client,
        namespaces: Sequence[str | None],
        labels: dict[str, str],
        settings: ResourceSettings,
        listener: Listener = lambda entry, is_deleted: None,
    ) -> None:
        self._client, self._labels, self._settings = client, labels, settings
        self._listener = listener
        self._entries: dict[Key, TrackedResource] = {}
        self._unfinished: set[Key] = set()
        self._succeeded: set[Key] = set()
        self._failed: set[Key] = set()
        # Writes that the watch has yet to report, as keys and request ids.
        self._pending_writes: set[tuple[Key, str | None]] = set()
        # Run ids that were answered, but that the API server refused to remove from the annotation.
        self._answered_run_ids: dict[Key, set[str]] = {}
        self._listing_namespaces = set(namespaces)
        self._namespaces = namespaces
        self._watch_health = WatchHealth()
        self._changed = asyncio.Event()

    @property
    def unfinished_count(self) -> int:
        return len(self._unfinished) + len(
            {key for key, _ in self._pending_writes} - self._unfinished
        )

    @property
    def readiness_error(self) -> str | None:
        """The readiness probe's error message, or ``None``."""
        return "the analyses are not listed yet" if self._listing_namespaces else None

    @property
    def liveness_error(self) -> str | None:
        """The liveness probe's error message, or ``None``."""
        return self._watch_health.get_liveness_error()

    async def run(self) -> None:
        await asyncio.gather(
            self._delete_expired_forever(), *map(self._watch_namespace, self._namespaces)
        )

    async def wait_for_capacity(self) -> int:
        """Wait until a tenth of the limit is free, and return how many analyses may be added."""
        limit = self._settings.max_unfinished
        while self._listing_namespaces or limit - self._used_capacity < max(limit // 10, 1):
            self._changed.clear()
            await self._changed.wait()
        return limit - self._used_capacity

    @property
    def _used_capacity(self) -> int:
        """The used capacity. Resources that await deletion count, or etcd could keep growing."""
        return (
            self.unfinished_count
            + max(len(self._succeeded) - self._settings.keep_succeeded, 0)
            + max(len(self._failed) - self._settings.keep_failed, 0)
        )

    async def create(self, key: Key, spec: Body, annotations: Body) -> bool:
        """Create a resource unless it exists. The spec must have a new ``requestId``."""
        labels = self._labels | build_shard_labels(spec["sessionId"])
        metadata = {"name": key.name, "labels": labels, "annotations": annotations}
        with suppress(Conflict), self._track_pending_write(key, spec["requestId"]):
            await self._client.create(ANALYSES, key.namespace, {"metadata": metadata, "spec": spec})
            return True
        return False

    async def read(self, key: Key) -> TrackedResource | None:
        """Read the current resource from the server. The watch may not have reported it yet."""
        with suppress(NotFound):
            return self._parse_resource(await self._client.get(ANALYSES, *key))
        return None

    async def restart(self, entry: TrackedResource, request_id: str, annotations: Body) -> bool:
        """Rerun the analysis. Return ``False`` if ``entry`` is stale or was deleted."""
        # Restore the labels: without them, the watch misses the resource and no reply is sent.
        metadata = {"resourceVersion": entry.resource_version, "labels": self._labels}
        patch = {
            "metadata": metadata | {"annotations": annotations},
            "spec": {"requestId": request_id},
        }
        with suppress(Conflict, NotFound), self._track_pending_write(entry.key, request_id):
            await self._client.patch(ANALYSES, *entry.key, patch)
            return True
        return False

    async def mark_answered(self, entry: TrackedResource, run_ids: Collection[str]) -> None:
        """Remove ``run_ids`` from the annotation. Raise ``Conflict`` if ``entry`` is stale.

        If the API server rejects the patch as invalid, record ``run_ids`` in memory instead. The
        resource then expires as usual, and only a restart of this process repeats its replies.
        """
        remaining = _exclude_run_ids(entry, run_ids).pending_run_ids
        annotations = {UNANSWERED_ANNOTATION: " ".join(remaining) or None}
        patch = {
            "metadata": {"resourceVersion": entry.resource_version, "annotations": annotations}
        }
        try:
            await self._client.patch(ANALYSES, *entry.key, patch)
        except Invalid as error:
            logger.error(
                "cannot remove the annotation %s from %s: %s",
                UNANSWERED_ANNOTATION,
                entry.key,
                error,
            )
            if tracked := self._entries.get(entry.key):
                self._answered_run_ids.setdefault(entry.key, set()).update(run_ids)
                self._update_entry(_exclude_run_ids(tracked, run_ids))
                self._changed.set()

    def _parse_resource(self, body: Body) -> TrackedResource:
        entry = TrackedResource.from_body(body)
        run_ids = self._answered_run_ids.get(entry.key)
        return _exclude_run_ids(entry, run_ids) if run_ids else entry

    @contextmanager
    def _track_pending_write(self, key: Key, request_id: str) -> Iterator[None]:
        # Recorded before the write, because the watch event can arrive before the response.
        self._pending_writes.add((key, request_id))
        try:
            yield
        except BaseException:
            self._pending_writes.discard((key, request_id))
            raise

    async def _watch_namespace(self, namespace: str | None) -> None:
        unlisted_keys: set[Key] = set()
        selector = format_label_selector(self._labels)
        events = self._client.watch(ANALYSES, namespace, selector, health=self._watch_health)
        async for event in events:
            if event.type == "LISTING":
                self._listing_namespaces.add(namespace)
                unlisted_keys = {key for key in self._entries if namespace in (None, key.namespace)}
            elif event.type == "LISTED":
                while unlisted_keys:
                    self._remove_entry(unlisted_keys.pop())
                # A write that was superseded while the watch was down is never reported.
                self._pending_writes = {
                    (key, request_id)
                    for key, request_id in self._pending_writes
                    if namespace not in (None, key.namespace)
                }
                self._listing_namespaces.discard(namespace)
            else:
                entry = self._parse_resource(event.body)
                unlisted_keys.discard(entry.key)
                self._pending_writes.discard((entry.key, entry.request_id))
                if event.type == "DELETED":
                    self._entries[entry.key] = entry
                    self._remove_entry(entry.key)
                else:
                    self._update_entry(entry)
            self._changed.set()

    def _update_entry(self, entry: TrackedResource) -> None:
        previous = self._entries.get(entry.key)
        if previous and previous.uid != entry.uid:
            self._remove_entry(entry.key)
        self._entries[entry.key] = entry
        if entry != previous:
            self._listener(entry, False)
        self._remove_from_counts(entry.key)
        if entry.is_deleting:
            return
        if not entry.is_deletable:
            self._unfinished.add(entry.key)
        else:
            (self._failed if entry.failure else self._succeeded).add(entry.key)

    def _remove_entry(self, key: Key) -> None:
        if entry := self._entries.pop(key, None):
            self._listener(entry, True)
        self._answered_run_ids.pop(key, None)
        self._remove_from_counts(key)

    def _remove_from_counts(self, key: Key) -> None:
        for keys in (self._unfinished, self._succeeded, self._failed):
            keys.discard(key)

    async def _delete_expired_forever(self) -> None:
        outage = OutageLogger(logger, "deleting finished analyses")
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            expired_entries = select_expired(
                self._entries.values(), self._settings, datetime.now(UTC)
            )
            try:
                for start in range(0, len(expired_entries), _DELETE_CONCURRENCY):
                    await asyncio.gather(
                        *map(
                            self._delete_resource,
                            expired_entries[start : start + _DELETE_CONCURRENCY],
                        )
                    )
                outage.record_recovery()
            except ApiError as error:
                outage.record_failure(error)

    async def _delete_resource(self, entry: TrackedResource) -> None:
        # The preconditions protect a resource that a repeated message has just restarted.
        with suppress(Conflict, NotFound):
            await self._client.delete(
                ANALYSES, *entry.key, uid=entry.uid, resource_version=entry.resource_version
            )


def _exclude_run_ids(entry: TrackedResource, run_ids: Collection[str]) -> TrackedResource:
    return replace(
        entry,
        pending_run_ids=tuple(run_id for run_id in entry.pending_run_ids if run_id not in run_ids),
    )


def select_expired(
    entries: Collection[TrackedResource], settings: ResourceSettings, now: datetime
) -> list[TrackedResource]:
    """Return the deletable ``entries`` that exceed the retention count or age in ``settings``."""

    def get_age_seconds(entry: TrackedResource) -> float:
        return (now - (entry.completed_at or now)).total_seconds()

    deletable = sorted(
        (entry for entry in entries if entry.is_deletable and not entry.is_deleting),
        key=get_age_seconds,
    )

    def select_excess(
        max_count: int, max_age_seconds: int, *, has_failed: bool
    ) -> list[TrackedResource]:
        candidates = (entry for entry in deletable if bool(entry.failure) == has_failed)
        return [
            entry
            for rank, entry in enumerate(candidates)
            if rank >= max_count or get_age_seconds(entry) >= max_age_seconds
        ]

    return [
        *select_excess(settings.keep_succeeded, settings.keep_succeeded_seconds, has_failed=False),
        *select_excess(settings.keep_failed, settings.keep_failed_seconds, has_failed=True),
    ]
