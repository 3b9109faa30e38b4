"""Parse the times and labels that users type in a flag or a query parameter."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from cognition_protocols.base.errors import InputError

DURATION_PATTERN = r"^[1-9][0-9]{0,4}[smhdw]$"
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def parse_duration(text: str) -> timedelta:
    """Parse a number and a unit, as in ``DURATION_PATTERN``. The caller has validated ``text``."""
    return timedelta(**{_UNITS[text[-1]]: int(text[:-1])})


def parse_time_or_age(text: str) -> datetime:
    """Parse an ISO 8601 date or time (UTC by default), or an age such as ``7d``."""
    try:
        if re.fullmatch(r"\d+[mhdw]", text):
            return datetime.now(UTC) - parse_duration(text)
        time = datetime.fromisoformat(text)
    except ValueError, OverflowError:
        raise InputError(
            f"{text!r} is not a time like 2026-11-30 or 2026-11-30T14:00, or an age like 12h or 7d"
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def parse_key_values(option: str, texts: Sequence[str] | None) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for text in texts or ():
        key, _, value = (part.strip() for part in text.partition("="))
        if not key or not value or key[-1] in "!<>~" or value[0] in "=~":
            raise InputError(f"{option} {text!r}: write KEY=VALUE, as in service.version=1.4")
        if re.search(r",\s*[\w.-]+=", value):
            raise InputError(f"{option} {text!r}: repeat {option} for each KEY=VALUE")
        values.setdefault(key, []).append(value)
    return values
