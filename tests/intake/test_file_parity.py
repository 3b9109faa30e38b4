"""For any delivery order of spans, `report` equals `analyze` on a file of the same spans."""

import json
import os
from itertools import permutations
from random import Random

import pytest

from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from cognition_protocols.sandbox.examples.otlp import build_export_request, to_otlp_spans
from tests.support.command import ROOT
from tests.support.otlp import (
    TRANSPORTS,
    read_stored_reports,
    run_analyze,
    send_otlp,
    wait_until_analyzed,
    wait_until_built,
)
from tests.traces.builders import (
    build_agent_span,
    build_chained_traces,
    build_chat_span,
    build_otlp_request,
)

RECORDINGS = sorted((ROOT / "tests/harnesses/recordings").glob("*/subagent/otel.jsonl"))
_LEVELS = {"resourceSpans": ("scopeSpans", "spans"), "resourceLogs": ("scopeLogs", "logRecords")}


@pytest.fixture(scope="module")
def replicas(intake, new_intake, operator):
    with new_intake() as second:
        yield [intake, second]


def split_records(requests):
    """Split `requests` into (signal, resource batch) pairs with one record each."""
    return [
        (signal, batch | {scopes: [scoped | {records: [record]}]})
        for request in requests
        for signal, (scopes, records) in _LEVELS.items()
        for batch in request.get(signal, ())
        for scoped in batch[scopes]
        for record in scoped[records]
    ]


def send_shuffled(requests, replicas, graph, random):
    """Send `requests` in random order, batches and encodings, with duplicates and one pause."""
    records = split_records(requests)
    records += random.sample(records, len(records) // 5)
    random.shuffle(records)
    pause_at = random.randrange(len(records))
    while records:
        count = random.choice((1, 5, 40, 200))
        batch, records = records[:count], records[count:]
        for signal in _LEVELS:
            if parts := [part for part_signal, part in batch if part_signal == signal]:
                for _ in range(random.choice((1, 1, 2))):
                    send_otlp(random.choice(replicas), {signal: parts}, random.choice(TRANSPORTS))
        if len(records) <= pause_at < len(records) + count:
            wait_until_built(graph)


def make_complex_requests(name, random):
    """Build a two-trace session with content in log records, and spans that are not calls."""
    scenarios = random.sample(list(EXAMPLES.values()), 2)
    first, second = (to_otlp_spans(generate_session(f"{name}-{n}", scenarios[n])) for n in (0, 1))
    logs, http_spans = [], []
    for span in first + second:
        attributes = {attribute["key"]: attribute for attribute in span["attributes"]}
        span_ids = {"traceId": span["traceId"], "spanId": span["spanId"]}
        if "session.id" in attributes:
            attributes["session.id"]["value"] = {"stringValue": name}
        elif span["name"] == "chat" and random.random() < 0.3:
            moved = [attributes.pop(f"gen_ai.{side}.messages") for side in ("input", "output")]
            event = "gen_ai.client.inference.operation.details"
            logs.append(span_ids | {"eventName": event, "attributes": moved})
        if span["parentSpanId"] and random.random() < 0.3:
            inserted_span_id = f"{random.getrandbits(64):016x}"
            http_spans.append(
                span | {"spanId": inserted_span_id, "name": "GET /", "attributes": []}
            )
            span["parentSpanId"] = inserted_span_id
        span["attributes"] = list(attributes.values())
    log_request = {"resourceLogs": [{"scopeLogs": [{"logRecords": logs}]}]}
    return [build_export_request(first + second + http_spans), log_request]


def assert_reports_equal(expected, graph, namespace):
    wait_until_analyzed(graph, namespace)
    assert expected
    # Also excludes extra sessions, such as one named after a trace whose root span arrived late.
    assert read_stored_reports(graph) == expected
    assert sorted(analysis["spec"]["sessionId"] for analysis in namespace.all().values()) == sorted(
        expected
    )


@pytest.fixture(autouse=True)
def _clean_state(graph, namespace):
    graph.clear()
    namespace.delete()


@pytest.mark.parametrize("seed", range(int(os.environ.get("INTAKE_SEEDS", 2))))
def test_synthetic_sessions(seed, replicas, graph, namespace):
    random = Random(seed)
    requests = [
        request for n in range(3) for request in make_complex_requests(f"s{seed}-{n}", random)
    ]
    requests += [
        build_otlp_request(*build_chained_traces(f"chain{seed}-{n}", random)) for n in range(2)
    ]

    send_shuffled(requests, replicas, graph, random)

    assert_reports_equal(run_analyze(requests=requests), graph, namespace)


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.parts[-3])
def test_recorded_harness_sessions(path, replicas, graph, namespace):
    requests = [json.loads(line) for line in path.read_text().splitlines()]

    send_shuffled(requests, replicas, graph, Random(path.parts[-3]))

    assert_reports_equal(run_analyze(path), graph, namespace)


@pytest.mark.parametrize("order", list(permutations(range(3)))[::2], ids=str)
def test_a_model_client_s_separate_trace_joins_its_session(
    order, intake, operator, graph, namespace
):
    response_attributes = {"gen_ai.response.id": "msg_1"}
    framework = {"langsmith.span.kind": "llm"}
    requests = [
        build_otlp_request(build_agent_span("a" * 16, "", "lead", {"session.id": "joined"})),
        build_otlp_request(build_chat_span("b" * 16, "a" * 16, response_attributes | framework)),
        build_otlp_request(build_chat_span("c" * 16, "", response_attributes, trace="d" * 32)),
    ]

    for index in order:
        send_otlp(intake, requests[index])
        wait_until_built(graph)

    expected = run_analyze(requests=requests)
    assert list(expected) == ["joined"]
    assert_reports_equal(expected, graph, namespace)
