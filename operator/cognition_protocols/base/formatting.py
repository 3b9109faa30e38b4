"""Formats numbers, lists and untrusted text for display.

A formatted line or list has a bounded length, regardless of the size of the input.
"""

import math
import re
from collections.abc import Iterable

# Control characters, line separators, bidirectional overrides and surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_unprintable(text: str) -> str:
    """Return ``text`` as one line, with every non-printable character escaped."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


_MAX_LIST_ITEMS = 8
_MAX_ITEM_LENGTH = 240


def truncate_line(text: str, limit: int = 80) -> str:
    """Collapse ``text`` to one line of at most ``limit`` characters."""
    line = " ".join(text.split(maxsplit=limit))
    return line if len(line) <= limit else f"{line[: limit - 1]}…"


def quote_text(text: str) -> str:
    return repr(truncate_line(text))


def pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.01 else f"{share:.0%}"


def format_list(items: Iterable[str], limit: int = _MAX_ITEM_LENGTH) -> str:
    """Join the first few ``items``, each truncated to ``limit``, and append the omitted count."""
    all_items = list(items)
    shown = ", ".join(truncate_line(item, limit) for item in all_items[:_MAX_LIST_ITEMS])
    return (
        shown
        if len(all_items) <= _MAX_LIST_ITEMS
        else f"{shown} and {len(all_items) - _MAX_LIST_ITEMS:,} more"
    )


def format_quantity(value: float, unit: str) -> str:
    if unit == "boolean" and value in (0, 1):
        return "yes" if value else "no"
    if unit in ("share", "boolean"):
        # Never round to 0% or 100%.
        if 0 < value < 0.01:
            return "<1%"
        return ">99%" if 0.99 < value < 1 else f"{math.floor(value * 100 + 0.5)}%"
    if unit == "tokens":
        return f"{value:,.0f} tokens"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_usd(dollars: float | None) -> str:
    if dollars is None:
        return "unknown"
    if 0 < dollars < 0.0001:
        return "<$0.0001"
    return f"${dollars:.4f}" if 0 < dollars < 1 else f"${dollars:,.2f}"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    if seconds < 100:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
