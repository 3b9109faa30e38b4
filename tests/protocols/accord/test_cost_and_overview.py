import json

import pytest

from cognition_protocols.session import parse_context
from tests.support.accord import (
    MARKER,
    Recording,
    Results,
    format_handover,
    make_agreed_term,
    make_contract,
)

CONTRACT_JSON = json.dumps(make_contract())


def test_the_window_includes_both_ends_and_is_split_by_agent():
    recording = Recording().activate(startTime=10).lock(startTime=20)
    for start, agent, tokens in [(9, "lead", 1), (10, "lead", 20), (15, "db", 0), (20, "db", 300)]:
        recording.model("", tokens, startTime=start, agentName=agent)
    results = recording.evaluate()
    details = results.details("ProtocolPromptTokens")
    agents = {name: split["prompt_tokens"] for name, split in details.pop("agents").items()}
    assert agents == {"lead": 20, "db": 300}
    assert details == {"window_start": 10, "window_end": 20, "locked": True, "llm_calls": 2}
    assert "1 other call reported no tokens" in results.get_reasoning("ProtocolFreshTokens")


def test_unreported_tokens_are_not_zero_tokens():
    results = Recording().activate().model(format_handover(make_contract()), 0).lock().evaluate()
    assert results["ProtocolPromptTokens", "ContractOverheadTokens"] == ("skipped", "skipped")


@pytest.mark.parametrize(
    ("text", "copies"),
    [
        (f"{MARKER}: {CONTRACT_JSON} and again {MARKER}\n{CONTRACT_JSON}", 2),
        (f'{MARKER}: {{"cut": [ and then {MARKER}: {CONTRACT_JSON}', 1),
        (f"{json.dumps(format_handover(make_contract()))} {MARKER}: {CONTRACT_JSON}", 1),
    ],
    ids=["twice", "after a broken copy", "after an escaped copy"],
)
def test_overhead_counts_each_plain_copy_in_each_prompt(text, copies):
    recording = Recording().lock().model(text, len(text)).model(text, len(text)).model("Other.")
    size = copies * len(CONTRACT_JSON)
    actual = recording.evaluate()[
        "ContractOverheadTokens", "ContractOverheadPerCall", "ContractOverheadShare"
    ]
    assert actual == pytest.approx((2 * size, size, size / len(text)))


def test_overhead_is_skipped_when_a_prompt_holds_only_its_newest_turn():
    session = parse_context(
        Recording().lock().model(format_handover(make_contract()), 30_000).context
    )
    session.llm_calls[0].prompt_is_whole = False
    results = Results(session)
    names = ("ContractOverheadTokens", "ContractOverheadPerCall", "ContractOverheadShare")
    assert results[names] == ("skipped",) * 3
    assert "only the newest turn" in results.get_reasoning("ContractOverheadTokens")


@pytest.mark.parametrize(("length", "missed"), [(120, 1), (121, 0)])
def test_a_definition_over_the_length_limit_is_reported(length, missed):
    long_definition = "eight kB of rows on a ".ljust(length, "z")
    recording = Recording().declare(api="- page means a call", db=f"- page means {long_definition}")
    results = recording.lock().evaluate()
    assert results["UnderSelected"] == missed
    for name in ("UnderSelected", "LockRecall"):
        assert "No contested term was missed" not in results.get_reasoning(name)
        expected_message = (
            "1 definition over 120 characters was left out, and may hide a missed term: page (db)"
        )
        assert (expected_message in results.get_reasoning(name)) == (not missed)
    assert ("too long to compare" in results.evaluation.summary) == (not missed)


def test_the_overview_of_a_locked_run():
    recording = Recording().activate().declare(api="- page means a call", db="- page means 8 kB")
    text = f"{MARKER}: {CONTRACT_JSON}"
    evaluation = recording.lock().model(text, len(text)).evaluate().evaluation
    share = 200 / (200 + len(text))
    assert evaluation.summary == (
        "ACCORD locked a valid contract with 2 terms; 1 contested term was missed; "
        f"it took {share:.0%} of the tokens"
    )
    assert evaluation.finished is True
    details = evaluation.details
    assert [phase["status"] for phase in details["phases"]] == [*["not_run"] * 4, "reached"]
    assert details["contract"]["valid"] is True
    assert details["overhead"]["tokens"] == len(CONTRACT_JSON)
    assert [term["term"] for term in details["terms"]] == ["page", "lag", "region"]
    assert details["terms"][0]["definitions"] == [
        {"agent": "api", "text": "a call"},
        {"agent": "db", "text": "8 kB"},
    ]
    assert details["terms"][2]["agreedDefinition"] == "as everyone uses it"


@pytest.mark.parametrize(
    ("recording", "summary"),
    [
        (
            Recording().lock(make_contract(make_agreed_term("lag"), problem_frame=[])),
            "ACCORD locked an invalid contract with 1 term and 1 error",
        ),
        (
            Recording().script(["init"]).turn("db", format_handover(make_contract())),
            "ACCORD completed 1 of 5 phases and locked no contract, "
            "yet one was handed on as locked",
        ),
    ],
)
def test_the_summary_describes_the_failure(recording, summary):
    assert recording.evaluate().evaluation.summary == summary
