import pytest

from cognition_protocols.base.errors import JudgeRefused
from cognition_protocols.evaluation import MetricSet, Overview, Score, Skip, Verdict
from cognition_protocols.session import Session


def evaluate_results(*results, names=None):
    """Evaluate one metric per item of ``results``, which returns or raises that item."""
    metrics = MetricSet("Test", lambda session: session.id, lambda run: Overview(f"Ran {run}."))
    for number, result in enumerate(results):

        def compute(run, result=result):
            if isinstance(result, BaseException):
                raise result
            return result

        metrics.metric(f"M{number}", formula="")(compute)
    return metrics.evaluate(Session("s"), None, names)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (Score(True), {"status": "scored", "value": 1.0, "provider": "Test"}),
        (Score(1, "a; b", {"é": 1}), {"reasoning": 'a, b; {"é": 1}'}),
        (Score(1, details=[]), {"reasoning": "[]"}),
        (Skip("no run"), {"status": "skipped", "reason": "no run"}),
        (KeyError("x"), {"reason": "KeyError: 'x'", "cause": "EvaluatorFailed"}),
        (SystemExit(0), {"status": "failed", "reason": "SystemExit: 0"}),
        (JudgeRefused("no"), {"reason": "no", "cause": "JudgeUnavailable", "permanent": True}),
        (Score(float("nan")), {"status": "failed"}),
        (Score(10**400), {"status": "failed"}),
        (Score(1, details=[float("inf")]), {"status": "failed"}),
    ],
)
def test_a_metric_outcome_does_not_affect_the_next_metric(result, expected):
    first, second = evaluate_results(result, Score(2)).outcomes
    assert {key: getattr(first, key) for key in expected} == expected
    assert second.value == 2


def test_only_the_named_metrics_are_computed():
    evaluation = evaluate_results(Score(0), Score(1), Score(2), names=["M2", "M0"])
    assert [outcome.value for outcome in evaluation.outcomes] == [2, 0]
    assert evaluation.summary == "Ran s."


def test_a_session_without_a_run_skips_every_metric():
    def read_run(session):
        raise Skip("only the receiver was used")

    metrics = MetricSet("Test", read_run)
    metrics.metric("M", formula="")(lambda run: Score(1))
    [outcome] = metrics.evaluate(Session("s"), None).outcomes
    assert (outcome.status, outcome.reason) == ("skipped", "only the receiver was used")


def test_a_shared_verdict_is_counted_once():
    a, b = (
        Verdict(key=key, prompt_key=key, model="m", answer="{}", prompt_tokens=tokens)
        for key, tokens in (("a", 100), ("b", 5))
    )
    outcomes = evaluate_results(Score(1, verdicts=[a, a]), Score(1, verdicts=[a, b])).outcomes
    assert [(o.judge.model, o.judge.prompt_tokens) for o in outcomes] == [("m", 100), ("m", 5)]
