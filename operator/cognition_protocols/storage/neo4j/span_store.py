"""Stores received records, and links their traces to sessions.

    (:CognitionChunk)-[:chunkOf]->(:CognitionTrace)-[:feeds]->(:CognitionFeed)

A chunk holds the records of one trace from one request, and never changes. The cost of storing a
batch depends only on its size. A feed represents a session and holds the time at which its build is
due. A trace feeds every session that its best candidates name; the build decides which own a
part of it. After ``forget``, a trace's node remains as a tombstone, which rejects further chunks.

Writers lock traces before feeds, each in the order of their ids.

A trace that names no session joins the session that recorded the same model answer.

    (:CognitionTrace)<-[:leads {session}]-(:CognitionAnswer)-[:follows]->(:CognitionTrace)

Either side may be built first. Each stores its answers under their locks, so one of the two sees
both. A leader that names no session may itself follow another trace. When a leader moves, the build
of its new session stores its answers again, which moves its followers.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence

from neo4j import AsyncTransaction

from cognition_protocols.session.merging import ENVIRONMENT
from cognition_protocols.storage.model import (
    NO_CANDIDATE_RANK,
    AnswerLink,
    Chunk,
    Schedule,
    SplitState,
    Tombstone,
)
from cognition_protocols.storage.neo4j import schema
from cognition_protocols.storage.neo4j.connection import Connection, fetch_rows
from cognition_protocols.traces.environments import SEPARATOR, format_split_warning
from cognition_protocols.traces.fragments import FOLLOWER_RANK, Leader, resolve_leader_chains

_STORE_CHUNKS = """
UNWIND $chunks AS row
MERGE (trace:CognitionTrace {id: row.trace})
SET trace._lock = true REMOVE trace._lock
WITH row, trace, coalesce(trace.forgottenAt, 0) > row.filteredAt AS isRejected
WHERE isRejected OR NOT EXISTS { (:CognitionChunk {id: row.id}) }
FOREACH (_ IN CASE WHEN isRejected THEN [] ELSE [1] END |
  CREATE (:CognitionChunk {id: row.id, data: row.data, size: row.size, receivedAt: timestamp()})
    -[:chunkOf]->(trace))
RETURN row.trace, trace.rank, [(trace)-[:feeds]->(feed) | feed.id],
  CASE WHEN isRejected THEN [trace.forgottenAt, trace.erasedHashes, trace.retainedHashes] END
"""

_SCHEDULE_BUILDS = """
UNWIND $feeds AS id
MERGE (feed:CognitionFeed {id: id})
SET feed.revision = coalesce(feed.revision, 0) + 1
SET feed.quietAt = timestamp() + $quiet,
  feed.pendingSince = coalesce(feed.pendingSince, timestamp())
SET feed.dueAt =
  CASE WHEN feed.quietAt < feed.pendingSince + $maxDelay
  THEN feed.quietAt ELSE feed.pendingSince + $maxDelay END
"""

_LINK_TRACES = """
UNWIND $links AS row
MATCH (trace:CognitionTrace {id: row.trace})
SET trace.rank = row.rank
FOREACH (link IN [(trace)-[link:feeds]->() WHERE row.outranks | link] | DELETE link)
WITH row, trace
UNWIND row.feeds AS id
MATCH (feed:CognitionFeed {id: id})
CREATE (trace)-[:feeds]->(feed)
"""

# Rebuilds from their chunks the received sessions that `load` of release 0.2.0 replaced.
_RESCHEDULE_OVERWRITTEN = """
MATCH (marker:CognitionLoad)
WHERE marker.receivedAt IS NULL AND marker.refusal IS NULL AND marker.expiredSource IS NULL
MATCH (marker)-[:loadOf]->(session)
MATCH (feed:CognitionFeed {id: $prefix + session.id})
WHERE feed.fingerprint IS NOT NULL AND coalesce(feed.expired, marker.expired) IS NULL
SET feed.fingerprint = null, feed.dueAt = coalesce(feed.dueAt, timestamp())
"""

_SUM_CHUNK_SIZES = """
MATCH (feed:CognitionFeed {id: $feed})
RETURN reduce(
  total = 0,
  size IN [(feed)<-[:feeds]-()<-[:chunkOf]-(chunk) | chunk.size] | total + coalesce(size, 0)
)
"""

_READ_CHUNKS = """
MATCH (feed:CognitionFeed {id: $feed})
UNWIND [(feed)<-[:feeds]-()<-[:chunkOf]-(chunk) | chunk] AS chunk
RETURN chunk.data, chunk.receivedAt
"""


async def warm_up(graph: Connection) -> None:
    """Have Neo4j plan the write statements, and reschedule sessions that 0.2.0 overwrote."""
    for statement in (_STORE_CHUNKS, _SCHEDULE_BUILDS, _LINK_TRACES):
        await graph.query(statement, chunks=[], feeds=[], links=[], quiet=0, maxDelay=0)
    await graph.query(_RESCHEDULE_OVERWRITTEN, prefix=schema.FEED_PREFIX)


async def store_chunks(
    graph: Connection, chunks: Sequence[Chunk], schedule: Schedule
) -> list[tuple[Chunk, Tombstone]]:
    """Store chunks of distinct groups in one transaction. Return those that a tombstone rejects."""
    return await graph.transact(lambda tx: write_chunks(tx, chunks, schedule))


async def write_chunks(
    tx: AsyncTransaction, chunks: Sequence[Chunk], schedule: Schedule
) -> list[tuple[Chunk, Tombstone]]:
    by_trace = {make_trace_id(chunk.group): chunk for chunk in chunks}
    chunk_rows = [
        {
            "trace": trace,
            "id": make_chunk_id(chunk),
            "data": chunk.data,
            "size": chunk.size,
            "filteredAt": chunk.filtered_at,
        }
        for trace, chunk in sorted(by_trace.items())
    ]
    changed_feeds: set[str] = set()
    links = []
    rejected = []
    for trace, rank, feeds, tombstone in await fetch_rows(tx, _STORE_CHUNKS, chunks=chunk_rows):
        chunk, rank = by_trace[trace], NO_CANDIDATE_RANK if rank is None else rank
        if tombstone:
            rejected.append((chunk, Tombstone(*tombstone)))
            continue
        # A feed that loses the trace has changed too.
        changed_feeds.update(feeds)
        candidate_feeds = {schema.FEED_PREFIX + session for session in chunk.sessions}
        outranks = chunk.rank < rank
        if chunk.rank <= rank and (
            new_feeds := candidate_feeds if outranks else candidate_feeds.difference(feeds)
        ):
            changed_feeds |= new_feeds
            links.append(
                {"trace": trace, "rank": chunk.rank, "outranks": outranks, "feeds": [*new_feeds]}
            )
    await schedule_builds(tx, changed_feeds, schedule)
    await link_traces(tx, links)
    return rejected


async def link_traces(tx: AsyncTransaction, links: Sequence[Mapping[str, object]]) -> None:
    if links:
        await fetch_rows(tx, _LINK_TRACES, links=links)


def sort_for_locking(node_ids: Iterable[str | None]) -> list[str]:
    """Sort ``node_ids`` into lock order, without the None of a concurrently deleted node."""
    return sorted(set(filter(None, node_ids)))


def make_trace_id(group: str) -> str:
    return schema.make_node_id("cognitiontrace", group)


def make_chunk_id(chunk: Chunk) -> str:
    return schema.make_node_id("cognitionchunk", chunk.group, chunk.digest)


async def schedule_builds(tx: AsyncTransaction, feeds: Iterable[str], schedule: Schedule) -> None:
    if sorted_feeds := sort_for_locking(feeds):
        await fetch_rows(
            tx, _SCHEDULE_BUILDS, feeds=sorted_feeds, **to_schedule_parameters(schedule)
        )


def to_schedule_parameters(schedule: Schedule) -> dict[str, int]:
    return {
        "quiet": int(schedule.quiet_seconds * 1000),
        "maxDelay": int(schedule.max_delay_seconds * 1000),
    }


async def get_received_size(graph: Connection, session_id: str) -> int:
    """Return the uncompressed size of the chunks that feed the session."""
    return sum(
        row[0] for row in await graph.query(_SUM_CHUNK_SIZES, feed=schema.FEED_PREFIX + session_id)
    )


async def read_chunks(graph: Connection, session_id: str) -> tuple[list[bytes], int | None]:
    """Return the data of the chunks that feed the session, and when the oldest arrived."""
    # A chunk that expires during the read has null properties.
    records = [
        row
        for row in await graph.query(_READ_CHUNKS, feed=schema.FEED_PREFIX + session_id)
        if all(row)
    ]
    return [row[0] for row in records], min((row[1] for row in records), default=None)


_STORE_ANSWERS = """
UNWIND $answers AS row
MATCH (trace:CognitionTrace {id: row.trace}) WHERE trace.rank IS NOT NULL
MERGE (answer:CognitionAnswer {id: row.id})
SET answer._lock = true REMOVE answer._lock
FOREACH (_ IN CASE WHEN row.leads THEN [1] ELSE [] END |
  MERGE (answer)-[edge:leads]->(trace)
  // A replica that read the trace before it was named may be the last to write.
  FOREACH (_ IN CASE WHEN edge.rank < row.rank THEN [] ELSE [1] END |
    SET edge.session = row.session, edge.rank = row.rank))
FOREACH (_ IN CASE WHEN row.leads THEN [] ELSE [1] END | MERGE (answer)-[:follows]->(trace))
WITH DISTINCT answer WHERE EXISTS { (answer)-[:leads]->() }
UNWIND [(answer)-[:follows]->(follower) | follower.id] AS id
RETURN DISTINCT id ORDER BY id
"""

_LOCK_UNNAMED = """
UNWIND $traces AS id
MATCH (trace:CognitionTrace {id: id})
SET trace._lock = true REMOVE trace._lock
WITH trace WHERE trace.rank >= $rank
RETURN trace.id, [(trace)-[:feeds]->(feed) | feed.id]
"""

_READ_LEADERS = """
UNWIND $traces AS id
MATCH (trace:CognitionTrace {id: id})
RETURN trace.id, [(trace)<-[:follows]-()-[edge:leads]->(leader) |
  [edge.session, CASE WHEN leader.rank >= $rank THEN leader.id ELSE '' END]]
"""

#: Deletes the answers of ``trace`` that no other trace has. Run it before deleting the trace.
DELETE_ANSWERS = """
CALL (trace) {
  UNWIND [(trace)<-[edge:leads|follows]-() | edge] AS edge
  WITH edge, startNode(edge) AS answer
  DELETE edge
  WITH DISTINCT answer WHERE NOT EXISTS { (answer)--() }
  DELETE answer
}
"""


async def join_traces(
    graph: Connection, session_id: str, answers: Collection[AnswerLink], schedule: Schedule
) -> bool:
    """Store ``answers``. Return whether the session gained or lost a trace, and so is due again."""
    if not answers:
        return False
    return schema.FEED_PREFIX + session_id in await graph.transact(
        lambda tx: store_answers(tx, answers, schedule)
    )


async def store_answers(
    tx: AsyncTransaction, answers: Collection[AnswerLink], schedule: Schedule
) -> set[str]:
    """Store ``answers``, move their followers, and return the feeds that gained or lost a trace."""
    answer_rows = [
        {
            "id": schema.make_node_id("cognitionanswer", key),
            "trace": make_trace_id(group),
            "leads": bool(session),
            "session": session,
            "rank": rank,
        }
        for key, group, rank, session in sorted(answers)
    ]
    if not (
        followers := [row[0] for row in await fetch_rows(tx, _STORE_ANSWERS, answers=answer_rows)]
    ):
        return set()
    unnamed = await fetch_rows(tx, _LOCK_UNNAMED, traces=followers, rank=FOLLOWER_RANK)
    root_sessions = resolve_leader_chains(await _find_leaders(tx, {trace for trace, _ in unnamed}))
    changed_feeds: set[str] = set()
    links = []
    for trace, feeds in unnamed:
        # Its leader may have expired just now.
        if trace not in root_sessions:
            continue
        new_feeds = [schema.FEED_PREFIX + root_sessions[trace]]
        # It may also feed one environment of that session.
        if [feed for feed in feeds if not feed.startswith(new_feeds[0] + SEPARATOR)] != new_feeds:
            changed_feeds.update(feeds, new_feeds)
            links.append(
                {"trace": trace, "rank": FOLLOWER_RANK, "outranks": True, "feeds": new_feeds}
            )
    await schedule_builds(tx, changed_feeds, schedule)
    await link_traces(tx, links)
    return changed_feeds


async def _find_leaders(tx: AsyncTransaction, traces: set[str]) -> dict[str, Leader]:
    """Return the leader of each of ``traces``, and transitively of each leader."""
    leader_by_trace: dict[str, Leader] = {}
    visited = {""}
    while traces := traces - visited:
        visited |= traces
        records = await fetch_rows(tx, _READ_LEADERS, traces=sorted(traces), rank=FOLLOWER_RANK)
        new_leaders = {trace: Leader(*min(leaders)) for trace, leaders in records if leaders}
        leader_by_trace |= new_leaders
        traces = {leader.group for leader in new_leaders.values()}
    return leader_by_trace


_READ_SPLIT_STATE = """
MATCH (feed:CognitionFeed {id: $feed})
OPTIONAL MATCH (marker:CognitionLoad {id: $marker})
  WHERE feed.expired OR marker.receivedAt IS NULL
    OR marker.loadedSource IS NOT NULL OR marker.expiredSource IS NOT NULL
RETURN feed.splitInto IS NOT NULL,
  coalesce(head([(marker)-[label:givesLabel]->() WHERE label.key = $key | label.value]), '')
"""
_LOCK_UNLINKED = """
UNWIND $links AS row
MATCH (trace:CognitionTrace {id: row[0]})
SET trace._lock = true REMOVE trace._lock
WITH row, trace, [(trace)-[:feeds]->(feed) | feed.id] AS feeds
WHERE $feed IN feeds AND NOT row[1] IN feeds
RETURN trace.id, trace.rank, row[1]
"""
_RECORD_SPLIT = """
MATCH (feed:CognitionFeed {id: $feed})
SET feed.splitInto = [id IN coalesce(feed.splitInto, []) WHERE NOT id IN $sessions] + $sessions
"""
# Loaded and expired sessions have no feed. The warning distinguishes them from sessions whose own
# id contains the separator.
_LIST_SPLIT_SESSIONS = """
MATCH (feed:CognitionFeed {id: $feed}) UNWIND feed.splitInto AS id RETURN id
UNION
MATCH (session:Session)<-[:loadOf]-(marker) WHERE session.id STARTS WITH $prefix
  AND ($warning IN marker.warnings
    OR EXISTS { (session)<-[:detectionOf]-(own) WHERE own.result CONTAINS $encodedWarning })
RETURN session.id AS id
"""


async def read_split_state(graph: Connection, session_id: str) -> SplitState:
    records = await graph.query(
        _READ_SPLIT_STATE,
        feed=schema.FEED_PREFIX + session_id,
        marker=schema.make_marker_id(session_id),
        key=ENVIRONMENT,
    )
    return SplitState(*records[0]) if records else SplitState()


async def link_environments(
    graph: Connection, session_id: str, groups_by_session: Mapping[str, Collection[str]]
) -> None:
    """Link each group of ``session_id`` to its qualified session, and schedule its build.

    The groups also keep feeding ``session_id``, whose builds assign each new trace to an
    environment.
    """
    feed = schema.FEED_PREFIX + session_id
    links = sorted(
        [make_trace_id(group), schema.FEED_PREFIX + qualified_id]
        for qualified_id, groups in groups_by_session.items()
        for group in groups
    )

    async def write_links(tx: AsyncTransaction) -> None:
        unlinked = await fetch_rows(tx, _LOCK_UNLINKED, links=links, feed=feed)
        await fetch_rows(tx, _RECORD_SPLIT, feed=feed, sessions=sorted(groups_by_session))
        await schedule_builds(tx, (row[2] for row in unlinked), Schedule(0, 0))
        await link_traces(
            tx,
            [
                {"trace": trace, "rank": rank, "outranks": False, "feeds": [target]}
                for trace, rank, target in unlinked
            ],
        )

    await graph.transact(write_links)


async def list_split_sessions(tx: AsyncTransaction, session_id: str) -> list[str]:
    warning = format_split_warning(session_id)
    records = await fetch_rows(
        tx,
        _LIST_SPLIT_SESSIONS,
        feed=schema.FEED_PREFIX + session_id,
        prefix=session_id + SEPARATOR,
        warning=warning,
        encodedWarning=json.dumps(warning, ensure_ascii=False),
    )
    return sorted(row[0] for row in records)
