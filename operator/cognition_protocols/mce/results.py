"""Converts between outcomes and the MCE result objects that existing plugins return."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from cognition_protocols.evaluation.metrics import Evaluation
from cognition_protocols.evaluation.outcomes import Failed, JudgeUsage, Outcome, Scored, Skipped
from cognition_protocols.session.payloads import to_number, to_optional_text

# Far beyond any real call, and small enough for sums to fit the graph's integers.
_MAX_TOKENS = 10**12


@dataclass
class MetricResult:
    """Has the fields of ``mce.core.types.MetricResult``."""

    metric_id: str
    resource_id: str
    provider: str = ""
    timestamp: datetime = field(default_factory=lambda: datetime.now(UTC))
    value: float = 0.0
    reasoning: str = ""
    metric_class: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def collect_outcomes(evaluation: Evaluation) -> list[Outcome]:
    """Return all outcomes of ``evaluation``. An entry in ``failed`` counts as skipped."""
    if not isinstance(evaluation, Evaluation):
        raise TypeError(f"an evaluator must return an Evaluation, not {type(evaluation).__name__}")
    return [
        *evaluation.outcomes,
        *map(read_result, evaluation.passed),
        *(_to_skipped(result, _get_text(result, "metric_id")) for result in evaluation.failed),
    ]


def read_result(result: Any, name: str = "") -> Outcome:
    """Convert an MCE ``result`` to an outcome. ``name`` is used if it has no ``metric_id``."""
    name = _get_text(result, "metric_id") or name
    if not name:
        raise TypeError(
            f"a result must have a metric_id, and this {type(result).__name__} has none"
        )
    value = _get_field(result, "value")
    if _get_field(result, "error") or value is None:
        return _to_skipped(result, name)
    number = float(value) if isinstance(value, bool) else to_number(value)
    if number is None:
        reason = f"its value, a {type(value).__name__}, is not a finite number"
        return Failed(name=name, reason=reason)
    return Scored(
        name=name,
        value=number,
        reasoning=_get_text(result, "reasoning"),
        provider=_get_text(result, "provider") or "API",
        judge=_parse_judge_usage(_get_field(result, "metadata")),
    )


def to_metric_result(outcome: Scored | Skipped, session_id: str) -> MetricResult:
    if isinstance(outcome, Skipped):
        metadata = {"skip_code": outcome.code}
        return MetricResult(outcome.name, session_id, error=outcome.reason, metadata=metadata)
    usage = outcome.judge.model_dump(by_alias=False) if outcome.judge else {}
    if usage:  # MCE results use 0 for an unknown cost.
        usage["cost_usd"] = usage["cost_usd"] or 0.0
    return MetricResult(
        outcome.name,
        session_id,
        outcome.provider,
        value=outcome.value,
        reasoning=outcome.reasoning,
        metadata={f"evaluation_{key}": value for key, value in usage.items()},
    )


def to_legacy_evaluation(evaluation: Evaluation, session_id: str) -> Evaluation:
    """Move outcomes into ``passed`` and ``failed``, except failures, which would read as skips."""
    outcomes = evaluation.outcomes
    return replace(
        evaluation,
        passed=[
            to_metric_result(outcome, session_id)
            for outcome in outcomes
            if isinstance(outcome, Scored)
        ],
        failed=[
            to_metric_result(outcome, session_id)
            for outcome in outcomes
            if isinstance(outcome, Skipped)
        ],
        outcomes=[outcome for outcome in outcomes if isinstance(outcome, Failed)],
    )


def _get_field(result: Any, name: str) -> Any:
    return result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)


def _get_text(result: Any, name: str) -> str:
    value = _get_field(result, name)
    return to_optional_text(str(value) if isinstance(value, Exception) else value) or ""


def _to_skipped(result: Any, name: str) -> Skipped:
    reason = (
        _get_text(result, "error") or _get_text(result, "reasoning") or "the plugin gave no value"
    )
    name = name or (result if isinstance(result, str) else "unnamed")
    code = _get_text(_get_field(result, "metadata"), "skip_code") or "Other"
    return Skipped(name=name, reason=reason, code=code)


def _parse_judge_usage(metadata: Any) -> JudgeUsage | None:
    def get_token_count(kind: str) -> int:
        count = to_number(_get_field(metadata, f"evaluation_{kind}_tokens")) or 0
        return int(count) if 0 < count < _MAX_TOKENS else 0

    usage = JudgeUsage(
        model=_get_text(metadata, "evaluation_model"),
        # The stored total is prompt + completion, but a plugin may report only the total.
        prompt_tokens=get_token_count("prompt")
        or max(get_token_count("total") - get_token_count("completion"), 0),
        completion_tokens=get_token_count("completion"),
        cost_usd=to_number(_get_field(metadata, "evaluation_cost_usd")) or 0.0,
    )
    if usage.prompt_tokens + usage.completion_tokens and not usage.cost_usd:
        usage.cost_usd = None
    return None if usage == JudgeUsage() else usage
