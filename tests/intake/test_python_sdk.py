import json
import runpy

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp
from opentelemetry.sdk.trace.export import SpanExportResult

from tests.support.command import EXAMPLES, ROOT
from tests.support.otlp import (
    extract_counts_and_scores,
    read_stored_reports,
    run_analyze,
    wait_until_analyzed,
)

replay = runpy.run_path(ROOT / "examples" / "send.py")["replay"]
EXPORTERS = {
    "http": lambda intake: OverHttp(f"{intake.endpoint}/v1/traces"),
    "http-gzip": lambda intake: OverHttp(
        f"{intake.endpoint}/v1/traces", compression=Compression.Gzip
    ),
    "grpc": lambda intake: OverGrpc(intake.grpc_endpoint),
    "grpc-gzip": lambda intake: OverGrpc(intake.grpc_endpoint, compression=grpc.Compression.Gzip),
}


@pytest.fixture(scope="module")
def expected():
    return extract_counts_and_scores(
        run_analyze(EXAMPLES / "both-protocols.json")["both-protocols"]
    )


@pytest.mark.parametrize("name", EXPORTERS)
def test_a_session_arrives_complete(
    name, expected, intake, operator, graph, namespace, monkeypatch
):
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "16")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    session = json.loads((EXAMPLES / "both-protocols.json").read_bytes())

    replay(session, name, EXPORTERS[name](intake))
    wait_until_analyzed(graph, namespace)

    assert extract_counts_and_scores(read_stored_reports(graph, name)[name]) == expected


def run_example(monkeypatch, path, export_result):
    monkeypatch.setattr(OverHttp, "export", lambda self, spans: export_result)
    monkeypatch.setattr("sys.argv", ["send.py", str(path), "sent"])
    return runpy.run_path(ROOT / "examples" / "send.py", run_name="__main__")


def test_the_example_exits_with_an_error_if_the_export_fails(monkeypatch):
    with pytest.raises(SystemExit, match=r"error: \d+ spans were not exported"):
        run_example(monkeypatch, EXAMPLES / "both-protocols.json", SpanExportResult.FAILURE)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.json")), ids=lambda path: path.stem)
def test_the_example_exports_every_span_of_a_sample_session(monkeypatch, path):
    assert run_example(monkeypatch, path, SpanExportResult.SUCCESS)["failed_count"] == 0
