"""The data types of the storage interface.

A *group* is the records of one trace, or of what stands for a trace. A session is *built* from the
groups that *feed* it: those whose best candidates name the session.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from cognition_protocols.base.errors import Error
from cognition_protocols.results.model import ProtocolResult

#: The rank of a chunk that names no session. A lower rank is a better candidate.
NO_CANDIDATE_RANK = 1 << 30
#: How long a ``BuildLease`` lasts unless it is renewed.
LEASE_SECONDS = 15
#: How long a session that was built just before its expiry is kept for its analysis.
EXPIRY_GRACE_SECONDS = 3600


@dataclass(frozen=True, slots=True)
class Chunk:
    """The records of one group from one request. ``data`` is opaque to the store."""

    group: str
    #: A hash of ``data``, so that a repeated request is stored once.
    digest: str
    data: bytes
    #: The size of ``data`` before compression.
    size: int
    #: The rank of the best candidates in the chunk, and the session ids that they name.
    rank: int = NO_CANDIDATE_RANK
    sessions: frozenset[str] = frozenset()
    #: ``forgotten_at`` of the tombstone that the records were filtered by, or 0.
    filtered_at: int = 0


class Tombstone(NamedTuple):
    """What remains of a group after ``forget``."""

    #: Milliseconds on the store's clock.
    forgotten_at: int
    #: If other sessions share the group: ``hash_key`` of the forgotten session ids and span keys,
    #: and of the span keys that remain. Otherwise both are empty.
    erased_hashes: Sequence[str]
    retained_hashes: Sequence[str]


def hash_key(key: str) -> str:
    """Hash a span key or a session id for a ``Tombstone``. The result is a stored format."""
    return f":{hashlib.sha256(key.encode()).hexdigest()[:32]}"


class Schedule(NamedTuple):
    """When a session with new records is due to be built: at the earlier of two times."""

    #: Counted from the session's last record.
    quiet_seconds: float
    #: Counted from its first record that is not yet built.
    max_delay_seconds: float


@dataclass(frozen=True)
class BuildLease:
    """The exclusive right to build a session, for ``LEASE_SECONDS`` at a time."""

    session_id: str
    holder: str
    #: Increases whenever the session's records change.
    revision: int
    #: Milliseconds on the store's clock.
    taken_at: int
    #: The fingerprint that the last build finished with, or None if it did not finish.
    fingerprint: str | None
    #: Whether some of the session's records have expired.
    is_partial: bool
    #: Whether the session is due only by ``max_delay_seconds``, so more records are likely.
    is_live: bool


class LeaseLost(Error):
    """Another replica has taken over the build, or the session was forgotten."""


class SplitState(NamedTuple):
    """Whether a session id is split into one session per environment."""

    #: A session id stays split, so that ids do not change when one environment's traces expire.
    is_split: bool = False
    #: The environment that keeps the plain id, since it has loaded or expired calls under it.
    pinned_environment: str = ""


class AnswerLink(NamedTuple):
    """A model answer that a group recorded. Groups that share an answer are one session."""

    key: str
    group: str
    #: The rank of the group's best candidate.
    rank: int
    #: If the group leads: its session id before any groups are joined. If it follows: empty.
    session: str = ""


class PendingExport(NamedTuple):
    """An evaluation whose scores have not been sent to the results endpoint."""

    id: str
    #: When the evaluated session was read, in nanoseconds.
    read_at: int
    session_id: str
    #: The trace id and span id that the scores are attached to.
    anchor: Sequence[str]
    protocol: ProtocolResult


class Origin(Enum):
    """Who wrote a session's calls."""

    NOBODY = auto()
    PLATFORM = auto()
    LOAD = auto()
    INTAKE = auto()


class FilteredGroup(NamedTuple):
    """A shared group without the records of a forgotten session."""

    #: The records that belong to other sessions.
    remainder: Chunk | None = None
    #: Set instead if the session owns no record, as with a subagent: the sessions that do.
    owners: frozenset[str] = frozenset()
    #: With ``remainder``: the keys of the records that are erased, and of those that remain.
    erased_keys: frozenset[str] = frozenset()
    retained_keys: frozenset[str] = frozenset()


class GroupLinks(NamedTuple):
    """What connects one group to others."""

    answers: set[AnswerLink]
    #: Every session id that a record of the group names, and the trace id.
    session_ids: set[str]


#: Takes the ``data`` of the chunks of a group that feeds several sessions.
type ChunkFilter = Callable[[list[bytes]], FilteredGroup]
#: Takes the ``data`` of the chunks of any one group.
type LinkExtractor = Callable[[list[bytes]], GroupLinks]


class DeletionResult(NamedTuple):
    origin: Origin
    #: How many items were deleted, by the store's singular noun for their kind.
    counts: Counter[str]
    #: Other sessions that own spans which name this session. Those spans are not deleted.
    enclosing_sessions: set[str]
    #: Other ids under which parts of the session were stored. They are deleted too.
    aliases: list[str]


class VersionUpdate(NamedTuple):
    #: By session id, oldest session first: a value that changes whenever the result may have.
    versions: dict[str, object]
    #: Whether ``versions`` lists all sessions, so that a missing session has been deleted.
    is_complete: bool
