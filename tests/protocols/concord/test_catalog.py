"""The metric definitions and overview that CONCORD provides to the catalog and to reports."""

import yaml

from cognition_protocols.protocols.concord import CONFIG, METRICS
from tests.support.concord import (
    make_candidate_reply,
    make_score_reply,
    make_seed_score_replies,
    make_seeded_recording,
)


def test_the_packaged_config_lists_every_metric_in_order():
    config = yaml.safe_load(CONFIG.read_bytes())
    assert config["metrics"] == {"Session": list(METRICS.definitions)}
    assert len(METRICS.definitions) == 25


def test_every_metric_has_a_formula_and_a_skip_condition():
    assert all(
        definition.formula and definition.skipped_when
        for definition in METRICS.definitions.values()
    )


def test_the_overview_has_a_summary_and_chart_data():
    run = make_seeded_recording(texts=("restart", "index"))
    run.handle(*make_seed_score_replies(b=(40, 90)))
    run.add_llm_call(38)
    run.handle(
        make_candidate_reply("b", "both", "r1-b"),
        make_score_reply("a", {"r1-b": 94}),
        make_score_reply("b", {"r1-b": 92}),
    )
    run.add_llm_call(62)
    result = run.evaluate()
    assert result.summary == (
        "CONCORD reached agreement after 1 repair; b was least satisfied, at 0.92; "
        "it took 38% of the tokens"
    )
    assert result.finished is True
    assert result.details == {
        "source": "G2",
        "outcome": "SUCCESS",
        "winner": "r1-b",
        "threshold": 0.6,
        "agents": ["a", "b"],
        "candidates": [
            {"id": "seed-a", "proposer": "a", "round": 0, "text": "restart", "scores": [0.9, 0.4]},
            {"id": "seed-b", "proposer": "b", "round": 0, "text": "index", "scores": [0.2, 0.9]},
            {"id": "r1-b", "proposer": "b", "round": 1, "text": "both", "scores": [0.94, 0.92]},
        ],
        "rounds": [
            {"round": 0, "incumbent": "seed-a", "worstOffAgent": "b", "worstOff": 0.4},
            {"round": 1, "incumbent": "r1-b", "worstOffAgent": "b", "worstOff": 0.92},
        ],
        "tokensByPhase": {
            "before": 0,
            "anchors": 0,
            "seeds": 0,
            "scores": 0,
            "repair": 38,
            "after": 62,
        },
        "moreAgents": 0,
        "moreCandidates": 0,
    }
