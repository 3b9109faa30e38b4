"""Keeps the live page's table up to date: one task polls for changes, and another reads them."""

import asyncio
import gc
import logging
import math
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from itertools import batched
from threading import Lock
from typing import Self

from cognition_protocols.base.errors import DependencyError, Error, InputError
from cognition_protocols.base.formatting import pluralize
from cognition_protocols.queries.repository import ResultRepository, StoredResults
from cognition_protocols.results.overview import (
    Json,
    OverviewQuery,
    compute_totals,
    get_page,
    list_labels,
    list_sorted_matches,
)
from cognition_protocols.results.row_facts import RowFacts
from cognition_protocols.results.rows import Row
from cognition_protocols.results.table import SessionTable, list_protocol_states
from cognition_protocols.runtime.threads import run_in_thread

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0
# The delay after a poll is its duration times this factor, up to the maximum.
_DELAY_FACTOR, _MAX_DELAY_SECONDS = 4, 5.0
# With no query for this long, polls slow down to this interval until the next query.
_IDLE_SECONDS = 30
_BATCH_SIZE, _EXPORT_BATCH_SIZE = 2000, 500
# Fewer results are read in about a second, so it is not worth storing their missing facts.
_MIN_UPGRADED_SESSIONS = 1000
# The delay after a failed write of facts, as by a read-only user.
_WRITE_RETRY_SECONDS = 3600


def _compute_checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


@contextmanager
def _pause_gc() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class LiveOverview:
    """Enter it after its repository. Queries return partial data, with the loading progress."""

    def __init__(self, repository: ResultRepository) -> None:
        self._repository = repository
        self._table = SessionTable(repository.catalog, has_content=repository.has_content)
        self._lock = Lock()
        self._compute_totals = lru_cache(16)(partial(compute_totals, self._table))
        self._next_write_time = 0.0
        self._versions: dict[str, object] = {}
        #: The sum of the checksums of ``_versions``, so that all replicas have the same.
        self._checksum = 0
        self._protocols = list_protocol_states(repository.catalog)
        #: The sessions to read. It is used as a stack, so that the newest are loaded first.
        self._pending: dict[str, None] = {}
        self._has_pending = asyncio.Event()
        self._queried, self._queried_at = asyncio.Event(), time.monotonic()
        self._is_listed = self._is_loaded = False
        self._unreadable: set[str] = set()
        self._errors: dict[str, str] = {}
        self._warnings: list[str] = []

    async def __aenter__(self) -> Self:
        steps = {"finding changes": self._poll_changes, "reading results": self._load_pending}
        self._tasks = [asyncio.create_task(self._run_forever(*item)) for item in steps.items()]
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    async def get_totals(self, query: OverviewQuery) -> Json:
        # Read the state first, so that partial totals are never reported as complete.
        state = self._get_state()
        filters = query.model_copy(update={"sort": "", "page": ""})
        totals = await self._run_locked(
            lambda: self._compute_totals(filters, state["now"]) | get_page(self._table, query)
        )
        return totals | state

    async def list_session_ids(self, query: OverviewQuery) -> list[str]:
        """Return the ids of all sessions that match ``query``, in its order."""
        if not self._is_loaded:
            raise InputError("the server is still reading the sessions; try again when it has all")
        return await self._run_locked(
            lambda: [self._table.objects["id"][i] for i in list_sorted_matches(self._table, query)]
        )

    async def iter_row_batches(self, session_ids: list[str]) -> AsyncIterator[list[Row]]:
        """Yield non-empty batches of the rows of those ``session_ids`` that still exist."""

        def get_rows(batch: tuple[str, ...]) -> list[Row]:
            indices = map(self._table.index_by_key.get, batch)
            return [self._table.get_row(index) for index in indices if index is not None]

        for batch in batched(session_ids, _EXPORT_BATCH_SIZE, strict=False):
            if rows := await self._run_locked(partial(get_rows, batch)):
                yield rows

    def get_status(self) -> Json:
        """Return a version that changes with any session, and why it may be outdated, if so."""
        error = next(iter(self._errors.values()), None)
        return {"version": self._get_state()["version"], "error": error}

    async def get_choices(self) -> Json:
        """Return the keys that sessions can be filtered and grouped by."""
        state = self._get_state()

        def list_choices() -> Json:
            labels = list_labels(self._table)
            groupings = ["path"] if len(self._repository.paths) > 1 else []
            groupings += [label["key"] for label in labels if label["values"][1:]]
            groupings += [f"activated.{name}" for name in self._table.list_protocols()]
            return {"labels": labels, "groupings": groupings}

        return await self._run_locked(list_choices) | state

    def _get_state(self) -> Json:
        """Also record the query, which keeps the polls frequent."""
        self._queried_at = time.monotonic()
        self._queried.set()
        warnings = [
            f"what is shown may be out of date: {error}"
            for error in dict.fromkeys(self._errors.values())
        ]
        if self._unreadable:
            count = pluralize(len(self._unreadable), "stored report")
            warnings.append(f"{count} could not be read; see the server's log")
        return {
            # Whole minutes, so that totals can be cached.
            "now": math.ceil(time.time() / 60) * 60_000,
            "version": self._checksum + _compute_checksum(self._protocols)
            if self._is_listed
            else None,
            "reading": None
            if self._is_loaded
            else {"of": len(self._versions) if self._is_listed else None},
            "warnings": warnings + self._warnings,
        }

    async def _run_locked[T](self, work: Callable[[], T]) -> T:
        def run() -> T:
            with self._lock:
                return work()

        return await run_in_thread(run)

    async def _run_forever(self, name: str, step: Callable[[], Awaitable[float]]) -> None:
        """``step`` returns the delay before its next call, in seconds."""
        while True:
            try:
                delay = await step()
                self._errors.pop(name, None)
            except Exception as error:
                expected, delay = isinstance(error, Error), 2 * POLL_SECONDS
                if name not in self._errors:
                    logger.warning("%s for the page failed: %s", name, error, exc_info=not expected)
                self._errors[name] = str(error) if expected else "see the server's log"
            await asyncio.sleep(delay)

    async def _poll_changes(self) -> float:
        if self._is_listed and time.monotonic() > self._queried_at + _IDLE_SECONDS:
            self._queried.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS):
                    await self._queried.wait()
        started = time.monotonic()
        versions, complete = await self._repository.poll_versions()
        known = self._versions
        deleted = known.keys() - versions.keys() if complete else set()
        for session_id in deleted:
            self._checksum -= _compute_checksum((session_id, known.pop(session_id)))
            self._pending.pop(session_id, None)
        if deleted:
            await self._update_table({}, deleted)
        self._unreadable -= deleted
        for session_id, version in versions.items():
            if known.get(session_id) != version:
                if session_id in known:
                    self._checksum -= _compute_checksum((session_id, known[session_id]))
                self._checksum += _compute_checksum((session_id, version))
                known[session_id] = version
                self._pending.pop(session_id, None)
                self._pending[session_id] = None
        # A changed or deleted protocol changes rows without changing their versions.
        if (protocols := list_protocol_states(self._repository.catalog)) != self._protocols:
            self._protocols, self._is_loaded = protocols, False
            self._pending.update(dict.fromkeys(known))
        self._is_listed |= complete
        self._has_pending.set()
        self._warnings = await self._repository.list_warnings()
        delay = min(_DELAY_FACTOR * (time.monotonic() - started), _MAX_DELAY_SECONDS)
        return max(POLL_SECONDS, delay) if self._is_listed else 0

    async def _load_pending(self) -> float:
        if not self._pending:
            was_loaded, self._is_loaded = self._is_loaded, self._is_loaded or self._is_listed
            self._has_pending.clear()
            if not was_loaded:
                # The first sort is the slowest, so the first query should not have to do it.
                await self._run_locked(lambda: self._table.sort_by_id(self._table.indices))
            await self._has_pending.wait()
            return 0
        # The first batches are small, so that the newest sessions appear quickly.
        batch_size = min(_BATCH_SIZE, 100 + len(self._table.index_by_key), len(self._pending))
        ids = [self._pending.popitem()[0] for _ in range(batch_size)]
        self._unreadable.difference_update(ids)
        try:
            facts = await self._read_facts(ids)
        except Error:
            self._pending.update(
                dict.fromkeys(session_id for session_id in ids if session_id in self._versions)
            )
            raise
        await self._update_table(facts, ids)
        return 0

    async def _read_facts(self, ids: list[str]) -> dict[str, RowFacts]:
        """Read the stored facts, and build those that are missing from their results."""
        versions = {session_id: self._versions[session_id] for session_id in ids}
        stored = await self._repository.read_row_facts(versions)
        if not (missing_ids := [session_id for session_id in ids if session_id not in stored]):
            return stored
        # Reference counting frees a batch's results, so collections would scan them for nothing.
        with nullcontext() if self._is_loaded else _pause_gc():
            built = await self._build_facts(missing_ids)
        if (
            isinstance(self._repository, StoredResults)
            and len(self._versions) >= _MIN_UPGRADED_SESSIONS
            and time.monotonic() >= self._next_write_time
        ):
            try:
                await self._repository.store.write_row_facts(built, versions)
            except DependencyError as error:
                logger.warning("cannot store the page's rows, so the next start is slow: %s", error)
                self._next_write_time = time.monotonic() + _WRITE_RETRY_SECONDS
        return stored | built

    async def _build_facts(self, ids: list[str]) -> dict[str, RowFacts]:
        try:
            return await self._repository.build_row_facts(ids)
        except Error:
            raise
        except Exception:  # A plugin's profile may raise anything.
            if not ids[1:]:
                logger.exception("cannot read the report of session %r", ids[0])
                self._unreadable.add(ids[0])
                return {}
        # One damaged report must not hide the others.
        middle = len(ids) // 2
        return await self._build_facts(ids[:middle]) | await self._build_facts(ids[middle:])

    async def _update_table(self, facts: dict[str, RowFacts], outdated: Iterable[str]) -> None:
        def update() -> None:
            self._compute_totals.cache_clear()
            self._table.discard(outdated)
            # A session may have been forgotten while its report was being read.
            self._table.add_facts({key: facts[key] for key in facts if key in self._versions})

        await self._run_locked(update)
