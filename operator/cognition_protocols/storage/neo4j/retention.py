"""Deletes stored content when it expires, and whole sessions for ``forget``.

Expiry keeps the reports, and any number of replicas may run it at once. ``forget`` leaves a
tombstone for each trace, which holds only hashes and the time of the deletion.
"""

from collections.abc import AsyncIterator, Iterable
from dataclasses import replace

from neo4j import AsyncTransaction

from cognition_protocols.storage.model import (
    EXPIRY_GRACE_SECONDS,
    AnswerLink,
    ChunkFilter,
    DeletionResult,
    FilteredGroup,
    GroupLinks,
    LinkExtractor,
    Origin,
    Schedule,
    hash_key,
)
from cognition_protocols.storage.neo4j import schema
from cognition_protocols.storage.neo4j.connection import Connection, fetch_rows
from cognition_protocols.storage.neo4j.deletion import (
    NodeCounts,
    erase_session,
    erase_unused_nodes,
    lock_session,
    read_origin,
)
from cognition_protocols.storage.neo4j.session_writer import (
    expire_received_calls,
    remove_received_calls,
)
from cognition_protocols.storage.neo4j.span_store import (
    DELETE_ANSWERS,
    list_split_sessions,
    make_chunk_id,
    make_trace_id,
    sort_for_locking,
    store_answers,
    write_chunks,
)
from cognition_protocols.traces.fragments import FOLLOWER_RANK

_CHUNK_BATCH_SIZE = 2000
_SESSION_BATCH_SIZE = 50

_FIND_EXPIRED_CHUNKS = """
MATCH (chunk:CognitionChunk) WHERE chunk.receivedAt < timestamp() - $keep
WITH chunk LIMIT $count
RETURN head([(chunk)-[:chunkOf]->(trace) | trace.id]) AS trace, collect(chunk.id) ORDER BY trace
"""

_DELETE_CHUNKS = """
UNWIND $traces AS row
MATCH (trace:CognitionTrace {id: row[0]})
SET trace._lock = true REMOVE trace._lock
WITH row, trace, [(trace)-[:feeds]->(feed) | feed.id] AS feeds
CALL (row) {
  UNWIND row[1] AS id
  MATCH (chunk:CognitionChunk {id: id})
  DETACH DELETE chunk
}
RETURN feeds
"""

_MARK_FEEDS_EXPIRED = (
    "UNWIND $feeds AS id MATCH (feed:CognitionFeed {id: id}) SET feed.expired = true"
)

_DELETE_EMPTY_TRACES = f"""
UNWIND $traces AS row
MATCH (trace:CognitionTrace {{id: row[0]}}) WHERE NOT EXISTS {{ (trace)<-[:chunkOf]-() }}
{DELETE_ANSWERS}
FOREACH (link IN [(trace)-[link:feeds]->() | link] | DELETE link)
REMOVE trace.rank
WITH trace WHERE trace.forgottenAt IS NULL
DETACH DELETE trace
"""

# The marker remembers the expiry, so that a resumed session is known to lack its first calls.
_DELETE_EXPIRED_FEEDS = """
UNWIND $feeds AS row
MATCH (feed:CognitionFeed {id: row[0]})
WHERE feed.holder IS NULL AND (feed.fingerprint IS NULL OR feed.dueAt IS NULL)
  AND NOT EXISTS { (feed)<-[:feeds]-() }
DELETE feed
WITH row
MATCH (marker:CognitionLoad {id: row[1]})
SET marker.expired = true
"""

_IS_EXPIRED = """
marker.receivedAt < timestamp() - $keep AND marker.changedAt / 1000000 < timestamp() - $grace
"""
_FIND_EXPIRED_SESSIONS = f"""
MATCH (marker:CognitionLoad) WHERE {_IS_EXPIRED}
RETURN head([(marker)-[:loadOf]->(session) | session.id]), marker.id LIMIT $count
"""
_LOCK_IF_EXPIRED = f"""
MATCH (marker:CognitionLoad {{id: $marker}})
SET marker._lock = true REMOVE marker._lock
WITH marker WHERE {_IS_EXPIRED}
RETURN 1
"""
# For a marker whose Session has been deleted by another program.
_DELETE_MARKER = "MATCH (marker:CognitionLoad {id: $marker}) DETACH DELETE marker"


async def expire_chunks(graph: Connection, keep_seconds: float) -> bool:
    """Delete one batch of chunks older than ``keep_seconds``. Return whether there may be more."""
    expired = await graph.query(
        _FIND_EXPIRED_CHUNKS, keep=int(keep_seconds * 1000), count=_CHUNK_BATCH_SIZE
    )
    traces = [list(row) for row in expired if row[0]]

    async def delete_batch(tx: AsyncTransaction) -> None:
        records = await fetch_rows(tx, _DELETE_CHUNKS, traces=traces)
        feeds = sort_for_locking(feed for row in records for feed in row[0])
        await fetch_rows(tx, _MARK_FEEDS_EXPIRED, feeds=feeds)
        await fetch_rows(tx, _DELETE_EMPTY_TRACES, traces=traces)
        await fetch_rows(
            tx, _DELETE_EXPIRED_FEEDS, feeds=[[feed, schema.to_marker_id(feed)] for feed in feeds]
        )

    if traces:
        await graph.transact(delete_batch)
    return sum(len(chunks) for _, chunks in traces) == _CHUNK_BATCH_SIZE


async def expire_calls(graph: Connection, keep_seconds: float) -> bool:
    """Expire one batch of sessions by their oldest record. Return whether there may be more."""
    max_ages = {
        "keep": int(keep_seconds * 1000),
        "grace": int(min(keep_seconds, EXPIRY_GRACE_SECONDS) * 1000),
    }
    expired = await graph.query(_FIND_EXPIRED_SESSIONS, count=_SESSION_BATCH_SIZE, **max_ages)

    async def delete_batch(tx: AsyncTransaction) -> None:
        for session_id, marker in sorted(expired, key=lambda row: row[1] or ""):
            if await fetch_rows(tx, _LOCK_IF_EXPIRED, marker=marker, **max_ages):
                if session_id:
                    await expire_received_calls(tx, session_id)
                else:
                    await fetch_rows(tx, _DELETE_MARKER, marker=marker)

    if expired:
        await graph.transact(delete_batch)
    return len(expired) == _SESSION_BATCH_SIZE


_IMMEDIATELY = Schedule(0, 0)
_TRACE_BATCH_SIZE = 20

_LIST_FEED_TRACES = (
    "MATCH (feed:CognitionFeed {id: $feed}) RETURN [(feed)<-[:feeds]-(trace) | trace.id]"
)
# The traces that name no session and await a build, so that their answers may not be stored yet.
_LIST_UNBUILT_TRACES = """
MATCH (feed:CognitionFeed) WHERE feed.dueAt IS NOT NULL
RETURN [(feed)<-[:feeds]-(trace) WHERE trace.rank >= $rank | trace.id]
"""
_READ_TRACE_CHUNKS = """
UNWIND $traces AS id
MATCH (trace:CognitionTrace {id: id})
RETURN [(trace)<-[:chunkOf]-(chunk) WHERE chunk.data IS NOT NULL | chunk.data]
"""
# Deletes feeds that have no traces left, unless they expired: such a feed was a separate session.
_DELETE_ALIAS_FEEDS = """
UNWIND $feeds AS row
MATCH (feed:CognitionFeed {id: row[0]})
SET feed._lock = true REMOVE feed._lock
WITH row, feed WHERE feed.expired IS NULL AND NOT EXISTS { (feed)<-[:feeds]-() }
  AND NOT EXISTS { MATCH (marker:CognitionLoad {id: row[1]}) WHERE marker.expired }
WITH row, feed, feed.withdrawn AS isWithdrawn
DELETE feed
RETURN row[0], isWithdrawn
"""

_LOCK_TRACES = """
MATCH (feed:CognitionFeed {id: $feed})
UNWIND [(feed)<-[:feeds]-(trace) | trace] AS trace
WITH trace ORDER BY trace.id
SET trace._lock = true REMOVE trace._lock
"""
# With the feed locked too, no further trace can join it.
_READ_FEED_TRACES = """
MATCH (feed:CognitionFeed {id: $feed})
SET feed._lock = true REMOVE feed._lock
WITH feed
UNWIND [(feed)<-[:feeds]-(trace) | trace] AS trace
WITH trace, COUNT { (trace)-[:feeds]->() } > 1 AS isShared
WITH trace, [(trace)<-[:chunkOf]-(chunk) WHERE isShared | chunk] AS chunks
RETURN trace.id, [chunk IN chunks | chunk.data], [chunk IN chunks | chunk.receivedAt],
  [(trace)-[:feeds]->(fed) | fed.id]
"""
_DELETE_TRACES = f"""
UNWIND $traces AS id
MATCH (trace:CognitionTrace {{id: id}})
{DELETE_ANSWERS}
WITH trace, [(trace)<-[:chunkOf]-(chunk) | chunk] AS chunks
FOREACH (chunk IN chunks | DETACH DELETE chunk)
FOREACH (link IN [(trace)-[link:feeds]->() | link] | DELETE link)
REMOVE trace.rank
RETURN count(trace), sum(size(chunks))
"""
_WRITE_TOMBSTONES = """
UNWIND $tombstones AS row
MERGE (trace:CognitionTrace {id: row.trace})
SET trace.forgottenAt = timestamp(), trace.retainedHashes = row.retained, trace.erasedHashes =
  CASE WHEN row.retained = [] THEN [] ELSE coalesce(trace.erasedHashes, []) + row.erased END
RETURN trace.forgottenAt
"""
_READ_RECORDED_TRACES = """
UNWIND $markers AS id
MATCH (marker:CognitionLoad {id: id})
RETURN coalesce(marker.traces, []), marker.anchor[0]
"""
_FIND_ABSENT_TRACES = """
UNWIND $traces AS id
WITH id WHERE NOT EXISTS { (:CognitionTrace {id: id}) }
RETURN id
"""
# Also deletes the feeds of subagents, which were never sessions. The intake deletes a due feed.
_DELETE_FORGOTTEN_FEEDS = """
UNWIND $feeds AS id
MATCH (feed:CognitionFeed {id: id})
SET feed._lock = true REMOVE feed._lock
WITH feed WHERE NOT EXISTS { (feed)<-[:feeds]-() }
  AND (feed.id = $feed OR (feed.fingerprint IS NULL AND feed.dueAt IS NULL))
DELETE feed
"""
_RESET_FEED = """
MATCH (feed:CognitionFeed {id: $feed})
REMOVE feed.fingerprint, feed.holder, feed.leasedUntil, feed.lost
"""
_SET_RECEIVED_AT = "MATCH (chunk:CognitionChunk {id: $id}) SET chunk.receivedAt = $receivedAt"


async def forget_session(
    graph: Connection,
    session_id: str,
    filter_chunks: ChunkFilter,
    extract_links: LinkExtractor,
    *,
    dry_run: bool,
) -> DeletionResult:
    """Delete the session in one transaction, which ``dry_run`` rolls back."""

    async def delete_session(tx: AsyncTransaction) -> DeletionResult:
        await lock_session(tx, session_id)
        origin = await read_origin(tx, session_id)
        split_ids = await list_split_sessions(tx, session_id)
        recorded_traces = await _list_recorded_traces(tx, [session_id, *split_ids])
        erased = await erase_session(tx, session_id)
        session_ids = await _join_pending_traces(tx, schema.FEED_PREFIX + session_id, extract_links)
        received_counts, enclosing_sessions = await _erase_received(tx, session_id, filter_chunks)
        absent = await fetch_rows(tx, _FIND_ABSENT_TRACES, traces=recorded_traces)
        tombstones = [_to_tombstone_row(row[0], session_id, FilteredGroup()) for row in absent]
        await fetch_rows(tx, _WRITE_TOMBSTONES, tombstones=tombstones)
        aliases = await _remove_aliases(tx, session_ids - {session_id})
        for alias in aliases:
            await lock_session(tx, alias)
            erased += await remove_received_calls(tx, alias)
        for split_id in split_ids:
            await lock_session(tx, split_id)
            erased += await erase_session(tx, split_id)
            await fetch_rows(
                tx,
                _DELETE_FORGOTTEN_FEEDS,
                feeds=[schema.FEED_PREFIX + split_id],
                feed=schema.FEED_PREFIX + split_id,
            )
        if erased:
            erased += await erase_unused_nodes(tx)
        if dry_run:
            await tx.rollback()
        counts = NodeCounts(
            {f"{label} node": count for label, count in (erased + received_counts).items()}
        )
        return DeletionResult(origin, counts, enclosing_sessions, aliases + split_ids)

    return await graph.transact(delete_session)


async def _join_pending_traces(
    tx: AsyncTransaction, feed: str, extract_links: LinkExtractor
) -> set[str]:
    """Join unbuilt traces that belong to ``feed``. Return the session ids that its traces name."""

    async def iter_links(traces: Iterable[str]) -> AsyncIterator[GroupLinks]:
        sorted_traces = sorted(traces)
        for offset in range(0, len(sorted_traces), _TRACE_BATCH_SIZE):
            for (chunks,) in await fetch_rows(
                tx, _READ_TRACE_CHUNKS, traces=sorted_traces[offset : offset + _TRACE_BATCH_SIZE]
            ):
                yield extract_links(chunks)

    async def list_traces(statement: str) -> set[str]:
        records = await fetch_rows(tx, statement, feed=feed, rank=FOLLOWER_RANK)
        return set(sort_for_locking(trace for row in records for trace in row[0]))

    session_ids: set[str] = set()
    seen_traces: set[str] = set()
    pending_answers: set[AnswerLink] | None = None
    while traces := await list_traces(_LIST_FEED_TRACES) - seen_traces:
        seen_traces |= traces
        answers: set[AnswerLink] = set()
        async for links in iter_links(traces):
            answers |= links.answers
            session_ids |= links.session_ids
        if leading_keys := {answer.key for answer in answers if answer.session}:
            if pending_answers is None:
                pending_links = iter_links(await list_traces(_LIST_UNBUILT_TRACES) - seen_traces)
                pending_answers = {
                    answer async for links in pending_links for answer in links.answers
                }
            await store_answers(
                tx,
                answers | {answer for answer in pending_answers if answer.key in leading_keys},
                _IMMEDIATELY,
            )
    return session_ids


async def _remove_aliases(tx: AsyncTransaction, session_ids: set[str]) -> list[str]:
    """Delete the empty feeds of ``session_ids``. Return the ids that still need to be withdrawn."""
    pairs = [
        [schema.FEED_PREFIX + name, schema.make_marker_id(name)] for name in sorted(session_ids)
    ]
    aliases = []
    for feed, is_withdrawn in await fetch_rows(tx, _DELETE_ALIAS_FEEDS, feeds=pairs):
        origin = await read_origin(tx, name := feed.removeprefix(schema.FEED_PREFIX))
        if origin is Origin.INTAKE or (is_withdrawn and origin is Origin.NOBODY):
            aliases.append(name)
    return aliases


async def _erase_received(
    tx: AsyncTransaction, session_id: str, filter_chunks: ChunkFilter
) -> tuple[NodeCounts, set[str]]:
    feed = schema.FEED_PREFIX + session_id
    await fetch_rows(tx, _LOCK_TRACES, feed=feed)
    tombstones, remainders, feeds, enclosing_sessions = [], [], {feed}, set[str]()
    for trace, chunks, times, trace_feeds in await fetch_rows(tx, _READ_FEED_TRACES, feed=feed):
        filtered = filter_chunks(chunks) if chunks else FilteredGroup()
        enclosing_sessions |= filtered.owners
        if not filtered.owners:
            tombstones.append(_to_tombstone_row(trace, session_id, filtered))
            feeds.update(trace_feeds)
        if filtered.remainder:
            remainders.append((filtered.remainder, min(times)))
    traces = [tombstone["trace"] for tombstone in tombstones]
    ((trace_count, chunk_count),) = await fetch_rows(tx, _DELETE_TRACES, traces=traces)
    written = await fetch_rows(tx, _WRITE_TOMBSTONES, tombstones=tombstones)
    for remainder, received_at in remainders:
        await write_chunks(tx, [replace(remainder, filtered_at=written[0][0])], _IMMEDIATELY)
        await fetch_rows(tx, _SET_RECEIVED_AT, id=make_chunk_id(remainder), receivedAt=received_at)
    await fetch_rows(tx, _DELETE_FORGOTTEN_FEEDS, feeds=sorted(feeds), feed=feed)
    # If the feed remains, end its lease, so that a running build cannot write what it has read.
    await fetch_rows(tx, _RESET_FEED, feed=feed)
    return +NodeCounts(CognitionTrace=trace_count, CognitionChunk=chunk_count), enclosing_sessions


async def _list_recorded_traces(tx: AsyncTransaction, session_ids: list[str]) -> list[str]:
    """Return the ``make_trace_id`` of each trace that the sessions were built from."""
    traces: set[str] = set()
    markers = list(map(schema.make_marker_id, session_ids))
    for recorded, anchor in await fetch_rows(tx, _READ_RECORDED_TRACES, markers=markers):
        traces.update(recorded)
        # Release 0.2.0 recorded only the anchor's trace.
        if anchor:
            traces.add(make_trace_id(f"trace {anchor}"))
    return sorted(traces)


def _to_tombstone_row(trace: str, session_id: str, filtered: FilteredGroup) -> dict[str, object]:
    return {
        "trace": trace,
        "erased": sorted(map(hash_key, {session_id, *filtered.erased_keys})),
        "retained": sorted(map(hash_key, filtered.retained_keys)),
    }
