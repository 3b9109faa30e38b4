"""Traces without a session id that are linked to a session by a model response id."""

from itertools import permutations
from random import Random

import pytest

from cognition_protocols.traces.spans.containers.otlp import parse_records
from cognition_protocols.traces.spans.records import build_sessions
from tests.traces.builders import (
    build_agent_span,
    build_chained_traces,
    build_client_span,
    build_framework_span,
    build_otlp_request,
)

B, C, D = (letter * 32 for letter in "bcd")
SESSION_ROOT_TRACE = [
    build_agent_span("a" * 16, "", "lead", {"session.id": "s"}),
    build_framework_span(1, "a" * 16),
]


def build_linked_trace(trace, client_response, framework_response):
    return [
        build_client_span(client_response, trace=trace),
        build_framework_span(framework_response, trace=trace),
    ]


@pytest.mark.parametrize(
    ("traces", "session_id"),
    [
        ([SESSION_ROOT_TRACE, build_linked_trace(B, 1, 2), [build_client_span(2, trace=C)]], "s"),
        (
            [
                [build_framework_span(1, trace=D)],
                build_linked_trace(B, 1, 2),
                [build_client_span(2, trace=C)],
            ],
            D,
        ),
        ([build_linked_trace(D, 1, 2), build_linked_trace(C, 2, 1)], C),
    ],
    ids=["chain", "chain with no name", "ring"],
)
def test_linked_traces_form_one_session_and_each_response_counts_once(
    read_files, traces, session_id
):
    for order in permutations(traces):
        session = read_files(*order).only_session
        assert (session.id, len(session.llm_calls)) == (session_id, 2)


@pytest.mark.parametrize("seed", range(20))
def test_files_are_grouped_as_the_intake_groups_them(read_files, seed):
    def get_span_ids(sessions):
        return {session.id: [call.span_id for call in session.calls] for session in sessions}

    request = build_otlp_request(*build_chained_traces("s", Random(seed)))
    assert get_span_ids(read_files([request]).sessions) == get_span_ids(
        build_sessions(parse_records(request)).values()
    )
