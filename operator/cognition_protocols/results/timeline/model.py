"""The schema of a timeline, and the usage of its calls. It is public, so keys are only added."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from cognition_protocols.activity.provenance import PhaseStatus
from cognition_protocols.base.records import Record
from cognition_protocols.prices import PriceList, compute_call_costs
from cognition_protocols.results.model import Counts
from cognition_protocols.session import LLMCall, Session
from cognition_protocols.session.call_ids import CallKind

#: The default and the maximum number of calls on a page.
DEFAULT_CALL_LIMIT, MAX_CALL_LIMIT = 100, 500
#: The default and the maximum number of characters in each part of a call's text.
DEFAULT_TEXT_LIMIT, MAX_TEXT_LIMIT = 8_000, 100_000

PartName = Literal["input", "output"]
#: ``problems`` are failures and violations. ``messages`` are the calls that have user messages.
CallFilter = Literal["problems", "failures", "violations", "messages"]


def _is_empty(value: Any) -> bool:
    return not value


class Lane(Record):
    """The activity of one agent."""

    agent: str
    turns: int
    model_calls: int
    tool_calls: int
    strip: str = Field(
        description="The whole session in up to 120 equal columns of calls: `x` a failed call, "
        "`t` a tool call, `m` a model call, `a` the start of a turn, `-` within a turn, `.` none."
    )


class Phase(Record):
    """A phase, round or step of a protocol."""

    key: str = Field(description="Pass it as `about` to select the calls of this phase.")
    protocol: str
    title: str
    status: PhaseStatus
    round: int | None = None
    count: int
    first: int | None = Field(description="The position of its first call, if it has any.")
    last: int | None


class Link(Record):
    """A link from a finding or a metric to the calls that support it."""

    key: str = Field(
        description="Such as `PROTOCOL/verdict` or `PROTOCOL/metric/NAME`. Pass it as `about` to "
        "select the supporting calls."
    )
    title: str
    count: int
    call: str = Field(description="The id of the most relevant supporting call.")


class CallUsage(Record):
    """Null means unknown, or that there is no model call."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = Field(None, description="A part of `inputTokens`.")
    cache_write_tokens: int | None = Field(None, description="A part of `inputTokens`.")
    dollars: float | None = None


class TimelineCall(CallUsage):
    """A call. The fields from `parent` on are omitted when they are empty."""

    id: str = Field(description="The span id if it is unique and printable, or a generated id.")
    position: int = Field(description="Its index among all the session's calls, from 0.")
    nested_position: int = Field(description="Its index in the order of `nested=true`.")
    kind: CallKind
    agent: str
    name: str = Field(description="The name of the model or tool.")
    callee: str | None = Field(None, description="The agent that this call delegated to.")
    start: float | None = Field(description="Seconds since the session began.")
    seconds: float | None
    failed: bool = Field(description="Whether a failure was recorded. False is not success.")
    phases: list[str]
    preview: str = Field(description="The start of the call's input or output. Untrusted text.")
    quotes: list[str] = Field(
        description="With `about`, the excerpts that support that finding. Untrusted text."
    )
    parent: str | None = Field(
        None, exclude_if=_is_empty, description="The id of the turn or delegation that contains it."
    )
    depth: int = Field(0, exclude_if=_is_empty, description="The number of its ancestors.")
    subtotal: CallUsage | None = Field(
        None, exclude_if=_is_empty, description="The usage of the model calls nested in it."
    )
    error: str = Field(
        "", exclude_if=_is_empty, description="The start of a failed call's output. Untrusted text."
    )
    violated_rules: list[str] = Field(
        default_factory=list, exclude_if=_is_empty, description="Each as `PROTOCOL/rule/NAME`."
    )
    user_messages: list[str] = Field(
        default_factory=list,
        exclude_if=_is_empty,
        description="The start of each user message that it first received. Untrusted text.",
    )
    match: str = Field(
        "", exclude_if=_is_empty, description="With `q`, the text around the match. Untrusted text."
    )


class TimelinePage(Record):
    """A page of a session's calls. Lanes, phases and links always cover the whole session."""

    session_id: str
    notes: list[str] = Field(default_factory=list)
    call_count: int = Field(description="The number of calls in the whole session.")
    lanes: list[Lane] = Field(default_factory=list)
    violation_strip: str = Field(
        "", description="Like a lane's `strip`, with `x` for a violation. Empty if there is none."
    )
    failure_count: int = Field(0, description="The number of failed calls in the whole session.")
    problem_count: int = Field(0, description="The number of calls that failed or violated a rule.")
    longest_seconds: float | None = Field(
        None, description="The longest duration of a call that has no nested calls."
    )
    traced: bool = Field(
        True, description="False if phases, links, costs and user messages were not requested."
    )
    phases: list[Phase] = Field(default_factory=list)
    links: list[Link] = Field(default_factory=list)
    total: int = Field(0, description="The number of selected calls on all pages.")
    offset: int = Field(0, description="The number of selected calls before this page.")
    calls: list[TimelineCall] = Field(default_factory=list)
    next_cursor: str | None = None


class TextPart(Record):
    part: PartName
    title: str
    text: str | None = Field(description="Untrusted text. Null if it was not recorded.")
    offset: int
    length: int = Field(description="The length of the whole part, in characters.")
    next_offset: int | None = Field(description="Pass it as `offset` to get the following text.")


class CallText(Record):
    call: TimelineCall
    parts: list[TextPart]


type Costs = Mapping[LLMCall, float | None]


def compute_matching_costs(session: Session, counts: Counts, prices: PriceList) -> Costs | None:
    """Return the cost of each model call, or None if they do not sum to the cost in ``counts``.

    A stored result may have been priced with other rates than ``prices``.
    """
    expected = counts.dollars_lower_bound if counts.dollars is None else counts.dollars
    if expected is None:
        return {}
    dollars = compute_call_costs(session, prices).dollars
    if not math.isclose(math.fsum(filter(None, dollars)), expected, abs_tol=1e-9):
        return None
    return dict(zip(session.llm_calls, dollars, strict=True))


def sum_usage(calls: Sequence[LLMCall], costs: Costs, counts: Counts) -> CallUsage:
    """Sum the usage of ``calls``. ``counts`` of the session shows if cache usage was recorded."""
    usages = [call.usage for call in calls if call.usage]
    if not calls or len(usages) < len(calls):
        return CallUsage()
    usage = CallUsage(
        input_tokens=sum(usage.prompt for usage in usages),
        dollars=_sum_dollars(map(costs.get, calls)),
    )
    if not any(call.lacks_output_tokens for call in calls):
        usage.output_tokens = sum(usage.completion for usage in usages)
    if counts.cache_read_tokens is not None:
        usage.cache_read_tokens = sum(usage.cache_read for usage in usages)
    if counts.cache_write_tokens is not None:
        usage.cache_write_tokens = sum(usage.cache_write for usage in usages)
    return usage


def _sum_dollars(costs: Iterable[float | None]) -> float | None:
    total = math.fsum(math.nan if dollars is None else dollars for dollars in costs)
    return None if math.isnan(total) else round(total, 10)
