"""Trace fragments, and their grouping into sessions.

A format splits each file into fragments, and later assembles a session from all of its fragments.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct, field

from cognition_protocols.session import Session
from cognition_protocols.session.payloads import JsonObject

#: The rank of a conversation id. It may change within a session, so it never splits a span tree.
CONVERSATION_RANK = 2
#: The rank of the candidate that a leader contributes to its follower's group.
FOLLOWER_RANK = 100
#: The rank of a candidate that applies only if its group has no name and follows no leader.
FALLBACK_RANK = 101


# A struct is created and pickled several times as fast as a dataclass.
class TraceFragment(Struct):
    """A span, event or line, which is kept until every file has been read."""

    #: The fragments of one group, such as a trace, get the group's best session id candidate.
    group: str
    #: Fragments of one session with the same key are duplicates, and count once.
    key: str
    body: Any
    #: The call count and text length, by which an oversized session is rejected without loading it.
    calls: int = 0
    size: int = 0
    #: The parent fragment's key, and the session id that this fragment names. They separate the
    #: sessions of a group whose fragments have candidates of equal rank.
    parent: str = ""
    candidate: SessionIdCandidate | None = None
    #: A key shared with a fragment of another group, such as the id of a model response. If no
    #: attribute names the session of a follower's group, that group joins the leader's session.
    leads: str = ""
    follows: str = ""


class SessionIdCandidate(Struct, frozen=True):
    """A possible session id for a group. The lowest ``rank`` wins, then the earliest ``time``."""

    group: str
    session: str
    rank: int = 0
    time: float = 0.0


class Claim(Struct, frozen=True):
    """Records of ``session`` that a fork may have copied, to or from another session.

    The claim with the lowest ``rank``, then the earliest ``time``, wins each of ``keys``. Only the
    winning session has that key among the bodies that it is assembled from.
    """

    session: str
    rank: int
    time: float
    keys: list[str]


class TraceFormat(ABC):
    """A file format. Each instance reads one file."""

    #: Whether the producer also writes unknown record types, which are skipped without an error.
    allows_unknown_records: ClassVar[bool] = False
    #: Whether ``split`` accepts a document whose long lists are still spilled to disk.
    accepts_spilled_lists: ClassVar[bool] = False
    #: Whether the rest of a file is still read after an invalid document.
    has_independent_documents: ClassVar[bool] = False
    #: Whether consecutive fragments of a group are stored together. ``split`` must then not modify
    #: a body after yielding it.
    allows_batching: ClassVar[bool] = False
    #: Whether all fragments of a group belong to one session, so that a batch needs only one row.
    has_indivisible_groups: ClassVar[bool] = False

    @abstractmethod
    def can_parse(self, document: JsonObject) -> bool: ...

    @abstractmethod
    def split(self, document: JsonObject) -> Iterable[TraceFragment | SessionIdCandidate]: ...

    def finish(self) -> Iterable[SessionIdCandidate | Claim]:
        """Return the candidates and claims that are only known at the end of the file."""
        return ()

    @staticmethod
    @abstractmethod
    def assemble(session_id: str, bodies: list[Any]) -> Session:
        """Build a session from the ``bodies`` of its fragments, which are in reading order."""


class SessionAssignment(Struct, frozen=True):
    """The session assignment of one group's fragments."""

    session: str
    #: The session of each fragment that belongs to a different one, by fragment key.
    exceptions: dict[str, str] = field(default_factory=dict)

    def get_session(self, fragment: TraceFragment) -> str:
        return self.exceptions.get(fragment.key, self.session)


class Leader(NamedTuple):
    """The target that a follower group joins. Of several leaders, it joins the minimum."""

    #: The session of the leading fragment, before any group has joined another.
    session: str
    #: The leader's group if no attribute names its session, as it may then follow too; else empty.
    group: str


class Grouping:
    """Assigns fragments to sessions, regardless of their order and of duplicates.

    A group without a session id candidate is dropped.
    """

    def __init__(self, items: Iterable[TraceFragment | SessionIdCandidate]) -> None:
        self._candidates: dict[str, list[SessionIdCandidate]] = {}
        groups: dict[str, list[TraceFragment]] = {}
        for item in items:
            if candidate := item if isinstance(item, SessionIdCandidate) else item.candidate:
                self._candidates.setdefault(candidate.group, []).append(candidate)
            if isinstance(item, TraceFragment):
                groups.setdefault(item.group, []).append(item)
        self.groups = {
            group: fragments for group, fragments in groups.items() if group in self._candidates
        }
        #: The assignment of each group, before any group has joined another.
        self.assignments = {
            group: assign_group(self._candidates[group], fragments)
            for group, fragments in self.groups.items()
        }
        #: The rank of each group's best candidate.
        self.ranks = {group: min(c.rank for c in self._candidates[group]) for group in self.groups}

    def collect_sessions(self) -> dict[str, list[TraceFragment]]:
        """Return the distinct fragments of each session."""
        joined = resolve_leader_chains(self._find_leaders())
        sessions: dict[str, list[TraceFragment]] = {}
        for group, fragments in self.groups.items():
            assignment = self.assignments[group]
            if group in joined:
                candidate = SessionIdCandidate(group, joined[group], FOLLOWER_RANK)
                assignment = assign_group([*self._candidates[group], candidate], fragments)
            for fragment in fragments:
                sessions.setdefault(assignment.get_session(fragment), []).append(fragment)
        return {
            session: deduplicate_fragments(fragments) for session, fragments in sessions.items()
        }

    def _find_leaders(self) -> dict[str, Leader]:
        leaders: dict[str, Leader] = {}
        for group, fragments in self.groups.items():
            unnamed_group = group if self.ranks[group] > FOLLOWER_RANK else ""
            for fragment in fragments:
                if fragment.leads:
                    leader = Leader(self.assignments[group].get_session(fragment), unnamed_group)
                    leaders[fragment.leads] = min(leader, leaders.get(fragment.leads, leader))
        return {
            group: min(matches)
            for group, fragments in self.groups.items()
            if (
                matches := [
                    leaders[fragment.follows]
                    for fragment in fragments
                    if fragment.follows in leaders
                ]
            )
        }


def group_by_session(
    items: Iterable[TraceFragment | SessionIdCandidate],
) -> dict[str, list[TraceFragment]]:
    return Grouping(items).collect_sessions()


def resolve_leader_chains(followed: Mapping[str, Leader]) -> dict[str, str]:
    """Return the session that each follower group joins, following leaders transitively.

    Groups that follow each other in a cycle get the minimum of their session ids.
    """
    ends: dict[str, str] = {}
    for group in followed:
        chain: dict[str, str] = {}
        session = ""
        while group in followed and group not in ends and group not in chain:
            session = chain[group] = followed[group].session
            group = followed[group].group
        if group in chain:
            session = min(list(chain.values())[list(chain).index(group) :])
        ends |= dict.fromkeys(chain, ends.get(group, session))
    return ends


def assign_group(
    candidates: Iterable[SessionIdCandidate], fragments: Iterable[TraceFragment]
) -> SessionAssignment:
    """Assign one group to sessions, given all its ``candidates``, including its fragments'.

    If candidates of equal rank name several sessions, each fragment gets the candidate of its
    outermost ancestor, so that a subagent stays with its caller. A call without a candidate takes
    the best one among its descendants, so that it is never split. ``fragments`` is only iterated in
    that case, and the bodies are never read.
    """
    best: dict[tuple[int, str], SessionIdCandidate] = {}
    for candidate in candidates:
        _keep_best_candidate(best, (candidate.rank, candidate.session), candidate)
    winner = min(best.values(), key=_get_precedence)
    if sum(rank == winner.rank for rank, _ in best) == 1:
        return SessionAssignment(winner.session)
    outermost = _find_outermost_candidates(fragments, winner.rank)
    session = min(outermost.values(), key=_get_precedence, default=winner).session
    others = {
        key: candidate.session
        for key, candidate in outermost.items()
        if candidate.session != session
    }
    return SessionAssignment(session, others)


def _find_outermost_candidates(
    fragments: Iterable[TraceFragment], rank: int
) -> dict[str, SessionIdCandidate]:
    parents: dict[str, str] = {}
    direct_candidates: dict[str, SessionIdCandidate] = {}
    call_keys: set[str] = set()
    for fragment in fragments:
        if fragment.calls:
            call_keys.add(fragment.key)
        # A duplicate may have lost its parent. The empty string sorts first, so take the maximum.
        parents[fragment.key] = max(fragment.parent, parents.get(fragment.key, ""))
        if fragment.candidate and fragment.candidate.rank == rank:
            _keep_best_candidate(direct_candidates, fragment.key, fragment.candidate)
    if rank == CONVERSATION_RANK:
        # Siblings also stay together if their parent was not exported.
        parents = dict.fromkeys(filter(None, parents.values()), "") | parents
        call_keys = set(parents)
    children: dict[str | None, list[str]] = {}
    for key, parent in parents.items():
        children.setdefault(parent if parent in parents and parent != key else None, []).append(key)
    top_down_keys = children.pop(None, [])
    for key in top_down_keys:
        top_down_keys += children.pop(key, ())
    best_descendants: dict[str, SessionIdCandidate] = {}
    for key in reversed(top_down_keys):
        if candidate := direct_candidates.get(key) or best_descendants.get(key):
            _keep_best_candidate(best_descendants, parents[key], candidate)
            if key in call_keys:
                direct_candidates[key] = candidate
    outermost: dict[str, SessionIdCandidate] = {}
    for key in top_down_keys:
        if candidate := outermost.get(parents[key]) or direct_candidates.get(key):
            outermost[key] = candidate
    return outermost


def _keep_best_candidate(
    candidates: dict[Any, SessionIdCandidate], key: Any, candidate: SessionIdCandidate
) -> None:
    candidates[key] = min(candidate, candidates.get(key, candidate), key=_get_precedence)


def _get_precedence(candidate: SessionIdCandidate) -> tuple[int, float, str]:
    return candidate.rank, candidate.time, candidate.session


def deduplicate_fragments(fragments: Iterable[TraceFragment]) -> list[TraceFragment]:
    """Return the most complete fragment per key, in the order of each key's first appearance."""
    best_by_key: dict[str, TraceFragment] = {}
    for fragment in fragments:
        if fragment.key not in best_by_key or _is_more_complete(
            fragment, best_by_key[fragment.key]
        ):
            best_by_key[fragment.key] = fragment
    return list(best_by_key.values())


def _is_more_complete(fragment: TraceFragment, other: TraceFragment) -> bool:
    if (fragment.size, fragment.calls) != (other.size, other.calls):
        return (fragment.size, fragment.calls) > (other.size, other.calls)
    if fragment.body == other.body:
        return False
    # They may still differ, as in token counts. Break the tie independently of their order.
    text, other_text = repr(fragment.body), repr(other.body)
    return (len(text), text) > (len(other_text), other_text)
