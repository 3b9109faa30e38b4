"""The queue of sessions to build: leases each to one replica at a time, and writes the result.

A replica holds a feed through a lease that it renews. A write checks the holder under the lock of
the session's ``CognitionLoad``, not of the feed, because storing chunks would wait for the feed's
lock. Times are milliseconds on Neo4j's clock.
"""

from uuid import uuid4

from neo4j import AsyncTransaction

from cognition_protocols.base.errors import Error
from cognition_protocols.session import Session
from cognition_protocols.storage.model import LEASE_SECONDS, BuildLease, LeaseLost, Origin, Schedule
from cognition_protocols.storage.neo4j import schema
from cognition_protocols.storage.neo4j.connection import Connection, fetch_rows
from cognition_protocols.storage.neo4j.deletion import lock_session, read_origin
from cognition_protocols.storage.neo4j.session_writer import (
    remove_received_calls,
    set_refusal,
    write_received_calls,
)
from cognition_protocols.storage.neo4j.span_store import sort_for_locking, to_schedule_parameters
from cognition_protocols.storage.neo4j.versions import mark_changed

_IS_DUE = "feed.dueAt <= timestamp() AND coalesce(feed.leasedUntil, 0) <= timestamp()"
_FIND_DUE = (
    f"MATCH (feed:CognitionFeed) WHERE {_IS_DUE} RETURN feed.id ORDER BY feed.dueAt LIMIT $count"
)

# The lease doubles for each holder that let it expire, up to about an hour, so that a session which
# crashes its process cannot do so continuously.
_EXTEND_LEASE = """
SET feed.leasedUntil =
  timestamp() + toInteger($lease * 2 ^ CASE WHEN feed.lost < 8 THEN feed.lost ELSE 8 END)
"""
_ACQUIRE_LEASES = f"""
UNWIND $feeds AS row
MATCH (feed:CognitionFeed {{id: row[0]}})
SET feed._lock = true REMOVE feed._lock
WITH row, feed WHERE {_IS_DUE}
OPTIONAL MATCH (marker:CognitionLoad {{id: row[1]}})
WITH feed, feed.fingerprint AS fingerprint, coalesce(feed.expired, marker.expired, false) AS expired
SET feed.lost = coalesce(feed.lost, -1) + 1, feed.holder = $holder, feed.fingerprint = null
{_EXTEND_LEASE}
RETURN feed.id, feed.revision, timestamp(), fingerprint, expired,
  coalesce(feed.quietAt > timestamp(), false)
"""

_LOCK_HELD_FEED = """
MATCH (feed:CognitionFeed {id: $feed})
SET feed._lock = true REMOVE feed._lock
WITH feed WHERE feed.holder = $holder
"""
_RENEW_LEASE = _LOCK_HELD_FEED + _EXTEND_LEASE
_RELEASE_LEASE = _LOCK_HELD_FEED + "REMOVE feed.holder, feed.leasedUntil, feed.lost\n"
_FINISH_BUILD = (
    _RELEASE_LEASE
    + """
WITH feed, feed.revision = $revision AND NOT $isLive AS isDone
SET feed.fingerprint = $fingerprint, feed.withdrawn = null,
  feed.pendingSince = CASE WHEN NOT isDone THEN $takenAt END,
  feed.dueAt = CASE
    WHEN isDone THEN null
    WHEN feed.quietAt < $takenAt + $maxDelay THEN feed.quietAt
    ELSE $takenAt + $maxDelay END
WITH feed WHERE isDone AND $fingerprint IS NULL AND feed.expired IS NULL
  AND NOT EXISTS { (feed)<-[:feeds]-() }
DELETE feed
"""
)

_CHECK_HOLDER = "MATCH (feed:CognitionFeed {id: $feed}) WHERE feed.holder = $holder RETURN 1"
# The flag stays until the build finishes, so that the next holder still withdraws the analyses.
_MARK_WITHDRAWN = """
MATCH (feed:CognitionFeed {id: $feed})
FOREACH (_ IN CASE WHEN $now THEN [1] ELSE [] END | SET feed.withdrawn = true)
RETURN feed.withdrawn
"""


async def lease_due_sessions(graph: Connection, count: int) -> list[BuildLease]:
    """Lease up to ``count`` due sessions, choosing those that have waited longest."""
    if not (
        due_feeds := sort_for_locking(row[0] for row in await graph.query(_FIND_DUE, count=count))
    ):
        return []
    holder = uuid4().hex
    pairs = [[feed, schema.to_marker_id(feed)] for feed in due_feeds]
    records = await graph.query(
        _ACQUIRE_LEASES, feeds=pairs, holder=holder, lease=LEASE_SECONDS * 1000
    )
    return [
        BuildLease(feed.removeprefix(schema.FEED_PREFIX), holder, *lease_fields)
        for feed, *lease_fields in records
    ]


async def renew_lease(graph: Connection, lease: BuildLease) -> None:
    await graph.query(_RENEW_LEASE, lease=LEASE_SECONDS * 1000, **_to_lease_parameters(lease))


async def release_lease(graph: Connection, lease: BuildLease) -> None:
    """End ``lease`` and leave the session due."""
    await graph.query(_RELEASE_LEASE, **_to_lease_parameters(lease))


async def finish_build(
    graph: Connection, lease: BuildLease, fingerprint: str | None, schedule: Schedule
) -> None:
    """End ``lease``. The session is due again if it is live, or records arrived meanwhile."""
    await graph.query(
        _FINISH_BUILD,
        revision=lease.revision,
        isLive=lease.is_live,
        takenAt=lease.taken_at,
        fingerprint=fingerprint,
        **_to_lease_parameters(lease),
        **to_schedule_parameters(schedule),
    )


async def is_platform_session(graph: Connection, session_id: str) -> bool:
    return await graph.transact(lambda tx: read_origin(tx, session_id)) is Origin.PLATFORM


async def write_received_session(
    graph: Connection,
    lease: BuildLease,
    built: Session | Error,
    fingerprint: str,
    received_at: int | None,
    anchor: tuple[str, str] | None = None,
) -> None:
    """Write ``built``, or a session without calls whose analyses fail with that error.

    ``anchor`` is the trace id and span id that the session's results are exported to.
    """
    refusal = [built.reason, str(built)] if isinstance(built, Error) else None

    session = Session(lease.session_id) if isinstance(built, Error) else built

    async def write_calls(tx: AsyncTransaction) -> None:
        await _lock_and_check_lease(tx, lease)
        await write_received_calls(tx, session, fingerprint, received_at, refusal, anchor)

    await graph.transact(write_calls)
    await graph.transact(lambda tx: mark_changed(tx, lease.session_id))


async def mark_build_failed(graph: Connection, lease: BuildLease, error: Error) -> bool:
    """Make analyses fail with ``error`` until the next write. Return False for the platform's.

    The calls stay, because deleting them may be the statement that fails.
    """

    async def write_refusal(tx: AsyncTransaction) -> Origin:
        origin = await read_origin(tx, lease.session_id)
        if origin in (Origin.INTAKE, Origin.LOAD):
            await _lock_and_check_lease(tx, lease)
            await set_refusal(tx, lease.session_id, [error.reason, str(error)])
            await mark_changed(tx, lease.session_id)
        return origin

    if (origin := await graph.transact(write_refusal)) is Origin.NOBODY:
        await write_received_session(graph, lease, error, str(error), lease.taken_at)
    return origin is not Origin.PLATFORM


async def withdraw_session(graph: Connection, lease: BuildLease) -> bool:
    """Delete the received calls of a session whose traces now belong to another session.

    Return whether there were any, now or under an earlier lease that was not finished.
    """

    async def erase_received(tx: AsyncTransaction) -> bool:
        if has_received_calls := await read_origin(tx, lease.session_id) is Origin.INTAKE:
            await _lock_and_check_lease(tx, lease)
            await remove_received_calls(tx, lease.session_id)
        return any(
            row[0]
            for row in await fetch_rows(
                tx, _MARK_WITHDRAWN, now=has_received_calls, **_to_lease_parameters(lease)
            )
        )

    return await graph.transact(erase_received)


async def _lock_and_check_lease(tx: AsyncTransaction, lease: BuildLease) -> None:
    await lock_session(tx, lease.session_id)
    if not await fetch_rows(tx, _CHECK_HOLDER, **_to_lease_parameters(lease)):
        raise LeaseLost(f"the lease on building session {lease.session_id!r} was lost")


def _to_lease_parameters(lease: BuildLease) -> dict[str, str]:
    return {"feed": schema.FEED_PREFIX + lease.session_id, "holder": lease.holder}
