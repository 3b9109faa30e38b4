"""Finds words and embedded JSON objects in text, for all protocols.

Embedded objects are found in a single pass.
"""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from cognition_protocols.session.payloads import decode_payload

_ASCII_WORD = re.compile(r"[a-z0-9]+")


def iter_strings(value: Any) -> Iterator[str]:
    """Yield the string values in the decoded JSON ``value``, at any depth."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            pending.extend(reversed(item.values()))
        elif isinstance(item, list):
            pending.extend(reversed(item))


def normalize_case(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower()


def split_words(text: str, keep: str = "") -> list[str]:
    """Split ``text`` into lowercase runs of letters, digits and the characters in ``keep``.

    Unicode marks count as letters, because many scripts write vowels as marks.
    """
    text = normalize_case(text)
    if text.isascii() and not keep:
        return _ASCII_WORD.findall(text)
    characters = set(text).difference(keep)
    separators = {
        ord(char): " " for char in characters if unicodedata.category(char)[0] not in "LNM"
    }
    return text.translate(separators).split()


# Everything up to the next brace that is outside a string.
_NEXT_BRACE = re.compile(r'(?:[^"{}]++|"(?:[^"\\]++|\\.)*+")*+([{}])', re.DOTALL)


def parse_object_at(text: str, start: int) -> tuple[dict[str, Any] | None, int]:
    """Parse the object at ``start``. Return it (``None`` if invalid) and its end offset."""
    depth, end = 0, start
    while brace := _NEXT_BRACE.match(text, end):
        end = brace.end()
        depth += 1 if brace[1] == "{" else -1
        if not depth:
            value = decode_payload(text[start:end])
            return (value if isinstance(value, dict) else None), end
    return None, len(text)


def iter_json_objects(
    text: str, opening: re.Pattern[str]
) -> Iterator[tuple[dict[str, Any] | None, str]]:
    """Yield each outermost object whose start matches ``opening``, with its source text."""
    end = 0
    while match := opening.search(text, end):
        value, end = parse_object_at(text, match.start())
        yield value, text[match.start() : end]
