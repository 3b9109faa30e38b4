"""Bounds on metric values. ``--threshold`` and a resource's Passed condition share these rules."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from msgspec import Struct

from cognition_protocols.base.errors import InputError
from cognition_protocols.evaluation.metrics import MetricDescription
from cognition_protocols.evaluation.outcomes import RULES_GROUP, Outcome, Scored, Skipped
from cognition_protocols.session.payloads import to_number

_EXPRESSION = re.compile(
    r"(?:(?P<protocol>[^/<>=]+)/)?(?P<metric>[^/<>=]+)(?P<operator>>=|<=|==?)"
    r"(?P<bound>[^%]+)(?P<percent>%)?"
)


@dataclass(frozen=True)
class Threshold:
    """Inclusive bounds on ``metric``. If ``protocol`` is ``None``, they apply to all protocols."""

    metric: str
    min: float | None = None
    max: float | None = None
    protocol: str | None = None
    #: Whether the bound was written as a percentage. ``min`` and ``max`` are still fractions.
    percent: bool = field(default=False, compare=False)

    @classmethod
    def parse(cls, text: str) -> Threshold:
        """Parse ``[protocol/]Metric>=0.6``. Also accepts ``<=``, ``==`` and ``60%``."""
        match = _EXPRESSION.fullmatch(text.strip())
        bound = to_number(match["bound"]) if match else None
        if match is None or bound is None:
            raise InputError(
                f"threshold {text!r} must be a metric, then >=, <= or ==, then a number or a "
                "percentage, as in 'ConcordWorstOffSatisfaction>=0.6'"
            )
        if match["percent"]:
            # Dividing floats would make 0.7% a little less than 0.007.
            bound = float(Decimal(repr(bound)) / 100)
        return cls(
            metric=match["metric"].strip(),
            min=None if match["operator"] == "<=" else bound,
            max=None if match["operator"] == ">=" else bound,
            protocol=match["protocol"] and match["protocol"].strip(),
            percent=bool(match["percent"]),
        )

    def iter_unit_warnings(self, metric: MetricDescription) -> Iterator[str]:
        """Yield a warning for each bound that seems to use a different unit than ``metric``."""
        is_fraction = metric.unit in ("share", "boolean") or metric.maximum == 1
        for bound in dict.fromkeys(limit for limit in (self.min, self.max) if limit is not None):
            prefix = f"the bound {bound:.10g} on {metric.name}"
            advice = (
                f"; for {bound:g}%, write {bound / 100:g}"
                if is_fraction and 1 < bound <= 100
                else ""
            )
            if not metric.is_in_range(bound):
                yield f"{prefix} is outside its range, {metric.range}{advice}"
            elif advice and bound > 2 and not self.percent:
                yield f"{prefix} is far above its usual range, {metric.range}{advice}"
            elif self.percent and metric.unit in ("count", "tokens"):
                yield f"{prefix} was written as a percentage, and the metric is not a share"


class ThresholdCheck(Struct, frozen=True):
    #: ``None`` for the check that a protocol was used.
    threshold: Threshold | None
    #: ``None`` when the metric has no value.
    passed: bool | None
    message: str


def check_thresholds(
    thresholds: Iterable[Threshold], metrics: Mapping[str, Sequence[Outcome]]
) -> list[ThresholdCheck]:
    """Check ``metrics``, the outcomes keyed by protocol, against ``thresholds``."""
    checks = []
    for threshold in thresholds:
        checks += [
            _check_outcome(threshold, outcome)
            for protocol, outcomes in metrics.items()
            for outcome in outcomes
            if outcome.name == threshold.metric and threshold.protocol in (None, protocol)
        ] or [
            ThresholdCheck(threshold, None, f"{threshold.metric} was not computed for this session")
        ]
    return checks


def combine_checks(checks: Iterable[ThresholdCheck]) -> bool | None:
    """Return ``False`` if any check failed, else ``None`` if any is unknown, else ``True``."""
    results = {result.passed for result in checks}
    return False if False in results else None if None in results else True


def _check_outcome(threshold: Threshold, outcome: Outcome) -> ThresholdCheck:
    is_rule = outcome.group == RULES_GROUP
    if is_rule and isinstance(outcome, Skipped) and outcome.code == "NotApplicable":
        return ThresholdCheck(threshold, True, f"{outcome.name} does not apply")
    if not isinstance(outcome, Scored):
        verb = "was skipped" if outcome.status == "skipped" else "failed"
        return ThresholdCheck(threshold, None, f"{outcome.name} {verb}: {outcome.reason}")
    message = f"{outcome.name} is {outcome.value:.10g}"
    if threshold.min is not None and outcome.value < threshold.min:
        return ThresholdCheck(threshold, False, f"{message}, below {threshold.min:.10g}")
    if threshold.max is not None and outcome.value > threshold.max:
        return ThresholdCheck(threshold, False, f"{message}, above {threshold.max:.10g}")
    return ThresholdCheck(threshold, True, message)
