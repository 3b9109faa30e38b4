"""The judged metrics, through the real judge client and a scripted model."""

import json

import pytest

from cognition_protocols.judge import JudgeService, JudgeSettings
from cognition_protocols.sandbox.judge import Response, ScriptedJudge
from tests.support.concord import make_seed_score_replies, make_seeded_recording

JUDGED = ("OutcomeSatisfied", "SatisfiedAgents", "ScoreFair", "UnfairScoreShare")
YES, NO, UNSURE = "for, gladly", "against, firmly", "mixed, I fear"


def classify_by_first_word(items):
    return [{"item": item["item"], "stance": item["reasoning"].split(",")[0]} for item in items]


def make_responder(stances):
    return lambda request: Response({"stances": stances(request.data["items"])})


@pytest.fixture
def model():
    with ScriptedJudge(make_responder(classify_by_first_word)) as scripted:
        yield scripted


@pytest.fixture
def service(model, monkeypatch):
    for name, value in {**model.env, "COGNITION_PROTOCOLS_JUDGE_RETRIES": "0"}.items():
        monkeypatch.setenv(name, value)
    return JudgeService(JudgeSettings.load())


def evaluate_with_judge(service, *scores, **options):
    return build_finished_run(*scores, **options).evaluate(service.session().for_protocol([]))


def build_finished_run(a_on_b=(20, NO), b_on_a=(85, YES), self_score=90, **texts):
    """Build a run in which seed-a wins and each agent scores its own seed highly."""
    run = make_seeded_recording(
        "-B", "0", "--schema", '{"description": "A fix.", "enum": ["x", "y"]}', **texts
    )
    run.handle(*make_seed_score_replies(a=((self_score, YES), a_on_b), b=(b_on_a, (85, YES))))
    return run


@pytest.mark.parametrize(
    ("a_on_b", "b_on_a", "values"),
    [
        ((20, NO), (85, YES), (1, 1, 1, 0)),
        ((20, UNSURE), (85, UNSURE), (1, 1, 1, 0)),
        ((31, YES), (79, NO), (0, 0.5, 1, 0)),
        ((30, YES), (85, YES), (1, 1, 0, 0.5)),
        ((30, YES), (80, NO), (0, 0.5, 0, 1)),
        ((20, NO), (59.6, YES), (0, 0.5, 1, 0)),
        ((20, YES), (85, ""), (None, 1, 0, 1)),
        ((20, ""), (40, ""), (0, 0.5, None, None)),
    ],
)
def test_stances_are_compared_with_scores(service, a_on_b, b_on_a, values):
    assert evaluate_with_judge(service, a_on_b, b_on_a).values(*JUDGED) == values


def test_the_reasoning_names_who_contradicted_themselves(service):
    result = evaluate_with_judge(service, b_on_a=(85, NO))
    assert result.get_reasoning("OutcomeSatisfied").startswith(
        "Scored the winner well but argued against it: b;"
    )
    sentence, _, details = result.get_reasoning("ScoreFair").partition("; ")
    assert sentence.endswith("b argued against seed-a and scored it 0.85")
    assert json.loads(details) == {
        "unfair": [{"agent": "b", "candidate": "seed-a", "satisfaction": 0.85, "stance": "AGAINST"}]
    }


def test_pairs_share_their_calls_and_their_tokens_are_counted_once(service, model):
    result = evaluate_with_judge(service)
    assert len(model.requests) == 3
    assert [result.outcomes[name].judge.prompt_tokens for name in JUDGED] == [100, 0, 200, 0]


def test_the_judge_receives_reasoning_as_data_without_scores(service, model):
    evaluate_with_judge(service)
    instructions, data = model.requests[-1].system, model.requests[-1].data
    assert data == {
        "candidate_format": "A fix. One of: x, y",
        "items": [{"item": 1, "agent": "b", "candidate": "restart the api", "reasoning": YES}],
    }
    assert "restart" not in instructions and "gladly" not in instructions


@pytest.mark.parametrize(
    ("texts", "share"),
    [
        (("Restart the API.", "restart the api"), 0),
        (("перезапустить сервис", "Перезапустить сервис!"), 0),
        (("перезапустить сервис", "добавить индекс"), 0.5),
    ],
)
def test_equal_scores_for_equivalent_candidates_are_fair_without_a_judge_call(
    service, texts, share
):
    assert evaluate_with_judge(service, b_on_a=(85, NO), texts=texts)["UnfairScoreShare"] == share


@pytest.mark.parametrize(
    "answer",
    [
        lambda request: Response(status=503),
        make_responder(lambda items: classify_by_first_word(items)[1:]),
        make_responder(lambda items: classify_by_first_word(items) * 2),
        make_responder(
            lambda items: [{"item": entry["item"], "stance": "MAYBE"} for entry in items]
        ),
    ],
    ids=["outage", "an item short", "items twice", "unknown stance"],
)
def test_an_unusable_answer_fails_only_the_judged_metrics(service, model, answer):
    model.respond = answer
    outcomes = evaluate_with_judge(service, b_on_a=(40, NO)).outcomes
    failed = {name: entry.cause for name, entry in outcomes.items() if entry.status == "failed"}
    assert failed == dict.fromkeys(JUDGED, "JudgeUnavailable")


NOBODY_SATISFIED = {"self_score": 50, "b_on_a": (50, UNSURE)}


@pytest.mark.parametrize(
    "run",
    [{}, NOBODY_SATISFIED, {"a_on_b": (90, YES), "texts": ("restart it", "Restart it.")}],
    ids=["questions", "nobody satisfied", "one idea twice"],
)
def test_judged_metrics_are_skipped_without_a_judge(run):
    result = evaluate_with_judge(JudgeService(None), **run)
    assert [result.get_reasoning(name) for name in JUDGED] == ["no judge is configured"] * 4


def test_disabling_the_judge_keeps_results_that_needed_no_request(service):
    run, judge = build_finished_run(**NOBODY_SATISFIED), service.session().for_protocol([])
    assert run.evaluate(judge).values(*JUDGED) == (0, 0, 1, 0)
    reevaluated = run.evaluate(service.session("Never").for_protocol(judge.verdicts))
    assert reevaluated.values(*JUDGED) == (0, 0, 1, 0)
