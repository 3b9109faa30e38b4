"""Synthetic runs whose replies reach the script through a pipe or a wrapper."""

import pytest

from tests.support.concord import (
    Recording,
    make_anchor_reply,
    make_candidate_reply,
    make_score_reply,
)

INITIATOR = "python3 /skills/concord-initiator/scripts/concord_initiator.py"
FORGE = "python3 /skills/concord-receiver/scripts/concord_receiver.py forge"
STATE = "concord-state-0badcafe.json"
G1_START, G2_START = f"State: {STATE}\nPhase: Anchor\n", f"State: {STATE}\n"
G1_END = "Phase: Complete — SUCCESS\n<winning_candidate_id>seed-a</winning_candidate_id>\n"
G2_END = "RUN COMPLETE: outcome SUCCESS.\nWinning candidate seed-a (proposed by a)\n"
METRICS = ("ReachedEnd", "Committed", "Rounds", "AllSteps", "WorstOffSatisfaction")
SUCCESS = (1, 1, 1, 1, 0.75)


def build_score_step(agent, raw_a, raw_b):
    flags = f"--candidate-id seed-a --raw {raw_a} --candidate-id seed-b --raw {raw_b}"
    return agent, f"score {flags}", make_score_reply(None, {"seed-a": raw_a, "seed-b": raw_b})


#: The agent, the arguments of `forge`, and the reply.
STEPS = [
    ("a", "anchor --raw-reject 0 --raw-ideal 100", make_anchor_reply()),
    ("b", "anchor --raw-reject 20 --raw-ideal 100", make_anchor_reply(reject=20)),
    (
        "a",
        "seed --candidate 'R&D first' --rationale cheap",
        make_candidate_reply(None, "R&amp;D first"),
    ),
    (
        "b",
        "seed --candidate 'add an index' --rationale fast",
        make_candidate_reply(None, "add an index"),
    ),
    build_score_step("a", 90, 10),
    build_score_step("b", 80, 95),
]
G1_OUTPUTS = [f"Phase: {name}\n" for name in ("Anchor", "Seed", "Seed", "Score", "Score")]


def run_shell(recording, command, output, agent="lead"):
    span = recording.tool("Bash [harness:tool]", {"command": command}, output)
    span["agentName"] = f"{agent} (claude-code)"
    return span


def start_run(output):
    recording = Recording()
    run_shell(recording, f"{INITIATOR} init --agents a,b", output)
    return recording


def add_reply(recording, source, agent, flags, reply):
    match source:
        case "forge":
            run_shell(recording, f"{FORGE} {flags}", reply, agent)
        case "redirected forge":
            run_shell(recording, f"{FORGE} {flags} > reply.xml", "", agent)
        case "response":
            output = f"Response from '{agent}' (9ms):\n{reply}"
            run_shell(recording, f"agentbridge delegate --to {agent} ask", output)


SOURCES = ["forge", "redirected forge", "response"]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "command",
    [
        "python3 pick.py | {script} record-reply {agent}",
        "{script} record-reply {agent} < {agent}.txt",
        '{script} record-reply {agent} "$(cat {agent}.txt)"',
    ],
)
def test_record_reply_takes_the_peers_latest_reply(source, command):
    recording = start_run(G1_START)
    add_reply(
        recording, source, "b", "anchor --raw-reject 1 --raw-ideal 2", make_anchor_reply(None, 1, 2)
    )
    for step, output in zip(STEPS, [*G1_OUTPUTS, G1_END], strict=True):
        add_reply(recording, source, *step)
        run_shell(recording, command.format(script=INITIATOR, agent=step[0]), output)
    assert recording.evaluate().values(*METRICS) == SUCCESS


@pytest.mark.parametrize("source", SOURCES)
def test_a_piped_handle_takes_the_pending_replies(source):
    recording = start_run(G2_START)
    for index, output in ((0, "STATUS: SEND\n"), (2, "STATUS: SEND\n"), (4, G2_END)):
        for step in STEPS[index : index + 2]:
            add_reply(recording, source, *step)
        run_shell(recording, f"cat a.txt b.txt | {INITIATOR} handle", output)
    assert recording.evaluate().values(*METRICS) == SUCCESS


def test_replies_that_contradict_the_printed_scores_are_not_used():
    recording = start_run(G1_START)
    end = f'{G1_END}<final_scores><score agent="b" value="0.95"/></final_scores>'
    for step, output in zip(STEPS, [*G1_OUTPUTS, end], strict=True):
        add_reply(recording, "forge", *step)
        run_shell(recording, f"{INITIATOR} record-reply {step[0]} < reply.txt", output)
    assert recording.evaluate().values("ReachedEnd", "WorstOffSatisfaction") == (1, None)


def build_wrapped_run(start, command, steps, output="done"):
    recording = start_run(start)
    wrapper = run_shell(recording, command, output)
    for step in steps:
        add_reply(recording, "forge", *step)
    wrapper["endTime"] = 20
    return recording


@pytest.mark.parametrize("start", [G1_START, G2_START])
@pytest.mark.parametrize("command", [f"python3 drive.py {STATE}", "./drive.sh", "make negotiate"])
def test_a_wrapped_run_is_replayed_from_the_peers_replies(start, command):
    assert build_wrapped_run(start, command, STEPS).evaluate().values(*METRICS) == SUCCESS


def test_a_wrapped_run_counts_its_repairs():
    steps = [
        *STEPS[:5],
        build_score_step("b", 30, 95),
        ("b", "repair --candidate both --rationale fair", ""),
        ("a", "score --candidate-id r1-b --raw 70", ""),
        ("b", "score --candidate-id r1-b --raw 100", ""),
    ]
    result = build_wrapped_run(G1_START, "./drive.sh", steps).evaluate()
    assert result.values(*METRICS) == (1, 1, 2, 1, 0.7)


@pytest.mark.parametrize(("start", "end"), [(G1_START, G1_END), (G2_START, G2_END)])
@pytest.mark.parametrize("step_count", [0, 2, 5])
def test_a_wrapped_run_with_unrecorded_replies_is_never_unfinished(start, end, step_count):
    command, steps = f"python3 drive.py {STATE}", STEPS[:step_count]
    assert build_wrapped_run(start, command, steps).evaluate().values(*METRICS) == (None,) * 5
    announced = build_wrapped_run(start, "./drive.sh", steps, end).evaluate()
    assert announced.values("ReachedEnd", "Committed", "AllSteps") == (1, 1, None)


def test_a_wrapper_is_known_by_the_source_that_the_session_wrote():
    recording = start_run(G1_START)
    recording.tool("Write", {"file_path": "go.py", "content": f"run('{INITIATOR}')"}, "ok")
    run_shell(recording, "python3 go.py", "done")
    assert recording.evaluate()["ReachedEnd"] is None


@pytest.mark.parametrize("command", ["python3 manage.py test", f"cat {STATE}"])
def test_an_abandoned_run_is_still_unfinished(command):
    assert build_wrapped_run(G1_START, command, STEPS[:2]).evaluate()["ReachedEnd"] == 0


def test_replies_that_a_loop_records_are_replayed():
    recording = start_run(G1_START)
    command = f"for peer in a b; do {INITIATOR} record-reply $peer < $peer.txt; done"
    for index, output in ((0, "Phase: Seed\n"), (2, "Phase: Score\n"), (4, G1_END)):
        for step in STEPS[index : index + 2]:
            add_reply(recording, "forge", *step)
        run_shell(recording, command, output)
    assert recording.evaluate().values(*METRICS) == SUCCESS


def test_a_run_that_advances_without_a_traced_driver_is_unknown():
    recording = start_run(G1_START)
    for step in STEPS:
        add_reply(recording, "forge", *step)
    assert recording.evaluate()["ReachedEnd"] is None
