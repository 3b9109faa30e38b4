"""Chooses the store that a command uses."""

from pathlib import Path

lazy from cognition_protocols.storage.interface import Store
lazy from cognition_protocols.storage.neo4j.settings import GraphSettings
lazy from cognition_protocols.storage.neo4j.store import GraphStore
lazy from cognition_protocols.storage.sqlite.store import SqliteStore


def create_store(data: Path | None = None, *, create: bool = False) -> Store:
    """Return the embedded store in ``data``, which ``create`` allows to be new, or the graph."""
    if data:
        return SqliteStore(data.expanduser(), create=create)
    return GraphStore(GraphSettings.load())
