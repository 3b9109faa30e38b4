from uuid import uuid4

import pytest

from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from cognition_protocols.sandbox.judge import ScriptedJudge
from tests.support.kube import Namespace
from tests.support.services import make_operator_service


@pytest.fixture(scope="session")
def operator_env(neo4j_server, plugin_directory):
    return neo4j_server.env | {"PYTHONPATH": str(plugin_directory), "MOODS": str(plugin_directory)}


@pytest.fixture
def load_example(graph):
    """A function that loads an example session and returns its id."""

    def load(name="no-protocol", session_id=None):
        session_id = session_id or f"{name}-{uuid4().hex[:8]}"
        graph.load(generate_session(session_id, EXAMPLES[name]))
        return session_id

    return load


@pytest.fixture(scope="module")
def shared_namespace(cluster, operator_env, tmp_path_factory):
    """A namespace with a running `.operator` and `.judge`, shared by a module's tests."""
    namespace = Namespace(cluster)
    directory = tmp_path_factory.mktemp("operator")
    with ScriptedJudge() as namespace.judge:
        env = operator_env | namespace.judge.env
        with make_operator_service(cluster, directory, env, namespace.name) as namespace.operator:
            yield namespace
    namespace.delete()


@pytest.fixture
def namespace(cluster):
    namespace = Namespace(cluster)
    yield namespace
    cluster.start()
    namespace.delete()


@pytest.fixture
def start_operators(cluster, namespace, operator_env, tmp_path):
    """A function that starts one operator per list of flags. Teardown kills them."""
    services = []

    def start(*flag_sets, env=()):
        variables = operator_env | dict(env)
        new_services = [
            make_operator_service(cluster, tmp_path, variables, namespace.name, flags=flags)
            for flags in flag_sets
        ]
        services.extend(new_services)
        for service in new_services:
            service.launch()
        return [service.start() for service in new_services]

    yield start
    for service in services:
        service.kill()
        print(f"--- {service.log_path}\n{service.log_path.read_text()[-6000:]}")
