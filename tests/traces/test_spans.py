"""Containers, conventions, session grouping and deduplication, on synthetic spans."""

import base64
import json
from datetime import UTC, datetime

import pytest

from cognition_protocols.session import Usage
from tests.traces.builders import (
    EPOCH,
    TRACE,
    build_agent_span,
    build_chat_span,
    build_flat_span,
    build_otlp_request,
    build_tool_span,
    to_otlp_attributes,
)

ROOT, CHILD = "00f067aa0ba902b7", "53995c3f42cd8ad8"
USER_MESSAGE = {"role": "user", "content": "Hi"}
RUN = [build_chat_span(CHILD, ROOT, at=(1, 2)), build_agent_span(ROOT, "", "lead", at=(0, 3))]


def to_base64(text):
    return base64.b64encode(bytes.fromhex(text)).decode()


def to_jaeger_span(raw_span):
    return {
        "traceID": TRACE.lstrip("0"),
        "spanID": raw_span["span_id"].lstrip("0"),
        "operationName": raw_span["name"],
        "references": [{"refType": "CHILD_OF", "spanID": raw_span["parent_span_id"]}],
        "startTime": raw_span["start_time"] // 1000,
        "duration": (raw_span["end_time"] - raw_span["start_time"]) // 1000,
        "tags": [{"key": key, "value": value} for key, value in raw_span["attributes"].items()],
    }


def to_clickhouse_row(raw_span):
    return {
        "TraceId": TRACE,
        "SpanId": raw_span["span_id"],
        "ParentSpanId": raw_span["parent_span_id"],
        "Timestamp": f"{datetime.fromtimestamp(raw_span['start_time'] / 1e9, UTC):%F %T}.000000000",
        "Duration": str(raw_span["end_time"] - raw_span["start_time"]),
        "SpanAttributes": {key: str(value) for key, value in raw_span["attributes"].items()},
    }


def to_console_span(raw_span):
    context = {"trace_id": f"0x{TRACE}", "span_id": f"0x{raw_span['span_id']}"}
    times = {
        key: datetime.fromtimestamp(raw_span[key] / 1e9, UTC).isoformat()
        for key in ("start_time", "end_time")
    }
    parent = raw_span["parent_span_id"] and f"0x{raw_span['parent_span_id']}"
    return {"context": context, "parent_id": parent, "attributes": raw_span["attributes"], **times}


CONTAINERS = {
    "OTLP": [build_otlp_request(*RUN)],
    "OTLP, a request a line": [build_otlp_request(raw_span) for raw_span in RUN],
    "OTLP, base64": [[build_otlp_request(*RUN, encode=to_base64)]],
    "Tempo": [build_otlp_request(*RUN, keys=("batches", "instrumentationLibrarySpans"))],
    "Tempo v2": [{"trace": build_otlp_request(*RUN)}],
    "Jaeger": [{"data": [{"traceID": TRACE, "spans": list(map(to_jaeger_span, RUN))}]}],
    "ClickHouse": [list(map(to_clickhouse_row, RUN))],
    "ClickHouse response": [{"meta": [], "data": list(map(to_clickhouse_row, RUN)), "rows": 2}],
    "flat": [RUN],
    "console exporter": list(map(to_console_span, RUN)),
}


@pytest.mark.parametrize("records", CONTAINERS.values(), ids=CONTAINERS)
def test_every_container_gives_the_same_session(read_files, records):
    session = read_files(records).only_session

    (call,) = session.llm_calls
    assert (session.id, call.span_id, call.parent_span_id) == (TRACE, CHILD, ROOT)
    assert (call.agent, call.usage) == ("lead", Usage(10, 2))
    assert (call.start, call.end) == (EPOCH + 1, EPOCH + 2)


def test_a_span_that_is_in_several_files_counts_once(read_files):
    assert len(read_files(*CONTAINERS.values()).only_session.calls) == 2


def test_rows_use_their_parent_key_as_the_session_id(read_files):
    assert read_files([{"s1": list(map(to_clickhouse_row, RUN))}]).ids == ["s1"]


def build_session_attribute(session, key="session.id"):
    return {key: session}


CONVERSATION = "gen_ai.conversation.id"
GROUPINGS = {
    "the root names it, in a later file": (
        [[build_chat_span("a", "r")], [build_flat_span("r", "", build_session_attribute("s"))]],
        {"s": ["a"]},
    ),
    "two turns": (
        [
            [build_chat_span("a", "", build_session_attribute("s"))],
            [build_chat_span("b", "", build_session_attribute("s"), trace="t2", at=(5, 6))],
        ],
        {"s": ["a", "b"]},
    ),
    "the session outranks the thread": (
        [
            [
                build_chat_span("a", "r", build_session_attribute("thread", CONVERSATION)),
                build_flat_span("r", "", build_session_attribute("s")),
            ]
        ],
        {"s": ["a"]},
    ),
    "two sessions in one trace": (
        [
            [
                build_flat_span("r", "", build_session_attribute("s")),
                build_flat_span("q", "", build_session_attribute("t")),
                build_chat_span("a", "r"),
                build_chat_span("b", "q"),
            ]
        ],
        {"s": ["a"], "t": ["b"]},
    ),
    "a subagent's conversation stays with its caller": (
        [
            [
                build_flat_span("r", "", build_session_attribute("s", CONVERSATION)),
                build_chat_span("a", "r", build_session_attribute("b", CONVERSATION)),
            ]
        ],
        {"s": ["a"]},
    ),
    "a numeric thread": (
        [[build_chat_span("a", "", build_session_attribute(1, "langsmith.metadata.thread_id"))]],
        {"1": ["a"]},
    ),
    "a trace with no call": (
        [[build_chat_span("a"), build_flat_span("health", trace="t2")]],
        {TRACE: ["a"]},
    ),
    "parents in a loop": (
        [[build_chat_span("a", "b"), build_chat_span("b", "a"), build_flat_span("c", "c")]],
        {TRACE: ["b"]},
    ),
}


@pytest.mark.parametrize(("files", "expected"), GROUPINGS.values(), ids=GROUPINGS)
def test_spans_are_grouped_by_session(read_files, files, expected):
    assert {s.id: [c.span_id for c in s.llm_calls] for s in read_files(*files).sessions} == expected


def test_spans_with_no_trace_id_take_a_hash_of_their_content(read_files):
    one, other = build_chat_span("a", trace=""), build_chat_span("a", trace="", tokens=(1, 1))
    assert len(read_files([one], json.dumps([one], indent=2, sort_keys=True), [other]).ids) == 2


def test_a_trace_without_known_calls_is_an_error(read_files):
    assert read_files([build_flat_span("a")]).errors == [
        "0: no agent, model or tool call is recorded in a supported format"
    ]


OTHER_SCOPE = {"scope": {"name": "another instrumentation"}}
RECORDINGS = {
    "nested": (
        [
            build_chat_span("a"),
            build_flat_span("b", "a"),
            build_chat_span("c", "b"),
            build_chat_span("d", "c"),
        ],
        [10],
    ),
    "counted only outside": ([build_chat_span("a"), build_chat_span("b", "a", tokens=None)], [10]),
    "two attempts": (
        [
            build_chat_span("a", tokens=(20, 4)),
            build_chat_span("b", "a"),
            build_chat_span("c", "a"),
        ],
        [10, 10],
    ),
    "a subagent below a call": (
        [build_chat_span("a"), build_tool_span("t", "a", "task"), build_chat_span("b", "t")],
        [10, 10],
    ),
    "an agent repeats the total": (
        [
            build_agent_span("r", "", "x", {"gen_ai.usage.input_tokens": 10}),
            build_chat_span("a", "r"),
        ],
        [10],
    ),
    "two instrumentations": ([build_chat_span("a"), build_chat_span("b", **OTHER_SCOPE)], [10]),
    "parallel calls": ([build_chat_span("a"), build_chat_span("b")], [10, 10]),
    "parallel calls, each twice": (
        [
            build_chat_span("a"),
            build_chat_span("b"),
            build_chat_span("c", **OTHER_SCOPE),
            build_chat_span("d", **OTHER_SCOPE),
        ],
        [10, 10],
    ),
    "other tokens": (
        [build_chat_span("a"), build_chat_span("b", tokens=(11, 2), **OTHER_SCOPE)],
        [10, 11],
    ),
    "other times": (
        [build_chat_span("a"), build_chat_span("b", at=(1, 2), **OTHER_SCOPE)],
        [10, 10],
    ),
}


@pytest.mark.parametrize(("spans", "tokens"), RECORDINGS.values(), ids=RECORDINGS)
def test_each_model_call_counts_once(read_files, spans, tokens):
    assert [call.usage.prompt for call in read_files(spans).only_session.llm_calls] == tokens


def build_langchain_message(kind, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", f"{kind}Message"], "kwargs": fields}


REQUEST = {"id": "c1", "name": "ls", "arguments": {"path": "/"}}
EXPECTED_MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "assistant", "content": "", "tool_calls": [REQUEST]},
    {"role": "tool", "tool_call_id": "c1", "content": "bin"},
]
PROMPTS = {
    "GenAI": {
        "gen_ai.operation.name": "chat",
        "gen_ai.system_instructions": [{"type": "text", "content": "Be brief."}],
        "gen_ai.input.messages": [
            {"role": "assistant", "parts": [{"type": "tool_call", **REQUEST}]},
            {
                "role": "tool",
                "parts": [{"type": "tool_call_response", "id": "c1", "response": "bin"}],
            },
        ],
    },
    "OpenLLMetry": {
        "llm.request.type": "chat",
        "gen_ai.prompt.0.role": "developer",
        "gen_ai.prompt.0.content": [{"type": "text", "text": "Be brief."}],
        "gen_ai.prompt.10.role": "tool",
        "gen_ai.prompt.10.tool_call_id": "c1",
        "gen_ai.prompt.10.content": "bin",
        "gen_ai.prompt.2.role": "assistant",
        **{f"gen_ai.prompt.2.tool_calls.0.{key}": value for key, value in REQUEST.items()},
    },
    "OpenInference, only the raw request": {
        "openinference.span.kind": "LLM",
        "input.value": {"model": "m", "messages": EXPECTED_MESSAGES},
    },
    "ADK": {
        "gen_ai.operation.name": "generate_content",
        "gcp.vertex.agent.llm_request": {
            "config": {"system_instruction": "Be brief."},
            "contents": [
                {"role": "model", "parts": [{"function_call": REQUEST}]},
                {"role": "user", "parts": [{"function_response": {"id": "c1", "response": "bin"}}]},
            ],
        },
    },
    "LangSmith": {
        "langsmith.span.kind": "llm",
        "gen_ai.prompt": {
            "messages": [
                [
                    build_langchain_message("System", content="Be brief."),
                    build_langchain_message(
                        "AI", tool_calls=[{"id": "c1", "name": "ls", "args": {"path": "/"}}]
                    ),
                    build_langchain_message("Tool", content="bin", tool_call_id="c1"),
                ]
            ]
        },
    },
}


@pytest.mark.parametrize("attributes", PROMPTS.values(), ids=PROMPTS)
def test_every_convention_gives_the_same_prompt(read_files, attributes):
    (call,) = read_files([build_flat_span("a", "", attributes)]).only_session.llm_calls
    assert json.loads(call.input) == EXPECTED_MESSAGES


@pytest.mark.parametrize(
    "body",
    [
        {"system": [{"type": "text", "text": "Be brief."}], "messages": [USER_MESSAGE]},
        {"instructions": "Be brief.", "input": [USER_MESSAGE]},
        {"systemInstruction": {"parts": [{"text": "Be brief."}]}, "contents": [USER_MESSAGE]},
    ],
)
def test_a_recorded_request_body_keeps_its_system_prompt(read_files, body):
    attributes = {"openinference.span.kind": "LLM", "input.value": body}
    (call,) = read_files([build_flat_span("a", "", attributes)]).only_session.llm_calls
    assert json.loads(call.input) == [{"role": "system", "content": "Be brief."}, USER_MESSAGE]


def test_messages_in_log_records_join_their_span(read_files):
    def build_log_record(name, **body):
        value = {"kvlistValue": {"values": to_otlp_attributes(body)}}
        return {"traceId": TRACE, "spanId": CHILD, "eventName": name, "body": value}

    records = [
        build_log_record("gen_ai.system.message", content="Be brief."),
        build_log_record("gen_ai.user.message", content="Hi"),
        build_log_record("gen_ai.choice", message="Hello"),
    ]
    logs = [{"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}]
    session = read_files(
        logs, [build_flat_span(CHILD, "", {"gen_ai.operation.name": "chat"})], logs
    ).only_session

    (call,) = session.llm_calls
    assert [(m.role, m.text) for m in call.messages] == [("system", "Be brief."), ("user", "Hi")]
    assert (call.output, session.warnings) == ("Hello", [])


def test_a_cognition_run_through_the_langsmith_bridge(read_files):
    def build_run_span(id, parent, kind, owner, attributes=(), **fields):
        defaults = {
            "langsmith.span.kind": kind,
            "gen_ai.operation.name": "chat",
            "langsmith.trace.session_id": "project",
            "langsmith.metadata.thread_id": "thread",
            "langsmith.metadata.lc_agent_name": owner,
            "gen_ai.usage.input_tokens": 7,
        }
        return build_flat_span(id, parent, defaults | dict(attributes), **fields)

    root = {"session.id": "s", CONVERSATION: "thread", "gen_ai.agent.name": "lead"}
    answer = {
        "generations": [
            [{"text": "Done", "message": build_langchain_message("AI", content="Done")}]
        ]
    }
    failed = {"output": {"type": "tool", "content": "No file", "status": "error"}}
    call = {"gen_ai.tool.name": "ls", "gen_ai.prompt": {"path": "/"}, "gen_ai.completion": failed}
    session = read_files(
        [
            build_flat_span("r", "", root, name="cognition.agent.run"),
            build_run_span("g", "r", "chain", "lead", name="lead"),
            build_run_span("p", "g", "prompt", "lead"),
            build_run_span("t", "g", "tool", "lead", call),
            build_run_span("h", "t", "chain", "helper", name="helper"),
            build_run_span("m", "h", "llm", "helper", {"gen_ai.completion": answer}),
        ]
    ).only_session

    assert (session.id, sorted(c.agent for c in session.agent_calls)) == ("s", ["helper", "lead"])
    assert [(c.agent, c.usage, c.output) for c in session.llm_calls] == [
        ("helper", Usage(7), "Done")
    ]
    assert [(c.agent, c.arguments, c.result) for c in session.tool_calls] == [
        ("lead", {"path": "/"}, {"status": "error", "content": "No file"})
    ]


@pytest.mark.parametrize(
    ("recorded_text", "expected"),
    [
        ({"input_str": "{'a': 1}", "inputs": {"a": 1}}, '{"a": 1}'),
        ({"input_str": "{'a': True}", "tags": []}, '{"a": true}'),
        ({"input_str": "{'a': open('x')}"}, "{'a': open('x')}"),
        ({"args": [], "kwargs": {"a": 1}}, '{"a": 1}'),
        ({"args": ["init"], "skill": "s"}, '{"args": ["init"], "skill": "s"}'),
        ('{"name": "conc', '{"name": "conc'),
    ],
)
def test_tool_arguments_are_unwrapped(read_files, recorded_text, expected):
    spans = [build_tool_span("t", "", "x", {"gen_ai.tool.call.arguments": recorded_text})]
    assert read_files(spans).only_session.tool_calls[0].input == expected


@pytest.mark.parametrize(
    ("recorded_text", "expected"),
    [
        ({"output": build_langchain_message("Tool", content="ok"), "kwargs": {}}, "ok"),
        ({"type": "tool", "data": {"content": "ok", "status": "success"}}, "ok"),
        ({"content": [{"type": "text", "text": "ok"}]}, "ok"),
        (
            {"content": [{"type": "text", "text": "no"}], "isError": True},
            '{"status": "error", "content": "no"}',
        ),
        ({"exit_code": 1, "output": "no"}, '{"exit_code": 1, "output": "no"}'),
    ],
)
def test_tool_results_are_unwrapped(read_files, recorded_text, expected):
    spans = [build_tool_span("t", "", "x", {"gen_ai.tool.call.result": recorded_text})]
    assert read_files(spans).only_session.tool_calls[0].output == expected


@pytest.mark.parametrize(
    ("ids", "payloads"),
    [
        (["c1", "c2"], [({"path": "/"}, "bin"), (None, None)]),
        (["c1", "c1"], [(None, None), (None, None)]),
    ],
)
def test_missing_tool_payloads_are_recovered_from_messages(read_files, ids, payloads):
    answer = [{"role": "assistant", "parts": [{"type": "tool_call", **REQUEST}]}]
    result = {"type": "tool_call_response", "id": "c1", "response": "bin"}
    spans = [
        build_chat_span("a", "", {"gen_ai.output.messages": answer}),
        *(
            build_tool_span(f"t{n}", "", "ls", {"gen_ai.tool.call.id": id})
            for n, id in enumerate(ids)
        ),
        build_chat_span(
            "b", "", {"gen_ai.input.messages": [{"role": "tool", "parts": [result]}]}, at=(2, 3)
        ),
    ]
    assert [(c.arguments, c.result) for c in read_files(spans).only_session.tool_calls] == payloads


def test_a_bare_argument_gets_its_name_from_the_request(read_files):
    answer = [{"role": "assistant", "parts": [{"type": "tool_call", **REQUEST}]}]
    spans = [
        build_chat_span("a", "", {"gen_ai.output.messages": answer}),
        build_tool_span("t", "", "ls", {"input.value": "/"}),
    ]
    assert read_files(spans).only_session.tool_calls[0].arguments == {"path": "/"}


@pytest.mark.parametrize(
    ("name", "attributes", "setting"),
    [
        ("chat", {"gen_ai.operation.name": "chat"}, "CAPTURE_MESSAGE_CONTENT=SPAN_ONLY"),
        ("x", {"openinference.span.kind": "LLM", "input.value": "__REDACTED__"}, "OPENINFERENCE_"),
        ("call_llm", {"gcp.vertex.agent.llm_request": "{}"}, "ADK_CAPTURE"),
        ("x", {"langsmith.span.kind": "llm", "gen_ai.prompt": "{}"}, "LANGSMITH_HIDE_INPUTS"),
    ],
)
def test_a_trace_without_content_names_the_setting(read_files, name, attributes, setting):
    (warning,) = read_files([build_flat_span("a", "", attributes, name=name)]).only_session.warnings
    assert setting in warning
