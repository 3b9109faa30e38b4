"""`rules suggest`, on made-up sessions and on recorded runs."""

from random import Random

import pytest
import yaml

from cognition_protocols.base.settings import Limits
from cognition_protocols.protocols.declared import read_definitions
from cognition_protocols.protocols.rules.mining import is_held_out, mine_rules
from cognition_protocols.results.rules import rank_rules
from cognition_protocols.traces import read_sessions
from tests.support.command import run_cli
from tests.support.rules import build_call, build_session, build_shell_call, write_refund_logs

MIN_SUPPORT = 0.8


def has_finding(suggestion):
    return any(item.verdict in ("worse", "better") for item in suggestion.comparisons)


def build_sessions(build_calls, count=40):
    sessions = []
    for index in range(count):
        sessions.append(build_session(*build_calls(f"s{index}")))
        sessions[-1].id = f"s{index}"
    return sessions


def mine_constraints(sessions):
    mined = mine_rules(sessions, MIN_SUPPORT)
    return [item.rule.model_dump(exclude={"name", "description"}) for item in mined]


def test_equal_arguments_alternatives_and_counts_are_found():
    def build_calls(key):
        return [
            build_call(f"sign_in_with_{'token' if key[-1] in '02468' else 'password'}"),
            *(build_call("get_order", {"id": f"{key}-{n}", "in": 1}) for n in range(3)),
            *(build_call("refund", {"order": f"{key}-{n}", "in": 1}) for n in range(2)),
        ]

    rules = mine_constraints(build_sessions(build_calls))
    where = "event.arguments.id == trigger.arguments.order"
    for expected in (
        f"when: {{tools: [refund]}}, requireBefore: {{tools: [get_order], where: {where}}}",
        "when: {tools: [get_order, refund]}, requireBefore: {tools: [sign_in_with_*]}",
        "when: {tools: [refund]}, maxCount: 1, per: event.arguments.order",
    ):
        assert yaml.safe_load(f"{{{expected}}}") in rules


def test_a_command_that_always_follows_the_last_write_gets_since():
    def build_calls(key):
        write = build_call("Write", {"file_path": f"{key}.py", "content": ""})
        return [write, build_shell_call("ls; uv run pytest -q"), build_shell_call("git push")]

    rules = mine_constraints(build_sessions(build_calls))
    assert {
        "when": {"commands": ["git push"]},
        "requireBefore": {"commands": ["pytest"]},
        "since": {"writes": ["*"]},
    } in rules
    assert "Bash" not in str(rules)


def test_a_habit_that_held_out_sessions_lack_is_dropped():
    def build_calls(key, is_habit):
        return [build_call(name) for name in (("lock", "edit") if is_habit else ("edit", "lock"))]

    assert "requireBefore" in str(mine_constraints(build_sessions(lambda k: build_calls(k, True))))
    sessions = build_sessions(lambda key: build_calls(key, not is_held_out(key)))
    assert "require" not in str(mine_constraints(sessions))


def test_random_orders_give_no_rule():
    random, names = Random(1), ["search"] * 20 + ["open", "open", "close", "close"]
    sessions = build_sessions(lambda _: map(build_call, random.sample(names, len(names))), 60)
    assert mine_constraints(sessions) == []


def test_the_output_is_a_protocol_with_its_support_and_score_in_comments(tmp_path):
    logs, path = write_refund_logs(tmp_path, 72, 8), tmp_path / "suggested.yaml"
    assert run_cli("rules", "suggest", logs, "-o", path).returncode == 0
    first = read_definitions(path)[0].spec.rules[0]
    assert (first.when.tools, first.require_before.tools) == (["refund"], ["get_order"])
    assert "held out (" in path.read_text()
    assert "# score.reward is worse when it is violated: 0% against 100%" in path.read_text()


def test_too_few_sessions_give_a_message_and_no_output(tmp_path):
    output = run_cli("rules", "suggest", write_refund_logs(tmp_path, 3, 0))
    assert (output.returncode, output.stdout) == (0, "")
    assert "No rule was found in 3 sessions" in output.stderr


@pytest.mark.slow
def test_tau_bench_retail(recorded_data):
    path = recorded_data.parent / "cases" / "rules" / "tau-retail-gpt-4o.jsonl.gz"
    sessions = list(read_sessions([str(path)], Limits.load(), pytest.fail))
    mined, scores = mine_rules(sessions, MIN_SUPPORT), [session.scores for session in sessions]
    ranked = rank_rules(mined, scores)
    assert len(ranked) <= 16
    assert has_finding(ranked[0])

    lookup, login = (
        next(
            item.mined
            for item in ranked[:6]
            if item.mined.rule.model_dump().get("requireBefore") == matcher
        )
        for matcher in (
            {
                "tools": ["get_order_details"],
                "where": "event.arguments.order_id == trigger.arguments.order_id",
            },
            {"tools": ["find_user_id_by_*"]},
        )
    )
    changes = {"cancel_pending_order", "modify_pending_order_items", "return_delivered_order_items"}
    for rule, training, held_out in (lookup, login):
        assert changes <= set(rule.when.tools)
        assert held_out.applied_count > 80
        assert min(training.share, held_out.share) > 0.98

    # The family-wise error rate is 5%, so a few shuffles may have a finding.
    shuffles = (Random(seed).sample(scores, len(scores)) for seed in range(20))
    findings = [any(map(has_finding, rank_rules(mined, s))) for s in shuffles]
    assert sum(findings) <= 1
