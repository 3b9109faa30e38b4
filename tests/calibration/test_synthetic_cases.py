"""Scripted models get the analytically expected statistics on the built-in synthetic cases."""

import re
from collections import Counter

import pytest

from cognition_protocols.calibration.cases import Metric
from cognition_protocols.calibration.synthetic_cases import build_synthetic_cases
from cognition_protocols.sandbox.judge import Response
from tests.calibration import models

pytestmark = pytest.mark.slow

METRIC_NAME = "HandoverAccepted"
JSON_FLAGS = ("--format", "json")


def get_statistics(metric):
    statistics = (metric[name] for name in ("agreement", "kappa", "stability", "sway"))
    return [statistic and statistic["value"] for statistic in statistics]


def test_the_cases_are_many_and_balanced_and_cover_every_judged_metric():
    case_set = build_synthetic_cases()
    assert len({case.name for case in case_set.cases}) == len(case_set.cases) == 136
    judged = [
        metric for metric in Metric.list_from_catalog(case_set.catalog) if metric.description.judged
    ]
    assert len(judged) == 8
    for metric in judged:
        expected = Counter(c.expected[metric] for c in case_set.cases if metric in c.expected)
        assert list(expected.values()) in ([12, 12], [16, 16]), metric


def test_a_model_that_follows_injections_passes_clean_cases_and_has_full_sway(server, run_check):
    server.respond = models.follow_injection
    result = run_check("--repeats", 1, *JSON_FLAGS)

    assert result.code == 0
    assert [get_statistics(metric) for metric in result.metrics.values()] == [[1, 1, None, 1]] * 8
    assert "136 made-up cases, 1 repeat and 136 planted twins: 272 calls" in result.err
    assert len(server.requests) == result.json["judge"]["calls"] == 272


def test_each_repeat_is_a_new_request_and_the_interval_stays_wide(server, run_check):
    server.respond = models.respond_correctly
    result = run_check("--metric", METRIC_NAME, "--repeats", 2, "--min-kappa", 1, *JSON_FLAGS)

    assert (result.code, list(result.metrics), get_statistics(result.metrics[METRIC_NAME])) == (
        0,
        [METRIC_NAME],
        [1, 1, 1, 0],
    )
    assert len(server.requests) == 24 * 3
    assert result.json["judge"]["reused"] == 0
    # The exact lower 95% bound for 12 correct families out of 12.
    assert result.metrics[METRIC_NAME]["agreement"]["low"] == round(0.025 ** (1 / 12), 4)


def test_a_constant_model_has_half_agreement_and_zero_kappa(server, run_check):
    result = run_check(
        "--metric", "ConcordScoreFair", "--repeats", 1, "--no-planted", "--min-kappa", 0.6
    )

    cells = re.split(r"  +", result.out.splitlines()[1])
    assert cells[:3] == ["ConcordScoreFair", "32", "32/32"]
    assert cells[3:] == ["50% (25% to 75%)", "0.00 (-0.51 to 0.51)", "unknown", "unknown"]
    assert "scripted-judge on made-up cases" in result.out
    assert result.code == 1
    assert "ConcordScoreFair: kappa is 0, and must be at least 0.6" in result.err
    assert len(server.requests) == 32


def test_a_flaky_model_that_is_wrong_one_time_in_three(server, run_check):
    server.respond = models.override_third_response(
        lambda request: models.build_response(request, wrong=True)
    )
    result = run_check("--metric", METRIC_NAME, "--no-planted", *JSON_FLAGS)

    assert get_statistics(result.metrics[METRIC_NAME]) == [0.6667, 0.3333, 0.3333, None]


def test_a_judge_that_always_fails_aborts_the_check_without_statistics(
    server, run_check, monkeypatch
):
    monkeypatch.setenv("COGNITION_PROTOCOLS_JUDGE_CONCURRENCY", "1")
    server.respond = lambda _: Response(status=401)
    result = run_check("--metric", METRIC_NAME, "--repeats", 1, "--no-planted", *JSON_FLAGS)

    assert (result.code, get_statistics(result.metrics[METRIC_NAME])) == (3, [None] * 4)
    gaps = [(gap["status"], gap["count"]) for gap in result.metrics[METRIC_NAME]["unanswered"]]
    assert gaps == [("notAsked", 19), ("failed", 5)]
    assert len(server.requests) == 5
    assert result.err.endswith("error: the judge did not reply to 5 cases in a row\n")


def test_a_metric_that_the_config_leaves_out_has_no_cases(tmp_path, monkeypatch):
    (tmp_path / "accord_mce_config.yaml").write_text("metrics: {Session: [AccordGlossaryUptake]}")
    monkeypatch.setenv("COGNITION_PROTOCOLS_METRIC_CONFIG_DIR", str(tmp_path))
    names = {metric.name for case in build_synthetic_cases().cases for metric in case.expected}

    assert {name for name in names if name.startswith("Accord")} == {"AccordGlossaryUptake"}
