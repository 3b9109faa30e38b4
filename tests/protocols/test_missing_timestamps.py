"""Metrics that need a missing timestamp are skipped. Other metrics keep their values."""

import json

import pytest

from tests.support.accord import Results
from tests.support.command import EXAMPLES
from tests.support.concord import evaluate

KINDS = ("agent_spans", "llm_spans", "tool_spans")


def load_example(kinds=(), keep_duration=False, span_slice=slice(None)):
    session = json.loads((EXAMPLES / "both-protocols.json").read_bytes())
    for kind in kinds:
        for span in session[kind][span_slice]:
            start, end = span.pop("startTime"), span.pop("endTime")
            span["duration"] = (end - start) * 1000 if keep_duration else None
    return session


def load_with_equal_timestamps():
    session = load_example()
    for kind in KINDS:
        for span in session[kind]:
            span["startTime"] = span["endTime"] = 1795020584
    return session


UNTIMED_SESSIONS = {
    "one time on every call": load_with_equal_timestamps(),
    "no times": load_example(KINDS),
    "only durations": load_example(KINDS, keep_duration=True),
    "none on model calls": load_example(["llm_spans"]),
    "only durations on model calls": load_example(["llm_spans"], keep_duration=True),
    "none on one model call": load_example(["llm_spans"], span_slice=slice(-1, None)),
    "none on tool calls": load_example(["tool_spans"]),
    "only durations on tool calls": load_example(["tool_spans"], keep_duration=True),
}
parametrize_untimed = pytest.mark.parametrize(
    "session", UNTIMED_SESSIONS.values(), ids=UNTIMED_SESSIONS
)


def test_token_shares_with_timestamps():
    assert Results(load_example()).evaluation.summary.endswith("; it took 19% of the tokens")
    assert round(evaluate(load_example())["ProtocolShare"], 2) == 0.54


@parametrize_untimed
def test_accord_skips_token_attribution(session):
    baseline, results = Results(load_example()), Results(session)
    assert results["Converged", "ProtocolPromptTokens"] == (1, "skipped")
    assert "no times" in results.get_reasoning("ProtocolPromptTokens")
    assert "of the tokens" not in results.evaluation.summary
    assert {n: v for n, v in results.values.items() if v not in (baseline[n], "skipped")} == {}


@parametrize_untimed
def test_concord_skips_token_attribution(session):
    baseline, result = evaluate(load_example()), evaluate(session)
    assert result.values("Committed", "ProtocolShare") == (1, None)
    assert result["RunTokens"] == baseline["RunTokens"]
    assert "of the tokens" not in result.summary
    assert {n: result[n] for n in result.outcomes if result[n] not in (baseline[n], None)} == {}
