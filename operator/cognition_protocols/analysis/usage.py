"""Computes a session's usage: calls, tokens, cost and duration, and the use of each skill."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from cognition_protocols.activity.segments import are_timestamps_comparable
from cognition_protocols.base.codes import has_code
from cognition_protocols.detection import ProtocolDetector, SkillProtocolDetector
from cognition_protocols.detection.content_warnings import is_activation_observable
from cognition_protocols.detection.inventory import (
    SkillInventoryEntry,
    build_inventory,
    find_skill_versions,
)
from cognition_protocols.prices import CallCosts
from cognition_protocols.results.model import Counts, SessionResult, SkillResult, to_datetime
from cognition_protocols.session import Call, LLMCall, Session
from cognition_protocols.session.model import compute_token_totals


class UsageCalculator:
    def __init__(self, session: Session, call_costs: CallCosts) -> None:
        self._session, self._call_costs = session, call_costs
        self._dollars = dict(zip(session.llm_calls, call_costs.dollars, strict=False))
        # An agent call may be an untimed container, whose child calls have the timestamps.
        self._timed_calls: list[Call] = [c for c in session.agent_calls if c.start or c.end]
        self._timed_calls += [*session.llm_calls, *session.tool_calls]
        latest = max([call.end for call in self._timed_calls], default=0.0)
        self._has_times = (
            bool(to_datetime(latest))
            and are_timestamps_comparable([call.start for call in self._timed_calls])
            and not session.derive(Session.find_misdated_calls)
        )

    def compute_session_usage(self) -> Counts:
        session, seconds = self._session, self._compute_elapsed_seconds(self._timed_calls)
        return self._count_calls(
            session.llm_calls, seconds, len(session.agent_calls), len(session.tool_calls)
        )

    def compute_agent_usage(self) -> dict[str, Counts]:
        """Return the usage of each agent. All fields but ``seconds`` sum to the session's usage."""
        turns = _group_by_agent(self._session.agent_calls)
        llm_calls = _group_by_agent(self._session.llm_calls)
        tool_calls = _group_by_agent(self._session.tool_calls)
        timed_calls = _group_by_agent(self._timed_calls)
        return {
            agent: self._count_calls(
                llm_calls[agent],
                self._compute_busy_seconds(timed_calls[agent]),
                len(turns[agent]),
                len(tool_calls[agent]),
            )
            for agent in sorted({*turns, *timed_calls})
        }

    def compute_protocol_usage(self, calls: Sequence[LLMCall]) -> Counts:
        """Return the usage of a protocol's model ``calls``. Other calls are not attributed."""
        return self._count_calls(calls, self._compute_elapsed_seconds(calls))

    def _count_calls(
        self,
        calls: Sequence[LLMCall],
        seconds: float | None,
        agent_call_count: int | None = None,
        tool_call_count: int | None = None,
    ) -> Counts:
        totals = compute_token_totals(calls)
        usages = [call.usage for call in calls if call.usage]
        cache_reads = cache_writes = None
        if usages and not has_code(self._session.warnings, "CacheUsageMissing"):
            cache_reads = sum([usage.cache_read for usage in usages])
            if not self._call_costs.lacks_cache_writes:
                cache_writes = sum([usage.cache_write for usage in usages])
        costs = [dollars for dollars in map(self._dollars.get, calls) if dollars is not None]
        dollars = round(math.fsum(costs), 10)
        is_cost_known = bool(costs) and len(costs) == len(calls)
        return Counts(
            agent_calls=agent_call_count,
            llm_calls=len(calls),
            tool_calls=tool_call_count,
            input_tokens=totals.input_tokens,
            output_tokens=totals.output_tokens,
            uncounted_calls=totals.omitted_call_count,
            cache_read_tokens=cache_reads,
            cache_write_tokens=cache_writes,
            dollars=dollars if is_cost_known else None,
            dollars_lower_bound=dollars if any(costs) and not is_cost_known else None,
            seconds=seconds,
        )

    def _compute_elapsed_seconds(self, calls: Sequence[Call]) -> float | None:
        if not (self._has_times and calls):
            return None
        return _round_duration(max([c.end for c in calls]) - min([c.start for c in calls]))

    def _compute_busy_seconds(self, calls: Sequence[Call]) -> float | None:
        """Return the seconds during which at least one of ``calls`` was running."""
        if not self._has_times:
            return None
        total, latest_end = 0.0, -math.inf
        for start, end in sorted([(call.start, call.end) for call in calls]):
            if end > latest_end:
                total += max(end - max(start, latest_end), 0)
                latest_end = end
        return _round_duration(total)


def _group_by_agent[T: Call](calls: Iterable[T]) -> dict[str, list[T]]:
    groups: dict[str, list[T]] = defaultdict(list)
    for call in calls:
        groups[call.agent].append(call)
    return groups


def _round_duration(duration: float) -> float | None:
    """Round ``duration`` to milliseconds. Return None for 0, which means a missing end time."""
    return round(duration, 3) or None


def add_skills(
    result: SessionResult, session: Session, detectors: Iterable[ProtocolDetector]
) -> None:
    skill_detectors = [
        detector for detector in detectors if isinstance(detector, SkillProtocolDetector)
    ]
    inventory = build_inventory(
        session, lambda skill: any(detector.owns(skill) for detector in skill_detectors)
    )
    versions = find_skill_versions(session)
    result.skills = [
        _build_skill_result(name, entry, inventory.agents_with_known_listing, versions.get(name))
        for name, entry in inventory.skills.items()
    ]
    result.listing_seen = bool(inventory.agents_with_known_listing)
    result.use_seen = is_activation_observable(session) and not any(
        entry.uncertain and not (entry.used or entry.unknown_tools or entry.has_ambiguous_call)
        for entry in inventory.skills.values()
    )


def _build_skill_result(
    name: str, entry: SkillInventoryEntry, agents_with_known_listing: set[str], version: str | None
) -> SkillResult:
    callers = entry.used | entry.failed | entry.uncertain
    return SkillResult(
        name=name,
        listed=True if entry.listed else False if callers <= agents_with_known_listing else None,
        used=True if entry.used else None if entry.uncertain else False,
        agents_listed=sorted(entry.listed),
        agents_used=sorted(entry.used),
        agents_failed=sorted(entry.failed),
        unknown_tools=sorted(entry.unknown_tools),
        last_used=to_datetime(entry.last_used),
        listing_tokens=entry.listing_tokens,
        version=version,
    )
