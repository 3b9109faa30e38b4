"""G1 runs, whose script prints its phases."""

import json

import pytest

from tests.support.concord import (
    STATE,
    Recording,
    make_anchor_reply,
    make_candidate_reply,
    make_score_reply,
)

TEXTS = {"seed-a": "restart the api", "seed-b": "add an index", "r1-b": "do both"}


def format_score_phase(*ids):
    body = "".join(
        f'<candidate id="{candidate_id}"><text>{TEXTS[candidate_id]}</text></candidate>'
        for candidate_id in ids
    )
    return f"Phase: Score\n<concord-score>{body}</concord-score>\nRun record-reply <agent> <xml>"


def format_complete_phase(outcome="SUCCESS", winner="seed-a"):
    commit = (
        f"<concord-commit><winning_candidate_id>{winner}</winning_candidate_id></concord-commit>"
    )
    return f"Note: all in.\nPhase: Complete — {outcome}\n{commit}"


class G1Recording(Recording):
    def __init__(self, *init_args):
        super().__init__()
        self.script(*(init_args or ("init", "--agents", "a,b")), stdout="Phase: Anchor")
        self.record_reply("a", make_anchor_reply(), "Phase: Anchor")
        self.record_reply("b", make_anchor_reply(), "Phase: Seed")
        self.record_reply("a", make_candidate_reply(None, TEXTS["seed-a"]), "Phase: Seed")
        self.record_reply(
            "b", make_candidate_reply(None, TEXTS["seed-b"]), format_score_phase("seed-a", "seed-b")
        )
        self.record_reply("a", make_score_reply(None, {"seed-a": 90, "seed-b": 20}), "Phase: Score")

    def record_reply(self, agent, xml, stdout, *flags, **output):
        return self.script(
            "--state", STATE, "record-reply", agent, xml, *flags, stdout=stdout, **output
        )

    def finish(self, raw=85, outcome="SUCCESS"):
        self.record_reply(
            "b",
            make_score_reply(None, {"seed-a": raw, "seed-b": 90}),
            format_complete_phase(outcome),
        )
        return self.evaluate()


def test_omitted_parameters_have_their_defaults():
    run = G1Recording()
    run.record_reply("b", make_score_reply(None, {"seed-a": 50, "seed-b": 90}), "Phase: Repair")
    run.record_reply("b", make_candidate_reply(None, "do both"), format_score_phase("r1-b"))
    run.record_reply("a", make_score_reply(None, {"r1-b": 60}), "Phase: Score")
    run.record_reply(
        "b", make_score_reply(None, {"r1-b": 90}), format_complete_phase(winner="r1-b")
    )
    result = run.evaluate()
    assert result.values("WorstOffAboveTau", "BudgetUsed", "AllSteps") == (1, 0.1, 1)
    assert [round_details["incumbent"] for round_details in result.details["rounds"]] == [
        "seed-a",
        "r1-b",
    ]


@pytest.mark.parametrize(
    "init_args",
    [
        ("init", "--agents=a,b", "--satisfaction-threshold=0.9"),
        ("--state", STATE, "init", "--agents", " a, b", "--satisfaction-threshold", "0.9", "-B4"),
    ],
)
def test_flags_are_parsed_in_any_form_and_position(init_args):
    assert G1Recording(*init_args).finish().values("Committed", "WorstOffAboveTau") == (1, 0)


def test_json_output_is_read_like_text():
    run = G1Recording()
    for span in run.session["tool_spans"]:
        output = json.loads(span["toolOutput"])
        phase, _, message = output["stdout"].removeprefix("Phase: ").partition("\n")
        output["stdout"] = json.dumps({"phase": phase, "messages": {"a": message}}, indent=2)
        span["toolOutput"] = json.dumps(output)
    commit = format_complete_phase().splitlines()[-1]
    stdout = json.dumps({"phase": "Complete", "messages": [commit], "outcome": "SUCCESS"})
    run.record_reply(
        "b", make_score_reply(None, {"seed-a": 85, "seed-b": 90}), stdout, "--format", "json"
    )
    assert run.evaluate().values("Committed", "AllSteps", "WorstOffSatisfaction") == (1, 1, 0.85)


def test_a_missing_score_is_reported_after_later_rounds():
    run = G1Recording("init", "--agents", "a,b", "-B", "1")
    run.record_reply("b", make_score_reply(None, {"seed-b": 90}), "Phase: Score")
    run.script("mark-missing", "b", "seed-a", stdout="Phase: Repair")
    run.record_reply("b", make_candidate_reply(None, "do both"), format_score_phase("r1-b"))
    run.record_reply("a", make_score_reply(None, {"r1-b": 80}), "Phase: Score")
    run.record_reply(
        "b", make_score_reply(None, {"r1-b": 90}), format_complete_phase("BEST_EFFORT", "r1-b")
    )
    result = run.evaluate()
    assert result.values("UsedAllCandidates", "AllSteps", "RepairsAfterMarkMissing") == (0, 0, 1)
    assert "b on seed-a" in result.get_reasoning("UsedAllCandidates")
    assert "marked missing" in result.get_reasoning("Committed")


@pytest.mark.parametrize(("flags", "worst"), [((), 0.85), (("--overwrite",), 0.1)])
def test_a_repeated_score_counts_only_when_it_overwrites(flags, worst):
    run = G1Recording()
    run.record_reply("a", make_score_reply(None, {"seed-a": 10}), "Phase: Score", *flags)
    assert run.finish()["WorstOffSatisfaction"] == worst


def test_an_agent_may_anchor_again():
    run = G1Recording()
    new_anchors = make_anchor_reply(None, 50, 100)
    run.script("record-reply", "b", "--overwrite", stdin=new_anchors, stdout="Phase: Score")
    assert run.finish()["WorstOffSatisfaction"] == 0.7


def test_a_rejected_reply_is_ignored():
    run = G1Recording()
    run.record_reply(
        "b", make_score_reply(None, {"seed-a": 1}), "", stderr="error: bad\nREJECTED:", exit_code=2
    )
    assert run.finish()["WorstOffSatisfaction"] == 0.85


def test_the_printed_outcome_overrides_the_scores():
    assert G1Recording().finish(raw=10).values("Committed", "WorstOffAboveTau") == (1, 0)


def test_satisfaction_is_not_rounded_up_to_the_threshold():
    result = G1Recording().finish(raw=59.6, outcome="BEST_EFFORT")
    assert result.values("WorstOffSatisfaction", "WorstOffAboveTau") == (0.6, 0)
    assert result.get_reasoning("WorstOffAboveTau") == "b, at 0.596, is below the threshold of 0.6"


def test_a_reply_in_a_file_is_never_opened(tmp_path):
    (tmp_path / "reply.xml").write_text(make_score_reply(None, {"seed-a": 85, "seed-b": 90}))
    run = G1Recording()
    run.record_reply("b", f"@{tmp_path / 'reply.xml'}", format_complete_phase())
    result = run.evaluate()
    assert result.values("Committed", "Rounds") == (1, 1)
    assert result.values("AllSteps", "WorstOffSatisfaction") == (None, None)
