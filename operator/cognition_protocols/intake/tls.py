"""The intake's certificate, which is read again when its files are renewed."""

import asyncio
import logging
import ssl
from pathlib import Path

from cognition_protocols.base.errors import InputError
from cognition_protocols.runtime.retry import OutageLogger

logger = logging.getLogger(__name__)

_RELOAD_INTERVAL_SECONDS = 5


class Certificate:
    def __init__(self, chain: Path, key: Path) -> None:
        self._files = key, chain
        #: The key and the chain, in the form that gRPC takes.
        self.pair = b"", b""
        self._load_files()
        #: Switches each new connection to the newest certificate.
        self.context = self._current_context
        self.context.sni_callback = lambda socket, *_: setattr(
            socket, "context", self._current_context
        )

    async def reload_periodically(self) -> None:
        """Reload the files at intervals. While they are invalid, keep the last valid pair."""
        outage = OutageLogger(logger, "renewing the certificate")
        while True:
            await asyncio.sleep(_RELOAD_INTERVAL_SECONDS)
            try:
                self._load_files()
                outage.record_recovery()
            except InputError as error:
                outage.record_failure(error)

    def _load_files(self) -> None:
        key, chain = self._files
        try:
            pair = key.read_bytes(), chain.read_bytes()
            if pair != self.pair or not all(pair):
                context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
                # Without a password, OpenSSL would prompt on the terminal for an encrypted key.
                context.load_cert_chain(chain, key, password="")
                self._current_context, self.pair = context, pair
        except ssl.SSLError:
            raise InputError(
                f"{chain} and {key} are not a PEM certificate and its unencrypted key"
            ) from None
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
