"""Child processes that read files on every core.

Each worker writes its own spill file and can read all the others, so only locations and results are
sent between processes. The caller repeats any task that a worker does not finish, so a result never
depends on the workers.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from queue import LifoQueue
from threading import Lock
from typing import Any, NamedTuple

from cognition_protocols.base.errors import Crashed
from cognition_protocols.base.settings import MIB
from cognition_protocols.runtime.child_process import Channel, ChildProcess, tune_gc
from cognition_protocols.traces.spill import SpillFile
lazy from cognition_protocols.analysis.memory import MemorySettings

# With more workers, the parent is the bottleneck.
_MAX_WORKER_COUNT = 16
_BYTES_PER_WORKER = 256 * MIB
# Tasks are sent in batches of this total duration, since a process is slow after each interruption.
_BATCH_SECONDS = 0.1
# Batches differ in duration, so each worker may run this many ahead of the oldest one.
_READ_AHEAD_BATCHES = 4
# After this many crashes, no worker is started again.
_MAX_CRASH_COUNT = 8


class WorkerContext(NamedTuple):
    """What a handler can use in its worker."""

    spill_file: SpillFile
    #: Takes a message for each task of the batch, and returns the replies of their ``on_request``.
    request: Callable[[list[Any]], list[Any]]


#: Returns the result for each argument of a batch, or None to leave that task to the parent. It is
#: pickled, and sent to each worker once.
type Handler[T, R] = Callable[[list[T], WorkerContext], Sequence[R | None]]


class Task[T](NamedTuple):
    argument: T
    estimated_seconds: float
    #: Called on another thread.
    on_request: Callable[[Any], Any] = lambda message: None


#: The caller's items, with their tasks.
type _Batch[I, T] = list[tuple[I, Task[T] | None]]


class _Finished(NamedTuple):
    results: Sequence[Any] | None


@dataclass
class _Worker:
    spill_file: SpillFile
    process: ChildProcess | None = None
    #: The last handler that ``process`` has received.
    handler: object = None


class Workers:
    """Starts processes on demand. Their spill files are readable until ``close``."""

    def __init__(self, spill_file: SpillFile) -> None:
        """The workers can also read ``spill_file``."""
        memory_capacity = max(MemorySettings.load().limit // _BYTES_PER_WORKER, 1)
        capacity = min(os.process_cpu_count() or 1, memory_capacity, _MAX_WORKER_COUNT)
        self._spill_file = spill_file
        self._workers = [_Worker(SpillFile()) for _ in range(capacity)]
        files = spill_file, *(worker.spill_file for worker in self._workers)
        self._descriptors = {file.key: file.move_to_disk() for file in files}
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._lock, self._remaining_crashes = Lock(), _MAX_CRASH_COUNT
        self._executors: list[ThreadPoolExecutor] = []

    def close(self) -> None:
        with self._lock:
            self._remaining_crashes = 0
            for worker in self._workers:
                if worker.process:
                    worker.process.kill(Crashed("the worker was stopped"))
        for executor in self._executors:
            executor.shutdown(cancel_futures=True)
        for worker in self._workers:
            if worker.process:
                worker.process.close()
            worker.spill_file.close()

    def run_tasks[I, T, R](
        self,
        handler: Handler[T, R],
        items: Iterable[I],
        build_task: Callable[[I], Task[T] | None],
        worker_count: int,
    ) -> Iterator[tuple[I, R | None]]:
        """Yield each of ``items`` in order, with its task's result, or None if there is none."""
        self._spill_file.flush()
        worker_count = min(worker_count, len(self._workers))
        self._executors.append(executor := ThreadPoolExecutor(worker_count))
        running: deque[Future[list[tuple[I, R | None]]]] = deque()
        for batch in _iter_batches((item, build_task(item)) for item in items):
            running.append(executor.submit(self._run_batch, handler, batch))
            if len(running) > _READ_AHEAD_BATCHES * worker_count:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()

    def _run_batch[I, T, R](
        self, handler: Handler[T, R], batch: _Batch[I, T]
    ) -> list[tuple[I, R | None]]:
        tasks = [task for _, task in batch if task]
        results = iter((tasks and self._send_tasks(handler, tasks)) or ())
        return [(item, next(results, None) if task else None) for item, task in batch]

    def _send_tasks[T, R](
        self, handler: Handler[T, R], tasks: list[Task[T]]
    ) -> Sequence[R | None] | None:
        worker = self._idle.get()
        try:
            process = worker.process or self._start_process(worker)
            arguments = [task.argument for task in tasks]
            process.send((None if handler is worker.handler else handler, arguments))
            worker.handler = handler
            while not isinstance(message := process.receive(), _Finished):
                process.send([t.on_request(part) for t, part in zip(tasks, message, strict=True)])
        except Crashed:
            with self._lock:
                if worker.process:
                    worker.process.close()
                worker.process = worker.handler = None
                self._remaining_crashes -= 1
            return None
        finally:
            self._idle.put(worker)
        return message.results

    def _start_process(self, worker: _Worker) -> ChildProcess:
        with self._lock:
            if self._remaining_crashes <= 0:
                raise Crashed("no further worker is started")
            descriptors = list(self._descriptors.values())
            worker.process = ChildProcess(_serve_tasks, "a worker", descriptors, quiet=True)
        worker.process.send((self._descriptors, worker.spill_file.key))
        return worker.process


def _iter_batches[I, T](items: Iterable[tuple[I, Task[T] | None]]) -> Iterator[_Batch[I, T]]:
    batch: _Batch[I, T] = []
    seconds = 0.0
    for item, task in items:
        batch.append((item, task))
        seconds += task.estimated_seconds if task else _BATCH_SECONDS
        if seconds >= _BATCH_SECONDS:
            yield batch
            batch, seconds = [], 0
    yield batch


def _serve_tasks(channel: Channel) -> None:
    """The entry point of a worker."""

    def request(message: object) -> Any:
        channel.send(message)
        return channel.receive()

    descriptors, own_key = channel.receive()
    spill_files = {key: SpillFile(descriptor, key) for key, descriptor in descriptors.items()}
    context = WorkerContext(spill_files[own_key], request)
    handler: Any = None
    while True:
        new_handler, arguments = channel.receive()
        handler, results = new_handler or handler, None
        # The parent gets the same exception when it repeats the tasks, and reports it.
        with suppress(Exception):
            results = handler(arguments, context)
        context.spill_file.flush()
        channel.send(_Finished(results))
        if new_handler:
            tune_gc(50_000)
