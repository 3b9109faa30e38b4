"""Runs that are recorded only as XML messages in delegations."""

import html
import json

import pytest

from tests.support.concord import (
    Recording,
    evaluate,
    format_element,
    load_delegation_session,
    make_anchor_reply,
    make_candidate_reply,
    make_score_reply,
)

ANCHOR = format_element("concord-anchor", "<satisfaction_threshold>0.7</satisfaction_threshold>")


def build_score_request(*ids):
    candidates_xml = "".join(
        format_element("candidate", f"<text>plan {candidate_id}</text>", id=candidate_id)
        for candidate_id in ids
    )
    return format_element("concord-score", candidates_xml)


def build_commit(outcome="SUCCESS", winner="r1-b"):
    body = f"<outcome>{outcome}</outcome><winning_candidate_id>{winner}</winning_candidate_id>"
    return format_element("concord-commit", body)


SCRIPT = [
    ("a", ANCHOR, make_anchor_reply()),
    ("b", ANCHOR, make_anchor_reply()),
    ("a", "<concord-propose-seed/>", make_candidate_reply(None, "x")),
    ("b", "<concord-propose-seed/>", make_candidate_reply(None, "y")),
    (
        "a",
        build_score_request("seed-a", "seed-b"),
        make_score_reply(None, {"seed-a": 90, "seed-b": 20}),
    ),
    (
        "b",
        build_score_request("seed-a", "seed-b"),
        make_score_reply(None, {"seed-a": 40, "seed-b": 90}),
    ),
    ("b", format_element("concord-repair", "Improve on seed-a."), "Let me think."),
    ("b", format_element("concord-repair", "Improve on seed-a."), make_candidate_reply(None, "z")),
    ("a", build_score_request("r1-b"), make_score_reply(None, {"r1-b": 80})),
    ("b", build_score_request("r1-b"), make_score_reply(None, {"r1-b": 90})),
    ("a", build_commit(), "Noted."),
]
METRIC_NAMES = ("AllSteps", "Committed", "RepairRounds", "WorstOffSatisfaction", "WorstOffAboveTau")
EXPECTED_VALUES = (1, 1, 1, 0.8, 1)


def build_exchange(script, wrap=str):
    run = Recording()
    run.activate("l9-concord-initiator")
    for agent, request, reply in script:
        run.delegate(agent, wrap(request), wrap(reply))
    return run


@pytest.mark.parametrize(
    "wrap",
    [
        str,
        json.dumps,
        lambda text: json.dumps(json.dumps({"parts": [{"text": text}]})),
        html.escape,
        lambda text: f'"Sure," it said:\r\n```xml\r\n{text}\r\n```',
    ],
    ids=["plain", "encoded", "doubly-encoded", "entities", "fenced"],
)
def test_messages_are_read_through_their_transport(wrap):
    assert build_exchange(SCRIPT, wrap).evaluate().values(*METRIC_NAMES) == EXPECTED_VALUES


def test_messages_are_parsed_after_an_agent_span_prefix():
    run = build_exchange([])
    run.session["agent_spans"] = [
        {
            "agentName": agent,
            "startTime": time,
            "inputContent": f"input:{agent}:{json.dumps(request)}",
            "outputContent": f"output:{agent}:{json.dumps(reply)}",
        }
        for time, (agent, request, reply) in enumerate(SCRIPT, 2)
    ]
    assert run.evaluate().values(*METRIC_NAMES) == EXPECTED_VALUES


def test_the_budget_is_unknown_without_a_certificate():
    assert "does not show the repair budget" in build_exchange(SCRIPT).evaluate().get_reasoning(
        "BudgetUsed"
    )


def test_the_flags_of_g0_s_init_give_the_budget():
    run = Recording()
    run.script("init", "--agents", "a,b", "-B", "4", script="concord.py")
    for turn in SCRIPT:
        run.delegate(*turn)
    assert run.evaluate().values(*METRIC_NAMES, "BudgetUsed") == (*EXPECTED_VALUES, 0.25)


@pytest.mark.parametrize("tools", ["kept", "emptied", "dropped"])
def test_messages_are_read_from_the_callee_span(recorded_data, tools):
    session = load_delegation_session(recorded_data)
    expected, delegation_spans = evaluate(session), session["tool_spans"][1:]
    session["agent_spans"] = [
        {
            "agentName": span["toolName"].removeprefix("delegate_to_"),
            "startTime": span["startTime"] + 0.1,
            "endTime": span["endTime"] - 0.1,
            "inputContent": json.loads(span["toolArguments"])["task"],
            "outputContent": span["toolOutput"].partition("ms):\n")[2],
        }
        for span in delegation_spans
    ]
    for span in delegation_spans:
        if tools == "emptied":
            del span["toolArguments"], span["toolOutput"]
        elif tools == "dropped":
            session["tool_spans"].remove(span)
    assert evaluate(session).outcomes == expected.outcomes


def test_tokens_are_attributed_to_phases_by_request():
    run = build_exchange([])
    for turn in SCRIPT:
        run.add_llm_call(10)
        run.delegate(*turn)
    run.add_llm_call(7)
    phases = ("BeforeConcord", "Anchors", "Seeds", "Scores", "Repair", "AfterCommit")
    assert run.evaluate().values(*(f"Tokens{phase}" for phase in phases)) == (10, 20, 20, 20, 40, 7)


def test_a_run_without_a_commit_is_unfinished():
    assert build_exchange(SCRIPT[:-1]).evaluate().values("ReachedEnd", "UsedAllCandidates") == (
        0,
        1,
    )


@pytest.mark.parametrize("times", [{"startTime": 0.5, "endTime": 99}, {"startTime": 0.5}, {}])
def test_the_commit_is_read_from_the_initiator_output(times):
    session = build_exchange(SCRIPT[:-1]).session
    session["agent_spans"] = [{"agentName": "lead", "outputContent": build_commit(), **times}]
    assert evaluate(session).values(*METRIC_NAMES) == EXPECTED_VALUES


def test_advancing_without_a_score_marks_it_missing():
    result = build_exchange([*SCRIPT[:5], *SCRIPT[6:]]).evaluate()
    assert result.values("UsedAllCandidates", "RepairsAfterMarkMissing") == (0, 1)


def test_a_new_round_of_anchors_begins_a_new_run():
    assert (
        build_exchange([*SCRIPT[:6], *SCRIPT]).evaluate().values(*METRIC_NAMES) == EXPECTED_VALUES
    )
    assert build_exchange([*SCRIPT, *SCRIPT[:2]]).evaluate()["ReachedEnd"] == 0


def test_truncated_requests_still_count():
    truncated_turns = [(agent, request[:-10], reply) for agent, request, reply in SCRIPT]
    assert build_exchange(truncated_turns).evaluate().values(*METRIC_NAMES) == EXPECTED_VALUES


def test_a_truncated_reply_is_unknown_not_missing():
    script = [*SCRIPT[:8], (*SCRIPT[8][:2], SCRIPT[8][2][:50]), *SCRIPT[9:]]
    assert build_exchange(script).evaluate().values(*METRIC_NAMES) == (None, 1, None, None, None)


def test_an_initiator_that_sent_nothing_started_no_run():
    result = build_exchange([("a", "What do you think?", "Restart it.")]).evaluate()
    assert {outcome.status for outcome in result.outcomes.values()} == {"skipped"}


def test_a_repair_that_was_asked_for_in_prose_counts():
    prose_turn = (
        "b",
        "Can you do better?",
        format_element("concord-repair-reply", "<candidate>z</candidate>"),
    )
    assert (
        build_exchange([*SCRIPT[:6], prose_turn, *SCRIPT[8:]]).evaluate().values(*METRIC_NAMES)
        == EXPECTED_VALUES
    )


def test_a_commit_to_an_unknown_candidate_is_ignored():
    early_commit = ("a", build_commit("BEST_EFFORT", "nope"), "What?")
    assert (
        build_exchange([*SCRIPT[:6], early_commit, *SCRIPT[6:]]).evaluate().values(*METRIC_NAMES)
        == EXPECTED_VALUES
    )
