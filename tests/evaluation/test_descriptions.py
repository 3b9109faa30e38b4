"""Declared metric ranges, compared with the computed values."""

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.settings import Limits
from cognition_protocols.evaluation import Failed, Skipped
from cognition_protocols.evaluation.metrics import MetricDescription
from cognition_protocols.protocols.builtin import METRIC_SETS
from cognition_protocols.traces import read_sessions

BUILT_IN = {
    name: d for metric_set in METRIC_SETS.values() for name, d in metric_set.definitions.items()
}


@pytest.mark.parametrize(
    ("range_text", "bounds"),
    [
        ("0 or 1", (0, 1)),
        ("-1 to 2.5", (-1, 2.5)),
        ("1 or more", (1, None)),
        ("0 to 1, or more if the budget was overrun", (0, None)),
        ("0 to 1 for each agent, summed", (None, None)),
        ("", (None, None)),
    ],
)
def test_bounds_are_parsed_from_the_range_text(range_text, bounds):
    metric = MetricDescription(name="M", formula="f", range=range_text)
    assert (metric.minimum, metric.maximum) == bounds


def test_every_built_in_metric_has_a_range():
    assert [name for name, metric in BUILT_IN.items() if metric.minimum is None] == []
    share = BUILT_IN["ConcordProtocolShare"]
    assert [share.is_in_range(value) for value in (-0.1, 0, 1, 30)] == [False, True, True, False]


def test_recorded_values_are_in_range_and_an_unfinished_run_counts_as_zero(recorded_data):
    pipeline, committed, unfinished_values = (
        Pipeline.from_environment(),
        BUILT_IN["ConcordCommitted"],
        [],
    )
    paths = [
        str(path) for path in sorted((recorded_data / "faults/protocols").glob("concord-*.json"))
    ]
    for session in read_sessions(paths, Limits.load(), pytest.fail):
        (concord,) = (
            protocol for protocol in pipeline.analyze(session).protocols if protocol.activated
        )
        for outcome in concord.metrics:
            if outcome.status == "scored":
                metric = BUILT_IN[outcome.name]
                assert metric.is_in_range(outcome.value), outcome
                assert outcome.value in (0, 1) or not metric.is_boolean
            elif outcome.name == committed.name:
                unfinished_values.append(committed.get_aggregate_value(outcome, concord.finished))
    assert set(unfinished_values) == {0}


def test_unknown_and_failed_outcomes_are_excluded_from_a_rate():
    committed, skipped = BUILT_IN["ConcordCommitted"], Skipped(name="M", reason="")
    assert committed.get_aggregate_value(skipped, finished=False) == 0
    assert committed.get_aggregate_value(skipped, finished=None) is None
    assert committed.get_aggregate_value(Failed(name="M", reason=""), finished=False) is None
    assert BUILT_IN["ConcordRounds"].get_aggregate_value(skipped, finished=False) is None
