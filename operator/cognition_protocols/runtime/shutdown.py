"""Graceful shutdown: a process exits immediately when idle, and otherwise drains its work."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

logger = logging.getLogger(__name__)


_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@asynccontextmanager
async def handle_shutdown_signals(drain_seconds: float) -> AsyncIterator[asyncio.Event]:
    """Yield an event that SIGTERM or SIGINT sets.

    The block is cancelled ``drain_seconds`` after the first signal, or immediately at the second.
    """
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    deadline = asyncio.timeout(None)

    def handle_signal() -> None:
        if not deadline.expired():
            deadline.reschedule(loop.time() + (0 if stop.is_set() else drain_seconds))
        stop.set()

    try:
        async with deadline:
            for signal_number in _SIGNALS:
                loop.add_signal_handler(signal_number, handle_signal)
            yield stop
    except TimeoutError:
        if not deadline.expired():
            raise
        logger.warning("stopped with work in progress; the work resumes at the next start")
    finally:
        for signal_number in _SIGNALS:
            loop.remove_signal_handler(signal_number)


async def run_until_stopped[T](stop: asyncio.Event, coroutine: Coroutine[Any, Any, T]) -> T | None:
    """Return the result of ``coroutine``, or cancel it and return ``None`` once ``stop`` is set."""
    work_task, stop_task = asyncio.create_task(coroutine), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait((work_task, stop_task), return_when=asyncio.FIRST_COMPLETED)
        return None if stop.is_set() else work_task.result()
    finally:
        work_task.cancel()
        stop_task.cancel()


@asynccontextmanager
async def run_background_tasks(*coroutines: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run ``coroutines`` until the block exits. An exception in any of them aborts the block."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
            yield
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:
        # Unwrap the group, so that a user-facing error is printed as one line.
        raise errors.exceptions[0] from None
