"""Kernel transcripts, a real run, and the expected values from the reference's tests."""

import json
import re
from collections import Counter
from datetime import datetime

import pytest

from cognition_protocols.protocols.accord.contract import validate_contract
from cognition_protocols.protocols.accord.glossary import (
    SIMILARITY_THRESHOLD,
    WorkBudget,
    compute_min_similarity,
)
from tests.support.accord import (
    Recording,
    format_handover,
    iter_transcript_commands,
    make_contract,
    make_flagged_term,
)

STEPS, HANDLE, ERRORS = (
    "step_by_step_phase_commands.txt",
    "split_term_triggers_clarify.txt",
    "error_paths.txt",
)
RUN = "run-2026-10-07-1445"
# Overrides of reference values: the reference ignores `handle` and counts failed commands.
CORRECTED = {HANDLE: {"AccordPhaseCoverage": 1.0}, ERRORS: {"AccordPhaseCoverage": 0.2}}


def run_via_script_tool(recording, args, code, out, err):
    recording.script(args, out, code, err)


def run_with_state_flag(recording, args, code, out, err):
    recording.script(["--state", "run/verify", *args], out, code, err)


def run_via_shell(recording, args, code, out, err):
    """Record merged stdout and stderr, with a library warning and no exit code."""
    line = f"python skills/{recording.skill}/scripts/accord.py --state=s.json {args[0]} 2>&1"
    recording.tool("Bash", {"command": line}, f"Warning: no model in {{cache\n{out}{err}")


def run_via_merge_tool(recording, args, code, out, err):
    recording.tool("accord_merge", {"phase": args[0], "responses": []}, out or {"error": err})


def replay_transcript(recorded_data, name, skill="l9-accord-initiator", run=run_via_script_tool):
    recording = Recording(skill=skill)
    for block in iter_transcript_commands(recorded_data, name):
        run(recording, *block)
    return recording


def pair_metric_values(results, values):
    """Return the actual and expected values of the ACCORD metrics in ``values``."""
    values = {name: value for name, value in values.items() if name.startswith("Accord")}
    return {name: results[name.removeprefix("Accord")] for name in values}, values


@pytest.mark.parametrize("name", [STEPS, HANDLE, ERRORS])
@pytest.mark.parametrize(
    ("skill", "run"),
    [
        ("l9-accord-initiator", run_via_script_tool),
        ("accord-initiator", run_via_script_tool),
        ("l9-accord-orchestrator", run_with_state_flag),
        ("accord-initiator", run_via_shell),
        ("", run_via_merge_tool),
    ],
)
def test_every_generation_and_harness_gives_the_expected_values(
    recorded_data, expected, name, skill, run
):
    values = expected["transcripts"][name]["metrics"] | CORRECTED.get(name, {})
    actual, expected_values = pair_metric_values(
        replay_transcript(recorded_data, name, skill, run).evaluate(), values
    )
    assert actual == expected_values


@pytest.mark.parametrize("name", [STEPS, HANDLE])
def test_transcripts_give_the_expected_terms_and_warnings(recorded_data, expected, name):
    case, results = expected["transcripts"][name], replay_transcript(recorded_data, name).evaluate()
    assert {term: row["min_similarity"] for term, row in results.terms().items()} == {
        term: value["listed_order"] if isinstance(value, dict) else value
        for term, value in case["min_similarity"].items()
    }
    assert [t for t, row in results.terms().items() if row["contested"]] == case["judged_terms"]
    warnings = results.details("ContractWarnings")["warnings"]
    assert [text.split()[0] for text in warnings] == [text.split()[0] for text in case["warnings"]]


def test_relaying_the_lock_of_an_empty_state_is_fabrication(recorded_data, expected):
    (out,) = (
        out
        for args, _, out, _ in iter_transcript_commands(recorded_data, ERRORS)
        if args[0] == "execution-message"
    )
    recording = replay_transcript(recorded_data, ERRORS).turn(
        "telemetry", json.loads(out)["data"]["message"]
    )
    values = expected["transcripts"][ERRORS]["if_the_execution_message_is_delegated"]
    actual, expected_values = pair_metric_values(recording.evaluate(), values)
    assert actual == expected_values


@pytest.fixture
def real_contract(recorded_data):
    return json.loads((recorded_data / "accord" / RUN / "intent_contract.json").read_bytes())


@pytest.fixture
def real_log(recorded_data):
    """The request to the lead agent, and the lead agent's final report."""
    log = (recorded_data / "accord" / RUN / "initiator.log").read_text(encoding="utf-8")
    return [part.split("└")[0].replace("│  ", "") for part in log.split("┌")[1:]]


def test_the_real_contract_has_the_expected_errors(expected, real_contract):
    case, findings = expected[RUN]["contract_validation"], validate_contract(real_contract)
    kinds = {
        "missing problem_frame": "problem_frame is missing",
        "missing verifiable_objective": "verifiable_objective is missing",
        "variant agent not in roster": "not in the roster",
        "uncovered_atom not in uncovered": "uncovered disagree",
        "no atoms": "no atoms",
    }
    error_counts = Counter(
        kind for kind, text in kinds.items() for e in findings.errors if text in e
    )
    assert (len(findings.errors), error_counts) == (case["errors"], case["error_breakdown"])
    assert findings.warnings == ["unknown key 'acceptance_checks'"]


@pytest.mark.parametrize("ending", ["exchange_only", "with_final_report_from_initiator_log"])
def test_the_real_run_gives_the_expected_values(
    recorded_data, expected, real_contract, real_log, ending
):
    case = expected[RUN][
        "if_the_contract_is_taken_as_canonical_and_locked_between_records_21_and_22"
    ]
    recording = Recording(real_log[0], "" if ending == "exchange_only" else real_log[1])
    lines = (recorded_data / "accord" / RUN / "exchange.jsonl").read_bytes().splitlines()
    for number, record in enumerate(map(json.loads, lines), 1):
        start, end = (datetime.fromisoformat(record[k]).timestamp() for k in ("t_start", "t_end"))
        reply = re.split(r"Response from '.*ms\):\n", record["stdout"])[1]
        recording.turn(record["to"], record["prompt"], reply, startTime=start, endTime=end)
        if number == 21:
            recording.lock(real_contract, startTime=end + 1)
    recording.context["agent_spans"][0]["endTime"] = end + 1

    results = recording.evaluate()

    utilization = {"AccordTermUtilization": case["AccordTermUtilization"][ending]}
    actual, expected_values = pair_metric_values(results, case | utilization)
    assert actual == expected_values
    assert [t for t, row in results.terms().items() if row["contested"]] == case["judged_terms"]
    for term, (low, high) in case["min_similarity_range_over_pair_orders"].items():
        row = results.terms()[term]
        assert low <= row["min_similarity"] <= high
        in_report = ending != "exchange_only"
        assert (
            row["references_after_lock"]
            == case["messages_after_lock_in_exchange"][term] + in_report
        )


def test_the_real_request_mentions_the_marker_and_fabricates_nothing(real_log):
    assert "LOCKED_INTENT_CONTRACT" in real_log[0]
    assert set(Recording(real_log[0]).evaluate().values.values()) == {"skipped"}
    activated = Recording(real_log[0]).activate().evaluate()
    assert activated["FabricatedLock", "RelayedValid"] == (0, "skipped")


@pytest.fixture
def cases(expected):
    return expected["reference_test_cases"]


def test_reference_similarities(cases):
    assert cases["threshold"] == SIMILARITY_THRESHOLD
    for first, second, value in cases["similarity"]:
        assert compute_min_similarity([first, second], WorkBudget()) == value


def test_reference_convergence(cases):
    for name, recording in {
        "init_and_verify_only_with_valid_contract": Recording().script(["init"]).lock(),
        "activated_and_relayed_without_canonical": (
            Recording().activate().turn("api", format_handover(make_contract()))
        ),
    }.items():
        actual, expected_values = pair_metric_values(recording.evaluate(), cases[name])
        assert actual == expected_values


def test_reference_token_window(cases):
    case = cases["window"]
    recording = Recording().activate(startTime=case["activated_at"])
    for start, prompt, cached, completion in case["calls_start_prompt_cached_completion"]:
        recording.model(
            "", prompt, startTime=start, cacheReadTokenCount=cached, completionTokenCount=completion
        )
    assert recording.evaluate()["ProtocolPromptTokens"] == case["prompt_tokens_without_a_lock"]
    actual, expected_values = pair_metric_values(
        recording.lock(startTime=case["locked_at"]).evaluate(), case
    )
    assert actual == expected_values


def test_reference_overhead(cases):
    case = cases["overhead"]
    recording = Recording().activate().model(case["message"], case["prompt_tokens"])
    actual, expected_values = pair_metric_values(recording.evaluate(), case["derived"])
    assert actual == pytest.approx(expected_values)


@pytest.mark.parametrize(
    ("usage", "reply"),
    [("mentioned_after_lock", "The severity is high."), ("not_mentioned_after_lock", "It is bad.")],
)
def test_reference_values_for_one_contested_term(cases, usage, reply):
    case = cases["one_contested_term"]
    entry = make_flagged_term(
        case["term"], **dict(zip(("api", "db"), case["definitions"], strict=True))
    )
    results = Recording().lock(make_contract(entry)).turn("api", "Go on.", reply).evaluate()
    utilization = {"AccordTermUtilization": case["AccordTermUtilization"][usage]}
    actual, expected_values = pair_metric_values(results, case | utilization)
    assert actual == expected_values
    similarity = results.terms()["severity"]["min_similarity"]
    assert similarity == pytest.approx(case["derived"]["min_similarity"], abs=5e-4)
