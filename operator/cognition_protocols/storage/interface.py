"""What a store does for each of its callers. tests/storage checks every implementation against it.

Any method raises ``GraphUnavailable`` during an outage. A write returns only after its commit, and
may be repeated. Several processes may use one store at once.
"""

from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from typing import Protocol, Self

from cognition_protocols.analysis.store import AnalysisStore
from cognition_protocols.base.errors import Error
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.results.filters import FilterDiagnostics, Selection
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.row_facts import RowFacts
from cognition_protocols.results.summary import OnSummary
from cognition_protocols.session import Session
from cognition_protocols.storage.annotations import Annotations
from cognition_protocols.storage.model import (
    AnswerLink,
    BuildLease,
    Chunk,
    ChunkFilter,
    DeletionResult,
    LinkExtractor,
    PendingExport,
    Schedule,
    SplitState,
    Tombstone,
    VersionUpdate,
)


class SpanStore(Protocol):
    """For the intake: received records, and the queue of sessions to build from them.

    A method that writes a session raises ``LeaseLost`` if ``lease`` has a new holder.
    """

    async def warm_up(self) -> None:
        """Run once at start-up: do any work that would slow the first ``store_chunks``."""

    async def store_chunks(
        self, chunks: Sequence[Chunk], schedule: Schedule
    ) -> list[tuple[Chunk, Tombstone]]:
        """Store chunks of distinct groups, and schedule a build of the sessions that they feed.

        Return the chunks that were rejected because their group's tombstone is newer than their
        ``filtered_at``.
        """

    async def lease_due_sessions(self, count: int) -> list[BuildLease]:
        """Lease up to ``count`` sessions that are due, choosing those that have waited longest."""

    async def renew_lease(self, lease: BuildLease) -> None: ...

    async def release_lease(self, lease: BuildLease) -> None:
        """End ``lease`` and leave the session due."""

    async def finish_build(
        self, lease: BuildLease, fingerprint: str | None, schedule: Schedule
    ) -> None:
        """End ``lease``. The session is due again if it is live, or records arrived meanwhile."""

    async def is_platform_session(self, session_id: str) -> bool:
        """Whether the platform wrote the session, in which case it must not be built."""

    async def get_received_size(self, session_id: str) -> int:
        """Return the total ``size`` of the chunks that feed the session."""

    async def read_chunks(self, session_id: str) -> tuple[list[bytes], int | None]:
        """Return the data of the chunks that feed the session, and when the oldest arrived."""

    async def read_split_state(self, session_id: str) -> SplitState: ...

    async def join_traces(
        self, session_id: str, answers: Collection[AnswerLink], schedule: Schedule
    ) -> bool:
        """Store ``answers``, and move each following group to its leader's session.

        Return whether ``session_id`` gained or lost a group, and so is due again.
        """

    async def link_environments(
        self, session_id: str, groups_by_session: Mapping[str, Collection[str]]
    ) -> None:
        """Split ``session_id``: make its groups also feed the given qualified session ids."""

    async def write_received_session(
        self,
        lease: BuildLease,
        built: Session | Error,
        fingerprint: str,
        received_at: int | None,
        anchor: tuple[str, str] | None = None,
    ) -> None:
        """Replace the session's received calls, or store the error that its analyses fail with.

        ``received_at`` comes from ``read_chunks``. With ``anchor``, a trace id and a span id, each
        evaluation of the session becomes a ``PendingExport``.
        """

    async def mark_build_failed(self, lease: BuildLease, error: Error) -> bool:
        """Make analyses fail with ``error`` until the session is next written.

        Return False, and change nothing, if the platform wrote the session.
        """

    async def withdraw_session(self, lease: BuildLease) -> bool:
        """Delete the received calls of a session whose groups now belong to another session.

        Return whether there were any, now or under an earlier lease that was not finished.
        """

    async def expire_chunks(self, keep_seconds: float) -> bool:
        """Delete one batch of chunks older than ``keep_seconds``. Return whether more may be."""

    async def expire_calls(self, keep_seconds: float) -> bool:
        """Like ``expire_chunks``, for the content of the sessions built from them. Results stay."""

    async def lease_pending_exports(self, count: int, lease_seconds: int) -> list[PendingExport]:
        """Return up to ``count`` exports, which no other caller gets for ``lease_seconds``."""

    async def finish_exports(
        self, exports: Sequence[PendingExport], retry_seconds: int | None
    ) -> None:
        """Mark ``exports`` as sent, or as due again after ``retry_seconds``."""


class SessionStore(Protocol):
    """For ``load``, ``annotate``, ``export`` and ``forget``."""

    async def list_session_ids(self, after: str, limit: int) -> list[str]:
        """Like ``read_page``, but for the ids of all sessions, with or without a result."""

    async def load_session(self, session: Session) -> bool:
        """Replace the session's loaded calls, and return whether the session changed.

        Its results and received calls stay, and so do the loaded scores that ``session`` does not
        name. Raise ``InputError`` if it cannot be merged with them.
        """

    async def annotate_session(self, session_id: str, update: Annotations) -> Annotations:
        """Merge ``update`` into the session's annotations atomically, and return all of them.

        They apply to every session, result and summary that is read, and to label filters, until
        the session is forgotten. They change its version, but do not make it outdated. A session
        whose calls have expired can be annotated; an unknown one raises ``SessionNotFound``.
        """

    async def is_outdated(self, session_id: str) -> bool:
        """Whether the session was written after an analysis read it."""

    async def forget_session(
        self,
        session_id: str,
        filter_chunks: ChunkFilter,
        extract_links: LinkExtractor,
        *,
        dry_run: bool,
    ) -> DeletionResult:
        """Delete the session's records, calls, results and annotations, and write tombstones."""


class ResultStore(Protocol):
    """For queries. Only sessions that have a result are counted or returned.

    A method that takes a ``catalog`` marks the protocols that are stale by its ``revisions``.
    """

    async def count_results(self, selection: Selection) -> int: ...

    async def read_page(
        self, selection: Selection, after: str, limit: int, catalog: Catalog
    ) -> list[SessionResult]:
        """Return the first ``limit`` results whose session ids sort after ``after`` in Python."""

    def iter_results(self, selection: Selection, catalog: Catalog) -> AsyncIterator[SessionResult]:
        """Yield all results, sorted by session id, in bounded memory."""

    async def scan_summaries(
        self,
        selection: Selection,
        catalog: Catalog,
        add: OnSummary,
        metrics: Sequence[str] | None = None,
    ) -> None:
        """Call ``add`` once with each session's summary, in any order.

        With ``metrics``, the store may omit other values, and a ``finished`` that needs them.
        """

    async def scan_detections(
        self, selection: Selection, add: Callable[[SessionResult], None]
    ) -> None:
        """Call ``add`` once with each result without its metrics, in any order."""

    async def diagnose_filter(self, diagnostics: FilterDiagnostics) -> None:
        """Fill ``diagnostics`` for its selection."""

    async def poll_versions(self) -> VersionUpdate:
        """Return the results that may have changed since the last call on this object.

        The first update may be only a sample. Later ones list all sessions from time to time.
        """

    async def read_row_facts(self, versions: Mapping[str, object]) -> dict[str, RowFacts]:
        """Return the facts that were stored with each result, including its annotations.

        ``versions`` are from ``poll_versions``. Omit a session whose facts are missing or have
        another format. One whose version has changed may be omitted too.
        """

    async def write_row_facts(
        self, facts_by_id: Mapping[str, RowFacts], versions: Mapping[str, object]
    ) -> None:
        """Replace the facts of each result that still has its version, which does not change.

        ``versions`` must come from a ``poll_versions`` that preceded the read of those results.
        """

    async def read_conversation(self, session_id: str) -> Session:
        """Return the session, raising as ``AnalysisStore.read`` does. It needs no result."""

    async def read_definitions(self, *, deleted: bool = False) -> list[ProtocolDefinition]:
        """Return the declared protocols or, with ``deleted``, those that are no longer declared."""

    async def replace_definitions(self, definitions: Iterable[ProtocolDefinition]) -> None:
        """Store the declared protocols, for readers that cannot see where they are declared."""


class Store(SpanStore, SessionStore, AnalysisStore, ResultStore, Protocol):
    """A whole store. ``AnalysisStore`` is defined beside the pipeline, which is a lower layer."""

    async def __aenter__(self) -> Self:
        """Create the schema if the store is reachable. Otherwise the first use creates it."""

    async def __aexit__(self, *exception: object) -> None: ...

    async def close(self) -> None:
        """Close a store that was not entered."""


#: Creates a store that is not yet entered. Entry points pass one to choose the implementation.
type StoreFactory = Callable[[], Store]
