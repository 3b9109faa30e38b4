import time

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.session import parse_context

START = 1_750_000_000
DAY = 24 * 3600


def analyze_intervals(*times):
    call = {"toolName": "Skill", "toolArguments": {"skill": "pdf"}}
    spans = [call | {"startTime": start, "endTime": end} for start, end in times]
    return Pipeline.from_environment().analyze(parse_context({"tool_spans": spans}))


def has_clock_warning(result):
    return any("host's clock" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    "misdated",
    [
        (5, 6),
        (946_684_800, 946_684_801),
        (time.time() + 3 * DAY,) * 2,
        (time.time() + 3650 * DAY,) * 2,
        (START, START + 3650 * DAY),
    ],
    ids=["1970", "2000", "in three days", "in ten years", "ends in ten years"],
)
def test_a_misdated_call_changes_neither_the_start_nor_the_last_use(misdated):
    result = analyze_intervals((START, START + 1), misdated, (START + 5, START + 6))
    assert result.start_time.timestamp() == START
    assert result.skills[0].last_used.timestamp() == START + 5
    assert (result.counts.seconds, result.counts.tool_calls) == (None, 3)
    assert has_clock_warning(result)


@pytest.mark.parametrize("start", [1, START])
def test_a_session_that_resumes_after_a_month_keeps_its_duration(start):
    result = analyze_intervals((start, start + 1), (start + 30 * DAY, start + 30 * DAY + 1))
    assert (result.counts.seconds, has_clock_warning(result)) == (30 * DAY + 1, False)


def test_a_session_in_the_future_gives_a_warning():
    start = round(time.time()) + 30 * DAY
    result = analyze_intervals((start, start + 2))
    assert (result.counts.seconds, has_clock_warning(result)) == (2, True)
