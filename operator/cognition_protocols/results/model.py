"""The result of an analysis. It is the schema of ``--format json``, so keys are only ever added."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

from pydantic import Field, computed_field

from cognition_protocols.base.codes import WarningText, has_code
from cognition_protocols.base.records import Record, RecordWithWarnings
from cognition_protocols.detection.detector import Evidence, ProtocolFinding
from cognition_protocols.evaluation import Failed, Outcome
from cognition_protocols.evaluation.outcomes import RuleResult
from cognition_protocols.evaluation.questions import JudgeSpend
from cognition_protocols.session import Session
from cognition_protocols.session.model import compute_token_totals

# 2286-11-20 as a Unix timestamp. A greater timestamp is not in seconds.
LATEST_TIME = 1e10
# A smaller timestamp only orders calls, as in a chat log.
_EARLIEST_TIME = 0.001


# pydantic inspects the signature of each default factory, which is slow for `list` and `dict`.
def _make_list() -> list[Any]:
    return []


def _make_dict() -> dict[Any, Any]:
    return {}


# Every analysis builds the schema of `SessionResult`, which reuses those of its parts only if they
# are already built.
class Counts(Record, defer_build=False):
    """An unknown count is ``None``, never 0."""

    agent_calls: int | None = None
    llm_calls: int | None = None
    tool_calls: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    #: The parts of ``input_tokens`` that were read from, and written to, the provider's cache.
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    dollars: float | None = None
    #: If ``dollars`` is unknown: the cost of the calls that have a price. Never sum or compare it.
    dollars_lower_bound: float | None = Field(None, exclude_if=lambda dollars: dollars is None)
    seconds: float | None = None
    #: The number of model calls that the token sums omit. Serialized only if nonzero.
    uncounted_calls: int = Field(0, exclude_if=lambda count: not count)

    @property
    def total_tokens(self) -> int | None:
        return None if self.input_tokens is None else self.input_tokens + (self.output_tokens or 0)


class Failure(Record):
    """A detector or an evaluator that raised an error."""

    protocol: str
    #: The reason of the status condition that reports it, such as ``DetectorFailed``.
    reason: str
    message: str
    permanent: bool = False


class ProtocolUse(NamedTuple):
    """Whether a session used each protocol. ``None`` means that the recording does not show it."""

    #: The protocols that the session has evidence of, or whose detector failed.
    by_protocol: Mapping[str, bool | None]
    #: The value for every other protocol.
    default: bool | None

    @classmethod
    def from_findings(
        cls,
        *,
        detected: Iterable[str],
        activated: Iterable[str],
        uncertain: Sequence[str],
        failures: Iterable[Failure],
        use_seen: bool | None,
    ) -> Self:
        # An uncertain protocol also clears ``use_seen``, which then says nothing about the others.
        default = None if use_seen is False and not uncertain else False
        undetected = [
            failure.protocol for failure in failures if failure.reason == "DetectorFailed"
        ]
        by_protocol = dict.fromkeys(detected, default) | dict.fromkeys([*uncertain, *undetected])
        return cls(by_protocol | dict.fromkeys(activated, True), default)

    def get(self, protocol: str) -> bool | None:
        """Look up ``protocol``, ignoring case."""
        key = protocol.lower()
        matches = (used for name, used in self.by_protocol.items() if name.lower() == key)
        return next(matches, self.default)


class ProtocolResult(Record, defer_build=False):
    name: str
    enabled: bool = False
    activated: bool = False
    enabled_evidence: str = ""
    agents_enabled: list[str] = Field(default_factory=_make_list)
    agents_activated: list[str] = Field(default_factory=_make_list)
    #: The agents whose use of the protocol is uncertain. A warning gives the reason.
    agents_uncertain: list[str] = Field(default_factory=_make_list)
    skills_enabled: list[str] = Field(default_factory=_make_list)
    skills_activated: list[str] = Field(default_factory=_make_list)
    evidence: list[Evidence] = Field(default_factory=_make_list)
    # The rest comes from the protocol's ``Evaluation``.
    summary: str = ""
    finished: bool | None = None
    metrics: list[Outcome] = Field(default_factory=_make_list)
    details: dict[str, Any] = Field(default_factory=_make_dict)
    #: Omitted for a protocol that has no rules.
    rules: list[RuleResult] = Field(default_factory=_make_list, exclude_if=lambda rules: not rules)
    #: The usage of the protocol's model calls, or ``None`` if they cannot be identified.
    counts: Counts | None = None
    #: The revision of the definition that made this result. Omitted unless it is declared.
    revision: str | None = Field(None, exclude_if=lambda revision: revision is None)

    @classmethod
    def from_finding(cls, name: str, finding: ProtocolFinding) -> Self:
        return cls(
            name=name,
            enabled=bool(finding.enabled or finding.activated),
            activated=bool(finding.activated),
            enabled_evidence=finding.enabled_evidence,
            agents_enabled=finding.agents_enabled,
            agents_activated=finding.agents_activated,
            agents_uncertain=finding.agents_uncertain,
            skills_enabled=finding.skills_enabled,
            skills_activated=finding.skills_activated,
            evidence=finding.evidence,
        )

    @property
    def uncertain(self) -> bool:
        """Whether it is unknown if the session used the protocol at all."""
        return bool(self.agents_uncertain) and not self.activated

    def adopt_evaluation(self, other: ProtocolResult) -> None:
        self.summary, self.finished = other.summary, other.finished
        self.metrics, self.details = other.metrics, other.details
        self.counts, self.rules, self.revision = other.counts, other.rules, other.revision


class SkillResult(Record, defer_build=False):
    """One skill, whether or not in a protocol. ``None`` means unknown from the recording."""

    name: str
    listed: bool | None = None
    used: bool | None = None
    agents_listed: list[str] = Field(default_factory=_make_list)
    agents_used: list[str] = Field(default_factory=_make_list)
    #: The agents whose call of the skill was refused.
    agents_failed: list[str] = Field(default_factory=_make_list)
    #: Tools that were called with the skill's name, and that no dialect or harness file describes.
    unknown_tools: list[str] = Field(default_factory=_make_list)
    last_used: datetime | None = None
    #: The estimated tokens of the skill's listing entry, summed over all model calls.
    listing_tokens: int | None = None
    #: A hash of the loaded text. Omitted unless exactly one complete text was recorded.
    version: str | None = Field(None, exclude_if=lambda version: version is None)


class SessionResult(RecordWithWarnings):
    session_id: str
    start_time: datetime | None = None
    #: The keys and values to filter and group sessions by. An unknown label is omitted.
    labels: dict[str, str] = Field(default_factory=_make_dict)
    #: The labels in which the session's records differ, with their values. Omitted when empty.
    mixed_labels: dict[str, list[str]] = Field(
        default_factory=_make_dict, exclude_if=lambda labels: not labels
    )
    #: Numbers from the user, such as a reward. Omitted when empty.
    scores: dict[str, float] = Field(
        default_factory=_make_dict, exclude_if=lambda scores: not scores
    )
    #: The notes that were annotated with scores, by the score's name. Omitted when empty.
    score_notes: dict[str, str] = Field(
        default_factory=_make_dict, exclude_if=lambda notes: not notes
    )
    agents: list[str] = Field(default_factory=_make_list)
    warnings: list[WarningText] = Field(default_factory=_make_list)
    #: The subset of ``warnings`` about missing or unreliable labels and costs. A comparison shows
    #: only these. Serialized only if not empty.
    caveats: list[WarningText] = Field(
        default_factory=_make_list, exclude_if=lambda caveats: not caveats
    )
    counts: Counts = Field(default_factory=Counts)
    #: ``None`` in a report that was stored without labels and costs.
    agent_counts: dict[str, Counts] | None = None
    #: The protocols that were enabled, activated or attempted; the activated ones first.
    protocols: list[ProtocolResult] = Field(default_factory=_make_list)
    #: Failed detectors and evaluators. A failed metric is in its protocol's ``metrics``.
    failures: list[Failure] = Field(default_factory=_make_list)
    judge: JudgeSpend | None = None
    #: The skills that were listed or called. This field and the next two are ``None`` in a report
    #: that was stored without skills.
    skills: list[SkillResult] | None = None
    #: Whether a skill that is not among ``skills`` is known to be unlisted, and unused.
    listing_seen: bool | None = None
    use_seen: bool | None = None
    #: The revision of each declared protocol that was looked for. Omitted when empty.
    revisions: dict[str, str] = Field(
        default_factory=_make_dict, exclude_if=lambda items: not items
    )
    #: Whether the session or a protocol has changed since this stored result. Serialized only if
    #: true.
    stale: bool = Field(False, exclude_if=lambda stale: not stale)
    #: The protocols whose current revision has not analysed the session. Omitted when empty.
    stale_protocols: list[str] = Field(
        default_factory=_make_list, exclude_if=lambda names: not names
    )

    @classmethod
    def from_session(cls, session: Session) -> Self:
        """Return a result with the counts of ``session``, and no findings yet."""
        totals = compute_token_totals(session.llm_calls)
        return cls(
            session_id=session.id,
            start_time=to_datetime(session.start),
            scores=session.scores,
            score_notes=session.score_notes,
            agents=session.agents,
            warnings=session.warnings + totals.warnings,
            counts=Counts(
                agent_calls=len(session.agent_calls),
                llm_calls=len(session.llm_calls),
                tool_calls=len(session.tool_calls),
                input_tokens=totals.input_tokens,
                output_tokens=totals.output_tokens,
                uncounted_calls=totals.omitted_call_count,
            ),
        )

    @property
    def has_session_changed(self) -> bool:
        """Whether the whole result is stale, and not only ``stale_protocols``."""
        return self.stale and (not self.stale_protocols or has_code(self.warnings, "Stale"))

    @property
    def current_protocols(self) -> list[ProtocolResult]:
        """``protocols`` without ``stale_protocols``. Only these count in totals."""
        return [run for run in self.protocols if run.name not in self.stale_protocols]

    def sort_protocols(self) -> None:
        self.protocols.sort(key=lambda protocol: (not protocol.activated, protocol.name))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def protocols_enabled(self) -> list[str]:
        return sorted(protocol.name for protocol in self.protocols if protocol.enabled)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def protocols_activated(self) -> list[str]:
        return sorted(protocol.name for protocol in self.protocols if protocol.activated)

    @property
    def protocol_use(self) -> ProtocolUse:
        return ProtocolUse.from_findings(
            detected=(protocol.name for protocol in self.protocols),
            activated=(protocol.name for protocol in self.protocols if protocol.activated),
            uncertain=[protocol.name for protocol in self.protocols if protocol.uncertain],
            failures=self.failures,
            use_seen=self.use_seen,
        )

    @property
    def metrics(self) -> dict[str, list[Outcome]]:
        return {protocol.name: protocol.metrics for protocol in self.protocols}

    @property
    def problems(self) -> list[Failure]:
        """All failures, including failed metrics. Any of them fails the attempt.

        Transient failures come first, so the first is permanent only if all are. An attempt is
        retried while any failure is transient.
        """
        metrics = [
            Failure(
                protocol=protocol.name,
                reason=metric.cause,
                message=f"{metric.name}: {metric.reason}",
                permanent=metric.permanent,
            )
            for protocol in self.protocols
            for metric in protocol.metrics
            if isinstance(metric, Failed)
        ]
        return sorted(self.failures + metrics, key=lambda problem: problem.permanent)


def to_datetime(seconds: float | None) -> datetime | None:
    if seconds and _EARLIEST_TIME <= seconds < LATEST_TIME:
        return datetime.fromtimestamp(seconds, UTC)
    return None
