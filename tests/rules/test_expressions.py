"""Expressions follow the CEL specification, with or without the Python shortcut."""

import json
from itertools import product

import cel
import pytest

from cognition_protocols.activity.session_events.model import build_event
from cognition_protocols.protocols.rules.expressions import compile_expression
from tests.support.rules import build_call, check_calls

VALUES = [
    "",
    "a",
    "é",
    "éa",
    "b a\n",
    "1",
    0,
    1,
    -1,
    2**63,
    1.0,
    True,
    False,
    None,
    ["a"],
    {"x": "a"},
]


@pytest.mark.parametrize(
    "source",
    [
        "event.result",
        "event.result.x",
        "!event.result",
        r"event.result.matches('(?i)\\bA\\b')",
        r"!event.result.x.matches(r'^\w$')",
        r"event.result.matches('^\\w$')",
        "event.result == trigger.result",
        "trigger.result.x != event.result",
        "event.result < trigger.result",
        "event.result>=1",
        "event.result <= 'a'",
        '"é" == event.result',
    ],
)
def test_the_shortcut_agrees_with_the_library(source):
    shortcut, program, value_count = compile_expression(source).shortcut, cel.compile(source), 0
    for first, second in product(VALUES, repeat=2):
        context = {"event": {"result": first}, "trigger": {"result": second}}
        events = [build_event("tools", "a", "", (0, 0), 0, item) for item in context.values()]
        if (value := shortcut(*events)) is not None:
            assert repr(value) == repr(program.execute(context)), context
            value_count += 1
    assert value_count


@pytest.mark.parametrize(
    ("condition", "is_match"),
    [
        ("size(event.result.name) == 3", True),
        ("event.result.name.size() > 3", False),
        ("size(event.result.flags) == 2 && 'size(é)'.size() == 7", True),
        ("size(event.result.size) != 0", False),
        ("event.result.flags.exists(f, f.kind == 'allergy')", True),
        ("event.result.flags.exists(f, f.kind == 'other')", False),
        ("!event.result.flags.exists(f, f.kind == 'other')", False),
        ("!event.result.flags.all(f, f.kind == 'other')", True),
        ("event.result.flags.all(f, f.kind == 'allergy')", False),
        ("event.result.flags.exists(f, f.kind.matches('^\\\\w+$') && f.kind != \"')\")", True),
        (
            "[7].exists(n, event.result.flags.exists(f, size(f.kind) == n + event.result.size))",
            True,
        ),
        ("event.result.exists(key, event.result[key].startsWith('Zo'))", True),
    ],
)
def test_size_counts_code_points_and_quantifiers_skip_errors(condition, is_match, caplog):
    result = {"name": "Zoë", "size": 0, "flags": [{"note": "new"}, {"kind": "allergy"}]}
    rule = f"when: {{tools: [get], where: {json.dumps(condition)}}}, maxCount: 0"

    assert check_calls(rule, build_call("get", result=result)).trigger_count == is_match
    assert not caplog.records
