import json

import pytest

from cognition_protocols.judge import JudgeService, JudgeSettings
from cognition_protocols.sandbox.judge import Response, ScriptedJudge
from tests.support.accord import (
    Recording,
    format_handover,
    make_agreed_term,
    make_contract,
    make_flagged_term,
)

JUDGED_METRICS = ("GlossaryUptake", "GlossaryInfluence")
REPLY = "Lag, in rows behind, is 900. So we fail over. The queue is long. Each page is slow."


def build_incident_recording():
    terms = [
        make_flagged_term(term, api="milliseconds", db="rows behind") for term in ("lag", "queue")
    ]
    recording = Recording("Use accord-initiator, in accord with the runbook.")
    recording.declare(api="- page means a call", db="- page means 8 kB")
    recording.turn("db", "<accord-delivery></accord-delivery>\nGROUND_REQUEST", "lag: WAL bytes")
    recording.turn("db", "CLARIFY_REQUEST lag: WAL bytes", "By lag I mean WAL bytes.")
    locked = make_contract(*terms, make_agreed_term("region"))
    return recording.lock(locked).turn(
        "db", f"Use `accord-receiver`. {format_handover(locked)}", REPLY
    )


def build_term_entry(term="lag", **changes):
    return {
        "term": term,
        "handling": "sense_qualified",
        "evidence": "Lag, in rows behind",
        "by_agent": "db",
        "influenced_reasoning": True,
        "influence_evidence": "So we fail over.",
        **changes,
    }


def build_answer(*entries):
    return json.dumps({"terms": entries, "notes": ""})


@pytest.fixture
def run_judge(monkeypatch):
    """A function that evaluates a recording with a fixed judge reply and returns the requests."""
    with ScriptedJudge() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        service = JudgeService(JudgeSettings.load())

        def evaluate(recording, reply):
            server.respond = lambda _: Response(reply)
            return recording.evaluate(service.session().for_protocol([])), server.requests

        yield evaluate


def test_both_metrics_share_one_judge_call(run_judge):
    others = (
        build_term_entry("queue", handling="unqualified"),
        build_term_entry("page", influenced_reasoning=False),
    )
    results, requests = run_judge(
        build_incident_recording(), build_answer(build_term_entry(), *others)
    )
    assert results[JUDGED_METRICS] == (0.667, 0.333)
    assert len(requests) == 1
    assert "Used bare: queue" in results.get_reasoning("GlossaryUptake")
    assert results.details("GlossaryUptake")[0]["evidence"] == "Lag, in rows behind"
    assert [results.outcomes[name].judge.prompt_tokens > 0 for name in JUDGED_METRICS] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("reply", "values"),
    [
        (build_answer(build_term_entry("Lags", evidence="lag in ROWS … is 900")), (1, 1)),
        (f"Here you are:\n```json\n{json.dumps([build_term_entry()])}\n```", (1, 1)),
        (
            build_answer(
                build_term_entry(), {"term": "queue"}, build_term_entry("page", handling="absent")
            ),
            (1, 1),
        ),
        (build_answer(build_term_entry(handling="brilliant")), (0, 0)),
        (build_answer(build_term_entry(evidence="...")), (0, 0)),
        (build_answer(build_term_entry(evidence="By lag I mean WAL bytes.")), (0, 0)),
        (build_answer(build_term_entry(influence_evidence="So we roll back.")), (1, 0)),
        (build_answer(build_term_entry(influenced_reasoning="true")), (1, 0)),
        (
            build_answer(
                build_term_entry(handling="unqualified"),
                build_term_entry(),
                build_term_entry("region"),
            ),
            (0, 0),
        ),
        (build_answer(build_term_entry(handling="absent")), (0, 0)),
    ],
    ids=[
        "loose quote",
        "fenced list",
        "absent terms",
        "unknown label",
        "empty quote",
        "quote of a hidden turn",
        "invented influence",
        "not a boolean",
        "repeated and unasked terms",
        "nothing used",
    ],
)
def test_only_quoted_claims_about_requested_terms_count(run_judge, reply, values):
    assert run_judge(build_incident_recording(), reply)[0][JUDGED_METRICS] == values


def test_reference_aggregations(run_judge, expected):
    for case in expected["reference_test_cases"]["judge"]:
        recording = Recording().lock(
            make_contract(make_flagged_term("severity", api="1 to 5", db="a letter"))
        )
        recording.turn("api", "Assess it.", "It has severity (1-5) 4, so we escalate.")
        fields = {key: value for key, value in case.items() if not key.startswith("Accord")}
        results, _ = run_judge(recording, build_answer(build_term_entry("severity", **fields)))
        assert results[JUDGED_METRICS] == tuple(case[f"Accord{name}"] for name in JUDGED_METRICS)


def test_the_judge_sees_neither_the_protocol_nor_requested_definitions(run_judge):
    _, (request,) = run_judge(build_incident_recording(), build_answer(build_term_entry()))
    data = request.data
    assert data["terms"] == ["lag", "page", "queue"]
    assert data["task"] == "Use [PROTOCOL], in accord with the runbook."
    assert data["transcript"].endswith(f"[db -> lead] {REPLY}")
    for leaked_text in ("accord", "intent", "execution_request", "wal bytes"):
        assert leaked_text not in data["transcript"].lower()
    assert "fail over" not in request.system


def test_a_long_transcript_is_truncated_in_the_middle(run_judge):
    recording = build_incident_recording()
    for number in range(60):
        recording.turn("api", f"Read log {number}.", "line " * 999)
    transcript = run_judge(recording, build_answer(build_term_entry()))[1][0].data["transcript"]
    assert len(transcript) < 60_100
    assert [text in transcript for text in (REPLY, "log 30.", "log 59.")] == [True, False, True]


def test_missed_terms_are_judged_without_a_lock(run_judge):
    recording = Recording().activate().declare(api="- lag means time", db="- lag means rows")
    assert run_judge(recording.turn("db", "Look.", REPLY), build_answer(build_term_entry()))[0][
        JUDGED_METRICS
    ] == (1, 1)


@pytest.mark.parametrize(
    "reply", ["I cannot tell.", build_answer(), build_answer(build_term_entry("weather"))]
)
def test_an_unusable_answer_fails_only_the_judged_metrics(run_judge, reply):
    results, _ = run_judge(build_incident_recording(), reply)
    assert [name for name, value in results.values.items() if value == "failed"] == list(
        JUDGED_METRICS
    )
    assert results.outcomes["GlossaryUptake"].cause == "JudgeUnavailable"


@pytest.mark.parametrize(
    "recording",
    [
        Recording().lock(make_contract(make_agreed_term("lag"))).turn("db", "Look.", REPLY),
        Recording().lock(),
    ],
    ids=["nothing contested", "nothing said"],
)
def test_with_nothing_to_judge_no_call_is_made(run_judge, recording):
    results, requests = run_judge(recording, build_answer(build_term_entry()))
    assert (results[JUDGED_METRICS], requests) == (("skipped", "skipped"), [])


def test_without_a_judge_both_are_skipped():
    results = build_incident_recording().evaluate()
    assert results[JUDGED_METRICS] == ("skipped", "skipped")
    assert "no judge" in results.get_reasoning("GlossaryUptake")
