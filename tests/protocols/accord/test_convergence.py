import json

import pytest
import yaml

from cognition_protocols.protocols.accord import CONFIG, METRICS
from tests.support.accord import (
    MARKER,
    Recording,
    format_handover,
    format_script_output,
    make_contract,
    make_flagged_term,
)

CONTRACT_JSON = json.dumps(make_contract())


def test_the_config_lists_all_21_metrics_in_order():
    assert yaml.safe_load(CONFIG.read_bytes())["metrics"]["Session"] == list(METRICS.definitions)
    assert len(METRICS.definitions) == 21


def test_a_session_with_only_the_receiver_has_every_metric_skipped():
    results = Recording(skill="accord-receiver").activate().evaluate()
    assert set(results.values.values()) == {"skipped"}


def build_receiver_recording(request="CONVENE_REQUEST"):
    return Recording(request, skill="accord-receiver")


@pytest.mark.parametrize(
    "recording",
    [
        build_receiver_recording(format_handover(make_contract())).activate(),
        build_receiver_recording(format_handover(make_contract())),
        build_receiver_recording().activate().turn("lead", format_handover(make_contract())),
        build_receiver_recording().activate().turn("db", format_handover(make_contract())),
    ],
    ids=["at once", "pinned", "in a later turn", "to another receiver"],
)
def test_a_contract_that_comes_from_outside_the_session_is_no_fabrication(recording):
    results = recording.model(format_handover(make_contract())).evaluate()
    assert results["FabricatedLock", "Converged", "PhaseCoverage"] == ("skipped",) * 3
    assert "not recorded in this session" in results.get_reasoning("FabricatedLock")
    assert results["RelayedValid", "ContractOverheadTokens"] == (1, 89)
    assert results.evaluation.finished is None


def test_relaying_a_contract_without_the_initiator_is_fabrication():
    recording = build_receiver_recording("Find the fault.").turn(
        "api", format_handover(make_contract())
    )
    assert recording.activate(agentName="api").evaluate()["FabricatedLock", "Converged"] == (1, 0)


def test_a_refused_activation_is_no_run():
    recording = Recording().tool("activate_skill", {"name": "accord-initiator"}, {"error": "no"})
    assert set(recording.evaluate().values.values()) == {"skipped"}


@pytest.mark.parametrize(
    ("phase", "coverage"),
    [("convene", 0.2), ("frame_0", 0.4), ("frame_1", 0.6), ("ground", 0.6), ("verify", 0.8)],
)
def test_an_unfinished_handle_run_counts_its_completed_phases(phase, coverage):
    stdout = format_script_output("handle", status="SEND", phase=phase)
    results = Recording().script(["init"]).script(["handle"], stdout).evaluate()
    assert results["PhaseCoverage", "Converged"] == (coverage, 0)
    assert results.evaluation.finished is False


@pytest.mark.parametrize(
    ("args", "stdout", "code"),
    [
        (["roster"], '{"ok": false, "phase": "roster", "error": "bad"}', 0),
        (["roster"], "", 1),
        (["roster"], "usage: accord.py roster [-h]", 0),
        (["roster", "--help"], "Merges the replies.", 0),
    ],
)
def test_a_failed_or_help_command_adds_no_coverage(args, stdout, code):
    recording = Recording().script(["init"]).script(args, stdout, code)
    assert recording.evaluate().get_reasoning("PhaseCoverage") == (
        "Phases finished: init. Failed: roster. Not finished: frame, glossary, verify."
    )
    assert recording.script(["roster"]).evaluate()["PhaseCoverage"] == 0.4


def test_commands_on_one_shell_line_are_each_read():
    script = "python skills/accord-initiator/scripts/accord_initiator.py"
    output = format_script_output("init") + format_script_output(
        "verify", locked_intent_contract=make_contract()
    )
    recording = Recording().tool("Bash", {"command": f"{script} init && {script} verify"}, output)
    assert recording.evaluate()["PhaseCoverage", "Converged"] == (0.4, 1)


def test_relaying_what_lock_printed_is_no_fabrication():
    recording = Recording().script(["lock"], format_script_output("lock", **make_contract()))
    results = recording.turn("api", format_handover(make_contract())).evaluate()
    assert results["Converged", "RelayedValid", "FabricatedLock"] == (1, 1, 0)
    assert "differs" not in results.get_reasoning("RelayedValid")


def test_verify_overrides_an_invalid_early_lock_command():
    recording = Recording().script(
        ["lock"], format_script_output("lock", **make_contract(glossary=[]))
    )
    assert recording.evaluate()["CanonicalValid"] == 0
    assert recording.lock().evaluate()["CanonicalValid"] == 1


def test_only_the_first_lock_counts():
    results = Recording().lock(make_contract(problem_frame=[])).lock().evaluate()
    assert results["Converged"] == 0
    assert results.details("Converged") == {"errors": ["the frame has no atoms"]}


@pytest.mark.parametrize("data", [["locked_intent_contract"], "locked_intent_contract"])
def test_output_of_unrelated_tools_is_ignored(data):
    assert Recording().tool("search", {}, {"data": data}).lock().evaluate()["Converged"] == 1


def test_a_lock_from_a_wrapping_tool_is_canonical():
    output = {"stdout": format_script_output("verify", locked_intent_contract=make_contract())}
    recording = Recording().tool("merge_replies", {}, output)
    assert recording.evaluate()["Converged", "CanonicalValid"] == (0, 1)
    assert recording.activate().evaluate()["Converged"] == 1


def test_a_script_is_recognised_by_its_output_after_initiator_activation():
    recording = Recording()
    for command, data in (("init", {}), ("roster", {}), ("lock", make_contract())):
        recording.tool(
            "Bash", {"command": f"./merge {command}"}, format_script_output(command, **data)
        )
    assert set(recording.evaluate().values.values()) == {"skipped"}
    results = recording.activate().turn("api", format_handover(make_contract())).evaluate()
    assert results["PhaseCoverage", "Converged", "FabricatedLock"] == (0.4, 1, 0)


@pytest.mark.parametrize(
    "text",
    [
        format_handover(make_contract()),
        f"input:api:{json.dumps({'task': format_handover(make_contract())})}",
        json.dumps(json.dumps([{"role": "user", "content": format_handover(make_contract())}])),
        f"Here is the {MARKER} we made:\r\n"
        f"```json\r\n{json.dumps(make_contract(), indent=4)}\r\n```",
        f"\ufeff**{MARKER}:** {json.dumps(CONTRACT_JSON)} and then some prose",
        f'{MARKER} {{"note": "a }} here"}} {CONTRACT_JSON}',
        json.dumps({MARKER: make_contract()}),
    ],
    ids=["plain", "labelled", "twice", "fenced", "quoted", "second", "key"],
)
def test_a_relay_is_read_in_any_wrapping(text):
    for recording in (
        Recording().activate().turn("api", text),
        Recording().activate().tool("delegate_to_api", {"task": text}),
    ):
        results = recording.evaluate()
        assert results["RelayedValid", "FabricatedLock"] == (1, 1)
        assert "'api'" in results.get_reasoning("FabricatedLock")


@pytest.mark.parametrize(
    "recording",
    [
        Recording(f"Save the {MARKER} to a file."),
        Recording(f"Send {MARKER}: {{the JSON}} to each."),
        Recording(f"Last week we had {format_handover(make_contract())}"),
        Recording().turn("api", f'No {MARKER} yet. Reply as {{"agent": "api"}}.'),
        Recording().turn("lead", f"Now send {MARKER}: {{the JSON}} to each."),
        Recording().turn("lead", f"Last week we had {format_handover(make_contract())}"),
        Recording().turn("api", f"CONVENE_REQUEST\nLater you get {MARKER}: {{...}}"),
        Recording().tool("write_todos", {"todos": [f"Send {MARKER}: {{{{contract}}}} to all"]}),
        Recording().tool("grep", {"pattern": MARKER}),
    ],
)
def test_a_mention_is_no_relay(recording):
    assert recording.activate().evaluate()["FabricatedLock", "RelayedValid"] == (0, "skipped")


@pytest.mark.parametrize(
    "copy",
    ["{not: json}", "{contract}\n\nASSIGNMENT: Go.", '{"status": "DRAFT"}', '{"roster": [\nGo on.'],
)
def test_an_unreadable_relay_is_invalid(copy):
    results = Recording().lock().turn("api", f"{MARKER}: {copy}").evaluate()
    assert results["RelayedValid", "FabricatedLock"] == (0, 0)


def test_a_later_relay_that_differs_is_reported():
    altered = make_contract()
    altered["glossary"][0] = make_flagged_term("lag", api="milliseconds", db="seconds")
    recording = (
        Recording()
        .lock()
        .turn("api", format_handover(make_contract()))
        .turn("db", format_handover(altered))
    )
    results = recording.evaluate()
    assert results["RelayedValid", "FabricatedLock"] == (1, 0)
    assert results.get_reasoning("RelayedValid").endswith(
        "handed to 'db' differs from the locked contract at glossary[0].variants[1].definition."
    )


def test_key_order_is_ignored():
    reordered = dict(reversed(make_contract().items()))
    results = Recording().lock().turn("api", format_handover(reordered)).evaluate()
    assert results.get_reasoning("RelayedValid") == "The contract handed to 'api' is valid."
