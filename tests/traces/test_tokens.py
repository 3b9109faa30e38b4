"""Token counts match the billed usage in every span convention."""

import pytest

from cognition_protocols.session import Usage
from tests.traces.builders import (
    build_agent_span,
    build_chat_span,
    build_flat_span,
    build_tool_span,
)

USAGE = "gen_ai.usage."
CACHE_READ, CACHE_WRITE = f"{USAGE}cache_read.input_tokens", f"{USAGE}cache_creation.input_tokens"
REASONING, TOTAL = f"{USAGE}reasoning.output_tokens", f"{USAGE}total_tokens"


def build_usage_attributes(prompt, completion):
    return {f"{USAGE}input_tokens": prompt, f"{USAGE}output_tokens": completion}


def get_usages(session):
    return [call.usage for call in session.llm_calls]


@pytest.mark.parametrize(
    ("attributes", "usage"),
    [
        ({CACHE_READ: 60, CACHE_WRITE: 30}, Usage(100, 20, 60, 30)),
        ({CACHE_READ: 100}, Usage(100, 20, 100)),
        ({CACHE_READ: 900}, Usage(1000, 20, 900)),
        ({CACHE_READ: 60, CACHE_WRITE: 60}, Usage(220, 20, 60, 60)),
        ({CACHE_READ: 60, TOTAL: 180}, Usage(160, 20, 60)),
        ({CACHE_READ: 900, TOTAL: 120}, Usage(1000, 20, 900)),
        ({REASONING: 15, TOTAL: 120}, Usage(100, 20)),
        ({REASONING: 15, TOTAL: 135}, Usage(100, 35)),
        ({REASONING: 500}, Usage(100, 520)),
        ({REASONING: 15, CACHE_READ: 60, TOTAL: 195}, Usage(160, 35, 60)),
        ({"gen_ai.request.model": "gemini-2.5-pro", TOTAL: 400}, Usage(100, 300)),
    ],
)
def test_separately_reported_token_counts_are_added(read_files, attributes, usage):
    session = read_files([build_chat_span("a", "", attributes, tokens=(100, 20))]).only_session
    assert (get_usages(session), session.warnings) == ([usage], [])


@pytest.mark.parametrize(
    ("name", "usage"),
    [
        (f"{USAGE}cache_read_input_tokens", Usage(910, 2, 900)),
        (f"{USAGE}cached_tokens", Usage(910, 2, 900)),
        (f"{USAGE}input_tokens.cached", Usage(910, 2, 900)),
        (f"{USAGE}prompt_tokens_details.cached_tokens", Usage(910, 2, 900)),
        (f"{USAGE}details.cacheReadTokens", Usage(910, 2, 900)),
        (f"{USAGE}cache_creation_input_tokens", Usage(910, 2, 0, 900)),
        (f"{USAGE}input_tokens.cache_write", Usage(910, 2, 0, 900)),
        (f"{USAGE}thoughts_token_count", Usage(10, 902)),
        (f"{USAGE}details.thinking_tokens", Usage(10, 902)),
        ("llm.usage.reasoning_tokens", Usage(10, 902)),
        (f"{USAGE}non_cached_input_tokens", Usage(10, 2)),
        (f"{USAGE}cache_read_cost", Usage(10, 2)),
        ("gen_ai.request.thinking_budget", Usage(10, 2)),
    ],
)
def test_token_attribute_aliases(read_files, name, usage):
    assert get_usages(read_files([build_chat_span("a", "", {name: 900})]).only_session) == [usage]


def test_cache_accounting_is_inferred_per_model(read_files):
    spans = [
        build_chat_span("a", "", {CACHE_READ: 900}),
        build_chat_span("b", "", {CACHE_READ: 900}, tokens=(2000, 2), at=(2, 3)),
        build_chat_span(
            "c", "", {CACHE_READ: 900, "gen_ai.request.model": "other"}, tokens=(2000, 2), at=(4, 5)
        ),
    ]
    assert [usage.prompt for usage in get_usages(read_files(spans).only_session)] == [
        910,
        2900,
        2000,
    ]


def test_an_inconsistent_total_gives_a_warning(read_files):
    session = read_files([build_chat_span("a", "", {TOTAL: 1012})]).only_session
    assert get_usages(session) == [Usage(10, 2)]
    assert "1,000 tokens more than input and output" in session.warnings[0]


@pytest.mark.parametrize(
    ("details", "usage"),
    [
        ('{"cache_read": 6, "cache_creation": 3}', Usage(10, 2, 6, 3)),
        ("{'cache_read': 6, 'audio': 0}", Usage(10, 2, 6)),
        ("{'priority_cache_read': 6}", Usage(10, 2, 6)),
        ("{'cache_creation': 0, 'ephemeral_5m_input_tokens': 3}", Usage(10, 2, 0, 3)),
    ],
)
def test_langsmiths_token_details(read_files, details, usage):
    attributes = {"langsmith.span.kind": "llm", f"{USAGE}input_token_details": details}
    assert get_usages(read_files([build_chat_span("a", "", attributes)]).only_session) == [usage]


LEAD = build_agent_span("lead", "", "lead", build_usage_attributes(100, 20), at=(0, 9))
AGGREGATED_USAGE = {
    "gen_ai.aggregated_usage.input_tokens": 100,
    "gen_ai.aggregated_usage.output_tokens": 20,
}
CHAIN = {"openinference.span.kind": "CHAIN"} | build_usage_attributes(100, 20)


def build_helper_span(*tokens):
    return build_agent_span(
        "helper", "lead", "helper", build_usage_attributes(*tokens) if tokens else {}, at=(2, 4)
    )


@pytest.mark.parametrize(
    ("spans", "tokens_by_agent"),
    [
        ([LEAD], {"lead": 120}),
        ([build_agent_span("lead", "", "lead", AGGREGATED_USAGE)], {"lead": 120}),
        (
            [build_agent_span("lead", "", "lead"), build_flat_span("chain", "lead", CHAIN)],
            {"lead": 120},
        ),
        ([LEAD, build_flat_span("chain", "lead", CHAIN)], {"lead": 120}),
        ([LEAD, build_chat_span("a", "lead", tokens=None)], {"lead": 120}),
        ([LEAD, build_helper_span(30, 5)], {"lead": 120, "helper": 35}),
        (
            [build_agent_span("lead", "", "lead", AGGREGATED_USAGE), build_helper_span(30, 5)],
            {"lead": 85, "helper": 35},
        ),
        ([LEAD, build_helper_span(100, 20)], {"helper": 120}),
        ([LEAD, build_helper_span(300, 5)], {"lead": 120, "helper": 305}),
        (
            [LEAD, build_helper_span(), build_chat_span("a", "helper", at=(2, 3))],
            {"lead": 120, "helper": 12},
        ),
    ],
)
def test_tokens_that_only_an_agent_span_has_count_once(read_files, spans, tokens_by_agent):
    session = read_files(spans).only_session
    assert {call.agent: call.usage.total for call in session.llm_calls} == tokens_by_agent
    assert len(session.llm_calls) == len(tokens_by_agent)
    assert "recorded only as the totals of" in session.warnings[0]


@pytest.mark.parametrize("parent", ["lead", "tool", ""])
def test_an_agents_total_does_not_repeat_its_calls(read_files, parent):
    calls = [
        build_chat_span("a", parent, tokens=(60, 5)),
        build_chat_span("b", parent, tokens=(40, 15), at=(2, 3)),
    ]
    session = read_files([LEAD, build_tool_span("tool", "lead", "ask"), *calls]).only_session
    assert (get_usages(session), session.warnings) == ([Usage(60, 5), Usage(40, 15)], [])


@pytest.mark.parametrize(
    ("metadata", "token_details", "usage"),
    [
        ({"anthropic": {"usage": {"cache_read_input_tokens": 60}}}, {}, Usage(160, 20, 60)),
        ({"anthropic": {"cacheCreationInputTokens": 60}}, {}, Usage(160, 20, 0, 60)),
        (
            {"anthropic": {"usage": {"input_tokens": 40, "cache_read_input_tokens": 60}}},
            {},
            Usage(100, 20, 60),
        ),
        (
            {"anthropic": {"cacheCreationInputTokens": 60}},
            {"noCacheTokens": 40, "cacheWriteTokens": 60},
            Usage(100, 20, 0, 60),
        ),
        (
            {"google": {"usageMetadata": {"thoughtsTokenCount": 15, "totalTokenCount": 135}}},
            {},
            Usage(100, 35),
        ),
    ],
)
def test_vercel_sdk_usage_is_read_from_provider_metadata(
    read_files, metadata, token_details, usage
):
    attributes = {
        "ai.operationId": "ai.generateText.doGenerate",
        "ai.usage.promptTokens": 100,
        "ai.usage.completionTokens": 20,
        "ai.response.providerMetadata": metadata,
    } | {f"ai.usage.inputTokenDetails.{name}": count for name, count in token_details.items()}
    assert get_usages(read_files([build_flat_span("a", "", attributes)]).only_session) == [usage]
