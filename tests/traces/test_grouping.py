"""Assignment of spans to sessions, in memory and from files."""

import random

import pytest

from cognition_protocols.traces.spans.containers import flat
from cognition_protocols.traces.spans.records import build_sessions
from tests.traces.builders import TRACE, build_agent_span, build_chat_span, build_flat_span

SECOND_TRACE, THIRD_TRACE = "b" * 32, "c" * 32
SPANS = [
    # Two sessions are separate roots of one trace, and a subagent has its own conversation id.
    build_agent_span("a", "", "lead", {"gen_ai.conversation.id": "one"}, at=(0, 9)),
    build_agent_span("sub", "a", "helper", {"gen_ai.conversation.id": "inner"}, at=(1, 4)),
    build_chat_span("a1", "sub", at=(2, 3)),
    build_agent_span("b", "", "lead", {"gen_ai.conversation.id": "two"}, at=(10, 19)),
    build_chat_span("b1", "b", at=(11, 12)),
    # A duplicate span that was exported before its token counts were set.
    build_chat_span("b1", "b", tokens=None, at=(11, 12)),
    build_chat_span("c1", "", {"session.id": "one"}, at=(20, 21), trace=SECOND_TRACE),
    build_chat_span("d1", at=(30, 31), trace=THIRD_TRACE),
    build_flat_span("health", trace="d" * 32),
]
EXPECTED = {
    "one": [("a1", "helper", 12), ("c1", "unknown", 12)],
    "two": [("b1", "lead", 12)],
    THIRD_TRACE: [("d1", "unknown", 12)],
}


def summarize_model_calls(sessions):
    return {s.id: [(c.span_id, c.agent, c.usage.total) for c in s.llm_calls] for s in sessions}


def group_in_memory(spans):
    return build_sessions(
        record for flat_span in spans for record in flat.parse_records(flat_span)
    ).values()


@pytest.mark.parametrize("seed", range(12))
def test_span_order_and_duplicates_do_not_change_the_grouping(read_files, seed):
    rng = random.Random(seed)
    spans = SPANS + rng.choices(SPANS, k=seed)
    rng.shuffle(spans)

    assert summarize_model_calls(group_in_memory(spans)) == EXPECTED
    assert summarize_model_calls(read_files(spans[:5], spans[5:]).sessions) == EXPECTED


def test_spans_in_a_parent_cycle_get_a_session(read_files):
    spans = [
        build_chat_span("a", "b", {"session.id": "one"}, at=(0, 1)),
        build_flat_span("b", "a", {"session.id": "two"}, at=(2, 3)),
    ]
    expected = {"one": [("a", "unknown", 12)]}
    assert (
        summarize_model_calls(group_in_memory(spans))
        == summarize_model_calls(read_files(spans).sessions)
        == expected
    )


def test_spans_without_a_trace_get_the_same_session_in_any_order(read_files):
    spans = [build_chat_span("a", trace=""), build_chat_span("b", at=(2, 3), trace="")]
    assert read_files(spans).only_session.id == read_files(spans[::-1]).only_session.id != TRACE
