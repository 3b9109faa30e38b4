import json

import pytest

from cognition_protocols.base.errors import InputError
from cognition_protocols.session import LLMCall, Session, ToolCall, Usage, parse_context, to_context
from cognition_protocols.session.context import measure_context

CONTEXT = {
    "session_id": "s/1 é",
    "agent_spans": [
        {"spanId": "a", "agentName": "lead", "inputContent": "Why?", "outputContent": "Lag."}
    ],
    "llm_spans": [
        {"spanId": "m", "parentSpanId": "a", "prompt": [{"role": "user", "content": "Why?"}]}
    ],
    "tool_spans": [
        {"spanId": "late", "startTime": 9, "duration": 500, "name": "ls", "parentSpanId": "m"},
        {"spanId": "early", "startTime": "2", "toolName": "cat", "inputParams": {"n": 1}, "x": 7},
    ],
}


def test_calls_are_ordered_timed_and_owned():
    calls = parse_context(CONTEXT).tool_calls
    assert [(c.name, c.agent, c.start, c.end, c.arguments) for c in calls] == [
        ("cat", "unknown", 2, 2, {"n": 1}),
        ("ls", "lead", 9, 9.5, None),
    ]


def test_a_context_has_the_platforms_keys_and_keeps_other_properties():
    context = to_context(parse_context(CONTEXT))
    span = context["tool_spans"][0]
    assert span["toolArguments"] == span["inputContent"] == span["inputParams"] == '{"n": 1}'
    assert (span["x"], span["contains_error"], "toolOutput" in span) == (7, True, False)
    assert context["conversation"] == "User: Why?\nAssistant: Lag."


def test_a_context_round_trips_to_its_session():
    session = parse_context(CONTEXT)
    context = to_context(session)
    assert parse_context(context) is session
    assert to_context(parse_context(dict(context))) == context


def test_spans_in_a_parent_cycle_have_no_agent():
    spans = [{"spanId": "a", "parentSpanId": "b"}, {"spanId": "b", "parentSpanId": "a"}]
    assert [c.agent for c in parse_context({"tool_spans": spans}).tool_calls] == ["unknown"] * 2


@pytest.mark.parametrize(
    ("prompt", "completion", "usage"),
    [(5, "2", Usage(5, 2)), (5, None, Usage(5)), (0, 0, None), (None, 2, None), (-1, 2, None)],
)
def test_counts_that_were_not_reported_are_unknown(prompt, completion, usage):
    span = {"promptTokenCount": prompt, "completionTokenCount": completion}
    assert parse_context({"llm_spans": [span]}).llm_calls[0].usage == usage


@pytest.mark.parametrize("spans", ["text", [1], {"spanId": "a"}])
def test_spans_must_be_a_list_of_objects(spans):
    with pytest.raises(InputError, match="tool_spans must be a list of objects"):
        parse_context({"tool_spans": spans})


def test_derived_values_are_cached():
    session = parse_context({})

    def create_object(_):
        return object()

    assert session.derive(create_object) is session.derive(create_object)


def test_a_context_measures_the_same_as_its_session():
    session = parse_context(CONTEXT)
    assert measure_context(CONTEXT) == (len(session.calls), session.size) == (4, 53)


def test_failures_cache_writes_partial_prompts_and_the_resource_round_trip():
    usage = Usage(90, 5, cache_read=30, cache_write=50)
    session = Session(
        "s1",
        llm_calls=[LLMCall(usage=usage, prompt_is_whole=False), LLMCall()],
        tool_calls=[ToolCall(failed=True), ToolCall()],
        resource={"service.name": "shop"},
    )
    restored = parse_context(json.loads(json.dumps(to_context(session))))
    assert [(c.usage, c.prompt_is_whole) for c in restored.llm_calls] == [
        (usage, False),
        (None, True),
    ]
    assert [call.failed for call in restored.tool_calls] == [True, False]
    assert restored.resource == {"service.name": "shop"}


@pytest.mark.parametrize(
    ("span", "failed"),
    [
        ({"success": False, "contains_error": True}, False),
        ({"failed": True, "success": True}, True),
        ({"failed": "True"}, True),
        ({"failed": 1}, True),
        ({"failed": "false"}, False),
    ],
)
def test_only_the_key_failed_says_that_a_call_failed(span, failed):
    (call,) = parse_context({"tool_spans": [span]}).tool_calls
    assert (call.failed, call.success) == (failed, False)


def test_cached_tokens_excluded_from_the_prompt_count_are_added():
    span = {"promptTokenCount": 6, "cacheReadTokenCount": 400, "cacheWriteTokenCount": 100}
    assert parse_context({"llm_spans": [span]}).llm_calls[0].usage == Usage(506, 0, 400, 100)
