"""Runs blocking work on daemon threads.

A hung thread cannot be stopped, only abandoned. In an executor it would hold its slot forever, and
prevent the process from exiting.
"""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
lazy import asyncio


def start_thread(function: Callable[[], object]) -> None:
    """Run ``function`` on a daemon thread, in a copy of the caller's context (for logging)."""
    threading.Thread(target=contextvars.copy_context().run, args=(function,), daemon=True).start()


def submit_to_thread[T](function: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    start_thread(run)
    return future


async def run_in_thread[T](function: Callable[[], T]) -> T:
    """Like ``asyncio.to_thread``, but on a daemon thread."""
    return await asyncio.wrap_future(submit_to_thread(function))
