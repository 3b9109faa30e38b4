"""Masks the secrets in a session. Every trace reader calls ``mask_session`` on its result."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from cognition_protocols.base.codes import CodedWarning, get_code, replace_text
from cognition_protocols.base.masking import (
    PLACEHOLDER,
    UNHASHED_PLACEHOLDER,
    MaskingSettings,
    mask_text,
)
from cognition_protocols.session.model import LLMCall, Session, ToolCall

_PRECEDING_NAME = re.compile(r"([\w.-]*)\W*\Z")
#: The keys of ``Call.properties`` that identify the call, and are never masked.
_ID_KEYS = frozenset({"id", "sessionId", "spanId", "parentSpanId"})
_TEXT_TYPES = (str, dict, list)
_JSON_ENCODER = json.JSONEncoder(default=str)


def mask_session(session: Session, settings: MaskingSettings | None = None) -> Session:
    """Mask ``session`` in place, and add a warning with the number of secrets. Idempotent.

    By default, ``settings`` are read from the environment.
    """
    if not (settings or MaskingSettings.load()).mask_secrets:
        return session
    identities: set[str] = set()

    def mask(text: str) -> str:
        masked = mask_text(text)
        if "[MASKED_" in masked:
            identities.update(_identify_placeholders(masked))
        return masked

    # Calls repeat their names, and most of their properties.
    mask_cached = lru_cache(256)(mask)
    unchanged_texts: dict[str, Any] = {}

    def mask_mapping(mapping: dict[str, Any]) -> dict[str, Any]:
        nonlocal unchanged_texts
        # As JSON, since a key can be what identifies its value as a secret.
        texts = {
            key: value
            for key, value in mapping.items()
            if isinstance(value, _TEXT_TYPES) and key not in _ID_KEYS
        }
        if not texts or texts == unchanged_texts:
            return mapping
        encoded = _JSON_ENCODER.encode(texts)
        if (masked := mask_cached(encoded)) == encoded:
            unchanged_texts = texts
            return mapping
        masked_texts: dict[str, Any] = json.loads(masked)
        return mapping | masked_texts

    for call in session.calls:
        # A name can be a span's name, with a command line or URL in it.
        call.agent = mask_cached(call.agent)
        if isinstance(call, ToolCall):
            call.name = mask_cached(call.name)
        elif isinstance(call, LLMCall):
            call.model, call.provider = mask_cached(call.model), mask_cached(call.provider)
        payloads = call.input and mask(call.input), call.output and mask(call.output)
        if payloads != (call.input, call.output):
            call.input, call.output = payloads
            # A reader may have decoded the unmasked payloads.
            for cached in ("messages", "arguments", "result"):
                vars(call).pop(cached, None)
        call.properties = call.properties and mask_mapping(call.properties)
    session.input_text, session.output_text = mask(session.input_text), mask(session.output_text)
    session.properties = mask_mapping(session.properties)
    session.resource, session.labels = mask_mapping(session.resource), mask_mapping(session.labels)
    session.mixed_labels = mask_mapping(session.mixed_labels)
    session.scores = {mask(name): score for name, score in session.scores.items()}
    session.score_notes = {mask(name): mask(note) for name, note in session.score_notes.items()}
    warnings: list[str] = [
        replace_text(warning, mask_text(warning))
        for warning in session.warnings
        if get_code(warning) != "SecretsMasked"
    ]
    if count := len(identities):
        warnings.append(
            CodedWarning(
                "SecretsMasked",
                f"{count:,} {'secret was' if count == 1 else 'secrets were'} masked",
            )
        )
    session.warnings = warnings
    return session


def _identify_placeholders(text: str) -> Iterator[str]:
    """Yield a key per secret: its placeholder, or the user or variable name if that has no hash."""
    for match in PLACEHOLDER.finditer(text):
        if match[0] != UNHASHED_PLACEHOLDER:
            yield match[0]
        else:
            context = text[max(match.start() - 64, 0) : match.start()].replace("\\n", " ")
            yield _PRECEDING_NAME.findall(context)[0]
