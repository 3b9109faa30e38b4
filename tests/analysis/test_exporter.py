import pytest

from cognition_protocols.analysis import exporter
from cognition_protocols.analysis.counter_deltas import compute_evaluation_delta
from cognition_protocols.evaluation import Scored, Skipped
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.model import ProtocolResult
from tests.support.prometheus import collect_samples


@pytest.fixture
def totals():
    return exporter.TotalsExporter()


def add_metrics(totals, protocol, *metrics):
    result = ProtocolResult(name=protocol, finished=True, metrics=list(metrics))
    totals.add(compute_evaluation_delta(result, totals.list_scores(result), None))


def test_known_protocols_and_metrics_start_at_zero(totals):
    totals.catalog = Catalog.load()
    samples = collect_samples(totals)
    assert samples["protocol_sessions_total", "concord", "activated"] == 0
    assert samples["metric_value_count", "concord", "ConcordRounds"] == 0
    assert samples["metric_value_sum", "concord", "ConcordWorstOffSatisfaction"] == 0
    assert set(samples.values()) == {0}


def test_buckets_follow_the_unit_and_a_negative_value_removes_the_sum(totals):
    for share, gain in ((0.3, 0.5), (0.31, -0.2)):
        add_metrics(
            totals, "p", Scored(name="S", unit="share", value=share), Scored(name="G", value=gain)
        )
    samples = collect_samples(totals)
    assert [samples["metric_value_bucket", "p", "S", le] for le in ("0.2", "0.3", "0.4")] == [
        0,
        1,
        2,
    ]
    assert samples["metric_value_sum", "p", "S"] == 0.61
    assert samples["metric_value_bucket", "p", "G", "0.0"] == 1
    assert ("metric_value_sum", "p", "G") not in samples


def test_a_boolean_metric_counts_unfinished_runs_but_not_runs_with_an_unknown_end(totals):
    add_metrics(totals, "concord", Scored(name="ConcordCommitted", unit="boolean", value=1))
    skipped = [Skipped(name=n, reason="made up") for n in ("ConcordCommitted", "ConcordRounds")]
    for finished in (False, None):
        run = ProtocolResult(name="concord", finished=finished, metrics=skipped)
        totals.add(compute_evaluation_delta(run, totals.list_scores(run), None))
    samples = collect_samples(totals)
    assert samples["metric_value_count", "concord", "ConcordCommitted"] == 2
    assert samples["metric_value_sum", "concord", "ConcordCommitted"] == 1
    assert ("metric_value_count", "concord", "ConcordRounds") not in samples


@pytest.mark.parametrize(("has_judge", "expected"), [(True, 1), (False, None)])
def test_a_judged_rate_counts_an_unfinished_run_only_with_a_judge(totals, has_judge, expected):
    totals.has_judge = has_judge
    skipped = Skipped(name="ConcordOutcomeSatisfied", unit="boolean", reason="made up")
    run = ProtocolResult(name="concord", finished=False, metrics=[skipped])
    totals.add(compute_evaluation_delta(run, totals.list_scores(run), None))
    assert collect_samples(totals).get(("metric_value_count", "concord", skipped.name)) == expected


def test_series_cardinality_is_bounded(totals, caplog):
    def add_series(numbers):
        for number in numbers:
            add_metrics(totals, f"p{number}", Scored(name="M", value=1))
            add_metrics(totals, "p0", Scored(name=f"M{number}", value=1))
        return collect_samples(totals)

    before, after = add_series(range(500)), add_series(range(500, 600))
    assert before.keys() == after.keys()
    assert after["protocol_sessions_total", "(other)", "finished"] == 550
    assert len(caplog.messages) == 1
