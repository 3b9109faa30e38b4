"""Mines rules from sessions, without a model.

Candidates come from three quarters of the sessions. The checker then confirms each on those and on
the held-out quarter, so a rule's support is what ``rules report`` finds. Scores are never read.
"""

import glob
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, NamedTuple
from zlib import crc32

from cognition_protocols.activity.session_events import EventKind, SessionEvent, get_events
from cognition_protocols.protocols.rules.checking import CompiledRule
from cognition_protocols.protocols.rules.matching import NAMED_KINDS, get_subcommand
from cognition_protocols.protocols.rules.spec import Matcher, Rule
from cognition_protocols.session import Session

#: The minimum number of training sessions in which a trigger occurs.
MIN_SESSIONS = 5
# The support on held-out sessions may be this much below the required support.
_HELD_OUT_TOLERANCE = 0.1
# The z-score by which an order must be more frequent than in shuffled sessions.
_MIN_Z_SCORE = 3
_MAX_SYMBOLS, _MAX_TRIGGERS, _MAX_CANDIDATES = 200, 64, 64
# A longer argument is free text, and not an identifier.
_MAX_VALUE_LENGTH = 200
_NAME = re.compile(r"\w[\w.:-]{0,99}", re.ASCII)
# An identifier that CEL does not reserve.
_KEY = re.compile(
    r"(?!(?:as|break|const|continue|else|false|for|function|if|import|in|let|loop|namespace|null"
    r"|package|return|true|var|void|while)$)[A-Za-z_]\w{0,63}",
    re.ASCII,
)
_PROGRAMS_WITH_SUBCOMMANDS = re.compile(
    r"git|gh|glab|make|just|npm|pnpm|yarn|bun|cargo|go|mvn|gradlew?|dotnet|docker|kubectl|helm"
    r"|terraform|pip3?|uv|poetry|ruff|aws|gcloud|az"
)
# Programs that only inspect or navigate, and so are no step of a procedure.
_IGNORED_PROGRAMS = re.compile(
    r"cd|ls|pwd|cat|head|tail|less|grep|rg|find|echo|printf|wc|sort|uniq|cut|tr|awk|sed|tee|which"
    r"|test|true|false|set|export|sleep|exit|for|fi|esac|done|xargs|mkdir"
)


class _Symbol(NamedTuple):
    kind: EventKind
    pattern: str


class _Step(NamedTuple):
    #: The event's own symbol, then that of its family of tools, if it has one.
    symbols: tuple[_Symbol, ...]
    #: Its scalar arguments or its path, by field.
    values: dict[str, Hashable]


class _Constraint(NamedTuple):
    relation: Literal["before", "after", "once"]
    required: _Symbol | None = None
    #: The fields that must be equal. For ``once``, ``trigger_field`` is counted per value.
    event_field: str = ""
    trigger_field: str = ""


@dataclass
class _Evidence:
    """How well one constraint holds for one trigger."""

    #: A bit for each training session in which it holds.
    sessions: int = 0
    #: How often it held minus how often it would in shuffled sessions, and the variance of that.
    excess: float = 0
    variance: float = 0
    #: A few of the values that were equal. A constant is no evidence of a relation.
    values: set[Hashable] = field(default_factory=set)


class Support(NamedTuple):
    """The indices of the sessions with a trigger that passed a rule, and that violated it."""

    passed: list[int]
    violated: list[int]

    @property
    def applied_count(self) -> int:
        return len(self.passed) + len(self.violated)

    @property
    def share(self) -> float:
        return len(self.passed) / (self.applied_count or 1)

    @property
    def min_share(self) -> float:
        """A conservative estimate of ``share``, which ranks 300 of 300 above 10 of 10."""
        return len(self.passed) / (self.applied_count + 2 * MIN_SESSIONS)


class MinedRule(NamedTuple):
    rule: Rule
    training: Support
    held_out: Support


def is_held_out(session_id: str) -> bool:
    return crc32(session_id.encode(errors="replace")) % 4 == 0


def mine_rules(sessions: Sequence[Session], min_support: float) -> list[MinedRule]:
    """Return the rules that hold in the share ``min_support`` of the sessions that they apply to.

    Rules on order come before rules on counts, and then those with the most certain support.
    """
    training = [session for session in sessions if not is_held_out(session.id)]
    miner, mined = _Miner(min_support), list[MinedRule]()
    for steps in _read_sequences(training):
        miner.add_sequence(steps)
    for constraint, triggers in miner.list_candidates()[:_MAX_CANDIDATES]:
        for rule in _build_variants(constraint, triggers, training):
            candidate = _measure_support(rule, sessions)
            if (
                candidate.training.applied_count >= MIN_SESSIONS
                and candidate.training.share >= min_support
                and candidate.held_out.share >= min_support - _HELD_OUT_TOLERANCE
            ):
                used_names = {item.rule.name for item in mined}
                names = (f"{rule.name}{number if number > 1 else ''}" for number in count(1))
                rule.name = next(name for name in names if name not in used_names)
                mined.append(candidate)
                break
    return sorted(mined, key=lambda item: (bool(item.rule.max_count), -item.training.min_share))


def _measure_support(rule: Rule, sessions: Sequence[Session]) -> MinedRule:
    mined, compiled = MinedRule(rule, Support([], []), Support([], [])), CompiledRule(rule)
    for index, session in enumerate(sessions):
        result = compiled.check(session).result
        if result.trigger_count and result.status in ("passed", "violated"):
            support = mined.held_out if is_held_out(session.id) else mined.training
            (support.passed if result.status == "passed" else support.violated).append(index)
    return mined


def _read_sequences(sessions: Sequence[Session]) -> Iterator[list[_Step]]:
    """Yield each session's steps, without the rare symbols."""
    sequences = [list(_iter_events(session)) for session in sessions]
    counts = Counter(symbol for items in sequences for symbol in dict.fromkeys(s for s, _ in items))
    frequent = {s for s, total in counts.most_common(_MAX_SYMBOLS) if total >= MIN_SESSIONS}
    # Tools whose names start with the same two words or more may be alternatives.
    members: dict[str, list[_Symbol]] = defaultdict(list)
    for symbol in counts:
        for match in list(re.finditer("_", symbol.pattern))[1:] if symbol.kind == "tools" else ():
            members[symbol.pattern[: match.end()]].append(symbol)
    families = {
        symbol: _Symbol("tools", f"{prefix}*")
        for prefix in sorted(members, key=len)
        if len(members[prefix]) > 1
        for symbol in members[prefix]
    }
    for items in sequences:
        yield [
            _Step((symbol, *filter(None, [families.get(symbol)])), _read_values(event))
            for symbol, event in items
            if symbol in frequent or symbol in families
        ]


def _iter_events(session: Session) -> Iterator[tuple[_Symbol, SessionEvent]]:
    kinds: tuple[EventKind, ...] = (*NAMED_KINDS, "reads", "writes")
    events = [e for kind in kinds for e in get_events(session, kind) if not e.uncertainty]
    # A harness's own tool, such as Bash, is represented by what it did.
    interpreted_calls = {event.call for event in events if event.kind != "tools"}
    for event in sorted(events, key=lambda event: (event.start, event.sequence)):
        if event.kind in ("reads", "writes"):
            yield _Symbol(event.kind, "*"), event
        elif event.kind == "tools" and event.call in interpreted_calls:
            continue
        elif event.names and _NAME.fullmatch(name := event.names[0]):
            if event.kind == "commands" and _PROGRAMS_WITH_SUBCOMMANDS.fullmatch(name):
                if subcommand := get_subcommand(event):
                    yield _Symbol(event.kind, f"{name} {subcommand}"), event
            elif not (event.kind == "commands" and _IGNORED_PROGRAMS.fullmatch(name)):
                yield _Symbol(event.kind, glob.escape(name.rpartition("__")[2] or name)), event


def _read_values(event: SessionEvent) -> dict[str, Hashable]:
    arguments = event.fields.get("arguments")
    items = arguments.items() if isinstance(arguments, dict) else ()
    values = {f"arguments.{key}": value for key, value in items if _KEY.fullmatch(key)}
    values["path"] = event.fields.get("path")
    return {
        name: value
        for name, value in values.items()
        if type(value) in (int, float) or (type(value) is str and len(value) <= _MAX_VALUE_LENGTH)
    }


class _Miner:
    def __init__(self, min_support: float) -> None:
        self._min_support = min_support
        self._session_bit = 1
        #: A bit for each training session in which the symbol occurs.
        self._sessions: dict[_Symbol, int] = defaultdict(int)
        self._families: dict[_Symbol, _Symbol] = {}
        self._evidence: dict[tuple[_Symbol, _Constraint], _Evidence] = defaultdict(_Evidence)

    def add_sequence(self, steps: Sequence[_Step]) -> None:
        occurrences: dict[_Symbol, list[_Step]] = defaultdict(list)
        for step in steps:
            occurrences[step.symbols[0]].append(step)
            self._families[step.symbols[0]] = step.symbols[-1]
        for trigger, trigger_steps in occurrences.items():
            self._sessions[trigger] |= self._session_bit
            self._add_counts(trigger, trigger_steps)
        self._add_orders("before", steps)
        self._add_orders("after", steps[::-1])
        self._session_bit <<= 1

    def _add_counts(self, trigger: _Symbol, steps: Sequence[_Step]) -> None:
        if len(steps) == 1:
            self._evidence[trigger, _Constraint("once")].sessions |= self._session_bit
        for name in steps[0].values:
            values = {step.values.get(name) for step in steps}
            if len(values) == len(steps) and None not in values:
                evidence = self._evidence[trigger, _Constraint("once", trigger_field=name)]
                evidence.sessions |= self._session_bit
                _sample_values(evidence, values if len(values) > 1 else set())

    def _add_orders(self, relation: Literal["before", "after"], steps: Sequence[_Step]) -> None:
        """Record what precedes every occurrence of each trigger in ``steps``."""
        totals = Counter(symbol for step in steps for symbol in step.symbols)
        seen: set[_Symbol] = set()
        seen_values: dict[Hashable, set[tuple[_Symbol, str]]] = defaultdict(set)
        joins: dict[_Symbol, dict[_Constraint, Hashable]] = {}
        for symbols, values in steps:
            trigger = symbols[0]
            current = {
                _Constraint(relation, symbol, event_field, trigger_field): value
                for trigger_field, value in values.items()
                for symbol, event_field in seen_values.get(value, ())
                if symbol not in symbols
            }
            joins[trigger] = {c: v for c, v in joins.get(trigger, current).items() if c in current}
            if trigger not in seen:
                for symbol in totals.keys() - set(symbols):
                    evidence = self._evidence[trigger, _Constraint(relation, symbol)]
                    chance = totals[symbol] / (totals[symbol] + totals[trigger])
                    evidence.excess += (symbol in seen) - chance
                    evidence.variance += chance * (1 - chance)
                    evidence.sessions |= self._session_bit if symbol in seen else 0
            seen.update(symbols)
            for name, value in values.items():
                seen_values[value].update((symbol, name) for symbol in symbols)
        for trigger, constraints in joins.items():
            for constraint, value in constraints.items():
                self._evidence[trigger, constraint].sessions |= self._session_bit
                _sample_values(self._evidence[trigger, constraint], {value})

    def list_candidates(self) -> list[tuple[_Constraint, list[_Symbol]]]:
        """Return each constraint with its triggers, those that apply most often first."""
        supported: dict[_Symbol, dict[_Constraint, float]] = defaultdict(dict)
        for (trigger, constraint), evidence in self._evidence.items():
            session_count = self._sessions[trigger].bit_count()
            share = evidence.sessions.bit_count() / session_count
            is_frequent = session_count >= MIN_SESSIONS and share >= self._min_support
            if is_frequent and _is_informative(trigger, constraint, evidence):
                supported[trigger][constraint] = share
        triggers: dict[_Constraint, list[_Symbol]] = defaultdict(list)
        for trigger, shares in supported.items():
            for constraint in _remove_redundant(shares, self._families):
                triggers[constraint].append(trigger)
        candidates = []
        for constraint, symbols in triggers.items():
            by_share = sorted((-supported[symbol][constraint], symbol) for symbol in symbols)
            session_count, merged = self._merge_triggers(constraint, [s for _, s in by_share])
            candidates.append((-session_count, repr(constraint), constraint, sorted(merged)))
        return [(constraint, merged) for _, _, constraint, merged in sorted(candidates)]

    def _merge_triggers(
        self, constraint: _Constraint, triggers: Sequence[_Symbol]
    ) -> tuple[int, list[_Symbol]]:
        """Take as many ``triggers`` as the support allows. Also count their sessions."""
        merged, applied, violated = [], 0, 0
        for trigger in triggers[:_MAX_TRIGGERS]:
            sessions = self._sessions[trigger]
            new_applied = applied | sessions
            new_violated = violated | (sessions & ~self._evidence[trigger, constraint].sessions)
            passed_count = new_applied.bit_count() - new_violated.bit_count()
            if passed_count / new_applied.bit_count() >= self._min_support:
                merged.append(trigger)
                applied, violated = new_applied, new_violated
        return applied.bit_count(), merged


def _sample_values(evidence: _Evidence, values: set[Hashable]) -> None:
    if len(evidence.values) < MIN_SESSIONS:
        evidence.values |= values


def _is_informative(trigger: _Symbol, constraint: _Constraint, evidence: _Evidence) -> bool:
    if constraint.relation == "once" and trigger.kind != "tools":
        return False
    if constraint.trigger_field:
        return len(evidence.values) >= MIN_SESSIONS
    if constraint.required is None:
        return True
    # Nearly every coding session reads and writes files, so that alone says nothing.
    if trigger.kind == "reads" or constraint.required.pattern == "*":
        return False
    return evidence.excess >= _MIN_Z_SCORE * math.sqrt(evidence.variance)


def _remove_redundant(
    shares: dict[_Constraint, float], families: dict[_Symbol, _Symbol]
) -> list[_Constraint]:
    """Keep one of a trigger's constraints for each relation and required event or family."""

    def get_subject(constraint: _Constraint) -> tuple[str, _Symbol | None]:
        required = constraint.required
        return constraint.relation, required and families.get(required, required)

    def get_rank(constraint: _Constraint) -> tuple[bool, float, bool, bool, str]:
        is_family = constraint.required is not None and constraint.required.pattern.endswith("_*")
        has_same_field = constraint.event_field == constraint.trigger_field
        has_field = bool(constraint.trigger_field)
        return has_field, shares[constraint], not is_family, has_same_field, repr(constraint)

    ranked = sorted(shares, key=get_rank)
    return list({get_subject(constraint): constraint for constraint in ranked}.values())


def _build_variants(
    constraint: _Constraint, triggers: Sequence[_Symbol], sessions: Sequence[Session]
) -> Iterator[Rule]:
    """Yield the rules that state ``constraint``, the strictest first."""
    relation, required, event_field, trigger_field = constraint
    key = trigger_field.removeprefix("arguments.")
    subject = _describe_symbol(triggers[0]) if len(triggers) == 1 else "each of these"
    when = _build_matcher(triggers)
    if required is None:
        parts = ["event.name"] if len(triggers) > 1 else []
        parts += [f"event.{trigger_field}"] if key else []
        yield Rule(
            name=_build_name("once per", key or "session"),
            description=f"Call {subject} at most once per {key or 'session'}.",
            when=when,
            max_count=1,
            per=f"[{', '.join(parts)}]" if parts[1:] else next(iter(parts), None),
        )
        return
    where = f"event.{event_field} == trigger.{trigger_field}" if key else None
    name = _describe_symbol(required)
    fields: dict[str, Any] = {
        "name": _build_name(
            name, f"for {key}" if key else "", "first" if relation == "before" else "follows"
        ),
        "when": when,
        f"require_{relation}": _build_matcher([required], where),
    }
    description = f"{name}{f' with the same {key}' if key else ''} comes {relation} {subject}"
    is_check = relation == "before" and required.kind == "commands"
    if is_check and not when.writes and any(get_events(item, "writes") for item in sessions):
        since = Matcher(writes=["*"])
        yield Rule(**fields, description=f"{description}, and after the last write.", since=since)
    yield Rule(**fields, description=f"{description}.")


def _build_matcher(symbols: Sequence[_Symbol], where: str | None = None) -> Matcher:
    patterns: dict[str, Any] = {}
    for kind, pattern in symbols:
        patterns.setdefault(kind, []).append(pattern)
    return Matcher(**patterns, where=where)


def _describe_symbol(symbol: _Symbol) -> str:
    return f"a file {symbol.kind.removesuffix('s')}" if symbol.pattern == "*" else symbol.pattern


def _build_name(*texts: str) -> str:
    words = re.findall("[A-Za-z][A-Za-z0-9]*", " ".join(texts).removeprefix("a "))
    return "".join(word[0].upper() + word[1:] for word in words)[:60]
