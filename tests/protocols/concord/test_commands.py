"""The flags of `init`, and the parameters in the script's output."""

import pytest

from cognition_protocols.protocols.concord.readers import read_run
from cognition_protocols.protocols.concord.run import Rules
from cognition_protocols.session import parse_context
from tests.support.concord import Recording, format_element, make_anchor_reply

ANCHOR_REQUEST = format_element(
    "concord-anchor",
    "<participants><agent>a</agent><agent>b</agent></participants><params><eps>0.2</eps>"
    "<satisfaction_threshold>0.9</satisfaction_threshold><budget>12</budget></params>",
)


def parse_recording(recording):
    return read_run(parse_context(recording.session))


@pytest.mark.parametrize(
    "line",
    [
        "init --no-relay --agents a,b --budget 4",
        "init --no-rel --ag a,b --bud=4",
        "init --new-switch --agents a,b --new-option 9 -B4",
        "--new-switch init --agents a,b -B 4 --quiet",
        "--state init init --context --agents --agents a,b --B 4",
    ],
)
def test_a_boolean_flag_does_not_consume_the_next_argument(line):
    recording = Recording()
    recording.script(*line.split())
    recording.script("--force", "handle", "--resend", "--from", "b", stdin=make_anchor_reply())
    run = parse_recording(recording)
    assert (list(run.roster), run.rules.budget, list(run.anchors)) == (["a", "b"], 4, ["b"])


@pytest.mark.parametrize(
    ("agents", "flags"), [("a,b", ()), ("$TEAM", ("--budget", "$B", "--eps", "$EPS"))]
)
def test_rules_and_roster_are_parsed_from_script_output(agents, flags):
    recording = Recording()
    recording.init(*flags, agents=agents)
    recording.handle(stdout=ANCHOR_REQUEST)
    run = parse_recording(recording)
    assert (run.rules, list(run.roster)) == (Rules(0.9, 0.2, 12), ["a", "b"])


def test_a_request_between_agents_gives_the_rules_too():
    recording = Recording()
    recording.activate()
    recording.delegate("a", ANCHOR_REQUEST, make_anchor_reply())
    assert parse_recording(recording).rules == Rules(0.9, 0.2, 12)
