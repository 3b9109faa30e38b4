import json
from contextlib import ExitStack

import pytest

from tests.support.command import EXAMPLES
from tests.support.http_server import load_and_analyze, run_server


@pytest.fixture
def serve():
    """Factory of per-test servers: `serve(path)` or `serve(graph=graph, content=False)`."""
    with ExitStack() as stack:
        yield lambda *paths, **options: stack.enter_context(run_server(*paths, **options))


@pytest.fixture(scope="session")
def served_files():
    """One server of the example sessions, for all tests that only read."""
    with run_server(EXAMPLES) as server:
        yield server


@pytest.fixture
def served_graph(graph, serve):
    """A server of a graph that holds the example sessions, and nothing else."""
    graph.clear()
    load_and_analyze(graph, [json.loads(path.read_bytes()) for path in sorted(EXAMPLES.iterdir())])
    return serve(graph=graph)
