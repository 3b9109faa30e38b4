"""Admission control by session size, so that concurrent analyses fit in memory together.

A session's size is known only after it has been read, so a read reserves memory call by call. If a
reservation is denied, the reader discards its data and only measures the remaining calls. The
analysis then waits until the full size is free, and reads again. It holds no memory while waiting.
"""

import sys
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
lazy import asyncio

from pydantic import Field, PositiveInt
lazy import psutil

from cognition_protocols.base.errors import SessionTooLarge, WaitingForMemory
from cognition_protocols.base.settings import MIB, Settings
from cognition_protocols.session import Session

MEMORY_LIMIT_HINT = "raise the memory limit, or COGNITION_PROTOCOLS_MEMORY_LIMIT_BYTES if it is set"

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_CALL_BYTES = 6000
# A text is in memory before it can be measured, so a longer one must be reserved in advance.
_MAX_UNRESERVED_TEXT_LENGTH = 2_000_000
_MAX_WAIT_SECONDS = 60
_SIZE_CACHE_CAPACITY = 1000


class MemorySettings(Settings):
    """The memory limit of the operator, the direct worker and `analyze`."""

    memory_limit_bytes: PositiveInt | None = Field(
        None,
        description="The memory limit of a process and its children combined. By default the "
        "container's limit, or else the machine's memory.",
    )

    @property
    def limit(self) -> int:
        texts = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
        cgroup_limits = [int(text) for text in texts if text != "max"]
        return self.memory_limit_bytes or min([psutil.virtual_memory().total, *cgroup_limits])


def estimate_call_bytes(values: Iterable[object]) -> int:
    """Estimate the bytes needed to analyse a call: its texts in two processes, also decoded.

    One character beyond Latin-1 makes Python use two or four bytes for each character of a string.
    """
    texts = (value for value in values if isinstance(value, str))
    return _CALL_BYTES + sum(2 * sys.getsizeof(text) + 2 * len(text) for text in texts)


def estimate_session_bytes(session: Session) -> int:
    return sum(estimate_call_bytes((call.input, call.output)) for call in session.calls)


def estimate_recorded_bytes(call_count: int, text_length: int) -> int:
    """Like ``estimate_session_bytes``, for calls that have not been loaded."""
    return call_count * _CALL_BYTES + _estimate_ascii_bytes(text_length)


def _estimate_ascii_bytes(length: int) -> int:
    return 4 * length


class MemoryReservationDenied(Exception):
    """The session was measured but not loaded. Call ``MemoryBudget.admit`` again."""


class MemoryBudget:
    """The memory shared by the ``concurrency`` analyses of one event loop.

    An eighth of the memory and a quarter of the slots are reserved for small sessions, which can
    therefore overtake large ones. Large sessions are admitted in FIFO order.
    """

    def __init__(self, total: int, concurrency: int) -> None:
        self.total = total
        self._large_session_budget = total - total // 8
        self._max_small_bytes = total // 32
        self._large_slot_count = max(1, concurrency - max(1, concurrency // 4))
        self._reserved_bytes: dict[Reservation, int] = {}
        self._waiting: OrderedDict[Reservation, asyncio.Event] = OrderedDict()
        self._measuring: set[Reservation] = set()
        self._measured_sizes: OrderedDict[str, int] = OrderedDict()

    @asynccontextmanager
    async def admit(self, session_id: str) -> AsyncIterator[Reservation]:
        """Yield a reservation. Raise WaitingForMemory if waiting would block other sessions."""
        reservation = Reservation(self, session_id)
        try:
            if size := self._measured_sizes.get(session_id):
                await self._wait_for_memory(reservation, size)
                self._measured_sizes.pop(session_id, None)
            yield reservation
        finally:
            self.release(reservation)

    def get_reserved_bytes(self, reservation: Reservation) -> int:
        return self._reserved_bytes.get(reservation, 0)

    def try_reserve(self, reservation: Reservation, size: int) -> bool:
        """Grow ``reservation`` to ``size`` bytes. Return False if they are not available now."""
        if size <= self.get_reserved_bytes(reservation):
            return True
        others = [
            reserved for other, reserved in self._reserved_bytes.items() if other is not reservation
        ]
        if sum(others) + size > self.total:
            return False
        if size > self._max_small_bytes:
            large = [reserved for reserved in others if reserved > self._max_small_bytes]
            is_first_in_queue = next(iter(self._waiting), reservation) is reservation
            if not (
                is_first_in_queue or self.get_reserved_bytes(reservation) > self._max_small_bytes
            ):
                return False
            if (
                sum(large) + size > self._large_session_budget
                or len(large) >= self._large_slot_count
            ):
                return False
        self._reserved_bytes[reservation] = size
        return True

    def release(self, reservation: Reservation) -> None:
        self._reserved_bytes.pop(reservation, None)
        self._waiting.pop(reservation, None)
        self._measuring.discard(reservation)
        self._notify_waiters()

    def start_measuring(self, reservation: Reservation) -> None:
        """Let ``reservation`` measure its size without holding memory.

        Raise WaitingForMemory if it is large and all large-session slots are in use.
        """
        if reservation.size > self._max_small_bytes and reservation not in self._measuring:
            if self._are_large_slots_full():
                raise WaitingForMemory(
                    f"the session needs at least {reservation.size // MIB:,} MiB of memory; "
                    f"all {self._large_slot_count} large-session slots are in use"
                )
            self._measuring.add(reservation)

    def record_size(self, session_id: str, size: int) -> None:
        if size > self._large_session_budget:
            raise SessionTooLarge(
                f"session {session_id!r} needs about {size // MIB:,} MiB of memory, and one "
                f"session may take {self._large_session_budget // MIB:,}; {MEMORY_LIMIT_HINT}"
            )
        self._measured_sizes[session_id] = size
        if len(self._measured_sizes) > _SIZE_CACHE_CAPACITY:
            self._measured_sizes.popitem(last=False)

    async def _wait_for_memory(self, reservation: Reservation, size: int) -> None:
        if self.try_reserve(reservation, size):
            return
        wait_error = WaitingForMemory(
            f"the session needs about {size // MIB:,} MiB of memory, which is in use"
        )
        if size > self._max_small_bytes and self._are_large_slots_full():
            raise wait_error
        changed = self._waiting[reservation] = asyncio.Event()
        try:
            async with asyncio.timeout(_MAX_WAIT_SECONDS):
                while not self.try_reserve(reservation, size):
                    await changed.wait()
                    changed.clear()
        except TimeoutError:
            raise wait_error from None
        del self._waiting[reservation]
        self._notify_waiters()

    def _are_large_slots_full(self) -> bool:
        large = sum(reserved > self._max_small_bytes for reserved in self._reserved_bytes.values())
        return large + len(self._waiting) + len(self._measuring) >= self._large_slot_count

    def _notify_waiters(self) -> None:
        for changed in self._waiting.values():
            changed.set()


class Reservation:
    """One analysis's share of the budget, which the store updates while it reads."""

    def __init__(self, budget: MemoryBudget, session_id: str) -> None:
        self._budget, self._session_id = budget, session_id
        self.size, self._is_denied = 0, False

    @property
    def max_text_length(self) -> int:
        """The maximum text length to read. For a longer text, the store calls ``skip_text``."""
        return max(
            _MAX_UNRESERVED_TEXT_LENGTH,
            self._budget.get_reserved_bytes(self) // _estimate_ascii_bytes(1),
        )

    def begin_read(self) -> None:
        self.size, self._is_denied = 0, False

    def reserve_call(self, values: Iterable[object]) -> bool:
        """Reserve memory for a call. After False, the store must discard calls and only measure."""
        self.size += estimate_call_bytes(values)
        if self._is_denied or not self._budget.try_reserve(self, self.size):
            self._deny()
        return not self._is_denied

    def skip_text(self, length: int) -> None:
        self.size += _estimate_ascii_bytes(length)
        self._deny()

    def end_read(self) -> None:
        """Raise MemoryReservationDenied if denied, or SessionTooLarge if the session never fits."""
        if self._is_denied:
            self._budget.record_size(self._session_id, self.size)
            raise MemoryReservationDenied

    def _deny(self) -> None:
        if not self._is_denied:
            self._is_denied = True
            self._budget.release(self)
        self._budget.start_measuring(self)
