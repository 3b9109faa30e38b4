import random

import numpy as np
import pytest
from scipy import stats

from cognition_protocols.base.errors import InputError
from cognition_protocols.results.comparison.inference import IndependentEstimate, PairedEstimate
from cognition_protocols.results.comparison.model import parse_min_effect
from cognition_protocols.results.model import Failure, ProtocolResult
from cognition_protocols.sandbox.examples import Scenario, generate_session
from cognition_protocols.session import parse_context
from tests.comparison.builders import (
    build_run,
    build_session_result,
    build_shifted_groups,
    compare_sessions,
)
from tests.support.protocols import make_pipeline


def compare_measure(sessions, measure="tokens", **options):
    (comparison,) = compare_sessions(sessions, measure, **options).comparisons
    return comparison


@pytest.mark.parametrize(
    ("count", "shift", "verdict"),
    [
        (40, 400, "worse"),
        (40, -400, "better"),
        (40, 10, "no-difference"),
        (40, 110, "unknown"),
        (8, 10, "unknown"),
        (4, 4000, "unknown"),
        (1, 4000, "unknown"),
    ],
)
def test_verdicts(count, shift, verdict):
    comparison = compare_measure(build_shifted_groups(count, shift))
    assert (comparison.verdict, comparison.difference) == (verdict, shift)
    assert (
        (comparison.sessions_needed or 0) > count
        if verdict == "unknown"
        else not comparison.sessions_needed
    )
    assert (
        comparison.low < shift < comparison.high
        if count >= 5
        else comparison.low is comparison.high is None
    )


def test_sessions_needed_is_a_sufficient_sample_size():
    small_sample = compare_measure(build_shifted_groups(10, 200))
    assert small_sample.verdict == "unknown"
    assert (
        compare_measure(build_shifted_groups(small_sample.sessions_needed, 200)).verdict == "worse"
    )


def test_normal_samples_approximate_the_t_test():
    generator = np.random.default_rng(0)
    first, second = generator.normal(0, 1, 300), generator.normal(0.2, 2, 300)
    for estimate, reference in [
        (IndependentEstimate(first, second), stats.ttest_ind(second, first, equal_var=False)),
        (PairedEstimate(first, second), stats.ttest_rel(second, first)),
    ]:
        assert estimate.compute_interval() == pytest.approx(
            tuple(reference.confidence_interval()), abs=0.04
        )
        assert estimate.compute_p_value() == pytest.approx(reference.pvalue)


def test_the_order_of_the_sessions_changes_nothing():
    sessions = build_shifted_groups(30, 170)
    assert compare_sessions(random.Random(0).sample(sessions, 60)) == compare_sessions(sessions)


def test_multiple_comparisons_raise_the_significance_threshold():
    sessions = build_shifted_groups(40, 150)
    assert compare_measure(sessions).verdict == "worse"
    others = [item for name in "cdefgh" for item in build_shifted_groups(40, 0, (name,))]
    comparison = compare_sessions(sessions + others, "tokens").comparisons[0]
    assert (comparison.group, comparison.verdict, comparison.low > 0) == ("b", "unknown", True)


def test_pairing_detects_a_change_hidden_by_task_variance():
    sessions = [
        build_session_result(group, 500 * task + group_index * (400 + task % 5 * 9), task=task)
        for group_index, group in enumerate("ab")
        for task in range(1, 21)
    ]
    assert compare_measure(sessions).verdict != "worse"
    assert compare_measure(sessions, pair_by="task").verdict == "worse"


def test_repeats_of_a_task_count_once_and_unpaired_runs_are_excluded():
    sessions = [build_session_result("a", tokens, task=1) for tokens in (10, 20, 30)]
    sessions += [
        build_session_result("b", 50, task=1),
        build_session_result("b", 9000, task=2),
        build_session_result("b", 9000),
    ]
    report = compare_sessions(sessions, "tokens", pair_by="task")
    (comparison,) = report.comparisons
    assert (comparison.baseline.n, comparison.difference, comparison.candidate.left_out) == (
        1,
        30,
        2,
    )
    assert "0 of 3 sessions of a and 2 of 3 of b are left out" in report.warnings[0]


def build_outcome_sessions(group, committed, settled, stalled):
    runs = [build_run(ConcordCommitted=1, ConcordRounds=2)] * committed
    runs += [build_run(ConcordCommitted=0, ConcordRounds=2)] * settled
    runs += [build_run(finished=False, ConcordCommitted=None, ConcordRounds=None)] * stalled
    return [build_session_result(group, 1000, item) for item in runs]


def test_a_yes_or_no_outcome_counts_the_runs_that_stalled():
    # Of the finished runs, 95% and 83% committed.
    report = compare_sessions(
        build_outcome_sessions("a", 77, 4, 19) + build_outcome_sessions("b", 78, 16, 6), "concord"
    )
    _, committed, rounds = report.comparisons
    assert (committed.baseline.mean, committed.candidate.mean) == (0.77, 0.78)
    assert (committed.baseline.n, committed.verdict) == (100, "no-difference")
    assert (rounds.baseline.left_out, rounds.candidate.left_out) == (19, 6)
    assert report.warnings == [
        "the groups differ in what is left out, which can bias concord/ConcordRounds: "
        "no value in 19 of 100 runs of a, and in 6 of 100 of b"
    ]


def build_metric_sessions(metric, group, values, stalled):
    protocol = "accord" if metric.startswith("Accord") else "concord"
    runs = [build_run(protocol, **{metric: value}) for value in values]
    runs += [build_run(protocol, finished=False, **{metric: None})] * stalled
    return [build_session_result(group, 1000, item) for item in runs]


#: Every other yes/no metric must be scored for a stalled run, or count it as no.
NON_OUTCOME_METRICS = {"ConcordScoreFair", "AccordRelayedValid"}


@pytest.mark.parametrize(
    "scenario",
    [Scenario(concord_ending="SUCCESS"), Scenario(uses_accord=True)],
    ids=["concord", "accord"],
)
def test_every_yes_or_no_outcome_has_a_value_for_a_run_that_stalled(scenario):
    full_session = generate_session("s", scenario)
    start = {"session_id": "s", "tool_spans": full_session["tool_spans"][:3]}
    result = make_pipeline().analyze(
        parse_context(start | {"agent_spans": full_session["agent_spans"][:1]})
    )
    (stalled,) = (item for item in result.protocols if item.finished is False)
    names = {item.name for item in stalled.metrics if item.unit == "boolean"}
    sessions = [result.model_copy(update={"labels": {"v": group}}) for group in "ab"]
    comparisons = compare_sessions(sessions, *names).comparisons
    assert {
        item.measure.split("/")[1] for item in comparisons if item.baseline.n
    } == names - NON_OUTCOME_METRICS


@pytest.mark.parametrize("metric", ["ConcordOutcomeSatisfied", "AccordCanonicalValid"])
def test_stalling_more_often_is_worse_although_the_finished_runs_are_as_good(metric):
    comparison = compare_measure(
        build_metric_sessions(metric, "a", [1] * 38, 2)
        + build_metric_sessions(metric, "b", [1] * 20, 20),
        metric,
    )
    assert (comparison.baseline.mean, comparison.candidate.mean, comparison.verdict) == (
        0.95,
        0.5,
        "worse",
    )


def test_a_group_that_had_no_judge_is_not_rated_by_its_stalled_runs_alone():
    metric = "ConcordOutcomeSatisfied"
    comparison = compare_measure(
        build_metric_sessions(metric, "a", [1] * 30, 10)
        + build_metric_sessions(metric, "b", [None] * 30, 10),
        metric,
    )
    assert (comparison.baseline.mean, comparison.candidate.mean, comparison.verdict) == (
        0.75,
        None,
        "unknown",
    )


def test_partly_judged_groups_warn_of_overweighted_stalled_runs():
    metric = "ConcordOutcomeSatisfied"
    sessions = [
        item for group in "ab" for item in build_metric_sessions(metric, group, [1, None] * 15, 10)
    ]
    assert compare_sessions(sessions, metric).warnings == [
        f"stalled runs weigh too much in concord/{metric} of {group}: they all count, "
        "while 15 of 30 finished runs have no value"
        for group in "ab"
    ]


def test_a_rate_whose_interval_allows_a_large_fall_is_unknown():
    comparison = compare_measure(
        build_outcome_sessions("a", 13, 7, 0) + build_outcome_sessions("b", 10, 10, 0),
        "ConcordCommitted",
    )
    assert (comparison.verdict, comparison.low < -0.4) == ("unknown", True)


def test_a_run_whose_end_is_hidden_is_no_failure():
    hidden = [build_session_result("b", 1000, build_run(finished=None, ConcordCommitted=None))] * 10
    comparison = compare_measure(build_outcome_sessions("a", 10, 0, 0) + hidden, "ConcordCommitted")
    assert (comparison.candidate.n, comparison.candidate.mean, comparison.verdict) == (
        0,
        None,
        "unknown",
    )


def test_unobservable_use_is_excluded_from_rates_and_groups():
    unseen = [
        build_session_result("b", use_seen=False),
        build_session_result("b", 1000, ProtocolResult(name="concord", agents_uncertain=["lead"])),
        build_session_result(
            "b", failures=[Failure(protocol="concord", reason="DetectorFailed", message="")]
        ),
    ]
    sessions = [build_session_result("a")] * 20 + build_outcome_sessions("b", 20, 0, 0) + unseen
    comparison = compare_measure(sessions, "activated.concord")
    assert (comparison.candidate.mean, comparison.candidate.left_out, comparison.verdict) == (
        1,
        3,
        "changed",
    )

    report = compare_sessions(sessions, by="activated.CONCORD", baseline="no")
    assert [(g.name, g.sessions) for g in report.groups] == [("false", 20), ("true", 20)]
    assert [item.measure for item in report.comparisons] == ["tokens"]
    assert "unknown for 3 sessions" in report.warnings[0]


def test_a_value_too_large_to_compute_with_is_left_out():
    sessions = [
        build_session_result(g, 1, build_run(ConcordRounds=v))
        for g in "ab"
        for v in (1, 2, 3, 4, 5, 1e300)
    ]
    comparison = compare_measure(sessions, "ConcordRounds")
    assert (comparison.baseline.mean, comparison.baseline.left_out) == (3, 1)


def test_a_requested_measure_without_values_is_unknown():
    comparison = compare_measure(build_shifted_groups(20, 0), "dollars")
    assert (comparison.verdict, comparison.difference, comparison.baseline.left_out) == (
        "unknown",
        None,
        20,
    )


def test_a_protocol_that_is_not_defined_here_keeps_the_directions_of_general_metrics():
    sessions = [
        build_session_result(group, 1000, build_run("release", Step7Tokens=value, Tact=value))
        for value, group in enumerate("ab")
    ] * 20
    report = compare_sessions(sessions, "Step7Tokens", "Tact")
    assert [item.verdict for item in report.comparisons] == ["worse", "changed"]
    assert "unknown for release/Tact" in report.warnings[0]


@pytest.mark.parametrize(
    ("names", "baseline"), [(["1.10", "1.9"], "1.9"), (["after", "before"], "before")]
)
def test_the_default_baseline(names, baseline):
    assert compare_sessions(map(build_session_result, names)).baseline == baseline


@pytest.mark.parametrize(
    ("groups", "options", "expected_message"),
    [
        ("", {}, "no session to compare"),
        ("a", {}, "only one group, v=a"),
        (range(51), {}, "more than 50 values"),
        ("ab", {"by": "version"}, "no session has the label 'version'; use v, path"),
        ("ab", {"by": "activated.concorde"}, "the known ones are accord, concord"),
        ("ab", {"baseline": "c"}, "the groups are a, b"),
        ("ab", {"pair_by": "task"}, "no session has the label 'task'"),
        ("ab", {"pair_by": "v"}, "both grouped and paired"),
    ],
)
def test_invalid_options_are_refused(groups, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        compare_sessions(map(build_session_result, groups), **options)


def test_refuses_a_misspelt_measure():
    with pytest.raises(InputError, match="did you mean 'ConcordRounds'"):
        compare_sessions(build_shifted_groups(1, 0), "ConcordRound")


@pytest.mark.parametrize(
    ("factor", "options", "expected"),
    [
        (1.01, {}, "no-difference"),
        (0.99, {}, "no-difference"),
        (1.01, {"min_effect": 0}, "worse"),
        (1.05, {}, "worse"),
        (1.05, {"min_effect": 0.1}, "no-difference"),
    ],
)
def test_an_interval_within_the_minimum_effect_is_no_difference(factor, options, expected):
    sessions = [
        build_session_result(group, round((10_000 + task * 137) * scale), task=task)
        for group, scale in (("a", 1), ("b", factor))
        for task in range(60)
    ]
    (tokens,) = compare_sessions(sessions, "tokens", pair_by="task", **options).comparisons
    assert (tokens.verdict, tokens.p_value < 0.001) == (expected, True)


@pytest.mark.parametrize("value", ["5", "1", "100%", "-1%", "nan", "sNaN", "", "%", "1e999999999"])
def test_an_invalid_minimum_effect_is_refused(value):
    with pytest.raises(InputError, match="invalid min-effect"):
        parse_min_effect(value)
