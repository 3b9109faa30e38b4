"""An invalid G3 message is ignored at any position in the run."""

import hashlib
import re

import pytest

from cognition_protocols.protocols.concord.messages import parse_element
from cognition_protocols.protocols.concord.readers.g3 import ObservedMessage
from tests.protocols.concord.test_g3 import (
    ALL_REPLIES,
    EXPECTED_VALUES,
    INIT_REPLIES,
    METRIC_NAMES,
    RESULT,
    build_init_message,
    build_init_reply,
    build_message,
    build_proposal_element,
    receive_messages,
    start_run,
)
from tests.support.concord import format_scores

UUID = "a0000000-0000-4000-8000-00000000000d"


def build_result_message(sender="a", outcome="BEST_EFFORT", winner="seed-a", extra=""):
    body = f"<outcome>{outcome}</outcome><winning_candidate_id>{winner}</winning_candidate_id>"
    return build_message("result", sender, body + extra)


CANCEL = build_message("cancel", "a", reason="version")
INVALID_MESSAGES = {
    "a cancel with an unknown reason": build_message("cancel", "a", reason="because"),
    "a cancel with no reason": build_message("cancel", "a"),
    "a cancel by a stranger": build_message("cancel", "z", reason="version"),
    "nobody is missing": build_message("cancel", "a", reason="missing-agent"),
    "a stranger is missing": build_message("cancel", "a", reason="missing-agent", agent="z"),
    "superseded by nothing": build_message("cancel", "a", reason="superseded"),
    "an attribute of another reason": build_message("cancel", "a", reason="version", agent="b"),
    "an empty attribute": CANCEL.replace("reason=", 'agent="" reason='),
    "a cancel in a resend": build_message("resend", "a", CANCEL),
    "another version": CANCEL.replace("0.3.0", "0.2.0"),
    "a winner that is no id": build_result_message(winner="nope"),
    "no winner": build_result_message(winner=""),
    "a stranger's candidate": build_result_message(winner="seed-z"),
    "a winner outside the pool": build_result_message(winner="r7-a"),
    "a result from another than the reporter": build_result_message(sender="b"),
    "an outcome that is none": build_result_message(outcome="ABORTED"),
    "an outcome in lower case": build_result_message(outcome="best_effort"),
    "a comment": build_result_message(extra="<!-- so -->"),
    "a number with an exponent": build_message("score", "a", format_scores({"r1-b": "1e1"})),
    "a score of no id": build_message("score", "a", format_scores({"r1-b": 5, "the rest": 5})),
    "another's seed": build_init_reply("a").replace("seed-a", "seed-b").replace("90", "5"),
    "a repair under another's id": build_message("repair", "a", build_proposal_element("r1-b", 5)),
    "a repair that is not due": build_message("repair", "a", build_proposal_element("r1-a", 95)),
    "an invalid opening": build_init_message(run_id="run-2").replace("0.7", "7"),
    "an opening that nobody joins": build_init_message(run_id="run-2"),
}


@pytest.mark.parametrize("invalid_message", INVALID_MESSAGES.values(), ids=INVALID_MESSAGES)
@pytest.mark.parametrize("index", [0, 4, 6])
def test_an_invalid_message_is_ignored(invalid_message, index):
    run = receive_messages(
        start_run(), *ALL_REPLIES[:index], invalid_message, *ALL_REPLIES[index:], RESULT
    )
    assert run.evaluate().values(*METRIC_NAMES) == EXPECTED_VALUES


@pytest.mark.parametrize(
    "attributes",
    [
        {"reason": "version"},
        {"reason": "superseded", "superseded_by": UUID},
        {"superseded_by": UUID},
        {"reason": "missing-agent", "agent": "b"},
    ],
)
def test_a_valid_cancel_ends_the_run(attributes):
    run = receive_messages(start_run(), *INIT_REPLIES, build_message("cancel", "b", **attributes))
    assert run.evaluate().details["outcome"] == "ABORTED"


def test_a_non_participating_initiator_may_cancel():
    run = start_run(build_init_message().replace('from="a"', 'from="lead"'))
    receive_messages(run, build_message("cancel", "lead", reason="version"))
    assert run.evaluate().details["outcome"] == "ABORTED"


def test_message_ids_must_be_uuids_if_the_init_id_is_a_uuid():
    def get_outcome(uuid):
        run = start_run(build_init_message().replace("init-a", UUID))
        return receive_messages(run, CANCEL.replace("cancel-a", uuid)).evaluate().details["outcome"]

    assert (get_outcome(UUID), get_outcome(UUID.upper())) == ("ABORTED", None)


def test_reference_samples_have_valid_checksums(recorded_data):
    texts = [path.read_text().strip() for path in (recorded_data / "concord/wire-0.3.0").iterdir()]
    with_checksum = [text for text in texts if re.match("<[^>]* check=", text)]
    assert [ObservedMessage(0, parse_element(text), text).is_intact for text in with_checksum] == [
        True
    ] * 7


def add_checksum(text):
    return text.replace(">", f' check="{hashlib.sha256(text.encode()).hexdigest()[:8]}">', 1)


def test_a_valid_copy_overrides_a_corrupted_copy():
    valid_messages = [add_checksum(xml) for xml in (*ALL_REPLIES, RESULT)]
    corrupted_messages = [
        valid_messages[-2].replace("72", "27"),
        add_checksum(build_result_message()).replace("seed-a", "seed-b"),
    ]
    run = receive_messages(
        start_run(add_checksum(build_init_message())), *corrupted_messages, *valid_messages
    )
    assert run.evaluate().values(*METRIC_NAMES) == EXPECTED_VALUES


def test_text_that_the_recording_redacted_still_counts():
    redacted = [add_checksum(xml).replace("Mine.", "[redacted]") for xml in ALL_REPLIES]
    assert (
        receive_messages(start_run(add_checksum(build_init_message())), *redacted)
        .evaluate()
        .values(*METRIC_NAMES)
        == EXPECTED_VALUES
    )
