"""The Python API's entry points for the results in Neo4j and in an embedded store."""

import os
from collections.abc import Iterator
from pathlib import Path

from cognition_protocols.base.formatting import pluralize
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.queries.repository import StoredResults
from cognition_protocols.queries.source import Callbacks, open_blocking
from cognition_protocols.results.filters import FilterDiagnostics, Selection
from cognition_protocols.results.model import SessionResult
from cognition_protocols.storage.neo4j.settings import GraphSettings

# The driver is slow to import, and a query of files does not need it.
lazy from cognition_protocols.storage.neo4j.store import MonitoredGraphStore
lazy from cognition_protocols.storage.sqlite.store import SqliteStore


class Graph(StoredResults):
    """``settings`` default to the ``NEO4J_`` variables. It analyses nothing."""

    def __init__(
        self,
        settings: GraphSettings | None = None,
        catalog: Catalog | None = None,
        *,
        content: bool = True,
    ) -> None:
        catalog, settings = catalog or Catalog.load(), settings or GraphSettings.load()
        super().__init__(lambda: MonitoredGraphStore(settings), catalog, content=content)


class DataDirectory(StoredResults):
    """The store that ``serve --data`` or ``load --data`` keeps in ``directory``."""

    store: SqliteStore
    store_name = "the store"

    def __init__(
        self,
        directory: str | os.PathLike[str],
        catalog: Catalog | None = None,
        *,
        content: bool = True,
    ) -> None:
        self.directory = Path(directory).expanduser()
        super().__init__(self._create_sqlite_store, catalog or Catalog.load(), content=content)

    def _create_sqlite_store(self) -> SqliteStore:
        return SqliteStore(self.directory)

    def _iter_results(
        self, diagnostics: FilterDiagnostics, callbacks: Callbacks
    ) -> Iterator[SessionResult]:
        with open_blocking(self) as blocking:
            blocking.run(lambda source: source._warn_of_missing_results(callbacks))
        return super()._iter_results(diagnostics, callbacks)

    async def _prepare_scan(self, selection: Selection, callbacks: Callbacks) -> None:
        await self._warn_of_missing_results(callbacks)
        await super()._prepare_scan(selection, callbacks)

    async def _warn_of_missing_results(self, callbacks: Callbacks) -> None:
        for warning in await self._format_read_errors():
            callbacks.on_warning(warning)

    async def _list_read_errors(self) -> list[str]:
        if count := await self.store.count_missing_results():
            return [f"the analysis of {pluralize(count, 'session')} is pending or has failed"]
        return []


def create_stored_results(
    data: str | os.PathLike[str] | None, catalog: Catalog | None = None, *, content: bool = True
) -> StoredResults:
    """Return the results in the data directory ``data`` or, if it is None, in the graph."""
    if data is None:
        return Graph(catalog=catalog, content=content)
    return DataDirectory(data, catalog, content=content)
