import pytest

from cognition_protocols.base.errors import InputError
from cognition_protocols.results.model import SkillResult
from tests.comparison.builders import build_run, build_session_result, compare_sessions


def list_groups(sessions, by, **options):
    report = compare_sessions(sessions, by=by, **options)
    return [(group.name, group.sessions) for group in report.groups]


def build_skill_session(used, version=None):
    skills = [SkillResult(name="deploy", used=used, version=version)]
    return build_session_result("a", skills=skills, use_seen=True)


SKILL_SESSIONS = [
    *(build_skill_session(True, version) for version in ("aa", "aa", "bb", None)),
    build_skill_session(False),
    build_session_result("a", skills=[], use_seen=True),
    # Whether these used the skill is unknown.
    build_skill_session(None),
    build_session_result("a", skills=[], use_seen=False),
    build_session_result("a"),
]


def test_skill_key_excludes_sessions_whose_use_is_unknown():
    assert list_groups(SKILL_SESSIONS, "skill.deploy") == [("false", 2), ("true", 4)]
    assert list_groups(SKILL_SESSIONS, "skill.deploy", baseline="yes")[0] == ("true", 4)


def test_skill_version_key_excludes_sessions_without_a_version():
    assert list_groups(SKILL_SESSIONS, "skillVersion.deploy") == [("aa", 2), ("bb", 1)]
    with pytest.raises(InputError, match="complete loaded text of the skill 'other'"):
        list_groups(SKILL_SESSIONS, "skillVersion.other")


def test_label_takes_precedence_over_a_key_of_the_same_name():
    labelled = [build_skill_session(True), build_skill_session(True)]
    for session, value in zip(labelled, "xy", strict=True):
        session.labels["skill.deploy"] = value
    sessions = [*SKILL_SESSIONS, *labelled, *SKILL_SESSIONS]

    assert list_groups(sessions, "skill.deploy") == [("x", 1), ("y", 1)]


def test_rule_key_has_passed_as_baseline_and_hides_its_own_measures():
    sessions = [
        build_session_result("a", 1000, build_run("p", Tested=value, RulesPassed=value, Other=1))
        for value in (0, 1, 1, None)
    ]
    report = compare_sessions(sessions, by="rule.Tested")

    assert list_groups(sessions, "rule.Tested") == [("passed", 2), ("violated", 1)]
    assert [row.measure for row in report.comparisons] == ["tokens", "p/Other"]
    assert "rule.Tested is unknown or not applicable for 1 session" in report.warnings[0]
    with pytest.raises(InputError, match="no session passed or violated the rule 'Typo'"):
        list_groups(sessions, "rule.Typo")


def test_rule_of_two_protocols_must_be_qualified():
    sessions = [
        build_session_result("a", 1000, build_run("p", Tested=value), build_run("q", Tested=1))
        for value in (0, 1)
    ]

    assert list_groups(sessions, "rule.p/Tested") == [("passed", 1), ("violated", 1)]
    with pytest.raises(InputError, match="p and q both have the rule Tested"):
        list_groups(sessions, "rule.Tested")
