import logging
import socket

import neo4j
import pytest

from cognition_protocols.base.errors import GraphUnavailable, InputError
from cognition_protocols.storage.neo4j.settings import GraphSettings
from cognition_protocols.storage.neo4j.store import GraphStore


@pytest.fixture
def settings(monkeypatch):
    def settings(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"NEO4J_{name}", value)
        return GraphSettings.load()

    return settings


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("bolt://localhost:7687", None, "neo4j")),
        ({"HOST": "db", "PORT": "1", "DB": "d"}, ("bolt://db:1", None, "d")),
        ({"HOST": "::1"}, ("bolt://[::1]:7687", None, "neo4j")),
        ({"URI": "neo4j+s://db", "PORT": "tcp://db:7687"}, ("neo4j+s://db", None, "neo4j")),
        ({"AUTH": "me/pa/ss", "PASSWORD": ""}, ("bolt://localhost:7687", ("me", "pa/ss"), "neo4j")),
        (
            {"AUTH": "a/b", "USER": "c", "PASSWORD": "d"},
            ("bolt://localhost:7687", ("c", "d"), "neo4j"),
        ),
    ],
)
def test_the_platforms_variables_are_understood(settings, variables, expected):
    loaded_settings = settings(**variables)
    assert (
        loaded_settings.address,
        loaded_settings.credentials,
        loaded_settings.database,
    ) == expected


@pytest.mark.parametrize(
    "variables", [{"AUTH": "hunter2"}, {"URI": "bolt://me:hunter2@db"}, {"URI": "http://db"}]
)
def test_a_wrong_setting_is_named_and_its_secret_is_not(settings, variables):
    with pytest.raises(InputError, match=f"NEO4J_{next(iter(variables))}") as raised:
        GraphStore(settings(**variables))
    assert "hunter2" not in str(raised.value)


async def test_an_unreachable_graph_does_not_stop_start_up(settings):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with GraphStore(settings(URI=f"bolt://127.0.0.1:{closed.getsockname()[1]}")) as store:
            with pytest.raises(GraphUnavailable, match=r"\d \(Connection refused\); check"):
                await store.read("s1")


async def test_rejected_credentials_are_permanent_only_at_startup(settings, graph):
    async with GraphStore(settings(URI=graph.env["NEO4J_URI"], AUTH="nobody/hunter2")) as store:
        with pytest.raises(GraphUnavailable, match="rejected the credentials") as at_start:
            await store.check()
        with pytest.raises(GraphUnavailable, match="rejected the credentials") as later:
            await store.read("s1")
    assert (at_start.value.permanent, later.value.permanent) == (True, False)
    assert "hunter2" not in str(at_start.value)


async def test_a_missing_database_is_named(graph):
    async with GraphStore(graph.settings.model_copy(update={"database": "absent"})) as store:
        with pytest.raises(GraphUnavailable, match="'absent'; check NEO4J_DATABASE"):
            await store.check()


async def test_only_the_configured_database_is_routed_and_a_check_changes_nothing(graph, caplog):
    routed = graph.settings.model_copy(update={"uri": f"neo4j{graph.settings.uri[4:]}"})
    count = "MATCH (n:CognitionDetection) RETURN count(n)"
    before = graph.query(count)
    with caplog.at_level(logging.DEBUG, "neo4j"):
        async with GraphStore(routed) as store:
            assert (await store.check(writable=True)).endswith("database neo4j")
    routes = [line for line in caplog.messages if "C: ROUTE" in line]
    assert routes and all("'db': 'neo4j'" in line for line in routes)
    assert graph.query(count) == before


@pytest.mark.parametrize(
    ("scheme", "code", "message", "is_permanent"),
    [
        ("bolt", "Cluster.NotALeader", r"set NEO4J_URI to neo4j://127\.0\.0\.1:", True),
        ("neo4j", "Cluster.NotALeader", "is not ready", False),
        ("bolt", "General.WriteOnReadOnlyAccessDatabase", "is read-only", False),
    ],
)
async def test_a_server_that_rejects_writes_is_reported(
    graph, monkeypatch, scheme, code, message, is_permanent
):
    """Neo4j Community has no followers, so the test makes the driver raise the error."""

    async def raise_error(*_):
        raise neo4j.exceptions.Neo4jError._hydrate_neo4j(code=f"Neo.ClientError.{code}")

    monkeypatch.setattr(neo4j.AsyncTransaction, "run", raise_error)
    settings = graph.settings.model_copy(update={"uri": scheme + graph.settings.uri[4:]})
    async with GraphStore(settings) as store:
        await store.check()
        with pytest.raises(GraphUnavailable, match=message) as at_start:
            await store.check(writable=True)
        with pytest.raises(GraphUnavailable, match=message) as later:
            await store.query("CREATE ()")
    assert (at_start.value.permanent, later.value.permanent) == (is_permanent, False)
