"""The intake's settings: addresses, limits, delays, retention and the results endpoint."""

from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, field_validator, model_validator

from cognition_protocols.base.settings import MIB, Settings
from cognition_protocols.runtime.auth import TokenText

_SECONDS_PER_DAY = 24 * 3600


class IntakeSettings(Settings):
    """The OTLP receiver."""

    intake_host: str = Field(
        "127.0.0.1", description="The address to listen on; `::` for all IPv6 and IPv4 addresses."
    )
    intake_http_port: int = Field(4318, ge=1, le=65535, description="The port of OTLP/HTTP.")
    intake_grpc_port: int = Field(4317, ge=1, le=65535, description="The port of OTLP/gRPC.")
    intake_token: TokenText | None = Field(
        None,
        description="If set, senders must send this bearer token in the `Authorization` header.",
    )
    intake_token_file: Path | None = Field(
        None,
        description="A file that contains the token. It is read for each request. While it is "
        "missing or empty, every sender is refused.",
    )
    intake_tls_cert_file: Path | None = Field(
        None, description="A PEM certificate chain, which turns on TLS on both ports."
    )
    intake_tls_key_file: Path | None = Field(None, description="The certificate's private key.")
    max_request_bytes: PositiveInt = Field(
        64 * MIB, lt=2**31, description="Maximum request size, before and after decompression."
    )
    max_request_records: PositiveInt = Field(
        50_000,
        description="Maximum spans or log records per request. The field limit is 100 times this.",
    )
    store_timeout_seconds: PositiveFloat = Field(
        8,
        le=_SECONDS_PER_DAY,
        description="Time to store a request, before its sender is told to retry. Keep it below "
        "the senders' timeout, which is 10 s by default.",
    )
    quiet_seconds: float = Field(
        30,
        ge=0,
        le=_SECONDS_PER_DAY,
        description="The delay from a session's last span to its analysis.",
    )
    refresh_seconds: PositiveFloat = Field(
        600,
        le=_SECONDS_PER_DAY,
        description="The analysis interval for a session that is never idle.",
    )
    keep_days: PositiveFloat = Field(
        30,
        le=36500,
        description="The retention period of received content. Reports are not deleted.",
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if bool(self.intake_tls_cert_file) != bool(self.intake_tls_key_file):
            raise ValueError(
                "TLS needs both COGNITION_PROTOCOLS_INTAKE_TLS_CERT_FILE "
                "and COGNITION_PROTOCOLS_INTAKE_TLS_KEY_FILE"
            )
        if self.intake_token and self.intake_token_file:
            raise ValueError(
                "set either COGNITION_PROTOCOLS_INTAKE_TOKEN "
                "or COGNITION_PROTOCOLS_INTAKE_TOKEN_FILE, not both"
            )
        if self.keep_seconds <= self.quiet_seconds:
            raise ValueError("--keep-days must be longer than --quiet-seconds")
        return self

    @property
    def keep_seconds(self) -> float:
        return self.keep_days * _SECONDS_PER_DAY


class ResultSettings(Settings):
    """Where the intake sends scored metrics, as OpenTelemetry events."""

    results_endpoint: str | None = Field(
        None, description="If set, scored metrics are sent to this OTLP/HTTP base URL."
    )
    results_headers: SecretStr | None = Field(
        None,
        description="Request headers as `name=value` pairs, as in `OTEL_EXPORTER_OTLP_HEADERS`.",
    )

    @field_validator("results_endpoint")
    @classmethod
    def _validate_endpoint(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be an http:// or https:// URL")
        if "@" in parts.netloc or parts.query:
            raise ValueError(
                "must not contain credentials; use COGNITION_PROTOCOLS_RESULTS_HEADERS"
            )
        return url.strip().rstrip("/").removesuffix("/v1/logs")

    @field_validator("results_headers")
    @classmethod
    def _validate_headers(cls, headers: SecretStr | None) -> SecretStr | None:
        if not all(
            name and value and (name + value).isprintable()
            for name, value in _parse_headers(headers)
        ):
            raise ValueError("must be name=value pairs, separated by commas")
        return headers

    @property
    def headers(self) -> dict[str, str]:
        return dict(_parse_headers(self.results_headers))


def _parse_headers(headers: SecretStr | None) -> list[tuple[str, str]]:
    pairs = filter(str.strip, headers.get_secret_value().split(",")) if headers else ()
    split_pairs = (pair.partition("=") for pair in pairs)
    return [(name.strip(), unquote(value.strip())) for name, _, value in split_pairs]
