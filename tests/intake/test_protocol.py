"""Conformance to the OTLP specification, authentication and TLS."""

import gzip
import json
import shutil
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from cognition_protocols.base.settings import MIB
from cognition_protocols.sandbox.examples.otlp import build_export_request, to_protobuf
from cognition_protocols.sandbox.loopback import HOST, is_http_ok
from tests.support.certificates import write_self_signed_certificate
from tests.support.command import run_cli
from tests.support.otlp import (
    JSON,
    PROTOBUF,
    export_grpc,
    export_http,
    generate_spans,
    send_otlp,
    wait_until_built,
)
from tests.support.waiting import wait_until

BOMB = gzip.compress(bytes(64 * MIB + 1), 1)


def count_stored_calls(graph, session_id):
    wait_until_built(graph)
    rows = graph.query("MATCH (n {sessionId: $id}) WHERE n.spanId <> '' RETURN 1", id=session_id)
    return len(rows)


def get_grpc_error(*arguments, **options):
    with pytest.raises(grpc.RpcError) as failure:
        export_grpc(*arguments, **options)
    return failure.value


@pytest.mark.parametrize(
    ("body", "options", "status", "message"),
    [
        (b"{", {}, 400, "unexpected end of file"),
        (b"[]", {}, 400, "not exactly one ExportTraceServiceRequest"),
        (b"{} {}", {}, 400, "not exactly one ExportTraceServiceRequest"),
        (b"spans", {}, 400, "does not begin"),
        ({"resourceSpans": [7]}, {}, 400, "resourceSpans must be a list of objects"),
        (b'{"a":' * 300 + b"1" + b"}" * 300, {}, 400, "200"),
        (b"\xff\xff\xff", {"media": PROTOBUF}, 400, "not a valid ExportTraceServiceRequest"),
        (b"plain", {"Content_Encoding": "gzip"}, 400, "not valid gzip"),
        (BOMB, {"Content_Encoding": "gzip"}, 413, "67,108,864 bytes"),
        (b"", {"Content_Length": str(64 * MIB + 1)}, 413, "67,108,864 bytes"),
        (b"{}", {"Content_Encoding": "br"}, 415, "gzip"),
        (b"{}", {"media": "text/plain"}, 415, "Content-Type"),
        (b"{}", {"path": "/v1/traces/v1/traces"}, 404, "/v1/traces, /v1/logs"),
        (b"{}", {"method": "PUT"}, 405, "POST"),
    ],
    ids=lambda value: value if isinstance(value, int | str) else "",
)
def test_a_bad_request_gets_a_status_in_its_own_encoding(intake, body, options, status, message):
    response = export_http(intake, body, **options)

    assert response.status == status
    assert "Retry-After" not in response.headers
    if options.get("media", JSON) == JSON:
        assert message in json.loads(response.body)["message"]
    else:
        assert message in Status.FromString(response.body).message


def test_grpc_rejects_malformed_and_oversized_requests(intake):
    assert get_grpc_error(intake, b"\xff\xff\xff").code() == grpc.StatusCode.INVALID_ARGUMENT
    large = get_grpc_error(intake, bytes(64 * MIB + 1), compression=grpc.Compression.Gzip)
    assert large.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "67108864" in large.details()


def test_calls_that_grpc_aborts_log_no_traceback(new_intake):
    with new_intake(max_request_bytes=299_999) as intake, ThreadPoolExecutor(3) as pool:

        def get_status_code(_):
            return get_grpc_error(intake, bytes(300_000), compression=grpc.Compression.Gzip).code()

        assert set(pool.map(get_status_code, range(450))) == {grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert "Traceback" not in intake.log()


def test_empty_requests_and_metrics_are_accepted_and_not_stored(intake, graph):
    before = graph.dump_contents()
    metrics = ExportMetricsServiceRequest(
        resource_metrics=[{"scope_metrics": [{"metrics": [{"name": "tokens"}]}]}]
    ).SerializeToString()

    assert export_http(intake, {}, "application/json; charset=utf-8")[::2] == (200, b"{}")
    assert export_http(intake, b"", PROTOBUF, path="/v1/logs")[::2] == (200, b"")
    assert export_http(intake, metrics, PROTOBUF, path="/v1/metrics")[::2] == (200, b"")
    assert export_grpc(intake, metrics, "metrics") == b""
    assert graph.dump_contents() == before


def test_bad_spans_are_a_partial_success_and_the_others_are_kept(intake, graph):
    session_id, spans = generate_spans()
    too_long = {"key": "session.id", "value": {"stringValue": "x" * 513}}
    bad = [spans[0] | {"traceId": ""}, spans[0] | {"traceId": "ab" * 16, "attributes": [too_long]}]
    request = build_export_request(bad + spans)

    assert json.loads(export_http(intake, request).body)["partialSuccess"] == {
        "rejectedSpans": "2",
        "errorMessage": "a span has no trace id",
    }
    response = ExportTraceServiceResponse.FromString(export_grpc(intake, to_protobuf(request)))
    assert response.partial_success.rejected_spans == 2
    assert count_stored_calls(graph, session_id) == len(spans)


def test_unrelated_spans_are_stored_without_content_and_create_no_session(intake, graph):
    def get_stored_bytes():
        return graph.query("MATCH (c:CognitionChunk) RETURN sum(c.size) AS n")[0]["n"]

    before, sessions = get_stored_bytes(), graph.query("MATCH (s:Session) RETURN s.id")
    statement = {"key": "db.query.text", "value": {"stringValue": "SELECT 1; " * 1000}}
    span = generate_spans()[1][0] | {"name": "SELECT", "attributes": [statement]}

    send_otlp(intake, [span | {"spanId": f"{number:016x}"} for number in range(1, 101)])

    assert 0 < get_stored_bytes() - before < 100 * 200
    wait_until_built(graph)
    assert graph.query("MATCH (s:Session) RETURN s.id") == sessions


def test_a_saturated_intake_asks_for_a_retry(new_intake):
    with new_intake(max_request_bytes=1000) as intake:
        with closing(HTTPConnection(HOST, intake.http_port)) as slow:
            slow.request("POST", "/v1/traces", b"", {"Content-Length": 1000, "Content-Type": JSON})
            wait_until(lambda: export_http(intake, b"{}".ljust(600)).status == 503)
            assert export_http(intake, b"{}".ljust(600)).headers["Retry-After"] == "2"
        wait_until(lambda: export_http(intake, b"{}".ljust(600)).status == 200)


@pytest.fixture
def short_timeout_intake(new_intake):
    with new_intake(store_timeout_seconds=2) as intake:
        yield intake
    assert "did not answer within 2 s" in intake.log()


def test_nothing_is_acknowledged_while_neo4j_hangs(short_timeout_intake, graph, neo4j_server):
    intake = short_timeout_intake
    session_id, spans = generate_spans()
    neo4j_server.freeze()
    with ThreadPoolExecutor() as pool:
        http_future = pool.submit(export_http, intake, build_export_request(spans))
        grpc_error = get_grpc_error(intake, to_protobuf(build_export_request(spans)))

    assert (http_future.result().status, http_future.result().headers["Retry-After"]) == (503, "2")
    assert grpc_error.code() == grpc.StatusCode.UNAVAILABLE
    status = Status.FromString(dict(grpc_error.trailing_metadata())["grpc-status-details-bin"])
    assert RetryInfo.FromString(status.details[0].value).retry_delay.seconds == 2
    assert is_http_ok(intake.port, "/healthz")
    neo4j_server.thaw()
    wait_until(lambda: export_http(intake, build_export_request(spans)).status == 200)
    assert count_stored_calls(graph, session_id) == len(spans)


def test_the_token_file_is_reloaded_and_a_valid_token_is_required(new_intake, tmp_path):
    token = tmp_path / "token"
    with new_intake(intake_token_file=token) as intake:
        assert export_http(intake, {}, Authorization="Bearer ").status == 401
        token.write_text("s3cret\r\n", encoding="utf-8-sig")

        assert export_http(intake, {}, Authorization="bearer s3cret").status == 200
        assert export_grpc(intake, b"", metadata=[("authorization", "Bearer s3cret")]) == b""
        for wrong in ("", "s3cret", "Basic s3cret", "Bearer s3cre", "Bearer s3crét"):
            response = export_http(intake, {}, Authorization=wrong)
            assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert get_grpc_error(intake, b"").code() == grpc.StatusCode.UNAUTHENTICATED
        assert f"no token in {token}" in intake.log()
        assert "s3cre" not in intake.log()


def test_both_ports_serve_tls_and_reload_a_renewed_certificate(new_intake, tmp_path):
    def export_https(authority):
        tls = ssl.create_default_context(cafile=authority)
        with closing(HTTPSConnection(HOST, intake.http_port, context=tls)) as connection:
            headers = {"Content-Type": JSON, "Authorization": "Bearer t"}
            try:
                connection.request("POST", "/v1/traces", "{}", headers)
            except ssl.SSLCertVerificationError:
                return None
            return connection.getresponse().status

    def export_secure_grpc(authority):
        trust = grpc.ssl_channel_credentials(authority.read_bytes())
        return export_grpc(intake, b"", credentials=trust, metadata=[("authorization", "Bearer t")])

    chain, key = write_self_signed_certificate(tmp_path / "first")
    renewed = write_self_signed_certificate(tmp_path / "second")
    with new_intake(
        intake_tls_cert_file=chain, intake_tls_key_file=key, intake_token="t"
    ) as intake:
        assert (export_https(chain), export_secure_grpc(chain), export_https(renewed[0])) == (
            200,
            b"",
            None,
        )
        for source, target in zip(renewed, (chain, key), strict=True):
            shutil.copy(source, target)
        assert wait_until(lambda: export_https(renewed[0])) == 200
        assert export_secure_grpc(renewed[0]) == b""


@pytest.mark.parametrize(
    ("flag", "variables", "message"),
    [
        ("--quiet-seconds=-1", {}, "QUIET_SECONDS (or its flag)"),
        ("--keep-days=0.0001", {}, "longer than --quiet-seconds"),
        ("--queue", {"RESULTS_ENDPOINT": "http://me:hunter2@127.0.0.1"}, "credentials"),
        ("--queue", {"INTAKE_TLS_KEY_FILE": "key"}, "TLS needs both"),
    ],
)
def test_a_wrong_setting_is_named(flag, variables, message):
    process = run_cli(
        "intake", flag, env={f"COGNITION_PROTOCOLS_{k}": v for k, v in variables.items()}
    )
    assert process.returncode == 2
    assert message in process.stderr
    assert "hunter2" not in process.stderr


def test_a_port_in_use_is_named(intake, new_intake):
    second = new_intake()
    second.command.append(f"--grpc-port={intake.grpc_port}")
    second.launch()
    assert second.wait(120) == 2
    assert f"cannot listen on port {intake.grpc_port}" in second.log()
