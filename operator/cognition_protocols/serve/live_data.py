"""The repository of ``serve --data``, which also fills its store: the intake and the analyses."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, Self

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.codes import get_code
from cognition_protocols.base.errors import DependencyError, Error, InputError, SessionNotFound
from cognition_protocols.base.formatting import pluralize
from cognition_protocols.base.settings import format_url_host
from cognition_protocols.intake.local_analyses import (
    CONCURRENCY,
    LocalAnalyses,
    hash_configuration,
    lock_analyzer,
)
from cognition_protocols.intake.server import load_certificate, receive_otlp
from cognition_protocols.intake.settings import IntakeSettings, ResultSettings
from cognition_protocols.protocols.catalog import read_declared_protocols
from cognition_protocols.queries.repository import ResultRepository
from cognition_protocols.queries.stores import DataDirectory
from cognition_protocols.runtime.http_server import open_listeners
from cognition_protocols.runtime.retry import OutageLogger
from cognition_protocols.runtime.shutdown import run_background_tasks
from cognition_protocols.storage.model import hash_key
from cognition_protocols.storage.sqlite.store import SqliteStore

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


class LiveDataDirectory(DataDirectory):
    """Binds the OTLP port in the constructor, so ``otlp_url`` is valid before it is entered.

    ``protocol_files`` replace the stored definitions; with none, those stay in effect. The
    sessions of ``files`` are loaded into the store whenever they change.
    """

    def __init__(
        self,
        directory: Path,
        pipeline: Pipeline,
        settings: IntakeSettings,
        *,
        otlp_port: int,
        protocol_files: Sequence[Path] = (),
        files: ResultRepository | None = None,
        content: bool = True,
    ) -> None:
        super().__init__(directory, pipeline.catalog, content=content)
        self._pipeline, self._settings, self._declarations = (
            pipeline,
            settings,
            pipeline.declarations,
        )
        self.prices = pipeline.prices
        self._protocol_files, self._files = protocol_files, files
        # An analysis of an unfinished session must neither cost money nor be sent anywhere.
        self._analyzes_early = not (pipeline.has_judge or ResultSettings.load().results_endpoint)
        self._applied_contents: list[bytes | None] = []
        self._protocol_error: str | None = None
        self._unloaded_ids: set[str] = set()
        self._certificate = load_certificate(settings)
        host = settings.intake_host
        self._listeners = open_listeners(host, otlp_port, hint="change --otlp-port")
        scheme, port = "https" if self._certificate else "http", self._listeners[0].getsockname()[1]
        self.otlp_url = f"{scheme}://{format_url_host(host.strip('[]'))}:{port}"

    def _create_sqlite_store(self) -> SqliteStore:
        return SqliteStore(self.directory, create=True, builds_early=self._analyzes_early)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            for listener in self._listeners:
                stack.enter_context(listener)
            await super().__aenter__()
            stack.push_async_exit(super().__aexit__)
            await self.store.check(writable=True)
            stack.enter_context(lock_analyzer(self.directory))
            await self.store.reclaim_leases()
            # The cause of a failure may have been a setting that is now corrected.
            await self.store.retry_failed_analyses()
            await self.store.record_configuration(
                hash_configuration(self._pipeline), reanalyze=True
            )
            if self._protocol_files:
                await self._apply_protocol_files()
            await self._refresh_catalog()
            pipeline = stack.enter_context(self._pipeline.isolated(CONCURRENCY, min_workers=1))
            analyses = LocalAnalyses(self.store, pipeline)
            tasks = [analyses.run()]
            if self._protocol_files:
                tasks.append(self._follow_protocol_files())
            if self._files:
                tasks.append(self._follow_files(await stack.enter_async_context(self._files)))
            await stack.enter_async_context(run_background_tasks(*tasks))
            await stack.enter_async_context(
                receive_otlp(
                    self.store, analyses, self._settings, self._listeners, self._certificate
                )
            )
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        await self._exit_stack.__aexit__(*exception)

    async def _follow_protocol_files(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self._apply_protocol_files()
                self._protocol_error = None
            except (InputError, DependencyError) as error:
                message = f"{error}; the last valid protocols stay in effect"
                if message != self._protocol_error:
                    logger.warning("%s", message)
                self._protocol_error = message

    async def _apply_protocol_files(self) -> None:
        """Apply the files if they have changed. The store then enqueues its sessions."""
        contents = await asyncio.to_thread(list, map(_read_file, self._protocol_files))
        if contents == self._applied_contents:
            return
        definitions = await asyncio.to_thread(read_declared_protocols, self._protocol_files)
        # Change the catalog first, so that no enqueued session is analysed with the old one.
        self._local_protocols.update(definitions)
        for definition in definitions.values():
            self.catalog.add_definition(definition)
        await self.store.replace_definitions(definitions.values())
        self._local_protocols.intersection_update(definitions)
        await self._refresh_catalog()
        self._applied_contents = contents
        logger.info("applied the protocols %s", ", ".join(definitions))

    async def _follow_files(self, files: ResultRepository) -> None:
        """Load each session that changes. One that disappears from the files stays stored."""
        outage = OutageLogger(logger, "loading the files")
        loaded_versions: dict[str, object] = {}
        pending_versions: dict[str, object] = {}
        while True:
            try:
                pending_versions |= (await files.poll_versions())[0]
                while pending_versions:
                    session_id = next(reversed(pending_versions))
                    if (version := pending_versions[session_id]) != loaded_versions.get(session_id):
                        # A version contains the key that decrypts the session's cached result.
                        await self._load_session(files, session_id, hash_key(repr(version)))
                    loaded_versions[session_id] = pending_versions.pop(session_id)
                outage.record_recovery()
            except Error as error:
                outage.record_failure(error)
            await asyncio.sleep(_POLL_SECONDS)

    async def _load_session(self, files: ResultRepository, session_id: str, version: str) -> None:
        self._unloaded_ids.discard(session_id)
        try:
            if not await self.store.needs_file_version(session_id, version):
                return
            # A live session gets another version when it becomes quiet.
            warnings = (await files.get_result(session_id)).warnings
            live_warnings = [text for text in warnings if get_code(text) == "SessionLive"]
            if self._analyzes_early or not live_warnings:
                session = await files.get_session(session_id)
                session.warnings += live_warnings
                await self.store.load_file_version(session, version)
        except SessionNotFound:
            pass
        except DependencyError:
            raise
        except Error as error:
            logger.warning("cannot load session %r: %s", session_id, error)
            self._unloaded_ids.add(session_id)

    async def _list_read_errors(self) -> list[str]:
        errors = await super()._list_read_errors()
        if self._protocol_error:
            errors.append(self._protocol_error)
        if self._unloaded_ids:
            count = pluralize(len(self._unloaded_ids), "session")
            errors.append(f"{count} of the files could not be loaded; see the log")
        return errors + (await self._list_file_errors(self._files) if self._files else [])

    async def _list_file_errors(self, files: ResultRepository) -> list[str]:
        try:
            # Unlike the next call, this does not wait for the first read.
            await files.check()
            messages = await files._list_read_errors()
        except Error as error:
            return [str(error)]
        if messages and not self.has_content:
            return ["some files could not be read; see the log"]
        return messages


def _read_file(path: Path) -> bytes | None:
    with suppress(OSError):
        return path.read_bytes()
    return None
