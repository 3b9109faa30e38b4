import logging
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest

from cognition_protocols.base.errors import JudgeRefused, JudgeUnavailable
from cognition_protocols.judge import JudgeService
from cognition_protocols.sandbox.judge import Response, ScriptedJudge
from tests.judge.questions import Mood, ask_judge, build_question


def test_asks_for_structured_output_at_temperature_zero(server, service):
    server.script(Response({"score": 0.25}))
    answer, verdict = service().session().for_protocol([]).ask(build_question())

    [request] = server.requests
    assert request.path == "/v1/chat/completions"
    assert request.headers["authorization"] == "Bearer scripted-key"
    assert request.body["temperature"] == 0
    assert request.body["response_format"]["json_schema"]["schema"] == Mood.model_json_schema()
    assert answer.score == 0.25
    assert (verdict.model, verdict.prompt_tokens, verdict.completion_tokens) == (
        "scripted-judge",
        100,
        10,
    )


def test_a_local_endpoint_needs_no_key(service):
    assert ask_judge(service(LLM_API_KEY=None)).score == 1


@pytest.mark.parametrize(
    ("error_messages", "expected_parameters"),
    [
        (["response_format is not supported"], {"temperature"}),
        (["Unsupported value: 'temperature'"], {"response_format"}),
        (["Unsupported value: 'temperature'", "no json_schema here"], set()),
        (["bad request"], set()),
    ],
)
def test_unsupported_parameters_are_dropped_from_later_requests(
    server, service, error_messages, expected_parameters
):
    server.script(*(Response(text, status=400) for text in error_messages))
    judge = service()
    ask_judge(judge)
    ask_judge(judge, "Another day.")

    assert len(server.requests) == len(error_messages) + 2
    for request in server.requests[-2:]:
        assert request.body.keys() - {"model", "messages"} == expected_parameters


def test_a_prompt_that_is_refused_does_not_affect_the_next(server, service):
    server.script(*[Response("too long", status=400)] * 2)
    judge = service().session().for_protocol([])
    with pytest.raises(JudgeRefused, match="HTTP 400"):
        judge.ask(build_question("long"))
    judge.ask(build_question("short"))
    assert "response_format" in server.requests[-1].body


@pytest.mark.parametrize("status", [408, 429, 500, 503])
def test_recovers_from_a_short_outage(server, service, status):
    server.script(Response(status=status), Response(status=status))
    session = service().session()
    session.for_protocol([]).ask(build_question())
    assert (len(server.requests), session.spend.calls, session.spend.unanswered) == (3, 1, 2)


@pytest.mark.parametrize(
    ("response", "requests", "permanent", "expected_message"),
    [
        (Response(status=500), 3, False, "HTTP 500"),
        (
            Response(raw="<html>Sign in", headers={"Content-Type": "text/html"}),
            3,
            False,
            "not a chat",
        ),
        (Response(raw='{"choices": []}'), 3, False, "not a chat endpoint"),
        (Response(raw='{"choices": [{'), 3, False, "not a chat endpoint"),
        (Response(status=401), 1, True, "check LLM_API_KEY"),
        (Response(status=403), 1, True, "denied access"),
        (Response("API key not valid.", status=400), 1, True, "check LLM_API_KEY"),
        (Response("Incorrect API key provided: sc***ey", status=400), 1, True, "check LLM_API_KEY"),
        (Response(status=404), 1, True, "check LLM_MODEL_NAME"),
    ],
)
def test_one_failure_ends_the_calls_of_a_session(
    server, service, response, requests, permanent, expected_message
):
    server.respond = lambda _: response
    session = service().session()
    for text in ("first", "second"):
        with pytest.raises(JudgeUnavailable, match=expected_message) as raised:
            session.for_protocol([]).ask(build_question(text))
        assert raised.value.permanent is permanent
    assert len(server.requests) == requests


def test_a_server_that_has_stopped_is_an_outage(service):
    with ScriptedJudge() as stopped_server:
        judge = service(LLM_BASE_MODEL_URL=stopped_server.url)
    with pytest.raises(JudgeUnavailable, match="could not be reached") as raised:
        ask_judge(judge)
    assert not raised.value.permanent


def test_an_unresponsive_server_times_out(server, service):
    released = threading.Event()
    server.respond = lambda _: released.wait(60) and Response()
    with pytest.raises(JudgeUnavailable, match="JUDGE_TIMEOUT_SECONDS"):
        ask_judge(service(JUDGE_TIMEOUT_SECONDS=0.05, JUDGE_RETRIES=0))
    released.set()


def test_retry_after_is_respected(server, service):
    request_times = []

    def respond(_):
        request_times.append(time.monotonic())
        busy = Response(status=429, headers={"Retry-After": "0.4"})
        return busy if len(request_times) == 1 else Response()

    server.respond = respond
    ask_judge(service())
    assert request_times[1] - request_times[0] >= 0.4


@pytest.mark.parametrize("as_date", [False, True])
def test_a_long_retry_after_pauses_every_session(server, service, as_date):
    value = formatdate(time.time() + 900, usegmt=True) if as_date else "900"
    server.script(Response(status=429, headers={"Retry-After": value}))
    judge = service()
    for _ in range(2):
        with pytest.raises(JudgeUnavailable, match="sent Retry-After") as raised:
            ask_judge(judge)
    assert not raised.value.permanent
    assert len(server.requests) == 1


def test_cancelling_ends_the_wait_and_the_calls(server, service):
    session = service().session()
    server.respond = lambda _: (
        session.cancel() or Response(status=503, headers={"Retry-After": "50"})
    )
    with pytest.raises(JudgeUnavailable, match="analysis ended"):
        session.for_protocol([]).ask(build_question())
    assert len(server.requests) == 1


def test_sessions_share_the_concurrency_limit(server, service):
    in_flight, in_flight_counts = [], []
    barrier = threading.Barrier(2)

    def respond(request):
        in_flight.append(request)
        barrier.wait(60)
        # Leave time for a third call to arrive if the limit is not enforced.
        time.sleep(0.05)
        in_flight_counts.append(len(in_flight))
        in_flight.remove(request)
        return Response()

    server.respond = respond
    judge = service(JUDGE_CONCURRENCY=2)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda text: ask_judge(judge, text), "abcdef"))
    assert (len(in_flight_counts), max(in_flight_counts)) == (6, 2)


@pytest.mark.parametrize("status", [400, 401, 404, 500])
def test_no_secret_reaches_an_error_or_a_log(server, service, caplog, status):
    url = server.url.replace("//", "//ann:pass%40word@") + "/v1?token=querysecret"
    echo = f"sk-topsecret at {url} as pass@word asked about A fine day."
    server.respond = lambda _: Response(echo, status=status)
    caplog.set_level(logging.DEBUG)
    with pytest.raises(JudgeUnavailable, match=f"at {server.url} .*HTTP {status}") as raised:
        ask_judge(service(LLM_API_KEY="sk-topsecret", LLM_BASE_MODEL_URL=url))

    for secret in ("topsecret", "pass%40word", "pass@word", "querysecret"):
        assert secret not in f"{raised.value} {caplog.text}"
    assert "fine day" not in str(raised.value)


def test_failed_requests_are_limited_and_the_error_is_transient(server, service):
    server.respond = lambda _: Response(status=503)
    with pytest.raises(JudgeUnavailable, match="has failed 6 requests") as raised:
        ask_judge(service(JUDGE_MAX_CALLS=2, JUDGE_RETRIES=9))
    assert (raised.value.permanent, len(server.requests)) == (False, 6)


def test_the_probe_makes_one_real_call(server, service):
    assert service().probe().startswith(f"scripted-judge at {server.url} answered in")
    assert len(server.requests) == 1
    server.script(Response("Unsupported value: 'temperature'", status=400))
    assert service().probe().endswith("it takes no temperature")
    server.script(Response(status=401))
    with pytest.raises(JudgeRefused):
        service().probe()
    assert JudgeService(None).probe().startswith("not configured")


def test_the_sdk_is_not_imported_before_a_call(server):
    code = (
        "import sys; from cognition_protocols.analysis.pipeline import Pipeline;"
        "Pipeline.from_environment(); print(sorted({'openai', 'langchain'} & {*sys.modules}))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=server.env) == b"[]\n"
