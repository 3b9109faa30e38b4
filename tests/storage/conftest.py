"""A test that uses `create_store` or `store` runs against every implementation."""

from functools import partial

import pytest

from cognition_protocols.storage.neo4j.store import GraphStore
from cognition_protocols.storage.sqlite.store import SqliteStore


@pytest.fixture
def neo4j_factory(graph):
    graph.clear()
    yield partial(GraphStore, graph.settings)
    graph.clear()


@pytest.fixture
def sqlite_factory(tmp_path):
    return partial(SqliteStore, tmp_path / "data", create=True)


@pytest.fixture(params=["sqlite", pytest.param("neo4j", marks=pytest.mark.server)])
def create_store(request):
    """Creates stores on one empty database. It takes the keywords `limits` and `totals`."""
    return request.getfixturevalue(f"{request.param}_factory")


@pytest.fixture
async def store(create_store):
    async with create_store() as store:
        yield store
