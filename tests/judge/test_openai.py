"""OpenAI's and Azure's addresses, errors and unfinished answers, through the real SDK."""

import pytest

from tests.judge.failures import (
    CONFIG_ERROR,
    PROMPT_ERROR,
    TRANSIENT_ERROR,
    assert_fails,
    build_json_response,
)
from tests.judge.questions import ask_judge

VERSION = "?api-version=2024-10-21"
DEPLOYMENT = "/openai/deployments/mine"


def build_error_response(status, code, message, **headers):
    return build_json_response(
        {"error": {"message": message, "param": None, "code": code}}, status, **headers
    )


def build_completion(finish_reason, content=None, **message):
    choice = {"finish_reason": finish_reason, "message": {"content": content, **message}}
    return build_json_response(
        {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
    )


@pytest.mark.parametrize(
    ("url_suffix", "path"),
    [
        (f"{DEPLOYMENT}{VERSION}", f"{DEPLOYMENT}/chat/completions{VERSION}"),
        (f"{DEPLOYMENT}/{VERSION}", f"{DEPLOYMENT}/chat/completions{VERSION}"),
        (f"{DEPLOYMENT}/chat/completions{VERSION}", f"{DEPLOYMENT}/chat/completions{VERSION}"),
        (f"/{VERSION}", f"/openai/deployments/scripted-judge/chat/completions{VERSION}"),
        (f"/openai{VERSION}", f"/openai/deployments/scripted-judge/chat/completions{VERSION}"),
        (
            f"/openai/responses{VERSION}",
            f"/openai/deployments/scripted-judge/chat/completions{VERSION}",
        ),
        ("/openai/v1/responses", "/openai/v1/chat/completions"),
        (f"/models{VERSION}", f"/models/chat/completions{VERSION}"),
        ("/openai/v1/", "/openai/v1/chat/completions"),
        ("/v1/chat/completions", "/v1/chat/completions"),
        ("/v1?team=a%26b&code=x#top", "/v1/chat/completions?team=a%26b&code=x"),
    ],
)
def test_a_full_endpoint_url_is_normalized(server, service, url_suffix, path):
    ask_judge(service(LLM_BASE_MODEL_URL=server.url + url_suffix))
    assert [request.path for request in server.requests] == [path]


@pytest.mark.parametrize(
    ("url_suffix", "key", "header"),
    [(VERSION, "a-key", "a-key"), (VERSION, "eyJ.entra.token", None), ("/v1", "a-key", None)],
)
def test_azure_gets_a_key_in_its_own_header(server, service, url_suffix, key, header):
    ask_judge(service(LLM_BASE_MODEL_URL=server.url + url_suffix, LLM_API_KEY=key))
    [request] = server.requests
    assert request.headers.get("api-key") == header
    assert request.headers["authorization"] == f"Bearer {key}"


QUOTA = "You exceeded your current quota, please check your plan and billing details."
TOO_LARGE = "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 30601."
FAILURES = {
    "quota": (build_error_response(429, "insufficient_quota", QUOTA), CONFIG_ERROR, "no credit"),
    "payment": (build_error_response(402, 402, "Insufficient credits"), CONFIG_ERROR, "no credit"),
    "rate": (
        build_error_response(429, "rate_limit_exceeded", "Rate limit reached"),
        TRANSIENT_ERROR,
        "rate limit",
    ),
    "above the rate": (
        build_error_response(429, "rate_limit_exceeded", TOO_LARGE, **{"Retry-After": "900"}),
        PROMPT_ERROR,
        "tokens-per-minute",
    ),
    "context": (
        build_error_response(400, "context_length_exceeded", "Too long."),
        PROMPT_ERROR,
        "context size",
    ),
    "llama.cpp's context": (
        build_error_response(
            400, 400, "request (900 tokens) exceeds the available context size (512 tokens)"
        ),
        PROMPT_ERROR,
        "context size",
    ),
    "key": (
        build_error_response(401, "invalid_api_key", "Incorrect API key"),
        CONFIG_ERROR,
        "rejected the key",
    ),
    "country": (
        build_error_response(403, "unsupported_country_region_territory", ""),
        CONFIG_ERROR,
        "country",
    ),
    "model access": (
        build_error_response(
            403, "model_not_found", "Project `p` does not have access to model `m`"
        ),
        CONFIG_ERROR,
        "denied access",
    ),
    "firewall": (
        build_error_response(403, "403", "Access denied due to Virtual Network/Firewall rules."),
        CONFIG_ERROR,
        "from this network",
    ),
    "deployment": (
        build_error_response(404, "DeploymentNotFound", "No deployment."),
        CONFIG_ERROR,
        "LLM_MODEL_NAME",
    ),
    "filtered prompt": (
        build_error_response(400, "content_filter", "It was filtered."),
        PROMPT_ERROR,
        "filter",
    ),
    "filtered answer": (build_completion("content_filter", '{"score": 1}'), PROMPT_ERROR, "filter"),
    "refusal": (build_completion("stop", refusal="I cannot help."), PROMPT_ERROR, "declined"),
    "cut off": (build_completion("length", '{"score": 0.'), PROMPT_ERROR, "cut off"),
    "cut off while thinking": (
        build_completion("length", 'Say {"score": 1}? No,'),
        PROMPT_ERROR,
        "cut off",
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_each_failure_has_its_message_and_retry_count(server, service, name):
    assert_fails(server, service(), *FAILURES[name])


def test_a_complete_answer_is_accepted_despite_truncated_trailing_whitespace(server, service):
    server.script(build_completion("length", '{"score": 0.5}\n\n\n'))
    assert ask_judge(service()).score == 0.5
