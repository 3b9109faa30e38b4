"""Bedrock and Google through their real SDKs, which are too large for `make test`."""

import json
import os
import socket
from functools import partial

import pytest

from cognition_protocols.base.errors import JudgeRefused, JudgeUnavailable
from cognition_protocols.sandbox.judge import ScriptedJudge
from tests.judge.failures import (
    CONFIG_ERROR,
    PROMPT_ERROR,
    TRANSIENT_ERROR,
    assert_fails,
    build_json_response,
)
from tests.judge.questions import ask_judge, build_question

pytestmark = pytest.mark.extended

CLAUDE_4 = "us.anthropic.claude-sonnet-4-20250514-v1:0"


@pytest.fixture(autouse=True)
def isolated_cloud_environment(server, monkeypatch, tmp_path):
    """Keep the SDKs from reading credentials from the home directory or metadata services."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "GCE_", "GCLOUD_", "GEMINI_", "CLOUD")):
            monkeypatch.delenv(name)
    for name, value in {
        "HOME": str(tmp_path),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": server.url,
        "NO_GCE_CHECK": "true",
        "GCE_METADATA_HOST": server.url.removeprefix("http://"),
        "GCE_METADATA_IP": server.url.removeprefix("http://"),
    }.items():
        monkeypatch.setenv(name, value)

    def resolve(host, *arguments, original_getaddrinfo=socket.getaddrinfo, **keywords):
        if host != "127.0.0.1":
            pytest.fail(f"an SDK looked up {host}")
        return original_getaddrinfo(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)


@pytest.fixture
def bedrock(server, service, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "made-up")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-secret")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    return partial(
        service,
        LLM_PROVIDER="bedrock",
        LLM_BASE_MODEL_URL=server.url,
        LLM_API_KEY=None,
        LLM_MODEL_NAME=CLAUDE_4,
    )


def build_converse_response(stop_reason, *content):
    return build_json_response(
        {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": stop_reason,
            "usage": {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110},
            "metrics": {"latencyMs": 1},
        }
    )


def build_aws_error(status, kind, message):
    return build_json_response(
        {"message": message}, status, **{"x-amzn-ErrorType": f"{kind}Exception"}
    )


TOOL = {"toolUse": {"toolUseId": "call", "name": "answer", "input": {"score": 0.5}}}
TEXT = {"text": 'So: {"score": 0.5}'}


@pytest.mark.parametrize(
    "answer", [build_converse_response("tool_use", TOOL), build_converse_response("end_turn", TEXT)]
)
@pytest.mark.parametrize(
    "model", [CLAUDE_4, "global.anthropic.claude-opus-5-6", "meta.llama3-8b-instruct-v1:0"]
)
def test_bedrock_answers_in_one_call(server, bedrock, recwarn, model, answer):
    server.respond = lambda _: answer
    session = bedrock(LLM_MODEL_NAME=model).session()
    assert session.for_protocol([]).ask(build_question())[0].score == 0.5
    [request] = server.requests
    assert request.path.endswith("/converse")
    assert (session.spend.calls, session.spend.prompt_tokens) == (1, 100)
    assert not [warning for warning in recwarn if warning.category is UserWarning]


BEDROCK_FAILURES = {
    "keys": (
        build_aws_error(403, "UnrecognizedClient", "The token is invalid."),
        CONFIG_ERROR,
        "AWS cred",
    ),
    "expired": (
        build_aws_error(403, "ExpiredToken", "The token is expired"),
        CONFIG_ERROR,
        "AWS cred",
    ),
    "policy": (
        build_aws_error(403, "AccessDenied", "User: u is not authorized"),
        CONFIG_ERROR,
        "denied access",
    ),
    "model": (
        build_aws_error(400, "Validation", "The provided model identifier is invalid."),
        CONFIG_ERROR,
        "LLM_MODEL_NAME",
    ),
    "profile": (
        build_aws_error(400, "Validation", "Invocation with on-demand throughput isn’t supported."),
        CONFIG_ERROR,
        "inference profile",
    ),
    "context": (
        build_aws_error(400, "Validation", "Input is too long for requested model."),
        PROMPT_ERROR,
        "context size",
    ),
    "throttled": (
        build_aws_error(429, "Throttling", "Too many requests"),
        TRANSIENT_ERROR,
        "rate limit",
    ),
    "model error": (build_aws_error(424, "ModelError", "Try again."), TRANSIENT_ERROR, "HTTP 424"),
    "guardrail": (
        build_converse_response("guardrail_intervened", {"text": "Blocked."}),
        PROMPT_ERROR,
        "filter",
    ),
    "cut off": (build_converse_response("max_tokens", TOOL), PROMPT_ERROR, "cut off"),
}


@pytest.mark.parametrize("name", BEDROCK_FAILURES)
def test_bedrock_failures(server, bedrock, name):
    assert_fails(server, bedrock(), *BEDROCK_FAILURES[name])


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [
        ({"AWS_REGION": None}, "AWS_REGION"),
        ({"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "no AWS credentials"),
        ({"AWS_SECRET_ACCESS_KEY": None}, "no AWS credentials"),
        ({"AWS_PROFILE": "absent"}, "AWS_PROFILE"),
        ({"LLM_MODEL_NAME": "arn:aws:bedrock:us-east-1:1:custom-model/m"}, "cannot be set up"),
    ],
)
def test_a_misconfigured_bedrock_is_a_permanent_error(
    server, bedrock, monkeypatch, variables, expected_message
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    session = bedrock(LLM_MODEL_NAME=variables.get("LLM_MODEL_NAME", CLAUDE_4)).session()
    with pytest.raises(JudgeRefused, match=expected_message):
        session.for_protocol([]).ask(build_question())
    assert (server.requests, session.spend) == ([], None)


@pytest.fixture
def gemini(server, service):
    return partial(
        service,
        LLM_PROVIDER="google_genai",
        LLM_BASE_MODEL_URL=server.url,
        LLM_MODEL_NAME="gemini-3.5-flash",
    )


@pytest.mark.parametrize("provider", ["bedrock", "gemini"])
def test_a_server_that_has_stopped_is_an_outage(request, provider):
    with ScriptedJudge() as stopped_server:
        judge = request.getfixturevalue(provider)(LLM_BASE_MODEL_URL=stopped_server.url)
    with pytest.raises(JudgeUnavailable, match="could not be reached") as raised:
        ask_judge(judge)
    assert not raised.value.permanent


USAGE = {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}


def build_gemini_response(finish_reason, text):
    content = {"role": "model", "parts": [{"text": text}]}
    candidates = [{"content": content, "finishReason": finish_reason}]
    return build_json_response({"candidates": candidates, "usageMetadata": USAGE})


def build_google_error(code, status, message, *details):
    error = {"code": code, "status": status, "message": message, "details": details}
    return build_json_response({"error": error}, code)


def test_gemini_answers_in_one_call(server, gemini):
    server.script(build_gemini_response("STOP", '{"score": 0.5}'))
    answer, verdict = gemini().session().for_protocol([]).ask(build_question())
    [request] = server.requests
    assert request.headers["x-goog-api-key"] == "scripted-key"
    assert request.body["generationConfig"]["temperature"] == 0
    assert (answer.score, verdict.prompt_tokens, verdict.completion_tokens) == (0.5, 100, 10)


# Google also sends this message for per-minute rate limits, so it does not imply exhausted credit.
QUOTA = "You exceeded your current quota, please check your plan and billing details."
GEMINI_FAILURES = {
    "key": (
        build_google_error(400, "INVALID_ARGUMENT", "API key not valid."),
        CONFIG_ERROR,
        "rejected the key",
    ),
    "country": (
        build_google_error(
            400, "FAILED_PRECONDITION", "User location is not supported for the API use."
        ),
        CONFIG_ERROR,
        "country",
    ),
    "permission": (
        build_google_error(403, "PERMISSION_DENIED", "Disabled."),
        CONFIG_ERROR,
        "denied access",
    ),
    "model": (
        build_google_error(404, "NOT_FOUND", "models/m is not found"),
        CONFIG_ERROR,
        "LLM_MODEL_NAME",
    ),
    "rate": (build_google_error(429, "RESOURCE_EXHAUSTED", QUOTA), TRANSIENT_ERROR, "rate limit"),
    "overloaded": (
        build_google_error(503, "UNAVAILABLE", "Overloaded."),
        TRANSIENT_ERROR,
        "HTTP 503",
    ),
    "context": (
        build_google_error(
            400, "INVALID_ARGUMENT", "The input token count (9) exceeds the maximum"
        ),
        PROMPT_ERROR,
        "context size",
    ),
    "blocked prompt": (
        build_json_response(
            {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}, "usageMetadata": USAGE}
        ),
        PROMPT_ERROR,
        "filter",
    ),
    "blocked answer": (build_gemini_response("SAFETY", ""), PROMPT_ERROR, "filter"),
    "cut off": (
        build_gemini_response("MAX_TOKENS", '{"score": 0.5, "quote": "It beg'),
        PROMPT_ERROR,
        "cut off",
    ),
}


@pytest.mark.parametrize("name", GEMINI_FAILURES)
def test_gemini_failures(server, gemini, name):
    assert_fails(server, gemini(), *GEMINI_FAILURES[name])


def test_gemini_retry_delay_is_read_from_the_body(server, gemini):
    delay = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "900s"}
    server.script(build_google_error(429, "RESOURCE_EXHAUSTED", QUOTA, delay))
    with pytest.raises(JudgeUnavailable, match="sent Retry-After"):
        ask_judge(gemini())


def test_vertex_without_credentials_is_a_permanent_error(server, gemini):
    with pytest.raises(JudgeRefused, match="Application Default Credentials"):
        ask_judge(gemini(LLM_PROVIDER="google_vertexai", LLM_API_KEY=None))
    assert server.requests == []


@pytest.fixture
def vertex(gemini, monkeypatch, tmp_path):
    """The made-up credentials hold an unexpired token, so the SDK requests none from Google."""
    credentials = dict.fromkeys(("token", "refresh_token", "client_id", "client_secret"), "made-up")
    credentials |= {"type": "authorized_user", "expiry": "2999-01-01T00:00:00Z"}
    path = tmp_path / "credentials.json"
    path.write_text(json.dumps(credentials))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "demo")
    return partial(gemini, LLM_PROVIDER="google_vertexai", LLM_API_KEY=None)


@pytest.mark.parametrize(
    ("variables", "expected_parent"),
    [
        ({}, "projects/demo/locations/us-central1"),
        ({"GOOGLE_API_KEY": "of-another-provider"}, "projects/demo/locations/us-central1"),
        (
            {"GOOGLE_CLOUD_PROJECT": "other", "GOOGLE_CLOUD_REGION": "europe-west4"},
            "projects/other/locations/europe-west4",
        ),
    ],
)
def test_vertex_answers_in_one_call(server, vertex, monkeypatch, variables, expected_parent):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    server.script(build_gemini_response("STOP", '{"score": 0.5}'))
    answer, verdict = vertex().session().for_protocol([]).ask(build_question())
    [request] = server.requests
    model = "publishers/google/models/gemini-3.5-flash"
    assert request.path.endswith(f"/{expected_parent}/{model}:generateContent")
    assert request.headers["authorization"] == "Bearer made-up"
    assert "x-goog-api-key" not in request.headers
    assert (answer.score, verdict.prompt_tokens, verdict.completion_tokens) == (0.5, 100, 10)


@pytest.mark.parametrize("name", ["permission", "model", "rate", "blocked prompt", "cut off"])
def test_vertex_failures(server, vertex, name):
    assert_fails(server, vertex(), *GEMINI_FAILURES[name])


def test_vertex_without_a_project_is_a_permanent_error(server, vertex, monkeypatch):
    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT")
    with pytest.raises(JudgeRefused, match="GOOGLE_CLOUD_PROJECT"):
        ask_judge(vertex())
    assert server.requests == []
