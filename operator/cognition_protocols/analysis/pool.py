"""The pool of worker processes that run detectors and evaluators, and its memory limit.

A worker starts on demand, can be killed, and may crash.

The parent keeps the stores and the rate-limited judge client. A worker receives a task, and sends
back steps, log records and judge prompts.
"""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from threading import Condition, Event

import psutil

from cognition_protocols.analysis.core import (
    AnalysisTask,
    Detected,
    Evaluated,
    EventCallback,
    Started,
)
from cognition_protocols.analysis.memory import MEMORY_LIMIT_HINT, MemoryBudget, MemorySettings
from cognition_protocols.analysis.pool_worker import DeclareMessage, SetupMessage, serve_tasks
from cognition_protocols.base.errors import Crashed, Error, OutOfMemory
from cognition_protocols.base.settings import MIB
from cognition_protocols.judge.client import JudgeClient
from cognition_protocols.judge.prompts import Prompt
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.runtime.child_process import ChildProcess
from cognition_protocols.runtime.threads import start_thread


class WorkerProcess(ChildProcess):
    """A child process that runs analysis tasks, one at a time."""

    def __init__(self, catalog: Catalog, client: JudgeClient | None) -> None:
        super().__init__(serve_tasks, "the process of the detectors and evaluators")
        self._process_info = psutil.Process(self.pid)
        self._catalog, self._client = catalog, client
        self._declared: Mapping[str, ProtocolDefinition] = {}
        #: The monotonic time at which the process last started or finished a task.
        self.last_transition_time = time.monotonic()
        #: The estimated memory of the current task, in bytes.
        self.expected_bytes = 0

    def wait_until_ready(self) -> None:
        names = ("", "cognition_protocols")
        levels = {name: logging.getLogger(name).getEffectiveLevel() for name in names}
        self.send(SetupMessage(self._client.settings if self._client else None, levels))
        reply = self.receive()
        if isinstance(reply, Error):
            raise reply
        parent_names = (self._catalog.detectors.names(), self._catalog.evaluators.names())
        for expected_names, loaded_names in zip(parent_names, reply, strict=True):
            if missing_names := set(expected_names).difference(
                loaded_names, self._catalog.declared
            ):
                raise Crashed(
                    f"protocol {min(missing_names)!r} cannot be loaded in a child process; a "
                    "plugin must be registered as an entry point, and be loadable more than once"
                )

    def send_task(self, task: AnalysisTask) -> None:
        if (declared := self._catalog.declared) is not self._declared:
            self.send(DeclareMessage(declared))
            self._declared = declared
        self.send(task)

    def relay_events(self, on_event: EventCallback, cancelled: Event) -> Detected | Evaluated:
        """Pass the task's events to ``on_event``, except for the last step, which is returned."""
        while True:
            message = self.receive()
            if isinstance(message, logging.LogRecord):
                logging.getLogger(message.name).handle(message)
            elif isinstance(message, Prompt):
                self.send(self._ask_judge(message, cancelled))
            elif isinstance(message, Detected | Evaluated) and not message.pending:
                return message
            else:
                on_event(message)

    def get_rss_bytes(self) -> int:
        try:
            return self._process_info.memory_info().rss
        except psutil.NoSuchProcess:
            return 0

    def _ask_judge(self, prompt: Prompt, cancelled: Event) -> object:
        assert self._client
        try:
            return self._client.send(prompt, cancelled)
        except Error as error:
            return error


def measure_worker_memory(workers: Iterable[WorkerProcess]) -> dict[WorkerProcess, int]:
    """Return the memory in bytes of each of ``workers``, including its descendants."""
    bytes_by_worker = {worker: worker.get_rss_bytes() for worker in workers}
    groups = {worker.pid: worker for worker in bytes_by_worker}
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid not in groups and (worker := groups.get(os.getpgid(pid))):
                # Count only unique pages: a fork shares the rest with the worker.
                bytes_by_worker[worker] += psutil.Process(pid).memory_full_info().uss
    return bytes_by_worker


_PARENT_BYTES = 140 * MIB
_WORKER_BYTES = 56 * MIB
# The rest of the limit is headroom for what a worker allocates between two polls.
_USABLE_FRACTION = 0.9
_POLL_INTERVAL_SECONDS = 0.05
# A worker that is busy for longer may be waiting for the judge or hung, so the pool may grow.
_SLOW_SECONDS = 0.5
_IDLE_SECONDS = 60
# Python rarely returns memory to the OS, so a worker is replaced after a larger task.
_LARGE_TASK_BYTES = 64 * MIB
_STOPPED_MESSAGE = "the analysis was stopped"


class WorkerPool:
    """Runs up to ``concurrency`` tasks. ``min_workers`` workers start immediately and are kept."""

    def __init__(
        self, catalog: Catalog, client: JudgeClient | None, concurrency: int, min_workers: int
    ) -> None:
        self._create_worker = partial(WorkerProcess, catalog, client)
        self._limit = MemorySettings.load().limit
        #: The maximum number of concurrent workers.
        self.capacity = max(1, min(concurrency, self._limit // 4 // _WORKER_BYTES))
        self._core_count = min((os.process_cpu_count() or 1), self.capacity)
        self._min_workers = min(min_workers, self._core_count)
        available_bytes = (
            int(self._limit * _USABLE_FRACTION) - _PARENT_BYTES - self.capacity * _WORKER_BYTES
        )
        self.budget = MemoryBudget(max(available_bytes, self._limit // 16), self.capacity)

        self._changed = Condition()
        self._starting: set[WorkerProcess] = set()
        self._idle: list[WorkerProcess] = []
        self._busy: dict[Event, WorkerProcess] = {}
        self._waiter_count = 0
        self._start_error: Error | None = None
        self._closed, self._has_work = False, Event()
        with self._changed:
            for _ in range(self._min_workers):
                self._start_worker()
        start_thread(self._monitor_workers)

    def start(
        self, task: AnalysisTask, expected_bytes: int, on_event: EventCallback
    ) -> Callable[[], None]:
        """Start ``task``, estimated at ``expected_bytes``. Return a function that cancels it."""
        cancelled = Event()
        start_thread(partial(self._run_task, task, expected_bytes, on_event, cancelled))
        return partial(self._cancel_task, cancelled)

    def close(self) -> None:
        if sys.is_finalizing():
            return  # A stopped thread may hold the lock. The workers exit with this process.
        with self._changed:
            self._closed = True
            for worker in self._list_workers():
                worker.kill(Crashed(_STOPPED_MESSAGE))
            while self._idle:
                self._idle.pop().close()
            self._changed.notify_all()
        self._has_work.set()

    def _list_workers(self) -> list[WorkerProcess]:
        return [*self._starting, *self._idle, *self._busy.values()]

    def _run_task(
        self, task: AnalysisTask, expected_bytes: int, on_event: EventCallback, cancelled: Event
    ) -> None:
        worker = None
        try:
            worker = self._acquire_worker(cancelled, expected_bytes)
            on_event(Started())
            worker.send_task(task)
            last_step = worker.relay_events(on_event, cancelled)
        except Exception as error:
            self._cancel_task(cancelled)
            if worker:
                worker.close()
            on_event(error)
        else:
            # Release first, because the consumer of the last step cancels the task.
            self._release_worker(worker, cancelled)
            on_event(last_step)

    def _cancel_task(self, cancelled: Event) -> None:
        with self._changed:
            cancelled.set()
            # Free the slot now: the task's thread may be blocked in a judge call.
            if worker := self._busy.pop(cancelled, None):
                worker.kill(Crashed(_STOPPED_MESSAGE))
                self._changed.notify()

    def _acquire_worker(self, cancelled: Event, expected_bytes: int) -> WorkerProcess:
        with self._changed:
            self._waiter_count += 1
            try:
                while not (cancelled.is_set() or self._closed):
                    if worker := self._pop_idle_worker():
                        worker.last_transition_time, worker.expected_bytes = (
                            time.monotonic(),
                            expected_bytes,
                        )
                        self._busy[cancelled] = worker
                        self._has_work.set()
                        return worker
                    if self._needs_worker():
                        self._start_worker()
                    self._changed.wait(_SLOW_SECONDS / 4)
                    if self._start_error and not self._idle:
                        error, self._start_error = self._start_error, None
                        raise error
            finally:
                self._waiter_count -= 1
        raise Crashed(_STOPPED_MESSAGE)

    def _pop_idle_worker(self) -> WorkerProcess | None:
        """Pop the most recently used live worker, so that surplus workers stay idle and expire."""
        while self._idle:
            worker = self._idle.pop()
            if worker.is_alive:
                return worker
            worker.close()
        return None

    def _needs_worker(self) -> bool:
        slow_count = sum(
            time.monotonic() - worker.last_transition_time > _SLOW_SECONDS
            for worker in self._busy.values()
        )
        target_count = min(self._core_count + slow_count, self.capacity)
        return len(self._starting) < self._waiter_count and len(self._list_workers()) < target_count

    def _start_worker(self) -> None:
        worker = self._create_worker()
        self._starting.add(worker)
        start_thread(partial(self._wait_for_startup, worker))

    def _wait_for_startup(self, worker: WorkerProcess) -> None:
        startup_error = None
        try:
            worker.wait_until_ready()
        except Error as error:
            startup_error = error
            worker.close()
        with self._changed:
            self._starting.remove(worker)
            self._start_error = startup_error if self._waiter_count else None
            self._mark_idle(worker)

    def _release_worker(self, worker: WorkerProcess, cancelled: Event) -> None:
        if worker.expected_bytes > _LARGE_TASK_BYTES:
            worker.close()
        with self._changed:
            self._busy.pop(cancelled, None)
            self._mark_idle(worker)

    def _mark_idle(self, worker: WorkerProcess) -> None:
        if worker.kill_reason:
            worker.close()
        else:
            worker.last_transition_time, worker.expected_bytes = time.monotonic(), 0
            self._idle.append(worker)
        self._changed.notify()

    def _monitor_workers(self) -> None:
        parent = psutil.Process()
        while not self._closed:
            self._has_work.wait(_IDLE_SECONDS / 4)
            time.sleep(_POLL_INTERVAL_SECONDS)
            with self._changed:
                if not self._busy:
                    self._has_work.clear()
                self._retire_idle()
                workers = [worker for worker in self._list_workers() if not worker.kill_reason]
            for worker in workers:
                worker.interrupt_if_dead()
            self._enforce_limit(parent.memory_info().rss, workers)

    def _retire_idle(self) -> None:
        while len(self._idle) > self._min_workers:
            if time.monotonic() - self._idle[0].last_transition_time < _IDLE_SECONDS:
                return
            self._idle.pop(0).close()

    def _enforce_limit(self, parent_bytes: int, workers: list[WorkerProcess]) -> None:
        """Kill a worker before the OOM killer does, which would kill every process in the pod."""
        bytes_by_worker = measure_worker_memory(workers)
        if (
            bytes_by_worker
            and parent_bytes + sum(bytes_by_worker.values()) > self._limit * _USABLE_FRACTION
        ):
            victim = max(
                bytes_by_worker, key=lambda worker: bytes_by_worker[worker] - worker.expected_bytes
            )
            victim.kill(
                OutOfMemory(
                    "the detectors and evaluators were stopped at "
                    f"{bytes_by_worker[victim] // MIB:,} MiB, "
                    f"with {self._limit // MIB:,} MiB for all processes; {MEMORY_LIMIT_HINT}"
                )
            )
