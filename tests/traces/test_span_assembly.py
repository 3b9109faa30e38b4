"""Assembly of a session from spans in any order and with duplicates."""

import json
import pickle
import random
from dataclasses import fields
from pathlib import Path

import pytest

from cognition_protocols.session import Usage
from cognition_protocols.traces.fragments import TraceFragment
from cognition_protocols.traces.spans import SpanFormat
from cognition_protocols.traces.spans.assembly import assemble_session
from tests.traces.builders import build_chat_span, build_flat_span, build_tool_span

RECORDINGS = Path(__file__).parents[1] / "harnesses/recordings"
OTHER_SCOPE = {"scope": {"name": "another instrumentation"}}


def extract_bodies(documents):
    spans = SpanFormat()
    recognized = [
        document
        for document in documents
        if isinstance(document, dict) and spans.can_parse(document)
    ]
    return [
        item.body
        for document in recognized
        for item in spans.split(document)
        if isinstance(item, TraceFragment)
    ]


def load_documents(path):
    text = path.read_text(encoding="utf-8")
    try:
        parsed = json.loads(text)
    except ValueError:
        return [json.loads(line) for line in text.splitlines() if line]
    return parsed if isinstance(parsed, list) else [parsed]


def snapshot_session(session):
    calls = [[getattr(call, field.name) for field in fields(call)] for call in session.calls]
    return calls, session.warnings, list(session.resource.items())


def test_span_order_and_duplicates_do_not_change_the_session(recorded_data, subtests):
    paths = [*recorded_data.glob("traces/*/*.json*"), *recorded_data.glob("faults/*/*.json")]
    paths += RECORDINGS.glob("*/*/otel.jsonl")
    traces = {
        path: bodies for path in sorted(paths) if (bodies := extract_bodies(load_documents(path)))
    }
    assert len(traces) > 70
    rng = random.Random(0)
    for path, bodies in traces.items():
        with subtests.test(str(path)):
            pickled = pickle.dumps(bodies)
            expected = snapshot_session(assemble_session("s", bodies))
            assert repr(bodies) == repr(pickle.loads(pickled))
            for _ in range(3):
                shuffled = bodies + rng.choices(pickle.loads(pickled), k=len(bodies) // 2)
                rng.shuffle(shuffled)
                assert snapshot_session(assemble_session("s", shuffled)) == expected


@pytest.mark.parametrize("order", [1, -1])
def test_the_finished_export_of_a_span_takes_precedence(order):
    bodies = extract_bodies(
        [build_chat_span("a", tokens=None, at=(0, 0)), build_chat_span("a")][::order]
    )
    assert [call.usage for call in assemble_session("s", bodies).llm_calls] == [Usage(10, 2)]


def test_the_resource_is_that_of_the_first_call(read_files):
    spans = [
        build_chat_span("b", at=(2, 3), resource={"service.name": "helper", "replicas": 2}),
        build_chat_span("a", resource={"service.name": "lead"}),
    ]
    assert read_files(spans).only_session.resource == {"replicas": "2", "service.name": "lead"}


@pytest.mark.parametrize(
    "name",
    [
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_write_input_tokens",
        "llm.token_count.prompt_details.cache_write",
    ],
)
def test_cache_writes(read_files, name):
    assert read_files([build_chat_span("a", "", {name: 4})]).only_session.llm_calls[
        0
    ].usage == Usage(10, 2, 0, 4)


@pytest.mark.parametrize(
    ("attributes", "status", "failed"),
    [({}, "ERROR", True), ({"error.type": "tool_error"}, "UNSET", True), ({}, "OK", False)],
)
def test_failure_status_does_not_depend_on_the_result_text(read_files, attributes, status, failed):
    attributes = attributes | {"gen_ai.tool.call.result": "No such skill"}
    (call,) = read_files(
        [build_tool_span("t", "", "Skill", attributes, status={"code": status})]
    ).only_session.tool_calls
    assert (call.failed, call.success) == (failed, not failed)
    assert "No such skill" in call.output


@pytest.mark.parametrize(
    ("attributes", "is_complete"),
    [
        ({}, True),
        ({"gen_ai.input.messages": [{"role": "tool", "content": "bin"}]}, False),
        ({"llm.invocation_parameters": {"previous_response_id": "resp_1"}}, False),
        ({"llm.invocation_parameters": {"previous_response_id": None}}, True),
    ],
)
def test_a_prompt_that_holds_only_the_newest_turn(read_files, attributes, is_complete):
    assert (
        read_files([build_chat_span("a", "", attributes)]).only_session.llm_calls[0].prompt_is_whole
        is is_complete
    )


@pytest.mark.parametrize("tokens", [None, (10, 2)])
@pytest.mark.parametrize(
    ("first_model", "second_model", "expected_count"),
    [
        ("gpt-4o", "claude-sonnet-4", 2),
        ("gpt-4o", "gpt-4o-mini", 2),
        ("gemini-2.0-flash", "gemini-2.5-flash", 2),
        ("openai/gpt-4o", "gpt-4o-2024-08-06", 1),
        ("us.anthropic.claude-sonnet-4-20250514-v1:0", "claude-sonnet-4", 1),
        ("gpt-4o", "", 1),
    ],
)
def test_calls_to_different_models_are_not_duplicates(
    read_files, first_model, second_model, expected_count, tokens
):
    spans = [
        build_chat_span("a", "", {"gen_ai.request.model": first_model}, tokens=tokens),
        build_chat_span(
            "b", "", {"gen_ai.request.model": second_model}, tokens=None, **OTHER_SCOPE
        ),
    ]
    assert len(read_files(spans).only_session.llm_calls) == expected_count


@pytest.mark.parametrize(
    ("get_tokens", "get_duplicate_tokens"),
    [
        (lambda n: (n + 1, 2), lambda n: (n + 1, 2)),
        (lambda n: (10, 2), lambda n: (10, 2)),
        (lambda n: (n + 1, 2), lambda n: None),
    ],
    ids=["different tokens", "the same tokens", "one has none"],
)
def test_duplicates_of_concurrent_calls_count_once(get_tokens, get_duplicate_tokens):
    spans = [build_chat_span(f"a{n}", tokens=get_tokens(n), at=(0, 10 + n)) for n in range(300)]
    spans += [
        build_chat_span(f"b{n}", tokens=get_duplicate_tokens(n), at=(1, 10 + n), **OTHER_SCOPE)
        for n in range(300)
    ]
    calls = assemble_session("s", extract_bodies(spans)).llm_calls
    assert sorted(call.usage.prompt for call in calls) == [get_tokens(n)[0] for n in range(300)]


def test_duplicates_of_parallel_tool_calls_keep_their_results():
    def build_ls_span(id, n, attributes, **span_fields):
        return build_tool_span(
            id, "", "ls", {"gen_ai.tool.call.arguments": {"n": n}, **attributes}, **span_fields
        )

    spans = [build_ls_span(f"a{n}", n, {}) for n in range(100)]
    spans += [
        build_ls_span(f"b{n}", 99 - n, {"output.value": f"n={99 - n}"}, **OTHER_SCOPE)
        for n in range(100)
    ]
    calls = assemble_session("s", extract_bodies([build_flat_span("root"), *spans])).tool_calls
    assert sorted((c.arguments["n"], c.output) for c in calls) == [
        (n, f"n={n}") for n in range(100)
    ]
