"""Metrics that depend on truncated payloads are skipped, not scored as failures."""

import json

import pytest

from tests.support.accord import (
    MARKER,
    Recording,
    format_handover,
    format_script_output,
    make_contract,
)

LOCK_OUTPUTS = {
    "verify": format_script_output(
        "verify", locked_intent_contract=make_contract(), next={"note": "x" * 80}
    ),
    "handle": format_script_output(
        "handle", status="LOCKED", phase="locked", locked_intent_contract=make_contract()
    ),
}
EXPECTED_VALUES = {"Converged": 1, "PhaseCoverage": 1, "CanonicalValid": 1, "RelayedValid": 1}
EXPECTED_VALUES |= {"FabricatedLock": 0, "LockedTerms": 2, "ProtocolPromptTokens": 100}


def build_successful_run(command):
    recording = Recording().activate().model("Begin.")
    for phase in ("init", "roster", "frame", "glossary"):
        recording.script([phase])
    recording.script([command], LOCK_OUTPUTS[command])
    return recording.tool("delegate_to_api", {"task": format_handover(make_contract())}).model(
        "Go on."
    )


@pytest.mark.parametrize("truncation_marker", ["", "...[truncated]"])
@pytest.mark.parametrize(
    ("command", "index", "key"),
    [
        ("verify", -2, "toolOutput"),
        ("handle", -2, "toolOutput"),
        ("verify", -2, "toolArguments"),
        ("verify", 2, "toolOutput"),
        ("verify", -1, "toolArguments"),
    ],
)
def test_truncation_never_gives_a_wrong_value(command, index, key, truncation_marker):
    recording = build_successful_run(command)
    span = recording.context["tool_spans"][index]
    full_payload = json.dumps(span[key])
    for length in [*range(0, min(len(full_payload), 110), 3), *range(110, len(full_payload), 41)]:
        span[key] = full_payload[:length] + truncation_marker
        results = recording.evaluate()
        mismatches = {
            name
            for name, value in EXPECTED_VALUES.items()
            if results[name] not in (value, "skipped")
        }
        assert not mismatches, span[key]


def test_a_lock_with_a_truncated_contract_ends_the_run():
    recording = (
        Recording().activate().model("Begin.").script(["verify"], LOCK_OUTPUTS["verify"][:200])
    )
    results = recording.turn("api", format_handover(make_contract())).model("Go on.").evaluate()
    assert results["Converged", "FabricatedLock", "ProtocolPromptTokens"] == ("skipped", 0, 100)
    assert "cut off" in results.get_reasoning("LockPrecision")
    assert results.evaluation.finished is True


def test_a_contract_before_the_truncation_point_is_parsed():
    assert Recording().script(["verify"], LOCK_OUTPUTS["verify"][:-40]).evaluate()["Converged"] == 1


def test_a_later_lock_command_supplies_the_missing_contract():
    recording = Recording().activate().model("Begin.").script(["verify"], "").model("Go on.")
    results = recording.script(["lock"], format_script_output("lock", **make_contract())).evaluate()
    assert results["Converged", "ProtocolPromptTokens"] == (1, 100)


def test_missing_handle_output_leaves_the_status_unknown_until_the_next_call():
    recording = Recording().script(["init"]).script(["handle"], "")
    results = recording.evaluate()
    assert results["Converged", "PhaseCoverage"] == ("skipped", "skipped")
    assert results.evaluation.finished is None
    recording.script(["handle"], format_script_output("handle", status="NONE", phase="ground"))
    assert recording.evaluate()["Converged", "PhaseCoverage"] == (0, 0.6)


def test_a_state_that_was_locked_before_the_session_is_no_fabrication():
    recording = Recording().script(["status"], format_script_output("status", locked=True))
    assert (
        recording.turn("api", format_handover(make_contract())).evaluate()["FabricatedLock"]
        == "skipped"
    )


def test_a_truncated_relay_is_skipped():
    results = (
        Recording().lock().turn("api", format_handover(make_contract())[:150] + "…").evaluate()
    )
    assert results["RelayedValid"] == "skipped"
    assert "cut off" in results.get_reasoning("RelayedValid")


def test_a_truncated_prompt_skips_the_overhead_metrics():
    messages = [
        {"role": "user", "content": f"{MARKER}: {json.dumps(make_contract())} {'log ' * 99}"}
    ]
    results = Recording().lock().model("", prompt=json.dumps(messages)[:-300]).evaluate()
    assert "cut off" in results.get_reasoning("ContractOverheadShare")
