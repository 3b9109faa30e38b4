"""Synchronizes the catalog with the cluster's CognitionProtocol resources."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from pydantic import ValidationError

from cognition_protocols.base.errors import Error, InputError
from cognition_protocols.base.filters import parse_duration
from cognition_protocols.base.yaml_files import format_validation_error
from cognition_protocols.kube import conditions as c
from cognition_protocols.kube.client import (
    ApiError,
    Body,
    Client,
    Conflict,
    Invalid,
    NotFound,
    WatchHealth,
)
from cognition_protocols.kube.controller import to_body
from cognition_protocols.kube.kinds import PROTOCOLS
from cognition_protocols.kube.types import (
    DefinitionStatus,
    Metadata,
    ReanalysisCounts,
    ReanalysisStatus,
)
from cognition_protocols.kube.workqueue import WorkQueue
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.runtime.retry import OutageLogger
from cognition_protocols.storage.interface import ResultStore

logger = logging.getLogger(__name__)

_PUBLISH_INTERVAL_SECONDS = 1
_CONFLICT_DELAY_SECONDS = 0.1
# The longest valid window would start before the year 1000.
_MAX_WINDOW = timedelta(days=50 * 365)

type ReanalysisUpdate = Callable[[ReanalysisStatus], None]


class DefinitionController:
    def __init__(self, client: Client, catalog: Catalog, shard_count: int = 1) -> None:
        #: Set once every definition that existed at start-up is in the catalog.
        self.loaded = asyncio.Event()
        self._client = client
        self._catalog, self._shard_count = catalog, shard_count
        self._loaded_generations: dict[str, tuple[str, int]] = {}
        self._validation_errors: dict[str, str | None] = {}
        self._status_queue: WorkQueue[str, None] = WorkQueue()

    async def watch_definitions(self, health: WatchHealth) -> None:
        """Apply changes of CognitionProtocols to the catalog. Standbys run this too."""
        unlisted_names: set[str] = set()
        async for event_type, body in self._client.watch(PROTOCOLS, None, health=health):
            if event_type == "LISTING":
                unlisted_names = set(self._loaded_generations)
            elif event_type == "LISTED":
                for name in unlisted_names:
                    self._remove_definition(name)
                self.loaded.set()
            elif event_type == "DELETED":
                self._remove_definition(body["metadata"]["name"])
            else:
                unlisted_names.discard(body["metadata"]["name"])
                self._load_definition(body)

    async def write_statuses(self) -> None:
        """Write each generation's status only once, so that differing operators do not loop."""
        outage = OutageLogger(logger, "writing the status of protocols")
        while True:
            name, _ = await self._status_queue.take()
            try:
                await self._write_status(name)
                outage.record_recovery()
            except NotFound:
                pass
            except Invalid as error:
                logger.error("the status of protocol %r was rejected: %s", name, error)
            except ApiError as error:
                if not isinstance(error, Conflict):
                    outage.record_failure(error)
                self._status_queue.postpone(name, 1)
            finally:
                self._status_queue.release(name)

    async def update_reanalysis(
        self, definition: ProtocolDefinition, update: ReanalysisUpdate
    ) -> ReanalysisStatus:
        """Apply ``update`` to the latest status, again after each conflict with another shard.

        If ``definition`` has been replaced, it writes nothing and waits to be cancelled.
        """
        while True:
            if self._catalog.declared.get(definition.name) is definition:
                with suppress(Conflict, NotFound):
                    status = await self._write_status(definition.name, update)
                    if status and status.reanalysis:
                        return status.reanalysis
            await asyncio.sleep(_CONFLICT_DELAY_SECONDS)

    async def publish_definitions(self, store: ResultStore) -> None:
        """Keep the definitions in ``store`` up to date, retrying after errors."""
        published, outage = None, OutageLogger(logger, "storing the protocol definitions")
        while True:
            if (declared := self._catalog.declared) != published:
                try:
                    await store.replace_definitions(declared.values())
                except Error as error:
                    outage.record_failure(error)
                else:
                    published = declared
                    outage.record_recovery()
            await asyncio.sleep(_PUBLISH_INTERVAL_SECONDS)

    def _load_definition(self, body: Body) -> None:
        metadata = Metadata.model_validate(body["metadata"])
        name = metadata.name
        if self._loaded_generations.get(name) == (metadata.uid, metadata.generation):
            return
        self._loaded_generations[name] = metadata.uid, metadata.generation
        self._status_queue.add(name)
        try:
            self._catalog.add_definition(ProtocolDefinition(name=name, spec=body["spec"]))
        except (InputError, ValidationError) as error:
            validation_error = (
                format_validation_error(error) if isinstance(error, ValidationError) else str(error)
            )
            self._catalog.remove_definition(name)
            self._validation_errors[name] = validation_error
            logger.warning("rejected protocol %r: %r", name, validation_error)
        else:
            self._validation_errors[name] = None
            logger.info("using generation %d of protocol %r", metadata.generation, name)

    def _remove_definition(self, name: str) -> None:
        self._catalog.remove_definition(name)
        self._loaded_generations.pop(name, None)
        self._validation_errors.pop(name, None)
        logger.info("protocol %r was deleted", name)

    async def _write_status(
        self, name: str, update: ReanalysisUpdate | None = None
    ) -> DefinitionStatus | None:
        """Return the stored status, or None if the watch has not delivered its generation yet."""
        definition = self._catalog.declared.get(name)
        body = await self._client.get(PROTOCOLS, None, name)
        metadata = Metadata.model_validate(body["metadata"])
        if (
            self._loaded_generations.get(name) != (metadata.uid, metadata.generation)
            or self._catalog.declared.get(name) is not definition
        ):
            return None
        before, now = DefinitionStatus.model_validate(body.get("status", {})), datetime.now(UTC)
        reanalysis = _plan_reanalysis(definition, before.reanalysis, now) if definition else None
        drafts = _list_ready_conditions(self._validation_errors[name])
        if reanalysis:
            if update:
                update(reanalysis)
            drafts.append(_summarize_shards(reanalysis, self._shard_count))
        status = DefinitionStatus(
            observed_generation=metadata.generation,
            revision=definition.revision if definition else None,
            reanalysis=reanalysis,
            conditions=c.build_conditions(drafts, before.conditions, metadata.generation, now),
        )
        if status != before:
            await self._client.replace_status(
                PROTOCOLS, None, name, to_body(status), resource_version=metadata.resource_version
            )
        return status


def _list_ready_conditions(validation_error: str | None) -> list[c.ConditionDraft]:
    if validation_error:
        return [
            c.ConditionDraft(c.READY, False, InputError.reason, validation_error),
            c.ConditionDraft(c.STALLED, True, InputError.reason, validation_error),
        ]
    return [c.ConditionDraft(c.READY, True, c.REGISTERED, "this protocol is included in analyses")]


def _plan_reanalysis(
    definition: ProtocolDefinition, before: ReanalysisStatus | None, now: datetime
) -> ReanalysisStatus | None:
    """Return a copy of ``before``, or a new status if the revision or the window has changed."""
    revision, window = definition.revision, definition.spec.reanalyze_window
    if not window:
        return None
    if before and (before.revision, before.window) == (revision, window):
        return before.model_copy(deep=True)
    return ReanalysisStatus(
        revision=revision,
        window=window,
        since=now.replace(microsecond=0) - min(parse_duration(window), _MAX_WINDOW),
        judged=before.judged if before and before.revision == revision else 0,
    )


def _summarize_shards(status: ReanalysisStatus, shard_count: int) -> c.ConditionDraft:
    """Set the counts of ``status`` to the sums over its shards, and return its condition."""
    shards = [status.get_shard(index, shard_count) for index in range(shard_count)]
    for name in ReanalysisCounts.model_fields:
        setattr(status, name, sum(getattr(shard, name) for shard in shards))
    message = status.format_counts()
    if error := next((shard.error for shard in shards if shard.error), None):
        return c.ConditionDraft(c.REANALYZED, False, c.RETRY_SCHEDULED, f"{message}; {error}")
    if not all(shard.done for shard in shards):
        return c.ConditionDraft(c.REANALYZED, False, c.PROGRESSING, message)
    if status.failed:
        message += "; see the operator's log, and run backfill"
        return c.ConditionDraft(c.REANALYZED, False, c.SESSIONS_FAILED, message)
    return c.ConditionDraft(c.REANALYZED, True, c.SUCCEEDED, message)
