"""Infers markers from fixtures, and orders files for xdist. pyproject.toml lists the markers."""

import pytest

_MARKER_BY_FIXTURE = {
    "browser": "browser",
    "cluster": "server",
    "neo4j_server": "server",
    "empty_cluster": "server",
    "rabbitmq_server": "server",
}
_NON_UNIT_MARKERS = ("server", "browser", "slow", "extended")


def pytest_itemcollected(item):
    for fixture_name in _MARKER_BY_FIXTURE.keys() & item.fixturenames:
        item.add_marker(_MARKER_BY_FIXTURE[fixture_name])
    if not any(map(item.get_closest_marker, _NON_UNIT_MARKERS)):
        item.add_marker(pytest.mark.unit)


@pytest.fixture(autouse=True)
def _unit_marker_check(request):
    """Collection cannot see a fixture that a test requests with `getfixturevalue`."""
    yield
    if request.node.get_closest_marker("unit"):
        fixture_names = _MARKER_BY_FIXTURE.keys() & request.fixturenames
        assert not fixture_names, f"uses {fixture_names}; add the marker `server` or `browser`"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist, start the files that clear Neo4j's query plans, while it has few to lose.

    Files with `slow` tests follow, so that no worker is left with one last.
    """
    if hasattr(config, "workerinput"):
        for marker in ("slow", "clears_query_plans"):
            paths = {item.path for item in items if item.get_closest_marker(marker)}
            items.sort(key=lambda item, paths=paths: item.path not in paths)
