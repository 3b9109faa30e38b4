"""Settings for the judge: the model, the credentials and the budget."""

import re
from typing import Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import (
    AliasChoices,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from cognition_protocols.base.settings import Settings

Provider = Literal[
    "openai", "openai_compatible", "anthropic", "bedrock", "google_genai", "google_vertexai"
]
_API_KEY_FIELDS = (
    "api_key",
    "openai_api_key",
    "compatible_api_key",
    "anthropic_api_key",
    "google_api_key",
)
#: Matches the keys that OpenAI issues. A gateway's own keys have other formats.
_OPENAI_KEY = re.compile(r"\Ask-(?:proj|svcacct|admin)-|T3BlbkFJ")


class JudgeSettings(Settings):
    """The judge model. With neither a key nor an endpoint, judged metrics are skipped."""

    # A Secret that was made from a file ends in a newline.
    model_config = ConfigDict(str_strip_whitespace=True)

    provider: Provider = Field(
        "openai",
        validation_alias="LLM_PROVIDER",
        description="`openai` or `openai_compatible`; with the `providers` extra also "
        "`anthropic`, `bedrock`, `google_genai` or `google_vertexai`.",
    )
    model: str = Field(
        "gpt-4o",
        validation_alias="LLM_MODEL_NAME",
        description="Name of the model. The default is for the OpenAI API only.",
    )
    base_url: SecretStr | None = Field(
        None,
        validation_alias=AliasChoices("LLM_BASE_MODEL_URL_MCE", "LLM_BASE_MODEL_URL"),
        description="The endpoint, such as `http://localhost:8080/v1`. By default the provider's.",
    )
    api_key: SecretStr | None = Field(
        None, validation_alias="LLM_API_KEY", description="The key. A local endpoint needs none."
    )
    openai_api_key: SecretStr | None = Field(
        None,
        validation_alias="OPENAI_API_KEY",
        description="Used by `openai` and `openai_compatible` if `LLM_API_KEY` is unset. "
        "A key that OpenAI issued is sent only to OpenAI.",
    )
    compatible_api_key: SecretStr | None = Field(
        None,
        validation_alias="COGNITION_OPENAI_COMPATIBLE_API_KEY",
        description="For `openai_compatible`, takes precedence over `OPENAI_API_KEY`.",
    )
    anthropic_api_key: SecretStr | None = Field(
        None,
        validation_alias="ANTHROPIC_API_KEY",
        description="Used by `anthropic` if `LLM_API_KEY` is unset.",
    )
    google_api_key: SecretStr | None = Field(
        None,
        validation_alias="GOOGLE_API_KEY",
        description="Used by `google_genai` if `LLM_API_KEY` is unset.",
    )
    vertex_location: str = Field(
        "us-central1",
        validation_alias=AliasChoices(
            "GOOGLE_CLOUD_REGION", "CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION"
        ),
        description="The region for `google_vertexai`, or `global`.",
    )
    judge_max_calls: PositiveInt = Field(20, description="Maximum answered calls per session.")
    judge_max_input_tokens: PositiveInt = Field(
        200_000, description="Maximum input tokens per session."
    )
    judge_concurrency: PositiveInt = Field(4, description="Maximum concurrent calls per process.")
    judge_retries: NonNegativeInt = Field(
        2, description="Maximum retries of a call after an outage or an unusable answer."
    )
    judge_timeout_seconds: PositiveFloat = Field(
        120, allow_inf_nan=False, description="The timeout of one call."
    )
    judge_redact: bool = Field(
        False,
        description="Hide e-mail addresses, phone and card numbers, IP addresses and SSNs from "
        "the judge.",
    )

    @field_validator("base_url")
    @classmethod
    def _check_url(cls, url: SecretStr | None) -> SecretStr | None:
        if not url:
            return None
        try:
            parts = urlsplit(url.get_secret_value())
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ValueError("must be an http:// or https:// URL")
        return url

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.provider == "openai_compatible" and self.key and not self.base_url:
            raise ValueError("LLM_PROVIDER=openai_compatible needs LLM_BASE_MODEL_URL")
        if self.is_configured and not self.uses_openai_api and "model" not in self.model_fields_set:
            raise ValueError(f"LLM_PROVIDER={self.provider} needs LLM_MODEL_NAME")
        if self.key and not (self.key.isascii() and self.key.isprintable()):
            raise ValueError("the judge's API key contains invalid characters; copy it again")
        return self

    @property
    def uses_openai_api(self) -> bool:
        return self.provider in ("openai", "openai_compatible")

    @property
    def is_configured(self) -> bool:
        uses_ambient_credentials = self.provider in ("bedrock", "google_vertexai")
        return bool(self.key or self.base_url or uses_ambient_credentials)

    @property
    def key(self) -> str | None:
        """The selected provider's API key. A key for one provider is never sent to another."""
        provider_keys = {
            "openai": self._get_openai_key(),
            "openai_compatible": self.compatible_api_key or self._get_openai_key(),
            "anthropic": self.anthropic_api_key,
            "google_genai": self.google_api_key,
        }
        secret = self.api_key or provider_keys.get(self.provider)
        return secret.get_secret_value() if secret else None

    def _get_openai_key(self) -> SecretStr | None:
        """Return ``OPENAI_API_KEY``, unless OpenAI issued it and the endpoint is another host.

        The variable is often set for other programs, and must not leak to a third party.
        """
        key, host = self.openai_api_key, urlsplit(self.url or "").hostname
        if key and host and not host.endswith(".openai.com"):
            return None if _OPENAI_KEY.search(key.get_secret_value()) else key
        return key

    @property
    def url(self) -> str | None:
        return self.base_url.get_secret_value() if self.base_url else None

    @property
    def address(self) -> str:
        """The judge's scheme and host, without the URL parts that can contain credentials."""
        if not self.url:
            return self.provider
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"

    def mask_credentials(self, text: str) -> str:
        """Mask the API keys and URL credentials in ``text``, which a server may have echoed."""
        parts = urlsplit(self.url or "")
        url_secrets = [parts.username, parts.password]
        url_secrets += [pair.partition("=")[2] for pair in parts.query.split("&")]
        secrets = {form for part in url_secrets if part for form in (part, unquote(part))}
        secrets.update(
            key.get_secret_value() for name in _API_KEY_FIELDS if (key := getattr(self, name))
        )
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text
