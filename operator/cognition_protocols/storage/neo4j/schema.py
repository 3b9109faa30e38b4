"""The graph's node ids, indexes and constraints, and the merging of duplicates that violate them.

The platform's id formulas are a contract: its worker and ours update the same nodes.

Earlier releases stored shared nodes without unique keys. The platform makes these keys unique, and
its ingestion fails while a key has a duplicate.
"""

import hashlib
import logging
from collections.abc import Iterable
from typing import NamedTuple

from neo4j import AsyncSession
from neo4j.exceptions import AuthError, ClientError, DatabaseError, TransientError
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_random_exponential


def _make_platform_id(label: str, *parts: str) -> str:
    digest = hashlib.sha1("\x1f".join(parts).encode(), usedforsecurity=False).hexdigest()
    return f"{label}:{digest[:12]}"


def make_report_id(session_id: str) -> str:
    return _make_platform_id("cognitionprotocolreport", session_id)


def make_execution_report_id(protocol: str, session_id: str) -> str:
    return _make_platform_id("cognitionprotocolexecutionreport", protocol, session_id)


def make_metric_id(provider: str, name: str) -> str:
    return _make_platform_id("metric", provider, name)


def make_metric_result_id(metric_id: str, execution_report_id: str) -> str:
    return _make_platform_id("metricresult", metric_id, execution_report_id)


def make_node_id(kind: str, *parts: str) -> str:
    """Return the id of a node that only we write. Its longer hash makes collisions negligible."""
    digest = hashlib.sha256("\x1f".join(parts).encode()).hexdigest()
    return f"{kind}:{digest[:32]}"


def make_detection_id(session_id: str) -> str:
    return make_node_id("cognitiondetection", session_id)


def make_evaluation_id(protocol: str, session_id: str) -> str:
    return make_node_id("cognitionevaluation", protocol, session_id)


def make_annotation_id(session_id: str) -> str:
    return make_node_id("cognitionannotation", session_id)


def make_marker_id(session_id: str) -> str:
    return make_node_id("cognitionload", session_id)


#: The prefix of a feed's id. The session id follows unhashed, so that Cypher can compute the id.
FEED_PREFIX = "cognitionfeed:"
#: The prefix of the id of every node that ``load`` writes beneath a Session.
LOADED_PREFIX = "loaded"
#: The suffix of the id of a placeholder AgentCall, which owns calls that had no agent call.
PLACEHOLDER_SUFFIX = ":stand-in"


def to_marker_id(feed: str) -> str:
    return make_marker_id(feed.removeprefix(FEED_PREFIX))


def make_call_id(prefix: str, kind: str, index: int) -> str:
    """Return the id of the ``index``-th call of ``kind``. Ids sort in the order of the calls."""
    return f"{prefix}:{kind}:{index:09}"


class SharedLabel(NamedTuple):
    """A label whose nodes all sessions share, whether the platform or we wrote them."""

    label: str
    key: str
    edge: str


SHARED_LABELS = (
    SharedLabel("MAS", "id", "executesSession"),
    SharedLabel("Agent", "id", "executesAgent"),
    SharedLabel("LLM", "name", "executesLLM"),
    SharedLabel("Tool", "id", "executesTool"),
)

# Copy the provider to each call's edge, since one LLM node represents all providers of a model.
_COPY_PROVIDERS = """
MATCH (model:LLM) WHERE model.id STARTS WITH $prefix
MATCH (model)<-[edge:executesLLM]-() WHERE edge.provider IS NULL
CALL (model, edge) { SET edge.provider = model.provider } IN TRANSACTIONS
"""

# The platform's node sorts first, and so is kept.
_MATCH_DUPLICATES = """
MATCH (node:{label}) WHERE node.{key} IS NOT NULL
WITH node ORDER BY node.id STARTS WITH $prefix, elementId(node)
WITH node.{key} AS key, collect(node) AS nodes
UNWIND nodes[1..] AS duplicate
WITH nodes[0] AS original, duplicate
"""
_MOVE_EDGES = """
WHERE duplicate.id STARTS WITH $prefix
MATCH (duplicate)<-[edge:{edge}]-(source)
CALL (source, edge, original) {{
  MERGE (source)-[moved:{edge}]->(original)
  SET moved += properties(edge)
  DELETE edge
}} IN TRANSACTIONS
"""
_DELETE_DUPLICATES = """
WHERE duplicate.id STARTS WITH $prefix AND NOT EXISTS {{ (duplicate)--() }}
DELETE duplicate
"""
_COUNT_DUPLICATES = "RETURN count(duplicate)"


async def merge_duplicates(session: AsyncSession, shared: SharedLabel) -> int:
    """Merge the duplicates that we wrote, and return how many others remain. Safe to interrupt."""

    async def run_statement(statement: str) -> list[int]:
        return await (await session.run(statement, prefix=LOADED_PREFIX)).value()

    if await run_statement(f"MATCH (node:{shared.label}) RETURN count(node)") == [0]:
        return 0
    if shared.label == "LLM":
        await run_statement(_COPY_PROVIDERS)
    for step in (_MOVE_EDGES, _DELETE_DUPLICATES):
        await run_statement((_MATCH_DUPLICATES + step).format(**shared._asdict()))
    return (
        await run_statement((_MATCH_DUPLICATES + _COUNT_DUPLICATES).format(**shared._asdict()))
    )[0]


logger = logging.getLogger(__name__)

#: Labels that we merge on. Without a constraint, concurrent merges make duplicates.
UNIQUE_LABELS = (
    "CognitionProtocolReport",
    "CognitionProtocolExecutionReport",
    "Metric",
    "MetricResult",
    "CognitionDetection",
    "CognitionEvaluation",
    "CognitionAnnotation",
    "CognitionLoad",
    "CognitionFeed",
    "CognitionTrace",
    "CognitionChunk",
    "CognitionAnswer",
)
#: Labels that get the platform's own plain index on ``id``, which it replaces with a constraint.
INDEXED_LABELS = ("Session",)
#: The indexed time property of each label, for the intake's queues and for filters.
TIME_INDEXES = {
    "CognitionFeed": "dueAt",
    "CognitionChunk": "receivedAt",
    "CognitionLoad": "receivedAt",
    "CognitionEvaluation": "sendAt",
    "Session": "startTime",
}

_LIST_INDEXES = """
SHOW INDEXES YIELD labelsOrTypes, properties, type, entityType, owningConstraint
WHERE type = 'RANGE' AND (size(properties) = 1 OR entityType = 'RELATIONSHIP')
RETURN labelsOrTypes[0] AS label, properties[0] AS key, owningConstraint IS NOT NULL AS unique
"""
_CREATE_CONSTRAINT = """
CREATE CONSTRAINT {name}_{key}_unique IF NOT EXISTS FOR (n:{label}) REQUIRE n.{key} IS UNIQUE
"""
_DROP_INDEX = "DROP INDEX {name}_id IF EXISTS"
_CREATE_INDEX = "CREATE INDEX {name}_{key} IF NOT EXISTS FOR (n:{label}) ON (n.{key})"
_CREATE_LABEL_INDEX = "CREATE INDEX {name} IF NOT EXISTS FOR ()-[r:{label}]-() ON (r.key, r.value)"


async def ensure_schema(session: AsyncSession) -> None:
    """Create what is missing. If Neo4j refuses, log a warning: queries still work, but slowly."""
    try:
        result = await session.run(_LIST_INDEXES)
        existing = {(row["label"], row["key"]): row["unique"] async for row in result}
    except AuthError:
        raise
    except ClientError as error:
        if error.code != "Neo.ClientError.Security.Forbidden":
            raise
        logger.warning(
            "no permission to list Neo4j's indexes, so none are created: %s", error.message
        )
        return
    unconstrained = [(label, "id") for label in UNIQUE_LABELS if not existing.get((label, "id"))]
    failed_keys = await _run_for_each_key(
        session, _CREATE_CONSTRAINT, unconstrained, "concurrent analyses may create duplicate nodes"
    )
    for shared in SHARED_LABELS:
        index = (shared.label, shared.key)
        if existing.get(index) or await _constrain_shared(session, shared, index in existing):
            continue
        # The platform drops a plain index on `id` only. One on `name` would block it.
        if shared.key == "id":
            failed_keys.append(index)
    required = [*((label, "id") for label in INDEXED_LABELS), *failed_keys, *TIME_INDEXES.items()]
    unindexed = [index for index in required if index not in existing]
    await _run_for_each_key(session, _CREATE_INDEX, unindexed, "lookups will scan")
    if (edge_index := ("givesLabel", "key")) not in existing:
        await _run_for_each_key(
            session, _CREATE_LABEL_INDEX, [edge_index], "label filters will scan all nodes"
        )


async def _constrain_shared(session: AsyncSession, shared: SharedLabel, has_index: bool) -> bool:
    """Create the platform's constraint as it would, and return whether that succeeded."""
    consequence = "concurrent loads may create duplicate nodes"
    try:
        duplicate_count = await merge_duplicates(session, shared)
    except (ClientError, DatabaseError) as error:
        if error.code == "Neo.ClientError.Statement.EntityNotFound":
            raise  # Another process is merging them too, and the caller retries.
        _log_index_failure(shared.label, shared.key, consequence, str(error.message))
        return False
    if duplicate_count:
        cause = f"{duplicate_count} duplicates that we did not write remain"
        _log_index_failure(shared.label, shared.key, consequence, cause)
        return False
    keys = [(shared.label, shared.key)]
    if has_index and await _run_for_each_key(session, _DROP_INDEX, keys, consequence):
        return False
    return not await _run_for_each_key(session, _CREATE_CONSTRAINT, keys, consequence)


async def _run_for_each_key(
    session: AsyncSession, statement: str, keys: Iterable[tuple[str, str]], consequence: str
) -> list[tuple[str, str]]:
    """Run ``statement`` for each label and property in ``keys``. Return those that failed."""
    failed_keys = []
    for label, key in keys:
        try:
            formatted = statement.format(name=label.lower(), label=label, key=key)
            await _run_schema_statement(session, formatted)
        except (ClientError, DatabaseError) as error:
            # Another process has just created the same index or constraint.
            if error.code == "Neo.ClientError.Schema.EquivalentSchemaRuleAlreadyExists":
                continue
            failed_keys.append((label, key))
            _log_index_failure(label, key, consequence, str(error.message))
    return failed_keys


# Processes that start together deadlock on a label, and the loser must wait for the winner's index.
@retry(
    retry=retry_if_exception_type(TransientError),
    stop=stop_after_attempt(6),
    wait=wait_random_exponential(0.2),
    reraise=True,
)
async def _run_schema_statement(session: AsyncSession, statement: str) -> None:
    await (await session.run(statement)).consume()


def _log_index_failure(label: str, key: str, consequence: str, cause: str) -> None:
    cause = " ".join(cause.split())
    logger.warning("cannot index %s by %s, so %s: %s", label, key, consequence, cause)
