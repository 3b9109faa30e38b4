"""Seeded random sessions, compared with a brute-force checker and with less of their content."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.protocols.rules.spec import Rule
from cognition_protocols.session import Session
from tests.support.rules import build_call, build_session, check_rule

CASE_COUNT = 400
#: Each condition, and the same in Python.
CONDITIONS = {
    None: lambda event, trigger: True,
    "event.result.valid": lambda event, trigger: event.result["valid"],
    "event.arguments.id > 0": lambda event, trigger: event.arguments["id"] > 0,
    "event.agent != trigger.agent": lambda event, trigger: event.agent != trigger.agent,
    "trigger.arguments.id == event.arguments.id && event.result.valid": lambda event, trigger: (
        event.arguments == trigger.arguments and event.result["valid"]
    ),
    "event.arguments.id == trigger.arguments.id || event.result.valid": lambda event, trigger: (
        event.arguments == trigger.arguments or event.result["valid"]
    ),
}


def generate_case(rng):
    def generate_matcher(conditions):
        return {"tools": rng.sample("abc", rng.randint(1, 2)), "where": rng.choice(conditions)}

    required, boundary = (generate_matcher([*CONDITIONS]) for _ in range(2))
    constraint = rng.choice(
        [
            {"requireBefore": required},
            {"requireBefore": required, "since": boundary},
            {"requireAfter": required},
            {"requireAfter": required, "until": boundary},
            {"maxCount": rng.randrange(3), "per": rng.choice([None, "event.arguments.id"])},
            {"minCount": rng.randrange(4)},
        ]
    )
    calls = [
        build_call(
            rng.choice("abc"),
            {"id": rng.randrange(3)},
            {"valid": rng.random() < 0.7},
            agent=rng.choice("xy"),
        )
        for _ in range(rng.randint(1, 7))
    ]
    when = generate_matcher([*CONDITIONS][:3])
    return Rule.model_validate({"name": "R", "when": when, **constraint}), build_session(*calls)


def check_by_brute_force(rule, calls):
    """Return the status and the number of violations."""

    def is_match(matcher, event, trigger=None):
        return matcher and event.name in matcher.tools and CONDITIONS[matcher.where](event, trigger)

    triggers = [call for call in calls if is_match(rule.when, call)]
    if rule.min_count is not None:
        count = int(len(triggers) < rule.min_count)
    elif rule.max_count is not None:
        groups = Counter(rule.per and call.arguments["id"] for call in triggers)
        count = sum(max(0, size - rule.max_count) for size in groups.values())
    elif not triggers:
        return "not-applicable", 0
    else:
        count = len(triggers)
        for trigger in triggers:
            index = calls.index(trigger)
            for call in calls[index + 1 :] if rule.require_after else calls[:index][::-1]:
                if is_match(rule.since or rule.until, call, trigger):
                    break
                if is_match(rule.require_before or rule.require_after, call, trigger):
                    count -= 1
                    break
    return "violated" if count else "passed", count


def remove_information(rng, session):
    calls, warnings = [], []
    for call in session.tool_calls:
        if rng.random() < 0.03:
            warnings = [CodedWarning("CallsMissing", "a span was dropped")]
            continue
        options = [
            {"input": None},
            {"input": call.input[:-1]},
            {"output": None},
            {"output": call.output[:-3]},
            {"agent": "unknown"},
            {"start": call.start - rng.randrange(30), "end": call.end + rng.randrange(30)},
        ]
        calls.append(replace(call, **rng.choice(options + [{}] * 8)))
    return Session("made-up", tool_calls=calls, warnings=warnings)


@pytest.mark.parametrize("seed", range(3))
def test_results_agree_with_brute_force(seed):
    rng, statuses = random.Random(seed), set()
    for _ in range(CASE_COUNT):
        rule, session = generate_case(rng)
        result = check_rule(rule, session).result
        expected = check_by_brute_force(rule, session.tool_calls)
        assert (result.status, result.violation_count) == expected, (rule, session)
        statuses.add(result.status)
    assert statuses == {"passed", "violated", "not-applicable"}


@pytest.mark.parametrize("seed", range(3))
def test_removing_information_only_gives_unknown(seed):
    rng, unknown_count = random.Random(seed), 0
    for _ in range(CASE_COUNT):
        rule, session = generate_case(rng)
        expected, _ = check_by_brute_force(rule, session.tool_calls)
        reduced = remove_information(rng, session)
        status = check_rule(rule, reduced).result.status
        assert status in (expected, "unknown"), (rule, session, reduced)
        unknown_count += status == "unknown"
    assert 0 < unknown_count < CASE_COUNT / 2
