"""Sorts a session's calls, pages through them, and returns their text."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from threading import Lock
from typing import NamedTuple

from cognition_protocols.activity import (
    are_timestamps_comparable,
    get_recorded_turns,
    has_succeeded,
)
from cognition_protocols.activity.events import strip_agent_prefix
from cognition_protocols.activity.session_events import get_events
from cognition_protocols.base.errors import InputError
from cognition_protocols.base.formatting import pluralize, truncate_line
from cognition_protocols.detection.tool_payloads import has_nonzero_exit_code
from cognition_protocols.prices import PriceList
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.timeline import texts
from cognition_protocols.results.timeline.model import (
    DEFAULT_CALL_LIMIT,
    DEFAULT_TEXT_LIMIT,
    MAX_CALL_LIMIT,
    MAX_TEXT_LIMIT,
    CallFilter,
    CallText,
    CallUsage,
    Costs,
    Lane,
    PartName,
    TextPart,
    TimelineCall,
    TimelinePage,
    compute_matching_costs,
    sum_usage,
)
from cognition_protocols.results.timeline.nesting import CallTree
from cognition_protocols.results.timeline.provenance import ProvenanceIndex
from cognition_protocols.session import AgentCall, Call, LLMCall, Session, ToolCall
from cognition_protocols.session.call_ids import assign_call_ids, get_call_kind
from cognition_protocols.session.messages import USER

MAX_LANES = 50
_MAX_STRIP_COLUMNS = 120
_MAX_MESSAGES_PER_CALL, _MAX_MESSAGE_LENGTH = 20, 300
# If a column holds several calls, it shows the symbol that comes last here.
_SYMBOLS = ".-amtx"
_SYMBOL_BY_KIND = {"turn": "a", "model": "m", "tool": "t"}


def _get_call_name(call: Call) -> str:
    if isinstance(call, LLMCall):
        return call.model
    return call.name if isinstance(call, ToolCall) else ""


def _limit_messages(lines: list[str]) -> list[str]:
    omitted = lines[_MAX_MESSAGES_PER_CALL:]
    note = [f"(and {pluralize(len(omitted), 'more message')})"] if omitted else []
    return lines[:_MAX_MESSAGES_PER_CALL] + note


def _replace_span_ids(session: Session) -> Session:
    """Return a copy of ``session`` in which every call has a unique, printable span id."""
    call_ids = assign_call_ids(session)

    def assign_ids[AnyCall: Call](calls: list[AnyCall]) -> list[AnyCall]:
        return [
            replace(call, span_id=call_ids[call]) if call in call_ids else call for call in calls
        ]

    return replace(
        session,
        agent_calls=assign_ids(session.agent_calls),
        llm_calls=assign_ids(session.llm_calls),
        tool_calls=assign_ids(session.tool_calls),
    )


class CallOrder:
    """Sorted by start time. Calls without a time come last, in recorded order."""

    def __init__(self, session: Session) -> None:
        calls = session.calls
        starts = [call.start for call in calls]
        # In a recording with relative timestamps, 0 is a valid start time.
        timed = (
            calls if are_timestamps_comparable(starts) else [call for call in calls if call.start]
        )
        if len(timed) > 2 and len({call.start for call in timed}) == 1:
            timed = []
        timed = sorted(timed, key=lambda call: call.start)
        self._starts = [call.start for call in timed]
        timed_calls = set(timed)
        self.calls = timed + [call for call in calls if call not in timed_calls]
        self.untimed_count = len(calls) - len(timed)
        self.failed = {call for call in calls if call.failed}
        self.failed.update(
            call
            for call in session.tool_calls
            if has_succeeded(call) is False or has_nonzero_exit_code(call)
        )

    def get_start_offset(self, position: int) -> float | None:
        if position >= len(self._starts):
            return None
        return round(self._starts[position] - self._starts[0], 3)

    def build_strip(self, positions: Collection[int]) -> str:
        """Return a strip that marks ``positions``, or "" if there are none."""
        columns = min(len(self.calls), _MAX_STRIP_COLUMNS)
        marked = {position * columns // len(self.calls) for position in positions}
        return "".join(".x"[column in marked] for column in range(columns)) if marked else ""

    def build_lanes(self) -> tuple[list[Lane], int]:
        """Return the lanes in order of first appearance, and the number of agents without one."""
        total = len(self.calls)
        columns = min(total, _MAX_STRIP_COLUMNS)
        agents = list(dict.fromkeys(call.agent for call in self.calls))
        strips = {agent: ["."] * columns for agent in agents[:MAX_LANES]}
        for position, call in enumerate(self.calls):
            if (strip := strips.get(call.agent)) is None:
                continue
            column = position * columns // total
            symbol = "x" if call in self.failed else _SYMBOL_BY_KIND[get_call_kind(call)]
            strip[column] = max(strip[column], symbol, key=_SYMBOLS.index)
            if isinstance(call, AgentCall) and position < len(self._starts):
                last = (bisect_right(self._starts, call.end - 1e-6) - 1) * columns // total
                for covered in range(column, last + 1):
                    strip[covered] = max(strip[covered], "-", key=_SYMBOLS.index)
        counts = Counter((call.agent, get_call_kind(call)) for call in self.calls)
        lanes = [
            Lane(
                agent=truncate_line(agent),
                turns=counts[agent, "turn"],
                model_calls=counts[agent, "model"],
                tool_calls=counts[agent, "tool"],
                strip="".join(strip),
            )
            for agent, strip in strips.items()
        ]
        return lanes, len(agents) - len(lanes)


class TimelineItemNotFound(InputError):
    """The session has no such call, phase or finding."""

    reason = "NotFound"


class _Trace(NamedTuple):
    """The parts of a timeline that take about as long to compute as an analysis."""

    provenance: ProvenanceIndex
    costs: Costs
    #: By the position of the call that first received them.
    user_messages: Mapping[int, list[str]]


_NO_TRACE = _Trace(ProvenanceIndex({}), {}, {})


class Timeline:
    """The constructor reads the whole session, so call it off the event loop, and cache it."""

    def __init__(
        self,
        session: Session,
        result: SessionResult,
        catalog: Catalog,
        prices: PriceList | None = None,
    ) -> None:
        self._session = session = _replace_span_ids(session)
        self._result, self._catalog, self._prices = result, catalog, prices or PriceList()
        self._order = CallOrder(session)
        self._positions = {
            call.span_id: call_position for call_position, call in enumerate(self._order.calls)
        }
        self._callees = {t.span_id: t.agent for t in get_recorded_turns(session) if t.delegated}
        by_agent = sorted(session.llm_calls, key=lambda call: call.agent)
        self._previous = {b.span_id: a for a, b in pairwise(by_agent) if a.agent == b.agent}
        self._lanes, omitted_count = self._order.build_lanes()
        calls = self._order.calls
        self._tree = CallTree(calls, len(calls) - self._order.untimed_count, self._callees)
        self._failures = {self._positions[call.span_id] for call in self._order.failed}
        self._violations = self._index_violations()
        parents = set(self._tree.parents)
        durations = (c.end - c.start for index, c in enumerate(calls) if index not in parents)
        self._longest_seconds = round(max(durations, default=0), 3) or None
        self._notes = list(self._iter_notes(omitted_count))
        self._trace: _Trace | None = None
        self._trace_lock = Lock()

    def get_index(self) -> ProvenanceIndex:
        return self._get_trace().provenance

    def get_page(
        self,
        *,
        cursor: str | None = None,
        limit: int = DEFAULT_CALL_LIMIT,
        about: str | None = None,
        agent: str | None = None,
        only: CallFilter | None = None,
        query: str | None = None,
        nested: bool = False,
        after: str | None = None,
        around: str | None = None,
        position: int = 0,
        trace: bool = True,
    ) -> TimelinePage:
        """Return a page of the calls that match ``about``, ``agent``, ``only`` and ``query``.

        ``about`` is the key of a link or phase. With ``nested``, the order is depth-first.
        Without ``cursor``, the page starts after the call with the id ``after``, or contains the
        call ``around``, or else ``position``. With ``trace=False``, skip the slow ``_Trace``.
        """
        if not 1 <= limit <= MAX_CALL_LIMIT:
            raise InputError(f"limit must be from 1 to {MAX_CALL_LIMIT}")
        if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 12):
            raise InputError(f"invalid cursor {cursor[:40]!r}: expected a timeline's nextCursor")
        details = self._get_trace() if trace or about or only == "messages" else _NO_TRACE
        index = details.provenance
        if about and about not in index.quotes:
            raise TimelineItemNotFound(
                f"no link or phase of this session has the key {truncate_line(about)!r}"
            )
        quotes = index.quotes[about] if about else {}
        positions = self._filter_positions(
            quotes if about else self._positions.values(), agent, only
        )
        matches = self._search_calls(positions, query) if query else {}
        ranks = self._tree.ranks if nested else range(len(self._positions))
        positions = sorted(matches if query else positions, key=ranks.__getitem__)

        anchor = self._get_position(call_id) if (call_id := after or around) else position
        rank = ranks[anchor] if anchor < len(ranks) else anchor
        before = bisect_left(positions, rank + bool(after), key=ranks.__getitem__)
        if cursor or after:
            offset = int(cursor or before)
        else:
            offset = min(before, max(len(positions) - 1, 0)) // limit * limit
        end, calls = offset + limit, []
        for call_position in positions[offset:end]:
            calls.append(call := self._describe_call(call_position, details))
            call.quotes = quotes.get(call_position, [])
            call.match = texts.format_match(matches[call_position]) if query else ""
        return TimelinePage(
            session_id=self._result.session_id,
            notes=self._notes + index.notes,
            call_count=len(self._positions),
            lanes=self._lanes,
            violation_strip=self._order.build_strip(self._violations),
            failure_count=len(self._failures),
            problem_count=len(self._failures | self._violations.keys()),
            longest_seconds=self._longest_seconds,
            traced=details is not _NO_TRACE,
            phases=index.phases,
            links=index.links,
            total=len(positions),
            offset=offset,
            calls=calls,
            next_cursor=str(end) if end < len(positions) else None,
        )

    def get_text(
        self,
        call: str,
        *,
        part: PartName | None = None,
        offset: int = 0,
        limit: int = DEFAULT_TEXT_LIMIT,
        recorded: bool = False,
    ) -> CallText:
        """Return up to ``limit`` characters per part. With ``recorded``, do not decode them."""
        if not 1 <= limit <= MAX_TEXT_LIMIT or offset < 0:
            raise InputError(f"limit must be from 1 to {MAX_TEXT_LIMIT:,}, and offset 0 or more")
        position = self._get_position(call)
        end = offset + limit
        parts = [
            TextPart(
                part=name,
                title=title,
                text=text and text[offset:end],
                offset=offset,
                length=len(text or ""),
                next_offset=end if end < len(text or "") else None,
            )
            for name, (title, text) in self.get_full_text(position, recorded).items()
            if part in (None, name)
        ]
        return CallText(call=self._describe_call(position, self._get_trace()), parts=parts)

    def get_full_text(self, position: int, recorded: bool = False) -> dict[PartName, texts.Text]:
        call = self._order.calls[position]
        if recorded:
            return texts.get_recorded_text(call)
        return texts.format_text(call, self._previous.get(call.span_id))

    def _get_position(self, call: str) -> int:
        if call not in self._positions:
            raise TimelineItemNotFound(f"this session has no call {truncate_line(call)!r}")
        return self._positions[call]

    def _get_trace(self) -> _Trace:
        with self._trace_lock:
            if not self._trace:
                index = ProvenanceIndex(self._positions, self._result.has_session_changed)
                for run in self._result.protocols:
                    index.add_run(self._session, run, self._catalog.get_profile(run.name))
                costs = compute_matching_costs(self._session, self._result.counts, self._prices)
                if costs is None and not self._result.has_session_changed:
                    index.notes.append(
                        "Calls have no cost here, because the session was analysed with other "
                        "prices."
                    )
                self._trace = _Trace(index, costs or {}, self._index_user_messages())
            return self._trace

    def _index_user_messages(self) -> dict[int, list[str]]:
        messages: dict[int, list[str]] = defaultdict(list)
        for event in get_events(self._session, "messages"):
            if USER in event.names and isinstance(text := event.fields["text"], str):
                line = truncate_line(strip_agent_prefix(text, event.agent), _MAX_MESSAGE_LENGTH)
                messages[self._positions[event.span_id]].append(line)
        return {position: _limit_messages(lines) for position, lines in messages.items()}

    def _index_violations(self) -> dict[int, list[str]]:
        """Return the keys of the violated rules, by the position of the offending call."""
        keys: dict[int, list[str]] = {}
        has_changed = self._result.has_session_changed
        for run in self._result.protocols:
            for rule in run.rules:
                call_ids = {
                    violation.list_call_ids(has_session_changed=has_changed)[0]
                    for violation in rule.violations
                }
                for call_id in call_ids & self._positions.keys():
                    key = f"{run.name}/rule/{rule.name}"
                    keys.setdefault(self._positions[call_id], []).append(key)
        return keys

    def _filter_positions(
        self, positions: Iterable[int], agent: str | None, only: CallFilter | None
    ) -> list[int]:
        if only:
            selected = set(self._get_trace().user_messages if only == "messages" else ())
            selected.update(self._failures if only in ("failures", "problems") else ())
            selected.update(self._violations if only in ("violations", "problems") else ())
            positions = selected.intersection(positions)
        if not agent:
            return list(positions)
        calls, name = self._order.calls, truncate_line(agent)
        return [position for position in positions if truncate_line(calls[position].agent) == name]

    def _search_calls(self, positions: Iterable[int], query: str) -> dict[int, re.Match[str]]:
        pattern, search_texts = re.compile(re.escape(query), re.IGNORECASE), self._search_texts
        return {
            position: match
            for position in positions
            if (match := pattern.search(search_texts[position]))
        }

    @cached_property
    def _search_texts(self) -> list[str]:
        """By position. A prompt omits its repeated messages, so a message matches only once."""
        return [
            "\n".join(
                [
                    *(text or "" for _, text in self.get_full_text(position).values()),
                    *map(truncate_line, (call.agent, _get_call_name(call))),
                    call.span_id,
                ]
            )
            for position, call in enumerate(self._order.calls)
        ]

    def _describe_call(self, position: int, trace: _Trace) -> TimelineCall:
        calls, counts = self._order.calls, self._result.counts
        call, parent = calls[position], self._tree.parents[position]
        descendants = (calls[index] for index in self._tree.iter_descendants(position))
        nested_calls = [nested for nested in descendants if isinstance(nested, LLMCall)]
        usage = sum_usage([call], trace.costs, counts) if isinstance(call, LLMCall) else CallUsage()
        return TimelineCall(
            **dict(usage),
            id=call.span_id,
            position=position,
            nested_position=self._tree.ranks[position],
            kind=get_call_kind(call),
            agent=truncate_line(call.agent),
            name=truncate_line(_get_call_name(call)),
            callee=truncate_line(self._callees.get(call.span_id, "")) or None,
            start=self._order.get_start_offset(position),
            seconds=round(call.end - call.start, 3) if call.end > call.start else None,
            failed=position in self._failures,
            phases=trace.provenance.phases_by_position.get(position, []),
            preview=texts.format_preview(call),
            quotes=[],
            parent=None if parent is None else calls[parent].span_id,
            depth=self._tree.depths[position],
            subtotal=sum_usage(nested_calls, trace.costs, counts) if nested_calls else None,
            error=texts.format_error(call) if position in self._failures else "",
            violated_rules=self._violations.get(position, []),
            user_messages=trace.user_messages.get(position, []),
        )

    def _iter_notes(self, omitted_count: int) -> Iterator[str]:
        untimed = self._order.untimed_count
        if self._result.has_session_changed:
            yield "The session has changed since it was analysed. These are its calls now."
        if untimed and untimed == len(self._positions):
            yield (
                "The calls have no times, so they are listed as recorded: turns, then model "
                "calls, then tool calls."
            )
        elif untimed:
            yield f"Listed last, for lack of a time: {pluralize(untimed, 'call')}."
        if omitted_count:
            yield f"Only the first {MAX_LANES} of {MAX_LANES + omitted_count:,} agents have a lane."
        for run in self._result.protocols:
            for rule in run.rules:
                if (count := len(rule.violations)) < rule.violation_count:
                    yield f"Only the first {count} violations of {rule.name} are marked."
