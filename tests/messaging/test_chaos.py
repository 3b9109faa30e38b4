"""Kills and restarts each component with dozens of messages in flight."""

from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from cognition_protocols.kube.kinds import ANALYSES
from tests.support.chaos import (
    assert_no_duplicates,
    assert_outputs_published,
    assert_reports_complete,
    delete_reports,
    load_example_sessions,
)
from tests.support.graph import Graph
from tests.support.kube import create_namespace, list_analyses
from tests.support.queue import Queues
from tests.support.services import make_bridge_service, make_operator_service, make_worker_service
from tests.support.waiting import wait_until

# The first test also starts the servers and loads the sessions: minutes on a busy machine.
pytestmark = [pytest.mark.slow, pytest.mark.clears_query_plans, pytest.mark.timeout(900)]

SESSIONS = [f"chaos-{number:03}" for number in range(60)]
KEEP_SUCCEEDED = 10


@pytest.fixture(scope="module")
def system(tmp_path_factory, cluster, neo4j_server, rabbitmq_server):
    directory, namespace = tmp_path_factory.mktemp("chaos"), create_namespace(cluster)
    bridged, direct = Queues(rabbitmq_server.url), Queues(rabbitmq_server.url)
    limits = {
        "COGNITION_PROTOCOLS_MAX_UNFINISHED": "20",
        "COGNITION_PROTOCOLS_KEEP_SUCCEEDED": str(KEEP_SUCCEEDED),
    }
    ours = {
        "bridge": make_bridge_service(directory, cluster, namespace, bridged, limits),
        "operator": make_operator_service(cluster, directory, neo4j_server.env, namespace),
        "worker": make_worker_service(
            directory, neo4j_server, direct, "--max-inflight-messages", "4"
        ),
    }
    servers = {"RabbitMQ": rabbitmq_server, "Neo4j": neo4j_server, "kube-apiserver": cluster}
    with ExitStack() as cleanup:
        cleanup.callback(cluster.kubectl, "delete", "--raw", ANALYSES.build_path(namespace))
        graph = cleanup.enter_context(closing(Graph(neo4j_server.env)))
        graph.clear()
        for service in ours.values():
            service.launch()
            cleanup.callback(service.kill)
        yield SimpleNamespace(
            expected=load_example_sessions(graph, SESSIONS),
            ours=ours,
            parts=ours | servers,
            queues={"bridged": bridged, "direct": direct},
            namespace=namespace,
        )


@pytest.mark.parametrize(
    ("target", "routes"),
    [
        ("bridge", ["bridged"]),
        ("operator", ["bridged"]),
        ("worker", ["direct"]),
        ("RabbitMQ", ["bridged", "direct"]),
        ("Neo4j", ["bridged", "direct"]),
        ("kube-apiserver", ["bridged"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_kill_causes_no_loss_or_duplicates(system, graph, cluster, target, routes):
    delete_reports(graph)
    for service in system.ours.values():
        service.start()
    size = len(SESSIONS) // len(routes)
    sessions_by_queues = {
        system.queues[name]: SESSIONS[n * size :][:size] for n, name in enumerate(routes)
    }

    # The consumers are frozen while the messages are sent, so that they cannot process them all
    # before the kill.
    consumers = [system.ours["bridge"], system.ours["worker"]]
    for consumer in consumers:
        consumer.freeze()
    for queues, session_ids in sessions_by_queues.items():
        queues.send(*session_ids)
    for consumer in consumers:
        consumer.thaw()
    reports = "MATCH (r:CognitionProtocolReport) RETURN count(r) AS count"
    report_count = wait_until(lambda: (n := graph.query(reports)[0]["count"]) >= 10 and n)
    system.parts[target].kill()
    assert report_count < len(SESSIONS)
    system.parts[target].start()

    for queues, session_ids in sessions_by_queues.items():
        assert_outputs_published(queues, session_ids)
    assert_reports_complete(graph, system.expected)
    assert_no_duplicates(graph)
    assert [name for name, service in system.ours.items() if not service.running] == []
    wait_until(lambda: len(list_analyses(cluster, system.namespace)) <= KEEP_SUCCEEDED)
    for queues in sessions_by_queues:
        queues.take(queues.output)
