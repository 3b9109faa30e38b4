"""`make soak`: the intake under load, while it and Neo4j are killed, and while content expires."""

import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException

import grpc
import pytest

from cognition_protocols.sandbox.examples.otlp import build_export_request, to_protobuf
from cognition_protocols.sandbox.neo4j import Neo4j
from tests.intake.conftest import namespace, new_intake, operator, operator_env
from tests.support import chaos
from tests.support.graph import Graph
from tests.support.otlp import (
    PROTOBUF,
    export_grpc,
    export_http,
    generate_spans,
    read_stored_reports,
    send_otlp,
    wait_until_analyzed,
    wait_until_built,
)
from tests.support.services import make_intake_service
from tests.support.waiting import wait_until

__all__ = ["namespace", "new_intake", "operator", "operator_env"]

SENDERS = 4
NEO4J_KILLS = int(os.environ.get("NEO4J_KILLS", 3))
INTAKE_KILLS = 3 * NEO4J_KILLS
KEEP_SECONDS, PERIODS = 20, 9

pytestmark = [pytest.mark.extended, pytest.mark.timeout(2400)]


def deliver_spans(replicas, spans, rng):
    """Retry sending `spans` until they are acknowledged. Return the number of failed attempts."""
    body = to_protobuf(build_export_request(spans))
    failures = 0
    while True:
        replica = rng.choice(replicas)
        with suppress(OSError, HTTPException, grpc.RpcError):
            if rng.random() < 0.5:
                export_grpc(replica, body)
                return failures
            if export_http(replica, body, PROTOBUF).status == 200:
                return failures
        failures += 1
        time.sleep(0.5)


def test_no_acknowledged_span_is_lost_or_counted_twice(
    new_intake, operator, neo4j_server, graph, namespace
):
    stop, sent, failed = threading.Event(), {}, []

    def keep_sending(rng):
        while not stop.wait(0.5):
            session_id, spans = generate_spans(
                "both-protocols" if rng.random() < 0.1 else "never-used"
            )
            size = rng.randint(3, 20)
            for start in range(0, len(spans), size):
                failed.append(deliver_spans(replicas, spans[start : start + size], rng))
            sent[session_id] = Counter(span["name"] for span in spans)

    with new_intake() as first, new_intake() as second, ThreadPoolExecutor(SENDERS) as pool:
        replicas = [first, second]
        senders = [pool.submit(keep_sending, random.Random()) for _ in range(SENDERS)]
        targets = random.choices(replicas, k=INTAKE_KILLS) + [neo4j_server] * NEO4J_KILLS
        try:
            for target in random.sample(targets, len(targets)):
                # Wait for recovery first, so that each kill interrupts requests in flight.
                before = len(sent)
                wait_until(lambda: len(sent) > before + 10, 300)  # noqa: B023
                time.sleep(random.uniform(0, 8))
                target.kill()
                target.start()
        finally:
            stop.set()
        for sender in senders:
            sender.result()
        wait_until_analyzed(graph, namespace, 900)
        assert not any("Traceback" in replica.log_path.read_text() for replica in replicas)

    spans = sum(names.total() for names in sent.values())
    print(f"\n{spans} spans of {len(sent)} sessions; {sum(failed)} tries failed")
    assert sum(failed) > 0
    keys = {"invoke_agent": "agentCalls", "chat": "llmCalls", "execute_tool": "toolCalls"}
    reports = read_stored_reports(graph)
    assert sent == {
        name: Counter({span: report["counts"][key] for span, key in keys.items()})
        for name, report in reports.items()
    }
    assert [name for name, report in reports.items() if report["warnings"]] == []
    chaos.assert_no_duplicates(graph)


def test_the_store_stops_growing_under_steady_load(cluster, namespace, tmp_path):
    """Runs without an operator, because reports are retained and would grow the store."""
    # Neo4j uses the space of what was deleted again after a checkpoint.
    server = Neo4j(tmp_path / "neo4j", config=["db.checkpoint.interval.time=5s"])
    flags = ["--quiet-seconds=1", f"--keep-days={KEEP_SECONDS / 86400}"]
    sizes, content_counts, per_period = [], [], KEEP_SECONDS // 2
    with (
        server,
        make_intake_service(cluster, tmp_path, server.env, namespace.name, flags) as intake,
    ):
        graph = Graph(server.env)

        def count_content_nodes():
            nodes = "MATCH (n:CognitionChunk|State|LLMCall|ToolCall) RETURN count(*) AS n"
            return graph.query(nodes)[0]["n"]

        spans = generate_spans("both-protocols")[1]
        send_otlp(intake, spans)
        wait_until_built(graph)
        for _ in range(PERIODS):
            for _ in range(per_period):
                due = time.monotonic() + 2
                send_otlp(intake, generate_spans("both-protocols")[1])
                time.sleep(max(due - time.monotonic(), 0))
            files = (server.directory / "data" / "databases" / "neo4j").rglob("*")
            # That is Neo4j's queue of freed ids, which it starts anew at 50 MiB.
            store_files = (
                path for path in files if path.is_file() and "id-buffer" not in path.name
            )
            sizes.append(sum(path.stat().st_size for path in store_files) / 2**20)
            content_counts.append(count_content_nodes())
        graph.close()

    print(f"\nMiB on disk after each period: {' '.join(f'{size:.1f}' for size in sizes)}")
    print(f"nodes with content: {content_counts}")
    # A call is three nodes, and is kept for a period after it is built.
    assert 0 < max(content_counts) <= 2 * per_period * 3 * len(spans)
    # The Session nodes stay, for the reports.
    third = PERIODS // 3
    sent = third * per_period * len(to_protobuf(build_export_request(spans))) / 2**20
    assert sizes[-1] - sizes[-1 - third] <= sent / 3
