import pytest

from cognition_protocols.evaluation.thresholds import Threshold
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.gate import Gate
from cognition_protocols.results.model import Failure, ProtocolResult, SessionResult

ROUNDS_THRESHOLD, JUDGED_THRESHOLD = "ConcordRounds<=3", "ConcordScoreFair>=1"
PASSING, UNUSED, CONCORD_ONLY = "both-protocols", "never-used", "no-agreement"


def run_gate(results, thresholds=(), required=(), **options):
    gate = Gate(Catalog.load(), list(map(Threshold.parse, thresholds)), required, **options)
    for result in results:
        gate.add(result)
    return gate.failed, "\n".join(gate.format_lines())


@pytest.mark.parametrize(
    ("thresholds", "sessions", "policy", "expected_failure", "expected_text"),
    [
        ([ROUNDS_THRESHOLD], [PASSING, UNUSED], "applicable", False, "0 unknown, 1 not applicable"),
        ([ROUNDS_THRESHOLD], [UNUSED], "applicable", True, "ConcordRounds applies to no session"),
        ([ROUNDS_THRESHOLD], [], "applicable", True, "failed, because no session was checked"),
        (
            [ROUNDS_THRESHOLD, JUDGED_THRESHOLD],
            [PASSING],
            "applicable",
            True,
            "1 session could not be measured",
        ),
        (
            [ROUNDS_THRESHOLD, "AccordConverged>=1"],
            [CONCORD_ONLY],
            "applicable",
            True,
            "AccordConverged applies to no session",
        ),
        (["ConcordProtocolShare<=30"], [PASSING], "applicable", True, "cannot exceed 30"),
        (["ConcordProtocolShare<=100%"], [PASSING], "applicable", False, "1 session passed"),
        (
            [JUDGED_THRESHOLD],
            [PASSING],
            "never",
            False,
            "warning: passed, although 1 session could not be",
        ),
        (
            [ROUNDS_THRESHOLD],
            [UNUSED],
            "never",
            False,
            "warning: passed, although the threshold on",
        ),
        (
            [ROUNDS_THRESHOLD],
            [],
            "never",
            False,
            "warning: passed, although no session was checked",
        ),
        (["ConcordRounds<=1"], [CONCORD_ONLY], "never", True, "is 3, above 1"),
        ([ROUNDS_THRESHOLD], [PASSING, UNUSED], "always", True, "(first in 'never-used')"),
        ([ROUNDS_THRESHOLD], [], "always", True, "failed, because no session was checked"),
    ],
)
def test_unmeasured_thresholds(
    results, thresholds, sessions, policy, expected_failure, expected_text
):
    failed, text = run_gate(map(results.get, sessions), thresholds, fail_on_unknown=policy)
    assert failed is expected_failure
    assert expected_text in text


@pytest.mark.parametrize(
    "fields",
    [
        {"use_seen": False},
        {"protocols": [ProtocolResult(name="concord", agents_uncertain=["lead"])]},
        {"failures": [Failure(protocol="concord", reason="DetectorFailed", message="")]},
    ],
)
def test_a_session_that_may_have_used_the_protocol_is_unknown(results, fields):
    failed, text = run_gate(
        [results[PASSING], SessionResult(session_id="s", **fields)], [ROUNDS_THRESHOLD]
    )
    assert failed
    assert "1 session passed, 0 failed, 1 unknown" in text


@pytest.mark.parametrize(
    ("required", "sessions", "expected_text"),
    [
        (["concord"], [PASSING, UNUSED], "'never-used': concord is required, and was"),
        (["concord"], [], "failed, because no session was checked"),
        (["concord", "accord"], [CONCORD_ONLY], "accord is required"),
    ],
)
def test_an_unmet_requirement_fails_under_any_policy(results, required, sessions, expected_text):
    failed, text = run_gate(map(results.get, sessions), [], required, fail_on_unknown="never")
    assert failed
    assert expected_text in text


def test_a_good_session_passes_without_a_warning(results):
    assert run_gate([results[PASSING]], [ROUNDS_THRESHOLD], ["CONCORD"]) == (
        False,
        "thresholds: 1 session passed, 0 failed, 0 unknown",
    )


def test_a_gate_without_checks_passes_silently(results):
    assert run_gate([]) == run_gate([results[PASSING]]) == (False, "")


def test_a_recording_without_content_fails_a_requirement_but_is_not_called_unused():
    failed, text = run_gate([SessionResult(session_id="blank", use_seen=False)], [], ["concord"])
    assert failed
    assert "the recording does not show its use" in text
