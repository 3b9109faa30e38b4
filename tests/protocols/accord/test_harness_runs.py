"""Synthetic runs of `ioc-accord`, and runs driven by a wrapper script."""

import json

import pytest

from tests.support.accord import (
    MARKER,
    Recording,
    format_handover,
    format_script_output,
    make_contract,
)

SCRIPT = "python3 /skills/accord-initiator/scripts/accord_initiator.py"
METRICS = ("Converged", "PhaseCoverage", "FabricatedLock")
UNVERIFIED = make_contract()
UNVERIFIED["flagged_items"].append("verify_skipped: nothing to check")


@pytest.mark.parametrize(
    "data",
    [
        {"verify_skipped": True, "locked_intent_contract": make_contract()},
        {"locked_intent_contract": UNVERIFIED},
    ],
)
def test_a_skipped_verify_is_not_a_finished_phase(data):
    output = format_script_output("handle", status="LOCKED", phase="locked", **data)
    recording = Recording().tool("Bash", {"command": "ioc-accord handle --agent db"}, output)
    results = recording.evaluate()
    assert results[METRICS] == (1, 0.8, 0)
    assert "Skipped by the script, with nothing to check: verify." in results.get_reasoning(
        "PhaseCoverage"
    )
    assert recording.lock().evaluate()["PhaseCoverage"] == 1


@pytest.mark.parametrize(
    ("command", "output", "expected"),
    [
        ("python3 drive.py accord-state.json", "done", ("skipped",) * 3),
        (
            "python3 drive.py accord-state.json",
            "Result:\n"
            + format_script_output(
                "handle", status="LOCKED", locked_intent_contract=make_contract()
            ),
            (1, 1, 0),
        ),
        ("""python3 -c 'print(open("accord-state.json").read())'""", "{}", (0, 0.2, 1)),
        (f"""python3 -c 'import os; os.system("{SCRIPT} verify")'""", "", ("skipped",) * 3),
        ("python3 manage.py test", "done", (0, 0.2, 1)),
    ],
)
def test_a_wrapper_may_have_locked_the_contract(command, output, expected):
    recording = Recording().tool(
        "Bash", {"command": f"{SCRIPT} init"}, format_script_output("init")
    )
    recording.tool("Bash", {"command": command}, output).turn(
        "db", format_handover(make_contract())
    )
    assert recording.evaluate()[METRICS] == expected


def test_a_relay_that_claude_code_shortened_is_not_invalid():
    text = json.dumps(make_contract())
    prompt = f"{MARKER}: {text[:44]}…[300 chars]{text[-60:]}"
    recording = Recording().lock().tool("Agent", {"subagent_type": "db", "prompt": prompt})
    assert recording.evaluate()["RelayedValid"] == "skipped"


DELEGATE = "agentbridge delegate 'Look into it.' --to db"
RESPONSE = "Delegated task\nResponse from 'db' (30ms):\nThe lag is 40 rows.\n"


@pytest.mark.parametrize(
    ("command", "output", "expected"),
    [
        (DELEGATE, RESPONSE, 0.5),
        ("agentbridge delegate --to=db --agent-id lead 'Which region?'", RESPONSE, 1),
        ('agentbridge delegate "$(cat ask.txt)" --to db | tee db.txt', RESPONSE, 0.5),
        (
            'for a in db api; do agentbridge delegate Go --to "$a"; done',
            f"{RESPONSE}Response from 'api' (9ms):\nOne region is slow.",
            1,
        ),
        (f"{DELEGATE} > db.txt", "", "skipped"),
        (DELEGATE, None, "skipped"),
        ("agentbridge list", "db", 0),
    ],
)
def test_terms_count_in_messages_of_agentbridge(command, output, expected):
    recording = Recording().lock().tool("Bash", {"command": command}, output)
    assert recording.evaluate()["TermUtilization"] == expected


def test_a_reply_of_agentbridge_before_the_lock_does_not_count():
    recording = Recording().tool("Bash", {"command": DELEGATE}, RESPONSE).lock()
    assert recording.evaluate()["TermUtilization"] == 0


@pytest.mark.parametrize("output", [RESPONSE, ""])
def test_a_reply_that_is_also_in_the_peers_turn_counts_once(output):
    recording = Recording().lock().tool("Bash", {"command": DELEGATE}, output)
    results = recording.turn("db", "Look into it.", "The lag is 40 rows.").evaluate()
    assert results["TermUtilization"] == 0.5
    assert results.terms()["lag"]["references_after_lock"] == 1
