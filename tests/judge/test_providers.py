import sys
from functools import partial

import pytest

from cognition_protocols.base.errors import JudgeRefused, JudgeUnavailable
from cognition_protocols.evaluation.questions import TextQuestion
from cognition_protocols.sandbox.judge import Response
from tests.judge.failures import (
    CONFIG_ERROR,
    PROMPT_ERROR,
    TRANSIENT_ERROR,
    assert_fails,
    build_json_response,
)
from tests.judge.questions import ask_judge, build_question

pytestmark = pytest.mark.slow


@pytest.fixture
def claude(server, service):
    return partial(
        service,
        LLM_PROVIDER="anthropic",
        LLM_BASE_MODEL_URL=server.url,
        LLM_API_KEY=None,
        ANTHROPIC_API_KEY="anthropic-key",
    )


@pytest.fixture
def anthropic(claude):
    return claude()


def test_anthropic_answers_through_a_tool_call(server, anthropic):
    server.script(Response({"score": 0.5}))
    answer, verdict = anthropic.session().for_protocol([]).ask(build_question())

    [request] = server.requests
    assert request.path == "/v1/messages"
    # Which header carries the key depends on the version of Anthropic's SDK.
    assert any(value.endswith("anthropic-key") for value in request.headers.values())
    assert request.body["temperature"] == 0
    assert "score" in request.body["tools"][0]["input_schema"]["properties"]
    assert request.data == {"text": "A fine day."}
    assert (answer.score, verdict.prompt_tokens, verdict.completion_tokens) == (0.5, 100, 10)


def test_anthropic_may_answer_in_prose(server, anthropic):
    server.script(Response("tool_choice is refused", status=400), Response('So: {"score": 0.5}'))
    assert ask_judge(anthropic).score == 0.5
    assert "tools" not in server.requests[1].body


@pytest.mark.parametrize("answer", [{"score": 0.5}, 'So: {"score": 0.5}'], ids=["tool", "text"])
@pytest.mark.parametrize("model", ["claude-opus-5-5", "claude-sonnet-5-5", "claude-opus-5-6"])
def test_a_model_that_takes_no_forced_tool_costs_one_call(server, claude, recwarn, model, answer):
    server.script(Response(answer))
    session = claude(LLM_MODEL_NAME=model).session()
    assert session.for_protocol([]).ask(build_question())[0].score == 0.5

    [request] = server.requests
    assert "tool_choice" not in request.body
    assert ("temperature" in request.body) == (model == "claude-opus-5-5")
    assert (session.spend.calls, session.spend.prompt_tokens) == (1, 100)
    assert session.spend.unanswered == 0
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def build_error_response(status, kind, message):
    return build_json_response(
        {"type": "error", "error": {"type": kind, "message": message}}, status
    )


def build_message_response(stop_reason, *content):
    usage = {"input_tokens": 100, "output_tokens": 10}
    base_fields = {"id": "m", "type": "message", "role": "assistant", "model": "m", "usage": usage}
    return build_json_response({**base_fields, "content": content, "stop_reason": stop_reason})


PARTIAL_TOOL_CALL = {"type": "tool_use", "id": "call", "name": "answer", "input": {"score": 1}}
INVALID = "invalid_request_error"
FAILURES = {
    "key": (
        build_error_response(401, "authentication_error", "invalid x-api-key"),
        CONFIG_ERROR,
        "rejected the key",
    ),
    "permission": (
        build_error_response(403, "permission_error", "Not allowed."),
        CONFIG_ERROR,
        "denied access",
    ),
    "credit": (
        build_error_response(400, INVALID, "Your credit balance is too low to"),
        CONFIG_ERROR,
        "no credit",
    ),
    "overloaded": (
        build_error_response(529, "overloaded_error", "Overloaded"),
        TRANSIENT_ERROR,
        "HTTP 529",
    ),
    "context": (
        build_error_response(400, INVALID, "prompt is too long: 9 > 8"),
        PROMPT_ERROR,
        "context size",
    ),
    "bytes": (
        build_error_response(413, "request_too_large", "Too many bytes"),
        PROMPT_ERROR,
        "too large",
    ),
    "refusal": (build_message_response("refusal"), PROMPT_ERROR, "declined"),
    "cut off": (build_message_response("max_tokens", PARTIAL_TOOL_CALL), PROMPT_ERROR, "cut off"),
    "context is full": (
        build_message_response("model_context_window_exceeded", PARTIAL_TOOL_CALL),
        PROMPT_ERROR,
        "cut off",
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_each_failure_has_its_message_and_retry_count(server, anthropic, name):
    assert_fails(server, anthropic, *FAILURES[name])


def test_anthropic_retry_after_is_respected(server, anthropic):
    server.script(Response(status=429, headers={"Retry-After": "900"}))
    with pytest.raises(JudgeUnavailable, match="sent Retry-After"):
        ask_judge(anthropic)
    assert len(server.requests) == 1


def test_a_missing_extra_says_what_to_install(anthropic, monkeypatch):
    monkeypatch.setitem(sys.modules, "langchain.chat_models", None)
    with pytest.raises(JudgeRefused, match=r"pip install '\.\[providers\]'"):
        ask_judge(anthropic)


def test_a_plugin_s_own_prompt_is_answered_in_text(server, anthropic):
    server.script(build_message_response("max_tokens", {"type": "text", "text": "Yes, bec"}))
    text_question = TextQuestion("", "Well?", {"max_tokens": 3, "seed": 1})
    assert anthropic.session().for_protocol([]).ask_text(text_question)[0] == "Yes, bec"
    assert server.requests[0].body == {
        "model": "scripted-judge",
        "max_tokens": 3,
        "messages": [{"role": "user", "content": "Well?"}],
    }
