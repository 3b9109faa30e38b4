"""G3 runs, whose messages pass through both the initiator and the receiver script."""

import pytest

from tests.support.concord import (
    Recording,
    format_element,
    format_scores,
    make_seed_score_replies,
    make_seeded_recording,
)


def build_message(kind, sender, body="", run_id="run-1", **attributes):
    envelope = {"version": "0.3.0", "from": sender, "run_id": run_id, "uuid": f"{kind}-{sender}"}
    return format_element(f"concord-{kind}", body, **envelope, **attributes)


def build_init_message(**attributes):
    body = (
        "<participants><agent>a</agent><agent>b</agent></participants><params><eps>0.1</eps>"
        "<satisfaction_threshold>0.7</satisfaction_threshold><budget>4</budget></params>"
    )
    return build_message("init", "a", body, **attributes)


def build_proposal_element(id, raw):
    own_score = f"<score><raw>{raw}</raw><reasoning>Mine.</reasoning></score>"
    return format_element("proposal", f"<candidate>plan {id}</candidate>{own_score}", id=id)


def build_init_reply(agent):
    anchors = "<anchors><raw_reject>0</raw_reject><raw_ideal>100</raw_ideal></anchors>"
    return build_message("init-reply", agent, anchors + build_proposal_element(f"seed-{agent}", 90))


INIT_REPLIES = [build_init_reply("a"), build_init_reply("b")]
SCORES = [
    build_message("score", "a", format_scores({"seed-b": 20})),
    build_message("score", "b", format_scores({"seed-a": 68})),
]
# r1-b improves by less than eps, and wins only because it reaches the threshold.
REPAIR = [
    build_message("repair", "b", build_proposal_element("r1-b", 90)),
    build_message("score", "a", format_scores({"r1-b": 72})),
]
RESULT = build_message(
    "result", "a", "<outcome>SUCCESS</outcome><winning_candidate_id>r1-b</winning_candidate_id>"
)
ALL_REPLIES = [*INIT_REPLIES, *SCORES, *REPAIR]
METRIC_NAMES = ("AllSteps", "Committed", "RepairRounds", "BudgetUsed", "WorstOffSatisfaction")
EXPECTED_VALUES = (1, 1, 1, 0.25, 0.72)


def start_run(stdout=None):
    run = Recording()
    args = ["--me", "a", "start", "--participants", "a,b", "--satisfaction-threshold", "0.7"]
    run.script(
        *args, "--budget", "4", stdout=stdout or f"STATUS: SEND\n{build_init_message()}\n--- END"
    )
    return run


def receive_messages(run, *messages, **output):
    for xml in messages:
        run.script("--me", "a", "receive", stdin=xml, script="concord_receiver.py", **output)
    return run


@pytest.mark.parametrize(
    "messages",
    [
        ALL_REPLIES,
        [*ALL_REPLIES, RESULT],
        [RESULT, *reversed(ALL_REPLIES)],
        [xml for xml in ALL_REPLIES for _ in range(2)],
        [build_message("resend", "b", xml) for xml in ALL_REPLIES],
        [build_message("score", "a", format_scores({"r1-b": 101})), *ALL_REPLIES],
        [build_message("score", "a", format_scores({"r1-b": 5}), run_id="other"), *ALL_REPLIES],
    ],
    ids=["replayed", "announced", "reversed", "echoed", "resent", "off-scale", "other-run"],
)
def test_message_order_and_duplicates_do_not_change_the_result(messages):
    assert (
        receive_messages(start_run(), *messages).evaluate().values(*METRIC_NAMES) == EXPECTED_VALUES
    )


def test_start_flags_are_the_fallback_for_a_missing_init_message():
    assert (
        receive_messages(start_run("STATUS: SEND"), *ALL_REPLIES).evaluate().values(*METRIC_NAMES)
        == EXPECTED_VALUES
    )


def test_a_run_through_uvx():
    run = Recording()
    run.tool(
        "Bash",
        {"command": "uvx ioc-concord initiator --me a start --participants a,b"},
        build_init_message(),
    )
    for xml in ALL_REPLIES:
        run.tool(
            "Bash", {"command": "uvx ioc-concord receiver --me a answer"}, f"STATUS: SEND\n{xml}"
        )
    assert run.evaluate().values(*METRIC_NAMES) == EXPECTED_VALUES


def test_a_run_recorded_only_in_delegations():
    run = Recording()
    run.activate()
    for request, reply in zip(
        [build_init_message(), *ALL_REPLIES[1::2]], [*ALL_REPLIES[::2], RESULT], strict=True
    ):
        run.delegate("b", request, reply)
    assert run.evaluate().values(*METRIC_NAMES) == EXPECTED_VALUES


def test_anchors_and_seeds_are_one_phase():
    run = start_run()
    for tokens, messages in (
        (1, INIT_REPLIES),
        (20, SCORES),
        (200, REPAIR),
        (100, [RESULT]),
        (4000, []),
    ):
        run.add_llm_call(tokens)
        receive_messages(run, *messages)
    phases = ("Anchors", "Seeds", "Scores", "Repair", "AfterCommit")
    assert run.evaluate().values(*(f"Tokens{phase}" for phase in phases)) == (1, 0, 20, 300, 4000)


def test_a_cancelled_run_did_not_reach_its_end():
    cancel = build_message("cancel", "a", reason="missing-agent", agent="b")
    result = receive_messages(start_run(), INIT_REPLIES[0], cancel).evaluate()
    assert result.values("ReachedEnd", "AllSteps", "Committed") == (0, 0, None)
    assert result.summary == "CONCORD was cancelled because b did not answer"


def test_unrecorded_steps_are_unknown_not_incomplete():
    result = receive_messages(start_run(), RESULT).evaluate()
    assert result.values("Committed", "AllSteps", "Rounds") == (1, None, None)
    assert receive_messages(start_run(), "", stdout="STATUS: DONE").evaluate()["ReachedEnd"] is None


@pytest.mark.parametrize(
    "stdout", [build_init_message(), "STATUS: SEND"], ids=["opening seen", "unseen"]
)
def test_the_generation_is_detected_from_messages_not_commands(stdout):
    run = Recording()
    run.init("--satisfaction-threshold", "0.7", "-B", "4")
    run.handle(stdout=stdout)
    for xml in ALL_REPLIES:
        run.handle(xml)
    assert run.evaluate().values(*METRIC_NAMES) == EXPECTED_VALUES


def test_a_stray_message_of_g3_does_not_change_the_generation():
    run = make_seeded_recording()
    run.handle(build_init_message(), *make_seed_score_replies())
    assert run.evaluate().details["source"] == "G2"
