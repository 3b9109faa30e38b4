"""A deduplicating queue that gives each key to one worker at a time."""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable


class WorkQueue[K: Hashable, V]:
    """Each key may have a ``hint``: a cached value that saves its worker a read.

    Hints are dropped beyond ``max_hints`` queued keys, so a backlog only stores its keys.
    The latest call for a key overrides earlier ones.
    """

    def __init__(self, max_hints: int = 1000) -> None:
        self._max_hints = max_hints
        self._due: OrderedDict[K, V | None] = OrderedDict()
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._in_progress: set[K] = set()
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._due)

    def add(self, key: K, hint: V | None = None, *, first: bool = False) -> None:
        self._cancel_timer(key)
        self._due[key] = hint if len(self._due) < self._max_hints else None
        if first:
            self._due.move_to_end(key, last=False)
        self._changed.set()

    def add_after(self, key: K, seconds: float) -> None:
        self.discard(key)
        self._timers[key] = asyncio.get_running_loop().call_later(seconds, self.add, key)

    def postpone(self, key: K, seconds: float) -> None:
        """Requeue ``key`` after ``seconds``, unless it was queued again since ``take``."""
        if key not in self._due and key not in self._timers:
            self.add_after(key, seconds)

    def discard(self, key: K) -> None:
        self._cancel_timer(key)
        self._due.pop(key, None)

    async def take(self) -> tuple[K, V | None]:
        """Wait for a key that is due. No other worker gets that key until ``release``."""
        while True:
            for key in self._due:
                if key not in self._in_progress:
                    self._in_progress.add(key)
                    return key, self._due.pop(key)
            self._changed.clear()
            await self._changed.wait()

    def release(self, key: K) -> None:
        self._in_progress.remove(key)
        if key in self._due:
            self._changed.set()

    def _cancel_timer(self, key: K) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
