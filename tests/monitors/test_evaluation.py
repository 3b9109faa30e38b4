"""The evaluation of monitors, on synthetic session results."""

from datetime import UTC, datetime, timedelta

import pytest

from cognition_protocols.base.errors import GraphUnavailable
from cognition_protocols.evaluation import Skipped
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.model import Counts
from cognition_protocols.results.monitors.evaluator import MonitorEvaluator
from cognition_protocols.results.monitors.scan import evaluate_monitor
from cognition_protocols.results.monitors.spec import MonitorSpec
from cognition_protocols.results.summary import SessionSummary
from tests.comparison.builders import (
    build_run,
    build_session_result,
    build_shifted_groups,
    compare_sessions,
)
from tests.support.command import ROOT

NOW = datetime(2026, 12, 1, tzinfo=UTC)
RULE = "approval/LargePaymentApproved"
CATALOG = Catalog.load([ROOT / "examples/rules/approval.yaml"])
BY_VERSION = {"by": "v", "baseline": "a"}


def evaluate_sessions(sessions, *objectives, **spec):
    """Name the sessions s0, s1 and so on, from oldest to newest, and add the newest first."""
    evaluator = MonitorEvaluator(MonitorSpec(objectives=objectives, **spec), CATALOG)
    for index, session in reversed(list(enumerate(sessions))):
        fields = {"session_id": f"s{index}", "start_time": NOW + timedelta(seconds=index)}
        evaluator.add(SessionSummary.from_result(session.model_copy(update=fields)))
    return evaluator.build_result()


def build_rule_sessions(passed=0, violated=0, not_applicable=0, unknown=0, unselected=0):
    runs = [build_run("approval", LargePaymentApproved=1)] * passed
    runs += [build_run("approval", LargePaymentApproved=0)] * violated
    for code, count in (("NotApplicable", not_applicable), ("NotRecorded", unknown)):
        run = build_run("approval")
        run.metrics = [Skipped(name="LargePaymentApproved", reason="made up", code=code)]
        runs += [run] * count
    sessions = [build_session_result("a", 1000, run) for run in runs]
    return sessions + [build_session_result("a")] * unselected


@pytest.mark.parametrize(
    ("minimum", "counts", "expected"),
    [
        (1, {"passed": 20}, ("True", "ObjectiveMet")),
        (1, {"passed": 19}, ("Unknown", "TooFewSessions")),
        (1, {"violated": 19}, ("Unknown", "TooFewSessions")),
        (1, {}, ("Unknown", "TooFewSessions")),
        (1, {"passed": 999, "violated": 1}, ("False", "ObjectiveNotMet")),
        (1, {"passed": 2, "not_applicable": 98}, ("True", "ObjectiveMet")),
        (1, {"violated": 1, "not_applicable": 99}, ("False", "ObjectiveNotMet")),
        (1, {"not_applicable": 100}, ("Unknown", "TooFewSessions")),
        (1, {"passed": 2, "unselected": 98}, ("Unknown", "TooFewSessions")),
        (1, {"passed": 27, "unknown": 3}, ("True", "ObjectiveMet")),
        (1, {"passed": 26, "unknown": 4}, ("Unknown", "TooManyUnknown")),
        (1, {"violated": 1, "unknown": 99}, ("False", "ObjectiveNotMet")),
        (0.8, {"passed": 16, "violated": 4}, ("True", "ObjectiveMet")),
        (0.8, {"passed": 15, "violated": 5}, ("False", "ObjectiveNotMet")),
        (0.8, {"violated": 2, "not_applicable": 98}, ("Unknown", "TooFewSessions")),
        (0.8, {"violated": 20, "unknown": 80}, ("Unknown", "TooManyUnknown")),
        (0.8, {"violated": 21, "unknown": 79}, ("False", "ObjectiveNotMet")),
        (0.99, {"passed": 48, "violated": 2, "unknown": 50}, ("False", "ObjectiveNotMet")),
        (0.99, {"passed": 2, "violated": 1, "unknown": 97}, ("Unknown", "TooManyUnknown")),
        (0.99, {"violated": 2, "unknown": 98}, ("False", "ObjectiveNotMet")),
        (0.99, {"violated": 2, "unknown": 8, "unselected": 90}, ("Unknown", "TooManyUnknown")),
        (80, {"passed": 20}, ("Unknown", "InvalidSpec")),
    ],
)
def test_rule_objective_status(minimum, counts, expected):
    result = evaluate_sessions(build_rule_sessions(**counts), {"measure": RULE, "min": minimum})
    assert (result.passed, result.reason) == expected


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ({"measure": "tokens", "max": 499}, "False"),
        ({"measure": "tokens", "max": 500}, "Unknown"),
        ({"measure": "tokens", "min": 10**6}, "Unknown"),
        ({"measure": "score.rating", "min": 0.9}, "Unknown"),
    ],
)
def test_only_the_range_of_a_measure_limits_its_unknown_values(objective, expected):
    known = build_session_result("a", 1000, scores={"rating": 0})
    unknown = known.model_copy(update={"counts": Counts(), "scores": {}})
    assert evaluate_sessions([known, unknown] * 20, objective).passed == expected


def test_objective_has_its_interval_counts_and_newest_offending_sessions():
    sessions = build_rule_sessions(
        passed=88, violated=12, not_applicable=5, unknown=3, unselected=2
    )
    result = evaluate_sessions(sessions, {"measure": "LargePaymentApproved", "min": 0.9})

    (objective,) = result.objectives
    assert result.message == "LargePaymentApproved is 0.88 in 100 sessions, below min 0.9"
    assert (objective.count, objective.unknown_count, objective.not_applicable_count) == (100, 3, 7)
    # Wilson's interval with continuity correction, for 88 of 100.
    assert (objective.low, objective.high) == pytest.approx((0.796, 0.934), abs=0.001)
    assert objective.offending_sessions == [f"s{index}" for index in range(99, 89, -1)]


def test_mean_equal_to_both_bounds_passes():
    sessions = [build_session_result("a", scores={"resolved": 0.1})] * 30
    objective = {"measure": "score.resolved", "min": 0.1, "max": 0.1}
    assert evaluate_sessions(sessions, objective).passed == "True"


def test_message_does_not_round_a_mean_to_its_bound():
    sessions = [build_session_result("a", tokens) for tokens in [1000] * 19 + [1001]]
    result = evaluate_sessions(sessions, {"measure": "tokens", "max": 1000})
    assert result.message == "tokens is 1000.05 in 20 sessions, above max 1000"
    assert result.objectives[0].offending_sessions == ["s19"]


@pytest.mark.parametrize("measure", ["dollars", "score.resolved"])
def test_measure_without_values_is_unknown_even_if_unknown_values_are_allowed(measure):
    sessions, objective = [build_session_result("a")] * 30, {"measure": measure, "max": 1}
    assert evaluate_sessions(sessions, objective).reason == "TooManyUnknown"
    assert evaluate_sessions(sessions, objective | {"maxUnknown": 1}).reason == "TooFewSessions"


def test_unfinished_runs_count_as_in_compare():
    runs = [build_run(ConcordWorstOffAboveTau=1), build_run(finished=False)] * 10
    sessions = [build_session_result("a", 1000, run) for run in runs]
    result = evaluate_sessions(sessions, {"measure": "ConcordWorstOffAboveTau", "min": 0.9})
    assert (result.passed, result.objectives[0].value) == ("False", 0.5)


@pytest.mark.parametrize(
    ("measure", "spec", "expected"),
    [
        (RULE.lower(), {}, ["LargePaymentApproved"]),
        ("ConcordWorstOffAboveTau", {}, ["ConcordReachedEnd", "ConcordWorstOffAboveTau"]),
        ("deleted/NoRefund", {}, None),
        (RULE, {"compare": BY_VERSION}, None),
    ],
)
def test_required_metrics(measure, spec, expected):
    spec = MonitorSpec(objectives=[{"measure": measure, "min": 1}], **spec)
    assert MonitorEvaluator(spec, CATALOG).list_required_metrics() == expected


def test_stale_results_are_left_out_with_a_count():
    sessions = [build_session_result("a")] * 20 + [build_session_result("a", 10**6, stale=True)] * 3
    result = evaluate_sessions(sessions, {"measure": "tokens", "max": 1000})
    assert (result.passed, result.session_count, result.stale_count) == ("True", 20, 3)
    assert result.message.endswith("3 stale sessions left out")


@pytest.mark.parametrize("measure", ["deleted/NoRefund", "deleted/activated"])
def test_sessions_analysed_after_a_protocol_was_deleted_are_unknown(measure):
    objective, run = {"measure": measure, "min": 0.2}, build_run("deleted", NoRefund=1)
    run.revision = "r1"
    checked = [build_session_result("a", 1000, run, revisions={"deleted": "r1"})] * 20
    unused = [build_session_result("a", revisions={"deleted": "r1"})] * 30
    assert evaluate_sessions(checked + unused, objective).passed == "True"

    result = evaluate_sessions(checked + [build_session_result("a")] * 30, objective)
    assert (result.reason, result.objectives[0].unknown_count) == ("TooManyUnknown", 30)


def test_match_expressions_read_mixed_labels():
    sessions = [build_session_result(group) for group in ("a", "b", None)]
    sessions.append(build_session_result(None, mixed_labels={"v": ["a", "b"]}))
    selector = {"matchExpressions": [{"key": "v", "operator": "NotIn", "values": ["a"]}]}
    result = evaluate_sessions(sessions, {"measure": "tokens", "max": 1}, selector=selector)
    assert result.session_count == 2


@pytest.mark.parametrize(
    ("measure", "message"), [("dolars", "did you mean 'dollars'"), ("concord", "ambiguous")]
)
def test_invalid_measure_does_not_hide_a_failed_objective(measure, message):
    sessions, invalid = [build_session_result("a")] * 20, {"measure": measure, "max": 1}
    assert evaluate_sessions([], invalid).reason == "InvalidSpec"
    result = evaluate_sessions(sessions, invalid, {"measure": "tokens", "max": 1})
    assert result.passed == "False"
    assert message in result.spec_error


@pytest.mark.parametrize(
    ("sessions", "expected"),
    [
        (build_shifted_groups(50, 500), ("False", "Worse")),
        (build_shifted_groups(50, -500), ("True", "NotWorse")),
        (build_shifted_groups(50, 0), ("True", "NotWorse")),
        (build_shifted_groups(50, 500)[:60], ("Unknown", "TooFewSessions")),
        (build_shifted_groups(50, 0, "a"), ("Unknown", "NotComparable")),
        (build_shifted_groups(50, 0, "bc"), ("Unknown", "NotComparable")),
        ([build_session_result(v, None) for v in "ab" * 30], ("Unknown", "NotComparable")),
    ],
)
def test_comparison_status(sessions, expected):
    result = evaluate_sessions(sessions, compare=BY_VERSION)
    assert (result.passed, result.reason) == expected


@pytest.mark.parametrize("measures", [["score.resolved"], ["score.resolved", "tokens"]])
@pytest.mark.parametrize(("scored_count", "expected"), [(19, "Unknown"), (20, "True")])
def test_compared_measure_needs_min_sessions_values(measures, scored_count, expected):
    sessions = build_shifted_groups(50, 0)
    for index, session in enumerate(sessions[: 50 + scored_count]):
        session.scores = {"resolved": index % 2}
    result = evaluate_sessions(sessions, compare=BY_VERSION | {"measures": measures})
    assert result.passed == expected


def test_comparison_needs_more_evidence_than_a_single_test():
    sessions = build_shifted_groups(50, 160)
    assert compare_sessions(sessions, "tokens").comparisons[0].verdict == "worse"
    assert evaluate_sessions(sessions, compare=BY_VERSION).passed == "True"


def test_score_with_only_a_maximum_is_better_when_lower():
    sessions = [build_session_result(v, scores={"escalated": v == "b"}) for v in "ab" * 30]
    result = evaluate_sessions(
        sessions, {"measure": "score.escalated", "max": 1}, compare=BY_VERSION
    )
    assert [(row.measure, row.group) for row in result.comparison.regressions] == [
        ("score.escalated", "b")
    ]


def test_too_many_groups_leave_objectives_complete():
    sessions = [build_session_result(group) for group in range(60)]
    result = evaluate_sessions(sessions, {"measure": "tokens", "max": 1000}, compare={"by": "v"})
    assert (result.reason, result.objectives[0].count) == ("NotComparable", 60)


async def test_outage_during_the_scan_is_unknown():
    async def scan(diagnostics, add, metrics):
        add(SessionSummary.from_result(build_session_result("a")))
        raise GraphUnavailable("made up")

    spec = MonitorSpec(min_sessions=1, objectives=[{"measure": "tokens", "max": 1000}])
    result = await evaluate_monitor(spec, CATALOG, scan, NOW)
    assert (result.passed, result.reason, result.objectives) == ("Unknown", "GraphUnavailable", [])
