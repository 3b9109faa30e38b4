"""The rules in the README and in the skill that teaches an agent to write rules."""

import re
import shlex

import yaml

from cognition_protocols.protocols.declared import read_definitions
from tests.support.command import ROOT, run_cli
from tests.support.rules import build_call, build_session, build_shell_call, check_rule

SKILL = ROOT / "examples" / "skills" / "write-rules" / "SKILL.md"


def test_the_rules_of_the_skill_load_and_find_violations(tmp_path):
    text, path = SKILL.read_text(), tmp_path / "rules.yaml"
    assert yaml.safe_load(text.split("---\n")[1])["name"] == SKILL.parent.name
    path.write_text(re.search(r"(?s)```yaml\n(.*?)```", text)[1])
    session = build_session(
        build_shell_call("pytest && git push -f"),
        build_call("request_approval", {"version": "1.0"}, {"approved": True}),
        build_call("publish", {"version": "2.0"}),
    )
    rules = read_definitions(path)[0].spec.rules
    statuses = [check_rule(rule, session).result.status for rule in rules]
    assert statuses == ["passed", "violated", "passed", "violated", "unknown"]


def test_the_readme_opens_with_a_real_rule_and_its_violation():
    readme = (ROOT / "README.md").read_text()
    (rule,) = yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", readme)[1])
    command, expected = re.search(r"(?s)```text\n\$ \S+ (.*?)\n\.\.\.\n(.*?)```", readme).groups()
    arguments = shlex.split(command)
    stated_rule = read_definitions(ROOT / arguments[-1])[0].spec.rules[0]
    assert stated_rule.model_dump(exclude={"description"}) == rule
    assert expected in run_cli(*arguments).stdout
