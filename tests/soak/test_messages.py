"""`make soak-queue`: the bridge and the operator under load, while each component is killed."""

import json
import math
import os
import random
import time
from collections import Counter, defaultdict
from contextlib import suppress

import psutil
import pytest

from cognition_protocols.kube.kinds import ANALYSES
from cognition_protocols.kube.settings import OperatorSettings, ResourceSettings
from cognition_protocols.sandbox.loopback import is_http_ok
from cognition_protocols.sandbox.neo4j import Neo4j
from tests.soak.copies import load_copies
from tests.support import chaos
from tests.support.kube import create_namespace
from tests.support.queue import Queues
from tests.support.services import make_bridge_service, make_operator_service

SIZE = int(os.environ.get("SOAK_SIZE", "10000").replace(",", ""))
assert SIZE >= 200, "SIZE must be at least 200, so that messages are in flight at each fault"

#: Each round injects every fault once.
ROUNDS = math.ceil(SIZE / 25_000)
# The last messages meet no fault, so that a leak is not hidden by a restart.
SHARE_UNDER_FAULTS = 0.7
FROZEN_SECONDS = 30
STEP_SECONDS = min(SIZE / 2000, 5)
STALL_SECONDS = 600
# Messages in flight in the bridge when it reaches a limit, or when a fault is injected.
SLACK = 100
# The defaults, unless the run is too small to reach them.
MAX_UNFINISHED = min(ResourceSettings().max_unfinished, SIZE // 10)
KEEP_SUCCEEDED = min(ResourceSettings().keep_succeeded, SIZE // 2)
MAX_MEMORY_GROWTH = 1.5

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1800 + SIZE // 5)]


@pytest.fixture(scope="module")
def neo4j_server(tmp_path_factory):
    """Light mode keeps its first query plans and is slower, so only small runs use it."""
    config = ["server.memory.pagecache.size=2g", "db.checkpoint.interval.time=1m"]
    with Neo4j(tmp_path_factory.mktemp("neo4j"), config=config, light=SIZE < 2000) as server:
        yield server


@pytest.fixture
def expected(graph):
    # A session for each message, or a later one would cover for a write that was lost.
    start_time = time.monotonic()
    loaded = load_copies(graph, [f"soak-{number}" for number in range(SIZE)])
    graph.query("CALL db.prepareForReplanning(3600)")
    print(f"\n{SIZE:,} sessions stored in {time.monotonic() - start_time:.0f} s")
    return loaded


class Gauges:
    """The resources in etcd, and the memory of each process in MiB."""

    def __init__(self, cluster, namespace, services):
        self.cluster, self.namespace, self.services = cluster, namespace, services
        self.resources, self.children, self.memory = [], [], defaultdict(list)

    def sample(self):
        path = f"{ANALYSES.build_path(self.namespace)}?limit=1"
        page = json.loads(self.cluster.kubectl("get", "--raw", path))
        self.resources.append(len(page["items"]) + page["metadata"].get("remainingItemCount", 0))
        for name, service in self.services.items():
            self.memory[name].append(psutil.Process(service.pid).memory_info().rss / 2**20)
        # Child processes vary with the load, so both their count and the largest size are bounded.
        sizes, operator = [], psutil.Process(self.services["operator"].pid)
        for child in operator.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                # One that was only just forked still counts its parent's pages.
                if child.cmdline() != operator.cmdline():
                    sizes.append(child.memory_info().rss / 2**20)
        self.children.append(len(sizes))
        self.memory["largest child"].append(max(sizes, default=0))

    def __str__(self):
        sizes = ", ".join(f"{name} {sizes[-1]:.0f} MiB" for name, sizes in self.memory.items())
        return f"{self.resources[-1]:,} resources, {sizes}"


def send_under_faults(queues, names, gauges, faults):
    """Send `names` and return the output counts. Faults are scheduled by progress, not time."""
    plan = [name for _ in range(ROUNDS) for name in random.sample(list(faults), len(faults))]
    gap = SHARE_UNDER_FAULTS * len(names) / len(plan)
    due = [*(round(gap * (number + 1)) for number in range(len(plan))), len(names)]
    sent, fault_count, outputs = 0, 0, Counter()
    start_time = last_progress_time = last_log_time = time.monotonic()
    while len(outputs) < len(names):
        fault = plan[fault_count] if len(outputs) >= due[fault_count] else None
        fault_count += bool(fault)
        # Send twice the bridge's limit to keep it saturated, but not far past the next fault.
        if batch := names[sent : min(len(outputs), due[fault_count]) + 2 * MAX_UNFINISHED]:
            queues.send(*batch)
            sent += len(batch)
        if fault or time.monotonic() > last_log_time + 60:
            last_log_time = time.monotonic()
            line = f"{last_log_time - start_time:5.0f} s: {len(outputs):,} answered, {gauges}"
            print(line + (f"; now: {fault}" if fault else ""), flush=True)
        if fault:
            faults[fault]()
        time.sleep(STEP_SECONDS)
        gauges.sample()
        before = len(outputs)
        outputs.update(message["session_id"] for message in queues.take_json(queues.output))
        last_progress_time = time.monotonic() if len(outputs) > before else last_progress_time
        assert time.monotonic() - last_progress_time < STALL_SECONDS, (
            f"stuck at {len(outputs):,} answers"
        )
        assert [letter.headers for letter in queues.take(queues.dead)] == []
    seconds = time.monotonic() - start_time
    print(f"{fault_count} faults in {seconds:.0f} s; {len(names) / seconds:.1f} messages a second")
    assert fault_count == len(plan)
    return outputs


def test_faults_cause_no_loss_duplicates_or_leaks(
    expected, tmp_path, cluster, neo4j_server, rabbitmq_server, graph
):
    namespace, queues = create_namespace(cluster), Queues(rabbitmq_server.url)
    # Nobody reads the feedback.
    queues.declare(queues.feedback, x_max_length=1000)
    limits = {
        "COGNITION_PROTOCOLS_MAX_UNFINISHED": str(MAX_UNFINISHED),
        "COGNITION_PROTOCOLS_KEEP_SUCCEEDED": str(KEEP_SUCCEEDED),
    }

    def kill(target):
        return lambda: (target.kill(), target.start())

    def freeze():
        neo4j_server.freeze()
        time.sleep(FROZEN_SECONDS)
        assert all(is_http_ok(service.port, "/healthz") for service in services.values())
        neo4j_server.thaw()

    with (
        make_operator_service(cluster, tmp_path, neo4j_server.env, namespace) as operator,
        make_bridge_service(tmp_path, cluster, namespace, queues, limits) as bridge,
    ):
        services = {"operator": operator, "bridge": bridge}
        targets = {**services, "RabbitMQ": rabbitmq_server, "Neo4j": neo4j_server, "API": cluster}
        faults = {f"kill {name}": kill(target) for name, target in targets.items()}
        # The idle size is taken after a session with both protocols, which loads all the code.
        first, *names = expected
        queues.send(first)
        queues.take(queues.output, 1, STALL_SECONDS)
        gauges = Gauges(cluster, namespace, services)
        gauges.sample()
        outputs = send_under_faults(queues, names, gauges, faults | {"freeze Neo4j": freeze})

    duplicate_count = outputs.total() - len(outputs)
    print(f"{duplicate_count} outputs were repeats; at most {max(gauges.resources):,} resources")
    for name, sizes in gauges.memory.items():
        print(f"{name}: {sizes[0]:.0f} MiB idle, at most {max(sizes):.0f} MiB")
    print(f"at most {max(gauges.children)} children")

    start_time = time.monotonic()
    assert set(outputs) == set(names)
    chaos.assert_reports_complete(graph, expected)
    chaos.assert_no_duplicates(graph)
    print(
        f"reports are whole and none is doubled; checked in {time.monotonic() - start_time:.0f} s"
    )
    assert duplicate_count <= SLACK * ROUNDS
    assert max(gauges.resources) <= KEEP_SUCCEEDED + MAX_UNFINISHED + SLACK
    # Each may be in the middle of being replaced.
    assert max(gauges.children) <= 2 * OperatorSettings().max_concurrent_analyses
    assert [
        name for name, sizes in gauges.memory.items() if max(sizes) > MAX_MEMORY_GROWTH * sizes[0]
    ] == []
