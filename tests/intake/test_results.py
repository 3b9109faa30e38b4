import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from cognition_protocols.sandbox.examples.otlp import build_export_request
from cognition_protocols.sandbox.loopback import HOST
from cognition_protocols.traces.spans.containers.otlp_protobuf import parse_records
from tests.support.command import run_cli
from tests.support.otlp import (
    PROTOBUF,
    export_http,
    generate_spans,
    read_stored_reports,
    send_otlp,
    wait_until_analyzed,
)
from tests.support.waiting import wait_until


@pytest.fixture
def backend():
    """An OTLP receiver that first responds with 503. It records each path, key and body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200 if server.requests else 503)
            server.requests.append((self.path, self.headers["X-Key"], body))
            self.end_headers()

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("source", ["received", "loaded"])
def test_each_score_is_exported_once_on_the_session_s_trace(
    source, new_intake, operator, backend, graph, namespace
):
    session_id, spans = generate_spans("both-protocols")
    endpoint = f"http://{HOST}:{backend.server_port}/"
    with new_intake(results_endpoint=endpoint, results_headers="x-key=top%20secret") as intake:
        if source == "received":
            send_otlp(intake, spans)
        else:
            # The session file has no trace id, so it produces no events.
            documents = (
                build_export_request(spans),
                generate_session("untraced", EXAMPLES["no-agreement"]),
            )
            for document in documents:
                process = run_cli("load", "-", stdin=json.dumps(document), env=graph.env)
                namespace.wait(namespace.create(process.stdout.strip()), "Succeeded")
        wait_until_analyzed(graph, namespace)
        wait_until(lambda: not graph.query("MATCH (n) WHERE n.sendAt IS NOT NULL RETURN n.id"))

        # A Collector may also forward the result events to the intake.
        before = graph.dump_contents()
        assert export_http(intake, backend.requests[-1][2], PROTOBUF, path="/v1/logs").status == 200
        assert graph.dump_contents() == before
        assert "returned status 503" in intake.log()
        assert "secret" not in intake.log()

    assert {record[:2] for record in backend.requests} == {("/v1/logs", "top secret")}
    events = [
        event
        for *_, body in backend.requests[1:]
        for event in parse_records(ExportLogsServiceRequest.FromString(body))
    ]
    root = spans[-1]
    assert {(record.name, record.trace, record.span) for record in events} == {
        ("gen_ai.evaluation.result", root["traceId"], root["spanId"])
    }
    scored = [
        (metric["name"], metric["value"])
        for protocol in read_stored_reports(graph, session_id)[session_id]["protocols"]
        for metric in protocol["metrics"]
        if metric["status"] == "scored"
    ]
    keys = "gen_ai.evaluation.name", "gen_ai.evaluation.score.value"
    assert len(scored) > 30
    assert sorted(tuple(map(record.attributes.get, keys)) for record in events) == sorted(scored)
