"""Remove vendor prompts and machine-specific details from a recorded value."""

import json
import platform
import re
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from tools.harnesses import scenarios
from tools.harnesses.harness import KEY, Harness

PLACEHOLDER = "[omitted]"

_TAG = r"</?[\w -]+>"
_PRESERVED_PATTERNS = (
    r"^\s*</?([\w-]*skill[\w-]*|name|description|location|instructions)>$",
    r"^\s*<(name|location)>[^<]*</(name|location)>$",
    r"^\s*<description>|</description>$",
)
_SCHEMAS = {
    "input_schema",
    "inputSchema",
    "parameters",
    "parametersJsonSchema",
    "parameters_json_schema",
}
_MEASUREMENT_KEY = re.compile(
    r"(?i:duration|latency|elapsed|ttft|time_?to_?first|per_?second|wall_time|[._]ms$|_ns$)"
    r"|[a-z]Ms$|msTo|^(process\.pid|thread\.id|fiberId)$"
)
_TIMESTAMP_KEY = re.compile(r"_at_|AtMs|time_ms|unix")
_MEASUREMENT_IN_TEXT = re.compile(
    r"(Wall time:? |wall_time_seconds\":|Duration: |PGID: |active for )[\d.]+(e-\d+)?"
)
# Minimum word counts of vendor prose: for a line that was sent to the model, and for any other.
_WORDS_IF_SENT, _WORDS = 4, 14
_MAX_SCENARIO_LINE_LENGTH = 400


class Redactor:
    def __init__(self, harness: Harness, requests: list[dict], install_directory: Path):
        self._request_text = "\n".join(set(iter_strings(requests)))
        self._preserved_pattern = re.compile(
            "|".join((*_PRESERVED_PATTERNS, *harness.preserved_patterns))
        )
        self._scenario_texts = scenarios.list_scenario_texts()
        self._replacements = {
            str(install_directory): "/opt/harness",
            sys.base_prefix + "/lib": "/usr/lib",
            platform.release(): "0.0.0",
            KEY: PLACEHOLDER,
        }

    def value(self, value: Any, key: str = "") -> Any:
        if isinstance(value, list):
            return [self.value(item, key) for item in value]
        if isinstance(value, dict):
            return self._redact_object(value, key)
        if (
            _MEASUREMENT_KEY.search(key)
            and not _TIMESTAMP_KEY.search(key)
            and re.fullmatch(r"\d[\d.e-]*", str(value))
        ):
            return type(value)(1)
        return self._redact_string(value, key) if isinstance(value, str) else value

    def _redact_object(self, fields: dict, key: str) -> dict:
        if key.rpartition(".")[2] in _SCHEMAS and "properties" in fields:
            return {"type": "object"}
        if fields.keys() == {"key", "value"} and isinstance(fields["value"], dict):
            # An OTLP attribute, whose name is not the key of its value.
            typed = {
                kind: self.value(item, fields["key"]) for kind, item in fields["value"].items()
            }
            return fields | {"value": typed}
        return {name: self.value(item, name) for name, item in fields.items()}

    def _redact_string(self, text: str, key: str) -> str:
        if text.startswith(("{", "[", '"')):
            try:
                parsed = json.loads(text)
            except ValueError:
                pass
            else:
                redacted = self.value(parsed, key)
                return text if redacted == parsed else dumps(redacted)
        if key.endswith("stacktrace"):
            return PLACEHOLDER
        for original, replacement in self._replacements.items():
            text = text.replace(original, replacement)
        lines = text.split("\n")
        if any(map(self._is_prose, lines)):
            text = "\n".join(self._redact_lines(text.strip().split("\n")))
        return _MEASUREMENT_IN_TEXT.sub(r"\g<1>1", text)

    def _redact_lines(self, lines: list[str]) -> list[str]:
        has_scenario_text = any(map(self._is_scenario_text, lines))
        parts = [
            self._redact_line(line) if has_scenario_text else _mask_text(line) for line in lines
        ]
        # The enclosing tags distinguish text that a harness injected from text that a user typed.
        for index in (0, -1):
            if re.fullmatch(_TAG, lines[index]):
                parts[index] = lines[index]
        return [line for line, _ in groupby(filter(str.strip, parts))]

    def _is_scenario_text(self, line: str) -> bool:
        return len(line) <= _MAX_SCENARIO_LINE_LENGTH and any(
            text in line for text in self._scenario_texts
        )

    def _is_prose(self, line: str) -> bool:
        words = len(self._preserved_pattern.sub("", line).split())
        if words < _WORDS_IF_SENT or self._is_scenario_text(line):
            return False
        return words >= _WORDS or self._is_sent(line)

    def _is_sent(self, line: str) -> bool:
        for original, replacement in self._replacements.items():
            line = line.replace(replacement, original)
        return line.strip() in self._request_text

    def _redact_line(self, line: str) -> str:
        """Return `line` with a placeholder for each segment that no preserved pattern matches."""
        if self._is_scenario_text(line):
            return line
        parts, end = [], 0
        for match in self._preserved_pattern.finditer(line):
            parts += [_mask_text(line[end : match.start()]), match[0]]
            end = match.end()
        return "".join([*parts, _mask_text(line[end:])])


def _mask_text(text: str) -> str:
    return PLACEHOLDER if text.strip() else text


def dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_strings(item)
