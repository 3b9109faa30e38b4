"""The values that the recorded runs report, and the values derived from them."""

import json

import pytest

from cognition_protocols.protocols.concord.engine import RunReplayer, list_incumbents
from cognition_protocols.protocols.concord.readers import read_run
from cognition_protocols.protocols.concord.run import (
    Anchors,
    Candidate,
    ConcordRun,
    Rating,
    Rules,
    build_roster,
    parse_round_number,
)
from cognition_protocols.session import parse_context
from tests.support.concord import (
    Recording,
    evaluate,
    load_delegation_session,
    load_scripted_session,
    make_anchor_reply,
    make_candidate_reply,
    make_score_reply,
)

CASES = [
    *(f"g1-{case}" for case in ("clean", "best-effort", "unfinished", "two-repairs")),
    *(f"g2-{case}" for case in ("clean", "best-effort", "unfinished", "two-repairs")),
    *("g1-mark-missing", "g1-tokens", "g2-mark-missing", "g2-below-tau", "g2-outlier", "g2-tokens"),
]


@pytest.fixture(scope="module")
def load_fixture(recorded_data):
    return lambda name: json.loads((recorded_data / "concord" / name).read_bytes())


@pytest.fixture(scope="module")
def expected(load_fixture):
    return load_fixture("expected.json")


@pytest.fixture(scope="module")
def score_matrix(load_fixture):
    return load_fixture("real/2026-10-07-1124/scores.extract.json")


@pytest.mark.parametrize("case", CASES)
def test_a_synthetic_case_gives_its_expected_values(load_fixture, expected, case):
    cases = expected["synthetic/reference-test-cases"]["cases"]
    assert set(cases) == set(CASES)
    session = load_fixture("synthetic/reference-test-cases.json")["cases"][case]
    for span in session["tool_spans"]:
        arguments = json.loads(span["toolArguments"])
        span["toolArguments"] = json.dumps({"skill": "concord-initiator", **arguments})
    result, reported = evaluate(session), cases[case]["stated"]
    assert {name: result[name] for name in reported} == reported


def assert_matches_expected(result, expected):
    details, reported = result.details, expected["stated"]
    assert (details["outcome"], details["winner"]) == (reported["outcome"], reported["winner"])
    (winner,) = (entry for entry in details["candidates"] if entry["id"] == reported["winner"])
    assert dict(zip(details["agents"], winner["scores"], strict=True)) == reported["final_scores"]
    if "repair_rounds" in reported:
        assert result["RepairRounds"] == reported["repair_rounds"]
        rounds = [[entry["incumbent"], entry["worstOff"]] for entry in details["rounds"]]
        assert rounds == reported["incumbent_and_floor_per_round"]
    # The derived gap is written to 2 decimals, though the metric is an unrounded mean.
    assert {name: round(result[name], 2) for name in expected["derived"]} == expected["derived"]


def test_recorded_script_calls_match_the_script_report(recorded_data, expected):
    result = evaluate(load_scripted_session(recorded_data))
    assert_matches_expected(result, expected["scripted/g2-repair-then-success"])
    assert (
        result.summary == "CONCORD reached agreement after 1 repair; b was least satisfied, at 0.92"
    )


def test_a_real_exchange_with_two_refused_replies_gives_its_commit(recorded_data, expected):
    assert_matches_expected(
        evaluate(load_delegation_session(recorded_data)), expected["real/2026-10-07-1436"]
    )


def test_engine_replay_matches_the_certificate_of_a_real_run(score_matrix, expected):
    rules = Rules(score_matrix["tau"], score_matrix["eps"], score_matrix["budget"])
    replay = RunReplayer(run := ConcordRun("G2", rules, build_roster(score_matrix["agents"])))
    for agent, raw_scores in score_matrix["raw"].items():
        replay.add_anchors(agent, Anchors(*score_matrix["anchors"][agent]))
        replay.add_ratings(agent, {candidate: Rating(raw) for candidate, raw in raw_scores.items()})
    for candidate_id in score_matrix["pool"]:
        replay.add_proposal(
            Candidate(
                candidate_id,
                candidate_id.partition("-")[2],
                candidate_id,
                parse_round_number(candidate_id),
            )
        )
    replay.decide_rounds()
    reported = expected["real/2026-10-07-1124"]["stated"]
    assert (run.outcome, run.winner) == (reported["outcome"], reported["winner"])
    assert [repair.agent for repair in run.repairs] == ["microservices"] * reported["repair_rounds"]
    assert list_incumbents(run) == [
        candidate_id for candidate_id, _ in reported["incumbent_and_floor_per_round"]
    ]


def test_a_real_run_s_scores_and_certificate_give_its_metrics(
    recorded_data, score_matrix, expected
):
    recording = Recording()
    recording.activate("l9-concord-initiator")
    for agent in score_matrix["agents"]:
        recording.delegate(
            agent, "<concord-anchor/>", make_anchor_reply(None, *score_matrix["anchors"][agent])
        )
    for pool in (
        score_matrix["pool"][:3],
        *([candidate_id] for candidate_id in score_matrix["pool"][3:]),
    ):
        for candidate_id in pool:
            request = (
                "<concord-repair/>"
                if parse_round_number(candidate_id)
                else "<concord-propose-seed/>"
            )
            recording.delegate(
                candidate_id.partition("-")[2],
                request,
                make_candidate_reply(None, f"text of {candidate_id}"),
            )
        for agent, raw_scores in score_matrix["raw"].items():
            recording.delegate(
                agent, "<concord-score/>", make_score_reply(None, {c: raw_scores[c] for c in pool})
            )
    certificate = (recorded_data / "concord/real/2026-10-07-1124/certificate.txt").read_text(
        "utf-8"
    )
    recording.script("finish", script="concord.py", stdout=certificate)
    assert_matches_expected(recording.evaluate(), expected["real/2026-10-07-1124"])


def read_wire_run(recorded_data, *names):
    recording = Recording()
    texts = [
        (recorded_data / f"concord/wire-0.3.0/{name}.xml").read_text("utf-8") for name in names
    ]
    recording.script("--me", "alice", "start", "--participants", "cost,security", stdout=texts[0])
    for text in texts[1:]:
        recording.script("--me", "cost", "receive", stdin=text, script="concord_receiver.py")
    return read_run(parse_context(recording.session))


OPENING = ("init", "init-reply-cost", "init-reply-security")


@pytest.mark.parametrize(
    ("names", "key"),
    [
        (OPENING, "unrated_after_init_and_both_init_replies"),
        ((*OPENING[:2], "error-missing", "resend"), "unrated_after_init_and_both_init_replies"),
        ((*OPENING, "resend", "next-message"), "unrated_after_next_message"),
    ],
)
def test_wire_messages_leave_the_expected_candidates_unrated(recorded_data, expected, names, key):
    unrated = [list(pair) for pair in read_wire_run(recorded_data, *names).iter_unrated_pairs()]
    assert unrated == expected["wire-0.3.0"]["stated"][key]


def test_wire_messages_are_read_in_full(recorded_data):
    run = read_wire_run(recorded_data, *OPENING, "next-message", "score", "repair", "result")
    assert run.rules == Rules(0.7, 0.1, 3, "a short plan, in lower case")
    assert run.anchors == {"cost": Anchors(10, 90), "security": Anchors(0, 100)}
    assert run.candidates["r1-security"].text == "check only what is new"
    assert run.ratings["seed-security"]["cost"] == Rating(41.5, "risky & slow")
    assert run.compute_satisfactions("r1-security") == {"cost": 0.625, "security": 0.7025}
    assert (run.outcome, run.winner) == ("SUCCESS", "r1-security")


def test_a_cancel_message_aborts_the_run(recorded_data):
    run = read_wire_run(recorded_data, *OPENING[:2], "cancel")
    assert (run.outcome, run.abort_reason) == ("ABORTED", "missing-agent: security")
