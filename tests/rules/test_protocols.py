"""Rules as part of a protocol: definitions, selectors, results, thresholds and steps."""

import json
import re
import shlex

import pytest

from cognition_protocols.analysis.expired_content import restore_findings
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import InputError
from cognition_protocols.judge import JudgeService
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared import ProtocolDefinition, read_definitions
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.redaction import redact_content
from tests.support.command import ROOT, run_cli
from tests.support.rules import build_call, build_session, build_shell_call

EXAMPLES = ROOT / "examples" / "rules"
HEADER = "apiVersion: protocols.cognition.io/v1alpha1\nkind: CognitionProtocol\nmetadata: {name: p}"
RULE = "name: R, when: {tools: [a]}"


@pytest.fixture
def write_protocol(tmp_path):
    def write_spec(spec):
        path = tmp_path / "protocol.yaml"
        path.write_text(f"{HEADER}\nspec: {{{spec}}}\n")
        return path

    return write_spec


def analyze_calls(protocol, *calls, **fields):
    return Pipeline(Catalog.load([protocol]), JudgeService(None)).analyze(
        build_session(*calls, **fields)
    )


def get_statuses(result):
    return [rule.status for protocol in result.protocols for rule in protocol.rules]


def test_the_guide_shows_the_example_and_its_output():
    guide = (ROOT / "docs/guides/rules.md").read_text()
    assert (EXAMPLES / "coding.yaml").read_text() in guide
    command, expected = re.search(r"(?s)\$ cognition-protocols (.*?)\n(.*?)```", guide).groups()
    output = run_cli(*shlex.split(command)).stdout
    assert [part for part in expected.split("...\n") if part not in output] == []


def test_the_approval_example_applies_to_selected_sessions():
    def analyze_payment(service, invoice):
        approval = build_call("ask_approver", {"invoice": invoice}, {"approved": True})
        payment = build_call("pay_invoice", {"invoice": 1, "amount": 500.5})
        resource = {"service.name": service}
        result = analyze_calls(EXAMPLES / "approval.yaml", approval, payment, resource=resource)
        return get_statuses(result)

    assert analyze_payment("billing", 1) == ["passed", "passed"]
    assert analyze_payment("billing", 2) == ["violated", "passed"]
    assert analyze_payment("support", 2) == []


@pytest.mark.parametrize(
    ("callee", "text", "expected"), [("reviewer", "See APP-1", "passed"), ("coder", "", "violated")]
)
def test_the_handover_example(callee, text, expected):
    edit = build_call("Edit", {"file_path": "src/a.py"})
    handover = build_call("Task", {"subagent_type": callee, "prompt": text or "Review it"})
    assert get_statuses(analyze_calls(EXAMPLES / "handover.yaml", edit, handover)) == [expected] * 2


@pytest.mark.parametrize(
    ("requirement", "expected"),
    [
        ("key: team, operator: In, values: [a, b]", True),
        ("key: team, operator: NotIn, values: [a]", False),
        ("key: other, operator: NotIn, values: [a]", True),
        ("key: other, operator: Exists", False),
        ("key: other, operator: DoesNotExist", True),
    ],
)
def test_match_expressions(write_protocol, requirement, expected):
    selector = f"selector: {{matchExpressions: [{{{requirement}}}]}}"
    protocol = write_protocol(f"{selector}, rules: [{{{RULE}, maxCount: 0}}]")
    result = analyze_calls(protocol, build_call("a"), labels={"team": "a"})
    assert bool(result.protocols_activated) == expected


def test_with_skill_prefixes_rules_apply_only_after_activation(write_protocol):
    protocol = write_protocol(f"skillPrefixes: [ship], rules: [{{{RULE}, maxCount: 0}}]")
    assert get_statuses(analyze_calls(protocol, build_call("a"))) == []
    load = build_call("Skill", {"skill": "ship"})
    assert get_statuses(analyze_calls(protocol, load, build_call("a"))) == ["violated"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (RULE, "exactly one of"),
        (f"{RULE}, maxCount: 1, minCount: 1", "exactly one of"),
        (f"{RULE}, maxCount: 1, since: {{tools: [b]}}", "since needs requireBefore"),
        (f"{RULE}, maxCount: 1, per: 'event.a =='", r"rules\[0\].per: .*line 1, column 11"),
        (f"{RULE}, maxCount: 1, per: evnt.a", "column 1: 'evnt' is not defined"),
        (f"{RULE}, maxCount: 1, per: event.name.lower()", "column 12: 'lower' is not defined"),
        (f"{RULE}, maxCount: 1, per: \"event.name.matches('(')\"", "invalid regular expression"),
        (f"{RULE}, requireAfter: {{tool: [b]}}", "tool: unknown key"),
        (f"{RULE}, requireAfter: {{agents: [b]}}", "at least one of tools"),
        ("name: R, when: {tools: [a], where: trigger.a}, maxCount: 0", "'trigger' is not defined"),
        ("name: RulesPassed, when: {tools: [a]}, maxCount: 0", "used by another rule or metric"),
        ("name: a b, when: {tools: [a]}, maxCount: 0", "must be a letter"),
    ],
)
def test_an_invalid_rule_is_rejected(write_protocol, rule, message):
    with pytest.raises(InputError, match=message):
        read_definitions(write_protocol(f"rules: [{{{rule}}}]"))


def test_a_definition_survives_serialization():
    for path in EXAMPLES.glob("*.yaml"):
        (definition,) = read_definitions(path)
        assert ProtocolDefinition.model_validate_json(definition.model_dump_json()) == definition


def test_a_misspelled_field_causes_a_warning(write_protocol):
    rule = "name: R, when: {tools: [a], where: event.arguments.amonut > 1}, maxCount: 0"
    protocol = write_protocol(f"rules: [{{{rule}}}]")
    result = analyze_calls(protocol, build_call("a", {"amount": 2}))
    warning = result.warnings[result.warning_codes.index("ExpressionFailed")]
    assert re.fullmatch("rule R of p: .* there is no field 'amonut'", warning)


def test_redaction_removes_paths_and_keeps_causes():
    protocol = EXAMPLES / "handover.yaml"
    result = analyze_calls(protocol, build_call("Edit", {"file_path": "src/private.py"}))
    result = SessionResult.model_validate_json(result.model_dump_json())
    assert "private" in result.model_dump_json()
    redact_content(result, Catalog())
    assert "private" not in result.model_dump_json()
    assert result.protocols[0].rules[0].violations[0].cause == "missing"


def test_results_are_restored_after_content_has_expired():
    protocol = EXAMPLES / "coding.yaml"
    previous = analyze_calls(protocol, build_shell_call("git push"))
    expired_call = build_call("Bash", result=None, input=None)
    result = analyze_calls(protocol, expired_call)
    assert get_statuses(result) == ["unknown", "unknown"]
    restored = restore_findings(result, previous, build_session(expired_call))
    assert restored["coding"].rules == previous.protocols[0].rules


@pytest.mark.parametrize(
    ("tool", "metric", "expected"), [("Edit", "R", 1), ("Edit", "RulesPassed", 1), ("Read", "R", 0)]
)
def test_a_threshold_fails_only_where_its_rule_applies(write_protocol, tool, metric, expected):
    rule = f"name: R, when: {{tools: [{tool}]}}, requireBefore: {{tools: [Read]}}"
    options = ["--protocol", write_protocol(f"rules: [{{{rule}}}]"), "--format", "json"]
    output = run_cli("analyze", EXAMPLES / "session.json", *options, "--threshold", f"{metric}>=1")
    assert output.returncode == expected
    (rule_result,) = json.loads(output.stdout)["sessions"][0]["protocols"][0]["rules"]
    assert rule_result["status"] == ("violated" if expected else "not-applicable")


@pytest.mark.parametrize(
    ("line", "exit_code", "states", "order_violations"),
    [
        ("uv run pytest && ./check.sh && git push origin", 0, ["done"] * 3, 0),
        ("./check.sh && pytest && git push", 0, ["done"] * 3, 1),
        ("pytest", 1, ["failed", "not tried", "not tried"], 0),
        ("pytest | tail", 0, ["unknown", "not tried", "not tried"], 0),
    ],
)
def test_programs_are_steps(write_protocol, line, exit_code, states, order_violations):
    protocol = write_protocol("steps: [pytest, check.sh, git push]")
    (run,) = analyze_calls(protocol, build_shell_call(line, exit_code)).protocols
    assert [step["state"] for step in run.details["steps"]] == states
    metrics = {metric.name: metric for metric in run.metrics}
    assert metrics["StepOrderViolations"].value == order_violations
