"""Metric definitions, and the evaluators that compute them.

A protocol parses a session once into its own run type. Its metrics are functions of that run,
registered with their documentation in a ``MetricSet``.
"""

import json
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import force_setattr

from cognition_protocols.base.codes import SkipCode
from cognition_protocols.base.errors import Error
from cognition_protocols.evaluation.outcomes import (
    Failed,
    JudgeUsage,
    Outcome,
    RuleResult,
    Scored,
    Skipped,
    format_error,
)
from cognition_protocols.evaluation.profile import ProtocolProfile
from cognition_protocols.evaluation.questions import Judge, Verdict
from cognition_protocols.session import LLMCall, Session

#: The session and judge of the running ``evaluate(session_id)`` call, for nested evaluators.
EVALUATION_CONTEXT: ContextVar[tuple[Session, Judge]] = ContextVar("being_evaluated")


@dataclass
class Evaluation:
    #: Result objects in the shape of the platform's metrics engine.
    passed: list[Any] = field(default_factory=list)
    #: Results of the platform's engine that have no value. They count as skipped.
    failed: list[Any] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    #: A one-sentence summary of the run.
    summary: str = ""
    #: Whether the protocol reached its end; ``None`` if unknown.
    finished: bool | None = None
    #: JSON data for the protocol's own charts.
    details: dict[str, Any] = field(default_factory=dict)
    #: The calls that belong to the protocol, used to compute its share of tokens and cost.
    model_calls: Sequence[LLMCall] = ()
    #: By metric name, the ``reasoning`` for the platform's UI where it differs from our own.
    platform_reasoning: dict[str, str] = field(default_factory=dict)
    #: The results of a declared protocol's rules.
    rules: Sequence[RuleResult] = ()


class ProtocolEvaluator:
    """Computes the metrics of one protocol. It runs off the event loop, so it may block.

    Implement ``evaluate_session``. An evaluator that reads the session by itself may implement
    ``evaluate`` instead.
    """

    name: str = ""
    #: How reports present its results. ``None`` selects the default.
    profile: ProtocolProfile | None = None

    def evaluate_session(self, session: Session, judge: Judge) -> Evaluation:
        token = EVALUATION_CONTEXT.set((session, judge))
        try:
            return self.evaluate(session.id)
        finally:
            EVALUATION_CONTEXT.reset(token)

    def evaluate(self, session_id: str) -> Evaluation:
        raise NotImplementedError(f"{type(self).__name__} must implement evaluate_session")


logger = logging.getLogger(__name__)

Unit = Literal["boolean", "share", "score", "count", "tokens"]

_NUMBER = r"-?\d+(?:\.\d+)?"
_RANGE = re.compile(rf"({_NUMBER}) (?:or more|(?:to|or) ({_NUMBER})(, or more\b.*)?)")


class Skip(Exception):
    """Raised, with the reason, when a metric does not apply."""

    code: SkipCode = "Other"
    #: The run's summary if every metric is skipped. By default, the reason.
    summary = ""

    def __init__(self, *args: object, code: SkipCode = "Other", summary: str = "") -> None:
        super().__init__(*args)
        self.code, self.summary = code, summary


@dataclass(frozen=True)
class Score:
    value: float
    #: An actionable explanation of ``value``.
    reasoning: str = ""
    #: A list or dict that the platform's API shows as structured details.
    details: Any = None
    #: The judge verdicts that ``value`` is based on.
    verdicts: Sequence[Verdict] = ()
    #: Replaces ``details`` on the ``MetricResult`` node, for a table in the platform's UI.
    platform_details: Any = field(default=None, compare=False)


@dataclass(frozen=True)
class Overview:
    """The summary of a run. See the fields of the same names in ``Evaluation``."""

    summary: str = ""
    finished: bool | None = None
    details: dict[str, Any] = field(default_factory=dict)
    model_calls: Sequence[LLMCall] = ()
    rules: Sequence[RuleResult] = ()


class MetricDescription(Struct, frozen=True, kw_only=True):
    name: str
    formula: str
    group: str = "other"
    unit: Unit = "score"
    #: Free text. The forms "0 to 5", "0 or 1" and "1 or more" set ``minimum`` and ``maximum``.
    range: str = ""
    better: Literal["higher", "lower", "neither"] = "neither"
    skipped_when: str = ""
    judged: bool = False
    #: For a boolean metric that is skipped when a run does not finish: the value that such a run
    #: contributes to a rate. Without it, the rate would omit the worst runs.
    if_unfinished: float | None = None
    #: The bounds of the value; ``None`` if unbounded or unknown.
    minimum: float | None = None
    maximum: float | None = None

    def __post_init__(self) -> None:
        if match := _RANGE.fullmatch(self.range):
            force_setattr(self, "minimum", float(match[1]))
            if match[2] and not match[3]:
                force_setattr(self, "maximum", float(match[2]))

    @property
    def is_boolean(self) -> bool:
        return self.unit == "boolean"

    def is_in_range(self, value: float) -> bool:
        """Whether ``value`` is within the metric's range."""
        too_low = self.minimum is not None and value < self.minimum
        return not too_low and (self.maximum is None or value <= self.maximum)

    def get_aggregate_value(
        self, outcome: Outcome, finished: bool | None, *, has_judge: bool = False
    ) -> float | None:
        """Return the value that ``outcome`` contributes to a mean, or ``None`` to exclude it.

        ``finished`` is the field of the protocol result that contains ``outcome``.
        """
        if isinstance(outcome, Scored):
            return outcome.value
        # Without a judge, finished runs have no value, so only unfinished runs would count.
        if self.judged and not has_judge:
            return None
        return self.if_unfinished if isinstance(outcome, Skipped) and finished is False else None


class MetricDefinition[Run](MetricDescription, frozen=True, kw_only=True):
    compute: Callable[[Run, Judge], Score]


class MetricSet[Run]:
    """The metrics of one provider.

    If ``read`` raises ``Skip``, all metrics are skipped.
    """

    def __init__(
        self,
        provider: str,
        read: Callable[[Session], Run],
        overview: Callable[[Run], Overview] = lambda run: Overview(),
        *,
        profile: ProtocolProfile | None = None,
    ) -> None:
        self.provider = provider
        self.profile = profile
        self.definitions: dict[str, MetricDefinition[Run]] = {}
        self._read = read
        self._overview = overview

    def metric(
        self,
        name: str,
        *,
        formula: str,
        group: str = "other",
        unit: Unit = "score",
        range: str = "",
        better: Literal["higher", "lower", "neither"] = "neither",
        skipped_when: str = "",
        judged: bool = False,
        if_unfinished: float | None = None,
    ) -> Callable[[Callable[..., Score]], Callable[..., Score]]:
        """Register ``function(run)``, or ``function(run, judge)`` if it is ``judged``."""

        def register(function: Callable[..., Score]) -> Callable[..., Score]:
            self.definitions[name] = MetricDefinition(
                name=name,
                group=group,
                unit=unit,
                range=range or _DEFAULT_RANGES[unit],
                better=better,
                formula=formula,
                skipped_when=skipped_when,
                judged=judged,
                if_unfinished=if_unfinished,
                compute=function if judged else lambda run, _: function(run),
            )
            return function

        return register

    def evaluate(
        self, session: Session, judge: Judge, names: Sequence[str] | None = None
    ) -> Evaluation:
        """Compute the metrics ``names``, by default all. One failure does not stop the others."""
        selected = [self.definitions[n] for n in (self.definitions if names is None else names)]
        try:
            run = self._read(session)
        except Skip as skip:
            outcomes: list[Outcome] = [
                to_error_outcome(skip, **_get_outcome_fields(d)) for d in selected
            ]
            return Evaluation(outcomes=outcomes, summary=skip.summary or str(skip))
        counted_keys: set[str] = set()
        overview = self._overview(run)
        platform_reasoning: dict[str, str] = {}
        return Evaluation(
            outcomes=[
                self._compute_outcome(metric, run, judge, counted_keys, platform_reasoning)
                for metric in selected
            ],
            platform_reasoning=platform_reasoning,
            summary=overview.summary,
            finished=overview.finished,
            details=overview.details,
            model_calls=overview.model_calls,
            rules=overview.rules,
        )

    def _compute_outcome(
        self,
        metric: MetricDefinition[Run],
        run: Run,
        judge: Judge,
        counted_keys: set[str],
        platform_reasoning: dict[str, str],
    ) -> Outcome:
        try:
            score = metric.compute(run, judge)
            if (details := score.platform_details) is not None:
                platform_reasoning[metric.name] = _format_reasoning(score.reasoning, details)
            return Scored(
                **_get_outcome_fields(metric),
                value=float(score.value),
                reasoning=_format_reasoning(score.reasoning, score.details),
                provider=self.provider,
                judge=sum_judge_usage(score.verdicts, counted_keys),
            )
        except (Exception, SystemExit) as error:
            return to_error_outcome(error, **_get_outcome_fields(metric))


class MetricSetEvaluator(ProtocolEvaluator):
    """Evaluates the protocol ``name`` with every metric of a set."""

    def __init__(self, name: str, metrics: MetricSet[Any]) -> None:
        self.name = name
        self.metrics = metrics
        self.profile = metrics.profile

    def list_metrics(self) -> list[MetricDescription]:
        return list(self.metrics.definitions.values())

    def evaluate_session(self, session: Session, judge: Judge) -> Evaluation:
        return self.metrics.evaluate(session, judge)


def format_unknown_metric(name: str, known: Iterable[str]) -> str:
    """Return the error message for metric ``name``, suggesting the closest of ``known``."""
    by_lower_case = {known_name.lower(): known_name for known_name in sorted(known)}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    if nearest:
        return f"unknown metric {name!r}; did you mean {by_lower_case[nearest[0]]!r}?"
    return f"unknown metric {name!r}; `cognition-protocols metrics` lists the known ones"


def to_error_outcome(error: BaseException, name: str, **fields: str) -> Skipped | Failed:
    """Convert ``error``, raised while computing metric ``name``, to its outcome."""
    if isinstance(error, Skip):
        return Skipped(name=name, reason=str(error), code=error.code, **fields)
    failed = Failed(name=name, reason=format_error(error), **fields)
    if isinstance(error, Error):
        failed.cause, failed.permanent = error.reason, error.permanent
    else:
        logger.error("metric %r failed", name, exc_info=error)
    return failed


_DEFAULT_RANGES = {
    "boolean": "0 or 1",
    "share": "0 to 1",
    "count": "0 or more",
    "tokens": "0 or more",
    "score": "any number",
}


def _get_outcome_fields(metric: MetricDefinition[Any]) -> dict[str, Any]:
    return {"name": metric.name, "group": metric.group, "unit": metric.unit}


def _format_reasoning(text: str, details: Any) -> str:
    if details is None:
        return text
    encoded = json.dumps(details, ensure_ascii=False, allow_nan=False)
    # The platform's API looks for the details after the first "; " only.
    return f"{text.replace('; ', ', ')}; {encoded}" if text else encoded


def sum_judge_usage(verdicts: Sequence[Verdict], counted_keys: set[str]) -> JudgeUsage | None:
    """Return the usage of ``verdicts`` not in ``counted_keys``, so that totals count each once."""
    if not verdicts:
        return None
    new_verdicts = {verdict.key: verdict for verdict in verdicts if verdict.key not in counted_keys}
    counted_keys.update(new_verdicts)
    costs = [verdict.dollars for verdict in new_verdicts.values() if verdict.dollars is not None]
    return JudgeUsage(
        cost_usd=round(sum(costs), 10) if len(costs) == len(new_verdicts) else None,
        model=verdicts[0].model,
        prompt_tokens=sum(verdict.prompt_tokens for verdict in new_verdicts.values()),
        completion_tokens=sum(verdict.completion_tokens for verdict in new_verdicts.values()),
    )
