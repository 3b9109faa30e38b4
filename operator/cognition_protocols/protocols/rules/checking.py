"""Checks a rule's constraint on a session, in three-valued logic.

A status is ``unknown`` if uncertain matches, or the order of overlapping calls, could change it.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from weakref import proxy

from cognition_protocols.activity.session_events import UNKNOWN, EventKind, SessionEvent
from cognition_protocols.base.codes import has_code
from cognition_protocols.base.formatting import pluralize, truncate_line
from cognition_protocols.evaluation.outcomes import (
    RuleResult,
    RuleStatus,
    Violation,
    ViolationCause,
)
from cognition_protocols.protocols.rules.expressions import (
    INVALID,
    MAX_STEPS,
    CostLimitExceeded,
    Evaluator,
    Expression,
    compile_expression,
)
from cognition_protocols.protocols.rules.matching import (
    Match,
    apply_conditions,
    describe_unknown_fields,
    find_named_events,
    find_nearest_event,
)
from cognition_protocols.protocols.rules.spec import Matcher, Rule
from cognition_protocols.session import Session
from cognition_protocols.session.call_ids import assign_call_ids

#: The number of violations of one rule that a result describes. All of them are counted.
MAX_VIOLATIONS = 50
_OVERLAP = "calls overlap or have no times, so their order is unknown"
_REPETITION = "a command may have run more than once"
_NOUNS = {
    "tools": "call of",
    "commands": "run of",
    "skills": "activation of",
    "reads": "read of",
    "writes": "write to",
    "messages": "message from",
    "delegations": "delegation to",
}

#: An event's start, sequence and end, in the direction of a rule.
type _Position = tuple[float, int, float]
#: For each kind of event that a matcher lists: the kind, its patterns, and the agents' patterns.
type _Selector = tuple[tuple[EventKind, tuple[str, ...], tuple[str, ...]], ...]
#: Indices in a timeline, and the conditions that their matches must still meet.
type _Groups = list[tuple[Sequence[int], list[Expression]]]


@dataclass(slots=True)
class CheckedRule:
    result: RuleResult
    #: One item for each expression that could not be evaluated on any event.
    errors: list[str]


class _Direction:
    """The direction of time. ``requireAfter`` is ``requireBefore`` with time reversed."""

    def __init__(self, *, is_reversed: bool) -> None:
        self.is_reversed = is_reversed
        self.precedes = SessionEvent.follows if is_reversed else SessionEvent.precedes

    def get_position(self, event: SessionEvent) -> _Position:
        if self.is_reversed:
            return -event.end, -event.sequence, -event.start
        return event.start, event.sequence, event.end


_FORWARD, _BACKWARD = _Direction(is_reversed=False), _Direction(is_reversed=True)


class _Timeline:
    """The events that have a matcher's names and agents, sorted by position."""

    def __init__(self, session: Session, selector: _Selector, direction: _Direction) -> None:
        self.matches: list[Match] = []
        for kind, patterns, agents in selector:
            self.matches += find_named_events(session, kind, patterns, agents)
        self.positions = [direction.get_position(match.event) for match in self.matches]
        if (positions := sorted(self.positions)) != self.positions:
            order = sorted(range(len(positions)), key=self.positions.__getitem__)
            self.matches = [self.matches[index] for index in order]
            self.positions = positions
        #: Item ``i`` is the latest end among the first ``i`` matches.
        self.max_ends = [max_end := -math.inf]
        self.max_ends += [max_end := end if end > max_end else max_end for _, _, end in positions]


class _Timelines(dict[tuple[_Selector, _Direction], _Timeline]):
    """The timelines of one session. Rules share them, since they often name the same events."""

    def __init__(self, session: Session) -> None:
        # The session caches this object, and a reference cycle would delay freeing its payloads.
        self._session = proxy(session)

    def __missing__(self, key: tuple[_Selector, _Direction]) -> _Timeline:
        timeline = self[key] = _Timeline(self._session, *key)
        return timeline


class _CompiledMatcher:
    def __init__(self, matcher: Matcher, direction: _Direction) -> None:
        self.where, self.description = matcher.where, _describe_matcher(matcher)
        self.words = frozenset(" ".join(matcher.patterns.get("commands", ())).split())
        self.direction = direction
        agents = tuple(matcher.agents)
        self.selector = tuple((k, tuple(names), agents) for k, names in matcher.patterns.items())
        conditions = compile_expression(matcher.where).conjuncts if matcher.where else []
        self.event_conditions = [item for item in conditions if "trigger" not in item.fields]
        self.trigger_conditions = [item for item in conditions if "trigger" in item.fields]
        equality = next((item for item in self.trigger_conditions if item.join), None)
        self.join = equality.join if equality else None
        self.conditions_after_join = [c for c in self.trigger_conditions if c is not equality]
        self.timeline_key = self.selector, direction


class _MatchIndex:
    """The matches of a matcher, hashed by the value that ``where`` equates with the trigger's."""

    def __init__(
        self, matcher: _CompiledMatcher, timelines: _Timelines, evaluator: Evaluator
    ) -> None:
        self._matcher, self._evaluator = matcher, evaluator
        self.timeline = timelines[matcher.timeline_key]
        #: By index in ``timeline``, the matches that meet the conditions on ``event`` alone.
        self.matches: list[Match] | dict[int, Match] = self.timeline.matches
        indices: Sequence[int] = range(len(self.matches))
        if conditions := matcher.event_conditions:
            self.matches = {
                index: match
                for index, named in enumerate(self.timeline.matches)
                if (match := apply_conditions(named, conditions, evaluator))
            }
            indices = list(self.matches)
        self._groups: dict[Hashable, list[int]] = {}
        self._all_matches: _Groups = [(indices, matcher.trigger_conditions)]
        if matcher.join:
            for index in indices:
                key = evaluator.compute_key(matcher.join[0], self.matches[index].event)
                self._groups.setdefault(key, []).append(index)
            self._groups.pop(INVALID, None)

    def select_groups(self, trigger: SessionEvent) -> _Groups:
        """Return the indices that may match for ``trigger``, and their remaining conditions."""
        matcher = self._matcher
        key = self._evaluator.compute_key(matcher.join[1], trigger) if matcher.join else UNKNOWN
        if key is UNKNOWN:
            return self._all_matches
        groups: _Groups = [(self._groups.get(key, []), matcher.conditions_after_join)]
        if UNKNOWN in self._groups:
            groups.append((self._groups[UNKNOWN], matcher.trigger_conditions))
        return groups

    def count_earlier(self, group: Sequence[int], trigger: SessionEvent) -> int:
        """Count the items of ``group`` that start early enough to precede ``trigger``."""
        start, sequence, end = self._matcher.direction.get_position(trigger)
        if trigger.may_repeat:
            limit = end, math.inf
        else:
            limit = (end, -math.inf) if end > start else (start, sequence)
        return bisect_left(group, bisect_left(self.timeline.positions, limit))


class CompiledRule:
    """A rule that is prepared once, for many sessions."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.direction = _BACKWARD if rule.require_after else _FORWARD
        self.when = _CompiledMatcher(rule.when, _FORWARD)
        self.required, self.boundary = (
            _CompiledMatcher(matcher, self.direction) if matcher else None
            for matcher in (rule.require_before or rule.require_after, rule.since or rule.until)
        )
        self.per = compile_expression(rule.per) if rule.per else None
        self.trigger_patterns = tuple((kind, names) for kind, names, _ in self.when.selector)

    def check(self, session: Session) -> CheckedRule:
        return _RuleChecker(self, session).check()


class _RuleChecker:
    def __init__(self, compiled: CompiledRule, session: Session) -> None:
        self._compiled, self._session = compiled, session
        self._timelines, self._evaluator = session.derive(_Timelines), Evaluator()
        self._direction = compiled.direction
        self._violations: list[Violation] = []
        self._violation_count = 0
        self._uncertainty = ""

    def check(self) -> CheckedRule:
        compiled, trigger_count, nearest_event = self._compiled, 0, None
        rule, required = compiled.rule, compiled.required
        try:
            triggers = self._timelines[compiled.when.timeline_key].matches
            if conditions := compiled.when.event_conditions:
                results = [apply_conditions(m, conditions, self._evaluator) for m in triggers]
                triggers = list(filter(None, results))
            trigger_count = len([match for match in triggers if not match.uncertainty])
            if not triggers:
                nearest_event = find_nearest_event(self._session, compiled.trigger_patterns)
            if required and triggers:
                self._check_order(triggers, required, compiled.boundary)
                if not trigger_count:
                    self._uncertainty = triggers[0].uncertainty
            elif triggers and rule.max_count is not None:
                self._check_max_count(triggers, rule.max_count)
            elif rule.min_count is not None and trigger_count < rule.min_count:
                self._check_min_count(triggers, rule.min_count)
        except CostLimitExceeded:
            self._uncertainty = f"checking it exceeds the cost limit of {MAX_STEPS:,} steps"
        if (
            self._violation_count
            and rule.awaits_events
            and has_code(self._session.warnings, "SessionLive")
        ):
            self._violations, self._violation_count = [], 0
            self._uncertainty = "the session is live, so the required event may still arrive"
        status: RuleStatus = "not-applicable" if required and not trigger_count else "passed"
        if self._violation_count or self._uncertainty:
            status = "violated" if self._violation_count else "unknown"
        result = RuleResult(
            name=rule.name,
            status=status,
            trigger_count=trigger_count,
            violation_count=self._violation_count,
            violations=self._violations,
            reason=self._uncertainty if status == "unknown" else "",
            nearest_event=nearest_event,
        )
        return CheckedRule(result, self._evaluator.list_errors())

    def _check_max_count(self, triggers: Sequence[Match], limit: int) -> None:
        per = self._compiled.per
        groups: dict[Hashable, list[Match]] = {}
        certain_events: dict[Hashable, list[SessionEvent]] = {}
        for match in triggers:
            event = match.event
            key = self._evaluator.compute_key(per, event) if per else None
            if key is INVALID:
                continue
            if per and key is UNKNOWN:
                match = Match(event, match.uncertainty or describe_unknown_fields(per, event))
            groups.setdefault(key, []).append(match)
            if match.uncertainty:
                continue
            if len(earlier := certain_events.setdefault(key, [])) >= limit:
                self._violation_count += 1
                scope = f" with the same {per.source}" if per else ""
                problem = f"is number {len(earlier) + 1}{scope}, and maxCount is {limit}"
                self._add_violation(
                    event,
                    "count",
                    earlier[: min(limit, MAX_VIOLATIONS)],
                    problem if limit else "is not allowed",
                )
            earlier.append(event)
        ungrouped = groups.pop(UNKNOWN, [])
        for group in groups.values() or [[]]:
            if len(group) + len(ungrouped) > limit:
                self._note_uncertainty([*group, *ungrouped[:1]])
        self._note_repetition(chain(*groups.values(), ungrouped))

    def _check_min_count(self, triggers: Sequence[Match], minimum: int) -> None:
        if len(triggers) >= minimum:
            self._note_uncertainty(triggers)
        else:
            self._note_repetition(triggers)
        if not self._uncertainty:
            self._violation_count = 1
            message = (
                f"expected at least {pluralize(minimum, 'event')} "
                f"({self._compiled.when.description}), and found {len(triggers)}"
            )
            related = [trigger.event for trigger in triggers[:MAX_VIOLATIONS]]
            self._violations = [self._build_violation(None, "count", related, message)]

    def _note_uncertainty(self, matches: Iterable[Match]) -> None:
        for match in matches:
            self._uncertainty = self._uncertainty or match.uncertainty

    def _note_repetition(self, matches: Iterable[Match]) -> None:
        for match in matches:
            if match.event.may_repeat:
                self._uncertainty = self._uncertainty or match.uncertainty or _REPETITION

    def _check_order(
        self,
        triggers: Sequence[Match],
        required: _CompiledMatcher,
        boundary: _CompiledMatcher | None,
    ) -> None:
        candidates = _MatchIndex(required, self._timelines, self._evaluator)
        boundary_index = boundary and _MatchIndex(boundary, self._timelines, self._evaluator)
        for trigger_match in triggers:
            trigger, trigger_uncertainty = trigger_match.event, trigger_match.uncertainty
            boundaries = self._find_boundaries(boundary_index, trigger) if boundary_index else []
            match = self._find_required(candidates, trigger, boundaries)
            if match is None and not trigger_uncertainty:
                self._violation_count += 1
                if len(self._violations) < MAX_VIOLATIONS:
                    self._explain_violation(trigger, candidates, boundaries, required)
            elif match is None or match.uncertainty:
                reason = trigger_uncertainty or (match.uncertainty if match else "")
                self._uncertainty = self._uncertainty or reason

    def _may_precede(self, event: SessionEvent, trigger: SessionEvent) -> bool:
        is_other = event is not trigger or trigger.may_repeat
        return is_other and not self._direction.precedes(trigger, event)

    def _find_boundaries(self, index: _MatchIndex, trigger: SessionEvent) -> list[Match]:
        """Return the events that may be the last ``since`` event before ``trigger``."""
        boundaries = []
        for group, conditions in index.select_groups(trigger):
            latest_start = -math.inf
            count = index.count_earlier(group, trigger)
            while count:
                number = group[count := count - 1]
                candidate, earlier_end = index.matches[number], index.timeline.max_ends[number]
                is_before = self._direction.precedes(candidate.event, trigger)
                if not (is_before or self._may_precede(candidate.event, trigger)):
                    continue
                if match := apply_conditions(candidate, conditions, self._evaluator, trigger):
                    if not is_before:
                        match = Match(match.event, match.uncertainty or _OVERLAP)
                    boundaries.append(match)
                    if not match.uncertainty:
                        start, _, end = index.timeline.positions[number]
                        latest_start = max(latest_start, start)
                        if end == latest_start >= earlier_end:
                            break
                if earlier_end < latest_start:
                    break
        return boundaries

    def _find_required(
        self, index: _MatchIndex, trigger: SessionEvent, boundaries: Sequence[Match]
    ) -> Match | None:
        """Return an event that satisfies ``trigger``, else one that may, else None."""
        direction, possible = self._direction, None
        for group, conditions in index.select_groups(trigger):
            count = index.count_earlier(group, trigger)
            while count:
                number = group[count := count - 1]
                candidate = index.matches[number]
                event, later = candidate.event, boundaries
                is_before = direction.precedes(event, trigger)
                if not (is_before or self._may_precede(event, trigger)):
                    continue
                if boundaries:
                    self._evaluator.charge(len(boundaries) // 10)
                    later = [b for b in boundaries if not direction.precedes(b.event, event)]
                if later and (cutoff := self._find_cutoff(event, later)):
                    if index.timeline.max_ends[number] <= direction.get_position(cutoff)[0]:
                        break
                elif is_before and not (later or conditions or candidate.uncertainty):
                    return candidate
                elif match := apply_conditions(candidate, conditions, self._evaluator, trigger):
                    uncertainty = match.uncertainty
                    if later or not is_before:
                        uncertainty = uncertainty or (later and later[0].uncertainty) or _OVERLAP
                    if not uncertainty:
                        return match
                    possible = possible or Match(event, uncertainty)
        return possible

    def _find_cutoff(self, event: SessionEvent, boundaries: Sequence[Match]) -> SessionEvent | None:
        """Return a certain boundary that ``event`` is known not to follow."""
        for match in boundaries:
            if not match.uncertainty and (
                match.event is event or self._direction.precedes(event, match.event)
            ):
                return match.event
        return None

    def _explain_violation(
        self,
        trigger: SessionEvent,
        index: _MatchIndex,
        boundaries: Sequence[Match],
        required: _CompiledMatcher,
    ) -> None:
        direction = self._direction
        side, other_side = ("after", "before") if direction.is_reversed else ("before", "after")
        groups = index.select_groups(trigger)
        for group, conditions in groups if boundaries else ():
            for number in reversed(group[: index.count_earlier(group, trigger)]):
                candidate = index.matches[number]
                cutoff = self._find_cutoff(candidate.event, boundaries)
                match = cutoff and apply_conditions(candidate, conditions, self._evaluator, trigger)
                if cutoff and match and not match.uncertainty:
                    self._add_violation(
                        trigger,
                        "misordered" if direction.is_reversed else "stale",
                        [match.event, cutoff],
                        f"came {other_side} the {_describe_event(cutoff)}, and the "
                        f"{_describe_event(match.event)} came only {side} that",
                    )
                    return
        for group, conditions in groups:
            for candidate in map(index.matches.__getitem__, group):
                if direction.precedes(trigger, candidate.event):
                    match = apply_conditions(candidate, conditions, self._evaluator, trigger)
                    if match and not match.uncertainty:
                        problem = f"came {side} the {_describe_event(match.event)}"
                        self._add_violation(
                            trigger, "misordered", [match.event], f"{problem}, not {other_side} it"
                        )
                        return
        rejected = [
            match.event
            for match in index.timeline.matches
            if not match.uncertainty
            and direction.precedes(match.event, trigger)
            and not self._find_cutoff(match.event, boundaries)
        ]
        if rejected:
            nearest = max(rejected, key=direction.get_position)
            problem = f"came {other_side} the {_describe_event(nearest)}, which does not satisfy"
            self._add_violation(trigger, "mismatch", [nearest], f"{problem} `{required.where}`")
        else:
            problem = f"has no {required.description} {side} it"
            cutoffs = [match.event for match in boundaries if not match.uncertainty][:1]
            if cutoffs:
                problem += f" and {other_side} the {_describe_event(cutoffs[0])}"
            self._add_violation(trigger, "missing", cutoffs, problem)

    def _add_violation(
        self,
        trigger: SessionEvent,
        cause: ViolationCause,
        related: Sequence[SessionEvent],
        problem: str,
    ) -> None:
        if len(self._violations) < MAX_VIOLATIONS:
            message = f"the {_describe_event(trigger, self._compiled.when.words)} {problem}"
            self._violations.append(self._build_violation(trigger, cause, related, message))

    def _build_violation(
        self,
        trigger: SessionEvent | None,
        cause: ViolationCause,
        related: Sequence[SessionEvent],
        message: str,
    ) -> Violation:
        violation = Violation(
            span_id=trigger.span_id if trigger else "",
            agent=trigger.agent if trigger else "",
            cause=cause,
            related_span_ids=_list_distinct(event.span_id for event in related),
            message=message,
        )
        call_ids = self._session.derive(assign_call_ids)
        unusable_ids = self._session.derive(_find_unusable_span_ids)

        def get_call_id(event: SessionEvent) -> str:
            if event.span_id not in unusable_ids:
                return event.span_id
            call = event.call or event.message_call
            return call_ids.get(call, "") if call else ""

        if any(event and event.span_id in unusable_ids for event in (trigger, *related)):
            violation.call_id = get_call_id(trigger) if trigger else ""
            violation.related_call_ids = _list_distinct(map(get_call_id, related))
        return violation


def _find_unusable_span_ids(session: Session) -> set[str]:
    return {call.span_id for call in session.derive(assign_call_ids)}


def _list_distinct(ids: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, ids)))


def _describe_event(event: SessionEvent, matched_words: Collection[str] = ()) -> str:
    """Name a command by its program and subcommand, and its arguments in ``matched_words``."""
    name = event.names[0] if event.names else "(unknown)"
    if event.argvs:
        name = " ".join(
            word
            for index, word in enumerate(event.argvs[-1])
            if word in matched_words or (index < 2 and not word.startswith("-"))
        )
    return f"{_NOUNS[event.kind]} {truncate_line(name)}"


def _describe_matcher(matcher: Matcher) -> str:
    return " or ".join(
        f"{_NOUNS[kind]} {truncate_line(' or '.join(patterns))}"
        for kind, patterns in matcher.patterns.items()
    )
