"""Selects sessions: translates a ``Selection`` into Cypher, diagnoses it, and iterates over it.

Labels are stored as edges, because no index covers the inside of a JSON text or a list. A session's
``CognitionLoad`` and ``CognitionDetection`` each have one ``givesLabel`` edge to it per label. A
``labelsOf`` edge distinguishes an empty set of labels from labels that were never stored.
The edges of a ``CognitionAnnotation`` override the others, for each of its ``labelKeys``.
"""

import math
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from neo4j import AsyncTransaction

from cognition_protocols.results.filters import SAMPLE_SIZE, FilterDiagnostics, Selection
from cognition_protocols.results.model import LATEST_TIME
from cognition_protocols.storage.annotations import mask_label_value
from cognition_protocols.storage.neo4j.connection import Connection

#: Replaces the label edges from ``own`` to ``session`` with ``$labels``: a list of pairs, or null.
WRITE_LABELS = """
FOREACH (old IN [(own)-[old:givesLabel]->() | old] | DELETE old)
FOREACH (pair IN $labels | CREATE (own)-[:givesLabel {key: pair[0], value: pair[1]}]->(session))
FOREACH (_ IN CASE WHEN $labels IS NULL THEN [] ELSE [1] END | MERGE (own)-[:labelsOf]->(session))
"""

#: Conditions on ``source``, the node that a label edge starts at. A report has the labels of its
#: analysis. A session that is not analysed yet also matches the labels that it was loaded with.
LABEL_SOURCE_REPORT = "'CognitionDetection' IN labels(source)"
LABEL_SOURCE_ANY = "source IS NOT NULL"


def build_label_pairs_expression(label_source: str) -> str:
    return (
        "[(session)<-[labelEdge:givesLabel]-(source) "
        f"WHERE 'CognitionAnnotation' IN labels(source) OR ({label_source} "
        "AND [(session)<-[:annotationOf]-(n) WHERE labelEdge.key IN n.labelKeys | 1] = []) "
        "| [labelEdge.key, labelEdge.value]]"
    )


def build_unlabelled_condition(label_source: str) -> str:
    return f"[(session)<-[:labelsOf]-(source) WHERE {label_source} | 1] = []"


# The hints and DISTINCT make the planner start from the index, whatever its statistics say.
_MATCH_BY_TIME = """
MATCH (session:Session) USING INDEX SEEK session:Session(startTime)
WHERE session.startTime >= $since AND session.startTime < $until
WITH DISTINCT session WHERE"""
_MATCH_BY_LABEL = """
MATCH ()-[labelEdge:givesLabel]->(session) USING INDEX SEEK labelEdge:givesLabel(key, value)
WHERE labelEdge.key = $key AND labelEdge.value IN $values
WITH DISTINCT session WHERE"""
_HAS_LABELS = (
    "all(required IN $where WHERE any(pair IN {pairs} "
    "WHERE pair[0] = required[0] AND pair[1] IN required[1]))"
)

#: Keeps each ``session`` that has a report and matches ``$protocols`` and ``$agents``.
FILTER_REPORTED = """
WITH session,
  head([(session)<-[:reportsOn]-(n) WHERE 'CognitionProtocolReport' IN labels(n) | n])
    AS report,
  [(session)<-[:reportsOn]-(n) WHERE 'CognitionProtocolExecutionReport' IN labels(n) | n]
    AS runs
WHERE (report IS NOT NULL OR runs <> [])
  AND ($protocols = []
    OR any(name IN coalesce(report.protocolsEnabled, []) + [run IN runs | run.protocol]
           WHERE toLower(name) IN $protocols))
  AND ($agents = []
    // The marker lists the agents too, because received calls expire.
    OR any(name IN head([(session)<-[:loadOf]-(marker) | marker.agents]) WHERE name IN $agents)
    OR EXISTS {
      (session)-[:hasMASCall]->()-[:hasAgentCall]->()-[:executesAgent]->(agent)
      WHERE any(name IN $agents WHERE agent.name = name
        // The labels of the platform's harness normaliser.
        OR agent.name IN [name + ' (claude-code)', name + ' (codex)', name + ' (muse-code)']
        OR agent.name STARTS WITH name + ' [harness:agent:')
    })
"""


def build_match_clause(selection: Selection, label_source: str = LABEL_SOURCE_REPORT) -> str:
    """Match each ``session`` after ``$after`` by id, time and labels, ending in a WHERE clause.

    One filter uses its index, and the others are checked on the sessions that it finds. A period
    with a start is assumed to be more selective than a label.
    """
    conditions = ["session.id > $after"]
    if selection.sessions:
        match_clause = "MATCH (session:Session) WHERE session.id IN $sessions AND"
    elif selection.since or (selection.until and not selection.where):
        match_clause = _MATCH_BY_TIME
    elif selection.where:
        match_clause = _MATCH_BY_LABEL
    else:
        match_clause = "MATCH (session:Session) WHERE"
    if selection.since or selection.until:
        conditions.append("session.startTime >= $since AND session.startTime < $until")
    if selection.where:
        conditions.append(_HAS_LABELS.format(pairs=build_label_pairs_expression(label_source)))
    return f"{match_clause} {' AND '.join(conditions)}"


def uses_secondary_index(selection: Selection) -> bool:
    """Whether ``selection`` uses an index that is not sorted by session id.

    One page of such a selection costs as much as all of it.
    """
    return not selection.sessions and bool(selection.since or selection.until or selection.where)


def build_report_query(selection: Selection, ending: str) -> str:
    """Query reported sessions. ``ending`` can use ``session``, ``report`` and ``runs``."""
    return build_match_clause(selection) + FILTER_REPORTED + ending


def to_filter_parameters(selection: Selection) -> dict[str, Any]:
    where = list(selection.labels.items())
    key, values = where[0] if where else ("", [])
    since = selection.since.timestamp() if selection.since else 0.0
    return {
        "sessions": list(selection.sessions),
        "protocols": [name.lower() for name in selection.protocols],
        "agents": list(selection.agents),
        # A session without a time has the start time 0, which no period may include.
        "since": max(since, math.ulp(0.0)),
        "until": selection.until.timestamp() if selection.until else LATEST_TIME,
        "where": where,
        "key": key,
        "values": values,
    }


_MATCH_LABEL_EDGES = "MATCH ()-[edge:givesLabel]->() "
_HAS_VALUE = _MATCH_LABEL_EDGES + "WHERE edge.key = $key AND edge.value = $value RETURN 1 LIMIT 1"
_SAMPLE_VALUES = (
    _MATCH_LABEL_EDGES + "WHERE edge.key = $key AND edge.value IS NOT NULL "
    "RETURN DISTINCT edge.value LIMIT $sample"
)
_SAMPLE_KEYS = _MATCH_LABEL_EDGES + "WITH edge LIMIT 10000 RETURN DISTINCT edge.key LIMIT $sample"

_MATCH_PROTOCOL_NAMES = (
    "MATCH (report:CognitionProtocolReport) UNWIND report.protocolsEnabled AS name WITH name "
)
_HAS_PROTOCOL = _MATCH_PROTOCOL_NAMES + "WHERE toLower(name) = $name RETURN name LIMIT 1"
_SAMPLE_PROTOCOLS = _MATCH_PROTOCOL_NAMES + "RETURN DISTINCT name LIMIT $sample"

_COUNT_UNDATED = """
MATCH (session:Session) WHERE session.startTime <= 0 OR session.startTime >= $latest
WITH DISTINCT session WHERE NOT $reported OR EXISTS { (session)<-[:reportsOn]-() }
RETURN count(session)
"""
# Neo4j answers these counts from its count store, without a scan.
_COUNT_UNLABELLED_REPORTS = """
RETURN COUNT { (:CognitionProtocolReport)-[:reportsOn]->() }
  - COUNT { (:CognitionDetection)-[:labelsOf]->() }
"""
_COUNT_SESSIONS_WHERE = "WITH session WHERE {} RETURN count(DISTINCT session.id)"


async def diagnose_filter(
    graph: Connection, diagnostics: FilterDiagnostics, *, reported: bool = True
) -> None:
    """Fill ``diagnostics``. With ``reported``, consider only sessions that have a report."""
    selection = diagnostics.selection
    await _find_labels(graph, diagnostics)
    await _find_protocols(graph, diagnostics)
    if (selection.since or selection.until) and not selection.sessions:
        ((diagnostics.undated_count,),) = await graph.query(
            _COUNT_UNDATED, latest=LATEST_TIME, reported=reported
        )
    if not selection.where:
        return
    other_filters = replace(selection, where={})
    if reported:
        diagnostics.remedy = "`backfill --all` analyses them again, which gives them labels"
        ((diagnostics.unlabelled_count,),) = await graph.query(_COUNT_UNLABELLED_REPORTS)
        if not diagnostics.unlabelled_count or other_filters == type(other_filters)():
            return
        statement = build_report_query(
            other_filters,
            _COUNT_SESSIONS_WHERE.format(build_unlabelled_condition(LABEL_SOURCE_REPORT)),
        )
    else:
        diagnostics.remedy = "they get labels when they are next analysed or loaded"
        ending = _COUNT_SESSIONS_WHERE.format(build_unlabelled_condition(LABEL_SOURCE_ANY))
        statement = f"{build_match_clause(other_filters)} {ending}"
    ((diagnostics.unlabelled_count,),) = await graph.query(
        statement, after="", **to_filter_parameters(other_filters)
    )


async def _find_labels(graph: Connection, diagnostics: FilterDiagnostics) -> None:
    for key, requested in diagnostics.selection.labels.items():
        values = {
            value for value in requested if await graph.query(_HAS_VALUE, key=key, value=value)
        }
        if not values or values != set(requested):
            records = await graph.query(_SAMPLE_VALUES, key=key, sample=SAMPLE_SIZE)
            values.update(mask_label_value(key, value) for (value,) in records)
        if values:
            diagnostics.labels[key] = values
    if diagnostics.selection.where.keys() - diagnostics.labels.keys():
        for (key,) in await graph.query(_SAMPLE_KEYS, sample=SAMPLE_SIZE):
            diagnostics.labels.setdefault(key, set())


async def _find_protocols(graph: Connection, diagnostics: FilterDiagnostics) -> None:
    for name in set(map(str.lower, diagnostics.selection.protocols)) - diagnostics.protocols:
        records = await graph.query(_HAS_PROTOCOL, name=name)
        records = records or await graph.query(_SAMPLE_PROTOCOLS, sample=SAMPLE_SIZE)
        diagnostics.protocols.update(protocol for (protocol,) in records)


#: Ends each paginated statement, which also filters by ``$after``.
RETURN_IDS = "RETURN DISTINCT session.id AS id ORDER BY id LIMIT $limit"
#: The page size for a selection that uses a secondary index.
UNLIMITED_PAGE_SIZE = 2**31 - 1

_ENCODING_DEPENDENT_SUFFIX = re.compile("[\ue000-\U0010ffff].*", re.DOTALL)


async def list_session_ids(graph: Connection, after: str, limit: int) -> list[str]:
    statement = f"MATCH (session:Session) WHERE session.id > $after {RETURN_IDS}"
    return await fetch_ids_after(graph, statement, {}, after, limit)


async def iter_id_pages(
    graph: Connection, statement: str, parameters: Mapping[str, Any], page_size: int
) -> AsyncIterator[list[str]]:
    """Yield pages of session ids, with no transaction held open between pages."""
    after = ""
    while page := await fetch_ids_after(graph, statement, parameters, after, page_size):
        yield page
        if len(page) < page_size:
            return
        after = page[-1]


async def fetch_ids_after(
    graph: Connection, statement: str, parameters: Mapping[str, Any], after: str, limit: int
) -> list[str]:
    """Return the first ``limit`` session ids after ``after``, in Python's string order.

    Neo4j's order is relied on only between ids whose ``_get_sortable_prefix`` differs.
    """
    collecting_statement, fetch_limit = f"CALL () {{ {statement} }} RETURN collect(id)", limit
    while True:
        ((fetched_ids,),) = await graph.query(
            collecting_statement, after=_get_sortable_prefix(after), limit=fetch_limit, **parameters
        )
        is_last_page = len(fetched_ids) < fetch_limit
        if (
            not is_last_page
            and (last_prefix := _get_sortable_prefix(fetched_ids[-1])) != fetched_ids[-1]
        ):
            fetched_ids = [
                session_id
                for session_id in fetched_ids
                if _get_sortable_prefix(session_id) != last_prefix
            ]
        page_ids: list[str] = sorted(session_id for session_id in fetched_ids if session_id > after)
        if is_last_page or len(page_ids) >= limit:
            return page_ids[:limit]
        fetch_limit *= 4


def _get_sortable_prefix(session_id: str) -> str:
    """Truncate ``session_id`` at the first character that UTF-8 and UTF-16 sort differently.

    Paginating by Neo4j's order alone skips ids that contain such characters.
    """
    return _ENCODING_DEPENDENT_SUFFIX.sub("\ud7ff", session_id)


Row = Mapping[str, Any]

_SCAN_BATCH_SIZE = 500
# Each row holds many sessions, because the driver's cost per row exceeds our cost per session.
_SCAN_IN_BATCHES = """
{start}
WITH collect(session) AS sessions
UNWIND range(0, size(sessions) - 1, $batch) AS first
CALL (sessions, first) {{
  CALL (sessions, first) {{ UNWIND sessions[first..first + $batch] AS session {body} }}
  RETURN collect([{keys}]) AS batch
}}
RETURN batch
"""


async def scan_sessions(
    graph: Connection,
    selection: Selection,
    body: str,
    keys: Sequence[str],
    add: Callable[[Row], None],
    **parameters: Any,
) -> None:
    """Call ``add`` once for each session that ``body`` returns, in any order.

    ``body`` receives each ``session`` of ``build_match_clause``, and returns the columns ``keys``,
    including ``id``.
    """
    statement = _SCAN_IN_BATCHES.format(
        start=build_match_clause(selection), body=body, keys=", ".join(keys)
    )
    # Two Session nodes may have the same id, and a transaction may be retried.
    seen_ids: set[str] = set()
    parameters |= to_filter_parameters(selection)

    async def read_batches(tx: AsyncTransaction) -> None:
        result = await tx.run(statement, after="", batch=_SCAN_BATCH_SIZE, **parameters)
        async for (batch,) in result:
            for values in batch:
                row = dict(zip(keys, values, strict=True))
                if row["id"] not in seen_ids:
                    seen_ids.add(row["id"])
                    add(row)

    await graph.transact(read_batches)
