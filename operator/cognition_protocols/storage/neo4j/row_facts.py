"""Reads and upgrades ``rowFacts``, which a detection and each evaluation hold beside their result.

Like that result, facts count only if they are as new as the platform's report. A session's version
is a sum of its reports' times, so the times of our own nodes must add up to it. That is a third of
the cost of comparing the nodes in Cypher.
"""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from itertools import batched, chain
from typing import Any

from cognition_protocols.base.masking import MaskingSettings
from cognition_protocols.results.row_facts import RowFacts, decode_row_facts
from cognition_protocols.storage.annotations import Annotations
from cognition_protocols.storage.neo4j.connection import Connection
from cognition_protocols.storage.neo4j.versions import RESULT_VERSION

# The server runs each statement on one core, so a read is split into concurrent ones.
_READ_BATCH_SIZE = 500
# The report has the time of the detection, as has the run of each protocol without an evaluator.
# The driver decodes a list in one record much faster than one record per node.
_READ = """
MATCH (session:Session) WHERE session.id IN $ids
WITH session, session.id AS id
MATCH (session)<-[edge:detectionOf|evaluationOf|annotationOf]-(own)
RETURN collect(CASE type(edge)
  WHEN 'detectionOf' THEN [id, 'detection', own.rowFacts,
    own.reportedAt.epochMillis * (1 + size(own.withoutEvaluator))]
  WHEN 'evaluationOf' THEN [id, 'evaluation', own.rowFacts, own.reportedAt.epochMillis]
  ELSE [id, 'annotation', own.annotations, own.revision] END)
"""
# The lock is that of all writers of results. The lowest bit of a version is its staleness.
_WRITE = f"""
UNWIND $items AS item
CALL (item) {{
  MATCH (session:Session {{id: item.id}})
  WITH session ORDER BY elementId(session) LIMIT 1
  SET session._lock = true REMOVE session._lock
  WITH session WHERE {RESULT_VERSION} = item.version / 2
  MATCH (session)<-[:detectionOf|evaluationOf]-(own)
  SET own.rowFacts = item.facts[coalesce(own.protocol, '')]
}}
"""


async def read_row_facts(graph: Connection, versions: Mapping[str, object]) -> dict[str, RowFacts]:
    batches = batched(sorted(versions), _READ_BATCH_SIZE, strict=False)
    responses = await asyncio.gather(*(graph.query(_READ, ids=batch) for batch in batches))
    nodes_by_id = defaultdict(list)
    for node in chain.from_iterable(records[0][0] for records in responses):
        nodes_by_id[node[0]].append(node)
    return {
        session_id: facts
        for session_id, nodes in nodes_by_id.items()
        if (facts := _combine_nodes(nodes, versions[session_id]))
    }


def _combine_nodes(nodes: list[list[Any]], version: Any) -> RowFacts | None:
    """Return the facts in ``nodes``, or None if any are missing or are not of ``version``."""
    result_version, is_stale = divmod(version, 2)
    values = defaultdict(list)
    for _, kind, value, term in nodes:
        if not (value and term):
            return None
        values[kind].append(value)
        result_version -= term
    if result_version or not values["detection"]:
        return None
    facts = decode_row_facts(values["detection"][0], bool(is_stale), values["evaluation"])
    if facts and "annotation" in values:
        try:
            _apply_annotations(facts, Annotations.model_validate_json(values["annotation"][0]))
        except ValueError:  # The read of the whole result reports it, for this session only.
            return None
    return facts


def _apply_annotations(facts: RowFacts, annotations: Annotations) -> None:
    """``facts`` may include earlier annotations, all of whose keys are in ``annotations`` too."""
    facts.scores = annotations.override_scores(facts.scores)
    facts.labels = tuple(annotations.override_labels(dict(facts.labels)).items())
    facts.mixed_labels = tuple(
        pair for pair in facts.mixed_labels if pair[0] not in annotations.labels
    )


async def write_row_facts(
    graph: Connection, facts_by_id: Mapping[str, RowFacts], versions: Mapping[str, object]
) -> None:
    # Facts are not masked on read, so they must never hold a secret that a result has.
    if not MaskingSettings.load().mask_secrets:
        return
    items = [
        {
            "id": session_id,
            "version": versions[session_id],
            "facts": {"": facts.encode(with_evaluations=False)}
            | {evaluation.protocol: evaluation.encode() for evaluation in facts.evaluations},
        }
        # Sessions are always locked in one order.
        for session_id, facts in sorted(facts_by_id.items())
        # The flag would outlive the evaluation that it describes, which is written separately.
        if not facts.is_incomplete
    ]
    if items:
        await graph.query(_WRITE, items=items)
