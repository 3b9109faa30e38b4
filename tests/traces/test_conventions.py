"""Program-specific span conventions, and spans that match no convention."""

import json
import re
from textwrap import dedent

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.detection.skills import get_skill_uses
from cognition_protocols.session import Usage
from cognition_protocols.traces.spans import conventions, interpretation
from tests.support.command import ROOT
from tests.traces.builders import EPOCH, TRACE, build_chat_span, build_flat_span, to_otlp_attributes

REGRESSION_CASES = (
    "any-agent-openai",
    "cache-left-out-genai",
    "claude-agent-sdk",
    "claude-code-spans",
    "claude-code-spans-under-agent",
    "gemini-cli-spans",
    "instructions-json-string",
    "monocle-strands",
    "span-kind-dropped",
    "thinking-left-out",
    "vercel-ai-sdk",
)
OTHER_TRACE = "1" * 32


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline.from_environment()


@pytest.mark.parametrize("name", REGRESSION_CASES)
def test_recorded_spans_give_the_expected_values(recorded_data, read_files, pipeline, name):
    directory = recorded_data / "faults/traces"
    expected = json.loads((directory / "expected.json").read_bytes())[f"{name}.json"]
    result = pipeline.analyze(read_files(paths=[str(directory / f"{name}.json")]).only_session)

    actual = result.model_dump(mode="json")
    actual |= actual["counts"] | {"sessions": 1, "fault": expected["fault"]}
    assert {key: actual[key] for key in expected} == expected


@pytest.mark.parametrize("name", ["strands-default.json", "strands-latest.pb"])
def test_strands(recorded_data, read_files, pipeline, name):
    directory = recorded_data / "faults/harness"
    expected = json.loads((directory / "expected.json").read_bytes())
    session = read_files(paths=[str(directory / name)]).only_session

    counts = pipeline.analyze(session).model_dump(mode="json")["counts"]
    expected_counts = {key: n for key, n in expected.items() if key.endswith(("Calls", "Tokens"))}
    assert {key: counts[key] for key in expected_counts} == expected_counts
    for kind in ("enabled", "activated", "attempted"):
        actual = {(use.agent, use.skill) for use in get_skill_uses(session) if use.kind == kind}
        protocol_uses = {use for use in actual if use[1].startswith(("accord", "concord"))}
        assert protocol_uses == {
            (agent, skill) for agent, skills in expected[kind].items() for skill in skills
        }


@pytest.mark.parametrize(
    ("name", "attributes", "failed"),
    [
        ("execution", {"success": True}, False),
        ("execution", {"success": False}, True),
        ("blocked_on_user", {"decision": "accept"}, False),
        ("blocked_on_user", {"decision": "reject"}, True),
    ],
)
def test_claude_code_tool_failure_is_read_from_a_child_span(read_files, name, attributes, failed):
    skill = {"tool_name": "Skill", "skill_name": "concord-initiator"}
    spans = [
        build_flat_span("t", "", skill, name="claude_code.tool"),
        build_flat_span("e", "t", attributes, name=f"claude_code.tool.{name}"),
    ]
    kinds = [use.kind for use in get_skill_uses(read_files(spans).only_session)]
    assert kinds == ["attempted" if failed else "activated"]


def test_openinference_reasoning_is_no_part_of_the_answer(read_files):
    format_key = "llm.output_messages.0.message.contents.{}.message_content.{}".format
    attributes = {
        "openinference.span.kind": "LLM",
        format_key(0, "type"): "reasoning",
        format_key(0, "text"): "Perhaps Monday.",
        format_key(1, "type"): "text",
        format_key(1, "text"): "Tuesday.",
    }
    assert (
        read_files([build_flat_span("a", "", attributes)]).only_session.llm_calls[0].output
        == "Tuesday."
    )


@pytest.mark.parametrize(
    ("attributes", "usages"),
    [
        ({"gen_ai.operation.name": "ponder", "gen_ai.usage.input_tokens": 7}, [Usage(7)]),
        ({"llm.token_count.prompt": 7}, [Usage(7)]),
        ({"gen_ai.request.model": "m"}, []),
        ({"acme.llm.model": "m"}, []),
        ({"acme.promptTokens": 7}, []),
        ({"gen_ai.usage.output_tokens": 7}, []),
        ({"langfuse.observation.usage_details": {"input": 7}}, []),
    ],
)
@pytest.mark.parametrize(
    "known_spans", [[], [build_chat_span("known", at=(5, 6))]], ids=["alone", "among others"]
)
def test_an_unrecognized_span_gives_a_warning(read_files, attributes, usages, known_spans):
    session = read_files(
        [build_flat_span("a", "", attributes, name="acme.ponder"), *known_spans]
    ).only_session

    assert [call.usage for call in session.llm_calls if call.span_id == "a"] == usages
    outcome = "each is counted as a model call" if usages else "they are not counted"
    assert f"{outcome}: 'acme.ponder'" in session.warnings[0]


@pytest.mark.parametrize(
    "attributes",
    [
        {"device.model.name": "Pixel", "db.model": "User", "memory.usage": 7},
        {"gen_ai.operation.name": "embeddings", "gen_ai.usage.input_tokens": 7},
        {"request.max_output_tokens": 7},
    ],
)
def test_unrelated_model_and_token_attributes_are_ignored(read_files, attributes):
    session = read_files(
        [build_flat_span("a", "", attributes), build_chat_span("known", at=(5, 6))]
    ).only_session
    assert (len(session.llm_calls), session.warnings) == (1, [])


def test_an_unrecognized_parent_of_a_known_call_is_ignored(read_files):
    session = read_files(
        [build_flat_span("a", "", {"llm.token_count.prompt": 10}), build_chat_span("b", "a")]
    ).only_session
    assert ([call.usage for call in session.llm_calls], session.warnings) == ([Usage(10, 2)], [])


def test_logged_messages_without_their_spans_are_calls(read_files):
    turns = [("user.message", "Hi"), ("choice", "Hello"), ("user.message", "Go"), ("choice", "Bye")]
    records = [
        {
            "traceId": TRACE,
            "spanId": "ab" * 8,
            "timeUnixNano": (EPOCH + offset) * 10**9,
            "eventName": f"gen_ai.{name}",
            "body": {"kvlistValue": {"values": to_otlp_attributes({"content": text})}},
        }
        for offset, (name, text) in enumerate(turns)
    ]
    session = read_files(
        [{"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}]
    ).only_session

    calls = [(call.messages[0].text, call.output, call.usage) for call in session.llm_calls]
    assert calls == [("Hi", "Hello", None), ("Go", "Bye", None)]


@pytest.mark.parametrize(
    ("client_attributes", "ids"),
    [
        ({"gen_ai.response.id": "msg_1"}, ["s"]),
        ({"gen_ai.response.id": "msg_2"}, ["s", OTHER_TRACE]),
        ({"gen_ai.response.id": "msg_1", "session.id": "own"}, ["s", "own"]),
    ],
)
def test_a_client_trace_joins_the_session_with_the_same_response_id(
    read_files, client_attributes, ids
):
    framework = {"langsmith.span.kind": "llm", "gen_ai.response.id": "msg_1"}
    result = read_files(
        [build_flat_span("r", "", {"session.id": "s"}), build_chat_span("a", "r", framework)],
        [build_chat_span("b", "", client_attributes, trace=OTHER_TRACE)],
    )
    assert result.ids == ids
    assert [len(session.llm_calls) for session in result.sessions] == [1] * len(ids)


def test_a_client_trace_alone_gives_a_fragment_warning(read_files):
    session = read_files(
        [build_chat_span("a", "lost", {"gen_ai.response.id": "msg_1"})]
    ).only_session
    assert "another session may count the same calls" in session.warnings[0]


def test_the_documented_convention_works(read_files, monkeypatch):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text())
    module = {}
    exec(dedent(code), module)
    monkeypatch.setattr(interpretation, "CONVENTIONS", (module["ACME"],))
    monkeypatch.setitem(conventions.CONVENTIONS_BY_NAME, "Acme", module["ACME"])
    spans = [
        build_flat_span("r", "", {"acme.agent": "lead"}, name="acme.run"),
        build_flat_span("a", "r", {"acme.tokens.in": 7, "acme.tokens.out": 1}, name="acme.think"),
    ]
    session = read_files(spans).only_session

    assert [(call.agent, call.usage) for call in session.llm_calls] == [("lead", Usage(7, 1))]
    assert "ACME_TRACE_CONTENT=1" in session.warnings[0]


@pytest.mark.parametrize(
    "attributes", [{"model": "gpt-4o"}, {"acme.model_name": "meta/llama3"}, {"acme.tokens": 9}]
)
def test_generic_model_or_token_attributes_give_a_warning(read_files, attributes):
    session = read_files([build_flat_span("a", "", attributes, name="acme.ponder")]).only_session
    assert "they are not counted: 'acme.ponder'" in session.warnings[0]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("gen_ai.tool.name", "gen_ai.tool.call.arguments"), ("tool.name", "input.value")],
)
def test_a_tool_with_arguments_is_a_call_without_its_kind(read_files, pipeline, name, arguments):
    unmarked = build_flat_span("a", "", {name: "skill", arguments: '{"name": "concord-initiator"}'})
    assert pipeline.analyze(read_files([unmarked]).only_session).protocols_activated == ["concord"]
