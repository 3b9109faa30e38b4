"""`make test-senders`: the Node SDK and a real Collector, which take minutes to fetch and build."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from cognition_protocols.sandbox.downloads import ensure_cached
from cognition_protocols.sandbox.examples.otlp import build_export_request
from cognition_protocols.sandbox.loopback import HOST, find_free_port, is_listening
from cognition_protocols.sandbox.process import Process
from cognition_protocols.traces.values import hash_json
from tests.intake.conftest import intake, namespace, new_intake, operator, operator_env
from tests.support.chart import run_program
from tests.support.otlp import (
    extract_counts_and_scores,
    generate_spans,
    read_stored_reports,
    run_analyze,
    send_otlp,
    wait_until_analyzed,
)
from tests.support.waiting import wait_until

__all__ = ["intake", "namespace", "new_intake", "operator", "operator_env"]

HERE = Path(__file__).parent
pytestmark = [pytest.mark.extended, pytest.mark.usefixtures("operator")]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    directory = shutil.copytree(HERE / "node", tmp_path_factory.mktemp("node") / "sender")
    run_program("npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", cwd=directory)
    return "node", directory / "send.js"


@pytest.fixture(scope="module")
def collector():
    def build(directory):
        run_program("go", "build", "-o", directory / "collector", ".", cwd=HERE / "collector")

    sources = [path.read_text() for path in sorted((HERE / "collector").iterdir())]
    return ensure_cached("collector", [f"sources {hash_json(sources)}"], build) / "collector"


@pytest.mark.parametrize("transport", ["http", "proto", "grpc"])
def test_the_node_sdk(transport, node, intake, graph, namespace):
    # On a busy machine, a new Neo4j's first write can take longer than this SDK retries.
    send_otlp(intake, generate_spans()[1])
    session_id, spans = generate_spans("both-protocols")
    url = intake.grpc_endpoint if transport == "grpc" else f"{intake.endpoint}/v1/traces"

    run_program(*node, transport, url, input=json.dumps(spans))
    wait_until_analyzed(graph, namespace)

    expected = run_analyze(requests=[build_export_request(spans)])[session_id]
    assert extract_counts_and_scores(
        read_stored_reports(graph, session_id)[session_id]
    ) == extract_counts_and_scores(expected)


@pytest.mark.parametrize("transport", ["protobuf", "json", "grpc"])
def test_a_collector_retries_through_an_outage_and_receives_the_results(
    transport, collector, new_intake, intake, neo4j_server, graph, namespace, tmp_path
):
    """The Collector's file exporter records the spans and the result events."""
    intake.stop()
    collector_ports, file = SimpleNamespace(http_port=find_free_port()), tmp_path / "exported.jsonl"
    address = f"{HOST}:{collector_ports.http_port}"
    authenticated_intake = new_intake(intake_token="t", results_endpoint=f"http://{address}")
    exporter = {
        "headers": {"authorization": "Bearer t"},
        "retry_on_failure": {"initial_interval": "1s", "max_interval": "2s"},
        # Long enough to get the intake's own answer.
        "timeout": "30s",
    }
    if transport == "grpc":
        name = "otlp_grpc"
        exporter |= {
            "endpoint": f"{HOST}:{authenticated_intake.grpc_port}",
            "tls": {"insecure": True},
        }
    else:
        name = "otlp_http"
        exporter |= {
            "endpoint": authenticated_intake.endpoint,
            "encoding": transport.removesuffix("buf"),
        }
    pipeline = {"receivers": ["otlp"], "processors": ["batch"], "exporters": [name, "file"]}
    config = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": address}}}},
        "processors": {"batch": {"send_batch_size": 10, "send_batch_max_size": 10}},
        "exporters": {name: exporter, "file": {"path": str(file)}},
        "service": {
            "telemetry": {"metrics": {"level": "none"}},
            "pipelines": {"traces": pipeline, "logs": pipeline},
        },
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    command = [collector, f"--config={tmp_path / 'config.yaml'}"]
    session_id, spans = generate_spans("both-protocols")

    with (
        authenticated_intake,
        Process(
            "collector",
            command,
            tmp_path / "log",
            is_ready=lambda: is_listening(collector_ports.http_port),
        ) as run,
    ):
        neo4j_server.freeze()
        send_otlp(collector_ports, spans)
        wait_until(lambda: "storing spans failed, retrying" in authenticated_intake.log())
        neo4j_server.thaw()
        expected = run_analyze(requests=[build_export_request(spans)])
        wait_until(lambda: read_stored_reports(graph, session_id) == expected, 300)
        wait_until(lambda: not graph.query("MATCH (n) WHERE n.sendAt IS NOT NULL RETURN n.id"))
        # It writes the rest of its file when it is stopped.
        run.stop()

    assert run_analyze(file) == expected
    events = [line for line in file.read_text().splitlines() if "gen_ai.evaluation.result" in line]
    assert "ConcordRounds" in "".join(events)
    assert all(spans[0]["traceId"] in line for line in events)
