"""Applies one protocol to a batch of stored sessions, with one read and one write for the batch."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import replace
from typing import Literal

from cognition_protocols.analysis.core import AnalysisOptions
from cognition_protocols.analysis.memory import Reservation
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.analysis.store import (
    AnalysisStore,
    Detection,
    EvaluationRecord,
    Reanalysis,
    ReanalysisStore,
    Snapshot,
    SnapshotBuilder,
)
from cognition_protocols.analysis.timeout import run_with_timeout
from cognition_protocols.base.codes import has_code
from cognition_protocols.base.errors import (
    Error,
    GraphUnavailable,
    SessionNotFound,
    WaitingForMemory,
)
from cognition_protocols.evaluation import Failed, Skipped, Verdict
from cognition_protocols.evaluation.questions import JudgePolicy
from cognition_protocols.results.model import Failure, ProtocolResult

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 600

#: Each session has one of the first four. ``unjudged`` is a subset of ``updated``.
type Outcome = Literal["updated", "expired", "skipped", "failed", "unjudged"]
#: Takes a number of sessions that need the judge, and returns how many of them may ask it.
type JudgeBudget = Callable[[int], Awaitable[int]]


async def reanalyze_sessions(
    pipeline: Pipeline,
    store: ReanalysisStore,
    protocol: str,
    session_ids: Sequence[str],
    reserve_judge: JudgeBudget,
    slots: asyncio.Semaphore,
) -> Counter[Outcome]:
    """Replace the results of ``protocol`` for ``session_ids``, and count the outcomes.

    Each analysis holds one of ``slots``.
    Raise ``GraphUnavailable`` or ``WaitingForMemory`` if the batch should be retried.
    """
    builders, expired_ids = await store.read_snapshots(session_ids)
    results: dict[str, Reanalysis | Outcome] = dict.fromkeys(expired_ids, "expired")

    async def analyze_session(session_id: str, policy: JudgePolicy) -> None:
        async with slots:
            buffer = _WriteBuffer(store, builders.get(session_id))
            results[session_id] = await _analyze(pipeline, buffer, protocol, session_id, policy)

    async def analyze_all(ids: Sequence[str], policy: JudgePolicy) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for session_id in ids:
                    tasks.create_task(analyze_session(session_id, policy))
        except* Error as errors:
            raise errors.exceptions[0] from None

    # The first pass reuses stored verdicts, and shows which sessions need new ones.
    await analyze_all([item for item in session_ids if item not in results], "Never")
    unjudged_ids = [item for item in session_ids if _needs_judge(results[item])]
    if unjudged_ids and pipeline.has_judge:
        await analyze_all(unjudged_ids[: await reserve_judge(len(unjudged_ids))], "IfNeeded")

    reanalyses = [result for result in results.values() if isinstance(result, Reanalysis)]
    written_ids = await store.record_reanalyses(reanalyses)
    counts = Counter[Outcome]()
    for session_id, result in results.items():
        if not isinstance(result, Reanalysis):
            counts[result] += 1
        elif session_id not in written_ids:
            counts["skipped"] += 1
        elif result.evaluation and any(
            isinstance(metric, Failed) for metric in result.evaluation.result.metrics
        ):
            counts["failed"] += 1
        else:
            counts.update(updated=1, unjudged=_needs_judge(result))
    return counts


def _needs_judge(result: Reanalysis | Outcome) -> bool:
    evaluation = result.evaluation if isinstance(result, Reanalysis) else None
    return evaluation is not None and any(
        isinstance(metric, Skipped) and metric.code == "JudgeDisabled"
        for metric in evaluation.result.metrics
    )


async def _analyze(
    pipeline: Pipeline, buffer: _WriteBuffer, protocol: str, session_id: str, policy: JudgePolicy
) -> Reanalysis | Outcome:
    options = AnalysisOptions(evaluate=[protocol], judge_policy=policy)
    try:
        result = await run_with_timeout(
            pipeline, buffer, session_id, options, seconds=_TIMEOUT_SECONDS, setting=None
        )
    except GraphUnavailable, WaitingForMemory:
        raise
    except SessionNotFound:
        return "skipped"
    except Exception as error:
        is_unexpected = not isinstance(error, Error)
        logger.warning("cannot reanalyse session %r: %s", session_id, error, exc_info=is_unexpected)
        return "failed"
    if has_code(result.warnings, "ContentExpired"):
        return "expired"
    for problem in result.problems:
        if problem.protocol == protocol:
            logger.warning("cannot reanalyse session %r: %r", session_id, problem.message)
    if any(failure.protocol == protocol for failure in result.failures):
        return "failed"
    assert buffer.detection
    if protocol not in buffer.detection.checked:  # It was deleted meanwhile.
        return "skipped"
    detection = replace(buffer.detection, checked=[protocol], is_partial=True)
    return Reanalysis(detection, buffer.read_at, buffer.evaluation)


class _WriteBuffer:
    """The ``AnalysisStore`` of one analysis. It reads ``store`` only if it has no ``builder``.

    A session is parsed just before its analysis, so that the parent parses while the workers run.
    """

    def __init__(self, store: AnalysisStore, builder: SnapshotBuilder | None) -> None:
        self._store, self._builder = store, builder
        self.detection: Detection | None = None
        self.evaluation: EvaluationRecord | None = None
        self.read_at = 0

    async def check(self, *, writable: bool = False) -> str:
        return await self._store.check(writable=writable)

    async def read(self, session_id: str) -> Snapshot:
        return self._builder() if self._builder else await self._store.read(session_id)

    async def read_within(self, session_id: str, memory: Reservation) -> Snapshot:
        if self._builder:
            return self._builder()
        return await self._store.read_within(session_id, memory)

    async def record_detection(self, detection: Detection, read_at: int) -> None:
        # Copied, because the pipeline adds the evaluation to these objects.
        protocols = [protocol.model_copy() for protocol in detection.result.protocols]
        result = detection.result.model_copy(update={"protocols": protocols})
        self.detection, self.read_at = replace(detection, result=result), read_at

    async def record_evaluation(
        self,
        session_id: str,
        result: ProtocolResult,
        verdicts: Sequence[Verdict],
        read_at: int,
        platform_reasoning: Mapping[str, str] | None,
    ) -> None:
        self.evaluation = EvaluationRecord(result, verdicts, platform_reasoning)

    async def record_failure(
        self, session_id: str, failure: Failure, verdicts: Sequence[Verdict], read_at: int
    ) -> None:
        """Store nothing, so that the session stays stale and ``backfill`` finds it."""
