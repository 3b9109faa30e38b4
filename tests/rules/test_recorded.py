"""Rules on every recorded harness, and on recorded runs with known results."""

import json
from collections import defaultdict
from statistics import mean

import pytest

from tests.harnesses.test_histories import HISTORY_HARNESSES, read_single_session, restore_history
from tests.support.command import run_cli
from tests.support.rules import check_rule, parse_rule
from tools.harnesses.catalog import HARNESSES, RECORDINGS

RULES = {
    "requested": """when: {skills: [concord-*]},
        requireBefore: {messages: [user], where: "event.text.contains('Pick a day')"}""",
    "answered": """when: {skills: [concord-*]},
        requireAfter: {messages: [agent], where: "event.text.contains('Tuesday it is')"}""",
    "loaded": "when: {commands: [tally.sh tuesday]}, requireBefore: {skills: [concord-*]}",
    "unused": "when: {skills: [concord-*]}, maxCount: 0",
    "read-only": "when: {writes: ['*']}, maxCount: 0",
    "delegated": "when: {skills: [concord-*]}, requireBefore: {delegations: ['*']}",
}
SOURCES = [(name, "otel.jsonl") for name in HARNESSES] + [
    (name, "history") for name in HISTORY_HARNESSES
]


@pytest.mark.parametrize("scenario", ["used", "subagent"])
@pytest.mark.parametrize(("harness", "source"), SOURCES)
def test_one_rule_set_on_every_harness(harness, source, scenario, tmp_path):
    recording = RECORDINGS / harness / scenario
    path = restore_history(recording, tmp_path / "h") if source == "history" else recording / source
    session = read_single_session(path)
    has_script = scenario == "used" and HARNESSES[harness].run_script
    expected = {
        "requested": "passed",
        "answered": "passed",
        "loaded": "passed" if has_script else "not-applicable",
        "unused": "violated",
        "read-only": "passed",
        "delegated": "passed" if scenario == "subagent" else "violated",
    }
    results = {name: check_rule(parse_rule(text), session).result for name, text in RULES.items()}
    differences = {
        name: result.reason or result.status
        for name, result in results.items()
        if result.status != expected[name]
    }
    if (harness, source) == ("opencode", "otel.jsonl"):
        # It drops spans when it exits, so only the certain violation remains.
        missing = "calls are missing from the recording"
        assert {results[name].status for name in RULES.keys() - {"unused"}} == {"unknown"}
        assert (results["read-only"].reason, results["unused"].status) == (missing, "violated")
    elif harness.startswith("codex") and source == "otel.jsonl":
        # Its telemetry has no replies.
        assert differences == {"answered": "a message is truncated or missing"}
    else:
        assert differences == {}


@pytest.fixture
def cases(recorded_data):
    return recorded_data.parent / "cases" / "rules"


def analyze_case(directory, name, protocol):
    output = run_cli(
        "analyze", directory / name, "--protocol", directory / protocol, "--format", "json"
    )
    assert output.returncode == 0, output.stderr
    for session in json.loads(output.stdout)["sessions"]:
        yield session, next(item["rules"] for item in session["protocols"] if "rules" in item)


@pytest.mark.parametrize(("version", "expected_count"), [("v1", 22), ("v2", 1)])
def test_three_teams(cases, version, expected_count):
    violated_count = 0
    name = f"three-teams-{version}.pb.gz"
    for session, rules in analyze_case(cases, name, "three-teams-protocol.yaml"):
        statuses = {rule["status"] for rule in rules}
        assert ("violated" in statuses) == ("BAD" in session["sessionId"]), (
            session["sessionId"],
            rules,
        )
        assert "unknown" not in statuses, rules
        violated_count += "violated" in statuses
    assert violated_count == expected_count


@pytest.mark.slow
def test_tau_bench_retail(cases):
    rewards = defaultdict(lambda: defaultdict(list))
    for session, rules in analyze_case(cases, "tau-retail-gpt-4o.jsonl.gz", "retail-protocol.yaml"):
        for rule in rules:
            rewards[rule["name"]][rule["status"]].append(session["scores"]["reward"])
    assert json.loads((cases / "expected.json").read_text())["rules"] == {
        name: {
            status: {"sessions": len(values), "meanReward": round(mean(values), 4)}
            for status, values in groups.items()
        }
        for name, groups in rewards.items()
    }
