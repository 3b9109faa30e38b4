"""Decodes call payloads and coerces their values. Any may be truncated, malformed or mistyped."""

import json
import math
import re
from typing import Any

from pydantic_core import from_json
lazy import msgspec

from cognition_protocols.base.lazy_loading import defer_regex

_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_PLAIN_SCALAR_TYPES = frozenset({str, int, bool, type(None)})
# Group 1 matches if the text is the repr of a Python dict or list.
_LITERAL_START = defer_regex(r"""\s*+(?:((?:\[\s*)?[\[{]\s*')|[\[{"])""")
# Three rounds undo the double encoding that instrumentation adds, and bound the work.
_MAX_ENCODINGS = 3
# A lone surrogate remains when a harness truncates text inside an emoji. The first two
# alternatives skip valid escapes.
_ESCAPE = defer_regex(
    r"(\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)|\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
)
# The marker that some recorders append to truncated text.
_TRUNCATION_MARKER = defer_regex(
    r"\n*(?:\.\.\.|…)\s?(?:[\[(<][^\n\"]{0,40}truncated[^\n\"]{0,40}[\])>])?\Z"
)
_MAX_MARKER_LENGTH = 100

# The last alternative of each pattern matches a truncated constant or escape, which is dropped.
_PYTHON_TOKEN = defer_regex(
    r"""(['"])((?:(?!\1)[^\\]|\\.)*+)(\1?)|True|False|None|[TFN][a-z]{0,3}\Z""", re.DOTALL
)
_PYTHON_ESCAPE = defer_regex(
    r'\\(x[0-9a-f]{2}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})|\\[^xU]|"|(\\[xU][0-9a-f]{0,7}\Z)'
)
_JSON_EQUIVALENTS = {"True": "true", "False": "false", "None": "null", "\\'": "'", '"': '\\"'}


def decode_payload(text: str | None, *, partial: bool = False) -> Any:
    """Return the object, list or string that ``text`` encodes, or else ``text`` itself.

    Accepts JSON and the ``repr`` of a Python dict or list. Text that is malformed, or nested deeper
    than 200 levels, is returned unchanged. With ``partial``, truncated text is parsed up to the
    truncation point, including an unterminated string.
    """
    value: Any = text
    encoding_count = 0
    while isinstance(value, str) and encoding_count < _MAX_ENCODINGS:
        if not (start := _LITERAL_START.match(value)):
            break
        source = _strip_truncation_marker(value) if partial else value
        try:
            source = _PYTHON_TOKEN.sub(_convert_token, source) if start[1] else source
            value = _parse_json(source, partial)
        except ValueError, TypeError:
            break
        encoding_count += 1
    return value


def _strip_truncation_marker(text: str) -> str:
    marker = _TRUNCATION_MARKER.search(text, max(len(text) - _MAX_MARKER_LENGTH, 0))
    return text[: marker.start()] if marker else text


def _parse_json(text: str, partial: bool) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        # The partial parser would also accept "[1] hello", so use it only for an unexpected EOF.
        if partial and str(error).startswith("EOF"):
            return from_json(text, allow_partial="trailing-strings")
        if "hex escape" not in str(error):
            raise
        repaired = _ESCAPE.sub(lambda match: match[1] or "?", text)
        if repaired == text:
            raise
    return _parse_json(repaired, partial)


def _convert_token(token: re.Match[str]) -> str:
    if not token[1]:
        return _JSON_EQUIVALENTS.get(token[0], "")
    return '"' + _PYTHON_ESCAPE.sub(_convert_escape, token[2]) + ('"' if token[3] else "")


def _convert_escape(escape: re.Match[str]) -> str:
    if escape[1]:
        return json.dumps(chr(int(escape[1][1:], 16)))[1:-1]
    return "" if escape[2] else _JSON_EQUIVALENTS.get(escape[0], escape[0])


def _encode_json(value: Any) -> str:
    """Return the text of ``json.dumps``, which stored hashes and judge prompts depend on."""
    try:
        # msgspec is several times as fast, but spells floats and other types differently.
        if _has_only_plain_scalars(value):
            return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    except UnicodeEncodeError, TypeError, RecursionError:
        pass
    return _JSON_ENCODER.encode(value)


def _has_only_plain_scalars(container: Any) -> bool:
    if type(container) is dict:
        container = container.values()
    elif type(container) is not list:
        return False
    for item in container:
        if type(item) not in _PLAIN_SCALAR_TYPES and not _has_only_plain_scalars(item):
            return False
    return True


def to_optional_text(value: Any) -> str | None:
    """Return ``value`` as the graph stores it: a string, with other types JSON-encoded."""
    if value is None:
        return None
    text = value if isinstance(value, str) else _encode_json(value)
    if not text.isascii():
        # A str can hold a lone surrogate, which cannot be encoded downstream. Valid text is not
        # copied, since that would double the session's memory.
        try:
            text.encode()
        except UnicodeEncodeError:
            return text.encode(errors="replace").decode()
    return text


def to_number(value: Any) -> float | None:
    """Parse ``value`` as a finite number, also from a string. Return None for anything else."""
    if value is None or isinstance(value, bool):
        return None
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        return None
    return number if math.isfinite(number) else None


JsonObject = dict[str, Any]


def to_text(value: Any) -> str:
    if type(value) is str and value.isascii():
        return value
    return to_optional_text(value) or ""


def to_object(value: Any) -> JsonObject:
    return value if isinstance(value, dict) else {}


def to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def get_first_value(source: JsonObject, *keys: str) -> Any:
    """Return the value of the first of ``keys`` that is neither None nor empty in ``source``."""
    for key in keys:
        if (value := source.get(key)) is not None and value != "":
            return value
    return None
