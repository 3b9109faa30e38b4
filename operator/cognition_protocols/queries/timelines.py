"""The timelines of a repository's sessions."""

import asyncio
from typing import NamedTuple

from cachetools import TLRUCache

from cognition_protocols.queries.repository import ResultRepository
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.timeline import Timeline
from cognition_protocols.runtime.threads import run_in_thread

# A timeline holds its whole session in memory.
_MAX_CACHED = 2
# A timeline is cached for one second per this many calls or characters. Paging through a large
# session is then fast, and a small one is almost always current.
_CALLS_PER_SECOND, _CHARACTERS_PER_SECOND = 200, 1_000_000
_MAX_TTL_SECONDS = 60


class _CachedTimeline(NamedTuple):
    result: SessionResult
    timeline: Timeline
    ttl_seconds: float


class TimelineCache:
    def __init__(self, repository: ResultRepository) -> None:
        self._repository = repository
        self._cache: TLRUCache[str, _CachedTimeline] = TLRUCache(
            _MAX_CACHED, ttu=lambda _, entry, now: now + entry.ttl_seconds
        )
        self._build_slots = asyncio.Semaphore(_MAX_CACHED)

    async def get_timeline(self, session_id: str) -> Timeline:
        """Raise as ``get_session`` does if the conversation is withheld or has expired."""
        result = await self._repository.get_result(session_id)
        if timeline := self._get_cached(result):
            return timeline
        async with self._build_slots:
            return self._get_cached(result) or await self._build_timeline(result)

    def _get_cached(self, result: SessionResult) -> Timeline | None:
        entry = self._cache.get(result.session_id)
        return entry.timeline if entry and entry.result == result else None

    async def _build_timeline(self, result: SessionResult) -> Timeline:
        session = await self._repository.get_session(result.session_id)
        repository = self._repository
        timeline = await run_in_thread(
            lambda: Timeline(session, result, repository.catalog, repository.prices)
        )
        ttl_seconds = min(
            len(session.calls) / _CALLS_PER_SECOND + session.size / _CHARACTERS_PER_SECOND,
            _MAX_TTL_SECONDS,
        )
        self._cache[result.session_id] = _CachedTimeline(result, timeline, ttl_seconds)
        # The cache frees expired entries only on a write, which an idle server never makes.
        asyncio.get_running_loop().call_later(ttl_seconds + 1, self._cache.expire)
        return timeline
