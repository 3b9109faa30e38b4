"""Response models of the MCP tools, and their size limit, enforced by pagination and truncation.

The models are a public format, so keys may only be added.
"""

import hashlib
import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, Self

from pydantic import Field

from cognition_protocols.base.codes import CodedWarning, WarningText
from cognition_protocols.base.errors import InputError
from cognition_protocols.base.records import Record, RecordWithWarnings
from cognition_protocols.detection.detector import Evidence
from cognition_protocols.evaluation import Outcome
from cognition_protocols.evaluation.outcomes import RuleResult
from cognition_protocols.protocols.catalog import Catalog, MetricsReport
from cognition_protocols.results.comparison.model import ComparisonReport
from cognition_protocols.results.model import Counts, SessionResult, SkillResult
from cognition_protocols.results.outcomes import format_outcomes
from cognition_protocols.results.rules import RulesReport
from cognition_protocols.results.skills import SkillsReport
from cognition_protocols.results.timeline import CallText, TimelinePage
from cognition_protocols.serve import UNTRUSTED_DATA_NOTICE

MAX_RESPONSE_BYTES = 40_000

# (maximum characters per string, maximum entries per list or dict), from loosest to strictest.
_TRUNCATION_LIMITS = ((8000, 200), (2000, 50), (500, 20), (100, 5), (20, 1))
# Never truncated. A client passes ids and cursors back in later calls, so they must be complete.
_UNTRUNCATED_KEYS = ("notice", "sessionId", "nextCursor", "cut")
_MAX_TRUNCATION_NOTES = 20


class ToolResponse(Record):
    notice: str = UNTRUSTED_DATA_NOTICE
    next_cursor: str | None = Field(
        None,
        description="Pass as cursor, with the same arguments, for the next page. Null if last.",
    )
    cut: list[str] = Field(
        [], description="Fields that were truncated. The HTTP API and the CLI return them in full."
    )


def _is_within_limit(response: ToolResponse, size: int = MAX_RESPONSE_BYTES) -> bool:
    return len(response.model_dump_json().encode()) <= size


def count_fitting_items(count: int, build: Callable[[int], ToolResponse]) -> int:
    """Return how many of ``count`` items fit in a response, but at least 1 if there are any."""
    if _is_within_limit(build(count)):
        return count
    low, high = min(count, 1), count - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if _is_within_limit(build(middle)) else (low, middle - 1)
    return low


def paginate_response[R: ToolResponse](
    response: R, field: str, get_key: Callable[[Any], object], cursor: str | None, limit: int
) -> R:
    """Return one page of the list in ``field``, which is recomputed for each request.

    The cursor contains a hash of the preceding items' keys, so a changed list raises InputError
    instead of skipping items.
    """
    items = getattr(response, field)

    def build_cursor(index: int) -> str:
        keys = sorted(repr(get_key(item)) for item in items[:index])
        return f"{index}-{hashlib.sha256(repr(keys).encode()).hexdigest()[:8]}"

    digits = (cursor or "0").partition("-")[0]
    start = int(digits) if digits.isdecimal() and len(digits) < 10 else 0
    if cursor and (cursor != build_cursor(start) or start > len(items)):
        raise InputError(
            f"invalid cursor {cursor[:80]!r}: pass nextCursor with the same arguments. "
            "If you did, the results have changed; start again without a cursor"
        )

    # The fields that every page repeats may use only half of the limit.
    envelope = truncate_response(response.model_copy(update={field: []}), MAX_RESPONSE_BYTES // 2)

    def build_page(count: int) -> R:
        end = start + count
        next_cursor = build_cursor(end) if end < len(items) else None
        return envelope.model_copy(update={field: items[start:end], "next_cursor": next_cursor})

    return build_page(count_fitting_items(min(limit, len(items) - start), build_page))


def truncate_response[R: ToolResponse](response: R, size: int = MAX_RESPONSE_BYTES) -> R:
    """Return ``response``, truncated to ``size`` bytes if necessary. ``cut`` lists what changed."""
    if _is_within_limit(response, size):
        return response
    serialized = response.model_dump(mode="json")
    for characters, entries in _TRUNCATION_LIMITS:
        truncator = _Truncator(characters, entries)
        fields = truncator.truncate_record(response, serialized, "")
        notes = truncator.notes[:_MAX_TRUNCATION_NOTES] + ["and more"] * (
            len(truncator.notes) > _MAX_TRUNCATION_NOTES
        )
        truncated = response.model_validate_json(json.dumps(fields | {"cut": response.cut + notes}))
        if _is_within_limit(truncated, size):
            return truncated
    raise InputError(
        f"the response cannot be truncated to {MAX_RESPONSE_BYTES:,} bytes; use the HTTP API"
    )


class _Truncator:
    """Traverses a value together with its JSON, in which records and dicts look the same."""

    def __init__(self, characters: int, entries: int) -> None:
        self._max_characters, self._max_entries = characters, entries
        self.notes: list[str] = []

    def truncate_record(
        self, record: Record, serialized: dict[str, Any], path: str
    ) -> dict[str, Any]:
        names = {field.alias: name for name, field in type(record).model_fields.items()}
        fields = {
            key: item
            if key in _UNTRUNCATED_KEYS or key not in names
            else self._truncate_value(getattr(record, names[key]), item, f"{path}/{key}")
            for key, item in serialized.items()
        }
        if "warningCodes" in fields:
            # Validation discards the codes unless there is one for each warning.
            fields["warningCodes"] = fields["warningCodes"][: len(fields["warnings"])]
        return fields

    def _truncate_value(self, value: object, serialized: Any, path: str) -> Any:
        if isinstance(value, Record):
            return self.truncate_record(value, serialized, path)
        if isinstance(value, str):
            # Shorter strings are names and enum values, such as a metric's status.
            return serialized if len(value) <= 64 else self._truncate_text(value, path)
        if isinstance(value, list | tuple):
            self._note_truncation(path, len(value), self._max_entries, "entries")
            pairs = zip(value[: self._max_entries], serialized, strict=False)
            return [
                self._truncate_value(*pair, f"{path}/{index}") for index, pair in enumerate(pairs)
            ]
        if isinstance(value, dict):
            self._note_truncation(path, len(value), self._max_entries, "entries")
            return {
                self._truncate_text(key, path): self._truncate_value(
                    item, serialized[key], f"{path}/{key[:40]}"
                )
                for key, item in zip(
                    list(serialized)[: self._max_entries], value.values(), strict=False
                )
            }
        return serialized

    def _truncate_text(self, text: str, path: str) -> str:
        self._note_truncation(path, len(text), self._max_characters, "characters")
        return text if len(text) <= self._max_characters else text[: self._max_characters] + "…"

    def _note_truncation(self, path: str, size: int, limit: int, unit: str) -> None:
        if size > limit:
            self.notes.append(f"{path[:120]}: the first {limit:,} of {size:,} {unit}")


class SessionOverview(RecordWithWarnings):
    """A session summary. A null count means unknown, not 0."""

    session_id: str
    start_time: datetime | None
    labels: dict[str, str]
    scores: dict[str, float]
    agents: list[str]
    protocols_enabled: list[str] = Field(description="Protocols that were enabled for an agent.")
    protocols_activated: list[str] = Field(description="Protocols that an agent definitely used.")
    verdicts: list[str] = Field(description="The outcome of each protocol, in one sentence.")
    counts: Counts
    stale_protocols: list[str] = Field(
        description="Protocols whose results are missing or from an older revision.",
        default_factory=list,
        exclude_if=lambda names: not names,
    )
    warnings: list[WarningText] = Field(description="Limitations of the result, and errors.")

    @classmethod
    def from_result(cls, result: SessionResult, catalog: Catalog) -> Self:
        warnings = [
            CodedWarning("NotEvaluated", f"{problem.protocol} failed: {problem.message}")
            for problem in result.problems
        ]
        derived = {
            "verdicts": format_outcomes(result, catalog),
            "warnings": warnings + result.warnings,
        }
        copied = {name: getattr(result, name) for name in cls.model_fields if name not in derived}
        return cls.model_validate(copied | derived)


class SessionsResponse(ToolResponse, RecordWithWarnings):
    sessions: list[SessionOverview]
    warnings: list[WarningText] = Field(description="Reasons why the list may be incomplete.")


class ProtocolOverview(Record):
    name: str
    agents_enabled: list[str]
    agents_activated: list[str]
    agents_uncertain: list[str] = Field(description="Agents that may have used it. See warnings.")
    finished: bool | None
    counts: Counts | None = Field(description="Totals of the protocol's model calls.")


class ProtocolMetric(Record):
    protocol: str
    metric: Outcome


class ProtocolRule(Record):
    protocol: str
    rule: RuleResult


class ProtocolEvidence(Record):
    protocol: str
    evidence: Evidence


class ProtocolDetails(Record):
    protocol: str
    details: dict[str, Any]


class SessionResponse(ToolResponse):
    session: SessionOverview
    protocols: list[ProtocolOverview]
    part: str
    total: int | None = Field(description="The item count on all pages. Null if not stored.")
    items: list[ProtocolMetric | ProtocolRule | ProtocolEvidence | ProtocolDetails | SkillResult]


class TimelineResponse(ToolResponse):
    timeline: TimelinePage | None = Field(None, description="Set unless call was passed.")
    text: CallText | None = Field(None, description="Set if call was passed.")


class CompareResponse(ComparisonReport, ToolResponse):
    total: int = Field(description="The number of comparisons on all pages.")


class RulesResponse(RulesReport, ToolResponse):
    total: int = Field(description="The number of rules on all pages.")


class SkillsResponse(SkillsReport, ToolResponse):
    total: int = Field(description="The number of skills on all pages.")


class MetricsResponse(MetricsReport, ToolResponse):
    total: int = Field(description="The number of metrics on all pages.")
