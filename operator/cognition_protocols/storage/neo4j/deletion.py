"""Deletes our nodes of a session. The nodes that the platform wrote are never deleted.

The platform's retention deletes a Session and its calls, but none of our nodes, which quote those
calls. These orphans are deleted here too, by any number of processes concurrently.
"""

import asyncio
import json
import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from neo4j import AsyncTransaction

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.storage.model import Origin
from cognition_protocols.storage.neo4j import schema
from cognition_protocols.storage.neo4j.connection import Connection, fetch_rows

#: The number of nodes by label.
NodeCounts = Counter[str]

_LOCK_MARKER = """
MERGE (marker:CognitionLoad {id: $marker})
SET marker._lock = true REMOVE marker._lock
"""

_READ_ORIGIN = """
MATCH (session:Session {id: $session})
WITH session, head([(session)<-[:loadOf]-(marker) | marker]) AS marker
RETURN marker IS NOT NULL
  AND NOT EXISTS { (session)-[:hasMASCall]->(call) WHERE NOT call.id STARTS WITH $prefix },
  marker.receivedAt IS NOT NULL
"""

# The following fragments end by binding ``node`` to the nodes to delete. They lock the Session, as
# the writers of results do.
_LOCK_SESSION = """
MATCH (session:Session {id: $session})
SET session._lock = true REMOVE session._lock
WITH session
"""
_SELECT_CALLS = """
UNWIND [
  (session)-[:hasMASCall|hasAgentCall|hasLLMCall|hasToolCall|hasInitialState|hasFinalState*..4]
  ->(node) WHERE node.id STARTS WITH $prefix | node
] AS node
"""
_SELECT_RESULTS = """
UNWIND [(session)<-[:reportsOn|detectionOf|evaluationOf|annotationOf]-(own)
  WHERE any(label IN labels(own) WHERE label IN [
    'CognitionProtocolReport', 'CognitionProtocolExecutionReport',
    'CognitionDetection', 'CognitionEvaluation', 'CognitionAnnotation'
  ]) | own] AS own
UNWIND [own] + [(own)<-[:measures]-(result) WHERE 'MetricResult' IN labels(result) | result] AS node
"""
_SELECT_SESSION = "WITH session AS node\n"
_SELECT_MARKER = "MATCH (node:CognitionLoad {id: $marker})\n"

_DELETE_SELECTED = """
WITH DISTINCT node
WITH node, labels(node)[0] AS label,
  [(node)-[:executesAgent|executesLLM|executesTool|executesSession|ofMetricType]->(shared) |
    elementId(shared)] AS shared
DETACH DELETE node
RETURN label, count(*), collect(DISTINCT shared)
"""

# A node that seems unused is locked and checked again. An LLM node may be the platform's, even if
# only loaded calls used it.
_DELETE_UNUSED = f"""
UNWIND $shared AS id
MATCH (node) WHERE elementId(node) = id AND NOT EXISTS {{ (node)--() }}
SET node._lock = true REMOVE node._lock
WITH node, labels(node)[0] AS label WHERE NOT EXISTS {{ (node)--() }}
  AND (label <> 'LLM' OR node.id STARTS WITH '{schema.LOADED_PREFIX}:')
DELETE node
RETURN label
"""

_FIND_UNUSED = """
MATCH (node:Agent|LLM|Tool) WHERE node.id STARTS WITH $ours AND NOT EXISTS { (node)--() }
RETURN elementId(node) AS id ORDER BY id
"""


async def read_origin(tx: AsyncTransaction, session_id: str) -> Origin:
    records = await fetch_rows(tx, _READ_ORIGIN, **_to_session_parameters(session_id))
    if not records:
        return Origin.NOBODY
    if not all(is_ours for is_ours, _ in records):
        return Origin.PLATFORM
    return Origin.INTAKE if records[0][1] else Origin.LOAD


async def lock_session(tx: AsyncTransaction, session_id: str) -> None:
    """Lock the session's marker, creating it if needed. The caller must then write or erase it."""
    await fetch_rows(tx, _LOCK_MARKER, **_to_session_parameters(session_id))


async def erase_calls(tx: AsyncTransaction, session_id: str) -> NodeCounts:
    """Delete the calls and content that we wrote, and keep the Session and its reports."""
    return await _delete_nodes(tx, session_id, _LOCK_SESSION + _SELECT_CALLS)


async def erase_session(tx: AsyncTransaction, session_id: str) -> NodeCounts:
    """Delete the results, the calls that we wrote, and the Session unless the platform wrote it."""
    is_ours = await read_origin(tx, session_id) is not Origin.PLATFORM
    parts = (
        (_SELECT_RESULTS, _SELECT_CALLS, _SELECT_SESSION)
        if is_ours
        else (_SELECT_RESULTS, _SELECT_CALLS)
    )
    counts = await _delete_nodes(tx, session_id, *(_LOCK_SESSION + part for part in parts))
    # The marker is not counted, because ``lock_session`` may have just created it.
    await _delete_nodes(tx, session_id, _SELECT_MARKER)
    return counts


async def erase_unused_nodes(tx: AsyncTransaction) -> NodeCounts:
    """Delete our Agent, LLM and Tool nodes that no call uses any more."""
    shared_ids = [
        row[0] for row in await fetch_rows(tx, _FIND_UNUSED, ours=f"{schema.LOADED_PREFIX}:")
    ]
    return NodeCounts(row[0] for row in await fetch_rows(tx, _DELETE_UNUSED, shared=shared_ids))


async def _delete_nodes(tx: AsyncTransaction, session_id: str, *selections: str) -> NodeCounts:
    """Delete the nodes that ``selections`` bind, and then the shared nodes that only they used."""
    counts = NodeCounts()
    shared_ids: set[str] = set()
    for selection in selections:
        for label, count, used_ids in await fetch_rows(
            tx, selection + _DELETE_SELECTED, **_to_session_parameters(session_id)
        ):
            counts[label] += count
            shared_ids.update(*used_ids)
    if shared_ids:
        counts.update(
            row[0] for row in await fetch_rows(tx, _DELETE_UNUSED, shared=sorted(shared_ids))
        )
    return counts


def _to_session_parameters(session_id: str) -> dict[str, str]:
    return {
        "session": session_id,
        "marker": schema.make_marker_id(session_id),
        "prefix": schema.make_node_id(schema.LOADED_PREFIX, session_id),
    }


logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 600
_BATCH_SIZE = 200
#: Each of our labels, and the edge to its Session, which is written in the same transaction.
_SESSION_EDGES = {
    "CognitionDetection": "detectionOf",
    "CognitionEvaluation": "evaluationOf",
    "CognitionAnnotation": "annotationOf",
    "CognitionLoad": "loadOf",
}

# The edge is checked again under the lock, because the session may have been written again.
_DELETE_ORPHANS = """
MATCH (own:{label}) WHERE NOT EXISTS {{ (own)-[:{edge}]->() }}
WITH own LIMIT $count
SET own._lock = true REMOVE own._lock
WITH own, own.result AS result WHERE NOT EXISTS {{ (own)-[:{edge}]->() }}
DETACH DELETE own
RETURN result
"""

_DELETE_ORPHAN_REPORTS = """
UNWIND $ids AS id
MATCH (report:{label} {{id: id}})
SET report._lock = true REMOVE report._lock
WITH report WHERE NOT EXISTS {{ (report)-[:reportsOn]->() }}
WITH report, report.sessionId AS session, coalesce(report.protocolsActivated, []) AS protocols
FOREACH (result IN [(report)<-[:measures]-(n) WHERE 'MetricResult' IN labels(n) | n] |
  DETACH DELETE result)
DETACH DELETE report
RETURN session, protocols
"""


@asynccontextmanager
async def collect_orphans(
    graph: Connection, after: asyncio.Event | None = None
) -> AsyncIterator[None]:
    """Run ``delete_orphans`` in the background, at intervals, until the block ends.

    The first run starts at once, or when ``after`` is set.
    """
    task = asyncio.create_task(_delete_orphans_periodically(graph, after))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def delete_orphans(graph: Connection) -> None:
    """Delete our nodes whose Session is gone. Reports of sessions that we never analysed stay."""
    for label in _SESSION_EDGES:
        while count := await graph.transact(partial(_delete_orphan_batch, label=label)):
            logger.info("deleted %d %s nodes whose Session is gone", count, label)


async def _delete_orphans_periodically(graph: Connection, after: asyncio.Event | None) -> None:
    if after:
        await after.wait()
    while True:
        try:
            await delete_orphans(graph)
        except DependencyError as error:
            logger.warning("cannot remove the results of deleted sessions yet: %s", error)
        await asyncio.sleep(_INTERVAL_SECONDS)


async def _delete_orphan_batch(tx: AsyncTransaction, label: str) -> int:
    deleted = await fetch_rows(
        tx, _DELETE_ORPHANS.format(label=label, edge=_SESSION_EDGES[label]), count=_BATCH_SIZE
    )
    if deleted and label == "CognitionDetection":
        reports = await fetch_rows(
            tx,
            _DELETE_ORPHAN_REPORTS.format(label="CognitionProtocolReport"),
            ids=[
                schema.make_report_id(json.loads(result)["sessionId"])
                for (result,) in deleted
                if result
            ],
        )
        await fetch_rows(
            tx,
            _DELETE_ORPHAN_REPORTS.format(label="CognitionProtocolExecutionReport"),
            ids=[
                schema.make_execution_report_id(protocol, session_id)
                for session_id, protocols in reports
                for protocol in protocols
            ],
        )
    return len(deleted)
