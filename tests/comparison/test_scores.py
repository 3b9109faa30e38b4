import pytest

from cognition_protocols.base.errors import InputError
from cognition_protocols.report.comparison import iter_sections
from tests.comparison.builders import build_run, build_session_result, compare_sessions


@pytest.fixture
def sessions():
    scored = [
        build_session_result(
            group,
            1000,
            build_run("p", **{f"Metric{number}": index for number in range(9)}),
            scores={"reward": index < passed_count, "edits": index % 5 + extra_edits},
        )
        for group, passed_count, extra_edits in (("a", 30, 0), ("b", 10, 3))
        for index in range(40)
    ]
    return [*scored, build_session_result("b")]


def test_scores_come_first_and_a_missing_score_is_not_zero(sessions):
    (section,) = iter_sections(compare_sessions(sessions))
    reward, edits = section.comparisons[:2]

    assert (reward.measure, reward.unit, reward.verdict) == ("score.reward", "boolean", "worse")
    assert (reward.baseline.mean, reward.candidate.mean) == (0.75, 0.25)
    assert reward.candidate.left_out == 1
    assert (edits.measure, edits.unit, edits.verdict) == ("score.edits", "score", "better")


def test_lower_is_better_inverts_the_verdict(sessions):
    report = compare_sessions(sessions, "score.edits", lower_is_better=["edits"])

    assert [(row.difference, row.verdict) for row in report.comparisons] == [(3, "worse")]


def test_unknown_score_is_refused(sessions):
    with pytest.raises(InputError, match=r"did you mean 'score\.reward'"):
        compare_sessions(sessions, "score.rewards")
    with pytest.raises(InputError, match=r"no session has score\.edit"):
        compare_sessions(sessions, lower_is_better=["edit"])
