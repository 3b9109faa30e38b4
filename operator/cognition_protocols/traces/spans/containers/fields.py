"""Parse ids, times and attributes, which export formats encode in several ways."""

import base64
import re
from typing import Any

from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    to_list,
    to_number,
    to_object,
    to_text,
)
from cognition_protocols.traces.values import to_unix_seconds

_TRACE_BYTES, _SPAN_BYTES = 16, 8
_HEX = re.compile(r"(?:0x)?([0-9a-fA-F]{1,32})")
_INTEGER = re.compile(r"-?[0-9]{1,19}")


def parse_trace_id(value: Any) -> str:
    return _normalize_id(value, _TRACE_BYTES)


def parse_span_id(value: Any) -> str:
    return _normalize_id(value, _SPAN_BYTES)


def _normalize_id(value: Any, size: int) -> str:
    """Normalize a ``size``-byte id to lower-case hex, so that it is equal in every back end."""
    text = to_text(value)
    if match := _HEX.fullmatch(text):
        # Jaeger drops leading zeros. A much shorter id was written by hand, and is left unchanged.
        digits = match[1].lower()
        return (digits.zfill(size * 2) if len(digits) >= size else text) if int(digits, 16) else ""
    try:
        raw = base64.b64decode(text, validate=True)
    except ValueError:
        return text
    return format_id(raw) if len(raw) == size else text


def format_id(raw: bytes) -> str:
    return raw.hex() if any(raw) else ""


def get_timestamp(record: JsonObject, *keys: str) -> float:
    for key in keys:
        number = to_number(record.get(key))
        in_nanoseconds = number is not None and key.lower().endswith("nano")
        if seconds := to_unix_seconds(
            number / 1e9 if number and in_nanoseconds else record.get(key)
        ):
            return seconds
    return 0.0


def is_error(code: Any) -> bool:
    return to_text(code).upper() in ("2", "ERROR", "STATUS_CODE_ERROR")


def parse_attributes(source: Any) -> JsonObject:
    """Parse attributes from a list of key-value pairs, an object, or an object's JSON text."""
    if isinstance(source, list):
        pairs = map(to_object, source)
        return {to_text(pair.get("key")): unwrap_any_value(pair.get("value")) for pair in pairs}
    return to_object(decode_payload(source) if isinstance(source, str) else source)


def unwrap_any_value(value: Any) -> Any:
    """Unwrap an OTLP ``AnyValue``. A plain value, as other formats write it, is unchanged."""
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and "stringValue" in value:
        return value["stringValue"]
    # Phoenix writes every AnyValue field, with all but one set to null.
    non_null = {kind: inner for kind, inner in value.items() if inner is not None}
    for kind, inner in non_null.items():
        if kind in ("arrayValue", "array_value"):
            return [unwrap_any_value(item) for item in to_list(to_object(inner).get("values"))]
        if kind in ("kvlistValue", "kvlist_value"):
            return parse_attributes(to_object(inner).get("values"))
        if kind in ("intValue", "int_value") and isinstance(inner, str):
            return int(inner) if _INTEGER.fullmatch(inner) else inner
        if kind in ("bytesValue", "bytes_value"):
            return decode_base64_text(inner)
        if kind.endswith(("Value", "_value")):
            return inner
    return value if non_null else None


def decode_base64_text(value: Any) -> str:
    """Decode base64 to text. Some instrumentations record JSON as bytes, which exports encode."""
    text = to_text(value)
    try:
        # Protobuf's JSON allows either alphabet, with or without padding.
        standard = text.replace("-", "+").replace("_", "/").rstrip("=")
        raw = base64.b64decode(standard + "=" * (-len(standard) % 4), validate=True)
    except ValueError:
        return text
    return raw.decode(errors="replace")


def rebuild_metadata(attributes: JsonObject) -> JsonObject:
    """Rebuild OpenInference's `metadata`, which Phoenix exports as one attribute per entry."""
    return (
        {"metadata": entries} | attributes
        if (entries := select_by_prefix("metadata", attributes))
        else attributes
    )


def select_by_prefix(prefix: str, values: JsonObject) -> JsonObject:
    prefix += "."
    return {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}


def add_key_prefix(prefix: str, values: JsonObject) -> JsonObject:
    return {f"{prefix}.{name}": value for name, value in values.items()}
