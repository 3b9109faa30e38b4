"""The outcome of a metric (scored, skipped or failed), and the result of checking a rule."""

from typing import Annotated, Literal

from pydantic import Field, FiniteFloat

from cognition_protocols.base.errors import Error
from cognition_protocols.base.records import Record


class JudgeUsage(Record):
    """The judge tokens and cost of a result."""

    model: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    #: ``None`` if the model has no price, or did not report its tokens.
    cost_usd: FiniteFloat | None = 0.0


class _Outcome(Record):
    name: str
    #: How reports arrange and format the metric; see ``MetricDefinition``.
    group: str = "other"
    unit: str = ""


class Scored(_Outcome):
    status: Literal["scored"] = "scored"
    value: FiniteFloat
    #: Text, JSON, or text followed by ``"; "`` and JSON. The platform shows the JSON as details.
    reasoning: str = ""
    provider: str = "API"
    judge: JudgeUsage | None = None


class Skipped(_Outcome):
    """The metric does not apply to this session."""

    status: Literal["skipped"] = "skipped"
    reason: str
    #: A ``SkipCode``.
    code: str = "Other"


class Failed(_Outcome):
    """Computing the metric failed. Its earlier result, if any, is kept."""

    status: Literal["failed"] = "failed"
    reason: str
    #: The ``reason`` of the status condition that reports the failure.
    cause: str = "EvaluatorFailed"
    permanent: bool = False


Outcome = Annotated[Scored | Skipped | Failed, Field(discriminator="status")]


def format_error(error: BaseException) -> str:
    """Format ``error`` as one line of at most 500 characters."""
    text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())[:500].encode(errors="replace").decode()


#: The group of the metrics that are derived from rules.
RULES_GROUP = "rules"

type RuleStatus = Literal["passed", "violated", "not-applicable", "unknown"]
type ViolationCause = Literal["missing", "mismatch", "stale", "misordered", "count"]


class Violation(Record):
    #: The trigger's span and agent. Both are empty for a violation of ``minCount``.
    span_id: str = ""
    agent: str = ""
    cause: ViolationCause
    related_span_ids: list[str] = Field(default_factory=list)
    #: The timeline's ids of the trigger and of the related calls. Omitted if they are the span ids.
    call_id: str | None = Field(None, exclude_if=lambda call_id: call_id is None)
    related_call_ids: list[str] = Field(default_factory=list, exclude_if=lambda ids: not ids)
    #: May quote commands and paths of the session.
    message: str

    def list_call_ids(self, *, has_session_changed: bool) -> list[str]:
        """Return the timeline's id of the trigger, which may be empty, then those of the rest."""
        if self.call_id is None:
            return [self.span_id, *self.related_span_ids]
        # An assigned id depends on the position of its call, so it may now name another one.
        return [""] if has_session_changed else [self.call_id, *self.related_call_ids]

    def describe(self) -> str:
        location = ", ".join(filter(None, (self.agent, self.span_id)))
        return f"{self.cause}: {self.message}" + (f" [{location}]" if location else "")


class NearestEvent(Record):
    """The name in a session that is most similar to a name in a rule's ``when``."""

    #: The key of a matcher, such as ``tools``.
    kind: str
    #: For a command, its program and subcommand, so it may quote the session.
    name: str
    #: From 0 to 1. It is 1 if the name matches, and only ``where`` or ``agents`` does not.
    similarity: float


class RuleResult(Record):
    name: str
    status: RuleStatus
    #: The number of events that are known to match ``when``.
    trigger_count: int = 0
    #: The number of known violations. ``violations`` has only the first of them.
    violation_count: int = 0
    violations: list[Violation] = Field(default_factory=list)
    #: Why ``status`` is ``unknown``. It never quotes the session. Omitted when empty.
    reason: str = Field("", exclude_if=lambda reason: not reason)
    #: Helps to find a misspelled name. Omitted if any event may be a trigger.
    nearest_event: NearestEvent | None = Field(None, exclude_if=lambda event: event is None)
