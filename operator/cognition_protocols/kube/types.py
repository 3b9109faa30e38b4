"""The API types. The CRDs are generated from them, and ``kubectl explain`` shows the descriptions.

A resource contains no URL, secret, pattern or code, so permission to create one grants nothing
beyond the analysis of sessions and access to their results.
"""

from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from cognition_protocols.base.records import Record, build_cel_rules
from cognition_protocols.evaluation.questions import JudgePolicy
from cognition_protocols.evaluation.thresholds import Threshold
from cognition_protocols.results.monitors.model import MonitorFindings
from cognition_protocols.session.context import MAX_SESSION_ID

_MAX_INT32 = 2**31 - 1
MAX_STALE_PROTOCOLS = 10

Phase = Literal["Pending", "Running", "Retrying", "Succeeded", "Failed", "Suspended"]
Name = Annotated[str, Field(min_length=1, max_length=253)]


_LIST_MAP_BY_TYPE: dict[str, Any] = {
    "x-kubernetes-list-type": "map",
    "x-kubernetes-list-map-keys": ["type"],
}


class ThresholdSpec(Record):
    """Bounds on one metric. Both are inclusive."""

    model_config = ConfigDict(
        json_schema_extra=build_cel_rules(
            ("has(self.min) || has(self.max)", "a threshold needs min, max or both"),
            (
                "!has(self.min) || !has(self.max) || self.min <= self.max",
                "min must not be greater than max",
            ),
        )
    )

    metric: Name = Field(description="A name that `cognition-protocols metrics` lists.")
    protocol: Name | None = Field(
        None,
        description="The protocol that defines the metric. By default, every protocol with this "
        "metric.",
    )
    min: float | None = Field(None, description="The lowest value that passes.")
    max: float | None = Field(None, description="The highest value that passes.")

    def to_threshold(self) -> Threshold:
        return Threshold(**self.model_dump())


class AnalysisSpec(Record):
    """What to analyse, and how. Any change starts the analysis afresh."""

    session_id: str = Field(
        min_length=1,
        max_length=MAX_SESSION_ID,
        description="The id of the session in the graph. It cannot be changed.",
        json_schema_extra=build_cel_rules(
            ("self == oldSelf", "sessionId cannot be changed; create another ProtocolAnalysis")
        ),
    )
    evaluate: list[Name] | None = Field(
        None,
        max_length=64,
        description="The protocols whose metrics are computed, if the session activated them. "
        "By default all; with an empty list, none. Detection always covers every protocol.",
    )
    judge_policy: JudgePolicy = Field(
        "IfNeeded",
        description="When to call the judge model: IfNeeded reuses stored verdicts that still "
        "match, Always requests new verdicts, and Never uses only stored verdicts.",
    )
    thresholds: list[ThresholdSpec] = Field(
        default_factory=list,
        max_length=64,
        description="Bounds on metrics, reported by the Passed condition. A failed threshold "
        "does not cause a retry.",
    )
    require: list[Name] = Field(
        default_factory=list,
        max_length=64,
        description="Protocols that the session must have used, or the Passed condition is False.",
    )
    fail_on: Literal["Unknown", "unknown"] | None = Field(
        None,
        description="With Unknown, the Passed condition of an analysis that has ended is False, "
        "not Unknown, if a threshold could not be measured.",
    )
    backoff_limit: int = Field(
        8, ge=0, le=_MAX_INT32, description="The maximum number of retries after a failed attempt."
    )
    timeout_seconds: int = Field(
        600, ge=1, le=_MAX_INT32, description="The timeout of one attempt, in seconds."
    )
    suspend: bool = Field(
        False, description="If true, the running attempt is stopped and no new attempt starts."
    )
    ttl_seconds_after_finished: int | None = Field(
        None,
        ge=0,
        le=_MAX_INT32,
        description="Deletes this resource this many seconds after it succeeded or failed. Its "
        "reports stay in the graph. By default it is kept.",
    )
    request_id: str | None = Field(
        None, max_length=253, description="Any text. Change it to run the analysis again."
    )

    @property
    def is_gate(self) -> bool:
        return bool(self.thresholds or self.require)


class Condition(Record):
    """One aspect of the resource's state."""

    type: str = Field(description="The aspect.")
    status: Literal["True", "False", "Unknown"] = Field(description="Whether it holds.")
    reason: str = Field(description="A machine-readable reason in CamelCase.")
    message: str = Field(description="Why, for people.")
    observed_generation: int = Field(
        description="The generation of the spec that this condition describes."
    )
    last_transition_time: datetime = Field(description="When the condition's status last changed.")


class MetricValue(Record):
    """A metric that was scored."""

    name: str = Field(description="The name of the metric.")
    value: float = Field(description="Its value.")


class MetricReason(Record):
    """A metric that has no value."""

    name: str = Field(description="The name of the metric.")
    reason: str = Field(description="Why the metric has no value.")


class ProtocolStatus(Record):
    """What was found of one protocol."""

    name: str = Field(description="The name of the protocol.")
    revision: str | None = Field(
        None, description="The revision of the CognitionProtocol that made this result."
    )
    agents_enabled: list[str] | None = Field(
        None, description="The agents for which the protocol was enabled."
    )
    agents_activated: list[str] | None = Field(
        None, description="The agents that activated the protocol."
    )
    agents_uncertain: list[str] | None = Field(
        None,
        description="The agents that may have activated the protocol. A warning gives the reason.",
    )
    metrics: list[MetricValue] | None = Field(None, description="The metrics that were scored.")
    skipped: list[MetricReason] | None = Field(None, description="The metrics that were skipped.")
    failed: list[MetricReason] | None = Field(None, description="Those that broke.")


class JudgeStatus(Record):
    """What the last attempt asked of the judge model."""

    model: str = Field(description="The name of the model.")
    calls: int = Field(description="Requests that the model answered.")
    unanswered: int | None = Field(None, description="Requests that ended in an error, if any.")
    reused: int = Field(description="Stored verdicts that were used instead of a request.")
    prompt_tokens: int = Field(description="Input tokens sent to the model.")
    completion_tokens: int = Field(description="Output tokens received from the model.")


class AnalysisStatus(Record):
    """How far the analysis is, and what it found. The graph holds the full reports."""

    observed_generation: int = Field(
        0, description="The generation of the spec that this status describes."
    )
    phase: Phase = Field("Pending", description="A one-word summary of the conditions.")
    attempts: int = Field(
        0, description="The number of attempts for this generation, including a running attempt."
    )
    start_time: datetime | None = Field(None, description="When the first attempt began.")
    last_attempt_time: datetime | None = Field(None, description="When the last attempt began.")
    next_retry_time: datetime | None = Field(None, description="When the next attempt is due.")
    completion_time: datetime | None = Field(
        None, description="When the analysis succeeded, or failed permanently."
    )
    protocols_enabled: list[str] | None = Field(
        None, description="Protocols that were enabled for an agent."
    )
    protocols_activated: list[str] | None = Field(None, description="Protocols that an agent used.")
    protocols: list[ProtocolStatus] | None = Field(
        None, description="Agents and metrics, by protocol."
    )
    revisions: dict[str, str] | None = Field(
        None, description="The revision of each CognitionProtocol that was looked for, by name."
    )
    stale_protocols: list[str] | None = Field(
        None,
        description=f"Up to {MAX_STALE_PROTOCOLS} CognitionProtocols whose current revision did "
        "not make this status, and may change it. `reanalyzeWindow` updates only the graph; change "
        "spec.requestId to update this resource.",
    )
    judge: JudgeStatus | None = None
    warnings: list[str] | None = Field(
        None, description="Limitations of the result, such as prompts that were not recorded."
    )
    warning_codes: list[str] | None = Field(
        None, description="The stable code of each warning, in the same order."
    )
    truncated: bool | None = Field(
        None, description="True if text or entries were cut to keep the status under 32 KiB."
    )
    conditions: list[Condition] = Field(
        default_factory=list,
        description="Ready, Reconciling and Stalled, as kstatus reads them; Detected and "
        "Evaluated; and Passed if the spec has thresholds or required protocols.",
        json_schema_extra=_LIST_MAP_BY_TYPE,
    )

    def get_condition(self, type: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type), None)


class ReanalysisCounts(Record):
    total: int = Field(0, description="The stale sessions that were found in the window.")
    updated: int = Field(0, description="The sessions that now have a result of this revision.")
    unjudged: int = Field(
        0, description="The updated sessions whose rubrics were skipped for lack of a judge budget."
    )
    expired: int = Field(0, description="The sessions that stay stale, as their content expired.")
    skipped: int = Field(
        0, description="The sessions that were deleted, have changed, or got a newer result."
    )
    failed: int = Field(0, description="The sessions whose analysis failed. `backfill` finds them.")

    @property
    def processed(self) -> int:
        return self.updated + self.expired + self.skipped + self.failed

    def format_counts(self) -> str:
        others = {
            name: getattr(self, name) for name in ("unjudged", "expired", "skipped", "failed")
        }
        return f"{self.updated:,} of {self.total:,} sessions updated" + "".join(
            f", {count:,} {name}" for name, count in others.items() if count
        )


class ShardProgress(ReanalysisCounts):
    """The progress of one shard."""

    shard: int = Field(description="The index of the shard.")
    shard_count: int = Field(description="The number of shards when it ran.")
    done: bool = Field(False, description="Whether the shard has processed all of its sessions.")
    cursor: int = Field(
        0, description="The hash range of session ids, of 65,536, at which the shard resumes."
    )
    error: str | None = Field(None, description="The error after which the shard is retrying.")


class ReanalysisStatus(ReanalysisCounts):
    """The progress of applying a revision to the stored sessions, summed over all shards."""

    revision: str = Field(description="The revision that is applied.")
    window: str = Field(description="The `reanalyzeWindow` that it is applied to.")
    since: datetime = Field(description="The start of that window.")
    judged: int = Field(0, description="The used part of `reanalyzeJudgeSessions`.")
    shards: list[ShardProgress] = Field(default_factory=list, description="Each shard's progress.")

    def get_shard(self, index: int, count: int) -> ShardProgress:
        matches = (item for item in self.shards if (item.shard, item.shard_count) == (index, count))
        return next(matches, ShardProgress(shard=index, shard_count=count))

    def set_shard(self, progress: ShardProgress) -> None:
        # Items of another shard count are kept: during a rolling update, both counts are in use.
        by_key = {(item.shard_count, item.shard): item for item in (*self.shards, progress)}
        self.shards = [by_key[key] for key in sorted(by_key)]


class DefinitionStatus(Record):
    """Whether the operator uses the definition."""

    observed_generation: int = Field(
        0, description="The generation of the spec that this status describes."
    )
    revision: str | None = Field(
        None, description="The hash of the spec that results of this generation record."
    )
    reanalysis: ReanalysisStatus | None = Field(
        None, description="The progress of `reanalyzeWindow`, if it is set."
    )
    conditions: list[Condition] = Field(
        default_factory=list,
        description="Ready; Stalled if the definition was rejected; and Reanalyzed if it has a "
        "`reanalyzeWindow`.",
        json_schema_extra=_LIST_MAP_BY_TYPE,
    )


class MonitorStatus(MonitorFindings):
    """The result of the last evaluation."""

    observed_generation: int = Field(
        0, description="The generation of the spec that this status describes."
    )
    last_evaluation_time: datetime | None = Field(
        None, description="When the last evaluation ended."
    )
    conditions: list[Condition] = Field(
        default_factory=list,
        description="Passed; and Ready, Reconciling and Stalled, as kstatus reads them.",
        json_schema_extra=_LIST_MAP_BY_TYPE,
    )

    def get_condition(self, type: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type), None)


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Metadata(Record):
    """Object metadata without labels and annotations, which can be large and are not needed."""

    name: str
    namespace: str = ""
    uid: str
    generation: int
    resource_version: str
    deletion_timestamp: datetime | None = None


class Analysis(Record):
    """The parts of a ProtocolAnalysis that reconciliation needs."""

    metadata: Metadata
    spec: AnalysisSpec
    status: AnalysisStatus = Field(default_factory=AnalysisStatus)

    @property
    def key(self) -> Key:
        return Key(self.metadata.namespace, self.metadata.name)

    @property
    def is_observed(self) -> bool:
        """Whether the status describes the current spec."""
        return self.status.observed_generation == self.metadata.generation

    @property
    def is_finished(self) -> bool:
        """Whether the current spec has succeeded or failed permanently."""
        return self.is_observed and self.status.phase in ("Succeeded", "Failed")


class Monitor(Record):
    """A ProtocolMonitor. Its spec is validated later, so that the status can report an error."""

    metadata: Metadata
    spec: dict[str, Any]
    status: MonitorStatus = Field(default_factory=MonitorStatus)

    @property
    def key(self) -> Key:
        return Key(self.metadata.namespace, self.metadata.name)
