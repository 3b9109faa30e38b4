"""Writes a session's annotations to its ``CognitionAnnotation`` node."""

from neo4j import AsyncTransaction

from cognition_protocols.storage.annotations import Annotations
from cognition_protocols.storage.neo4j import schema
from cognition_protocols.storage.neo4j.connection import Connection, fetch_rows
from cognition_protocols.storage.neo4j.result_writer import LOCK_SESSION
from cognition_protocols.storage.neo4j.session_reader import make_not_found_error

_LOCK_AND_READ = LOCK_SESSION + "RETURN head([(session)<-[:annotationOf]-(own) | own.annotations])"

# The platform may have several Session nodes with one id, and a reader may choose any of them.
_WRITE_ANNOTATIONS = """
MERGE (own:CognitionAnnotation {id: $id})
SET own.annotations = $annotations, own.labelKeys = $keys, own.reportedAt = datetime(),
  own.revision = coalesce(own.revision, 0) + 1
FOREACH (old IN [(own)-[old:givesLabel]->() | old] | DELETE old)
WITH own
MATCH (session:Session {id: $session})
MERGE (own)-[:annotationOf]->(session)
FOREACH (pair IN $labels | CREATE (own)-[:givesLabel {key: pair[0], value: pair[1]}]->(session))
"""


async def annotate_session(graph: Connection, session_id: str, update: Annotations) -> Annotations:
    async def write_annotations(tx: AsyncTransaction) -> Annotations:
        rows = await fetch_rows(tx, _LOCK_AND_READ, session=session_id)
        if not rows:
            raise make_not_found_error(session_id)
        merged = Annotations.model_validate_json(rows[0][0] or "{}").merge(update)
        await fetch_rows(
            tx,
            _WRITE_ANNOTATIONS,
            id=schema.make_annotation_id(session_id),
            session=session_id,
            annotations=merged.model_dump_json(),
            keys=list(merged.labels),
            labels=list(merged.override_labels({}).items()),
        )
        return merged

    return await graph.transact(write_annotations)
