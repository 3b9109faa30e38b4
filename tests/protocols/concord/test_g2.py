"""Replay of G2 runs, and selection of the run to evaluate in a session."""

import json
import shlex

import pytest

from tests.support.concord import (
    Recording,
    evaluate,
    load_scripted_session,
    make_anchor_reply,
    make_candidate_reply,
    make_score_reply,
    make_seed_score_replies,
    make_seeded_recording,
)

CONFLICTING_SCORES = make_seed_score_replies(b=(40, 90))
REPAIR = [
    make_candidate_reply("b", "do both", "r1-b"),
    make_score_reply("b", {"r1-b": 95}),
    make_score_reply("a", {"r1-b": 80}),
]


def format_completion(outcome, winner):
    return f"RUN COMPLETE: outcome {outcome}.\nWinning candidate {winner} (proposed by x): text\n"


@pytest.mark.parametrize(
    "calls",
    [
        [[*CONFLICTING_SCORES, *REPAIR]],
        [[*REPAIR, *CONFLICTING_SCORES]],
        [CONFLICTING_SCORES[:1], [CONFLICTING_SCORES[1], *REPAIR[:2]], REPAIR[2:]],
        [REPAIR, CONFLICTING_SCORES],
        [[*CONFLICTING_SCORES, make_candidate_reply("b", "do both")], REPAIR[1:]],
    ],
)
def test_a_repair_is_counted_however_the_replies_are_batched(calls):
    run = make_seeded_recording()
    for replies in calls:
        run.handle(*replies)
    assert run.evaluate().values("Rounds", "AllSteps", "WorstOffSatisfaction") == (2, 1, 0.8)


def test_authors_may_be_named_by_a_line_or_a_flag():
    run = Recording()
    run.init()
    run.handle(
        "--- from: a\r",
        make_anchor_reply(),
        make_candidate_reply(None, "x"),
        "--- from: b",
        make_anchor_reply(),
    )
    run.handle(
        make_candidate_reply(None, "y"),
        make_score_reply(None, {"seed-a": 85, "seed-b": 90}),
        flags=["--from=b"],
    )
    run.handle(make_score_reply(None, {"seed-a": 90, "seed-b": 20}), flags=["--from", "a"])
    assert run.evaluate().values("AllSteps", "WorstOffSatisfaction") == (1, 0.85)


@pytest.mark.parametrize(
    "invalid_reply",
    [
        make_anchor_reply("b", 50, 100, state="deadbeef"),
        make_anchor_reply("b", 100, 50),
        make_anchor_reply("b", "NaN", 100),
        make_anchor_reply("b", 50, "1e999"),
        make_anchor_reply("stranger", 50, 100),
        make_anchor_reply("b", 50, 100).replace("</raw_ideal>", ""),
        '<!DOCTYPE x [<!ENTITY n "50">]>' + make_anchor_reply("b", "&n;", 100),
        make_anchor_reply("b", "<i>" * 300 + "50" + "</i>" * 300, 100),
    ],
)
def test_a_bad_reply_is_dropped(invalid_reply):
    run = Recording()
    run.init()
    run.handle(
        invalid_reply,
        make_anchor_reply("a"),
        make_anchor_reply("b"),
        make_candidate_reply("a", "x"),
        make_candidate_reply("b", "y"),
    )
    run.handle(*make_seed_score_replies())
    assert run.evaluate()["WorstOffSatisfaction"] == 0.85


def test_replies_are_found_in_prose_and_fences_and_may_be_loosely_escaped():
    run = make_seeded_recording(
        texts=("R&D <5%\r\n  of it &amp; <![CDATA[<b> & c]]>", "перезапуск")
    )
    a, b = make_seed_score_replies()
    run.handle(f"\ufeffMy <concord-score-reply> follows.\r\n```xml\r\n{a}\r\n```\r\nBye", b)
    result = run.evaluate()
    assert result["AllSteps"] == 1
    texts = [candidate["text"] for candidate in result.details["candidates"]]
    assert texts == ["R&D <5% of it & <b> & c", "перезапуск"]


def test_replies_are_accepted_for_a_custom_state_file_name():
    run = Recording()
    run.init(state="/runs/mine.json")
    run.handle(make_anchor_reply("a", state="0a1b2c3d"), make_anchor_reply("b", state="0a1b2c3d"))
    run.handle(
        make_candidate_reply("a", "x"), make_candidate_reply("b", "y"), *make_seed_score_replies()
    )
    assert run.evaluate()["Committed"] == 1


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        (["--schema", '{"enum": ["X", "Y"]}'], "NOT RECORDED: that is not one of the options"),
        ([], "NOT RECORDED: b: the candidate is too long"),
        ([], "NOT RECORDED: seed-b is not a valid candidate"),
    ],
)
def test_a_candidate_that_the_script_refused_is_not_replayed(flags, notice):
    run = Recording()
    run.init(*flags)
    run.handle(make_anchor_reply("a"), make_anchor_reply("b"))
    run.handle(
        make_candidate_reply("a", "X", "seed-a"),
        make_candidate_reply("b", "Q", "seed-b"),
        stderr=notice,
    )
    assert (
        run.evaluate().summary == "CONCORD did not finish: it was still waiting for a seed from b"
    )
    run.handle(make_candidate_reply("b", "Y", "seed-b"))
    assert [candidate["text"] for candidate in run.evaluate().details["candidates"]] == ["X", "Y"]


def test_the_older_script_s_larger_default_budget_is_recognised():
    run = make_seeded_recording()
    run.handle(*CONFLICTING_SCORES)
    for n in range(1, 11):
        id = f"r{n}-b"
        run.handle(
            make_candidate_reply("b", id, id),
            make_score_reply("a", {id: 10}),
            make_score_reply("b", {id: 90}),
        )
    assert run.evaluate().values("Committed", "RepairRounds", "BudgetUsed") == (0, 10, 1)


def test_a_completion_message_ends_token_attribution():
    run = make_seeded_recording()
    run.add_llm_call(100)
    run.handle(*CONFLICTING_SCORES, stderr=format_completion("SUCCESS", "seed-a"))
    run.add_llm_call(900)
    assert run.evaluate().values("ProtocolTokens", "TokensAfterCommit", "Rounds") == (100, 900, 1)


def test_an_unfinished_run_reports_its_cost_and_pending_agents():
    run = make_seeded_recording()
    run.add_llm_call(100)
    run.handle(*CONFLICTING_SCORES)
    run.add_llm_call(300)
    run.add_llm_call(0)
    result = run.evaluate()
    assert result.values("ReachedEnd", "AllSteps", "Committed", "Rounds") == (0, 0, None, None)
    assert result.values("TokensScores", "TokensRepair", "ProtocolShare") == (100, 300, 1)
    assert "1 call reported no tokens" in result.get_reasoning("RunTokens")
    assert result.summary == (
        "CONCORD did not finish: it was still waiting for repair 1 from b; "
        "it took 100% of the tokens"
    )
    assert result.finished is False


def test_tokens_are_not_attributed_to_phases_without_timestamps():
    run = make_seeded_recording()
    run.handle(*make_seed_score_replies())
    run.add_llm_call(100)
    for span in run.session["tool_spans"] + run.session["llm_spans"]:
        del span["startTime"], span["endTime"]
    assert run.evaluate().values("Committed", "RunTokens", "ProtocolTokens") == (1, 100, None)


def test_help_or_a_failed_init_does_not_reset_the_run():
    run = make_seeded_recording()
    run.handle(*make_seed_score_replies())
    run.script("init", "--help", stdout="Options: ...")
    run.script("init", "--agents", "a", exit_code=2)
    assert run.evaluate()["Committed"] == 1


def test_only_the_last_run_counts():
    run = make_seeded_recording()
    run.add_llm_call(100)
    run.init(state="concord-state-22222222.json")
    run.handle(*make_seed_score_replies(), flags=["--state", "concord-state-0badcafe.json"])
    run.handle(make_anchor_reply("a"))
    result = run.evaluate()
    assert result["TokensBeforeConcord"] == 100
    assert result.get_reasoning("ReachedEnd") == "The run stopped waiting for anchors from b"


@pytest.mark.parametrize(
    ("agents", "flags"),
    [("a", []), ("a,a", []), ("a,b", ["-B", "1.5"]), ("a,b", ["--satisfaction-threshold", "nan"])],
)
def test_an_invalid_init_is_no_run(agents, flags):
    run = Recording()
    run.init(*flags, agents=agents)
    assert {outcome.status for outcome in run.evaluate().outcomes.values()} == {"skipped"}


def test_a_receiver_alone_has_every_metric_skipped():
    run = Recording()
    run.activate("concord-receiver")
    run.script("init", "--agents", "a,b", script="concord_receiver.py")
    run.delegate("a", "<concord-anchor/>", make_anchor_reply())
    run.add_llm_call(100)
    outcomes = run.evaluate().outcomes.values()
    assert [outcome.status for outcome in outcomes] == ["skipped"] * 25
    assert all("initiator" in outcome.reason for outcome in outcomes)


def iter_shell_commands(recorded_data):
    for span in load_scripted_session(recorded_data)["tool_spans"]:
        call, output = json.loads(span["toolArguments"]), json.loads(span["toolOutput"])
        line = (
            f"python3 skills/concord-initiator/scripts/{call['script']} {shlex.join(call['args'])}"
        )
        yield f"{line} <<'XML'\n{call['stdin']}\nXML", output["stderr"] + output["stdout"]


@pytest.mark.parametrize("is_combined", [False, True])
def test_a_run_through_a_shell_gives_the_same_values(recorded_data, is_combined):
    lines = list(iter_shell_commands(recorded_data))
    if is_combined:
        lines[1:] = [tuple("\n".join(parts) for parts in zip(*lines[1:], strict=True))]
    run = Recording()
    for line, output in lines:
        run.tool("Bash", {"command": line}, output)
    shell, scripted = run.evaluate(), evaluate(load_scripted_session(recorded_data))
    assert (shell.outcomes, shell.details) == (scripted.outcomes, scripted.details)
