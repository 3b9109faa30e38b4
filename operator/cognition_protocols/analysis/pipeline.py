"""Runs the analysis loop for a session and records each step. Every analysis goes through here."""

import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from copy import copy, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event
from typing import Self
lazy import asyncio

from cognition_protocols.analysis.core import (
    AnalysisEvent,
    AnalysisOptions,
    AnalysisProgress,
    AnalysisTask,
    Detected,
    Evaluated,
    EventCallback,
    Judged,
    Started,
    run_analysis_steps,
)
from cognition_protocols.analysis.labels import LabelSettings, compute_labels
from cognition_protocols.analysis.memory import MemoryBudget, Reservation, estimate_session_bytes
from cognition_protocols.analysis.store import AnalysisStore, Detection
from cognition_protocols.base.errors import InputError, TimedOut
from cognition_protocols.detection.harness_files import load_declarations
from cognition_protocols.evaluation import Verdict
from cognition_protocols.judge import JudgeService
from cognition_protocols.prices import PriceList, compute_call_costs
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.model import Failure, ProtocolResult, SessionResult
from cognition_protocols.session import Declaration, Session, Usage
lazy from cognition_protocols.analysis.pool import WorkerPool
lazy from cognition_protocols.judge import JudgeSettings
lazy from cognition_protocols.runtime.threads import start_thread

logger = logging.getLogger(__name__)

#: Called with the name and the duration in seconds of each completed stage.
StageObserver = Callable[[str, float], None]

_DEFAULT_OPTIONS = AnalysisOptions()
# How long an unresponsive store may delay the end of an aborted attempt.
_LAST_WRITE_SECONDS = 2
# The timeout of that write, which continues in the background to save paid verdicts.
_LATE_WRITE_SECONDS = 60
# Maps each background write to its session id. The event loop holds only weak task references.
_late_writes: dict[asyncio.Task[None], str] = {}


class Pipeline:
    """Detectors and evaluators run in this process, unless the pipeline is ``isolated``."""

    def __init__(
        self,
        catalog: Catalog,
        judge: JudgeService,
        declarations: tuple[Declaration, ...] = (),
        prices: PriceList | None = None,
    ) -> None:
        """``declarations`` describe a custom harness. They are attached to each session."""
        self.catalog = catalog
        self.declarations = declarations
        self.prices = prices or PriceList()
        self._attributes = LabelSettings.load().attributes
        self._judge = judge
        self._pool: WorkerPool | None = None

    @classmethod
    def from_environment(cls, protocol_files: Sequence[Path] = ()) -> Self:
        """Create a pipeline with the installed protocols, and the rest from the settings."""
        prices = PriceList.load()
        judge = JudgeService(JudgeSettings.load(), prices)
        return cls(Catalog.load(protocol_files), judge, load_declarations(), prices)

    @classmethod
    def from_options(
        cls,
        *,
        protocol_files: Iterable[Path] = (),
        judge: bool = False,
        harness_files: Iterable[Path] = (),
        prices_file: Path | None = None,
    ) -> Self:
        """Create a pipeline from the flags of ``analyze``. It has a judge only with ``judge``."""
        catalog, declarations = Catalog.load(protocol_files), load_declarations(harness_files)
        prices = PriceList.load(prices_file)
        service = JudgeService(JudgeSettings.load() if judge else None, prices)
        if judge and not service.is_configured:
            raise InputError("--judge needs LLM_API_KEY, or LLM_BASE_MODEL_URL for a local model")
        return cls(catalog, service, declarations, prices)

    @contextmanager
    def isolated(self, concurrency: int, *, min_workers: int = 2) -> Iterator[Self]:
        """Yield a copy of this pipeline that runs ``concurrency`` analyses in worker processes.

        The workers load the built-in and installed protocols, and receive the declared ones.
        """
        pipeline = copy(self)
        with closing(
            WorkerPool(self.catalog, self._judge.client, concurrency, min_workers)
        ) as pipeline._pool:
            yield pipeline

    @property
    def has_judge(self) -> bool:
        return self._judge.is_configured

    @property
    def budget(self) -> MemoryBudget | None:
        return self._pool.budget if self._pool else None

    def limit_concurrency(self, requested: int) -> int:
        """Return ``requested``, capped so that no analysis has to wait for a worker process."""
        return min(requested, self._pool.capacity) if self._pool else requested

    def analyze(
        self,
        session: Session,
        options: AnalysisOptions = _DEFAULT_OPTIONS,
        seconds: float | None = None,
    ) -> SessionResult:
        """Detect and evaluate without a store, with a timeout of ``seconds``.

        A crash or a timeout is added to the result's failures, or raised during detection.
        """
        task, progress = self._build_task(session, options, {}), AnalysisProgress()
        if not (self._pool or seconds):
            judge = self._judge.session(options.judge_policy)
            for step in run_analysis_steps(self.catalog, task, judge, progress.apply_event):
                progress.apply_event(step)
            return progress.result
        event_queue: SimpleQueue[AnalysisEvent] = SimpleQueue()
        deadline = None
        with self._run_task(task, estimate_session_bytes(session), event_queue.put):
            while not progress.is_done:
                try:
                    event = event_queue.get(
                        timeout=deadline and max(deadline - time.monotonic(), 0)
                    )
                except Empty:
                    event = TimedOut(f"timed out after {seconds:g} s")
                if seconds and isinstance(event, Started):
                    deadline = time.monotonic() + seconds
                progress.apply_event(event)
        return progress.result

    async def run(
        self,
        store: AnalysisStore,
        session_id: str,
        options: AnalysisOptions = _DEFAULT_OPTIONS,
        observe: StageObserver | None = None,
        *,
        memory: Reservation | None = None,
        progress: AnalysisProgress | None = None,
    ) -> SessionResult:
        """Analyse a stored session, and record each result as soon as it is available.

        Cancellation stops the work. ``progress`` still holds the judge usage afterwards.
        """
        observe, progress = observe or (lambda *_: None), progress or AnalysisProgress()

        async def run_stage[T](name: str, awaitable: Awaitable[T]) -> T:
            start_time = time.perf_counter()
            value = await awaitable
            observe(name, time.perf_counter() - start_time)
            return value

        await _finish_late_writes(session_id)
        if memory:
            snapshot = await run_stage("read", store.read_within(session_id, memory))
        else:
            snapshot = await run_stage("read", store.read(session_id))
        task = self._build_task(snapshot.session, options, snapshot.verdicts)
        task = replace(task, previous_result=snapshot.previous_result)
        read_at = snapshot.read_at
        loop = asyncio.get_running_loop()
        event_queue: asyncio.Queue[AnalysisEvent] = asyncio.Queue()
        unrecorded_protocols: list[str] = []
        unwritten_detection: Detection | None = None

        def emit_event(event: AnalysisEvent) -> None:
            if isinstance(event, Started | Judged):
                progress.apply_event(
                    event
                )  # Bypass the queue, which is not drained after a timeout.
                return
            with suppress(RuntimeError):  # The event loop has closed, so there is no consumer.
                loop.call_soon_threadsafe(event_queue.put_nowait, event)

        write_timeout: float | None = _LAST_WRITE_SECONDS
        try:
            with self._run_task(task, memory.size if memory else 0, emit_event):
                while not progress.is_done:
                    progress.apply_event(event := await event_queue.get())
                    if isinstance(event, Detected):
                        observe("detect", event.seconds)
                        unwritten_detection, unrecorded_protocols = (
                            event.detection,
                            list(event.pending),
                        )
                        await run_stage("record", store.record_detection(event.detection, read_at))
                        unwritten_detection = None
                    elif isinstance(event, Evaluated):
                        observe("evaluate", event.seconds)
                        if isinstance(outcome := event.outcome, ProtocolResult):
                            write = store.record_evaluation(
                                session_id,
                                outcome,
                                event.verdicts,
                                read_at,
                                event.platform_reasoning,
                            )
                            await run_stage("record", write)
                            unrecorded_protocols.remove(event.protocol)
            write_timeout = None  # Not interrupted, so the caller's timeout applies.
        finally:
            # Evaluators do not wait for the detection's write, and may have paid the judge.
            has_pending_writes = (
                any(map(progress.get_verdicts, unrecorded_protocols))
                if unwritten_detection
                else unrecorded_protocols
            )
            if has_pending_writes:
                final_write = _record_failures(
                    store, progress, unwritten_detection, unrecorded_protocols, read_at
                )
                write_task = asyncio.create_task(final_write)
                _late_writes[write_task] = session_id
                write_task.add_done_callback(_late_writes.pop)
                await asyncio.wait([write_task], timeout=write_timeout)
        return progress.result

    def _build_task(
        self, session: Session, options: AnalysisOptions, stored_verdicts: dict[str, list[Verdict]]
    ) -> AnalysisTask:
        # Add the cost to verdicts that were stored before their model had a price.
        for verdict in (
            candidate
            for verdicts in stored_verdicts.values()
            for candidate in verdicts
            if candidate.dollars is None
        ):
            if verdict.prompt_tokens and verdict.completion_tokens:
                usage = Usage(verdict.prompt_tokens, verdict.completion_tokens)
                verdict.dollars = self.prices.compute_cost("", verdict.model, usage)
        session_labels = compute_labels(session, self._attributes)
        call_costs = compute_call_costs(session, self.prices)
        if self.declarations:
            session = replace(session, declarations=self.declarations)
        return AnalysisTask(session, options, stored_verdicts, session_labels, call_costs)

    @contextmanager
    def _run_task(
        self, task: AnalysisTask, expected_bytes: int, on_event: EventCallback
    ) -> Iterator[None]:
        if self._pool:
            stop = self._pool.start(task, expected_bytes, on_event)
        else:
            stop = self._start_in_thread(task, on_event)
        try:
            yield
        finally:
            stop()

    def _start_in_thread(self, task: AnalysisTask, on_event: EventCallback) -> Callable[[], None]:
        """Run ``task`` in a thread. Stopping only cancels judge calls and skips further steps."""
        judge, stopped = self._judge.session(task.options.judge_policy), Event()

        def run() -> None:
            try:
                on_event(Started())
                for step in run_analysis_steps(self.catalog, task, judge, on_event):
                    if stopped.is_set():
                        return
                    on_event(step)
            except BaseException as error:
                on_event(error)

        def stop() -> None:
            stopped.set()
            judge.cancel()

        start_thread(run)
        return stop


async def _finish_late_writes(session_id: str) -> None:
    """Wait for pending writes. An earlier read would miss verdicts and pay the judge again."""
    for write, write_session_id in _late_writes.copy().items():
        if write_session_id == session_id and write.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([write])


async def _record_failures(
    store: AnalysisStore,
    progress: AnalysisProgress,
    unwritten_detection: Detection | None,
    protocols: Sequence[str],
    read_at: int,
) -> None:
    result = progress.result
    failures_by_protocol = {failure.protocol: failure for failure in result.failures}
    try:
        async with asyncio.timeout(_LATE_WRITE_SECONDS):
            if unwritten_detection:  # Verdicts are stored on its reports.
                await store.record_detection(unwritten_detection, read_at)
            for name in protocols:
                interruption = Failure(
                    protocol=name, reason="Interrupted", message="it did not finish"
                )
                failure = failures_by_protocol.get(name, interruption)
                await store.record_failure(
                    result.session_id, failure, progress.get_verdicts(name), read_at
                )
    except Exception as error:  # The caller may have returned already.
        logger.warning("cannot record that session %r is unfinished: %r", result.session_id, error)
