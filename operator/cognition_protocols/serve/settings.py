"""Settings for the server's address and authentication."""

import secrets
from ipaddress import ip_address
from pathlib import Path
from typing import Self

from pydantic import Field, HttpUrl, SecretStr, model_validator

from cognition_protocols.base.settings import Settings
from cognition_protocols.runtime.auth import TokenText


class ServeSettings(Settings):
    """The server for the web page, the HTTP API, MCP and A2A."""

    serve_host: str = Field("127.0.0.1", description="The address to listen on.")
    serve_port: int = Field(8484, ge=0, le=65535, description="The port. 0 selects a free one.")
    serve_token: TokenText | None = Field(
        None, description="The bearer token that every caller must send. Generated if unset."
    )
    serve_token_file: Path | None = Field(
        None, description="A file that contains the token. Changes apply without a restart."
    )
    serve_auth: bool = Field(
        True, description="Require a token. `false` is `--no-auth`, allowed only on loopback."
    )
    serve_behind_proxy: bool = Field(
        False, description="Require no token, because a proxy authenticates users."
    )
    serve_content: bool = Field(True, description="Serve conversations. `false` is `--no-content`.")
    serve_url: HttpUrl | None = Field(
        None, description="The server's external URL, if it is behind a proxy."
    )
    serve_namespace: str | None = Field(
        None, description="The namespace in which A2A creates analyses. If unset, it creates none."
    )

    @model_validator(mode="after")
    def _validate_authentication(self) -> Self:
        if self.serve_token and self.serve_token_file:
            raise ValueError(
                "set either COGNITION_PROTOCOLS_SERVE_TOKEN "
                "or COGNITION_PROTOCOLS_SERVE_TOKEN_FILE, not both"
            )
        if not self.serve_auth and not is_loopback(self.serve_host):
            raise ValueError(f"--no-auth needs a loopback address, not {self.serve_host!r}")
        if not self.serve_auth and self.has_token:
            raise ValueError(
                "--no-auth conflicts with COGNITION_PROTOCOLS_SERVE_TOKEN and "
                "COGNITION_PROTOCOLS_SERVE_TOKEN_FILE; remove the flag or the variable"
            )
        if not (is_loopback(self.serve_host) or self.has_token or self.serve_behind_proxy):
            raise ValueError(
                f"anyone who reaches {self.serve_host!r} could read every session; set "
                "COGNITION_PROTOCOLS_SERVE_TOKEN, or --behind-proxy if a proxy authenticates "
                "users"
            )
        return self

    @property
    def has_token(self) -> bool:
        return bool(self.serve_token or self.serve_token_file)

    def generate_missing_token(self) -> SecretStr | None:
        """Return a random token, or None if one is configured or none is required."""
        if self.has_token or self.serve_behind_proxy or not self.serve_auth:
            return None
        return SecretStr(secrets.token_hex(24))


def is_loopback(host: str) -> bool:
    """Return whether ``host`` is loopback, without a DNS lookup, whose result could change."""
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
