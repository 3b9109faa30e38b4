import pytest

from cognition_protocols.sandbox.judge import ScriptedJudge
from cognition_protocols.storage.neo4j.store import GraphStore
from tests.support.graph import Graph
from tests.support.kube import Namespace
from tests.support.services import make_intake_service, make_operator_service


@pytest.fixture(scope="module")
def namespace(cluster, neo4j_server):
    """A namespace shared by a module's tests. The graph is cleared before and after them."""
    graph, namespace = Graph(neo4j_server.env), Namespace(cluster)
    graph.clear()
    yield namespace
    namespace.delete()
    graph.clear()
    graph.close()


@pytest.fixture(scope="module")
def judge():
    with ScriptedJudge() as judge:
        yield judge


@pytest.fixture(scope="module")
def operator_env(neo4j_server):
    return neo4j_server.env


@pytest.fixture(scope="module")
def operator(cluster, namespace, operator_env, tmp_path_factory):
    directory = tmp_path_factory.mktemp("operator")
    with make_operator_service(cluster, directory, operator_env, namespace.name) as operator:
        yield operator


@pytest.fixture(scope="module")
def new_intake(cluster, namespace, neo4j_server, tmp_path_factory):
    """A function that creates an intake, not yet started. Settings omit the variable prefix."""

    def create_intake(*flags, **settings):
        env = {f"COGNITION_PROTOCOLS_{name.upper()}": str(v) for name, v in settings.items()}
        env = neo4j_server.env | {"COGNITION_PROTOCOLS_QUIET_SECONDS": "0.2"} | env
        directory = tmp_path_factory.mktemp("intake")
        return make_intake_service(cluster, directory, env, namespace.name, flags=flags)

    return create_intake


@pytest.fixture(scope="module")
def intake(new_intake):
    with new_intake() as intake:
        yield intake
    assert [line for line in intake.log_path.read_text().splitlines() if "Traceback" in line] == []


@pytest.fixture
async def connection(graph):
    """A store on a graph that is empty before and after the test."""
    graph.clear()
    async with GraphStore(graph.settings) as connection:
        yield connection
    graph.clear()
