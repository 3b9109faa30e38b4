import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cognition_protocols.activity import SegmentBoundary, segment_model_calls
from cognition_protocols.session import LLMCall, Usage

NOW = 1_790_000_000


def build_call(start, tokens, end=0, agent="a"):
    return LLMCall(start=start, end=end, agent=agent, usage=tokens and Usage(tokens))


def compute_totals(calls, boundaries, **options):
    segments = segment_model_calls(calls, boundaries, **options)
    return segments and {label: segment.usage.total for label, segment in segments.items()}


def test_a_call_is_assigned_by_its_start_or_end_time():
    calls, boundaries = (
        [build_call(1, 1, end=3), build_call(2, 10)],
        [SegmentBoundary(-math.inf, "x"), SegmentBoundary(2, "y")],
    )
    assert compute_totals(calls, boundaries) == {"x": 1, "y": 10}
    assert compute_totals(calls, boundaries, by="end") == {"x": 0, "y": 11}


def test_an_exclusive_boundary_belongs_to_the_previous_segment():
    calls = [build_call(1, 1), build_call(2, 10), build_call(3, 100)]
    assert compute_totals(
        calls, [SegmentBoundary(1, "x"), SegmentBoundary(2, None, exclusive=True)]
    ) == {"x": 11}


def test_agent_boundaries_override_global_boundaries():
    calls = [build_call(2, 1), build_call(2, 10, agent="b"), build_call(4, 100, agent="b")]
    assert compute_totals(calls, [SegmentBoundary(1, "all"), SegmentBoundary(3, "own", "b")]) == {
        "all": 1,
        "own": 100,
    }


def test_calls_without_usage_are_counted_separately():
    (segment,) = segment_model_calls(
        [build_call(1, 5), build_call(2, None)], [SegmentBoundary(1, "x")]
    ).values()
    assert (segment.usage.total, segment.reported_count, segment.unreported_count) == (5, 1, 1)


@pytest.mark.parametrize(
    ("starts", "time"),
    [([0, 0], 0), ([0, 0], NOW), ([NOW, NOW + 2], 0), ([NOW, 0], NOW), ([0, 0], 5)],
    ids=["none", "no call's", "no mark's", "one call's", "no call's, on a clock from 0"],
)
def test_nothing_is_attributed_when_a_time_is_missing(starts, time):
    assert (
        segment_model_calls(
            [build_call(start, 1) for start in starts], [SegmentBoundary(time, "x")]
        )
        is None
    )


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.integers(1, 9)), st.lists(st.integers(1, 9), min_size=1))
def test_segments_partition_the_calls(starts, times):
    boundaries = [
        SegmentBoundary(-math.inf, "first"),
        *(SegmentBoundary(time, f"s{time % 3}") for time in times),
    ]
    segment_totals = compute_totals(
        [build_call(start, 2**n) for n, start in enumerate(starts)], boundaries
    )
    assert sum(segment_totals.values()) == 2 ** len(starts) - 1
