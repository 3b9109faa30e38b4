from types import SimpleNamespace

import pytest

from cognition_protocols.evaluation import Evaluation, Failed, Scored, Skipped
from cognition_protocols.evaluation.outcomes import JudgeUsage
from cognition_protocols.mce.results import collect_outcomes, to_legacy_evaluation

USAGE = JudgeUsage(model="m", prompt_tokens=7, completion_tokens=3, cost_usd=0.5)
METADATA = {
    "evaluation_model": "m",
    "evaluation_prompt_tokens": 7,
    "evaluation_completion_tokens": 3,
    "evaluation_total_tokens": 10,
    "evaluation_cost_usd": 0.5,
}


@pytest.mark.parametrize("result_type", [SimpleNamespace, dict])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"value": 0, "provider": ""}, Scored(name="M", value=0, provider="API")),
        ({"value": True, "provider": "P"}, Scored(name="M", value=1, provider="P")),
        ({"value": 1, "reasoning": {"é": 1}}, Scored(name="M", value=1, reasoning='{"é": 1}')),
        ({"value": 1, "metadata": METADATA}, Scored(name="M", value=1, judge=USAGE)),
        (
            {"value": 1, "metadata": {"evaluation_total_tokens": 9}},
            Scored(name="M", value=1, judge=JudgeUsage(prompt_tokens=9, cost_usd=None)),
        ),
        ({"value": 0.0, "error": "no run"}, Skipped(name="M", reason="no run")),
        ({"value": None}, Skipped(name="M", reason="the plugin gave no value")),
        ({"value": "high"}, Failed(name="M", reason="its value, a str, is not a finite number")),
        ({"value": 1e999}, Failed(name="M", reason="its value, a float, is not a finite number")),
    ],
)
def test_reads_a_passed_result(result_type, fields, expected):
    assert collect_outcomes(Evaluation(passed=[result_type(metric_id="M", **fields)])) == [expected]


def test_entries_in_failed_are_skipped():
    failed = [SimpleNamespace(metric_id="A", value=1, error="no run"), "B"]
    outcomes = collect_outcomes(Evaluation(failed=failed))
    assert [(o.name, o.status) for o in outcomes] == [("A", "skipped"), ("B", "skipped")]


@pytest.mark.parametrize(
    ("returned", "expected_message"),
    [(None, "return an Evaluation"), (Evaluation([0.5]), "metric_id")],
)
def test_an_invalid_return_value_raises_type_error(returned, expected_message):
    with pytest.raises(TypeError, match=expected_message):
        collect_outcomes(returned)


def test_outcomes_round_trip_through_the_legacy_format():
    outcomes = [
        Failed(name="F", reason="outage"),
        Scored(name="A", value=1, reasoning="why", provider="P", judge=USAGE),
        Skipped(name="S", reason="no run"),
    ]
    assert collect_outcomes(to_legacy_evaluation(Evaluation(outcomes=outcomes), "s")) == outcomes
