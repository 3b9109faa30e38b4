"""Send one request to a model, without retries. Provider libraries are imported lazily."""

import json
import logging
import math
import warnings
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Protocol
from urllib.parse import parse_qsl, quote, urlsplit

lazy import google.auth
lazy import openai
lazy from google.auth.exceptions import DefaultCredentialsError
lazy from langchain_core.callbacks import BaseCallbackHandler
lazy from langchain_core.exceptions import OutputParserException

from cognition_protocols.base.errors import JudgeRefused
from cognition_protocols.judge.prompts import Feature, Prompt
from cognition_protocols.judge.settings import JudgeSettings

FinishReason = Literal["complete", "length", "declined", "filtered"]
#: The providers' finish reasons for each kind of incomplete answer.
_FINISH_REASONS: dict[FinishReason, str] = {
    "length": "length max_tokens model_context_window_exceeded",
    "declined": "refusal",
    "filtered": "content_filter content_filtered guardrail_intervened "
    "safety recitation blocklist prohibited_content spii",
}

# The libraries require a key, and servers that need none ignore this placeholder.
_NO_KEY = "none"
# Converse is the Bedrock API that is the same for every model. Google's client has both backends.
_LANGCHAIN_PROVIDERS = {"bedrock": "bedrock_converse", "google_vertexai": "google_genai"}
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


@dataclass(frozen=True)
class Reply:
    text: str
    #: 0 when the endpoint does not report them.
    prompt_tokens: int
    completion_tokens: int
    #: The prompt tokens that were read from the provider's cache.
    cached_tokens: int = 0
    dollars: float | None = None
    finish_reason: FinishReason = "complete"
    #: The model, if the call overrode the configured model.
    model: str = ""
    #: OpenAI's ``system_fingerprint``, which identifies some server implementations.
    fingerprint: str = ""


class ChatModel(Protocol):
    def complete(self, prompt: Prompt, features: Collection[Feature]) -> Reply: ...


def create_model(settings: JudgeSettings) -> ChatModel:
    model = _OpenAIModel(settings) if settings.uses_openai_api else _LangChainModel(settings)
    # Below WARNING, these libraries log whole prompts and URLs, which can contain credentials.
    libraries = "openai anthropic botocore langchain_aws httpx httpx2 httpcore httpcore2"
    for library in libraries.split():
        logging.getLogger(library).setLevel(logging.WARNING)
    return model


def _parse_token_count(value: object) -> int:
    return value if isinstance(value, int) and 0 < value < 2**31 else 0


def _parse_finish_reason(reason: object) -> FinishReason:
    word = str(reason).lower()
    return next(
        (
            finish_reason
            for finish_reason, words in _FINISH_REASONS.items()
            if word in words.split()
        ),
        "complete",
    )


def _build_arguments(prompt: Prompt, features: Collection[Feature]) -> dict[str, Any]:
    options = prompt.options
    return {name: options[name] for name in options if name != "temperature" or name in features}


def _build_messages(prompt: Prompt) -> list[Any]:
    system = [{"role": "system", "content": prompt.system}] if prompt.system else []
    return [*system, {"role": "user", "content": prompt.user}]


def _split_endpoint_url(url: str, model: str) -> tuple[str, dict[str, str]]:
    """Split ``url`` into a base URL and a query. The SDK would append its path after the query."""
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    # Azure's portal shows the full request URL, which for some models is the Responses API's.
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/responses")
    if "api-version" in query and path in ("", "/openai"):
        path = f"/openai/deployments/{quote(model, safe='')}"
    return parts._replace(path=path, query="", fragment="").geturl(), query


class _OpenAIModel:
    def __init__(self, settings: JudgeSettings) -> None:
        self._model = settings.model
        url, query = (
            _split_endpoint_url(settings.url, settings.model) if settings.url else (None, {})
        )
        azure: dict[str, Any] = {}
        # Azure expects a key in the api-key header. Only an Entra token (a JWT) is a bearer token.
        if "api-version" in query and settings.key and not settings.key.startswith("eyJ"):
            azure["default_headers"] = {"api-key": settings.key}
            # Unlike Authorization, that header would follow a redirect to another host.
            azure["http_client"] = openai.DefaultHttpxClient(follow_redirects=False)
        self._client = openai.OpenAI(
            api_key=settings.key or _NO_KEY,
            base_url=url,
            default_query=query,
            timeout=settings.judge_timeout_seconds,
            max_retries=0,
            **azure,
        )

    def complete(self, prompt: Prompt, features: Collection[Feature]) -> Reply:
        options = {"model": self._model, **_build_arguments(prompt, features)}
        if "schema" in features:
            options["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": prompt.schema},
            }
        completion = self._client.chat.completions.create(
            messages=_build_messages(prompt), **options
        )
        # The SDK does not validate: a proxy's login page arrives here as a string.
        if not getattr(completion, "choices", None):
            raise ValueError("the reply is not a chat completion")
        choice = completion.choices[0]
        # Azure's filter can leave the message out.
        content = getattr(choice.message, "content", None)
        declined = getattr(choice.message, "refusal", None) and not content
        prompt_details = getattr(completion.usage, "prompt_tokens_details", None)
        return Reply(
            content if isinstance(content, str) else "",
            _parse_token_count(getattr(completion.usage, "prompt_tokens", 0)),
            _parse_token_count(getattr(completion.usage, "completion_tokens", 0)),
            _parse_token_count(getattr(prompt_details, "cached_tokens", 0)),
            finish_reason="declined" if declined else _parse_finish_reason(choice.finish_reason),
            model=prompt.options.get("model", ""),
            fingerprint=str(completion.system_fingerprint or ""),
        )


class _LangChainModel:
    def __init__(self, settings: JudgeSettings) -> None:
        # Bedrock's client takes whole seconds only.
        timeout = math.ceil(settings.judge_timeout_seconds)
        options: dict[str, Any] = {"timeout": timeout, "max_retries": 0}
        if settings.url:
            options["base_url"] = settings.url
        if settings.provider in ("anthropic", "google_genai"):
            options["api_key"] = settings.key or _NO_KEY
        provider = _LANGCHAIN_PROVIDERS.get(settings.provider, settings.provider)
        if provider == "google_genai":
            # Google's client counts the first attempt, and takes 0 to mean its default.
            options["max_retries"] = 1
        try:
            from langchain.chat_models import init_chat_model

            if settings.provider == "google_vertexai":
                options |= _load_vertex_options(settings)
            self._model = init_chat_model(settings.model, model_provider=provider, **options)
        except ImportError:
            raise JudgeRefused(
                f"LLM_PROVIDER={settings.provider} needs more packages; "
                "run pip install '.[providers]' in the project's directory"
            ) from None
        # These warn that a model supports no forced tool or no temperature. We handle both.
        modules = "langchain_(anthropic|aws|google_genai)"
        warnings.filterwarnings("ignore", category=UserWarning, module=modules)

    def complete(self, prompt: Prompt, features: Collection[Feature]) -> Reply:
        arguments, fields = _build_arguments(prompt, features), type(self._model).model_fields
        limit = "max_tokens" if "max_tokens" in fields else "max_output_tokens"
        names = {"temperature": "temperature", "max_tokens": limit, "max_completion_tokens": limit}
        model = self._model.model_copy(
            update={names[name]: value for name, value in arguments.items() if name in names}
        )
        parsed = None
        if prompt.schema is not None and "schema" in features:
            message, parsed = _invoke_structured(model, _build_messages(prompt), prompt.schema)
        else:
            message = model.invoke(_build_messages(prompt))
        usage, finish_reason = (
            message.usage_metadata or {},
            _get_finish_reason(message.response_metadata),
        )
        # LangChain's parsers repair truncated JSON, so trust them only for a complete tool call.
        has_tool_call = parsed and message.tool_calls and finish_reason == "complete"
        return Reply(
            json.dumps(parsed) if has_tool_call else str(message.text),
            _parse_token_count(usage.get("input_tokens")),
            _parse_token_count(usage.get("output_tokens")),
            _parse_token_count(usage.get("input_token_details", {}).get("cache_read")),
            finish_reason=finish_reason,
        )


def _load_vertex_options(settings: JudgeSettings) -> dict[str, Any]:
    """Load Application Default Credentials, and return the client's options for Vertex AI.

    The client would otherwise prefer GOOGLE_API_KEY, and send no credentials to a custom URL.
    """
    credentials, project = google.auth.default(scopes=[_GOOGLE_SCOPE])
    if not project:
        raise DefaultCredentialsError("the credentials do not specify a project")  # type: ignore[no-untyped-call]
    return {
        "vertexai": True,
        "credentials": credentials,
        "project": project,
        "location": settings.vertex_location,
    }


def _invoke_structured(model: Any, messages: list[Any], schema: dict[str, Any]) -> tuple[Any, Any]:
    """Invoke ``model`` with structured output. Return its message and the parsed data, if any.

    If the tool cannot be forced and the model answers in text, LangChain raises without returning
    the message, so a callback captures it.
    """

    received_messages, parsed = [], None

    class MessageCollector(BaseCallbackHandler):
        def on_llm_end(self, response: Any, **_: Any) -> None:
            received_messages.append(response.generations[0][0].message)

    schema = {**schema, "title": "answer", "description": "The verdict."}
    structured = model.with_structured_output(schema, include_raw=True)
    with suppress(OutputParserException):
        parsed = structured.invoke(messages, {"callbacks": [MessageCollector()]})["parsed"]
    return received_messages[-1], parsed


def _get_finish_reason(metadata: dict[str, Any]) -> FinishReason:
    if (metadata.get("prompt_feedback") or {}).get("block_reason") or metadata.get("is_blocked"):
        return "filtered"
    reasons = map(metadata.get, ("stop_reason", "stopReason", "finish_reason"))
    return _parse_finish_reason(next(filter(None, reasons), None))
