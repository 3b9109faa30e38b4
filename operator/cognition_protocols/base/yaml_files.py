"""Read users' YAML files, and report each error in one line."""

import unicodedata
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.formatting import escape_unprintable
from cognition_protocols.base.lazy_loading import defer_regex

# Text copied from a web page often contains these spaces, which YAML treats as letters.
_UNICODE_SPACE = r"[\u00a0\u2000-\u200b\u202f\u205f\u3000]"
_AROUND_VALUE = defer_regex(rf"^:?{_UNICODE_SPACE}|{_UNICODE_SPACE}(?=#|$)")
_AROUND_KEY = defer_regex(rf"{_AROUND_VALUE.pattern}|(?:^-|^---|:){_UNICODE_SPACE}")


class _StrictLoader(yaml.SafeLoader):
    """Rejects what PyYAML would silently misread: duplicate keys and Unicode spaces."""

    def fetch_plain(self) -> None:
        misplaced = _AROUND_KEY if self.allow_simple_key else _AROUND_VALUE
        super().fetch_plain()
        token: Any = self.tokens[-1]
        if match := misplaced.search(token.value):
            space = match[0][-1]
            name = f"{unicodedata.name(space).lower()} (U+{ord(space):04X})"
            raise yaml.MarkedYAMLError(
                problem=f"the {name} is not whitespace in YAML; use an ASCII space",
                problem_mark=token.start_mark,
            )

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                )
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: Any) -> str:
        # JSON escapes an emoji as a surrogate pair, which PyYAML does not combine.
        code_units = str(super().construct_scalar(node)).encode("utf-16-le", "surrogatepass")
        return code_units.decode("utf-16-le", "surrogatepass")


class _TextLoader(_StrictLoader):
    """Loads scalars such as ``007``, ``2026-01-02`` and ``no`` as strings."""


for _kind in ("int", "float", "bool", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", _TextLoader.construct_scalar)


def read_documents(path: Path) -> list[Any]:
    """Return the non-empty YAML documents in the file at ``path``."""
    try:
        return parse_documents(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def parse_documents(source: bytes | str, path: Path, *, as_text: bool = False) -> list[Any]:
    """Return the non-empty YAML documents in ``source``. Errors name ``path`` as its origin.

    With ``as_text``, every value but null is a string.
    """
    try:
        documents = list(yaml.load_all(source, _TextLoader if as_text else _StrictLoader))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(f"{path}: {line}not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{path}: not a text file in UTF-8") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid YAML: {error}") from None
    return [document for document in documents if document is not None]


def iter_resources(path: Path, kind: str) -> Iterator[tuple[str, Any]]:
    """Yield the location and body of each resource: separate documents, or a kubectl list."""
    documents = [item for document in read_documents(path) for item in _unwrap_list(document)]
    if not documents:
        raise InputError(f"{path}: contains no {kind}")
    for number, document in enumerate(documents, 1):
        yield f"{path}: document {number}" if len(documents) > 1 else str(path), document


def _unwrap_list(document: Any) -> list[Any]:
    items = document.get("items") if isinstance(document, dict) else None
    return items if isinstance(items, list) else [document]


def strip_resource_header(document: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a resource in which an unknown key is an error.

    The API server adds keys to ``metadata`` and ``status``.
    """
    body_fields = {
        key: value
        for key, value in document.items()
        if key not in ("kind", "apiVersion", "metadata", "status")
    }
    # Treat a null value as an absent key, as the API server does.
    if isinstance(spec := body_fields.get("spec"), dict):
        body_fields["spec"] = {key: value for key, value in spec.items() if value is not None}
    return body_fields


def get_primary_error(error: ValidationError) -> ErrorDetails:
    """Return the error to report. An unknown key is preferred: it explains a missing key."""
    return min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")


def format_validation_error(error: ValidationError, message: str = "") -> str:
    """Describe the primary error and its location. ``message`` replaces pydantic's message."""
    problem = get_primary_error(error)
    message = message or {
        "extra_forbidden": "unknown key",
        "model_type": "must be a mapping of keys to values",
    }.get(problem["type"], problem["msg"].removeprefix("Value error, "))
    location = "".join(
        f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]
    )
    return escape_unprintable(f"{location.removeprefix('.')}: {message}") if location else message
