"""Assigns model calls and their tokens to segments of a session, if timestamps are comparable."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec import Struct

from cognition_protocols.session import Call, LLMCall, Usage
from cognition_protocols.session.model import EARLIEST_DATE, MAX_SPREAD


def are_timestamps_comparable(*groups: Collection[float]) -> bool:
    """Whether all timestamps in ``groups`` were recorded, and come from the same clock.

    A missing start time is stored as 0, and the end time is then at most the duration. But 0 is
    valid in a recording with relative times. Some exporters give every call the timestamp of the
    session or of the export, which does not order the calls either.
    """
    times = [time for group in groups for time in group]
    absolute_flags = {time >= EARLIEST_DATE for time in times}
    if True in absolute_flags:
        all_equal = sum(map(bool, groups)) > 1 and len(times) > 2 and len(set(times)) == 1
        return (
            False not in absolute_flags and not all_equal and max(times) - min(times) <= MAX_SPREAD
        )
    return all(any(group) for group in groups if group)


class CallSegment(Struct, frozen=True, dict=True):
    """A subset of a session's model calls, ordered by start time."""

    model_calls: Sequence[LLMCall] = ()

    @cached_property
    def usages_by_agent(self) -> dict[str, list[Usage]]:
        """The usage of each call that reported one, keyed by agent."""
        usages = defaultdict(list)
        for call in self.model_calls:
            if call.usage:
                usages[call.agent].append(call.usage)
        return dict(usages)

    @cached_property
    def usage(self) -> Usage:
        """The sum of the reported usage. It is too low if ``unreported_count`` is not 0."""
        return sum_usages(call.usage for call in self.model_calls if call.usage)

    @property
    def reported_count(self) -> int:
        return sum(map(len, self.usages_by_agent.values()))

    @property
    def unreported_count(self) -> int:
        return len(self.model_calls) - self.reported_count


class SegmentBoundary(NamedTuple):
    """Calls from ``time`` until the next boundary belong to the segment ``label``."""

    #: Minus infinity for the beginning of the session.
    time: float
    #: ``None`` if the calls belong to no segment.
    label: str | None
    #: Restricts the boundary to one agent, who then ignores the boundaries without an agent.
    agent: str | None = None
    #: If true, a call at exactly ``time`` belongs to the previous segment.
    exclusive: bool = False


def segment_model_calls(
    calls: Sequence[LLMCall],
    boundaries: Iterable[SegmentBoundary],
    by: Literal["start", "end"] = "start",
    require_times: bool = True,
) -> dict[str, CallSegment] | None:
    """Return the segment for each label. ``by`` selects which timestamp of a call is compared.

    Return ``None`` if a boundary, or a call with tokens, has no timestamp. If ``require_times`` is
    false, treat a missing timestamp as the earliest instead.
    """
    boundaries = list(boundaries)
    calls_with_usage = [call for call in calls if call.usage]
    times = [boundary.time for boundary in boundaries if math.isfinite(boundary.time)]
    if require_times and not are_timestamps_comparable(
        [getattr(call, by) for call in calls_with_usage], times
    ):
        return None
    return {
        label: CallSegment(segment_calls)
        for label, segment_calls in group_calls_by_label(calls, boundaries, by).items()
    }


def group_calls_by_label[CallT: Call](
    calls: Iterable[CallT],
    boundaries: Iterable[SegmentBoundary],
    by: Literal["start", "end"] = "start",
) -> dict[str, list[CallT]]:
    """Group ``calls`` by the label of the preceding boundary, without validating timestamps."""
    boundaries = sorted(boundaries, key=_get_sort_key)
    boundaries_by_agent = defaultdict(list)
    for boundary in boundaries:
        boundaries_by_agent[boundary.agent].append(boundary)
    calls_by_label: dict[str, list[CallT]] = {
        boundary.label: [] for boundary in boundaries if boundary.label is not None
    }
    for call in calls:
        agent_boundaries = boundaries_by_agent.get(call.agent) or boundaries_by_agent[None]
        index = bisect_right(agent_boundaries, (getattr(call, by), False), key=_get_sort_key)
        if index and (label := agent_boundaries[index - 1].label) is not None:
            calls_by_label[label].append(call)
    return calls_by_label


def sum_usages(usages: Iterable[Usage]) -> Usage:
    prompt = completion = cache_read = cache_write = 0
    for usage in usages:
        prompt += usage.prompt
        completion += usage.completion
        cache_read += usage.cache_read
        cache_write += usage.cache_write
    return Usage(prompt, completion, cache_read, cache_write)


def _get_sort_key(boundary: SegmentBoundary) -> tuple[float, bool]:
    return boundary.time, boundary.exclusive
