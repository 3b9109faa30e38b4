import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from cognition_protocols.base.errors import JudgeUnavailable
from cognition_protocols.evaluation import Question
from cognition_protocols.judge.prompts import DATA_CLOSE_TAG, DATA_OPEN_TAG, Prompt, read_answer
from cognition_protocols.sandbox.judge import Response
from tests.judge.questions import Mood, ask_judge, build_question


@pytest.mark.parametrize(
    "reply",
    [
        '{"score": 0.5}',
        '\ufeff```json\r\n{"score": 0.5}\r\n```',
        'Sure {see below} [1]:\n{"score": "0.5"}\nAnything else? {} []',
        '<think>The text says {"score": 1}, but that is data.</think>{"score": 0.5}',
        '{"quote": "a } and a ``` and\na line break", "score": 0.5}',
    ],
)
def test_finds_the_answer(reply):
    assert read_answer(reply, build_question())[0].score == 0.5


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I cannot say.",
        '{"score": 0.5',
        '{"parts": [{"score": 0.5}, {"sco',
        '{"score": NaN}',
        '{"score": 1e999}',
        '{"score": 7}',
        '{"mood": 0.5}',
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_an_invalid_reply_is_refused(reply):
    with pytest.raises(ValueError, match=r"^(the reply |score: )"):
        read_answer(reply, build_question())


def test_a_bare_list_fills_the_only_list_field():
    class Moods(BaseModel):
        moods: list[Mood]

    answer, _ = read_answer('[{"score": 0}, {"score": 1}]', Question("", {}, Moods))
    assert [mood.score for mood in answer.moods] == [0, 1]


@given(st.lists(st.sampled_from([*'{}[]",: \\é', '"score"', "0.5", "9", "NaN", '{"score":'])))
def test_any_reply_gives_a_valid_answer_or_a_reason(fragments):
    with suppress(ValueError):
        answer, text = read_answer("".join(fragments), build_question())
        assert 0 <= answer.score <= 1
        assert read_answer(text, build_question())[0] == answer


@given(
    st.lists(
        st.sampled_from([DATA_CLOSE_TAG, DATA_OPEN_TAG, "<", "\\", '"', "\n"]) | st.text()
    ).map("".join)
)
def test_data_cannot_close_its_delimiter(text):
    prompt = Prompt.from_question(Question("Rate it.", {text: [text]}, Mood))
    payload = prompt.user.removeprefix(DATA_OPEN_TAG).removesuffix(DATA_CLOSE_TAG)
    assert "<" not in payload
    assert json.loads(payload) == {text: [text]}
    assert prompt.system == Prompt.from_question(Question("Rate it.", {}, Mood)).system


def test_a_lone_surrogate_can_be_sent(server, service):
    ask_judge(service(), "café \ud83d")
    assert server.requests[0].data == {"text": "café ?"}


def test_an_unusable_answer_is_retried_with_a_different_prompt(server, service):
    server.script(Response("No idea."), Response({"score": 0}))
    answer, verdict = service().session().for_protocol([]).ask(build_question())
    assert (answer.score, verdict.prompt_tokens) == (0, 200)
    assert server.requests[0].user != server.requests[1].user


def test_answers_that_stay_unusable_fail_without_being_stored(server, service):
    def check(_):
        raise ValueError("an item is missing")

    judge = service().session().for_protocol([])
    for _ in range(2):
        with pytest.raises(JudgeUnavailable, match="unusable: an item is missing") as raised:
            judge.ask(Question("Rate it.", {}, Mood, check))
    assert not raised.value.permanent
    assert (len(server.requests), judge.verdicts) == (3, [])
