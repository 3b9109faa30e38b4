"""The session filter, and the diagnostics that explain why it may match less than intended."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from difflib import get_close_matches
from functools import cached_property
from typing import Any, Protocol

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.base.errors import Error, InputError
from cognition_protocols.base.filters import parse_key_values, parse_time_or_age
from cognition_protocols.base.formatting import pluralize

Where = Mapping[str, str | Sequence[str]]

#: The most label keys, and values of one key, that are kept for suggestions.
SAMPLE_SIZE = 200
_MAX_SUGGESTIONS = 8


class Filterable(Protocol):
    """The fields of a ``SessionResult`` that a ``Selection`` reads."""

    @property
    def session_id(self) -> str: ...
    @property
    def start_time(self) -> datetime | None: ...
    @property
    def agents(self) -> Sequence[str]: ...
    @property
    def labels(self) -> Mapping[str, str]: ...
    @property
    def mixed_labels(self) -> Mapping[str, Sequence[str]]: ...
    @property
    def protocols_enabled(self) -> Sequence[str]: ...


@dataclass(frozen=True)
class Selection:
    """A session filter. All set fields must match. A string counts as a list of one item."""

    sessions: Sequence[str] = ()
    #: Any of these protocols was enabled or activated. Case-insensitive: reports use uppercase.
    protocols: Sequence[str] = ()
    #: Any of these agents took part.
    agents: Sequence[str] = ()
    #: The session began at or after ``since``, and before ``until``.
    since: datetime | None = None
    until: datetime | None = None
    #: Each of these labels has the value, or one of the values.
    where: Where = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in ("sessions", "protocols", "agents"):
            object.__setattr__(self, name, _to_sequence(getattr(self, name)))
        if self.since and self.until and self.since.timestamp() >= self.until.timestamp():
            raise InputError("--since must be earlier than --until")
        for key, values in self.where.items():
            if not isinstance(values, Iterable) or not all(isinstance(v, str) for v in values):
                raise InputError(
                    f"where: the value of {key!r} must be a string or a list of strings"
                )

    @cached_property
    def labels(self) -> dict[str, list[str]]:
        """``where``, with a list for every key."""
        return {key: list(_to_sequence(values)) for key, values in self.where.items()}

    @cached_property
    def label_sets(self) -> list[set[tuple[str, str]]]:
        """``where`` as sets of keys and values. A session must have a pair from each set."""
        return [{(key, value) for value in values} for key, values in self.labels.items()]

    @property
    def has_time_range(self) -> bool:
        return bool(self.since or self.until)

    def matches(self, session: Filterable) -> bool:
        enabled = {name.lower() for name in session.protocols_enabled}
        return self.may_match(session) and (
            not self.protocols or any(name.lower() in enabled for name in self.protocols)
        )

    def may_match(self, session: Filterable) -> bool:
        """Apply every filter except ``protocols``, so it can run before detection."""
        start = session.start_time.timestamp() if session.start_time else math.nan
        return (
            (not self.sessions or session.session_id in self.sessions)
            and (not self.agents or any(name in session.agents for name in self.agents))
            and (not self.has_time_range or self.matches_time(start))
            and (not self.where or self._matches_labels(session))
        )

    def matches_time(self, timestamp: Any) -> Any:
        """Test a Unix timestamp, or a numpy array of them. NaN, for unknown, never matches."""
        lower = self.since.timestamp() if self.since else -math.inf
        upper = self.until.timestamp() if self.until else math.inf
        return (timestamp >= lower) & (timestamp < upper)

    def _matches_labels(self, session: Filterable) -> bool:
        pairs = list_label_pairs(session.labels, session.mixed_labels)
        return all(alternatives.intersection(pairs) for alternatives in self.label_sets)


def list_label_pairs(
    labels: Mapping[str, str], mixed_labels: Mapping[str, Sequence[str]]
) -> list[tuple[str, str]]:
    """Return each key and value by which ``Selection.where`` finds a session."""
    mixed_pairs = ((key, value) for key, values in mixed_labels.items() for value in values)
    return [*labels.items(), *mixed_pairs]


def parse_selection(
    *,
    session: Sequence[str] = (),
    protocol: Sequence[str] = (),
    agent: Sequence[str] = (),
    since: str | None = None,
    until: str | None = None,
    where: Sequence[str] = (),
) -> Selection:
    """Parse the values of the commands' filter flags. Raise ``InputError`` for an invalid one."""
    start, end = (None if text is None else parse_time_or_age(text) for text in (since, until))
    return Selection(session, protocol, agent, start, end, parse_key_values("where", where))


@dataclass
class FilterDiagnostics:
    """Finds filter keys and values that match no session, and sessions that lack the field."""

    selection: Selection
    #: The existing labels: all that the selection names, and a sample of the others.
    labels: dict[str, set[str]] = field(default_factory=dict)
    #: The protocols that the catalog or a report names.
    protocols: set[str] = field(default_factory=set)
    undated_count: int = 0
    unlabelled_count: int = 0
    #: Tells the user how to add labels to the sessions that have none.
    remedy: str = ""

    def add(self, session: Filterable) -> None:
        requested = self.selection.labels
        for key, value in list_label_pairs(session.labels, session.mixed_labels):
            if key in requested or len(self.labels) < SAMPLE_SIZE:
                values = self.labels.setdefault(key, set())
                if key in requested and (value in requested[key] or len(values) < SAMPLE_SIZE):
                    values.add(value)
        self.undated_count += not session.start_time

    def report_problems(
        self, on_error: Callable[[Error], None], on_warning: Callable[[str], None]
    ) -> None:
        for warning in self._iter_warnings():
            on_warning(CodedWarning("FilterMismatch", warning))
        # A misspelled key matches no session, and an empty selection would pass every check.
        if not self.unlabelled_count:
            for message in self._iter_unknown_keys():
                on_error(InputError(message))

    def _iter_warnings(self) -> Iterator[str]:
        for name in self.selection.protocols:
            if name.lower() not in map(str.lower, self.protocols):
                yield f"no session has the protocol {name!r}{_suggest_names(name, self.protocols)}"
        if self.unlabelled_count:
            yield from self._iter_unknown_keys()
            yield (
                f"the filter by label leaves out {pluralize(self.unlabelled_count, 'session')} "
                "whose "
                f"labels are unknown; {self.remedy}"
            )
        for key, values in self.selection.labels.items():
            for value in values:
                if key in self.labels and value not in self.labels[key]:
                    yield f"no session has {key}={value}{_suggest_names(value, self.labels[key])}"
        if self.undated_count and self.selection.has_time_range:
            sessions = pluralize(self.undated_count, "session")
            yield f"the filter by time leaves out {sessions} with no time"

    def _iter_unknown_keys(self) -> Iterator[str]:
        for key in self.selection.where:
            if key not in self.labels:
                yield f"no session has the label {key!r}{_suggest_names(key, self.labels)}"


def _suggest_names(name: str, known: Collection[str]) -> str:
    if not known:
        return ""
    nearest = get_close_matches(name, known, _MAX_SUGGESTIONS, cutoff=0)
    names = ", ".join(repr(match[:60]) for match in sorted(nearest))
    suffix = " and more" if len(known) > _MAX_SUGGESTIONS else ""
    return f"; there {'are' if nearest[1:] else 'is'} {names}{suffix}"


def _to_sequence(names: str | Sequence[str]) -> Sequence[str]:
    return (names,) if isinstance(names, str) else names


ALL_SESSIONS = Selection()
