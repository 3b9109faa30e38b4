"""Redact personal data from judge prompts.

Each value becomes a numbered placeholder, so the judge can still distinguish two people. The values
are restored in the answer, so that its quotes can be checked against the session.
"""

import ipaddress
import re
from collections.abc import Callable, Iterator
from typing import Any

from cognition_protocols.base.lazy_loading import defer_regex


def _extract_digits(text: str) -> list[int]:
    return [int(character) for character in text if character.isdecimal()]


def _has_valid_luhn_checksum(text: str) -> bool:
    digits = _extract_digits(text)[::-1]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return bool(_extract_digits(text))


def _bound_number_pattern(pattern: str) -> str:
    """Wrap ``pattern`` so that it does not match inside a longer number or a decimal fraction."""
    return rf"(?<!\d)(?<!\d\.)(?:{pattern})(?!\.?\d)"


# Word processors and models also group digits with non-breaking spaces and hyphens.
_DIGIT_SEPARATORS = r" \xa0\u2009\u202f\u2011\u2013\-"
# Every repetition is bounded, so matching is linear in the length of the text.
_DETECTORS: list[tuple[str, re.Pattern[str], Callable[[str], bool]]] = [
    (kind, defer_regex(pattern), is_valid)
    for kind, pattern, is_valid in (
        ("EMAIL", r"\w[\w.%+'-]{0,63}+@[\w-]{1,63}+(?:\.[\w-]{1,63}+){1,8}", bool),
        ("IP", _bound_number_pattern(r"\d{1,3}(?:\.\d{1,3}){3}"), _is_ip_address),
        (
            "IP",
            r"(?a)(?<!\w)(?:[\da-fA-F]{1,4}|:)(?::{1,2}[\da-fA-F]{1,4}){1,7}(?:::)?(?!\w)",
            _is_ip_address,
        ),
        (
            "CARD",
            _bound_number_pattern(
                rf"\d{{13,19}}|\d{{4}}(?:(?:[{_DIGIT_SEPARATORS}]\d{{4}}){{3}}|[{_DIGIT_SEPARATORS}]\d{{6}}[{_DIGIT_SEPARATORS}]\d{{4,5}})"
            ),
            _has_valid_luhn_checksum,
        ),
        ("SSN", _bound_number_pattern(rf"\d{{3}}([{_DIGIT_SEPARATORS}])\d{{2}}\1\d{{4}}"), bool),
        (
            "PHONE",
            _bound_number_pattern(
                rf"\+\d(?:[{_DIGIT_SEPARATORS}.()]{{0,2}}\d){{8,14}}"
                rf"|\(\d{{2,4}}\)[{_DIGIT_SEPARATORS}.]?\d{{3,4}}[{_DIGIT_SEPARATORS}.]?\d{{4}}"
                rf"|\d{{3}}[{_DIGIT_SEPARATORS}.]\d{{3}}[{_DIGIT_SEPARATORS}.]\d{{4}}"
                rf"|0\d{{1,4}}([{_DIGIT_SEPARATORS}])\d{{2,8}}(?:\1\d{{2,8}}){{0,3}}"
            ),
            lambda text: len(_extract_digits(text)) >= 9,
        ),
    )
]
_PLACEHOLDER = defer_regex(r"\[[A-Z]{2,5}_\d{1,9}\]")
# Longer than any match of the patterns.
_MAX_MATCH_LENGTH = 700


def _find_values(
    text: str, pattern: re.Pattern[str], is_valid: Callable[[str], bool]
) -> Iterator[re.Match[str]]:
    position = 0
    while match := pattern.search(text, position):
        if is_valid(match[0]):
            yield match
            position = match.end()
        else:
            # A value may start inside it, as a card number does after another group of digits.
            position = match.start() + 1


def take_prefix(text: str, limit: int) -> str:
    """Return at most the first ``limit`` characters, without splitting a value to be redacted.

    A partial value would no longer match its pattern, and would reach the judge.
    """
    return text if len(text) <= limit else text[: _find_spanning_range(text, limit)[0]]


def take_suffix(text: str, limit: int) -> str:
    """Return at most the last ``limit`` characters, without splitting a value to be redacted."""
    return text if len(text) <= limit else text[_find_spanning_range(text, len(text) - limit)[1] :]


def _find_spanning_range(text: str, cut: int) -> tuple[int, int]:
    """Return the range of the values that span offset ``cut``, or ``(cut, cut)`` if none does."""
    offset = max(cut - _MAX_MATCH_LENGTH, 0)
    window = text[offset : cut + _MAX_MATCH_LENGTH]
    start = end = cut
    for _, pattern, is_valid in _DETECTORS:
        for match in _find_values(window, pattern, is_valid):
            if match.start() < cut - offset < match.end():
                start, end = min(start, offset + match.start()), max(end, offset + match.end())
    return start, end


class Redactor:
    """The placeholders of one question."""

    def __init__(self) -> None:
        self._placeholders: dict[str, str] = {}

    def redact(self, data: Any) -> Any:
        """Return a copy of the JSON ``data``, with personal data replaced by placeholders."""
        if isinstance(data, dict):
            return {self.redact(key): self.redact(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self.redact(item) for item in data]
        if isinstance(data, str):
            for kind, pattern, is_valid in _DETECTORS:
                data = self._replace_matches(data, kind, _find_values(data, pattern, is_valid))
        return data

    def restore(self, reply: str) -> str:
        values = {placeholder: value for value, placeholder in self._placeholders.items()}
        return _PLACEHOLDER.sub(lambda match: values.get(match[0], match[0]), reply)

    def _replace_matches(self, text: str, kind: str, values: Iterator[re.Match[str]]) -> str:
        pieces, position = [], 0
        for match in values:
            placeholder = f"[{kind}_{len(self._placeholders) + 1}]"
            pieces += [
                text[position : match.start()],
                self._placeholders.setdefault(match[0], placeholder),
            ]
            position = match.end()
        return "".join([*pieces, text[position:]])
