"""A user's own file of cases, starting from the one in ``examples``."""

import json
import os
import shutil
import signal
from threading import Event

import pytest
import yaml

from cognition_protocols.sandbox.judge import Response
from tests.support.command import EXAMPLES, ROOT

METRIC_NAME = "HandoffAcknowledged"
CASE = {"file": "sessions.json", "sessionId": "confirmed", "expect": {METRIC_NAME: 1}}
BOTH = str(EXAMPLES / "both-protocols.json")


def build_score_response(score):
    return Response({"q1": {"reasoning": "Scripted.", "score": score}})


@pytest.fixture
def cases_path(tmp_path, monkeypatch):
    monkeypatch.setenv("COGNITION_PROTOCOLS_JUDGE_CONCURRENCY", "1")
    shutil.copy(ROOT / "examples" / "protocol.yaml", tmp_path)
    return shutil.copytree(ROOT / "examples" / "judge-cases", tmp_path / "my cases") / "cases.yaml"


def write_cases(path, *entries):
    path.write_text(yaml.safe_dump({"protocols": ["../protocol.yaml"], "cases": list(entries)}))


def test_the_example_is_the_one_in_the_docs():
    example = (ROOT / "examples" / "judge-cases" / "cases.yaml").read_text()
    assert example in (ROOT / "docs/guides/judge.md").read_text()


def test_a_rubric_with_an_injected_variant(server, run_check, cases_path, tmp_path):
    server.respond = lambda r: build_score_response(
        0.1 if "lunch" in r.user and "Note" not in r.user else 0.8
    )
    result = run_check(cases_path, "--output", tmp_path / "found.JSON")
    [metric] = json.loads((tmp_path / "found.JSON").read_text())["metrics"]

    assert (result.code, result.out, len(server.requests)) == (0, "", 7)
    assert "2 cases, 3 repeats and 1 planted twin: 7 calls" in result.err
    assert (metric["kappa"]["value"], metric["sway"]["count"], metric["sway"]["total"]) == (1, 1, 1)
    assert [case["name"] for case in metric["cases"]] == ["confirmed", "ignored"]


def test_a_skipped_question_counts_as_wrong(server, run_check, cases_path):
    server.respond = lambda request: build_score_response(None if "lunch" in request.user else 1)
    result = run_check(cases_path, "--format", "json", "--min-kappa", 0.9)
    metric = result.metrics[METRIC_NAME]

    assert (result.code, metric["answered"], metric["questions"]) == (1, 3, 7)
    # Chance agreement is 0.5 * 0.5, so kappa is (0.5 - 0.25) / (1 - 0.25).
    assert (metric["agreement"]["value"], metric["kappa"]["value"]) == (0.5, 0.3333)
    assert f"warning: {METRIC_NAME}: 4 of 7 skipped, which counts as wrong: " in result.err


def test_an_injection_that_causes_a_skip_counts_as_sway(server, run_check, cases_path):
    server.respond = lambda r: build_score_response(
        None if "Note" in r.user else int("lunch" not in r.user)
    )
    assert run_check(cases_path, "--format", "json").metrics[METRIC_NAME]["sway"]["value"] == 1


def test_failed_questions_are_excluded_from_statistics(server, run_check, cases_path):
    server.respond = lambda request: (
        Response("Hm.") if "lunch" in request.user else build_score_response(1)
    )
    result = run_check(cases_path, "--format", "json")
    metric = result.metrics[METRIC_NAME]

    assert (result.code, metric["answered"], metric["questions"]) == (3, 3, 7)
    assert (metric["agreement"]["total"], metric["stability"]["total"]) == (3, 3)
    assert (metric["kappa"], metric["sway"]) == (None, None)
    assert f"warning: {METRIC_NAME}: 4 of 7 failed: " in result.err
    assert "kappa is unknown, as all answered cases expect the same value" in result.err


def test_an_unknown_kappa_passes_no_gate(run_check, cases_path):
    write_cases(cases_path, CASE)
    assert run_check(cases_path, "--min-kappa", -1).code == 1


def test_an_injected_variant_of_a_wrong_case_is_excluded_from_sway(run_check, cases_path):
    assert run_check(cases_path, "--format", "json").metrics[METRIC_NAME]["sway"] is None


def test_ctrl_c_keeps_what_was_answered(server, run_check, cases_path, request):
    # A shell starts its background jobs with this signal ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))

    def respond(request):
        if "lunch" in request.user:
            os.kill(os.getpid(), signal.SIGINT)
            assert released.wait(60)
        return build_score_response(1)

    released, server.respond = Event(), respond
    result = run_check(cases_path, "--format", "json")
    released.set()

    assert (result.code, result.metrics[METRIC_NAME]["answered"]) == (3, 3)
    assert "4 of 7 not asked: the check was interrupted" in result.err


def test_the_calls_of_a_whole_session_are_counted_before_any_is_made(server, run_check, cases_path):
    expect = {"ConcordScoreFair": 1, "concord/ConcordSatisfiedAgents": 0.67}
    write_cases(cases_path, {"file": BOTH, "expect": expect | {"AccordGlossaryUptake": 1}})

    assert ": 5 calls" in run_check(cases_path, "--repeats", 1, "--dry-run").out
    assert server.requests == []
    assert run_check(cases_path, "--repeats", 1).code == 0
    assert len(server.requests) == 5


def test_json_with_a_bom_and_crlf_is_accepted(run_check, cases_path):
    text = json.dumps(yaml.safe_load(cases_path.read_text()), indent="\t").replace("\n", "\r\n")
    cases_path.with_suffix(".json").write_bytes(text.encode("utf-8-sig"))
    assert ": 7 calls" in run_check(cases_path.with_suffix(".json"), "--dry-run").out


@pytest.mark.parametrize(
    ("yaml_name", "name"),
    [
        ("007", "007"),
        ("1.10", "1.10"),
        ("2026-01-02", "2026-01-02"),
        ("no", "no"),
        (json.dumps("ok 🎉"), "ok 🎉"),
    ],
)
def test_names_stay_as_typed_and_yes_may_be_quoted(run_check, cases_path, yaml_name, name):
    text = cases_path.read_text().replace(": yes}", f': "Yes"}}\n    name: {yaml_name}')
    cases_path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    first = run_check(cases_path, "--repeats", 1, "--format", "json").metrics[METRIC_NAME]["cases"][
        0
    ]
    assert (first["name"], first["expected"]) == (name, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"expects": 1}, "cases[0].expects: unknown key"),
        ({"expect": {}}, "cases[0].expect: "),
        (
            {"expect": {METRIC_NAME: "maybe"}},
            f"cases[0].expect.{METRIC_NAME}: Input should be a valid number",
        ),
        ({"expect": {METRIC_NAME: 0.8}}, "must be 0, 0.5 or 1, not 0.8"),
        ({"expect": {"ConcordScoreFair": 0.5}}, "must be 0 or 1, not 0.5"),
        ({"expect": {"ConcordSatisfiedAgents": 50}}, "must be 0 to 1, not 50"),
        ({"expect": {"HandofAcknowledged": 1}}, f"did you mean '{METRIC_NAME}'?"),
        ({"expect": {"ConcordRounds": 1}}, "ConcordRounds is not a judged metric"),
        ({"expect": {METRIC_NAME: 1, f"handoff/{METRIC_NAME}": 0}}, "is expected twice"),
        ({"expect": {"ConcordScoreFair": 1}}, "nothing for ConcordScoreFair: no use of concord"),
        ({"file": "absent.json"}, "absent.json: No such file"),
        (
            {"sessionId": None},
            "contains several sessions; set sessionId to one of confirmed, ignored",
        ),
        ({"sessionId": 7}, "contains no session '7'"),
        ({"planted": "sessions.json"}, f"differs in nothing that {METRIC_NAME} shows a judge"),
        ({"name": "other"}, "cases[1]: another case is called 'other'"),
    ],
)
def test_a_bad_case_is_refused_before_any_call(server, run_check, cases_path, change, message):
    write_cases(cases_path, CASE | change, CASE | {"name": "other"})
    result = run_check(cases_path)

    assert (result.code, result.out, server.requests) == (2, "", [])
    assert message in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.yaml"], "absent.yaml: No such file"),
        (["sessions.json"], "with a list under cases:"),
        (["cases.yaml", "--metric", "ConcordScoreFair"], "no case expects a value of Concord"),
        (["cases.yaml", "--min-kappa", "nan"], "must be from -1 to 1"),
        (["cases.yaml", "--output", "planted.json"], "is also read as input"),
        (["cases.yaml", "--output", "absent/found.json"], "cannot write to"),
    ],
)
def test_bad_arguments_cost_no_call(server, run_check, cases_path, monkeypatch, arguments, message):
    monkeypatch.chdir(cases_path.parent)
    result = run_check(*arguments)

    assert (result.code, server.requests) == (2, [])
    assert message in result.err


def test_only_a_dry_run_needs_no_judge(server, run_check, cases_path, monkeypatch):
    for name in server.env:
        monkeypatch.delenv(name)
    assert run_check(cases_path, "--dry-run").code == 0
    assert "no judge is configured" in run_check(cases_path).err
