"""`make soak`: operator latency with a huge session, at failover, and for a new definition."""

import json
import signal
import time
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from cognition_protocols.kube.kinds import PROTOCOLS
from cognition_protocols.sandbox.examples import SMALL, TYPICAL, generate_session
from cognition_protocols.sandbox.loopback import is_http_ok
from tests.support.kube import create_namespace
from tests.support.queue import Queues
from tests.support.services import make_bridge_service, make_operator_service, scrape_metric
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.extended, pytest.mark.timeout(2400)]


@pytest.fixture
def system(tmp_path, cluster, neo4j_server, rabbitmq_server):
    namespace, queues = create_namespace(cluster), Queues(rabbitmq_server.env["RABBITMQ_URL"])
    with (
        make_operator_service(cluster, tmp_path, neo4j_server.env, namespace) as operator,
        make_bridge_service(tmp_path, cluster, namespace, queues) as bridge,
    ):
        yield namespace, queues, {"operator": operator, "bridge": bridge}


def test_a_huge_session_does_not_block_other_sessions_probes_or_the_lease(graph, system):
    _, queues, services = system
    graph.load(generate_session("small", SMALL))
    graph.load(generate_session("huge", replace(TYPICAL, model_calls=6000, text_bytes=200_000_000)))
    queues.send("small")  # Neo4j plans the statements on first use, which takes seconds.
    queues.take(queues.output, 1)
    output_counts, latencies, probe_times = Counter(), [], []

    def has_small_session_output():
        start_time = time.monotonic()
        assert is_http_ok(services["operator"].port, "/healthz")
        probe_times.append(time.monotonic() - start_time)
        output_counts.update(message["session_id"] for message in queues.take_json(queues.output))
        return output_counts["small"] > len(latencies)

    # One after another, so that they meet the huge session in each of its stages.
    start = time.monotonic()
    queues.send("huge")
    while not output_counts["huge"]:
        send_time = time.monotonic()
        queues.send({"session_id": "small", "job_id": str(len(latencies))})
        wait_until(has_small_session_output, 600)
        latencies.append(time.monotonic() - send_time)
    total_seconds = time.monotonic() - start

    print(f"\n{len(latencies)} small sessions in the {total_seconds:.1f} s of the huge one")
    print(
        f"the slowest took {max(latencies):.2f} s, and the slowest probe {max(probe_times):.2f} s"
    )
    assert max(latencies) < total_seconds / 3
    assert len(graph.read_metrics("huge")) == 40
    assert "lost the Lease" not in services["operator"].log()


def test_standby_failover_latency(tmp_path, cluster, neo4j_server):
    namespace = create_namespace(cluster)
    with (
        make_operator_service(cluster, tmp_path, neo4j_server.env, namespace) as active,
        make_operator_service(cluster, tmp_path, neo4j_server.env, namespace) as standby,
    ):
        for signal_number in [signal.SIGTERM] * 3 + [signal.SIGKILL] * 3:
            standby.start()
            wait_until(partial(scrape_metric, active, "leader"))
            assert not scrape_metric(standby, "leader")
            start_time = time.monotonic()
            active.send_signal(signal_number)
            wait_until(partial(scrape_metric, standby, "leader"))
            print(f"\nafter {signal_number.name}: {time.monotonic() - start_time:.1f} s", end="")
            active.wait()
            active, standby = standby, active


def test_definition_registration_latency(cluster, system):
    for number in range(3):
        name = f"declared-{number}"
        definition = {"apiVersion": PROTOCOLS.api_version, "kind": PROTOCOLS.name}
        definition |= {"metadata": {"name": name}, "spec": {"skillPrefixes": [f"{name}-"]}}
        start_time = time.monotonic()
        cluster.kubectl("create", "--validate=false", "-f", "-", input=json.dumps(definition))
        wait_until(lambda: f"protocol '{name}'" in system[2]["operator"].log())  # noqa: B023
        print(f"\nin use after {time.monotonic() - start_time:.2f} s, kubectl included", end="")
        cluster.kubectl("delete", PROTOCOLS.plural, name)
