import pytest

from cognition_protocols.results.model import SessionResult
from cognition_protocols.session import parse_context

FULL_USAGE = {"promptTokenCount": 10, "completionTokenCount": 2, "completion": "Lag."}
INPUT_ONLY = {"promptTokenCount": 10, "completion": "Lag."}
ZEROS = {"promptTokenCount": 0, "completionTokenCount": 0}


@pytest.mark.parametrize(
    ("spans", "totals", "warnings"),
    [
        ([FULL_USAGE, FULL_USAGE], (20, 4), []),
        ([{}, ZEROS], (None, None), []),
        (
            [FULL_USAGE, {}, ZEROS],
            (10, 2),
            ["no token counts were recorded for 2 of 3 model calls"],
        ),
        (
            [FULL_USAGE, INPUT_ONLY],
            (20, 2),
            ["no output tokens were recorded for 1 of 2 model calls"],
        ),
        ([INPUT_ONLY], (10, None), ["no output tokens were recorded for 1 of 1 model calls"]),
        ([{"promptTokenCount": 10, "completionTokenCount": 0}], (10, 0), []),
    ],
)
def test_a_partial_total_gives_a_warning(spans, totals, warnings):
    result = SessionResult.from_session(parse_context({"llm_spans": spans}))
    assert (result.counts.input_tokens, result.counts.output_tokens) == totals
    assert [warning.partition(",")[0] for warning in result.warnings] == warnings
