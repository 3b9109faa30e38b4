"""The JSON that the platform's UI turns into tables."""

import json

import pytest

from cognition_protocols.judge import JudgeService, JudgeSettings
from cognition_protocols.protocols.concord import METRICS
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, generate_session
from cognition_protocols.sandbox.judge import ScriptedJudge
from cognition_protocols.session import parse_context

AGENTS = {"api", "database", "support"}
PHASES = {
    "before_concord": "ConcordTokensBeforeConcord",
    "anchors": "ConcordTokensAnchors",
    "seeds": "ConcordTokensSeeds",
    "scores": "ConcordTokensScores",
    "repair_rounds": "ConcordTokensRepair",
    "after_commit": "ConcordTokensAfterCommit",
}


@pytest.fixture(scope="module")
def evaluation():
    with ScriptedJudge() as model, pytest.MonkeyPatch.context() as patch:
        for name, value in model.env.items():
            patch.setenv(name, value)
        judge = JudgeService(JudgeSettings.load()).session().for_protocol([])
        return METRICS.evaluate(parse_context(generate_session("s1", BOTH_PROTOCOLS)), judge)


@pytest.fixture(scope="module")
def values(evaluation):
    return {metric.name: metric.value for metric in evaluation.outcomes}


@pytest.fixture(scope="module")
def tables(evaluation):
    """The JSON after the first separator of each reasoning, as the platform's API splits it."""
    return {
        name: json.loads(reasoning.partition("; ")[2])
        for name, reasoning in evaluation.platform_reasoning.items()
    }


def test_token_tables_add_up_to_the_values(tables, values):
    total, phases = tables["ConcordRunTokens"]["total"], tables["ConcordRunTokens"]["phases"]
    assert phases == {phase: tables[name] for phase, name in PHASES.items()}
    assert total["total_tokens"] == values["ConcordRunTokens"]
    assert total["llm_calls"] == 48
    for key in ("llm_calls", "prompt_tokens", "cached_tokens", "completion_tokens"):
        assert sum(usage[key] for usage in phases.values()) == total[key]
    for phase, name in PHASES.items():
        assert phases[phase]["total_tokens"] == values[name]
    assert sum(tables["ConcordProtocolTokens"].values()) == values["ConcordProtocolTokens"]


def test_the_run_is_described_by_step_and_by_agent(tables, values):
    assert list(tables["ConcordAllSteps"]["steps"].values()) == [True] * 6
    assert tables["ConcordRounds"].items() >= {"outcome": "SUCCESS", "repair_rounds": 1}.items()
    scores = tables["ConcordWorstOffSatisfaction"]["agents"]
    assert set(scores) == AGENTS
    assert min(scores.values()) == values["ConcordWorstOffSatisfaction"]


def test_judged_tables_have_a_row_for_each_agent(tables, values):
    assert {row["agent"] for row in tables["ConcordSatisfiedAgents"]} == AGENTS
    fairness, unfair = tables["ConcordScoreFair"], tables["ConcordUnfairScoreShare"]
    assert set(fairness) == set(unfair) == AGENTS
    checked_count = sum(counts["checked"] for counts in fairness.values())
    assert sum(unfair.values()) / checked_count == values["ConcordUnfairScoreShare"]


def test_native_reasoning_is_plain_text(evaluation):
    reasoning = {metric.name: metric.reasoning for metric in evaluation.outcomes}
    assert reasoning["ConcordRounds"] == "One round of seeds and 1 repair"
