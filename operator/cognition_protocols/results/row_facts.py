"""The compact form of a result, which stores keep so that ``serve`` need not read whole results.

A result is split into its own numbers, names, labels and verdicts, and an *outline*: the other
fields that ``build_row`` reads. An outline must have nothing that varies freely between sessions,
because a reader builds and keeps one ``RowTemplate`` for each distinct one.

Staleness, declared protocols and ``--no-content`` are applied on read, so none of them
invalidates stored facts.
"""

import math
from array import array
from collections.abc import Container, Iterable
from compression import zstd
from functools import lru_cache
from typing import Any, Self, TypedDict

import msgspec
from msgspec import msgpack

from cognition_protocols.base.codes import get_code
from cognition_protocols.evaluation import Outcome, ProtocolProfile, Scored, Skipped
from cognition_protocols.evaluation.outcomes import RuleStatus
from cognition_protocols.protocols.builtin import METRIC_SETS
from cognition_protocols.protocols.catalog import DEFAULT_PROFILE, Catalog
from cognition_protocols.results.filters import list_label_pairs
from cognition_protocols.results.model import ProtocolResult, SessionResult
from cognition_protocols.results.outcomes import classify_outcome, format_outcome
from cognition_protocols.results.row_names import RowNames, group_detected_names, group_rule_names

# Increment it when a field changes, or a built-in profile describes a stored run differently.
# Facts of another format are rebuilt from their results.
_FORMAT = 2
_STALE_CODES = {"Stale", "ProtocolChanged"}
_INCOMPLETE_CODES = {"NotEvaluated", "EarlierResults"}
_FINDING_FIELDS = ("name", "enabled", "activated", "enabled_evidence", "revision")
#: The first of these that any rule has is the status of the whole session.
_RULE_STATUS_PRECEDENCE: tuple[RuleStatus, ...] = ("violated", "unknown", "passed")

type LabelPairs = tuple[tuple[str, str], ...]


class RowNumbers(TypedDict):
    #: Milliseconds since the Unix epoch, as in JavaScript.
    time: float | None
    tokens: int | None
    dollars: float | None
    seconds: float | None
    dollarsLowerBound: float | None


def get_row_numbers(result: SessionResult) -> RowNumbers:
    return {
        "time": result.start_time.timestamp() * 1000 if result.start_time else None,
        "tokens": result.counts.total_tokens,
        "dollars": result.counts.dollars,
        "seconds": result.counts.seconds,
        "dollarsLowerBound": result.counts.dollars_lower_bound,
    }


def combine_rule_statuses(statuses: Container[str]) -> RuleStatus:
    return next((item for item in _RULE_STATUS_PRECEDENCE if item in statuses), "not-applicable")


class EvaluationFacts(msgspec.Struct, array_like=True, gc=False, tag=_FORMAT):
    protocol: str
    #: The value of ``get_profile_key`` for the profile that gave the outcome and the verdicts.
    profile_key: str
    outline: bytes
    dollars: float | None
    #: The values of the metrics that are scored in ``outline``, as packed doubles. NaN is skipped.
    values: bytes
    names: RowNames
    verdict: str
    #: ``None`` if it equals ``verdict``.
    redacted_verdict: str | None

    @classmethod
    def from_run(
        cls, run: ProtocolResult, catalog: Catalog | None = None, *, has_failed: bool = False
    ) -> Self:
        """``run`` must be activated. Without ``catalog``, use the built-in profiles."""
        profile = catalog.get_profile(run.name) if catalog else _get_builtin_profile(run.name)
        verdict, redacted_verdict = format_outcome(run, profile, used=True), None
        if (summary := profile.redact_summary(run)) != run.summary:
            redacted_run = run.model_copy(update={"summary": summary})
            redacted_verdict = format_outcome(redacted_run, profile, used=True)
        values = [_get_stored_value(metric, run.finished) for metric in run.metrics]
        # Each rule's own status is in ``names``.
        status = combine_rule_statuses({rule.status for rule in run.rules})
        outline = {
            "name": run.name,
            "finished": run.finished,
            "revision": run.revision,
            "metrics": list(map(_outline_metric, run.metrics, values, strict=True)),
            "rules": [{"name": rule.name, "status": status} for rule in run.rules],
        }
        outcome = classify_outcome(run, profile, used=True, has_failed=has_failed)
        return cls(
            run.name,
            get_profile_key(run.name, catalog) if catalog else "",
            _encode_outline([outcome, outline]),
            run.counts.dollars if run.counts else None,
            array("d", [value for value in values if value is not None]).tobytes(),
            group_rule_names(run),
            verdict,
            redacted_verdict,
        )

    def encode(self) -> bytes:
        return msgpack.encode(self)


class RowFacts(msgspec.Struct, array_like=True, gc=False, tag=_FORMAT):
    outline: bytes
    #: The values of ``get_row_numbers``.
    numbers: tuple[float | None, ...]
    scores: dict[str, float]
    names: RowNames
    #: Each skill's name and ``used``, encoded like an outline. Only declared protocols test them.
    skills: bytes
    labels: LabelPairs
    mixed_labels: LabelPairs
    evaluations: list[EvaluationFacts]
    #: Whether an evaluation is missing, or has results from an earlier run.
    is_incomplete: bool
    #: This field and the next are never stored.
    has_session_changed: bool = False
    #: ``None`` means that they are found from the reader's catalog.
    stale_protocols: tuple[str, ...] | None = None

    @classmethod
    def from_result(cls, result: SessionResult, catalog: Catalog | None = None) -> Self:
        facts, failed = cls.from_detection(result), {item.protocol for item in result.failures}
        facts.evaluations = [
            EvaluationFacts.from_run(run, catalog, has_failed=run.name in failed)
            for run in result.protocols
            if run.activated
        ]
        return facts

    @classmethod
    def from_detection(cls, result: SessionResult) -> Self:
        """Return the facts of ``result`` without ``evaluations``."""
        codes = set(map(get_code, result.warnings))
        numbers: Iterable[Any] = get_row_numbers(result).values()
        return cls(
            _encode_outline(
                [bool(codes - _STALE_CODES - _INCOMPLETE_CODES), _outline_detection(result)]
            ),
            tuple(None if number is None else float(number) for number in numbers),
            result.scores,
            group_detected_names(result),
            _encode_outline([(skill.name, skill.used) for skill in result.skills or ()]),
            tuple(result.labels.items()),
            tuple(list_label_pairs({}, result.mixed_labels)),
            [],
            is_incomplete=bool(codes & _INCOMPLETE_CODES),
            has_session_changed=result.has_session_changed,
            stale_protocols=tuple(result.stale_protocols),
        )

    def encode(self, *, with_evaluations: bool = True) -> bytes:
        return msgpack.encode(
            msgspec.structs.replace(
                self,
                evaluations=self.evaluations if with_evaluations else [],
                has_session_changed=False,
                stale_protocols=None,
            )
        )


_decode_facts = msgpack.Decoder(RowFacts).decode
_decode_evaluation = msgpack.Decoder(EvaluationFacts).decode


def decode_row_facts(
    data: bytes, has_session_changed: bool, evaluations: list[bytes] | None = None
) -> RowFacts | None:
    """``evaluations`` were encoded separately. Return None if any part has another format."""
    try:
        facts = _decode_facts(data)
        if evaluations:
            facts.evaluations = list(map(_decode_evaluation, evaluations))
    except msgspec.DecodeError:
        return None
    facts.has_session_changed = has_session_changed
    return facts


def _get_builtin_profile(protocol: str) -> ProtocolProfile:
    metric_set = METRIC_SETS.get(protocol)
    return (metric_set and metric_set.profile) or DEFAULT_PROFILE


def get_profile_key(protocol: str, catalog: Catalog) -> str:
    """Identify the code of the profile of ``protocol``. The key of the built-in one is empty."""
    if (profile := catalog.get_profile(protocol)) is _get_builtin_profile(protocol):
        return ""
    return f"{type(profile).__module__}.{type(profile).__name__} {_list_plugin_versions(catalog)}"


@lru_cache(1)
def _list_plugin_versions(catalog: Catalog) -> list[str]:
    return [plugin.dist.version for plugin in catalog.evaluators.entry_points if plugin.dist]


def _encode_outline(outline: object) -> bytes:
    return zstd.compress(msgpack.encode(outline), 1)


def decode_outline(data: bytes) -> Any:
    return msgpack.decode(zstd.decompress(data))


def _outline_detection(result: SessionResult) -> dict[str, object]:
    return {
        "counts": {"dollars": None if result.counts.dollars is None else 0},
        "use_seen": result.use_seen,
        "revisions": result.revisions,
        "failures": [
            {"protocol": item.protocol, "reason": item.reason, "message": ""}
            for item in result.failures
        ],
        "protocols": list(map(_outline_finding, result.protocols)),
    }


def _outline_finding(run: ProtocolResult) -> dict[str, object]:
    outline = {name: getattr(run, name) for name in _FINDING_FIELDS}
    if run.agents_uncertain:
        outline["agents_uncertain"] = [""]
    if any(item.kind == "attempted" for item in run.evidence):
        outline["evidence"] = [{"kind": "attempted", "agent": "", "skill": ""}]
    return outline


def _get_stored_value(metric: Outcome, finished: bool | None) -> float | None:
    """Return None if the status of ``metric`` matters to the template."""
    if isinstance(metric, Scored):
        return metric.value
    # In an unfinished run, a skipped metric may count as its ``if_unfinished``.
    return math.nan if isinstance(metric, Skipped) and finished is not False else None


def _outline_metric(metric: Outcome, stored_value: float | None) -> dict[str, object]:
    outline = {"name": metric.name, "unit": metric.unit}
    if stored_value is None:
        return {**outline, "status": metric.status, "reason": "", "code": ""}
    return {**outline, "status": "scored", "value": 0}
