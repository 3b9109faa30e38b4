import subprocess

import pytest

from cognition_protocols.kube.kinds import ANALYSES
from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from cognition_protocols.sandbox.process import get_inherited_environment
from tests.support.kube import create_namespace
from tests.support.queue import Queues


@pytest.fixture
def queues(rabbitmq_server):
    return Queues(rabbitmq_server.url)


@pytest.fixture
def namespace(cluster):
    name = create_namespace(cluster)
    yield name
    # Other tests' operators may watch all namespaces.
    cluster.start().kubectl("delete", "--raw", ANALYSES.build_path(name))


@pytest.fixture
def load_sessions(graph):
    """Clears the graph, and returns a function that loads small sessions with the given ids."""
    graph.clear()

    def write(*session_ids, example="never-used"):
        graph.load(*(generate_session(name, EXAMPLES[example]) for name in session_ids))

    return write


@pytest.fixture
def launch_service():
    """A function that launches a service. Teardown kills the service and prints its log."""
    launched = []

    def start(service):
        launched.append(service)
        service.launch()
        return service

    yield start
    for service in launched:
        service.kill()
        print(f"--- {service.name}\n{service.log()[-10_000:]}")


@pytest.fixture
def run_process():
    def run_to_completion(command, env):
        return subprocess.run(
            command,
            env=get_inherited_environment() | env,
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run_to_completion
