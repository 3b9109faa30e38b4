"""Runs an analysis within its timeout and memory budget."""

import asyncio
import time
from contextlib import nullcontext

from cognition_protocols.analysis.core import AnalysisOptions, AnalysisProgress
from cognition_protocols.analysis.memory import MemoryReservationDenied
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.analysis.store import AnalysisStore
from cognition_protocols.base.errors import TimedOut
from cognition_protocols.evaluation.questions import JudgeSpend
from cognition_protocols.results.model import SessionResult
from cognition_protocols.runtime import monitoring


async def run_with_timeout(
    pipeline: Pipeline,
    store: AnalysisStore,
    session_id: str,
    options: AnalysisOptions,
    *,
    seconds: int,
    setting: str | None,
) -> SessionResult:
    """Run ``pipeline`` and update the Prometheus counters. Raise TimedOut after ``seconds``.

    The error names ``setting`` as the way to raise the timeout. Waiting for memory does not count.
    """
    budget, progress, remaining_seconds = pipeline.budget, AnalysisProgress(), float(seconds)
    observe = monitoring.observe_stage
    while True:
        try:
            async with budget.admit(session_id) if budget else nullcontext() as memory:
                start_time = time.monotonic()
                async with asyncio.timeout(remaining_seconds):
                    result = await pipeline.run(
                        store, session_id, options, observe, memory=memory, progress=progress
                    )
        except MemoryReservationDenied:
            remaining_seconds -= time.monotonic() - start_time
        except TimeoutError:
            _count_spend(progress.spend)
            # An unresponsive store looks like a slow session, and must not consume its attempts.
            await store.check()
            hint = f"; raise {setting}" if setting else ""
            raise TimedOut(f"timed out after {seconds} s{hint}") from None
        else:
            count_result(result)
            return result


def count_result(result: SessionResult) -> None:
    """Count the judge usage of ``result`` and, unless it must be retried, its protocols."""
    _count_spend(result.judge)
    if not result.problems:
        for name in result.protocols_enabled:
            monitoring.PROTOCOLS_SEEN.labels(name, "enabled").inc()
        for name in result.protocols_activated:
            monitoring.PROTOCOLS_SEEN.labels(name, "activated").inc()


def _count_spend(spend: JudgeSpend | None) -> None:
    if spend:
        monitoring.JUDGE_TOKENS.labels("prompt").inc(spend.prompt_tokens)
        monitoring.JUDGE_TOKENS.labels("completion").inc(spend.completion_tokens)
        monitoring.JUDGE_DOLLARS.inc(spend.dollars or 0)
