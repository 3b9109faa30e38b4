"""`rules report`, on made-up sessions."""

import asyncio
import json

import pytest

import cognition_protocols
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.judge import JudgeService
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.queries.drafts import check_drafts
from cognition_protocols.report.rules import describe_missing_trigger
from cognition_protocols.results.redaction import redact_content
from cognition_protocols.results.rules import aggregate_rules
from cognition_protocols.storage.neo4j.store import GraphStore
from tests.serve.test_mcp import call_tool_checked, connect_client
from tests.support.command import run_cli
from tests.support.http_server import run_server
from tests.support.rules import (
    build_call,
    build_session,
    build_shell_call,
    check_calls,
    write_protocol,
    write_refund_logs,
)

LOOKUP_RULE = "name: LookedUp, when: {tools: [refund]}, requireBefore: {tools: [get_order]}"


def analyze_sessions(catalog, *sessions):
    return list(map(Pipeline(catalog, JudgeService(None)).analyze, sessions))


@pytest.fixture
def protocol(tmp_path):
    return write_protocol(tmp_path, LOOKUP_RULE)


def test_sessions_are_counted_by_status_and_grouped_by_cause_and_agent(protocol):
    catalog, lookup = Catalog.load([protocol]), lambda: build_call("get_order")
    results = analyze_sessions(
        catalog,
        build_session(lookup(), build_call("refund")),
        build_session(lookup()),
        build_session(build_call("refund"), build_call("refund")),
        build_session(build_call("refund")),
        build_session(build_call("refund", agent="clerk"), lookup()),
        build_session(build_call(""), build_call("refund")),
    )
    (rule,) = aggregate_rules(results, catalog).rules
    assert (rule.sessions_applied, rule.sessions_passed, rule.sessions_violated) == (4, 1, 3)
    assert (rule.sessions_unknown, rule.sessions_not_applicable, rule.violation_count) == (1, 1, 4)
    assert [(g.cause, g.agent, g.sessions) for g in rule.violation_groups] == [
        ("missing", "coder", 2),
        ("misordered", "clerk", 1),
    ]
    assert [example.span_id for example in rule.violation_groups[0].examples] == ["t0", "t0"]
    assert rule.nearest_event is None


def test_a_result_that_predates_a_rule_is_unknown(protocol, tmp_path):
    results = analyze_sessions(Catalog.load([protocol]), build_session(build_call("refund")))
    write_protocol(tmp_path, LOOKUP_RULE, "name: New, when: {tools: [x]}, maxCount: 0")
    _, rule = aggregate_rules(results, Catalog.load([protocol])).rules
    assert (rule.sessions_unknown, rule.sessions_not_applicable) == (1, 0)
    assert describe_missing_trigger(rule) == ""


def test_a_result_that_predates_a_protocol_is_unknown(protocol):
    results = analyze_sessions(Catalog(), build_session(build_call("refund")))
    (rule,) = aggregate_rules(results, Catalog.load([protocol])).rules
    assert (rule.sessions_unknown, rule.sessions_not_applicable) == (1, 0)


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("tools: [refund]", "the nearest tool seen is mcp__shop__issue_refund"),
        ("commands: [git psuh]", "the nearest command seen is git push"),
        ("tools: [pytest]", "the nearest command seen is pytest"),
        ("tools: [issue_*], agents: [clerk]", "was seen, but did not satisfy `where` or `agents`"),
        ("writes: ['*.md']", "no event matched `when`"),
    ],
)
def test_a_rule_that_never_applied_names_the_nearest_event(when, expected, tmp_path):
    path = write_protocol(tmp_path, f"name: R, when: {{{when}}}, requireAfter: {{tools: [x]}}")
    catalog = Catalog.load([path])
    results = analyze_sessions(
        catalog,
        build_session(build_call("reply")),
        build_session(build_call("mcp__shop__issue_refund"), build_shell_call("pytest; git push")),
    )
    text = describe_missing_trigger(aggregate_rules(results, catalog).rules[0])
    assert text.startswith("never applied: ")
    assert text.endswith(expected)


def test_an_uncertain_trigger_has_no_nearest_event():
    result = check_calls(
        "when: {commands: [pytest]}, maxCount: 0", build_shell_call("test -f x && pytest; true")
    )
    assert (result.status, result.nearest_event) == ("unknown", None)


def test_a_draft_is_unknown_in_a_session_without_content(protocol):
    drafts = Catalog.load([protocol])
    results = analyze_sessions(Catalog(), build_session(build_call("refund")))
    (rule,) = aggregate_rules(check_drafts(drafts, results, lambda _: None), drafts).rules
    assert (rule.sessions_unknown, rule.sessions_not_applicable) == (1, 0)


def test_redaction_removes_the_nearest_command(tmp_path):
    path = write_protocol(tmp_path, "name: R, when: {commands: [echo public]}, maxCount: 0")
    catalog = Catalog.load([path])
    (result,) = analyze_sessions(catalog, build_session(build_shell_call("echo pubkey")))
    assert "pubkey" in result.model_dump_json()
    assert "pubkey" not in redact_content(result, catalog).model_dump_json()


def test_the_command_and_the_python_api_give_the_same_differences(protocol, tmp_path):
    logs = write_refund_logs(tmp_path, passed_count=12, violated_count=8)
    report = cognition_protocols.analyze(logs, protocol_files=protocol).rules()
    output = run_cli("rules", "report", logs, "--protocol", protocol, "--format", "json")
    assert json.loads(output.stdout) == report.model_dump(mode="json")
    reward, dollars = report.rules[0].comparisons
    assert (reward.baseline.mean, reward.candidate.mean, reward.verdict) == (1, 0, "worse")
    assert reward.low <= reward.difference < reward.high < 0
    assert (dollars.measure, dollars.difference, dollars.verdict) == ("dollars", None, "unknown")
    table = run_cli("rules", "report", logs, "--protocol", protocol, "--lower-is-better", "reward")
    for text in ("violated in 8 of 20 sessions (40%)", "better: lower", "association, not cause"):
        assert text in table.stdout


def test_files_without_a_protocol_are_refused(tmp_path):
    output = run_cli("rules", "report", write_refund_logs(tmp_path, 1, 0))
    assert (output.returncode, "add --protocol FILE" in output.stderr) == (2, True)


@pytest.mark.slow
async def test_http_and_mcp_serve_the_report_without_content(protocol, tmp_path):
    logs = write_refund_logs(tmp_path, passed_count=1, violated_count=2)
    with run_server(logs, content=False, options={"protocol_files": [protocol]}) as server:
        (rule,) = server.json("/api/v1/rules")["rules"]
        async with connect_client(server) as client:
            assert (await call_tool_checked(client, "list_rules"))["rules"] == [rule]
    assert (rule["sessionsPassed"], rule["sessionsViolated"]) == (1, 2)
    assert {item["message"] for item in rule["violationGroups"][0]["examples"]} == {"(withheld)"}


def test_a_draft_is_checked_on_stored_sessions_and_writes_nothing(graph, protocol, tmp_path):
    def report_rules(*arguments):
        output = run_cli("rules", "report", "--format", "json", *arguments, env=graph.env)
        assert output.returncode == 0, output.stderr
        return json.loads(output.stdout)["rules"]

    async def analyze_stored_sessions():
        pipeline = Pipeline(Catalog.load([protocol]), JudgeService(None))
        async with GraphStore(graph.settings) as store:
            for session_id in ("s000", "s001", "s002"):
                await pipeline.run(store, session_id)

    graph.clear()
    assert run_cli("load", write_refund_logs(tmp_path, 1, 2), env=graph.env).returncode == 0
    asyncio.run(analyze_stored_sessions())
    stored = report_rules()
    assert [(rule["name"], rule["sessionsViolated"]) for rule in stored] == [("LookedUp", 2)]
    assert stored[0]["comparisons"][0]["difference"] == -1

    query = "MATCH (n) RETURN properties(n) AS node ORDER BY elementId(n)"
    nodes = graph.query(query)
    write_protocol(tmp_path, "name: NoLookup, when: {tools: [get_order]}, maxCount: 0")
    (draft,) = report_rules("--protocol", protocol)
    assert (draft["name"], draft["sessionsViolated"]) == ("NoLookup", 1)
    assert draft["comparisons"][0]["difference"] == 1
    assert "No rule was found in 3 sessions" in run_cli("rules", "suggest", env=graph.env).stderr
    assert graph.query(query) == nodes
