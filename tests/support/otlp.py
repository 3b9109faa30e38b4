"""Sends raw OTLP requests to the intake, and reads the results."""

import asyncio
import gzip
import json
from contextlib import closing
from http.client import HTTPConnection, HTTPMessage
from typing import NamedTuple
from uuid import uuid4

import grpc

from cognition_protocols.results.filters import Selection
from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from cognition_protocols.sandbox.examples.otlp import (
    build_export_request,
    to_otlp_spans,
    to_protobuf,
)
from cognition_protocols.sandbox.loopback import HOST
from cognition_protocols.storage.neo4j.connection import Connection
from cognition_protocols.storage.neo4j.result_queries import iter_results
from tests.support.command import run_cli
from tests.support.waiting import wait_until

JSON, PROTOBUF = "application/json", "application/x-protobuf"
TRANSPORTS = ("json", "protobuf", "gzip", "grpc")
_SERVICES = {"traces": "trace.v1.Trace", "logs": "logs.v1.Logs", "metrics": "metrics.v1.Metrics"}


class HttpResponse(NamedTuple):
    status: int
    headers: HTTPMessage
    body: bytes


def generate_spans(example="never-used", session_id=None):
    """Return the id and spans of a new synthetic session."""
    session_id = session_id or f"{example}-{uuid4().hex[:8]}"
    return session_id, to_otlp_spans(generate_session(session_id, EXAMPLES[example]))


def export_http(intake, body, media=JSON, *, path="/v1/traces", method="POST", **headers):
    headers = {"Content-Type": media} | {k.replace("_", "-"): v for k, v in headers.items()}
    with closing(HTTPConnection(HOST, intake.http_port, timeout=60)) as connection:
        connection.request(method, path, json.dumps(body) if type(body) is dict else body, headers)
        response = connection.getresponse()
        return HttpResponse(response.status, response.headers, response.read())


def export_grpc(intake, body, signal="traces", credentials=None, **options):
    """Send `body` over gRPC. Raise RpcError if it is rejected."""
    address, channel_options = f"{HOST}:{intake.grpc_port}", [("grpc.enable_http_proxy", 0)]
    with (
        grpc.secure_channel(address, credentials, channel_options)
        if credentials
        else grpc.insecure_channel(address, channel_options)
    ) as channel:
        method = f"/opentelemetry.proto.collector.{_SERVICES[signal]}Service/Export"
        return channel.unary_unary(method)(body, timeout=60, **options)


def send_otlp(intake, request, transport="protobuf"):
    """Send an OTLP/JSON request or a list of spans, and retry until it is fully accepted."""
    request = build_export_request(request) if isinstance(request, list) else request
    wait_until(lambda: _is_accepted(intake, request, transport))


def _is_accepted(intake, request, transport):
    """Return False for a retryable error, as while a new Neo4j plans its first statements."""
    signal = "logs" if "resourceLogs" in request else "traces"
    path = f"/v1/{signal}"
    if transport == "grpc":
        try:
            assert export_grpc(intake, to_protobuf(request), signal) == b""
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.UNAVAILABLE
            return False
        return True
    if transport == "json":
        response = export_http(intake, request, path=path)
    elif transport == "gzip":
        body = gzip.compress(to_protobuf(request))
        response = export_http(intake, body, PROTOBUF, path=path, Content_Encoding="gzip")
    else:
        response = export_http(intake, to_protobuf(request), PROTOBUF, path=path)
    assert response.status in (200, 503) and b"reject" not in response.body, response
    return response.status == 200


def run_analyze(*paths, requests=()):
    """Run `analyze` on `paths` or `requests`, and return the results by session id."""
    text = "\n".join(map(json.dumps, requests))
    process = run_cli("analyze", "--format=json", *(paths or ["-"]), stdin=text)
    assert process.returncode == 0, process.stderr
    return {result["sessionId"]: result for result in json.loads(process.stdout)["sessions"]}


def read_stored_reports(graph, *session_ids):
    """Return the stored reports by session id, in the JSON format of `report`."""

    async def read():
        async with Connection(graph.settings) as connection:
            return [result async for result in iter_results(connection, Selection(session_ids))]

    return {
        report.session_id: json.loads(report.model_dump_json()) for report in asyncio.run(read())
    }


def wait_until_built(graph, seconds=200):
    due = "MATCH (feed:CognitionFeed) WHERE feed.dueAt IS NOT NULL RETURN feed.id"
    wait_until(lambda: not graph.query(due), seconds)


def wait_until_analyzed(graph, namespace, seconds=200):
    """Wait until every session is built, and every analysis has ended."""
    wait_until_built(graph, seconds)

    def has_ended(analysis):
        is_observed = analysis["status"]["observedGeneration"] == analysis["metadata"]["generation"]
        return is_observed and "completionTime" in analysis["status"]

    wait_until(lambda: all(map(has_ended, namespace.all().values())), seconds)


def list_session_analyses(namespace, session_id):
    return [
        analysis
        for analysis in namespace.all().values()
        if analysis["spec"]["sessionId"] == session_id
    ]


def extract_counts_and_scores(result):
    """Return the parts of `result` that do not depend on SDK-generated span ids."""
    return result["counts"], {
        metric["name"]: round(metric["value"], 3)
        for protocol in result["protocols"]
        for metric in protocol["metrics"]
        if metric["status"] == "scored"
    }
