"""Endpoints that silently truncate a long prompt."""

import os

import pytest

from cognition_protocols.base.errors import JudgeRefused
from cognition_protocols.sandbox.judge import Response
from tests.judge.failures import build_json_response
from tests.judge.questions import ask_judge, build_question

OLLAMA = "fp_ollama"
PORT = os.environ.get("OLLAMA_PORT")


def count_tokens(request):
    return len(request.system + request.user) // 4


def build_responder(count, fingerprint=OLLAMA):
    def respond(request):
        choice = {"message": {"content": '{"score": 1}'}, "finish_reason": "stop"}
        usage = {"prompt_tokens": count(request), "completion_tokens": 5}
        return build_json_response(
            {"choices": [choice], "usage": usage, "system_fingerprint": fingerprint}
        )

    return respond


def build_text(token_count, server, judge):
    """Return a text whose prompt has exactly `token_count` tokens."""
    ask_judge(judge, "")
    return "word" * (token_count - count_tokens(server.requests.pop()))


@pytest.mark.parametrize(
    ("token_count", "context_size", "retained_tokens", "fingerprint"),
    [
        (4097, 4096, 4096, OLLAMA),
        (4097, 4096, 4095, OLLAMA),
        (4097, 4096, 2050, OLLAMA),
        (4097, 4096, 2051, OLLAMA),
        (10_001, 10_000, 10_000, OLLAMA),
        (9000, 3333, 3333, OLLAMA),
        (9000, 4096, 4096, None),
    ],
)
def test_a_truncated_prompt_gives_no_verdict(
    server, service, token_count, context_size, retained_tokens, fingerprint
):
    text = build_text(token_count, server, service())
    server.respond = build_responder(
        lambda r: retained_tokens if count_tokens(r) > context_size else count_tokens(r),
        fingerprint,
    )
    session = service().session()
    judge = session.for_protocol([])

    with pytest.raises(
        JudgeRefused, match=f"read only {retained_tokens:,} tokens.*OLLAMA_CONTEXT_LENGTH"
    ):
        judge.ask(build_question(text))

    assert judge.verdicts == []
    assert (session.spend.calls, session.spend.prompt_tokens) == (2, 2 * retained_tokens)
    assert server.requests[1].body["max_tokens"] == 1
    assert judge.ask(build_question("short"))[0].score == 1


@pytest.mark.parametrize(
    ("token_count", "count", "fingerprint", "expected_calls"),
    [
        pytest.param(3100, count_tokens, OLLAMA, 1, id="usual"),
        pytest.param(2048, count_tokens, OLLAMA, 2, id="round by chance"),
        pytest.param(4095, lambda r: min(count_tokens(r), 4096), OLLAMA, 2, id="just fits"),
        pytest.param(
            3100, lambda r: count_tokens(r) - 3090, OLLAMA, 2, id="cached tokens left out"
        ),
        pytest.param(3100, lambda r: count_tokens(r) // 3, OLLAMA, 2, id="thrifty tokenizer"),
        pytest.param(3100, lambda _: 0, OLLAMA, 1, id="no count"),
        pytest.param(2048, count_tokens, None, 1, id="another server"),
    ],
)
def test_an_answer_to_an_untruncated_prompt_is_accepted(
    server, service, token_count, count, fingerprint, expected_calls
):
    text = build_text(token_count, server, service())
    server.respond = build_responder(count, fingerprint)
    answer, verdict = service().session().for_protocol([]).ask(build_question(text))
    assert (answer.score, len(server.requests)) == (1, expected_calls)
    assert verdict.prompt_tokens == sum(map(count, server.requests))


def test_rejection_of_the_longer_prompt_shows_no_truncation(server, service):
    text = build_text(4095, server, service())
    respond_normally, error_response = (
        build_responder(count_tokens),
        Response("exceeds the available context", status=400),
    )
    server.respond = lambda request: (
        error_response if count_tokens(request) > 4096 else respond_normally(request)
    )
    assert ask_judge(service(), text).score == 1


@pytest.mark.skipif(
    not PORT, reason="set OLLAMA_PORT to that of a local Ollama; see CONTRIBUTING.md"
)
def test_the_real_ollama(service):
    url, model = f"http://127.0.0.1:{PORT}/v1", os.environ["OLLAMA_MODEL"]
    with pytest.raises(JudgeRefused, match="read only"):
        ask_judge(service(LLM_BASE_MODEL_URL=url, LLM_MODEL_NAME=model), "A fine day. " * 2000)
