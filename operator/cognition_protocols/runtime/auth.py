"""Bearer token authentication, with the token from a variable or from a rotatable file."""

import codecs
import hmac
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, SecretStr

from cognition_protocols.runtime.retry import OutageLogger


def _validate_token(token: SecretStr) -> SecretStr:
    # A Secret that was made from a file often ends with a newline.
    text = token.get_secret_value().strip()
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("must be printable ASCII, and not blank")
    return SecretStr(text)


TokenText = Annotated[SecretStr, AfterValidator(_validate_token)]


class BearerToken:
    def __init__(
        self, static_token: SecretStr | None, token_file: Path | None, outage: OutageLogger
    ) -> None:
        self._static_token, self._token_file, self._outage = static_token, token_file, outage
        # Read it now, so that a missing file is logged before the first request is rejected.
        self.read_token()

    def read_token(self) -> bytes | None:
        """Return the expected token, or ``None`` if authentication is off.

        If the file is empty or unreadable, return ``b""``: the caller must reject every request.
        """
        if self._static_token:
            return self._static_token.get_secret_value().encode()
        if not self._token_file:
            return None
        try:
            token = self._token_file.read_bytes().removeprefix(codecs.BOM_UTF8).strip()
            cause = "the file is empty"
        except OSError as error:
            token, cause = b"", str(error.strerror)
        if token:
            self._outage.record_recovery()
        else:
            self._outage.record_failure(f"there is no token in {self._token_file} ({cause})")
        return token


def verify_bearer_token(token: bytes, authorization: str) -> bool:
    scheme, _, credentials = authorization.partition(" ")
    is_match = hmac.compare_digest(credentials.strip().encode(errors="replace"), token)
    return is_match and scheme.lower() == "bearer"
