"""Read typed values from recorded JSON, whose types cannot be trusted."""

import hashlib
import json
from datetime import UTC, datetime
from typing import Any

from cognition_protocols.base.errors import InputError
from cognition_protocols.session.context import MAX_SESSION_ID
from cognition_protocols.session.payloads import (
    JsonObject,
    get_first_value,
    to_number,
)

# Year 5138 in seconds, and 1973 in milliseconds, so a timestamp's magnitude determines its unit.
_MAX_SECONDS = 1e11
_encode_sorted = json.JSONEncoder(sort_keys=True).encode


def get_object_list(source: JsonObject, *keys: str) -> list[JsonObject]:
    """Return the list of objects at ``keys``. Raise InputError on another type, to lose no call."""
    items = get_first_value(source, *keys) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f"{keys[0]} must be a list of objects")
    return items


def to_unix_seconds(value: Any) -> float:
    """Convert an ISO 8601 time (UTC by default) or a count of s, ms, µs or ns to Unix seconds."""
    number = None if isinstance(value, str) and ":" in value else to_number(value)
    if number is None:
        try:
            time = datetime.fromisoformat(value)
        except TypeError, ValueError:
            return 0.0
        return max((time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp(), 0.0)
    for unit in (1, 1e3, 1e6, 1e9):
        if 0 <= number / unit < _MAX_SECONDS:
            return number / unit
    return 0.0


def validate_session_id(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise InputError("the session id must be a non-empty string")
    if len(value) > MAX_SESSION_ID:
        raise InputError(f"the session id has more than {MAX_SESSION_ID} characters")
    return value


def hash_json(value: Any) -> str:
    """Return a hash of the JSON ``value`` that is independent of formatting and key order."""
    return hashlib.sha256(_encode_sorted(value).encode()).hexdigest()[:32]
