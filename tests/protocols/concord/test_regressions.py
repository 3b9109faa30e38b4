"""Regression cases whose expected values are derived from the recorded messages."""

import json

import pytest

from tests.support.concord import evaluate

FILES = [
    "concord-handle-wire-three-agents.json",
    "concord-g2-printed-budget.json",
    "concord-g2-first-message-switch-first.json",
    "concord-refused-cancel-unknown-reason-three-agents.json",
    "concord-refused-winner-not-an-id-three-agents.json",
]


@pytest.mark.parametrize("name", FILES)
def test_a_recorded_run_gives_the_expected_values(recorded_data, name):
    directory = recorded_data / "faults/protocols"
    expected = json.loads((directory / "expected.json").read_bytes())[name]["metrics"]
    result = evaluate(json.loads((directory / name).read_bytes()))
    assert {metric: result[metric] for metric in expected} == pytest.approx(expected, abs=1e-6)
