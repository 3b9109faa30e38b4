"""Exports of tracing products. `make record-exports` regenerates the recordings."""

import gzip
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.session import Usage
from tests.traces.builders import EPOCH, TRACE, build_flat_span

RECORDINGS = Path(__file__).parents[1] / "exports/recordings"
EXPORTS = sorted(p.name for p in RECORDINGS.iterdir() if not p.name.startswith("collector"))
HELLO = [{"role": "user", "content": "Hi"}]


def format_timestamp(second):
    return datetime.fromtimestamp(EPOCH + second, UTC).isoformat()


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_of_one_run_gives_the_same_calls(read_files, name):
    session = read_files(paths=[str(RECORDINGS / name)]).only_session

    # MLflow keeps the session in its trace's metadata, which OTLP does not carry.
    assert (session.id == "release-day") == (name != "mlflow-sdk.pb.gz")
    assert [(call.agent, call.model, call.usage) for call in session.llm_calls] == [
        ("lead", "scripted", Usage(3138, 64, 2101)),
        ("helper", "scripted", Usage(4518, 134, 3111)),
        ("helper", "scripted", Usage(4656, 141, 3212)),
        ("lead", "scripted", Usage(3276, 71, 2202)),
    ]
    roles = [message["role"] for message in json.loads(session.llm_calls[-1].input)]
    assert roles == ["system", "user", "assistant", "tool"]
    assert session.llm_calls[-1].output == "Tuesday it is."
    assert [(call.name, call.output[:11]) for call in session.tool_calls] == [
        ("task", "Tuesday won"),
        ("read_file", "Collect one"),
    ]
    result = Pipeline.from_environment().analyze(session)
    (concord,) = (protocol for protocol in result.protocols if protocol.enabled)
    assert (concord.agents_enabled, concord.agents_activated) == (["helper", "lead"], ["helper"])
    assert [warning for warning in result.warnings if "no price for" not in warning] == []


def test_exports_that_are_larger_than_the_window_give_the_same_calls(read_files, monkeypatch):
    def read_calls():
        sessions = (read_files(paths=[str(RECORDINGS / name)]).only_session for name in EXPORTS)
        return [(c.agent, c.input, c.output) for session in sessions for c in session.calls]

    expected = read_calls()
    monkeypatch.setattr("cognition_protocols.traces.json_stream.WINDOW", 150)
    monkeypatch.setattr("cognition_protocols.traces.json_stream._BATCH_LENGTH", 150)
    assert read_calls() == expected


@pytest.mark.parametrize(
    "name", ["langfuse-openai-agents", "mlflow-langgraph", "phoenix-spans", "zipkin"]
)
def test_public_exports(read_files, recorded_data, name):
    directory = recorded_data / "faults/traces"
    expected = json.loads((directory / "expected.json").read_bytes())[f"{name}.json"]
    session = read_files(paths=[str(directory / f"{name}.json")]).only_session

    actual = {
        "llmCalls": len(session.llm_calls),
        "toolCalls": len(session.tool_calls),
        "inputTokens": sum(call.usage.prompt for call in session.llm_calls),
        "outputTokens": sum(call.usage.completion for call in session.llm_calls),
    }
    assert (actual, session.warnings) == ({key: expected[key] for key in actual}, [])


# The remaining cases are synthetic, based on each product's API reference or source.

OBSERVATION = {
    "id": "o1",
    "traceId": "t1",
    "type": "GENERATION",
    "startTime": format_timestamp(0),
    "endTime": format_timestamp(1),
    "input": HELLO,
    "output": "Hello",
    "model": "m",
    "usageDetails": {"input": 10, "output": 2, "total": 12},
}
LANGFUSE_TRACE = {"id": "t1", "timestamp": format_timestamp(0), "sessionId": "s", "htmlPath": "/t1"}
ROW = {
    "id": "o1",
    "trace_id": "t1",
    "type": "GENERATION",
    "start_time": format_timestamp(0)[:19].replace("T", " "),
    "end_time": format_timestamp(1)[:19].replace("T", " "),
    "input": json.dumps(HELLO),
    "output": "Hello",
    "provided_model_name": "m",
    "usage_details": {"input": "10", "output": "2"},
}
RUN = {
    "id": "r1",
    "trace_id": "t1",
    "session_id": "the id of a project",
    "run_type": "llm",
    "start_time": format_timestamp(0),
    "end_time": format_timestamp(1),
    "inputs": {"messages": HELLO},
    "outputs": {"choices": [{"message": {"role": "assistant", "content": "Hello"}}]},
}
METADATA = {"thread_id": "s", "ls_model_name": "m"}
TOKENS = {"prompt_tokens": 10, "completion_tokens": 2}
API_RUN = RUN | TOKENS | {"extra": {"metadata": METADATA}}
MLFLOW_SPAN = {
    "context": {"trace_id": f"0x{TRACE}", "span_id": "0x00f067aa0ba902b7"},
    "start_time": EPOCH * 10**9,
    "end_time": (EPOCH + 1) * 10**9,
    "attributes": {
        "mlflow.traceRequestId": '"tr-1"',
        "mlflow.spanType": '"LLM"',
        "mlflow.spanInputs": json.dumps(HELLO),
        "mlflow.spanOutputs": '"Hello"',
        "mlflow.llm.model": '"m"',
        "mlflow.chat.tokenUsage": '{"input_tokens": 10, "output_tokens": 2}',
    },
}
PHOENIX_SPAN = {
    "context": {"trace_id": TRACE, "span_id": "a"},
    "span_kind": "LLM",
    "start_time": format_timestamp(0),
    "end_time": format_timestamp(1),
    "attributes": {
        "session": {"id": "s"},
        "output": {"value": "Hello"},
        "llm": {
            "model_name": "m",
            "input_messages": [{"message": HELLO[0]}],
            "token_count": {"prompt": 10.0, "completion": 2.0, "total": float("nan")},
        },
    },
}
ZIPKIN_SPAN = {
    "traceId": TRACE,
    "id": "a",
    "timestamp": EPOCH * 10**6,
    "duration": 10**6,
    "annotations": [{"value": 'gen_ai.user.message|{"content":"Hi"}|0'}],
    "tags": {
        "session.id": "s",
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.output.messages": "Hello",
        "gen_ai.usage.input_tokens": "10",
        "gen_ai.usage.output_tokens": "2",
    },
}
EXPORT_FORMATS = {
    "Langfuse download": [{"trace": LANGFUSE_TRACE, "observations": [OBSERVATION]}],
    "Langfuse trace": [LANGFUSE_TRACE | {"observations": [OBSERVATION]}],
    "Langfuse lists": [
        {"data": [LANGFUSE_TRACE | {"observations": ["o1"]}], "meta": {}},
        {"data": [OBSERVATION | {"input": json.dumps(json.dumps(HELLO))}], "meta": {}},
    ],
    "Langfuse blob": [ROW | {"session_id": "s"}],
    "Langfuse blob, in three tables": [
        {"id": "t1", "timestamp": format_timestamp(0), "session_id": "s", "bookmarked": False},
        {"id": "c", "trace_id": "t1", "session_id": "x", "source": "API", "data_type": "NUMERIC"},
        ROW,
    ],
    "LangSmith query": [{"runs": [API_RUN], "cursors": {}}],
    "LangSmith tree": [
        {
            "id": "t1",
            "name": "flow",
            "run_type": "chain",
            "child_runs": [API_RUN | {"trace_id": None}],
            **TOKENS,
        }
    ],
    "LangSmith query, version 2": [
        {
            "items": [
                {"id": "t1", "trace_id": "t1", "name": "flow", "run_type": "CHAIN", **TOKENS},
                RUN | TOKENS | {"run_type": "LLM", "metadata": METADATA, "parent_run_ids": ["t1"]},
            ]
        }
    ],
    "LangSmith CLI": [
        RUN | {"id": None, "run_id": "r1", "token_usage": TOKENS, "custom_metadata": METADATA}
    ],
    "LangSmith table": [
        API_RUN | {key: json.dumps(API_RUN[key]) for key in ("inputs", "outputs", "extra")}
    ],
    "MLflow 2": [
        {
            "info": {"request_metadata": {"mlflow.trace.session": "s"}},
            "data": {"spans": [MLFLOW_SPAN]},
        }
    ],
    "MLflow span": [
        MLFLOW_SPAN | {"attributes": MLFLOW_SPAN["attributes"] | {"session.id": '"s"'}}
    ],
    "Phoenix tree": [PHOENIX_SPAN],
    "Zipkin traces": [[[ZIPKIN_SPAN]]],
}


@pytest.mark.parametrize("records", EXPORT_FORMATS.values(), ids=EXPORT_FORMATS)
def test_every_shape_of_an_export_gives_the_same_call(read_files, records):
    session = read_files(records).only_session

    (call,) = session.calls
    assert (session.id, call.model, call.usage) == ("s", "m", Usage(10, 2))
    assert (json.loads(call.input), call.output) == (HELLO, "Hello")
    assert (call.start, call.end, session.warnings) == (EPOCH, EPOCH + 1, [])


@pytest.mark.parametrize(
    ("details", "usage"),
    [
        ({"input": 70, "input_cache_read": 30, "output": 5, "total": 105}, Usage(100, 5, 30)),
        ({"input": 100, "input_cache_read": 30, "output": 5, "total": 105}, Usage(100, 5, 30)),
        ({"input": 9, "output": 5, "output_reasoning_tokens": 4}, Usage(9, 9)),
        ({"input": 9, "input_priority": 9, "output": 5, "output_priority": 5}, Usage(9, 5)),
        (
            {
                "input": 70,
                "output": 5,
                "cache_read_input_tokens": 20,
                "cache_creation_input_tokens": 10,
                "cache_creation_ephemeral_5m_input_tokens": 10,
            },
            Usage(100, 5, 20, 10),
        ),
        ({"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}, Usage(9, 0, 4)),
        ({"input": 0, "output": 0, "total": 0}, None),
        ({"total": 7}, None),
    ],
)
def test_langfuse_usage_details(read_files, details, usage):
    assert (
        read_files([OBSERVATION | {"usageDetails": details}]).only_session.llm_calls[0].usage
        == usage
    )


@pytest.mark.parametrize(
    "details",
    [{"cache_read": 4, "cache_creation": 3}, {"raw": {"cache_read": 4, "cache_write": 3}}],
)
def test_langsmith_cache_token_details(read_files, details):
    (call,) = read_files([API_RUN | {"prompt_token_details": details}]).only_session.calls
    assert call.usage == Usage(10, 2, 4, 3)


@pytest.mark.parametrize(("unit", "usage"), [("TOKENS", Usage(9, 5)), ("CHARACTERS", None)])
def test_older_langfuse_usage_counts_only_in_tokens(read_files, unit, usage):
    old = OBSERVATION | {"usageDetails": None, "usage": {"input": 9, "output": 5, "unit": unit}}
    assert read_files([old]).only_session.llm_calls[0].usage == usage


def test_langfuse_system_instructions_are_prepended_to_messages(read_files):
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.system_instructions": "Be brief."}
    (call,) = read_files(
        [OBSERVATION | {"metadata": {"attributes": attributes}}]
    ).only_session.calls
    assert json.loads(call.input) == [{"role": "system", "content": "Be brief."}, *HELLO]


@pytest.mark.parametrize(
    "record",
    [
        OBSERVATION | {"type": "TOOL", "output": None, "level": "ERROR", "statusMessage": "No."},
        RUN | {"run_type": "tool", "outputs": None, "error": "No."},
        PHOENIX_SPAN
        | {"span_kind": "TOOL", "attributes": {}, "status_code": "ERROR", "status_message": "No."},
        MLFLOW_SPAN
        | {"status_code": "ERROR", "status_message": "No."}
        | {"attributes": {"mlflow.traceRequestId": '"tr-1"', "mlflow.spanType": '"TOOL"'}},
        ZIPKIN_SPAN | {"tags": {"gen_ai.operation.name": "execute_tool", "error": "No."}},
    ],
    ids=["Langfuse", "LangSmith", "Phoenix", "MLflow", "Zipkin"],
)
def test_a_failed_tool_call_is_marked_failed(read_files, record):
    (call,) = read_files([record]).only_session.tool_calls
    assert call.failed
    assert "No." in call.output


@pytest.mark.parametrize(
    "annotation",
    [
        '{"gen_ai.user.message": {"content": "Hi"}}',
        '"gen_ai.user.message":{"content":"Hi"}',
        'gen_ai.user.message: {"content":"Hi"}',
    ],
)
def test_zipkin_annotations_are_events(read_files, annotation):
    (call,) = read_files(
        [ZIPKIN_SPAN | {"annotations": [{"value": annotation}]}]
    ).only_session.calls
    assert json.loads(call.input) == HELLO


def test_an_opentelemetry_span_kind_is_not_parsed_as_phoenix(read_files):
    dumped = build_flat_span("a", "", {"gen_ai.operation.name": "chat"}, context={"span_id": "a"})
    assert len(read_files([dumped | {"span_kind": "CLIENT"}]).only_session.llm_calls) == 1


@pytest.mark.parametrize("name", ["phoenix-frame.jsonl.gz", "mlflow-frame.json.gz"])
def test_a_column_oriented_data_frame_is_rejected_with_a_hint(read_files, name):
    row = json.loads(gzip.decompress((RECORDINGS / name).read_bytes()).splitlines()[0].strip(b"[]"))
    assert read_files([{column: {"0": value} for column, value in row.items()}]).errors == [
        '0: line 1: this data frame was saved by columns; use to_json(orient="records")'
    ]


def test_recordings_contain_no_local_paths():
    for path in RECORDINGS.iterdir():
        data = gzip.decompress(path.read_bytes()).replace(b"\\", b"")
        assert not any(path_prefix in data for path_prefix in (b"/tmp/", b"/home/", b"/Users/")), (
            path
        )
