import pytest

from cognition_protocols.storage.neo4j.store import GraphStore
from tests.support.plugins import add_to_import_path


@pytest.fixture
def with_plugin(plugin_directory, monkeypatch):
    monkeypatch.setenv("MOODS", str(plugin_directory))
    with add_to_import_path(plugin_directory):
        yield


@pytest.fixture
async def store(graph):
    async with GraphStore(graph.settings) as store:
        yield store
