from contextlib import suppress

import pytest

from cognition_protocols.base.errors import JudgeBudgetExceeded, JudgeUnavailable
from cognition_protocols.evaluation import Skip
from cognition_protocols.judge import JudgeService
from cognition_protocols.sandbox.judge import Response
from tests.judge.questions import build_question

NO_JUDGE = JudgeService(None)


def ask_questions(service, texts, stored=(), policy="IfNeeded"):
    """Ask about each of `texts` until one is unanswered. Return the verdicts and call counts."""
    session = service.session(policy)
    judge = session.for_protocol(stored)
    with suppress(Skip, JudgeUnavailable):
        for text in texts:
            judge.ask(build_question(text))
    spend = session.spend
    return judge.verdicts, (spend.calls, spend.reused) if spend else None


@pytest.mark.parametrize(
    ("variables", "policy", "calls"),
    [
        ({}, "IfNeeded", 0),
        ({}, "Always", 2),
        ({}, "Never", 0),
        ({"LLM_API_KEY": "rotated"}, "IfNeeded", 0),
        ({"LLM_MODEL_NAME": "another"}, "IfNeeded", 2),
        ({"LLM_MODEL_NAME": "another"}, "Never", 0),
        ({"JUDGE_REDACT": "true"}, "IfNeeded", 2),
    ],
)
def test_which_changes_invalidate_stored_verdicts(server, service, variables, policy, calls):
    stored, _ = ask_questions(service(), "ab")
    verdicts, spend = ask_questions(service(**variables), "ab", stored, policy)
    assert spend == (calls, 2 - calls)
    assert len(server.requests) == 2 + calls
    assert [v.prompt_key for v in verdicts] == [v.prompt_key for v in stored]


def test_a_run_without_a_judge_reuses_any_model_s_verdicts(service):
    stored, _ = ask_questions(service(JUDGE_REDACT="true"), ["write to ann@example.com"])
    assert ask_questions(NO_JUDGE, ["write to ann@example.com"], stored) == (stored, (0, 1))


def test_without_a_judge_or_a_verdict_a_metric_is_skipped(server, service):
    with pytest.raises(Skip, match=r"^no judge is configured$"):
        NO_JUDGE.session().for_protocol([]).ask(build_question())
    with pytest.raises(Skip, match="switched off"):
        service().session("Never").for_protocol([]).ask(build_question())
    assert server.requests == []


def test_asking_twice_is_one_call_even_under_always(service):
    assert ask_questions(service(), "aa", policy="Always")[1] == (1, 0)


def test_only_changed_questions_are_requested_and_obsolete_verdicts_are_dropped(service):
    stored, _ = ask_questions(service(), "ab")
    verdicts, spend = ask_questions(service(), "ac", stored)
    assert spend == (1, 1)
    assert [verdict in stored for verdict in verdicts] == [True, False]


@pytest.mark.parametrize(("model", "policy"), [("scripted-judge", "Always"), ("new", "IfNeeded")])
def test_an_outage_loses_no_verdict(server, service, model, policy):
    stored, _ = ask_questions(service(), "abc")
    server.script(Response({"score": 0}))
    server.respond = lambda _: Response(status=503)
    verdicts, _ = ask_questions(service(LLM_MODEL_NAME=model), "abc", stored, policy)
    assert verdicts[0].answer == '{"score": 0}'
    assert verdicts[1:] == stored[1:]


@pytest.mark.parametrize("texts", ["xb", ""])
def test_verdicts_that_a_run_did_not_reach_are_kept(service, texts):
    stored, _ = ask_questions(service(), "ab")
    assert ask_questions(NO_JUDGE, texts, stored)[0] == stored


def test_verdicts_stay_bounded_when_every_run_changes_and_fails(server, service):
    server.respond = lambda r: Response(status=401 if r.data["text"] == "fails" else 200)
    judge, stored = service(), []
    for number in range(25):
        stored, _ = ask_questions(judge, [str(number), "fails"], stored)
    assert len(stored) == 21


def test_a_damaged_verdict_is_replaced(service):
    [verdict], _ = ask_questions(service(), "a")
    damaged = verdict.model_copy(update={"answer": '{"score": 5}'})
    assert ask_questions(service(), "a", [damaged]) == ([verdict], (1, 0))


def test_protocols_share_twenty_calls_and_reuse_is_free(server, service):
    stored, _ = ask_questions(service(), ["known"])
    session = service().session()
    for number in range(20):
        session.for_protocol([]).ask(build_question(str(number)))
    with pytest.raises(JudgeBudgetExceeded, match=r"20 calls; raise .*JUDGE_MAX_CALLS"):
        session.for_protocol([]).ask(build_question("one more"))
    assert session.for_protocol(stored).ask(build_question("known"))[1] == stored[0]
    assert len(server.requests) == 21
    assert (session.spend.prompt_tokens, session.spend.completion_tokens) == (2000, 200)


def test_a_prompt_beyond_the_token_budget_is_never_sent(server, service):
    with pytest.raises(JudgeBudgetExceeded, match="200,000 input tokens"):
        service().session().for_protocol([]).ask(build_question("word " * 200_000))
    assert server.requests == []


def test_the_token_budget_holds_when_the_endpoint_reports_no_usage(server, service):
    reply = r'{"choices": [{"message": {"content": "{\"score\": 1}"}}]}'
    server.respond = lambda _: Response(raw=reply)
    texts = [letter * 3000 for letter in "abc"]
    assert ask_questions(service(JUDGE_MAX_INPUT_TOKENS=3000), texts)[1] == (2, 0)


def test_unusable_answers_use_up_the_budget(server, service):
    server.respond = lambda _: Response("No idea.")
    with pytest.raises(JudgeUnavailable, match="unusable"):
        service(JUDGE_MAX_CALLS=2).session().for_protocol([]).ask(build_question())
    assert len(server.requests) == 2
