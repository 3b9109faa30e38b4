"""The session model: calls, plausible timestamps and token totals, from the graph or a file.

Payloads are stored as the recorded text and decoded at most once, on first access. Times are Unix
seconds.
"""

import math
import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from statistics import median_high
from typing import Any, Literal, NamedTuple, Self

from msgspec import Struct

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.session.payloads import decode_payload
from cognition_protocols.session.prompts import PromptMessage, read_messages

#: The maximum distance in seconds between a call and the median call of its session.
MAX_SPREAD = 365 * 24 * 3600
#: Early in 1973: longer than any duration, and before the date of any session.
EARLIEST_DATE = 1e8
# Allows for a local time that was recorded as UTC.
_MAX_CLOCK_SKEW = 24 * 3600


class TimeRange(Struct, frozen=True):
    earliest: float
    latest: float

    def __contains__(self, timestamp: float) -> bool:
        return self.earliest <= timestamp <= self.latest


def is_in_future(timestamp: float) -> bool:
    return timestamp > time.time() + _MAX_CLOCK_SKEW


def find_plausible_range(starts: Collection[float]) -> TimeRange:
    """Return the plausible timestamps for a session whose calls have these ``starts``.

    If no call has a plausible date, assume a relative clock, which may begin at 0.
    """
    latest = time.time() + _MAX_CLOCK_SKEW
    if dated := [start for start in starts if EARLIEST_DATE <= start <= latest]:
        median = median_high(dated)
        return TimeRange(median - MAX_SPREAD, min(median + MAX_SPREAD, latest))
    if recorded := [start for start in starts if start]:
        median = median_high(recorded)
        return TimeRange(median - MAX_SPREAD, median + MAX_SPREAD)
    return TimeRange(-math.inf, math.inf)


UNKNOWN_AGENT = "unknown"
#: The agent that the user talks to, in a harness that gives it no name.
MAIN_AGENT = "(main)"


# Never changed, but not frozen, because a frozen dataclass is much slower to create.
@dataclass(slots=True, unsafe_hash=True)
class Usage:
    """The token counts of one model call. ``prompt`` includes cache reads and writes."""

    prompt: int
    completion: int = 0
    cache_read: int = 0
    cache_write: int = 0
    #: The part of ``cache_write`` with a one-hour TTL, which costs more.
    cache_write_1h: int = 0
    #: The parts of ``prompt``, ``completion`` and ``cache_read`` that are audio.
    audio_prompt: int = 0
    audio_completion: int = 0
    audio_cache_read: int = 0

    @property
    def total(self) -> int:
        return self.prompt + self.completion

    def __reduce__(self) -> tuple[type[Self], tuple[int, ...]]:
        """Pickle the counts directly. The default for slots is several times as slow."""
        return type(self), _get_usage_counts(self)


_get_usage_counts = attrgetter(*Usage.__match_args__)

_STANDARD_TIERS = ("default", "standard", "standard_only", "normal", "auto", "on_demand")
_MAX_TIER_LENGTH = 100
_PRIVATE_HOST = re.compile(r"[^.]*|.*\.(?:\d+|local|localhost|internal|svc|lan|corp)")


def is_private_host(host: str) -> bool:
    """Return whether ``host`` is an IP address, a name without a domain, or in a private domain."""
    return bool(_PRIVATE_HOST.fullmatch(host))


def normalize_service_tier(tier: str) -> str:
    """Return the common name of a provider's ``tier``, such as ``flex``, or "" for the standard."""
    tier = tier[:_MAX_TIER_LENGTH].strip().lower()
    is_standard = tier in _STANDARD_TIERS or tier.endswith("unspecified")
    # Vertex AI has ON_DEMAND_PRIORITY and ON_DEMAND_FLEX.
    return "" if is_standard else tier.removeprefix("on_demand_")


@dataclass(kw_only=True, eq=False)
class Call:
    span_id: str = ""
    parent_span_id: str = ""
    #: The agent that made the call; for an agent call, the agent that ran.
    agent: str = UNKNOWN_AGENT
    start: float = 0.0
    #: Never before ``start``; equal to it when no end was recorded.
    end: float = 0.0
    input: str | None = None
    output: str | None = None
    #: ``False`` only means that no success was recorded.
    success: bool = False
    #: The recording shows that the call failed or was denied.
    failed: bool = False
    #: Other recorded properties, which plugins receive in their context.
    properties: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.end = max(self.end, self.start)


@dataclass(kw_only=True, eq=False)
class AgentCall(Call):
    """One turn of an agent."""


@dataclass(kw_only=True, eq=False)
class LLMCall(Call):
    model: str = ""
    provider: str = ""
    #: ``None`` when the counts were not reported.
    usage: Usage | None = None
    #: ``False`` when ``input`` holds only what is new since the agent's last call.
    prompt_is_whole: bool = True
    #: ``True`` when the tokens written to the cache are in none of the counts of ``usage``.
    omits_cache_writes: bool = False
    #: The tier that the call is billed at, such as ``priority`` or ``batch``. Empty for standard.
    service_tier: str = ""
    #: The host that was called, if it may be another seller than ``provider``.
    server_address: str = ""
    #: A response cache answered without invoking the model, so ``usage`` is zero.
    is_cached_response: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_cached_response:
            self.usage = Usage(0)

    @property
    def lacks_output_tokens(self) -> bool:
        """A generated response has at least one token, so a count of 0 means "not reported"."""
        return bool(
            self.usage and self.output and not (self.usage.completion or self.is_cached_response)
        )

    @cached_property
    def messages(self) -> tuple[PromptMessage, ...]:
        return read_messages(self.input)


@dataclass(kw_only=True, eq=False)
class ToolCall(Call):
    name: str = ""
    #: The skill that the call loads, reads or runs, if the instrumentation names it.
    skill: str = ""

    @cached_property
    def arguments(self) -> Any:
        """The decoded input, or the raw text if it is not complete JSON."""
        return decode_payload(self.input)

    @cached_property
    def result(self) -> Any:
        """The decoded output, or the raw text if it is not complete JSON."""
        return decode_payload(self.output)


class DeclaredTool(Struct, frozen=True):
    """A tool of a custom harness, declared in a harness file."""

    name: str
    action: Literal["load", "shell", "other"]
    #: The argument that holds the skill or the command line, as a dotted path.
    argument: str = ""
    #: A result whose first line contains any of these literal strings is a refusal.
    refusals: tuple[str, ...] = ()


class DeclaredListing(Struct, frozen=True):
    """The layout of a custom harness's skill listing. Each field is literal text."""

    heading: str
    #: The start of an entry's line, with ``{skill}`` for the name. Empty if the list has no skills.
    entry: str = ""
    end: str = ""


type Declaration = DeclaredTool | DeclaredListing


@dataclass(eq=False)
class Session:
    """A recorded session. Calls are stably sorted by start time."""

    id: str
    agent_calls: list[AgentCall] = field(default_factory=list)
    llm_calls: list[LLMCall] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    #: The user's request and the final response. Default: the first input and the last output.
    input_text: str = ""
    output_text: str = ""
    #: Missing or malformed data that the reader found. If whole calls are missing, the reader uses
    #: the code ``CallsMissing``, and detection then reports no skill as unused.
    warnings: list[str] = field(default_factory=list)
    properties: dict[str, Any] = field(default_factory=dict)
    #: Each agent's skills according to its definition file, if the user supplied one.
    defined_skills: dict[str, list[str]] = field(default_factory=dict)
    #: The OpenTelemetry resource attributes of the programs that recorded it.
    resource: dict[str, str] = field(default_factory=dict)
    #: The tools and listings that the user declared, in addition to the built-in ones.
    declarations: tuple[Declaration, ...] = ()
    #: Labels from the file or the user, plus ``harness``. The analysis derives more.
    labels: dict[str, str] = field(default_factory=dict)
    #: The labels and resource attributes that differ between records, with all their values.
    mixed_labels: dict[str, list[str]] = field(default_factory=dict)
    #: Numbers from the user, such as a reward, by name.
    scores: dict[str, float] = field(default_factory=dict)
    #: The reason for a score, by its name. A store keeps these as annotations.
    score_notes: dict[str, str] = field(default_factory=dict)
    #: The OpenTelemetry trace id and span id that represent the session. Either may be empty.
    anchor: tuple[str, str] = field(default=("", ""), compare=False)
    #: The OpenTelemetry ids of all its traces. Only sessions read from spans have them.
    trace_ids: frozenset[str] = field(default=frozenset(), compare=False)
    _derived: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        for calls in (self.agent_calls, self.llm_calls, self.tool_calls):
            calls.sort(key=attrgetter("start"))
        for outer_calls in (self.agent_calls, self.llm_calls):
            if outer_calls:
                self.input_text = self.input_text or outer_calls[0].input or ""
                last = max(reversed(outer_calls), key=attrgetter("end"))
                self.output_text = self.output_text or last.output or ""

    def __getstate__(self) -> dict[str, Any]:
        """Omit ``_derived`` when pickling: it is keyed by functions and can be recomputed."""
        return vars(self) | {"_derived": {}}

    @property
    def calls(self) -> list[Call]:
        return [*self.agent_calls, *self.llm_calls, *self.tool_calls]

    @property
    def agents(self) -> list[str]:
        """The recorded agent names, sorted."""
        return sorted({call.agent for call in self.calls} - {UNKNOWN_AGENT, MAIN_AGENT})

    @property
    def start(self) -> float | None:
        """The earliest plausible start time of a call, or None."""
        starts = [call.start for call in self.calls]
        plausible = find_plausible_range(starts)
        return next((start for start in sorted(starts) if start and start in plausible), None)

    @property
    def size(self) -> int:
        """The total length of all payloads."""
        return sum([len(call.input or "") + len(call.output or "") for call in self.calls])

    def find_plausible_range(self) -> TimeRange:
        return find_plausible_range([call.start for call in self.calls])

    def find_misdated_calls(self) -> list[Call]:
        """Return the calls whose recorded start or end is outside the plausible range."""
        plausible = self.find_plausible_range()
        earliest, latest = plausible.earliest, plausible.latest
        return [
            call
            for call in self.calls
            if call.start
            and not (earliest <= call.start <= latest and earliest <= call.end <= latest)
        ]

    def derive[T](self, compute: Callable[[Session], T]) -> T:
        """Return ``compute(self)``, cached and shared by all detectors and evaluators."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        value: T = self._derived[compute]
        return value


class TokenTotals(NamedTuple):
    """The token totals of a session. A count that no call reported is ``None``."""

    input_tokens: int | None
    output_tokens: int | None
    #: Not empty if a sum covers only some of the calls.
    warnings: list[str]
    #: The number of calls that are wholly or partly missing from a sum.
    omitted_call_count: int = 0


def compute_token_totals(calls: Sequence[LLMCall]) -> TokenTotals:
    usages = [call.usage for call in calls if call.usage]
    if not usages:
        return TokenTotals(None, None, [])
    outputs = [usage.completion for usage in usages]
    missing_output_count = 0 if all(outputs) else sum(call.lacks_output_tokens for call in calls)
    missing_counts = {
        "token counts": len(calls) - len(usages),
        "output tokens": missing_output_count,
    }
    output = sum(outputs)
    return TokenTotals(
        sum([usage.prompt for usage in usages]),
        None if missing_output_count and not output else output,
        [
            CodedWarning(
                "TokensMissing",
                f"no {description} were recorded for {count} of {len(calls)} model calls, "
                "so the totals leave them out",
            )
            for description, count in missing_counts.items()
            if count
        ],
        sum(missing_counts.values()),
    )
