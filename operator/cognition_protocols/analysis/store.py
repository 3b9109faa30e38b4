"""The storage interface that the pipeline needs to read sessions and record results."""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple, Protocol

from msgspec import Struct

from cognition_protocols.analysis.memory import Reservation
from cognition_protocols.evaluation import Verdict
from cognition_protocols.results.model import Failure, ProtocolResult, SessionResult
from cognition_protocols.session import Session


class Snapshot(Struct, frozen=True):
    session: Session
    #: Nanoseconds on the store's clock. Of two concurrent runs, the later read wins.
    read_at: int
    #: The judge's stored answers, by protocol.
    verdicts: dict[str, list[Verdict]]
    #: The stored result, if it was found in content that has since expired.
    previous_result: SessionResult | None = None


#: Parses a session that has been read.
type SnapshotBuilder = Callable[[], Snapshot]


class Detection(Struct, frozen=True):
    result: SessionResult
    #: The protocols whose detector returned a finding, positive or not.
    checked: Collection[str]
    #: The activated protocols that have no evaluator, and so are complete without metrics.
    without_evaluator: Collection[str]
    #: Whether ``checked`` omits detectors that did not fail. Their stored failures are then kept.
    is_partial: bool = False


class AnalysisStore(Protocol):
    """Each method is one transaction, and raises ``GraphUnavailable`` or ``SessionNotFound``."""

    async def check(self, *, writable: bool = False) -> str:
        """Describe the store, or raise if it is unusable. ``writable`` also tests a write."""

    async def read(self, session_id: str) -> Snapshot: ...

    async def read_within(self, session_id: str, memory: Reservation) -> Snapshot:
        """Like ``read``, within the reservation ``memory``. May raise MemoryReservationDenied."""

    async def record_detection(self, detection: Detection, read_at: int) -> None:
        """Store the findings of the checked protocols. Other protocols are left unchanged."""

    async def record_evaluation(
        self,
        session_id: str,
        result: ProtocolResult,
        verdicts: Sequence[Verdict],
        read_at: int,
        platform_reasoning: Mapping[str, str] | None,
    ) -> None:
        """Replace a protocol's results, except those of metrics that failed.

        ``platform_reasoning`` comes from the ``Evaluation``. ``None`` means that ``result`` was
        restored from the store, so the stored reasoning is kept.
        """

    async def record_failure(
        self, session_id: str, failure: Failure, verdicts: Sequence[Verdict], read_at: int
    ) -> None:
        """Store the verdicts of an unfinished evaluation, and mark its results as stale."""


class EvaluationRecord(NamedTuple):
    """The arguments of ``AnalysisStore.record_evaluation``."""

    result: ProtocolResult
    verdicts: Sequence[Verdict]
    platform_reasoning: Mapping[str, str] | None


class Reanalysis(Struct, frozen=True):
    """The new results of one protocol for one session."""

    detection: Detection
    read_at: int
    #: ``None`` if the protocol was not activated.
    evaluation: EvaluationRecord | None


class ReanalysisStore(AnalysisStore, Protocol):
    """For the operator's bulk reanalysis. Each method is one transaction."""

    async def list_stale_ids(self, protocol: str, revision: str, since: datetime) -> list[str]:
        """List the reported sessions from ``since`` on that lack ``revision``, sorted by id."""

    async def read_snapshots(
        self, session_ids: Sequence[str]
    ) -> tuple[dict[str, SnapshotBuilder], list[str]]:
        """Return the small sessions, and the ids of expired ones. Others must be read singly."""

    async def record_reanalyses(self, reanalyses: Sequence[Reanalysis]) -> set[str]:
        """Store ``reanalyses``, and return the ids of the sessions that were written.

        Skip a session that has a newer result, that was deleted, or that has changed since its
        report, which then needs a whole analysis.
        """
